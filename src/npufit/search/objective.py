"""What "better" means: no faults, then accuracy, then fitting in memory, then the estimated time.

Where the times are too close to call, whole wins. One `Score` describes an operator, a model, or a change to either.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from operator import add, sub
from typing import NamedTuple, TypeVar

from npufit.estimation import Costs, Estimate
from npufit.estimation.result import too_close_ms
from npufit.graph import Graph, Op
from npufit.graph.work import operations
from npufit.prediction.judge import Judge
from npufit.prediction.prediction import Prediction
from npufit.prediction.verdict import Verdict
from npufit.rewrites.reasons import Declined, Reason
from npufit.rules.schema import Rule

T = TypeVar("T")
NS_A_MS = 10**6
_SHORTEST_IN_PARTITIONS = 2


class Score(NamedTuple):
    """Lower is better in each field. Times are whole nanoseconds, so that changes add up and cancel exactly."""

    # What is predicted. As a tuple this is the order of --whole; `best_of` puts the time ahead of the partitions.
    model_faults: int = 0  # of the file as a whole, such as a version that the SDK cannot load
    faults: int = 0  # wrong results and crashes
    measured_losses: int = 0  # of accuracy
    too_large: int = 0  # whether a model does not fit in memory
    partitions: int = 0  # only a model has any
    off_npu: int = 0
    # What is only feared.
    suspected_faults: int = 0
    suspected_fallbacks: int = 0
    losses: int = 0  # of accuracy, measured or not
    # What it costs.
    ns: int = 0
    least_ns: int = 0  # should a cure bring it onto the NPU
    work: int = 0
    operators: int = 0

    @classmethod
    def total(cls, scores: Iterable[Score]) -> Score:
        return cls(*map(sum, zip(*scores)))

    def plus(self, other: Score) -> Score:
        return Score._make(map(add, self, other))

    def minus(self, other: Score) -> Score:
        return Score._make(map(sub, self, other))

    @property
    def soundness(self) -> tuple[int, ...]:
        """The leading part, for which any time is worth spending."""
        return self[:_SOUNDNESS]

    @property
    def predicted(self) -> tuple[int, ...]:
        return self[:_PREDICTED]

    @property
    def findings(self) -> tuple[int, ...]:
        return self[:_FINDINGS]

    @property
    def is_gain(self) -> bool:
        """Of a change. Only the cure of a fault may give the CPU more operators, or bring a suspected fault."""
        has_side_effects = self.off_npu > 0 or self.suspected_faults > 0
        return self.findings < Score().findings and (self.faults < 0 or not has_side_effects)

    @property
    def mends(self) -> bool:
        """Whether a change makes the results right or more accurate, which no time is held against."""
        return min(self.faults, self.losses, self.suspected_faults) < 0


_SOUNDNESS, _PREDICTED, _FINDINGS = map(Score._fields.index, ("partitions", "suspected_faults", "ns"))


def nanoseconds(ms: float) -> int:
    return round(ms * NS_A_MS)


def margin(ns: int, costs: Costs) -> int:
    """By how much a model that takes this long may become slower, and still be too close to call."""
    # Below that the time is the runtime's own overhead, which the estimate hardly knows.
    shortest = nanoseconds(_SHORTEST_IN_PARTITIONS * costs.partition_ms)
    return max(nanoseconds(too_close_ms(ns / NS_A_MS)), shortest - ns)


def best_of(candidates: Iterable[T], score: Callable[[T], Score], costs: Costs, *, whole: bool) -> T:
    """The one objective. With `whole`, the time decides only between equally whole models. The first wins a tie."""
    scored = [(score(one), one) for one in candidates]
    soundest = min(one.soundness for one, _ in scored)
    scored = [pair for pair in scored if pair[0].soundness == soundest]
    fastest = min((one for one, _ in scored), key=lambda one: one.ns)

    def is_affordable(one: Score) -> bool:
        return whole or one.ns <= fastest.ns + margin(fastest.ns, costs) or one.minus(fastest).mends

    return min((pair for pair in scored if is_affordable(pair[0])), key=lambda pair: pair[0])[1]


def fallback_overhead(ops: Collection[Op], costs: Costs) -> int:
    """The most that these operators can cost on the CPU beyond their own time: all boundaries, and a partition."""
    inside = {tensor.root for op in ops for tensor in op.outputs}
    entering = {one.root: one for op in ops for one in op.variables if one.root not in inside}
    leaving = (one for op in ops for one in op.outputs if any(reader not in ops for reader in one.consumers))
    return nanoseconds(sum(map(costs.boundary_ms, (*entering.values(), *leaving))) + costs.partition_ms)


def too_slow(cure_ns: float, fallback_ns: float, what: str = "it", *, adds_a_partition: bool = False) -> Declined:
    cure, fallback = cure_ns / NS_A_MS, fallback_ns / NS_A_MS
    times = f"take about {cure:,.{_decimals(cure)}f} ms, against {fallback:,.{_decimals(fallback)}f} ms as it is"
    words = f"add a partition and {times}" if adds_a_partition else f"{times}; --whole allows a slower cure"
    return Declined(f"cured, {what} would {words}", Reason.SLOWER, (cure, fallback))


def _decimals(ms: float) -> int:
    return 0 if ms >= 100 else 1 if ms >= 10 else 2 if ms >= 0.1 else 3


def operator_score(op: Op, verdict: Verdict, costs: Costs, *, is_priced: bool = True) -> Score:
    """An operator that no rule places counts as off the NPU, so that no cure leads to one."""
    findings, placement = verdict.findings, verdict.placement
    known = {rule.kind for rule in findings if rule.evidence != "inferred"}
    suspected = {rule.kind for rule in findings if rule.evidence == "inferred"}
    is_unplaced = placement == "unknown" and bool(costs.target.family_name) and "fallback" not in suspected
    is_free = not is_priced or placement == "folded" or op.graph.is_constant(op.node)
    ns = 0 if is_free else nanoseconds(costs.operator_ms(op, placement))
    return Score(
        faults="wrong-result" in known or "crash" in known,
        measured_losses=any(rule.kind == "accuracy" and rule.evidence == "measured" for rule in findings),
        off_npu=placement == "cpu" or is_unplaced,
        suspected_faults="wrong-result" in suspected or "crash" in suspected,
        suspected_fallbacks="fallback" in suspected and placement != "cpu",
        losses="accuracy" in known,
        ns=ns,
        least_ns=min(ns, nanoseconds(costs.operator_ms(op, "npu"))) if ns and placement == "cpu" else ns,
        work=0 if is_free else operations(op),
        operators=1,
    )


def holding_rules(prediction: Prediction, judge: Judge) -> list[Rule]:
    """The findings that keep the whole model on the CPU, unless a quantiser that is still to come lifts them."""
    holding = [rule for rule in prediction.model_rules if rule.placement == "cpu" and rule.fails]
    return [] if wants_integers(holding) and judge.target.precision in ("int8", "int16") else holding


def wants_integers(rules: Iterable[Rule]) -> bool:
    return all(rule.when.get("model.quantized") is False for rule in rules)


def model_score(graph: Graph, prediction: Prediction, estimate: Estimate, judge: Judge) -> Score:
    """Here only the operators that are predicted on the CPU count as off the NPU, as in the report."""
    verdicts, costs, is_held = prediction.verdicts, Costs(judge.target), bool(holding_rules(prediction, judge))
    is_guess = estimate.ms is None  # as where shapes are not known
    total = Score.total(
        operator_score(graph.op(node), one, costs, is_priced=is_guess) for node, one in verdicts.items()
    )
    guess = total.ns + nanoseconds(estimate.spill_ms + sum(one.ms for one in estimate.overheads))
    # Whoever names an NPU means to start it, so the first partition is not held against a cure.
    start = 0 if prediction.partitions and not is_held else nanoseconds(costs.partition_ms)
    return total._replace(
        model_faults=sum(rule.fails and rule.kind != "fallback" for rule in prediction.model_rules),
        too_large=estimate.fits is False,
        partitions=max(1, len(prediction.partitions)),
        off_npu=sum(verdict.placement == "cpu" for verdict in verdicts.values()),
        ns=(guess if estimate.ms is None else nanoseconds(estimate.ms)) + start,
    )
