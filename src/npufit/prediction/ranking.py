"""The order of several targets for one model: right, then fits, then time."""

import math
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from npufit.estimation import Estimate
from npufit.prediction.result import CheckResult, Rightness, all_findings

NextCommand = Literal["fix", "quantize"]
_HARMS = ("wrong-result", "crash", "accuracy")
_RIGHT_FIRST = {True: 0, None: 1, False: 2}


class Prospect(Struct, kw_only=True):
    """What one target is predicted to do with the model after `step`. No accuracy was measured."""

    check: int  # the index of its entry in `checks`
    target: str | None
    sdk: str | None
    step: NextCommand | None  # the command that leads there; None when the model is best as it is
    takes_model: bool  # False when nothing would run on its NPU or GPU
    cause: str | None  # why not, or why the model cannot be quantised for it
    right: bool | None
    right_because: Rightness
    faults: list[str]  # the rules of the wrong results and crashes that remain
    doubts: list[str]  # those of suspected defects, and of risks to accuracy
    whole: bool | None
    on_cpu: int  # operators
    estimate: Estimate
    rank: int = 0  # 1 is the best
    overlaps: list[int] = []  # the ranks that only time sets it apart from, and not beyond the ranges

    @property
    def is_usable(self) -> bool:
        return self.takes_model and self.right is not False and self.estimate.fits is not False

    @property
    def tier(self) -> tuple[bool, int, bool]:
        """What comes before time. A chip whose memory is not known is not held to be too small."""
        return not self.takes_model, _RIGHT_FIRST[self.right], self.estimate.fits is False

    @property
    def order(self) -> tuple[bool, int, bool, float]:
        return *self.tier, math.inf if self.estimate.ms is None else self.estimate.ms


def prospect(index: int, result: CheckResult, step: NextCommand | None, cause: str | None = None) -> Prospect:
    """`result` is the check of the model that `step` makes."""
    failing = [one for one in all_findings(result) if one.fails]
    placed = [node.placement for node in result.nodes if not node.wrapper and node.placement != "folded"]
    takes_model = set(placed) != {"cpu"}
    if not takes_model:
        cause = cause or (f"{failing[0].message} ({failing[0].rule})" if failing else "It all stays on the CPU.")
    return Prospect(
        check=index,
        target=result.target,
        sdk=result.sdk,
        step=step,
        takes_model=takes_model,
        cause=cause,
        right=result.right,
        right_because=result.right_because,
        faults=list(dict.fromkeys(one.rule for one in failing if one.kind != "fallback")),
        doubts=list(dict.fromkeys(one.rule for one in all_findings(result) if one.kind in _HARMS and not one.fails)),
        whole=result.whole,
        on_cpu=placed.count("cpu"),
        estimate=result.estimate,
    )


def ranked(prospects: Iterable[Prospect]) -> list[Prospect]:
    """Best first. Sets each one's `rank` and `overlaps`."""
    ordered = sorted(prospects, key=lambda one: one.order)
    for rank, one in enumerate(ordered, 1):
        one.rank = rank
    for one in ordered:
        peers = (other for other in ordered if other is not one and one.takes_model and other.tier == one.tier)
        one.overlaps = [other.rank for other in peers if _may_be_equal(one.estimate, other.estimate)]
    return ordered


def _may_be_equal(one: Estimate, other: Estimate) -> bool:
    if one.ms_range is None or other.ms_range is None:
        return True
    return one.ms_range[0] <= other.ms_range[1] and other.ms_range[0] <= one.ms_range[1]
