"""The verdict and the score of each operator, kept up to date while patches are applied and undone."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from weakref import WeakKeyDictionary

from npufit.estimation import Costs
from npufit.graph import Graph, Node, Op, Patch
from npufit.prediction.judge import Judge
from npufit.prediction.prediction import is_judged, own_verdicts
from npufit.prediction.verdict import Verdict
from npufit.search.objective import Score, margin, nanoseconds, operator_score

_REACH = 2  # how many operators away a rule can look, patterns aside
_ZERO = Score()
_Entry = tuple[Verdict, Score]


@dataclass(eq=False)
class _Effect:
    """What a patch does to the ledger's entries."""

    follows: _Effect | None  # that of the patch before it
    before: dict[Node, _Entry | None] = field(default_factory=dict)
    after: dict[Node, _Entry | None] = field(default_factory=dict)

    @cached_property
    def change(self) -> Score:
        before, after = (Score.total(one[1] for one in side.values() if one) for side in (self.before, self.after))
        return after.minus(before)


class Ledger:
    def __init__(self, graph: Graph, judge: Judge) -> None:
        self.graph, self.judge, self.costs = graph, judge, Costs(judge.target)
        self.change = _ZERO  # that all the applied patches make
        self._entries = {node: self._entry(node, verdict) for node, verdict in own_verdicts(graph, judge)}
        ns = sum(score.ns for _, score in self._entries.values()) + nanoseconds(self.costs.partition_ms)
        self.margin = margin(ns, self.costs)  # of the model before any patch
        self._undoing: list[tuple[Patch, _Effect]] = []
        self._effects: WeakKeyDictionary[Patch, _Effect] = WeakKeyDictionary()

    def score(self, node: Node) -> Score:
        entry = self._entries.get(node)
        return entry[1] if entry else _ZERO

    def verdict(self, node: Node) -> Verdict:
        return self._entries[node][0]

    @property
    def patch_count(self) -> int:
        return len(self._undoing)

    def apply(self, patch: Patch) -> tuple[Node, ...]:
        """Applies a patch, judges the operators around it again, and returns the new nodes.

        A search often takes a patch back and applies it again. After the same patches, it has the same effect.
        """
        latest = self._undoing[-1][1] if self._undoing else None
        effect = self._effects.get(patch)
        if effect and effect.follows is latest:
            undo = self.graph.apply(patch)
            self._enter(effect.after)
        else:
            affected = self.around(patch.removed)
            undo = self.graph.apply(patch)
            effect = self._effects[patch] = _Effect(latest)
            self._judge_again((*undo.added, *undo.removed, *affected), effect)
            self._judge_again(self.around(undo.removed), effect)
        self._undoing.append((undo, effect))
        self.change = self.change.plus(effect.change)
        return undo.removed

    def undo_to(self, patch_count: int) -> None:
        while len(self._undoing) > patch_count:
            undo, effect = self._undoing.pop()
            self.graph.apply(undo)
            self._enter(effect.before)
            self.change = self.change.minus(effect.change)

    @contextmanager
    def trial(self) -> Iterator[None]:
        """Undoes whatever is applied inside it."""
        patch_count = self.patch_count
        try:
            yield
        finally:
            self.undo_to(patch_count)

    def around(self, nodes: Iterable[Node]) -> list[Node]:
        """The operators whose verdict can depend on these nodes."""
        ops = [self.graph.op(node) for node in nodes if node in self._entries]
        found: dict[Op, None] = {}
        for op in ops:
            for rule in self.verdict(op.node).rules:
                if rule.pattern and (pattern := self.judge.by_id[rule.id].pattern):
                    found.update(dict.fromkeys(pattern.around(op) or ()))
        before, after, inside = ops, ops, set(ops)
        for _ in range(_REACH):
            before = list(dict.fromkeys(one for op in before for one in op.producers if one not in inside))
            after = list(dict.fromkeys(one for op in after for one in op.consumers if one not in inside))
            # A hub keeps its verdict during the search; the finished graph is judged afresh.
            before, after = ([one for one in side if not one.is_hub] for side in (before, after))
            found.update(dict.fromkeys((*before, *after)))
        return [op.node for op in found]

    def _judge_again(self, nodes: Iterable[Node], effect: _Effect) -> None:
        graph = self.graph
        for node in nodes:
            if node not in effect.after:
                effect.before[node], effect.after[node] = self._entries.pop(node, None), None
                if node in graph.positions and is_judged(graph, node):
                    self._entries[node] = effect.after[node] = self._entry(node, self.judge(graph.op(node)))

    def _enter(self, entries: Mapping[Node, _Entry | None]) -> None:
        for node, entry in entries.items():
            if entry:
                self._entries[node] = entry
            else:
                self._entries.pop(node, None)

    def _entry(self, node: Node, verdict: Verdict) -> _Entry:
        op = self.graph.op(node)
        # An Identity that a rewrite leaves behind is bypassed as soon as the rewrite is accepted.
        if node.op == "Identity" and node.origin != node.name and not self.graph.type(node.inputs[0]).container:
            is_through = op.inputs[0].is_graph_input and op.output.name in self.graph.output_set
            if not is_through:
                return verdict, _ZERO
        return verdict, operator_score(op, verdict, self.costs)
