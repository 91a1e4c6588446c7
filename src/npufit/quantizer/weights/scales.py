"""The scale of a layer's weights: a smaller one clips the largest, and holds all others better."""

import numpy as np

from npufit.graph import Array, QuantParams
from npufit.quantizer.weights.rounding import Levels

_OF_A_CHANNEL = (1.0, 0.98, 0.95, 0.9, 0.8, 0.65, 0.5)  # shares of the largest weight
_OF_A_TENSOR = tuple(2 ** (-k / 4) for k in range(24))
_CLIPPING_PENALTY = 9  # rounding errors are mostly made up for, and average out; clipping errors do neither


def levels_of(quant: QuantParams, matrix: Array) -> Levels:
    steps = quant.scale.reshape(matrix.shape[:2]) if quant.scale.ndim else np.full(matrix.shape[:2], quant.scale)
    limits, zero = np.iinfo(quant.dtype), int(quant.zero_point.flat[0])
    return Levels(steps, -limits.max if limits.min else -zero, limits.max - zero)  # signed weights are symmetric


def search_scales(planned: QuantParams, matrix: Array, powers: Array, importance: Array, finest: Array) -> QuantParams:
    """Parameters of the `planned` kind with the least error, given each column's power and each output's importance.

    No output's step is below its entry in `finest`.
    """

    def errors(quant: QuantParams) -> Array:
        levels = levels_of(quant, matrix)
        squares = np.square(levels.nearest(matrix) - matrix)
        squares += _CLIPPING_PENALTY * np.maximum(squares - levels.steps[..., None] ** 2 / 4, 0)
        return np.asarray(squares @ powers[..., None]).reshape(-1)

    largest = np.iinfo(planned.dtype).max
    if planned.axis is not None:
        peaks = np.abs(matrix).max(2).reshape(-1)
        scales = np.array([np.maximum(peaks * share / largest, finest) for share in _OF_A_CHANNEL], np.float32)
        scales = np.where(peaks > 0, scales, planned.scale)
        best = np.argmin([errors(QuantParams(one, planned.zero_point)) for one in scales], 0)
        return QuantParams(scales[best, np.arange(len(best))], planned.zero_point, planned.axis)

    low, high = float(matrix.min()), float(matrix.max())
    chosen, least = planned, np.inf
    for bound in (max(-low, high) * share for share in _OF_A_TENSOR):
        quant = QuantParams(np.array(bound / largest, np.float32), planned.zero_point)
        if planned.dtype.kind == "u":
            quant = QuantParams.covering(max(low, -bound), min(high, bound), planned.dtype)
        if quant.step < finest.max() or (error := float(errors(quant) @ importance)) > 2 * least:
            break
        if error < least:
            chosen, least = quant, error
    return chosen
