"""ArgMax, ArgMin, Hardmax and TopK."""

import numpy as np

from npufit.graph import Op, Tensor
from npufit.rewrites.builder import Builder
from npufit.rewrites.identities.shared.arithmetic import real_input
from npufit.rewrites.identities.shared.permuting import Lines
from npufit.rewrites.registry import Grade, require, rewrite

_EXACT_FLOAT16_HALVES = 1024


@rewrite("ArgMax", "ArgMin", grade=Grade.EXACT)
def arg_along_channels(op: Op, g: Builder) -> Tensor:
    """An ArgMax over any axis = one over the channels of a 4-D view, with keepdims"""
    x = op.inputs[0]
    require((x.rank, op.given.get("axis"), op.attrs["keepdims"]) != (4, 1, 1), "it has that form already")
    picked = g.like(op, Lines(g, x, [op.attrs["axis"]]).along_channels(), axis=1, keepdims=1)
    return g.reshape(picked, op.output.shape)


@rewrite("ArgMax", "ArgMin", grade=Grade.EXACT)
def arg_by_opposite(op: Op, g: Builder) -> Tensor:
    """ArgMin(x) = ArgMax(-x), and the reverse"""
    return g.op("ArgMin" if op.type == "ArgMax" else "ArgMax", g.negated(real_input(op)), **op.attrs)


@rewrite("ArgMax", "ArgMin", grade=Grade.EXACT)
def arg_last_to_first(op: Op, g: Builder) -> Tensor:
    """The last index of an extreme = n - 1 - its first index in the reversed line"""
    require(op.attrs.get("select_last_index"), "it takes the first index already")
    x, axis = op.inputs[0], op.attrs["axis"]
    last = x.shape[axis] - 1
    backwards = g.op("Gather", x, np.arange(last, -1, -1), axis=axis)
    return g.op("Sub", last, g.like(op, backwards, select_last_index=None))


@rewrite("ArgMax", "ArgMin", grade=Grade.EXACT, needs_evidence=True)
def arg_to_reductions(op: Op, g: Builder) -> Tensor:
    """ArgMax(x) = the place of the first value that equals ReduceMax(x), found by a second ReduceMax over a ramp"""
    lines = Lines(g, real_input(op), [op.attrs["axis"]])
    require(lines.length <= _EXACT_FLOAT16_HALVES, f"fp16 cannot count to {lines.length:,}")
    x = lines.along_height()
    ramp = np.arange(lines.length, dtype=float).reshape(-1, 1)
    is_last = op.attrs.get("select_last_index")
    is_peak = g.op("Equal", x, g.op(op.type.replace("Arg", "Reduce"), x, axes=[2], keepdims=1))
    scores = g.mul(g.cast(is_peak, x.dtype), ramp if is_last else ramp[::-1])
    best = g.op("ReduceMax", scores, axes=[2], keepdims=1)
    # The half keeps the Cast, which truncates, from turning a device's 2.999 into 2.
    index = g.reshape(g.add(best, 0.5) if is_last else g.minus(lines.length - 0.5, best), op.output.shape)
    return g.cast(index, op.output.dtype)


@rewrite("Hardmax", grade=Grade.EXACT)
def hardmax_to_argmax(op: Op, g: Builder) -> Tensor:
    """Hardmax(x) = (ArgMax(x) == 0, 1, 2, ...)"""
    lines = Lines(g, op.inputs[0], op.attrs["axes"])
    index = g.op("ArgMax", lines.along_channels(), axis=1, keepdims=1)
    chosen = g.op("Equal", index, np.arange(lines.length).reshape(-1, 1, 1))
    return lines.restored(g.cast(chosen, op.output.dtype))


@rewrite("TopK", grade=Grade.EXACT)
def top_k_along_height(op: Op, g: Builder) -> list[Tensor]:
    """A TopK over any axis = one over the height of a 4-D view"""
    x, axis = op.inputs[0], op.attrs["axis"]
    require((x.rank, axis) != (4, 2), "it has that form already")
    settings = {key: op.given.get(key) for key in ("largest", "sorted")}
    results = g.multi("TopK", 2, Lines(g, x, [axis]).along_height(), axis=2, k=op.attrs["k"], **settings)
    return [g.reshape(result, op.output.shape) for result in results]


@rewrite("TopK", grade=Grade.EXACT)
def top_1_to_argmax(op: Op, g: Builder) -> list[Tensor]:
    """TopK with k = 1 = ReduceMax and ArgMax, which also takes the first of equal values; likewise for the smallest"""
    require(op.attrs["k"] == 1, "it takes more than one value")
    x, axis, extreme = op.inputs[0], op.attrs["axis"], "Max" if op.attrs.get("largest", 1) else "Min"
    return [g.op(f"Reduce{extreme}", x, axes=[axis], keepdims=1), g.op(f"Arg{extreme}", x, axis=axis, keepdims=1)]
