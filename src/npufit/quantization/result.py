"""What `quantize` returns. These objects are also its JSON."""

from msgspec import Struct

from npufit.numerics.loss import Loss
from npufit.prediction.result import CheckResult

LOST_OUTPUT = "quantize-lost-output"  # the rule id of the finding for a ruined output


class InFloat(Struct):
    node: str
    op: str
    reason: str


class NoiseSource(Struct):
    """An operator across which the signal-to-noise ratio falls, on the first sample."""

    node: str
    op: str
    snr_db_before: float | None  # of its noisiest operand; None when all are exact
    snr_db_after: float


class QuantizeResult(Struct, kw_only=True):
    activations: str
    weights: str
    per_channel: bool
    symmetric_activations: bool
    samples: int
    random_data: bool
    operators: int  # those that are quantised
    in_float: list[InFloat]
    cleanups: list[str]
    rewrites: dict[str, int]  # how often each was applied, in float or after quantising
    loss: list[Loss]  # against the user's model, on the samples that gave the ranges
    noise_sources: list[NoiseSource]
    after: CheckResult
    notes: list[str]

    @property
    def ok(self) -> bool:
        return self.after.ok and self.after.right_because != "not-compared"
