"""The ten Reduce operators, over any axes."""

import math

import numpy as np

from npufit.graph import Op, Tensor
from npufit.graph.node import FLOAT16_MAX
from npufit.graph.op_types import REDUCTIONS
from npufit.rewrites.builder import Builder
from npufit.rewrites.identities.shared.arithmetic import real_input, require_unmasked
from npufit.rewrites.identities.shared.permuting import Lines, plane
from npufit.rewrites.registry import Grade, require, rewrite

_PAIRWISE = {"ReduceSum": "Add", "ReduceMean": "Add", "ReduceProd": "Mul", "ReduceMax": "Max", "ReduceMin": "Min"}
_LONGEST_TRIANGLE = 2048
_COMPOSITE = ("ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSum", "ReduceLogSumExp")


@rewrite("ReduceSum", "ReduceMean", grade=Grade.ROUNDING)
def reduce_to_matmul(op: Op, g: Builder) -> Tensor:
    """sum(x) = x @ a column of ones; a long line takes two steps, so that a mean's weights stay normal in fp16"""
    lines = _lines(op, g)
    x = lines.arranged([*lines.others, *lines.axes], (-1, plane(lines.length)[1]))
    for length in reversed(plane(lines.length)):
        if length > 1:
            x = g.op("MatMul", g.reshape(x, (-1, length)), np.full((length, 1), _weight(op, length)))
    return g.reshape(x, op.output.shape)


@rewrite("ReduceSum", "ReduceMean", grade=Grade.ROUNDING)
def reduce_to_conv(op: Op, g: Builder) -> Tensor:
    """sum(x) = a 1x1 Conv of ones, with the summed axes as its input channels"""
    lines = _lines(op, g)
    x = lines.along_channels()
    sides = x.shape[2:]
    for length in plane(lines.length):
        if length > 1:
            stacked = g.reshape(x, (1, length, -1, sides[1]))
            x = g.conv(stacked, np.full((1, length, 1, 1), _weight(op, length)))
    return g.reshape(x, op.output.shape)


@rewrite("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", grade=Grade.ROUNDING)
def reduce_to_global_pool(op: Op, g: Builder) -> Tensor:
    """A mean, sum or extreme = a global pool, with each reduced line as one plane"""
    lines = _lines(op, g)
    planes = lines.as_planes()
    if op.type == "ReduceMax":
        pooled = g.op("GlobalMaxPool", planes)
    elif op.type == "ReduceMin":
        pooled = g.negated(g.op("GlobalMaxPool", g.negated(planes)))
    else:
        pooled = g.op("GlobalAveragePool", planes)
        pooled = _times(g, pooled, lines.length) if op.type == "ReduceSum" else pooled
    return g.reshape(pooled, op.output.shape)


@rewrite(*REDUCTIONS, grade=Grade.ROUNDING)
def reduce_along_height(op: Op, g: Builder) -> Tensor:
    """A reduction over any axes = one over the height of a 4-D view, with keepdims"""
    x = op.inputs[0]
    require((x.rank, op.attrs["axes"], op.attrs["keepdims"]) != (4, (2,), 1), "it has that form already")
    require(op.attrs["axes"], "it reduces no axis")
    reduced = g.op(op.type, Lines(g, x, op.attrs["axes"]).along_height(), axes=[2], keepdims=1)
    return g.reshape(reduced, op.output.shape)


@rewrite(*_PAIRWISE, grade=Grade.ROUNDING)
def reduce_axis_by_axis(op: Op, g: Builder) -> Tensor:
    """A reduction over several axes = one reduction an axis"""
    x = real_input(op) if op.type == "ReduceMean" else op.inputs[0]
    require(len(op.attrs["axes"]) > 1, "it does not reduce several axes")
    for axis in reversed(op.attrs["axes"]):
        x = g.op(op.type, x, axes=[axis], keepdims=1) if x.shape[axis] != 1 else x
    return g.reshape(x, op.output.shape)


@rewrite(*_PAIRWISE, grade=Grade.ROUNDING)
def reduce_by_halving(op: Op, g: Builder) -> Tensor:
    """A reduction = the first half combined with the second, element by element, until one value is left"""
    require(op.inputs[0].dtype.kind in ("f" if op.type == "ReduceMean" else "fiu"), "it is not a reduction of reals")
    lines = Lines(g, op.inputs[0], op.attrs["axes"])
    require(lines.length > 1, "it reduces no axis")
    x, combine = lines.along_height(), _PAIRWISE[op.type]
    # Half of a mean's factor goes first, so that in fp16 neither the sum overflows nor the terms underflow.
    share = lines.length**-0.5 if op.type == "ReduceMean" else 1
    x = g.affine(x, share)
    odd_ones = []
    while (length := x.shape[2]) > 1:
        half = length // 2
        odd_ones += [g.slice(x, 2, length - 1, length)] if length % 2 else []
        x = g.op(combine, g.slice(x, 2, 0, half), g.slice(x, 2, half, 2 * half))
    for odd_one in odd_ones:
        x = g.op(combine, x, odd_one)
    return g.reshape(g.affine(x, share), op.output.shape)


@rewrite(*_COMPOSITE, grade=Grade.ROUNDING)
def reduce_to_sum(op: Op, g: Builder) -> Tensor:
    """ReduceL2(x) = Sqrt(ReduceSum(x * x)), and likewise ReduceL1, ReduceSumSquare, ReduceLogSum, ReduceLogSumExp"""
    x, axes = real_input(op), op.attrs["axes"]
    require(axes and x.size, "it reduces nothing")

    def total(terms: Tensor) -> Tensor:
        return g.op("ReduceSum", terms, axes=axes, keepdims=op.attrs["keepdims"])

    if op.type == "ReduceL1":
        return total(g.op("Abs", x))
    if op.type == "ReduceLogSum":
        return g.op("Log", total(x))
    if op.type == "ReduceLogSumExp":
        # A finite peak keeps a line of -inf from giving inf - inf.
        largest = float(np.finfo(np.float16 if x.dtype == np.float16 else np.float32).max)
        peak = g.op("ReduceMax", x, axes=axes, keepdims=1)
        peak = peak if x.is_quantized else g.op("Clip", peak, min=-largest, max=largest)
        return g.add(g.op("Log", total(g.op("Exp", g.minus(x, peak)))), g.reshape(peak, op.output.shape))
    squares = total(g.mul(x, x))
    return g.op("Sqrt", squares) if op.type == "ReduceL2" else squares


@rewrite("ReduceLogSum", grade=Grade.ROUNDING)
def log_sum_to_mean(op: Op, g: Builder) -> Tensor:
    """ReduceLogSum(x) = Log(mean(x)) + log(n), in which no sum can leave fp16's range"""
    length = _lines(op, g).length
    mean = g.op("ReduceMean", op.inputs[0], axes=op.attrs["axes"], keepdims=op.attrs["keepdims"])
    return g.add(g.op("Log", mean), math.log(length))


@rewrite("ReduceSum", grade=Grade.ROUNDING)
def sum_to_mean(op: Op, g: Builder) -> Tensor:
    """sum(x) = mean(x) * n"""
    length = _lines(op, g).length
    return _times(g, g.op("ReduceMean", op.inputs[0], axes=op.attrs["axes"], keepdims=op.attrs["keepdims"]), length)


@rewrite("ReduceMax", "ReduceMin", grade=Grade.EXACT)
def reduce_by_opposite(op: Op, g: Builder) -> Tensor:
    """min(x) = -max(-x), and the reverse"""
    opposite = "ReduceMin" if op.type == "ReduceMax" else "ReduceMax"
    flipped = g.negated(_lines(op, g).x)
    return g.negated(g.op(opposite, flipped, axes=op.attrs["axes"], keepdims=op.attrs["keepdims"]))


@rewrite(*REDUCTIONS, grade=Grade.ROUNDING)
def drop_trivial_reduction(op: Op, g: Builder) -> Tensor:
    """A reduction of one value = that value, or its square, size or logarithm"""
    x = op.inputs[0]
    require(all(x.shape[axis] == 1 for axis in op.attrs["axes"]), "it reduces more than one value")
    if op.type == "ReduceSumSquare":
        x = g.mul(x, x)
    elif op.type in ("ReduceL1", "ReduceL2", "ReduceLogSum"):
        x = g.op("Log" if op.type == "ReduceLogSum" else "Abs", x)
    return g.reshape(x, op.output.shape)


@rewrite("CumSum", grade=Grade.ROUNDING)
def cumsum_to_matmul(op: Op, g: Builder) -> Tensor:
    """CumSum(x) = x @ a triangle of ones"""
    lines = Lines(g, real_input(op), [op.attrs["axis"]])
    require(lines.length <= _LONGEST_TRIANGLE, f"a triangle for {lines.length:,} values would be too large")
    require_unmasked(lines.x)
    triangle = np.triu(np.ones((lines.length, lines.length)), op.attrs["exclusive"])
    return lines.restored(g.op("MatMul", lines.as_matrix(), triangle.T if op.attrs["reverse"] else triangle))


@rewrite("CumSum", grade=Grade.ROUNDING)
def cumsum_by_doubling(op: Op, g: Builder) -> Tensor:
    """CumSum(x) = x plus itself shifted by 1, then that plus itself shifted by 2, 4, 8 and so on"""
    x, axis = op.inputs[0], op.attrs["axis"]
    length = x.shape[axis]
    require(length > 1 and x.size, "there is nothing to add up")

    def shifted(source: Tensor, distance: int) -> Tensor:
        zeros = g.constant(np.zeros((*x.shape[:axis], distance, *x.shape[axis + 1 :])), x.dtype)
        if op.attrs["reverse"]:
            return g.concat([g.slice(source, axis, distance, length), zeros], axis)
        return g.concat([zeros, g.slice(source, axis, 0, length - distance)], axis)

    total = shifted(x, 1) if op.attrs["exclusive"] else x
    for power in range(math.ceil(math.log2(length))):
        total = g.add(total, shifted(total, 2**power))
    return total


def _lines(op: Op, g: Builder) -> Lines:
    lines = Lines(g, real_input(op), op.attrs["axes"])
    require(lines.length > 1, "it reduces no axis")
    return lines


def _weight(op: Op, length: int) -> float:
    return 1 / length if op.type == "ReduceMean" else 1.0


def _times(g: Builder, x: Tensor, count: int) -> Tensor:
    require(count <= FLOAT16_MAX, f"a factor of {count:,} would be infinite in fp16")
    return g.affine(x, count)
