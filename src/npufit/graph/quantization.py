"""Scales and zero points, and how the QOperator forms map to plain operators."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from npufit.graph.node import Array, Node

if TYPE_CHECKING:
    from npufit.graph.structure import Graph


@dataclass(frozen=True, eq=False)
class QuantParams:
    """real = (integer - zero_point) * scale"""

    scale: Array
    zero_point: Array
    axis: int | None = None  # set for per-channel and blocked scales
    block_size: int = 0

    @classmethod
    def covering(cls, low: float, high: float, dtype: np.dtype[Any]) -> QuantParams:
        """The finest asymmetric parameters that hold zero exactly and reach from `low` to `high`."""
        limits = np.iinfo(dtype)
        low, high = min(low, 0.0), max(high, 0.0)
        scale = (high - low) / (int(limits.max) - int(limits.min)) or 1.0
        return cls(np.array(scale, np.float32), np.array(round(limits.min - low / scale), dtype))

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.zero_point.dtype

    @property
    def step(self) -> float:
        return float(np.abs(self.scale).max())

    @property
    def range(self) -> tuple[float, float]:
        """The lowest and highest real value that can be held."""
        if self.dtype.kind not in "iu":
            return -np.inf, np.inf
        limits, zero = np.iinfo(self.dtype), self.zero_point.astype(np.float64)
        return float(((limits.min - zero) * self.scale).min()), float(((limits.max - zero) * self.scale).max())

    def same_as(self, other: QuantParams | None) -> bool:
        return (
            other is not None
            and self.dtype == other.dtype
            and np.array_equal(self.scale, other.scale)
            and np.array_equal(self.zero_point, other.zero_point)
        )

    def dequantize(self, integers: Array) -> Array:
        scale, zero = self._aligned(integers.ndim)
        return np.asarray((integers.astype(np.float32) - zero) * scale, self.scale.dtype)

    def quantize(self, real: Array) -> Array:
        scale, zero = self._aligned(real.ndim)
        limits = np.iinfo(self.dtype)
        if self.dtype.itemsize > 2:  # float32 does not hold every int32
            real = real.astype(np.float64)
        with np.errstate(over="ignore", invalid="ignore"):  # an infinite mask saturates
            return np.asarray(np.clip(np.rint(real / scale) + zero, limits.min, limits.max), self.dtype)

    def _aligned(self, rank: int) -> tuple[Array, Array]:
        shape = () if self.axis is None else (-1,) + (1,) * (rank - 1 - self.axis % rank)
        return self.scale.reshape(shape), self.zero_point.astype(np.float32).reshape(shape)


def read_quant(graph: Graph, scale: str, zero_point: str, integers: str, axis: int, block_size: int = 0) -> QuantParams:
    scales, stored = graph.value(scale), graph.type(integers)
    zero = graph.value(zero_point) if zero_point else np.zeros(scales.shape, stored.dtype or np.uint8)
    if scales.size == 1 and not block_size:
        return QuantParams(scales.reshape(()), zero.reshape(-1)[:1].reshape(()))
    zero = np.broadcast_to(zero.reshape(()), scales.shape) if zero.size == 1 else zero
    rank = len(stored.dims or ())
    return QuantParams(scales, zero, 0 if rank == 1 else axis % rank if rank else axis, block_size)


def quant_of(graph: Graph, node: Node) -> QuantParams:
    """The parameters of a QuantizeLinear or DequantizeLinear node whose scale and zero point are constant."""
    attributes = node.attributes
    integers = node.outputs[0] if node.op == "QuantizeLinear" else node.inputs[0]
    zero_point = node.inputs[2] if len(node.inputs) > 2 else ""
    axis, block_size = attributes.get("axis", 1), attributes.get("block_size", 0)
    return read_quant(graph, node.inputs[1], zero_point, integers, axis, block_size)


@dataclass(frozen=True)
class IntegerForm:
    """Where a QOperator node keeps its operands. Each index is followed by a scale and a zero point."""

    plain_op: str
    operands: tuple[int, ...]
    output_scale: int
    bias: int | None = None


_INTEGER_FORMS = {
    "QLinearConv": IntegerForm("Conv", (0, 3), 6, bias=8),
    "QGemm": IntegerForm("Gemm", (0, 3), 7, bias=6),
    **{f"QLinear{op}": IntegerForm(op, (0, 3), 6) for op in ("MatMul", "Add", "Mul")},
    **{
        f"QLinear{op}": IntegerForm(op, (0,), 3)
        for op in ("AveragePool", "GlobalAveragePool", "LeakyRelu", "ReduceMean", "Sigmoid", "Softmax")
    },
}
PLAIN_OPS_OF_INTEGER_FORMS = ("Concat", *(form.plain_op for form in _INTEGER_FORMS.values()))


def integer_form(node: Node) -> IntegerForm | None:
    if node.op == "QLinearConcat":
        return IntegerForm("Concat", tuple(range(2, len(node.inputs), 3)), 0)
    form = _INTEGER_FORMS.get(node.op)
    # A channels-last pool is another computation than the plain operator.
    return None if form and node.attributes.get("channels_last") else form
