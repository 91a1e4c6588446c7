"""Orders of axes. A tensor in `order` is the file's tensor transposed by it."""

from collections.abc import Collection, Sequence
from typing import TypeVar

from npufit.graph.node import Shape

Order = tuple[int, ...]
_Item = TypeVar("_Item")


def as_filed(rank: int) -> Order:
    return tuple(range(rank))


def channels_first(rank: int) -> Order:
    return (0, rank - 1, *range(1, rank - 1)) if rank > 2 else as_filed(rank)


def inverse(order: Order) -> Order:
    return tuple(map(order.index, range(len(order))))


def permuted(items: Sequence[_Item], order: Order) -> tuple[_Item, ...]:
    return tuple(items[axis] for axis in order)


def without(order: Order, axes: Collection[int]) -> Order:
    """The order of what is left when these axes of the file's tensor go."""
    kept = [axis for axis in order if axis not in axes]
    return tuple(map(sorted(kept).index, kept))


def same_memory(shape: Sequence[int | None], first: Order, second: Order) -> bool:
    """Whether two orders differ only in where they put the axes of size 1."""
    return [axis for axis in first if shape[axis] != 1] == [axis for axis in second if shape[axis] != 1]


def after_reshape(shape: Shape, order: Order, new_shape: Shape) -> Order | None:
    """The order that the file's reshaped tensor has if ours is reshaped in place. None if there is none."""
    if 0 in shape:
        return None
    held = [axis for axis in order if shape[axis] != 1]
    runs = []
    for old, new in _groups(shape, new_shape):
        start = held.index(old[0])
        if held[start : start + len(old)] != old:
            return None
        runs.append((start, new))
    moved = iter([axis for _, new in sorted(runs) for axis in new])
    return tuple(axis if size == 1 else next(moved) for axis, size in enumerate(new_shape))


def _groups(first: Shape, second: Shape) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of axes that hold the same elements in both shapes, without the axes of size 1."""
    left, right = ([axis for axis, size in enumerate(shape) if size != 1] for shape in (first, second))
    groups = []
    while left:
        old, new = [left.pop(0)], [right.pop(0)]
        old_size, new_size = first[old[0]], second[new[0]]
        while old_size != new_size:
            if old_size < new_size:
                old.append(left.pop(0))
                old_size *= first[old[-1]]
            else:
                new.append(right.pop(0))
                new_size *= second[new[-1]]
        groups.append((old, new))
    return groups
