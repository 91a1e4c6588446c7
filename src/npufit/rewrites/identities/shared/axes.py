"""Cutting, joining and picking along one axis, from the plainest operators: Reshape, and Slice and Concat at rank 4.

A tensor of higher rank may be passed in. It is only a view, since the builder collapses Reshapes in a row.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from npufit.graph import Array, Shape, Tensor
from npufit.rewrites.builder import MAX_NEW_NODES, Builder
from npufit.rewrites.registry import require

MAX_SLICES = 512
_FEW_SLICES = 3
_LONGEST_PERIOD = 64
# Does something along one axis of a tensor, as indices or a matrix describe it.
AlongAxis = Callable[[Builder, Tensor, int, Array], Tensor]


def with_length(shape: Shape, axis: int, *lengths: int) -> Shape:
    return (*shape[:axis], *lengths, *shape[axis + 1 :])


def merge_axes(shape: Shape, can_merge: Callable[[int, int], bool], kept: Sequence[int] = ()) -> list[list[int]]:
    """Neighbouring axes in three groups, or as few as `can_merge` allows. Unit axes go, unless they are `kept`."""
    groups = [[axis] for axis, size in enumerate(shape) if size != 1 or axis in kept]
    while len(groups) > 3:
        pairs = [at for at in range(len(groups) - 1) if can_merge(groups[at][-1], groups[at + 1][0])]
        if not pairs:
            break
        # The shortest first, because importers limit the length of an axis.
        at = min(pairs, key=lambda at: math.prod(shape[axis] for axis in groups[at] + groups[at + 1]))
        groups[at : at + 2] = [groups[at] + groups[at + 1]]
    return groups


def merged_shape(shape: Shape, groups: Sequence[Sequence[int]]) -> Shape:
    """One length for each group, after as many 1s as make it rank 4."""
    return (1,) * (4 - len(groups)) + tuple(math.prod(shape[axis] for axis in group) for group in groups)


def image_view(shape: Shape, axis: int) -> tuple[Shape, int]:
    """The same memory at rank 4 with a batch of 1, and where `axis` is then."""
    if len(shape) == 4 and shape[0] == 1 and axis:
        return shape, axis
    groups = merge_axes(shape, lambda left, right: axis not in (left, right), kept=[axis])
    return merged_shape(shape, groups), 4 - len(groups) + groups.index([axis])


def _plain_view(g: Builder, x: Tensor, axis: int, shape: Shape | None = None) -> tuple[Shape, int]:
    """Like `image_view` of `shape` or of x's own, but a lower rank stays where that spares a Reshape."""
    shape = shape or x.shape
    earlier = g.draft.producers.get(x.name) if x.graph is g.draft else None
    is_reshaped = earlier is not None and earlier.op == "Reshape"
    stays = axis and len(shape) < 4 and (shape[0] == 1 or not is_reshaped)
    return (shape, axis) if stays else image_view(shape, axis)


def cut(g: Builder, x: Tensor, axis: int, start: int, end: int) -> Tensor:
    view, at = _plain_view(g, x, axis)
    return g.reshape(g.slice(g.reshape(x, view), at, start, end), with_length(x.shape, axis, end - start))


def split(g: Builder, x: Tensor, axis: int, count: int) -> list[Tensor]:
    """`count` equal parts."""
    require(count <= MAX_SLICES, f"it would take more than {MAX_SLICES} Slices")
    if count == 1:
        return [x]
    (view, at), length = _plain_view(g, x, axis), x.shape[axis] // count
    whole = g.reshape(x, view)
    if count <= g.parameters.max_parts:
        parts = g.multi("Split", count, whole, axis=at, split=[length] * count)
    else:
        parts = [g.slice(whole, at, index * length, (index + 1) * length) for index in range(count)]
    return [g.reshape(part, with_length(x.shape, axis, length)) for part in parts]


def join(g: Builder, parts: Sequence[Tensor], axis: int, fan_in: int | None = None) -> Tensor:
    parts = [part for part in parts if part.shape[axis]]
    if len(parts) == 1:
        return parts[0]
    shape = with_length(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    view, at = _plain_view(g, next((one for one in parts if not one.is_constant), parts[0]), axis, shape)
    pieces = [
        _doubled(g, g.reshape(part, with_length(view, at, part.shape[axis])), at, len(list(copies)))
        for part, copies in itertools.groupby(parts)
    ]
    return g.reshape(g.concat(pieces, at, fan_in), shape)


def repeat(g: Builder, x: Tensor, axis: int, times: int) -> Tensor:
    return join(g, [x] * times, axis)


def _doubled(g: Builder, x: Tensor, axis: int, times: int) -> Tensor:
    """`times` copies, by doubling, so that no Concat has more than two inputs."""
    result = x
    for bit in f"{times:b}"[1:]:
        result = g.concat([result, result], axis)
        if bit == "1":
            result = g.concat([result, x], axis)
    return result


def interleave(g: Builder, parts: Sequence[Tensor], axis: int) -> Tensor:
    """result[i * len(parts) + j] = parts[j][i]"""
    shape, length = parts[0].shape, parts[0].shape[axis]
    columns = {part: g.reshape(part, with_length(shape, axis, length, 1)) for part in dict.fromkeys(parts)}
    joined = join(g, [columns[part] for part in parts], axis + 1)
    return g.reshape(joined, with_length(shape, axis, length * len(parts)))


def pad(g: Builder, x: Tensor, axis: int, before: int, after: int, value: float = 0) -> Tensor:
    """Constant padding by a Concat. A negative amount crops."""
    start, end = max(-before, 0), x.shape[axis] - max(-after, 0)
    require(start < end, "nothing of its input is left")
    sides = (np.full(with_length(x.shape, axis, max(amount, 0)), value, x.dtype) for amount in (before, after))
    head, tail = map(g.constant, sides)
    return join(g, [head, cut(g, x, axis, start, end), tail], axis)


def take_by_runs(g: Builder, x: Tensor, axis: int, indices: Array) -> Tensor:
    """x[indices], with one Slice for each run of consecutive indices."""
    too_many = f"it would take more than {MAX_SLICES} Slices"
    require(_count_runs(indices) <= MAX_NEW_NODES, too_many)  # before a long list is made of them
    runs = _runs(indices)
    require(len(set(runs)) <= MAX_SLICES, too_many)
    view, at = _plain_view(g, x, axis)
    whole = g.reshape(x, view)
    slices = {run: g.slice(whole, at, *run) for run in dict.fromkeys(runs)}
    return g.reshape(join(g, [slices[run] for run in runs], at), with_length(x.shape, axis, len(indices)))


def take(g: Builder, x: Tensor, axis: int, wanted: Array | Sequence[int]) -> Tensor:
    """x[wanted]. Where the indices repeat a pattern, Reshapes keep the Slices few at any length."""
    indices = np.asarray(wanted, np.int64)
    require(indices.size, "its result is empty")
    if len(indices) > g.parameters.max_parts and (np.diff(indices) < 0).all():
        return _flipped(g, take(g, x, axis, indices[::-1]), axis)
    pattern = _periodic_stretch(indices)
    if pattern is None:
        return take_by_runs(g, x, axis, indices)
    first, period, count, step = pattern
    starts = indices[first : first + period].tolist()
    phases = {start: _strided(g, x, axis, start, count, step) for start in dict.fromkeys(starts)}
    head, tail = indices[:first], indices[first + period * count :]
    parts = [take_by_runs(g, x, axis, head)] if first else []
    parts.append(interleave(g, [phases[start] for start in starts], axis))
    return join(g, parts + ([take_by_runs(g, x, axis, tail)] if tail.size else []), axis)


def _runs(indices: Array) -> list[tuple[int, int]]:
    breaks = np.flatnonzero(np.diff(indices) != 1)
    return list(zip(indices[np.append(0, breaks + 1)].tolist(), (indices[np.append(breaks, -1)] + 1).tolist()))


def _count_runs(indices: Array) -> int:
    return int(np.count_nonzero(np.diff(indices) != 1)) + bool(indices.size)


def _periodic_stretch(indices: Array) -> tuple[int, int, int, int] | None:
    """(first, period, count, step): from `first` on, `count` periods each lie `step` beyond the one before.

    The stretch is sought around the middle, since padding and clamping disturb the ends. None when it saves nothing.
    """
    best, fewest = None, _count_runs(indices) - _FEW_SLICES
    # A long list that is not periodic even near its middle is not worth a pass for each period.
    reach = 2 * _LONGEST_PERIOD
    sample = indices[len(indices) // 2 - reach :][: 2 * reach] if len(indices) > 16 * reach else indices[:0]
    for period in range(1, min(_LONGEST_PERIOD, len(indices) // 2) + 1):
        if period >= fewest:
            break
        if sample.size and np.ptp(sample[period:] - sample[:-period]):
            continue
        steps = indices[period:] - indices[:-period]
        middle = len(steps) // 2
        breaks = np.flatnonzero(steps != steps[middle])
        first = int(breaks[breaks < middle].max(initial=-1)) + 1
        count = (int(breaks[breaks > middle].min(initial=len(steps))) + period - first) // period
        slices = period + _count_runs(indices[:first]) + _count_runs(indices[first + period * count :])
        if steps[middle] > 0 and count > 1 and slices < fewest:
            best, fewest = (first, period, count, int(steps[middle])), slices
    return best


def _strided(g: Builder, x: Tensor, axis: int, start: int, count: int, step: int) -> Tensor:
    """One column of the axis folded into rows of `step` values."""
    if step == 1 or count == 1:
        return cut(g, x, axis, start, start + count)
    if count * step > x.shape[axis]:
        last = start + (count - 1) * step
        return join(g, [_strided(g, x, axis, start, count - 1, step), cut(g, x, axis, last, last + 1)], axis)
    begin = min(start, x.shape[axis] - count * step)
    rows = g.reshape(cut(g, x, axis, begin, begin + count * step), with_length(x.shape, axis, count, step))
    return g.reshape(cut(g, rows, axis + 1, start - begin, start - begin + 1), with_length(x.shape, axis, count))


def _flipped(g: Builder, x: Tensor, axis: int) -> Tensor:
    """Reverse the rows and the columns of the axis folded into a square, which takes about 2 sqrt(n) Slices."""
    length = x.shape[axis]
    side = math.isqrt(length)
    square = g.reshape(cut(g, x, axis, 0, length - length % side), with_length(x.shape, axis, length // side, side))
    for at in (axis, axis + 1):
        square = join(g, split(g, square, at, square.shape[at])[::-1], at)
    rest = [cut(g, x, axis, index, index + 1) for index in range(length - 1, length - length % side - 1, -1)]
    return join(g, [*rest, g.reshape(square, with_length(x.shape, axis, -1))], axis)


def gather(g: Builder, x: Tensor, axis: int, indices: Array | Sequence[int]) -> Tensor:
    """x[indices] by a Gather, or nothing where that would change nothing."""
    if np.array_equal(indices, np.arange(x.shape[axis])):
        return x
    return g.op("Gather", x, np.asarray(indices, np.int64), axis=axis)


def along_axes(g: Builder, x: Tensor, by_axis: Iterable[tuple[int, Array]], apply: AlongAxis) -> Tensor:
    for axis, description in by_axis:
        x = apply(g, x, axis, description)
    return x


def take_by_maxpool(g: Builder, x: Tensor, kept: Mapping[int, range]) -> Tensor:
    """What is `kept` of each axis of an image: Slices, then a 1x1 MaxPool that takes the steps over the plane."""
    strides = [kept[axis].step if axis in kept else 1 for axis in (2, 3)]
    for axis, indices in kept.items():
        x = g.slice(x, axis, indices.start, min(indices[-1] + indices.step, x.shape[axis]))
    return g.op("MaxPool", x, kernel_shape=(1, 1), strides=strides, pads=(0, 0, 0, 0)) if max(strides) > 1 else x


def pieces(g: Builder, x: Tensor, axis: int, count: int) -> list[Tensor]:
    """`count` equal parts along an axis, by a tree of Splits."""
    size = x.shape[axis] // count
    parts = [x]
    while len(parts) < count:
        parts = [smaller for part in parts for smaller in _split(g, part, axis, size)]
    return parts


def _split(g: Builder, x: Tensor, axis: int, size: int) -> list[Tensor]:
    count = x.shape[axis] // size
    if count == 1:
        return [x]
    each = 1
    while each * g.parameters.max_parts < count:
        each *= g.parameters.max_parts
    sizes = [min(each, count - start) * size for start in range(0, count, each)]
    return g.multi("Split", len(sizes), x, axis=axis, split=sizes)
