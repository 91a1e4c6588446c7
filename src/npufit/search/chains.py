"""What the search works with: a chain of rewrites, a place within one, and what was learnt from earlier ones."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from npufit.graph import Node, Patch
from npufit.rewrites.candidate import Candidate
from npufit.rewrites.registry import Grade, Rewrite
from npufit.search.ledger import Cost, Entry

INTERNAL_ERROR = "it met a case that it does not handle, which is a bug in npufit"

Reasons = dict[str, str]  # why each rewrite did not help


@dataclass(frozen=True)
class Chain:
    """A rewrite, then those of the nodes that it made."""

    first: Candidate
    patches: tuple[Patch, ...]
    rewrites: tuple[Rewrite, ...]
    change: Cost
    obstacles: tuple[str, ...]  # the troubled operators that it makes and does not cure
    leftover: Cost  # theirs
    needs_data: bool = False  # it adds quantisation noise, which only the user's samples can judge
    is_calibrated: bool = False

    @property
    def grade(self) -> Grade:
        least = Grade.NOISE if self.needs_data or self.is_calibrated else Grade.EXACT
        return max((least, *(rewrite.grade for rewrite in self.rewrites)), key=lambda grade: grade.rank)


@dataclass(frozen=True)
class Place:
    """Where in a chain the search stands."""

    used: tuple[str, ...] = ()  # the rewrites that lead here
    own: set[Node] | None = None  # deeper rewrites may take in only what the chain itself has made
    check_link: Callable[[Chain], list[Entry]] | None = None  # applies a link if it passes its own check
    is_calibrated: bool = False  # new tensors get their ranges from the user's samples


@dataclass
class Lessons:
    """What one search learns that spares the next some work. Models repeat their blocks."""

    winners: dict[Hashable, Rewrite | Reasons] = field(default_factory=dict)  # by the signature of an operator
    checks: dict[Hashable, Any] = field(default_factory=dict)  # their outcomes
    defeats: Counter[Hashable] = field(default_factory=Counter)  # by the kind of trouble
    successes: Counter[Hashable] = field(default_factory=Counter)
    has_given_up: bool = False  # on a trouble, for the defeats of its kind
    wasted_effort: int = 0  # on operators that were not cured
