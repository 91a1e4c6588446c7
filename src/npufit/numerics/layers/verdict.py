"""What was found at one layer."""

import math
from dataclasses import dataclass
from typing import Literal

from npufit.graph import Array
from npufit.numerics.alignment import Layout
from npufit.numerics.diagnosis import Diagnosis
from npufit.numerics.noise.observation import Assessment, Observation
from npufit.numerics.parts import worst_part_error
from npufit.numerics.runs import Run
from npufit.rules.schema import Precision

# disputed: ONNX Runtime differs, but ONNX's own reference agrees with the device.
# unsure: beyond the noise of the likely precision. Only 8 bits explain it, and too few layers show them.
# misfit: the device's array has a shape that this tensor cannot have.
LayerStatus = Literal["ok", "wrong", "disputed", "unsure", "unchecked", "misfit"]


@dataclass(frozen=True)
class LayerVerdict:
    """It holds the layer's arrays, so keep only those that you need."""

    run: Run
    status: LayerStatus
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

    @property
    def part_error(self) -> float:
        """The same in its worst part, where it is wrong or joins tensors of different scales."""
        if not self.seen or (self.status != "wrong" and all(op.type != "Concat" for op in self.run.ops)):
            return self.local_error
        return worst_part_error(self.run.graph, self.run.tensor, self.seen.expected, self.seen.actual)
