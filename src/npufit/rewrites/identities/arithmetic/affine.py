"""Subtraction, negation and every other x * a + b with constant a and b, such as the `1 - x` of a GRU."""

import math

import numpy as np

from npufit.graph import Array, Op, Tensor
from npufit.rewrites.builder import Builder
from npufit.rewrites.identities.products.dense import dense_layer
from npufit.rewrites.identities.shared.arithmetic import compacted, plus_epsilon
from npufit.rewrites.identities.shared.permuting import Lines
from npufit.rewrites.reasons import Declined
from npufit.rewrites.registry import Grade, found, of_type, require, rewrite

_AFFINE = ("Sub", "Neg", "Add", "Mul", "Div", "BatchNormalization")
_EPSILON = 2.0**-10


@rewrite("Neg", grade=Grade.EXACT)
def neg_to_mul(op: Op, g: Builder) -> Tensor:
    """-x = x * -1"""
    return g.negated(op.inputs[0])


@rewrite("Sub", grade=Grade.ROUNDING)
def sub_to_mul_add(op: Op, g: Builder) -> Tensor:
    """a - b = a + b * -1"""
    return g.minus(op.inputs[0], op.inputs[1])


@rewrite(*_AFFINE, grade=Grade.ROUNDING)
def affine_to_depthwise(op: Op, g: Builder) -> Tensor:
    """x * a + b, with a and b constant per channel = a 1x1 depthwise Conv, which leaves the arithmetic units free"""
    x, gain, offset = _affine_chain(op, g)
    varying = _varying_axes(gain, offset)
    axis = varying[0] if varying else min(1, x.rank - 1)
    channels = x.shape[axis]
    planes = x if x.rank == 4 and axis == 1 else g.reshape(x, (-1, channels, 1, int(np.prod(x.shape[axis + 1 :]))))
    weight, bias = (np.broadcast_to(value.reshape(-1), channels) for value in (gain, offset))
    return g.reshape(g.conv(planes, weight.reshape(-1, 1, 1, 1), bias, group=channels), x.shape)


@rewrite(*_AFFINE, grade=Grade.ROUNDING)
def affine_into_producer(op: Op, g: Builder) -> Tensor:
    """Conv(x, W, B) * a + b = Conv(x, W * a, B * a + b), and likewise ConvTranspose and Gemm, at no cost"""
    result, gain, offset = _affine_chain(op, g, only_per_channel=True)
    layer = of_type(result.producer, ["Conv", "ConvTranspose", "Gemm"], "no Conv or Gemm comes before it")
    require(layer.only_consumer, f"others read the {layer.type} before it too")
    x, weight, *bias = layer.inputs
    is_plain = layer.attrs.get("beta", 1) == 1 and all(one.shape == result.shape[1:2] for one in bias)
    require(is_plain and not x.is_constant, "the Gemm before it is no plain dense layer")
    gain, offset = _per_channel(gain, result), _per_channel(offset, result)
    g.absorb(layer)
    if layer.type == "ConvTranspose":
        groups = layer.attrs["group"]
        scaled = weight.value.reshape(groups, -1, weight.shape[1], math.prod(weight.shape[2:]))
        scaled = scaled * gain.reshape(groups, 1, -1, 1)
    elif layer.type == "Conv" or layer.attrs["transB"]:
        scaled = weight.value.reshape(len(gain), -1) * gain[:, None]
    else:
        scaled = weight.value * gain
    return g.like(layer, x, scaled.reshape(weight.shape), (bias[0].value if bias else 0) * gain + offset)


@rewrite(*_AFFINE, grade=Grade.ROUNDING)
def affine_into_consumer(op: Op, g: Builder) -> Tensor:
    """Conv(x * a + b, W, B) = Conv(x, W * a, B + sum(W * b)), which costs nothing at run time"""
    x, gain, offset = _affine_chain(op, g)
    last = g.last
    conv = found(last.only_consumer, "more than one operator reads it")
    require(conv.type == "Conv" and conv.inputs[0].producer is last, "no Conv comes after it")
    require(not offset.any() or not any(conv.attrs["pads"]), "the Conv's zero padding would get the offset too")
    weight, *bias = (tensor.value for tensor in conv.inputs[1:])
    groups = conv.attrs["group"]
    grouped = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)
    gain, offset = (_per_channel(value, x).reshape(groups, 1, -1, 1) for value in (gain, offset))
    g.absorb(conv)
    shift = (grouped * offset).sum((2, 3)).reshape(-1)
    return g.like(conv, x, (grouped * gain).reshape(weight.shape), shift + (bias[0] if bias else 0))


@rewrite("Sub", "Neg", "Add", "Mul", "Div", grade=Grade.ROUNDING)
def affine_to_batchnorm(op: Op, g: Builder) -> Tensor:
    """x * a + b, with a and b constant per channel = BatchNormalization with a mean of 0 and a variance of 1"""
    x, gain, offset = _affine_chain(op, g)
    varying = _varying_axes(gain, offset)
    lines = Lines(g, x, varying or ([1] if x.rank == 4 else []))
    scale, bias = (np.broadcast_to(value.reshape(-1), lines.length) for value in (gain, offset))
    mean, variance = np.zeros(lines.length), np.full(lines.length, 1 - _EPSILON)
    planes = lines.along_channels()
    return lines.restored(g.op("BatchNormalization", planes, scale, bias, mean, variance, epsilon=_EPSILON))


@rewrite("BatchNormalization", grade=Grade.ROUNDING)
def batchnorm_to_mul_add(op: Op, g: Builder) -> Tensor:
    """BatchNormalization(x) = (x - mean) * scale / Sqrt(variance + epsilon) + bias, also with run-time statistics"""
    _require_inference(op)
    x = op.inputs[0]
    if len(op.variables) == 1:
        return g.affine(*_affine(op))
    scale, bias, mean, variance = (g.reshape(one, (1, -1, *(1,) * (x.rank - 2))) for one in op.inputs[1:])
    inverse = g.op("Reciprocal", g.op("Sqrt", plus_epsilon(g, variance, op.attrs["epsilon"])))
    return g.affine(g.minus(x, mean), g.affine(inverse, scale), bias)


@rewrite("BatchNormalization", grade=Grade.EXACT)
def batchnorm_at_rank_4(op: Op, g: Builder) -> Tensor:
    """BatchNormalization at any rank = the same on a 4-D view"""
    _require_inference(op)
    x = op.inputs[0]
    require(x.rank != 4, "it has that form already")
    planes = g.reshape(x, (*(*x.shape, 1)[:2], 1, -1))
    return g.reshape(g.op(op.type, planes, *op.inputs[1:], epsilon=op.attrs["epsilon"]), x.shape)


@rewrite(*_AFFINE, grade=Grade.ROUNDING)
def affine_into_dense(op: Op, g: Builder) -> Tensor:
    """(x @ W) * a + b = x @ (W * a) + b as one Gemm, with a and b constant for each column"""
    result, gain, offset = _affine_chain(op, g)
    product = found(result.producer, "no MatMul or Gemm comes before it")
    require(product.type in ("MatMul", "Gemm") and product.only_consumer, "no MatMul or Gemm of its own comes first")
    require(all(one.size == one.shape[-1] for one in (gain, offset)), "its constants vary along more than the columns")
    g.absorb(product)
    x, weight, bias = dense_layer(product, g, takes_bias=False)
    require(weight.shape[1] == result.shape[-1], "its weight is a vector")
    gain, offset = (np.broadcast_to(value.reshape(-1), weight.shape[1]) for value in (gain, offset))
    rows, shift = g.reshape(x, (-1, weight.shape[0])), (bias.value if bias else 0) * gain + offset
    return g.reshape(g.op("Gemm", rows, (weight.value * gain).T, shift, transB=1), result.shape)


def _require_inference(op: Op) -> None:
    require(len(op.outputs) == 1 and not op.attrs.get("training_mode"), "it is in training mode")
    require(op.attrs.get("spatial", 1), "it has statistics for each pixel")


def _affine_chain(op: Op, g: Builder, *, only_per_channel: bool = False) -> tuple[Tensor, Array, Array]:
    """(x, a, b) such that `op` and the like operators right after it give x * a + b. Absorbs those operators."""
    x, gain, offset = _affine(op)
    while following := op.only_consumer:
        try:
            _, next_gain, next_offset = _affine(following)
            if only_per_channel:
                _per_channel(next_gain + next_offset, x)
        except Declined:
            break
        g.absorb(op := following)
        gain, offset = gain * next_gain, offset * next_gain + next_offset
    return x, gain, offset


def _affine(op: Op) -> tuple[Tensor, Array, Array]:
    require(op.type in _AFFINE and len(op.variables) == 1, "it has no constant operand")
    x = op.variables[0]
    require(x.is_float and x.rank and x.shape == op.output.shape, "its operand is not a real tensor of the full size")
    one = np.ones((1,) * x.rank, x.dtype)
    if op.type == "Neg":
        return x, -one, 0 * one
    if op.type == "BatchNormalization":
        _require_inference(op)
        require(x is op.inputs[0] and x.rank > 1, "its data is constant, or has no channels")
        scale, bias, mean, variance = (each.value.reshape(1, -1, *(1,) * (x.rank - 2)) for each in op.inputs[1:])
        gain = scale / np.sqrt(variance + op.attrs["epsilon"])
        return x, gain, bias - mean * gain
    constant = compacted(one * next(tensor.value for tensor in op.inputs if tensor.is_constant))
    require(np.isfinite(constant).all(), "its constant is not finite")
    if op.type == "Div":
        require(x is op.inputs[0] and constant.all(), "it divides by a run-time tensor, or by zero")
        return x, 1 / constant, 0 * one
    if op.type == "Mul":
        return x, constant, 0 * one
    if op.type == "Add":
        return x, one, constant
    return (x, -one, constant) if op.inputs[0].is_constant else (x, one, -constant)


def _varying_axes(gain: Array, offset: Array) -> list[int]:
    """The one axis along which they vary, or none."""
    axes = [axis for axis, sizes in enumerate(zip(gain.shape, offset.shape)) if max(sizes) > 1]
    require(len(axes) <= 1, "its constants vary along more than one axis")
    return axes


def _per_channel(value: Array, like: Tensor) -> Array:
    require(value.ndim > 1 and value.size == value.shape[1], "its constants vary along more than the channel axis")
    return np.broadcast_to(value.reshape(-1), like.shape[1])
