"""What "better" means: no faults, then accuracy, then a whole model, then a low cost.

One `Score` describes an operator, a model, or the change that a chain of rewrites makes.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from npufit.graph import Graph, Op
from npufit.graph.work import ORDINARY_GROUPS, operations
from npufit.prediction.judge import Judge
from npufit.prediction.prediction import Prediction
from npufit.prediction.verdict import Verdict

# In multiply-accumulates: starting a layer at all, and moving one element through memory.
_COST_OF_A_NODE, _COST_OF_AN_ELEMENT = 20_000, 4
_SLOW_FACTOR = 8
# A cure may write this many more values, or this many for each value or each operation that it takes from the CPU.
_FREE_WRITES, _WRITES_A_VALUE, _WRITES_AN_OPERATION = 2**23, 8, 3
WORTH_A_PARTITION = 0.1  # as a share of the model's compute


class Score(NamedTuple):
    """Scores compare as tuples, and lower is better."""

    # What is predicted.
    model_faults: int = 0  # of the file as a whole, such as a version that the SDK cannot load
    faults: int = 0  # wrong results and crashes
    measured_losses: int = 0  # of accuracy
    partitions: int = 0  # only a model has any
    off_npu: int = 0
    # What is only feared.
    suspected_faults: int = 0
    suspected_fallbacks: int = 0
    losses: int = 0  # of accuracy, measured or not
    # What it costs, and the amounts that limits are set on.
    cost: int = 0
    work: int = 0
    operators: int = 0
    elements: int = 0  # written to memory

    @classmethod
    def total(cls, scores: Iterable[Score]) -> Score:
        return cls(*map(sum, zip(*scores)))

    def plus(self, other: Score) -> Score:
        return Score(*[mine + theirs for mine, theirs in zip(self, other)])

    def minus(self, other: Score) -> Score:
        return Score(*[mine - theirs for mine, theirs in zip(self, other)])

    @property
    def predicted(self) -> tuple[int, ...]:
        """The leading part, which `fix` never makes worse."""
        return self[:_PREDICTED]

    @property
    def findings(self) -> tuple[int, ...]:
        """All but the cost, which is never by itself a reason to rewrite."""
        return self[:_FINDINGS]

    @property
    def is_gain(self) -> bool:
        """Of a change. Only the cure of a fault may give the CPU more operators, or bring a suspected fault."""
        has_side_effects = self.off_npu > 0 or self.suspected_faults > 0
        return self.findings < Score().findings and (self.faults < 0 or not has_side_effects)


_PREDICTED, _FINDINGS = Score._fields.index("suspected_faults"), Score._fields.index("cost")


def operator_score(op: Op, verdict: Verdict, judge: Judge) -> Score:
    """An operator that no rule places counts as off the NPU, so that no cure leads to one."""
    findings = verdict.findings
    known = {rule.kind for rule in findings if rule.evidence != "inferred"}
    suspected = {rule.kind for rule in findings if rule.evidence == "inferred"}
    is_unplaced = verdict.placement == "unknown" and bool(judge.target.family_name) and "fallback" not in suspected
    work = 0 if verdict.placement == "folded" or op.graph.is_constant(op.node) else operations(op)
    return Score(
        faults="wrong-result" in known or "crash" in known,
        measured_losses=any(rule.kind == "accuracy" and rule.evidence == "measured" for rule in findings),
        off_npu=verdict.placement == "cpu" or is_unplaced,
        suspected_faults="wrong-result" in suspected or "crash" in suspected,
        suspected_fallbacks="fallback" in suspected and verdict.placement != "cpu",
        losses="accuracy" in known,
        cost=_cost(op, work, is_slow=verdict.placement in ("hybrid", "gpu") or "slow" in known),
        work=work,
        operators=1,
        elements=work and (op.output.type.size or 0),
    )


def model_score(graph: Graph, prediction: Prediction, judge: Judge) -> Score:
    """Here only the operators that are predicted on the CPU count as off the NPU, as in the report."""
    verdicts = prediction.verdicts
    total = Score.total(operator_score(graph.op(node), verdict, judge) for node, verdict in verdicts.items())
    return total._replace(
        model_faults=sum(rule.fails and rule.kind != "fallback" for rule in prediction.model_rules),
        partitions=max(1, len(prediction.partitions)),
        off_npu=sum(verdict.placement == "cpu" for verdict in verdicts.values()),
    )


def _cost(op: Op, work: int, *, is_slow: bool) -> int:
    """The time that an operator takes, in multiply-accumulates. It is the same on every chip."""
    moved = (op.output, *(tensor for tensor in op.inputs if tensor.is_constant and op.type != "Gather"))
    traffic = work and _COST_OF_AN_ELEMENT * sum(tensor.type.size or 0 for tensor in moved)
    # A matrix unit takes a Conv's groups one by one. Beyond what networks have, each counts as a layer.
    layers = 1 + max(0, op.attrs["group"] - ORDINARY_GROUPS) if work and op.type == "Conv" else 1
    return (work + traffic + layers * _COST_OF_A_NODE) * (_SLOW_FACTOR if is_slow else 1)


def is_slower_than_the_cpu(replaced: Score, change: Score) -> bool:
    """Whether a change writes so many more values that the NPU would lose to the CPU that it spares."""
    return change.elements > max(
        _FREE_WRITES, _WRITES_A_VALUE * replaced.elements, _WRITES_AN_OPERATION * replaced.work
    )
