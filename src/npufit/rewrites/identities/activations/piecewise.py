"""Relu, Clip, Max, Min, Abs and the activations made of straight pieces."""

import math

import numpy as np

from npufit.graph import Op, Tensor
from npufit.graph.node import FLOAT16_MAX
from npufit.rewrites.bounds import bounds_of
from npufit.rewrites.builder import Builder
from npufit.rewrites.identities.shared.arithmetic import real_input, require_finite, require_unmasked, uniform_value
from npufit.rewrites.reasons import Declined
from npufit.rewrites.registry import Grade, found, require, rewrite

_TINY_BOUND, _SMALL_BOUND, _MODEST_BOUND = 2.0**-6, 8.0, 256.0
_BOUNDING = ("Clip", "Max", "Min")


@rewrite("Relu", "Max", "Min", grade=Grade.EXACT)
def bound_to_clip(op: Op, g: Builder) -> Tensor:
    """Relu(x), or Max or Min with a single constant = Clip"""
    x, low, high = _bounds(op)
    return _clipped(g, x, low, high)


@rewrite("Relu", "Clip", grade=Grade.EXACT)
def clip_to_max_min(op: Op, g: Builder) -> Tensor:
    """Clip(x, low, high) = Min(Max(x, low), high), also with bounds that are computed at run time"""
    x = op.inputs[0]
    if op.type == "Relu":
        return g.op("Max", x, 0)
    for key, kind in (("min", "Max"), ("max", "Min")):
        if key not in op.attrs:
            x = g.op(kind, x, op.parameter_inputs[key])
        elif math.isfinite(op.attrs[key]):
            x = g.op(kind, x, op.attrs[key])
    return x


@rewrite(*_BOUNDING, grade=Grade.ROUNDING)
def clip_to_relus(op: Op, g: Builder) -> Tensor:
    """max(x, c) = Relu(x - c) + c, or x + Relu(c - x) for a distant c; likewise min"""
    x, low, high = _bounds(op)
    require(x.is_float, "it works on integers")
    require(all(abs(bound) <= FLOAT16_MAX or math.isinf(bound) for bound in (low, high)), "a bound is huge")
    # Going by way of the bound is right for any x, however large, but rounds x as coarsely as the bound. That would
    # spoil a small x next to a large bound, or the tiny lower bound that guards a Log. Taking the excess off x keeps
    # those, but rounds the bound as coarsely as x, and gives NaN for an infinite one.
    reach, is_guard = bounds_of(x), 0 < low < _TINY_BOUND <= high
    near = math.inf if reach.has_mask else _SMALL_BOUND if reach.peak <= FLOAT16_MAX else _MODEST_BOUND
    if high < math.inf and not is_guard and high <= near:
        x = g.affine(g.op("Relu", g.affine(x, -1, high)), -1, high)
    elif high < math.inf:
        x = g.minus(x, g.op("Relu", g.add(x, -high)))
    if low > -math.inf and low >= -near:
        x = g.affine(g.op("Relu", g.affine(x, offset=-low)), offset=low)
    elif low > -math.inf:
        x = g.add(x, g.op("Relu", g.minus(low, x)))
    return x


@rewrite("Clip", grade=Grade.ROUNDING)
def clip_from_zero(op: Op, g: Builder) -> Tensor:
    """Clip(x, low, high) = Clip(x - low, 0, high - low) + low, or its mirror image, for bounds on one side of zero"""
    x, low, high = _bounds(op)
    require(x.is_float and low < high and (low > 0 or high <= 0), "its bounds lie around zero already")
    if low > 0:
        return g.add(_clipped(g, g.add(x, -low), 0, high - low), low)
    return g.affine(_clipped(g, g.affine(x, -1, high), 0, high - low), -1, high)


@rewrite("Clip", grade=Grade.EXACT)
def clip_plain_bounds(op: Op, g: Builder) -> Tensor:
    """A Clip whose bounds come through DequantizeLinear = one with plain constants"""
    require(any(bound.is_quantized for bound in op.parameter_inputs.values()), "its bounds are plain already")
    return _clipped(g, *_bounds(op))


@rewrite("Relu", grade=Grade.ROUNDING)
def relu_to_abs(op: Op, g: Builder) -> Tensor:
    """Relu(x) = h + |h|, with h = x / 2"""
    require_unmasked(op.inputs[0])
    half = g.mul(real_input(op), 0.5)
    return g.add(half, g.op("Abs", half))


@rewrite("LeakyRelu", "PRelu", "Abs", grade=Grade.ROUNDING)
def leaky_to_relus(op: Op, g: Builder) -> Tensor:
    """PRelu(x, a) = Relu(x) - a * Relu(-x), where LeakyRelu has one a and Abs has -1"""
    x = real_input(op)
    gain = g.negated(op.inputs[1]) if op.type == "PRelu" else -op.attrs.get("alpha", -1)
    return g.add(g.op("Relu", x), g.affine(g.op("Relu", g.negated(x)), gain))


@rewrite("LeakyRelu", "PRelu", "Abs", grade=Grade.ROUNDING)
def leaky_to_max(op: Op, g: Builder) -> Tensor:
    """PRelu(x, a) = Max(x, a * x) for slopes up to 1, and Min(x, a * x) for steeper ones"""
    x = real_input(op)
    slope = op.inputs[1].value if op.type == "PRelu" else np.asarray(op.attrs.get("alpha", -1), x.dtype)
    require((slope <= 1).all() or (slope >= 1).all(), "its slopes lie on both sides of 1")
    return g.op("Max" if (slope <= 1).all() else "Min", x, g.mul(x, slope))


@rewrite("LeakyRelu", "Abs", "Relu", grade=Grade.ROUNDING)
def leaky_to_prelu(op: Op, g: Builder) -> Tensor:
    """LeakyRelu, Relu and Abs = PRelu with one slope"""
    slope = op.attrs.get("alpha", 0 if op.type == "Relu" else -1)
    require_unmasked(op.inputs[0])
    return g.op("PRelu", real_input(op), np.full(1, slope, float))


@rewrite("PRelu", grade=Grade.ROUNDING)
def prelu_to_leaky(op: Op, g: Builder) -> Tensor:
    """PRelu with one slope = LeakyRelu"""
    return g.op("LeakyRelu", real_input(op), alpha=found(uniform_value(op.inputs[1]), "it has several slopes"))


@rewrite("HardSigmoid", "HardSwish", grade=Grade.ROUNDING)
def hard_sigmoid_to_clip(op: Op, g: Builder) -> Tensor:
    """HardSigmoid(x) = Clip(alpha * x + beta, 0, 1), and HardSwish is x times that"""
    x, alpha, beta = op.inputs[0], op.attrs.get("alpha", 1 / 6), op.attrs.get("beta", 0.5)
    if x.is_quantized and alpha:  # clipping first spends all the integer values on the slope
        gate = g.affine(_clipped(g, x, *sorted((-beta / alpha, (1 - beta) / alpha))), alpha, beta)
    else:
        gate = _clipped(g, g.affine(x, alpha, beta), 0, 1)
    return g.mul(x, gate) if op.type == "HardSwish" else gate


@rewrite("HardSigmoid", grade=Grade.ROUNDING)
def hard_sigmoid_to_relus(op: Op, g: Builder) -> Tensor:
    """HardSigmoid(x) = Relu(1 - Relu(1 - alpha * x - beta))"""
    shortfall = g.op("Relu", g.affine(op.inputs[0], -op.attrs["alpha"], 1 - op.attrs["beta"]))
    return g.op("Relu", g.minus(1, shortfall))


@rewrite("HardSwish", grade=Grade.ROUNDING)
def hard_swish_to_hard_sigmoid(op: Op, g: Builder) -> Tensor:
    """HardSwish(x) = x * HardSigmoid(x)"""
    return g.mul(op.inputs[0], g.op("HardSigmoid", op.inputs[0], alpha=1 / 6, beta=0.5))


@rewrite("Max", "Min", grade=Grade.ROUNDING)
def max_to_relu(op: Op, g: Builder) -> Tensor:
    """Max(a, b) = a + Relu(b - a), and Min(a, b) = a - Relu(a - b)"""
    require(len(op.inputs) == 2 and op.output.is_float, "it does not have two real operands")
    a, b = sorted(op.inputs, key=lambda tensor: tensor.is_constant)
    require_finite(a, b)
    require(uniform_value(b) is None, "a single bound is a Clip")
    if op.type == "Max":
        return g.add(a, g.op("Relu", g.minus(b, a)))
    return g.minus(a, g.op("Relu", g.minus(a, b)))


@rewrite("Max", "Min", grade=Grade.EXACT)
def max_by_opposite(op: Op, g: Builder) -> Tensor:
    """Min(a, b) = -Max(-a, -b), and the reverse"""
    real_input(op)
    return g.negated(g.op("Min" if op.type == "Max" else "Max", *(g.negated(x) for x in op.inputs)))


@rewrite("Max", "Min", grade=Grade.EXACT)
def max_to_reduction(op: Op, g: Builder) -> Tensor:
    """Max(a, b, ...) = ReduceMax of the operands, stacked"""
    require(all(x.shape == op.output.shape for x in op.inputs), "its operands differ in shape")
    width = (1, *op.output.shape)[-1]
    stacked = g.concat([g.reshape(x, (1, 1, -1, width)) for x in op.inputs], 1)
    return g.reshape(g.op(f"Reduce{op.type}", stacked, axes=[1], keepdims=1), op.output.shape)


def _bounds(op: Op) -> tuple[Tensor, float, float]:
    if op.type in ("Relu", "Clip"):
        low, high = (0, math.inf) if op.type == "Relu" else (op.attrs["min"], op.attrs["max"])
        return op.inputs[0], min(low, high), high
    bound = uniform_value(next((tensor for tensor in op.inputs if tensor.is_constant), None))
    if bound is None or len(op.inputs) != 2 or not op.variables or op.variables[0].shape != op.output.shape:
        raise Declined("its bound is not a single constant")
    require(bound != (math.inf if op.type == "Max" else -math.inf), "its result is infinite")
    return (op.variables[0], bound, math.inf) if op.type == "Max" else (op.variables[0], -math.inf, bound)


def _clipped(g: Builder, x: Tensor, low: float, high: float) -> Tensor:
    if math.isinf(low) and math.isinf(high):
        return x
    return g.op("Clip", x, min=None if math.isinf(low) else low, max=None if math.isinf(high) else high)
