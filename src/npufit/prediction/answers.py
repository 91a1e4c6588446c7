"""The two answers, whole and right. They follow from the findings here, and every headline is drawn from them."""

from collections.abc import Iterator

from npufit.prediction.result import CheckResult, Finding, Findings, Rightness, Wholeness

_MOSTLY = 0.5  # of the compute
_WHOLE: dict[Wholeness, bool | None] = {
    "on-npu": True,
    "fallback": False,
    "split": False,
    "on-gpu": False,
    "unknown": None,
    "not-built": None,
    "partial-log": None,
}
_RIGHT: dict[Rightness, bool | None] = {
    "no-defect": True,
    "outputs-agree": True,
    "outputs-noisy": True,
    "suspected": True,
    "accuracy": True,
    "fault": False,
    "undecided": None,
    "not-covered": None,
    "no-target": None,
    "not-run": None,
    "not-compared": None,
}


def all_findings(result: Findings) -> Iterator[Finding]:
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
    faults = [one for one in all_findings(result) if one.kind in ("wrong-result", "crash")]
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


def conclude(result: CheckResult, whole: Wholeness | None = None, right: Rightness | None = None) -> None:
    """Sets both answers with their reasons. A reason that is given rests on more than the findings."""
    result.whole_because, result.right_because = whole or wholeness(result), right or rightness(result)
    result.whole, result.right = _WHOLE[result.whole_because], _RIGHT[result.right_because]
