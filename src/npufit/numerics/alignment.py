"""Brings an array as a device wrote it into the shape and the units of the tensor that it stands for."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import permutations

import numpy as np

from npufit.graph import Array, Quant
from npufit.numerics.measures import is_real, likeness, peak, rms, sample

_MOST_PADDING = 128
FEWEST_FITTED = 16  # values
_HABIT_FROM = 3  # tensors


@dataclass(frozen=True)
class Aligned:
    values: Array  # real numbers, even where the tensor holds codes
    layout: str = ""  # "permuted" or "padded", when it had to be rearranged
    fitted_step: float = 0.0  # of raw codes whose scale is stated nowhere
    is_guess: bool = False  # whether that scale is only an estimate


class Scales:
    """Recovers the sign, scale and zero point of raw codes from the values that they should stand for.

    A free fit would absorb a wrong gain or bias. So it learns whether this device keeps to powers of two and to a zero
    point of 0, and then holds every tensor to that.
    """

    def __init__(self) -> None:
        self.fits = self._powers = self._centred = 0
        self._settled: tuple[bool, bool] | None = None
        self._assumed: set[tuple[bool, bool]] = set()

    @property
    def are_powers_of_two(self) -> bool:
        return self._settled[0] if self._settled else self._powers >= max(_HABIT_FROM, 0.5 * self.fits)

    @property
    def are_centred(self) -> bool:
        return self._settled[1] if self._settled else self._centred >= max(_HABIT_FROM, 0.7 * self.fits)

    def settle(self) -> bool:
        """Fix the habits. True when some tensor was read by others, so that a second pass is due."""
        self._settled = self.are_powers_of_two, self.are_centred
        return bool(self._assumed - {self._settled})

    def __call__(self, codes: Array, expected: Array, reach: float) -> Aligned:
        wanted = np.nan_to_num(sample(expected, 2**15).astype(np.float64), posinf=0, neginf=0)
        readings = [codes.view(f"{kind}{codes.itemsize}") for kind in "ui"] if codes.itemsize <= 2 else [codes]
        if wanted.min() < 0:
            readings.reverse()
        codes = max(readings, key=lambda one: round(likeness(sample(one, 2**15), wanted), 2))
        seen = sample(codes, 2**15).astype(np.float64)
        step, zero, is_clear = _fit(seen, wanted, through_zero=False)
        if is_clear:
            self.fits += 1
            self._centred += abs(zero) < 1.5
        if abs(zero) < 1.5 or not is_clear:
            step, zero, _ = _fit(seen, wanted, through_zero=True)
        step = step or max(reach, 1e-30) / (2 ** (8 * min(codes.itemsize, 2) - 1) - 1)
        power = 2.0 ** round(math.log2(step))
        self._powers += is_clear and abs(step / power - 1) < 0.025
        step, zero = power if self.are_powers_of_two else step, 0 if self.are_centred else round(zero)
        self._assumed.add((self.are_powers_of_two, self.are_centred))
        values = (codes.astype(np.float32) - np.float32(zero)) * np.float32(step)
        return Aligned(np.asarray(values), fitted_step=step, is_guess=not (self.are_powers_of_two and is_clear))


def align(raw: Array, expected: Array, grid: Quant | None, scales: Scales, reach: float = 0.0) -> Aligned | None:
    """`expected` is in real numbers. None when `raw` cannot be this tensor."""
    raw = np.asarray(raw)
    choices = list(arrangements(raw, expected.shape)) if raw.dtype.kind in "biuf" else []
    if not choices:
        return None
    layout, array = choices[0]
    if len(choices) > 1:
        layout, array = max(choices, key=lambda one: round(_likeness_of_any_sign(one[1], expected), 2))
    array = np.array(array, array.dtype.newbyteorder("="), order="C", copy=None)
    if not is_real(expected) or not expected.size:
        return Aligned(array, layout)
    if grid and (array.dtype.kind in "iu" or _could_be_codes(array, grid)):
        return Aligned(_decoded(array, expected, grid), layout)
    if array.dtype.kind in "iu" and not np.array_equal(array, expected):
        fitted = scales(array, expected, max(reach, peak(expected)))
        return Aligned(fitted.values, layout, fitted.fitted_step, fitted.is_guess)
    with np.errstate(over="ignore"):
        return Aligned(array.astype(expected.dtype, copy=False), layout)


def arrangements(raw: Array, shape: tuple[int, ...]) -> Iterator[tuple[str, Array]]:
    """Each way to read `raw` as a tensor of `shape`, the plainest first. Axes of size 1 mean nothing."""
    core, wanted = raw.squeeze(), tuple(size for size in shape if size != 1)
    if raw.size == math.prod(shape):
        if core.shape == wanted or sorted(core.shape) != sorted(wanted) or core.ndim > 5:
            yield "", raw.reshape(shape)
            return
        for order in permutations(range(core.ndim)):
            if tuple(core.shape[axis] for axis in order) == wanted:
                yield "permuted", core.transpose(order).reshape(shape)
        yield "", raw.reshape(shape)
        return
    if core.ndim == 1 and raw.size > math.prod(shape) > 0 and raw.ndim != len(shape):
        yield from (("padded", array.reshape(shape)) for array in _unpadded(core, wanted))
        return
    if raw.ndim == len(shape):
        core, wanted = raw, shape
    extra = [have - want for have, want in zip(core.shape, wanted)]
    if core.ndim == len(wanted) and all(0 <= more <= _MOST_PADDING for more in extra) and raw.size:
        for starts in dict.fromkeys((tuple(0 for _ in extra), tuple(more // 2 for more in extra), tuple(extra))):
            window = tuple(slice(start, start + size) for start, size in zip(starts, wanted))
            yield "padded", core[window].reshape(shape)


def _unpadded(flat: Array, shape: tuple[int, ...]) -> Iterator[Array]:
    """A buffer with no shape: padded at its end, along one axis, or all around each plane."""
    size = math.prod(shape)
    if flat.size > 4 * size + 4096:
        return
    if flat.size - size < 4096 and flat.size % size:
        yield flat[:size]
    for axis, length in enumerate(shape):
        pitch, rest = divmod(flat.size, size // length)
        # A whole multiple along the first axis is more samples, not padding.
        if not rest and (axis or pitch % length):
            yield flat.reshape(*shape[:axis], pitch, *shape[axis + 1 :]).take(range(length), axis)
    for rim in range(1, 9) if len(shape) > 1 else ():
        framed = (*shape[:-2], shape[-2] + 2 * rim, shape[-1] + 2 * rim)
        if math.prod(framed) == flat.size:
            yield flat.reshape(framed)[..., rim:-rim, rim:-rim]


def _likeness_of_any_sign(array: Array, expected: Array) -> float:
    seen, wanted = sample(array), sample(expected)
    kinds = "iu" if seen.dtype.kind in "iu" else seen.dtype.kind
    return max(likeness(seen.view(f"{kind}{seen.itemsize}"), wanted) for kind in kinds)


def _could_be_codes(array: Array, grid: Quant) -> bool:
    limits = np.iinfo(grid.dtype)
    return np.array_equal(array, np.rint(array)) and limits.min <= array.min() and array.max() <= limits.max


def _decoded(array: Array, expected: Array, grid: Quant) -> Array:
    """The plain reading, unless another one fits closely: the other sign, or floats that are not codes at all."""
    if array.dtype.kind == "f":
        plain, others = array.astype(np.float32), [grid.dequantize(array)]
    elif array.itemsize != grid.dtype.itemsize:
        plain, others = grid.dequantize(array), []
    else:
        codes = array.view(grid.dtype)
        plain, others = (
            grid.dequantize(codes),
            [grid.dequantize(codes ^ np.array(1 << 8 * codes.itemsize - 1).astype(codes.dtype))],
        )
    error = rms(plain - expected)
    closer = [other for other in others if rms(other - expected) < min(0.25 * error, 0.5 * rms(expected))]
    return np.asarray((closer or [plain])[0], expected.dtype)


def _fit(codes: Array, wanted: Array, *, through_zero: bool) -> tuple[float, float, bool]:
    """Step, zero point, and whether the codes follow the values closely. Outliers and piled-up codes are left out."""
    levels, counts = np.unique(codes, return_counts=True)
    kept = (codes > levels[0]) & (codes < levels[-1]) & (codes != levels[counts.argmax()])
    if kept.sum() < 8 or np.ptp(codes[kept]) < 4:
        kept = np.ones(codes.shape, bool)
    inner, slope, zero = kept, 0.0, 0.0
    for _ in range(4):
        x, y = wanted[kept], codes[kept]
        x_mean, y_mean = (0.0, 0.0) if through_zero else (x.mean(), y.mean())
        spread = float((x - x_mean) @ (x - x_mean))
        slope = float((x - x_mean) @ (y - y_mean)) / spread if spread > 1e-60 else 0.0
        zero = y_mean - slope * x_mean
        misses = np.abs(codes - slope * wanted - zero)
        kept = inner & (misses <= max(1.5, 4 * np.median(misses[inner])))
    is_clear = slope > 0 and likeness(codes[kept], wanted[kept]) > 0.97 and kept.sum() >= FEWEST_FITTED
    if is_clear or (slope > 0 and likeness(codes, wanted) > 0.9):
        return 1 / slope, zero, bool(is_clear)
    # Misplaced values keep their size, though they follow nothing.
    return (rms(wanted) / rms(codes) if codes.any() else 0.0), 0.0, False
