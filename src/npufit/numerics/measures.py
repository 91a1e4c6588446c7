"""Sizes of arrays, and of the differences between them."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from npufit.graph import Array

MASK_VALUE = -1e9  # and below: stands for minus infinity, whatever the device makes of it

SAMPLE_SIZE = 4096
# Rounding, as a share of the tensor's largest value. Sums of thousands of terms in another order stay below these.
_ROUNDING = {2: 4e-3, 4: 2e-5, 8: 1e-12}


def is_real(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"


def is_flat(values: Array) -> bool:
    """Whether it holds one value only."""
    return bool(values.size and values.min() == values.max())


def peak(values: Array) -> float:
    """The largest finite magnitude."""
    largest = max(float(values.max(initial=0)), -float(values.min(initial=0)))
    return largest if np.isfinite(largest) else peak(values[np.isfinite(values)])


def rms(values: Array) -> float:
    flat = values.reshape(-1)
    with np.errstate(over="ignore"):
        energy = float(flat @ flat)
    if not 1e-30 < energy < np.inf:
        energy = float(np.square(flat, dtype=np.float64).sum())
    return float(np.sqrt(energy / max(flat.size, 1)))


def sample(values: Array, count: int = SAMPLE_SIZE) -> Array:
    """The same scattered positions of every tensor of one size."""
    flat = values.reshape(-1)
    return flat if flat.size <= count else flat[_scattered(flat.size, count)]


@lru_cache(maxsize=8)
def _scattered(size: int, count: int) -> Array:
    # A step of the golden ratio never falls in with a row or a channel.
    return (np.arange(count) * 0.6180339887 % 1 * size).astype(np.intp)


def likeness(values: Array, wanted: Array) -> float:
    """Their correlation, or 0 where there is none to speak of."""
    if not values.size:
        return 0.0
    with np.errstate(all="ignore"):
        first, second = values - values.mean(dtype=np.float64), wanted - wanted.mean(dtype=np.float64)
        likeness = float(np.vdot(first, second) / np.sqrt(np.vdot(first, first) * np.vdot(second, second)))
    return likeness if math.isfinite(likeness) else 0.0


def relative_error(expected: Array, actual: Array) -> float:
    """The norm of the difference over the norm of `expected`, where that is finite."""
    if expected.shape != actual.shape:
        return math.inf
    if not is_real(expected):
        return float(np.mean(expected != actual)) if expected.size else 0.0
    with np.errstate(all="ignore"):
        size = rms(expected)
        if not size < -MASK_VALUE:
            usable = np.isfinite(expected) & (expected > MASK_VALUE)
            expected, actual = expected[usable], actual[usable]
            size = rms(expected)
        error = rms(actual - expected)
    return 0.0 if not error else error / (size or error) if math.isfinite(error) else math.inf


@dataclass(frozen=True)
class Difference:
    largest: float  # the largest absolute difference; infinite when shapes, types or non-finite values differ
    peak: float  # the largest absolute value of the reference
    rounding: float = 0.0  # the largest difference that floating-point rounding explains

    @property
    def relative(self) -> float:
        return self.largest / self.peak if self.peak else math.inf if self.largest else 0.0


def difference(expected: Array | list[Array], actual: Array | list[Array]) -> Difference:
    """Where the reference is NaN the result is undefined, and anything agrees with it."""
    if isinstance(expected, list):  # an ONNX sequence
        parts = [difference(*pair) for pair in zip(expected, actual)]
        if len(expected) != len(actual):
            return Difference(math.inf, 0.0)
        return max(parts, key=lambda part: part.relative, default=Difference(0.0, 0.0))
    expected, actual = np.asarray(expected), np.asarray(actual)
    if expected.shape != actual.shape or expected.dtype != actual.dtype:
        return Difference(math.inf, 0.0)
    if expected.dtype.kind not in "biuf" or not expected.size:
        return Difference(0.0 if np.array_equal(expected, actual) else math.inf, 0.0)
    share = _ROUNDING[expected.dtype.itemsize] if expected.dtype.kind == "f" else 0.0
    if expected.dtype != np.float32:
        expected, actual = expected.astype(np.float64), actual.astype(np.float64)
    finite = np.isfinite(expected)
    if not finite.all():
        infinite = np.isinf(expected)
        if not np.array_equal(expected[infinite], actual[infinite]):
            return Difference(math.inf, 0.0)
        expected, actual = expected[finite], actual[finite]
    with np.errstate(over="ignore"):
        largest = float(np.abs(expected - actual).max(initial=0))
    peak = float(np.abs(expected).max(initial=0))
    return Difference(math.inf if math.isnan(largest) else largest, peak, share * peak)
