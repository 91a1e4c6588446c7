"""Takes a model that is quantised per channel back to float, so that it can be quantised again per tensor."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx

from npufit.errors import InputError
from npufit.graph import Graph, Node, Patch, QuantParams, Tensor, Weight
from npufit.graph.op_types import MOVES, PRODUCTS, QDQ
from npufit.graph.operators import is_qdq_node
from npufit.graph.parameters import with_settings
from npufit.graph.quantization import quant_of
from npufit.graph.rename import by_table, renamed_node
from npufit.numerics.data.spool import Lazy
from npufit.numerics.precision import stated_params
from npufit.numerics.reference import Feeds
from npufit.numerics.streaming import Stream
from npufit.quantization.calibration import measured_ranges
from npufit.quantization.scheme import QuantScheme
from npufit.quantization.writer import QdqWriter
from npufit.quantizer.sampling import spread
from npufit.rewrites.candidate import propose
from npufit.rewrites.reasons import Declined
from npufit.rewrites.registry import all_rewrites
from npufit.rules.target import Target

_MOST_SAMPLES = 64  # that tell which clamps act
_NO_WAY_BACK = "This model cannot be quantised again: {}. Give the float model instead."


def is_for_requantizing(graph: Graph, target: Target) -> bool:
    """Whether its weights have scales per channel, on a chip that is built for one scale a tensor."""
    weights = (op.inputs[1].quant for op in graph.ops() if op.type in PRODUCTS and op.inputs[1].is_constant)
    return not target.scheme.per_channel and any(quant and quant.axis is not None for quant in weights)


@dataclass(frozen=True)
class IntegerEdges:
    """The inputs and outputs of a model that hold integers with a scale. The quantiser sees them as real numbers."""

    quants: dict[str, QuantParams]
    header: onnx.ModelProto

    @classmethod
    def of(cls, graph: Graph) -> "IntegerEdges":
        found = {name: _input_params(graph, name) for name in graph.inputs}
        found |= {name: stated_params(graph, name) for name in graph.outputs}
        quants = {name: quant for name, quant in found.items() if quant and graph.type(name).dtype == quant.dtype}
        return cls(quants, graph.source.header)

    def real_samples(self, samples: Sequence[Feeds]) -> Sequence[Feeds]:
        def real(index: int) -> Feeds:
            feeds = samples[index]
            return feeds | {name: one.dequantize(feeds[name]) for name, one in self.quants.items() if name in feeds}

        return Lazy(range(len(samples)), real)

    def pinned(self, scheme: QuantScheme) -> dict[str, QuantParams]:
        """The same steps in the scheme's type, so that no value is rounded twice on its way in or out."""
        limits, pinned = np.iinfo(scheme.activations), {}
        for name, quant in self.quants.items():
            zero = int(quant.zero_point.flat[0]) - np.iinfo(quant.dtype).min + limits.min
            if quant.axis is None and quant.dtype.itemsize * 8 == scheme.bits and not (scheme.symmetric and zero):
                pinned[name] = QuantParams(quant.scale, np.array(zero, scheme.activations))
        return pinned

    def opened(self, graph: Graph) -> Graph:
        """The graph with real numbers at these edges."""
        inner = {name: graph.fresh_name(f"{name}_codes") for name in self.quants}
        header, writer = onnx.ModelProto(), QdqWriter(graph)
        header.CopyFrom(self.header)
        for info in (*header.graph.input, *header.graph.output):
            if info.name in inner:
                info.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
        for name in filter(inner.__contains__, graph.inputs):
            writer.quantize(name, self.quants[name], name, inner[name])
        writer.nodes += _renamed(graph.nodes, inner)
        for name in filter(inner.__contains__, graph.outputs):
            writer.dequantize(inner[name], self.quants[name], name, name)
        return self._rebuilt(graph, writer, header, dict.fromkeys(inner, np.dtype(np.float32)))

    def closed(self, graph: Graph) -> Graph:
        """The reverse of `opened`. A Q or DQ at an edge whose integers are the edge's own is taken away."""
        renames: dict[str, str] = {}
        dropped: list[Node] = []
        for name, quant in self.quants.items():
            nodes = graph.consumers(name) if name in graph.inputs else [graph.producers[name]]
            is_alone = len(nodes) == 1 and (name in graph.inputs or not graph.consumers(name))
            if is_alone and is_qdq_node(graph, nodes[0]) and quant.same_as(quant_of(graph, nodes[0])):
                integers = nodes[0].outputs[0] if name in graph.inputs else nodes[0].inputs[0]
                if integers not in renames:
                    renames[integers] = name
                    dropped += nodes
                    continue
            renames[name] = graph.fresh_name(f"{name}_real")
        writer = QdqWriter(graph)
        for name in filter(renames.__contains__, graph.inputs):
            writer.dequantize(name, self.quants[name], name, renames[name])
        writer.nodes += _renamed([node for node in graph.nodes if node not in dropped], renames)
        for name in filter(renames.__contains__, graph.outputs):
            writer.quantize(renames[name], self.quants[name], name, name)
        return self._rebuilt(graph, writer, self.header, {name: quant.dtype for name, quant in self.quants.items()})

    def _rebuilt(
        self, graph: Graph, writer: QdqWriter, header: onnx.ModelProto, dtypes: dict[str, np.dtype[np.generic]]
    ) -> Graph:
        elements = {name: onnx.helper.np_dtype_to_tensor_dtype(dtype) for name, dtype in dtypes.items()}
        inputs = {name: one._replace(element=elements.get(name, one.element)) for name, one in graph.inputs.items()}
        source = replace(graph.source, header=header, declared={}, imported=None)
        opsets = graph.opsets | {node.domain: 1 for node in writer.nodes if node.domain not in graph.opsets}
        weights = graph.weights | writer.weights
        return graph.copy(nodes=writer.nodes, inputs=inputs, weights=weights, opsets=opsets, source=source)


def dequantized(graph: Graph, samples: Sequence[Feeds]) -> Graph:
    """A graph with real numbers at its edges, without its rounding, but with the clamps that its Q nodes imply.

    An activation that an exporter left to a Q's range starts at zero, and stays. Another range stays where the samples
    pass it: elsewhere the new range lies within it anyway.
    """
    graph = _in_qdq_form(graph)
    quantizers = [node for node in graph.nodes if node.op == "QuantizeLinear" and not graph.is_constant(node)]
    quants = {node: quant_of(graph, node) for node in quantizers if is_qdq_node(graph, node)}
    stream = Stream(graph, {node.inputs[0] for node in quants})
    reached = measured_ranges(pair for feeds in spread(samples, _MOST_SAMPLES) for pair in stream(feeds))
    nodes: list[Node] = []
    weights = dict(graph.weights)

    def store(key: str, value: float) -> str:
        weights[name := graph.fresh_name(f"clamp_{key}")] = Weight(np.array(value, np.float32))
        return name

    for node in graph.nodes:
        if node.op == "DequantizeLinear" and graph.is_constant(node):
            weights[node.outputs[0]] = Weight(graph.value(node.outputs[0]))
        elif node in quants and (bounds := _clamp(quants[node], reached[node.inputs[0]], graph, node)):
            inputs, attributes = with_settings("Clip", graph.opset, node.inputs[:1], bounds, store)
            nodes.append(Node.make(node.name, "Clip", inputs, node.outputs, attributes, origin=node.origin))
        elif is_qdq_node(graph, node) and not graph.is_constant(node):
            nodes.append(Node.make(node.name, "Identity", node.inputs[:1], node.outputs, origin=node.origin))
        else:
            _require_real(graph, node)
            nodes.append(node)
    return graph.copy(nodes=nodes, weights=weights)


def _clamp(quant: QuantParams, reached: tuple[float, float], graph: Graph, node: Node) -> dict[str, float] | None:
    low, high = quant.range
    writer = Tensor(graph, node.inputs[0]).producer
    is_activation = low == 0 and writer is not None and writer.type in (*PRODUCTS, "Add")
    is_passed = reached[0] < low - quant.step or reached[1] > high + quant.step
    return {"min": low, "max": high} if is_activation or is_passed else None


def _in_qdq_form(graph: Graph) -> Graph:
    graph = graph.copy()
    for node in [op.node for op in graph.ops() if op.form]:
        try:
            patch = propose(all_rewrites()["qoperator-to-qdq"], graph.op(node)).patch
        except Declined as error:
            raise InputError(_NO_WAY_BACK.format(f"{node.op} {node.name!r} has no plain form, as {error}")) from error
        added = {one if one.op in QDQ else replace(one, name=node.name): at for one, at in patch.added.items()}
        graph.apply(Patch(patch.removed, added, patch.weights))
    return graph


def _require_real(graph: Graph, node: Node) -> None:
    """Integers that are only moved about can as well be real numbers. Any other use of them has no float form."""
    if graph.is_constant(node) or node.op in MOVES or (node.op == "Concat" and graph.constants.isdisjoint(node.inputs)):
        return
    for name in node.reads:
        is_integer = graph.type(name).dtype in ("int8", "uint8", "int16", "uint16")
        if node.op in QDQ or (is_integer and name not in graph.constants and stated_params(graph, name)):
            raise InputError(_NO_WAY_BACK.format(f"{node.op} {node.name!r} computes on bare integers or scales"))


def _input_params(graph: Graph, name: str) -> QuantParams | None:
    """Those with which an input is first read as real numbers."""
    names = [name]
    for one in names:
        for op in map(graph.op, graph.consumers(one)):
            if op.type == "DequantizeLinear" and is_qdq_node(graph, op.node):
                return quant_of(graph, op.node)
            if packed := next((tensor.packed for tensor in op.inputs if tensor.name == one), None):
                return packed
            names += op.node.outputs[:1] if op.type in MOVES and op.node.inputs[0] == one else ()
    return None


def _renamed(nodes: Sequence[Node], tensors: dict[str, str]) -> list[Node]:
    return [replace(renamed_node(node, by_table(tensors)), name=node.name) for node in nodes]
