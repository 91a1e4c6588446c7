"""What error a precision explains, and whether a device's result lies beyond it.

An error is wrong when it stands out from the noise in any of these ways: at single values, along one row, column or
channel, over the whole tensor, or as a gain or a bias. Noise is the rounding of the result plus the spread of `Trials`.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from npufit.graph import Array, Graph
from npufit.graph.runtime import RunError
from npufit.numerics.alignment import Scales, align, in_real_numbers
from npufit.numerics.grids import fits_half, found_step, is_real, peak, rms, stated_grid
from npufit.numerics.reference import is_random
from npufit.numerics.reference import run as run_reference
from npufit.numerics.runs import WEIGHTED, Run, run_to
from npufit.numerics.trials import FINEST_FIRST, ROUNDING, Precision, Trials, likely_range

HALF_MAX = 65504.0
_OUTLIER = 6.0  # standard deviations
_LEAST_LINE = 1.6  # standard deviations, over a whole row or column
_DEEP_FROM = 12  # operators; beyond that, errors have long tails that a few trials do not show
_MASK_VALUE = -1e9  # and below: stands for minus infinity, whatever the device makes of it


@dataclass(frozen=True)
class Assessment:
    score: float  # the error as a multiple of the most that noise explains
    tolerance: Array | float = 0.0  # for each value
    step: float = 0.0  # of the device's grid
    clipped: float = 0.0  # the share of values beyond the range that the device has room for
    bounds: tuple[float, float] = (-math.inf, math.inf)  # that range

    @property
    def is_wrong(self) -> bool:
        return self.score > 1


@dataclass(frozen=True)
class Observation:
    """What a run should give and what the device gave, in the same shape and as real numbers."""

    run: Run
    expected: Array
    actual: Array
    fitted_step: float = 0.0
    is_downstream: bool = False  # of a fault, which may drive values out of the device's range

    @cached_property
    def error(self) -> float:
        return relative_error(self.expected, self.actual)

    @cached_property
    def found_grid(self) -> tuple[float, int]:
        return (self.fitted_step, 256) if self.fitted_step else found_step(self.actual)

    @cached_property
    def evident_precision(self) -> Precision:
        """The precision that the model or the values themselves prove."""
        graph = self.run.graph
        if grid := stated_grid(graph, self.run.tensor):
            return "int8" if grid.dtype.itemsize == 1 else "int16"
        if any(tensor.is_quantized for op in self.run.ops for tensor in op.variables):
            return "int8"
        if not is_real(self.actual) or not self.actual.size:
            return "float32"
        step, levels = self.found_grid
        if step and levels >= 8 and (self.fitted_step or not found_step(self.expected)[0]):
            return "int8" if np.ptp(self.actual[np.isfinite(self.actual)]) < 256.5 * step else "int16"
        is_half = graph.type(self.run.tensor).dtype == np.float16 or (levels >= 4 and fits_half(self.actual))
        return "float16" if is_half else "float32"


@dataclass(frozen=True)
class OutputVerdict:
    name: str
    is_wrong: bool
    score: float  # the error as a multiple of the most that noise explains; wrong above 1
    error: float  # the norm of the difference over the norm of `expected`
    expected: Array  # as the reference gives it
    precision: Precision
    seen: Observation | None = None  # for `diagnosis.diagnose`; None when the shapes differ
    assessment: Assessment | None = None


def judge_outputs(
    graph: Graph, feeds: Mapping[str, Array], actual: Mapping[str, Array], precision: Precision | None = None
) -> dict[str, OutputVerdict]:
    """Judge each output of a small graph, by name. Raises RunError when the reference cannot run it.

    With no `precision`, values that are all float16 are held to that, and others to 8 bits.
    """
    verdicts, draws = {}, is_random(graph)
    for name, reference in run_reference(graph, feeds).items():
        if name not in graph.producers or name in graph.constants or draws or isinstance(reference, list):
            verdicts[name] = OutputVerdict(name, False, 0.0, 0.0, reference, precision or "float32")
            continue
        grid = stated_grid(graph, name)
        expected = in_real_numbers(np.asarray(reference), grid)
        aligned = align(actual[name], expected, grid, Scales())
        if aligned is None or aligned.layout:
            verdicts[name] = OutputVerdict(name, True, math.inf, math.inf, reference, precision or "float32")
            continue
        run = run_to(graph, name, {key: np.asarray(feeds[key]) for key in graph.inputs})
        seen = Observation(run, expected, aligned.values, aligned.fitted_step)
        chosen = precision_for(seen, precision)
        if precision is None and chosen == "float32":
            chosen = "int8"
        found = assess(seen, chosen)
        verdicts[name] = OutputVerdict(name, found.is_wrong, found.score, seen.error, reference, chosen, seen, found)
    return verdicts


def precision_for(seen: Observation, stated: Precision | None) -> Precision:
    """A stated float precision binds a float model. Fixed-point devices mix 8 and 16 bits."""
    is_quantized = any(tensor.is_quantized for op in seen.run.ops for tensor in (*op.variables, *op.outputs))
    if stated in ("float32", "float16") and not is_quantized and not seen.fitted_step:
        return "float16" if seen.run.graph.type(seen.run.tensor).dtype == np.float16 else stated
    return coarsest(stated or "float32", seen.evident_precision)


def coarsest(*precisions: Precision) -> Precision:
    return max(precisions, key=FINEST_FIRST.index)


def relative_error(expected: Array, actual: Array) -> float:
    """The norm of the difference over the norm of `expected`, where that is finite."""
    if expected.shape != actual.shape:
        return math.inf
    if not is_real(expected):
        return float(np.mean(expected != actual)) if expected.size else 0.0
    with np.errstate(all="ignore"):
        size = rms(expected)
        if not size < -_MASK_VALUE:
            usable = np.isfinite(expected) & (expected > _MASK_VALUE)
            expected, actual = expected[usable], actual[usable]
            size = rms(expected)
        error = rms(actual - expected)
    return 0.0 if not error else error / (size or error) if math.isfinite(error) else math.inf


def assess(seen: Observation, precision: Precision) -> Assessment:
    if not seen.expected.size or np.array_equal(seen.expected, seen.actual):
        return Assessment(0.0)
    with np.errstate(all="ignore"):
        if not is_real(seen.expected):
            return _assess_flips(seen, precision, 0.0)
        return _assess_values(seen, precision)


def _assess_values(seen: Observation, precision: Precision) -> Assessment:
    expected, actual = _comparable(seen, precision)
    step = _step(seen, expected, precision)
    floor = _floor(seen, expected, precision, step)
    if not math.isfinite(seen.error) and not np.isfinite(actual).all():
        return Assessment(math.inf, _OUTLIER * floor, step)
    bottom, top = _fused_activation(seen, expected, actual, step)
    expected = np.clip(expected, bottom, top) if bottom > -math.inf else expected
    low, high = _bounds(seen, expected, actual, precision, step)
    clipped, excess = 0.0, 0.0
    if low > -math.inf or high < math.inf:
        held = np.clip(expected, low, high)
        count = int(np.count_nonzero(np.abs(held - expected) > 2 * step))
        clipped = count / expected.size
        if count >= 16 and not seen.is_downstream and not stated_grid(seen.run.graph, seen.run.tensor):
            # Calibration gives up a few outliers on purpose. Losing much of a tensor is a fault.
            excess = min(clipped / 0.05, relative_error(expected, held) / 0.2)
        expected = held
    low, high = max(low, bottom), min(high, top)
    is_on_grid = precision != "int8" or stated_grid(seen.run.graph, seen.run.tensor) or seen.found_grid[0]
    trials = Trials(seen.run, precision, keeps_zeros=bool(is_on_grid))
    if trials.can_jump:
        return _assess_flips(replace(seen, expected=expected, actual=actual), precision, _OUTLIER * floor)
    spread = _Spread(expected, actual - expected, floor, step, len(seen.run.ops))
    score = spread.score()
    # Most layers pass at once. Trials are spent only on the doubtful, and the more the closer the call.
    for count, harmless, hopeless in ((2, 0.5, math.inf), (8, 0.6, math.inf), (32, 0.85, 3.0)):
        if score <= harmless or score > hopeless or (count > 8 and spread.is_deep):
            break
        while spread.count < count:
            spread.add(np.clip(_trial(trials, seen), low, high))
        score = spread.score()
    if actual.min() == actual.max() and spread.count and spread.least_range > 16 * float(np.max(floor)):
        score = max(score, 2.0)  # however loud the noise, it does not flatten a tensor
    return Assessment(max(score, excess), _OUTLIER * spread.deviation(), step, clipped, (low, high))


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
    for _ in range(8):
        if not (wrong & ~shaky).any():
            return Assessment(0.0, tolerance)
        shaky |= differs(_trial(trials, seen))
    unexplained, allowed = np.count_nonzero(wrong & ~shaky), 0.5 * np.count_nonzero(shaky) + 0.5
    return Assessment(float(unexplained / allowed), np.where(shaky, np.inf, tolerance))


def _comparable(seen: Observation, precision: Precision) -> tuple[Array, Array]:
    """Both sides with zeros wherever any result will do."""
    expected, actual = np.atleast_1d(seen.expected, seen.actual)
    if max(-expected.min(), expected.max()) < HALF_MAX:
        return expected.reshape(seen.expected.shape), actual.reshape(seen.expected.shape)
    free = ~np.isfinite(expected) | ((expected <= _MASK_VALUE) & (actual < -1e4))
    if seen.is_downstream and precision == "float16":
        free |= np.abs(expected) > HALF_MAX
    shape = seen.expected.shape
    return np.where(free, 0, expected).reshape(shape), np.where(free, 0, actual).reshape(shape)


def _step(seen: Observation, expected: Array, precision: Precision) -> float:
    run, codes = seen.run, ROUNDING[precision].codes
    if grid := stated_grid(run.graph, run.tensor):
        return grid.step
    if not codes:
        return 0.0
    step, levels = seen.found_grid
    reach = likely_range(run, run.tensor, expected)
    if step and (levels >= 8 or step <= 8 * reach / codes):
        return step
    if levels >= 8:
        return 1.5 * reach / codes
    # Too few values to show the grid. Without weights, a result often stays on the grid of its input.
    is_weighted = any(op.type in WEIGHTED for op in run.ops)
    inherited = [] if is_weighted else [run.steps.get(name, 0.0) for name in run.inputs]
    return max([2 * reach / codes, *inherited])


def _floor(seen: Observation, expected: Array, precision: Precision, step: float) -> Array | float:
    """The standard deviation that is allowed before any trial: the result's own rounding, with a margin."""
    relative = ROUNDING[precision].relative
    if precision == "int8" or stated_grid(seen.run.graph, seen.run.tensor):
        return max(math.hypot(0.5 * step, 3 * relative * rms(expected)), 1e-30)
    # float16 loses digits below 6e-5, and some devices flush such values to zero.
    tiny = 3e-5 if precision == "float16" else 1e-30
    typical = min(peak(expected), 8 * rms(expected))
    return np.asarray(relative * np.abs(expected) + (0.5 * relative * typical + 0.5 * step + tiny))


def _bounds(
    seen: Observation, expected: Array, actual: Array, precision: Precision, step: float
) -> tuple[float, float]:
    """The range to which a healthy device may have clipped the result."""
    graph, name = seen.run.graph, seen.run.tensor
    lowest, highest = float(actual.min()), float(actual.max())
    low, high = -math.inf, math.inf
    if grid := stated_grid(graph, name):
        if grid.range[0] - step <= lowest and highest <= grid.range[1] + step:
            low, high = grid.range
    elif ROUNDING[precision].codes:
        found, levels = seen.found_grid
        ends = (127, 128, 255) if precision == "int8" else (32767, 32768, 65535)
        is_full = bool(found) and levels >= 8 and (highest - lowest) / found > 0.8 * ends[-1]
        room = seen.run.peaks.get(name, 0.0)

        def is_rail(value: float) -> bool:
            if seen.is_downstream and abs(value) > 0.4 * room > 0:
                return True
            # With a zero point, the codes can end anywhere near what the reference reaches.
            if levels >= 8 and value / (expected.max() if value > 0 else expected.min()) > 0.6:
                return True
            if levels >= 8:
                return is_full or not found or round(abs(value) / found) in ends
            # Too few values to show the grid, so ask whether they fit one that ends here.
            codes = np.unique(actual) / abs(value) * np.array(ends)[:, np.newaxis]
            return levels > 1 and bool((np.abs(codes - np.rint(codes)).max(axis=1) < 0.01).any()) and actual.size < 64

        # Unsigned codes end at zero, which is right for all that calibration saw.
        is_unsigned = lowest == 0 and name in seen.run.floors and seen.run.floors[name] >= -2 * step
        low = lowest if is_unsigned or ((lowest < 0 or is_full) and is_rail(lowest)) else low
        high = highest if (highest > 0 or is_full) and is_rail(highest) else high
    return low, high


def _fused_activation(seen: Observation, expected: Array, actual: Array, step: float) -> tuple[float, float]:
    """A fused layer may go by the name of its first node, and already hold the activation's result."""
    graph, name = seen.run.graph, seen.run.tensor
    readers = graph.consumers(name)
    if len(readers) == 1 and readers[0].op in ("Relu", "Clip") and name not in graph.output_set and np.ptp(actual):
        settings = graph.op(readers[0]).attrs
        bottom, top = settings.get("min", 0.0), settings.get("max", math.inf)
        if expected.min() < bottom <= actual.min() and actual.max() <= top + step:
            return bottom, top
    return -math.inf, math.inf


class _Spread:
    """The device's error beside the errors of the trials."""

    def __init__(self, expected: Array, error: Array, floor: Array | float, step: float, depth: int) -> None:
        self._expected, self._error, self._floor, self._step = expected, error, floor, step
        self.is_deep = depth >= _DEEP_FROM
        self._unit = peak(expected) or 1.0  # keeps squares within float32
        self._squares: Array | float = 0.0
        self._sizes: list[float] = []
        self._gains: list[float] = []
        self._biases: list[float] = []
        self.count, self.least_range = 0, math.inf
        # Values within a few steps of zero are rounded by a large share of themselves, and say nothing of the gain.
        self._lever = np.where(np.abs(expected) > 6 * floor, expected / self._unit, 0).reshape(-1)
        self._leverage = float(self._lever @ self._lever) * self._unit

    def add(self, trial: Array) -> None:
        error = np.nan_to_num(trial - self._expected, nan=self._unit, posinf=self._unit, neginf=-self._unit)
        self.count += 1
        self.least_range = min(self.least_range, float(np.ptp(trial)))
        self._squares = self._squares + np.square(error / self._unit)
        self._sizes.append(rms(error))
        self._gains.append(self._gain(error))
        self._biases.append(float(error.mean()))

    def deviation(self) -> Array | float:
        if not self.count:
            return self._floor
        variance = np.asarray(self._squares) / self.count
        # A value that happened to keep still in the trials is held to no less than its channel.
        others = tuple(range(2, variance.ndim)) if variance.ndim > 3 else tuple(range(variance.ndim))[-2:]
        variance = np.maximum(variance, variance.mean(axis=others, keepdims=True))
        return np.asarray(np.hypot(np.sqrt(variance) * self._unit, self._floor))

    def score(self) -> float:
        squares = np.square(self._error / self.deviation())
        # When the trials differ much among themselves, few independent errors make up the whole, so it varies more.
        sizes = np.array(self._sizes)
        variation = float(sizes.std() / sizes.mean()) if sizes.any() else 0.0
        limit = (3.0 if self.is_deep else 2.0) + 3 * variation + 4 / math.sqrt(squares.size)
        scores = [math.sqrt(squares.mean()) / limit, self._gain_score(), self._bias_score()]
        share, extreme = (0.02, 60) if self.is_deep else (0.002, 20)
        largest = math.sqrt(squares.max())
        scores.append(largest / extreme)
        if largest > _OUTLIER:
            rank = squares.size - 1 - int(share * squares.size)
            scores.append(math.sqrt(np.partition(squares.reshape(-1), rank)[rank]) / _OUTLIER)
        for axis, length in enumerate(squares.shape if largest > _LEAST_LINE else ()):
            if 1 < length <= squares.size / 8:
                lines = squares.mean(axis=tuple(other for other in range(squares.ndim) if other != axis))
                # One channel shares its weights, so its errors rise and fall together.
                is_shared = axis == 1 or squares.ndim < 4
                line_limit = _OUTLIER if is_shared else limit + 4 / math.sqrt(squares.size / length)
                if not is_shared and squares.shape[1] >= 8 and squares.size >= 64 * length:
                    # Over many channels, every row of a healthy layer is about as noisy as the others.
                    line_limit = min(line_limit, max(_LEAST_LINE, 3 * math.sqrt(np.median(lines))))
                scores.append(math.sqrt(lines.max()) / line_limit / (2 if self.is_deep else 1))
        return max(scores)

    def _gain(self, error: Array) -> float:
        return float(self._lever @ error.reshape(-1)) / self._leverage if self._leverage else 0.0

    def _gain_score(self) -> float:
        if not self._leverage:
            return 0.0
        floor = float(np.mean(self._floor))
        truncation = floor * float(np.abs(self._lever).sum()) / self._leverage
        chance = floor / math.sqrt(self._leverage * self._unit)
        return abs(self._gain(self._error)) / (0.04 + truncation + 4 * math.hypot(chance, rms(np.array(self._gains))))

    def _bias_score(self) -> float:
        floor = float(np.mean(self._floor))
        chance = math.hypot(floor / math.sqrt(self._error.size), rms(np.array(self._biases)))
        return abs(float(self._error.mean())) / (2.2 * floor + 0.02 * rms(self._expected) + 5 * chance)
