"""Powers, exponentials and trigonometry in terms of one another."""

import math

import numpy as np

from npufit.graph import Op, Tensor
from npufit.rewrites.builder import Builder
from npufit.rewrites.identities.shared.arithmetic import polynomial, real_input, uniform_value
from npufit.rewrites.registry import Grade, found, require, rewrite

_HIGHEST_POWER = 16
_EXP_RANGE = (-104.0, 89.0)  # outside it, float32 has only 0 and infinity


@rewrite("Pow", grade=Grade.ROUNDING)
def pow_to_products(op: Op, g: Builder) -> Tensor:
    """Pow(x, 3) = x * x * x, Pow(x, -0.5) = Reciprocal(Sqrt(x)), and so on for whole, half and quarter exponents"""
    x, exponent = real_input(op), found(uniform_value(op.inputs[1]), "its exponent is not a single constant")
    require(x.shape == op.output.shape, "its base is broadcast")
    size = abs(exponent)
    require(0 < size <= _HIGHEST_POWER and (4 * size).is_integer(), f"its exponent {exponent:g} has no such form")
    while not size.is_integer():
        x, size = g.op("Sqrt", x), 2 * size
    result = x
    for bit in f"{int(size):b}"[1:]:
        result = g.mul(result, result)
        result = g.mul(result, x) if bit == "1" else result
    return g.op("Reciprocal", result) if exponent < 0 else result


@rewrite("Pow", "Sqrt", grade=Grade.ROUNDING)
def pow_to_exp(op: Op, g: Builder) -> Tensor:
    """Pow(x, y) = Exp(y * Log(x)), for a positive constant x or a constant y that is not whole"""
    base = real_input(op)
    exponent = op.input(1) or g.constant(0.5, base.dtype)
    require(exponent.dtype == base.dtype, "its exponent has another type")
    is_safe = (base.value > 0).all() if base.is_constant else exponent.is_constant and (exponent.value % 1).all()
    require(is_safe, "its base may be negative or zero")
    logarithm = g.op("Log", base)
    return g.op("Exp", g.mul(exponent, logarithm) if base.is_constant else g.mul(logarithm, exponent))


@rewrite("Pow", grade=Grade.ROUNDING)
def pow_by_signs(op: Op, g: Builder) -> Tensor:
    """Pow(x, n) = Exp(n * Log(|x|)), times Sign(x) for an odd n"""
    x, exponent = real_input(op), found(uniform_value(op.inputs[1]), "its exponent is not a single constant")
    require(exponent > 0 and exponent.is_integer() and x.shape == op.output.shape, "its exponent is not a count")
    size = g.op("Exp", g.mul(g.op("Log", g.op("Abs", x)), exponent))
    return g.mul(size, g.op("Sign", x)) if exponent % 2 else size


@rewrite("Sqrt", "Exp", "Mul", grade=Grade.ROUNDING)
def function_to_pow(op: Op, g: Builder) -> Tensor:
    """Sqrt(x) = Pow(x, 0.5), Exp(x) = Pow(e, x), and x * x = Pow(x, 2)"""
    x = real_input(op)
    require(op.type != "Mul" or x.root == op.inputs[1].root, "it is not a square")
    return g.op("Pow", math.e, x) if op.type == "Exp" else g.op("Pow", x, 2 if op.type == "Mul" else 0.5)


@rewrite("Exp", grade=Grade.ROUNDING)
def exp_by_doubling(op: Op, g: Builder) -> Tensor:
    """Exp(x) = a short series for Exp(x / 256), squared eight times, by Clip, Mul and Add alone"""
    x = op.inputs[0]
    require(x.dtype == np.float32, "its series is made for float32")
    small = g.mul(g.op("Clip", x, min=_EXP_RANGE[0], max=_EXP_RANGE[1]), 1 / 256)
    excess = g.mul(small, polynomial(g, small, [1 / math.factorial(power) for power in range(1, 8)]))
    # Squaring 1 + u as u * (u + 2) keeps the digits of a small u, in fixed point too. The last squarings are plain,
    # which keeps the digits of a small result.
    for _ in range(6):
        excess = g.mul(excess, g.add(excess, 2))
    result = g.add(excess, 1)
    for _ in range(2):
        result = g.mul(result, result)
    return result


@rewrite("Log", grade=Grade.ROUNDING, needs_evidence=True)
def log_to_reduction(op: Op, g: Builder) -> Tensor:
    """Log(x) = ReduceLogSum over an axis of size 1"""
    x = op.inputs[0]
    return g.reshape(g.op("ReduceLogSum", g.reshape(x, (1, -1, 1)), axes=[2], keepdims=1), x.shape)


@rewrite("Sinh", "Cosh", grade=Grade.ROUNDING)
def hyperbolic_to_exp(op: Op, g: Builder) -> Tensor:
    """Cosh(x) = Exp(x) / 2 + Exp(-x) / 2, and Sinh(x) = Tanh(x) * Cosh(x), which does not cancel near zero"""
    x = op.inputs[0]
    # Halving inside the Exp keeps it finite for as long as the result is.
    rising, falling = (g.op("Exp", g.affine(x, sign, -math.log(2))) for sign in (1, -1))
    cosh = g.add(rising, falling)
    return cosh if op.type == "Cosh" else g.mul(g.op("Tanh", x), cosh)


@rewrite("Asinh", "Acosh", "Atanh", grade=Grade.ROUNDING)
def inverse_hyperbolic_to_log(op: Op, g: Builder) -> Tensor:
    """Acosh(x) = 2 * Log(Sqrt((x + 1) / 2) + Sqrt((x - 1) / 2)), and likewise Asinh and Atanh"""
    x = op.inputs[0]
    if op.type == "Atanh":
        return g.mul(g.minus(g.op("Log", g.add(x, 1)), g.op("Log", g.minus(1, x))), 0.5)
    if op.type == "Acosh":
        return g.mul(g.op("Log", g.add(*(g.op("Sqrt", g.affine(x, 0.5, half)) for half in (0.5, -0.5)))), 2)
    size = g.op("Abs", x)
    larger = g.op("Max", size, 1)  # taken out of the root, so that no square overflows
    ratio, rest = g.op("Div", size, larger), g.op("Reciprocal", larger)
    inner = g.add(ratio, g.op("Sqrt", g.add(g.mul(ratio, ratio), g.mul(rest, rest))))
    return g.mul(g.add(g.op("Log", larger), g.op("Log", inner)), g.op("Sign", x))


@rewrite("Sin", "Cos", "Asin", "Acos", grade=Grade.ROUNDING)
def trigonometry_by_complement(op: Op, g: Builder) -> Tensor:
    """Cos(x) = 1 - 2 * Sin(x / 2)^2, Sin(x) = Cos(x - pi / 2), and Acos(x) + Asin(x) = pi / 2"""
    x = op.inputs[0]
    if op.type == "Cos":
        half = g.op("Sin", g.mul(x, 0.5))
        return g.affine(g.mul(half, half), -2, 1)
    if op.type == "Sin":
        return g.op("Cos", g.add(x, -math.pi / 2))
    return g.minus(math.pi / 2, g.op("Asin" if op.type == "Acos" else "Acos", x))


@rewrite("Tan", grade=Grade.ROUNDING)
def tan_to_div(op: Op, g: Builder) -> Tensor:
    """Tan(x) = Sin(x) / Cos(x)"""
    return g.op("Div", g.op("Sin", op.inputs[0]), g.op("Cos", op.inputs[0]))


@rewrite("Floor", "Ceil", grade=Grade.EXACT)
def floor_by_opposite(op: Op, g: Builder) -> Tensor:
    """Ceil(x) = -Floor(-x), and the reverse"""
    return g.negated(g.op("Floor" if op.type == "Ceil" else "Ceil", g.negated(op.inputs[0])))


@rewrite("Round", grade=Grade.EXACT)
def round_to_floor(op: Op, g: Builder) -> Tensor:
    """Round(x) = Floor(x), plus 1 where the rest is above a half, or is a half and Floor(x) is odd"""
    x = op.inputs[0]
    whole = g.op("Floor", x)
    odd = g.add(whole, g.mul(g.op("Floor", g.mul(whole, 0.5)), -2))
    halves = g.mul(g.minus(x, whole), 2)  # of the rest; twice x itself could leave fp16's range
    whole_halves = g.op("Floor", halves)
    from_half = g.op("Clip", whole_halves, min=0, max=1)  # the rest of a tiny negative x rounds up to 1
    is_inexact = g.negated(g.add(whole_halves, g.op("Floor", g.negated(halves))))
    return g.add(whole, g.mul(from_half, g.op("Clip", g.add(odd, is_inexact), min=0, max=1)))
