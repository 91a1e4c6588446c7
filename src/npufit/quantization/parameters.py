"""The policy: which scale and zero point each tensor gets, in a whole model and in what a rewrite adds."""

from collections import ChainMap
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from npufit.graph import Array, Graph, Node, Op, QuantParams, Tensor
from npufit.graph.features.ranges import Range
from npufit.graph.op_types import AFFINE_NORMS, MOVES, PRODUCTS
from npufit.graph.parameters import input_parameters
from npufit.quantization.calibration import finite_range
from npufit.quantization.scheme import OPSET_WITH_CHANNEL_SCALES, QuantScheme

_WEIGHT, _BIAS = 1, 2  # their positions among an operator's inputs
_LARGEST_WEIGHT = 127  # as an integer value
_SMALLEST_PEAK = 1e-7  # of a channel's weights; below it, the scale of the bias could round to zero
_BIAS_HEADROOM = 1.0001  # for the rounding of the scales to float32
_PROBED_VALUES = 24
_LARGEST_OPERAND = 1e30  # stands for an infinite mask
_SIGNED_16_BITS = QuantScheme(np.dtype(np.int16), symmetric=True)


@dataclass
class QuantPlan:
    """The parameters of a whole model. A tensor that it does not name stays in float."""

    activations: dict[str, QuantParams] = field(default_factory=dict)
    constants: dict[Node, dict[int, QuantParams]] = field(default_factory=dict)  # by reader and input position
    # What to store in place of those constants: weights as they were rounded, and corrected or added biases.
    values: dict[Node, dict[int, Array]] = field(default_factory=dict)
    # Run-time operands that their reader takes with other parameters than they are written with.
    conversions: dict[Node, dict[int, QuantParams]] = field(default_factory=dict)

    def operand(self, node: Node, position: int) -> QuantParams:
        """The parameters with which a node reads one of `activations`."""
        return self.conversions.get(node, {}).get(position) or self.activations[node.inputs[position]]


def plan_parameters(
    graph: Graph,
    ranges: Mapping[str, Range],
    scheme: QuantScheme,
    in_float: Collection[Node] = (),
    pinned: Mapping[str, QuantParams] | None = None,
) -> QuantPlan:
    """Chooses the parameters of every operator but those `in_float`. `ranges` covers their `real_tensors`."""
    plan = QuantPlan()
    activations = plan.activations
    for name, quant in (pinned or {}).items():
        while name in ranges and name not in activations:  # and back through what only moves it
            activations[name], writer = quant, Tensor(graph, name).producer
            if writer and writer.node not in in_float and keeps_parameters(writer):
                name = writer.inputs[0].name
    for op in graph.ops():
        if op.node in in_float:
            continue
        for tensor in real_tensors(op):
            if tensor.name not in activations:
                activations[tensor.name] = _inherited(op, tensor, ranges, activations) or scheme.covering(
                    *ranges[tensor.name]
                )
        constants = {tensor.name: tensor for tensor in op.inputs if tensor.is_constant}
        operands: Mapping[str, QuantParams] = activations
        if op.type in scheme.signed_operand and op.slots[1:] and (name := op.node.inputs[_WEIGHT]) in activations:
            plan.conversions[op.node] = {_WEIGHT: _SIGNED_16_BITS.covering(*activations[name].range)}
            operands = ChainMap({name: plan.operand(op.node, _WEIGHT)}, activations) if op.slots[2:] else operands
        chosen = plan.constants[op.node] = constant_parameters(op, constants, operands, scheme)
        if op.type in MOVES and 0 in chosen:  # a table that is looked up
            activations[op.output.name] = chosen[0]
    return plan


def _inherited(
    op: Op, tensor: Tensor, ranges: Mapping[str, Range], settled: Mapping[str, QuantParams]
) -> QuantParams | None:
    """The parameters that a result takes from an operand.

    One that is always zero has no step of its own, and an arbitrary one can overflow the rescaling in its reader.
    """
    if tensor.name not in op.node.outputs:
        return None
    if keeps_parameters(op) and op.inputs[0].name in settled:
        return settled[op.inputs[0].name]
    operands = (settled[one.name] for one in op.variables if one.name in settled)
    return None if any(ranges[tensor.name]) else next(operands, None)


def real_tensors(op: Op) -> list[Tensor]:
    """The run-time operands and the results that can be quantised."""
    results = (tensor for tensor in op.outputs if op.graph.is_used(tensor.name))
    return [tensor for tensor in (*op.variables, *results) if tensor.type.dtype == "float32"]


def keeps_parameters(op: Op) -> bool:
    """Whether its result takes the parameters of its first operand.

    Integer kernels that only copy or interpolate values need the same on both sides.
    """
    if op.type == "Pad":
        return bool(op.attrs.get("value") == 0)
    return op.type in MOVES or op.type == "TopK" or (op.type == "Resize" and op.attrs["mode"] != "cubic")


def is_idle_clamp(op: Op) -> bool:
    """Whether it is a Relu or Clip that the Q before it has done already, since its parameters reach no further."""
    if op.type not in ("Relu", "Clip") or not all(setting.is_constant for setting in op.parameter_inputs.values()):
        return False
    quant = op.output.quant
    if quant is None or not quant.same_as(op.inputs[0].quant):
        return False
    low, high = quant.range
    bounds = (0.0, high) if op.type == "Relu" else (op.attrs["min"], op.attrs["max"])
    return bool(bounds[0] - low < quant.step / 2 and high - bounds[1] < quant.step / 2)


def constant_parameters(
    op: Op,
    constants: Mapping[str, Tensor],
    settled: Mapping[str, QuantParams],
    scheme: QuantScheme,
    known: Sequence[QuantParams] = (),
) -> dict[int, QuantParams]:
    """The parameters of each constant operand that is quantised, by its position among the node's inputs.

    `constants` gives the tensor that holds each one's value. `settled` has the parameters of the activations, and
    of the constants that are to keep theirs where they can. `known` are those of constants that the values may have
    been taken from, which then get their own integer values back.
    """
    names = [tensor.name for tensor in (*op.inputs, *op.outputs) if tensor.name not in constants]
    activations = {name: settled[name] for name in names if name in settled}
    if not activations or not constants:
        return {}
    scheme = replace(scheme, activations=next(iter(activations.values())).dtype)
    settings = input_parameters(op.node, op.graph.opset)
    operands = {position: activations[name] for position, name in enumerate(op.node.inputs) if name in activations}
    chosen: dict[int, QuantParams] = {}
    for position, name in enumerate(op.node.inputs):
        if position in settings or name not in constants or constants[name].dtype != "float32":
            continue
        if op.type == "BatchNormalization" and position > _BIAS:
            continue  # the mean and the variance span too many orders of magnitude for one scale
        own, is_weighted = settled.get(name), op.type in PRODUCTS | AFFINE_NORMS and 0 in operands
        if is_weighted and position == _BIAS and _WEIGHT in operands:
            wanted = bias_parameters(operands[0], operands[_WEIGHT])
            quant = own if own and np.allclose(own.scale, wanted.scale, 1e-6, 0) else wanted
        elif own and own.dtype.itemsize <= 2 and (own.axis is None or is_weighted):
            quant = own
        elif is_weighted and position == _WEIGHT:
            quant = _weight_parameters(op, constants, operands[0], scheme, known)
        else:
            value = constants[name].value
            joined = [activations[op.output.name]] if op.type == "Concat" and op.output.name in activations else []
            beside = [] if value.any() else activations.values()  # zeros have no step of their own
            same_type = [one for one in (*joined, *known, *beside) if one.dtype == scheme.activations]
            quant = _holding(value, same_type) or operand_parameters(_effective(op, value, activations), scheme)
        chosen[position] = operands[position] = quant
    return chosen


def operand_parameters(value: Array, scheme: QuantScheme) -> QuantParams:
    """For a constant that is added, multiplied or joined like an activation.

    A slightly coarser scale is taken where it holds a scalar, an exponent or a detector's anchors without any error.
    """
    value = np.clip(np.nan_to_num(value), -_LARGEST_OPERAND, _LARGEST_OPERAND)
    low, high = float(value.min(initial=0)), float(value.max(initial=0))
    covering, integers = scheme.covering(low, high), np.iinfo(scheme.activations)
    gaps = np.diff(np.unique(np.append(value, 0)))
    if not gaps.size or gaps.min() < covering.step * 0.999:
        return covering
    step = np.float32(gaps.min() / 2 ** max(0, int(np.log2(gaps.min() / covering.step))))
    zero = 0 if scheme.symmetric else integers.min - round(low / float(step))
    exact = QuantParams(np.array(step), np.array(min(zero, integers.max), scheme.activations))
    return exact if holds_exactly(exact, value) else covering


def bias_parameters(data: QuantParams, weight: QuantParams) -> QuantParams:
    """int32, on the scale of the accumulator that integer kernels add the bias to."""
    scale = np.asarray(data.scale * weight.scale, np.float32)
    return QuantParams(scale, np.zeros(scale.shape, np.int32), 0 if scale.ndim else None)


def holds_exactly(quant: QuantParams, value: Array) -> bool:
    return np.array_equal(quant.dequantize(quant.quantize(value)), value)


def _holding(value: Array, offered: Sequence[QuantParams]) -> QuantParams | None:
    """The first of the parameters with a single scale that holds the value exactly."""
    return next((quant for quant in offered if quant.axis is None and holds_exactly(quant, value)), None)


def _effective(op: Op, value: Array, activations: Mapping[str, QuantParams]) -> Array:
    """A constant operand without the extremes, such as an infinite mask, at which the result saturates anyway."""
    others = [activations[tensor.name].range for tensor in op.inputs if tensor.name in activations]
    if op.output.name in activations:
        low, high = np.clip(activations[op.output.name].range, -_LARGEST_OPERAND, _LARGEST_OPERAND).tolist()
        if op.type in ("Where", "Concat", "Max", "Min"):
            return np.clip(value, low, high)
        if op.type == "Add" and others:
            return np.clip(value, low - others[0][1], high - others[0][0])
        if op.type == "Mul" and others:  # from here on, even an 8-bit step of the other operand saturates
            largest = max(-low, high) * 255 / (others[0][1] - others[0][0])
            return np.clip(value, -largest, largest)
    return value


def _weight_parameters(
    op: Op, constants: Mapping[str, Tensor], data: QuantParams, scheme: QuantScheme, known: Sequence[QuantParams]
) -> QuantParams:
    """For the weights of a product or the gain of a normalisation: 8 bits, and symmetric where they are signed."""
    value = constants[op.inputs[_WEIGHT].name].value
    is_per_channel = scheme.per_channel or any(quant.axis is not None for quant in known)
    axis = _channel_axis(op) if is_per_channel and op.graph.opset >= OPSET_WITH_CHANNEL_SCALES else None
    rows = value.reshape(1, -1) if axis is None else np.moveaxis(value, axis, 0).reshape(value.shape[axis], -1)

    # The scale of the bias follows from that of the weights. Below `finest`, the bias would overflow its int32.
    bias = next((constants[one.name].value for one in op.inputs[_BIAS:][:1] if one.name in constants), None)
    bias_peaks = np.zeros(len(rows)) if bias is None else _peaks(bias.reshape(len(rows), -1))
    finest = bias_peaks / (data.step * np.iinfo(np.int32).max)
    if op.type in scheme.signed_operand and op.type in AFFINE_NORMS and data.dtype.itemsize == 2:
        wide = _SIGNED_16_BITS.covering(*finite_range(value))
        return QuantParams(_with_room(wide.scale, finest.max()), wide.zero_point)
    if own := _holding(value, [one for one in known if one.dtype.itemsize == 1 and (one.step >= finest).all()]):
        return own
    scales = _with_room(_symmetric_scales(rows, known), finest)
    if len(set(scales.tolist())) != 1:  # scales per channel stay signed, as every toolchain wants them
        return QuantParams(scales, np.zeros(scales.shape, np.int8), axis)

    scale = scales.reshape(-1)[:1].reshape(())
    if data.dtype.kind != "u" or (scheme.weights.kind != "u" and op.type not in AFFINE_NORMS):
        return QuantParams(scale, np.zeros((), np.int8))
    shifted = QuantParams(scale, np.array(128, np.uint8))
    if np.allclose(shifted.dequantize(shifted.quantize(value)), value, 1e-6, 0):
        return shifted
    covering = QuantScheme(np.dtype(np.uint8)).covering(*finite_range(value))
    return QuantParams(_with_room(covering.scale, finest.max()), covering.zero_point)


def _channel_axis(op: Op) -> int | None:
    """The axis of the weights that is the output channel, if there is one and the bias has one value for each."""
    if op.type == "Conv":
        return 0
    if op.type == "ConvTranspose" and op.attrs["group"] == 1:
        return 1
    if op.type == "Gemm" and all(bias.shape == op.output.shape[1:] for bias in op.inputs[_BIAS:]):
        return 0 if op.attrs["transB"] else 1
    return 1 if op.type == "MatMul" and op.inputs[_WEIGHT].rank == 2 else None


def _symmetric_scales(rows: Array, known: Sequence[QuantParams]) -> Array:
    """An int8 scale for each row: one that holds it exactly, or else the one that just reaches its peak."""
    peaks = _peaks(rows)
    scales = np.maximum(peaks, _SMALLEST_PEAK) / _LARGEST_WEIGHT
    # Interpolation weights such as 1/4 and 3/4 are exact on a power-of-two scale.
    binary = (2.0 ** np.ceil(np.log2(scales))).astype(np.float32)
    scales = np.where(_are_multiples(rows, binary[:, None]), binary, scales)
    offered = np.unique(np.concatenate([np.zeros(0, np.float32), *(quant.scale.reshape(-1) for quant in known)]))
    if offered.size:
        scales = np.array([_exact_scale(row, offered) or scale for row, scale in zip(rows, scales)])
    elif peaks.any():
        scales[peaks == 0] = scales[peaks > 0].min()  # any scale holds zeros, and their bias needs a fine one
    return scales


def _exact_scale(row: Array, scales: Array) -> float | None:
    """The finest of `scales`, which ascend, that holds the row exactly. Its first values rule out most of them."""
    values = row[row != 0]
    fitting = scales[np.abs(values).max(initial=0) <= scales * (_LARGEST_WEIGHT + 1.01)]
    for scale in fitting[_are_multiples(values[:_PROBED_VALUES], fitting[:, None])]:
        if holds_exactly(QuantParams(scale, np.zeros((), np.int8)), values):
            return float(scale)
    return None


def _are_multiples(rows: Array, scales: Array) -> Array:
    return np.asarray((np.rint(rows / scales) * scales == rows).all(1))


def _peaks(rows: Array) -> Array:
    return np.asarray(np.abs(rows).max(1, initial=0, where=np.isfinite(rows)), np.float64)


def _with_room(scales: Array, finest: Array) -> Array:
    return np.where(scales < finest, finest * _BIAS_HEADROOM, scales).astype(np.float32)
