"""The statistics that set an error against noise. Each score is 1 at the most that noise explains."""

import math

import numpy as np

from npufit.graph import Array
from npufit.numerics.measures import is_flat, is_real, peak, relative_error, rms
from npufit.numerics.parts import WHOLE, Part
from npufit.numerics.tolerances import DEEP_FROM_OPERATORS, NUMERICAL_ZERO, OUTLIER

_LEAST_LINE = 1.6  # standard deviations, over a whole row or column
_WIDE_RANGE = 16  # times the rounding of one value


class Spread:
    """The device's error beside the errors of the trials, in a tensor or in one `part` of it."""

    def __init__(self, expected: Array, error: Array, floor: Array | float, depth: int, part: Part = WHOLE) -> None:
        expected, floor = part.of(expected), part.of(floor) if isinstance(floor, np.ndarray) else floor
        self._part, self._expected, self._error, self._floor = part, expected, part.of(error), floor
        self.is_deep = depth >= DEEP_FROM_OPERATORS
        self.count, self.least_range = 0, math.inf
        self._unit = peak(expected) or 1.0  # keeps squares within float32
        self._squares: Array | float = 0.0
        self._sizes: list[float] = []
        self._gains: list[float] = []
        self._biases: list[float] = []
        # Values within a few steps of zero are rounded by a large share of themselves, and say nothing of the gain.
        self._lever = np.where(np.abs(expected) > OUTLIER * floor, expected / self._unit, 0).reshape(-1)
        self._leverage = float(self._lever @ self._lever) * self._unit

    def add(self, trial: Array) -> None:
        trial = self._part.of(trial)
        error = np.nan_to_num(trial - self._expected, nan=self._unit, posinf=self._unit, neginf=-self._unit)
        self.count += 1
        self.least_range = min(self.least_range, float(np.ptp(trial)))
        self._squares = self._squares + np.square(error / self._unit)
        self._sizes.append(rms(error))
        self._gains.append(self._gain(error))
        self._biases.append(float(error.mean()))

    @property
    def is_flattened(self) -> bool:
        """Whether the device gives one value, where every trial gives a wide range of them."""
        is_wide = bool(self.count) and self.least_range > _WIDE_RANGE * float(np.max(self._floor))
        return is_wide and float(np.ptp(self._expected + self._error)) <= NUMERICAL_ZERO * self._unit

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
        largest = math.sqrt(squares.max())
        return max(
            math.sqrt(squares.mean()) / limit,
            self._gain_score(),
            self._bias_score(),
            self._outlier_score(squares, largest),
            self._line_score(squares, limit) if largest > _LEAST_LINE else 0.0,
        )

    def _outlier_score(self, squares: Array, largest: float) -> float:
        """Scores one extreme value, or more than a small share of outliers."""
        share, extreme = (0.02, 60) if self.is_deep else (0.002, 20)
        if largest <= OUTLIER:
            return largest / extreme
        rank = squares.size - 1 - int(share * squares.size)
        return max(largest / extreme, math.sqrt(np.partition(squares.reshape(-1), rank)[rank]) / OUTLIER)

    def _line_score(self, squares: Array, overall_limit: float) -> float:
        """Scores the worst row, column or channel."""
        worst = 0.0
        for axis, length in enumerate(squares.shape):
            if not 1 < length <= squares.size / 8:
                continue
            lines = squares.mean(axis=tuple(other for other in range(squares.ndim) if other != axis))
            limit = OUTLIER  # one channel shares its weights, so its errors rise and fall together
            if axis != 1 and squares.ndim >= 4:
                limit = overall_limit + 4 / math.sqrt(squares.size / length)
                if squares.shape[1] >= 8 and squares.size >= 64 * length:
                    # Over many channels, every row of a healthy layer is about as noisy as the others.
                    limit = min(limit, max(_LEAST_LINE, 3 * math.sqrt(np.median(lines))))
            worst = max(worst, math.sqrt(lines.max()) / limit)
        return worst / (2 if self.is_deep else 1)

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


class DetailSpread(Spread):
    """The same for what varies within each channel of a picture.

    Rounded weights move a whole channel up or down, in a flat picture by far more than they disturb its detail. That
    tolerance would otherwise cover a wrong row.
    """

    def __init__(self, expected: Array, error: Array, floor: Array | float, depth: int) -> None:
        super().__init__(expected, _detail(error), floor, depth)

    def add(self, trial: Array) -> None:
        super().add(self._expected + _detail(trial - self._expected))

    @property
    def is_flattened(self) -> bool:
        return False

    def _gain_score(self) -> float:
        return 0.0


def _detail(error: Array) -> Array:
    return np.asarray(error - error.mean(axis=tuple(range(2, error.ndim)), keepdims=True))


class Flips:
    """The values of one part that the device has changed, beside those that the trials change."""

    def __init__(self, part: Part, expected: Array, actual: Array, tolerance: Array | float) -> None:
        self._part, self._whole, self._tolerance = part, expected, tolerance
        self._wrong, self._shaky = part.of(self._differs(actual)), np.zeros(expected.shape, bool)
        self._error, self._loudest = relative_error(part.of(expected), part.of(actual)), 0.0
        self._is_flat = is_flat(part.of(actual)) and not is_flat(part.of(expected))

    def add(self, trial: Array) -> None:
        self._shaky |= self._differs(trial)
        self._loudest = max(self._loudest, relative_error(self._part.of(self._whole), self._part.of(trial)))
        self._is_flat &= not is_flat(self._part.of(trial))

    @property
    def is_explained(self) -> bool:
        """Whether more trials are needless."""
        is_usual = not self._unexplained and self._error <= 2 * self._loudest and not self._is_flat
        return is_usual or not self._wrong.any()

    @property
    def is_flattened(self) -> bool:
        return self._is_flat and self._is_all_shaky

    def score(self) -> float:
        if self._is_all_shaky:  # as after many layers, and then only the size of the error tells
            return self._error / (5 * self._loudest or math.inf)
        return self._unexplained / self._allowed

    def tolerance_for_diagnosis(self) -> Array | float:
        return self._tolerance if self._is_all_shaky else np.where(self._shaky, np.inf, self._tolerance)

    @property
    def _unexplained(self) -> int:
        return int(np.count_nonzero(self._wrong & ~self._part.of(self._shaky)))

    @property
    def _allowed(self) -> float:
        return 0.5 * int(np.count_nonzero(self._part.of(self._shaky))) + 0.5

    @property
    def _is_all_shaky(self) -> bool:
        return self._unexplained <= self._allowed and int(np.count_nonzero(self._wrong)) >= 8

    def _differs(self, values: Array) -> Array:
        expected = self._whole
        return np.asarray(~(np.abs(values - expected) <= self._tolerance) if is_real(expected) else values != expected)
