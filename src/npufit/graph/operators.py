"""The operator view: one Op reads the same at any opset, in float, between Q/DQ nodes or in QOperator form."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from npufit.graph import parameters
from npufit.graph.node import Array, Node, Shape, TensorType, UnknownError
from npufit.graph.op_types import PRODUCTS, QDQ
from npufit.graph.quantization import IntegerForm, QuantParams, integer_form, quant_of, read_quant

if TYPE_CHECKING:
    from npufit.graph.structure import Graph

HUB_NEIGHBOURS = 256
_SCALARS = frozenset({"min", "max", "value", "k", "axis", "ratio", "training_mode"})
_SAME_AS = {"Upsample": "Resize"}


def is_qdq_node(graph: Graph, node: Node) -> bool:
    """Whether a node is a Q or DQ with constant parameters, and so part of its neighbour rather than an operator.

    In the view of `Graph.as_in_file`, so is a layout node.
    """
    if graph.shown_file and node.name in graph.shown_file.layout_nodes:
        return True
    return node.op in QDQ and graph.constants.issuperset(filter(None, node.inputs[1:]))


@dataclass(frozen=True, eq=False)
class Tensor:
    """An operand or result as real numbers. `shape`, `rank`, `dtype` and `value` raise UnknownError when they must."""

    graph: Graph
    name: str
    qdq_node: Node | None = None  # the DQ that produces this operand, or the Q that consumes this result
    packed: QuantParams | None = None  # in QOperator form the named tensor holds integers with these parameters

    @cached_property
    def quant(self) -> QuantParams | None:
        return quant_of(self.graph, self.qdq_node) if self.qdq_node else self.packed

    @property
    def is_quantized(self) -> bool:
        return self.qdq_node is not None or self.packed is not None

    @property
    def code_type(self) -> np.dtype[Any] | None:
        """The type of its integer values, also of those that it is only planned to get."""
        graph, plan = self.graph, self.graph.source.planned
        if plan is None or self.is_quantized:
            return self.quant.dtype if self.quant else None
        if self.type.dtype != "float32":
            return None
        producer = None if self.is_constant else graph.producers.get(self.name)
        if producer and plan.quantizes(producer):
            return plan.activations
        reader = next(filter(plan.quantizes, graph.consumers(self.name)), None)
        if reader is None:
            return None
        return plan.weights if self.is_constant and reader.op in PRODUCTS else plan.activations

    @property
    def in_integers(self) -> bool:
        """Whether it is quantised, or planned to be. Rules and prices ask this, and rewrites `is_quantized`."""
        return self.is_quantized or (self.graph.source.planned is not None and self.code_type is not None)

    @property
    def type(self) -> TensorType:
        return self.graph.type(self.name)

    @property
    def shape(self) -> Shape:
        shape = self.type.shape
        if shape is None:
            raise UnknownError(f"the shape of {self.name!r} is not static")
        return shape

    @property
    def rank(self) -> int:
        dims = self.type.dims
        if dims is None:
            raise UnknownError(f"the rank of {self.name!r} is not known")
        return len(dims)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        dtype = self.packed.scale.dtype if self.packed else self.type.dtype
        if dtype is None:
            raise UnknownError(f"the type of {self.name!r} is not known")
        return dtype

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    @property
    def is_constant(self) -> bool:
        return self.name in self.graph.constants

    @property
    def value(self) -> Array:
        if not self.is_constant:
            raise UnknownError(f"{self.name!r} is not a constant")
        value = self.graph.value(self.name)
        return self.packed.dequantize(value) if self.packed else value

    @property
    def root(self) -> str:
        """This tensor's name before any Q and DQ. Two operands with one root are the same data."""
        name = self.name
        while (node := self.graph.producers.get(name)) and is_qdq_node(self.graph, node):
            name = node.inputs[0]
        return name

    @property
    def producer(self) -> Op | None:
        """The operator that computes it at run time."""
        node = None if self.is_constant else self.graph.producers.get(self.root)
        return self.graph.op(node) if node else None

    @property
    def aliases(self) -> list[str]:
        """Its name, and the names that it takes through the Q and DQ nodes after it."""
        names = [self.name]
        for name in names:
            names += [node.outputs[0] for node in self.graph.consumers(name) if is_qdq_node(self.graph, node)]
        return names

    @property
    def consumers(self) -> list[Op]:
        graph = self.graph
        readers = dict.fromkeys(node for name in self.aliases for node in graph.consumers(name))
        return [graph.op(node) for node in readers if not is_qdq_node(graph, node) and not graph.is_constant(node)]

    @property
    def is_graph_input(self) -> bool:
        return self.root in self.graph.inputs

    @property
    def is_graph_output(self) -> bool:
        return not self.graph.output_set.isdisjoint(self.aliases)


class Op:
    """A node with its Q/DQ nodes. Operands that only configure it, such as axes or pads, appear in `attrs`."""

    def __init__(self, graph: Graph, node: Node) -> None:
        self.graph, self.node, self.name = graph, node, node.name
        self._consumers: tuple[int, list[Op]] | None = None
        form = integer_form(node)
        is_fixed = form and all(
            name in graph.constants for index, name in enumerate(node.inputs) if name and index not in form.operands
        )
        self.form: IntegerForm | None = form if is_fixed else None
        self.type = self.form.plain_op if self.form else _SAME_AS.get(node.op, node.op)
        if node.domain not in ("", "com.microsoft"):
            self.type = f"{node.domain}.{node.op}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Op) and other.node is self.node

    def __hash__(self) -> int:
        return id(self.node)

    def __repr__(self) -> str:
        return f"Op({self.type} {self.name!r})"

    @cached_property
    def slots(self) -> tuple[Tensor | None, ...]:
        """The data operands by position, with None for an omitted one."""
        if self.form:
            return self._packed_operands(self.form)
        configuring = parameters.input_parameters(self.node, self.graph.opset)
        names = [name for index, name in enumerate(self.node.inputs) if index not in configuring]
        return tuple(self._operand(name) if name else None for name in names)

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        """The data operands that are present."""
        return tuple(tensor for tensor in self.slots if tensor)

    @cached_property
    def parameter_inputs(self) -> dict[str, Tensor]:
        """The configuring operands that arrive as tensors at this opset."""
        names = self.node.inputs
        configuring = parameters.input_parameters(self.node, self.graph.opset)
        return {key: self._operand(names[at]) for at, key in configuring.items() if at < len(names) and names[at]}

    @cached_property
    def outputs(self) -> tuple[Tensor, ...]:
        if self.form:
            scale, zero = (*self.node.inputs, "", "", "")[self.form.output_scale : self.form.output_scale + 2]
            name = self.node.outputs[0]
            return (Tensor(self.graph, name, packed=read_quant(self.graph, scale, zero, name, 1) if scale else None),)
        return tuple(self._result(name) for name in self.node.outputs if name)

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    def input(self, index: int) -> Tensor | None:
        return self.slots[index] if index < len(self.slots) else None

    @cached_property
    def variables(self) -> list[Tensor]:
        """The data operands that are known only at run time."""
        constants = self.graph.constants
        return [tensor for tensor in self.inputs if tensor.name not in constants]

    @cached_property
    def given(self) -> dict[str, Any]:
        """Attributes and constant configuring operands as the file states them, without defaults."""
        settings = self.node.attributes
        for key, tensor in self.parameter_inputs.items():
            if tensor.is_constant and tensor.size:
                values = tuple(tensor.value.reshape(-1).tolist())
                settings[key] = values[0] if key in _SCALARS else values
        return settings

    @cached_property
    def attrs(self) -> parameters.Attributes:
        """Attributes in one form for every opset; see `parameters`. A missing key raises UnknownError."""
        return parameters.normalized(self)

    @property
    def producers(self) -> list[Op]:
        """The operators whose results it needs, through operands of any kind."""
        graph = self.graph
        tensors = [Tensor(graph, name) for name in self.node.reads if name not in graph.constants]
        return list(dict.fromkeys([producer for tensor in tensors if (producer := tensor.producer)]))

    @property
    def consumers(self) -> list[Op]:
        # Every pattern rule walks these, so they are kept for as long as the graph stays the same.
        if self._consumers is None or self._consumers[0] != self.graph.revision:
            found = dict.fromkeys(op for tensor in self.outputs for op in tensor.consumers)
            self._consumers = self.graph.revision, list(found)
        return self._consumers[1].copy()

    @property
    def is_hub(self) -> bool:
        """Whether it has so many operands or readers that a look at it from each of them takes quadratic time."""
        return len(self.node.inputs) > HUB_NEIGHBOURS or self._has_many_readers

    @property
    def _has_many_readers(self) -> bool:
        graph, names = self.graph, list(filter(None, self.node.outputs))
        for name in names:
            if graph.reader_count(name) > HUB_NEIGHBOURS:
                return True
            names += [node.outputs[0] for node in graph.consumers(name) if is_qdq_node(graph, node)]
        return len(names) > HUB_NEIGHBOURS

    @property
    def only_consumer(self) -> Op | None:
        """The next operator, when nothing else needs this one's results."""
        consumers = [] if self._has_many_readers else self.consumers
        is_private = len(consumers) == 1 and not any(tensor.is_graph_output for tensor in self.outputs)
        return consumers[0] if is_private else None

    @property
    def is_quantized(self) -> bool:
        """Whether every real-valued run-time operand and every real-valued result is held as integers."""
        tensors = [*self.variables, *(tensor for tensor in self.outputs if self.graph.is_used(tensor.name))]
        dtypes = [None if tensor.is_quantized else tensor.type.dtype for tensor in tensors]
        has_integers = any(tensor.is_quantized for tensor in tensors) or any(
            dtype in ("int8", "uint8") for dtype in dtypes
        )
        return has_integers and not any(dtype is not None and dtype.kind == "f" for dtype in dtypes)

    @property
    def in_integers(self) -> bool:
        """Whether it is quantised, or planned to be."""
        if self.graph.source.planned is None or self.is_quantized:
            return self.is_quantized
        real = [one for one in (*self.variables, *self.outputs) if one.type.dtype is not None and one.is_float]
        return bool(real) and all(one.in_integers for one in real)

    @property
    def nodes(self) -> list[Node]:
        """The node with the DQ nodes before it and the Q nodes after it."""
        before = [tensor.qdq_node for tensor in self.inputs]
        return list(dict.fromkeys(filter(None, [*before, self.node, *(tensor.qdq_node for tensor in self.outputs)])))

    def _operand(self, name: str) -> Tensor:
        producer = self.graph.producers.get(name)
        is_quantized = producer and producer.op == "DequantizeLinear" and is_qdq_node(self.graph, producer)
        return Tensor(self.graph, name, producer if is_quantized else None)

    def _result(self, name: str) -> Tensor:
        graph = self.graph
        readers = [node for node in graph.consumers(name) if not graph.is_constant(node)]
        is_quantized = readers and all(node.op == "QuantizeLinear" and is_qdq_node(graph, node) for node in readers)
        return Tensor(graph, name, readers[0] if is_quantized and name not in graph.output_set else None)

    def _packed_operands(self, form: IntegerForm) -> tuple[Tensor, ...]:
        graph, names = self.graph, (*self.node.inputs, "", "", "")
        axis = 0 if self.type == "Conv" or self.node.attributes.get("transB") else -1
        quants = [read_quant(graph, names[at + 1], names[at + 2], names[at], axis) for at in form.operands]
        operands = [Tensor(graph, names[at], packed=quant) for at, quant in zip(form.operands, quants)]
        if form.bias is not None and names[form.bias]:
            scale = np.asarray(quants[0].scale * quants[1].scale * self.node.attributes.get("alpha", 1.0), np.float32)
            bias = QuantParams(scale, np.zeros(scale.shape, np.int32), -1 if scale.ndim else None)
            operands.append(Tensor(graph, names[form.bias], packed=bias))
        return tuple(operands)
