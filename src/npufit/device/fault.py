"""A fault that a toolchain has shown: what went wrong, at which operators, and the small model that shows it."""

from dataclasses import dataclass
from typing import Literal

from npufit.device.piece import Piece
from npufit.toolchain.seam import Outcome

FaultKind = Literal["wrong-result", "crash", "hang", "fallback"]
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


def kind_of_failure(outcome: Outcome) -> FaultKind:
    """The kind of fault that a call is which did not end well. A refusal counts as a crash: nothing was built."""
    return "hang" if outcome.status == "timeout" else "crash"
