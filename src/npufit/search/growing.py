"""Grows chains of rewrites for one operator: a branch-and-bound search over patches that are applied and undone."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from npufit.errors import InputError, first_line
from npufit.graph import Op
from npufit.graph.op_types import QDQ
from npufit.quantization.scheme import QuantScheme
from npufit.rewrites.candidate import Candidate, propose
from npufit.rewrites.reasons import Declined
from npufit.rewrites.registry import Grade, Rewrite, require
from npufit.rewrites.sample_values import SampleValues
from npufit.search.chains import INTERNAL_ERROR, Chain, Lessons, Place, Reasons
from npufit.search.ledger import NOTHING, Cost, Entry, Ledger
from npufit.search.objections import MAX_NODES_FOR_A_SUSPICION
from npufit.search.options import SearchOptions
from npufit.search.signature import signature
from npufit.search.trouble import Trouble, obstacle_label

_LONGEST_CHAIN, _LONGEST_CHAIN_FOR_A_SUSPICION = 4, 2
# How often one kind of trouble may defeat the search, per success, before it is taken as hopeless inside chains.
_PATIENCE, _PATIENCE_WITH_SUSPICIONS = 6, 2
_MOST_COPIES_OF_A_TROUBLE = 16
_MOST_FOLLOWED_IN_A_CHAIN = 6
# A cure may write this many more values, or this many for each value or each operation that it takes from the CPU.
_FREE_WRITES, _WRITES_A_VALUE, _WRITES_AN_OPERATION = 2**23, 8, 3
_OBSTACLES_SHOWN = 3


class Grower:
    def __init__(self, ledger: Ledger, options: SearchOptions, values: SampleValues | None, lessons: Lessons) -> None:
        self.ledger, self.options, self.lessons = ledger, options, lessons
        self.effort_limit = math.inf  # the ledger's effort at which nothing more is tried
        self._scheme, self._values = QuantScheme.of(ledger.judge.target.scheme), values

    def helpful(self, op: Op, place: Place, reasons: Reasons) -> Iterator[Chain]:
        """The chains that do good, best first. The caller stops at the first that passes its check."""
        trouble, lessons = Trouble(op, place, self.ledger, self.options), self.lessons
        patience = _PATIENCE_WITH_SUSPICIONS if trouble.is_only_suspected else _PATIENCE
        if place.used and lessons.defeats[trouble.kind] >= patience * (1 + lessons.successes[trouble.kind]):
            lessons.has_given_up = True
            return
        key = (signature(op, self.options.keep), trouble.kind, place.used, place.check_link is None)
        remembered = lessons.winners.get(key)
        if isinstance(remembered, dict):
            reasons.update(remembered)
            return
        has_helped = False
        for chain in self._best_first(trouble, remembered, reasons):
            lessons.winners[key] = chain.first.rewrite
            lessons.successes[trouble.kind] += not has_helped
            has_helped = True
            yield chain
        if not has_helped and (not place.used or self.ledger.effort < self.effort_limit):
            lessons.winners[key] = dict(reasons)
            lessons.defeats[trouble.kind] += 1

    def grow(self, rewrite: Rewrite, op: Op, place: Place) -> Chain:
        """The chain that starts with one given rewrite, whether or not it helps. Raises Declined."""
        return self._follow(self._propose(rewrite, op, place), place, goes_on=True)

    def is_gain(self, chain: Chain, place: Place) -> bool:
        change = chain.change
        # A suspected defect is cured only on request, but none may be made.
        dangers_count = change.dangers > 0 or (change.dangers < 0 and (place.used or self.options.suspicions))
        if change.faults or dangers_count:
            return change.harm < NOTHING.harm and (change.faults < 0 or change.off_npu <= 0)
        return change._replace(dangers=0).harm < NOTHING.harm

    def _best_first(self, trouble: Trouble, remembered: Rewrite | None, reasons: Reasons) -> Iterator[Chain]:
        """Whole cures as they are found, tier by tier, and only then the partial ones."""
        untried = trouble.offered(reasons)
        everything = [rewrite.id for rewrite in untried]
        partial = []
        for tier in (self.options.preferred, [remembered.id] if remembered else [], trouble.known_cures, everything):
            for chain in self._gains([rewrite for rewrite in untried if rewrite.id in tier], trouble, reasons):
                if not trouble.is_ended_by(chain) and chain.first.rewrite is not remembered:
                    partial.append(chain)
                    continue
                yield chain
                if chain.first.rewrite.grade is Grade.NOISE:
                    return  # only its Q and DQ nodes are missing, and any other form of it would miss them too
            untried = [rewrite for rewrite in untried if rewrite.id not in tier]
        yield from sorted(partial, key=lambda chain: (chain.change.harm, trouble.rank(chain)))

    def _gains(self, rewrites: Iterable[Rewrite], trouble: Trouble, reasons: Reasons) -> Iterator[Chain]:
        """Cheapest first. A rewrite's own price is a floor for its chain, so the dear ones are rarely followed."""
        queue = list(self._first_steps(rewrites, trouble, reasons))
        followed: set[Rewrite] = set()
        is_nearly_cured = False
        while queue:
            # A form that meets the same refusal again is a step sideways, and there are many of those: they go last.
            queue.sort(key=lambda chain: (trouble.label in chain.obstacles, trouble.rank(chain)))
            chain = queue.pop(0)
            if self._floods_memory(chain):
                reasons[chain.first.rewrite.id] = f"it writes {chain.change.elements:,} more values to memory"
                continue
            if is_nearly_cured and trouble.label in chain.obstacles:
                return
            if chain.first.rewrite not in followed and self._is_worth_following(chain, trouble, len(followed)):
                followed.add(chain.first.rewrite)
                queue.append(self._follow(chain.first, trouble.place, goes_on=True, may_give_up=True))
                continue
            leads_to = f"it leads to {', '.join(chain.obstacles[:_OBSTACLES_SHOWN])}, which is no better"
            reasons[chain.first.rewrite.id] = leads_to if chain.obstacles else "it does no good here"
            if self.is_gain(chain, trouble.place):
                left = trouble.left_by(chain)
                is_nearly_cured |= left.doubts > 0 and max(left.faults, left.off_npu) <= 0
                yield chain

    def _first_steps(self, rewrites: Iterable[Rewrite], trouble: Trouble, reasons: Reasons) -> Iterator[Chain]:
        for rewrite in rewrites:
            try:
                candidate = self._propose(rewrite, trouble.op, trouble.place)
                is_small = sum(node.op not in QDQ for node in candidate.patch.added) <= MAX_NODES_FOR_A_SUSPICION
                require(is_small or not trouble.is_only_suspected, "it is too large for a mere suspicion")
                require(self._can_afford(candidate), "the search has reached its limit; --use tries it all the same")
                yield self._follow(candidate, trouble.place, goes_on=False)
            except Declined as reason:
                reasons[rewrite.id] = str(reason)

    def _is_worth_following(self, chain: Chain, trouble: Trouble, followed: int) -> bool:
        depth = len(trouble.place.used) + 1
        if not chain.obstacles or depth >= _LONGEST_CHAIN or (depth > 1 and followed >= _MOST_FOLLOWED_IN_A_CHAIN):
            return False
        if trouble.is_only_suspected and (depth >= _LONGEST_CHAIN_FOR_A_SUSPICION or chain.change.off_npu > 0):
            return False
        multiplies_the_trouble = trouble.label in chain.obstacles and chain.change.off_npu > _MOST_COPIES_OF_A_TROUBLE
        return not multiplies_the_trouble and self._can_afford(chain.first)

    def _propose(self, rewrite: Rewrite, op: Op, place: Place) -> Candidate:
        try:
            values = self._values if place.is_calibrated else None
            parameters = self.ledger.judge.target.rewrite_parameters(self.ledger.verdict(op.node).findings)
            candidate = propose(rewrite, op, self._scheme, values, parameters, may_guess=not place.is_calibrated)
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            # One rewrite that trips over an odd operator must not cost the user all the others.
            raise Declined(f"{INTERNAL_ERROR} ({type(error).__name__}: {first_line(error)})") from error
        require(all(one.name not in self.options.keep for one in candidate.covered), "--keep holds a node it needs")
        require(place.own is None or place.own.issuperset(one.node for one in candidate.covered), "it reaches too far")
        return candidate

    def _follow(self, candidate: Candidate, place: Place, *, goes_on: bool, may_give_up: bool = False) -> Chain:
        """Apply a candidate, cure what it makes if it `goes_on`, and take it all back."""
        ledger = self.ledger
        at_stake = Cost.total(ledger.cost(one.node) for one in candidate.covered)
        try:
            entries = [ledger.apply(candidate.patch)]
        except InputError as error:
            raise Declined(f"{INTERNAL_ERROR} ({first_line(error)})") from error
        made = entries[0].undo.removed
        deeper = replace(place, used=(*place.used, candidate.rewrite.id), own=set(made))
        links, stuck, obstacles = [], NOTHING, {}
        try:
            for node in made:
                if not any(ledger.cost(node).harm):
                    continue
                if goes_on and not candidate.released and (link := self._link(ledger.graph.op(node), deeper, entries)):
                    links.append(link)
                    obstacles.update(dict.fromkeys(link.obstacles))
                    continue
                obstacles[obstacle_label(ledger, node)] = None
                stuck = stuck.plus(ledger.cost(node))
                is_no_better = stuck.faults or stuck.off_npu >= max(1, at_stake.off_npu)
                if may_give_up and stuck.faults >= at_stake.faults and is_no_better:
                    break
            change = Cost.total(entry.change for entry in entries)
        finally:
            ledger.revert(entries)
        return Chain(
            first=candidate,
            patches=(candidate.patch, *(patch for link in links for patch in link.patches)),
            rewrites=(candidate.rewrite, *(rewrite for link in links for rewrite in link.rewrites)),
            change=change,
            obstacles=tuple(obstacles),
            leftover=Cost.total([stuck, *(link.leftover for link in links)]),
            needs_data=candidate.needs_data or any(link.needs_data for link in links),
        )

    def _link(self, op: Op, place: Place, entries: list[Entry]) -> Chain | None:
        """Cure a node that the chain has made, leaving the cure applied and noted in `entries`."""
        for chain in self.helpful(op, place, {}):
            try:
                applied = place.check_link(chain) if place.check_link else list(map(self.ledger.apply, chain.patches))
            except Declined:
                continue
            entries += applied
            if place.own is not None:
                place.own.update(node for entry in applied for node in entry.undo.removed)
            return chain
        return None

    def _floods_memory(self, chain: Chain) -> bool:
        """Then the NPU would be slower than the CPU that it spares. Only a fault is worth that."""
        before = Cost.total(self.ledger.cost(one.node) for one in chain.first.covered)
        is_optional = not before.faults and chain.first.rewrite.id not in self.options.named
        allowed = max(_FREE_WRITES, _WRITES_A_VALUE * before.elements, _WRITES_AN_OPERATION * before.work)
        return is_optional and chain.change.elements > allowed

    def _can_afford(self, candidate: Candidate) -> bool:
        is_asked_for = candidate.rewrite.id in self.options.named
        return is_asked_for or self.ledger.effort + len(candidate.patch.added) <= self.effort_limit
