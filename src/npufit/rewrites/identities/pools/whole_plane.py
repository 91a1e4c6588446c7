"""GlobalAveragePool and GlobalMaxPool, over planes of any size."""

import math

import numpy as np

from npufit.graph import Op, Tensor
from npufit.rewrites.builder import Builder
from npufit.rewrites.identities.shared.arithmetic import FLOAT16_TINY
from npufit.rewrites.identities.shared.axes import cut, join, pad
from npufit.rewrites.identities.shared.lines import near_root
from npufit.rewrites.registry import Grade, require, rewrite

_GLOBAL_POOLS = ("GlobalAveragePool", "GlobalMaxPool")
_SMALL_PLANE = 64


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
