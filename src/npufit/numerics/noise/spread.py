"""The statistics that set an error against noise."""

import math

import numpy as np

from npufit.graph import Array
from npufit.numerics.measures import peak, rms

OUTLIER = 6.0  # standard deviations
_LEAST_LINE = 1.6  # standard deviations, over a whole row or column
_DEEP_FROM = 12  # operators; beyond that, errors have long tails that a few trials do not show


class Spread:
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
        if largest > OUTLIER:
            rank = squares.size - 1 - int(share * squares.size)
            scores.append(math.sqrt(np.partition(squares.reshape(-1), rank)[rank]) / OUTLIER)
        for axis, length in enumerate(squares.shape if largest > _LEAST_LINE else ()):
            if 1 < length <= squares.size / 8:
                lines = squares.mean(axis=tuple(other for other in range(squares.ndim) if other != axis))
                # One channel shares its weights, so its errors rise and fall together.
                is_shared = axis == 1 or squares.ndim < 4
                line_limit = OUTLIER if is_shared else limit + 4 / math.sqrt(squares.size / length)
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
