"""Small pieces that the arithmetic identities share."""

import math
from collections.abc import Sequence

import numpy as np

from npufit.graph import Array, Op, Tensor
from npufit.rewrites.builder import Builder, Operand
from npufit.rewrites.registry import require

FLOAT16_MAX = 65504.0
MAX_SPLIT_OUTPUTS = 16  # a TIDL layer has room for no more
_LONGEST_SIDE = 4096
# These make infinities or NaN of ordinary inputs, which is often just what a Where is there to hide.
_PARTIAL = frozenset({"Div", "Reciprocal", "Log", "Sqrt", "Pow", "Exp", "Asin", "Acos", "Acosh", "Atanh", "Mod"})
_SAFE_AGAIN = frozenset({"Conv", "Gemm", "MatMul"})
_MAX_LOOKED_AT = 24


def real_input(op: Op) -> Tensor:
    require(op.inputs[0].is_float, "it works on integers")
    return op.inputs[0]


def uniform_value(tensor: Tensor | None) -> float | None:
    """The one value that fills a constant, or None."""
    if tensor is None or not tensor.is_constant or not tensor.size:
        return None
    values = tensor.value.reshape(-1)
    return float(values[0]) if (values == values[0]).all() else None


def require_finite(tensors: list[Tensor]) -> None:
    """For forms that compute with a value which the operator would ignore: infinity times 0 is NaN."""
    queue = list(tensors)
    for tensor in queue:
        if tensor.is_constant:
            is_huge = tensor.is_float and not (np.abs(tensor.value) <= FLOAT16_MAX).all()
            require(not is_huge, "it involves a constant that is infinite in fp16")
        elif (op := tensor.producer) and op.type not in _SAFE_AGAIN and len(queue) < _MAX_LOOKED_AT:
            is_harmless = op.type in ("Div", "Pow") and (uniform_value(op.inputs[1]) or 0) >= 1
            require(
                op.type not in _PARTIAL or is_harmless, f"the {op.type} before it may give values that are not finite"
            )
            queue += op.inputs


def negated(g: Builder, x: Tensor) -> Tensor:
    """By a Mul, since the STM32N6 gets Neg wrong and older TIDL releases lack it."""
    require(x.dtype.kind in "fi", "unsigned integers have no -1")
    return g.mul(x, -1)


def minus(g: Builder, a: Operand, b: Tensor) -> Tensor:
    """a - b by Mul and Add, which every target takes."""
    return g.add(a, negated(g, b)) if isinstance(a, Tensor) else g.add(negated(g, b), a)


def affine(g: Builder, x: Tensor, gain: Operand = None, offset: Operand = None) -> Tensor:
    """x * gain + offset, leaving out a gain of 1 and an offset of 0."""
    if gain is not None and not _is_filled_with(gain, 1):
        x = g.mul(x, gain)
    if offset is not None and not _is_filled_with(offset, 0):
        x = g.add(x, offset)
    return x


def polynomial(g: Builder, x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """By Horner's rule. The constant term comes first."""
    result = affine(g, x, coefficients[-1], coefficients[-2])
    for coefficient in coefficients[-3::-1]:
        result = affine(g, result, x, coefficient)
    return result


def stretched(g: Builder, x: Tensor, shape: Sequence[int]) -> Tensor:
    """`x` broadcast to `shape`."""
    return g.reshape(x, shape) if x.size == math.prod(shape) else g.op("Expand", x, shape=shape)


def pieces(g: Builder, x: Tensor, axis: int, count: int) -> list[Tensor]:
    """`count` equal parts along an axis, by a tree of Splits."""
    size = x.shape[axis] // count
    parts = [x]
    while len(parts) < count:
        parts = [smaller for part in parts for smaller in _split(g, part, axis, size)]
    return parts


def plane(size: int) -> tuple[int, int]:
    """A height and width for `size` values: one row while that is short, since importers limit each dimension."""
    if size <= _LONGEST_SIDE:
        return 1, size
    height = next(divisor for divisor in range(math.isqrt(size), 0, -1) if size % divisor == 0)
    return height, size // height


def permuted(g: Builder, x: Tensor, perm: Sequence[int], shape: Sequence[int]) -> Tensor:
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
        return permuted(self.g, self.x, order, shape)

    def restored(self, y: Tensor) -> Tensor:
        """A result in the arrangement last asked for, back in the tensor's own."""
        spread = self.g.reshape(y, [self.x.shape[axis] for axis in self._order])
        return permuted(self.g, spread, np.argsort(self._order).tolist(), self.x.shape)

    def _plane(self) -> tuple[int, int]:
        sides = [self.x.shape[axis] for axis in self.others if self.x.shape[axis] > 1]
        return (sides[0], sides[1]) if len(sides) == 2 else plane(self.count)


def _split(g: Builder, x: Tensor, axis: int, size: int) -> list[Tensor]:
    count = x.shape[axis] // size
    if count == 1:
        return [x]
    each = 1
    while each * MAX_SPLIT_OUTPUTS < count:
        each *= MAX_SPLIT_OUTPUTS
    sizes = [min(each, count - start) * size for start in range(0, count, each)]
    return g.multi("Split", len(sizes), x, axis=axis, split=sizes)


def _is_filled_with(operand: Tensor | Array | float, value: float) -> bool:
    return uniform_value(operand) == value if isinstance(operand, Tensor) else bool(np.all(operand == value))
