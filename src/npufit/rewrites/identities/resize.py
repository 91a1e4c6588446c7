"""Resize as fixed linear maps. ONNX Runtime itself supplies the weights, so every mode and coordinate rule is met."""

import math

import numpy as np

from npufit.graph import Array, Op, Tensor
from npufit.rewrites.builder import Builder
from npufit.rewrites.registry import Grade, require, rewrite

MAX_AXIS_LENGTH = 4096
MAX_WEIGHTS = 2**24


@rewrite("Resize", grade=Grade.ROUNDING)
def resize_axis_to_conv(op: Op, g: Builder) -> Tensor:
    """Resize along one axis = Reshape that puts the axis on the channels, a fixed 1x1 Conv, Reshape back

    It needs no stride and no Transpose. The Conv is grouped wherever the weights fall apart into equal blocks.
    """
    x = op.inputs[0]
    for axis, matrix in resize_matrices(op).items():
        x = map_axis_by_conv(g, x, axis, matrix)
    return x


def resize_matrices(op: Op) -> dict[int, Array]:
    """For each axis that changes, the matrix [new length, old length] that does it. Shrinking axes come first."""
    x, matrices = op.inputs[0], {}
    require(x.is_float, "it resizes integers, which round differently")
    require(op.attrs["coordinate_transformation_mode"] != "tf_crop_and_resize", "it crops and extrapolates")
    require(op.attrs["keep_aspect_ratio_policy"] == "stretch", "its sizes depend on the aspect ratio")
    require(op.attrs["scales"] and op.output.size, "its result is empty")
    for axis in sorted(range(x.rank), key=lambda axis: op.attrs["scales"][axis]):
        require(op.attrs["scales"][axis] == 1 or x.shape[axis] <= MAX_AXIS_LENGTH, "the resized axis is too long")
        if op.attrs["scales"][axis] != 1:
            matrices[axis] = _response(op, axis)
    return matrices


def _response(op: Op, axis: int) -> Array:
    """Resize an identity matrix along its rows, with the operator's own settings."""
    length, g = op.inputs[0].shape[axis], Builder(op)
    # The identity's columns lie on the channel axis, which no mode interpolates.
    basis = np.eye(length, dtype=np.float32).reshape(1, length, length, 1)
    by_scale = (1, 1, op.attrs["scales"][axis], 1)
    by_size = (1, length, op.output.shape[axis], 1)
    ratio = {"sizes": by_size} if "sizes" in op.given else {"scales": by_scale}
    return g.like(op, g.constant(basis), **ratio).value.reshape(length, -1).T.astype(op.inputs[0].dtype)


def map_axis_by_conv(g: Builder, x: Tensor, axis: int, matrix: Array) -> Tensor:
    """`matrix` applied along `axis`, by a grouped 1x1 Conv over [1, everything up to the axis, 1, the rest]."""
    shape = (*x.shape[:axis], len(matrix), *x.shape[axis + 1 :])
    outer, inner = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    blocks = _diagonal_blocks(matrix)
    require(outer * blocks.size <= MAX_WEIGHTS, f"its Conv would need more than {MAX_WEIGHTS:,} weights")
    weight = np.tile(blocks.reshape(len(matrix), -1), (outer, 1))[:, :, None, None]
    planes = g.reshape(x, (1, outer * x.shape[axis], 1, inner))
    return g.reshape(g.conv(planes, weight, group=outer * len(blocks)), shape)


def _diagonal_blocks(matrix: Array) -> Array:
    """The most equal-sized diagonal blocks [count, rows, columns] that hold all of its weights."""
    common = math.gcd(*matrix.shape)
    for count in (count for count in range(common, 0, -1) if common % count == 0):
        tiles = matrix.reshape(count, len(matrix) // count, count, -1)
        blocks: Array = tiles[np.arange(count), :, np.arange(count)]
        if np.count_nonzero(blocks) == np.count_nonzero(matrix):
            break
    return blocks
