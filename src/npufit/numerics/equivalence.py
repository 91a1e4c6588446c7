"""Whether two results of ONNX Runtime are the same: of a rewrite, of a fixed model, or of a model cut in two."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from npufit.graph import Array, Graph
from npufit.numerics.measures import error_share, peak, relative_error, rms, sample
from npufit.numerics.parts import parts_of
from npufit.numerics.precision import output_step
from npufit.numerics.tolerances import (
    FINEST_PROBABILITY,
    LAYER_ROUNDING,
    NETWORK_ROUNDINGS,
    ONE_STEP,
    SENTINEL_FROM,
    SENTINEL_GAP,
)


@dataclass(frozen=True)
class Difference:
    """How far two tensors are apart. The sum of two differences covers both pairs."""

    values: int = 0
    compared: int = 0  # the reference defines them: they are not NaN
    beyond: int = 0  # of those, how many are further off than was allowed
    largest: float = 0.0  # infinite when shapes, types or values that are not finite differ
    peak: float = 0.0  # the reference's largest finite size

    def __add__(self, other: Difference) -> Difference:
        counts = self.values + other.values, self.compared + other.compared, self.beyond + other.beyond
        return Difference(*counts, max(self.largest, other.largest), max(self.peak, other.peak))

    @property
    def relative(self) -> float:
        return self.largest / self.peak if self.peak else math.inf if self.largest else 0.0


_INCOMPARABLE = Difference(1, 1, 1, math.inf)


def rounding(dtype: np.dtype[Any]) -> float:
    return LAYER_ROUNDING[dtype.itemsize] if dtype.kind == "f" else 0.0


def difference(
    expected: Array, actual: Array, share: float = 0.0, slack: Array | float = 0.0, typical: float | None = None
) -> Difference:
    """Compares value by value. Each may be off by `share` of its own size plus the typical one, and by `slack`.

    Where the reference is NaN the result is undefined, and nothing is compared.
    """
    if expected.shape != actual.shape or expected.dtype != actual.dtype:
        return _INCOMPARABLE
    if expected.dtype.kind not in "biuf":
        return Difference(expected.size, expected.size) if np.array_equal(expected, actual) else _INCOMPARABLE
    differs = expected != actual
    if not differs.any():
        return Difference(expected.size, expected.size, peak=peak(expected))
    compared = expected.size - np.count_nonzero(expected != expected)
    with np.errstate(all="ignore"):
        if expected.dtype.kind == "f":
            wide = np.promote_types(expected.dtype, np.float32)
            errors = np.asarray(np.abs(np.subtract(expected, actual, dtype=wide)))
            sizes = np.asarray(np.abs(expected, dtype=wide))
        else:  # as reals, large integers that differ could turn out equal
            larger, smaller = (pick(expected, actual).astype(np.uint64) for pick in (np.maximum, np.minimum))
            errors = np.asarray(larger - smaller, np.float64)
            sizes = np.abs(expected, dtype=np.float64)
        if not np.isfinite(errors.max()):
            errors = np.where(differs & (expected == expected), np.where(np.isnan(errors), np.inf, errors), 0)
            sizes = np.where(np.isfinite(sizes), sizes, 0)
        allowed = slack + (share and share * sizes + share * (typical_size(expected) if typical is None else typical))
        beyond = np.count_nonzero(errors > allowed)
    return Difference(expected.size, int(compared), int(beyond), float(errors.max()), peak(expected))


def output_difference(graph: Graph, name: str, expected: Any, actual: Any, *, is_network: bool = True) -> Difference:
    """Compares two results for the tensor `name`, with each of its parts on its own scale.

    After a network of rewrites it may be off by their rounding or by one step, and else by one layer's rounding.
    """
    if isinstance(expected, list):  # an ONNX sequence
        if len(expected) != len(actual):
            return _INCOMPARABLE
        pairs = zip(expected, actual)
        return sum((output_difference(graph, name, *pair, is_network=is_network) for pair in pairs), Difference())
    expected, actual = np.asarray(expected), np.asarray(actual)
    if expected.shape != actual.shape or expected.dtype != actual.dtype or np.array_equal(expected, actual):
        return difference(expected, actual)
    share = rounding(expected.dtype) * (NETWORK_ROUNDINGS if is_network else 1)
    step = step_of(graph, name) if is_network else 0.0
    total = Difference()
    for part in parts_of(graph, name, expected):
        wanted, got = part.of(expected), part.of(actual)
        if step:
            total += difference(wanted, got, slack=ONE_STEP * step)
        else:
            total += difference(wanted, got, share, FINEST_PROBABILITY * (part.kind == "probability"))
    return total


def step_of(graph: Graph, name: str) -> float:
    """The quantisation step of a tensor in its own units: 1 for integer values, and 0 when it is not quantised."""
    producer = graph.producers.get(name)
    is_quantized = producer and (producer.op == "QuantizeLinear" or graph.op(producer).form)
    return 1.0 if is_quantized and graph.type(name).dtype != np.float32 else output_step(graph, name) or 0.0


def typical_size(values: Array) -> float:
    """What nine in ten of the values stay below, zeros and sentinels aside."""
    sizes = np.abs(sample(values), dtype=np.float64)
    sizes = sizes[(sizes > 0) & (sizes < _sentinels_from(sizes))]
    return float(np.partition(sizes, place := int(0.9 * (sizes.size - 0.5)))[place]) if sizes.size else 0.0


def damage(expected: Array, actual: Array) -> float:
    """The error as a share of the signal, with sentinels judged apart. For integers, the share that is wrong."""
    if expected.shape != actual.shape:
        return math.inf
    if expected.dtype.kind != "f":
        signal = np.count_nonzero(expected) if expected.dtype.kind == "b" else expected.size
        return float(np.count_nonzero(expected != actual) / max(signal, 1))
    with np.errstate(all="ignore"):
        if expected.dtype != np.float32:
            expected, actual = expected.astype(np.float64), actual.astype(np.float64)
        if expected.min(initial=0) > -SENTINEL_FROM and expected.max(initial=0) < SENTINEL_FROM:
            return relative_error(expected, actual)
        sizes = np.abs(expected)
        if (np.isinf(sizes) & (expected != actual)).any():
            return math.inf
        is_below = sizes < _sentinels_from(sizes)
        groups = is_below, np.isfinite(sizes) & ~is_below
        return max(error_share(rms(actual[group] - expected[group]), rms(expected[group])) for group in groups)


def _sentinels_from(sizes: Array) -> float:
    """The size from which values stand apart from the others. Infinite when none do."""
    is_large = sizes >= SENTINEL_FROM
    if not is_large.any():
        return math.inf
    below = float(sizes[sizes < SENTINEL_FROM].max(initial=0))
    ladder = np.append(below or math.inf, np.unique(sizes[is_large]).astype(np.float64))
    apart = ladder[1:][ladder[1:] >= SENTINEL_GAP * ladder[:-1]]
    return float(apart[0]) if apart.size else math.inf
