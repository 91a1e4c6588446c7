"""What error a precision explains, and whether a device's result lies beyond it.

An error is wrong when it stands out from the noise in any of these ways: at single values, along one row, column or
channel, over the whole tensor, or as a gain or a bias. Noise is the rounding of the result plus the spread of `Trials`.
"""

import math
from dataclasses import replace

import numpy as np

from npufit.graph import Array
from npufit.graph.op_types import WEIGHTED
from npufit.graph.runtime import RunError
from npufit.numerics.grids import in_real_numbers, stated_params
from npufit.numerics.measures import is_real, relative_error, rms
from npufit.numerics.noise.observation import Assessment, Observation
from npufit.numerics.noise.precision import coarsest
from npufit.numerics.noise.spread import DetailSpread, Flips, PartSpread, Spread
from npufit.numerics.noise.storing import (
    clipping_bounds,
    comparable,
    device_step,
    fused_activation,
    noise_floor,
    own_scale_parts,
)
from npufit.numerics.noise.trials import Trials
from npufit.numerics.parts import Part
from npufit.numerics.tolerances import OUTLIER
from npufit.rules.schema import Precision

# Most layers pass at once. Trials are spent only on the doubtful, and the more the closer the call.
# Each round: the trials in all, and the scores below and above which it is not needed.
_ROUNDS = ((2, 0.5, math.inf), (8, 0.6, math.inf), (32, 0.85, 3.0))
_TRIALS_FOR_FLIPS = 8
_FLATTENED_SCORE = 2.0  # however loud the noise, it does not flatten a tensor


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
            return _assess_flips(seen, precision, Trials(seen.run, precision), 0.0)
        return _assess_values(seen, precision)


def _assess_values(seen: Observation, precision: Precision) -> Assessment:
    expected, actual = comparable(seen, precision)
    step = device_step(seen, expected, precision)
    floor = noise_floor(seen, expected, precision, step)
    if not math.isfinite(rms(expected) + seen.error) and not (np.isfinite(expected) & np.isfinite(actual)).all():
        return Assessment(math.inf, OUTLIER * floor, step)
    bottom, top = fused_activation(seen, expected, actual, step)
    if bottom > -math.inf:
        expected = np.clip(expected, bottom, top)
    low, high = clipping_bounds(seen, expected, actual, precision, step)
    clipped = clipping_score = 0.0
    if low > -math.inf or high < math.inf:
        unclipped, expected = expected, np.clip(expected, low, high)
        clipped, clipping_score = _clipping(seen, unclipped, expected, step)
    bounds = max(low, bottom), min(high, top)

    is_on_grid = precision != "int8" or stated_params(seen.run.graph, seen.run.tensor) or seen.found_grid[0]
    trials = Trials(seen.run, precision, keeps_zeros=bool(is_on_grid))
    if trials.can_jump:
        return _assess_flips(replace(seen, expected=expected, actual=actual), precision, trials, OUTLIER * floor)
    spread = Spread(expected, actual - expected, floor, len(seen.run.ops))
    parts = [part for part in own_scale_parts(seen, precision) if part.mask is not None]
    spreads = [spread, *(PartSpread(part, expected, actual, floor, len(seen.run.ops)) for part in parts)]
    score = max(one.score() for one in spreads)
    for count, harmless, hopeless in _ROUNDS:
        if score <= harmless or score > hopeless or (count > 8 and spread.is_deep):
            break
        if not spread.count and _has_rounded_weights(seen, precision) and DetailSpread.applies_to(expected):
            spreads.append(DetailSpread(expected, actual - expected, floor, len(seen.run.ops)))
        while spread.count < count:
            trial = np.clip(_trial(trials, seen), *bounds)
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
    if count < 16 or seen.is_downstream or stated_params(seen.run.graph, seen.run.tensor):
        return share, 0.0
    return share, min(share / 0.05, relative_error(expected, held) / (0.5 if seen.clips_elsewhere else 0.2))


def _has_rounded_weights(seen: Observation, precision: Precision) -> bool:
    """Whether this is one layer whose float weights the device has taken to 8 bits."""
    weighted = [op for op in seen.run.ops if op.type in WEIGHTED]
    return precision == "int8" and len(weighted) == 1 and not weighted[0].is_quantized and bool(seen.found_grid[0])


def _trial(trials: Trials, seen: Observation) -> Array:
    """One trial, or NaN where rounding alone can derail the run."""
    try:
        result = in_real_numbers(np.asarray(trials()), stated_params(seen.run.graph, seen.run.tensor))
    except RunError:
        return np.full(seen.expected.shape, np.nan, np.float32)
    return result if result.shape == seen.expected.shape else np.full(seen.expected.shape, np.nan, np.float32)


def _assess_flips(seen: Observation, precision: Precision, trials: Trials, tolerance: Array | float) -> Assessment:
    """Indices, masks and whatever follows them: a value may flip where rounding can flip it, and hardly elsewhere."""
    parts = own_scale_parts(seen, precision) or [Part("", "plain")]
    flips = [Flips(part, seen.expected, seen.actual, tolerance) for part in parts]
    for _ in range(_TRIALS_FOR_FLIPS):
        if all(one.is_explained for one in flips):
            return Assessment(0.0, tolerance)
        trial = _trial(trials, seen)
        for one in flips:
            one.add(trial)
    worst = max(flips, key=Flips.score)
    score = _FLATTENED_SCORE if any(one.is_flattened for one in flips) else 0.0
    return Assessment(max(score, worst.score()), worst.tolerance_for_diagnosis())
