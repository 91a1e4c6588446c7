"""What `split` returns. These objects are also its JSON."""

from msgspec import Struct

from npufit.check.cut_options import VendorOption
from npufit.check.result import CheckResult


class Part(Struct):
    operators: int
    compute_share: float
    inputs: list[str]
    outputs: list[str]
    path: str | None = None


class BoundaryTensor(Struct):
    name: str
    dtype: str
    shape: list[int | None] | None
    bytes: int | None


class Obstacle(Struct):
    node: str
    op: str
    reason: str


class SplitResult(Struct, kw_only=True):
    head: Part
    tail: Part
    boundary: list[BoundaryTensor]
    obstacles: list[Obstacle]  # why the head ends where it does; empty for a cut at named tensors
    equivalent: bool | None  # on ONNX Runtime; None when it cannot run the model
    samples: int
    head_check: CheckResult | None  # the prediction for the head alone, when there is a target
    options: list[VendorOption]
    notes: list[str]

    @property
    def ok(self) -> bool:
        return self.equivalent is not None and (self.head_check is None or self.head_check.ok)
