"""Tells when raw bytes do not look like the type that they would be read as. It never picks another type.

Four frames of uint8 are as long as one of float32, so only the content can show the mistake. What shows it is the
top byte of a float: it holds the exponent and so keeps to a narrow band, while the lower bytes take any value.
"""

import math
from typing import Any

import numpy as np

from npufit.graph import Array

_EXAMINED = 4096  # pairs of values, spread over the data
_FEWEST = 8  # values that make a pattern
_HUGE, _TINY = 1e12, 1e-15  # beyond any scale of real samples
_USUAL = (1e-6, 1e6)
_ODDS = 10_000  # at which a pattern is no coincidence
_TOP_BYTES = 128  # without the sign


def doubt(values: Array, frames: int) -> str | None:
    """Why these `frames` frames may be of another type than `values.dtype`, in words for the user."""
    dtype, flat = values.dtype, values.reshape(-1)
    if dtype.kind == "b":
        return "they are not all 0 or 1" if flat.view(np.uint8).max(initial=0) > 1 else None
    with np.errstate(all="ignore"):
        if dtype.kind == "f":
            if frames % 2 == 0 and dtype.itemsize < 8 and _are_halves_of_floats(_some(flat)):
                return f"they look like the halves of float{16 * dtype.itemsize} values"
            return _doubt_of_floats(_some(flat))
        if frames * dtype.itemsize % 4 == 0 and _are_usual_floats(_some(flat.view(np.float32))):
            return "they look like the bytes of float32 values"
        return _doubt_of_integers(_some(flat), frames) if dtype.itemsize >= 4 else None


def looks_signed(pixels: Array) -> bool:
    """Whether bytes lie on both sides of 0 as int8, rather than at both ends as a black and white picture's do."""
    some = _some(pixels.reshape(-1))
    is_two_tone = np.isin(some, (0, 255)).mean() > 0.5
    return bool(some.size >= _FEWEST and not is_two_tone and 2 * some.view(np.int8).std() < some.std())


def _some(flat: Array) -> Array:
    """Whole pairs, so that neighbours stay together."""
    if flat.size <= 2 * _EXAMINED:
        return np.ascontiguousarray(flat)
    starts = 2 * np.linspace(0, flat.size // 2 - 1, _EXAMINED, dtype=np.int64)
    return flat[np.add.outer(starts, (0, 1)).reshape(-1)]


def _doubt_of_floats(values: Array) -> str | None:
    values = values[~np.isin(_bits(np.abs(values)), _bits(_sentinels(values.dtype)))]
    if not values.size:
        return None
    sizes = np.abs(values.astype(np.float64))
    if np.isnan(sizes).any():
        return "some are no numbers"
    if (sizes > _HUGE).mean() > 0.1:
        return f"they reach {sizes.max():.0e}"
    if (sizes < _TINY).mean() > 0.9:
        return f"they are as small as {np.median(sizes):.0e}"
    return "their bytes look like narrower values" if _have_like_halves(values) else None


def _sentinels(dtype: np.dtype[Any]) -> Array:
    """The extreme values that people write on purpose, as in a mask."""
    limits = np.finfo(dtype)
    return np.array([0, np.inf, np.nan, limits.max, limits.tiny, *(10.0 ** np.arange(-38, 39))]).astype(dtype)


def _have_like_halves(values: Array) -> bool:
    """Whether the lower half of each value is of the same kind as the upper, as with two narrower values."""
    halves = values.view(f"u{values.itemsize // 2}")
    if values.size >= _FEWEST and (halves[::2] == halves[1::2]).mean() > 0.5:
        return True
    halves = np.unique(_bits(values)).view(halves.dtype)
    lower, (low, high) = _top_bytes(halves[::2]), _band(halves[1::2])
    # A mantissa falls into the upper halves' band by chance, and a value of their kind nine times in ten.
    chance, inside = (high - low + 1) / _TOP_BYTES, np.count_nonzero((low <= lower) & (lower <= high))
    if chance > 0.8:  # no band at all
        return lower.size >= _FEWEST
    evidence = inside * math.log(0.9 / chance) + (lower.size - inside) * math.log(0.1 / (1 - chance))
    return bool(evidence > math.log(_ODDS))


def _are_halves_of_floats(values: Array) -> bool:
    """Whether every second value is in a very narrow band, and those between are a mantissa or nothing."""
    lower, upper = values[::2], values[1::2]
    lower, upper = lower[upper != 0], upper[upper != 0]
    if upper.size < _FEWEST:
        return False
    noise, (first, last) = np.sort(_top_bytes(lower[np.isfinite(lower) & (lower != 0)])), _band(upper)
    is_mantissa = noise.size >= _FEWEST and noise[3 * noise.size // 4] - noise[noise.size // 4] >= _TOP_BYTES // 4
    return 56 <= first <= last <= 70 and bool(is_mantissa or not lower.any())  # 64 stands for 2.0


def _are_usual_floats(values: Array) -> bool:
    values = values[_bits(values) != 0]
    is_usual = (_USUAL[0] < np.abs(values)) & (np.abs(values) < _USUAL[1])
    return bool(values.size >= _FEWEST and is_usual.mean() > 0.95 and not _have_like_halves(values))


def _doubt_of_integers(values: Array, frames: int) -> str | None:
    if values.itemsize == 8:
        halves = np.abs(values[np.abs(values) > 2**31].view(np.int32))
        is_packed = 4 * halves.size > values.size and halves.max() < 2**24
        return "they look like pairs of int32 values" if is_packed else None
    lower, upper = values[::2], values[1::2]
    is_wide = frames % 2 == 0 and np.unique(lower).size >= _FEWEST // 2 and np.array_equal(upper, lower >> 31)
    return "they look like the halves of int64 values" if is_wide else None


def _bits(values: Array) -> Array:
    return values.view(f"u{values.itemsize}")


def _top_bytes(values: Array) -> Array:
    return (_bits(values) >> 8 * (values.itemsize - 1)).astype(np.int64) % _TOP_BYTES


def _band(values: Array) -> tuple[int, int]:
    """The least and the greatest top byte, but for a few outliers."""
    ordered, few = np.sort(_top_bytes(values)), values.size // 50
    return int(ordered[few]), int(ordered[-1 - few])
