"""Recovers the sign, scale and zero point of raw integers from the values that they should stand for."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from npufit.graph import Array
from npufit.numerics.measures import likeness, rms, sample

FEWEST_FITTED = 16  # values
_MOST_FITTED = 2**14
_CONVENTION_FROM, _CERTAIN_FROM = 3, 10  # tensors
_NEAR_POWER = 0.025  # of the step
_TYPE_LIMITS = (-128, 127, 255, -32768, 32767, 65535)
_Zero = Literal["centred", "free", "unknown"]  # the device's zero points


@dataclass(frozen=True)
class _Fit:
    step: float  # 0 when the integers do not show it
    zero_point: float
    is_clear: bool  # whether the integers follow the values closely


class Scales:
    """Learns a device's conventions, and then holds every tensor to them: powers of two, and a zero point of 0.

    A free fit of each tensor would absorb a wrong gain or bias.
    """

    def __init__(self) -> None:
        self._fits = self._powers = self._off_centre = self._signed = self._signed_off_centre = 0  # counts of tensors
        self._settled: tuple[bool, _Zero] | None = None
        self._assumed_powers: set[bool] = set()
        self._assumed_zeros: set[_Zero] = set()  # where it made a difference

    @property
    def is_used(self) -> bool:
        return bool(self._assumed_powers)

    @property
    def are_powers_of_two(self) -> bool:
        return self._settled[0] if self._settled else self._powers >= max(_CONVENTION_FROM, 0.5 * self._fits)

    @property
    def has_zero_points(self) -> bool:
        return self._zero == "free"

    @property
    def has_learned_enough(self) -> bool:
        """Whether the first pass can stop, since the conventions are certain and call for a second one."""
        is_certain = self._signed >= _CERTAIN_FROM and self._powers >= 0.8 * self._fits
        return is_certain and self._settled is None

    def settle(self) -> bool:
        """Fix the conventions. True when some tensor was read by other ones, so that a second pass is due."""
        powers, zero = self._settled = self.are_powers_of_two, self._zero
        is_misread = bool(self._assumed_zeros - {zero}) or zero == "free"
        return is_misread or (not powers) in self._assumed_powers

    def decode(self, integers: Array, expected: Array, reach: float) -> tuple[Array, float, bool]:
        """The real values, their step, and whether that is a guess: the conventions may leave no doubt of it.

        `reach` is the magnitude that the device has made room for, which serves when the integers are all alike.
        """
        wanted = np.nan_to_num(sample(expected, _MOST_FITTED).astype(np.float64), posinf=0, neginf=0)
        integers = _with_right_sign(integers, expected)
        seen = sample(integers, _MOST_FITTED).astype(np.float64)
        fit = _fit(seen, wanted, through_zero=False)
        is_centred = abs(fit.zero_point) < max(1.5, 0.006 * np.ptp(seen))
        if fit.is_clear:
            self._count(fit, is_centred=is_centred, is_signed=wanted.min() < 0)
        if not fit.is_clear or not is_centred:
            self._assumed_zeros.add(self._zero)
        is_through_zero = not self.has_zero_points and (is_centred or not fit.is_clear)
        if is_through_zero and not seen.any():
            fit = _Fit(0.0, 0.0, is_clear=False)
        elif is_through_zero:
            # A device that truncates gives integers half a step low, which would pass for a larger step.
            truncation = float(np.clip(fit.zero_point, -0.5, 0)) if is_centred else 0.0
            fit = replace(_fit(seen - truncation, wanted, through_zero=True), is_clear=fit.is_clear)

        step = fit.step or max(reach, 1e-30) / (2 ** (8 * min(integers.itemsize, 2) - 1) - 1)
        # It seems half a step low on a device that truncates.
        zero_point = 0.0 if is_through_zero or self._zero == "centred" else fit.zero_point + 0.25
        self._assumed_powers.add(self.are_powers_of_two)
        if self.are_powers_of_two and (fit.is_clear or not self.has_zero_points):
            step = _nearest_power(step)
        if self.has_zero_points and np.mean(wanted == 0) > 0.05:
            zero_point = float(np.median(seen[wanted == 0]))
        values = (integers.astype(np.float32) - np.float32(round(zero_point))) * np.float32(step)
        is_known = self.are_powers_of_two and fit.is_clear and not self.has_zero_points
        return np.asarray(values), step, not is_known

    @property
    def _zero(self) -> _Zero:
        if self._settled:
            return self._settled[1]
        # What is never negative starts at the integer 0 under either convention.
        is_free = self._signed_off_centre >= max(_CONVENTION_FROM, 0.4 * self._signed)
        if is_free or self._off_centre >= max(_CONVENTION_FROM, 0.4 * self._fits):
            return "free"
        return "centred" if self._fits - self._off_centre >= max(_CONVENTION_FROM, 0.7 * self._fits) else "unknown"

    def _count(self, fit: _Fit, *, is_centred: bool, is_signed: bool) -> None:
        self._fits += 1
        self._powers += abs(fit.step / _nearest_power(fit.step) - 1) < _NEAR_POWER
        self._off_centre += not is_centred
        self._signed += is_signed
        self._signed_off_centre += is_signed and not is_centred


def _nearest_power(step: float) -> float:
    return 2.0 ** round(math.log2(step))


def _with_right_sign(integers: Array, expected: Array) -> Array:
    """The same bits as signed or as unsigned integers, by whether those with the top bit set are lowest or highest."""
    if integers.itemsize > 2:
        return integers
    signed, wanted = integers.view(f"i{integers.itemsize}"), sample(expected)
    has_top_bit, is_signed = signed < 0, wanted.min() < 0
    if has_top_bit.any() and not has_top_bit.all():
        with np.errstate(all="ignore"):
            gap = sample(expected[has_top_bit]).mean() - sample(expected[~has_top_bit]).mean()
            is_signed = gap < 0 if abs(gap) > 0.7 * wanted.std() else is_signed
    return signed if is_signed else integers.view(f"u{integers.itemsize}")


def _fit(integers: Array, wanted: Array, *, through_zero: bool) -> _Fit:
    """A line through the integers, leaving out outliers and the integers that values pile up on."""
    levels, counts = np.unique(integers, return_counts=True)
    inner = (integers > levels[0]) & (integers < levels[-1]) & (integers != levels[counts.argmax()])
    if inner.sum() < 8 or np.ptp(integers[inner]) < 4:
        is_within_range = ~np.isin(np.rint(integers - 0.01), _TYPE_LIMITS)
        inner = (
            is_within_range if np.abs(integers[is_within_range]).max(initial=0) >= 8 else np.ones(integers.shape, bool)
        )
    kept, slope, zero_point = inner, 0.0, 0.0
    for _ in range(4):
        x, y = wanted[kept], integers[kept]
        x_mean, y_mean = (0.0, 0.0) if through_zero else (x.mean(), y.mean())
        spread = float((x - x_mean) @ (x - x_mean))
        slope = float((x - x_mean) @ (y - y_mean)) / spread if spread > 1e-60 else 0.0
        zero_point = y_mean - slope * x_mean
        misses = np.abs(integers - slope * wanted - zero_point)
        before, kept = kept, inner & (misses <= max(1.5, 4 * np.median(sample(misses[inner], 1024))))
        if np.count_nonzero(before != kept) <= 0.002 * kept.size:
            break
    is_clear = slope > 0 and likeness(integers[kept], wanted[kept]) > 0.97 and kept.sum() >= FEWEST_FITTED
    if is_clear or (slope > 0 and likeness(integers, wanted) > 0.9):
        return _Fit(1 / slope, zero_point, bool(is_clear))
    # Misplaced values keep their size, though they follow nothing.
    if through_zero:
        return _Fit(rms(wanted) / rms(integers) if integers.any() else 0.0, 0.0, is_clear=False)
    if np.ptp(integers) and np.ptp(wanted):
        step = float(wanted.std() / integers.std())
        return _Fit(step, float(integers.mean() - wanted.mean() / step), is_clear=False)
    # Integers that are all alike stand for the one value that is due, or else most likely for zero.
    step = float(np.abs(wanted).max()) / 127 if np.ptp(wanted) < 0.02 * np.abs(wanted).max() else 0.0
    return _Fit(step, float(integers.mean() - (wanted.mean() / step if step else 0)), is_clear=False)
