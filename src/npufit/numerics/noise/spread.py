"""The statistics that set an error against noise. Each score is 1 at the most that noise explains."""

import math

import numpy as np

from npufit.graph import Array
from npufit.numerics.measures import peak, rms

OUTLIER = 6.0  # standard deviations
_LEAST_LINE = 1.6  # standard deviations, over a whole row or column
_DEEP_FROM = 12  # operators; beyond that, errors have long tails that a few trials do not show
_SMALLEST_PLANE = 16  # values


class Spread:
    """The device's error beside the errors of the trials."""

    def __init__(self, expected: Array, error: Array, floor: Array | float, depth: int) -> None:
        self._expected, self._error, self._floor = expected, error, floor
        self.is_deep = depth >= _DEEP_FROM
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
        largest = math.sqrt(squares.max())
        return max(
            math.sqrt(squares.mean()) / limit,
            self._gain_score(),
            self._bias_score(),
            self._outlier_score(squares, largest),
            self._line_score(squares, limit) if largest > _LEAST_LINE else 0.0,
        )

    def _outlier_score(self, squares: Array, largest: float) -> float:
        """One extreme value, or more than a small share of outliers."""
        share, extreme = (0.02, 60) if self.is_deep else (0.002, 20)
        if largest <= OUTLIER:
            return largest / extreme
        rank = squares.size - 1 - int(share * squares.size)
        return max(largest / extreme, math.sqrt(np.partition(squares.reshape(-1), rank)[rank]) / OUTLIER)

    def _line_score(self, squares: Array, overall_limit: float) -> float:
        """The worst row, column or channel."""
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
    allowance would otherwise cover a wrong row.
    """

    def __init__(self, expected: Array, error: Array, floor: Array | float, depth: int) -> None:
        super().__init__(expected, _detail(error), floor, depth)

    @staticmethod
    def applies_to(expected: Array) -> bool:
        return expected.ndim >= 4 and math.prod(expected.shape[2:]) >= _SMALLEST_PLANE

    def add(self, trial: Array) -> None:
        super().add(self._expected + _detail(trial - self._expected))

    def _gain_score(self) -> float:
        return 0.0


def _detail(error: Array) -> Array:
    return np.asarray(error - error.mean(axis=tuple(range(2, error.ndim)), keepdims=True))
