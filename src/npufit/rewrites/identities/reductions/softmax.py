"""Softmax in the forms that simple kernels take."""

import math
from collections.abc import Callable

import numpy as np

from npufit.graph import Array, Op, Tensor
from npufit.rewrites.builder import Builder
from npufit.rewrites.identities.shared.moments import SOFTMAX_PARTS, spelt_out_softmax
from npufit.rewrites.identities.shared.permuting import Lines
from npufit.rewrites.registry import Grade, found, require, rewrite

MAX_ROWS = 64
_MOST_CLASSES = 1024  # in 8 bits, too much of a longer row's sum is in shares that round to zero
_KNOT_RATIO = 2**0.5  # chords this long are within 3.1% of 1 / s, which two of Newton's steps bring to 1e-6
_MOST_CHORDS = 9  # in one Conv, so that its smallest weight is still several 8-bit steps


@rewrite("Softmax", grade=Grade.ROUNDING)
def softmax_by_rows(op: Op, g: Builder) -> Tensor:
    """A Softmax of up to 64 rows = one flat Softmax a row, joined again"""
    x, axes = op.inputs[0], op.attrs["axes"]
    before, after = x.shape[: axes[0]], x.shape[axes[-1] + 1 :]
    outer, inner = math.prod(before), math.prod(after)
    rows, length = outer * inner, x.size // max(1, outer * inner)
    require(rows > 1 or x.shape != (1, 1, 1, length), "it is flat already")
    require(rows <= MAX_ROWS, f"it has {rows:,} rows, and more than {MAX_ROWS} would make a huge graph")
    # Rows go on the channel axis, which every importer can slice and join.
    if inner > 1:
        x = g.transpose(g.reshape(x, (1, outer, length, inner)), (0, 1, 3, 2))
    stacked = g.reshape(x, (1, rows, 1, length))
    joined = g.concat([g.op("Softmax", g.slice(stacked, 1, row, row + 1), axis=3) for row in range(rows)], 1)
    if inner > 1:
        joined = g.transpose(g.reshape(joined, (1, outer, inner, length)), (0, 1, 3, 2))
    return g.reshape(joined, op.output.shape)


@rewrite("Softmax", grade=Grade.ROUNDING)
def softmax_to_sigmoid(op: Op, g: Builder) -> Tensor:
    """Softmax([a, b]) = Sigmoid([a - b, b - a])"""
    x = op.inputs[0]
    long_axes = [axis for axis in op.attrs["axes"] if x.shape[axis] > 1]
    require([x.shape[axis] for axis in long_axes] == [2], "it has other than two classes")
    axis = long_axes[0]
    swapped = g.concat([g.slice(x, axis, 1, 2), g.slice(x, axis, 0, 1)], axis)
    return g.op("Sigmoid", g.minus(x, swapped))


@rewrite("Softmax", grade=Grade.ROUNDING)
def softmax_by_elu(op: Op, g: Builder) -> Tensor:
    """A Softmax of many rows = e / sum(e), with e = (Elu((x - max(x)) / 2) + 1) ^ 2; 1x1 Convs and Muls divide"""
    return _normalized(op, g, lambda shifted: g.add(g.op("Elu", shifted, alpha=1.0), 1))


@rewrite("Softmax", grade=Grade.ROUNDING)
def softmax_by_sigmoids(op: Op, g: Builder) -> Tensor:
    """The same as softmax-by-elu, with Exp(d) = s / (1 - s) as a short product, where s = Sigmoid(d - 1)"""

    def exp(shifted: Tensor) -> Tensor:
        power = g.op("Sigmoid", g.add(shifted, -1))
        total = g.mul(power, math.e)
        for step in range(4):  # s is at most 0.27, so s ** 16 is below float32's rounding
            power = g.mul(power, power) if step else power
            total = g.mul(total, g.add(power, 1))
        return total

    return _normalized(op, g, exp)


def _normalized(op: Op, g: Builder, exp: Callable[[Tensor], Tensor]) -> Tensor:
    """Softmax with the classes on the channels, where a Conv sums them and spreads one value over them.

    The sum lies between 1 and the number of classes, and chords over that range estimate its reciprocal. Each of
    Newton's steps then sums the shares themselves, and so also takes out what fixed point did to the estimate.
    """
    lines = Lines(g, op.inputs[0], op.attrs["axes"])
    require(lines.x.dtype == "float32", "it is not in float32")
    require(lines.count > MAX_ROWS, f"it has at most {MAX_ROWS} rows, for which softmax-by-rows rounds less")
    require(1 < lines.length <= _MOST_CLASSES, f"it has one class, or over {_MOST_CLASSES:,}")
    x, ones = lines.along_channels(), np.ones(lines.length)

    def dense(x: Tensor, weight: Array, bias: Array | None = None) -> Tensor:
        return g.conv(x, weight.reshape(-1, x.shape[1], 1, 1), bias)

    peak = g.op("ReduceMax", g.reshape(x, (1, 1, lines.length, -1)), axes=[2], keepdims=1)
    # Both ways to Exp are exact only to the last bits of 1. Squaring its root keeps small shares exact too.
    root = exp(g.mul(g.add(x, dense(g.reshape(peak, (1, 1, *x.shape[2:])), -ones)), 0.5))
    shares = g.mul(root, root)
    top = math.ceil(math.log(lines.length, _KNOT_RATIO))
    while top > 1:  # each round brings the sums down to its first knot, and the last one to 1
        first = max(top - _MOST_CHORDS, 0)
        knots = _KNOT_RATIO ** np.arange(first, top + 1)
        heights = knots[0] / knots
        bends = np.diff(np.diff(heights) / np.diff(knots), append=0) * knots[1:]
        ramps = g.op("Relu", dense(dense(shares, ones), -1 / knots[1:], np.ones(len(bends))))
        shares, top = g.mul(shares, dense(ramps, np.outer(ones, bends), ones * heights[-1])), first + 1
    for _ in range(2):
        shares = g.mul(shares, dense(dense(shares, ones), -ones, 2 * ones))
    return lines.restored(shares)


@rewrite("Softmax", "LogSoftmax", grade=Grade.APPROXIMATE)
def drop_softmax_before_argmax(op: Op, g: Builder) -> Tensor:
    """ArgMax(Softmax(x)) = ArgMax(x), unless the best scores are so close that their probabilities tie"""
    pick = found(op.only_consumer, "the probabilities themselves are needed")
    require(pick.type == "ArgMax" and pick.attrs["axis"] in op.attrs["axes"], "no ArgMax along its axis follows")
    others = [op.output.shape[axis] for axis in op.attrs["axes"] if axis != pick.attrs["axis"]]
    require(math.prod(others) == 1, "it spans other axes too, where a large score could turn a whole line into zeros")
    require(not op.output.is_quantized, "quantised probabilities can tie where the scores do not")
    g.absorb(pick)
    return g.like(pick, op.inputs[0])


@rewrite("Softmax", "LogSoftmax", grade=Grade.ROUNDING)
def softmax_along_width(op: Op, g: Builder) -> Tensor:
    """A Softmax over any axes, or the flattening one of old opsets = one over the last axis of a 4-D view"""
    x = op.inputs[0]
    require((x.rank, op.given.get("axis")) not in ((4, 3), (4, -1)) or x.shape[0] > 1, "it has that form already")
    lines = Lines(g, x, op.attrs["axes"])
    return lines.restored(g.op(op.type, lines.along_width(), axis=3))


@rewrite("Softmax", "LogSoftmax", grade=Grade.ROUNDING, needs_evidence=True)
def softmax_channels_to_height(op: Op, g: Builder) -> Tensor:
    """A Softmax over the width of many channels = the same on one channel that holds all their rows"""
    x = op.inputs[0]
    require(x.rank == 4 and op.attrs["axes"] == (3,) and x.shape[1] > 1, "it is not over the width of several channels")
    return g.reshape(g.op(op.type, g.reshape(x, (1, 1, -1, x.shape[3])), axis=3), x.shape)


@rewrite("Softmax", "LogSoftmax", grade=Grade.ROUNDING)
def softmax_to_exp(op: Op, g: Builder) -> Tensor:
    """Softmax(x) = e / sum(e) and LogSoftmax(x) = d - Log(sum(e)), with d = x - max(x) and e = Exp(d)"""
    x, axes = op.inputs[0], op.attrs["axes"]
    shifted = g.minus(x, g.op("ReduceMax", x, axes=axes, keepdims=1))
    weights = g.op("Exp", shifted)
    total = g.op("ReduceSum", weights, axes=axes, keepdims=1)
    return g.op("Div", weights, total) if op.type == "Softmax" else g.minus(shifted, g.op("Log", total))


@rewrite("LogSoftmax", grade=Grade.ROUNDING)
def log_softmax_to_softmax(op: Op, g: Builder) -> Tensor:
    """LogSoftmax(x) = x - max(x) + Log(max(Softmax(x))); unlike Log(Softmax(x)), this never takes the Log of 0"""
    x, axes = op.inputs[0], op.attrs["axes"]
    likeliest = g.op("ReduceMax", g.op("Softmax", x, axis=op.attrs["axis"]), axes=axes, keepdims=1)
    return g.add(g.minus(x, g.op("ReduceMax", x, axes=axes, keepdims=1)), g.op("Log", likeliest))


@rewrite("Softmax", grade=Grade.ROUNDING, needs_evidence=True)
def softmax_to_log_softmax(op: Op, g: Builder) -> Tensor:
    """Softmax(x) = Exp(LogSoftmax(x))"""
    return g.op("Exp", g.op("LogSoftmax", op.inputs[0], axis=op.attrs["axis"]))


@rewrite(*SOFTMAX_PARTS, grade=Grade.ROUNDING)
def fuse_softmax(op: Op, g: Builder) -> Tensor:
    """Exp(x - max(x)) / sum(Exp(x - max(x))), spelt out = Softmax(x)"""
    region, axes = spelt_out_softmax(op)
    region.require_original()
    g.absorb(*region.members)
    x = region.source
    if axes == (x.rank - 1,):
        return g.op("Softmax", x, axis=x.rank - 1)
    lines = Lines(g, x, axes)
    return lines.restored(g.op("Softmax", lines.along_width(), axis=3))
