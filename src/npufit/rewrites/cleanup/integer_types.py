"""Moves a QDQ model between int8 and uint8. Integer values and zero points shift by 128, so real ones stay."""

from dataclasses import replace
from typing import Any

import numpy as np

from npufit.graph import Array, Graph, Node, Weight
from npufit.graph.op_types import PRODUCTS
from npufit.graph.operators import is_qdq_node
from npufit.graph.quantization import quant_of
from npufit.quantization.writer import round_like
from npufit.rewrites.registry import require

_EIGHT_BITS = (np.dtype(np.int8), np.dtype(np.uint8))


def with_integer_types(graph: Graph, activations: np.dtype[Any], weights: np.dtype[Any]) -> Graph:
    """Integers that a model input, an output or an operator holds keep their type, and get a Q and DQ beside them."""
    require(not any(op.form for op in graph.ops()), "it has operators in QOperator form")
    shifter = _Shifter(graph.copy(), activations, weights)
    nodes = [new for node in graph.nodes for new in shifter.replacement(node)]
    require(shifter.weights, f"its activations are {activations} already")
    used = {*graph.outputs, *(name for node in nodes for name in node.reads)}
    kept = {name: weight for name, weight in (graph.weights | shifter.weights).items() if name in used}
    return graph.copy(nodes=nodes, weights=kept)


class _Shifter:
    def __init__(self, graph: Graph, activations: np.dtype[Any], weights: np.dtype[Any]) -> None:
        self.graph, self.activation_type, self.weight_type = graph, activations, weights
        self.weights: dict[str, Weight] = {}

    def replacement(self, node: Node) -> list[Node]:
        graph = self.graph
        if not is_qdq_node(graph, node) or quant_of(graph, node).dtype not in _EIGHT_BITS:
            return [node]
        if graph.is_constant(node):
            return [self._constant(node)]
        if quant_of(graph, node).dtype == self.activation_type:
            return [node]
        is_quantize = node.op == "QuantizeLinear"
        if self._is_private(node.outputs[0] if is_quantize else node.inputs[0]):
            return [self._with_shifted_zero(node)]
        real, shifted = graph.fresh_name(f"{node.name}_real"), self._with_shifted_zero(node)
        if is_quantize:
            return [*round_like(graph, shifted, node.inputs[0], real), replace(node, inputs=(real, *node.inputs[1:]))]
        return [replace(node, outputs=(real,)), *round_like(graph, shifted, real, node.outputs[0])]

    def _is_private(self, integers: str) -> bool:
        """Whether only Q and DQ nodes see this integer tensor."""
        graph = self.graph
        producer, readers = graph.producers.get(integers), graph.consumers(integers)
        if producer is None or producer.op != "QuantizeLinear" or integers in graph.output_set:
            return False
        return is_qdq_node(graph, producer) and all(
            one.op == "DequantizeLinear" and is_qdq_node(graph, one) for one in readers
        )

    def _constant(self, node: Node) -> Node:
        graph, quant = self.graph, quant_of(self.graph, node)
        readers = graph.consumers(node.outputs[0])
        is_weight = any(one.op in PRODUCTS and one.inputs[1] == node.outputs[0] for one in readers)
        wanted = self.weight_type if is_weight else self.activation_type
        if node.op != "DequantizeLinear" or quant.dtype == wanted or (quant.axis is not None and not is_weight):
            return node
        integers = self._weight(f"{node.name}_quantized", _shifted(graph.value(node.inputs[0])))
        shifted = self._with_shifted_zero(node)
        return replace(shifted, inputs=(integers, *shifted.inputs[1:]))

    def _with_shifted_zero(self, node: Node) -> Node:
        shape = self.graph.value(node.inputs[1]).shape
        zero = _shifted(quant_of(self.graph, node).zero_point).reshape(shape)
        # The zero point alone now states the type.
        stated = node.with_attributes({"output_dtype": None}) if node.op == "QuantizeLinear" else node
        return replace(stated, inputs=(*node.inputs[:2], self._weight(f"{node.name}_zero", zero)))

    def _weight(self, stem: str, value: Array) -> str:
        name = self.graph.fresh_name(stem)
        self.weights[name] = Weight(value)
        return name


def _shifted(integers: Array) -> Array:
    offset, dtype = (128, np.uint8) if integers.dtype == np.int8 else (-128, np.int8)
    return np.asarray(integers.astype(np.int16) + offset).astype(dtype)
