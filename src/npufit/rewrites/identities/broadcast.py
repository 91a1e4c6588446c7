"""Element-wise operators whose run-time operands differ in shape."""

from npufit.graph import Op, Shape, Tensor
from npufit.rewrites.builder import Builder
from npufit.rewrites.registry import Grade, require, rewrite

_BINARY = ("Add", "Sub", "Mul", "Div", "Max", "Min", "Sum", "Pow")
_LARGEST_RATIO = 4


@rewrite(*_BINARY, grade=Grade.EXACT)
def broadcast_by_resize(op: Op, g: Builder) -> Tensor:
    """x * s = x * (s grown to x's size), by nearest Resizes of equal power-of-two ratios and two-input Concats"""
    require(any(_is_plane_broadcast(x, op.output.shape) for x in op.variables), "no operand is broadcast over a plane")
    return g.op(op.type, *(grow(g, x, op.output.shape, by_resize=True) for x in _broadcast_operands(op)))


@rewrite(*_BINARY, grade=Grade.EXACT)
def broadcast_by_concat(op: Op, g: Builder) -> Tensor:
    """x * s = x * (s grown to x's size), by two-input Concats alone"""
    return g.op(op.type, *(grow(g, x, op.output.shape) for x in _broadcast_operands(op)))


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
    while ratio > 1:
        step = min(ratio, _LARGEST_RATIO)
        nearest = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        x = g.resize(x, scales=(1, 1, step, step), **nearest)
        ratio //= step
    return x


def repeat(g: Builder, x: Tensor, axis: int, times: int) -> Tensor:
    """`times` copies along an axis, by doubling. No Concat gets a tensor more than twice, which TIDL mishandles."""
    result = x
    for bit in f"{times:b}"[1:]:
        result = g.concat([result, result], axis)
        if bit == "1":
            result = g.concat([result, x], axis)
    return result


def _broadcast_operands(op: Op) -> tuple[Tensor, ...]:
    require(any(x.shape != op.output.shape for x in op.variables), "no run-time operand is broadcast")
    return op.inputs


def _is_plane_broadcast(x: Tensor, shape: Shape) -> bool:
    return len(shape) == 4 and (1, 1, *x.shape)[-2:] == (1, 1) and min(shape[2:]) > 1
