"""A grid for each new constant of a quantised rewrite. Values taken from quantised weights get their own codes back."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from npufit.graph import Array, Op, QuantParams
from npufit.rewrites.style import Style

_WEIGHT_CODES = 127
_PROBED_VALUES = 24
_LARGEST_OPERAND = 1e30  # stands for an infinite mask


def operand_grid(
    value: Array, known: Sequence[QuantParams], style: Style, dtype: np.dtype[Any] | None = None
) -> QuantParams:
    """For a constant that is added, multiplied or joined like an activation."""
    dtype = style.activations if dtype is None else dtype
    for grid in known:
        if grid.axis is None and grid.dtype == dtype and holds_exactly(grid, value):
            return grid
    value = np.clip(np.nan_to_num(value), -_LARGEST_OPERAND, _LARGEST_OPERAND)
    covering = style.covering(float(value.min(initial=0)), float(value.max(initial=0)), dtype)
    return _exact_grid(value, covering, style) or covering


def _exact_grid(value: Array, covering: QuantParams, style: Style) -> QuantParams | None:
    """A slightly coarser grid that holds a scalar, an exponent or a detector's anchors without any error."""
    gaps = np.diff(np.unique(np.append(value, 0)))
    if not gaps.size or gaps.min() < covering.step * 0.999:
        return None
    step = np.float32(gaps.min() / 2 ** max(0, int(np.log2(gaps.min() / covering.step))))
    zero = 0 if style.symmetric else np.iinfo(covering.dtype).min - round(float(value.min(initial=0) / step))
    grid = QuantParams(np.array(step), np.array(min(zero, np.iinfo(covering.dtype).max), covering.dtype))
    return grid if holds_exactly(grid, value) else None


def weight_grid(value: Array, axis: int | None, known: Sequence[QuantParams]) -> QuantParams:
    """For the weights of a Conv or a matrix product. `axis` is the output channel, or None for a single scale."""
    for grid in known:
        if grid.dtype.itemsize == 1 and grid.axis is None and holds_exactly(grid, value):
            return grid
    scales = np.unique(np.concatenate([np.zeros(0, np.float32), *(grid.scale.reshape(-1) for grid in known)]))
    rows = value.reshape(1, -1) if axis is None else np.moveaxis(value, axis, 0).reshape(value.shape[axis], -1)
    chosen = np.array([_scale_of(row, scales) for row in rows], np.float32)
    if len(set(chosen.tolist())) == 1:
        return QuantParams(chosen[0].reshape(()), np.zeros((), np.int8))
    return QuantParams(chosen, np.zeros(chosen.shape, np.int8), axis)


def has_channel_scales(op: Op) -> bool:
    """Whether one axis of the weights is the output channel, and the bias has one value for each."""
    if op.type == "ConvTranspose":
        return bool(op.attrs["group"] == 1)
    if op.type == "Gemm":
        return all(bias.shape == op.output.shape[1:] for bias in op.inputs[2:])
    return op.type == "Conv" or (op.type == "MatMul" and op.inputs[1].rank == 2)


def as_unsigned(grid: QuantParams) -> QuantParams:
    """The same real values from uint8 codes. Scales per channel stay signed, as every toolchain wants them."""
    is_shifted = grid.dtype == np.int8 and grid.axis is None
    return QuantParams(grid.scale, np.array(int(grid.zero_point) + 128, np.uint8)) if is_shifted else grid


def bias_grid(data: QuantParams, weight: QuantParams) -> QuantParams:
    """Integer kernels add the bias to their accumulator, which fixes its scale."""
    scale = np.asarray(data.scale * weight.scale, np.float32)
    return QuantParams(scale, np.zeros(scale.shape, np.int32), 0 if scale.ndim else None)


def holds_exactly(grid: QuantParams, value: Array) -> bool:
    with np.errstate(over="ignore"):
        return np.array_equal(grid.dequantize(grid.quantize(value)), value)


def _scale_of(row: Array, scales: Array) -> float:
    values = row[row != 0]
    if not values.size:
        return float(scales[0]) if scales.size else 1.0
    peak = float(np.abs(values).max())
    fitting = scales[peak <= scales * (_WEIGHT_CODES + 1.01)]
    probes = values[:_PROBED_VALUES, None]
    for scale in fitting[(np.rint(probes / fitting) * fitting == probes).all(0)]:
        if holds_exactly(QuantParams(scale, np.zeros((), np.int8)), values):
            return float(scale)
    # Interpolation weights such as 1/4 and 3/4 are exact on a power-of-two scale.
    binary = np.float32(2.0 ** np.ceil(np.log2(peak / _WEIGHT_CODES)))
    return float(binary) if not (values % binary).any() else peak / _WEIGHT_CODES
