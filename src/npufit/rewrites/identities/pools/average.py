"""AveragePool and LpPool with any window, padding, dilation and ceil_mode."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from npufit.graph import Array, Op, Tensor
from npufit.rewrites.builder import Builder
from npufit.rewrites.identities.shared.axes import AlongAxis
from npufit.rewrites.identities.shared.axis_maps import MAX_AXIS_LENGTH, map_axis_by_conv, map_axis_by_matmul
from npufit.rewrites.identities.shared.windows import Window, counts_padding, placed, slide, windows_of
from npufit.rewrites.registry import Grade, require, rewrite

_MAX_REGIONS = 49


@rewrite("AveragePool", grade=Grade.ROUNDING)
def averagepool_to_cascade(op: Op, g: Builder) -> Tensor:
    """An AveragePool whose window and stride share a factor = small pools that tile the plane, then one for the rest"""
    x, windows = op.inputs[0], windows_of(op)
    require(all(window.inside.all() and window.dilation == 1 for window in windows), "it is padded or dilated")
    for factor in (2, 3):
        while max(one.kernel for one in windows) > factor and all(
            one.kernel % factor == 0 and (one.stride % factor == 0 or one.count == 1) for one in windows
        ):
            x = slide(g, op, x, [Window(one.axis, one.length, one.length // factor, factor, factor) for one in windows])
            windows = [
                Window(one.axis, one.length // factor, one.count, one.kernel // factor, max(one.stride // factor, 1))
                for one in windows
            ]
    require(x is not op.inputs[0], "its window and stride share no small factor")
    return slide(g, op, x, [replace(one, stride=one.kernel) if one.count == 1 else one for one in windows])


@rewrite("AveragePool", grade=Grade.ROUNDING)
def averagepool_to_conv(op: Op, g: Builder) -> Tensor:
    """AveragePool = a depthwise Conv with equal weights, one for each border whose windows have another divisor"""
    return _by_regions(g, op.inputs[0], _divided_windows(op), lambda x, windows, count: _box(g, x, windows, 1 / count))


@rewrite("AveragePool", grade=Grade.ROUNDING)
def averagepool_to_scaled_conv(op: Op, g: Builder) -> Tensor:
    """AveragePool = one depthwise Conv with equal weights, times a constant that corrects the divisor at the borders"""
    windows, divisors = zip(*_divided_windows(op))
    counts = reduce(np.multiply.outer, divisors)
    require(counts.min() < counts.max(), "all of its windows have one divisor")
    require(not op.is_quantized, "the correction would magnify the rounding")
    correction = np.broadcast_to(counts.max() / counts, op.output.shape)
    return g.mul(_box(g, op.inputs[0], windows, 1 / counts.max()), correction)


@rewrite("AveragePool", grade=Grade.ROUNDING)
def averagepool_to_unpadded_pools(op: Op, g: Builder) -> Tensor:
    """An average that leaves out its padding = unpadded pools, with smaller windows over Slices along the borders"""
    require(not counts_padding(op), "it counts its padding")
    divided = _divided_windows(op)
    require(not all(window.inside.all() for window, _ in divided), "no window reaches past its input")

    def unpadded(x: Tensor, windows: Sequence[Window], _: int) -> Tensor:
        require(all((one.inside == one.inside[0]).all() for one in windows), "its windows overhang on both sides")
        real = [(one, one.taps[0][one.inside[0]]) for one in windows]
        return slide(g, op, x, [replace(one, kernel=len(taps), first=int(taps[0])) for one, taps in real])

    return _by_regions(g, op.inputs[0], divided, unpadded)


@rewrite("AveragePool", grade=Grade.ROUNDING)
def averagepool_to_matmul(op: Op, g: Builder) -> Tensor:
    """AveragePool = a product with a fixed matrix along each axis"""
    return _by_matrices(op, g, map_axis_by_matmul)


@rewrite("AveragePool", grade=Grade.ROUNDING)
def averagepool_axis_to_conv(op: Op, g: Builder) -> Tensor:
    """AveragePool = for each axis a Reshape that puts it on the channels, a fixed grouped 1x1 Conv, Reshape back"""
    return _by_matrices(op, g, map_axis_by_conv)


@rewrite("LpPool", grade=Grade.ROUNDING)
def lppool_to_conv(op: Op, g: Builder) -> Tensor:
    """LpPool(x) = (a depthwise Conv with weights of 1 over |x| ^ p) ^ (1 / p)"""
    x, power = op.inputs[0], op.attrs["p"]
    require(x.dtype.itemsize > 2 or power == 1, "the powers could overflow 16 bits")
    if power == 1:
        return _box(g, g.op("Abs", x), windows_of(op), 1)
    if power == 2:
        return g.op("Sqrt", _box(g, g.mul(x, x), windows_of(op), 1))
    return g.op("Pow", _box(g, g.op("Pow", g.op("Abs", x), power), windows_of(op), 1), 1 / power)


def _by_matrices(op: Op, g: Builder, apply: AlongAxis) -> Tensor:
    x = op.inputs[0]
    for window, divisors in _divided_windows(op):
        require(window.length <= MAX_AXIS_LENGTH, "the pooled axis is too long")
        matrix = np.zeros((window.count, window.length), x.dtype)
        rows = np.nonzero(window.inside)[0]
        matrix[rows, window.taps[window.inside]] = 1 / divisors[rows]
        if not np.array_equal(matrix, np.eye(window.length)):
            x = apply(g, x, window.axis, matrix)
    return x


def _divided_windows(op: Op) -> list[tuple[Window, Array]]:
    """Each axis with the divisor of each window. Padding may count, but what ceil_mode adds to it never does."""
    windows, divided = windows_of(op), []
    for window, end in zip(windows, op.attrs["pads"][len(windows) :]):
        require(window.inside.any(1).all(), "one of its windows holds only padding")
        counted = window.taps < window.length + end if counts_padding(op) else window.inside
        divided.append((window, counted.sum(1)))
    return divided


def _box(g: Builder, x: Tensor, windows: Sequence[Window], weight: float) -> Tensor:
    x, settings = placed(g, x, windows, same_pads=True)
    return g.conv(x, np.full((x.shape[1], 1, *settings["kernel_shape"]), weight, x.dtype), group=x.shape[1], **settings)


def _by_regions(
    g: Builder,
    x: Tensor,
    divided: list[tuple[Window, Array]],
    average: Callable[[Tensor, Sequence[Window], int], Tensor],
) -> Tensor:
    """`average` gets each block of windows that share a divisor, and its results are joined."""
    runs: list[list[tuple[Window, int]]] = []
    for window, divisors in divided:
        runs.append([])
        first = window.first
        for divisor, alike in itertools.groupby(divisors.tolist()):
            count = len(list(alike))
            runs[-1].append((replace(window, first=first, count=count), divisor))
            first += count * window.stride
    require(math.prod(map(len, runs)) <= _MAX_REGIONS, "its borders have too many different divisors")
    parts = [
        average(x, [window for window, _ in block], math.prod(divisor for _, divisor in block))
        for block in itertools.product(*runs)
    ]
    for axis, count in reversed(list(enumerate(map(len, runs), 2))):
        parts = [g.concat(parts[start : start + count], axis) for start in range(0, len(parts), count)]
    return parts[0]
