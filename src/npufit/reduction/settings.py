"""Takes an operator's attributes back to their defaults. Those that the fault needs are what it depends on."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from onnx import helper

from npufit.device.piece import INSIDE, Piece
from npufit.graph import Node, Op, Weight
from npufit.graph.cutting import ancestors
from npufit.graph.node import attribute_value
from npufit.graph.operators import is_qdq_node
from npufit.graph.shapes import schema_of
from npufit.reduction.stored import secrets, with_values
from npufit.reduction.trials import Trials

# Lists whose default, one entry an axis, is not in the schema.
_NEUTRAL_ENTRY = {"strides": 1, "dilations": 1, "pads": 0, "output_padding": 0}
_WITH_BIAS = ("Conv", "ConvTranspose", "Gemm")
_LARGEST_PLAIN_VALUE = 9


@dataclass(frozen=True)
class Simplification:
    condition: str  # what it takes away
    node: Node
    apply: Callable[[Piece], Piece | None]


@dataclass(frozen=True)
class Dependence:
    """Something that the fault was seen to need, in a sentence around a name that may yet be replaced."""

    before: str
    name: str
    witness: Piece  # lacks it, and did not show the fault
    after: str = "."

    def in_words(self, new_names: Mapping[str, str]) -> str:
        return f"{self.before} {new_names.get(self.name, self.name)}{self.after}"


def simplify(trials: Trials, start: Piece) -> list[Dependence]:
    """Returns what the fault was seen to depend on. The plainest candidate is left in `trials.best`."""
    secret = {stored.name for stored in secrets(start)}
    steps = [step for op in start.graph.ops() for step in _simplifications(op, secret)]
    plainest = start
    for step in steps:
        plainest = step.apply(plainest) or plainest
    if plainest is start or trials.shows(plainest, "default attributes"):
        return []
    current, findings = start, []
    for step in steps:
        if (candidate := step.apply(current)) is None:
            continue
        if trials.shows(candidate, f"{step.node.name}, to see if it matters that {step.condition}"):
            current = candidate
        elif trials.was_healthy:
            findings.append(Dependence(f"Only when {step.condition} on {step.node.op}", step.node.name, candidate))
    return findings


def with_plain_values(candidate: Piece) -> Piece | None:
    """Inputs that count up, so that a reader sees at a glance which value went where."""
    if any(tensor.is_quantized for op in candidate.graph.ops() for tensor in op.inputs):
        return None
    ramps = {
        name: (np.arange(array.size) % _LARGEST_PLAIN_VALUE + 1).reshape(array.shape).astype(array.dtype)
        for name, array in candidate.feeds.items()
        if array.dtype.kind == "f"
    }
    return with_values(candidate, ramps)


def with_attributes(node: Node, changes: Mapping[str, Any]) -> Node:
    """None removes an attribute."""
    proto = node.to_proto()
    kept = [attribute for attribute in node.proto.attribute if attribute.name not in changes]
    del proto.attribute[:]
    proto.attribute.extend(kept)
    proto.attribute.extend(helper.make_attribute(key, value) for key, value in changes.items() if value is not None)
    return replace(node, proto=proto)


def _simplifications(op: Op, secret: Collection[str]) -> Iterator[Simplification]:
    node = op.node
    schema = schema_of(node.op, node.domain, op.graph.opsets.get(node.domain, 1))
    for key, value in node.attributes.items():
        formal = schema.attributes.get(key) if schema else None
        if formal is None or not isinstance(value, int | float | str | tuple):
            continue
        condition = f"{key}={list(value) if isinstance(value, tuple) else value}"
        if f"{next(filter(None, node.outputs))}{INSIDE}{key}" in secret:  # it may yet be replaced
            condition = f"{key} is given"
        if key == "kernel_shape":
            if set(value) != {1}:  # type: ignore[arg-type]
                yield Simplification(condition, node, partial(_with_unit_kernel, node.name))
        elif key == "group" and op.type == "Conv" and value != 1:
            yield Simplification("group>1", node, partial(_with_one_group, node.name))
        elif not formal.required and not _is_default(key, value, formal):
            yield Simplification(condition, node, partial(_without_attribute, node.name, key))
    if node.op in _WITH_BIAS and op.input(2):
        yield Simplification("a bias is given", node, partial(_without_bias, node.name))


def _is_default(key: str, value: Any, formal: Any) -> bool:
    if key in _NEUTRAL_ENTRY and isinstance(value, tuple):
        return set(value) <= {_NEUTRAL_ENTRY[key]}
    return bool(formal.default_value.type) and attribute_value(formal.default_value) == value


def _without_attribute(name: str, key: str, candidate: Piece) -> Piece | None:
    return _exchanged(candidate, with_attributes(_op(candidate, name).node, {key: None}))


def _without_bias(name: str, candidate: Piece) -> Piece | None:
    node = _op(candidate, name).node
    return _exchanged(candidate, replace(node, inputs=node.inputs[:2]))


def _with_unit_kernel(name: str, candidate: Piece) -> Piece | None:
    op = _op(candidate, name)
    rank = len(op.node.attributes["kernel_shape"])
    node = with_attributes(op.node, {"kernel_shape": (1,) * rank})
    return _exchanged(candidate, node, _kernel(op, lambda kernel: kernel[(..., *[slice(1)] * rank)].copy()))


def _with_one_group(name: str, candidate: Piece) -> Piece | None:
    op = _op(candidate, name)
    groups = op.node.attributes["group"]
    node = with_attributes(op.node, {"group": 1})
    return _exchanged(candidate, node, _kernel(op, lambda kernel: np.repeat(kernel, groups, axis=1)))


def _kernel(op: Op, change: Callable[[Any], Any]) -> dict[str, Weight]:
    tensor = op.input(1)
    if tensor is None or tensor.root not in op.graph.weights:
        return {}
    return {tensor.root: Weight(change(op.graph.value(tensor.root)))}


def _op(candidate: Piece, name: str) -> Op:
    node = candidate.graph.node(name)
    assert node
    return candidate.graph.op(node)


def _exchanged(candidate: Piece, node: Node, weights: Mapping[str, Weight] | None = None) -> Piece | None:
    graph = candidate.graph
    old = graph.node(node.name)
    assert old
    nodes = [node if other is old else other for other in graph.nodes]
    unread = set(ancestors(graph, set(old.inputs) - set(node.inputs)))
    for other in sorted(unread, key=graph.positions.__getitem__, reverse=True):
        is_read = any(name in reader.reads for name in other.outputs for reader in nodes)
        if not is_read and graph.output_set.isdisjoint(other.outputs):
            if not is_qdq_node(graph, other):
                return None  # an operator that the fault was seen to need
            nodes.remove(other)
    return candidate.changed(nodes=nodes, weights={**graph.weights, **(weights or {})})
