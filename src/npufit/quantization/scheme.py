"""The integer types that a model is quantised to, and the parameters with which they cover a range."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from npufit.graph import QuantParams
from npufit.rules.schema import Scheme

OPSET_WITH_QUANTIZE = 10
OPSET_WITH_CHANNEL_SCALES = 13
OPSET_WITH_16_BITS = 21

# A range of next to nothing would give a scale that float32, or a bias scale made from it, rounds to zero.
_SMALLEST_STEP = 2.0**-40


@dataclass(frozen=True)
class QuantScheme:
    """A target's scheme at a chosen width."""

    activations: np.dtype[Any] = field(default=np.dtype(np.int8))
    weights: np.dtype[Any] = field(default=np.dtype(np.int8))
    per_channel: bool = True  # of the weights
    symmetric: bool = False  # of signed activations
    signed_operand: tuple[str, ...] = ()  # operators whose second operand is symmetric int16, unless it is weights

    @classmethod
    def of(cls, scheme: Scheme, bits: int = 8) -> QuantScheme:
        activations = np.dtype(f"{np.dtype(scheme.activations).kind}{bits // 8}")
        signed = tuple(scheme.signed_wide_operand) if bits == 16 else ()
        return cls(activations, np.dtype(scheme.weights), scheme.per_channel, scheme.symmetric_activations, signed)

    @property
    def bits(self) -> int:
        return 8 * self.activations.itemsize

    def covering(self, low: float, high: float) -> QuantParams:
        """The finest parameters for an activation that reaches from `low` to `high`."""
        if self.symmetric and self.activations.kind == "i":
            scale = np.array(max(-low, high) / np.iinfo(self.activations).max, np.float32)
            quant = QuantParams(scale, np.zeros((), self.activations))
        else:
            quant = QuantParams.covering(low, high, self.activations)
        return QuantParams(np.array(max(quant.step, _SMALLEST_STEP), np.float32), quant.zero_point)
