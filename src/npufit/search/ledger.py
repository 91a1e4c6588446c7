"""What each operator costs on the target, kept up to date while patches come and go."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from npufit.graph import Graph, Node, Op, Patch
from npufit.graph.work import operations
from npufit.prediction.judge import Judge, Verdict
from npufit.prediction.prediction import is_judged, own_verdicts

# In multiply-accumulates: starting a layer at all, and moving one element through memory.
_PRICE_OF_A_NODE = 20_000
_PRICE_OF_AN_ELEMENT = 4
_SLOW_FACTOR = 8
_REACH = 2  # how many operators away a rule can look, patterns aside


class Cost(NamedTuple):
    """Worst first, so that costs compare as tuples."""

    faults: int = 0  # wrong results and crashes
    dangers: int = 0  # suspected ones
    off_npu: int = 0  # on the CPU, or placed by no rule at all
    doubts: int = 0  # suspected fallbacks
    losses: int = 0  # of accuracy
    price: int = 0
    work: int = 0
    operators: int = 0
    elements: int = 0  # written to memory

    @classmethod
    def total(cls, costs: Iterable[Cost]) -> Cost:
        return cls(*map(sum, zip(*costs)))

    def plus(self, other: Cost, sign: int = 1) -> Cost:
        return Cost(*[mine + sign * theirs for mine, theirs in zip(self, other)])

    @property
    def harm(self) -> tuple[int, ...]:
        return self.faults, self.dangers, self.off_npu, self.doubts, self.losses


NOTHING = Cost()


@dataclass(frozen=True)
class Entry:
    """One applied patch, with all that is needed to take it back."""

    undo: Patch
    change: Cost
    replaced: dict[Node, tuple[Verdict, Cost] | None]


class Ledger:
    def __init__(self, graph: Graph, judge: Judge) -> None:
        self.graph, self.judge = graph, judge
        self.effort = 0  # nodes tried so far: a measure of time that is the same on every machine
        self._accounts = {node: self._assess(node, verdict) for node, verdict in own_verdicts(graph, judge)}

    def cost(self, node: Node) -> Cost:
        account = self._accounts.get(node)
        return account[1] if account else NOTHING

    def verdict(self, node: Node) -> Verdict:
        return self._accounts[node][0]

    def apply(self, patch: Patch) -> Entry:
        self.effort += len(patch.added)
        affected = self.around(patch.removed)
        undo = self.graph.apply(patch)
        replaced: dict[Node, tuple[Verdict, Cost] | None] = {}

        def reassess(nodes: Iterable[Node]) -> None:
            for node in nodes:
                if node not in replaced:
                    replaced[node] = self._accounts.pop(node, None)
                    if node in self.graph.positions and is_judged(self.graph, node):
                        self._accounts[node] = self._assess(node, self.judge(self.graph.op(node)))

        reassess((*undo.added, *undo.removed, *affected))
        reassess(self.around(undo.removed))
        change = NOTHING
        for node, account in replaced.items():
            before, after = account[1] if account else NOTHING, self.cost(node)
            if before != after:
                change = change.plus(after).plus(before, -1)
        return Entry(undo, change, replaced)

    def revert(self, entries: list[Entry]) -> None:
        while entries:
            entry = entries.pop()
            self.graph.apply(entry.undo)
            for node, account in entry.replaced.items():
                if account:
                    self._accounts[node] = account
                else:
                    self._accounts.pop(node, None)

    def around(self, nodes: Iterable[Node]) -> list[Node]:
        """The operators whose verdict can depend on these nodes."""
        ops = [self.graph.op(node) for node in nodes if node in self._accounts]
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

    def _assess(self, node: Node, verdict: Verdict) -> tuple[Verdict, Cost]:
        op = self.graph.op(node)
        # An Identity that a rewrite leaves behind is bypassed as soon as the rewrite is accepted.
        if node.op == "Identity" and node.origin != node.name and not self.graph.type(node.inputs[0]).container:
            is_through = op.inputs[0].is_graph_input and op.output.name in self.graph.output_set
            if not is_through:
                return verdict, NOTHING
        known = [rule.kind for rule in verdict.findings if rule.evidence != "inferred"]
        suspected = [rule.kind for rule in verdict.findings if rule.evidence == "inferred"]
        has_rules = bool(self.judge.target.family_name)
        is_blind = verdict.placement == "unknown" and has_rules and "fallback" not in suspected
        work = 0 if verdict.placement == "folded" or self.graph.is_constant(node) else operations(op)
        moved = (op.output, *(tensor for tensor in op.inputs if tensor.is_constant and op.type != "Gather"))
        price = work and work + _PRICE_OF_AN_ELEMENT * sum(tensor.type.size or 0 for tensor in moved)
        is_slow = verdict.placement in ("hybrid", "gpu") or "slow" in known
        return verdict, Cost(
            faults="wrong-result" in known or "crash" in known,
            dangers="wrong-result" in suspected or "crash" in suspected,
            off_npu=verdict.placement == "cpu" or is_blind,
            doubts="fallback" in suspected and verdict.placement != "cpu",
            losses="accuracy" in known,
            price=(price + _PRICE_OF_A_NODE) * (_SLOW_FACTOR if is_slow else 1),
            work=work,
            operators=1,
            elements=work and (op.output.type.size or 0),
        )
