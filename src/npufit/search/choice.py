"""Searches from the likeliest start, and from the others where that leaves something wrong. Keeps the best outcome."""

from dataclasses import dataclass, replace

from npufit.errors import InputError
from npufit.graph import Graph
from npufit.graph.work import operations
from npufit.prediction.judge import Judge
from npufit.prediction.prediction import as_imported, predict
from npufit.rewrites.sample_values import SampleValues
from npufit.search.acceptance import UNCHANGED, accepted_plan
from npufit.search.equivalence import Comparison
from npufit.search.options import SearchOptions
from npufit.search.planning import WORTH_A_PARTITION, Plan, Planner
from npufit.search.preparation import Start, at_opset_of_norm_patterns, prepare, untouched
from npufit.search.result import Equivalence

_MAX_FURTHER_PASSES = 3


@dataclass(frozen=True)
class Outcome:
    cleanups: tuple[str, ...]
    plan: Plan
    equivalence: Equivalence

    @property
    def differs(self) -> bool:
        return self.equivalence.status == "differs"

    def gives_way_to(self, other: "Outcome") -> bool:
        return not other.differs and (self.differs or self.plan.is_worse_than(other.plan))


def best_outcome(
    graph: Graph, judge: Judge, options: SearchOptions, values: SampleValues | None, compare: Comparison
) -> Outcome:
    """Goes on from its own result where a second run of `fix` might find more to do."""
    outcome = _one_pass(graph, judge, options, values, compare)
    # Those two options speak of the user's own model.
    is_repeatable = not options.forced and options.max_added_compute is None
    for _ in range(_MAX_FURTHER_PASSES if is_repeatable else 0):
        plan = outcome.plan
        if not plan.is_provisional or not plan.cures:
            break
        further = _one_pass(plan.graph, judge, options, values, compare.starting_from(plan.graph))
        if not further.plan.cures:
            break
        equivalence = outcome.equivalence if further.equivalence.status == "identical" else compare(further.plan.graph)
        if equivalence.status == "differs":
            break
        cures, is_reordered = plan.cures + further.plan.cures, plan.is_reordered or further.plan.is_reordered
        joined = replace(further.plan, cures=cures, is_reordered=is_reordered)
        outcome = Outcome(tuple(dict.fromkeys(outcome.cleanups + further.cleanups)), joined, equivalence)
    return outcome


def _one_pass(
    graph: Graph, judge: Judge, options: SearchOptions, values: SampleValues | None, compare: Comparison
) -> Outcome:
    def searched(start: Start) -> Outcome:
        return Outcome(start.cleanups, *accepted_plan(graph, Planner(start.graph, judge, options, values), compare))

    modest, suited = prepare(graph, judge, options)
    seen = as_imported(graph, judge).graph
    best, original = searched(suited), Plan(seen, predict(seen, judge))
    if (older := at_opset_of_norm_patterns(suited, best.plan.on_cpu)) and best.gives_way_to(other := searched(older)):
        best = other
    does_harm = best.differs or best.plan.is_worse_than(original)
    if does_harm and modest.graph is not suited.graph and best.gives_way_to(other := searched(modest)):
        lacks_data = best.plan.measured_losses > other.plan.measured_losses and values is None
        why = "kept the opset and the code types, since moving them does harm" + " without --inputs" * lacks_data
        best = replace(other, cleanups=(*other.cleanups, why))
    if best.differs:
        detail = best.equivalence.detail
        raise InputError(f"Folding this model's constants changes it, so nothing was written. {detail}")
    is_worse = best.plan.is_worse_than(original) and (best.plan.ruin or not _is_worth_it(best.plan, original))
    if is_worse and not options.forced:
        start = untouched(graph)
        reasons = {node.name: {"": best.plan.ruin or "the model as a whole would get worse"} for node in graph.nodes}
        return Outcome(start.cleanups, Plan(start.graph, predict(start.graph, judge), reasons=reasons), UNCHANGED)
    return best


def _is_worth_it(plan: Plan, original: Plan) -> bool:
    """Clean-ups may cost partitions if they mend the model as a whole, or give the NPU much of the CPU's work."""
    before, after = (sum(rule.fails for rule in one.prediction.model_rules) for one in (original, plan))
    spared = sum(map(operations, original.on_cpu)) - sum(map(operations, plan.on_cpu))
    return after < before or spared > WORTH_A_PARTITION * sum(map(operations, original.graph.ops()))
