"""Pictures of a wrong tensor: reference, device and their difference, on the channel where they differ most."""

import io
from dataclasses import dataclass

import numpy as np
from PIL import Image

from npufit.graph import Array
from npufit.numerics.measures import peak

_SMALLEST_SIDE, _LARGEST_SIDE = 256, 1024  # pixels along the longer side
_BLUE, _WHITE, _RED, _NOT_FINITE = (33, 102, 172), (247, 247, 247), (178, 24, 43), (0, 0, 0)


@dataclass(frozen=True)
class HeatMaps:
    """PNG files. Blue is negative, white zero, red positive and black NaN or infinite."""

    channel: tuple[int, ...]  # the index into the axes before the last two
    reference: bytes
    device: bytes
    difference: bytes
    value_range: float  # full red in `reference` and `device`
    difference_range: float


def heat_maps(expected: Array, actual: Array) -> HeatMaps:
    expected, actual = (_as_planes(array).astype(np.float32) for array in (expected, actual))
    with np.errstate(all="ignore"):
        difference = actual - expected
        energy = np.square(difference, dtype=np.float64).sum(axis=(-2, -1))
    channel = tuple(map(int, np.unravel_index(np.nan_to_num(energy, nan=np.inf).argmax(), energy.shape)))
    expected, actual, difference = expected[channel], actual[channel], difference[channel]
    reach, gap = max(peak(expected), peak(actual)), peak(difference)
    return HeatMaps(channel, _png(expected, reach), _png(actual, reach), _png(difference, gap), reach, gap)


def has_channels_last(shape: tuple[int, ...]) -> bool:
    return len(shape) == 4 and shape[3] <= 4 < min(shape[1:3])


def _as_planes(array: Array) -> Array:
    """The array with its picture in the last two axes."""
    if has_channels_last(array.shape):
        return array.transpose(0, 3, 1, 2)
    while array.ndim > 2 and array.shape[-2:] == (1, 1):
        array = array[..., 0]
    return np.atleast_2d(array)


def _png(plane: Array, reach: float) -> bytes:
    levels = np.where(np.isfinite(plane), plane / (reach or 1.0), 0)
    for axis, length in enumerate(levels.shape):
        if length > _LARGEST_SIDE:  # keep the extremes, so that one wrong row stays visible
            starts = np.arange(0, length, -(-length // _LARGEST_SIDE))
            highs, lows = np.maximum.reduceat(levels, starts, axis), np.minimum.reduceat(levels, starts, axis)
            levels, plane = np.where(highs >= -lows, highs, lows), np.maximum.reduceat(np.abs(plane), starts, axis)
    image = Image.fromarray(np.where(np.isfinite(plane), np.rint(levels * 127 + 127), 255).astype(np.uint8))
    ramp = [np.interp(np.arange(255), (0, 127, 254), stops) for stops in zip(_BLUE, _WHITE, _RED)]
    image.putpalette(np.stack(ramp, axis=1).astype(np.uint8).tobytes() + bytes(_NOT_FINITE))
    zoom = max(1, _SMALLEST_SIDE // max(image.size))
    width, height = (side * max(zoom, 16 // side) for side in image.size)
    stream = io.BytesIO()
    image.resize((width, height), Image.Resampling.NEAREST).save(stream, "PNG")
    return stream.getvalue()
