"""Judges each layer, or each fused run of layers, on the device's own inputs, so that no layer inherits blame."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from npufit.graph import Array, Graph, Node
from npufit.graph.constants import RANDOM_OPS
from npufit.graph.runtime import RunError
from npufit.numerics.alignment import FEWEST_FITTED, Aligned, Scales, align
from npufit.numerics.diagnosis import Diagnosis, diagnose
from npufit.numerics.diagnosis.second_opinion import second_opinion
from npufit.numerics.grids import in_real_numbers, stated_grid
from npufit.numerics.layers.hidden_gain import hidden_gain
from npufit.numerics.measures import is_real, peak, relative_error
from npufit.numerics.noise import Precision, coarsest
from npufit.numerics.noise.assessment import assess, precision_for
from npufit.numerics.noise.observation import Assessment, Observation
from npufit.numerics.noise.precision import FINEST_FIRST
from npufit.numerics.noise.trials import jumps
from npufit.numerics.runs import WEIGHTED, Run, arguments_of, execute, variables

# disputed: ONNX Runtime differs, but ONNX's own reference agrees with the device.
# misfit: the device's array has a shape that this tensor cannot have.
Status = Literal["ok", "wrong", "disputed", "unchecked", "misfit"]
_MOST_HELD_BACK = 12
_NO_SCALE = "the scale of the raw codes could not be recovered there"
_SEEN_AT_ANY_SCALE = frozenset({"all-zeros", "shifted", "region-zeroed", "region-repeated", "layout"})


@dataclass(frozen=True)
class LayerVerdict:
    """It holds the layer's arrays, so keep only those that you need."""

    run: Run
    status: Status
    precision: Precision = "float32"
    accumulated_error: float = math.nan  # against the plain reference, end to end
    seen: Observation | None = None
    assessment: Assessment | None = None
    diagnosis: Diagnosis | None = None
    is_confirmed: bool = False  # by the second reference
    layout: str = ""
    plain: Array | None = None  # the reference, end to end
    reason: str = ""  # why it is unchecked or a misfit

    @property
    def local_error(self) -> float:
        return self.seen.error if self.seen else math.nan


@dataclass(eq=False, slots=True)
class _Value:
    """A tensor on its way through the graph. One that the device did not show remembers what it was made from."""

    name: str
    local: Array | None  # from the device's tensors; None when it cannot be computed
    plain: Array | None  # from the graph's inputs alone
    node: Node | None = None
    parents: tuple["_Value", ...] = ()
    is_downstream: bool = False
    doubt: str = ""  # why a layer that reads it cannot be blamed
    is_fitted: bool = False


@dataclass
class _Habit:
    """Infers an unknown precision. Noise shows in layers of all kinds, and a fault in few."""

    level: Precision = "float32"
    layers: int = 0
    weighted: int = 0
    shown: Counter[Precision] = field(default_factory=Counter)
    held_back: list[tuple[LayerVerdict, LayerVerdict]] = field(default_factory=list)  # as noise, and as a fault

    def witness(self, evident: Precision) -> None:
        """Small tensors cannot show their precision, so they go by what the others have shown."""
        self.shown[evident] += 1
        if self.shown[evident] >= (1 if evident == "int8" else 2):
            self.level = coarsest(self.level, evident)

    def settle(self, *, is_final: bool) -> None:
        for level in reversed(FINEST_FIRST[FINEST_FIRST.index(self.level) + 1 :]):
            votes = [
                verdict.run.lead.type
                for verdict, _ in self.held_back
                if coarsest(verdict.precision, level) == verdict.precision
            ]
            weighted = sum(kind in WEIGHTED for kind in votes)
            if (
                (len(votes) >= 3 and len(set(votes)) >= 2)
                or (weighted >= (1 if is_final else 3) and 2 * weighted >= self.weighted)
                or len(votes) >= _MOST_HELD_BACK
                or (is_final and votes and 3 * len(votes) >= self.layers)
            ):
                self.level = level
                return


class LayerJudge:
    """Iterate over it for a verdict on each tensor of `tensors`, which is read one array at a time.

    Verdicts come in graph order, except that a few wait until the precision is known. An input that is missing from
    `feeds` leaves its first layers unchecked.
    """

    def __init__(
        self,
        graph: Graph,
        feeds: Mapping[str, Array],
        tensors: Mapping[str, Array],
        precision: Precision | None = None,
        scales: Scales | None = None,
    ) -> None:
        self._graph, self._feeds, self._tensors, self._stated = graph, feeds, tensors, precision
        self.scales = scales or Scales()
        self._habit = _Habit()
        self._peaks: dict[str, float] = {}
        self._floors: dict[str, float] = {}
        self._steps: dict[str, float] = {}
        self._blamed: set[Node] = set()
        self._closer_to_own = self._clipping = 0  # counts of layers
        self._makers: dict[str, str] = {}  # raw tensor to the node that its layer is known by
        self._regained: set[str] = set()  # raw tensors whose wrong gain showed only later

    def __iter__(self) -> Iterator[LayerVerdict]:
        graph = self._graph
        nodes = [node for node in graph.nodes if not graph.is_constant(node)]
        readers = Counter(name for node in nodes for name in set(node.reads))
        values = {name: self._input(name) for name in graph.inputs}
        for node in nodes:
            parents = tuple(values[name] for name in variables(graph, dict.fromkeys(node.reads)))
            for value in self._compute(node, parents):
                if value.name in self._tensors:
                    yield from self._visit(value)
                if readers[value.name]:
                    values[value.name] = value
            for parent in parents:
                readers[parent.name] -= 1
                if not readers[parent.name]:
                    del values[parent.name]
                    parent.plain = None
                    parent.local = None if parent.node else parent.local
        self._habit.settle(is_final=True)
        yield from self._release()
        yield from (self._blame(strict) for _, strict in self._habit.held_back)

    def _input(self, name: str) -> _Value:
        given = self._feeds.get(name)
        self._note_range(name, given)
        return _Value(name, given, given)

    def _compute(self, node: Node, parents: tuple[_Value, ...]) -> list[_Value]:
        plain = self._execute(node, {parent.name: parent.plain for parent in parents}, is_plain=True)
        is_same = all(parent.local is parent.plain for parent in parents)
        local = plain if is_same else self._execute(node, {parent.name: parent.local for parent in parents})
        is_downstream = any(parent.is_downstream for parent in parents)
        doubt = "it draws random numbers" if node.op in RANDOM_OPS else ""
        doubt = doubt or next((parent.doubt for parent in parents if parent.doubt), "")
        names = list(filter(None, node.outputs))
        for name, array in zip(names, plain):
            self._note_range(name, array)
        return [_Value(*both, node, parents, is_downstream, doubt) for both in zip(names, local, plain)]

    def _execute(self, node: Node, given: Mapping[str, Array | None], *, is_plain: bool = False) -> list[Array | None]:
        known = {name: array for name, array in given.items() if array is not None}
        if len(known) == len(given):
            try:
                return list(execute(self._graph, node, arguments_of(self._graph, node, known)))
            except RunError:
                # A vendor's own operator has no reference, and wrong indices from the device have no result.
                if is_plain and not node.domain:
                    raise
        return [None] * len(node.outputs)

    def _note_range(self, name: str, array: Array | None) -> None:
        if array is not None and is_real(array) and array.size:
            low, high = float(array.min()), float(array.max())
            self._floors[name] = low
            self._peaks[name] = max(-low, high) if math.isfinite(high - low) else peak(array)

    def _visit(self, value: _Value) -> Iterator[LayerVerdict]:
        """Judge the device's tensor, then let it stand in for the computed one."""
        graph, name = self._graph, value.name
        run, grid, raw = self._run_to(value), stated_grid(graph, name), np.asarray(self._tensors[name])
        model = value.plain if value.local is None else value.local
        shape, dtype = graph.type(name).shape, graph.type(name).dtype
        if model is None and shape is not None and dtype is not None and (is_real(raw) or raw.dtype == dtype):
            model = np.zeros(shape, dtype)
        if not isinstance(model, np.ndarray) or model.dtype.kind not in "biuf":
            yield LayerVerdict(run, "unchecked", reason="the values that it reads are not known")
            return
        expected = in_real_numbers(model, grid)
        aligned = align(raw, expected, grid, self.scales, self._peaks.get(name, 0.0))
        if shape is None and raw.size != expected.size and (value.local is None or any(map(jumps, run.ops))):
            yield LayerVerdict(run, "unchecked", reason="its size depends on values that rounding can change")
            if raw.ndim == model.ndim:
                value.local, value.node, value.parents = raw.astype(model.dtype), None, ()
            return
        if aligned is None:
            misshapen = f"its shape is {list(raw.shape)}, not {list(expected.shape)}"
            yield LayerVerdict(
                run, "misfit", reason=misshapen if raw.dtype.kind in "biuf" else f"it is {raw.dtype}, not numbers"
            )
            return
        plain = None if value.plain is None else in_real_numbers(value.plain, grid)
        error = relative_error(expected, aligned.values)
        drift = math.nan if plain is None else error if value.plain is model else relative_error(plain, aligned.values)
        if not value.is_downstream and error > 1e-6:
            # A device that rounds only what it shows stays closer to the plain reference than to its own inputs.
            self._closer_to_own += (error < 0.9 * drift) - (drift < 0.9 * error)
        run = replace(run, reads_shown=self._closer_to_own > 0 and not drift < 0.3 * error)
        seen = Observation(run, expected, aligned.values, aligned.fitted_step, value.is_downstream, self._clipping >= 2)
        verdict = LayerVerdict(run, "ok", accumulated_error=drift, seen=seen, layout=aligned.layout, plain=plain)
        if value.local is None:
            verdicts = [
                replace(verdict, status="unchecked", seen=None, reason="the values that it reads are not known")
            ]
        else:
            verdicts = self._judge(verdict, seen, value.doubt)
        self._adopt(value, model, aligned, next((one for one in verdicts if one.run is run), verdict))
        yield from verdicts

    def _adopt(self, value: _Value, model: Array, aligned: Aligned, verdict: LayerVerdict) -> None:
        grid = stated_grid(self._graph, value.name)
        with np.errstate(all="ignore"):
            is_coded = grid is not None and not is_real(model)
            value.local = (
                grid.quantize(aligned.values) if grid and is_coded else aligned.values.astype(model.dtype, copy=False)
            )
        value.node, value.parents, value.is_fitted = None, (), aligned.is_guess
        if aligned.is_guess:
            self._makers[value.name] = verdict.run.lead.name
        is_sound = verdict.status in ("ok", "disputed")
        value.is_downstream |= not is_sound
        value.doubt = ""
        if aligned.fitted_step and not is_sound:
            value.doubt = _NO_SCALE if aligned.is_guess else ""
        elif not math.isfinite(verdict.local_error + (verdict.accumulated_error if value.is_downstream else 0)):
            value.doubt = "" if np.isfinite(aligned.values).all() else "its input holds NaN or infinite values"
        if verdict.seen and (verdict.precision in ("int8", "int16") or self._steps) and is_real(model):
            step, levels = verdict.seen.found_grid
            if step and (levels >= 8 or (verdict.assessment and step == verdict.assessment.step)):
                self._steps[value.name] = step

    def _run_to(self, value: _Value) -> Run:
        nodes, sources, pending, visited = set(), [], [value], {value}
        while pending:
            current = pending.pop()
            if current.node is None:
                sources.append(current)
                continue
            nodes.add(current.node)
            pending += [parent for parent in current.parents if parent not in visited]
            visited.update(current.parents)
        inputs = {source.name: source.local for source in sources if source.local is not None}
        ordered = sorted(nodes, key=self._graph.positions.__getitem__)
        fitted = frozenset(source.name for source in sources if source.is_fitted)
        return Run(self._graph, ordered, inputs, value.name, self._peaks, self._floors, self._steps, fitted)

    def _judge(self, verdict: LayerVerdict, seen: Observation, doubt: str) -> list[LayerVerdict]:
        habit = self._habit
        habit.layers += 1
        habit.weighted += seen.run.lead.type in WEIGHTED
        if not seen.error and np.array_equal(seen.expected, seen.actual):
            # Any precision copies exactly, so this says nothing of the device's.
            return [replace(verdict, precision=self._stated or habit.level, assessment=Assessment(0.0))]
        precision = coarsest(precision_for(seen, self._stated), habit.level)
        strict = replace(verdict, precision=precision, assessment=assess(seen, precision))
        if strict.assessment and not strict.assessment.is_wrong:
            self._clipping += strict.assessment.clipped > 0
            if self._stated is None:
                habit.witness(seen.evident_precision)
            return [strict]
        if not doubt and not self._lacks_scale(seen) and (explained := hidden_gain(seen, precision, self.scales)):
            return [self._blame_earlier(strict, *explained)]
        if doubt:
            return [replace(strict, status="unchecked", reason=doubt)]
        if self._stated is None:
            for level in FINEST_FIRST[FINEST_FIRST.index(precision) + 1 :]:
                if level == "int16" or (level == "int8" and seen.evident_precision == "float16" == habit.level):
                    continue
                found = assess(seen, level)
                if not found.is_wrong:
                    habit.held_back.append((replace(verdict, precision=level, assessment=found), strict))
                    habit.settle(is_final=False)
                    return list(self._release())
            # The device may yet prove coarse, and then the finer tolerance would blur the diagnosis.
            if seen.evident_precision == "float32" and not math.isinf(seen.error) and precision != "int8":
                strict = replace(strict, assessment=found)
        return [self._blame(strict)]

    def _release(self) -> Iterator[LayerVerdict]:
        level, waiting = self._habit.level, self._habit.held_back
        self._habit.held_back = [pair for pair in waiting if coarsest(pair[0].precision, level) != level]
        return (lenient for lenient, _ in waiting if coarsest(lenient.precision, level) == level)

    def _blame_earlier(self, verdict: LayerVerdict, name: str, gain: float, mended: Observation) -> LayerVerdict:
        self._regained.add(name)
        if abs(gain - 1) < 0.12:  # estimated scales drift by as much
            return replace(verdict, status="unchecked", reason=_NO_SCALE)
        words = (
            f"The gain is wrong: {mended.run.lead.name} reads {gain:.2f} times what it should. "
            "Raw codes state no scale, so the fault may also lie in a linear layer before this one."
        )
        return replace(verdict, status="wrong", diagnosis=Diagnosis("gain", words, self._makers[name]))

    def _blame(self, verdict: LayerVerdict) -> LayerVerdict:
        seen, found, run = verdict.seen, verdict.assessment, verdict.run
        assert seen is not None and found is not None
        if any(op.node in self._blamed for op in run.ops):
            return replace(verdict, status="unchecked", reason="it shares nodes with an earlier culprit")
        diagnosis = diagnose(seen, found)
        # Estimated scales drift a little from layer to layer.
        is_drift = bool(run.fitted) and diagnosis.code in ("gain", "bias") and seen.error < 0.15
        if is_drift or (self._lacks_scale(seen) and diagnosis.code not in _SEEN_AT_ANY_SCALE):
            return replace(verdict, status="unchecked", reason=_NO_SCALE)
        second = second_opinion(run)
        is_confirmed = False
        if second is not None and second.shape == seen.expected.shape:
            second = in_real_numbers(second, stated_grid(run.graph, run.tensor))
            is_confirmed = relative_error(seen.expected, second) < 0.1 * seen.error
            if not is_confirmed and relative_error(second, seen.actual) < 0.3 * seen.error:
                return replace(verdict, status="disputed")
        self._blamed.update(op.node for op in run.ops)
        return replace(verdict, status="wrong", diagnosis=diagnosis, is_confirmed=is_confirmed)

    def _lacks_scale(self, seen: Observation) -> bool:
        """Raw codes are scaled by the reference, which takes enough values and no fault before them."""
        inputs = [array for name, array in seen.run.inputs.items() if name in seen.run.fitted]
        is_sparse = any(array.size < FEWEST_FITTED for array in (seen.actual, *inputs))
        is_after_fault = seen.is_downstream or not self._regained.isdisjoint(seen.run.inputs)
        return bool(seen.fitted_step) and (is_sparse or is_after_fault)
