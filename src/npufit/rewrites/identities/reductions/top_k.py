"""TopK."""

from npufit.graph import Op, Tensor
from npufit.rewrites.builder import Builder
from npufit.rewrites.identities.shared.lines import Lines
from npufit.rewrites.registry import Grade, require, rewrite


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
