"""A grid for each new constant of a quantised rewrite. Values taken from quantised weights get their own codes back."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from npufit.graph import Array, Quant

_WEIGHT_CODES = 127
_PROBED_VALUES = 24


def operand_grid(value: Array, known: Sequence[Quant], dtype: np.dtype[Any]) -> Quant:
    """For a constant that is added, multiplied or joined like an activation."""
    for grid in known:
        if grid.axis is None and grid.dtype == dtype and holds_exactly(grid, value):
            return grid
    return Quant.covering(float(value.min()), float(value.max()), dtype)


def weight_grid(value: Array, axis: int | None, known: Sequence[Quant]) -> Quant:
    """For the weights of a Conv or a matrix product. `axis` is the output channel, or None for a single scale."""
    for grid in known:
        if grid.dtype.itemsize == 1 and grid.axis is None and holds_exactly(grid, value):
            return grid
    scales = np.unique(np.concatenate([np.zeros(0, np.float32), *(grid.scale.reshape(-1) for grid in known)]))
    rows = value.reshape(1, -1) if axis is None else np.moveaxis(value, axis, 0).reshape(value.shape[axis], -1)
    chosen = np.array([_scale_of(row, scales) for row in rows], np.float32)
    if len(set(chosen.tolist())) == 1:
        return Quant(chosen[0].reshape(()), np.zeros((), np.int8))
    return Quant(chosen, np.zeros(chosen.shape, np.int8), axis)


def bias_grid(data: Quant, weight: Quant) -> Quant:
    """Integer kernels add the bias to their accumulator, which fixes its scale."""
    scale = np.asarray(data.scale * weight.scale, np.float32)
    return Quant(scale, np.zeros(scale.shape, np.int32), 0 if scale.ndim else None)


def holds_exactly(grid: Quant, value: Array) -> bool:
    return np.array_equal(grid.dequantize(grid.quantize(value)), value)


def _scale_of(row: Array, scales: Array) -> float:
    values = row[row != 0]
    if not values.size:
        return float(scales[0]) if scales.size else 1.0
    peak = float(np.abs(values).max())
    fitting = scales[peak <= scales * (_WEIGHT_CODES + 1.01)]
    probes = values[:_PROBED_VALUES, None]
    for scale in fitting[(np.rint(probes / fitting) * fitting == probes).all(0)]:
        if holds_exactly(Quant(scale, np.zeros((), np.int8)), values):
            return float(scale)
    # Interpolation weights such as 1/4 and 3/4 are exact on a power-of-two scale.
    binary = np.float32(2.0 ** np.ceil(np.log2(peak / _WEIGHT_CODES)))
    return float(binary) if not (values % binary).any() else peak / _WEIGHT_CODES
