"""What any healthy device may do to a result on storing it: round it, clip it, or apply its activation."""

import math

import numpy as np

from npufit.graph import Array
from npufit.graph.node import FLOAT16_MAX
from npufit.graph.op_types import WEIGHTED
from npufit.numerics.grids import ENOUGH_LEVELS, stated_params
from npufit.numerics.measures import MASK_VALUE, peak, rms
from npufit.numerics.noise.observation import Observation
from npufit.numerics.noise.trials import likely_range
from npufit.numerics.parts import Part
from npufit.numerics.runs import Run
from npufit.numerics.tolerances import FLOAT16_FLUSHED, ROUNDING
from npufit.rules.schema import Precision

_UNBOUNDED = (-math.inf, math.inf)


def comparable(seen: Observation, precision: Precision) -> tuple[Array, Array]:
    """Both sides with zeros wherever any result will do."""
    expected, actual = np.atleast_1d(seen.expected, seen.actual)
    if max(-expected.min(), expected.max()) < FLOAT16_MAX:
        return expected.reshape(seen.expected.shape), actual.reshape(seen.expected.shape)
    free = np.isnan(expected) | ((expected <= MASK_VALUE) & (actual < -1e4))
    if np.isinf(expected).any():
        # A device may put a large number in the place of infinity. In fixed point that is where its range ends.
        finite, codes = expected[np.isfinite(expected)], ROUNDING[precision].codes
        beyond = np.where(expected > 0, actual > finite.max(initial=0), actual < finite.min(initial=0))
        free |= np.isinf(expected) & (beyond | bool(codes))
    if seen.is_downstream and precision == "float16":
        free |= np.abs(expected) > FLOAT16_MAX
    shape = seen.expected.shape
    return np.where(free, 0, expected).reshape(shape), np.where(free, 0, actual).reshape(shape)


def device_step(seen: Observation, expected: Array, precision: Precision) -> float:
    run, codes = seen.run, ROUNDING[precision].codes
    if grid := stated_params(run.graph, run.tensor):
        return grid.step
    if not codes:
        return 0.0
    step, levels = seen.found_grid
    reach = likely_range(run, run.tensor, expected)
    if step and (levels >= ENOUGH_LEVELS or step <= 8 * reach / codes):
        return step
    if levels >= ENOUGH_LEVELS:
        return 1.5 * reach / codes
    # Too few values to show the grid. Without weights, a result often stays on the grid of its input.
    is_weighted = any(op.type in WEIGHTED for op in run.ops)
    inherited = [] if is_weighted else [run.steps.get(name, 0.0) for name in run.inputs]
    return max([2 * reach / codes, *inherited])


def noise_floor(seen: Observation, expected: Array, precision: Precision, step: float) -> Array | float:
    """The standard deviation that is allowed before any trial: the result's own rounding, with a margin."""
    relative = ROUNDING[precision].relative
    if precision == "int8" or stated_params(seen.run.graph, seen.run.tensor):
        return max(math.hypot(0.5 * step, 3 * relative * rms(expected)), 1e-30)
    tiny = FLOAT16_FLUSHED if precision == "float16" else 1e-30
    typical: Array | float = _typical_size(expected)
    if len(parts := own_scale_parts(seen, precision)) > 1:
        sizes = [_typical_size(part.of(expected)) for part in parts]
        typical = np.select([np.asarray(part.mask) for part in parts], sizes).astype(expected.dtype)
    return np.asarray(relative * np.abs(expected) + (0.5 * relative * typical + 0.5 * step + tiny))


def own_scale_parts(seen: Observation, precision: Precision) -> list[Part]:
    """In floating point each part is as exact as its own size allows. Codes share one step, whatever that does."""
    return [] if precision == "int8" or stated_params(seen.run.graph, seen.run.tensor) else seen.parts


def _typical_size(values: Array) -> float:
    return min(peak(values), 8 * rms(values))


def clipping_bounds(
    seen: Observation, expected: Array, actual: Array, precision: Precision, step: float
) -> tuple[float, float]:
    """The range to which a healthy device may have clipped the result."""
    run, lowest, highest = seen.run, float(actual.min()), float(actual.max())
    if grid := stated_params(run.graph, run.tensor):
        return grid.range if grid.range[0] - step <= lowest and highest <= grid.range[1] + step else _UNBOUNDED
    if not ROUNDING[precision].codes:
        return _UNBOUNDED
    found, levels = seen.found_grid
    ends = (127, 128, 255) if precision == "int8" else (32767, 32768, 65535)
    is_full = bool(found) and levels >= ENOUGH_LEVELS and (highest - lowest) / found > 0.8 * ends[-1]

    def is_end_of_range(value: float) -> bool:
        if seen.is_downstream and abs(value) > 0.4 * run.peaks.get(run.tensor, 0.0) > 0:
            return True
        # With a zero point, the codes can end anywhere near what the reference reaches.
        if levels > 1 and value / (expected.max() if value > 0 else expected.min()) > 0.6:
            return True
        if levels >= ENOUGH_LEVELS:
            if is_full or not found:
                return True
            return round(abs(value) / found) in ends and not (lowest >= 0 and _goes_unsigned(run))
        # Too few values to show the grid, so ask whether they fit one that ends here.
        codes = np.unique(actual) / abs(value) * np.array(ends)[:, np.newaxis]
        return levels > 1 and bool((np.abs(codes - np.rint(codes)).max(axis=1) < 0.01).any()) and actual.size < 64

    # Unsigned codes end at zero, which is right for all that calibration saw.
    is_unsigned = lowest == 0 and run.floors.get(run.tensor, -math.inf) >= -2 * step
    clips_low = is_unsigned or ((lowest < 0 or is_full) and is_end_of_range(lowest))
    clips_high = (highest > 0 or is_full) and is_end_of_range(highest)
    return lowest if clips_low else -math.inf, highest if clips_high else math.inf


def _goes_unsigned(run: Run) -> bool:
    """Whether the device was seen to spend all 256 codes on a tensor that is never negative."""
    return any(run.floors.get(name, -1) >= 0 and 180 < run.peaks[name] / step < 260 for name, step in run.steps.items())


def fused_activation(seen: Observation, expected: Array, actual: Array, step: float) -> tuple[float, float]:
    """A fused layer may go by the name of its first node, and already hold the activation's result."""
    graph, name = seen.run.graph, seen.run.tensor
    readers = graph.consumers(name)
    if len(readers) == 1 and readers[0].op in ("Relu", "Clip") and name not in graph.output_set and np.ptp(actual):
        settings = graph.op(readers[0]).attrs
        bottom, top = settings.get("min", 0.0), settings.get("max", math.inf)
        if expected.min() < bottom <= actual.min() and actual.max() <= top + step:
            return bottom, top
    return _UNBOUNDED
