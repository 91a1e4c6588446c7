"""Transpose at a low rank and without a Transpose, and the moves between depth and space."""

import math
from collections.abc import Sequence

import numpy as np

from npufit.graph import Array, Op, Shape, Tensor
from npufit.rewrites.builder import Builder
from npufit.rewrites.identities.shared.arithmetic import require_unmasked
from npufit.rewrites.identities.shared.permuting import permute, permute_by_blocks
from npufit.rewrites.registry import Grade, of_type, require, rewrite

_DEPTH_MOVES = ("DepthToSpace", "SpaceToDepth")
_MAX_INDICES = 2**20
_MAX_CHANNELS = 2048  # the weights are their square


@rewrite("Transpose", *_DEPTH_MOVES, grade=Grade.EXACT)
def transpose_to_plane_swaps(op: Op, g: Builder) -> Tensor:
    """Transpose = Transposes at rank 4 with a batch of 1, each of which moves one block of axes to the end"""
    view, perm = _as_transpose(op)
    result = permute_by_blocks(g, g.reshape(op.inputs[0], view), perm)
    steps = [step for step in g.draft.ops() if step.type == "Transpose"]
    is_same = op.type == "Transpose" and len(steps) == 1 and steps[0].inputs[0].shape == view
    require(not is_same, "it moves one block of axes already")
    return g.reshape(result, op.output.shape)


@rewrite("Transpose", *_DEPTH_MOVES, grade=Grade.EXACT)
def transpose_to_slices(op: Op, g: Builder) -> Tensor:
    """Transpose = Split along one axis and Concat along the other, once for each small factor of the axis's length"""
    view, perm = _as_transpose(op)
    return g.reshape(permute_by_blocks(g, g.reshape(op.inputs[0], view), perm, by_slices=True), op.output.shape)


# An index for every element is slow on any device, however few nodes it takes.
@rewrite("Transpose", *_DEPTH_MOVES, grade=Grade.EXACT, needs_evidence=True)
def transpose_to_gather(op: Op, g: Builder) -> Tensor:
    """Transpose = Gather with constant indices, over the axes that move, flattened"""
    view, perm = _as_transpose(op)
    moved = [axis for axis, source in enumerate(perm) if axis != source]
    require(moved, "no axis moves")
    first, end = moved[0], moved[-1] + 1
    count = math.prod(view[first:end])
    require(count <= _MAX_INDICES, f"it would take more than {_MAX_INDICES:,} indices")
    indices = np.arange(count).reshape(view[first:end]).transpose([axis - first for axis in perm[first:end]])
    rows = g.reshape(op.inputs[0], (math.prod(view[:first]), count, -1))
    return g.reshape(g.op("Gather", rows, indices.reshape(-1), axis=1), op.output.shape)


@rewrite("Transpose", grade=Grade.EXACT)
def merge_transposes(op: Op, g: Builder) -> Tensor:
    """Transpose(Transpose(x)) = one Transpose, or none"""
    first, second = op.inputs[0].producer, op
    if first is None or first.type != "Transpose":
        first, second = op, of_type(op.only_consumer, ["Transpose"], "no other Transpose is next to it")
    g.absorb(first, second)
    return g.transpose(first.inputs[0], [first.attrs["perm"][axis] for axis in second.attrs["perm"]])


@rewrite(*_DEPTH_MOVES, grade=Grade.EXACT)
def depth_move_to_transpose(op: Op, g: Builder) -> Tensor:
    """DepthToSpace or SpaceToDepth = Reshape to rank 6, Transpose, Reshape"""
    view, perm = _as_transpose(op)
    return g.reshape(g.transpose(g.reshape(op.inputs[0], view), perm), op.output.shape)


@rewrite(*_DEPTH_MOVES, grade=Grade.ROUNDING)
def depth_move_to_conv(op: Op, g: Builder) -> Tensor:
    """SpaceToDepth = a Conv, and DepthToSpace = a ConvTranspose, whose weights of 0 and 1 route each value"""
    x, block = op.inputs[0], op.attrs["blocksize"]
    require(x.is_float, "its values are not real numbers")
    deep = max(x.shape[1], op.output.shape[1])
    require(deep <= _MAX_CHANNELS, "it has too many channels")
    require_unmasked(x)
    weight: Array = np.eye(deep, dtype=x.dtype)
    if op.attrs.get("mode") == "CRD":
        weight = weight.reshape(deep, -1, block, block)
    else:
        weight = weight.reshape(deep, block, block, -1).transpose(0, 3, 1, 2)
    settings = {"kernel_shape": (block, block), "strides": (block, block), "pads": (0, 0, 0, 0)}
    return g.op("ConvTranspose" if op.type == "DepthToSpace" else "Conv", x, weight, **settings)


@rewrite("DepthToSpace", grade=Grade.EXACT)
def depth_to_space_other_mode(op: Op, g: Builder) -> Tensor:
    """DepthToSpace in CRD order = a channel shuffle, then DepthToSpace in DCR order, and the other way round"""
    x, block, is_crd = op.inputs[0], op.attrs["blocksize"], op.attrs.get("mode") == "CRD"
    batch, _, height, width = x.shape
    halves = (op.output.shape[1], block**2) if is_crd else (block**2, op.output.shape[1])
    shuffled = permute(g, g.reshape(x, (batch, *halves, height, width)), (0, 2, 1, 3, 4))
    return g.op("DepthToSpace", g.reshape(shuffled, x.shape), blocksize=block, mode="DCR" if is_crd else "CRD")


@rewrite("DepthToSpace", grade=Grade.ROUNDING)
def depth_to_space_after_conv(op: Op, g: Builder) -> Tensor:
    """DepthToSpace = a 1x1 Conv that sorts the channels, then DepthToSpace in DCR order, which importers fuse"""
    x, block, producer = op.inputs[0], op.attrs["blocksize"], op.inputs[0].producer
    require(x.is_float and x.shape[1] <= _MAX_CHANNELS, "its values are not real numbers, or it has too many channels")
    require_unmasked(x)
    order = np.arange(x.shape[1])
    if op.attrs.get("mode") == "CRD":
        order = order.reshape(-1, block**2).T.reshape(-1)
    else:
        require(not producer or producer.type != "Conv", "a Conv is before it already")
    weight = np.eye(len(order), dtype=x.dtype)[order, :, None, None]
    return g.op("DepthToSpace", g.with_quant(g.conv(x, weight), x.quant), blocksize=block)


def _as_transpose(op: Op) -> tuple[Shape, Sequence[int]]:
    """The view of its input, and the order of that view's axes in its result."""
    if op.type == "Transpose":
        return op.inputs[0].shape, op.attrs["perm"]
    return depth_move_axes(op.type, op.attrs.get("mode", "DCR"), op.inputs[0].shape, op.attrs["blocksize"])


def depth_move_axes(op_type: str, mode: str, shape: Shape, block: int) -> tuple[Shape, Sequence[int]]:
    batch, depth, height, width = shape
    if op_type == "SpaceToDepth":
        order = (0, 1, 3, 5, 2, 4) if mode == "CRD" else (0, 3, 5, 1, 2, 4)
        return (batch, depth, height // block, block, width // block, block), order
    if mode == "CRD":
        return (batch, depth // block**2, block, block, height, width), (0, 1, 4, 2, 5, 3)
    return (batch, block, block, depth // block**2, height, width), (0, 3, 4, 1, 5, 2)
