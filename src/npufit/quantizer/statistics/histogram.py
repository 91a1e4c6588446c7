"""The values of one tensor, weighted by their gradients, and the output noise that a step and a range give them."""

from functools import cached_property

import numpy as np

from npufit.graph import Array

# A bin is the leading bits of a float32: 16 to an octave, so that no range has to be known beforehand.
_DROPPED_BITS, _PER_OCTAVE = 19, 16
_FIRST, _END = (127 - 40) * _PER_OCTAVE, (127 + 24) * _PER_OCTAVE  # 2**-40 and 2**24; the end bins take what is beyond
_EDGES = (np.arange(_FIRST, _END + 1, dtype=np.uint32) << _DROPPED_BITS).view(np.float32).astype(np.float64)
_CENTRES = (_EDGES[:-1] + _EDGES[1:]) / 2

# How far beyond the peak, in tails, its like lies in other samples, and how often.
_EXCESSES, _CHANCES = np.array([0, 1, 2.5, 5]), np.array([0.8, 0.13, 0.055, 0.015])
_PEAKS_KEPT = 6
_UNKNOWN_TAIL = 0.1


class Histogram:
    """Every array has a row for the positive values and one for the negative, by magnitude."""

    def __init__(self) -> None:
        self._samples = 0
        self._only: float | None = 0.0  # the one value besides zero, while there is no other, as in a mask
        self._peaks = np.zeros((2, _PEAKS_KEPT))  # of the samples that reach furthest, ascending
        self._counts, self._weights = np.zeros((2, 2, _CENTRES.size), np.float32)
        # Errors of one sign can add up, as before a pool. These are the squares of their sums, were all values above a
        # bin clipped to it, or all up to it rounded to zero.
        self._clipped, self._flushed = np.zeros((2, _CENTRES.size), np.float32), np.zeros(_CENTRES.size, np.float32)

    def add(self, values: Array, gradient: Array, squares: Array, low: float, high: float) -> None:
        """One sample: finite float32 values from `low` to `high`, with their gradient and its squares."""
        bins = (values.reshape(-1).view(np.uint32) >> _DROPPED_BITS).astype(np.intp)
        self._samples += 1
        self._peaks = np.sort(np.append(self._peaks, [[high], [-low]], 1))[:, 1:]
        if self._only is not None:
            only = self._only or high or low
            self._only = only if np.isin(values, (0, only)).all() else None
        self._counts += _binned(bins, None)
        self._weights += _binned(bins, squares)
        sums = _binned(bins, gradient)
        centres = np.minimum(_CENTRES, [[max(high, 0)], [max(-low, 0)]])
        moments = sums * centres
        self._clipped += np.minimum(np.square(_from_top(moments) - centres * _from_top(sums)), 1e30)
        self._flushed += np.minimum(np.square(np.cumsum(moments[0] - moments[1])), 1e30)

    def noise(self, step: Array, low: Array, high: Array) -> Array:
        """The output's noise-to-signal ratio for each of these steps and ranges. The three broadcast."""
        if self._only is not None and abs(self._only) <= 1:  # a larger one may be a mask that is meant to be clipped
            steps = np.maximum(step, 1e-30)
            errors = np.clip(np.rint(self._only / steps) * steps, low, high) - self._only
            return np.asarray(errors**2 * float(self._weights.sum()) / max(self._samples, 1))
        noise: Array = self._rounding(step) + self._clipping(0, high) + self._clipping(1, -low)
        return noise

    def _rounding(self, step: Array) -> Array:
        """Values below half a step become zero, and the others are off by a uniform error."""
        weights = self._weights.sum(0, np.float64)
        half = np.searchsorted(_CENTRES, np.asarray(step) / 2)
        flushed = np.append(0, np.maximum(np.cumsum(weights * _CENTRES**2), self._flushed))
        uniform = np.append(_from_top(weights), 0)[half] * np.square(step) / 12
        return np.asarray((flushed[half] + uniform) / self._samples)

    def _clipping(self, side: int, bound: Array) -> Array:
        centres, costs = self._clipping_curves[side]
        return np.asarray(np.interp(bound, centres, costs, right=0) ** 2)

    @cached_property
    def _clipping_curves(self) -> list[tuple[Array, Array]]:
        """For each sign, bounds and the root of the noise that clipping at each adds."""
        curves = []
        for side, peak in enumerate(self._peaks[:, -1]):
            size = min(int(np.searchsorted(_EDGES, peak, "right")), _CENTRES.size) or 1
            centres = np.append(_CENTRES[: size - 1], peak)
            counts, weights = (one[side, :size].astype(np.float64) for one in (self._counts, self._weights))
            # A saturated value has no gradient, yet clipping drags it to where others have one. So its error is also
            # taken as the integral of the typical gradient on the way.
            # Across empty bins, as below the last logit that is no mask, that fades as a Softmax's does.
            last = np.maximum.accumulate(np.where(counts > 0, np.arange(size), 0))
            slopes = np.sqrt(weights / np.maximum(counts, 1))[last] * np.exp(centres[last] - centres)
            dragged = _beyond(counts, np.diff(centres) * np.minimum(slopes[1:], slopes[:-1]))
            costs = np.max([_beyond(weights, np.diff(centres)), dragged, self._clipped[side, :size]], axis=0)
            curves.append(_with_tail(centres, costs / self._samples, peak * self._tail(side)))
        return curves

    def _tail(self, side: int) -> float:
        """By what share of the peak a new record typically exceeds it, if the tail is exponential."""
        peaks = self._peaks[side, -max(2, (self._samples + 1) // 2) :]
        return float((peaks[1:].mean() - peaks[0]) / peaks[-1]) if self._samples > 1 and peaks[-1] else _UNKNOWN_TAIL


def _with_tail(bounds: Array, costs: Array, tail: float) -> tuple[Array, Array]:
    """Other samples will reach further than these, so the values near the peak are spread out beyond it."""
    if tail > 0:
        peak = bounds[-1]
        weight = (np.interp(peak - tail, bounds, np.sqrt(costs)) / tail) ** 2
        further = peak + tail * np.linspace(0, _EXCESSES[-1], 16)[1:]
        bounds, costs = np.append(bounds, further), np.append(costs, 0 * further)
        distances = np.maximum(peak + tail * _EXCESSES - bounds[:, None], 0)
        costs = costs + weight * ((distances**2 - distances[:, :1] ** 2) @ _CHANCES)
    return bounds, np.sqrt(costs)


def _binned(bins: Array, weights: Array | None) -> Array:
    sums = np.bincount(bins, None if weights is None else weights.reshape(-1), 2 ** (32 - _DROPPED_BITS)).reshape(2, -1)
    sums[:, _END - 1] += sums[:, _END:].sum(1)
    return sums[:, _FIRST:_END]


def _from_top(values: Array) -> Array:
    return np.asarray(np.cumsum(values[..., ::-1], -1)[..., ::-1])


def _beyond(weights: Array, gaps: Array) -> Array:
    """For each bin, the weighted sum of the squared distances to the bins above it. No term is subtracted."""
    above = _from_top(weights)[1:]
    distances = np.append(_from_top(above * gaps), 0)
    return np.append(_from_top(gaps * (2 * distances[1:] + above * gaps)), 0)
