"""The range of each tensor: what the samples reach, less what its readers cannot tell apart."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from npufit.graph import Array, Graph, Node, Op, Tensor
from npufit.graph.features.ranges import NATURAL_RANGES, Range
from npufit.graph.op_types import MOVES
from npufit.numerics.reference import Feeds
from npufit.numerics.streaming import Stream

_EVERYTHING = (-math.inf, math.inf)
_SOFTMAX_DEPTH = 16.0  # a logit this far below its row's largest has a share of 1e-7
_LONGEST_ENDING = 256
_SURE_LOGIT = math.log(255)  # gives a score within one 8-bit step of 1


@dataclass(frozen=True)
class Reach:
    ranges: dict[str, Range]
    limits: dict[str, Range]  # beyond which a wider range gains nothing, whatever the input
    required: dict[str, Range]  # what must not be clipped, however rare it is in the samples
    unusual: list[int]  # the samples that set a record in some tensor, from the one that stands out most


def calibrate(graph: Graph, names: Collection[str], samples: Sequence[Feeds], bits: int) -> dict[str, Range]:
    """The ranges of the named tensors of a float model. Raises RunError when ONNX Runtime cannot run it."""
    return measure_reach(graph, names, samples, bits).ranges


def measure_reach(
    graph: Graph, names: Collection[str], samples: Iterable[Feeds], bits: int, in_float: Collection[Node] = ()
) -> Reach:
    softmaxes: dict[str, list[Op]] = {}  # by their input
    for op in graph.ops():
        if op.type == "Softmax" and op.inputs[0].name in names:
            softmaxes.setdefault(op.inputs[0].name, []).append(op)
    lowest_winners = {op: math.inf for readers in softmaxes.values() for op in readers}
    stream, rows = Stream(graph, names), {name: row for row, name in enumerate(names)}
    records, sums, holders = np.zeros((3, len(rows), 2))  # below and above zero
    for index, feeds in enumerate(samples):
        peaks = np.zeros_like(records)
        for name, values in stream(feeds):
            for op in softmaxes.get(name, ()):
                winners = values.max(op.attrs["axes"], initial=-math.inf)
                lowest_winners[op] = min(lowest_winners[op], finite_range(winners)[0])
            low, high = finite_range(values)
            peaks[rows[name]] = max(-low, 0), max(high, 0)
        holders[peaks > records] = index
        records, sums = np.maximum(records, peaks), sums + peaks

    measured = {name: (-float(low), float(high)) for name, (low, high) in zip(rows, records)}
    seen = with_natural_ranges(graph, measured)
    useful = _useful_ranges(graph, seen, lowest_winners, bits)
    limits = {name: useful.get(name, _EVERYTHING) for name in names}
    required = {
        name: _within(reach, limits[name])
        for name, reach in _required_ranges(graph, seen, in_float).items()
        if name in limits
    }
    ranges = {name: _within(hull([seen[name], required.get(name, seen[name])]), limits[name]) for name in names}
    for op in graph.ops():
        if op.output.name in limits and (bounds := _bounds(op)):
            limits[op.output.name] = _within(limits[op.output.name], bounds)
    by_excess = holders.reshape(-1)[np.argsort(-(records / np.maximum(sums, 1e-30)).reshape(-1), kind="stable")]
    return Reach(ranges, limits, required, list(dict.fromkeys(map(int, by_excess))))


def _required_ranges(graph: Graph, seen: Mapping[str, Range], in_float: Collection[Node]) -> dict[str, Range]:
    """All that the outputs reach, and the values that decide: clipped, the best two would tie.

    A score's logit must be able to take it to 1, though no sample has a detection.
    """
    required = {name: seen[name] for name in graph.outputs if name in seen}
    deciding: dict[str, Range] = {}  # an infinite end stands for as far as the samples go
    for op in reversed(list(graph.ops())):
        is_score = op.type in NATURAL_RANGES and moves_to_outputs(op, in_float) is not None
        if is_score:
            required[op.output.name] = NATURAL_RANGES[op.type]
        is_move = op.type in MOVES or op.type == "Concat"
        for name in (tensor.name for tensor in op.variables if tensor.name in seen):
            needs = [deciding[one.name] for one in op.outputs if is_move and one.name in deciding]
            needs += [_EVERYTHING] if op.type in ("ArgMax", "ArgMin", "TopK") else []
            needs += [(0.0, math.inf)] if is_score and op.type == "Softmax" else []
            needs += [(0.0, _SURE_LOGIT)] if is_score and op.type == "Sigmoid" else []
            if needs:
                deciding[name] = hull([deciding.get(name, needs[0]), *needs])
    for name, ends in deciding.items():
        low, high = (reached if math.isinf(end) else end for end, reached in zip(ends, seen[name]))
        required[name] = hull([(low, high), required.get(name, (low, high))])
    return required


def _bounds(op: Op) -> Range | None:
    """Those that its result keeps, whatever the operand."""
    if op.type == "Clip" and all(one.is_constant for one in op.parameter_inputs.values()):
        return op.attrs["min"], op.attrs["max"]
    return (0.0, math.inf) if op.type == "Relu" else NATURAL_RANGES.get(op.type)


def measured_ranges(tensors: Iterable[tuple[str, Array]]) -> dict[str, Range]:
    """What each tensor reaches, with zero. A name comes once for each sample."""
    seen: dict[str, Range] = {}
    for name, values in tensors:
        seen[name] = hull([seen.get(name, (0.0, 0.0)), finite_range(values)])
    return seen


def finite_range(values: Array) -> Range:
    if not values.size:
        return 0.0, 0.0
    low, high = float(values.min()), float(values.max())
    return (low, high) if math.isfinite(low + high) else finite_range(values[np.isfinite(values)])


def with_natural_ranges(graph: Graph, measured: Mapping[str, Range]) -> dict[str, Range]:
    """Gives a Sigmoid and the like their full range, which then survives being reshaped or joined.

    Samples without a detection say nothing of how high a score can go. Attention over a long row does stay small.
    """
    seen = dict(measured)
    for op in graph.ops():
        if natural := NATURAL_RANGES.get(op.type):
            is_inner_softmax = op.type == "Softmax" and moves_to_outputs(op) is None
            highest = seen.get(op.output.name, natural)[1]
            seen[op.output.name] = _within((0.0, 2 * highest), natural) if is_inner_softmax else natural
        elif op.type in MOVES or op.type == "Concat":
            operands = [seen[tensor.name] for tensor in op.inputs if tensor.name in seen]
            for tensor in op.outputs if operands else ():
                seen[tensor.name] = hull([seen.get(tensor.name, operands[0]), *operands])
    return seen


def moves_to_outputs(op: Op, in_float: Collection[Node] = ()) -> list[Op] | None:
    """`op` and the operators after it, if those only rearrange its result on the way to outputs or to float."""
    found = [op]
    for one in found:
        readers = [reader for reader in one.consumers if reader.node not in in_float]
        if any(reader.type not in MOVES and reader.type != "Concat" for reader in readers):
            return None
        found += [reader for reader in readers if reader not in found]
        if len(found) > _LONGEST_ENDING:
            return None
    return found


def _useful_ranges(
    graph: Graph, seen: dict[str, Range], lowest_winners: dict[Op, float], bits: int
) -> dict[str, Range]:
    """The ranges beyond which every reader gives the same result, as for a mask of -10,000 before a Softmax."""
    useful: dict[str, Range] = {}
    saturation = math.log(2) * (bits + 2)  # Sigmoid is within a quarter of a step of 0 or 1 from here

    def needed_by(reader: Op, tensor: Tensor) -> Range:
        results = hull([useful.get(one.name, _EVERYTHING) for one in reader.outputs])
        if reader.type == "Concat":
            return results
        others = [seen[one.name] for one in reader.variables if one.name != tensor.name and one.name in seen]
        if reader.type == "Add" and others:  # a mask that is computed at run time
            return min(0.0, results[0] - 2 * others[0][1]), math.inf
        if [one.name for one in reader.variables] != [tensor.name] or reader.inputs[0].name != tensor.name:
            return _EVERYTHING
        if reader.type in MOVES and len(reader.outputs) == 1:
            return results
        if reader.type == "Relu":
            return 0.0, results[1]
        if reader.type == "Clip" and all(one.is_constant for one in reader.parameter_inputs.values()):
            return reader.attrs["min"], reader.attrs["max"]
        if reader.type in ("Sigmoid", "Tanh"):
            return -saturation, saturation
        if reader.type == "Exp" and (peak := seen.get(reader.output.name, (0, 0))[1]):
            return math.log(peak) - saturation, math.inf
        return (lowest_winners[reader] - _SOFTMAX_DEPTH, math.inf) if reader in lowest_winners else _EVERYTHING

    results = [tensor for op in graph.ops() for tensor in op.outputs]
    for tensor in reversed([*(Tensor(graph, name) for name in graph.inputs), *results]):
        if tensor.consumers and not tensor.is_graph_output:
            useful[tensor.name] = hull([needed_by(reader, tensor) for reader in tensor.consumers])
    return useful


def hull(ranges: Sequence[Range]) -> Range:
    return min(low for low, _ in ranges), max(high for _, high in ranges)


def _within(reach: Range, bounds: Range) -> Range:
    low, high = np.clip(reach, *bounds)
    return float(low), float(high)
