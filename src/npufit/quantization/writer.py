"""Writes Q and DQ nodes, for a whole model or for the nodes of a patch. Only a file's front end makes others."""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from npufit.graph import Array, Graph, Node, Patch, QuantParams, Weight
from npufit.graph.fingerprint import array_digest
from npufit.quantization.parameters import QuantPlan, is_idle_clamp
from npufit.quantization.scheme import OPSET_WITH_16_BITS

_HEAD = 4096  # values


class QdqWriter:
    """Collects nodes, in running order, and their weights. New names begin with a `stem`, and are fresh in `graph`."""

    def __init__(self, graph: Graph, origin: str | None = None) -> None:
        self._graph, self._origin = graph, origin
        self.nodes: list[Node] = []
        self.weights: dict[str, Weight] = {}
        self._stored: dict[Hashable, list[tuple[Array, str]]] = {}

    def quantize(self, tensor: str, quant: QuantParams, stem: str, output: str | None = None) -> str:
        return self._node("QuantizeLinear", f"{stem}_Q", tensor, quant, stem, output)

    def dequantize(self, tensor: str, quant: QuantParams, stem: str, output: str | None = None) -> str:
        return self._node("DequantizeLinear", f"{stem}_DQ", tensor, quant, stem, output)

    def round(self, tensor: str, quant: QuantParams, stem: str, output: str | None = None) -> str:
        """A Q and a DQ in a row."""
        return self.dequantize(self.quantize(tensor, quant, stem), quant, stem, output)

    def constant(self, value: Array, quant: QuantParams | None, stem: str) -> str:
        """A constant as it is, or as integer values behind a DQ of its own."""
        if quant is None:
            return self._store(value, f"{stem}_const")
        return self.dequantize(self._store(value, f"{stem}_quantized", quant), quant, stem)

    def _store(self, value: Array, name: str, quant: QuantParams | None = None) -> str:
        """Adds a weight, once however many operators read it, as the steps of an unrolled GRU do."""
        rounding = quant and (quant.dtype, quant.axis, quant.scale.tobytes(), quant.zero_point.tobytes())
        # The first values tell most weights apart, so that a large one need not be read.
        alike = self._stored.setdefault((name, value.shape, array_digest(value.flat[:_HEAD]), rounding), [])
        for other, stored in alike:
            if value.size <= _HEAD or value is other or np.array_equal(value, other):
                return stored
        alike.append((value, fresh := self._graph.fresh_name(name)))
        self.weights[fresh] = Weight(quant.quantize(value) if quant else value)
        return fresh

    def _node(self, op_type: str, name: str, tensor: str, quant: QuantParams, stem: str, output: str | None) -> str:
        name = self._graph.fresh_name(name)
        output = output or self._graph.fresh_name(f"{name}_out")
        inputs = [tensor, self._store(quant.scale, f"{stem}_scale"), self._store(quant.zero_point, f"{stem}_zero")]
        axis = {} if quant.axis is None else {"axis": quant.axis}
        # At older opsets only ONNX Runtime's own form takes 16 bits.
        domain = "com.microsoft" if quant.dtype.itemsize == 2 and self._graph.opset < OPSET_WITH_16_BITS else ""
        self.nodes.append(Node.make(name, op_type, inputs, [output], axis, domain=domain, origin=self._origin))
        return output


def write_qdq(graph: Graph, plan: QuantPlan) -> Graph:
    """The graph with the plan's Q and DQ nodes. The DQ after a result takes over its name, so outputs keep theirs."""
    writer, activations = QdqWriter(graph), plan.activations
    rounded_inputs: dict[str, str] = {}
    converted: dict[Hashable, str] = {}
    for node in graph.nodes:
        for name in node.inputs:
            if name in graph.inputs and name in activations and name not in rounded_inputs:
                rounded_inputs[name] = writer.round(name, activations[name], name)
        inputs = [rounded_inputs.get(name, name) for name in node.inputs]
        for position, quant in plan.conversions.get(node, {}).items():
            key = (inputs[position], quant.dtype, quant.step, int(quant.zero_point))
            if key not in converted:
                converted[key] = writer.round(inputs[position], quant, f"{node.inputs[position]}_{quant.dtype}")
            inputs[position] = converted[key]
        for position, quant in plan.constants.get(node, {}).items():
            inputs += [""] * (position + 1 - len(inputs))
            fitted = plan.values.get(node, {})
            value = fitted[position] if position in fitted else graph.value(inputs[position])
            inputs[position] = writer.constant(value, quant, inputs[position] or f"{node.name}_bias")
        raw = {name: graph.fresh_name(f"{name}_raw") for name in node.outputs if name in activations}
        outputs = tuple(raw.get(name, name) for name in node.outputs)
        writer.nodes.append(replace(node, inputs=tuple(inputs), outputs=outputs))
        for name in raw:
            writer.round(raw[name], activations[name], name, output=name)
    used = {*graph.outputs, *(name for node in writer.nodes for name in node.reads)}
    weights = {name: weight for name, weight in (graph.weights | writer.weights).items() if name in used}
    opsets = graph.opsets | {node.domain: 1 for node in writer.nodes if node.domain not in graph.opsets}
    return graph.copy(nodes=writer.nodes, weights=weights, opsets=opsets)


def drop_idle_clamps(graph: Graph) -> None:
    """Removes each Relu or Clip that the Q before it has done already. Changes `graph`."""
    for node in [op.node for op in graph.ops() if is_idle_clamp(op)]:
        op = graph.op(node)
        dequantize, quantize = op.inputs[0].qdq_node, op.output.qdq_node
        assert dequantize and quantize
        readers = graph.consumers(quantize.outputs[0])
        renames = {quantize.outputs[0]: dequantize.inputs[0]}
        graph.apply(Patch(tuple(readers), {reader.reading(renames): graph.positions[reader] for reader in readers}))


def round_like(graph: Graph, model: Node, tensor: str, output: str) -> list[Node]:
    """A Q and a DQ from `tensor` to `output`, in the form of an existing Q or DQ and with its scale and zero point."""
    layout = {key: value for key, value in model.attributes.items() if key in ("axis", "block_size")}
    rounding = model.attributes if model.op == "QuantizeLinear" else layout
    first, second = graph.fresh_name(f"{output}_Q"), graph.fresh_name(f"{output}_DQ")
    integers, quant = graph.fresh_name(f"{first}_out"), model.inputs[1:]
    domain, origin = model.domain, model.origin
    return [
        Node.make(first, "QuantizeLinear", (tensor, *quant), [integers], rounding, domain=domain, origin=origin),
        Node.make(second, "DequantizeLinear", (integers, *quant), [output], layout, domain=domain, origin=origin),
    ]
