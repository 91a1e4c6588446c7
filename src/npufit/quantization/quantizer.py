"""Drives ONNX Runtime's QDQ quantiser.

Its time grows with the square of the graph's size, so it gets a slice of the model at a time. It derives new names by
adding suffixes such as "_scale", which real models use too, so it gets numbers for names.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import onnx
from onnx import helper, numpy_helper

from npufit.graph import Graph, Node, Op, Patch, QuantParams, Weight
from npufit.graph.op_types import AFFINE_NORMS, PRODUCTS
from npufit.quantization.grids import Plan
from npufit.rewrites.style import Style
from npufit.rewrites.weight_grids import has_channel_scales

_SLICE_OPERATORS = 16
_NUMBERED = re.compile(r"t([0-9]+)t(.*)")
# Without a floor, a channel of zeros gets the scale 1, which ruins its bias.
_SMALLEST_RANGE = 1e-7


def apply_plan(graph: Graph, plan: Plan, style: Style) -> Graph:
    assembly, ops = _Assembly(graph), list(graph.ops())
    for start in range(0, len(ops), _SLICE_OPERATORS):
        piece = _Slice(graph, ops[start : start + _SLICE_OPERATORS], plan, style)
        assembly.take(piece, piece.quantized())
    nodes = [node for node in graph.nodes if graph.is_constant(node)] + assembly.nodes
    opsets = graph.opsets | {node.domain: 1 for node in nodes if node.domain not in graph.opsets}
    result = graph.copy(nodes=nodes, weights=graph.weights | assembly.weights, opsets=opsets)
    _drop_idle_clamps(result)
    return result.copy(weights={name: weight for name, weight in result.weights.items() if result.is_used(name)})


def _drop_idle_clamps(graph: Graph) -> None:
    """A Relu or Clip whose grid reaches no further than it does is done by the Q before it.

    ONNX Runtime would drop them all, and with them the lower bound of a Clip(1, 5).
    """
    for node in [op.node for op in graph.ops() if op.type in ("Relu", "Clip")]:
        op = graph.op(node)
        source, grid = op.inputs[0], op.output.quant
        if not (grid and source.qdq_node and op.output.qdq_node and grid.same_as(source.quant)):
            continue
        if any(not setting.is_constant for setting in op.parameter_inputs.values()):
            continue
        low, high = grid.range
        bounds = (0.0, high) if op.type == "Relu" else (op.attrs["min"], op.attrs["max"])
        if bounds[0] - low < grid.step / 2 and high - bounds[1] < grid.step / 2:
            codes = op.output.qdq_node.outputs[0]
            readers = graph.consumers(codes)
            rewired = {one.reading({codes: source.qdq_node.inputs[0]}): graph.positions[one] for one in readers}
            graph.apply(Patch(tuple(readers), rewired))


class _Slice:
    """Some operators as a model for the quantiser. Every result is an output, so its DQ node gets its name."""

    def __init__(self, graph: Graph, ops: Sequence[Op], plan: Plan, style: Style) -> None:
        self.graph, self.ops, self.plan, self.style = graph, ops, plan, style
        self.names: list[str] = []  # the model's name for each number
        self.inputs: dict[str, str] = {}
        self._body = onnx.GraphProto()
        self._numbers: dict[str, str] = {}
        self._grids: dict[str, QuantParams] = {}
        self._per_tensor: list[str] = []
        for index, op in enumerate(ops):
            self._add(op, index)

    def quantized(self) -> onnx.GraphProto:
        from onnxruntime.quantization import QDQQuantizer, QuantType
        from onnxruntime.quantization.calibrate import CalibrationMethod, TensorsData
        from onnxruntime.quantization.quant_utils import add_infer_metadata

        types = {"int8": QuantType.QInt8, "uint8": QuantType.QUInt8, "int16": QuantType.QInt16}
        types["uint16"] = QuantType.QUInt16
        activations, weights = types[self.style.activations.name], types[self.style.weights.name]
        overrides: dict[str, list[dict[str, Any]]] = {name: [{"quant_type": weights}] for name in self._per_tensor}
        for name, grid in self._grids.items():
            overrides[name] = [{"scale": grid.scale, "zero_point": grid.zero_point, "quant_type": activations}]
        run_time = {value.name for value in (*self._body.input, *self._body.output)}
        ranges = {name: (-grid.scale, +grid.scale) for name, grid in self._grids.items() if name in run_time}
        model = helper.make_model(self._body, opset_imports=[helper.make_opsetid("", self.graph.opset)])
        add_infer_metadata(model)
        quantizer = QDQQuantizer(
            model,
            per_channel=self.style.per_channel and self.graph.opset >= 13,
            reduce_range=False,
            weight_qType=weights,
            activation_qType=activations,
            tensors_range=TensorsData(CalibrationMethod.MinMax, ranges),  # it wants them, but the overrides decide
            nodes_to_quantize=[],
            nodes_to_exclude=[],
            op_types_to_quantize=list(PRODUCTS | AFFINE_NORMS),
            extra_options={
                "TensorQuantOverrides": overrides,
                "MinimumRealRange": _SMALLEST_RANGE,
                "UseQDQContribOps": self.style.activations.itemsize == 2 and self.graph.opset < 21,
            },
        )
        for name in self._grids:
            quantizer.quantize_activation_tensor(name)
        result: onnx.ModelProto = quantizer.quantize_model()
        return result.graph

    def _add(self, op: Op, index: int) -> None:
        is_weighted = op.node in self.plan.operators and op.type in PRODUCTS | AFFINE_NORMS
        inputs = [self._operand(op, position, is_weighted) for position in range(len(op.node.inputs))]
        while inputs and not inputs[-1]:
            inputs.pop()
        outputs = [self._activation(name, self._body.output) if name else "" for name in op.node.outputs]
        # Only what the quantiser needs to see: given a Gemm's beta, it would drop it.
        attributes = {"transB": op.attrs["transB"]} if is_weighted and op.type == "Gemm" else {}
        op_type = op.type if is_weighted else "Other"
        self._body.node.append(helper.make_node(op_type, inputs, outputs, str(index), None, None, None, **attributes))

    def _operand(self, op: Op, position: int, is_weighted: bool) -> str:
        name = op.node.inputs[position]
        if not name:
            return ""
        if name not in self.graph.constants:
            if name not in self._numbers:
                self.inputs[self._activation(name, self._body.input)] = name
            return self._numbers[name]
        number = self._number(name)  # a number for each use, since each may need another grid
        is_data = all(tensor.name != name for tensor in op.parameter_inputs.values()) or not position
        grid = self.plan.constants.get((op.node, name)) if is_data and not (is_weighted and position) else None
        if grid or (is_weighted and position in (1, 2)):
            self._body.initializer.append(numpy_helper.from_array(self.graph.value(name), number))
        if grid:
            self._grids[number] = grid
        elif is_weighted and position == 1 and not has_channel_scales(op):
            self._per_tensor.append(number)
        return number

    def _activation(self, name: str, listing: Any) -> str:
        number = self._numbers[name] = self._number(name)
        listing.append(helper.make_tensor_value_info(number, self.graph.type(name).element, None))
        if name in self.plan.activations:
            self._grids[number] = self.plan.activations[name]
        return number

    def _number(self, name: str) -> str:
        self.names.append(name)
        return f"t{len(self.names) - 1}t"


class _Assembly:
    """Joins the quantised slices, in the model's own order and under its own names."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.nodes: list[Node] = []
        self.weights: dict[str, Weight] = {}
        self._dequantized: dict[str, str] = {}  # the model's inputs, by the name that their readers use
        self._stored: dict[tuple[object, ...], str] = {}

    def take(self, piece: _Slice, body: onnx.GraphProto) -> None:
        self._piece, self._renamed = piece, dict[str, str]()
        self._initializers = {tensor.name: tensor for tensor in body.initializer}
        self._producers = {proto.output[0]: proto for proto in body.node if not proto.name.isdecimal()}
        for op, proto in zip(piece.ops, (proto for proto in body.node if proto.name.isdecimal()), strict=True):
            inputs = tuple(map(self._read, proto.input))
            inputs += op.node.inputs[len(inputs) :]
            self.nodes.append(replace(op.node, inputs=inputs, outputs=tuple(map(self._name, proto.output))))
            for result in filter(None, proto.output):
                self._read(result.partition("_")[0])

    def _read(self, name: str) -> str:
        """The model's name for a tensor of the slice. The Q and DQ nodes that compute it are added on first use."""
        if name in self._renamed or not name:
            return self._renamed.get(name, name)
        proto, source = self._producers.get(name), self._piece.inputs.get(name.partition("_")[0])
        if proto is None:
            return self._constant(name) if name in self._initializers else self._name(name)
        is_entering = source is not None and proto.op_type == "DequantizeLinear"
        if source and is_entering and (source not in self.graph.inputs or source in self._dequantized):
            return self._dequantized.get(source, source)  # an earlier slice has quantised it
        inputs = list(map(self._read, proto.input))
        attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in proto.attribute}
        stem, suffix = self._parts(name)
        if stem in self.graph.constants and not suffix:  # the DQ of a bias takes the bias's own name
            self._renamed[name] = self.graph.fresh_name(f"{stem}_DequantizeLinear_Output")
        node_name, result = self._name(proto.name), self._name(name)
        self.nodes.append(Node.make(node_name, proto.op_type, inputs, [result], attributes, domain=proto.domain))
        if source and is_entering:
            self._dequantized[source] = result
        return result

    def _constant(self, name: str) -> str:
        """Weights that several operators share, as in an unrolled GRU, are stored once."""
        tensor = self._initializers[name]
        array = numpy_helper.to_array(tensor)
        key = (*self._parts(name), array.dtype, array.shape, array.tobytes())
        if key not in self._stored:
            self._stored[key] = self._name(name)
            if self._stored[key] not in self.graph.constants:
                self.weights[self._stored[key]] = Weight(array)
        return self._stored[key]

    def _name(self, name: str) -> str:
        if name and name not in self._renamed:
            stem, suffix = self._parts(name)
            self._renamed[name] = self.graph.fresh_name(stem + suffix) if suffix else stem
        return self._renamed.get(name, name)

    def _parts(self, name: str) -> tuple[str, str]:
        found = _NUMBERED.fullmatch(name)
        assert found, name
        return self._piece.names[int(found[1])], found[2]
