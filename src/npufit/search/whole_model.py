"""Holds the cures to the whole model and to every sample, and names those that fail."""

import math
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from npufit.graph import Graph
from npufit.graph.cutting import ancestors
from npufit.rewrites.reasons import Declined, Reason
from npufit.rewrites.registry import Grade
from npufit.search.cures import NEEDS_INPUTS, Cure
from npufit.search.equivalence import EquivalenceCheck
from npufit.search.every_sample import unsound_cures, wrong_cures
from npufit.search.result import Equivalence

_AMPLIFIED = "Each rewrite keeps its grade on that data; the layers after it magnify the difference."
_STEPS_ADD_UP = "If an earlier `fix` wrote your model, the quantisation steps that it moved come on top."
_DROWNS = Declined("its quantisation noise drowned an output of the model", Reason.FAILED_CHECK)
_CHANGES_OUTPUTS = Declined("the whole model's outputs changed with it", Reason.FAILED_CHECK)


def is_optional(cure: Cure) -> bool:
    return not cure.is_of_a_fault or adds_noise(cure)


def judge_cures(
    compare: EquivalenceCheck,
    uncured: Graph,
    cured: Graph,
    cures: Sequence[Cure],
    is_optional: Callable[[Cure], bool] = is_optional,
) -> tuple[Equivalence, dict[Cure, Declined]]:
    """How `cured` compares with the original, and the cures to ban. A difference with none is the clean-ups' fault.

    Without sample data, new noise is a fair price only for a cure that is not optional.
    """
    compared = compare.in_detail(cured)
    equivalence = compared.equivalence
    if compare.has_samples and (unsound := unsound_cures(uncured, cures, compare.samples)):
        return equivalence, unsound
    differs = equivalence.status == "differs"
    is_measurable = equivalence.status != "local-only" and equivalence.largest_difference != math.inf
    # A step here and there is within each grade, but it is new noise once it shows in the outputs.
    noisy = [cure for cure in cures if adds_noise(cure) or (differs and may_move_a_step(cure))]
    if noisy and not compare.has_samples:
        if optional := list(filter(is_optional, noisy)):
            known_to_move = [cure for cure in optional if cure.check.agreement.largest_error]
            return equivalence, dict.fromkeys(known_to_move or optional, NEEDS_INPUTS)
    elif noisy and is_measurable:
        equivalence = compare.noise(cured)
        noisy.sort(key=lambda cure: cure.check.agreement.largest_error)
        worse_half = noisy[len(noisy) // 2 :] if any(loss.is_lost for loss in equivalence.loss) else []
        return equivalence, dict.fromkeys(worse_half, _DROWNS)
    if equivalence.status == "rounding" and any(map(may_move_a_step, cures)):
        # Each run may move an output by a step, and none knows of the others.
        return replace(equivalence, detail=f"{equivalence.detail} {_STEPS_ADD_UP}"), {}
    if not differs or not cures:
        return equivalence, {}
    if (of_cleanups := compare(uncured)).status == "differs":
        return of_cleanups, {}
    if failures := wrong_cures(uncured, cures, compare.samples):
        return equivalence, failures
    upstream = {node.name for node in ancestors(uncured, compared.differing)}
    inexact = [cure for cure in cures if cure.chain.grade is not Grade.EXACT and cure.root in upstream]
    if inexact and compared.is_close:
        return replace(equivalence, status="amplified", detail=f"{equivalence.detail} {_AMPLIFIED}"), {}
    return equivalence, dict.fromkeys(list(filter(is_optional, inexact)) or inexact or cures, _CHANGES_OUTPUTS)


def adds_noise(cure: Cure) -> bool:
    return cure.chain.grade is Grade.NOISE


def may_move_a_step(cure: Cure) -> bool:
    return cure.check.agreement.in_steps and cure.chain.grade is Grade.ROUNDING
