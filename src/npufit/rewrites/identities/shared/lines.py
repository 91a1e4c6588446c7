"""A tensor seen as lines along some of its axes, in the 4-D views that importers take."""

import math
from collections.abc import Sequence

import numpy as np

from npufit.graph import Tensor
from npufit.rewrites.builder import Builder
from npufit.rewrites.identities.shared.permuting import permute_into
from npufit.rewrites.registry import require

_LONGEST_SIDE = 4096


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
