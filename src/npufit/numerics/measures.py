"""Sizes of arrays, and of the differences between them."""

import math
from functools import lru_cache

import numpy as np

from npufit.graph import Array

MASK_VALUE = -1e9  # and below: stands for minus infinity, whatever the device makes of it
SAMPLE_SIZE = 4096


def is_real(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"


def is_ordinary(values: Array) -> Array:
    """For each value, whether it is finite and no mask."""
    return np.asarray(np.isfinite(values) & (values > MASK_VALUE))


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
            kept = is_ordinary(expected)
            expected, actual = expected[kept], actual[kept]
            size = rms(expected)
        return error_share(rms(actual - expected), size)


def error_share(error: float, size: float) -> float:
    """`error` over `size`. Any error beside a size of 0 counts as 100%, and NaN as infinite."""
    if not math.isfinite(error):
        return math.inf
    return error / (size or error) if error else 0.0
