"""Recovers the sign, scale and zero point of raw codes from the values that they should stand for."""

import math
from dataclasses import dataclass

import numpy as np

from npufit.graph import Array
from npufit.numerics.measures import likeness, rms, sample

FEWEST_FITTED = 16  # values
_MOST_FITTED = 2**14
_HABIT_FROM, _CERTAIN_FROM = 3, 12  # tensors
_NEAR_POWER = 0.025  # of the step
_NEAR_ZERO = 1.5  # codes
_RAILS = (-128, 127, 255, -32768, 32767, 65535)


@dataclass(frozen=True)
class Decoded:
    values: Array
    step: float
    is_guess: bool  # False where the step is known to be a power of two, and which one


@dataclass(frozen=True)
class _Fit:
    step: float  # 0 when the codes are all zero
    zero_point: float
    is_clear: bool  # whether the codes follow the values closely


class Scales:
    """A free fit would absorb a wrong gain or bias. So this learns whether the device keeps to powers of two and to a
    zero point of 0, and then holds every tensor to that.
    """

    def __init__(self) -> None:
        self.fits = self._powers = self._centred = 0
        self._settled: tuple[bool, bool] | None = None
        self._assumed_powers: set[bool] = set()
        self._assumed_centred: set[bool] = set()  # where it made a difference

    @property
    def are_powers_of_two(self) -> bool:
        return self._settled[0] if self._settled else self._powers >= max(_HABIT_FROM, 0.5 * self.fits)

    @property
    def are_centred(self) -> bool:
        return self._settled[1] if self._settled else self._centred >= max(_HABIT_FROM, 0.7 * self.fits)

    @property
    def has_learned_enough(self) -> bool:
        """Powers of two call for a second pass anyway, so the first need not go on."""
        is_certain = min(self._powers, self._centred) >= max(_CERTAIN_FROM, 0.8 * self.fits)
        return is_certain and self._settled is None

    def settle(self) -> bool:
        """Fix the habits. True when some tensor was read by other ones, so that a second pass is due."""
        powers, centred = self._settled = self.are_powers_of_two, self.are_centred
        return (not powers) in self._assumed_powers or (not centred) in self._assumed_centred

    def decode(self, codes: Array, expected: Array, reach: float) -> Decoded:
        """`reach` is the magnitude that the device has made room for, which serves when the codes are all zero."""
        wanted = np.nan_to_num(sample(expected, _MOST_FITTED).astype(np.float64), posinf=0, neginf=0)
        codes = _with_right_sign(codes, wanted)
        seen = sample(codes, _MOST_FITTED).astype(np.float64)
        fit = _fit(seen, wanted, through_zero=False)
        is_centred = abs(fit.zero_point) < _NEAR_ZERO
        self.fits += fit.is_clear
        self._centred += fit.is_clear and is_centred
        exact = fit
        if is_centred or not fit.is_clear:
            # A device that truncates gives codes half a step low, which would pass for a larger step.
            truncation = float(np.clip(fit.zero_point, -0.5, 0))
            exact = _fit(seen - truncation, wanted, through_zero=True) if seen.any() else _Fit(0.0, 0.0, is_clear=False)

        step = exact.step or max(reach, 1e-30) / (2 ** (8 * min(codes.itemsize, 2) - 1) - 1)
        power = 2.0 ** round(math.log2(step))
        self._powers += fit.is_clear and abs(step / power - 1) < _NEAR_POWER
        self._assumed_powers.add(self.are_powers_of_two)
        if self.are_powers_of_two:
            step = power
        zero_point = round(exact.zero_point)
        if zero_point:
            self._assumed_centred.add(self.are_centred)
        values = (codes.astype(np.float32) - np.float32(0 if self.are_centred else zero_point)) * np.float32(step)
        return Decoded(np.asarray(values), step, is_guess=not (self.are_powers_of_two and fit.is_clear))


def _with_right_sign(codes: Array, wanted: Array) -> Array:
    if codes.itemsize > 2:
        return codes
    readings = [codes.view(f"{kind}{codes.itemsize}") for kind in ("iu" if wanted.min() < 0 else "ui")]
    return max(readings, key=lambda one: round(likeness(sample(one, _MOST_FITTED), wanted), 2))


def _fit(codes: Array, wanted: Array, *, through_zero: bool) -> _Fit:
    """A line through the codes, leaving out outliers and the codes that values pile up on."""
    levels, counts = np.unique(codes, return_counts=True)
    inner = (codes > levels[0]) & (codes < levels[-1]) & (codes != levels[counts.argmax()])
    if inner.sum() < 8 or np.ptp(codes[inner]) < 4:
        is_within_range = ~np.isin(np.rint(codes - 0.01), _RAILS)
        inner = is_within_range if np.abs(codes[is_within_range]).max(initial=0) >= 8 else np.ones(codes.shape, bool)
    kept, slope, zero_point = inner, 0.0, 0.0
    for _ in range(4):
        x, y = wanted[kept], codes[kept]
        x_mean, y_mean = (0.0, 0.0) if through_zero else (x.mean(), y.mean())
        spread = float((x - x_mean) @ (x - x_mean))
        slope = float((x - x_mean) @ (y - y_mean)) / spread if spread > 1e-60 else 0.0
        zero_point = y_mean - slope * x_mean
        misses = np.abs(codes - slope * wanted - zero_point)
        before, kept = kept, inner & (misses <= max(1.5, 4 * np.median(sample(misses[inner], 1024))))
        if np.count_nonzero(before != kept) <= 0.002 * kept.size:
            break
    is_clear = slope > 0 and likeness(codes[kept], wanted[kept]) > 0.97 and kept.sum() >= FEWEST_FITTED
    if is_clear or (slope > 0 and likeness(codes, wanted) > 0.9):
        return _Fit(1 / slope, zero_point, bool(is_clear))
    # Misplaced values keep their size, though they follow nothing.
    return _Fit(rms(wanted) / rms(codes) if codes.any() else 0.0, 0.0, is_clear=False)
