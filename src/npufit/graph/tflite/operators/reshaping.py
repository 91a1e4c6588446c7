"""Operators that give the same values another shape, or join, part and pad them."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from npufit.graph.node import Shape
from npufit.graph.tflite import layout
from npufit.graph.tflite.operators.activations import activated
from npufit.graph.tflite.operators.arithmetic import shared_order
from npufit.graph.tflite.operators.products import columns_of
from npufit.graph.tflite.table import Call, LayoutNeed, converts, require
from npufit.graph.tflite.writing import LONGEST_AXIS, Value, Writer, constant

_REFLECT = 0


def reshaped(op: Call, w: Writer, x: Value, shape: Shape) -> Value:
    """`x` under another shape of the file's, moving data only if it must."""
    if math.prod(shape) != math.prod(x.shape) or min(shape, default=0) < 0:
        raise ValueError(f"{math.prod(x.shape)} elements cannot take the shape {list(shape)}")
    filed, first = layout.as_filed(len(shape)), layout.channels_first(len(shape))
    # A Transpose that is put off may never be needed, as after a reduction, or serve several parts of a Concat.
    liked = (first, filed) if op.leads_to_channels_first else (filed, first) if op.merges_transposes else (filed,)
    free = layout.after_reshape(x.shape, x.order, shape)
    order = next((one for one in liked if free is not None and layout.same_memory(shape, free, one)), None)
    if order is None and op.leads_to_channels_first and op.merges_transposes:
        order = free
    if order is None:
        if shape[1:] == (op.dense_depth,) and (columns := columns_of(x, shape[0])) is not None:
            return replace(w.move("Reshape", x, constant(shape), order=filed), columns=columns)
        # One Transpose before it may leave the result as it will be wanted.
        source = layout.after_reshape(shape, first, x.shape) if op.leads_to_channels_first else None
        x, order = (w.filed(x), filed) if source is None else (w.laid_out(x, source), first)
    dims = layout.permuted(shape, order)
    if dims == x.dims and op.merges_transposes:
        return replace(x, order=order)
    return w.move("Reshape", x, constant(dims), order=order, **({"allowzero": 1} if 0 in dims else {}))


def _logical(op: Call) -> tuple[Shape, Shape]:
    """The file's shape of the first operand, and the axis that we add to a complex one."""
    stored = op.stored.inputs[0]
    return (op[0].shape[:-1], (2,)) if stored and stored.type == "complex64" else (op[0].shape, ())


@converts("RESHAPE", layout=LayoutNeed.ANY, takes_complex=True)
def reshape(op: Call, w: Writer) -> Value:
    (old, parts), given, stated = _logical(op), op.optional(1), op.option("newShape", None)
    if given and given.rank == 1:
        shape = w.ints(given)
    else:
        shape = [] if stated is None or list(stated) == [0] else [int(size) for size in stated]
    if -1 in shape:
        shape[shape.index(-1)] = math.prod(old) // max(-math.prod(shape), 1)
    return reshaped(op, w, op[0], (*shape, *parts))


@converts("SQUEEZE", layout=LayoutNeed.ANY, takes_complex=True)
def squeeze(op: Call, w: Writer) -> Value:
    (old, parts), stated = _logical(op), op.option("squeezeDims", None)
    axes = {range(len(old))[axis] for axis in (() if stated is None else stated)}
    kept = [size for axis, size in enumerate(old) if (axis not in axes if axes else size != 1)]
    return reshaped(op, w, op[0], (*kept, *parts))


@converts("EXPAND_DIMS", layout=LayoutNeed.ANY, takes_complex=True)
def expand_dims(op: Call, w: Writer) -> Value:
    old, parts = _logical(op)
    axis = range(len(old) + 1)[w.ints(op[1])[0]]
    return reshaped(op, w, op[0], (*old[:axis], 1, *old[axis:], *parts))


@converts("TRANSPOSE")
def transpose(op: Call, w: Writer) -> Value:
    x = op[0]
    perm = tuple(range(x.rank)[axis] for axis in w.ints(op[1]))
    if sorted(perm) != list(range(x.rank)):
        raise ValueError(f"{list(perm)} is no order of {x.rank} axes")
    if x.array is not None:
        return replace(w.laid_out(x, perm), order=layout.as_filed(x.rank))
    if op.merges_transposes:  # nothing moves until an operator needs a certain order
        return replace(x, order=tuple(map(perm.index, x.order)))
    return w.move("Transpose", w.filed(x), perm=perm)


@converts("CONCATENATION", layout=LayoutNeed.ANY)
def concatenation(op: Call, w: Writer) -> Value:
    order = shared_order(w, op.all())
    parts = [w.laid_out(x, order) for x in op.all()]
    return activated(op, w, w.node("Concat", *parts, axis=parts[0].axis(op.option("axis"))))


@converts("PACK", layout=LayoutNeed.ANY)
def pack(op: Call, w: Writer) -> Value:
    order = shared_order(w, op.all())
    axis = range(len(order) + 1)[op.option("axis")]
    shifted = [one + (one >= axis) for one in order]
    place = shifted.index(axis - 1) + 1 if 0 < axis < len(order) else axis  # next to its neighbour in the file
    packed = (*shifted[:place], axis, *shifted[place:])
    dims = layout.permuted((*op[0].shape[:axis], 1, *op[0].shape[axis:]), packed)
    return w.node("Concat", *(w.relabelled(w.laid_out(x, order), dims, packed) for x in op.all()), axis=place)


def _split(w: Writer, x: Value, file_axis: int, sizes: Sequence[int]) -> list[Value]:
    return w.nodes("Split", [x, constant(sizes)], len(sizes), axis=x.axis(file_axis))


@converts("SPLIT", layout=LayoutNeed.ANY)
def split(op: Call, w: Writer) -> list[Value]:
    axis, count = w.ints(op[0])[0], len(op.stored.outputs)
    return _split(w, op[1], axis, [op[1].shape[axis] // count] * count)


@converts("SPLIT_V", layout=LayoutNeed.ANY)
def split_v(op: Call, w: Writer) -> list[Value]:
    sizes, axis = w.ints(op[1]), w.ints(op[2])[0]
    if len(sizes) != len(op.stored.outputs):
        raise ValueError("it has not one size for each result")
    return _split(w, op[0], axis, [op[0].shape[axis] - sum(sizes) - 1 if size < 0 else size for size in sizes])


@converts("UNPACK", layout=LayoutNeed.ANY)
def unpack(op: Call, w: Writer) -> list[Value]:
    x = op[0]
    axis = range(x.rank)[op.option("axis")]
    order = layout.without(x.order, {axis})
    dims = layout.permuted(x.shape[:axis] + x.shape[axis + 1 :], order)
    parts = _split(w, x, axis, [1] * len(op.stored.outputs))
    return [w.relabelled(w.rounded(part, x.quant), dims, order) for part in parts]


def _pairs(w: Writer, setting: Value) -> list[Sequence[int]]:
    values = w.ints(setting)
    return list(zip(values[::2], values[1::2], strict=True))


def _padded(w: Writer, x: Value, pairs: Sequence[Sequence[int]], value: Value | None = None, **mode: str) -> Value:
    if len(pairs) != x.rank:
        raise ValueError("it has not two pads for each axis")
    pads = [pair[side] for side in (0, 1) for pair in layout.permuted(pairs, x.order)]
    return w.move("Pad", x, constant(pads), *filter(None, [value]), order=None, **mode)


@converts("PAD", "PADV2", "MIRROR_PAD", layout=LayoutNeed.ANY)
def pad(op: Call, w: Writer) -> Value:
    x, pairs = op[0], _pairs(w, op[1])
    if op.leads_to_channels_first and x.rank == 4 and x.order == layout.as_filed(4):
        x = w.laid_out(x, layout.channels_first(4))  # importers merge a Pad into the window that directly follows it
    if op.type != "MIRROR_PAD":
        value = op.optional(2)
        if value:
            value = constant(w.array(value).reshape(()), x.dtype) if w.is_constant(value) else w.relabelled(value, ())
        return _padded(w, x, pairs, value)
    if op.option("mode") == _REFLECT:
        return _padded(w, x, pairs, mode="reflect")
    if max(map(max, pairs)) <= 1:
        return _padded(w, x, pairs, mode="edge")
    for axis, (size, pair) in enumerate(zip(x.shape, pairs)):
        if max(pair) > size:
            raise ValueError("it pads by more than there is to mirror")
        if any(pair):
            require(size <= LONGEST_AXIS, "the axis is too long")
            x = w.move("Gather", x, constant(np.pad(np.arange(size), pair, "symmetric")), axis=x.axis(axis))
    return x


@converts("TILE", layout=LayoutNeed.ANY)
def tile(op: Call, w: Writer) -> Value:
    return w.move("Tile", op[0], constant(layout.permuted(w.ints(op[1]), op[0].order)))


@converts("BROADCAST_TO", layout=LayoutNeed.ANY)
def broadcast_to(op: Call, w: Writer) -> Value:
    shape = w.ints(op[1])
    x = op[0] if op[0].rank == len(shape) else w.filed(op[0])
    return w.move("Expand", x, constant(layout.permuted(shape, x.order) if x.rank == len(shape) else shape))


def _with_blocks(op: Call, w: Writer) -> tuple[Value, list[int], list[Sequence[int]]]:
    x, blocks = op[0], w.ints(op[1])
    require(x.rank == len(blocks) + 2, "it has not one block size for each spatial axis")
    return w.laid_out(x, layout.channels_first(x.rank)), blocks, _pairs(w, op[2])


@converts("SPACE_TO_BATCH_ND", layout=LayoutNeed.CHANNELS_FIRST)
def space_to_batch(op: Call, w: Writer) -> Value:
    x, blocks, pairs = _with_blocks(op, w)
    x = _padded(w, x, [(0, 0), *pairs, (0, 0)]) if np.any(pairs) else x
    batch, *sizes, channels = x.shape
    counts = [size // block for size, block in zip(sizes, blocks)]
    parted = w.move("Reshape", x, constant([batch, channels, *np.ravel([counts, blocks], "F")]))
    moved = w.move("Transpose", parted, perm=[*range(3, parted.rank, 2), 0, 1, *range(2, parted.rank, 2)])
    return w.move("Reshape", moved, constant([batch * math.prod(blocks), channels, *counts]), order=x.order)


@converts("BATCH_TO_SPACE_ND", layout=LayoutNeed.CHANNELS_FIRST)
def batch_to_space(op: Call, w: Writer) -> Value:
    x, blocks, crops = _with_blocks(op, w)
    stacked, *counts, channels = x.shape
    batch, spatial = stacked // math.prod(blocks), len(blocks)
    parted = w.move("Reshape", x, constant([*blocks, batch, channels, *counts]))
    pairs = (axis for block in range(spatial) for axis in (spatial + 2 + block, block))
    moved = w.move("Transpose", parted, perm=[spatial, spatial + 1, *pairs])
    sizes = [count * block for count, block in zip(counts, blocks)]
    whole = w.move("Reshape", moved, constant([batch, channels, *sizes]), order=x.order)
    if not np.any(crops):
        return whole
    starts, ends = [crop[0] for crop in crops], [size - crop[1] for size, crop in zip(sizes, crops)]
    return w.move("Slice", whole, constant(starts), constant(ends), constant(range(2, x.rank)))
