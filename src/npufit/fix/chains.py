"""Grows chains of rewrites for one operator: a branch-and-bound search over patches that are applied and undone."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace

from npufit.errors import first_line
from npufit.fix.ledger import NOTHING, Cost, Entry, Ledger
from npufit.fix.options import FixOptions
from npufit.fix.signature import signature
from npufit.graph import Node, Op, Patch
from npufit.graph.constants import QUANTIZE_OPS
from npufit.graph.work import MOVES
from npufit.rewrites.registry import Declined, Grade, Rewrite, require, rewrites_for
from npufit.rewrites.verify import Agreement
from npufit.rewrites.wiring import Candidate, Style, propose

LONGEST_CHAIN = 4
# How often one kind of operator may defeat the search, per success, before it is taken as hopeless inside chains.
_PATIENCE, _PATIENCE_WITH_SUSPICIONS = 6, 2
_MOST_COPIES = 16
_MOST_EXPANDED = 6
_FLOOD_ELEMENTS, _FLOOD_FACTOR = 2**23, 3
MAX_NODES_FOR_A_SUSPICION = 12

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
    needs_data: bool = False  # it adds quantisation noise, which only the user's samples can judge
    is_calibrated: bool = False

    @property
    def grade(self) -> Grade:
        least = Grade.NOISE if self.needs_data or self.is_calibrated else Grade.EXACT
        return max((least, *(rewrite.grade for rewrite in self.rewrites)), key=lambda grade: grade.rank)


@dataclass
class Lessons:
    """What one search learns that spares the next some work. Models repeat their blocks."""

    winners: dict[Hashable, Rewrite | Reasons] = field(default_factory=dict)
    checks: dict[Hashable, Agreement] = field(default_factory=dict)
    defeats: Counter[Hashable] = field(default_factory=Counter)
    successes: Counter[Hashable] = field(default_factory=Counter)
    wasted_effort: int = 0  # on operators that were not cured


@dataclass(frozen=True)
class Place:
    """Where in a chain the search stands."""

    used: tuple[str, ...] = ()
    own: set[Node] | None = None  # deeper rewrites may take in only what the chain itself has made
    check_link: Callable[[Chain], list[Entry]] | None = None  # applies a link if it passes its own check
    is_calibrated: bool = False  # new tensors get their ranges from the user's samples


class Chains:
    def __init__(self, ledger: Ledger, options: FixOptions, style: Style, lessons: Lessons) -> None:
        self.ledger, self.options, self.style, self.lessons = ledger, options, style, lessons
        self.effort_limit = math.inf  # the ledger's effort at which nothing more is tried

    def helpful(self, op: Op, place: Place, reasons: Reasons) -> Iterator[Chain]:
        """The chains that do good, best first. The caller stops at the first that passes its check."""
        findings = self.ledger.verdict(op.node).findings
        kind = (op.type, op.is_quantized, len(place.used), place.is_calibrated, *(rule.id for rule in findings))
        is_suspected = self._is_only_suspected(op)
        patience = _PATIENCE_WITH_SUSPICIONS if is_suspected else _PATIENCE
        if place.used and self.lessons.defeats[kind] >= patience * (1 + self.lessons.successes[kind]):
            return
        key = (signature(op, self.options.keep), kind, place.used, place.check_link is None)
        remembered = self.lessons.winners.get(key)
        if isinstance(remembered, dict):
            reasons.update(remembered)
            return
        known_cures = [name for rule in findings for name in rule.rewrites]
        left = self._offered(op, place, known_cures, reasons)
        # Each tier is searched only when the ones before it leave something to cure.
        tiers = (self.options.preferred, [remembered.id] if remembered else [], known_cures, [one.id for one in left])
        chains: list[Chain] = []
        has_helped = False
        for tier in tiers:
            for chain in self._bounded([one for one in left if one.id in tier], op, place, known_cures, reasons):
                if self._is_enough(chain, op, known_cures) or chain.first.rewrite is remembered:
                    has_helped = self._note_success(key, kind, chain, has_helped)
                    yield chain
                    if chain.first.rewrite.grade is Grade.NOISE:
                        return  # only its Q and DQ nodes are missing, and any other form of it would miss them too
                else:
                    chains.append(chain)
            left = [one for one in left if one.id not in tier]
        for chain in sorted(chains, key=lambda chain: (chain.change.harm, self._merit(chain, op, known_cures))):
            has_helped = self._note_success(key, kind, chain, has_helped)
            yield chain
        if not has_helped and (not place.used or self.ledger.effort < self.effort_limit):
            self.lessons.winners[key] = dict(reasons)
            self.lessons.defeats[kind] += 1

    def grow(self, rewrite: Rewrite, op: Op, place: Place) -> Chain:
        """The chain that starts with one given rewrite, whether or not it helps. Raises Declined."""
        return self._follow(self._propose(rewrite, op, place), place, goes_on=True)

    def is_gain(self, chain: Chain, place: Place) -> bool:
        change = chain.change
        if change.faults or (change.dangers and (change.dangers > 0 or place.used or self.options.suspicions)):
            return change.harm < NOTHING.harm and (change.faults < 0 or change.off_npu <= 0)
        return change.harm[2:] < NOTHING.harm[2:]

    def _bounded(
        self, rewrites: Iterable[Rewrite], op: Op, place: Place, known_cures: list[str], reasons: Reasons
    ) -> Iterator[Chain]:
        """Cheapest first. A rewrite's own price is a floor for its chain, so the dear ones are rarely followed."""
        queue: list[tuple[Chain, bool]] = []
        is_suspected = self._is_only_suspected(op)
        for rewrite in rewrites:
            try:
                candidate = self._propose(rewrite, op, place)
                size = sum(node.op not in QUANTIZE_OPS for node in candidate.patch.added)
                require(size <= MAX_NODES_FOR_A_SUSPICION or not is_suspected, "it is too large for a mere suspicion")
                require(self._can_afford(candidate), "the search has reached its limit; --use tries it all the same")
                chain = self._follow(candidate, place, goes_on=False)
                require(not self._floods_memory(chain), f"it writes {chain.change.elements:,} more values to memory")
                queue.append((chain, False))
            except Declined as reason:
                reasons[rewrite.id] = str(reason)
        # A mere suspicion is not worth a long chain.
        has_room = len(place.used) + 1 < (2 if is_suspected else LONGEST_CHAIN)
        expanded, unchanged, is_nearly_cured = 0, self._obstacle(op.node), False
        while queue:
            # A form that meets the same refusal again is a step sideways, and there are many of those: they go last.
            queue.sort(key=lambda entry: (unchanged in entry[0].obstacles, self._merit(entry[0], op, known_cures)))
            chain, is_followed = queue.pop(0)
            may_follow = has_room and (expanded < _MOST_EXPANDED or not place.used)
            if is_nearly_cured and unchanged in chain.obstacles:
                return
            multiplies_the_problem = unchanged in chain.obstacles and chain.change.off_npu > _MOST_COPIES
            is_worse = multiplies_the_problem or (is_suspected and chain.change.off_npu > 0)
            if chain.obstacles and not is_followed and may_follow and not is_worse and self._can_afford(chain.first):
                queue.append((self._follow(chain.first, place, goes_on=True, may_give_up=True), True))
                expanded += 1
                continue
            leads_to = f"it leads to {', '.join(chain.obstacles[:3])}, which is no better"
            reasons[chain.first.rewrite.id] = leads_to if chain.obstacles else "it does no good here"
            if self.is_gain(chain, place):
                left = self.ledger.cost(op.node).plus(chain.change)
                is_nearly_cured |= left.doubts > 0 and max(left.faults, left.off_npu) <= 0
                yield chain

    def _propose(self, rewrite: Rewrite, op: Op, place: Place) -> Candidate:
        style = self.style if place.is_calibrated else replace(self.style, calibration=None, may_guess=True)
        try:
            candidate = propose(rewrite, op, style)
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
        entries = [ledger.apply(candidate.patch)]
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
                obstacles[self._obstacle(node)] = None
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
            needs_data=candidate.needs_data or any(link.needs_data for link in links),
        )

    def _floods_memory(self, chain: Chain) -> bool:
        """Then the NPU would be slower than the CPU that it spares. Only a fault is worth that."""
        before = Cost.total(self.ledger.cost(one.node) for one in chain.first.covered)
        is_optional = not before.faults and chain.first.rewrite.id not in self.options.named
        return is_optional and chain.change.elements > max(_FLOOD_ELEMENTS, _FLOOD_FACTOR * before.elements)

    def _can_afford(self, candidate: Candidate) -> bool:
        is_asked_for = candidate.rewrite.id in self.options.named
        return is_asked_for or self.ledger.effort + len(candidate.patch.added) <= self.effort_limit

    def _obstacle(self, node: Node) -> str:
        causes = [f" ({rule.id})" for rule in self.ledger.verdict(node).findings]
        return node.op + next(iter(causes), "")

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

    def _offered(self, op: Op, place: Place, known_cures: list[str], reasons: Reasons) -> list[Rewrite]:
        is_measured = not place.used and any(
            rule.evidence == "measured" and rule.kind in ("wrong-result", "crash")
            for rule in self.ledger.verdict(op.node).findings
        )
        # Another form of the same computation would lose the same accuracy, and merely escape the rule.
        harm = self.ledger.cost(op.node)
        is_kernel_fault = any(rule.evidence == "measured" for rule in self.ledger.verdict(op.node).findings)
        is_only_loss = harm.losses and not any(harm._replace(losses=0).harm)
        needs_known_cure = is_only_loss and (known_cures or not is_kernel_fault)
        preferred, offered = self.options.preferred, []
        for rewrite in rewrites_for(op.type):
            is_named = rewrite.id in known_cures or rewrite.id in preferred
            if rewrite.id in place.used or (rewrite.needs_evidence and not is_measured and not is_named):
                continue
            if needs_known_cure and not is_named:
                continue
            if rewrite.id in self.options.forbid:
                reasons[rewrite.id] = "--forbid rules it out"
            elif rewrite.grade is Grade.APPROXIMATE and not self.options.approximate and rewrite.id not in preferred:
                reasons[rewrite.id] = "it is approximate; --approximate allows it"
            else:
                offered.append(rewrite)
        return offered

    def _note_success(self, key: Hashable, kind: Hashable, chain: Chain, is_repeat: bool) -> bool:
        self.lessons.winners[key] = chain.first.rewrite
        self.lessons.successes[kind] += not is_repeat
        return True

    def _is_only_suspected(self, op: Op) -> bool:
        cost = self.ledger.cost(op.node)
        return not (cost.faults or cost.off_npu or cost.losses or cost.dangers)

    def _is_enough(self, chain: Chain, op: Op, known_cures: list[str]) -> bool:
        """It leaves nothing to cure. A form that the user or a rule names may leave a suspected fallback."""
        left = self.ledger.cost(op.node).plus(chain.change)
        is_named = chain.first.rewrite.id in (*known_cures, *self.options.preferred)
        if is_named and not self._is_only_suspected(op):
            left = left._replace(doubts=0)
        return all(count <= 0 for count in left.harm)

    def _merit(self, chain: Chain, op: Op, known_cures: list[str]) -> tuple[int, ...]:
        name = chain.first.rewrite.id
        # One step of difference can grow into many through later layers, so codes stay exact where they can.
        # Data that is only moved stays exact too: a device would round it in the Conv or MatMul that stood in.
        is_exact = op.is_quantized or op.type in MOVES or op.type in ("Concat", "Pad", "Resize")
        noise = chain.grade.rank if is_exact else max(chain.grade.rank, Grade.ROUNDING.rank)
        # Curing one node of a spelt-out norm by itself would spoil the fusion that cures them all.
        troubled = sum(any(self.ledger.cost(one.node).harm) for one in chain.first.covered)
        is_unasked = name not in self.options.preferred
        return chain.needs_data, is_unasked, name not in known_cures, noise, -troubled, chain.change.price
