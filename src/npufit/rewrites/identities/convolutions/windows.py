"""A Conv or a pool with other strides, padding, rank or batch."""

import math
from dataclasses import replace

import numpy as np

from npufit.graph import Op, Tensor
from npufit.rewrites.builder import Builder
from npufit.rewrites.identities.shared.axes import join, split, take
from npufit.rewrites.identities.shared.windows import Window, counts_padding, require_plain_average, slide, windows_of
from npufit.rewrites.registry import Grade, require, rewrite

_PLAIN_POOLS = ("MaxPool", "AveragePool")
_MAX_BRANCHES = 64
_MAX_COPIED_WEIGHTS = 2**22


@rewrite("Conv", "ConvTranspose", *_PLAIN_POOLS, grade=Grade.ROUNDING)
def window_1d_to_2d(op: Op, g: Builder) -> Tensor:
    """A 1-D Conv or pool = the 2-D one on a plane of height 1"""
    attrs = op.attrs
    require(len(attrs["kernel_shape"]) == 1, "its window is not 1-D")
    require(len(op.outputs) == 1, "it also gives the indices of its maxima")
    (stride,), (begin, end) = attrs["strides"], attrs["pads"]
    # A stride over a single row changes nothing, and some importers want both strides equal.
    changes = {"kernel_shape": (1, *attrs["kernel_shape"]), "strides": (stride, stride), "pads": (0, begin, 0, end)}
    if op.type not in _PLAIN_POOLS or attrs["dilations"] != (1,):
        changes["dilations"] = (1, *attrs["dilations"])
    if op.type == "ConvTranspose":
        changes |= {"strides": (1, stride), "output_padding": (0, *attrs["output_padding"])}
    operands = [g.reshape(x, (*x.shape[:2], 1, -1)) if x.rank == 3 else x for x in op.inputs]
    return g.reshape(g.like(op, *operands, **({"dilations": None} | changes)), op.output.shape)


@rewrite("Conv", "ConvTranspose", *_PLAIN_POOLS, grade=Grade.ROUNDING)
def window_explicit_attributes(op: Op, g: Builder) -> Tensor:
    """auto_pad, output_shape and omitted attributes = the same Conv or pool with every number written out"""
    require(len(op.outputs) == 1, "it also gives the indices of its maxima")
    is_implied = op.given.get("auto_pad", "NOTSET") != "NOTSET" or "output_shape" in op.given or "" in op.node.inputs
    require(is_implied or not op.given.keys() >= {"kernel_shape", "strides", "pads"}, "it is in that form already")
    return g.like(op, *op.inputs)


@rewrite("Conv", *_PLAIN_POOLS, grade=Grade.ROUNDING)
def stride_to_slices(op: Op, g: Builder) -> Tensor:
    """A strided Conv or pool = the same at stride 1, then every k-th row and column, picked by Reshapes and Slices"""
    x, steps = _at_stride_1(op, g)
    for axis, step in enumerate(steps, 2):
        x = take(g, x, axis, range(0, x.shape[axis], step))
    return x


@rewrite("Conv", *_PLAIN_POOLS, grade=Grade.ROUNDING)
def stride_to_maxpool(op: Op, g: Builder) -> Tensor:
    """A strided Conv or pool = the same at stride 1, then 1x1 MaxPools that do the striding"""
    require(op.output.rank == 4 and op.attrs["kernel_shape"] != (1, 1), "its window is not 2-D, or is a single point")
    x, steps = _at_stride_1(op, g)
    while max(steps) > 1:
        now = [2 if step % 2 == 0 else 1 for step in steps] if math.prod(steps) % 2 == 0 else steps
        x = g.op("MaxPool", g.with_quant(x, op.output.quant), kernel_shape=(1, 1), strides=now, pads=(0, 0, 0, 0))
        steps = [step // done for step, done in zip(steps, now)]
    return x


def _at_stride_1(op: Op, g: Builder) -> tuple[Tensor, list[int]]:
    windows = windows_of(op)
    require(any(window.stride > 1 for window in windows), "it has no stride")
    require_plain_average(op)
    dense = []
    for window, end in zip(windows, op.attrs["pads"][len(windows) :]):
        # All the windows that its own padding allows, so that the input needs no cropping.
        count = window.length + max(end, window.overhang) - window.first - window.span + 1
        dense.append(replace(window, stride=1, count=count if window.count > 1 else 1))
    steps = [window.stride if window.count > 1 else 1 for window in windows]
    return g.with_quant(slide(g, op, op.inputs[0], dense), op.output.quant), steps


@rewrite("Conv", *_PLAIN_POOLS, grade=Grade.ROUNDING)
def padding_to_concat(op: Op, g: Builder) -> Tensor:
    """A padded Conv or pool = Concat with zeros, or for a maximum with the edge values, then the same unpadded"""
    x, windows = op.inputs[0], _padded_windows(op)
    for window in windows:
        if op.type == "MaxPool":
            require(window.dilation == 1, "its taps may skip the edge value")
            x = take(g, x, window.axis, np.arange(window.first, window.last + window.span).clip(0, window.length - 1))
        else:
            x = window.padded(g, x)
    return slide(g, op, x, [replace(window, first=0, length=x.shape[window.axis]) for window in windows])


@rewrite("Conv", "AveragePool", grade=Grade.ROUNDING)
def padding_to_pad(op: Op, g: Builder) -> Tensor:
    """A padded Conv, or an AveragePool that counts its padding = Pad, then the same unpadded"""
    windows = _padded_windows(op)
    begins, ends = [-window.first for window in windows], [max(window.overhang, 0) for window in windows]
    x = g.op("Pad", op.inputs[0], pads=(0, 0, *begins, 0, 0, *ends))
    return slide(g, op, x, [replace(window, first=0, length=x.shape[window.axis]) for window in windows])


def _padded_windows(op: Op) -> list[Window]:
    windows = windows_of(op)
    require(any(window.first < 0 or window.overhang > 0 for window in windows), "no window reaches past its input")
    require(op.type != "AveragePool" or counts_padding(op), "it does not count its padding")
    require_plain_average(op)
    return windows


@rewrite("Conv", "MaxPool", grade=Grade.ROUNDING)
def padding_to_symmetric(op: Op, g: Builder) -> Tensor:
    """Unequal padding = the same padding all round, then Slices that drop the extra rows and columns"""
    windows, pads = windows_of(op), op.attrs["pads"]
    require(pads[: len(windows)] != pads[len(windows) :], "its padding is the same on both sides")
    skipped = [max(0, math.ceil((one.overhang + one.first) / one.stride)) for one in windows]
    sides = [count * one.stride - one.first for one, count in zip(windows, skipped)]
    require(op.type == "Conv" or all(side < one.kernel for side, one in zip(sides, windows)), "it would pad too far")
    y = g.with_quant(g.like(op, *op.inputs, pads=sides * 2, ceil_mode=None), op.output.quant)
    for window, count in zip(windows, skipped):
        y = g.slice(y, window.axis, count, count + window.count)
    return y


@rewrite(
    "Conv", "ConvTranspose", *_PLAIN_POOLS, "GlobalAveragePool", "GlobalMaxPool", "DepthToSpace", grade=Grade.ROUNDING
)
def batch_to_branches(op: Op, g: Builder) -> Tensor:
    """An operator on a batch = one copy of it for each item, between a Split and a Concat"""
    x = op.inputs[0]
    require(1 < x.shape[0] <= _MAX_BRANCHES, f"its batch is 1, or above {_MAX_BRANCHES}")
    require(len(op.outputs) == 1, "it also gives the indices of its maxima")
    return join(g, [g.like(op, item, *op.inputs[1:]) for item in split(g, x, 0, x.shape[0])], 0)


@rewrite("Conv", "ConvTranspose", *_PLAIN_POOLS, "GlobalAveragePool", "GlobalMaxPool", grade=Grade.ROUNDING)
def batch_to_channels(op: Op, g: Builder) -> Tensor:
    """An operator on a batch = the same on one item with all their channels, a Conv getting a group for each"""
    x, batch = op.inputs[0], op.inputs[0].shape[0]
    require(batch > 1, "its batch is 1")
    require(len(op.outputs) == 1, "it also gives the indices of its maxima")
    require(all(batch * one.size <= _MAX_COPIED_WEIGHTS for one in op.inputs[1:]), "it would need too many weights")
    weights = [np.concatenate([one.value] * batch) for one in op.inputs[1:]]
    groups = {"group": batch * op.attrs["group"]} if weights else {}
    return g.reshape(g.like(op, g.reshape(x, (1, -1, *x.shape[2:])), *weights, **groups), op.output.shape)


@rewrite(*_PLAIN_POOLS, grade=Grade.ROUNDING)
def pool_ceil_to_padding(op: Op, g: Builder) -> Tensor:
    """ceil_mode = more padding at the end, which an average does not count"""
    require(op.attrs["ceil_mode"], "it does not use ceil_mode")
    require_plain_average(op)
    return slide(g, op, op.inputs[0], windows_of(op))
