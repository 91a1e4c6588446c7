"""What `probe` returns. These objects are also its JSON."""

from typing import Literal

from msgspec import Struct

from npufit.rules.schema import Kind, Placement, Rule

# unclear: beyond noise but too slight to blame, disputed between the references, or not the same in every build.
Status = Literal["right", "fallback", "refused", "crash", "wrong", "unclear"]
KINDS: dict[Status, Kind] = {"fallback": "fallback", "refused": "crash", "crash": "crash", "wrong": "wrong-result"}


class Measurement(Struct, frozen=True, omit_defaults=True):
    status: Status
    detail: str = ""
    placements: tuple[Placement, ...] = ()  # of each operator; empty when the toolchain does not say
    presumed: bool = False  # not run, because every case like it that was run failed
    is_faint: bool = False  # right only within noise so loud that it would hide a fault
    score: float = 0.0  # the error as a multiple of the most that the precision's noise explains
    builds: int = 1  # how many builds held it
    shows_8_bits: bool = False  # in the grid of its values
    is_guessed: bool = False  # only 8-bit noise explains it, and nothing in the case itself shows that

    @property
    def kind(self) -> Kind | None:
        return KINDS.get(self.status)


class CaseResult(Struct, omit_defaults=True):
    name: str
    subject: str
    quantized: bool
    status: Status
    detail: str = ""
    presumed: bool = False


class Support(Struct):
    subject: str  # an operator, or several as "Conv > Relu"
    float: dict[Status, int]
    quantized: dict[Status, int]


class Learned(Struct):
    rule: Rule
    cases: int  # that it explains
    example: str  # the smallest of them


class Difference(Struct):
    subject: str
    predicted: str  # a kind of finding, or "right"
    measured: Status
    rules: list[str]  # behind the prediction
    cases: int
    example: str
    note: str = ""


class Comparison(Struct):
    against: str
    agreeing: int
    differences: list[Difference]


class ProbeResult(Struct, kw_only=True):
    claim: str = "confirmed"
    toolchain: str
    platform: str
    target: str | None
    profile: str | None = None
    toolchain_calls: int = 0
    reports_placement: bool
    totals: dict[Status, int]
    presumed: int
    pending: list[str] = []  # folders of an exported suite that still wait for their outputs
    support: list[Support]
    rules: list[Learned]
    comparisons: list[Comparison]
    cases: list[CaseResult]
    notes: list[str] = []


class ExportResult(Struct):
    folder: str
    cases: int
    pending: list[str]
    notes: list[str]
