"""Lp, mean-variance and local response normalisation."""

import math

import numpy as np

from npufit.graph import Op, Tensor
from npufit.rewrites.builder import Builder
from npufit.rewrites.identities.shared.arithmetic import affine, minus, negated, plus_epsilon
from npufit.rewrites.registry import Grade, rewrite


@rewrite("LpNormalization", grade=Grade.ROUNDING)
def lp_norm_to_primitives(op: Op, g: Builder) -> Tensor:
    """LpNormalization(x) = x / sum(|x|) or x / Sqrt(sum(x * x)); a line of zeros stays zero"""
    x, axes = op.inputs[0], [op.attrs["axis"]]
    # Dividing by the peak first keeps squares inside fp16's range, and leaves a sum of at least 1 unless all is zero.
    peak = g.op("ReduceMax", g.op("Abs", x), axes=axes, keepdims=1)
    is_empty = g.op("Relu", g.add(g.op("Floor", negated(g, peak)), 1))
    unit = g.op("Div", x, g.add(peak, is_empty))
    terms = g.op("Abs", unit) if op.attrs["p"] == 1 else g.mul(unit, unit)
    total = g.add(g.op("ReduceSum", terms, axes=axes, keepdims=1), is_empty)
    return g.op("Div", unit, total if op.attrs["p"] == 1 else g.op("Sqrt", total))


@rewrite("LpNormalization", grade=Grade.ROUNDING)
def lp_norm_to_reduction(op: Op, g: Builder) -> Tensor:
    """LpNormalization(x) = x / n, with n = ReduceL1(x) or ReduceL2(x), or 1 where that is 0"""
    x = op.inputs[0]
    size = g.op(f"ReduceL{op.attrs['p']}", x, axes=[op.attrs["axis"]], keepdims=1)
    return g.op("Div", x, g.op("Where", g.op("Greater", size, 0), size, 1))


@rewrite("MeanVarianceNormalization", grade=Grade.ROUNDING)
def mean_variance_norm_to_primitives(op: Op, g: Builder) -> Tensor:
    """MeanVarianceNormalization(x) = d / (Sqrt(mean(d * d)) + 1e-9), with d = x - mean(x)"""
    x, axes = op.inputs[0], op.attrs["axes"]
    centred = minus(g, x, g.op("ReduceMean", x, axes=axes, keepdims=1))
    deviation = g.op("Sqrt", g.op("ReduceMean", g.mul(centred, centred), axes=axes, keepdims=1))
    return g.op("Div", centred, plus_epsilon(g, deviation, 1e-9))


@rewrite("LRN", grade=Grade.ROUNDING)
def lrn_to_conv(op: Op, g: Builder) -> Tensor:
    """LRN(x) = x * Pow(a banded 1x1 Conv of x * x, -beta)"""
    x, size = op.inputs[0], op.attrs["size"]
    channels = np.arange(x.shape[1])
    distance = channels[None, :] - channels[:, None]
    band = (distance >= -((size - 1) // 2)) & (distance <= size // 2)
    shrunk = g.mul(x, math.sqrt(abs(op.attrs["alpha"]) / size))  # before the square, for the sake of fp16
    weight = band.reshape(*band.shape, *(1,) * (x.rank - 2)) * math.copysign(1, op.attrs["alpha"])
    divisor = g.conv(g.mul(shrunk, shrunk), weight, np.full(len(band), op.attrs["bias"]))
    return g.mul(x, g.op("Pow", divisor, -op.attrs["beta"]))


@rewrite("LRN", grade=Grade.ROUNDING)
def lrn_to_pool(op: Op, g: Builder) -> Tensor:
    """LRN(x) = x / Pow(bias + alpha * an AveragePool of x * x along the channels, beta)"""
    x, size = op.inputs[0], op.attrs["size"]
    squares = g.reshape(g.mul(x, x), (1, *x.shape[:2], -1))
    padded = g.op("Pad", squares, pads=(0, 0, (size - 1) // 2, 0, 0, 0, size // 2, 0))
    mean = g.reshape(g.op("AveragePool", padded, kernel_shape=(size, 1)), x.shape)
    return g.op("Div", x, g.op("Pow", affine(g, mean, op.attrs["alpha"], op.attrs["bias"]), op.attrs["beta"]))
