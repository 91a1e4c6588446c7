"""Classifies one case from the outcome of the build that held it."""

import re
from collections import defaultdict
from collections.abc import Sequence
from statistics import median

import numpy as np
from msgspec.structs import replace

from npufit.errors import first_line
from npufit.graph import Array
from npufit.graph.runtime import RunError
from npufit.numerics.diagnosis import diagnose
from npufit.numerics.diagnosis.second_opinion import second_opinion
from npufit.numerics.noise import OutputVerdict, judge_outputs, worst_of
from npufit.numerics.precision import is_above
from npufit.numerics.runs import MAY_BE_EXACT
from npufit.numerics.tolerances import (
    FEWEST_WITNESSES,
    HIDES_A_FAULT,
    LOUDEST_USUAL_SCORE,
    OPERATORS_FOR_USUAL_SCORE,
    TIMES_THE_USUAL_SCORE,
)
from npufit.probing.case import Case
from npufit.probing.result import CaseStatus, CaseVerdict
from npufit.rules.schema import Placement, Precision
from npufit.toolchain.interface import Outcome

_FEW_VALUES = 4
_HIGHEST_SCORE = 1000.0
_LOCAL = re.compile(r"(p[0-9]+_)?c[0-9a-f]{10}_|(?<![\w.])/\S*/")  # a case's prefixes, and the folders of a path


def classify(case: Case, outcome: Outcome, precision: Precision | None, usual: Precision | None = None) -> CaseVerdict:
    if outcome.status != "ok":
        status: CaseStatus = "refused" if outcome.status == "refused" else "crash"
        return CaseVerdict(status, _LOCAL.sub("", outcome.message), hung=outcome.status == "timeout")
    placements: tuple[Placement, ...] = ()
    if outcome.placement is not None:
        placements = tuple(outcome.placement.get(op.name, "unknown") for op in case.ops)
    reason = next((outcome.reasons[op.name] for op in case.ops if op.name in outcome.reasons), "")
    if "cpu" in placements and set(placements) <= {"cpu", "folded"}:
        return CaseVerdict("fallback", _LOCAL.sub("", reason), placements)
    try:
        found = _judged(case, outcome, precision, usual)
    except RunError as error:
        found = CaseVerdict("unclear", f"The reference cannot run it: {first_line(error)}.")
    if found.status != "wrong" and "cpu" in placements:
        return CaseVerdict("fallback", _LOCAL.sub("", reason), placements)
    return replace(found, placements=placements)


def settle_precision(cases: Sequence[Case], measured: dict[str, CaseVerdict]) -> Precision | None:
    """What the device computes float models in, by most operators. Decides the cases that only 8 bits explain."""
    in_float = {case: measured[case.name] for case in cases if not case.is_quantized}
    ran = {case: found for case, found in in_float.items() if found.shows_8_bits is not None}
    if in_float and not ran:
        return None
    coarse = {case.subject for case, found in ran.items() if found.shows_8_bits or found.is_guessed}
    computing = (case for case in ran if any(op.type not in MAY_BE_EXACT for op in case.ops))
    quiet = {case.subject for case in computing if ran[case].status == "right"} - coarse
    is_shown = len(coarse) >= FEWEST_WITNESSES or any(found.shows_8_bits for found in ran.values())
    usual: Precision | None = "float16" if len(coarse) <= len(quiet) else "int8" if is_shown else None
    measured.update({case.name: decide_guess(found, usual) for case, found in ran.items()})
    return usual


def decide_guess(found: CaseVerdict, usual: Precision | None) -> CaseVerdict:
    """The final verdict on a case that only 8-bit noise explains. `usual` is None if the cases have not shown it."""
    if found.is_guessed and usual == "int8":
        return replace(found, status="right", detail="", score=0.0)
    if found.is_guessed and usual is None:
        return replace(found, status="unclear", detail="8-bit noise could explain it. Add --precision.")
    return found


def allow_for_loud_noise(cases: Sequence[Case], measured: dict[str, CaseVerdict]) -> None:
    """A device may be noisier than its precision suggests. What most operators show is no fault of theirs."""
    for is_quantized in (False, True):
        ran = [case for case in cases if case.is_quantized == is_quantized]
        scores = defaultdict(list)
        for case in ran:
            if measured[case.name].status in ("right", "wrong", "unclear"):
                scores[case.subject].append(measured[case.name].score)
        usual = median(map(median, scores.values())) if len(scores) >= OPERATORS_FOR_USUAL_SCORE else 0.0
        loudest = min(TIMES_THE_USUAL_SCORE * usual, LOUDEST_USUAL_SCORE)
        for case in ran:
            if (found := measured[case.name]).status == "wrong" and found.score < loudest:
                measured[case.name] = replace(found, status="unclear", detail="Most operators are about as far off.")


def _judged(case: Case, outcome: Outcome, precision: Precision | None, usual: Precision | None) -> CaseVerdict:
    verdicts = judge_outputs(case.graph, case.feeds, outcome.outputs, precision, usual).values()
    worst = worst_of(verdicts)
    score = float(np.nan_to_num(min(max(verdict.score for verdict in verdicts), _HIGHEST_SCORE), nan=_HIGHEST_SCORE))
    found = CaseVerdict("right", score=score, shows_8_bits=worst.precision == "int8" and usual != "int8")
    if worst.is_wrong or worst.answer == "guessed":
        status, detail = _wrong_or_unclear(worst, np.asarray(outcome.outputs[worst.name]))
        is_guessed = worst.answer == "guessed"
        found = replace(found, status=status, detail=_LOCAL.sub("", detail), is_guessed=is_guessed)
    elif unusable := next((one for one in verdicts if not one.is_right), None):
        return replace(found, status="unclear", detail=_LOCAL.sub("", f"The output {unusable.usability.remark}."))
    return replace(found, is_faint=any(map(_is_faint, verdicts))) if not worst.is_wrong else found


def _is_faint(verdict: OutputVerdict) -> bool:
    # A few values can be read in too many ways to count against a fault: a lone zero passes for a raw integer value.
    is_few = np.size(verdict.expected) < _FEW_VALUES and is_above(verdict.error, 0, "float16")
    return is_few or verdict.error > HIDES_A_FAULT


def _wrong_or_unclear(verdict: OutputVerdict, raw: Array) -> tuple[CaseStatus, str]:
    seen, found = verdict.seen, verdict.assessment
    if seen is None or found is None:
        return "wrong", f"The output has the shape {list(raw.shape)}, not {list(np.shape(verdict.expected))}."
    if verdict.is_marginal:
        return "unclear", f"It is {verdict.error:.1%} off, which is barely beyond the noise."
    if second_opinion(seen) == "device":
        return "unclear", "It differs from ONNX Runtime, but agrees with ONNX's own reference."
    return "wrong", diagnose(seen, found).words
