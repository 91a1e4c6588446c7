"""Cures one operator: takes the best chain of rewrites that passes its check, and leaves it applied."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from npufit.graph import Graph, Node, Op
from npufit.graph.features.ranges import WIPES_OUT, would_wipe_out
from npufit.graph.op_types import RELABELS
from npufit.numerics.reference import Feeds
from npufit.rewrites.bounds import Bounds
from npufit.rewrites.cleanup.folding import bypass
from npufit.rewrites.readers import with_readers
from npufit.rewrites.reasons import Declined
from npufit.rewrites.registry import Grade, Rewrite, all_rewrites, require, rewrites_for
from npufit.rewrites.sample_values import SampleValues
from npufit.rewrites.verify import Agreement, OutOfRange, TooNoisy, after_graph, before_graph, verify
from npufit.search.chains import Chain, Lessons, Place, Reasons
from npufit.search.checking import Check
from npufit.search.growing import Grower
from npufit.search.ledger import Entry, Ledger
from npufit.search.options import SearchOptions
from npufit.search.precision import Device, Move, Noisy, Placed
from npufit.search.result import AppliedRewrite, Limit

NEEDS_INPUTS = "the cure adds quantisation noise, so it needs sample data from --inputs"


@dataclass(frozen=True)
class Cure:
    node: Node
    root: str  # the node of the graph at the search's start that `node` is, or was made for
    chain: Chain
    cured: tuple[str, ...]  # the rules that spoke against the node
    added: tuple[str, ...]  # node names
    before: Graph
    after: Graph
    agreement: Agreement
    limits: Mapping[str, Bounds]  # it is right only while these tensors stay inside, as the samples do
    move: Move | None  # what the device's precision makes of it


@dataclass(frozen=True)
class _Checked:
    entries: list[Entry]
    before: Graph
    after: Graph
    agreement: Agreement
    limits: Mapping[str, Bounds]
    move: Move | None


# In nodes tried. After so much effort in vain, only small cures are still looked for, except for faults.
_EFFORT_FOR_ONE, _WASTE_ALLOWED, _EFFORT_WHEN_TIRED = 30_000, 60_000, 600
_NOISY_FORMS_TRIED = 2  # then the noise is more likely the operator's than the form's

Veto = Callable[[Op, Chain], str | None]


class Search:
    def __init__(self, ledger: Ledger, options: SearchOptions, values: SampleValues | None, lessons: Lessons) -> None:
        self.ledger, self.graph = ledger, ledger.graph
        self.options, self.values, self.lessons = options, values, lessons
        self._device = Device(self.graph, ledger.judge, ((op.node, ledger.verdict(op.node)) for op in self.graph.ops()))
        self._grower = Grower(ledger, options, values, lessons)
        self.reasons: dict[Node, Reasons] = {}  # of the operators that were not cured
        self.roots: dict[str, str] = {}  # for each new node, by name
        self._failed_among: dict[Node, set[Node]] = {}  # it is tried again only when a neighbour has changed

    def is_troubled(self, node: Node) -> bool:
        cost = self.ledger.cost(node)
        # Nothing is plainer than a Reshape, so a doubt about one cannot be rewritten away.
        is_suspected = (cost.doubts and node.op not in RELABELS) or (cost.dangers and self.options.suspicions)
        return bool(cost.faults or cost.off_npu or cost.losses or is_suspected)

    def cure(self, op: Op, veto: Veto, forced: str | None = None) -> Cure | None:
        """`veto` may turn a chain down for what it does to the model as a whole."""
        has_failed = not forced and op.node in self._failed_among
        if has_failed and self._failed_among[op.node] == set(self.ledger.around([op.node])):
            return None
        start = self.ledger.effort
        is_patient = self.lessons.wasted_effort < _WASTE_ALLOWED or self.ledger.cost(op.node).faults
        self._grower.effort_limit = start + (_EFFORT_FOR_ONE if is_patient else _EFFORT_WHEN_TIRED)
        cure = self._first_that_passes(op, veto, forced)
        if cure is None and self.ledger.effort > start:
            self.lessons.wasted_effort += self.ledger.effort - start
            self._failed_among[op.node] = set(self.ledger.around([op.node]))
        return cure

    def _first_that_passes(self, op: Op, veto: Veto, forced: str | None) -> Cure | None:
        reasons = self.reasons[op.node] = {}
        chains = self._forced(op, forced, reasons) if forced else self._grower.helpful(op, Place(), reasons)
        noisy: dict[Rewrite, None] = {}
        doubtful: dict[Rewrite, Chain] = {}
        imprecise = 0
        for found in itertools.chain(chains, self._calibrated(op, noisy, reasons)):
            for chain in self._with_careful_retry(op, found):
                if objection := veto(op, chain):
                    reasons[chain.first.rewrite.id] = objection
                    break
                try:
                    return self._accept(op, chain)
                except OutOfRange as reason:
                    reasons[chain.first.rewrite.id] = f"{reason}; --inputs can show that such values never reach it"
                    doubtful.setdefault(chain.first.rewrite, chain)
                except Declined as reason:
                    reasons[chain.first.rewrite.id] = str(reason)
                    if isinstance(reason, TooNoisy):
                        noisy[chain.first.rewrite] = None
                    if isinstance(reason, Noisy):
                        doubtful.setdefault(chain.first.rewrite, chain)
                        imprecise += 1
                        break
            if imprecise == _NOISY_FORMS_TRIED:
                break
        # Only now, since a form that is right everywhere is better than a cheaper one that rests on the samples.
        for chain in doubtful.values() if self.values else ():
            try:
                return self._accept(op, chain, rests_on_samples=True)
            except Declined as reason:
                within = ", even within the range of your samples" if isinstance(reason, OutOfRange) else ""
                reasons[chain.first.rewrite.id] = f"{reason}{within}"
        return None

    def _accept(self, op: Op, chain: Chain, *, rests_on_samples: bool = False) -> Cure:
        """Raises Declined when the chain fails its check."""
        cured = tuple(rule.id for rule in self.ledger.verdict(op.node).findings)
        checked = self._apply_checked(chain, rests_on_samples=rests_on_samples)
        added = [node.name for entry in checked.entries for node in entry.undo.removed]
        self._bypass_identities(added)
        del self.reasons[op.node]
        root = self.roots.get(op.name, op.name)
        self.roots.update(dict.fromkeys(added, root))
        remaining = tuple(filter(self.graph.node, added))
        found = checked.before, checked.after, checked.agreement, checked.limits, checked.move
        return Cure(op.node, root, chain, cured, remaining, *found)

    def _forced(self, op: Op, name: str, reasons: Reasons) -> Iterator[Chain]:
        rewrite = all_rewrites()[name]
        try:
            require(rewrite in rewrites_for(op.type), f"it is for {', '.join(rewrite.ops)}, not for {op.type}")
            yield self._grower.grow(rewrite, op, Place())
        except Declined as reason:
            reasons[name] = str(reason)

    def _calibrated(self, op: Op, noisy: Iterable[Rewrite], reasons: Reasons) -> Iterator[Chain]:
        """The last resort: chains that would help, but that stay within no quantisation step without sample data."""
        for rewrite in list(noisy):
            if self.values is None:
                reasons[rewrite.id] = NEEDS_INPUTS
                continue
            try:
                chain = self._grower.grow(rewrite, op, Place(is_calibrated=True))
                require(self._grower.is_gain(chain, Place()) or op.name in self.options.forced, "it does no good here")
                yield replace(chain, is_calibrated=True)
            except Declined as reason:
                reasons[rewrite.id] = str(reason)

    def _with_careful_retry(self, op: Op, chain: Chain) -> Iterator[Chain]:
        """When a chain fails its check, one bad link may be to blame: search it again, checking every link."""
        yield chain
        if len(chain.rewrites) > 1 and chain.grade is not Grade.NOISE:
            careful = Place(check_link=lambda link: self._apply_checked(link).entries)
            with suppress(Declined):
                # No later link can make up for the first one.
                head = replace(chain, patches=chain.patches[:1], rewrites=chain.rewrites[:1])
                self.ledger.revert(self._apply_checked(head).entries)
                retried = self._grower.grow(chain.first.rewrite, op, careful)
                if self._grower.is_gain(retried, careful):
                    yield retried

    def _apply_checked(self, chain: Chain, *, rests_on_samples: bool = False) -> _Checked:
        # The error of a whole tensor does not show that its small part is gone.
        require(not chain.needs_data or not any(map(would_wipe_out, chain.first.covered)), WIPES_OUT)
        if chain.needs_data and not chain.is_calibrated:
            raise TooNoisy("it adds quantisation noise")
        before = before_graph(chain.first)
        if chain.is_calibrated and self.values:
            return self._apply_measured(chain, before, self.values.values(self.graph, before.inputs))
        wider = Placed.of(with_readers(self.graph, before), self.ledger.verdict)
        entries = list(map(self.ledger.apply, chain.patches))
        try:
            after = after_graph(self.graph, before)
            wider_after = after if wider.graph is before else after_graph(self.graph, wider.graph)
            check = Check(self.graph, wider.graph, wider_after, before.outputs, chain.grade, self.lessons.checks)
            agreement, limits = check.require_grade(self._few_samples(wider.graph) if rests_on_samples else ())
            is_asked_for = chain.first.rewrite.id in self.options.named
            move = None if is_asked_for else self._device.move(wider, Placed.of(wider_after, self.ledger.verdict))
            if move:
                samples = [] if self.options.is_measured_later else self._few_samples(wider.graph)
                check.require_precision(move, samples, may_be_noisy=rests_on_samples)
        except Declined:
            self.ledger.revert(entries)
            raise
        return _Checked(entries, before, after, agreement, limits, None if self.options.is_measured_later else move)

    def _apply_measured(self, chain: Chain, before: Graph, samples: list[Feeds]) -> _Checked:
        """A chain with new quantisation noise promises no more than what the samples show."""
        entries = list(map(self.ledger.apply, chain.patches))
        try:
            after = after_graph(self.graph, before)
            return _Checked(entries, before, after, verify(before, after, chain.grade, samples), {}, None)
        except Declined:
            self.ledger.revert(entries)
            raise

    def _few_samples(self, piece: Graph) -> list[Feeds]:
        """Enough to choose a form by. The finished plan is held to all of them."""
        is_computed = all(name in self.graph.producers or name in self.graph.inputs for name in piece.inputs)
        if self.values and is_computed:
            with suppress(Declined):
                return self.values.few.values(self.graph, piece.inputs)
        return []

    def _bypass_identities(self, names: list[str]) -> None:
        for name in names:
            node = self.graph.node(name)
            if node and node.op == "Identity" and (patch := bypass(self.graph, node)):
                self.ledger.apply(patch)


def applied(cure: Cure) -> AppliedRewrite:
    chain = cure.chain
    return AppliedRewrite(
        rewrite=chain.first.rewrite.id,
        node=cure.node.origin,
        op=cure.node.op,
        grade=chain.grade.value,
        chain=list(dict.fromkeys(rewrite.id for rewrite in chain.rewrites)),
        cured=list(cure.cured),
        replaced=[op.name for op in chain.first.covered],
        added=list(cure.added),
        added_operations=chain.change.work,
        largest_error=cure.agreement.largest_error,
        error_in_steps=cure.agreement.in_steps,
        limits=[Limit(name, _finite(one.low), _finite(one.high)) for name, one in cure.limits.items()],
    )


def _finite(end: float) -> float | None:
    return end if math.isfinite(end) else None
