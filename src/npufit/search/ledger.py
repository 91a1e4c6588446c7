"""The verdict and the score of each operator, kept up to date while patches are applied and undone."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from npufit.estimation import Costs
from npufit.graph import Graph, Node, Op, Patch
from npufit.prediction.judge import Judge
from npufit.prediction.prediction import is_judged, own_verdicts
from npufit.prediction.verdict import Verdict
from npufit.search.objective import Score, margin, nanoseconds, operator_score

_REACH = 2  # how many operators away a rule can look, patterns aside
_ZERO = Score()
_Entry = tuple[Verdict, Score]


class Ledger:
    def __init__(self, graph: Graph, judge: Judge) -> None:
        self.graph, self.judge, self.costs = graph, judge, Costs(judge.target)
        self.change = _ZERO  # that all the applied patches make
        self._entries = {node: self._entry(node, verdict) for node, verdict in own_verdicts(graph, judge)}
        ns = sum(score.ns for _, score in self._entries.values()) + nanoseconds(self.costs.partition_ms)
        self.margin = margin(ns, self.costs)  # of the model before any patch
        self._undoing: list[tuple[Patch, Score, dict[Node, _Entry | None]]] = []

    def score(self, node: Node) -> Score:
        entry = self._entries.get(node)
        return entry[1] if entry else _ZERO

    def verdict(self, node: Node) -> Verdict:
        return self._entries[node][0]

    @property
    def patch_count(self) -> int:
        return len(self._undoing)

    def apply(self, patch: Patch) -> tuple[Node, ...]:
        """Applies a patch, judges the operators around it again, and returns the new nodes."""
        affected = self.around(patch.removed)
        undo = self.graph.apply(patch)
        replaced: dict[Node, _Entry | None] = {}
        self._undoing.append((undo, self.change, replaced))

        def judge_again(nodes: Iterable[Node]) -> None:
            for node in nodes:
                if node in replaced:
                    continue
                before, replaced[node] = self.score(node), self._entries.pop(node, None)
                if node in self.graph.positions and is_judged(self.graph, node):
                    self._entries[node] = self._entry(node, self.judge(self.graph.op(node)))
                if (after := self.score(node)) != before:
                    self.change = self.change.plus(after).minus(before)

        judge_again((*undo.added, *undo.removed, *affected))
        judge_again(self.around(undo.removed))
        return undo.removed

    def undo_to(self, patch_count: int) -> None:
        while len(self._undoing) > patch_count:
            undo, self.change, replaced = self._undoing.pop()
            self.graph.apply(undo)
            for node, entry in replaced.items():
                if entry:
                    self._entries[node] = entry
                else:
                    self._entries.pop(node, None)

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

    def _entry(self, node: Node, verdict: Verdict) -> _Entry:
        op = self.graph.op(node)
        # An Identity that a rewrite leaves behind is bypassed as soon as the rewrite is accepted.
        if node.op == "Identity" and node.origin != node.name and not self.graph.type(node.inputs[0]).container:
            is_through = op.inputs[0].is_graph_input and op.output.name in self.graph.output_set
            if not is_through:
                return verdict, _ZERO
        return verdict, operator_score(op, verdict, self.costs)
