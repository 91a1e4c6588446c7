"""A fault that a toolchain has shown: what went wrong, at which operators, and the small model that shows it."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from npufit.device.piece import Piece
from npufit.graph import Op
from npufit.graph.fingerprint import operands_key
from npufit.learning import Example
from npufit.toolchain.interface import Outcome

FaultKind = Literal["wrong-result", "crash", "hang", "fallback"]
FailingKind = Literal["wrong-result", "crash", "fallback"]  # in findings and rules, where a hang is a crash
Site = tuple[str, ...]  # the name of an operator, or of a few that go wrong only together, in running order


@dataclass(frozen=True)
class Reproduction:
    """A small model, and the toolchain's bad answer to it."""

    piece: Piece
    outcome: Outcome


@dataclass(frozen=True)
class Fault:
    kind: FaultKind
    site: Site  # empty when it could not be located
    message: str
    error: float = 0.0  # of a wrong result, relative to the reference
    reproduction: Reproduction | None = None
    is_overflow: bool = False

    @property
    def reported_kind(self) -> FailingKind:
        return "crash" if self.kind == "hang" else self.kind


def kind_of_failure(outcome: Outcome) -> FaultKind:
    """The kind of fault that a call is which did not end well. A refusal counts as a crash: nothing was built."""
    return "hang" if outcome.status == "timeout" else "crash"


class OperatorKind(NamedTuple):
    """Operators of one kind differ in their sizes and their weights at most."""

    type: str
    traits: frozenset[tuple[str, str]]  # what sets it apart from a plain use of the operator
    operands: Hashable

    @property
    def trait_names(self) -> set[str]:
        return {name for name, _ in self.traits}


def kind_of(op: Op) -> OperatorKind:
    """The operator's kind. A fault of one operator is likely to be one of all its kind."""
    example = Example(op)
    # The number of groups grows with the channels.
    traits = ((key[1], "" if key[1] == "attr.group" else repr(example.values[key])) for key in example.traits)
    return OperatorKind(op.type, frozenset(traits), operands_key(op))
