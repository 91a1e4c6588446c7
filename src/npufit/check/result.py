"""What `check` returns. These objects are also its JSON."""

from collections.abc import Sequence
from typing import Protocol

from msgspec import UNSET, Struct, UnsetType

from npufit.targets.schema import FAILING_KINDS, Evidence, Kind, Placement, Precision


class Finding(Struct, frozen=True):
    rule: str
    kind: Kind
    evidence: Evidence
    message: str
    source: str
    limit: str = ""  # the rule's conditions in words
    seen: dict[str, str] = {}  # this node's values of the features in those conditions
    rewrites: list[str] = []
    upgrade: str | None = None  # the nearest firmware or SDK predicted to cure it
    advice: str = ""
    accepted: bool | UnsetType = UNSET  # true when --accept names it

    @property
    def fails(self) -> bool:
        return self.kind in FAILING_KINDS and self.evidence != "inferred"


class NodeResult(Struct, omit_defaults=True):
    name: str
    op: str
    placement: Placement
    findings: list[Finding]
    output: str  # its first output, which tells nodes of the same name apart
    partition: int | None = None
    wrapper: bool = False  # a Q or DQ node that belongs to its neighbour
    placement_once_cured: Placement | None = None  # when a finding about the model keeps everything on the CPU
    undecided: list[str] = []  # rules that need a shape or value known only at run time
    units: dict[str, int] = {}


class Crossing(Struct):
    tensor: str
    bytes: int | None


class Subgraph(Struct):
    nodes: list[str]
    compute_share: float
    inputs: list[Crossing]
    outputs: list[Crossing]


class UnitUse(Struct):
    uses: int
    available: int | None


class CheckResult(Struct, kw_only=True):
    claim: str = "predicted"
    target: str | None
    sdk: str | None
    firmware: str | None
    precision: Precision | None
    whole: bool | None  # None: cannot tell
    right: bool | None
    partitions: int
    compute_share: dict[Placement, float]
    findings: list[Finding]
    nodes: list[NodeResult]
    subgraphs: list[Subgraph]
    units: dict[str, UnitUse]
    notes: list[str]
    fail_on: list[str] | UnsetType = UNSET  # as given with --fail-on

    @property
    def ok(self) -> bool:
        """False when a fallback, crash or wrong result is predicted, unless --fail-on or --accept say otherwise."""
        return passes(self, [self.whole, self.right, *(None for node in self.nodes if node.placement == "unknown")])


class Findings(Protocol):
    """What a check and a log without its model have in common."""

    findings: list[Finding]
    nodes: list[NodeResult]
    notes: list[str]
    fail_on: list[str] | UnsetType


def passes(result: Findings, answers: Sequence[bool | None]) -> bool:
    """Whether nothing is left that fails the run. None among the `answers` is something that cannot be told."""
    causes = set() if result.fail_on is UNSET else set(result.fail_on)
    kinds = causes - {"suspected", "unknown"} or FAILING_KINDS
    for finding in (*result.findings, *(finding for node in result.nodes for finding in node.findings)):
        is_weighed = finding.evidence != "inferred" or "suspected" in causes
        if is_weighed and finding.kind in kinds and finding.accepted is not True:
            return False
    return "unknown" not in causes or None not in answers
