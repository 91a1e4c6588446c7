"""Selects the cures to keep. Each is good by itself, but partitions depend on all of them together."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from npufit.graph import Graph, Node, Op
from npufit.graph.operators import is_qdq_node
from npufit.graph.work import operations
from npufit.prediction.judge import Judge
from npufit.prediction.prediction import Prediction, predict, reordered
from npufit.rewrites.reasons import Declined, Reason
from npufit.rewrites.sample_values import SampleValues
from npufit.search.chains import Chain, Refusals
from npufit.search.cures import Cure, CureFinder, SearchCache
from npufit.search.ledger import Ledger
from npufit.search.limits import exceeded_limit
from npufit.search.objective import WORTH_A_PARTITION, Score, model_score
from npufit.search.options import SearchOptions
from npufit.search.result import ALL_REWRITES

_MOST_VISITS = 6  # of an operator, or of what was made for it
_ADDS_A_PARTITION = Declined(
    "curing it would add a partition, since the operators around it stay on the CPU", Reason.NOT_WORTH_IT
)
MAKES_IT_WORSE = Declined("the model as a whole would get worse", Reason.NOT_WORTH_IT)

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
    is_reordered: bool = False

    @cached_property
    def prediction(self) -> Prediction:
        return predict(self.graph, self.judge)

    @cached_property
    def score(self) -> Score:
        return model_score(self.graph, self.prediction, self.judge)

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
        self._cache = SearchCache()
        kept = dict.fromkeys(options.keep, Declined("--keep holds it", Reason.NEEDS_OPTION))
        self._left_alone = self._on_cpu_in_any_case() | kept
        self._banned: dict[str, Refusals] = {}  # the rewrites that no chain of an operator may start with

    def ban(self, cure: Cure, why: Declined) -> None:
        """Rules out a cure that failed in the whole model. An operator whose next cure fails too is left alone."""
        # The exact chains came first, so any other would need sample data too.
        if cure.root in self._banned or why.reason is Reason.NEEDS_INPUTS:
            self._left_alone[cure.root] = why
        else:
            self._banned[cure.root] = {cure.chain.first.rewrite.id: why}

    def best(self, without: Collection[str] = ()) -> CureSelection:
        """The best by the objective of: all cures, fewer and fewer of those that only place an operator, and none."""
        best = self._with_cures(self._left_alone | dict.fromkeys(without, MAKES_IT_WORSE))
        untouched: set[str] = set()
        for suspects in (self._stranded, self._partly_cured, self._adding_partitions):
            if dropped := suspects(best) & self._optional(best):
                narrower = self._with_cures(best.left_alone | dict.fromkeys(dropped, _ADDS_A_PARTITION), untouched)
                if narrower.score < best.score:
                    best = narrower
                else:  # the same cures may have come back, starting from a neighbour
                    untouched |= dropped
        if best.score.predicted > self._uncured.score.predicted and not self._options.forced:
            replaced = (op.name for cure in best.cures for op in cure.chain.first.covered)
            left_alone = best.left_alone | dict.fromkeys(replaced, MAKES_IT_WORSE)
            return _in_best_order(replace(self._uncured, refusals=best.refusals, left_alone=left_alone))
        return best

    def _with_cures(self, left_alone: LeftAlone, untouched: Collection[str] = ()) -> CureSelection:
        """Cures the operators in running order. One is visited again only when a cure has changed its neighbours.

        What a cure made is visited too: unlike a link, its cure may take in the operators around it.
        Only the cure of a fault may take in the operators that are to stay `untouched`.
        """
        ledger = Ledger(graph := self._graph.copy(), self._judge)
        finder, forced = CureFinder(ledger, self._options, self._values, self._cache), self._options.forced
        cures: list[Cure] = []
        visited_among: dict[Node, set[Node]] = {}
        added_work = 0

        def veto(op: Op, chain: Chain) -> Declined | None:
            if ban := self._banned.get(finder.root(op.name), {}).get(chain.first.rewrite.id):
                return ban
            is_optional = not chain.cures_a_fault and op.name not in self._options.forced
            if is_optional and any(one.name in untouched for one in chain.first.covered):
                return _ADDS_A_PARTITION
            return exceeded_limit(op, ledger.verdict(op.node), chain, self._options, self._work, added_work)

        for _ in range(_MOST_VISITS):
            cured_so_far = len(cures)
            for name in [op.name for op in graph.ops()]:
                node = graph.node(name)
                if node is None or not (name in forced or finder.needs_cure(node)) or finder.root(name) in left_alone:
                    continue
                if visited_among.get(node) != (neighbours := set(ledger.around([node]))):
                    visited_among[node] = neighbours
                    if cure := finder.cure(graph.op(node), veto, forced.get(name)):
                        forced.pop(name, None)
                        cures.append(cure)
                        added_work += cure.chain.change.work
            if len(cures) == cured_so_far:
                break
        graph, refusals = graph if cures else self._graph, self._banned | finder.refusals
        return _in_best_order(CureSelection(graph, self._judge, cures, refusals, left_alone, finder.roots))

    def _on_cpu_in_any_case(self) -> LeftAlone:
        """Where a finding about the model keeps all of it on the CPU, a cure for placement only adds work there."""
        prediction = self._uncured.prediction
        holding = [rule for rule in prediction.model_rules if rule.placement == "cpu" and rule.fails]
        wants_integers = all(rule.when.get("model.quantized") is False for rule in holding)
        will_be_quantized = self._judge.target.precision in ("int8", "int16")
        if not holding or self._options.use or (wants_integers and will_be_quantized):
            return {}
        way_out = "; --precision int8 rewrites it for a quantiser of your own" if wants_integers else ""
        words = f"the whole model stays on the CPU in any case ({holding[0].id}){way_out}"
        faultless = [node.name for node, verdict in prediction.verdicts.items() if not verdict.on_cpu().is_faulty]
        return dict.fromkeys(faultless, Declined(words, Reason.NOT_WORTH_IT))

    def _optional(self, selection: CureSelection) -> set[str]:
        """The operators that were rewritten for placement alone."""
        needed = {cure.root for cure in selection.cures if cure.chain.cures_a_fault} | {*self._options.forced}
        return {cure.root for cure in selection.cures} - needed

    def _stranded(self, selection: CureSelection) -> set[str]:
        """The operators whose cures only make a small partition of their own, between operators on the CPU."""

        def work(group: list[Node]) -> int:
            return sum(operations(selection.graph.op(node)) for node in group)

        # An operator that was only beyond the limit on partitions would make its partition with or without the cure.
        over_limit, verdicts = self._judge.target.partitioning.over_limit_rule, self._uncured.prediction.verdicts
        refused = {
            op.name for op in self._uncured.on_cpu if all(one.id != over_limit for one in verdicts[op.node].rules)
        }
        stranded: set[str] = set()
        for group in sorted(selection.prediction.groups, key=work, reverse=True)[1:] if selection.on_cpu else ():
            is_affordable = work(group) >= WORTH_A_PARTITION * self._work and not self._adding_partitions(selection)
            if not is_affordable and refused.issuperset(map(selection.root, group)):
                stranded.update(map(selection.root, group))
        return stranded

    def _partly_cured(self, selection: CureSelection) -> set[str]:
        """If there are more partitions than before, each connected run of CPU operators of which some stay there."""
        was_on_cpu = set(self._uncured.on_cpu)
        stuck = {selection.root(op.node) for op in selection.on_cpu}
        reached = [op for op in self._uncured.on_cpu if op.name in stuck]
        seen = set(reached)
        for op in reached:
            fresh = [one for one in (*op.producers, *op.consumers) if one in was_on_cpu and one not in seen]
            seen.update(fresh)
            reached += fresh
        return {op.name for op in seen} & self._adding_partitions(selection)

    def _adding_partitions(self, selection: CureSelection) -> set[str]:
        """If there are more partitions than before, all the operators that were cured."""
        has_more = selection.score.partitions > self._uncured.score.partitions
        return {cure.root for cure in selection.cures if has_more}


def _in_best_order(selection: CureSelection) -> CureSelection:
    """Some vendors end a partition at any refused node in the file, even on another branch. Order can spare that."""
    graph, judge, verdicts = selection.graph, selection.judge, selection.prediction.verdicts
    if selection.score.partitions == 1 or judge.target.partitioning.method != "consecutive":
        return selection
    refused = {op.node for op in selection.on_cpu if all(rule.scope != "partition" for rule in verdicts[op.node].rules)}
    ordered = replace(selection, graph=reordered(graph, judge, _cpu_nodes_together(graph, refused)), is_reordered=True)
    return ordered if ordered.score.predicted < selection.score.predicted else selection


def _cpu_nodes_together(graph: Graph, on_cpu: Collection[Node]) -> list[Node]:
    """The nodes in as few alternating runs of NPU and CPU as their dependencies allow, and otherwise as they were."""
    phase_of: dict[str, int] = {}
    phases = {}
    for node in graph.nodes:
        phase = max((phase_of.get(name, -1) for name in node.reads), default=-1)
        if node in on_cpu:
            phase |= 1  # odd phases are the CPU's, the very first (-1) included
        elif not graph.is_constant(node) and not is_qdq_node(graph, node):
            phase += phase & 1
        phases[node] = phase
        phase_of.update(dict.fromkeys(filter(None, node.outputs), phase))
    return sorted(graph.nodes, key=phases.__getitem__)
