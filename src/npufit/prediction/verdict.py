"""What the rules say of one operator."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from npufit.graph import Node, Op
from npufit.rules.schema import Placement, Rule

_WORST_FIRST: tuple[Placement, ...] = ("cpu", "unknown", "hybrid", "gpu", "folded", "npu")


class Site(NamedTuple):
    """A rule with a finding, and the node in a body that it is about. Without `op`, the operator itself."""

    rule: Rule
    op: Op | None = None
    path: str = ""  # such as then_branch/pool


@dataclass(frozen=True, slots=True)
class Verdict:
    placement: Placement
    own: tuple[Rule, ...] = ()  # all that speak of the operator itself, with or without a finding
    undecided: tuple[Rule, ...] = ()  # failing rules that need a shape or value known only at run time
    inner: tuple[Site, ...] = ()  # findings in its bodies
    dormant: tuple[Site, ...] = ()  # the defects that it would meet on the NPU, while it runs on the CPU

    @property
    def rules(self) -> tuple[Rule, ...]:
        return (*self.own, *(site.rule for site in self.inner)) if self.inner else self.own

    @property
    def findings(self) -> list[Rule]:
        return [rule for rule in self.rules if rule.kind]

    @property
    def sites(self) -> list[Site]:
        return [*(Site(rule) for rule in self.own if rule.kind), *self.inner]

    @property
    def fails(self) -> bool:
        return any(rule.fails for rule in self.rules)

    @property
    def is_faulty(self) -> bool:
        """Whether a wrong result or a crash is predicted."""
        return any(rule.fails and rule.kind != "fallback" for rule in self.rules)

    def on_cpu(self) -> Verdict:
        """The same operator on the CPU, where the NPU's defects touch neither it nor its bodies."""
        causes = tuple(site for site in self.inner if site.rule.kind == "fallback" and site.rule.fails)
        spared = (site for site in self.sites if site.rule.only_on_npu or (site.op and site.rule.kind != "fallback"))
        return Verdict(
            "cpu",
            tuple(rule for rule in self.own if not rule.only_on_npu),
            tuple(rule for rule in self.undecided if not rule.only_on_npu),
            causes,
            (*self.dormant, *spared),
        )

    def sent_to_cpu(self, cause: Rule | None) -> Verdict:
        """An accepted operator that the partitioner refuses after all."""
        kept = (rule for rule in self.own if not rule.placement)
        return replace(self, own=(cause, *kept) if cause else tuple(kept)).on_cpu()


def worst(placements: Iterable[Placement | None], default: Placement) -> Placement:
    present = set(placements)
    return next((one for one in _WORST_FIRST if one in present), default)


def placement_of_parts(placements: Iterable[Placement]) -> Placement:
    """Of an If that stands for the nodes of its branch."""
    return worst((one for one in placements if one != "folded"), "folded")


def placed(verdicts: Mapping[Node, Verdict], placement: Placement) -> set[Node]:
    return {node for node, verdict in verdicts.items() if verdict.placement == placement}
