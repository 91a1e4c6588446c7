"""Smooth activations in terms of one another."""

import math

import numpy as np

from npufit.graph import Op, Tensor
from npufit.rewrites.builder import Builder
from npufit.rewrites.identities.shared.arithmetic import polynomial
from npufit.rewrites.registry import Grade, require, rewrite

_GELUS = ("Gelu", "BiasGelu", "FastGelu")
_SWISHES = ("Swish", "QuickGelu")
# A minimax fit of atanh(erf(x)) / x in powers of x squared on [0, 4]. It gives erf to 6e-8, as float32 does.
_ERF_FIT = (1.12837971, 0.102765481, -1.84383733e-4, -6.25719532e-4, 8.97125697e-5, -5.98568745e-6, 1.58960022e-7)
_ERF_IS_ONE_FROM = 4.0


@rewrite("Sigmoid", grade=Grade.ROUNDING)
def sigmoid_to_tanh(op: Op, g: Builder) -> Tensor:
    """Sigmoid(x) = Tanh(x / 2) / 2 + 1 / 2"""
    return g.affine(g.op("Tanh", g.mul(op.inputs[0], 0.5)), 0.5, 0.5)


@rewrite("Tanh", grade=Grade.ROUNDING)
def tanh_to_sigmoid(op: Op, g: Builder) -> Tensor:
    """Tanh(x) = 2 * Sigmoid(2 * x) - 1"""
    return g.affine(g.op("Sigmoid", g.mul(op.inputs[0], 2)), 2, -1)


@rewrite("Sigmoid", "Tanh", grade=Grade.ROUNDING)
def sigmoid_to_exp(op: Op, g: Builder) -> Tensor:
    """Sigmoid(x) = 1 / (1 + Exp(-x)), and Tanh(x) = 2 / (1 + Exp(-2 * x)) - 1"""
    steepness = 1 if op.type == "Sigmoid" else 2
    rise = g.op("Reciprocal", g.add(g.op("Exp", g.mul(op.inputs[0], -steepness)), 1))
    return g.affine(rise, steepness, 1 - steepness)


@rewrite("Elu", "Selu", "Celu", grade=Grade.ROUNDING)
def elu_to_exp(op: Op, g: Builder) -> Tensor:
    """Elu(x) = Relu(x) + alpha * (Exp(min(x, 0)) - 1), and likewise Selu and Celu"""
    x, (gain, alpha, steepness) = op.inputs[0], _elu_settings(op)
    decay = g.op("Exp", g.mul(g.op("Relu", g.negated(x)), -steepness))
    return g.affine(g.add(g.op("Relu", x), g.affine(decay, alpha, -alpha)), gain)


@rewrite("Elu", "Selu", "Celu", grade=Grade.ROUNDING)
def elu_to_plain_elu(op: Op, g: Builder) -> Tensor:
    """Selu, Celu and any Elu = an Elu with alpha 1, a Relu and constant factors"""
    x, (gain, alpha, steepness) = op.inputs[0], _elu_settings(op)
    require(op.type != "Elu" or alpha != 1, "it is plain already")
    result = g.affine(g.op("Elu", g.affine(x, steepness)), gain * alpha)
    rest = gain * (1 - alpha * steepness)
    return result if op.type == "Celu" else g.add(result, g.mul(g.op("Relu", x), rest))


@rewrite("Elu", grade=Grade.ROUNDING)
def elu_to_selu(op: Op, g: Builder) -> Tensor:
    """Elu = Selu with gamma 1"""
    return g.op("Selu", op.inputs[0], alpha=op.attrs["alpha"], gamma=1)


@rewrite(*_GELUS, grade=Grade.ROUNDING)
def gelu_to_primitives(op: Op, g: Builder) -> Tensor:
    """Gelu(x) = x * (Erf(x / sqrt(2)) + 1) * 0.5 in the order that vendors fuse, or its tanh form if it has that"""
    x = g.affine(op.inputs[0], offset=op.input(1))
    return tanh_gelu(g, x) if _is_tanh_form(op) else erf_gelu(g, x)


@rewrite(*_GELUS, grade=Grade.ROUNDING)
def gelu_to_sigmoid(op: Op, g: Builder) -> Tensor:
    """Gelu(x) = x * Sigmoid(an odd polynomial of x), to float32's precision"""
    x = g.affine(op.inputs[0], offset=op.input(1))
    inner = _tanh_gelu_argument(g, x) if _is_tanh_form(op) else _erf_argument(g, g.mul(x, math.sqrt(0.5)))
    return g.mul(x, g.op("Sigmoid", g.mul(inner, 2)))


@rewrite("Erf", grade=Grade.ROUNDING)
def erf_to_tanh(op: Op, g: Builder) -> Tensor:
    """Erf(x) = Tanh(an odd polynomial of x), to float32's precision"""
    return g.op("Tanh", _erf_argument(g, op.inputs[0]))


@rewrite("Erf", grade=Grade.ROUNDING)
def erf_to_sigmoid(op: Op, g: Builder) -> Tensor:
    """Erf(x) = 2 * Sigmoid(an odd polynomial of x) - 1, to float32's precision"""
    return g.affine(g.op("Sigmoid", g.mul(_erf_argument(g, op.inputs[0]), 2)), 2, -1)


@rewrite(*_SWISHES, grade=Grade.ROUNDING)
def swish_to_sigmoid(op: Op, g: Builder) -> Tensor:
    """Swish(x) = x * Sigmoid(alpha * x)"""
    x = op.inputs[0]
    return g.mul(x, g.op("Sigmoid", g.affine(x, op.attrs.get("alpha", 1.702))))


@rewrite(*_SWISHES, grade=Grade.ROUNDING)
def swish_to_tanh(op: Op, g: Builder) -> Tensor:
    """Swish(x) = x * (Tanh(alpha * x / 2) / 2 + 1 / 2)"""
    x = op.inputs[0]
    return g.mul(x, g.affine(g.op("Tanh", g.mul(x, op.attrs.get("alpha", 1.702) / 2)), 0.5, 0.5))


@rewrite("Mish", grade=Grade.ROUNDING)
def mish_to_softplus(op: Op, g: Builder) -> Tensor:
    """Mish(x) = x * Tanh(Softplus(x))"""
    return g.mul(op.inputs[0], g.op("Tanh", g.op("Softplus", op.inputs[0])))


@rewrite("Mish", grade=Grade.ROUNDING)
def mish_to_sigmoid(op: Op, g: Builder) -> Tensor:
    """Mish(x) = x * u / (2 - u), with u = s * (2 - s) and s = Sigmoid(x)"""
    x = op.inputs[0]
    rise = g.op("Sigmoid", x)
    bent = g.mul(rise, g.minus(2, rise))
    return g.mul(x, g.op("Div", bent, g.minus(2, bent)))


@rewrite("Softplus", grade=Grade.ROUNDING)
def softplus_to_exp(op: Op, g: Builder) -> Tensor:
    """Softplus(x) = Relu(x) + Log(1 + e), with e = Exp(-|x|), plus the part of e that the sum 1 + e rounds away"""
    x = op.inputs[0]
    tail = g.op("Exp", g.negated(g.op("Abs", x)))
    total = g.add(tail, 1)
    result = g.add(g.op("Relu", x), g.op("Log", total))
    return result if x.is_quantized else g.add(result, g.add(tail, g.minus(1, total)))


@rewrite("Softplus", grade=Grade.ROUNDING)
def softplus_to_sigmoid(op: Op, g: Builder) -> Tensor:
    """Softplus(x) = Relu(x) + a polynomial of s = Sigmoid(-|x|), with no Log"""
    x = op.inputs[0]
    _require_single_precision(x)
    tail = g.op("Sigmoid", g.negated(g.op("Abs", x)))
    fit = np.polynomial.Chebyshev.interpolate(lambda s: -np.log1p(-s) / s, 8, [0, 0.5])
    coefficients = fit.convert(kind=np.polynomial.Polynomial).coef.astype(float).tolist()
    return g.add(g.op("Relu", x), g.mul(tail, polynomial(g, tail, coefficients)))


@rewrite("Softsign", grade=Grade.ROUNDING)
def softsign_to_div(op: Op, g: Builder) -> Tensor:
    """Softsign(x) = x / (1 + |x|)"""
    return g.op("Div", op.inputs[0], g.add(g.op("Abs", op.inputs[0]), 1))


def erf_gelu(g: Builder, x: Tensor) -> Tensor:
    return g.mul(g.mul(x, g.add(g.op("Erf", g.op("Div", x, math.sqrt(2))), 1)), 0.5)


def tanh_gelu(g: Builder, x: Tensor) -> Tensor:
    return g.mul(x, g.affine(g.op("Tanh", _tanh_gelu_argument(g, x)), 0.5, 0.5))


def _tanh_gelu_argument(g: Builder, x: Tensor) -> Tensor:
    # The Tanh is 1 long before 8, and the Clip keeps the cube inside fp16's range.
    bounded, slope = g.op("Clip", x, min=-8, max=8), math.sqrt(2 / math.pi)
    return g.mul(bounded, g.affine(g.mul(bounded, bounded), 0.044715 * slope, slope))


def _erf_argument(g: Builder, x: Tensor) -> Tensor:
    """The value whose Tanh is Erf(x). It is computed from x / 4, so that no coefficient is subnormal in fp16."""
    _require_single_precision(x)
    unit = g.op("Clip", g.mul(x, 1 / _ERF_IS_ONE_FROM), min=-1, max=1)
    coefficients = [value * _ERF_IS_ONE_FROM ** (2 * power + 1) for power, value in enumerate(_ERF_FIT)]
    return g.mul(unit, polynomial(g, g.mul(unit, unit), coefficients))


def _require_single_precision(x: Tensor) -> None:
    require(x.is_float and x.dtype.itemsize <= 4, "its polynomial is only as precise as float32")


def _is_tanh_form(op: Op) -> bool:
    return op.type == "FastGelu" or op.attrs.get("approximate") == "tanh"


def _elu_settings(op: Op) -> tuple[float, float, float]:
    """(gain, alpha, steepness) of gain * (x if x > 0 else alpha * (exp(steepness * x) - 1))."""
    alpha = op.attrs["alpha"]
    require(op.type != "Celu" or alpha > 0, "its alpha is not positive")
    return op.attrs.get("gamma", 1), alpha, 1 / alpha if op.type == "Celu" else 1
