"""Small steps of arithmetic in plain forms, and guards against the infinities that a model makes on purpose."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import helper

from npufit.graph import Array, Op, Tensor
from npufit.rewrites.bounds import bounds_of, is_sum
from npufit.rewrites.builder import Builder, Operand
from npufit.rewrites.registry import require

FLOAT16_TINY = 2.0**-14  # the smallest normal number
# These make infinities or NaN of ordinary inputs, which is often just what a Where is there to hide.
_MAY_OVERFLOW = frozenset(
    {"Div", "Reciprocal", "Log", "Sqrt", "Pow", "Exp", "Asin", "Acos", "Acosh", "Atanh", "Mod", "Tan", "Sinh", "Cosh"}
)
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
    """Cuts each axis along which nothing varies to length 1. Exporters often store a repeated value at full size."""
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
    """A polynomial of x, by Horner's rule. The constant term comes first."""
    result = affine(g, x, coefficients[-1], coefficients[-2])
    for coefficient in coefficients[-3::-1]:
        result = affine(g, result, x, coefficient)
    return result


def stretched(g: Builder, x: Tensor, shape: Sequence[int]) -> Tensor:
    """`x` broadcast to `shape`."""
    return g.reshape(x, shape) if x.size == math.prod(shape) else g.op("Expand", x, shape=shape)


def _is_filled_with(operand: Tensor | Array | float, value: float) -> bool:
    return uniform_value(operand) == value if isinstance(operand, Tensor) else bool(np.all(operand == value))


def require_unmasked(*tensors: Tensor) -> None:
    """Declines if a mask flows into a tensor. Call it in forms that multiply by 0, or take a value from itself."""
    is_masked = any(bounds_of(tensor).has_mask for tensor in tensors)
    require(not is_masked, "its input may hold a mask's value, which is infinite in fp16")


def require_finite(*tensors: Tensor) -> None:
    """Declines if a tensor may hold an infinity or NaN, even where the samples show none.

    Call it in forms that compute with a value which the operator is there to drop: infinity times 0 is NaN.
    """
    require_unmasked(*tensors)
    pending = list(tensors)
    for tensor in pending:
        op, reach = tensor.producer, bounds_of(tensor)
        if op and (reach.has_nan or reach.peak == math.inf) and not is_sum(op) and len(pending) < _MAX_LOOKED_AT:
            is_harmless = op.type in ("Div", "Pow") and bounds_of(op.inputs[1]).low >= 1
            require(
                is_harmless or op.type not in _MAY_OVERFLOW,
                f"the {op.type} before it may give values that are not finite",
            )
            pending += op.inputs
