"""Broadcasting written out: element-wise operators whose operands differ in shape, Expand and Tile."""

import numpy as np

from npufit.graph import Op, Shape, Tensor
from npufit.rewrites.builder import NEAREST, Builder
from npufit.rewrites.identities.shared.axes import gather, repeat
from npufit.rewrites.registry import Grade, of_type, require, rewrite

_BINARY = ("Add", "Sub", "Mul", "Div", "Max", "Min", "Sum", "Pow")


@rewrite(*_BINARY, grade=Grade.EXACT)
def broadcast_by_resize(op: Op, g: Builder) -> Tensor:
    """x * s = x * (s grown to x's size), by nearest Resizes of up to max_resize_ratio and two-input Concats"""
    require(any(_is_plane_broadcast(x, op.output.shape) for x in op.variables), "no operand is broadcast over a plane")
    return g.op(op.type, *(grow(g, x, op.output.shape, by_resize=True) for x in _broadcast_operands(op)))


@rewrite(*_BINARY, grade=Grade.EXACT)
def broadcast_by_concat(op: Op, g: Builder) -> Tensor:
    """x * s = x * (s grown to x's size), by two-input Concats alone"""
    return g.op(op.type, *(grow(g, x, op.output.shape) for x in _broadcast_operands(op)))


@rewrite("Expand", "Tile", grade=Grade.EXACT)
def expand_to_concat(op: Op, g: Builder) -> Tensor:
    """Expand or Tile = two-input Concats that double the tensor"""
    x = _at_result_rank(op, g)
    for axis, size in enumerate(op.output.shape):
        x = repeat(g, x, axis, size // x.shape[axis])
    return x


@rewrite("Expand", "Tile", grade=Grade.EXACT)
def expand_to_gather(op: Op, g: Builder) -> Tensor:
    """Expand or Tile = Gather with constant indices that start over"""
    x = _at_result_rank(op, g)
    for axis, size in enumerate(op.output.shape):
        x = gather(g, x, axis, np.arange(size) % x.shape[axis])
    return x


@rewrite("Expand", grade=Grade.EXACT)
def expand_to_resize(op: Op, g: Builder) -> Tensor:
    """Expand over a plane = nearest Resizes by powers of two up to max_resize_ratio, and Concats for the rest"""
    x = _at_result_rank(op, g)
    require(x.is_float and _is_plane_broadcast(x, op.output.shape), "it does not spread real numbers over a plane")
    return grow(g, x, op.output.shape, by_resize=True)


@rewrite("Expand", grade=Grade.EXACT)
def expand_to_add(op: Op, g: Builder) -> Tensor:
    """Expand(x, shape) = x + zeros(shape)"""
    x = _at_result_rank(op, g)
    require(x.is_float, "its values are not real numbers")
    return g.add(x, np.zeros(op.output.shape, x.dtype))


@rewrite("Expand", grade=Grade.EXACT)
def expand_to_tile(op: Op, g: Builder) -> Tensor:
    """Expand = Tile, along the axes of length 1"""
    x = _at_result_rank(op, g)
    return g.op("Tile", x, repeats=np.floor_divide(op.output.shape, x.shape))


@rewrite("Expand", grade=Grade.EXACT)
def expand_into_broadcast(op: Op, g: Builder) -> Tensor:
    """Expand(s) * x = s * x, where x has the full shape"""
    reader = of_type(op.only_consumer, _BINARY, "no element-wise operator is its only reader")
    operands = [op.inputs[0] if x.root == op.output.name else x for x in reader.inputs]
    require(np.broadcast_shapes(*(x.shape for x in operands)) == reader.output.shape, "its reader needs the full shape")
    g.absorb(reader)
    return g.op(reader.type, *operands)


def _at_result_rank(op: Op, g: Builder) -> Tensor:
    x = op.inputs[0]
    require(op.output.size > x.size > 0, "it repeats nothing")
    return g.reshape(x, (1,) * (op.output.rank - x.rank) + x.shape)


def grow(g: Builder, x: Tensor, shape: Shape, *, by_resize: bool = False) -> Tensor:
    """`x` broadcast to `shape`. A constant stays as it is."""
    if x.is_constant:
        return x
    x = g.reshape(x, (1,) * (len(shape) - x.rank) + x.shape)
    ratio = 1
    if by_resize and _is_plane_broadcast(x, shape):
        ratio = min(size & -size for size in shape[2:])  # the largest power of two that divides both
    # Concats come first, while the tensor is still small.
    for axis, size in enumerate(shape):
        if x.shape[axis] != size:
            x = repeat(g, x, axis, size // ratio if axis >= 2 else size)
    largest = 2 ** (g.parameters.max_resize_ratio.bit_length() - 1)
    while ratio > 1:
        step = min(ratio, largest)
        x = g.resize(x, scales=(1, 1, step, step), **NEAREST)
        ratio //= step
    return x


def _broadcast_operands(op: Op) -> tuple[Tensor, ...]:
    require(any(x.shape != op.output.shape for x in op.variables), "no run-time operand is broadcast")
    return op.inputs


def _is_plane_broadcast(x: Tensor, shape: Shape) -> bool:
    return len(shape) == 4 and (1, 1, *x.shape)[-2:] == (1, 1) and min(shape[2:]) > 1
