"""Average, Lp and maximum pools, over any window or over whole planes."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from npufit.graph import Array, Op, Tensor
from npufit.rewrites.builder import NEAREST, Builder
from npufit.rewrites.identities.shared.arithmetic import FLOAT16_TINY
from npufit.rewrites.identities.shared.axes import AlongAxis, cut, join, pad, take, with_length
from npufit.rewrites.identities.shared.axis_maps import MAX_AXIS_LENGTH, map_axis_by_conv, map_axis_by_matmul
from npufit.rewrites.identities.shared.permuting import near_root
from npufit.rewrites.identities.shared.windows import Window, counts_padding, placed, slide, windows_of
from npufit.rewrites.registry import Grade, require, rewrite

_MAX_REGIONS = 49
_MAX_TAPS = 64
_GLOBAL_POOLS = ("GlobalAveragePool", "GlobalMaxPool")
_SMALL_PLANE = 64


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
    """Calls `average` on each block of windows that share a divisor, and joins the results."""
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


@rewrite("MaxPool", grade=Grade.EXACT)
def maxpool_to_cascade(op: Op, g: Builder) -> Tensor:
    """A large MaxPool = a chain of 2x2 pools at stride 2 and 3x3 pools at stride 1, then one for what is left"""
    x, windows = op.inputs[0], windows_of(op)
    require(max(op.attrs["dilations"]) == 1, "it is dilated")
    is_plain = all((one.kernel, one.stride, one.first, one.overhang) == (3, 1, -1, 1) for one in windows)
    require(max(op.attrs["kernel_shape"]) >= 3 and not is_plain, "it is one such pool already")
    require(all(window.inside.any(1).all() for window in windows), "one of its windows holds only padding")
    while max(window.kernel for window in windows) > 1:
        if all(map(_can_halve, windows)):
            steps, windows = map(list, zip(*map(_halved, windows)))
        elif all(map(_can_narrow, windows)) and not all((one.kernel, one.stride) == (3, 2) for one in windows):
            steps, windows = map(list, zip(*map(_narrowed, windows)))
        else:
            require(x is not op.inputs[0], "its window has no square part")
            return slide(g, op, x, windows)
        x = slide(g, op, x, steps)
    for window in windows:
        x = take(g, x, window.axis, window.taps[:, 0])
    return x


def _is_single(window: Window) -> bool:
    """Whether the axis has length 1, so that any window gives the same."""
    return window.length == window.count == 1


def _can_halve(window: Window) -> bool:
    return _is_single(window) or (window.kernel % 2 == 0 and (window.stride % 2 == 0 or window.count == 1))


def _can_narrow(window: Window) -> bool:
    """Whether each window still meets the input without its outer taps."""
    stays_inside = window.first + window.kernel > 1 and window.last + 1 < window.length
    return _is_single(window) or (window.kernel >= 3 and stays_inside)


def _narrowed(window: Window) -> tuple[Window, Window]:
    """Each position with its two neighbours, and the same windows over those triples."""
    triples = Window(window.axis, window.length, window.length, 3, first=-1)
    if _is_single(window):
        return triples, Window(window.axis, 1, 1, 1)
    return triples, replace(window, kernel=window.kernel - 2, first=window.first + 1)


def _halved(window: Window) -> tuple[Window, Window]:
    """Pairs of neighbours, and the same windows over those pairs."""
    if _is_single(window):
        return Window(window.axis, 1, 1, 2, 2), Window(window.axis, 1, 1, 1)
    start = window.first if window.first > 0 else -(window.first % 2)
    pairs = Window(window.axis, window.length, math.ceil((window.length - start) / 2), 2, 2, first=start)
    halved = (window.kernel // 2, max(window.stride // 2, 1), 1, (window.first - start) // 2)
    return pairs, Window(window.axis, pairs.count, window.count, *halved)


@rewrite("MaxPool", grade=Grade.EXACT)
def maxpool_to_max_of_slices(op: Op, g: Builder) -> Tensor:
    """MaxPool = along each axis in turn, the Max of one shifted Slice for each tap"""
    x = op.inputs[0]
    for window in windows_of(op):
        shifted = [take(g, x, window.axis, taps) for taps in np.unique(_real_taps(window), axis=1).T]
        x = reduce(lambda a, b: g.op("Max", a, b), shifted)
    return x


@rewrite("MaxPool", grade=Grade.EXACT)
def maxpool_to_disjoint_pools(op: Op, g: Builder) -> Tensor:
    """Any MaxPool = its windows laid side by side by Slices, then 2x2 pools at stride 2"""
    x, windows = op.inputs[0], windows_of(op)
    halvings = (max(op.attrs["kernel_shape"]) - 1).bit_length()
    require(0 < halvings <= 3, "its window is a single point, or larger than 8x8")
    is_plain = all((one.kernel, one.stride, one.dilation, one.first) == (2, 2, 1, 0) for one in windows)
    require(not is_plain or any(one.overhang > 0 for one in windows), "it is in that form already")
    side, twos = 2**halvings, (2,) * len(windows)
    for window in windows:
        taps = np.arange(side) * window.kernel // side  # some twice, which leaves a maximum as it is
        x = take(g, x, window.axis, _real_taps(window)[:, taps].ravel())
    for _ in range(halvings):
        x = g.op("MaxPool", x, kernel_shape=twos, strides=twos, pads=(0, 0) * len(windows))
    return x


@rewrite("MaxPool", grade=Grade.EXACT)
def maxpool_by_enlarging(op: Op, g: Builder) -> Tensor:
    """A 2x2 MaxPool at stride 1 = a nearest Resize by 2, then a 3x3 MaxPool at stride 2"""
    windows = windows_of(op)
    is_wanted = [(one.kernel, one.stride, one.dilation) for one in windows] == [(2, 1, 1)] * 2
    require(is_wanted and op.output.is_float, "it is not a 2x2 pool of real numbers at stride 1")
    x = g.resize(op.inputs[0], scales=(1, 1, 2, 2), **NEAREST)
    return slide(g, op, x, [Window(one.axis, 2 * one.length, one.count, 3, 2, first=one.first) for one in windows])


@rewrite("MaxPool", grade=Grade.EXACT)
def maxpool_to_reduce(op: Op, g: Builder) -> Tensor:
    """MaxPool = along each axis in turn, its windows laid side by side by Slices, then ReduceMax over each"""
    x = op.inputs[0]
    for window in windows_of(op):
        shape = with_length(x.shape, window.axis, window.count)
        x = take(g, x, window.axis, _real_taps(window).ravel())
        if window.kernel > 1:
            view = (1, math.prod(shape[: window.axis + 1]), window.kernel, -1)
            x = g.reshape(g.op("ReduceMax", g.reshape(x, view), axes=[2], keepdims=1), shape)
    return x


@rewrite("MaxPool", grade=Grade.EXACT)
def maxpool_drop_indices(op: Op, g: Builder) -> list[Tensor]:
    """A MaxPool whose indices nothing reads = one that does not give them"""
    require(len(op.outputs) == 2 or op.given.get("storage_order"), "it gives no indices")
    require(not any(op.graph.is_used(x.name) for x in op.outputs[1:]), "its indices are used")
    return [g.like(op, op.inputs[0], storage_order=None)] * len(op.outputs)


@rewrite("MaxPool", "AveragePool", grade=Grade.EXACT)
def pool_drop_dilations(op: Op, g: Builder) -> Tensor:
    """A pool that states dilations of 1 = one that leaves them out"""
    require("dilations" in op.given and max(op.attrs["dilations"]) == 1, "it is dilated, or states no dilations")
    require(len(op.outputs) == 1, "it also gives the indices of its maxima")
    return g.like(op, op.inputs[0], dilations=None)


def _real_taps(window: Window) -> Array:
    """Its taps, with those in the padding moved to the window's nearest real one. That leaves a maximum as it is."""
    require(window.kernel <= _MAX_TAPS, "its window is too long")
    require(window.inside.any(1).all(), "one of its windows holds only padding")
    real = np.ma.masked_array(window.taps, ~window.inside)
    return np.asarray(window.taps.clip(real.min(1).data[:, None], real.max(1).data[:, None]))


@rewrite(*_GLOBAL_POOLS, grade=Grade.ROUNDING)
def global_pool_in_two_stages(op: Op, g: Builder) -> Tensor:
    """A pool over a large plane = a pool over each of its equal parts, then one over their results"""
    x, (planes, area) = op.inputs[0], _planes(op)
    require(area > _SMALL_PLANE, "its plane is small")
    parts, covered = near_root(area), area
    if parts**3 < area:
        parts = math.isqrt(area)
        covered = math.ceil(area / parts) * parts
        x = g.reshape(x, (1, planes, 1, area))
        is_maximum = op.type == "GlobalMaxPool"
        x = join(g, [x, cut(g, x, 3, 0, covered - area)], 3) if is_maximum else pad(g, x, 3, 0, covered - area)
    x = g.op(op.type, g.reshape(x, (1, planes * parts, near_root(covered // parts), -1)))
    x = g.op(op.type, g.reshape(x, (1, planes, near_root(parts), -1)))
    if covered > area and op.type == "GlobalAveragePool":
        x = g.mul(x, covered / area)
    return g.reshape(x, op.output.shape)


@rewrite(*_GLOBAL_POOLS, grade=Grade.ROUNDING)
def global_pool_at_rank_4(op: Op, g: Builder) -> Tensor:
    """A global pool over one axis, or three = the same over a plane that holds the same values"""
    require(op.output.rank != 4, "it pools a plane already")
    planes, area = _planes(op)
    return g.reshape(g.op(op.type, g.reshape(op.inputs[0], (1, planes, near_root(area), -1))), op.output.shape)


@rewrite(*_GLOBAL_POOLS, grade=Grade.ROUNDING)
def global_pool_to_reduce(op: Op, g: Builder) -> Tensor:
    """A global pool = ReduceMean or ReduceMax along one axis that holds the whole plane"""
    planes, area = _planes(op)
    op_type = "ReduceMax" if op.type == "GlobalMaxPool" else "ReduceMean"
    columns = g.reshape(op.inputs[0], (1, planes, area, 1))
    return g.reshape(g.op(op_type, columns, axes=[2], keepdims=1), op.output.shape)


@rewrite(*_GLOBAL_POOLS, grade=Grade.ROUNDING)
def global_pool_to_window(op: Op, g: Builder) -> Tensor:
    """A global pool = a plain pool whose window is the plane"""
    x = op.inputs[0]
    require(x.size, "its input is empty")
    plane = x.shape[2:]
    return g.op(
        op.type.removeprefix("Global"), x, kernel_shape=plane, strides=(1,) * len(plane), pads=(0, 0) * len(plane)
    )


@rewrite("GlobalMaxPool", grade=Grade.EXACT)
def global_maxpool_to_cascade(op: Op, g: Builder) -> Tensor:
    """GlobalMaxPool = padded 3x3 MaxPools at stride 2, until one value is left"""
    planes, area = _planes(op)
    sides = op.inputs[0].shape[2:] if op.output.rank == 4 else (near_root(area), -1)
    x = g.reshape(op.inputs[0], (1, planes, *sides))
    while max(x.shape[2:]) > 1:
        x = g.op("MaxPool", x, kernel_shape=(3, 3), strides=(2, 2), pads=(1, 1, 1, 1))
    return g.reshape(x, op.output.shape)


@rewrite("GlobalAveragePool", grade=Grade.ROUNDING)
def global_average_to_matmul(op: Op, g: Builder) -> Tensor:
    """GlobalAveragePool = the flattened planes times a column of 1 / area"""
    x, (planes, area) = op.inputs[0], _planes(op)
    require(x.dtype.itemsize > 2 or 1 / area >= FLOAT16_TINY, "1 / area is too small for 16 bits")
    return g.reshape(g.op("MatMul", g.reshape(x, (1, planes, area)), np.full((area, 1), 1 / area)), op.output.shape)


@rewrite("AveragePool", "MaxPool", grade=Grade.ROUNDING)
def pool_to_global_pool(op: Op, g: Builder) -> Tensor:
    """A pool whose one window is the whole plane = a global pool"""
    is_whole = op.attrs["kernel_shape"] == op.inputs[0].shape[2:] and max(op.attrs["dilations"]) == 1
    require(is_whole and not any(op.attrs["pads"]) and len(op.outputs) == 1, "its window is not the whole plane")
    return g.op(f"Global{op.type}", op.inputs[0])


def _planes(op: Op) -> tuple[int, int]:
    """How many planes there are, and the values in each."""
    require(op.inputs[0].size, "its input is empty")
    return op.output.size, op.inputs[0].size // op.output.size
