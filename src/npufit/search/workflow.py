"""`fix` from start to end: clean up, search, check the whole, report."""

import math
from collections.abc import Sequence
from dataclasses import replace

from npufit.errors import InputError
from npufit.graph import Graph
from npufit.graph.bodies import inline_branches
from npufit.graph.work import operations
from npufit.numerics.reference import Feeds
from npufit.prediction.judge import Judge
from npufit.prediction.summary import check
from npufit.rewrites.calibration import Calibration
from npufit.rewrites.registry import all_rewrites, rewrites_for
from npufit.rewrites.style import Style
from npufit.rules.target import Target
from npufit.search.advice import advise
from npufit.search.choice import best_outcome
from npufit.search.equivalence import Comparison
from npufit.search.options import FixOptions
from npufit.search.planning import Plan
from npufit.search.result import AppliedRewrite, FixResult, LeftOver, Limit
from npufit.search.search import Cure


def fix(
    graph: Graph, target: Target, options: FixOptions | None = None, samples: Sequence[Feeds] = ()
) -> tuple[Graph, FixResult]:
    """The best equivalent graph that was found, and the account of it. `graph` is left as it is."""
    options = options or FixOptions()
    options.validate(graph)
    judge = Judge(target, graph)
    style = replace(Style.of(judge.target.scheme), calibration=Calibration(samples) if samples else None)
    outcome = best_outcome(graph, judge, options, style, Comparison(graph, samples))
    plan, cleanups = outcome.plan, list(outcome.cleanups)
    for node, rewrite in options.forced.items():
        if not any(cure.node.name == node for cure in plan.cures):
            reason = next(iter(plan.reasons.get(node, {}).values()), "that node computes nothing at run time")
            raise InputError(f"{rewrite} cannot be used on {node!r}: {reason}. Choose another rewrite.")
    if plan.is_reordered:
        cleanups.append("reordered the nodes, so that those on the CPU break fewer partitions")
    return plan.graph, FixResult(
        before=check(graph, judge.target),
        after=check(plan.graph, judge.target),
        rewrites=[applied(cure) for cure in plan.cures],
        cleanups=cleanups,
        left=_left_over(plan),
        equivalence=outcome.equivalence,
        operations_before=sum(map(operations, inline_branches(graph).graph.ops())),
        operations_after=sum(map(operations, plan.graph.ops())),
        advice=advise(plan.graph, judge, plan.prediction),
    )


def applied(cure: Cure) -> AppliedRewrite:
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
        limits=[Limit(name, _finite(one.low), _finite(one.high)) for name, one in cure.limits.items()],
    )


def _finite(end: float) -> float | None:
    return end if math.isfinite(end) else None


def _left_over(plan: Plan) -> list[LeftOver]:
    left = []
    for node, verdict in plan.prediction.verdicts.items():
        if verdict.fails:
            reasons = plan.reasons.get(node.name) or plan.reasons.get(plan.root(node)) or {}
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
