"""What error a precision explains, and whether a device's result lies beyond it.

An error is wrong when it stands out from the noise in any of these ways: at single values, along one row, column or
channel, over the whole tensor, or as a gain or a bias. Noise is the rounding of the result plus the spread of `Trials`.
"""

import math
from dataclasses import replace

import numpy as np

from npufit.graph import Array
from npufit.graph.node import FLOAT16_MAX
from npufit.graph.op_types import WEIGHTED
from npufit.numerics.measures import MASK_VALUE, is_real, peak, relative_error, rms
from npufit.numerics.noise.observation import Assessment, Observation
from npufit.numerics.noise.spread import DetailSpread, Flips, Spread
from npufit.numerics.noise.trials import Trials, likely_range
from npufit.numerics.parts import WHOLE, Part
from npufit.numerics.precision import ENOUGH_LEVELS, coarsest
from npufit.numerics.runs import Run
from npufit.numerics.tolerances import FLOAT16_FLUSHED, OUTLIER, ROUNDING
from npufit.rules.schema import Precision

# Most layers pass at once. Trials are spent only on the doubtful, and the more the closer the call.
# Each round: the trials in all, and the scores below and above which it is not needed.
_ROUNDS = ((2, 0.5, math.inf), (8, 0.6, math.inf), (32, 0.85, 3.0))
_TRIALS_FOR_FLIPS = 8
_SMALLEST_PLANE = 16  # values
_FLATTENED_SCORE = 2.0  # however loud the noise, it does not flatten a tensor
_UNBOUNDED = (-math.inf, math.inf)


def precision_for(seen: Observation, stated: Precision | None) -> Precision:
    """The precision to judge by. A stated float precision binds a float model; fixed point mixes 8 and 16 bits."""
    is_quantized = any(tensor.is_quantized for op in seen.run.ops for tensor in (*op.variables, *op.outputs))
    if stated in ("float32", "float16") and not is_quantized and not seen.fitted_step:
        return "float16" if seen.run.graph.type(seen.run.tensor).dtype == np.float16 else stated
    # LiteRT rounds the float operand of 8-bit weights on the fly, and its result shows no grid.
    if (
        not is_quantized
        and seen.run.graph.source.imported
        and any(op.type in WEIGHTED and op.inputs[1].is_quantized for op in seen.run.ops)
    ):
        return "int8"
    return coarsest(stated or "float32", seen.evident_precision)


def assess(seen: Observation, precision: Precision) -> Assessment:
    if not seen.expected.size or np.array_equal(seen.expected, seen.actual):
        return Assessment(0.0)
    with np.errstate(all="ignore"):
        if not is_real(seen.expected):
            return _assess_flips(seen, precision, Trials(seen, precision), 0.0)
        return _assess_values(seen, precision)


def _assess_values(seen: Observation, precision: Precision) -> Assessment:
    expected, actual = _comparable(seen, precision)
    step = _device_step(seen, expected, precision)
    floor = _noise_floor(seen, expected, precision, step)
    if not math.isfinite(rms(expected) + seen.error) and not (np.isfinite(expected) & np.isfinite(actual)).all():
        return Assessment(math.inf, OUTLIER * floor, step)
    bottom, top = _fused_activation(seen, expected, actual, step)
    if bottom > -math.inf:
        expected = np.clip(expected, bottom, top)
    low, high = _clipping_bounds(seen, expected, actual, precision, step)
    clipped = clipping_score = 0.0
    if low > -math.inf or high < math.inf:
        unclipped, expected = expected, np.clip(expected, low, high)
        clipped, clipping_score = _clipping(seen, unclipped, expected, step)
    bounds = max(low, bottom), min(high, top)

    trials = Trials(seen, precision)
    if trials.can_jump:
        return _assess_flips(replace(seen, expected=expected, actual=actual), precision, trials, OUTLIER * floor)
    error, depth = actual - expected, len(seen.run.ops)
    spread = Spread(expected, error, floor, depth)
    # The errors of a small part would drown among those of larger values.
    parts = [part for part in _own_scale_parts(seen, precision) if part.mask is not None]
    spreads = [spread, *(Spread(expected, error, floor, depth, part) for part in parts)]
    score = max(one.score() for one in spreads)
    is_picture = expected.ndim >= 4 and math.prod(expected.shape[2:]) >= _SMALLEST_PLANE
    for count, harmless, hopeless in _ROUNDS:
        if score <= harmless or score > hopeless or (count > 8 and spread.is_deep):
            break
        if not spread.count and is_picture and _has_rounded_weights(seen, precision):
            spreads.append(DetailSpread(expected, error, floor, depth))
        while spread.count < count:
            trial = np.clip(trials(), *bounds)
            for one in spreads:
                one.add(trial)
        score = max(one.score() for one in spreads)
    if any(one.is_flattened for one in spreads):
        score = max(score, _FLATTENED_SCORE)
    # Where only the detail is wrong, the wider tolerance would leave the diagnosis nothing to see.
    telling = spreads[-1] if isinstance(spreads[-1], DetailSpread) and spread.score() <= 1 < score else spread
    return Assessment(max(score, clipping_score), OUTLIER * telling.deviation(), step, clipped, bounds)


def _clipping(seen: Observation, expected: Array, held: Array, step: float) -> tuple[float, float]:
    """The share of values that are clipped, and its score.

    Calibration gives up a few outliers on purpose. Losing much of a tensor is a fault.
    """
    count = int(np.count_nonzero(np.abs(held - expected) > 2 * step))
    share = count / expected.size
    if count < 16 or seen.is_downstream or seen.run.quant:
        return share, 0.0
    return share, min(share / 0.05, relative_error(expected, held) / (0.5 if seen.clips_elsewhere else 0.2))


def _has_rounded_weights(seen: Observation, precision: Precision) -> bool:
    """Whether this is one layer whose float weights the device has taken to 8 bits."""
    weighted = [op for op in seen.run.ops if op.type in WEIGHTED]
    return precision == "int8" and len(weighted) == 1 and not weighted[0].is_quantized and bool(seen.found_grid[0])


def _assess_flips(seen: Observation, precision: Precision, trials: Trials, tolerance: Array | float) -> Assessment:
    """Judges indices, masks and what follows them. A value may flip where rounding flips it, and hardly elsewhere."""
    parts = _own_scale_parts(seen, precision) or [WHOLE]
    flips = [Flips(part, seen.expected, seen.actual, tolerance) for part in parts]
    for _ in range(_TRIALS_FOR_FLIPS):
        if all(one.is_explained for one in flips):
            return Assessment(0.0, tolerance)
        trial = trials()
        for one in flips:
            one.add(trial)
    worst = max(flips, key=Flips.score)
    score = _FLATTENED_SCORE if any(one.is_flattened for one in flips) else 0.0
    return Assessment(max(score, worst.score()), worst.tolerance_for_diagnosis())


def _comparable(seen: Observation, precision: Precision) -> tuple[Array, Array]:
    """Both sides with zeros wherever any result will do."""
    expected, actual = seen.expected, seen.actual
    if max(-expected.min(), expected.max()) < FLOAT16_MAX:
        return expected, actual
    free = np.isnan(expected) | ((expected <= MASK_VALUE) & (actual < -1e4))
    if np.isinf(expected).any():
        # A device may put a large number in the place of infinity. In fixed point that is where its range ends.
        finite, is_fixed_point = expected[np.isfinite(expected)], bool(ROUNDING[precision].steps)
        beyond = np.where(expected > 0, actual > finite.max(initial=0), actual < finite.min(initial=0))
        free |= np.isinf(expected) & (beyond | is_fixed_point)
    if seen.is_downstream and precision == "float16":
        free |= np.abs(expected) > FLOAT16_MAX
    return np.where(free, 0, expected), np.where(free, 0, actual)


def _device_step(seen: Observation, expected: Array, precision: Precision) -> float:
    """The distance between the values that the device can hold for the result; 0 in floating point."""
    run, steps = seen.run, ROUNDING[precision].steps
    if quant := run.quant:
        return quant.step
    if not steps:
        return 0.0
    step, levels = seen.found_grid
    reach = likely_range(run, run.tensor, expected)
    if step and (levels >= ENOUGH_LEVELS or step <= 8 * reach / steps):
        return step
    if levels >= ENOUGH_LEVELS:
        return 1.5 * reach / steps
    # Too few values to show the grid. Without weights, a result often stays on the grid of its input.
    is_weighted = any(op.type in WEIGHTED for op in run.ops)
    inherited = [] if is_weighted else [run.steps.get(name, 0.0) for name in run.inputs]
    return max([2 * reach / steps, *inherited])


def _noise_floor(seen: Observation, expected: Array, precision: Precision, step: float) -> Array | float:
    """The standard deviation that is allowed before any trial: the result's own rounding, with a margin."""
    relative = ROUNDING[precision].relative
    if precision == "int8" or seen.run.quant:
        return max(math.hypot(0.5 * step, 3 * relative * rms(expected)), 1e-30)
    tiny = FLOAT16_FLUSHED if precision == "float16" else 1e-30
    typical: Array | float = _typical_size(expected)
    if len(parts := _own_scale_parts(seen, precision)) > 1:
        sizes = [_typical_size(part.of(expected)) for part in parts]
        typical = np.select([np.asarray(part.mask) for part in parts], sizes).astype(expected.dtype)
    return np.asarray(relative * np.abs(expected) + (0.5 * relative * typical + 0.5 * step + tiny))


def _own_scale_parts(seen: Observation, precision: Precision) -> list[Part]:
    """The parts that are each as exact as their own size allows. Quantised values share one step, and have none."""
    return [] if precision == "int8" or seen.run.quant else seen.parts


def _typical_size(values: Array) -> float:
    return min(peak(values), 8 * rms(values))


def _clipping_bounds(
    seen: Observation, expected: Array, actual: Array, precision: Precision, step: float
) -> tuple[float, float]:
    """The range to which a healthy device may have clipped the result."""
    run, lowest, highest = seen.run, float(actual.min()), float(actual.max())
    if quant := run.quant:
        return quant.range if quant.range[0] - step <= lowest and highest <= quant.range[1] + step else _UNBOUNDED
    if not ROUNDING[precision].steps:
        return _UNBOUNDED
    found, levels = seen.found_grid
    ends = (127, 128, 255) if precision == "int8" else (32767, 32768, 65535)
    is_full = bool(found) and levels >= ENOUGH_LEVELS and (highest - lowest) / found > 0.8 * ends[-1]

    def is_end_of_range(value: float) -> bool:
        if seen.is_downstream and abs(value) > 0.4 * run.peaks.get(run.tensor, 0.0) > 0:
            return True
        # With a zero point, the integers can end anywhere near what the reference reaches.
        if levels > 1 and value / (expected.max() if value > 0 else expected.min()) > 0.6:
            return True
        if levels >= ENOUGH_LEVELS:
            if is_full or not found:
                return True
            return round(abs(value) / found) in ends and not (lowest >= 0 and _goes_unsigned(run))
        # Too few values to show the grid, so ask whether they fit one that ends here.
        integers = np.unique(actual) / abs(value) * np.array(ends)[:, np.newaxis]
        return levels > 1 and bool((np.abs(integers - np.rint(integers)).max(axis=1) < 0.01).any()) and actual.size < 64

    # Unsigned integers end at zero, which is right for all that calibration saw.
    is_unsigned = lowest == 0 and run.floors.get(run.tensor, -math.inf) >= -2 * step
    clips_low = is_unsigned or ((lowest < 0 or is_full) and is_end_of_range(lowest))
    clips_high = (highest > 0 or is_full) and is_end_of_range(highest)
    return lowest if clips_low else -math.inf, highest if clips_high else math.inf


def _goes_unsigned(run: Run) -> bool:
    """Whether the device was seen to spend all 256 integers on a tensor that is never negative."""
    return any(run.floors.get(name, -1) >= 0 and 180 < run.peaks[name] / step < 260 for name, step in run.steps.items())


def _fused_activation(seen: Observation, expected: Array, actual: Array, step: float) -> tuple[float, float]:
    """The bounds of a Relu or Clip that the result already obeys: a fused layer may go by its first node's name."""
    graph, name = seen.run.graph, seen.run.tensor
    readers = graph.consumers(name)
    if len(readers) == 1 and readers[0].op in ("Relu", "Clip") and name not in graph.output_set and np.ptp(actual):
        settings = graph.op(readers[0]).attrs
        bottom, top = settings.get("min", 0.0), settings.get("max", math.inf)
        if expected.min() < bottom <= actual.min() and actual.max() <= top + step:
            return bottom, top
    return _UNBOUNDED
