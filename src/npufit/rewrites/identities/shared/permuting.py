"""Axes in another order, by the few forms of Transpose that importers take, or without one."""

import math
from collections.abc import Callable, Sequence

from npufit.graph import Op, Tensor
from npufit.rewrites.builder import Builder
from npufit.rewrites.identities.shared.axes import cut, join, merge_axes, merged_shape, split


def flipped(g: Builder, x: Tensor) -> Tensor:
    """The last two axes exchanged."""
    return g.transpose(x, (*range(x.rank - 2), x.rank - 1, x.rank - 2))


def is_flip(op: Op) -> bool:
    """Whether it is a Transpose that exchanges the last two axes."""
    rank = op.output.rank
    return op.type == "Transpose" and op.attrs["perm"] == (*range(rank - 2), rank - 1, rank - 2)


def permute(g: Builder, x: Tensor, perm: Sequence[int]) -> Tensor:
    """By Transposes at rank 4 that leave the first axis alone. Mostly one is enough."""
    order = [axis for axis in perm if x.shape[axis] != 1]
    groups = merge_axes(x.shape, lambda left, right: order.index(right) == order.index(left) + 1)
    spare = 4 - len(groups)
    merged = sorted(range(len(groups)), key=lambda at: order.index(groups[at][0]))
    if spare < 0 or (spare == 0 and merged[0] != 0):
        return permute_by_blocks(g, x, perm)
    result = g.transpose(g.reshape(x, merged_shape(x.shape, groups)), [*range(spare), *(spare + at for at in merged)])
    return g.reshape(result, [x.shape[axis] for axis in perm])


def permute_by_blocks(g: Builder, x: Tensor, perm: Sequence[int]) -> Tensor:
    """By Transposes at rank 4, each of which moves one block of axes to the end."""
    return _by_rotations(g, x, perm, _rotate_by_transpose)


def permute_by_slices(g: Builder, x: Tensor, perm: Sequence[int]) -> Tensor:
    return _by_rotations(g, x, perm, _rotate_by_slices)


def _by_rotations(
    g: Builder, x: Tensor, perm: Sequence[int], rotate: Callable[[Builder, Tensor, int, int], Tensor]
) -> Tensor:
    """`rotate` moves the axes from `first` up to `end` behind all the others."""
    shape = x.shape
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
