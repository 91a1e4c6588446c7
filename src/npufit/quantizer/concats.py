"""Keeps a Concat at the end of a model from wiping out its narrow inputs, by leaving it in float."""

from collections.abc import Collection, Mapping, Sequence

from npufit.graph import Graph, Node
from npufit.graph.features.ranges import WIPED_OUT_BELOW_STEPS, Range
from npufit.numerics.reference import Feeds
from npufit.quantization.calibration import calibrate, moves_to_outputs
from npufit.quantization.parameters import real_tensors
from npufit.quantization.scheme import QuantScheme
from npufit.quantizer.coverage import left_in_float


def wiping_nodes(graph: Graph, scheme: QuantScheme, samples: Sequence[Feeds]) -> list[str]:
    """The nodes that must stay in float. Rewritten as something else, they would wipe out an input unnoticed."""
    in_float = left_in_float(graph, ())
    endings = [
        op for op in graph.ops() if op.type == "Concat" and op.node not in in_float and moves_to_outputs(op, in_float)
    ]
    names = {tensor.name for op in endings for tensor in real_tensors(op)}
    ranges = calibrate(graph, names, samples, scheme.bits) if names else {}
    return [node.name for node in wiping_concats(graph, in_float, ranges, scheme)]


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
