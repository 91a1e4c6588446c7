"""Everything that a chain must pass: its grade on every input that can reach it, and the device's precision."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import Any, TypeVar

from npufit.graph import Graph, Tensor
from npufit.graph.cutting import ancestors
from npufit.graph.features.ranges import WIPES_OUT, would_wipe_out
from npufit.graph.fingerprint import graph_key
from npufit.numerics.reference import Feeds
from npufit.numerics.tolerances import RANGE_MARGIN
from npufit.rewrites.bounds import TERMS, Bounds, bounds_of
from npufit.rewrites.hostile import SELECTING
from npufit.rewrites.readers import with_readers
from npufit.rewrites.reasons import Declined, Ignoring, Reason
from npufit.rewrites.registry import Grade, require
from npufit.rewrites.sample_values import SampleValues
from npufit.rewrites.verify import Agreement, Verifier, after_graph, before_graph, verify
from npufit.search.chains import Chain
from npufit.search.ledger import Ledger
from npufit.search.options import SearchOptions
from npufit.search.precision import DevicePrecision, PlacedGraph, PrecisionCheck

T = TypeVar("T")
# The ranges that are tried, as multiples of what a few samples reach. The widest leaves most room for the others.
_WIDENINGS = (256, 16, 4, RANGE_MARGIN)


@dataclass(frozen=True)
class PassedCheck:
    """What a chain's check found, and what is still to be held to every sample."""

    before: Graph
    after: Graph
    agreement: Agreement
    limits: Mapping[str, Bounds] = field(default_factory=dict)  # it is right only while these tensors stay inside
    precision: PrecisionCheck | None = None


class ChainChecker:
    def __init__(
        self, ledger: Ledger, options: SearchOptions, values: SampleValues | None, outcomes: dict[Hashable, Any]
    ) -> None:
        """`outcomes` caches the checks by the structure and the weights of their graphs."""
        self._ledger, self._graph = ledger, ledger.graph
        self._options, self._values, self._outcomes = options, values, outcomes
        verdicts = ((op.node, ledger.verdict(op.node)) for op in ledger.graph.ops())
        self._device = DevicePrecision(ledger.graph, ledger.judge, verdicts)

    def apply(self, chain: Chain, *, trusts_samples: bool = False) -> PassedCheck:
        """Applies a chain if it passes, and raises Declined if not.

        With `trusts_samples` it need only be right in a range around the samples, and may be slightly imprecise.
        """
        # The error of a whole tensor does not show that its small part is gone.
        require(not chain.needs_data or not any(map(would_wipe_out, chain.first.covered)), WIPES_OUT)
        if self._options.only_predicts:
            before = before_graph(chain.first)
            return PassedCheck(before, self._patched(chain, before), Agreement(0.0, in_steps=False))
        require(not chain.needs_data or chain.is_calibrated, "it adds quantisation noise", Reason.TOO_NOISY)
        patch_count = self._ledger.patch_count
        try:
            if chain.is_calibrated and self._values:
                return self._apply_calibrated(chain, self._values)
            return self._apply_graded(chain, trusts_samples)
        except Declined:
            self._ledger.undo_to(patch_count)
            raise

    def _apply_calibrated(self, chain: Chain, values: SampleValues) -> PassedCheck:
        """A chain with new quantisation noise promises no more than what the samples show."""
        before = before_graph(chain.first)
        samples = values.values(self._graph, before.inputs)
        after = self._patched(chain, before)
        return PassedCheck(before, after, verify(before, after, chain.grade, samples))

    def _apply_graded(self, chain: Chain, trusts_samples: bool) -> PassedCheck:
        graph, options, verdict = self._graph, self._options, self._ledger.verdict
        before = before_graph(chain.first)
        wide = PlacedGraph.of(with_readers(graph, before), verdict)
        after = self._patched(chain, before)
        wide_after = after if wide.graph is before else after_graph(graph, wide.graph)
        check = _PieceCheck(graph, wide.graph, wide_after, before.outputs, chain.grade, self._outcomes)
        agreement, limits = check.require_grade(self._few_samples(wide.graph) if trusts_samples else ())
        is_asked_for = chain.first.rewrite.id in options.named
        is_for_speed = not (any(chain.change.findings) or is_asked_for or options.is_measured_later)
        moves_steps = agreement.in_steps and agreement.largest_error
        require(
            not (is_for_speed and moves_steps), "it only saves time, and moves values by a step", Reason.NOT_WORTH_IT
        )
        precision = None if is_asked_for else self._device.check_of(wide, PlacedGraph.of(wide_after, verdict))
        if precision:
            samples = [] if options.is_measured_later else self._few_samples(wide.graph)
            check.require_precision(precision, samples, is_lenient=trusts_samples)
        return PassedCheck(before, after, agreement, limits, None if options.is_measured_later else precision)

    def _patched(self, chain: Chain, before: Graph) -> Graph:
        for patch in chain.patches:
            self._ledger.apply(patch)
        return after_graph(self._graph, before)

    def _few_samples(self, piece: Graph) -> list[Feeds]:
        """Enough of the piece's inputs to choose a form by. The whole model is held to all of them."""
        is_computed = all(name in self._graph.producers or name in self._graph.inputs for name in piece.inputs)
        if self._values and is_computed:
            with suppress(Declined):
                return self._values.few.values(self._graph, piece.inputs)
        return []


@dataclass
class _PieceCheck:
    """Compares a piece of the graph before and after a chain. Both go on through the readers of their results."""

    _graph: Graph
    _before: Graph
    _after: Graph
    _results: Sequence[str]
    _grade: Grade
    _outcomes: dict[Hashable, Any]

    def require_grade(self, samples: Sequence[Feeds]) -> tuple[Agreement, dict[str, Bounds]]:
        """Raises Declined. With `samples`, a form may hold only in a range around them, which is returned too."""
        agreement = self._once("ordinary", self._verifier.on_ordinary_values)
        with Ignoring(Reason.OUT_OF_RANGE, Reason.TOO_NOISY):
            self._require_within({})
            return agreement, {}
        try:
            self._require_within(self._proved)
            return agreement, {}
        except Declined as declined:
            for limits in self._ranges_around(samples) if declined.reason is Reason.OUT_OF_RANGE else ():
                with Ignoring(Reason.OUT_OF_RANGE):
                    self._require_within({name: one & limits.get(name, one) for name, one in self._proved.items()})
                    return agreement, limits
            raise

    def require_precision(self, check: PrecisionCheck, samples: Sequence[Feeds], *, is_lenient: bool) -> None:
        for feeds in samples:
            with Ignoring(Reason.SLIGHTLY_IMPRECISE) if is_lenient else nullcontext():
                check.on_sample(feeds)
        if not samples:
            self._once((check.key, *self._proved.values()), lambda: check.on_made_up_values(self._proved))

    def _require_within(self, bounds: Mapping[str, Bounds]) -> None:
        self._once(tuple(bounds.values()), lambda: self._verifier.on_hostile_values(bounds))

    def _ranges_around(self, samples: Sequence[Feeds]) -> Iterator[dict[str, Bounds]]:
        """Widest first: any finite value, then multiples of the largest, then the same with the signs kept."""
        if not samples:
            return
        numeric = [name for name in self._before.inputs if samples[0][name].dtype.kind in "iuf"]
        seen = {name: reduce(Bounds.__or__, (Bounds.of(feeds[name]) for feeds in samples)) for name in numeric}
        both_signs = {name: Bounds(-one.peak, one.peak, False) for name, one in seen.items()}
        widened = ({name: base[name].widened(by) for name in seen} for base in (both_signs, seen) for by in _WIDENINGS)
        for ranges in (dict.fromkeys(seen, TERMS), *widened):
            limits = {name: one | seen[name].widened(RANGE_MARGIN) for name, one in ranges.items()}
            yield {name: one for name, one in limits.items() if not one.holds(self._proved[name])}

    @cached_property
    def _verifier(self) -> Verifier:
        return Verifier(self._before, self._after, self._grade, self._results)

    @cached_property
    def _proved(self) -> dict[str, Bounds]:
        own = ancestors(self._before, self._results)
        trusts_sums = not any(node.op in SELECTING for node in own)
        return {name: bounds_of(Tensor(self._graph, name), trusts_sums=trusts_sums) for name in self._before.inputs}

    @cached_property
    def _key(self) -> Hashable:
        pieces = (graph_key(piece) for piece in (self._before, self._after))
        return *pieces, len(self._results), self._grade

    def _once(self, what: Hashable, check: Callable[[], T]) -> T:
        key = self._key, what
        if key not in self._outcomes:
            try:
                self._outcomes[key] = check()
            except Declined as declined:
                self._outcomes[key] = declined.copy()
        outcome: T | Declined = self._outcomes[key]
        if isinstance(outcome, Declined):
            raise outcome.copy()
        return outcome
