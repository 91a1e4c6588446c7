"""`fix` from start to end: clean up, search, check the whole, report."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from npufit.check.judge import Judge
from npufit.check.summary import check
from npufit.errors import InputError
from npufit.fix.advice import advise
from npufit.fix.equivalence import Comparison
from npufit.fix.options import FixOptions
from npufit.fix.planning import Plan, Planner
from npufit.fix.preparation import prepare
from npufit.fix.result import AppliedRewrite, Equivalence, FixResult, LeftOver
from npufit.fix.search import NEEDS_INPUTS, Cure
from npufit.graph import Graph
from npufit.graph.features.precision import float_constant
from npufit.graph.work import operations
from npufit.numerics.reference import Feeds
from npufit.rewrites.calibration import Calibration
from npufit.rewrites.cleanup import convert_opset, make_static
from npufit.rewrites.registry import Declined, Grade, all_rewrites, rewrites_for
from npufit.rewrites.wiring import Style
from npufit.targets.target import Target

# An importer may know a spelt-out norm only while ReduceMean has its axes as an attribute.
_LAST_WITH_AXES_ATTRIBUTE = 17
_NORM_TYPES = (
    "LayerNormalization",
    "InstanceNormalization",
    "LpNormalization",
    "ReduceMean",
    "ReduceL2",
    "Sqrt",
    "Pow",
)


def fix(
    graph: Graph, target: Target, options: FixOptions | None = None, samples: Sequence[Feeds] = ()
) -> tuple[Graph, FixResult]:
    """The best equivalent graph that was found, and the account of it. `graph` is left as it is."""
    options = options or FixOptions()
    options.validate(graph)
    judge = Judge(target, graph)
    compare = Comparison(graph, samples)
    cleaned, cleanups = prepare(graph, judge, options)
    style = replace(Style.of(judge.target.scheme), calibration=Calibration(samples) if samples else None)
    plan, equivalence = _checked_plan(graph, cleaned, judge, options, compare, style)
    if cleaned.opset > _LAST_WITH_AXES_ATTRIBUTE and any(op.type in _NORM_TYPES for op in plan.on_cpu):
        with suppress(Declined):
            older = convert_opset(cleaned, _LAST_WITH_AXES_ATTRIBUTE)
            other = _checked_plan(graph, older, judge, options, compare, style)
            if other[1].status != "differs" and plan.is_worse_than(other[0]):
                plan, equivalence = other
                cleanups.append(f"moved on to opset {older.opset}, at which the importer recognises a layer norm")
    if equivalence.status == "differs":
        # The clean-ups are to blame. Moving between opsets is the one that can change a meaning.
        cleaned, cleanups = make_static(graph)
        plan, equivalence = _checked_plan(graph, cleaned, judge, options, compare, style)
    if equivalence.status == "differs":
        raise InputError(f"Folding this model's constants changes it, so nothing was written. {equivalence.detail}")
    for node, rewrite in options.forced.items():
        if not any(cure.node.name == node for cure in plan.cures):
            reason = next(iter(plan.reasons.get(node, {}).values()), "that node computes nothing at run time")
            raise InputError(f"{rewrite} cannot be used on {node!r}: {reason}. Choose another rewrite.")
    if plan.is_reordered:
        cleanups.append("reordered the nodes, so that those on the CPU break fewer partitions")
    return plan.graph, FixResult(
        before=check(graph, judge.target),
        after=check(plan.graph, judge.target),
        rewrites=[_applied(cure) for cure in plan.cures],
        cleanups=cleanups,
        left=_left_over(plan),
        equivalence=equivalence,
        operations_before=sum(map(operations, graph.ops())),
        operations_after=sum(map(operations, plan.graph.ops())),
        advice=advise(plan.graph, judge, plan.prediction),
    )


def _checked_plan(
    original: Graph, cleaned: Graph, judge: Judge, options: FixOptions, compare: Comparison, style: Style
) -> tuple[Plan, Equivalence]:
    planner = Planner(cleaned, judge, options, style)
    dropped: dict[str, str] = {}
    while True:
        plan = planner.plan(dropped)
        if set(plan.graph.nodes) == set(original.nodes):
            return plan, Equivalence("identical", "No node changed.", 0.0)
        equivalence = compare(plan.graph)
        noisy = [cure for cure in plan.cures if cure.chain.grade is Grade.NOISE]
        if equivalence.status == "differs":
            noisy += [cure for cure in plan.cures if cure not in noisy and _rounds_a_constant(cure)]
        if noisy and style.calibration is None:
            dropped |= dict.fromkeys((cure.node.origin for cure in noisy), NEEDS_INPUTS)
            continue
        if noisy and equivalence.largest_difference not in (None, float("inf")):
            equivalence = compare.noise(plan.graph)
            if not any(loss.is_lost for loss in equivalence.loss):
                return plan, equivalence
            noisy.sort(key=lambda cure: cure.agreement.largest_error)
            worse_half = (cure.node.origin for cure in noisy[len(noisy) // 2 :])
            dropped |= dict.fromkeys(worse_half, "its quantisation noise drowned an output of the model")
            continue
        if equivalence.status != "differs" or not plan.cures:
            return plan, equivalence
        if (of_cleanups := compare(cleaned)).status == "differs":
            return plan, of_cleanups
        failures = compare.wrong_cures(cleaned, plan.graph, plan.cures)
        inexact = [cure for cure in plan.cures if cure.chain.grade is not Grade.EXACT]
        if not failures and inexact and equivalence.largest_difference != float("inf"):
            why = "Each rewrite keeps its grade on that data; the layers after it magnify the difference."
            return plan, Equivalence("amplified", f"{equivalence.detail} {why}", equivalence.largest_difference)
        suspects = (cure.node.origin for cure in inexact or plan.cures)
        dropped |= failures or dict.fromkeys(suspects, "the whole model's outputs changed with it")


def _rounds_a_constant(cure: Cure) -> bool:
    """That stays within a step where it is done, but it changes the model's weights, and the error adds up."""
    return cure.agreement.largest_error > 0 and any(op.is_quantized and float_constant(op) for op in cure.before.ops())


def _applied(cure: Cure) -> AppliedRewrite:
    chain = cure.chain
    return AppliedRewrite(
        rewrite=chain.first.rewrite.id,
        node=cure.node.origin,
        op=cure.node.op,
        grade=chain.grade.value,
        chain=list(dict.fromkeys(rewrite.id for rewrite in chain.rewrites)),
        cured=list(cure.cured),
        replaced=[op.name for op in chain.first.covered],
        added=list(cure.added),
        added_operations=chain.change.work,
        largest_error=cure.agreement.largest_error,
        error_in_steps=cure.agreement.in_steps,
    )


def _left_over(plan: Plan) -> list[LeftOver]:
    left = []
    for node, verdict in plan.prediction.verdicts.items():
        if verdict.fails:
            reasons = plan.reasons.get(node.name) or plan.reasons.get(node.origin) or {}
            # A rewrite for every operator says something only when an option would let it help.
            general = {one.id for one in all_rewrites().values() if not one.ops}
            reasons = {
                name: why for name, why in reasons.items() if name not in general or "--" in why or "check" in why
            }
            if any(rule.scope == "partition" for rule in verdict.rules):
                reasons = {"": "the toolchain accepts it, but not the partition that it is in"}
            elif not reasons and not any(rewrite.ops for rewrite in rewrites_for(plan.graph.op(node).type)):
                reasons = {"": f"no rewrite is known for {node.op}"}
            left.append(LeftOver(node.name, node.op, [rule.id for rule in verdict.rules if rule.fails], reasons))
    return left
