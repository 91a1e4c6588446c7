"""Brings an array as a device wrote it into the shape and the units of the tensor that it stands for."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import permutations
from typing import Literal

import numpy as np

from npufit.graph import Array, Graph, QuantParams
from npufit.numerics.measures import is_real, likeness, peak, relative_error, rms, sample
from npufit.numerics.precision import in_real_numbers, stated_params
from npufit.numerics.scales import Scales

# permuted: its shape shows another order of axes. interleaved: only its values show that the channels come last.
Layout = Literal["", "permuted", "interleaved", "padded"]
_MOST_PADDING = 128  # along one axis
_MOST_TRAILING = 4096  # values
_WIDEST_RIM = 8
_MOST_PERMUTED_AXES = 5


@dataclass(frozen=True)
class Aligned:
    """The reference's array and the device's in one shape, and in real numbers even where the tensor is quantised."""

    expected: Array
    values: Array
    layout: Layout = ""
    fitted_step: float = 0.0  # of raw integers whose scale is stated nowhere
    is_guess: bool = False  # whether that step is only an estimate

    @property
    def error(self) -> float:
        return relative_error(self.expected, self.values)


def align(
    raw: Array,
    reference: Array,
    quant: QuantParams | None,
    scales: Scales | None = None,
    *,
    reach: float = 0.0,
    channels_last: bool = False,
) -> Aligned | None:
    """Reads `raw` as the tensor that should hold `reference`. None when it cannot be that tensor.

    `channels_last` says that the device's other arrays have them there.
    """
    raw, expected = np.asarray(raw), in_real_numbers(reference, quant)
    choices = list(arrangements(raw, expected.shape, channels_last=channels_last))
    if not choices or raw.dtype.kind not in "biuf" or expected.dtype.kind not in "biuf":
        return None
    layout, array = _likeliest(choices, expected)
    array = np.array(array, array.dtype.newbyteorder("="), order="C", copy=None)
    if not is_real(expected) or not expected.size:
        return Aligned(expected, array, layout)
    if quant and (array.dtype.kind in "iu" or _could_be_integers(array, quant)):
        return Aligned(expected, _dequantized(array, expected, quant), layout)
    if array.dtype.kind in "iu" and not np.array_equal(array, expected):
        values, step, is_guess = (scales or Scales()).decode(array, expected, max(reach, peak(expected)))
        return Aligned(expected, values, layout, step, is_guess)
    with np.errstate(over="ignore"):
        return Aligned(expected, array.astype(expected.dtype, copy=False), layout)


def error_of(graph: Graph, name: str, reference: Array, raw: Array) -> float:
    """The relative error of a device's array for the tensor `name`; infinite when it does not fit."""
    aligned = align(raw, reference, stated_params(graph, name))
    return aligned.error if aligned else math.inf


def from_file_layout(graph: Graph, name: str, raw: Array) -> Array:
    """An array that lies as an imported file has the tensor `name`, in our layout. Any other stays as it is."""
    held, shape = graph.source.imported and graph.source.imported.tensor_at.get(name), graph.type(name).shape
    if not held or shape is None:
        return raw
    axes = held.axes or range(len(shape))
    stated = tuple(shape[axis] for axis in axes)
    fits = raw.shape == (math.prod(shape),) or _without_ones(raw.shape) == _without_ones(stated)
    return raw.reshape(stated).transpose(np.argsort(axes)) if fits else raw


def arrangements(raw: Array, shape: tuple[int, ...], *, channels_last: bool = False) -> Iterator[tuple[Layout, Array]]:
    """Each way to read `raw` as a tensor of `shape`, the likeliest first. Axes of size 1 mean nothing."""
    size = math.prod(shape)
    if raw.size != size:
        is_flat = raw.squeeze().ndim == 1 and raw.ndim != len(shape) and raw.size > size > 0
        parts = _unpadded(raw.reshape(-1), _without_ones(shape)) if is_flat else _windows(raw, shape)
        yield from (("padded", part.reshape(shape)) for part in parts)
        return
    if is_permuted(raw.shape, shape):
        core = raw.squeeze()
        for order in permutations(range(core.ndim)):
            if tuple(core.shape[axis] for axis in order) == _without_ones(shape):
                yield "permuted", core.transpose(order).reshape(shape)
        yield "", raw.reshape(shape)
        return
    readings: list[tuple[Layout, Array]] = [("", raw.reshape(shape))]
    has_channels = len(shape) > 2 and shape[1] > 1 and math.prod(shape[2:]) > 1
    if has_channels and (raw.ndim == 1 or (channels_last and is_cube(shape))):
        readings.append(("interleaved", np.moveaxis(raw.reshape(shape[0], *shape[2:], shape[1]), -1, 1)))
    yield from reversed(readings) if channels_last else readings


def is_permuted(stored: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    have, want = _without_ones(stored), _without_ones(shape)
    return have != want and sorted(have) == sorted(want) and len(have) <= _MOST_PERMUTED_AXES


def is_cube(shape: tuple[int, ...]) -> bool:
    """Whether the shape stays the same with its channels last."""
    return len(shape) > 2 and len(set(shape[1:])) == 1


def _without_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def _windows(raw: Array, shape: tuple[int, ...]) -> Iterator[Array]:
    """A larger array: padded after the tensor, around it, or before it."""
    if raw.ndim != len(shape):
        raw, shape = raw.squeeze(), _without_ones(shape)
    extra = tuple(have - want for have, want in zip(raw.shape, shape))
    if raw.size and raw.ndim == len(shape) and all(0 <= more <= _MOST_PADDING for more in extra):
        for starts in dict.fromkeys([(0,) * len(extra), tuple(more // 2 for more in extra), extra]):
            yield raw[tuple(slice(start, start + size) for start, size in zip(starts, shape))]


def _unpadded(flat: Array, shape: tuple[int, ...]) -> Iterator[Array]:
    """A buffer with no shape: padded at its end, along one axis, or all around each plane."""
    size = math.prod(shape)
    if flat.size > 4 * size + _MOST_TRAILING:
        return
    if flat.size - size < _MOST_TRAILING and flat.size % size:
        yield flat[:size]
    for axis, length in enumerate(shape):
        pitch, rest = divmod(flat.size, size // length)
        # A whole multiple along the first axis is more samples, not padding.
        if not rest and (axis or pitch % length):
            yield flat.reshape(*shape[:axis], pitch, *shape[axis + 1 :]).take(range(length), axis)
    if len(shape) > 1:
        for rim in range(1, _WIDEST_RIM + 1):
            framed = (*shape[:-2], shape[-2] + 2 * rim, shape[-1] + 2 * rim)
            if math.prod(framed) == flat.size:
                yield flat.reshape(framed)[..., rim:-rim, rim:-rim]


def _likeliest(choices: list[tuple[Layout, Array]], expected: Array) -> tuple[Layout, Array]:
    """The first, unless another is clearly closer. A faulty tensor is close to none, and must not pick by chance."""
    if len(choices) == 1:
        return choices[0]
    distances = [1 - _likeness_of_any_sign(array, expected) for _, array in choices]
    closest = int(np.argmin(distances))
    return choices[closest if distances[closest] < 0.7 * distances[0] else 0]


def _likeness_of_any_sign(array: Array, expected: Array) -> float:
    seen, wanted = sample(array), sample(expected)
    seen = seen.astype(seen.dtype.newbyteorder("="))
    kinds = "iu" if seen.dtype.kind in "iu" else seen.dtype.kind
    return max(likeness(seen.view(f"{kind}{seen.itemsize}"), wanted) for kind in kinds)


def _could_be_integers(array: Array, quant: QuantParams) -> bool:
    """Whether floats may hold the integer values. All zeros are a known fault, and must not pass for those."""
    limits = np.iinfo(quant.dtype)
    is_whole = array.any() and np.array_equal(array, np.rint(array))
    return bool(is_whole and limits.min <= array.min() and array.max() <= limits.max)


def _dequantized(array: Array, expected: Array, quant: QuantParams) -> Array:
    """The plain reading, unless another one fits closely: the other sign, or floats that hold integer values."""
    if array.dtype.kind == "f":
        plain, other = array.astype(np.float32), quant.dequantize(array)
    elif array.itemsize != quant.dtype.itemsize:
        plain = other = quant.dequantize(array)
    else:
        integers = array.view(quant.dtype)
        top_bit = np.array(1 << (8 * integers.itemsize - 1)).astype(integers.dtype)
        plain, other = quant.dequantize(integers), quant.dequantize(integers ^ top_bit)
    is_other = rms(other - expected) < min(0.25 * rms(plain - expected), 0.5 * rms(expected))
    return np.asarray(other if is_other else plain, expected.dtype)
