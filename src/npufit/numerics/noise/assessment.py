"""What error a precision explains, and whether a device's result lies beyond it.

An error is wrong when it stands out from the noise in any of these ways: at single values, along one row, column or
channel, over the whole tensor, or as a gain or a bias. Noise is the rounding of the result plus the spread of `Trials`.
"""

import math
from dataclasses import replace

import numpy as np

from npufit.graph import Array
from npufit.graph.runtime import RunError
from npufit.numerics.grids import in_real_numbers, stated_grid
from npufit.numerics.measures import is_real, relative_error
from npufit.numerics.noise.allowances import clipping_bounds, comparable, device_step, fused_activation, noise_floor
from npufit.numerics.noise.observation import Assessment, Observation
from npufit.numerics.noise.precision import Precision, coarsest
from npufit.numerics.noise.spread import OUTLIER, Spread
from npufit.numerics.noise.trials import Trials


def precision_for(seen: Observation, stated: Precision | None) -> Precision:
    """A stated float precision binds a float model. Fixed-point devices mix 8 and 16 bits."""
    is_quantized = any(tensor.is_quantized for op in seen.run.ops for tensor in (*op.variables, *op.outputs))
    if stated in ("float32", "float16") and not is_quantized and not seen.fitted_step:
        return "float16" if seen.run.graph.type(seen.run.tensor).dtype == np.float16 else stated
    return coarsest(stated or "float32", seen.evident_precision)


def assess(seen: Observation, precision: Precision) -> Assessment:
    if not seen.expected.size or np.array_equal(seen.expected, seen.actual):
        return Assessment(0.0)
    with np.errstate(all="ignore"):
        if not is_real(seen.expected):
            return _assess_flips(seen, precision, 0.0)
        return _assess_values(seen, precision)


def _assess_values(seen: Observation, precision: Precision) -> Assessment:
    expected, actual = comparable(seen, precision)
    step = device_step(seen, expected, precision)
    floor = noise_floor(seen, expected, precision, step)
    if not math.isfinite(seen.error) and not np.isfinite(actual).all():
        return Assessment(math.inf, OUTLIER * floor, step)
    bottom, top = fused_activation(seen, expected, actual, step)
    expected = np.clip(expected, bottom, top) if bottom > -math.inf else expected
    low, high = clipping_bounds(seen, expected, actual, precision, step)
    clipped, excess = 0.0, 0.0
    if low > -math.inf or high < math.inf:
        held = np.clip(expected, low, high)
        count = int(np.count_nonzero(np.abs(held - expected) > 2 * step))
        clipped = count / expected.size
        if count >= 16 and not seen.is_downstream and not stated_grid(seen.run.graph, seen.run.tensor):
            # Calibration gives up a few outliers on purpose. Losing much of a tensor is a fault.
            excess = min(clipped / 0.05, relative_error(expected, held) / (0.5 if seen.clips_elsewhere else 0.2))
        expected = held
    low, high = max(low, bottom), min(high, top)
    is_on_grid = precision != "int8" or stated_grid(seen.run.graph, seen.run.tensor) or seen.found_grid[0]
    trials = Trials(seen.run, precision, keeps_zeros=bool(is_on_grid))
    if trials.can_jump:
        return _assess_flips(replace(seen, expected=expected, actual=actual), precision, OUTLIER * floor)
    spread = Spread(expected, actual - expected, floor, step, len(seen.run.ops))
    score = spread.score()
    # Most layers pass at once. Trials are spent only on the doubtful, and the more the closer the call.
    for count, harmless, hopeless in ((2, 0.5, math.inf), (8, 0.6, math.inf), (32, 0.85, 3.0)):
        if score <= harmless or score > hopeless or (count > 8 and spread.is_deep):
            break
        while spread.count < count:
            spread.add(np.clip(_trial(trials, seen), low, high))
        score = spread.score()
    if _is_flat(actual) and spread.count and spread.least_range > 16 * float(np.max(floor)):
        score = max(score, 2.0)  # however loud the noise, it does not flatten a tensor
    return Assessment(max(score, excess), OUTLIER * spread.deviation(), step, clipped, (low, high))


def _trial(trials: Trials, seen: Observation) -> Array:
    """One trial, or NaN where rounding alone can derail the run."""
    try:
        result = in_real_numbers(np.asarray(trials()), stated_grid(seen.run.graph, seen.run.tensor))
    except RunError:
        return np.full(seen.expected.shape, np.nan, np.float32)
    return result if result.shape == seen.expected.shape else np.full(seen.expected.shape, np.nan, np.float32)


def _assess_flips(seen: Observation, precision: Precision, tolerance: Array | float) -> Assessment:
    """Indices, masks and whatever follows them: a value may flip where rounding can flip it, and hardly elsewhere."""
    expected = seen.expected

    def differs(values: Array) -> Array:
        return np.asarray(~(np.abs(values - expected) <= tolerance) if is_real(expected) else values != expected)

    wrong, shaky = differs(seen.actual), np.zeros(expected.shape, bool)
    trials = Trials(seen.run, precision)
    error, loudest, is_ever_flat = relative_error(expected, seen.actual), 0.0, _is_flat(expected)
    for _ in range(8):
        if not wrong.any() or (not (wrong & ~shaky).any() and error <= 2 * loudest and not _is_flat(seen.actual)):
            return Assessment(0.0, tolerance)
        trial = _trial(trials, seen)
        shaky |= differs(trial)
        loudest, is_ever_flat = max(loudest, relative_error(expected, trial)), is_ever_flat or _is_flat(trial)
    unexplained, allowed = np.count_nonzero(wrong & ~shaky), 0.5 * np.count_nonzero(shaky) + 0.5
    if unexplained <= allowed and np.count_nonzero(wrong) >= 8:
        # After many layers every value is shaky, and then only the size of the error tells.
        is_flattened = _is_flat(seen.actual) and not is_ever_flat
        return Assessment(2.0 if is_flattened else error / (5 * loudest or math.inf), tolerance)
    return Assessment(float(unexplained / allowed), np.where(shaky, np.inf, tolerance))


def _is_flat(values: Array) -> bool:
    return bool(values.min() == values.max())
