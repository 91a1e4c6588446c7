"""MaxPool with any window, padding, dilation and ceil_mode."""

import math
from dataclasses import replace
from functools import reduce

import numpy as np

from npufit.graph import Array, Op, Tensor
from npufit.rewrites.builder import Builder
from npufit.rewrites.identities.shared.axes import take, with_length
from npufit.rewrites.identities.shared.resize_weights import NEAREST
from npufit.rewrites.identities.shared.windows import Window, slide, windows_of
from npufit.rewrites.registry import Grade, require, rewrite

_MAX_TAPS = 64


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
    """Along an axis of length 1, any window gives the same."""
    return window.length == window.count == 1


def _can_halve(window: Window) -> bool:
    return _is_single(window) or (window.kernel % 2 == 0 and (window.stride % 2 == 0 or window.count == 1))


def _can_narrow(window: Window) -> bool:
    """Without its outer taps, each window must still meet the input."""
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


def _real_taps(window: Window) -> Array:
    """Its taps, with those in the padding moved to the window's nearest real one. That leaves a maximum as it is."""
    require(window.kernel <= _MAX_TAPS, "its window is too long")
    require(window.inside.any(1).all(), "one of its windows holds only padding")
    real = np.ma.masked_array(window.taps, ~window.inside)
    return np.asarray(window.taps.clip(real.min(1).data[:, None], real.max(1).data[:, None]))
