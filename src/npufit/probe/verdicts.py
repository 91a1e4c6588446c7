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
from npufit.numerics.grids import stated_grid
from npufit.numerics.measures import is_real, peak, relative_error
from npufit.numerics.noise import OutputVerdict, judge_outputs
from npufit.numerics.reference import run as run_reference
from npufit.probe.case import Case
from npufit.probe.result import Measurement, Status
from npufit.targets.schema import Placement, Precision
from npufit.toolchains.seam import Outcome

# Shares of the largest value. Up to the first, any precision explains an error. Below the second, an error that noise
# does not explain is still no fault: table-driven activations are off by 2-3%.
_PLAINLY_RIGHT = 0.004
_PLAINLY_WRONG = 0.05
_PLAINLY_WRONG_NORM = 0.15  # the same for the norm of the whole error
_FEW_VALUES = 4
_ONE_STEP = 1.01
_FAR_CLOSER = 0.3  # of the distance to ONNX Runtime's result
_HIGHEST_SCORE = 1000.0
_TIMES_THE_USUAL = 4
_LOUDEST_NOISE = 12.0  # as a score
_SUBJECTS_FOR_A_HABIT = 5
_LOCAL = re.compile(r"c[0-9a-f]{10}_|(?<![\w.])/\S*/")  # a case's prefix, and the folders of a path


def failed(outcome: Outcome) -> Measurement:
    return Measurement("refused" if outcome.status == "refused" else "crash", _LOCAL.sub("", outcome.message))


def classify(case: Case, outcome: Outcome, precision: Precision | None) -> Measurement:
    placements: tuple[Placement, ...] = ()
    if outcome.placement is not None:
        placements = tuple(outcome.placement.get(op.name, "unknown") for op in case.ops)
    reason = next((outcome.reasons[op.name] for op in case.ops if op.name in outcome.reasons), "")
    if "cpu" in placements and set(placements) <= {"cpu", "folded"}:
        return Measurement("fallback", _LOCAL.sub("", reason), placements)
    try:
        found = _judged(case, outcome, precision)
    except RunError as error:
        found = Measurement("unclear", f"The reference cannot run it: {first_line(error)}.")
    if found.status != "wrong" and "cpu" in placements:
        return Measurement("fallback", _LOCAL.sub("", reason), placements)
    return replace(found, placements=placements)


def allow_for_loud_noise(cases: Sequence[Case], measured: dict[str, Measurement]) -> None:
    """A device may be noisier than its precision suggests. What most operators show is no fault of theirs."""
    for is_quantized in (False, True):
        ran = [case for case in cases if case.is_quantized == is_quantized]
        scores = defaultdict(list)
        for case in ran:
            if measured[case.name].status in ("right", "wrong", "unclear"):
                scores[case.subject].append(measured[case.name].score)
        usual = median(map(median, scores.values())) if len(scores) >= _SUBJECTS_FOR_A_HABIT else 0.0
        loudest = min(_TIMES_THE_USUAL * usual, _LOUDEST_NOISE)
        for case in ran:
            if (found := measured[case.name]).status == "wrong" and found.score < loudest:
                measured[case.name] = replace(found, status="unclear", detail="Most operators are about as far off.")


def _judged(case: Case, outcome: Outcome, precision: Precision | None) -> Measurement:
    actual = {name: np.asarray(outcome.outputs[name]) for name in case.graph.outputs}
    expected = run_reference(case.graph, case.feeds)
    if all(_is_plainly_right(case, name, expected[name], actual[name]) for name in actual):
        return Measurement("right")
    verdicts = judge_outputs(case.graph, case.feeds, actual, precision).values()
    found = [_weighed(verdict, actual[verdict.name]) for verdict in verdicts if verdict.is_wrong]
    score = float(np.nan_to_num(min(max(verdict.score for verdict in verdicts), _HIGHEST_SCORE), nan=_HIGHEST_SCORE))
    if not found:
        # A few values can be read in too many ways to count against a fault: a lone zero passes for a raw code.
        is_faint = any(one.error > _PLAINLY_WRONG or actual[one.name].size < _FEW_VALUES for one in verdicts)
        return Measurement("right", is_faint=is_faint, score=score)
    status, detail = min(found, key=lambda one: one[0] != "wrong")
    return Measurement(status, _LOCAL.sub("", detail), score=score)


def _is_plainly_right(case: Case, name: str, expected: Array, actual: Array) -> bool:
    if expected.shape != actual.shape or not is_real(expected) or not is_real(actual):
        return bool(np.array_equal(expected, actual))
    grid = stated_grid(case.graph, name)
    slack = _ONE_STEP * grid.step if grid else _PLAINLY_RIGHT * peak(expected)
    with np.errstate(all="ignore"):
        return bool(np.all(np.abs(actual - expected) <= slack))


def _weighed(verdict: OutputVerdict, raw: Array) -> tuple[Status, str]:
    seen, found = verdict.seen, verdict.assessment
    if seen is None or found is None:
        return "wrong", f"The output has the shape {list(raw.shape)}, not {list(np.shape(verdict.expected))}."
    if is_real(seen.expected):
        with np.errstate(all="ignore"):
            share = float(np.abs(seen.actual - seen.expected).max()) / (peak(seen.expected) or 1.0)
        if share < _PLAINLY_WRONG and seen.error < _PLAINLY_WRONG_NORM:
            return "unclear", f"Off by up to {share:.1%} of the largest value."
    second = second_opinion(seen.run)
    if second is not None and relative_error(np.asarray(second), seen.actual) < _FAR_CLOSER * seen.error:
        return "unclear", "It differs from ONNX Runtime, but agrees with ONNX's own reference."
    return "wrong", diagnose(seen, found).words
