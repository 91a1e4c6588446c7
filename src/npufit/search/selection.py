"""Selects the cures to keep. Each is good by itself, but partitions depend on all of them together."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from npufit.estimation import Costs, Estimate
from npufit.estimation.result import CLOSE_SHARE
from npufit.graph import Graph, Node, Op
from npufit.graph.work import operations
from npufit.prediction.check import estimate_prediction
from npufit.prediction.judge import Judge
from npufit.prediction.partitions import PartitionCount
from npufit.prediction.prediction import Prediction, predict, reordered
from npufit.rewrites.reasons import Declined, Reason
from npufit.rewrites.sample_values import SampleValues
from npufit.rules.schema import Placement
from npufit.search.chains import Chain, Refusals
from npufit.search.cures import Cure, CureFinder, SearchCache, replayed
from npufit.search.ledger import Ledger
from npufit.search.limits import (
    BEYOND_THE_LAST_PARTITION,
    GAINS_TOO_LITTLE,
    MAKES_IT_WORSE,
    NEEDS_MORE_MEMORY,
    exceeded_limit,
)
from npufit.search.objective import (
    Score,
    best_of,
    holding_rules,
    margin,
    model_score,
    nanoseconds,
    too_slow,
    wants_integers,
)
from npufit.search.options import SearchOptions
from npufit.search.ordering import cpu_nodes_together, farthest_roots_first
from npufit.search.pricing import CureGroup, CurePricer, cure_groups
from npufit.search.result import ALL_REWRITES

_MOST_VISITS = 6  # of an operator, or of what was made for it
_MOST_PRICINGS = 3
_GROWTH_IN_MEMORY = 1.25

LeftAlone = dict[str, Declined]  # why no rewrite at all is tried on an operator, by its name


@dataclass
class CureSelection:
    """A graph with some cures applied."""

    graph: Graph
    judge: Judge
    cures: list[Cure] = field(default_factory=list)
    refusals: Mapping[str, Refusals] = field(default_factory=dict)  # by node name
    left_alone: LeftAlone = field(default_factory=dict)
    roots: Mapping[str, str] = field(default_factory=dict)  # see Cure.root
    untouched: LeftAlone = field(default_factory=dict)  # those of `left_alone` whose cures were dropped
    visited_among: Mapping[Node, set[Node]] = field(default_factory=dict)  # the neighbours at each one's last visit
    is_reordered: bool = False

    @cached_property
    def prediction(self) -> Prediction:
        return predict(self.graph, self.judge)

    @cached_property
    def estimate(self) -> Estimate:
        is_held = bool(holding_rules(self.prediction, self.judge))
        return estimate_prediction(self.graph, self.prediction, Costs(self.judge.target), all_on_cpu=is_held)

    @cached_property
    def score(self) -> Score:
        return model_score(self.graph, self.prediction, self.estimate, self.judge)

    @cached_property
    def on_cpu(self) -> list[Op]:
        return [self.graph.op(node) for node, verdict in self.prediction.verdicts.items() if verdict.placement == "cpu"]

    @property
    def optional(self) -> list[Cure]:
        """The cures that may be dropped for the noise that they bring."""
        return [cure for cure in self.cures if cure.adds_noise or not cure.chain.cures_a_fault]

    def root(self, node: Node) -> str:
        return self.roots.get(node.name, node.name)

    def reasons(self, name: str) -> Refusals:
        """Why a node was not cured, by rewrite."""
        general = {ALL_REWRITES: self.left_alone[name]} if name in self.left_alone else {}
        return self.refusals.get(name, {}) | general


class CureSelector:
    def __init__(self, graph: Graph, judge: Judge, options: SearchOptions, values: SampleValues | None) -> None:
        self._graph, self._judge, self._options, self._values = graph, judge, options, values
        self._uncured = CureSelection(graph, judge)
        self._work = sum(map(operations, graph.ops()))
        self._cache, self._costs = SearchCache(), Costs(judge.target)
        kept = dict.fromkeys(options.keep, Declined("--keep holds it", Reason.NEEDS_OPTION))
        self._left_alone = self._on_cpu_in_any_case() | _left_to_the_quantizer(graph) | kept
        self._banned: dict[str, Refusals] = {}  # the rewrites that no chain of an operator may start with

    def ban(self, cure: Cure, why: Declined) -> None:
        """Rules out a cure that failed in the whole model. An operator whose next cure fails too is left alone."""
        # The exact chains came first, so any other would need sample data too.
        if cure.root in self._banned or why.reason is Reason.NEEDS_INPUTS:
            self._left_alone[cure.root] = why
        else:
            self._banned[cure.root] = {cure.chain.first.rewrite.id: why}

    def best(self, without: Collection[str] = ()) -> CureSelection:
        """The best by the objective of: all cures, those that are worth their time, and none."""
        left_alone = self._left_alone | dict.fromkeys(without, MAKES_IT_WORSE)
        selections = [latest := self._with_cures(replace(self._uncured, left_alone=left_alone))]
        # The prices are close, but only the model itself shows its partitions.
        while dropped := self._not_worth_their_time(latest):
            priced = {cure.root for cure in latest.cures}
            selections.insert(0, latest := self._without(latest, dropped))
            is_as_priced = latest.score.partitions <= self._uncured.score.partitions
            if (is_as_priced and all(cure.root in priced for cure in latest.cures)) or len(selections) > _MOST_PRICINGS:
                break
        best = self._best_of(selections)
        if dropped := self._outgrowing_the_memory(best):
            best = self._best_of([best, self._without(best, dropped)])
        if dropped := self._hardly_faster(best):
            best = self._without(best, dropped)
        if not best.cures or self._options.forced:
            return best
        uncured = _in_best_order(self._uncured)
        if self._best_of([best, uncured]) is best:
            return best
        why = why_worse(best.score, uncured.score, self._options)
        replaced = (op.name for cure in best.cures for op in cure.chain.first.covered)
        return replace(uncured, refusals=best.refusals, left_alone=best.left_alone | dict.fromkeys(replaced, why))

    def _best_of(self, selections: Sequence[CureSelection]) -> CureSelection:
        return best_of(selections, lambda one: one.score, self._costs, whole=self._options.whole)

    def _without(self, selection: CureSelection, dropped: Mapping[CureGroup, Declined]) -> CureSelection:
        names = {name: why for group, why in dropped.items() for name in group.settled}
        left_alone, untouched = selection.left_alone | names, selection.untouched | names
        gone = {cure for group in dropped for cure in group.cures}
        cures = [cure for cure in selection.cures if cure not in gone]
        if (graph := replayed(self._graph, cures)) is None:
            return self._with_cures(replace(self._uncured, left_alone=left_alone, untouched=untouched))
        narrower = replace(
            selection, graph=graph, cures=cures, left_alone=left_alone, untouched=untouched, is_reordered=False
        )
        if any(cure.chain.leftover.off_npu or cure.adds_noise for cure in gone):
            return self._with_cures(narrower)
        return _in_best_order(narrower)

    def _with_cures(self, start: CureSelection) -> CureSelection:
        """Cures further operators in running order. One is visited again only when its neighbours have changed.

        What a cure made is visited too: unlike a link, its cure may take in the operators around it.
        Only the cure of a fault may take in the operators that are to stay `untouched`.
        """
        ledger = Ledger(graph := start.graph.copy(), self._judge)
        finder = CureFinder(ledger, self._options, self._values, self._cache)
        finder.go_on_from(start.cures, start.refusals, start.roots)
        cures, visited_among = list(start.cures), dict(start.visited_among)
        left_alone, untouched = start.left_alone, start.untouched
        forced = self._options.forced
        for cure in cures:
            forced.pop(cure.node.name, None)
        added_work = sum(cure.chain.change.work for cure in cures)

        def veto(op: Op, chain: Chain) -> Declined | None:
            if ban := self._banned.get(finder.root(op.name), {}).get(chain.first.rewrite.id):
                return ban
            if untouched and not chain.cures_a_fault and op.name not in self._options.forced:
                for one in (one for one in chain.first.covered if one.name in untouched):
                    return untouched[one.name]
            return exceeded_limit(op, ledger.verdict(op.node), chain, self._options, self._work, added_work)

        def visit(node: Node, is_beyond_the_limit: bool) -> Cure | None:
            nonlocal added_work
            name, op = node.name, graph.op(node)
            if finder.root(name) in left_alone or not (name in forced or finder.is_worth_a_look(op)):
                return None
            if is_beyond_the_limit and name not in forced and not ledger.score(node).faults:
                finder.refusals[name] = {ALL_REWRITES: BEYOND_THE_LAST_PARTITION}
            elif visited_among.get(node) != (neighbours := set(ledger.around([node]))):
                visited_among[node] = neighbours
                if cure := finder.cure(op, veto, forced.get(name)):
                    forced.pop(name, None)
                    cures.append(cure)
                    del visited_among[node]  # it is back if the cure is dropped
                    added_work += cure.chain.change.work
                    return cure
            return None

        for _ in range(_MOST_VISITS):
            cured_so_far, operators = len(cures), {op.node for op in graph.ops()}
            count = PartitionCount(self._judge.target.partitioning)
            for node in graph.nodes:
                placement: Placement = "folded"  # a cure may yet be dropped, so it counts on neither side
                if node in operators and node in graph.positions:
                    before, found = ledger.verdict(node).placement, visit(node, count.is_beyond_the_limit(node))
                    if node in graph.positions or (found and found.chain.leftover.off_npu and before == "cpu"):
                        placement = before
                count.add(node, placement)
            if len(cures) == cured_so_far:
                break
        graph, refusals = graph if len(cures) > len(start.cures) else start.graph, self._banned | finder.refusals
        return _in_best_order(
            CureSelection(graph, self._judge, cures, refusals, left_alone, finder.roots, untouched, visited_among)
        )

    def _on_cpu_in_any_case(self) -> LeftAlone:
        """Where a finding about the model keeps all of it on the CPU, a cure for placement only adds work there."""
        prediction = self._uncured.prediction
        if not (holding := holding_rules(prediction, self._judge)) or self._options.use:
            return {}
        way_out = "; --precision int8 rewrites it for a quantiser of your own" if wants_integers(holding) else ""
        words = f"the whole model stays on the CPU in any case ({holding[0].id}){way_out}"
        faultless = [node.name for node, verdict in prediction.verdicts.items() if not verdict.on_cpu().is_faulty]
        return dict.fromkeys(faultless, Declined(words, Reason.NOT_WORTH_IT))

    def _optional(self, selection: CureSelection) -> list[CureGroup]:
        """The cures that serve only placement or speed, and that the user did not ask for."""

        def is_needed(cure: Cure) -> bool:
            return cure.chain.change.mends or cure.chain.first.rewrite.id in self._options.named

        groups = cure_groups(selection.cures, selection.roots)
        return [group for group in groups if not any(map(is_needed, group.cures))]

    def _not_worth_their_time(self, selection: CureSelection) -> dict[CureGroup, Declined]:
        groups, score = [one for one in self._optional(selection) if not one.is_for_speed], selection.score
        added_ns = sum(max(0, group.change.ns) for group in groups)
        is_whole = score.partitions == 1 and not score.off_npu
        if not groups or (is_whole and added_ns <= margin(score.ns - added_ns, self._costs)):
            return {}
        return CurePricer(
            self._graph, selection.graph, groups, self._judge, score, whole=self._options.whole
        ).declined()

    def _outgrowing_the_memory(self, selection: CureSelection) -> dict[CureGroup, Declined]:
        """Spills and a lack of memory show only in the whole model. Larger tensors and weights are to blame."""
        if not selection.cures:
            return {}
        before, after = self._uncured.estimate, selection.estimate
        spills = (
            nanoseconds(after.spill_ms - before.spill_ms) > margin(selection.score.ns, self._costs)
            and not self._options.whole
        )
        if not spills and selection.score.too_large <= self._uncured.score.too_large:
            return {}
        growing = (one for one in self._optional(selection) if any(map(_takes_more_memory, one.cures)))
        return dict.fromkeys(growing, NEEDS_MORE_MEMORY)

    def _hardly_faster(self, selection: CureSelection) -> dict[CureGroup, Declined]:
        """A sound model is not rewritten for a gain within the noise of the estimate."""
        groups = [group for group in self._optional(selection) if group.is_for_speed]
        is_clear = -sum(group.change.ns for group in groups) > CLOSE_SHARE * selection.score.ns
        return {} if is_clear else dict.fromkeys(groups, GAINS_TOO_LITTLE)


def _left_to_the_quantizer(graph: Graph) -> LeftAlone:
    """A Q node usually does the work of a Relu6, which then goes. The search after quantising sees any that stay."""
    clamps = (op for op in graph.ops() if op.type == "Clip" and op.in_integers) if graph.source.planned else ()
    why = Declined("quantising may remove it", Reason.NOT_WORTH_IT)
    return {op.name: why for op in clamps if op.given.get("min") == 0}


def why_worse(worse: Score, better: Score, options: SearchOptions) -> Declined:
    """Of two scores of the whole model."""
    if worse.too_large > better.too_large:
        return NEEDS_MORE_MEMORY
    if options.whole or worse.soundness != better.soundness or worse.ns <= better.ns:
        return MAKES_IT_WORSE
    return too_slow(worse.ns, better.ns, "the model", adds_a_partition=worse.partitions > better.partitions)


def _takes_more_memory(cure: Cure) -> bool:
    def largest(piece: Graph) -> int:
        return max((piece.type(name).size or 0 for name in (*piece.inputs, *piece.producers)), default=0)

    def weights(piece: Graph) -> int:
        return sum(weight.type.size or 0 for weight in piece.weights.values())

    before, after = cure.check.before, cure.check.after
    return largest(after) + weights(after) > _GROWTH_IN_MEMORY * (largest(before) + weights(before))


def _in_best_order(selection: CureSelection) -> CureSelection:
    """Some vendors end a partition at any refused node in the file, even on another branch. Order can spare that."""
    graph, judge, verdicts = selection.graph, selection.judge, selection.prediction.verdicts
    if len(selection.prediction.partitions) <= 1 or judge.target.partitioning.method != "consecutive":
        return selection
    refused = {op.node for op in selection.on_cpu if all(rule.scope != "partition" for rule in verdicts[op.node].rules)}
    nodes = cpu_nodes_together(graph, refused)
    if judge.target.partitioning.order == "breadth-first":
        nodes = farthest_roots_first(graph, nodes, refused)
    ordered = replace(selection, graph=reordered(graph, judge, nodes), is_reordered=True)
    return min(selection, ordered, key=lambda one: (len(one.prediction.partitions), len(one.on_cpu)))
