"""Plans, compares the whole model, and plans again without the cures that change its results."""

import math
from collections.abc import Callable
from dataclasses import replace

from msgspec.structs import replace as replace_fields

from npufit.graph import Graph
from npufit.graph.cutting import ancestors
from npufit.rewrites.registry import Grade
from npufit.search.drift import left_for_noise, noting_left_for_noise
from npufit.search.equivalence import Comparison
from npufit.search.every_sample import ruined_by_moving, unsound_cures, wrong_cures
from npufit.search.planning import Plan, Planner
from npufit.search.result import Equivalence
from npufit.search.search import NEEDS_INPUTS, Cure

UNCHANGED = Equivalence("identical", "No node changed.", 0.0)
_AMPLIFIED = "Each rewrite keeps its grade on that data; the layers after it magnify the difference."


def accepted_plan(original: Graph, planner: Planner, compare: Comparison) -> tuple[Plan, Equivalence]:
    """The status is "differs" only when the clean-ups before the search are to blame."""
    noted = () if compare.has_samples else left_for_noise(original)
    dropped = {name: NEEDS_INPUTS for name in noted if name not in planner.options.forced}
    while True:
        plan = planner.plan(dropped)
        rejected: dict[str, str] = {}
        if set(plan.graph.nodes) == set(original.nodes):
            equivalence = UNCHANGED
        else:
            equivalence, rejected = judge_cures(compare, planner.graph, plan.graph, plan.cures, _is_optional)
        if NEEDS_INPUTS in rejected.values() and _only_cures_of_faults_shift(plan, planner, compare, dropped):
            equivalence, rejected = judge_cures(compare, planner.graph, plan.graph, plan.cures, _adds_noise)
        is_simulated = compare.has_samples and not planner.options.is_measured_later
        if is_simulated and not rejected and equivalence.status != "differs":
            ruined = ruined_by_moving(original, plan, planner.judge, compare.samples)
            rejected = _cures_that_move(plan, ruined)
            plan.ruin = next(iter(ruined.values()), "")
        if rejected.keys() <= dropped.keys():
            break
        dropped |= rejected
    too_noisy = [name for name, reason in dropped.items() if reason == NEEDS_INPUTS]
    if too_noisy and any(map(_shifts_codes, plan.cures)):
        plan = replace(plan, graph=noting_left_for_noise(plan.graph, too_noisy))
    return plan, equivalence


def judge_cures(
    compare: Comparison, uncured: Graph, cured: Graph, cures: list[Cure], is_optional: Callable[[Cure], bool]
) -> tuple[Equivalence, dict[str, str]]:
    """How `cured` compares with the original, and the operators to leave alone next time, with the reason.

    Without sample data, new noise is a fair price only for a cure that is not optional.
    """
    compared = compare.in_detail(cured)
    equivalence = compared.equivalence
    if compare.has_samples and (unsound := unsound_cures(uncured, cures, compare.samples)):
        return equivalence, unsound
    differs = equivalence.status == "differs"
    is_measurable = equivalence.status != "local-only" and equivalence.largest_difference != math.inf
    # A step here and there is within each grade, but it is new noise once it shows in the outputs.
    noisy = [cure for cure in cures if _adds_noise(cure) or (differs and _shifts_codes(cure))]
    if noisy and not compare.has_samples:
        if optional := list(filter(is_optional, noisy)):
            known_to_shift = [cure for cure in optional if cure.agreement.largest_error]
            return equivalence, _because(known_to_shift or optional, NEEDS_INPUTS)
    elif noisy and is_measurable:
        equivalence = compare.noise(cured)
        noisy.sort(key=lambda cure: cure.agreement.largest_error)
        worse_half = noisy[len(noisy) // 2 :] if any(loss.is_lost for loss in equivalence.loss) else []
        return equivalence, _because(worse_half, "its quantisation noise drowned an output of the model")
    if not differs or not cures:
        return equivalence, {}
    if (of_cleanups := compare(uncured)).status == "differs":
        return of_cleanups, {}
    if failures := wrong_cures(uncured, cures, compare.samples):
        return equivalence, failures
    upstream = {node.name for node in ancestors(uncured, compared.differing)}
    inexact = [cure for cure in cures if cure.chain.grade is not Grade.EXACT and cure.root in upstream]
    if inexact and compared.is_close:
        return replace_fields(equivalence, status="amplified", detail=f"{equivalence.detail} {_AMPLIFIED}"), {}
    optional = list(filter(is_optional, inexact))
    return equivalence, _because(optional or inexact or cures, "the whole model's outputs changed with it")


def _cures_that_move(plan: Plan, ruined: dict[str, str]) -> dict[str, str]:
    """The cures next to each of these operators, or else all that only place something, with the reason."""
    optional = list(filter(_is_optional, plan.cures))
    rejected: dict[str, str] = {}
    for op in (plan.graph.op(node) for node in map(plan.graph.node, ruined) if node):
        around = {plan.root(one.node) for one in (*op.producers, *op.consumers)}
        rejected |= _because([cure for cure in optional if cure.root in around] or optional, ruined[op.name])
    return rejected


def _only_cures_of_faults_shift(plan: Plan, planner: Planner, compare: Comparison, dropped: dict[str, str]) -> bool:
    """Those stay in any case, and the other cures are not to blame for what they change."""
    shifting = list(filter(_shifts_codes, plan.cures))
    optional = list(filter(_is_optional, shifting))
    if len(optional) in (0, len(shifting)):
        return False
    without = planner.plan(dropped | _because(optional, NEEDS_INPUTS))
    return compare.starting_from(without.graph)(plan.graph).status != "differs"


def _is_optional(cure: Cure) -> bool:
    return cure.chain.change.faults >= 0 or _adds_noise(cure)


def _adds_noise(cure: Cure) -> bool:
    return cure.chain.grade is Grade.NOISE


def _shifts_codes(cure: Cure) -> bool:
    return cure.agreement.in_steps and cure.chain.grade is Grade.ROUNDING


def _because(cures: list[Cure], reason: str) -> dict[str, str]:
    return dict.fromkeys((cure.root for cure in cures), reason)
