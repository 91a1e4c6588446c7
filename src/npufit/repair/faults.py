"""Faults that are alike, and the rewrites that may cure them."""

from collections.abc import Collection
from dataclasses import dataclass, field

from npufit.device.fault import FailingKind, OperatorKind, Reproduction, Site, kind_of
from npufit.device.session import Session
from npufit.graph import Graph, Op
from npufit.rewrites.registry import Role, all_rewrites
from npufit.search.cures import Cure


@dataclass(frozen=True)
class RewriteChoice:
    """A way to rewrite a site, which holds at any site of the same kind."""

    anchor: int  # the operator of the site that is rewritten
    rewrite: str
    avoided: frozenset[str] = frozenset()  # new nodes of these types are rewritten in their turn
    is_on_cpu: bool = False  # it is right, but falls back

    @property
    def role(self) -> Role:
        return all_rewrites()[self.rewrite].role


@dataclass(eq=False)
class FaultGroup:
    """The sites of one kind that go wrong in one way. Alternatives are tested on the first."""

    graph: Graph  # that its sites are operators of
    kind: FailingKind
    message: str
    sites: list[Site]
    reproduction: Reproduction | None = None
    choices: list[RewriteChoice] = field(default_factory=list)  # those that may still cure it, the best first
    tried: dict[str, str] = field(default_factory=dict)  # what became of each alternative
    unflagged: list[Site] = field(default_factory=list)  # like sites, where the data may only have hidden it
    shows_alone: bool = False  # the first site is faulty without the rest of the model too
    is_overflow: bool = False  # the device has shown that it cannot hold the values of the first site
    is_widened: bool = False  # the second, wider search for a cure has been made
    rejected: list[RewriteChoice] = field(default_factory=list)  # its choices that failed in the whole model

    @property
    def failures(self) -> int:
        return len(self.rejected)

    @property
    def types(self) -> list[str]:
        return types_at(self.graph, self.sites[0])


@dataclass(frozen=True)
class SiteChange:
    """A choice, applied at one site."""

    group: FaultGroup
    site: Site
    choice: RewriteChoice
    cure: Cure

    @property
    def label(self) -> str:
        chain = " + ".join(self.cure.chain.rewrite_ids)
        return f"{chain} at {self.site[self.choice.anchor]}" if len(self.site) > 1 else chain


def ops_at(graph: Graph, site: Site) -> list[Op]:
    return [graph.op(node) for node in map(graph.node, site) if node]


def types_at(graph: Graph, site: Site) -> list[str]:
    return [op.type for op in ops_at(graph, site)]


def passed_kinds(session: Session, types: Collection[str]) -> set[OperatorKind]:
    """The kinds of those operator types that were part of a call that ended well."""
    return {kind_of(op) for graph in session.passed_graphs for op in graph.ops() if op.type in types}
