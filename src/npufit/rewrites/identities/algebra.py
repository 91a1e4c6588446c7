"""Small pieces that the arithmetic identities share."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import helper

from npufit.graph import Array, Op, Tensor
from npufit.rewrites.builder import Builder, Operand
from npufit.rewrites.identities.axes import MAX_PARTS
from npufit.rewrites.registry import Declined, require

FLOAT16_MAX = 65504.0
FLOAT16_TINY = 2.0**-14  # the smallest normal number
_LONGEST_SIDE = 4096
# These make infinities or NaN of ordinary inputs, which is often just what a Where or a Clip is there to hide.
_MAY_OVERFLOW = frozenset(
    {"Div", "Reciprocal", "Log", "Sqrt", "Pow", "Exp", "Asin", "Acos", "Acosh", "Atanh", "Mod", "Tan", "Sinh", "Cosh"}
)
_WEIGHTED_SUMS = frozenset({"Conv", "Gemm", "MatMul"})  # no working model sends an infinity through one
_SATURATING = frozenset({"Softmax", "Sigmoid", "HardSigmoid", "Tanh", "Erf", "Exp"})
_MAX_LOOKED_AT = 24


def real_input(op: Op) -> Tensor:
    require(op.inputs[0].is_float, "it works on integers")
    return op.inputs[0]


def uniform_value(tensor: Tensor | None) -> float | None:
    """The one value that fills a constant. None if there is none, or if it is an integer that no float holds."""
    if tensor is None or not tensor.is_constant or not tensor.size:
        return None
    values = tensor.value.reshape(-1)
    first = values[0].item()
    return float(first) if (values == first).all() and float(first) == first else None


def compacted(values: Array) -> Array:
    """With length 1 on each axis along which nothing varies. Exporters often store a repeated value at full size."""
    for axis in range(values.ndim):
        first = values.take([0], axis)
        values = first if (values == first).all() else values
    return values


def require_finite(tensors: Sequence[Tensor]) -> None:
    """For forms that compute with a value which the operator is there to drop: infinity times 0 is NaN."""
    if reason := why_unbounded(tensors):
        raise Declined(reason)


def why_unbounded(tensors: Sequence[Tensor]) -> str | None:
    """What shortly before these tensors may make a value huge, infinite or NaN."""
    for tensor in _shortly_before(tensors, _WEIGHTED_SUMS):
        if holds_huge_constant(tensor):
            return "it involves a constant that is infinite in fp16"
        if (op := tensor.producer) and op.type in _MAY_OVERFLOW:
            is_harmless = op.type in ("Div", "Pow") and (uniform_value(op.inputs[1]) or 0) >= 1
            if not is_harmless:
                return f"the {op.type} before it may give values that are not finite"
    return None


def require_unmasked(x: Tensor) -> None:
    """For forms that would turn an infinity into NaN. Models make them on purpose, as the -inf of a mask."""
    earlier = () if x.is_quantized else _shortly_before([x], _WEIGHTED_SUMS | _SATURATING)
    require(not any(map(holds_huge_constant, earlier)), "its input may hold a mask's value, which is infinite in fp16")


def holds_huge_constant(tensor: Tensor) -> bool:
    """Whether it is a constant beyond fp16's range, or is padded with one."""
    if tensor.is_constant:
        values = tensor.value if tensor.is_float else np.zeros(0)
        return not max(values.max(initial=0), -values.min(initial=0)) <= FLOAT16_MAX
    op = tensor.producer
    return op is not None and op.type == "Pad" and abs(op.attrs.get("value", 0)) > FLOAT16_MAX


def _shortly_before(tensors: Sequence[Tensor], stops: frozenset[str]) -> list[Tensor]:
    """The tensors, and the nearest of those that they are computed from, back to operators of the types `stops`."""
    found = list(tensors)
    for tensor in found:
        if (op := tensor.producer) and op.type not in stops and len(found) < _MAX_LOOKED_AT:
            found += op.inputs
    return found


def cast(g: Builder, x: Tensor, dtype: np.dtype[Any]) -> Tensor:
    return x if x.dtype == dtype else g.op("Cast", x, to=helper.np_dtype_to_tensor_dtype(dtype))


def plus_epsilon(g: Builder, x: Tensor, epsilon: float) -> Tensor:
    """Adds what keeps a divisor from zero. A fused operator holds it in float32, whatever its tensors' type."""
    require(x.dtype.type(epsilon) or not epsilon, f"its epsilon of {epsilon:g} would be 0 in {x.dtype}")
    return g.add(x, epsilon)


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
    return near_root(size), size // near_root(size)


def near_root(number: int) -> int:
    """Its largest divisor up to its square root."""
    return next(divisor for divisor in range(math.isqrt(number), 0, -1) if number % divisor == 0)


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
    while each * MAX_PARTS < count:
        each *= MAX_PARTS
    sizes = [min(each, count - start) * size for start in range(0, count, each)]
    return g.multi("Split", len(sizes), x, axis=axis, split=sizes)


def _is_filled_with(operand: Tensor | Array | float, value: float) -> bool:
    return uniform_value(operand) == value if isinstance(operand, Tensor) else bool(np.all(operand == value))
