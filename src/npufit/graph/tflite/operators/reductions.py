"""Operators that sum, rank or normalise along axes."""

from typing import Any

import numpy as np
from onnx import helper

from npufit.graph.tflite import layout
from npufit.graph.tflite.table import Call, LayoutNeed, converts, require
from npufit.graph.tflite.writing import FLOAT, Value, Writer, constant

_REDUCTIONS = {
    **{"MEAN": "ReduceMean", "SUM": "ReduceSum", "REDUCE_PROD": "ReduceProd"},
    **{"REDUCE_MAX": "ReduceMax", "REDUCE_MIN": "ReduceMin", "REDUCE_ANY": "ReduceMax", "REDUCE_ALL": "ReduceMin"},
}
_AXES_AS_INPUT_SINCE = 18
_L2_EPSILON = 1e-6  # LiteRT's floor under the norm


def cast(w: Writer, x: Value, dtype: Any) -> Value:
    wanted = np.dtype(dtype)
    if x.dtype == wanted:
        return x
    if x.array is not None and not x.quant:
        return constant(w.array(x), wanted, x.name)
    return w.node("Cast", x, to=helper.np_dtype_to_tensor_dtype(wanted))


def reduced(w: Writer, kind: str, x: Value, file_axes: set[int], *, keep: bool) -> Value:
    axes, order = sorted(map(x.axis, file_axes)), x.order if keep else layout.without(x.order, file_axes)
    if kind == "ReduceSum" or w.graph.opset >= _AXES_AS_INPUT_SINCE:
        return w.node(kind, x, constant(axes), order=order, keepdims=int(keep))
    return w.node(kind, x, order=order, axes=axes, keepdims=int(keep))


@converts(*_REDUCTIONS, layout=LayoutNeed.ANY)
def reduction(op: Call, w: Writer) -> Value:
    x, keep = op[0], bool(op.option("keepDims"))
    axes = {x.order[x.axis(axis)] for axis in w.ints(op[1])} if x.rank else set()
    if not axes:
        return x
    if op.type == "MEAN" and x.dtype.kind == "f" and x.order == layout.channels_first(4) and axes == {1, 2}:
        pooled = w.node("GlobalAveragePool", x)
        return pooled if keep else w.relabelled(w.rounded(pooled, op.quant), (x.shape[0], x.shape[3]))
    if x.dtype == bool:
        return cast(w, reduced(w, _REDUCTIONS[op.type], cast(w, x, np.int32), axes, keep=keep), bool)
    return reduced(w, _REDUCTIONS[op.type], x, axes, keep=keep)


@converts("ARG_MAX", "ARG_MIN", layout=LayoutNeed.ANY)
def arg_extreme(op: Call, w: Writer) -> Value:
    x = cast(w, op[0], np.int32) if op[0].dtype == bool else op[0]
    axis = x.axis(w.ints(op[1])[0])
    order = layout.without(x.order, {x.order[axis]})
    found = w.node("ArgMax" if op.type == "ARG_MAX" else "ArgMin", x, order=order, axis=axis, keepdims=0)
    return cast(w, found, op.stored.outputs[0].dtype)


@converts("TOPK_V2")
def top_k(op: Call, w: Writer) -> list[Value]:
    values, indices = w.nodes("TopK", [w.filed(op[0]), constant(w.ints(op[1])[:1])], 2, axis=-1)
    return [values, cast(w, indices, op.stored.outputs[1].dtype)]


@converts("CUMSUM", layout=LayoutNeed.ANY)
def cumulative_sum(op: Call, w: Writer) -> Value:
    axis = constant(op[0].axis(w.ints(op[1])[0]))
    return w.node("CumSum", op[0], axis, exclusive=int(op.option("exclusive")), reverse=int(op.option("reverse")))


@converts("L2_NORMALIZATION", layout=LayoutNeed.ANY)
def l2_normalization(op: Call, w: Writer) -> Value:
    require(not op.option("fusedActivationFunction"), "it has an activation")
    norm = reduced(w, "ReduceL2", op[0], {op[0].rank - 1}, keep=True)
    return w.node("Div", op[0], w.node("Max", norm, constant(_L2_EPSILON, FLOAT)))
