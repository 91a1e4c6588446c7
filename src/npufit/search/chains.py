"""Lists the chains of rewrites that help one operator, by a best-first search over patches that are applied and undone.

A chain is a rewrite, followed by links: the chains that cure the operators that it made.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from npufit.errors import InputError, first_line
from npufit.graph import Node, Op, Patch
from npufit.graph.fingerprint import operator_key
from npufit.graph.op_types import MOVES, QDQ, RELABELS
from npufit.quantization.scheme import QuantScheme
from npufit.rewrites.candidate import Candidate, propose
from npufit.rewrites.reasons import Declined, Reason
from npufit.rewrites.registry import Grade, Rewrite, require, rewrites_for
from npufit.rewrites.sample_values import SampleValues
from npufit.rules.schema import Rule
from npufit.search.ledger import Ledger
from npufit.search.objective import Score, fallback_overhead, too_slow
from npufit.search.options import SearchOptions

# The budget of one operator, in nodes tried: a measure of time that is the same on every machine.
_MOST_NODES, _MOST_NODES_IN_LINKS = 30_000, 3_000
_LONGEST_CHAIN, _LONGEST_CHAIN_FOR_A_SUSPICION = 4, 2
_MOST_FAILURES, _MOST_FAILURES_OF_A_SUSPICION = 2, 1  # of links for one finding, beyond its successes
_MOST_NODES_FOR_A_SUSPICION = 12
_LEAST_SPEED_UP = 0.1  # of the time of what a rewrite for speed alone replaces
_OBSTACLES_SHOWN = 3
_ONLY_COPY = MOVES | {"Concat", "Pad", "Resize"}
_BUG = "it met a case that it does not handle, which is a bug in npufit"

Refusals = dict[str, Declined]  # why each rewrite did not help


@dataclass(frozen=True)
class Chain:
    first: Candidate
    links: Mapping[int, Chain]  # by the place of their operator among the new nodes of the first step
    change: Score
    obstacles: tuple[str, ...]  # the operators with findings that it makes and does not cure, in words
    leftover: Score  # theirs
    is_calibrated: bool = False  # its new tensors have their ranges from the user's samples

    @property
    def steps(self) -> list[Candidate]:
        return [self.first, *(step for link in self.links.values() for step in link.steps)]

    @property
    def patches(self) -> list[Patch]:
        return [step.patch for step in self.steps]

    @property
    def rewrite_ids(self) -> list[str]:
        return list(dict.fromkeys(step.rewrite.id for step in self.steps))

    @property
    def needs_data(self) -> bool:
        """Whether it adds quantisation noise, which only the user's samples can judge."""
        return any(step.needs_data for step in self.steps)

    @property
    def cures_a_fault(self) -> bool:
        return self.change.faults < 0

    @property
    def least_ns(self) -> int:
        """The change in time, should further links bring all that it leaves onto the NPU."""
        return self.change.ns - self.leftover.ns + self.leftover.least_ns

    @property
    def grade(self) -> Grade:
        least = Grade.NOISE if self.needs_data or self.is_calibrated else Grade.EXACT
        return max((least, *(step.rewrite.grade for step in self.steps)), key=lambda grade: grade.rank)


Links = dict[Hashable, Chain | None]  # the best link for each kind of operator, or that there is none


@dataclass(frozen=True)
class _Path:
    """Where in a chain the search stands."""

    used: tuple[str, ...] = ()  # the rewrites that lead here
    made: set[Node] = field(default_factory=set)  # a link may take in only these
    mends: bool = False  # it starts at a fault or a loss of accuracy, or the user asks for it


_START = _Path()


def neighbourhood_key(op: Op, ledger: Ledger, options: SearchOptions) -> Hashable:
    """Equal for operators that the same chains will help. Models repeat their blocks, and rewrites their steps."""
    producers = op.producers
    neighbours = (
        tuple((operator_key(one), one.name in options.keep) for one in side) for side in (producers, op.consumers)
    )
    sharing = tuple(one.only_consumer is None for one in (op, *producers))
    return operator_key(op), *neighbours, sharing, *(rule.id for rule in ledger.verdict(op.node).rules)


class ChainFinder:
    """Searches for one operator, within a budget of its own. Each public method leaves the graph as it was."""

    def __init__(
        self,
        ledger: Ledger,
        options: SearchOptions,
        values: SampleValues | None = None,
        bad_links: Collection[str] = (),
        searched: Links | None = None,
    ) -> None:
        """No link starts with a rewrite in `bad_links`. With the `values` of samples, the chains are calibrated.

        `searched` holds the links that the searches for other operators found, and gets those of this one.
        """
        self._ledger, self._options, self._values, self._bad_links = ledger, options, values, bad_links
        self._scheme = QuantScheme.of(ledger.judge.target.scheme)
        self._nodes_tried = self._nodes_tried_in_links = 0
        self._links: Links = {}  # by neighbourhood
        self._searched = {} if searched is None else searched  # also by the rewrites that lead there
        self._failures: Counter[Hashable] = Counter()  # less the successes, by finding

    def helpful(self, op: Op, refusals: Refusals, path: _Path = _START) -> Iterator[Chain]:
        """The chains that are a gain: whole cures as they are found, and only then the partial ones."""
        goal = _Goal(op, path, self._ledger, self._options)
        untried = [one for one in goal.rewrites(refusals) if not path.used or one.id not in self._bad_links]
        partial: list[Chain] = []
        rivalled: list[Chain] = []  # known cures that another form may beat
        every = [rewrite.id for rewrite in untried]
        for names in (self._options.preferred, goal.known_cures, every):
            rewrites = [rewrite for rewrite in untried if rewrite.id in names]
            for chain in self._gains(rewrites, goal, refusals, rivalled if names is every else ()):
                if not goal.is_met_by(chain):
                    partial.append(chain)
                    continue
                if names is goal.known_cures and (goal.noise(chain) or not goal.is_trusted(chain)):
                    rivalled.append(chain)
                    continue
                yield chain
                if chain.first.rewrite.grade is Grade.NOISE:
                    return  # only its Q and DQ nodes are missing, and any other form of it would miss them too
            untried = [rewrite for rewrite in untried if rewrite.id not in names]
        yield from sorted(partial, key=lambda chain: (chain.change.findings, goal.rank(chain)))

    def starting_with(self, rewrite: Rewrite, op: Op) -> Chain:
        """The chain that starts with this rewrite, whether or not it helps. Raises Declined."""
        with self._ledger.trial():
            return self._apply(self._propose(rewrite, op, _START), _START, links=None)

    def repeat(self, known: Chain, op: Op) -> Chain:
        """The steps of a like operator's chain, with no search. Raises Declined unless they do the same here."""
        with self._ledger.trial():
            return self._apply_like(known, op, _START)

    def _gains(
        self, rewrites: Iterable[Rewrite], goal: _Goal, refusals: Refusals, finished: Collection[Chain]
    ) -> Iterator[Chain]:
        """Fastest first. A rewrite's own time is a floor for its chain, so the slow ones are rarely followed."""
        queue = [*finished, *self._first_steps(rewrites, goal, refusals)]
        followed = {chain.first.rewrite for chain in finished}
        is_nearly_cured = False
        while queue:
            # A form that meets the same refusal again is a step sideways, and there are many of those: they go last.
            queue.sort(key=lambda chain: (goal.label in chain.obstacles, goal.rank(chain)))
            chain = queue.pop(0)
            rewrite = chain.first.rewrite
            if slower := self._too_slow(chain.first, chain.least_ns, goal):
                refusals[rewrite.id] = slower
            elif is_nearly_cured and goal.label in chain.obstacles:
                return
            elif rewrite not in followed and goal.may_follow(chain) and self._can_afford(chain.first):
                followed.add(rewrite)
                with self._ledger.trial():
                    queue.append(self._apply(chain.first, goal.path, links=None, may_give_up=True))
            else:
                refusals[rewrite.id] = _no_gain(chain)
                if goal.is_helped_by(chain, self._replaced(chain.first)):
                    left = goal.score.plus(chain.change)
                    is_nearly_cured |= left.suspected_fallbacks > 0 and max(left.faults, left.off_npu) <= 0
                    yield chain

    def _first_steps(self, rewrites: Iterable[Rewrite], goal: _Goal, refusals: Refusals) -> Iterator[Chain]:
        for rewrite in rewrites:
            try:
                candidate = self._propose(rewrite, goal.op, goal.path)
                is_small = sum(node.op not in QDQ for node in candidate.patch.added) <= _MOST_NODES_FOR_A_SUSPICION
                require(
                    is_small or not goal.is_only_suspected, "it is too large for a mere suspicion", Reason.NOT_WORTH_IT
                )
                words = "the search has reached its limit; --use tries it all the same"
                require(self._can_afford(candidate), words, Reason.NEEDS_OPTION)
                self._nodes_tried += len(candidate.patch.added)
                self._nodes_tried_in_links += len(candidate.patch.added) * bool(goal.path.used)
                with self._ledger.trial():
                    chain = self._apply(candidate, goal.path, links={})
            except Declined as declined:
                refusals[rewrite.id] = declined.copy()
            else:
                yield chain

    def _propose(self, rewrite: Rewrite, op: Op, path: _Path) -> Candidate:
        try:
            parameters = self._ledger.judge.target.rewrite_parameters(self._ledger.verdict(op.node).findings)
            values, within = self._values, path.made if path.used else None
            candidate = propose(rewrite, op, self._scheme, values, parameters, may_guess=values is None, within=within)
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            # One rewrite that trips over an odd operator must not cost the user all the others.
            raise Declined(f"{_BUG} ({type(error).__name__}: {first_line(error)})", Reason.BUG) from error
        is_kept = any(one.name in self._options.keep for one in candidate.covered)
        require(not is_kept, "--keep holds a node it needs", Reason.NEEDS_OPTION)
        return candidate

    def _apply(
        self, candidate: Candidate, path: _Path, *, links: Mapping[int, Chain] | None, may_give_up: bool = False
    ) -> Chain:
        """Applies a candidate and then the `links` for what it makes. Where they are None, they are searched for."""
        ledger, start = self._ledger, self._ledger.change
        replaced = self._replaced(candidate)
        try:
            made = ledger.apply(candidate.patch)
        except InputError as error:
            raise Declined(f"{_BUG} ({first_line(error)})", Reason.BUG) from error
        deeper = _Path((*path.used, candidate.rewrite.id), set(made), self._mends(candidate, replaced, path))
        applied: dict[int, Chain] = {}
        stuck, obstacles = Score(), list[str]()
        for index, node in enumerate(made):
            if not any(ledger.score(node).findings):
                continue
            op, link = ledger.graph.op(node), None
            if links is None and not candidate.released:
                link = self._apply_best_link(op, deeper)
            elif links and index in links:
                link = self._apply_like(links[index], op, deeper)
            if link:
                applied[index] = link
                obstacles += link.obstacles
                deeper.made.update(node for patch in link.patches for node in patch.added)
                continue
            obstacles.append(_label(op, ledger))
            stuck = stuck.plus(ledger.score(node))
            is_no_better = stuck.faults or stuck.off_npu >= max(1, replaced.off_npu)
            if may_give_up and stuck.faults >= replaced.faults and is_no_better:
                break
        leftover = Score.total([stuck, *(link.leftover for link in applied.values())])
        change, is_calibrated = ledger.change.minus(start), self._values is not None
        return Chain(candidate, applied, change, tuple(dict.fromkeys(obstacles)), leftover, is_calibrated)

    def _apply_like(self, known: Chain, op: Op, path: _Path) -> Chain:
        chain = self._apply(self._propose(known.first.rewrite, op, path), path, links=known.links)
        require(chain.change.findings == known.change.findings, "it does something else here")
        return chain

    def _apply_best_link(self, op: Op, path: _Path) -> Chain | None:
        ledger = self._ledger
        if any(map(_is_about_run_time_sizes, ledger.verdict(op.node).findings)):
            return None  # any other form of it has the same operands and results
        key = neighbourhood_key(op, ledger, self._options), len(path.used), path.mends
        with suppress(Declined):
            return self._apply_known(self._links, key, op, path)
        # Operators with the same findings tend to be all curable or all hopeless.
        rules = (rule.id for rule in ledger.verdict(op.node).findings)
        finding = op.type, op.is_quantized, len(path.used), *rules
        most_failures = _MOST_FAILURES_OF_A_SUSPICION if _is_only_suspected(ledger.score(op.node)) else _MOST_FAILURES
        if self._failures[finding] >= most_failures or self._nodes_tried_in_links > _MOST_NODES_IN_LINKS:
            return None
        try:
            link = self._apply_known(self._searched, (key, path.used), op, path)
        except Declined:
            link = next(self.helpful(op, {}, path), None)
            if self._nodes_tried_in_links <= _MOST_NODES_IN_LINKS:  # or else it was cut short
                self._searched[key, path.used] = link
            for patch in link.patches if link else ():
                ledger.apply(patch)
        self._links[key] = link
        self._failures[finding] += -1 if link else 1
        return link

    def _apply_known(self, links: Links, key: Hashable, op: Op, path: _Path) -> Chain | None:
        """The link of a like operator, or None if that had none. Raises Declined when a search is needed."""
        require(key in links, "no like operator was searched")
        known, patch_count = links[key], self._ledger.patch_count
        try:
            return known and self._apply_like(known, op, path)
        except Declined:
            self._ledger.undo_to(patch_count)
            raise

    def _replaced(self, candidate: Candidate) -> Score:
        return Score.total(self._ledger.score(one.node) for one in candidate.covered)

    def _mends(self, candidate: Candidate, replaced: Score, path: _Path) -> bool:
        is_suspect = replaced.suspected_faults and self._options.suspicions
        is_asked_for = candidate.rewrite.id in self._options.named
        return path.mends or is_asked_for or bool(replaced.faults or replaced.losses or is_suspect)

    def _too_slow(self, candidate: Candidate, added_ns: int, goal: _Goal) -> Declined | None:
        """Rules out early what would lose even if it spared a partition and every boundary."""
        ledger, replaced = self._ledger, self._replaced(candidate)
        if added_ns <= ledger.margin or self._options.whole or self._mends(candidate, replaced, goal.path):
            return None
        spared = fallback_overhead(candidate.covered, ledger.costs)
        return too_slow(replaced.ns + added_ns, replaced.ns + spared) if added_ns > spared + ledger.margin else None

    def _can_afford(self, candidate: Candidate) -> bool:
        is_asked_for = candidate.rewrite.id in self._options.named
        return is_asked_for or self._nodes_tried + len(candidate.patch.added) <= _MOST_NODES


class _Goal:
    """The findings of one operator: which rewrites may be tried on it, in what order, and when it is cured."""

    def __init__(self, op: Op, path: _Path, ledger: Ledger, options: SearchOptions) -> None:
        self.op, self.path, self._ledger, self._options = op, path, ledger, options
        self._findings, self.score = ledger.verdict(op.node).findings, ledger.score(op.node)
        self.label = _label(op, ledger)
        self.is_for_speed = not path.used and not needs_cure(op.node, self.score, options)
        rules = ledger.verdict(op.node).rules if self.is_for_speed else self._findings
        self.known_cures = [name for rule in rules for name in rule.rewrites]
        self.is_only_suspected = _is_only_suspected(self.score) and not self.is_for_speed

    def rewrites(self, refusals: Refusals) -> list[Rewrite]:
        """Those to try. Those that an option rules out go into `refusals`."""
        options, preferred = self._options, self._options.preferred
        if self.is_for_speed:
            return [one for one in speed_rewrites(self.op, self._ledger) if not options.ruling_out(one)]
        measured = [rule for rule in self._findings if rule.evidence == "measured"]
        has_evidence = not self.path.used and any(rule.kind in ("wrong-result", "crash") for rule in measured)
        # Another form of the same computation would lose the same accuracy, and merely escape the rule.
        is_only_loss = self.score.losses and not any(self.score._replace(losses=0, measured_losses=0).findings)
        is_wiped_out = any(rule.fails and "narrowest_input_steps" in rule.when for rule in self._findings)
        needs_known_cure = is_wiped_out or (is_only_loss and (self.known_cures or not measured))
        allowed = []
        for rewrite in rewrites_for(self.op.type):
            is_named = rewrite.id in self.known_cures or rewrite.id in preferred
            needs_a_name = needs_known_cure or (rewrite.needs_evidence and not has_evidence)
            if rewrite.id in self.path.used or (needs_a_name and not is_named):
                continue
            if words := options.ruling_out(rewrite):
                refusals[rewrite.id] = Declined(words, Reason.NEEDS_OPTION)
            else:
                allowed.append(rewrite)
        return allowed

    def noise(self, chain: Chain) -> int:
        """How far its grade is from the best that matters here."""
        # One step of difference can grow into many through later layers, so integer values stay exact where they can.
        # Data that is only moved stays exact too: a device would round it in the Conv or MatMul that stood in.
        should_stay_exact = self.op.is_quantized or self.op.type in _ONLY_COPY
        return max(0, chain.grade.rank - (Grade.EXACT if should_stay_exact else Grade.ROUNDING).rank)

    def is_trusted(self, chain: Chain) -> bool:
        """Whether a rule's word for it outranks time: another form may only dodge the rule of a defect."""
        is_cheap = self.score.ns + chain.least_ns <= self._ledger.margin
        mends = self.score.faults or self.score.losses or self.score.suspected_faults
        return chain.first.rewrite.id in self.known_cures and bool(mends or is_cheap)

    def rank(self, chain: Chain) -> tuple[int, ...]:
        """The order in which chains are followed and offered."""
        name = chain.first.rewrite.id
        # Curing one node of a spelt-out norm by itself would spoil the fusion that cures them all.
        taken_in = sum(any(self._ledger.score(one.node).findings) for one in chain.first.covered)
        may_fall_back = self.score.faults > 0 and chain.leftover.suspected_fallbacks > 0
        ns = chain.least_ns - self._ledger.margin * (name in self.known_cures)
        is_unasked, is_untrusted = name not in self._options.preferred, not self.is_trusted(chain)
        return chain.needs_data, is_unasked, self.noise(chain), is_untrusted, -taken_in, may_fall_back, ns

    def may_follow(self, chain: Chain) -> bool:
        """Whether to look for the links of a first step."""
        depth = len(self.path.used) + 1
        if self.is_only_suspected and (depth >= _LONGEST_CHAIN_FOR_A_SUSPICION or chain.change.off_npu > 0):
            return False
        return bool(chain.obstacles) and depth < _LONGEST_CHAIN

    def is_helped_by(self, chain: Chain, replaced: Score) -> bool:
        """A suspected fault of the user's own operator counts only on request."""
        change = chain.change
        if self.is_for_speed:
            # Merging quantised operators drops the rounding between them, and a deep model magnifies those steps.
            if sum(one.is_quantized and one.type not in MOVES for one in chain.first.covered) > 1:
                return False
            is_harmless = max(change.findings) <= 0 and chain.grade.rank <= Grade.ROUNDING.rank
            return is_harmless and change.ns < -_LEAST_SPEED_UP * replaced.ns
        if change.suspected_faults < 0 and not self.path.used and not self._options.suspicions:
            change = change._replace(suspected_faults=0)
        return change.is_gain

    def is_met_by(self, chain: Chain) -> bool:
        """A form that the user or a rule names may leave a suspected fallback."""
        if self.is_for_speed:
            return True
        left = self.score.plus(chain.change)
        is_named = chain.first.rewrite.id in (*self.known_cures, *self._options.preferred)
        if is_named and not self.is_only_suspected:
            left = left._replace(suspected_fallbacks=0)
        # Curing its neighbours too can outweigh in the sum what the chain itself leaves wrong.
        return max(left.findings) <= 0 and not (chain.leftover.faults or chain.leftover.off_npu)


def needs_cure(node: Node, score: Score, options: SearchOptions) -> bool:
    # Nothing is plainer than a Reshape, so a doubt about one cannot be rewritten away.
    may_fall_back = score.suspected_fallbacks and node.op not in RELABELS
    may_be_faulty = score.suspected_faults and options.suspicions
    return bool(score.faults or score.off_npu or score.losses or may_fall_back or may_be_faulty)


def speed_rewrites(op: Op, ledger: Ledger) -> list[Rewrite]:
    """Those that are tried on a sound operator. Trying all would mostly find the gaps in the rules."""
    rules = ledger.verdict(op.node).rules
    named = {name for rule in rules if rule.kind in (None, "slow") for name in rule.rewrites}
    return [one for one in rewrites_for(op.type) if one.saves_time or one.id in named]


def _is_about_run_time_sizes(rule: Rule) -> bool:
    """Whether it refuses every kind of operator for a tensor whose size is not fixed."""
    return rule.fails and not rule.ops and not rule.unless and rule.when.get("any_tensor.static") is False


def _is_only_suspected(score: Score) -> bool:
    return not any(score._replace(suspected_fallbacks=0).findings)


def _label(op: Op, ledger: Ledger) -> str:
    """An operator with its first finding, such as `Log (RULE)`."""
    findings = ledger.verdict(op.node).findings
    return f"{op.node.op} ({findings[0].id})" if findings else op.node.op


def _no_gain(chain: Chain) -> Declined:
    if not chain.obstacles:
        return Declined("it does no good here")
    return Declined(
        f"it leads to {', '.join(chain.obstacles[:_OBSTACLES_SHOWN])}, which is no better", Reason.NO_BETTER
    )
