"""Element-wise operators, which work in any order of the axes, and changes of type."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import numpy as np
from onnx import helper

from npufit.graph.quantization import QuantParams
from npufit.graph.tflite import layout
from npufit.graph.tflite.operators.activations import activated
from npufit.graph.tflite.table import Call, LayoutNeed, converts, require
from npufit.graph.tflite.writing import FLOAT, Value, Writer, constant

_UNARY = {
    **{name.upper(): name for name in ("Abs", "Ceil", "Cos", "Exp", "Floor", "Log", "Neg", "Round", "Sign", "Sin")},
    **{"SQRT": "Sqrt", "LOGICAL_NOT": "Not"},
}
_BINARY = {
    **{name.upper(): name for name in ("Add", "Sub", "Mul", "Div", "Pow", "Equal", "Greater", "Less")},
    **{"MAXIMUM": "Max", "MINIMUM": "Min", "GREATER_EQUAL": "GreaterOrEqual", "LESS_EQUAL": "LessOrEqual"},
    **{"LOGICAL_AND": "And", "LOGICAL_OR": "Or", "PRELU": "PRelu"},
}


def shared_order(w: Writer, operands: Sequence[Value]) -> layout.Order:
    """The order that leaves the fewest elements to move. Channels first wins a tie."""
    rank = max(x.rank for x in operands)
    running = [x for x in operands if x.rank == rank and not w.is_constant(x)]

    def moved(order: layout.Order) -> tuple[int, bool]:
        others = [x for x in running if not layout.same_memory(x.file_dims, x.order, order)]
        return sum(math.prod(size or 1 for size in x.dims) for x in others), order != layout.channels_first(rank)

    return min(dict.fromkeys(x.order for x in running), key=moved, default=layout.as_filed(rank))


def broadcast(w: Writer, operands: Sequence[Value]) -> tuple[list[Value], layout.Order]:
    """The operands such that ONNX broadcasts them as the file does, and the order of the result."""
    order = shared_order(w, operands)
    aligned = []
    for x in operands:
        if x.rank == len(order):
            x = w.laid_out(x, order)
        elif order == layout.as_filed(len(order)):
            x = w.filed(x)
        elif set(x.dims) - {1}:
            ones = len(order) - x.rank
            own = tuple(axis - ones for axis in order if axis >= ones)
            x = x if layout.same_memory(x.shape, x.order, own) else w.laid_out(x, own)
            x = w.relabelled(x, layout.permuted((1,) * ones + x.shape, order), order)
        aligned.append(x)
    return aligned, order


@converts(*_UNARY, layout=LayoutNeed.ANY)
def unary(op: Call, w: Writer) -> Value:
    return w.node(_UNARY[op.type], op[0])


@converts(*_BINARY, layout=LayoutNeed.ANY)
def binary(op: Call, w: Writer) -> Value:
    operands, order = broadcast(w, [op[0], op[1]])
    return activated(op, w, w.node(_BINARY[op.type], *operands, order=order))


@converts("ADD_N", layout=LayoutNeed.ANY)
def add_n(op: Call, w: Writer) -> Value:
    return reduce(lambda total, x: w.node("Add", total, x), broadcast(w, op.all())[0])


@converts("NOT_EQUAL", layout=LayoutNeed.ANY)
def not_equal(op: Call, w: Writer) -> Value:
    operands, order = broadcast(w, [op[0], op[1]])
    return w.node("Not", w.node("Equal", *operands, order=order))


@converts("SQUARE", layout=LayoutNeed.ANY)
def square(op: Call, w: Writer) -> Value:
    return w.node("Mul", op[0], op[0])


@converts("RSQRT", layout=LayoutNeed.ANY)
def rsqrt(op: Call, w: Writer) -> Value:
    return w.node("Reciprocal", w.node("Sqrt", op[0]))


@converts("SQUARED_DIFFERENCE", layout=LayoutNeed.ANY)
def squared_difference(op: Call, w: Writer) -> Value:
    operands, order = broadcast(w, [op[0], op[1]])
    difference = w.node("Sub", *operands, order=order)
    return w.node("Mul", difference, difference)


@converts("FLOOR_DIV", "FLOOR_MOD", layout=LayoutNeed.ANY)
def floor_division(op: Call, w: Writer) -> Value:
    (x, y), order = broadcast(w, [op[0], op[1]])
    if x.dtype.kind != "f":  # ONNX's integer Mod takes the divisor's sign, and its Div rounds towards zero
        rest = w.node("Mod", x, y, order=order)
        return rest if op.type == "FLOOR_MOD" else w.node("Div", w.node("Sub", x, rest, order=order), y)
    if op.type == "FLOOR_DIV":
        return w.node("Floor", w.node("Div", x, y, order=order))
    rest = w.node("Mod", x, y, order=order, fmod=1)
    has_other_sign = w.node("Less", w.node("Mul", rest, w.node("Sign", y)), constant(0, x.dtype))
    return w.node("Where", has_other_sign, w.node("Add", rest, y), rest)


@converts("SELECT", "SELECT_V2", layout=LayoutNeed.ANY)
def select(op: Call, w: Writer) -> Value:
    condition = op[0]
    if op.type == "SELECT" and condition.rank == 1:  # it picks along the first axis
        condition = w.relabelled(condition, condition.shape + (1,) * (op[1].rank - 1))
    (condition, x, y), order = broadcast(w, [condition, op[1], op[2]])
    if x.dtype == bool:  # ONNX Runtime has no Where for these
        other = w.node("And", w.node("Not", condition), y)
        return w.node("Or", w.node("And", condition, x), other, order=order)
    return w.node("Where", condition, x, y, order=order)


@converts("CAST", layout=LayoutNeed.ANY)
def cast(op: Call, w: Writer) -> Value:
    """It converts the stored integers, whatever their scales."""
    x, dtype = op[0], op.stored.outputs[0].dtype
    assert dtype
    if x.quant:
        x = constant(x.array, x.quant.dtype) if x.array is not None else w.value(x.integers, x.order)
    result = w.node("Cast", x, to=helper.np_dtype_to_tensor_dtype(dtype))
    return w.dequantized(replace(result, integers=result.name, quant=op.quant)) if op.quant else result


@converts("QUANTIZE", layout=LayoutNeed.ANY)
def quantize(op: Call, w: Writer) -> Value:
    require(op.quant and op.quant.dtype.itemsize <= 2, "its result is not of 8 or 16 bits with a scale")
    return w.rounded(w.filed(op[0]) if op.is_output else op[0], op.quant, is_own=True)


@converts("DEQUANTIZE", layout=LayoutNeed.ANY)
def dequantize(op: Call, w: Writer) -> Value:
    x = op[0]
    if x.array is not None:
        return replace(x, dtype=FLOAT)
    if not x.quant:
        require(x.dtype.kind == "f", "its operand is not of 8 or 16 bits with a scale")
        return w.node("Cast", x, to=helper.np_dtype_to_tensor_dtype(FLOAT))
    # An output is transposed while it is still small, and on the NPU.
    return replace(w.dequantized(w.filed(x) if op.is_output else x, is_own=True), quant=None, integers="")


@converts("DENSIFY")
def densify(op: Call, w: Writer) -> Value:
    """The reader has done it."""
    return op[0]


@converts("FAKE_QUANT", layout=LayoutNeed.ANY)
def fake_quant(op: Call, w: Writer) -> Value:
    low, high = op.option("min"), op.option("max")
    require(op.option("numBits") == 8 and not op.option("narrowRange") and low <= 0 <= high, "it is not plain 8-bit")
    quant = QuantParams.covering(low, high, np.dtype(np.uint8))
    return replace(w.rounded(op[0], quant, is_own=True), quant=None, integers="")
