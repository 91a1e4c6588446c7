"""What went wrong where, and which operators count as alike."""

from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from typing import Literal

from npufit.device.fault import Kind, kind_of
from npufit.device.piece import Piece
from npufit.device.session import Session
from npufit.graph import Graph, Op
from npufit.toolchain.seam import Outcome

FaultKind = Literal["wrong-result", "crash", "fallback"]
Site = tuple[str, ...]  # an operator, or a few that go wrong only together, in running order


def passed_kinds(session: Session, types: Collection[str]) -> set[Kind]:
    """The kinds of those operator types that were part of a call that ended well."""
    return {kind_of(op) for graph in session.passed_graphs for op in graph.ops() if op.type in types}


def sizes_of(op: Op) -> Hashable:
    return tuple(tensor.type.dims for tensor in (*op.inputs, *op.outputs))


def ops_at(graph: Graph, site: Site) -> list[Op]:
    return [graph.op(node) for node in map(graph.node, site) if node]


@dataclass(frozen=True)
class Proof:
    """A small model, and the toolchain's bad answer to it."""

    piece: Piece
    outcome: Outcome


@dataclass(frozen=True)
class Symptom:
    kind: FaultKind
    site: Site  # empty when it could not be located
    message: str
    error: float = 0.0
    proof: Proof | None = None


@dataclass(frozen=True)
class Form:
    """A recipe for an equivalent form, which holds at any site of the same kind."""

    anchor: int  # the operator of the site that is rewritten
    rewrite: str
    avoided: frozenset[str] = frozenset()  # new nodes of these types are rewritten in their turn
    is_on_cpu: bool = False  # it is right, but falls back

    @property
    def is_barrier(self) -> bool:
        return self.rewrite.startswith("barrier")

    @property
    def rescales(self) -> bool:
        return self.rewrite.startswith("rescale")


@dataclass(eq=False)
class Fault:
    """The sites of one kind that go wrong in one way. The first is the one whose forms are tried in small."""

    kind: FaultKind
    message: str
    sites: list[Site]
    proof: Proof | None = None
    forms: list[Form] = field(default_factory=list)  # those that may still cure it, the best first
    tried: dict[str, str] = field(default_factory=dict)  # what became of each form
    unflagged: list[Site] = field(default_factory=list)  # like sites, where the data may only have hidden it
    is_shown_in_small: bool = False
    is_deepened: bool = False
