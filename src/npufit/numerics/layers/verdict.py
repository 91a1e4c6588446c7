"""What was found at one layer."""

import math
from dataclasses import dataclass
from typing import Literal

from npufit.graph import Array
from npufit.numerics.alignment import Layout
from npufit.numerics.diagnosis import Diagnosis
from npufit.numerics.noise import Precision
from npufit.numerics.noise.observation import Assessment, Observation
from npufit.numerics.runs import Run

# disputed: ONNX Runtime differs, but ONNX's own reference agrees with the device.
# misfit: the device's array has a shape that this tensor cannot have.
Status = Literal["ok", "wrong", "disputed", "unchecked", "misfit"]


@dataclass(frozen=True)
class LayerVerdict:
    """It holds the layer's arrays, so keep only those that you need."""

    run: Run
    status: Status
    precision: Precision = "float32"
    accumulated_error: float = math.nan  # against the plain reference, end to end
    seen: Observation | None = None
    assessment: Assessment | None = None
    diagnosis: Diagnosis | None = None
    is_confirmed: bool = False  # by the second reference
    layout: Layout = ""
    plain: Array | None = None  # the reference, end to end
    reason: str = ""  # why it is unchecked or a misfit

    @property
    def local_error(self) -> float:
        return self.seen.error if self.seen else math.nan
