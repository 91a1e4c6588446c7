"""Finds the cheapest chain of rewrites that cures one operator, and checks it before it stays."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace

from npufit.fix.ledger import NOTHING, Cost, Entry, Ledger
from npufit.fix.options import FixOptions
from npufit.graph import Graph, Node, Op, Patch
from npufit.rewrites.registry import Declined, Grade, Rewrite, all_rewrites, require, rewrites_for
from npufit.rewrites.verify import Agreement, TooNoisy, after_graph, before_graph, verify
from npufit.rewrites.wiring import Candidate, Style, bypass, propose

LONGEST_CHAIN = 4
_SMALL_CONSTANT = 8


@dataclass(frozen=True)
class Chain:
    """A rewrite, then those of the nodes that it made."""

    first: Candidate
    patches: tuple[Patch, ...]
    rewrites: tuple[Rewrite, ...]
    change: Cost
    needs_data: bool = False  # it adds quantisation noise, which only the user's samples can judge
    is_calibrated: bool = False

    @property
    def grade(self) -> Grade:
        least = Grade.NOISE if self.needs_data or self.is_calibrated else Grade.EXACT
        return max((least, *(rewrite.grade for rewrite in self.rewrites)), key=lambda grade: grade.rank)


@dataclass(frozen=True)
class Cure:
    node: Node
    chain: Chain
    cured: tuple[str, ...]  # the rules that spoke against the node
    added: tuple[str, ...]  # node names
    before: Graph
    after: Graph
    agreement: Agreement


@dataclass
class Lessons:
    """What one search learns that spares the next some work. Models repeat their blocks."""

    winners: dict[Hashable, Rewrite | dict[str, str]] = field(default_factory=dict)  # or why none helped
    checks: dict[Hashable, Agreement] = field(default_factory=dict)


@dataclass(frozen=True)
class _Place:
    """Where in a chain the search stands."""

    used: tuple[str, ...] = ()
    own: set[Node] | None = None  # deeper rewrites may take in only what the chain itself has made
    is_careful: bool = False  # check each link, not just the whole
    is_calibrated: bool = False  # new tensors get their ranges from the user's samples


Veto = Callable[[Op, Chain], str | None]
_START = _Place()


class Search:
    def __init__(self, ledger: Ledger, options: FixOptions, style: Style, lessons: Lessons) -> None:
        self.ledger, self.graph = ledger, ledger.graph
        self.options, self.style, self.lessons = options, style, lessons
        self.reasons: dict[Node, dict[str, str]] = {}  # why each rewrite of an uncured operator did not help

    def is_troubled(self, node: Node) -> bool:
        cost = self.ledger.cost(node)
        return bool(
            cost.faults or cost.off_npu or cost.doubts or cost.losses or (cost.dangers and self.options.suspicions)
        )

    def cure(self, op: Op, veto: Veto, forced: str | None = None) -> Cure | None:
        """Leaves the best chain applied. `veto` may turn one down for what it does to the model as a whole."""
        reasons = self.reasons[op.node] = {}
        cured = tuple(rule.id for rule in self.ledger.verdict(op.node).findings)
        chains = self._forced(op, all_rewrites()[forced], reasons) if forced else self._helpful(op, _START, reasons)
        noisy: dict[Rewrite, None] = {}
        for found in itertools.chain(chains, self._calibrated(op, noisy, reasons)):
            for chain in self._with_careful_retry(op, found):
                try:
                    objection = veto(op, chain)
                    require(objection is None, objection or "")
                    entries, before, after, agreement = self._replay_checked(chain)
                except Declined as reason:
                    reasons[chain.first.rewrite.id] = str(reason)
                    if isinstance(reason, TooNoisy):
                        noisy[chain.first.rewrite] = None
                    if objection:
                        break
                    continue
                added = [node.name for entry in entries for node in entry.undo.removed]
                self._bypass_identities(added)
                del self.reasons[op.node]
                return Cure(op.node, chain, cured, tuple(filter(self.graph.node, added)), before, after, agreement)
        return None

    def _calibrated(self, op: Op, noisy: Iterable[Rewrite], reasons: dict[str, str]) -> Iterator[Chain]:
        """The last resort: chains that would help, but that stay within no quantisation step without sample data."""
        for rewrite in list(noisy):
            if self.style.calibration is None:
                reasons[rewrite.id] = "it adds quantisation noise, so it needs --inputs for ranges and for the error"
                continue
            try:
                yield replace(self._grow(rewrite, op, _Place(is_calibrated=True)), is_calibrated=True)
            except Declined as reason:
                reasons[rewrite.id] = str(reason)

    def _forced(self, op: Op, rewrite: Rewrite, reasons: dict[str, str]) -> Iterator[Chain]:
        try:
            require(rewrite in rewrites_for(op.type), f"it is for {', '.join(rewrite.ops)}, not for {op.type}")
            yield self._grow(rewrite, op, _START)
        except Declined as reason:
            reasons[rewrite.id] = str(reason)

    def _helpful(self, op: Op, place: _Place, reasons: dict[str, str]) -> Iterator[Chain]:
        """The chains that do good, best first. The caller stops at the first that passes its check."""
        signature = (self._signature(op), place.used, place.is_careful, place.is_calibrated)
        remembered = self.lessons.winners.get(signature)
        if isinstance(remembered, dict):
            reasons.update(remembered)
            return
        known_cures = [name for rule in self.ledger.verdict(op.node).findings for name in rule.rewrites]
        is_measured = not place.used and any(
            rule.evidence == "measured" and rule.kind in ("wrong-result", "crash")
            for rule in self.ledger.verdict(op.node).findings
        )
        named = (*known_cures, *self.options.preferred)
        offered = [one for one in rewrites_for(op.type) if is_measured or not one.needs_evidence or one.id in named]
        allowed = [one for one in offered if one.id not in place.used and self._is_allowed(one, reasons)]
        # Each tier is searched only when the ones before it leave something to cure.
        tiers = (
            self.options.preferred,
            [remembered.id] if remembered else [],
            known_cures,
            [one.id for one in allowed],
        )
        chains: list[Chain] = []
        has_helped = False
        for tier in tiers:
            chains += self._attempts([one for one in allowed if one.id in tier], op, place, reasons)
            allowed = [one for one in allowed if one.id not in tier]
            chains.sort(key=lambda chain: self._rank(chain, op, known_cures))
            while chains and (not allowed or chains[0].first.rewrite is remembered or self._is_complete(chains[0], op)):
                chain, has_helped = chains.pop(0), True
                self.lessons.winners[signature] = chain.first.rewrite
                yield chain
        if not has_helped:
            self.lessons.winners[signature] = dict(reasons)

    def _attempts(self, rewrites: list[Rewrite], op: Op, place: _Place, reasons: dict[str, str]) -> Iterator[Chain]:
        for rewrite in rewrites:
            try:
                chain = self._grow(rewrite, op, place, reasons)
            except Declined as reason:
                reasons[rewrite.id] = str(reason)
                continue
            if self._is_gain(chain.change, place):
                yield chain

    def _grow(self, rewrite: Rewrite, op: Op, place: _Place, reasons: dict[str, str] | None = None) -> Chain:
        """Apply a rewrite, cure what it makes, and take it all back."""
        style = self.style if place.is_calibrated else replace(self.style, calibration=None, may_guess=True)
        candidate = propose(rewrite, op, style)
        needs_data = candidate.needs_data
        require(
            not any(one.name in self.options.keep for one in candidate.covered), "--keep holds a node that it needs"
        )
        require(place.own is None or place.own.issuperset(one.node for one in candidate.covered), "it reaches too far")
        at_stake = NOTHING
        for covered in candidate.covered:
            at_stake = at_stake.plus(self.ledger.cost(covered.node))
        entries = [self.ledger.apply(candidate.patch)]
        patches, rewrites, stuck, obstacles = [candidate.patch], [rewrite], NOTHING, []
        deeper = _Place((*place.used, rewrite.id), set(entries[0].undo.removed), place.is_careful, place.is_calibrated)
        try:
            for node in entries[0].undo.removed:
                if not any(self.ledger.cost(node).harm):
                    continue
                link = self._link(self.graph.op(node), deeper, entries) if len(deeper.used) < LONGEST_CHAIN else None
                if link:
                    patches += link.patches
                    rewrites += link.rewrites
                    needs_data |= link.needs_data
                    continue
                stuck = stuck.plus(self.ledger.cost(node))
                obstacles += [f"{node.op} ({rule.id})" for rule in self.ledger.verdict(node).findings[:1]] or [node.op]
                is_hopeless = stuck.faults >= at_stake.faults and (
                    stuck.faults or stuck.off_npu >= max(1, at_stake.off_npu)
                )
                if is_hopeless and reasons is not None:
                    break
            change = NOTHING
            for entry in entries:
                change = change.plus(entry.change)
        finally:
            self.ledger.revert(entries)
        if reasons is not None:
            left = ", ".join(dict.fromkeys(obstacles))
            reasons[rewrite.id] = f"it leads to {left}, which is no better" if left else "it does no good here"
        return Chain(candidate, tuple(patches), tuple(rewrites), change, needs_data)

    def _link(self, op: Op, place: _Place, entries: list[Entry]) -> Chain | None:
        """Cure a node that the chain has made, leaving the cure applied and noted in `entries`."""
        for chain in self._helpful(op, place, {}):
            try:
                applied = (
                    self._replay_checked(chain)[0] if place.is_careful else list(map(self.ledger.apply, chain.patches))
                )
            except Declined:
                continue
            entries += applied
            if place.own is not None:
                place.own.update(node for entry in applied for node in entry.undo.removed)
            return chain
        return None

    def _with_careful_retry(self, op: Op, chain: Chain) -> Iterator[Chain]:
        """When a chain fails its check, one bad link may be to blame: search it again, checking every link."""
        yield chain
        if len(chain.rewrites) > 1 and chain.grade is not Grade.NOISE:
            yield from self._attempts([chain.first.rewrite], op, _Place(is_careful=True), {})

    def _replay_checked(self, chain: Chain) -> tuple[list[Entry], Graph, Graph, Agreement]:
        if chain.needs_data and not chain.is_calibrated:
            raise TooNoisy("it adds quantisation noise")
        before = before_graph(chain.first)
        calibration = self.style.calibration if chain.is_calibrated else None
        samples = calibration.values(self.graph, before.inputs) if calibration else None
        entries = list(map(self.ledger.apply, chain.patches))
        key = (*chain.first.nodes, *chain.rewrites, chain.is_calibrated)
        try:
            after = after_graph(self.graph, before)
            if key not in self.lessons.checks:
                self.lessons.checks[key] = verify(before, after, chain.grade, samples)
        except Declined:
            self.ledger.revert(entries)
            raise
        return entries, before, after, self.lessons.checks[key]

    def _bypass_identities(self, names: list[str]) -> None:
        for name in names:
            node = self.graph.node(name)
            if node and node.op == "Identity" and (patch := bypass(self.graph, node)):
                self.ledger.apply(patch)

    def _is_allowed(self, rewrite: Rewrite, reasons: dict[str, str]) -> bool:
        is_asked_for = self.options.approximate or rewrite.id in self.options.preferred
        if rewrite.id in self.options.forbid:
            reasons[rewrite.id] = "--forbid rules it out"
        elif rewrite.grade is Grade.APPROXIMATE and not is_asked_for:
            reasons[rewrite.id] = "it is approximate; --approximate allows it"
        else:
            return True
        return False

    def _is_gain(self, change: Cost, place: _Place) -> bool:
        if change.faults or (change.dangers and (change.dangers > 0 or place.used or self.options.suspicions)):
            return change.harm < NOTHING.harm and (change.faults < 0 or change.off_npu <= 0)
        return change.harm[2:] < NOTHING.harm[2:]

    def _is_complete(self, chain: Chain, op: Op) -> bool:
        return all(left <= 0 for left in self.ledger.cost(op.node).plus(chain.change).harm)

    def _rank(self, chain: Chain, op: Op, known_cures: list[str]) -> tuple[int, ...]:
        name = chain.first.rewrite.id
        # One step of difference can grow into many through later layers, so codes stay exact where they can.
        noise = chain.grade.rank if op.is_quantized else max(chain.grade.rank, Grade.ROUNDING.rank)
        return (
            *chain.change.harm,
            chain.needs_data,
            name not in self.options.preferred,
            name not in known_cures,
            noise,
            chain.change.price,
        )

    def _signature(self, op: Op) -> Hashable:
        """Alike for operators that the same rewrites will cure."""

        def outline(one: Op) -> Hashable:
            operands = (
                (self.graph.type(name), name in self.graph.constants and self._small_value(name))
                for name in one.node.inputs
            )
            return one.node.op, one.node.attribute_key, one.is_quantized, one.name in self.options.keep, *operands

        neighbours = tuple(map(outline, op.producers)), tuple(map(outline, op.consumers))
        sharing = tuple(one.only_consumer is None for one in (op, *op.producers))
        return outline(op), neighbours, sharing, *(rule.id for rule in self.ledger.verdict(op.node).rules)

    def _small_value(self, name: str) -> Hashable:
        return self.graph.value(name).tobytes() if (self.graph.type(name).size or 0) <= _SMALL_CONSTANT else True
