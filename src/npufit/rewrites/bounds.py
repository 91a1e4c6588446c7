"""Proves from the graph which values a tensor can hold, by carrying intervals from the inputs through the operators."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from npufit.graph import Array, Graph, Node, Op, Tensor, UnknownError
from npufit.graph.constants import run_node
from npufit.graph.features.ranges import NATURAL_RANGES
from npufit.graph.node import FLOAT16_MAX
from npufit.graph.op_types import MOVES, PRODUCTS, RECURRENT
from npufit.graph.operators import is_qdq_node
from npufit.graph.quantization import quant_of
from npufit.graph.runtime import RunError

# What a sum of many values takes and gives lies within this size, or no rewrite promises anything. Its square, added
# up over any tensor, still fits float32.
LARGEST_TERM = 1e12

_AVERAGES = frozenset({"AveragePool", "GlobalAveragePool", "ReduceMean", "Mean"})
_NORMS = frozenset(
    {"LayerNormalization", "InstanceNormalization", "GroupNormalization", "RMSNormalization", "LpNormalization"}
)
_SIZES = frozenset({"ReduceL1", "ReduceL2", "ReduceSumSquare", "LpPool", "GlobalLpPool"})
ATTENTIONS = frozenset({"Attention", "MultiHeadAttention"})
_SUMS = {
    *(PRODUCTS | _AVERAGES | _NORMS | RECURRENT | _SIZES | ATTENTIONS),
    *("FusedConv", "FusedGemm", "FusedMatMul", "TransposeMatMul", "Einsum", "DFT", "STFT", "RotaryEmbedding"),
    *("Sum", "ReduceSum", "ReduceProd", "ReduceLogSum", "CumSum", "BatchNormalization", "LRN"),
    *("MeanVarianceNormalization", "SimplifiedLayerNormalization", "EmbedLayerNormalization"),
    *("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"),
}
# Each is monotonic outside `_BENDS`.
_CURVES = frozenset(
    {
        *("Abs", "Neg", "Relu", "LeakyRelu", "ThresholdedRelu", "Elu", "Selu", "Celu", "Sigmoid", "HardSigmoid"),
        *("HardSwish", "Tanh", "Erf", "Exp", "Log", "Sqrt", "Softplus", "Gelu", "Mish", "Floor", "Ceil", "Round"),
        *("Sign", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh"),
    }
)
_BENDS = np.linspace(-8, 8, 1025)


@dataclass(frozen=True)
class Bounds:
    """An interval of values. An infinite end means that the tensor can hold that infinity."""

    low: float = -math.inf
    high: float = math.inf
    has_nan: bool = True
    has_mask: bool = False  # a constant beyond float16's range flows into it, as the -inf of a mask does

    @classmethod
    def of(cls, values: Array) -> Bounds:
        if not values.size:
            return cls(0.0, 0.0, False)
        low, high = float(values.min()), float(values.max())
        if not math.isnan(low):
            return cls(low, high, False)
        return replace(cls.of(values[~np.isnan(values)]), has_nan=True)

    @classmethod
    def of_type(cls, dtype: np.dtype[Any] | None) -> Bounds:
        if dtype is None or dtype.kind not in "biu":
            return cls()
        return cls(0, 1, False) if dtype.kind == "b" else cls(np.iinfo(dtype).min, np.iinfo(dtype).max, False)

    @property
    def peak(self) -> float:
        return max(-self.low, self.high)

    def __or__(self, other: Bounds) -> Bounds:
        ends = min(self.low, other.low), max(self.high, other.high)
        return Bounds(*ends, self.has_nan or other.has_nan, self.has_mask or other.has_mask)

    def __and__(self, other: Bounds) -> Bounds:
        low, high = (min(max(end, other.low), other.high) for end in (self.low, self.high))
        return Bounds(low, high, self.has_nan and other.has_nan, self.has_mask and other.peak > FLOAT16_MAX)

    def __str__(self) -> str:
        return f"{self.low:.3g} to {self.high:.3g}{' and NaN' * self.has_nan}"

    def holds(self, other: Bounds) -> bool:
        return self.low <= other.low and other.high <= self.high and (self.has_nan or not other.has_nan)

    def widened(self, factor: float) -> Bounds:
        """Each end is moved outwards by that factor, and keeps its sign."""
        ends = min(self.low * factor, self.low / factor), max(self.high * factor, self.high / factor)
        return Bounds(*ends, self.has_nan)


TERMS = Bounds(-LARGEST_TERM, LARGEST_TERM, False)
_ZERO = Bounds(0.0, 0.0, False)


def is_sum(op: Op) -> bool:
    """Whether each of its results combines many values."""
    return op.type in _SUMS or (op.type == "Resize" and op.attrs.get("mode", "nearest") != "nearest")


def bounds_of(tensor: Tensor, *, trusts_sums: bool = True) -> Bounds:
    """The values that a tensor can hold.

    With `trusts_sums`, the operands and results of a sum are assumed to lie within TERMS, as the grades assume too.
    """
    graph = tensor.graph
    if tensor.packed:
        return Bounds(*tensor.packed.range, False)
    # By producer as well as by name, since two attempts at a cure can give one name to different tensors.
    known: dict[tuple[Node | None, str], Bounds] = graph.memo.setdefault(f"bounds {trusts_sums}", {})

    def key(name: str) -> tuple[Node | None, str]:
        return graph.producers.get(name), name

    def operand(one: Tensor) -> Bounds:
        return _constant(one) if one.is_constant else known[key(one.name)]

    pending = [] if tensor.is_constant else [tensor.name]
    while pending:
        node, name = wanted = key(pending[-1])
        reads = node.inputs if node and wanted not in known else ()
        if missing := [one for one in reads if one and one not in graph.constants and key(one) not in known]:
            pending += missing
            continue
        if wanted not in known:
            found = _result(graph, node, name, operand, trusts_sums) if node else Bounds()
            known[wanted] = _in_type(found, graph.type(name).dtype)
        pending.pop()
    return operand(tensor)


def result_bounds(op: Op, name: str, operand: Callable[[Tensor], Bounds]) -> Bounds:
    """Of one result of an operator, from what `operand` says of each of its operands."""
    return _result(op.graph, op.node, name, operand, trusts_sums=False)


def _constant(tensor: Tensor) -> Bounds:
    if tensor.dtype.kind not in "biuf":
        return Bounds()
    found = Bounds.of(tensor.value)
    return replace(found, has_mask=tensor.is_float and found.peak > FLOAT16_MAX)


def _in_type(found: Bounds, dtype: np.dtype[Any] | None) -> Bounds:
    """The bounds once stored in a type: an integer that leaves it wraps around, and a real becomes infinite."""
    if dtype is None or dtype.kind not in "biuf":
        return Bounds()
    if dtype.kind != "f":
        whole = Bounds.of_type(dtype)
        return Bounds(math.floor(found.low), math.ceil(found.high), False) if whole.holds(found) else whole
    largest = float(np.finfo(dtype).max)
    low, high = -math.inf if found.low < -largest else found.low, math.inf if found.high > largest else found.high
    return replace(found, low=low, high=high)


def _result(graph: Graph, node: Node, name: str, operand: Callable[[Tensor], Bounds], trusts_sums: bool) -> Bounds:
    try:
        if is_qdq_node(graph, node):
            return Bounds(*quant_of(graph, node).range, False) if node.op == "DequantizeLinear" else Bounds()
        op = graph.op(node)
        if op.form or not op.inputs:
            return Bounds()
        with np.errstate(all="ignore"):
            if not is_sum(op):
                return _elementary(op, name, [operand(tensor) for tensor in op.inputs])
            terms = _hull(map(operand, op.variables if op.type in PRODUCTS | RECURRENT else op.inputs[:1]))
            if trusts_sums:
                return _sum(op, name, terms & TERMS, lambda one: operand(one) & TERMS) & TERMS
            return _sum(op, name, terms, operand) if not terms.has_nan and terms.peak < math.inf else Bounds()
    except (UnknownError, RunError):
        return TERMS if trusts_sums and node.op in _SUMS else Bounds()


def _elementary(op: Op, name: str, operands: list[Bounds]) -> Bounds:
    x, kind = operands[0], op.type
    if kind in ("ArgMax", "ArgMin") or (kind == "TopK" and name != op.output.name):
        return Bounds(0, op.inputs[0].shape[op.attrs["axis"]] - 1, False)
    if kind == "Split" or (kind in MOVES | {"TopK", "Cast"} and name == op.output.name):
        return x if op.output.dtype.kind != "b" else Bounds()
    if kind in ("Concat", "Where"):
        return _hull(operands[kind == "Where" :])
    if kind in ("Pad", "Resize"):
        fill = float(op.attrs["value"] if kind == "Pad" else op.attrs.get("extrapolation_value", 0))
        return x | Bounds(fill, fill, math.isnan(fill), abs(fill) > FLOAT16_MAX)
    if kind == "Clip":
        low, high = op.attrs["min"], op.attrs["max"]
        return x & Bounds(min(low, high), high)
    if kind in ("Max", "Min"):
        pick = max if kind == "Max" else min
        low, high = pick(one.low for one in operands), pick(one.high for one in operands)
        return _hull(operands) & Bounds(low, high)
    if kind in ("Softmax", "Hardmax", "LogSoftmax", "Sin", "Cos", "Softsign"):
        ends = (x.low - x.high - math.log(op.output.size), 0.0) if kind == "LogSoftmax" else (-1.0, 1.0)
        low, high = NATURAL_RANGES.get(kind, ends)
        return Bounds(-math.inf if math.isnan(low) else low, high, x.has_nan or x.peak == math.inf)
    if kind in _CURVES:
        return _curve(op, x)
    found = _arithmetic(op, operands)
    return replace(found, has_mask=any(one.has_mask for one in operands) and found.peak > FLOAT16_MAX)


def _arithmetic(op: Op, operands: list[Bounds]) -> Bounds:
    a, b, kind = operands[0], operands[-1], op.type
    if kind in ("Add", "Sub"):
        return _corners(np.add if kind == "Add" else np.subtract, a, b)
    if kind == "Mul" and op.inputs[0].name == op.inputs[1].name:
        return _corners(np.multiply, _size(a), _size(a))
    if kind in ("Mul", "PRelu"):
        product = _corners(np.multiply, a, b)
        return product if kind == "Mul" else product | a
    if kind in ("Div", "Reciprocal") and (b.low > 0 or b.high < 0):
        return _corners(np.divide, a if kind == "Div" else Bounds(1.0, 1.0, False), b)
    if kind == "Pow" and b.low == b.high and b.low % 2 == 0:
        return _corners(np.power, _size(a), b)
    if kind == "Pow" and (a.low >= 0 or (b.low == b.high > 0 and b.low % 2 == 1)):
        return _corners(np.power, a, b)
    if kind == "Mod" and b.low > 0:
        return Bounds(-b.high, b.high, a.has_nan or b.has_nan or a.peak == math.inf)
    return Bounds()


def _corners(function: np.ufunc, a: Bounds, b: Bounds) -> Bounds:
    """The bounds of a function that is monotonic in each operand. Zero is tried too, since 0 * inf is NaN."""
    points = ([one.low, min(max(0.0, one.low), one.high), one.high] for one in (a, b))
    found = Bounds.of(function.outer(*(np.array(some, np.float64) for some in points)))
    return replace(found, has_nan=found.has_nan or a.has_nan or b.has_nan)


def _size(x: Bounds) -> Bounds:
    return Bounds(max(x.low, -x.high, 0.0), x.peak, x.has_nan)


def _curve(op: Op, x: Bounds) -> Bounds:
    dtype = op.inputs[0].dtype
    if dtype.kind != "f":
        return Bounds()
    largest = float(np.finfo(dtype).max)
    points = np.append(_BENDS, [-math.inf, -largest, largest, math.inf]).clip(x.low, x.high).astype(dtype)
    found = Bounds.of(run_node(op.node, [points], op.graph.opsets)[0])
    return Bounds(found.low, found.high, found.has_nan or x.has_nan, x.has_mask and found.peak > FLOAT16_MAX)


def _sum(op: Op, name: str, x: Bounds, operand: Callable[[Tensor], Bounds]) -> Bounds:
    """The bounds of an operator that adds up many values, which lie within the finite `x`."""
    kind, anything = op.type, Bounds(has_nan=False)
    if kind in _AVERAGES or (kind == "Resize" and op.attrs["mode"] == "linear"):
        is_padded = kind == "Resize" or op.attrs.get("count_include_pad")
        return _hull(map(operand, op.inputs)) | (_ZERO if is_padded else x)
    if kind in _SIZES:
        return Bounds(0.0, max(x.peak, x.peak**2) * op.inputs[0].size, False)
    if kind in ("ReduceSum", "CumSum"):
        count = op.inputs[0].size // max(op.output.size, 1) if kind == "ReduceSum" else op.inputs[0].size
        return _corners(np.multiply, x, Bounds(count * (kind == "ReduceSum"), count, False))
    if kind in _NORMS and name == op.output.name:
        # No value lies further from the mean than the root of their number, in standard deviations.
        count = op.inputs[0].shape[-1] if op.attrs.get("axis") == op.inputs[0].rank - 1 else op.inputs[0].size
        reach = 1.0 if kind == "LpNormalization" else math.sqrt(count)
        found = Bounds(-reach, reach, False)
        for function, tensor in zip((np.multiply, np.add), op.inputs[1:]):
            found = _corners(function, found, operand(tensor))
        return found
    if kind in PRODUCTS and x.peak < LARGEST_TERM:
        found = _product(op, operand)
        bias = _ZERO if op.input(2) is None else operand(op.inputs[2])
        gains = (Bounds(gain, gain, False) for gain in (op.attrs.get("alpha", 1.0), op.attrs.get("beta", 1.0)))
        return _corners(np.add, *(_corners(np.multiply, one, gain) for one, gain in zip((found, bias), gains)))
    return anything if kind in PRODUCTS | RECURRENT else Bounds()


def _product(op: Op, operand: Callable[[Tensor], Bounds]) -> Bounds:
    if op.inputs[1].is_constant:
        x = operand(op.inputs[0])
        return Bounds.of(linear_reach(op, op.inputs[1].value, min(x.low, 0.0), max(x.high, 0.0)))
    most_terms = op.inputs[0].shape[-1] if op.type == "MatMul" else op.inputs[1].size
    return _corners(np.multiply, _corners(np.multiply, *map(operand, op.inputs[:2])), Bounds(0, most_terms, False))


def _hull(parts: Iterable[Bounds]) -> Bounds:
    return reduce(Bounds.__or__, list(parts) or [Bounds()])


def linear_reach(op: Op, weight: Array, low: float, high: float) -> Array:
    """The lowest and highest sum of each output channel. The range must hold zero, which covers padding."""
    if op.type == "ConvTranspose":
        groups = op.attrs["group"]
        weight = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1).swapaxes(1, 2)
        rows = weight.reshape(groups * weight.shape[1], -1)
    elif op.type == "Conv" or op.attrs.get("transB"):
        rows = weight.reshape(len(weight), -1)
    else:
        rows = weight.reshape(1, -1) if weight.ndim == 1 else weight.swapaxes(-1, -2).reshape(-1, weight.shape[-2])
    positive, negative = np.maximum(rows, 0).sum(1, np.float64), np.minimum(rows, 0).sum(1, np.float64)
    return np.stack([positive * low + negative * high, positive * high + negative * low])
