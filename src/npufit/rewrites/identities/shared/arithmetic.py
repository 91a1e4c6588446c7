"""Small steps of arithmetic, in the forms that every target takes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import helper

from npufit.graph import Array, Op, Tensor
from npufit.rewrites.builder import Builder, Operand
from npufit.rewrites.registry import require

FLOAT16_TINY = 2.0**-14  # the smallest normal number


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


def cast(g: Builder, x: Tensor, dtype: np.dtype[Any]) -> Tensor:
    return x if x.dtype == dtype else g.op("Cast", x, to=helper.np_dtype_to_tensor_dtype(dtype))


def plus_epsilon(g: Builder, x: Tensor, epsilon: float) -> Tensor:
    """Adds what keeps a divisor from zero. A fused operator holds it in float32, whatever its tensors' type."""
    require(x.dtype.type(epsilon) or not epsilon, f"its epsilon of {epsilon:g} would be 0 in {x.dtype}")
    return g.add(x, epsilon)


def negated(g: Builder, x: Tensor) -> Tensor:
    """x * -1. Forms are built of Mul and Add where they can be, since far more toolchains take those than Neg."""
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


def _is_filled_with(operand: Tensor | Array | float, value: float) -> bool:
    return uniform_value(operand) == value if isinstance(operand, Tensor) else bool(np.all(operand == value))
