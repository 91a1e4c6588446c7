"""What `compare` returns. These objects are also its JSON, in which an error that cannot be measured is null."""

from typing import Literal

from msgspec import Struct

from npufit.numerics.diagnosis import HeatMaps
from npufit.numerics.layers import Status
from npufit.numerics.metrics import Metrics
from npufit.numerics.usability import Usability
from npufit.prediction.result import Finding
from npufit.rules.schema import Precision


class Culprit(Struct, kw_only=True):
    node: str
    op: str
    diagnosis: str
    code: str
    nodes: list[str]  # the whole fused group, in graph order
    tensor: str
    error: float  # on the device's own inputs: the norm of the difference over that of the reference
    located: bool = True  # False when the fault is only known to lie somewhere in `nodes`
    second_reference: bool = False  # whether ONNX's own reference was asked, and agrees with ONNX Runtime
    same_as: str | None = None  # an earlier culprit of the same operator, with the same diagnosis
    known_defects: list[Finding] = []
    heat_maps: dict[str, str] = {}  # reference, device and difference to the file, once they are written
    pictures: HeatMaps | None = None


class Layer(Struct, kw_only=True):
    node: str
    op: str
    nodes: list[str]
    tensor: str
    status: Status
    precision: Precision
    local_error: float  # on the device's own inputs
    accumulated_error: float  # against the reference run end to end
    clipped: float = 0.0  # the share of its values that fell outside the device's range
    reason: str = ""

    @property
    def is_judged(self) -> bool:
        return self.status in ("ok", "wrong", "disputed", "unsure")


class Mistake(Struct, frozen=True):
    """Something that the harness around the device does, and not the device."""

    code: str
    message: str
    harmless: bool = False  # it was allowed for, and the device's results stand as they are


class Unmatched(Struct, frozen=True):
    name: str
    reason: str


class Output(Struct):
    name: str
    metrics: Metrics


class QuantizationLoss(Struct):
    """Error that a healthy device has too."""

    output_error: float
    layers: list[Layer]  # those that lose most, the worst first
    advice: str


class CompareResult(Struct, kw_only=True):
    verdict: Literal["match", "mismatch", "incomplete", "crash"]  # incomplete: an output was not compared
    culprits: list[Culprit] = []
    harness: list[Mistake] = []
    source: str  # "traces", "outputs", or the toolchain's name and version
    platform: str | None = None  # emulator, board or runner, when npufit ran the model itself
    target: str | None = None
    sdk: str | None = None
    precision: Precision | None = None
    toolchain_calls: int = 0
    failure: str = ""  # the toolchain's words when the verdict is "crash"
    samples: int = 1  # on which the outputs were compared
    examined_samples: int = 1  # those of them on which the layers were judged
    usability: dict[str, Usability] = {}  # by output, whether or not a layer is at fault
    outputs: list[Output] = []
    quantization_loss: QuantizationLoss | None = None
    layers: list[Layer] = []
    unmatched: list[Unmatched] = []
    notes: list[str] = []

    @property
    def ok(self) -> bool:
        return self.verdict == "match"

    @property
    def shows_a_fault(self) -> bool:
        """Of the device or its harness, and not only an output that noise has ruined or that was not compared."""
        is_unsure = any(layer.status == "unsure" for layer in self.layers)
        return bool(self.culprits or self.failure) or is_unsure or not all(one.harmless for one in self.harness)

    @property
    def judged(self) -> int:
        return sum(layer.is_judged for layer in self.layers)
