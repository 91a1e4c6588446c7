"""How new quantised tensors are written."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from npufit.graph import QuantParams
from npufit.rewrites.calibration import Calibration
from npufit.rules.schema import Scheme


@dataclass(frozen=True)
class Style:
    per_channel: bool = True
    symmetric: bool = False
    activations: np.dtype[Any] = field(default=np.dtype(np.int8))  # for a tensor with no quantised neighbour
    weights: np.dtype[Any] = field(default=np.dtype(np.int8))
    calibration: Calibration | None = None  # narrows the ranges of new tensors to what the user's data reaches
    # Where no range is known, use a stand-in and mark the candidate, so that a search learns what data would allow.
    may_guess: bool = False

    @classmethod
    def of(cls, scheme: Scheme, bits: int = 8) -> Style:
        activations = np.dtype(scheme.activations.replace("8", str(bits)))
        return cls(scheme.per_channel, scheme.symmetric_activations, activations, np.dtype(scheme.weights))

    def covering(self, low: float, high: float, dtype: np.dtype[Any] | None = None) -> QuantParams:
        dtype = self.activations if dtype is None else dtype
        if self.symmetric and dtype.kind == "i":
            scale = np.float32(max(-low, high) / np.iinfo(dtype).max)
            grid = QuantParams(np.array(scale), np.zeros((), dtype))
        else:
            grid = QuantParams.covering(low, high, dtype)
        # A range of next to nothing would give a scale that float32, or a bias scale made from it, rounds to zero.
        return (
            grid if grid.step > _SMALLEST_STEP else QuantParams(np.array(_SMALLEST_STEP, np.float32), grid.zero_point)
        )


_SMALLEST_STEP = 2.0**-40
