"""Whether two results are the same, to the degree that a rewrite promises."""

import math
from dataclasses import dataclass

import numpy as np

from npufit.graph import Array

# Rounding, as a share of the tensor's largest value. Sums of thousands of terms in another order stay below these.
_ROUNDING = {2: 4e-3, 4: 2e-5, 8: 1e-12}


@dataclass(frozen=True)
class Difference:
    largest: float  # the largest absolute difference; infinite when shapes, types or non-finite values differ
    peak: float  # the largest absolute value of the reference
    rounding: float = 0.0  # the largest difference that floating-point rounding explains

    @property
    def relative(self) -> float:
        return self.largest / self.peak if self.peak else math.inf if self.largest else 0.0


def difference(expected: Array, actual: Array) -> Difference:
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
