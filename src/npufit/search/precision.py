"""Simulates the device's number format: what is equal in float32 can be ruined in float16, or in 8 or 16 bits."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from npufit.graph import Array, Graph, Node
from npufit.graph.node import FLOAT16_MAX
from npufit.graph.op_types import MOVES, WEIGHTED
from npufit.graph.runtime import RunError
from npufit.numerics.equivalence import damage
from npufit.numerics.measures import is_real, peak
from npufit.numerics.parts import parts_of
from npufit.numerics.precision import as_float16
from npufit.numerics.reference import Feeds
from npufit.numerics.runs import FOLDED, arguments_of, execute
from npufit.numerics.samples import random_inputs
from npufit.numerics.tolerances import CLOSE_ERROR, FEWEST_IN_PART, MOVE_ERROR, MOVE_FACTOR, RANGE_MARGIN, RUINED_ERROR
from npufit.prediction.judge import Judge
from npufit.prediction.verdict import Verdict
from npufit.rewrites.bounds import Bounds
from npufit.rewrites.hostile import HostileInputs, Sampler, plausible_values
from npufit.rewrites.reasons import Declined, Reason
from npufit.rules.schema import Precision

_BITS = {"int8": 8, "int16": 16}
_PIXELS = 255
_TAKE_SETTINGS = frozenset({"Resize", "Upsample", "Clip", "Pow"})  # their constants configure the kernel
_FINEST_STEP = 1e-37  # float32 cannot divide by less


@dataclass(frozen=True)
class PlacedGraph:
    """A piece of a model, and where each of its nodes runs."""

    graph: Graph
    on_npu: frozenset[Node]
    fused: frozenset[Node]  # the vendor merges them with their neighbours, and never stores their results

    @classmethod
    def of(cls, graph: Graph, verdict: Callable[[Node], Verdict]) -> PlacedGraph:
        verdicts = {op.node: verdict(op.node) for op in graph.ops()}
        on_npu = frozenset(node for node, one in verdicts.items() if one.placement != "cpu")
        fused = {node for node, one in verdicts.items() if is_fused(one)}
        for op in graph.ops():
            if op.type in WEIGHTED and (last := op.only_consumer) and last.type in FOLDED and last.node in on_npu:
                fused.add(op.node)
        return cls(graph, on_npu, frozenset(fused))

    @property
    def places(self) -> tuple[tuple[bool, bool], ...]:
        return tuple((node in self.on_npu, node in self.fused) for node in self.graph.nodes)


def is_fused(verdict: Verdict) -> bool:
    return any(rule.pattern and rule.placement for rule in verdict.rules)


class DevicePrecision:
    """The precision in which a model's float tensors are held, and which of them the NPU holds from the start."""

    def __init__(self, graph: Graph, judge: Judge, verdicts: Iterable[tuple[Node, Verdict]]) -> None:
        target, is_quantized = judge.target, any(op.is_quantized for op in graph.ops())
        self._precision = (target.usual_precision or "float32") if is_quantized else target.precision
        self._outputs = graph.output_set
        self._made, read_by_cpu, read = set[str](), set(graph.outputs), set[str]()
        for node, verdict in verdicts:
            (read_by_cpu if verdict.placement == "cpu" else read).update(node.reads)
            self._made.update(() if verdict.placement == "cpu" else node.outputs)
        self._read = read - read_by_cpu

    def check_of(self, before: PlacedGraph, after: PlacedGraph, *, is_rewrite: bool = True) -> PrecisionCheck | None:
        """The check of a change. None when there is nothing to simulate: a quantised piece states its own rounding."""
        ops, precision = list(after.graph.ops()), self._precision
        is_quantized = any(tensor.is_quantized for op in ops for tensor in (*op.inputs, *op.outputs))
        if precision is None or precision == "float32" or is_quantized or not after.on_npu:
            return None
        held = self._made.intersection(before.graph.inputs) | self._read.intersection(before.graph.outputs)
        if held >= before.graph.inputs.keys() and all(op.type in MOVES for op in ops):
            return None
        # A whole network loses some accuracy in fixed point, and the user has chosen that for its own operators.
        is_strict = is_rewrite or precision == "float16"
        tolerated = (MOVE_ERROR, CLOSE_ERROR) if is_strict else (RUINED_ERROR, RUINED_ERROR)
        return PrecisionCheck(precision, before, after, frozenset(held), self._outputs, *tolerated)


@dataclass(frozen=True)
class PrecisionCheck:
    """Compares a piece before and after a change. Raises Declined when the device would lose the result by it."""

    precision: Precision
    before: PlacedGraph
    after: PlacedGraph
    held: frozenset[str]  # the inputs and outputs that are rounded in any case, by their other side
    model_outputs: frozenset[str]
    tolerated: float  # in its own results
    tolerated_in_outputs: float  # of the model, where its own results are further off

    @cached_property
    def key(self) -> tuple[object, ...]:
        """Equal for two checks of the same structure only if they are the same."""
        edges = (*self.before.graph.inputs, *self.before.graph.outputs)
        return self.before.places, self.after.places, *((one in self.held, one in self.model_outputs) for one in edges)

    def on_sample(self, feeds: Feeds) -> None:
        if error := self._error(feeds, FLOAT16_MAX / RANGE_MARGIN):
            is_slight = self.precision in _BITS and error < RUINED_ERROR
            reason = Reason.SLIGHTLY_IMPRECISE if is_slight else Reason.IMPRECISE
            raise Declined(self._words(error, "your sample data"), reason)

    def on_made_up_values(self, reaching: Mapping[str, Bounds]) -> None:
        """On values as large as pixels, and smaller ones. Integers, which may be ids, are larger."""
        piece = self.before.graph
        hostile, ordinary = HostileInputs(piece, reaching), random_inputs(piece)

        def error(draw: Sampler) -> float:
            return self._error(hostile.feeds(draw, ordinary, 0), FLOAT16_MAX)

        if self.precision == "float16":
            worst = max(error(plausible_values(size, is_signed=size < _PIXELS)) for size in (1 / _PIXELS, 1, _PIXELS))
        else:
            # The step follows the values' size. The kinder sign decides: a divisor near zero may never come.
            worst = error(plausible_values(1, is_signed=True)) and error(plausible_values(1, is_signed=False))
            worst = math.inf if self._has_readers and error(plausible_values(8, is_signed=True)) == math.inf else worst
        if worst:
            raise Declined(
                self._words(worst, "made-up values; --inputs may show that yours are kinder"), Reason.IMPRECISE
            )

    @property
    def _has_readers(self) -> bool:
        return any(self.before.graph.consumers(name) for name in self.before.graph.outputs)

    def results(self, feeds: Feeds) -> Feeds:
        """As the device would give them."""
        return self._run(self.after, self._given(feeds), FLOAT16_MAX / RANGE_MARGIN)

    def _words(self, error: float, data: str) -> str:
        state = f"{error:.0%} off" if error < math.inf else "out of range"
        way_out = "; --precision int16 may allow it" * (self.precision == "int8")
        return f"in {self.precision} on the NPU its result is {state}, on {data}{way_out}"

    def _error(self, feeds: Feeds, largest: float) -> float:
        """Of the worst output that is beyond what is tolerated, or else 0."""
        graph, given = self.before.graph, self._given(feeds)
        try:
            expected = self._run(PlacedGraph(graph, frozenset(), frozenset()), given, largest)
        except RunError:
            return 0.0
        after = self._errors(self.after, given, expected, largest)
        if max(after) <= self.tolerated:
            return 0.0
        before = self._errors(self.before, given, expected, largest)
        allowed = (max(self.tolerated, min(MOVE_FACTOR * old, old + RUINED_ERROR / 2)) for old in before)
        return max(new if new > most else 0.0 for most, new in zip(allowed, after))

    def _given(self, feeds: Feeds) -> Feeds:
        given = {name: feeds[name] for name in self.before.graph.inputs}
        return given | {name: self._rounded(given[name], FLOAT16_MAX) for name in self.held & given.keys()}

    def _errors(self, piece: PlacedGraph, given: Feeds, expected: Feeds, largest: float) -> list[float]:
        graph, errors = self.before.graph, []
        try:
            actual = self._run(piece, given, largest)
        except RunError:
            return [math.inf] * len(graph.outputs)
        for name in graph.outputs:
            wanted, got = expected[name], self._rounded(actual[name], largest) if name in self.held else actual[name]
            parts = parts_of(graph, name, wanted) if name in self.model_outputs else []
            # A part that is nearly all zeros has no scale of its own.
            pairs = [(part.of(wanted), part.of(got)) for part in parts if parts[1:]]
            pairs = [pair for pair in pairs if np.count_nonzero(pair[0]) >= FEWEST_IN_PART]
            errors.append(max(damage(*pair) for pair in [(wanted, got), *pairs]))
        return errors

    def _run(self, piece: PlacedGraph, given: Feeds, largest: float) -> Feeds:
        graph, values = piece.graph, dict(given)
        is_rounded = set(self.held & given.keys())
        last_reader = {name: node for node in graph.nodes for name in node.reads}
        for node in graph.nodes:
            arguments = arguments_of(graph, node, values)
            for index, name in enumerate(node.inputs) if node in piece.on_npu else ():
                # How weights are rounded in fixed point is up to the toolchain.
                is_exempt = name in graph.constants and (self.precision != "float16" or node.op in _TAKE_SETTINGS)
                if (value := arguments[index]) is not None and name not in is_rounded and not is_exempt:
                    arguments[index] = self._rounded(value, FLOAT16_MAX if name in graph.constants else largest)
            for name, result in zip(filter(None, node.outputs), execute(graph, node, arguments)):
                is_stored = node.op not in MOVES and (node not in piece.fused or name in graph.output_set)
                values[name] = self._rounded(result, largest) if node in piece.on_npu and is_stored else result
                is_rounded.update([name] if node in piece.on_npu else ())
            for name in node.reads:
                if last_reader[name] is node and name not in graph.output_set:
                    values.pop(name, None)
        return {name: graph.value(name) if name in graph.weights else values[name] for name in graph.outputs}

    def _rounded(self, values: Array, largest: float) -> Array:
        """In fixed point, with the symmetric scale that calibration would choose, unsigned where it can be."""
        if not is_real(values) or not values.size:
            return values
        low, high = float(values.min()), float(values.max())
        with np.errstate(all="ignore"):
            if self.precision == "float16":
                halves = as_float16(values)
                is_inside = -largest <= low and high <= largest
                return halves if is_inside else np.where(np.abs(values) > largest, values * np.inf, halves)
            reach = max(-low, high)
            if not math.isfinite(reach):  # fixed point holds neither an infinity nor NaN
                reach = peak(values)
                values = np.nan_to_num(values, posinf=reach, neginf=-reach)
                low = float(values.min())
            step = reach / (2 ** (_BITS[self.precision] - int(low < 0)) - 1)
            if step < _FINEST_STEP:
                return values
            steps = np.asarray(values / step)
            return np.asarray(np.multiply(np.rint(steps, out=steps), step, out=steps))
