"""Turns a dotted feature name, such as `in0.producer.attr.strides`, into a function of an operator."""

import difflib
import re
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, TypeVar

from npufit.errors import InputError
from npufit.graph.features.registry import MODEL_FEATURES, OP_FEATURES, TENSOR_FEATURES, FeatureValue
from npufit.graph.operators import Op, Tensor
from npufit.graph.structure import Graph


class AnyOf(list[FeatureValue]):
    """The values of a feature on several tensors or neighbours. A test holds when it holds for any of them."""


FeatureReader = Callable[[Op], FeatureValue | AnyOf]
T = TypeVar("T")
U = TypeVar("U")

_ONE_TENSOR: dict[str, Callable[[Op], Tensor | None]] = {
    "var": lambda op: next(iter(op.variables), None),
    "const": lambda op: next((tensor for tensor in op.inputs if tensor.is_constant), None),
}
_TENSORS: dict[str, Callable[[Op], Iterable[Tensor]]] = {
    "any_in": lambda op: op.inputs,
    "any_var": lambda op: op.variables,
    "any_const": lambda op: (tensor for tensor in op.inputs if tensor.is_constant),
    "any_param": lambda op: op.parameter_inputs.values(),
    "any_out": lambda op: op.outputs,
    "any_tensor": lambda op: (*op.variables, *op.outputs),
}


@cache
def reader(path: str) -> FeatureReader:
    head, _, rest = path.partition(".")
    if not rest:
        feature = _lookup(OP_FEATURES, head)
        read, ops = feature.read, feature.ops
        return (lambda op: read(op) if op.type in ops else None) if ops else read
    if head == "attr":
        return lambda op: _plain(op.attrs[rest])
    if head == "given":
        return lambda op: _plain(op.given.get(rest))
    if head == "model":
        read_model = model_reader(path)
        return lambda op: read_model(op.graph)
    if head == "producer":
        return reader(f"var.{path}")
    if head == "consumer":
        return _over_many(lambda op: op.consumers, reader(rest))
    if head == "only_consumer":
        return _over_one(lambda op: op.only_consumer, reader(rest))
    if head == "param":
        name, _, rest = rest.partition(".")
        return _over_one(lambda op: op.parameter_inputs.get(name), _tensor_reader(rest))
    if numbered := re.fullmatch(r"(in|out)([0-9]{1,3})", head):
        index = int(numbered[2])
        if numbered[1] == "in":
            return _over_one(lambda op: op.input(index), _tensor_reader(rest))
        return _over_one(lambda op: op.outputs[index] if index < len(op.outputs) else None, _tensor_reader(rest))
    if head in _ONE_TENSOR:
        return _over_one(_ONE_TENSOR[head], _tensor_reader(rest))
    return _over_many(_lookup(_TENSORS, head), _tensor_reader(rest))


def model_reader(path: str) -> Callable[[Graph], FeatureValue]:
    """The function behind a name such as `model.opset`. It works the value out once for a graph."""
    read = _lookup({f"model.{name}": function for name, function in MODEL_FEATURES.items()}, path)

    return lambda graph: graph.memo[path] if path in graph.memo else graph.memo.setdefault(path, read(graph))


def _tensor_reader(path: str) -> Callable[[Tensor], FeatureValue | AnyOf]:
    head, _, rest = path.partition(".")
    if head == "producer" and rest:
        return _over_one(lambda tensor: tensor.producer, reader(rest))
    if head == "consumer" and rest:
        return _over_many(lambda tensor: tensor.consumers, reader(rest))
    return _lookup(TENSOR_FEATURES, path)


def _over_one(
    step: Callable[[T], U | None], read: Callable[[U], FeatureValue | AnyOf]
) -> Callable[[T], FeatureValue | AnyOf]:
    return lambda start: None if (found := step(start)) is None else read(found)


def _over_many(
    step: Callable[[T], Iterable[U]], read: Callable[[U], FeatureValue | AnyOf]
) -> Callable[[T], FeatureValue | AnyOf]:
    def read_all(start: T) -> AnyOf | None:
        values = AnyOf()
        for one in step(start):
            if isinstance(value := read(one), AnyOf):
                values += value
            else:
                values.append(value)
        return values or None

    return read_all


def _plain(value: Any) -> FeatureValue:
    return value if value is None or isinstance(value, int | float | str | tuple) else "tensor"


def _lookup(known: dict[str, T], name: str) -> T:
    if name not in known:
        close = difflib.get_close_matches(name, known, 1)
        raise InputError(f"unknown feature {name!r}" + (f" (did you mean {close[0]!r}?)" if close else ""))
    return known[name]
