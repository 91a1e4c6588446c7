"""Tensors without elements, which exporters leave behind when a loop's last slice is empty."""

from npufit.graph import Op, Tensor
from npufit.rewrites.builder import Builder
from npufit.rewrites.registry import Grade, found, require, rewrite


@rewrite("Concat", "Slice", grade=Grade.EXACT)
def concat_drop_empty(op: Op, g: Builder) -> Tensor:
    """Concat(x, an empty tensor) = x"""
    join = op
    if op.type == "Slice":
        require(not op.output.size, "its result has elements")
        join = found(op.only_consumer, "more than one operator reads it")
        require(join.type == "Concat", "no Concat reads it")
        g.absorb(join)
    parts = [tensor for tensor in join.inputs if tensor.size]
    require(0 < len(parts) < len(join.inputs), "all of its inputs have elements, or none has")
    return g.op("Concat", *parts, axis=join.attrs["axis"]) if parts[1:] else parts[0]
