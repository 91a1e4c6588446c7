"""Readers of constants, small steps of arithmetic, and guards against the infinities that a model makes on purpose."""

import math
from collections.abc import Sequence

from npufit.graph import Array, Op, Tensor
from npufit.rewrites.bounds import bounds_of, is_sum
from npufit.rewrites.builder import Builder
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


def plus_epsilon(g: Builder, x: Tensor, epsilon: float) -> Tensor:
    """Adds what keeps a divisor from zero. A fused operator holds it in float32, whatever its tensors' type."""
    require(x.dtype.type(epsilon) or not epsilon, f"its epsilon of {epsilon:g} would be 0 in {x.dtype}")
    return g.add(x, epsilon)


def polynomial(g: Builder, x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """A polynomial of x, by Horner's rule. The constant term comes first."""
    result = g.affine(x, coefficients[-1], coefficients[-2])
    for coefficient in coefficients[-3::-1]:
        result = g.affine(result, x, coefficient)
    return result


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
