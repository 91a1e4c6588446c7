"""Activations, functions and arithmetic."""

from typing import Any

import numpy as np
from onnx import helper

from npufit.graph import Array, Shape
from npufit.probing.case import CaseBuilder, DataPattern, require
from npufit.probing.families.registry import ANY_RANK, family

_DOMAINS: dict[str, DataPattern] = {
    **dict.fromkeys(("Sqrt", "Log", "Reciprocal"), "positive"),
    **dict.fromkeys(("Tan", "Asin", "Acos", "Atanh"), "unit"),
}
BROADCASTS = ("none", "scalar", "channel", "row", "column", "plane", "one", "both")
_OPERANDS = ("both run-time", "second constant", "first constant", "the same")


@family("Mish", draws=2, opset=(18,), **ANY_RANK)
@family("HardSwish", draws=3, opset=(14,), **ANY_RANK)
@family("Gelu", draws=4, opset=(20,), approximate=(None, "tanh"), **ANY_RANK)
@family("Selu", draws=4, alpha=(None, 0.5, 3.0), gamma=(None, 0.5, 2.0), **ANY_RANK)
@family("Elu Celu ThresholdedRelu", draws=4, alpha=(None, 0.3, 2.5), **ANY_RANK)
@family("HardSigmoid", draws=8, alpha=(None, 1 / 6, 0.5, 0.05), beta=(None, 0.2, 0.8), **ANY_RANK)
@family("LeakyRelu", draws=8, alpha=(None, 0.1, 0.2, 0.5, 1.5, -0.5), **ANY_RANK)
@family("Clip", draws=14, opset=(13, 10), min=(0.0, None, -1.0, 0.5), max=(2.0, None, 6.0, 1.0, -0.5), **ANY_RANK)
@family("Tan Asin Acos Atan Sinh Cosh Asinh Atanh Softsign", draws=1, rank=(4, 2), width=(10,), height=(7,))
@family("Abs Neg Exp Log Sqrt Reciprocal Erf Softplus Sin Cos Floor Ceil Round Sign", draws=2, **ANY_RANK)
@family("Relu Sigmoid Tanh", draws=4, **ANY_RANK)
def unary(model: CaseBuilder, op: str, shape: Shape, **settings: Any) -> str:
    values = model.values(shape, _DOMAINS.get(op, "mixed"))
    if op == "Clip":
        low, high = settings["min"], settings["max"]
        require(low is None or high is None or low < high)
        values *= 2
    # Away from each jump, where rounding the input would change the result.
    if op in ("Floor", "Ceil", "Round"):
        values = np.rint(values) + (values - np.rint(values)) / 2 + (0 if op == "Round" else 0.5)
    if op in ("Sign", "ThresholdedRelu"):
        jump = 0 if op == "Sign" else settings["alpha"] or 1
        values += np.where(values > jump, 0.25, -0.25)
    return model.op(op, model.fed(values), **settings)


def smaller(shape: Shape, broadcast: str) -> Shape:
    """The shape of an operand that is broadcast to `shape`."""
    kept = {"channel": [1], "row": [-1], "column": [-2], "plane": [-2, -1], "one": [], "both": [-1]}
    if broadcast in ("none", "scalar"):
        return shape if broadcast == "none" else ()
    require(len(shape) > 1)
    axes = {axis % len(shape) for axis in kept[broadcast]}
    sizes = tuple(size if axis in axes else 1 for axis, size in enumerate(shape))
    return sizes[-1:] if broadcast == "row" else sizes


def _pair(
    model: CaseBuilder, shape: Shape, broadcast: str, operands: str, data: tuple[DataPattern, DataPattern], flip: bool
) -> list[str]:
    shapes = [(*shape[:-1], 1) if broadcast == "both" else shape, smaller(shape, broadcast)]
    if operands == "the same":
        require(broadcast == "none" and not flip)
        return [model.input(shape, data[1])] * 2
    if flip != (operands == "first constant"):
        shapes.reverse()
    require(not flip or broadcast != "none")
    arrays = [model.values(one, kind) if one else np.array(1.5, np.float32) for one, kind in zip(shapes, data)]
    constants = (operands == "first constant", operands == "second constant")
    return [model.operand(array, is_constant) for array, is_constant in zip(arrays, constants)]


@family(
    "Greater Less GreaterOrEqual LessOrEqual", draws=3, broadcast=BROADCASTS[:3], operands=_OPERANDS[:2], width=(24,)
)
@family("Max Min Pow", draws=10, broadcast=BROADCASTS, operands=_OPERANDS, **ANY_RANK)
@family(
    "Add Sub Mul Div",
    draws=36,
    broadcast=BROADCASTS,
    operands=_OPERANDS,
    flip=(False, True),
    **(ANY_RANK | {"rank": (4, 1, 2, 3, 5, 6)}),
)
def binary(model: CaseBuilder, op: str, shape: Shape, broadcast: str, operands: str, flip: bool = False) -> str:
    require(operands != "the same" or op not in ("Sub", "Div"))  # a flat result shows nothing
    data: tuple[DataPattern, DataPattern] = (
        "positive" if op == "Pow" else "mixed",
        "positive" if op in ("Div", "Pow") else "distinct",
    )
    return model.op(op, *_pair(model, shape, broadcast, operands, data, flip))


@family("Add Sub Mul Div Pow", draws=5, value=(2.0, 1.0, -1.0, 0.5, 3.0), first=(False, True), width=(10,), height=(7,))
def by_number(model: CaseBuilder, op: str, shape: Shape, value: float, first: bool) -> str:
    is_positive = (op == "Div" and first) or (op == "Pow" and value in (-1, 0.5))
    require(not (op == "Pow" and first and value in (1, -1)))
    operands = [model.input(shape, "positive" if is_positive else "mixed"), model.constant(value)]
    return model.op(op, *(operands[::-1] if first else operands))


@family("Sum Mean Max Min", draws=3, count=(3, 2, 4), broadcast=BROADCASTS[:3], width=(10,), height=(7,), channels=(4,))
def of_many(model: CaseBuilder, op: str, shape: Shape, count: int, broadcast: str) -> str:
    shapes = [*[shape] * (count - 1), smaller(shape, broadcast)]
    return model.op(op, *(model.input(one, "distinct") for one in shapes))


@family("PRelu", draws=6, broadcast=("channel", "scalar", "one", "row", "none"), stored=(True, False), **ANY_RANK)
def prelu(model: CaseBuilder, op: str, shape: Shape, broadcast: str, stored: bool) -> str:
    slope = np.asarray(model.values(smaller(shape, broadcast), "positive") / 4)
    return model.op(op, model.input(shape), model.operand(slope, stored))


@family(
    "Where", draws=6, broadcast=BROADCASTS[:4], mask=BROADCASTS[:1] + BROADCASTS[2:4], stored=(False, True), **ANY_RANK
)
def where(model: CaseBuilder, op: str, shape: Shape, broadcast: str, mask: str, stored: bool) -> str:
    other = model.operand(model.values(smaller(shape, broadcast), "distinct"), stored)
    return model.op(op, model.fed(_flags(model, smaller(shape, mask))), model.input(shape), other)


@family("And Or Xor Not", draws=0, broadcast=BROADCASTS[:1] + BROADCASTS[3:4], width=(10,), height=(7,))
def logic(model: CaseBuilder, op: str, shape: Shape, broadcast: str) -> str:
    require(op != "Not" or broadcast == "none")
    shapes = [shape] if op == "Not" else [shape, smaller(shape, broadcast)]
    return model.op(op, *(model.fed(_flags(model, one)) for one in shapes))


@family("Add Sub Mul", draws=0, dtype=("int64", "int32"), beyond_32_bits=(False, True), width=(24,))
@family("Equal Mod", draws=0, dtype=("int32", "int64"), width=(24,))
def of_integers(model: CaseBuilder, op: str, shape: Shape, dtype: str, beyond_32_bits: bool = False) -> str:
    require(dtype == "int64" or not beyond_32_bits)
    model.has_rare_data = beyond_32_bits
    first, second = (model.random.integers(1, 6, shape).astype(dtype) for _ in range(2))
    return model.op(op, model.fed(first + 2**33 if beyond_32_bits else first), model.fed(second))


_CASTS = ("float32 int32", "int32 float32", "uint8 float32", "int8 float32", "bool float32", "float32 float16")


@family("Cast", draws=0, types=(*_CASTS, "int64 float32", "int64 int32", "int32 int64"), width=(24,), rank=(4, 2))
def cast(model: CaseBuilder, op: str, shape: Shape, types: str) -> str:
    source, result = map(np.dtype, types.split())
    values = _flags(model, shape) if source.kind == "b" else model.random.integers(0, 20, shape) + 0.4
    return model.op(op, model.fed(values.astype(source)), to=helper.np_dtype_to_tensor_dtype(result))


def _flags(model: CaseBuilder, shape: Shape) -> Array:
    return np.asarray(model.values(shape, "distinct") > 0.5)
