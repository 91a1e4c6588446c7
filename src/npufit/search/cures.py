"""Cures one operator: takes the best of its chains that passes its check, and leaves it applied."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from npufit.graph import Graph, Node, Op, Patch
from npufit.rewrites.cleanup.folding import bypass
from npufit.rewrites.reasons import Declined, Reason
from npufit.rewrites.registry import Grade, all_rewrites, require, rewrites_for
from npufit.rewrites.sample_values import SampleValues
from npufit.search.chains import Chain, ChainFinder, Links, Refusals, needs_cure, neighbourhood_key, speed_rewrites
from npufit.search.checking import ChainChecker, PassedCheck
from npufit.search.ledger import Ledger
from npufit.search.options import SearchOptions
from npufit.search.result import AppliedRewrite, TensorRange

NEEDS_INPUTS = Declined("the cure adds quantisation noise, so it needs sample data from --inputs", Reason.NEEDS_INPUTS)
_INPUTS_MAY_HELP = "; --inputs can show that such values never reach it"
_INPUTS_DO_NOT_HELP = ", even within the range of your samples"
_MOST_IMPRECISE_FORMS = 2  # then the error is more likely the operator's than the form's
_MOST_BAD_LINKS = 3

Veto = Callable[[Op, Chain], Declined | None]


@dataclass(frozen=True, eq=False)
class Cure:
    node: Node
    root: str  # the node of the graph at the search's start that `node` is, or was made for
    chain: Chain
    cured: tuple[str, ...]  # the rules that spoke against the node
    added: tuple[str, ...]  # node names
    check: PassedCheck
    weight_bytes: int  # of its new constants
    patches: Sequence[Patch]  # those of the chain, then those that bypass its Identity nodes

    @property
    def adds_noise(self) -> bool:
        return self.chain.grade is Grade.NOISE

    @property
    def may_move_a_step(self) -> bool:
        return self.check.agreement.in_steps and self.chain.grade is Grade.ROUNDING

    def described(self) -> AppliedRewrite:
        def finite(end: float) -> float | None:
            return end if math.isfinite(end) else None

        chain, check = self.chain, self.check
        return AppliedRewrite(
            rewrite=chain.first.rewrite.id,
            node=self.node.origin,
            op=self.node.op,
            grade=chain.grade.value,
            chain=chain.rewrite_ids,
            cured=list(self.cured),
            replaced=[op.name for op in chain.first.covered],
            added=list(self.added),
            added_operations=chain.change.work,
            largest_error=check.agreement.largest_error,
            error_in_steps=check.agreement.in_steps,
            limits=[TensorRange(name, finite(one.low), finite(one.high)) for name, one in check.limits.items()],
            added_weight_bytes=self.weight_bytes,
        )


def replayed(uncured: Graph, cures: Sequence[Cure]) -> Graph | None:
    """The graph with some cures of an earlier search. None if one of them builds on a cure that is not among them."""
    graph = uncured.copy() if cures else uncured
    for patch in (patch for cure in cures for patch in cure.patches):
        brought = {"", *patch.weights, *(name for node in patch.added for name in node.outputs)}
        needed = {name for node in patch.added for name in node.reads} - brought
        is_at_hand = all(name in graph.producers or name in graph.weights or name in graph.inputs for name in needed)
        if not is_at_hand or not all(node in graph.positions for node in patch.removed):
            return None
        graph.apply(patch)
    return graph


@dataclass
class _Listing:
    """The helpful chains of an operator, best first, as far as they were asked for."""

    chains: list[Chain] = field(default_factory=list)
    refusals: Refusals = field(default_factory=dict)
    is_complete: bool = False


@dataclass
class SearchCache:
    """Spares like operators, and later selections, the work that is done already."""

    listings: dict[Hashable, _Listing] = field(default_factory=dict)
    links: Links = field(default_factory=dict)
    checks: dict[Hashable, Any] = field(default_factory=dict)


class CureFinder:
    def __init__(
        self, ledger: Ledger, options: SearchOptions, values: SampleValues | None, cache: SearchCache | None = None
    ) -> None:
        self.ledger, self.graph = ledger, ledger.graph
        self._options, self._values, self._cache = options, values, cache or SearchCache()
        self._checker = ChainChecker(ledger, options, values, self._cache.checks)
        self.refusals: dict[str, Refusals] = {}  # of the operators that were not cured, by name
        self.roots: dict[str, str] = {}  # for each new node, by name
        # A chain may make dozens of like nodes, and has tried each. For a mere doubt only the first is tried again.
        self._repeats: set[Node] = set()

    def go_on_from(self, cures: Sequence[Cure], refusals: Mapping[str, Refusals], roots: Mapping[str, str]) -> None:
        """Takes over what an earlier search found. Its `cures` are in the graph already."""
        self.refusals |= refusals
        self.roots |= roots
        for cure in cures:
            self._note_repeats(cure.chain)

    def root(self, name: str) -> str:
        return self.roots.get(name, name)

    def is_worth_a_look(self, op: Op) -> bool:
        score = self.ledger.score(op.node)
        if not needs_cure(op.node, score, self._options):
            return bool(score.ns and speed_rewrites(op, self.ledger))
        return op.node not in self._repeats or needs_cure(op.node, score._replace(suspected_fallbacks=0), self._options)

    def cure(self, op: Op, veto: Veto, forced: str | None = None) -> Cure | None:
        """`veto` may turn a chain down before it is checked. A `forced` rewrite is applied whether it helps or not."""
        cured = tuple(rule.id for rule in self.ledger.verdict(op.node).findings)
        listed: Refusals = {}
        failed: Refusals = {}
        chains = self._forced(op, forced, listed) if forced else self._listed(op, listed)
        passed = self._apply_first_sound(op, chains, veto, failed)
        if passed is None:
            self.refusals[op.name] = listed | failed
            return None
        chain, check = passed
        self._note_repeats(chain)
        added, patches = [node.name for patch in chain.patches for node in patch.added], chain.patches
        for name in added:
            if (node := self.graph.node(name)) and node.op == "Identity" and (patch := bypass(self.graph, node)):
                self.ledger.apply(patch)
                patches.append(patch)
        self.refusals.pop(op.name, None)
        root = self.root(op.name)
        self.roots.update(dict.fromkeys(added, root))
        weights = {name: weight for patch in chain.patches for name, weight in patch.weights.items()}
        weight_bytes = sum(weight.array.nbytes for name, weight in weights.items() if self.graph.consumers(name))
        return Cure(op.node, root, chain, cured, tuple(filter(self.graph.node, added)), check, weight_bytes, patches)

    def _note_repeats(self, chain: Chain) -> None:
        made = [node for patch in chain.patches for node in patch.added]
        first_of_type = {node.op: node for node in reversed(made) if node in self.graph.positions}
        self._repeats.update(node for node in made if node is not first_of_type.get(node.op))

    def _forced(self, op: Op, name: str, refusals: Refusals) -> Iterator[Chain]:
        rewrite = all_rewrites()[name]
        try:
            require(rewrite in rewrites_for(op.type), f"it is for {', '.join(rewrite.ops)}, not for {op.type}")
            yield ChainFinder(self.ledger, self._options).starting_with(rewrite, op)
        except Declined as declined:
            refusals[name] = declined.copy()

    def _listed(self, op: Op, refusals: Refusals) -> Iterator[Chain]:
        """The helpful chains, best first. Those of a like operator are repeated, and only further ones searched for."""
        finder = ChainFinder(self.ledger, self._options, searched=self._cache.links)
        key = neighbourhood_key(op, self.ledger, self._options)
        known, repeated = self._cache.listings.get(key, _Listing()), []
        with suppress(Declined):
            for chain in known.chains:
                yield finder.repeat(chain, op)
                repeated.append(chain.first.rewrite)
            if known.is_complete:
                refusals |= known.refusals
                return
        listing = self._cache.listings[key] = _Listing(refusals=refusals)
        for chain in finder.helpful(op, refusals):
            listing.chains.append(chain)
            if chain.first.rewrite not in repeated:
                yield chain
        listing.is_complete = True

    def _apply_first_sound(
        self, op: Op, chains: Iterator[Chain], veto: Veto, refusals: Refusals
    ) -> tuple[Chain, PassedCheck] | None:
        """Applies the first chain that passes its check.

        A form that is right everywhere is better than a cheaper one that rests on the samples, so those come last.
        """
        noisy: dict[str, Chain] = {}
        doubtful: dict[str, Chain] = {}
        imprecise = 0
        for found in itertools.chain(chains, self._calibrated(op, noisy, refusals)):
            name = found.first.rewrite.id
            for chain in self._with_other_links(op, found):
                if declined := veto(op, chain):
                    refusals[name] = declined
                    break
                try:
                    return chain, self._checker.apply(chain)
                except Declined as failure:
                    reason = failure.reason
                    refusals[name] = failure.copy(_INPUTS_MAY_HELP if reason is Reason.OUT_OF_RANGE else "")
                if reason is Reason.TOO_NOISY:
                    noisy[name] = chain
                elif reason in (Reason.OUT_OF_RANGE, Reason.SLIGHTLY_IMPRECISE):
                    doubtful.setdefault(name, chain)
                if reason is Reason.SLIGHTLY_IMPRECISE:
                    imprecise += 1
                    break
            if imprecise == _MOST_IMPRECISE_FORMS:
                break
        for name, chain in doubtful.items() if self._values else ():
            try:
                return chain, self._checker.apply(chain, trusts_samples=True)
            except Declined as failure:
                refusals[name] = failure.copy(_INPUTS_DO_NOT_HELP if failure.reason is Reason.OUT_OF_RANGE else "")
        return None

    def _calibrated(self, op: Op, noisy: dict[str, Chain], refusals: Refusals) -> Iterator[Chain]:
        """The chains that were off by more than a quantisation step, again with ranges from the samples."""
        for name in list(noisy):
            if self._values is None:
                refusals[name] = NEEDS_INPUTS
                continue
            try:
                finder = ChainFinder(self.ledger, self._options, self._values)
                chain = finder.starting_with(all_rewrites()[name], op)
                require(chain.change.is_gain or op.name in self._options.forced, "it does no good here")
                yield chain
            except Declined as declined:
                refusals[name] = declined.copy()

    def _with_other_links(self, op: Op, chain: Chain) -> Iterator[Chain]:
        """The chain and, as long as one of its links is to blame for its failure, the best one without that link."""
        yield chain
        bad_links: list[str] = []
        while chain.links and chain.grade is not Grade.NOISE and len(bad_links) < _MOST_BAD_LINKS:
            if (bad := self._bad_link(chain)) is None:
                return
            bad_links.append(bad)
            chain = ChainFinder(self.ledger, self._options, bad_links=bad_links).starting_with(chain.first.rewrite, op)
            if not chain.change.is_gain:
                return
            yield chain

    def _bad_link(self, chain: Chain) -> str | None:
        """The rewrite of the first step that fails by itself. No other link can make up for the very first."""
        with self.ledger.trial():
            for step in chain.steps:
                try:
                    self._checker.apply(replace(chain, first=step, links={}))
                except Declined:
                    return None if step is chain.first else step.rewrite.id
        return None
