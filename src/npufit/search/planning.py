"""Chooses which cures to keep. Each is good by itself, but partitions depend on all of them together."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from npufit.graph import Graph, Node, Op
from npufit.graph.work import operations
from npufit.prediction.judge import Judge
from npufit.prediction.prediction import Prediction, predict, reordered
from npufit.rewrites.sample_values import SampleValues
from npufit.search.chains import Chain, Lessons
from npufit.search.ledger import Ledger
from npufit.search.objections import objection
from npufit.search.options import SearchOptions
from npufit.search.ordering import cpu_nodes_together
from npufit.search.search import Cure, Search

MAX_ROUNDS = 6
WORTH_A_PARTITION = 0.1  # as a share of the model's compute
_NODES_WORTH_ANOTHER_PASS = 1000  # a larger model gets one only on a sign that it will gain
_ADDS_A_PARTITION = "curing it would add a partition, since the operators around it stay on the CPU"


@dataclass
class Plan:
    graph: Graph
    prediction: Prediction
    cures: list[Cure] = field(default_factory=list)
    reasons: dict[str, dict[str, str]] = field(default_factory=dict)  # by node name, then by rewrite
    roots: dict[str, str] = field(default_factory=dict)  # see Cure.root
    is_reordered: bool = False
    is_provisional: bool = False  # cures were dropped or given up on, and some may work beside the others
    ruin: str = ""  # how an operator that the clean-ups take from the CPU loses its result on the NPU

    def root(self, node: Node) -> str:
        return self.roots.get(node.name, node.name)

    @cached_property
    def faults(self) -> int:
        return sum(verdict.is_faulty for verdict in self.prediction.verdicts.values())

    @cached_property
    def model_faults(self) -> int:
        """Those of the file as a whole, such as a version that the SDK cannot load."""
        return sum(rule.fails and rule.kind != "fallback" for rule in self.prediction.model_rules)

    @cached_property
    def measured_losses(self) -> int:
        rules = (rule for verdict in self.prediction.verdicts.values() for rule in verdict.rules)
        return sum(rule.kind == "accuracy" and rule.evidence == "measured" for rule in rules)

    @property
    def partitions(self) -> int:
        return max(1, len(self.prediction.partitions))

    @cached_property
    def on_cpu(self) -> list[Op]:
        return [self.graph.op(node) for node, verdict in self.prediction.verdicts.items() if verdict.placement == "cpu"]

    def is_worse_than(self, other: Plan) -> bool:
        if bool(self.ruin) != bool(other.ruin):
            return bool(self.ruin)
        if self.model_faults != other.model_faults:
            return self.model_faults > other.model_faults
        if self.faults != other.faults:
            return self.faults > other.faults
        if self.measured_losses != other.measured_losses:
            return self.measured_losses > other.measured_losses
        return self.partitions > other.partitions or (
            self.partitions == other.partitions and len(self.on_cpu) > len(other.on_cpu)
        )


class Planner:
    def __init__(self, graph: Graph, judge: Judge, options: SearchOptions, values: SampleValues | None) -> None:
        self.graph, self.judge, self.options, self.values = graph, judge, options, values
        self.baseline = Plan(graph, predict(graph, judge))
        self.work = sum(map(operations, graph.ops()))
        self._lessons = Lessons()
        self._not_worth_curing = self._on_cpu_in_any_case()

    def plan(self, left_alone: Mapping[str, str]) -> Plan:
        """`left_alone` names operators that must not be touched, each with the reason."""
        left_alone = {**self._not_worth_curing, **left_alone}
        plan = self._attempt(left_alone)
        is_small = len(plan.graph.nodes) <= _NODES_WORTH_ANOTHER_PASS
        if plan.on_cpu and (stranded := self._stranded(plan)):
            left_alone = {**dict.fromkeys(stranded, _ADDS_A_PARTITION), **left_alone}
            was_stuck = {op.name for op in plan.on_cpu} & plan.reasons.keys()
            plan = self._attempt(left_alone)
            plan.is_provisional = is_small or any(cure.root in was_stuck for cure in plan.cures)
        for narrower in (self._partly_cured, self._optional):
            if plan.partitions > self.baseline.partitions and (dropped := narrower(plan)):
                retried = self._attempt(held := {**dict.fromkeys(dropped, _ADDS_A_PARTITION), **left_alone})
                if retried.faults <= plan.faults and retried.partitions < plan.partitions:
                    plan, left_alone = replace(retried, is_provisional=True), held
        if plan.is_worse_than(self.baseline) and not self.options.forced:
            reasons = {cure.node.name: {"": "the model as a whole would get worse"} for cure in plan.cures}
            return self._ordered(Plan(self.graph, self.baseline.prediction, reasons=plan.reasons | reasons))
        plan.is_provisional |= is_small and bool(plan.on_cpu) and self._lessons.has_given_up
        return plan

    def _on_cpu_in_any_case(self) -> dict[str, str]:
        """Where a finding about the model keeps all of it on the CPU, a cure for placement only adds work there."""
        holding = [rule for rule in self.baseline.prediction.model_rules if rule.placement == "cpu" and rule.fails]
        wants_codes = all(rule.when.get("model.quantized") is False for rule in holding)
        will_have_codes = self.judge.target.precision in ("int8", "int16")
        if not holding or self.options.use or (wants_codes and will_have_codes):
            return {}
        way_out = "; --precision int8 rewrites it for a quantiser of your own" if wants_codes else ""
        reason = f"the whole model stays on the CPU in any case ({holding[0].id}){way_out}"
        verdicts = self.baseline.prediction.verdicts
        return {node.name: reason for node, verdict in verdicts.items() if not verdict.on_cpu().is_faulty}

    def _attempt(self, left_alone: Mapping[str, str]) -> Plan:
        graph = self.graph.copy()
        search = Search(Ledger(graph, self.judge), self.options, self.values, self._lessons)
        cures: list[Cure] = []
        added_work = 0

        def veto(op: Op, chain: Chain) -> str | None:
            return objection(op, search.ledger.verdict(op.node), chain, self.options, self.work, added_work)

        forced = self.options.forced
        for _ in range(MAX_ROUNDS):
            done = len(cures)
            for name in [op.name for op in graph.ops()]:
                node = graph.node(name)
                if node is None or search.roots.get(name, name) in left_alone or name in self.options.keep:
                    continue
                if (name in forced or search.is_troubled(node)) and (
                    cure := search.cure(graph.op(node), veto, forced.pop(name, None))
                ):
                    cures.append(cure)
                    added_work += cure.chain.change.work
            if len(cures) == done:
                break
        reasons = {node.name: why for node, why in search.reasons.items()}
        reasons |= {name: {"": why} for name, why in left_alone.items()}
        reasons |= {name: {"": "--keep holds it"} for name in self.options.keep}
        prediction = predict(graph, self.judge) if cures else self.baseline.prediction
        return self._ordered(Plan(graph, prediction, cures, reasons, search.roots))

    def _ordered(self, plan: Plan) -> Plan:
        if plan.partitions == 1 or self.judge.target.partitioning.method != "consecutive":
            return plan
        verdicts = plan.prediction.verdicts
        refused = {op.node for op in plan.on_cpu if all(rule.scope != "partition" for rule in verdicts[op.node].rules)}
        graph = reordered(plan.graph, self.judge, cpu_nodes_together(plan.graph, refused))
        ordered = replace(plan, graph=graph, prediction=predict(graph, self.judge), is_reordered=True)
        return ordered if plan.is_worse_than(ordered) else plan

    def _optional(self, plan: Plan) -> set[str]:
        """The operators that were rewritten for placement alone."""
        needed = {cure.root for cure in plan.cures if cure.chain.change.faults < 0} | {*self.options.forced}
        return {cure.root for cure in plan.cures} - needed

    def _stranded(self, plan: Plan) -> set[str]:
        """Cures that only make a small partition of their own between operators on the CPU."""
        # An operator that was only beyond the limit on partitions would make its partition with or without the cure.
        over_limit = self.judge.target.partitioning.over_limit_rule
        verdicts = self.baseline.prediction.verdicts
        was_on_cpu = {
            op.name for op in self.baseline.on_cpu if all(rule.id != over_limit for rule in verdicts[op.node].rules)
        }
        groups = sorted(
            plan.prediction.groups, key=lambda group: -sum(operations(plan.graph.op(node)) for node in group)
        )
        stranded: set[str] = set()
        for group in groups[1:]:
            work = sum(operations(plan.graph.op(node)) for node in group)
            is_affordable = work >= WORTH_A_PARTITION * self.work and plan.partitions <= self.baseline.partitions
            if not is_affordable and was_on_cpu.issuperset(map(plan.root, group)):
                stranded.update(map(plan.root, group))
        return stranded & self._optional(plan)

    def _partly_cured(self, plan: Plan) -> set[str]:
        """Cures within a connected run of CPU operators of which some stay on the CPU."""
        was_on_cpu = set(self.baseline.on_cpu)
        stuck = {plan.root(op.node) for op in plan.on_cpu}
        reached = [op for op in self.baseline.on_cpu if op.name in stuck]
        seen = set(reached)
        for op in reached:
            fresh = [one for one in (*op.producers, *op.consumers) if one in was_on_cpu and one not in seen]
            seen.update(fresh)
            reached += fresh
        return {op.name for op in seen} & self._optional(plan)
