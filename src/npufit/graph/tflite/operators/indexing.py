"""Operators that pick values by position, and those that make tensors from sizes."""

import math
from collections.abc import Sequence

import numpy as np
from onnx import numpy_helper

from npufit.graph.node import Array
from npufit.graph.tflite import layout
from npufit.graph.tflite.operators.reductions import cast
from npufit.graph.tflite.operators.reshaping import reshaped
from npufit.graph.tflite.table import Call, LayoutNeed, converts, require
from npufit.graph.tflite.writing import LONGEST_AXIS, Value, Writer, constant

_BEFORE_THE_FIRST = -(2**31)


def _sliced(w: Writer, x: Value, picks: Sequence[range]) -> Value:
    """One range for each of the file's axes."""
    cuts = sorted((x.axis(axis), pick) for axis, pick in enumerate(picks) if pick != range(x.shape[axis]))
    if not cuts:
        return x
    ranges = [pick or range(0) for _, pick in cuts]
    starts, ends = [pick.start for pick in ranges], [p.stop if p.stop >= 0 else _BEFORE_THE_FIRST for p in ranges]
    settings = (starts, ends, [axis for axis, _ in cuts], [pick.step for pick in ranges])
    return w.move("Slice", x, *map(constant, settings))


@converts("SLICE", layout=LayoutNeed.ANY)
def plain_slice(op: Call, w: Writer) -> Value:
    parts = zip(op[0].shape, w.ints(op[1]), w.ints(op[2]), strict=True)
    return _sliced(
        w, op[0], [range(size)[start : None if count < 0 else start + count] for size, start, count in parts]
    )


@converts("STRIDED_SLICE", layout=LayoutNeed.ANY)
def strided_slice(op: Call, w: Writer) -> Value:
    x, specs = op[0], list(zip(w.ints(op[1]), w.ints(op[2]), w.ints(op[3]), strict=True))
    picks: list[range] = []
    shape: list[int] = []

    def has(mask: str, at: int) -> bool:
        return bool(op.option(f"{mask}Mask") >> at & 1)

    def keep_whole(count: int) -> None:
        sizes = x.shape[len(picks) : len(picks) + count]
        shape.extend(sizes)
        picks.extend(map(range, sizes))

    for at, (start, stop, step) in enumerate(specs):
        if has("ellipsis", at):
            keep_whole(x.rank - len(picks) - sum(not has("newAxis", later) for later in range(at + 1, len(specs))))
        elif has("newAxis", at):
            shape.append(1)
        elif has("shrinkAxis", at):
            index = 0 if has("begin", at) else range(x.shape[len(picks)])[start]
            picks.append(range(index, index + 1))
        else:
            stop += start if op.option("offset") else 0
            limits = slice(None if has("begin", at) else start, None if has("end", at) else stop, step)
            picks.append(range(x.shape[len(picks)])[limits])
            shape.append(len(picks[-1]))
    keep_whole(x.rank)
    result = _sliced(w, x, picks)
    return result if result.shape == tuple(shape) else reshaped(op, w, result, tuple(shape))


@converts("REVERSE_V2", layout=LayoutNeed.ANY)
def reverse(op: Call, w: Writer) -> Value:
    axes = {range(op[0].rank)[axis] for axis in w.ints(op[1])}
    return _sliced(w, op[0], [range(size)[:: -1 if axis in axes else 1] for axis, size in enumerate(op[0].shape)])


def _gathered(w: Writer, kind: str, x: Value, indices: Value, **attributes: int) -> Value:
    """Scales per row of a table do not follow the rows that are picked."""
    result = w.node(kind, x, indices, order=(), **attributes)
    return w.rounded(result, x.quant) if x.quant and x.array is None else result


def _indices(w: Writer, x: Value) -> Value:
    return w.filed(x) if x.dtype in (np.int32, np.int64) else cast(w, w.filed(x), np.int64)


@converts("GATHER", layout=LayoutNeed.ANY)
def gather(op: Call, w: Writer) -> Value:
    x, indices, batches = op[0], _indices(w, op[1]), op.option("batchDims")
    axis = range(x.rank)[op.option("axis")]
    if batches:
        require(axis == batches % indices.rank, "it gathers in batches along a later axis")
        listed = w.relabelled(cast(w, indices, np.int64), (*indices.shape, 1))
        return _gathered(w, "GatherND", w.filed(x), listed, batch_dims=axis)
    if indices.rank > 1:
        return _gathered(w, "Gather", w.filed(x), indices, axis=axis)
    order = x.order if indices.rank else layout.without(x.order, {axis})
    return w.node("Gather", x, indices, order=order, axis=x.axis(axis))


@converts("EMBEDDING_LOOKUP")
def embedding_lookup(op: Call, w: Writer) -> Value:
    return _gathered(w, "Gather", w.filed(op[1]), _indices(w, op[0]), axis=0)


@converts("GATHER_ND")
def gather_nd(op: Call, w: Writer) -> Value:
    return _gathered(w, "GatherND", w.filed(op[0]), cast(w, w.filed(op[1]), np.int64))


@converts("SCATTER_ND")
def scatter_nd(op: Call, w: Writer) -> Value:
    indices, updates = cast(w, w.filed(op[0]), np.int64), w.filed(op[1])
    return w.node("ScatterND", _filled(w, w.ints(op[2]), np.zeros(1, updates.dtype)), indices, updates, reduction="add")


@converts("DYNAMIC_UPDATE_SLICE")
def dynamic_update_slice(op: Call, w: Writer) -> Value:
    """As in a key and value cache. The update is spread over the whole tensor, and taken where it belongs."""
    x, spread, starts = w.filed(op[0]), w.filed(op[1]), cast(w, op[2], np.int64)
    is_inside = None
    for axis, (size, length) in enumerate(zip(x.shape, spread.shape, strict=True)):
        if length == size:
            continue
        require(0 < length < size <= LONGEST_AXIS, "its update is empty or its axis too long")
        start = w.node("Clip", w.node("Gather", starts, constant(axis)), constant(0), constant(size - length))
        offsets = w.node("Sub", constant(np.arange(size)), start)
        nearest = w.node("Clip", offsets, constant(0), constant(length - 1))
        spread = w.move("Gather", spread, nearest, axis=axis)
        along = w.relabelled(w.node("Equal", offsets, nearest), (size,) + (1,) * (x.rank - 1 - axis))
        is_inside = w.node("And", is_inside, along) if is_inside else along
    return w.node("Where", is_inside, spread, x) if is_inside else spread


@converts("ONE_HOT")
def one_hot(op: Call, w: Writer) -> Value:
    """ONNX's OneHot counts a negative index from the end, where TFLite's sets nothing."""
    x, depth = w.filed(op[0]), w.ints(op[1])[0]
    axis = range(x.rank + 1)[op.option("axis")]
    classes = w.node("Range", *(constant(value, x.dtype) for value in (0, depth, 1)))
    column = w.relabelled(classes, (depth,) + (1,) * (x.rank - axis))
    is_set = w.node("Equal", w.relabelled(x, (*x.shape[:axis], 1, *x.shape[axis:])), column)
    return w.node("Where", is_set, op[2], op[3])


@converts("SHAPE", "RANK", layout=LayoutNeed.ANY)
def shape_of(op: Call, w: Writer) -> Value:
    sizes = np.array(op[0].shape if op.type == "SHAPE" else op[0].rank, op.stored.outputs[0].dtype)
    return w.node("Constant", value=sizes)


@converts("BROADCAST_ARGS")
def broadcast_args(op: Call, w: Writer) -> Value:
    return w.node("Constant", value=np.array(np.broadcast_shapes(w.ints(op[0]), w.ints(op[1])), op[0].dtype))


def _filled(w: Writer, shape: Sequence[int], value: Array) -> Value:
    return w.node("ConstantOfShape", constant(shape), value=numpy_helper.from_array(value.reshape(1)))


@converts("FILL")
def fill(op: Call, w: Writer) -> Value:
    return w.node("Expand", op[1], constant(w.ints(op[0])))


@converts("ZEROS_LIKE", layout=LayoutNeed.ANY)
def zeros_like(op: Call, w: Writer) -> Value:
    return _filled(w, op[0].shape, np.zeros(1, op[0].dtype))


@converts("RANGE")
def arange(op: Call, w: Writer) -> Value:
    start, limit, step = (w.array(op[slot]).reshape(()) for slot in range(3))
    if not step or not math.isfinite((float(limit) - float(start)) / float(step)):
        raise ValueError("its range has no end")
    return w.node("Range", *(constant(value, op[0].dtype) for value in (start, limit, step)))
