"""Keeps a Concat from wiping out its narrow inputs: by scaling them up inside the model, by float at its end."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from npufit.graph import Array, Graph, Node, Op, Patch, Weight
from npufit.graph.features.ranges import WIPED_OUT_BELOW_STEPS, Range
from npufit.numerics.reference import Feeds
from npufit.quantization.calibration import calibrate, moves_to_outputs
from npufit.quantization.parameters import real_tensors
from npufit.quantization.scheme import QuantScheme
from npufit.quantizer.coverage import left_in_float

_SMALLEST_GAIN = 4


def guard_concats(graph: Graph, scheme: QuantScheme, samples: Sequence[Feeds]) -> tuple[list[str], int]:
    """Balances the inner Concats of `graph`. Returns the nodes that must stay in float, and the inputs scaled up.

    Rewritten as something else, those nodes would wipe out an input unnoticed.
    """
    in_float = left_in_float(graph, ())
    concats = [op for op in graph.ops() if op.type == "Concat" and op.node not in in_float]
    inner = [op for op in concats if _feeds_only_weights(op)]
    endings = [op for op in concats if moves_to_outputs(op, in_float)]
    names = {tensor.name for op in (*inner, *endings) for tensor in real_tensors(op)}
    ranges = calibrate(graph, names, samples, scheme.bits) if names else {}
    wiping = [node.name for node in wiping_concats(graph, in_float, ranges, scheme)]
    return wiping, _balance(graph, [op.name for op in inner], ranges)


def wiping_concats(
    graph: Graph, in_float: Collection[Node], ranges: Mapping[str, Range], scheme: QuantScheme
) -> dict[Node, str]:
    """The Concats before an output in which one scale for all inputs would wipe one out, and the moves after them."""
    reasons: dict[Node, str] = {}
    for op in graph.ops():
        if op.type == "Concat" and op.output.name in ranges:
            step = scheme.covering(*ranges[op.output.name]).step
            spans = {one.name: ranges[one.name][1] - ranges[one.name][0] for one in op.variables if one.name in ranges}
            wiped = [name for name, span in spans.items() if 0 < span < WIPED_OUT_BELOW_STEPS * step]
            if wiped and (ending := moves_to_outputs(op, in_float)):
                reason = f"one scale for all inputs of {op.name!r} would wipe out {wiped[0]!r}"
                reasons |= {one.node: reason for one in ending}
    return reasons


def _feeds_only_weights(op: Op) -> bool:
    """Whether every reader of a Concat multiplies it by constant weights, along the joined axis."""
    is_plain = op.output.type.dtype == "float32" and op.output.type.shape is not None
    if not is_plain or op.output.is_graph_output or not op.consumers:
        return False
    return all(_weight_axis(reader, op) is not None for reader in op.consumers)


def _balance(graph: Graph, names: Collection[str], ranges: Mapping[str, Range]) -> int:
    """Multiplies narrow inputs up, and their weights down. Changes `graph`, and returns the number of inputs.

    A narrow input matters only as far as its weights are larger than the others, so that ratio limits the gain too.
    """
    balanced = 0
    for node in filter(None, map(graph.node, names)):
        op = graph.op(node)
        spans = np.array([np.ptp(ranges.get(tensor.name, (0, 0))) for tensor in op.inputs])
        sizes = [tensor.shape[op.attrs["axis"]] for tensor in op.inputs]
        if not spans.any() or not all(sizes):
            continue
        with np.errstate(divide="ignore", invalid="ignore"):
            peaks = np.max([_weight_peaks(reader, op, sizes) for reader in op.consumers], axis=0)
            wanted = np.minimum(spans.max() / spans, peaks / peaks[spans.argmax()])
            gains = np.where((spans > 0) & (wanted >= _SMALLEST_GAIN), 2 ** np.floor(np.log2(wanted)), 1)
        if (gains > 1).any():
            graph.apply(_rescaled(op, gains.astype(np.float32), sizes))
            balanced += int((gains > 1).sum())
    return balanced


def _weight_axis(reader: Op, concat: Op) -> int | None:
    """The axis of the reader's weights that meets the joined axis, or None when it has no such weights."""
    if reader.type not in ("Conv", "Gemm", "MatMul") or reader.variables != [reader.inputs[0]]:
        return None
    axis = concat.attrs["axis"]
    if reader.type == "Conv":
        return 1 if axis == 1 and reader.attrs["group"] == 1 else None
    is_plain = axis == concat.output.rank - 1 and reader.inputs[1].rank == 2 and not reader.attrs.get("transA")
    return reader.attrs.get("transB", 0) if is_plain else None


def _weight_peaks(reader: Op, concat: Op, sizes: list[int]) -> list[float]:
    parts = np.split(np.abs(reader.inputs[1].value), np.cumsum(sizes)[:-1], _weight_axis(reader, concat) or 0)
    return [float(part.max()) for part in parts]


def _rescaled(op: Op, gains: Array, sizes: list[int]) -> Patch:
    graph, position = op.graph, op.graph.positions[op.node]
    weights, nodes, inputs = {}, [], list(op.node.inputs)
    for index in np.flatnonzero(gains > 1):
        name, gain, raised = (graph.fresh_name(f"{op.name}_{role}") for role in ("Mul", "gain", "raised"))
        weights[gain] = Weight(np.array(gains[index]))
        nodes.append(Node.make(name, "Mul", [inputs[index], gain], [raised], origin=op.node.origin))
        inputs[index] = raised
    nodes.append(Node.make(op.name, "Concat", inputs, op.node.outputs, op.node.attributes, origin=op.node.origin))
    added = {node: (*position, index) for index, node in enumerate(nodes)}
    for reader in op.consumers:
        weight, axis = reader.inputs[1], _weight_axis(reader, op) or 0
        divisors = np.repeat(gains, sizes).reshape(-1, *(1,) * (weight.rank - 1 - axis))
        lowered = graph.fresh_name(weight.name)
        weights[lowered] = Weight(weight.value / divisors)
        added[reader.node.reading({weight.name: lowered})] = graph.positions[reader.node]
    return Patch((op.node, *(reader.node for reader in op.consumers)), added, weights)
