"""A fixed matrix [new length, old length] applied along one axis of a tensor, in independent forms."""

import math
from functools import partial

import numpy as np

from npufit.graph import Array, QuantParams, Tensor
from npufit.graph.work import ORDINARY_GROUPS
from npufit.rewrites.builder import Builder
from npufit.rewrites.identities.shared.arithmetic import require_unmasked
from npufit.rewrites.identities.shared.axes import cut, image_view, join, with_length
from npufit.rewrites.identities.shared.permuting import permute, permute_by_blocks
from npufit.rewrites.registry import require

MAX_AXIS_LENGTH = 4096
MAX_WEIGHTS, MAX_GROUPS = 2**20, 4 * ORDINARY_GROUPS
_INT8_MAX = 127
_TILED_FROM_WEIGHTS = 2**14


def selection(x: Tensor, axis: int, indices: Array) -> Array:
    """The matrix that picks `indices`. A negative index gives 0."""
    require(x.is_float, "its values are not real numbers")
    require(max(x.shape[axis], len(indices)) <= MAX_AXIS_LENGTH, "the axis is too long")
    return np.asarray(indices[:, None] == np.arange(x.shape[axis]), x.dtype)


def take_by_matmul(g: Builder, x: Tensor, axis: int, indices: Array) -> Tensor:
    return map_axis_by_matmul(g, x, axis, selection(x, axis, indices))


def take_by_conv(g: Builder, x: Tensor, axis: int, indices: Array) -> Tensor:
    return map_axis_by_shared_conv(g, x, axis, selection(x, axis, indices))


def fractions(g: Builder, weight: Array) -> Tensor:
    """Weights as a constant. Where they share a small denominator, such as thirteenths, 8 bits hold them exactly."""
    constant, values = g.constant(weight), np.unique(weight).astype(np.float64)
    for denominator in range(int(_INT8_MAX / max(np.abs(values).max(), 1e-3)), 0, -1):
        if np.abs(values * denominator - np.rint(values * denominator)).max() < 2e-3:
            return g.with_quant(constant, QuantParams(np.array(1 / denominator, np.float32), np.zeros((), np.int8)))
    return constant


def map_axis_by_matmul(g: Builder, x: Tensor, axis: int, matrix: Array) -> Tensor:
    require_unmasked(x)
    order = [*(other for other in range(x.rank) if other != axis), axis]
    moved = permute(g, x, order)
    rows = g.reshape(moved, image_view(moved.shape, x.rank - 1)[0])
    product = g.op("MatMul", rows, fractions(g, np.ascontiguousarray(matrix.T)))
    return permute(g, g.reshape(product, (*moved.shape[:-1], -1)), np.argsort(order).tolist())


def map_axis_by_shared_conv(g: Builder, x: Tensor, axis: int, matrix: Array, *, by_slices: bool = False) -> Tensor:
    """Move the axis to the channels, apply an ungrouped 1x1 Conv, and move it back."""
    require_unmasked(x)
    move = partial(permute_by_blocks, by_slices=True) if by_slices else permute
    order = [axis, *(other for other in range(x.rank) if other != axis)]
    moved = move(g, x, order)
    rest = [size for size in moved.shape[1:] if size != 1] or [1]
    planes = g.reshape(moved, (1, x.shape[axis], -1, rest[-1]))
    mapped = g.conv(planes, fractions(g, matrix[:, :, None, None]))
    return move(g, g.reshape(mapped, (len(matrix), *moved.shape[1:])), np.argsort(order).tolist())


def map_axis_by_conv(g: Builder, x: Tensor, axis: int, matrix: Array) -> Tensor:
    """By grouped 1x1 Convs over [1, everything up to the axis, 1, the rest], so that no data has to be transposed."""
    require_unmasked(x)
    outer = math.prod(x.shape[:axis])
    blocks = _diagonal_blocks(matrix)
    tiles = [(0, x.shape[axis], blocks)]
    if outer * blocks.size > _TILED_FROM_WEIGHTS:
        banded = [_band(rows) for rows in np.array_split(matrix, min(g.parameters.max_parts, len(matrix)))]
        if 2 * sum(tile.size for *_, tile in banded) < blocks.size:
            tiles = banded
    weights = outer * sum(tile.size for *_, tile in tiles)
    require(weights <= MAX_WEIGHTS, f"its Conv would need more than {MAX_WEIGHTS:,} weights")
    return join(g, [_grouped_conv(g, cut(g, x, axis, start, end), axis, tile) for start, end, tile in tiles], axis)


def _grouped_conv(g: Builder, x: Tensor, axis: int, blocks: Array) -> Tensor:
    outer = math.prod(x.shape[:axis])
    require(outer * len(blocks) <= MAX_GROUPS, f"its Conv would need more than {MAX_GROUPS:,} groups")
    weight = np.tile(blocks.reshape(-1, blocks.shape[2]), (outer, 1))[:, :, None, None]
    planes = g.reshape(x, (1, outer * x.shape[axis], 1, -1))
    return g.reshape(g.conv(planes, fractions(g, weight), group=outer * len(blocks)), with_length(x.shape, axis, -1))


def _band(rows: Array) -> tuple[int, int, Array]:
    """The stretch of the input that some rows read, with their weights for it."""
    used = np.flatnonzero(rows.any(0))
    start, end = (int(used[0]), int(used[-1]) + 1) if used.size else (0, 1)
    return start, end, rows[None, :, start:end]


def _diagonal_blocks(matrix: Array) -> Array:
    """The most equal-sized diagonal blocks [count, rows, columns] that hold all of its weights."""
    common = math.gcd(*matrix.shape)
    for count in (count for count in range(common, 0, -1) if common % count == 0):
        tiles = matrix.reshape(count, len(matrix) // count, count, -1)
        blocks: Array = tiles[np.arange(count), :, np.arange(count)]
        if np.count_nonzero(blocks) == np.count_nonzero(matrix):
            break
    return blocks
