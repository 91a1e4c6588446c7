"""What `check` returns, which is also its JSON, and how the two answers, whole and right, follow from the findings."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar, Literal, Protocol

from msgspec import UNSET, Struct, UnsetType

from npufit.estimation.result import Estimate
from npufit.prediction.verdict import placement_of_parts
from npufit.rules.schema import FAILING_KINDS, Evidence, FindingOrigin, Kind, Placement, Precision, SetupCause

# Why `whole` and `right` are what they are. docs/check.md explains each.
Wholeness = Literal["on-npu", "fallback", "split", "on-gpu", "unknown", "not-built", "partial-log"]
Rightness = Literal[
    "no-defect",
    "outputs-agree",
    "outputs-noisy",
    "suspected",
    "accuracy",
    "fault",
    "undecided",
    "not-covered",
    "no-target",
    "not-run",
    "not-compared",
]
_MOSTLY = 0.5  # of the compute
# The answer for each reason. With any other reason it cannot be told.
_WHOLE: dict[Wholeness, bool] = {"on-npu": True, "fallback": False, "split": False, "on-gpu": False}
_RIGHT: dict[Rightness, bool] = {
    "no-defect": True,
    "outputs-agree": True,
    "outputs-noisy": True,
    "suspected": True,
    "accuracy": True,
    "fault": False,
}


class Finding(Struct, frozen=True):
    origin: ClassVar[FindingOrigin] = "rule"

    rule: str
    kind: Kind
    evidence: Evidence
    message: str
    source: str
    limit: str = ""  # the rule's conditions in words
    seen: dict[str, str] = {}  # this node's values of the features in those conditions
    rewrites: list[str] = []
    upgrade: str | None = None  # the nearest firmware or SDK predicted to cure it
    needs_only_firmware: bool | UnsetType = UNSET  # true when that upgrade keeps the SDK and its tools
    advice: str = ""
    accepted: bool | UnsetType = UNSET  # true when --accept names it
    inner: str | UnsetType = UNSET  # the node in a body that it is about, such as then_branch/pool
    setup: SetupCause | UnsetType = UNSET  # of a toolchain's message that is no fault of the model

    @property
    def fails(self) -> bool:
        return self.kind in FAILING_KINDS and self.evidence != "inferred"


class LearnedFinding(Finding, frozen=True):
    origin = "learned"


class MessageFinding(Finding, frozen=True):
    origin = "message"


class ToolchainFinding(Finding, frozen=True):
    origin = "toolchain"


class NodeResult(Struct, omit_defaults=True):
    name: str
    op: str
    placement: Placement
    findings: list[Finding]
    output: str  # its first output, which tells nodes of the same name apart
    index: int | None = None  # of the operator, in a file that numbers them
    ms: float | UnsetType | None = UNSET  # None when its shapes are not known
    partition: int | None = None
    wrapper: bool = False  # a Q or DQ node that belongs to its neighbour
    placement_once_cured: Placement | None = None  # when a finding about the model keeps everything on the CPU
    undecided: list[str] = []  # rules that need a shape or value known only at run time
    undecided_defect: bool = False  # one of them is a wrong result or a crash
    units: dict[str, int] = {}
    findings_on_npu: list[Finding] = []  # of a node on the CPU: the defects that it would meet on the NPU

    @property
    def names(self) -> list[str]:
        """What options may call it."""
        return [self.name] if self.index is None else [self.name, f"#{self.index}"]

    @property
    def title(self) -> str:
        """Its operator, with the index where it has one."""
        return self.op if self.index is None else f"#{self.index} {self.op}"

    @classmethod
    def joined(cls, parts: Sequence["NodeResult"]) -> "NodeResult":
        """One entry for several, without a name. Q and DQ nodes add only their time, unless there is nothing else."""
        own = [one for one in parts if not one.wrapper] or parts
        times = [one.ms for one in parts]
        placement = placement_of_parts(one.placement for one in own)
        once_cured = [one.placement_once_cured for one in own if one.placement_once_cured]
        return NodeResult(
            name="",
            op="",
            placement=placement,
            findings=_distinct([finding for one in own for finding in one.findings]),
            output="",
            ms=None if None in times else sum((ms for ms in times if isinstance(ms, float)), 0.0),
            partition=next((one.partition for one in own if one.partition is not None and placement != "cpu"), None),
            wrapper=bool(own) and own[0].wrapper,
            placement_once_cured=placement_of_parts(once_cured) if once_cured else None,
            undecided=list(dict.fromkeys(rule for one in own for rule in one.undecided)),
            undecided_defect=any(one.undecided_defect for one in own),
            units=dict(sum((Counter(one.units) for one in own), Counter[str]())),
            findings_on_npu=_distinct([finding for one in own for finding in one.findings_on_npu]),
        )


def _distinct(findings: list[Finding]) -> list[Finding]:
    """A rule speaks once of an operator, however many of our nodes compute it."""
    firsts: dict[tuple[object, ...], Finding] = {}
    for one in findings:
        firsts.setdefault((one.rule, one.inner, one.origin != "rule" and one.message), one)
    return list(firsts.values())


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
    whole: bool | None = None  # None: cannot tell
    whole_because: Wholeness = "unknown"
    right: bool | None = None
    right_because: Rightness = "undecided"
    partitions: int
    compute_share: dict[Placement, float]
    estimate: Estimate
    per_tensor_estimate: Estimate | UnsetType = UNSET  # where per-channel weights send products to the GPU
    findings: list[Finding]
    nodes: list[NodeResult]
    subgraphs: list[Subgraph]
    units: dict[str, UnitUse]
    notes: list[str]
    fail_on: list[str] | UnsetType = UNSET  # as given with --fail-on

    def rename(self, names: Mapping[str, str]) -> None:
        """Follows `nodes`, when several have become one."""
        for subgraph in self.subgraphs:
            subgraph.nodes = renamed(subgraph.nodes, names)

    @property
    def ok(self) -> bool:
        """False when a fallback, crash or wrong result is predicted, unless --fail-on or --accept say otherwise."""
        is_open = any(node.placement == "unknown" or node.undecided_defect for node in self.nodes)
        return passes(self, [self.whole, None if is_open or self.right_because == "not-compared" else True])


def renamed(nodes: Sequence[str], names: Mapping[str, str]) -> list[str]:
    return list(dict.fromkeys(names.get(node, node) for node in nodes))


class HasFindings(Protocol):
    """What a check and a log without its model have in common."""

    findings: list[Finding]
    nodes: list[NodeResult]
    notes: list[str]
    fail_on: list[str] | UnsetType


def passes(result: HasFindings, answers: Sequence[bool | None]) -> bool:
    """Whether nothing is left that fails the run. None among the `answers` is something that cannot be told."""
    causes = set() if result.fail_on is UNSET else set(result.fail_on)
    kinds = causes - {"suspected", "unknown"} or FAILING_KINDS
    for finding in all_findings(result):
        is_weighed = finding.evidence != "inferred" or "suspected" in causes
        if is_weighed and finding.kind in kinds and finding.accepted is not True:
            return False
    return "unknown" not in causes or None not in answers


def all_findings(result: HasFindings) -> Iterator[Finding]:
    yield from result.findings
    yield from (finding for node in result.nodes for finding in node.findings)


def wholeness(result: CheckResult) -> Wholeness:
    if any(one.kind == "fallback" and one.fails for one in all_findings(result)):
        return "fallback"
    if result.partitions > 1:
        return "split"
    if result.compute_share.get("gpu", 0) > _MOSTLY:
        return "on-gpu"
    return "unknown" if any(node.placement == "unknown" for node in result.nodes) else "on-npu"


def rightness(result: CheckResult) -> Rightness:
    faults = [one for one in all_findings(result) if one.kind in ("wrong-result", "crash") and not one.setup]
    if any(one.fails for one in faults):
        return "fault"
    if any(node.undecided_defect for node in result.nodes):
        return "undecided"
    if not result.target:
        return "no-target"
    if any(node.placement == "unknown" for node in result.nodes):
        return "not-covered"
    if faults:
        return "suspected"
    return "accuracy" if any(one.kind == "accuracy" for one in all_findings(result)) else "no-defect"


def set_answers(result: CheckResult, whole: Wholeness | None = None, right: Rightness | None = None) -> None:
    """Sets both answers with their reasons. A reason that is given rests on more than the findings."""
    result.whole_because, result.right_because = whole or wholeness(result), right or rightness(result)
    result.whole, result.right = _WHOLE.get(result.whole_because), _RIGHT.get(result.right_because)
