"""A tensor's axes in another order, by plain Transposes at rank 4 or without one, and 4-D views of its lines."""

import math
from collections.abc import Sequence

import numpy as np

from npufit.graph import Op, Tensor
from npufit.rewrites.builder import Builder
from npufit.rewrites.identities.shared.axes import cut, join, merge_axes, merged_shape, split
from npufit.rewrites.registry import require

_LONGEST_SIDE = 4096


def flipped(g: Builder, x: Tensor) -> Tensor:
    """The last two axes exchanged."""
    return g.transpose(x, (*range(x.rank - 2), x.rank - 1, x.rank - 2))


def is_flip(op: Op) -> bool:
    """Whether it is a Transpose that exchanges the last two axes."""
    rank = op.output.rank
    return op.type == "Transpose" and op.attrs["perm"] == (*range(rank - 2), rank - 1, rank - 2)


def permute(g: Builder, x: Tensor, perm: Sequence[int]) -> Tensor:
    """Permutes by Transposes at rank 4 that leave the first axis alone. Mostly one is enough."""
    order = [axis for axis in perm if x.shape[axis] != 1]
    groups = merge_axes(x.shape, lambda left, right: order.index(right) == order.index(left) + 1)
    spare = 4 - len(groups)
    merged = sorted(range(len(groups)), key=lambda at: order.index(groups[at][0]))
    if spare < 0 or (spare == 0 and merged[0] != 0):
        return permute_by_blocks(g, x, perm)
    result = g.transpose(g.reshape(x, merged_shape(x.shape, groups)), [*range(spare), *(spare + at for at in merged)])
    return g.reshape(result, [x.shape[axis] for axis in perm])


def permute_by_blocks(g: Builder, x: Tensor, perm: Sequence[int], *, by_slices: bool = False) -> Tensor:
    """Permutes by moving one block of axes at a time to the end, by a Transpose at rank 4 or by Splits and Concats."""
    shape, rotate = x.shape, _rotate_by_slices if by_slices else _rotate_by_transpose
    order, wanted = ([axis for axis in axes if shape[axis] != 1] for axes in (range(x.rank), perm))
    x = g.reshape(x, [shape[axis] for axis in order])
    done = next((at for at in range(1, len(wanted)) if wanted[at] < wanted[at - 1]), len(wanted))
    while done < len(wanted):
        first, count = order.index(wanted[done]), 1
        while done + count < len(wanted) and order[first + count : first + count + 1] == [wanted[done + count]]:
            count += 1
        order = order[:first] + order[first + count :] + order[first : first + count]
        x = g.reshape(rotate(g, x, first, first + count), [shape[axis] for axis in order])
        done += count
    return g.reshape(x, [shape[axis] for axis in perm])


def _rotate_by_transpose(g: Builder, x: Tensor, first: int, end: int) -> Tensor:
    """Moves the axes from `first` up to `end` behind all the others."""
    groups = merge_axes(x.shape, lambda _, right: right not in (first, end))
    spare = 4 - len(groups)
    merged = sorted(range(len(groups)), key=lambda at: first <= groups[at][0] < end)
    return g.transpose(g.reshape(x, merged_shape(x.shape, groups)), [*range(spare), *(spare + at for at in merged)])


def _rotate_by_slices(g: Builder, x: Tensor, first: int, end: int) -> Tensor:
    """[outer, rows, columns] to [outer, columns, rows]. The shorter side is dealt out, a factor at a time."""
    outer, rows, columns = (math.prod(part) for part in (x.shape[:first], x.shape[first:end], x.shape[end:]))
    dealt, other = (1, 2) if rows <= columns else (2, 1)
    length = min(rows, columns)
    x = g.reshape(x, (outer, rows, columns))
    factors = _small_factors(length, g.parameters.max_parts)
    if math.prod(factors) > length:
        # Copies of its own values fill it up to a length that has small factors.
        x = join(g, [x, cut(g, x, dealt, 0, math.prod(factors) - length)], dealt)
    swapped = (outer, x.shape[2], x.shape[1])
    for factor in factors:
        view = (1, outer, factor, -1) if dealt == 1 else (1, outer, -1, factor)
        parts = split(g, g.reshape(x, view), dealt + 1, factor)
        line = (1, outer, -1, 1) if dealt == 1 else (1, outer, 1, -1)
        x = join(g, [g.reshape(part, line) for part in parts], other + 1)
    return cut(g, g.reshape(x, swapped), other, 0, length)


def _small_factors(length: int, largest: int) -> list[int]:
    """Factors up to `largest`, of `length` or else of the next number that has only such."""
    while True:
        factors, rest = [], length
        for factor in range(min(largest, length), 1, -1):
            while rest % factor == 0:
                factors.append(factor)
                rest //= factor
        if rest == 1:
            return factors
        length += 1


def permute_into(g: Builder, x: Tensor, perm: Sequence[int], shape: Sequence[int]) -> Tensor:
    """Transpose and then Reshape, with the Transpose at the lowest rank and behind a batch of 1."""
    long_axes = [axis for axis in range(x.rank) if x.shape[axis] > 1]
    runs: list[list[int]] = []
    for place in (long_axes.index(axis) for axis in perm if axis in long_axes):
        if runs and runs[-1][-1] + 1 == place:
            runs[-1].append(place)
        else:
            runs.append([place])
    if len(runs) <= 1:
        return g.reshape(x, shape)
    if x.rank == 4 and perm[0] == 0 and x.shape[0] == 1:
        return g.reshape(g.transpose(x, perm), shape)
    stored, lead = sorted(runs), max(0, 4 - len(runs))
    merged = g.reshape(x, [1] * lead + [math.prod(x.shape[long_axes[place]] for place in run) for run in stored])
    return g.reshape(g.transpose(merged, [*range(lead), *(lead + stored.index(run) for run in runs)]), shape)


def plane(size: int) -> tuple[int, int]:
    """A height and width for `size` values: one row while that is short, since importers limit each dimension."""
    if size <= _LONGEST_SIDE:
        return 1, size
    return near_root(size), size // near_root(size)


def near_root(number: int) -> int:
    """Its largest divisor up to its square root."""
    return next(divisor for divisor in range(math.isqrt(number), 0, -1) if number % divisor == 0)


class Lines:
    """A tensor seen as lines that run along some of its axes, for operators that treat each line alone."""

    def __init__(self, g: Builder, x: Tensor, axes: Sequence[int]) -> None:
        require(x.size and all(axis < x.rank for axis in axes), "the tensor is empty, or has no such axis")
        self.g, self.x, self.axes = g, x, sorted(axes)
        self.others = [axis for axis in range(x.rank) if axis not in axes]
        self.length = math.prod(x.shape[axis] for axis in axes)
        self.count = x.size // self.length
        self._order = list(range(x.rank))

    def along_width(self) -> Tensor:
        """[1, C, H, length]"""
        return self.arranged([*self.others, *self.axes], (1, *self._plane(), self.length))

    def along_channels(self) -> Tensor:
        """[1, length, H, W]"""
        return self.arranged([*self.axes, *self.others], (1, self.length, *self._plane()))

    def along_height(self) -> Tensor:
        """[1, C, length, W], which moves no data when the axes are neighbours."""
        first = next((axis for axis in self.axes if self.x.shape[axis] > 1), self.x.rank)
        before, after = [axis for axis in self.others if axis < first], [axis for axis in self.others if axis > first]
        outer = math.prod(self.x.shape[axis] for axis in before)
        return self.arranged([*before, *self.axes, *after], (1, outer, self.length, self.count // outer))

    def as_planes(self) -> Tensor:
        """[1, count, H, W], with one line in each plane."""
        sides = [self.x.shape[axis] for axis in self.axes if self.x.shape[axis] > 1]
        height, width = sides if len(sides) == 2 else plane(self.length)
        return self.arranged([*self.others, *self.axes], (1, self.count, height, width))

    def as_matrix(self) -> Tensor:
        """[count, length]"""
        return self.arranged([*self.others, *self.axes], (self.count, self.length))

    def arranged(self, order: list[int], shape: Sequence[int]) -> Tensor:
        self._order = order
        return permute_into(self.g, self.x, order, shape)

    def restored(self, y: Tensor) -> Tensor:
        """A result in the arrangement last asked for, back in the tensor's own."""
        spread = self.g.reshape(y, [self.x.shape[axis] for axis in self._order])
        return permute_into(self.g, spread, np.argsort(self._order).tolist(), self.x.shape)

    def _plane(self) -> tuple[int, int]:
        sides = [self.x.shape[axis] for axis in self.others if self.x.shape[axis] > 1]
        return (sides[0], sides[1]) if len(sides) == 2 else plane(self.count)
