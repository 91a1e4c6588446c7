"""Prices sets of cures without building them, to find those that are not worth their time.

It works on the graph with every cure. Dropping one puts its new nodes on the CPU, at the time of what they replaced.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from npufit.estimation import Costs
from npufit.graph import Graph, Node, Tensor
from npufit.graph.operators import HUB_NEIGHBOURS
from npufit.prediction.judge import Judge
from npufit.prediction.partitions import Partitions, partition
from npufit.prediction.prediction import own_verdicts
from npufit.prediction.verdict import placed
from npufit.rewrites.reasons import Declined
from npufit.rules.schema import Placement
from npufit.search.cures import Cure
from npufit.search.limits import ADDS_A_PARTITION, BEYOND_THE_LAST_PARTITION, MAKES_IT_WORSE
from npufit.search.objective import Score, best_of, margin, nanoseconds, too_slow

# In a chain of operators a partition costs two crossings, at an end of the model one, and among branches fewer.
_PARTITIONS_A_CROSSING = (0.5, 0.0, 1.0)
_SMALL_SHARE_OF_THE_MARGIN = 0.1


@dataclass(eq=False)
class CureGroup:
    """Cures that stand or fall together, since one took in what another made."""

    names: set[str]  # of the operators that they replace
    cures: list[Cure]
    nodes: list[Node] = field(default_factory=list)  # that they bring onto the NPU
    crossings: list[_Crossing] = field(default_factory=list)

    @cached_property
    def change(self) -> Score:
        return Score.total(cure.chain.change for cure in self.cures)

    @property
    def settled(self) -> set[str]:
        """The operators to leave alone without it. Those that a partial cure only took in may have a better one."""
        is_partial = any(cure.chain.leftover.off_npu for cure in self.cures)
        return {cure.root for cure in self.cures} if is_partial else self.names

    @property
    def is_for_speed(self) -> bool:
        return not any(self.change.findings)


@dataclass(frozen=True, eq=False)
class _Crossing:
    """A tensor that may cross. Each end is a group, or else whether it is on the CPU in any case."""

    ends: frozenset[CureGroup | bool]
    ns: int

    def crosses(self, dropped: Collection[CureGroup]) -> bool:
        return len({end is True or end in dropped for end in self.ends}) > 1


class _Prices(NamedTuple):
    """A view of the time in which each run of neighbouring groups can be settled by itself."""

    crossing_ns: float  # on top of moving the tensor, for its share of a partition
    allowance_ns: float = 0  # what a group may lose and still be kept
    weight: int = 1  # of the time of operators and tensors

    def of(self, groups: Iterable[CureGroup], crossings: Iterable[_Crossing], dropped: Collection[CureGroup]) -> float:
        kept = sum(self.weight * one.change.ns - self.allowance_ns for one in groups if one not in dropped)
        return kept + sum(self.weight * one.ns + self.crossing_ns for one in crossings if one.crosses(dropped))


Dropped = frozenset[CureGroup]


def cure_groups(cures: Sequence[Cure], roots: Mapping[str, str]) -> list[CureGroup]:
    by_name: dict[str, CureGroup] = {}
    for cure in cures:
        group = CureGroup({cure.root, *(roots.get(op.name, op.name) for op in cure.chain.first.covered)}, [cure])
        for earlier in dict.fromkeys(by_name[name] for name in sorted(group.names) if name in by_name):
            group.names |= earlier.names
            group.cures += earlier.cures
        by_name.update(dict.fromkeys(sorted(group.names), group))
    return list(dict.fromkeys(by_name.values()))


class CurePricer:
    def __init__(
        self, uncured: Graph, cured: Graph, groups: Sequence[CureGroup], judge: Judge, score: Score, *, whole: bool
    ) -> None:
        """`groups` are those that may be dropped, and `score` is that of `cured`."""
        self._graph, self._groups, self._whole, self._score = cured, groups, whole, score
        self._settings, self._costs = judge.target.partitioning, Costs(judge.target)
        self._verdicts = dict(own_verdicts(cured, judge))
        self._stuck, self._folded = placed(self._verdicts, "cpu"), placed(self._verdicts, "folded")
        self._partition_ns = nanoseconds(self._costs.partition_ms)
        self._assign_nodes(placed(dict(own_verdicts(uncured, judge)), "cpu"))
        self._tensors = list(self._read_tensors())
        self._link_groups()
        self._layouts: dict[Dropped, tuple[Score, Partitions]] = {}
        self._times: dict[tuple[Node, Placement], int] = {}

    def declined(self) -> dict[CureGroup, Declined]:
        """The groups that the objective is better without, each with the reason."""
        everything: Dropped = frozenset()
        candidates = [everything, self._stranded(everything), self._settled(_Prices(1, 1e-6, weight=0))]
        for share in _PARTITIONS_A_CROSSING:
            for allowance in (_SMALL_SHARE_OF_THE_MARGIN * margin(self._score.ns, self._costs), 0):
                candidates.append(self._settled(_Prices(share * self._partition_ns, allowance)))
        candidates.append(frozenset(self._groups))
        candidates.append(self._stranded(self._best(candidates)))
        dropped = self._best(candidates)
        demoted = self._layout(dropped)[1].demoted.keys()
        idle = frozenset(one for one in self._groups if one.nodes and demoted >= set(one.nodes)) - dropped
        # Without them the partitions beyond the limit may fall otherwise, but not those before it.
        is_idle = self._settings.keep == "first" or self._best([dropped | idle, dropped]) != dropped
        return self._explained(dropped) | dict.fromkeys(idle if is_idle else (), BEYOND_THE_LAST_PARTITION)

    def _assign_nodes(self, was_on_cpu: Collection[Node]) -> None:
        """A group's new nodes, and the neighbours that leave the CPU because they complete a pattern with them."""
        graph, moved = self._graph, set(was_on_cpu) - self._stuck
        for group in (one for one in self._groups if one.change.off_npu < 0):
            group.nodes = [node for node in self._made(group) if node not in self._stuck]
            for node in group.nodes if moved else ():
                op = graph.op(node)
                near = dict.fromkeys(one.node for one in (*op.producers, *op.consumers) if one.node in moved)
                moved.difference_update(near)
                group.nodes.extend(near)

    def _read_tensors(self) -> Iterator[tuple[set[Node | None], int]]:
        """For each tensor: its producer and readers, and the time that crossing takes. None is the application."""
        graph = self._graph
        sources: list[tuple[Node | None, Tensor]] = [(None, Tensor(graph, name)) for name in graph.inputs]
        sources += ((op.node, one) for op in graph.ops() if op.node not in self._folded for one in op.outputs)
        for source, tensor in sources:
            ends, forms = {source}, [tensor]
            for form in forms:  # what the toolchain folds only hands it on
                readers = form.consumers
                ends.update(one.node for one in readers if one.node not in self._folded)
                ends.update([None] * form.is_graph_output)
                folded = (one for one in readers if one.node in self._folded and one.variables)
                forms += (out for one in folded if one.variables[0].root == form.root for out in one.outputs)
            yield ends, nanoseconds(self._costs.boundary_ms(tensor))

    def _link_groups(self) -> None:
        side: dict[Node | None, CureGroup | bool] = dict.fromkeys([None, *self._stuck], True)
        side |= {node: group for group in self._groups for node in group.nodes}
        for nodes, ns in self._tensors:
            crossing = _Crossing(frozenset(side.get(node, False) for node in nodes), ns)
            for end in crossing.ends if 1 < len(crossing.ends) <= HUB_NEIGHBOURS else ():
                if isinstance(end, CureGroup):
                    end.crossings.append(crossing)

    @cached_property
    def _runs(self) -> list[list[CureGroup]]:
        """The groups that share tensors, in running order."""
        first_of: dict[CureGroup, CureGroup] = {}
        runs: dict[CureGroup, list[CureGroup]] = defaultdict(list)
        for group in self._groups:
            reached = [] if group in first_of else [first_of.setdefault(group, group)]
            for one in reached:
                ends = (end for crossing in one.crossings for end in crossing.ends)
                fresh = {end for end in ends if isinstance(end, CureGroup) and end not in first_of}
                first_of.update(dict.fromkeys(fresh, group))
                reached += fresh
            runs[first_of[group]].append(group)
        return list(runs.values())

    def _settled(self, prices: _Prices) -> Dropped:
        """For each run, the better of two descents: from all of its cures, and from none."""
        dropped: set[CureGroup] = set()
        for run in self._runs:
            crossings = _crossings_of(run)
            ends = (_descended(run, set(start), prices) for start in ((), run))
            dropped |= min(ends, key=lambda end: prices.of(run, crossings, end))
        return frozenset(dropped)

    def _stranded(self, dropped: Dropped) -> Dropped:
        """Also without the cures that make a partition by themselves, save the largest."""
        group_of = {node: group for group in self._groups for node in group.nodes}
        others = sorted(self._layout(dropped)[1].groups, key=len)[:-1]
        return dropped.union(group_of[node] for one in others if all(map(group_of.get, one)) for node in one)

    def _best(self, candidates: Iterable[Dropped]) -> Dropped:
        return best_of(dict.fromkeys(candidates), self._priced, self._costs, whole=self._whole)

    def _priced(self, dropped: Dropped) -> Score:
        """The model's score without these groups. Only its time is absolute; the rest serves to compare."""
        score = self._layout(dropped)[0].minus(Score.total(group.change for group in dropped))
        return score._replace(ns=score.ns + self._score.ns - self._layout(frozenset())[0].ns)

    def _layout(self, dropped: Dropped) -> tuple[Score, Partitions]:
        """The partitions as the toolchain forms them, and what they and their boundaries cost."""
        if dropped not in self._layouts:
            on_cpu = self._stuck.union(*(group.nodes for group in dropped))
            found = partition(self._graph, on_cpu, self._settings, self._folded)
            on_cpu.update(found.demoted)
            count = max(1, len(found.groups))
            ns = count * self._partition_ns
            ns += sum(self._ns(node, "cpu") - self._ns(node, self._verdicts[node].placement) for node in found.demoted)
            outside = {None, *on_cpu}
            ns += sum(cost for ends, cost in self._tensors if not outside.isdisjoint(ends) and not outside >= ends)
            self._layouts[dropped] = Score(partitions=count, off_npu=len(found.demoted), ns=ns), found
        return self._layouts[dropped]

    def _ns(self, node: Node, placement: Placement) -> int:
        if (node, placement) not in self._times:
            self._times[node, placement] = nanoseconds(self._costs.operator_ms(self._graph.op(node), placement))
        return self._times[node, placement]

    def _made(self, group: CureGroup) -> list[Node]:
        nodes = (self._graph.node(name) for cure in group.cures for name in cure.added)
        return [node for node in nodes if node and node in self._verdicts]

    def _explained(self, dropped: Dropped) -> dict[CureGroup, Declined]:
        reasons: dict[CureGroup, Declined] = {}
        for run in self._runs:
            if groups := [group for group in run if group in dropped]:
                reasons |= dict.fromkeys(groups, self._reason(groups, dropped))
        return reasons

    def _reason(self, groups: Sequence[CureGroup], dropped: Dropped) -> Declined:
        """The times of these neighbours with their cures and without, each with its boundaries."""
        crossings = _crossings_of(groups)
        others = {end for one in crossings for end in one.ends if isinstance(end, CureGroup) and end in dropped}
        cured = others.difference(groups)
        now, then = (sum(one.crosses(side) for one in crossings) for side in (dropped, cured))
        splits = then > now and self._layout(frozenset())[0].partitions > self._layout(dropped)[0].partitions
        new_ns = sum(self._ns(node, self._verdicts[node].placement) for one in groups for node in self._made(one))
        old_ns = max(0, new_ns - sum(group.change.ns for group in groups))
        for share in () if self._whole else _PARTITIONS_A_CROSSING:
            prices = _Prices(share * self._partition_ns)
            with_cures, without = (old_ns + prices.of(groups, crossings, side) for side in (cured, dropped))
            if with_cures > without:
                return too_slow(with_cures, without, adds_a_partition=splits)
        return ADDS_A_PARTITION if splits or self._whole else MAKES_IT_WORSE


def _crossings_of(groups: Iterable[CureGroup]) -> set[_Crossing]:
    return {crossing for group in groups for crossing in group.crossings}


def _descended(run: Sequence[CureGroup], dropped: set[CureGroup], prices: _Prices) -> set[CureGroup]:
    """Drops or takes back single groups for as long as that gains. Changes `dropped`."""
    for order in (run, run[::-1], run):
        for group in order:
            before = prices.of([group], group.crossings, dropped)
            dropped ^= {group}
            if prices.of([group], group.crossings, dropped) >= before:
                dropped ^= {group}
    return dropped
