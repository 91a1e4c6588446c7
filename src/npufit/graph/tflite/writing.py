"""Adds ONNX nodes to the graph that is being built, with their Q/DQ nodes and changes of layout."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from onnx import helper

from npufit.graph.node import Array, Node, Shape, TensorType, UnknownError, Weight
from npufit.graph.quantization import QuantParams
from npufit.graph.structure import Graph
from npufit.graph.tflite import layout
from npufit.graph.tflite.layout import Order

FLOAT = np.dtype(np.float32)
LONGEST_AXIS = 2**20  # of those whose positions are listed one by one


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor in real values, in some order of its axes."""

    name: str  # of a stored constant, only the stem of the name that it will get
    dims: tuple[int | None, ...]  # in our order
    dtype: np.dtype[Any]
    order: Order
    quant: QuantParams | None = None
    integers: str = ""  # the tensor before its DQ
    array: Array | None = None  # of a stored constant: in our order, and in the type that it is stored in
    columns: Array | None = None  # of a matrix that was flattened in our order: the file's index of each column

    @property
    def rank(self) -> int:
        return len(self.dims)

    @cached_property
    def file_dims(self) -> tuple[int | None, ...]:
        return layout.permuted(self.dims, layout.inverse(self.order))

    @property
    def shape(self) -> Shape:
        """In the file's order."""
        if None in self.dims:
            raise UnknownError("the shape of an operand is known only at run time")
        return self.file_dims  # type: ignore[return-value]

    def axis(self, file_axis: int) -> int:
        return self.order.index(file_axis + self.rank if file_axis < 0 else file_axis)

    def holding(self, array: Array, quant: QuantParams | None) -> "Value":
        """This constant with other values, whose axes count as the file's."""
        return replace(self, dims=array.shape, order=layout.as_filed(array.ndim), array=array, quant=quant)


def constant(values: Any, dtype: Any = np.int64, name: str = "", quant: QuantParams | None = None) -> Value:
    array = np.asarray(values, dtype)
    return Value(name, array.shape, FLOAT if quant else array.dtype, layout.as_filed(array.ndim), quant, array=array)


class _ViewedWeight(Weight):
    """A view of the file's bytes, which is transposed and cast only when its values are asked for."""

    def __init__(self, view: Array, dtype: np.dtype[Any]) -> None:
        self.type, self._view = TensorType(helper.np_dtype_to_tensor_dtype(dtype), view.shape), view

    @cached_property
    def content(self) -> Array:  # type: ignore[override]
        return np.require(self._view, self.type.dtype, ("C", "A"))


class Writer:
    """Nodes take their names from `stem`, the name of the file's operator that is being converted."""

    def __init__(self, graph: Graph, taken: Iterable[str]) -> None:
        self.graph = graph
        self.stem = ""
        self.added: list[Node] = []  # since `begin`
        self.own: list[str] = []  # those of them that compute the operator
        self.layout_nodes: set[str] = set()
        self._taken = dict.fromkeys(taken, 1)
        self._known: dict[Any, Value] = {}
        self._parameters: dict[QuantParams, tuple[str, str]] = {}
        self._count = 0

    def begin(self, stem: str) -> None:
        self.stem, self.added, self.own = stem, [], []

    def take_back(self) -> None:
        """Removes the nodes since `begin`."""
        for node in reversed(self.added):
            self.graph.remove(node)
            self.layout_nodes.discard(node.name)
        self.begin(self.stem)

    def fresh(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._taken[stem] += 1
            name = f"{stem}_{self._taken[stem]}"
        self._taken[name] = 1
        return name

    def node(self, op: str, *inputs: Value | None, order: Order | None = None, **attributes: Any) -> Value:
        """One node of the operator. The result has the order of the first operand, if that has its rank."""
        return self.nodes(op, inputs, 1, order=order, **attributes)[0]

    def nodes(
        self, op: str, inputs: Sequence[Value | None], count: int, order: Order | None = None, **attributes: Any
    ) -> list[Value]:
        names = [self.name_of(value) if value else "" for value in inputs]
        name = self.own_name(op)
        outputs = [self.fresh(f"{name}_out") for _ in range(count)]
        self.add(Node.make(name, op, names, outputs, attributes))
        like = inputs[0].order if order is None and inputs and inputs[0] else order
        return [self.value(output, like) for output in outputs]

    def move(self, op: str, x: Value, *inputs: Value | None, order: Order | None = None, **attributes: Any) -> Value:
        """A node that only picks values of `x`, so that the same integers hold its result."""
        return self.rounded(self.node(op, x, *inputs, order=order, **attributes), x.quant)

    def own_name(self, op: str) -> str:
        self.own.append(self.fresh(f"{self.stem}_{op}") if self.own else self.stem)
        return self.own[-1]

    def add(self, node: Node) -> None:
        self._count += 1
        self.graph.add(node, (self._count,))
        self.added.append(node)

    def value(self, name: str, order: Order | None = None) -> Value:
        known = self.graph.type(name)
        if known.dims is None or known.dtype is None:
            raise UnknownError("the rank of a result is known only at run time")
        rank = len(known.dims)
        return Value(name, known.dims, known.dtype, order if order and len(order) == rank else layout.as_filed(rank))

    def rounded(self, x: Value, quant: QuantParams | None, name: str = "", *, is_own: bool = False) -> Value:
        """`x` behind a Q and a DQ, unless these integers hold it already. With `is_own` the Q is the operator."""
        if quant is None or (not is_own and (x.quant is quant or quant.same_as(x.quant))):
            return x
        source = self.name_of(x)
        label = self.own_name("Q") if is_own else self.fresh(f"{self.stem}_Q")
        integers = self.fresh(f"{label}_out")
        self._add_qdq(label, "QuantizeLinear", source, quant, integers)
        return self.dequantized(replace(x, integers=integers, quant=quant, array=None), name)

    def dequantized(self, x: Value, name: str = "", *, is_own: bool = False) -> Value:
        """A DQ of the integers of `x`."""
        assert x.quant
        label = self.own_name("DQ") if is_own else self.fresh(f"{self.stem}_DQ")
        name = name or self.fresh(f"{label}_out")
        self._add_qdq(label, "DequantizeLinear", x.integers, x.quant, name)
        return replace(x, name=name, dtype=FLOAT)

    def laid_out(self, x: Value, order: Order) -> Value:
        """`x` in another order. It is made once, however many operators need it."""
        if x.order == order:
            return x
        if len(order) != x.rank:
            raise ValueError(f"an operand has {x.rank} axes, not {len(order)}")
        perm = tuple(map(x.order.index, order))
        if x.array is not None:
            quant = x.quant
            if quant and quant.axis is not None:
                quant = replace(quant, axis=perm.index(quant.axis))
            key: Any = (x, order)
            self._known.setdefault(key, replace(x.holding(x.array.transpose(perm), quant), order=order))
            return self._known[key]
        key = (x.name, perm, x.quant)
        if not self._has(key):
            if None not in x.dims and layout.same_memory(x.shape, x.order, order):
                self._known[key] = self.relabelled(x, layout.permuted(x.shape, order))
            else:
                self._known[key] = self._layout_node("Transpose", x, [], {"perm": perm})
        return replace(self._known[key], order=order)

    def filed(self, x: Value) -> Value:
        return self.laid_out(x, layout.as_filed(x.rank))

    def relabelled(self, x: Value, dims: Sequence[int], order: Order | None = None) -> Value:
        """Our tensor under other dimensions, by a Reshape that only the import needs."""
        order = order or layout.as_filed(len(dims))
        if tuple(dims) == x.dims:
            return x if order == x.order else replace(x, order=order)
        if x.array is not None and not (x.quant and x.quant.axis is not None):
            return replace(x.holding(x.array.reshape(dims), x.quant), order=order)
        return replace(self._layout_node("Reshape", x, [constant(dims)], {}), order=order)

    def array(self, x: Value | None) -> Array:
        """The real values of a constant, in the file's order."""
        if x is None:
            raise ValueError("an operand is missing")
        if x.array is not None:
            values = x.quant.dequantize(x.array) if x.quant else x.array.astype(x.dtype, copy=False)
        elif x.name in self.graph.constants:
            values = self.graph.value(x.name)
        else:
            raise UnknownError("a setting is known only at run time")
        return values.transpose(layout.inverse(x.order))

    def ints(self, x: Value | None) -> list[int]:
        if x and math.prod(x.shape) > LONGEST_AXIS:
            raise ValueError("a setting is too long")
        return [int(value) for value in self.array(x).reshape(-1).tolist()]

    def is_constant(self, x: Value) -> bool:
        return x.array is not None or x.name in self.graph.constants

    def name_of(self, x: Value) -> str:
        """The tensor that holds `x`. A stored constant enters the graph here."""
        if x.array is None:
            return x.name
        if not self._has(x):
            name = self.fresh(f"{x.name or self.stem}_const")
            self.graph.add_weight(name, _ViewedWeight(x.array, x.quant.dtype if x.quant else x.dtype))
            self._known[x] = self.dequantized(replace(x, integers=name)) if x.quant else replace(x, name=name)
        return self._known[x].name

    def rename(self, old: str, new: str) -> None:
        """Gives another name to a tensor that a node makes."""
        graph = self.graph
        nodes = [graph.producers[old], *graph.consumers(old)]
        for node, position in [(node, graph.remove(node)) for node in nodes]:
            outputs = tuple(new if name == old else name for name in node.outputs)
            graph.add(replace(node.reading({old: new}), outputs=outputs), position)

    def _has(self, key: Any) -> bool:
        known = self._known.get(key)
        return known is not None and (known.name in self.graph.producers or known.name in self.graph.weights)

    def _layout_node(self, op: str, x: Value, settings: list[Value], attributes: dict[str, Any]) -> Value:
        inputs = [self.name_of(one) for one in (x, *settings)]
        name = self.fresh(f"{self.stem}_layout")
        self.add(Node.make(name, op, inputs, [output := self.fresh(f"{name}_out")], attributes))
        self.layout_nodes.add(name)
        return self.rounded(self.value(output), x.quant if x.quant and x.quant.axis is None else None)

    def _add_qdq(self, name: str, op: str, source: str, quant: QuantParams, output: str) -> None:
        if quant not in self._parameters:
            self._parameters[quant] = self.fresh(f"{self.stem}_scale"), self.fresh(f"{self.stem}_zero")
            for parameter, array in zip(self._parameters[quant], (quant.scale, quant.zero_point)):
                self.graph.add_weight(parameter, Weight(array))
        # Below opset 21 only ONNX Runtime's own form takes 16 bits.
        domain = "com.microsoft" if quant.dtype.itemsize == 2 else ""
        if domain:
            self.graph.opsets[domain] = 1
        axis = None if quant.axis is None else {"axis": quant.axis}
        self.add(Node.make(name, op, [source, *self._parameters[quant]], [output], axis, domain=domain))
