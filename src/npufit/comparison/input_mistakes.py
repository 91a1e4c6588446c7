"""The usual mistakes in feeding a device, and whether a traced input shows one."""

from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple

import numpy as np

from npufit.comparison.result import Mistake
from npufit.graph import Array, Graph
from npufit.numerics.alignment import align
from npufit.numerics.data.preparation import channel_axis
from npufit.numerics.grids import in_real_numbers, stated_grid
from npufit.numerics.measures import is_real, peak, relative_error, rms
from npufit.numerics.reference import Feeds

_MOST_INPUTS = 8  # for which each one and each pair is tried
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_RESCALINGS = {
    "times 255": (255, 0),
    "divided by 255": (1 / 255, 0),
    "times 128": (128, 0),
    "divided by 128": (1 / 128, 0),
    "mapped from 0..1 to -1..1": (2, -1),
    "mapped from -1..1 to 0..1": (0.5, 0.5),
    "mapped from 0..255 to -1..1": (1 / 127.5, -1),
    "mapped from -1..1 to 0..255": (127.5, 127.5),
    "less 128": (1, -128),
    "plus 128": (1, 128),
}
ANOTHER_INPUT = Mistake(
    "another-input",
    "The device's data comes from another input than the one given. Give the frame that it ran last: "
    "each frame's traces overwrite those before.",
)


class InputCheck(NamedTuple):
    as_seen: Array | None  # the input as the device saw it, where that can be told
    mistake: Mistake | None  # how that differs from the given one


def check_input(graph: Graph, name: str, feeds: Feeds, traced: Array) -> InputCheck:
    grid = stated_grid(graph, name)
    if traced.dtype == feeds[name].dtype and np.array_equal(traced, feeds[name], equal_nan=is_real(traced)):
        return InputCheck(feeds[name], None)

    def read_as(given: Array) -> Array | None:
        """The trace, if it is `given` but for rounding and a few clipped values."""
        expected = in_real_numbers(given, grid)
        aligned = align(traced, expected, grid)
        if aligned is None or not expected.size:
            return None if aligned is None else given
        held = np.clip(expected, aligned.values.min(), aligned.values.max())
        slack = 1.5 * max(peak(expected) / 127, grid.step if grid else 0) if is_real(expected) else 0
        is_same = rms(aligned.values.astype(np.float64) - held) <= slack and relative_error(expected, held) < 0.25
        return _as_fed(graph, name, aligned.values, given) if is_same else None

    if (own := read_as(feeds[name])) is not None:
        return InputCheck(own, None)
    for mistake, wrong in mistaken_feeds(graph, feeds):
        if wrong[name] is not feeds[name] and (own := read_as(wrong[name])) is not None:
            return InputCheck(own, mistake)
    given = in_real_numbers(feeds[name], grid)
    aligned = align(traced, given, grid)
    if aligned is None or aligned.fitted_step:
        return InputCheck(None, ANOTHER_INPUT)
    own = _as_fed(graph, name, aligned.values, feeds[name])
    return InputCheck(own, _rescaling(name, given, aligned.values) or ANOTHER_INPUT)


def mistaken_feeds(graph: Graph, feeds: Feeds) -> Iterator[tuple[Mistake, Feeds]]:
    """Each mistake made on all inputs, as a harness would, and then on each alone."""
    groups = [list(feeds), *([name] for name in feeds if 1 < len(feeds) <= _MOST_INPUTS)]
    for names in groups:
        changed: dict[tuple[str, str], Feeds] = {}
        for name in names:
            for code, words, array in _misreadings(graph, name, feeds[name]):
                # A flat input would explain any flat output.
                if np.ptp(array) and not np.array_equal(array, feeds[name]):
                    with np.errstate(over="ignore"):
                        changed.setdefault((code, words), {})[name] = np.ascontiguousarray(array, feeds[name].dtype)
        for (code, words), arrays in changed.items():
            yield Mistake(code, f"The device got input {', '.join(map(repr, arrays))} {words}."), feeds | arrays
    for first, second in combinations(list(feeds)[:_MOST_INPUTS], 2):
        if (feeds[first].shape, feeds[first].dtype) == (feeds[second].shape, feeds[second].dtype):
            mistake = Mistake("swapped-inputs", f"The device got the inputs {first!r} and {second!r} swapped.")
            yield mistake, feeds | {first: feeds[second], second: feeds[first]}


def _misreadings(graph: Graph, name: str, given: Array) -> Iterator[tuple[str, str, Array]]:
    if given.dtype.kind not in "iuf" or given.size < 2:
        return
    axis = channel_axis(given.shape)
    has_colours = axis is not None and given.shape[axis] == 3
    if has_colours:
        yield "bgr", "with red and blue swapped: BGR against RGB", np.flip(given, axis)
    if given.ndim > 2:
        yield from (("layout", words, array) for words, array in _other_layouts(given, axis))
    if given.dtype in ("int8", "uint8"):
        yield "input-type", "with the wrong sign: int8 against uint8", (given.view(np.uint8) ^ 128).view(given.dtype)
    if not is_real(given) or not float(np.abs(given).max()) < 1e6:
        return
    given = given.astype(np.float32)
    for words, (gain, bias) in _RESCALINGS.items():
        yield "input-scale", f"at another scale: {words}", given * gain + bias
    if has_colours and axis is not None:
        mean, std = (np.reshape(row, (3,) + (1,) * (given.ndim - 1 - axis)) for row in (_IMAGENET_MEAN, _IMAGENET_STD))
        yield "input-scale", "at another scale: with ImageNet's mean and std applied", (given - mean) / std
        yield "input-scale", "at another scale: without ImageNet's mean and std", given * std + mean
        yield "input-scale", "at another scale: as pixels, without ImageNet's mean and std", (given * std + mean) * 255
    whole = given.astype(np.int64)
    yield "input-type", "as another type: cut to whole numbers", whole
    yield "input-type", "as another type: int8 where uint8 was meant", whole.astype(np.int8)
    yield "input-type", "as another type: uint8 where signed values were meant", whole.astype(np.uint8)


def _other_layouts(given: Array, axis: int | None) -> Iterator[tuple[str, Array]]:
    words = "in another layout: NHWC against NCHW"
    for end, source, place in (("last", 1, -1), ("first", -1, 1)):
        moved = np.moveaxis(given, source, place)
        yield f"{words}, with channels {end}", moved.reshape(given.shape)
        if (source == 1) == (axis == 1):
            yield f"{words}, transposed once too often", np.moveaxis(given.reshape(moved.shape), place, source)
    if axis == 1 and given.shape[1] == 3:
        yield "as BGR and NHWC, against RGB and NCHW", np.moveaxis(given, 1, -1)[..., ::-1].reshape(given.shape)


def _as_fed(graph: Graph, name: str, values: Array, like: Array) -> Array:
    grid = stated_grid(graph, name)
    return grid.quantize(values) if grid and not is_real(like) else values.astype(like.dtype)


def _rescaling(name: str, given: Array, own: Array) -> Mistake | None:
    """Whether each channel is the given one with a gain and a bias."""
    axis = channel_axis(given.shape)
    rows = [array.reshape(1, -1) if axis is None else np.moveaxis(array, axis, 0) for array in (given, own)]
    fits = []
    for pair in zip(*rows):
        x, y = (channel.reshape(-1).astype(np.float64) for channel in pair)
        if x.size < 8 or not x.std() or not y.std() or not np.corrcoef(x, y)[0, 1] > 0.98:
            return None
        fits.append("{:.4g} x {:+.4g}".format(*np.polyfit(x, y, 1)))
    return Mistake("input-scale", f"The device got input {name!r} at another scale: {', '.join(dict.fromkeys(fits))}.")
