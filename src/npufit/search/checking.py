"""Everything that a chain must pass: its grade on every input that can reach it, and the device's precision."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, TypeVar

from npufit.graph import Graph, Tensor
from npufit.graph.cutting import ancestors
from npufit.numerics.reference import Feeds
from npufit.numerics.tolerances import RANGE_MARGIN
from npufit.rewrites.bounds import TERMS, Bounds, bounds_of
from npufit.rewrites.hostile import SELECTING
from npufit.rewrites.reasons import Declined
from npufit.rewrites.registry import Grade
from npufit.rewrites.verify import Agreement, OutOfRange, TooNoisy, Verifier
from npufit.search.precision import Move, Noisy
from npufit.search.signature import structure

T = TypeVar("T")
# The ranges that are tried, as multiples of what a few samples reach. The widest leaves most room for the others.
_WIDENINGS = (256, 16, 4, RANGE_MARGIN)


@dataclass
class Check:
    """Of one chain, which is applied to `graph`. Both pieces go on through the readers of their `results`."""

    graph: Graph
    before: Graph
    after: Graph
    results: Sequence[str]
    grade: Grade
    outcomes: dict[Hashable, Any]  # of earlier checks. Repeated blocks without weights of their own are the same check

    def require_grade(self, samples: Sequence[Feeds] = ()) -> tuple[Agreement, dict[str, Bounds]]:
        """Raises Declined. With `samples`, a form may hold only in a range around them, which is returned too."""
        agreement = self._once("ordinary", self._verifier.on_ordinary_values)
        try:
            with suppress(OutOfRange, TooNoisy):
                self._require_within({})
                return agreement, {}
            self._require_within(self._proved)
            return agreement, {}
        except OutOfRange:
            for limits in self._ranges_around(samples):
                with suppress(OutOfRange):
                    self._require_within({name: one & limits.get(name, one) for name, one in self._proved.items()})
                    return agreement, limits
            raise

    def require_precision(self, move: Move, samples: Sequence[Feeds], *, may_be_noisy: bool) -> None:
        for feeds in samples:
            with suppress(*[Noisy] * may_be_noisy):
                move.check(feeds)
        if not samples:
            self._once((move.key, *self._proved.values()), lambda: move.check_without_samples(self._proved))

    def _require_within(self, bounds: Mapping[str, Bounds]) -> None:
        self._once(tuple(bounds.values()), lambda: self._verifier.on_hostile_values(bounds))

    def _ranges_around(self, samples: Sequence[Feeds]) -> Iterator[dict[str, Bounds]]:
        """Widest first: any finite value, then multiples of the largest, then the same with the signs kept."""
        if not samples:
            return
        numeric = [name for name in self.before.inputs if samples[0][name].dtype.kind in "iuf"]
        seen = {name: reduce(Bounds.__or__, (Bounds.of(feeds[name]) for feeds in samples)) for name in numeric}
        both_signs = {name: Bounds(-one.peak, one.peak, False) for name, one in seen.items()}
        widened = ({name: base[name].widened(by) for name in seen} for base in (both_signs, seen) for by in _WIDENINGS)
        for ranges in (dict.fromkeys(seen, TERMS), *widened):
            limits = {name: one | seen[name].widened(RANGE_MARGIN) for name, one in ranges.items()}
            yield {name: one for name, one in limits.items() if not one.holds(self._proved[name])}

    @cached_property
    def _verifier(self) -> Verifier:
        return Verifier(self.before, self.after, self.grade, self.results)

    @cached_property
    def _proved(self) -> dict[str, Bounds]:
        own = ancestors(self.before, self.results)
        trusts_sums = not any(node.op in SELECTING for node in own)
        return {name: bounds_of(Tensor(self.graph, name), trusts_sums=trusts_sums) for name in self.before.inputs}

    @cached_property
    def _structure(self) -> Hashable:
        return structure(self.before), structure(self.after), len(self.results), self.grade

    def _once(self, what: Hashable, check: Callable[[], T]) -> T:
        key = self._structure, what
        if key not in self.outcomes:
            try:
                self.outcomes[key] = check()
            except Declined as reason:
                self.outcomes[key] = type(reason)(str(reason))  # without its traceback, which holds the tensors
        outcome: T | Declined = self.outcomes[key]
        if isinstance(outcome, Declined):
            raise type(outcome)(str(outcome))
        return outcome
