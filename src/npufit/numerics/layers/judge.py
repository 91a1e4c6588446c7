"""Judges each layer, or each fused run of layers, on the device's own inputs, so that no layer inherits blame."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from npufit.graph import Array, Graph, Node
from npufit.graph.op_types import WEIGHTED
from npufit.numerics.alignment import Aligned, Layout, align, is_cube, is_permuted
from npufit.numerics.diagnosis import Diagnosis, diagnose
from npufit.numerics.diagnosis.second_opinion import second_opinion
from npufit.numerics.layers.gains import GainTracker
from npufit.numerics.layers.walk import ReferenceWalk, TensorValue
from npufit.numerics.measures import is_flat, is_ordinary, is_real, peak, relative_error, rms
from npufit.numerics.noise.assessment import assess, precision_for
from npufit.numerics.noise.observation import Assessment, Observation
from npufit.numerics.noise.trials import calibrated_range
from npufit.numerics.parts import worst_part_error
from npufit.numerics.precision import ENOUGH_LEVELS, coarser_than, coarsest, in_real_numbers, likeliest
from npufit.numerics.runs import MAY_BE_EXACT, Run, jumps
from npufit.numerics.scales import FEWEST_FITTED, Scales
from npufit.numerics.tolerances import FEWEST_WITNESSES, GARBAGE_ABOVE, GARBAGE_BELOW, RUINED_ERROR
from npufit.numerics.usability import ALL_NAN
from npufit.rules.schema import Precision

# disputed: ONNX Runtime differs, but ONNX's own reference agrees with the device.
# unsure: beyond the noise of the likely precision. Only 8 bits explain it, and too few layers show them.
# misfit: the device's array has a shape that this tensor cannot have.
LayerStatus = Literal["ok", "wrong", "disputed", "unsure", "unchecked", "misfit"]
_MOST_HELD_BACK = 12
_NO_SCALE = "the scale of the raw integers could not be recovered there"
_NO_INPUTS = "the values that it reads are not known"
_GARBAGE = "garbage from an earlier fault reached it"
_UNDEFINED = "the reference has NaN in its input"
_SEEN_AT_ANY_SCALE = frozenset({"all-zeros", "shifted", "region-zeroed", "region-repeated", "layout"})


@dataclass(frozen=True)
class LayerVerdict:
    """What was found at one layer. It holds the layer's arrays, so keep only those that you need."""

    run: Run
    status: LayerStatus
    precision: Precision = "float32"
    accumulated_error: float = math.nan  # against the plain reference, end to end
    seen: Observation | None = None
    assessment: Assessment | None = None
    diagnosis: Diagnosis | None = None
    is_confirmed: bool = False  # by the second reference
    layout: Layout = ""
    plain: Array | None = None  # the reference, end to end
    reason: str = ""  # why it is unchecked or a misfit

    @property
    def local_error(self) -> float:
        return self.seen.error if self.seen else math.nan

    @property
    def part_error(self) -> float:
        """The local error of its worst part, where it is wrong or joins tensors of different scales."""
        if not self.seen or (self.status != "wrong" and all(op.type != "Concat" for op in self.run.ops)):
            return self.local_error
        return worst_part_error(self.run.graph, self.run.tensor, self.seen.expected, self.seen.actual)


class UndecidedLayer(NamedTuple):
    """A layer whose error only a coarser precision than the known one explains."""

    as_noise: LayerVerdict
    as_fault: LayerVerdict


class PrecisionInference:
    """Infers a precision that nobody has stated. Noise shows in layers of all kinds, and a fault in few."""

    def __init__(self, usual: Precision | None) -> None:
        """`usual` is the target's precision. Only a grid in the values can show a coarser one."""
        self.level: Precision = "float32"
        self._usual, self._undecided = usual, list[UndecidedLayer]()
        self._layers = self._weighted = self._quiet = 0
        self._shown: Counter[Precision] = Counter()

    @property
    def open_levels(self) -> list[Precision]:
        """The coarser precisions that the device may yet turn out to have. 16-bit integers show by their grid alone."""
        excluded = ("int16", *(coarser_than(self._usual) if self._usual else ()))
        return [level for level in coarser_than(self.level) if level not in excluded]

    def count(self, run: Run) -> None:
        self._layers += 1
        self._weighted += run.lead.type in WEIGHTED

    def count_quiet(self, run: Run) -> None:
        """Counts a layer that is within the noise of the known precision, and so speaks against a coarser one."""
        self._quiet += run.lead.type not in MAY_BE_EXACT

    def note_precision(self, evident: Precision) -> None:
        """Counts the precision that a tensor shows. Small tensors show none, and go by that of the others."""
        self._shown[evident] += 1
        if self._shown[evident] >= (1 if evident == "int8" else 2):
            self.level = coarsest(self.level, evident)

    def hold_back(self, layer: UndecidedLayer) -> None:
        self._undecided.append(layer)

    def decide(self, *, is_final: bool = False) -> tuple[list[LayerVerdict], list[LayerVerdict]]:
        """The layers that were held back and are now decided: those that are no fault, and those that are."""
        agreed = (level for level in reversed(self.open_levels) if self._agree_on(level, is_final=is_final))
        self.level = next(agreed, self.level)
        waiting, too_coarse = self._undecided, coarser_than(self.level)
        cleared = [layer.as_noise for layer in waiting if layer.as_noise.precision not in too_coarse]
        self._undecided = waiting = [layer for layer in waiting if layer.as_noise.precision in too_coarse]
        if not is_final and len(waiting) <= _MOST_HELD_BACK:
            return cleared, []
        self._undecided = []
        if len(waiting) > self._quiet:  # all that there is shows such noise, but it is too little to tell
            return [*cleared, *(replace(layer.as_fault, status="unsure") for layer in waiting)], []
        return cleared, [layer.as_fault for layer in waiting]

    def _agree_on(self, level: Precision, *, is_final: bool) -> bool:
        verdicts = (layer.as_noise for layer in self._undecided)
        runs = [verdict.run for verdict in verdicts if level not in coarser_than(verdict.precision)]
        if level in coarser_than(likeliest(self._usual)):  # a guess, which most layers must bear out
            has_heard_enough = is_final or len(runs) >= _MOST_HELD_BACK
            return has_heard_enough and len(runs) > self._quiet and _count_apart(runs) >= FEWEST_WITNESSES
        votes = [run.lead.type for run in runs]
        weighted = sum(kind in WEIGHTED for kind in votes)
        is_varied = len(votes) >= FEWEST_WITNESSES and len(set(votes)) >= 2
        is_most_weighted = weighted >= (1 if is_final else FEWEST_WITNESSES) and 2 * weighted >= self._weighted
        is_large_share = is_final and bool(votes) and 3 * len(votes) >= self._layers
        return is_varied or is_most_weighted or is_large_share or len(votes) >= _MOST_HELD_BACK


def _count_apart(runs: list[Run]) -> int:
    """How many share no node with one before them. One fault spoils all the runs that hold it."""
    count, taken = 0, set[Node]()
    for run in runs:
        count += taken.isdisjoint(run.nodes)
        taken.update(run.nodes)
    return count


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
        usual: Precision | None = None,
    ) -> None:
        """`usual` is the target's precision, for when none is stated."""
        self._graph, self._tensors, self._stated = graph, tensors, precision
        self._scales = scales or Scales()
        self._walk, self._inference = ReferenceWalk(graph, feeds), PrecisionInference(usual)
        self._gains = GainTracker(self._scales)
        self._blamed: set[Node] = set()
        self._closer_to_own = self._clipping = 0  # counts of layers
        self._has_met_channels_last = False

    def __iter__(self) -> Iterator[LayerVerdict]:
        for value in self._walk:
            if value.name in self._tensors:
                if verdict := self._visit(value):
                    yield verdict
                else:
                    yield from self._decided()
        yield from self._decided(is_final=True)

    def _decided(self, *, is_final: bool = False) -> list[LayerVerdict]:
        cleared, faults = self._inference.decide(is_final=is_final)
        return [*cleared, *map(self._blame, faults)]

    def _visit(self, value: TensorValue) -> LayerVerdict | None:
        """Judge the device's tensor, then let it stand in for the computed one. None when the verdict has to wait."""
        graph, name = self._graph, value.name
        run, raw = self._walk.run_to(value), np.asarray(self._tensors[name])
        computed = self._computed(value, raw)
        if computed is None:
            return LayerVerdict(run, "unchecked", reason=_NO_INPUTS)
        is_resized = graph.type(name).shape is None and raw.size != computed.size
        if is_resized and (value.local is None or any(map(jumps, run.ops))):
            if raw.ndim == computed.ndim:
                value.replace_with(raw.astype(computed.dtype))
            return LayerVerdict(run, "unchecked", reason="its size depends on values that rounding can change")
        if raw.dtype.kind not in "biuf":
            return LayerVerdict(run, "misfit", reason=f"it is {raw.dtype}, not numbers")
        if (aligned := self._align(run, raw, computed)) is None:
            return LayerVerdict(run, "misfit", reason=f"its shape is {list(raw.shape)}, not {list(computed.shape)}")

        expected = aligned.expected
        unjudged, seen = self._observe(value, run, aligned)
        if aligned.is_guess or (run.fitted and aligned.fitted_step):
            self._gains.note(seen)
        if value.local is None:
            verdict: LayerVerdict | None = replace(unjudged, status="unchecked", seen=None, reason=_NO_INPUTS)
        elif is_real(expected) and expected.size and np.isnan(expected).all():
            verdict = replace(unjudged, status="unchecked", reason=value.doubt or ALL_NAN)
        else:
            is_garbage = value.is_downstream and _is_out_of_range(expected, unjudged.plain)
            verdict = self._judge(unjudged, seen, value.doubt or (_GARBAGE if is_garbage else ""))
        self._adopt(value, computed.dtype, aligned, verdict or unjudged)
        return verdict

    def _computed(self, value: TensorValue, raw: Array) -> Array | None:
        """The reference's array, or one of its shape and type where it has none."""
        computed = value.plain if value.local is None else value.local
        shape, dtype = self._graph.type(value.name).shape, self._graph.type(value.name).dtype
        if computed is None and shape is not None and dtype is not None and (is_real(raw) or raw.dtype == dtype):
            computed = np.zeros(shape, dtype)
        return computed if isinstance(computed, np.ndarray) and computed.dtype.kind in "biuf" else None

    def _align(self, run: Run, raw: Array, computed: Array) -> Aligned | None:
        is_ambiguous = is_cube(computed.shape) and raw.ndim > 1
        is_last = self._has_met_channels_last or (is_ambiguous and self._has_permuted_arrays)
        reach = calibrated_range(run, run.tensor)
        aligned = align(raw, computed, run.quant, self._scales, reach=reach, channels_last=is_last)
        self._has_met_channels_last |= aligned is not None and aligned.layout in ("permuted", "interleaved")
        return aligned

    @cached_property
    def _has_permuted_arrays(self) -> bool:
        shapes = {name: self._graph.type(name).shape or () for name in self._tensors}
        return any(
            is_permuted(np.shape(self._tensors[name]), shape) for name, shape in shapes.items() if len(shape) > 2
        )

    def _observe(self, value: TensorValue, run: Run, aligned: Aligned) -> tuple[LayerVerdict, Observation]:
        expected, error = aligned.expected, aligned.error
        plain, drift = None, math.nan
        if value.plain is not None:
            plain = in_real_numbers(value.plain, run.quant)
            drift = error if plain is expected else relative_error(plain, aligned.values)
        if not value.is_downstream and error > 1e-6:
            # A device that rounds only what it shows stays closer to the plain reference than to its own inputs.
            self._closer_to_own += (error < 0.9 * drift) - (drift < 0.9 * error)
        run = replace(run, reads_shown=self._closer_to_own > 0 and not drift < 0.3 * error)
        seen = Observation(run, expected, aligned.values, aligned.fitted_step, value.is_downstream, self._clipping >= 2)
        return LayerVerdict(run, "ok", accumulated_error=drift, seen=seen, layout=aligned.layout, plain=plain), seen

    def _adopt(self, value: TensorValue, dtype: np.dtype[np.generic], aligned: Aligned, verdict: LayerVerdict) -> None:
        """Lets the device's array stand in for the computed one, and notes how far later layers can trust it."""
        quant = verdict.run.quant
        shown = verdict.seen.actual if verdict.seen else aligned.values
        with np.errstate(all="ignore"):
            value.replace_with(
                quant.quantize(shown) if quant and dtype.kind != "f" else shown.astype(dtype, copy=False)
            )
        is_sound = verdict.status in ("ok", "disputed")
        value.is_fitted, value.doubt = aligned.is_guess, ""
        # Too few values to fit a scale are no sign of a fault.
        value.is_downstream |= not is_sound and verdict.reason not in (_NO_SCALE, ALL_NAN)
        if aligned.is_guess and not is_sound:
            self._gains.distrust(value.name)
            value.doubt = _NO_SCALE
        elif not math.isfinite(verdict.local_error + (verdict.accumulated_error if value.is_downstream else 0)):
            value.doubt = "" if np.isfinite(aligned.values).all() else "its input holds NaN or infinite values"
        if value.is_downstream and not value.doubt and verdict.plain is not None and verdict.plain.shape == shown.shape:
            is_flattened = is_flat(shown) and not is_flat(verdict.plain)
            value.doubt = _GARBAGE if is_flattened or _is_out_of_range(shown, verdict.plain) else ""
        # The device may put anything where the reference has NaN.
        if math.isnan(self._walk.floors.get(value.name, 0.0)):
            value.doubt = value.doubt or _UNDEFINED
        steps = self._walk.steps
        if verdict.seen and (verdict.precision in ("int8", "int16") or steps) and dtype.kind == "f":
            step, levels = verdict.seen.found_grid
            if step and (levels >= ENOUGH_LEVELS or (verdict.assessment and step == verdict.assessment.step)):
                steps[value.name] = step

    def _judge(self, verdict: LayerVerdict, seen: Observation, doubt: str) -> LayerVerdict | None:
        inference = self._inference
        inference.count(seen.run)
        if not seen.error and np.array_equal(seen.expected, seen.actual):
            inference.count_quiet(seen.run)
            return replace(verdict, precision=self._stated or inference.level, assessment=Assessment(0.0))
        precision = coarsest(precision_for(seen, self._stated), inference.level)
        if doubt and seen.error > RUINED_ERROR:  # it cannot be blamed, and no trial would clear it
            return replace(verdict, status="unchecked", precision=precision, reason=doubt)
        found = assess(seen, precision)
        strict = replace(verdict, precision=precision, assessment=found)
        has_scale = not doubt and not self._lacks_scale(seen)
        if has_scale and (correction := self._gains.correct(seen, precision, is_wrong=found.is_wrong)):
            if correction.fault:
                return replace(strict, status="wrong", diagnosis=self._gains.blame(correction, correction.fault))
            # Going on from the corrected scales keeps the drift from growing.
            if correction.corrects_inputs:
                self._walk.correct(correction.corrected.run.inputs)
            return replace(
                strict, seen=correction.corrected, assessment=Assessment(0.0, step=correction.corrected.fitted_step)
            )
        if not found.is_wrong:
            self._clipping += found.clipped > 0
            if self._stated is None:
                inference.note_precision(seen.evident_precision)
                inference.count_quiet(seen.run)
            return strict
        if doubt:
            return replace(strict, status="unchecked", reason=doubt)
        return self._blame(strict) if self._stated else self._blame_or_hold_back(strict, seen)

    def _blame_or_hold_back(self, strict: LayerVerdict, seen: Observation) -> LayerVerdict | None:
        """Blames the layer, unless a coarser precision explains it. None then, until the precision is known."""
        is_half = seen.evident_precision == self._inference.level == "float16"
        levels = [
            level for level in self._inference.open_levels if level in coarser_than(strict.precision) and not is_half
        ]
        found = None
        for level in levels:
            found = assess(seen, level)
            if not found.is_wrong:
                self._inference.hold_back(UndecidedLayer(replace(strict, precision=level, assessment=found), strict))
                return None
        # Should the device prove coarse, the finer tolerance would blur the diagnosis.
        if found and seen.evident_precision == "float32" and not math.isinf(seen.error):
            strict = replace(strict, assessment=found)
        return self._blame(strict)

    def _blame(self, verdict: LayerVerdict) -> LayerVerdict:
        seen, found, run = verdict.seen, verdict.assessment, verdict.run
        assert seen is not None and found is not None
        if any(op.node in self._blamed for op in run.ops):
            return replace(verdict, status="unchecked", reason="it shares nodes with an earlier culprit")
        diagnosis = diagnose(seen, found)
        if self._is_due_to_scales(seen, diagnosis.code):
            return replace(verdict, status="unchecked", reason=_NO_SCALE)
        if (agrees_with := second_opinion(seen)) == "device":
            return replace(verdict, status="disputed")
        self._blamed.update(op.node for op in run.ops)
        return replace(verdict, status="wrong", diagnosis=diagnosis, is_confirmed=agrees_with == "reference")

    def _is_due_to_scales(self, seen: Observation, code: str) -> bool:
        """Whether wrongly estimated scales could give a healthy layer this symptom."""
        if seen.fitted_step and seen.is_downstream and seen.actual.size < FEWEST_FITTED:
            return True
        # Where several inputs meet, a wrong scale of one can flatten its share of the result.
        certain = _SEEN_AT_ANY_SCALE if len(seen.run.inputs) == 1 or not seen.run.fitted else ("all-zeros", "shifted")
        return self._lacks_scale(seen) and code not in certain

    def _lacks_scale(self, seen: Observation) -> bool:
        """Whether raw integers could not be scaled by the reference. That takes enough values, and no earlier fault."""
        if not seen.fitted_step:
            return False
        run = seen.run
        sizes = [run.inputs[name].size for name in run.fitted if self._gains.depends_on_scale(run, name)]
        return min([seen.actual.size, *sizes]) < FEWEST_FITTED or seen.is_downstream or self._gains.follows_a_fault(run)


def _is_out_of_range(values: Array, plain: Array | None) -> bool:
    """Whether they are far larger or smaller than in the plain reference. An index may be off by any amount."""
    if plain is None or plain.shape != values.shape or not is_real(plain):
        return False
    values, plain = (array[is_ordinary(plain)] for array in (values, plain))
    ratios = (size(values) / size(plain) for size in (peak, rms) if size(plain))
    return any(not GARBAGE_BELOW <= ratio <= GARBAGE_ABOVE for ratio in ratios)
