"""The settings after a file's name in --inputs, as in `cat.jpg,mean=127.5,scale=1/127.5,bgr`, and images."""

import re
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, TypeVar, get_args

import numpy as np

from npufit.errors import InputError, first_line
from npufit.graph import Array, TensorType
from npufit.numerics.data.paths import exists
from npufit.numerics.data.tables import Decimal

IMAGE_SUFFIXES = frozenset({".png", ".jpg", ".jpeg", ".bmp", ".ppm", ".pgm", ".tif", ".tiff", ".webp", ".gif", ".jfif"})
_SETTING = re.compile(r",\s*(?=(?:mean|scale|std|dtype|decimal)\s*=|(?:bgr|rgb|nhwc)\s*(?:,|$))", re.IGNORECASE)
_DTYPES = ("uint8", "int8", "uint16", "int16", "int32", "int64", "float16", "float32", "float64")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
Size = TypeVar("Size")


@dataclass(frozen=True)
class Preparation:
    """input = (stored - mean) * scale / std, with one number for all channels or one each, in the model's order."""

    mean: tuple[float, ...] = ()
    scale: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    bgr: bool = False  # the model takes the channels in the other order
    nhwc: bool = False  # the file has its channels last, and the model has them first
    dtype: np.dtype[Any] | None = None  # of raw data
    decimal: Decimal | None = None  # of text

    @property
    def normalises(self) -> bool:
        return bool(self.mean or self.scale or self.std)

    def stored_shape(self, shape: tuple[Size, ...]) -> tuple[Size, ...]:
        return (*shape[:-3], *shape[-2:], shape[-3]) if self.nhwc and len(shape) > 2 else shape

    def apply(self, sample: Array, axis: int | None = None) -> Array:
        if self.nhwc and sample.ndim > 2 and axis is None:
            sample, axis = np.moveaxis(sample, -1, -3), sample.ndim - 3
        axis = channel_axis(sample.shape) if axis is None else axis
        if self.bgr:
            if axis is None or sample.shape[axis] != 3:
                raise InputError(f"bgr needs three channels, and the data has the shape {list(sample.shape)}. Drop it.")
            sample = np.flip(sample, axis)
        if not self.normalises:
            return sample
        mean, scale, std = (
            _spread(numbers, sample, axis) for numbers in (self.mean or (0,), self.scale or (1,), self.std or (1,))
        )
        return np.asarray((sample - mean) * scale / std)


def channel_axis(shape: tuple[int, ...]) -> int | None:
    """Where a picture of this shape keeps its 1, 3 or 4 channels."""
    fitting = [axis for axis in (len(shape) - 3, len(shape) - 1) if len(shape) > 2 and shape[axis] in _MODES]
    return fitting[0] if fitting else None


def split_settings(text: str) -> tuple[str, Preparation]:
    if exists(Path(text)):
        return text, Preparation()
    place, *parts = _SETTING.split(text)
    settings: dict[str, Any] = {}
    for key, _, value in (part.lower().partition("=") for part in parts):
        key, value = key.strip(), value.strip()
        if key == "dtype":
            if value not in _DTYPES:
                raise InputError(f"dtype={value} is not known. Choose one of {', '.join(_DTYPES)}.")
            settings[key] = np.dtype(value)
        elif key == "decimal":
            if value not in get_args(Decimal):
                raise InputError(f"decimal={value} is not known. Choose point or comma.")
            settings[key] = value
        elif key != "rgb":
            settings[key] = key in ("bgr", "nhwc") or _numbers(key, value)
    return place, Preparation(**settings)


def read_image(path: Path, name: str, wanted: TensorType, preparation: Preparation) -> Array:
    """The picture, stretched to the input's size, with its channels where the input has them."""
    from PIL import Image, ImageOps

    shape = wanted.shape
    if shape is None:
        raise InputError(f"Input {name!r} has a dynamic shape, so no size for {path}. Use --shape.")
    planes = (1, *shape) if len(shape) == 2 else shape
    axis = channel_axis(planes)
    if axis is None:
        raise InputError(f"Input {name!r} has the shape {list(shape)}, which is no picture. Give an .npy, not {path}.")
    if wanted.dtype != np.uint8 and not preparation.normalises:
        raise InputError(
            f"State how {path} is normalised, as in '{path},mean=127.5,scale=1/127.5'. For 0 to 255, add ,scale=1."
        )
    is_last = axis == len(planes) - 1
    height, width = planes[-3:-1] if is_last else planes[-2:]
    try:
        with path.open("rb") as stream, Image.open(stream) as stored:  # given a name, Pillow maps the file
            if stored.mode.startswith(("I", "F")):
                raise ValueError("it has more than 8 bits a channel")
            if stored.format != "MPO" and getattr(stored, "n_frames", 1) > 1:  # a camera's further frames are previews
                raise ValueError("it holds several pictures, and each needs a file")
            image = ImageOps.exif_transpose(stored).convert(_MODES[planes[axis]])
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read the image {path} ({first_line(error)}). Save it again, or as .npy.") from error
    pixels = np.atleast_3d(np.asarray(image.resize((width, height), Image.Resampling.BILINEAR)))
    pixels = preparation.apply(pixels, axis=2)
    return np.broadcast_to(pixels if is_last else np.moveaxis(pixels, 2, 0), planes).reshape(shape)


def _numbers(key: str, text: str) -> tuple[float, ...]:
    try:
        parts = [part.partition("/") for part in re.split(r"[,:;\s]+", text.strip("[]() "))]
        numbers = tuple(float(Fraction(float(top)) / Fraction(float(bottom or 1))) for top, _, bottom in parts)
    except (ValueError, ZeroDivisionError, OverflowError):
        numbers = ()
    if not numbers or (key != "mean" and not all(numbers)):
        raise InputError(f"{key}={text} is not usable. Write one number, or one a channel, as in {key}=0.5,0.4,1/255.")
    return numbers


def _spread(numbers: tuple[float, ...], sample: Array, axis: int | None) -> Array:
    if len(numbers) == 1:
        return np.array(numbers[0], np.float64)
    if axis is None or sample.shape[axis] != len(numbers):
        raise InputError(
            f"{len(numbers)} numbers do not fit the channels of {list(sample.shape)}. Give one, or one each."
        )
    return np.array(numbers).reshape((-1,) + (1,) * (sample.ndim - 1 - axis))
