"""Add, Mul, Div and their kin, with any number of operands and any broadcast, and chains of Cast."""

import math
from functools import reduce

import numpy as np

from npufit.graph import Op, Tensor
from npufit.graph.node import FLOAT16_MAX
from npufit.graph.op_types import RESHAPES
from npufit.rewrites.builder import Builder
from npufit.rewrites.identities.shared.arithmetic import compacted, real_input
from npufit.rewrites.identities.shared.permuting import Lines, plane
from npufit.rewrites.registry import Grade, require, rewrite

_ARITHMETIC = ("Add", "Sub", "Mul", "Div")
_MAX_STORED_CONSTANT = 2**22
_COMMUTE_WITH_CAST = {*RESHAPES, "Identity", "Transpose", "Slice", "Expand", "Tile"}
_LONGEST_RUN = 8


@rewrite("Sum", "Mean", "Max", "Min", grade=Grade.ROUNDING)
def variadic_to_pairs(op: Op, g: Builder) -> Tensor:
    """Sum(a, b, c) = (a + b) + c, and likewise Mean, Max and Min"""
    pairwise = "Add" if op.type in ("Sum", "Mean") else op.type
    require(pairwise != op.type or len(op.inputs) != 2, "it has two operands already")
    result = reduce(lambda a, b: g.op(pairwise, a, b), op.inputs)
    return g.affine(result, 1 / len(op.inputs)) if op.type == "Mean" else result


@rewrite("Add", "Sub", "Sum", "Mean", grade=Grade.ROUNDING)
def add_to_conv(op: Op, g: Builder) -> Tensor:
    """a + b or a - b = a 1x1 Conv over the operands, stacked as channels; it leaves the arithmetic units free"""
    shape, count = real_input(op).shape, len(op.inputs)
    require(len(op.variables) == count > 1, "it has a constant operand, or only one")
    require(all(x.shape == shape for x in op.inputs), "its operands differ in shape")
    weights = [1.0, -1.0] if op.type == "Sub" else [1 / count if op.type == "Mean" else 1.0] * count
    stacked = g.concat([g.reshape(x, (1, 1, *plane(x.size))) for x in op.inputs], 1)
    return g.reshape(g.conv(stacked, np.reshape(weights, (1, count, 1, 1))), shape)


@rewrite("Add", grade=Grade.ROUNDING, needs_evidence=True)
def add_to_sub(op: Op, g: Builder) -> Tensor:
    """a + b = a - b * -1"""
    a, b = sorted(op.inputs, key=lambda tensor: tensor.is_constant)
    return g.op("Sub", a, g.negated(b))


@rewrite("Add", "Mul", "Max", "Min", "Sum", grade=Grade.EXACT)
def swap_operands(op: Op, g: Builder) -> Tensor:
    """a + b = b + a, to put the constant or the smaller operand second"""
    require(len(op.inputs) == 2, "it does not have two operands")
    a, b = op.inputs
    require(a.is_constant or (not b.is_constant and a.size < b.size), "they are in the usual order already")
    return g.op(op.type, b, a)


@rewrite("Mul", grade=Grade.ROUNDING, needs_evidence=True)
def mul_to_matmul(op: Op, g: Builder) -> Tensor:
    """a * b = a MatMul of 1x1 matrices"""
    real_input(op)
    a, b = (g.reshape(g.expand(x, op.output.shape), (-1, 1, 1)) for x in op.inputs)
    return g.reshape(g.op("MatMul", a, b), op.output.shape)


@rewrite("Mul", grade=Grade.ROUNDING, needs_evidence=True)
def mul_to_prelu(op: Op, g: Builder) -> Tensor:
    """a * b = PRelu(min(a, 0), b) - PRelu(min(-a, 0), b), since PRelu multiplies what is negative"""
    b, a = sorted(op.inputs, key=lambda tensor: (not tensor.is_constant, tensor.size))
    require(a.is_float and a.shape == op.output.shape, "no real operand has the full size")
    below, above = (g.op("PRelu", g.op("Min", x, 0), b) for x in (a, g.op("Sub", 0, a)))
    return g.op("Sub", below, above)


@rewrite("Mul", "Div", grade=Grade.ROUNDING)
def invert_constant(op: Op, g: Builder) -> Tensor:
    """x / c = x * (1 / c), and the reverse"""
    x, constant = op.inputs[::-1] if op.type == "Mul" and op.inputs[0].is_constant else op.inputs
    require(x.is_float and constant.is_constant, "it has no real constant as its factor or divisor")
    sizes = np.abs(constant.value)
    require(((sizes >= 1 / FLOAT16_MAX) & (sizes <= FLOAT16_MAX)).all(), "fp16 could not hold the inverse")
    return g.op("Div" if op.type == "Mul" else "Mul", x, 1 / constant.value)


@rewrite("Div", grade=Grade.ROUNDING)
def div_to_reciprocal(op: Op, g: Builder) -> Tensor:
    """a / b = a * Reciprocal(b)"""
    a, b = real_input(op), op.inputs[1]
    require(not b.is_constant, "its divisor is constant")
    return g.mul(g.op("Reciprocal", b), a) if a.is_constant else g.mul(a, g.op("Reciprocal", b))


@rewrite("Div", "Reciprocal", grade=Grade.ROUNDING)
def div_to_pow(op: Op, g: Builder) -> Tensor:
    """a / b = a * Pow(b, -1), and a / Sqrt(b) = a * Pow(b, -0.5)"""
    divisor, exponent = op.inputs[-1], -1.0
    require(divisor.is_float and not divisor.is_constant, "its divisor is not a real run-time tensor")
    require(len({tensor.root for tensor in op.inputs}) == len(op.inputs), "it divides a tensor by itself")
    root = divisor.producer
    if root and root.type == "Sqrt" and root.only_consumer and not divisor.is_quantized:
        g.absorb(root)
        divisor, exponent = root.inputs[0], -0.5
    inverse = g.op("Pow", divisor, exponent)
    if op.type == "Reciprocal":
        return inverse
    return g.mul(inverse, op.inputs[0]) if op.inputs[0].is_constant else g.mul(op.inputs[0], inverse)


@rewrite("Reciprocal", grade=Grade.ROUNDING)
def reciprocal_to_div(op: Op, g: Builder) -> Tensor:
    """Reciprocal(x) = 1 / x"""
    return g.op("Div", 1, op.inputs[0])


@rewrite("Neg", grade=Grade.EXACT, needs_evidence=True)
def neg_to_sub(op: Op, g: Builder) -> Tensor:
    """-x = 0 - x"""
    return g.op("Sub", 0, op.inputs[0])


@rewrite(*_ARITHMETIC, grade=Grade.EXACT)
def constant_to_full_shape(op: Op, g: Builder) -> Tensor:
    """x * c = x * (c repeated to x's shape)"""
    x, constant = _variable_and_constant(op)
    require(constant.shape != op.output.shape and constant.size > 1, "its constant is a scalar or has the full shape")
    require(op.output.size <= _MAX_STORED_CONSTANT, f"it would store more than {_MAX_STORED_CONSTANT:,} values")
    full = g.with_quant(g.constant(np.broadcast_to(constant.value, op.output.shape).copy()), constant.quant)
    return g.op(op.type, *(full if tensor.is_constant else x for tensor in op.inputs))


@rewrite(*_ARITHMETIC, "PRelu", "Max", "Min", "Pow", grade=Grade.ROUNDING)
def constant_to_channels(op: Op, g: Builder) -> Tensor:
    """x * c = the same on a 4-D view of x whose channels are the axes along which c varies"""
    x, constant = _variable_and_constant(op)
    require(x.shape == op.output.shape, "its run-time operand is broadcast")
    values = compacted(constant.value.reshape((1,) * (x.rank - constant.rank) + constant.shape))
    axes = [axis for axis in range(x.rank) if values.shape[axis] > 1]
    shape = (values.size, 1, 1) if axes else ()
    is_plain = constant.size == values.size and (not axes or (x.rank == 4 and axes == [1] and x.shape[0] == 1))
    require(not is_plain or (axes and constant.rank not in (3, 4)), "its constant is a scalar or per channel already")
    compact = g.with_quant(g.constant(values.reshape(shape)), constant.quant)
    lines = Lines(g, x, axes)
    view = lines.along_channels() if axes else x
    result = g.op(op.type, *(compact if tensor.is_constant else view for tensor in op.inputs))
    return lines.restored(result) if axes else result


@rewrite(*_ARITHMETIC, "Sum", "Max", "Min", grade=Grade.EXACT)
def operands_to_rank_4(op: Op, g: Builder) -> Tensor:
    """An element-wise operator of rank 3 or less = the same with leading axes of size 1"""
    require(op.output.rank < 4, "it has four axes or more")
    result = g.op(op.type, *(g.reshape(x, (1,) * (4 - x.rank) + x.shape) for x in op.inputs))
    return g.reshape(result, op.output.shape)


@rewrite("Mod", grade=Grade.EXACT)
def mod_to_division(op: Op, g: Builder) -> Tensor:
    """fmod(x, y) = x - y * (x / y, rounded towards zero), for integers and for real divisors that are powers of two"""
    x, divisor = op.inputs
    if not x.is_float:
        rest = g.op("Sub", x, g.mul(g.op("Div", x, divisor), divisor))
        if op.attrs["fmod"] or x.dtype.kind == "u":
            return rest
        is_opposed = g.op("Less", g.mul(g.op("Sign", rest), g.op("Sign", divisor)), 0)
        return g.op("Where", is_opposed, g.add(rest, divisor), rest)
    require(op.attrs["fmod"], "its result takes the divisor's sign")
    step = np.abs(divisor.value)
    require(all(math.frexp(one)[0] == 0.5 for one in step.flat), "rounding would move its jumps: no power of two")
    above, below = (g.op("Floor", g.op("Relu", g.mul(x, sign / step))) for sign in (1, -1))
    return g.add(x, g.mul(g.minus(below, above), step))


def _variable_and_constant(op: Op) -> tuple[Tensor, Tensor]:
    require(len(op.inputs) == 2 and len(op.variables) == 1, "it has no constant operand")
    require(op.output.size, "the tensor is empty")
    return op.variables[0], next(tensor for tensor in op.inputs if tensor.is_constant)


@rewrite("Cast", "CastLike", grade=Grade.EXACT)
def merge_casts(op: Op, g: Builder) -> Tensor:
    """Cast(Cast(x)) = Cast(x) when the first loses nothing, and a Cast to x's own type = x"""
    x = op.inputs[0]
    while (earlier := x.producer) and earlier.type == "Cast" and _is_lossless(earlier) and not x.is_quantized:
        g.absorb(earlier)
        x = earlier.inputs[0]
    last = op
    while (later := last.only_consumer) and later.type == "Cast" and _is_lossless(last):
        if last.output.is_quantized:
            break
        g.absorb(last := later)
    require(len(g.covered) > 1 or op.type == "CastLike" or x.dtype == op.output.dtype, "no other Cast is next to it")
    return x if x.dtype == last.output.dtype else _cast_like(g, x, last)


@rewrite("Cast", grade=Grade.EXACT)
def cast_at_input(op: Op, g: Builder) -> Tensor:
    """Cast(Reshape(x)) = Reshape(Cast(x)), back to the graph's input"""
    x = op.inputs[0]
    moves: list[Op] = []
    while (earlier := x.producer) and earlier.type in _COMMUTE_WITH_CAST and not x.is_quantized:
        if len(moves) == _LONGEST_RUN:
            break
        moves.append(earlier)
        x = earlier.inputs[0]
    require(moves and x.is_graph_input, "more than reshaping lies between it and an input, or nothing does")
    g.absorb(*moves)
    x = _cast_like(g, x, op)
    for move in reversed(moves):
        x = g.like(move, x)
    return x


@rewrite("Cast", grade=Grade.EXACT)
def cast_at_output(op: Op, g: Builder) -> Tensor:
    """Reshape(Cast(x)) = Cast(Reshape(x)), up to the graph's output"""
    x, last = op.inputs[0], op
    while (later := last.only_consumer) and later.type in _COMMUTE_WITH_CAST and not last.output.is_quantized:
        require(later.inputs[0].root == last.output.root, "its result is a setting of the next operator")
        g.absorb(last := later)
        x = g.like(later, x)
    require(last is not op and last.output.is_graph_output, "more than reshaping follows it, or nothing does")
    return _cast_like(g, x, op)


@rewrite("Cast", grade=Grade.EXACT)
def cast_through_int32(op: Op, g: Builder) -> Tensor:
    """Cast(x) = Cast(Cast(x, int32)) from an integer of 8 or 16 bits to a real"""
    x = op.inputs[0]
    require(x.dtype.kind in "iu" and x.dtype.itemsize <= 2, "its operand is not an integer of 8 or 16 bits")
    require(op.output.is_float, "its result is not real")
    return g.cast(g.cast(x, np.dtype(np.int32)), op.output.dtype)


def _cast_like(g: Builder, x: Tensor, op: Op) -> Tensor:
    require(op.output.dtype.kind in "biuf", "its type is not a plain number")
    return g.cast(x, op.output.dtype)


def _is_lossless(op: Op) -> bool:
    source, result = op.inputs[0].dtype, op.output.dtype
    if source.kind not in "biuf" or result.kind not in "biuf":
        return False
    # NumPy calls 64-bit integers to float64 safe, which they are not.
    return bool(np.can_cast(source, result)) and not (source.kind in "iu" and source.itemsize == 8 and source != result)
