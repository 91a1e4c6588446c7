"""Operators that only relabel memory."""

import math

import numpy as np

from npufit.graph import Op, Tensor
from npufit.graph.op_types import RESHAPES
from npufit.rewrites.builder import Builder
from npufit.rewrites.identities.layout.indexing import constant_indices
from npufit.rewrites.registry import Grade, found, require, rewrite

_MAX_INDICES = 1 << 20


@rewrite(*RESHAPES, "Transpose", "Expand", "Tile", "Gather", "Concat", grade=Grade.EXACT)
def relabel_to_reshape(op: Op, g: Builder) -> Tensor:
    """Squeeze, Unsqueeze, Flatten, or any move that keeps the order of the elements = a Reshape with a plain shape"""
    x = op.inputs[0]
    require(x.size == op.output.size, "it changes the number of elements")
    if op.type == "Transpose":
        moved = [axis for axis in op.attrs["perm"] if x.shape[axis] != 1]
        require(moved == sorted(moved), "it changes the order of the elements")
    elif op.type == "Gather":
        require((np.diff(constant_indices(op)) == 1).all(), "it changes the order of the elements")
    elif op.type == "Reshape":
        is_plain = op.given.get("shape") == op.output.shape and not op.given.get("allowzero")
        require(not is_plain or x.shape == op.output.shape, "it is in that form already")
    return g.reshape(x, op.output.shape)


@rewrite("Reshape", grade=Grade.EXACT)
def reshape_to_squeeze(op: Op, g: Builder) -> Tensor:
    """A Reshape that only drops and adds axes of length 1 = Squeeze, then Unsqueeze"""
    x, shape = op.inputs[0], op.output.shape
    require([size for size in x.shape if size != 1] == [size for size in shape if size != 1], "it regroups axes")
    require(x.rank > 1, "its input is a vector")
    for op_type, sizes in (("Squeeze", x.shape), ("Unsqueeze", shape)):
        if 1 in sizes:
            x = g.op(op_type, x, axes=[axis for axis, size in enumerate(sizes) if size == 1])
    return x


@rewrite("Reshape", grade=Grade.EXACT)
def reshape_to_flatten(op: Op, g: Builder) -> Tensor:
    """A Reshape to two axes that splits none = Flatten"""
    x, shape = op.inputs[0], op.output.shape
    axes = [axis for axis in range(x.rank + 1) if shape == (math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))]
    require(axes and x.rank > 1, "it does not flatten into two axes")
    return g.op("Flatten", x, axis=axes[-1])


@rewrite("Reshape", "MatMul", grade=Grade.ROUNDING)
def matmul_on_unmerged_rows(op: Op, g: Builder) -> Tensor:
    """Reshape(Reshape(x, [rows, k]) @ W) = x @ W, which has no axis as long as all the rows together"""
    reason = "it is not part of a Reshape, MatMul, Reshape"
    product = op if op.type == "MatMul" else found(op.only_consumer, reason)
    require(product.type == "MatMul" and product.inputs[1].is_constant and product.inputs[1].rank == 2, reason)
    first, last = found(product.inputs[0].producer, reason), found(product.only_consumer, reason)
    require(first.type in RESHAPES and last.type in RESHAPES, reason)
    require(first.inputs[0].shape[-1:] == first.output.shape[-1:], "the first Reshape changes the summed axis")
    g.absorb(first, product, last)
    result = g.on_grid(g.op("MatMul", first.inputs[0], product.inputs[1]), product.output.quant)
    return g.reshape(result, last.output.shape)


@rewrite("Reshape", grade=Grade.EXACT, needs_evidence=True)
def reshape_to_gather(op: Op, g: Builder) -> Tensor:
    """Reshape = Gather from the flattened tensor, with indices that count up in the new shape"""
    x, shape = op.inputs[0], op.output.shape
    require(0 < x.size <= _MAX_INDICES, f"it needs between 1 and {_MAX_INDICES:,} values")
    row = g.op("Squeeze", g.op("Flatten", x, axis=0), axes=[0])
    return g.op("Gather", row, np.arange(x.size).reshape(shape), axis=0)
