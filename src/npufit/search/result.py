"""The parts of the result of `fix`. These objects are also its JSON."""

from typing import Literal

from msgspec import Struct

from npufit.numerics.loss import Loss
from npufit.rules.schema import Scalar

ALL_REWRITES = ""  # the key of a reason that is about no one rewrite


class TensorRange(Struct):
    """The form is right only while this tensor stays in this range. Every sample stays well inside it."""

    tensor: str
    low: float | None  # None for no limit
    high: float | None


class AppliedRewrite(Struct):
    rewrite: str
    node: str
    op: str
    grade: str
    chain: list[str]  # the rewrite, then those that its new nodes needed
    cured: list[str]  # rule ids
    replaced: list[str]  # all the operators that it took in
    added: list[str]
    added_operations: int
    largest_error: float  # in its own check
    error_in_steps: bool
    limits: list[TensorRange] = []  # none when it is right for every value that can reach it
    added_weight_bytes: int = 0  # of its new constants, without taking off those that they replace


class LeftOver(Struct):
    node: str
    op: str
    rules: list[str]
    reasons: dict[str, str]  # by rewrite, the most useful first
    because: str = "not-applicable"  # the first of them as a value, such as "slower"
    # If a cure is slower: its time and the fallback's, with boundaries and with the neighbours that it needs.
    cure_ms: float | None = None
    fallback_ms: float | None = None


class Balancing(Struct):
    """Rewrites after which the toolchain's own quantiser loses less. The ratios are simulated, of the worst output."""

    outcome: Literal["applied", "small-gain", "too-few-samples", "too-much-compute", "not-equivalent"]
    steps: list[str] = []
    dropped: list[str] = []  # the steps that were left out, and why
    snr_db_before: float | None = None
    snr_db_after: float | None = None
    held_out: int = 0  # the samples that gave those, and fitted nothing
    options: dict[str, Scalar] = {}  # of the toolchain, that the simulation stands for


class ToPaste(str):
    """A line of advice that is a vendor's option. It is indented, which sets it apart in the JSON."""


class Equivalence(Struct):
    # "amplified": every rewrite keeps its grade on the model's own data, but later layers magnify the rounding,
    # though not beyond what a good 8-bit model is off by.
    # "noise": a cure rounds tensors anew, and `loss` tells what that costs on the user's samples.
    # "differs" never describes a model that is written.
    status: Literal["identical", "rounding", "amplified", "noise", "local-only", "differs"]
    detail: str
    largest_difference: float | None = None
    loss: list[Loss] = []
    compared: float = 1.0  # the share of the outputs' values; the others are NaN in the original
