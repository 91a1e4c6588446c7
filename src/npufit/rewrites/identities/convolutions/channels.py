"""Conv with other groups, channels or bias, and Conv without a Conv."""

import itertools
import math
from functools import reduce

import numpy as np

from npufit.graph import Op, Tensor
from npufit.rewrites.builder import Builder
from npufit.rewrites.identities.convolutions.kernels import join_in_groups
from npufit.rewrites.identities.shared.axes import cut, join, pad, split, take
from npufit.rewrites.identities.shared.axis_maps import MAX_WEIGHTS
from npufit.rewrites.identities.shared.permuting import permute
from npufit.rewrites.identities.shared.windows import windows_of
from npufit.rewrites.registry import Grade, require, rewrite

_CONVOLUTIONS = ("Conv", "ConvTranspose")
_MAX_BRANCHES = 32
_MAX_TAPS = 81


@rewrite(*_CONVOLUTIONS, grade=Grade.ROUNDING)
def conv_groups_to_dense(op: Op, g: Builder) -> Tensor:
    """A grouped Conv = an ungrouped one whose weights are zero outside the groups' blocks"""
    require(op.attrs["group"] > 1, "it has one group")
    return _with_merged_groups(op, g, op.attrs["group"])


@rewrite(*_CONVOLUTIONS, grade=Grade.ROUNDING)
def conv_depthwise_to_groups(op: Op, g: Builder) -> Tensor:
    """A depthwise Conv = one with a few channels in each group, whose weights between channels are zero"""
    groups = op.attrs["group"]
    require(groups == op.inputs[0].shape[1], "it is not depthwise")
    sizes = [size for size in range(2, groups) if groups % size == 0]
    require(sizes, "its channels do not fall into equal groups")
    return _with_merged_groups(op, g, sizes[0])


def _with_merged_groups(op: Op, g: Builder, count: int) -> Tensor:
    weight, groups = op.inputs[1].value, op.attrs["group"]
    require(count * weight.size <= MAX_WEIGHTS, f"it would need more than {MAX_WEIGHTS:,} weights")
    merged = np.zeros((len(weight), count, *weight.shape[1:]), weight.dtype)
    rows = np.arange(len(weight))
    merged[rows, rows // (len(weight) // groups) % count] = weight
    merged = merged.reshape(len(weight), -1, *weight.shape[2:])
    return g.like(op, op.inputs[0], merged, op.input(2), group=groups // count)


@rewrite(*_CONVOLUTIONS, grade=Grade.ROUNDING)
def conv_groups_to_branches(op: Op, g: Builder) -> Tensor:
    """A grouped Conv = Split, one Conv for each group, Concat"""
    groups = op.attrs["group"]
    require(1 < groups <= _MAX_BRANCHES, f"it has one group, or more than {_MAX_BRANCHES}")
    constants = (np.split(one.value, groups) for one in op.inputs[1:])
    branches = zip(split(g, op.inputs[0], 1, groups), *constants)
    return join(g, [g.like(op, *operands, group=1) for operands in branches], 1)


@rewrite("Conv", grade=Grade.ROUNDING)
def conv_multiplier_to_depthwise(op: Op, g: Builder) -> Tensor:
    """A depthwise Conv with m results for each channel = every channel repeated m times, then a plain depthwise Conv"""
    x, channels = op.inputs[0], op.output.shape[1]
    require(1 < op.attrs["group"] == x.shape[1] < channels, "it is not depthwise with a multiplier")
    repeated = join_in_groups(g, [x] * (channels // x.shape[1]), x.shape[1])
    return g.like(op, repeated, *op.inputs[1:], group=channels)


@rewrite("Conv", grade=Grade.ROUNDING)
def conv_add_zero_channels(op: Op, g: Builder) -> Tensor:
    """Conv = Concat with channels of zeros up to a multiple of channel_multiple, then a Conv that weighs them by 0"""
    x, weight, multiple = op.inputs[0], op.inputs[1].value, g.parameters.channel_multiple
    extra = -x.shape[1] % multiple
    require(op.attrs["group"] == 1, "it has several groups")
    require(extra, f"its channels are a multiple of {multiple} already")
    widened = np.pad(weight, [(0, extra * (axis == 1)) for axis in range(weight.ndim)])
    return g.like(op, pad(g, x, 1, 0, extra), widened, op.input(2))


@rewrite("Conv", grade=Grade.ROUNDING)
def conv_split_input_channels(op: Op, g: Builder) -> Tensor:
    """Conv = the sum of Convs over at most max_conv_channels input channels each

    In a quantised model every partial sum is rounded, so prefer conv-add-zero-channels where that works.
    """
    x, weight, most = op.inputs[0], op.inputs[1].value, g.parameters.max_conv_channels
    require(op.attrs["group"] == 1 and x.shape[1] > most, "it has several groups, or few input channels")
    terms: list[Tensor] = []
    for part in np.array_split(np.arange(x.shape[1]), math.ceil(x.shape[1] / most)):
        bias = None if terms else op.input(2)
        terms.append(g.like(op, cut(g, x, 1, int(part[0]), int(part[-1]) + 1), weight[:, part], bias))
    return reduce(g.add, terms)


@rewrite(*_CONVOLUTIONS, grade=Grade.ROUNDING)
def conv_bias_to_add(op: Op, g: Builder) -> Tensor:
    """Conv(x, w, b) = Conv(x, w) + b"""
    require(len(op.inputs) == 3, "it has no bias")
    require(not op.is_quantized, "the sum would be rounded before the bias is added")
    return _plus_bias(op, g, g.like(op, *op.inputs[:2]))


@rewrite("Conv", grade=Grade.ROUNDING)
def conv_to_matmul(op: Op, g: Builder) -> Tensor:
    """Conv = a shifted Slice for each tap, joined into one row for each window, then MatMul with the weights"""
    x, weight, groups = op.inputs[0], op.inputs[1], op.attrs["group"]
    require(groups == 1 or not op.is_quantized, "the weights of its groups would be rounded to shared scales")
    is_tiled = op.attrs["kernel_shape"] == op.attrs["strides"] and max(op.attrs["dilations"]) == 1
    require(math.prod(weight.shape[2:]) <= _MAX_TAPS or is_tiled, "its kernel has too many taps")
    windows, (batch, channels, *plane) = windows_of(op), op.output.shape
    for window in windows:
        x = take(g, window.padded(g, x), window.axis, (window.taps - window.first).reshape(-1))
    x = g.reshape(x, (batch, groups, -1, *(size for window in windows for size in (window.count, window.kernel))))
    x = permute(g, x, (1, 0, *range(3, x.rank, 2), *range(2, x.rank, 2)))
    if op.is_quantized:
        # Gemm adds the bias before the sum is rounded.
        rows, columns = g.reshape(x, (batch * math.prod(plane), -1)), g.reshape(weight, (channels, -1))
        product = g.op("Gemm", rows, columns, op.input(2), transB=1)
    else:
        columns = g.transpose(g.reshape(weight, (groups, channels // groups, -1)), (0, 2, 1))
        columns = g.reshape(columns, columns.shape[groups == 1 :])
        product = g.op("MatMul", g.reshape(x, (groups, batch * math.prod(plane), -1)), columns)
    y = permute(g, g.reshape(product, (groups, batch, -1, channels // groups)), (1, 0, 3, 2))
    y = g.reshape(y, op.output.shape)
    return y if op.is_quantized else _plus_bias(op, g, y)


@rewrite("Conv", grade=Grade.ROUNDING)
def conv_depthwise_to_mul_add(op: Op, g: Builder) -> Tensor:
    """A depthwise Conv = the sum over its taps of a shifted Slice times that tap's weights"""
    x, weight, windows = op.inputs[0], op.inputs[1], windows_of(op)
    require(op.attrs["group"] == x.shape[1] == op.output.shape[1], "it is not depthwise")
    require(not op.is_quantized, "every term would be rounded")
    require(math.prod(weight.shape[2:]) <= _MAX_TAPS, "its kernel has too many taps")
    shifted = [x]
    for window in windows:
        padded = [window.padded(g, one) for one in shifted]
        shifted = [
            take(g, one, window.axis, taps - window.first) for one, taps in itertools.product(padded, window.taps.T)
        ]
    factors = split(g, g.reshape(weight, (1, x.shape[1], -1)), 2, len(shifted))
    terms = [g.mul(one, _per_channel(op, g, factor)) for one, factor in zip(shifted, factors)]
    return _plus_bias(op, g, reduce(g.add, terms))


def _per_channel(op: Op, g: Builder, values: Tensor) -> Tensor:
    return g.reshape(values, (1, -1) + (1,) * (op.output.rank - 2))


def _plus_bias(op: Op, g: Builder, y: Tensor) -> Tensor:
    bias = op.input(2)
    return g.add(y, _per_channel(op, g, bias)) if bias else y
