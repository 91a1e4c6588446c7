"""Judges each layer, or each fused run of layers, on the device's own inputs, so that no layer inherits blame."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from npufit.graph import Array, Graph, Node
from npufit.numerics.alignment import Aligned, align, is_cube, is_permuted
from npufit.numerics.diagnosis import diagnose
from npufit.numerics.diagnosis.second_opinion import second_opinion
from npufit.numerics.grids import ENOUGH_LEVELS, in_real_numbers, stated_params
from npufit.numerics.layers.gain_faults import GainTracker
from npufit.numerics.layers.precision_inference import PrecisionInference, UndecidedLayer
from npufit.numerics.layers.verdict import LayerVerdict
from npufit.numerics.layers.walk import ReferenceWalk, TensorValue
from npufit.numerics.measures import MASK_VALUE, is_flat, is_real, peak, relative_error, rms
from npufit.numerics.noise import coarsest
from npufit.numerics.noise.assessment import assess, precision_for
from npufit.numerics.noise.observation import Assessment, Observation
from npufit.numerics.noise.precision import coarser_than
from npufit.numerics.noise.trials import calibrated_range
from npufit.numerics.runs import Run, jumps
from npufit.numerics.scales import FEWEST_FITTED, Scales
from npufit.numerics.tolerances import GARBAGE_ABOVE, GARBAGE_BELOW, RUINED_ERROR, SECOND_OPINION_LEAVES
from npufit.numerics.usability import ALL_NAN
from npufit.rules.schema import Precision

_NO_SCALE = "the scale of the raw integers could not be recovered there"
_NO_INPUTS = "the values that it reads are not known"
_GARBAGE = "garbage from an earlier fault reached it"
_UNDEFINED = "the reference has NaN in its input"
_SEEN_AT_ANY_SCALE = frozenset({"all-zeros", "shifted", "region-zeroed", "region-repeated", "layout"})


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
        self._walk, self._inference, self._gains = (
            ReferenceWalk(graph, feeds),
            PrecisionInference(usual),
            GainTracker(self._scales),
        )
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
        expected = in_real_numbers(computed, stated_params(graph, name))
        aligned = self._align(run, raw, expected)
        if aligned is None:
            if raw.dtype.kind not in "biuf":
                return LayerVerdict(run, "misfit", reason=f"it is {raw.dtype}, not numbers")
            return LayerVerdict(run, "misfit", reason=f"its shape is {list(raw.shape)}, not {list(expected.shape)}")

        unjudged, seen = self._observe(value, run, expected, aligned)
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

    def _align(self, run: Run, raw: Array, expected: Array) -> Aligned | None:
        is_last = self._has_met_channels_last or (
            is_cube(expected.shape) and raw.ndim > 1 and self._has_permuted_arrays
        )
        grid, reach = stated_params(self._graph, run.tensor), calibrated_range(run, run.tensor)
        aligned = align(raw, expected, grid, self._scales, reach=reach, channels_last=is_last)
        self._has_met_channels_last |= aligned is not None and aligned.layout in ("permuted", "interleaved")
        return aligned

    @cached_property
    def _has_permuted_arrays(self) -> bool:
        shapes = {name: self._graph.type(name).shape or () for name in self._tensors}
        return any(
            is_permuted(np.shape(self._tensors[name]), shape) for name, shape in shapes.items() if len(shape) > 2
        )

    def _observe(
        self, value: TensorValue, run: Run, expected: Array, aligned: Aligned
    ) -> tuple[LayerVerdict, Observation]:
        error = relative_error(expected, aligned.values)
        plain, drift = None, math.nan
        if value.plain is not None:
            plain = in_real_numbers(value.plain, stated_params(self._graph, value.name))
            drift = error if plain is expected else relative_error(plain, aligned.values)
        if not value.is_downstream and error > 1e-6:
            # A device that rounds only what it shows stays closer to the plain reference than to its own inputs.
            self._closer_to_own += (error < 0.9 * drift) - (drift < 0.9 * error)
        run = replace(run, reads_shown=self._closer_to_own > 0 and not drift < 0.3 * error)
        seen = Observation(run, expected, aligned.values, aligned.fitted_step, value.is_downstream, self._clipping >= 2)
        return LayerVerdict(run, "ok", accumulated_error=drift, seen=seen, layout=aligned.layout, plain=plain), seen

    def _adopt(self, value: TensorValue, dtype: np.dtype[np.generic], aligned: Aligned, verdict: LayerVerdict) -> None:
        grid = stated_params(self._graph, value.name)
        shown = verdict.seen.actual if verdict.seen else aligned.values
        with np.errstate(all="ignore"):
            value.replace_with(grid.quantize(shown) if grid and dtype.kind != "f" else shown.astype(dtype, copy=False))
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
        if math.isnan(
            self._walk.floors.get(value.name, 0.0)
        ):  # the device may put anything where the reference has NaN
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
        second = second_opinion(run)
        is_confirmed = False
        if second is not None and second.shape == seen.expected.shape:
            second = in_real_numbers(second, stated_params(run.graph, run.tensor))
            is_confirmed = relative_error(seen.expected, second) < 0.1 * seen.error
            if not is_confirmed and relative_error(second, seen.actual) < SECOND_OPINION_LEAVES * seen.error:
                return replace(verdict, status="disputed")
        self._blamed.update(op.node for op in run.ops)
        return replace(verdict, status="wrong", diagnosis=diagnosis, is_confirmed=is_confirmed)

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
    values, plain = (array[np.isfinite(plain) & (plain > MASK_VALUE)] for array in (values, plain))
    ratios = (size(values) / size(plain) for size in (peak, rms) if size(plain))
    return any(not GARBAGE_BELOW <= ratio <= GARBAGE_ABOVE for ratio in ratios)
