"""The verdict on one case, and the parts of `probe`'s result. These objects are also its JSON."""

from typing import Literal

from msgspec import Struct

from npufit.rules.schema import Kind, Placement, Rule

# unclear: beyond noise but too slight to blame, disputed between the references, or not the same in every build.
CaseStatus = Literal["right", "fallback", "refused", "crash", "wrong", "unclear"]
KINDS: dict[CaseStatus, Kind] = {"fallback": "fallback", "refused": "crash", "crash": "crash", "wrong": "wrong-result"}


class CaseVerdict(Struct, frozen=True, omit_defaults=True):
    status: CaseStatus
    detail: str = ""
    placements: tuple[Placement, ...] = ()  # of each operator; empty when the toolchain does not say
    presumed: bool = False  # not run, because every case like it that was run failed
    is_faint: bool = False  # right only within noise so loud that it would hide a fault
    score: float = 0.0  # the error as a multiple of the most that the precision's noise explains
    builds: int = 1  # how many builds held it
    shows_8_bits: bool | None = False  # in the even steps between its values; None when that was not recorded
    is_guessed: bool = False  # only 8-bit noise explains it, and nothing in the case itself shows that
    was_alone: bool = False  # in one of its builds
    hung: bool = False  # under a time limit that may have been too short, unless it has had a second build

    @property
    def kind(self) -> Kind | None:
        return KINDS.get(self.status)


class CaseResult(Struct, omit_defaults=True):
    name: str
    subject: str
    quantized: bool
    status: CaseStatus
    detail: str = ""
    presumed: bool = False


class Support(Struct):
    subject: str  # an operator, or several as "Conv > Relu"
    float: dict[CaseStatus, int]
    quantized: dict[CaseStatus, int]


class LearnedRule(Struct):
    rule: Rule
    cases: int  # that it explains
    example: str  # the smallest of them


class RuleDifference(Struct):
    subject: str
    predicted: str  # a kind of finding, or "right"
    measured: CaseStatus
    rules: list[str]  # behind the prediction
    cases: int
    example: str
    note: str = ""


class RuleComparison(Struct):
    against: str
    agreeing: int
    differences: list[RuleDifference]
