"""The calls that tell a fault from chance. A search finds some model for any answers, so only fresh calls count.

Say that the check fails every model with one chance p, whatever p is. Then its answers pass

- the short proof with a chance of (p (1 - p))^4, which is at most 1/256. It is tried once in a run;
- the long proof only if 8 failures fall on the reproducer before one falls on the control. The two take turns, so
  each failure has at best an even chance of that, and all 8 at most 1/256. A failure of the control ends the run,
  so this bound holds for all attempts together.

That makes at most 1/128 for a run, whatever the model, the options and the interruptions. Where no control can
pass, the reproducer must fail 8 times in a row, which holds a fair coin to 1/256.
"""

from collections.abc import Sequence
from itertools import cycle

from npufit.device.piece import Piece
from npufit.device.session import control_model
from npufit.errors import NpufitError, ToolchainError
from npufit.reduction.trials import FlakyError, Trials

ROUNDS = 4
PROOF_CALLS = 2 * ROUNDS
_FAILURES_OF_LONG_PROOF = 8
# A fault that shows with any chance q shows in the 4 rounds, and is missed the first time and these further times,
# with a chance of q^4 (1 - q)^3, which is below 1/100.
REPEATS_OF_CONDITION = 2


class NothingToResumeError(NpufitError):
    """The user must change something first, so the answers so far are void."""


class UselessCheckError(NothingToResumeError, ToolchainError):
    """The check's answers say nothing about the model."""


def prove(trials: Trials, doubted: Sequence[Piece]) -> None:
    """Show that the best candidate fails because of what it is. Raises FlakyError when an answer changes.

    `doubted` are the healthy candidates on which the result rests most. They serve as controls.
    """
    if trials.is_flaky:
        _long_proof(trials)
    else:
        _short_proof(trials, doubted)


def _short_proof(trials: Trials, doubted: Sequence[Piece]) -> None:
    """In each round the reproducer must fail, and a control must not."""
    controls = cycle(doubted or reversed(trials.healthy))
    for _ in range(ROUNDS):
        _require_fault(trials)
        if _has_control(trials) and (control := next(controls, None)):
            _require_healthy(trials, [control])
        else:
            refuse_blind_check(trials)
        if not trials.was_healthy:  # a control that stops earlier, for another reason, tells nothing of chance
            _require_fault(trials)
    _require_healthy(trials, doubted[ROUNDS if _has_control(trials) else 0 :])


def _long_proof(trials: Trials) -> None:
    """For a fault that comes and goes. A model that passed may have it too, so the control is an unrelated one."""
    failures = misses = 0
    while failures < _FAILURES_OF_LONG_PROOF:
        is_shown = trials.shows_again()
        refuse_blind_check(trials)
        failures, misses = (failures + 1, 0) if is_shown and trials.was_healthy else (failures, misses + 1)
        if misses == 2 * trials.tries:
            raise FlakyError


def _has_control(trials: Trials) -> bool:
    """A fallback is one operator's, so no model without that operator could show it."""
    return trials.first is not None and trials.first.kind != "fallback"


def _require_fault(trials: Trials) -> None:
    if not trials.shows_again():
        raise FlakyError


def _require_healthy(trials: Trials, candidates: Sequence[Piece]) -> None:
    for candidate in candidates:
        if trials.once(candidate, "a model that passed, as a control").answer.verdict == "shows":
            raise FlakyError


def refuse_blind_check(trials: Trials) -> None:
    """A check that fails on everything, or at random, would make any operator look guilty. One call."""
    assert trials.first and trials.best
    if not _has_control(trials):
        return
    graph = trials.best.candidate.graph
    control = control_model({node.op for node in graph.nodes}, graph.opset)
    op = control.graph.nodes[0].op
    if trials.once(control, f"a lone {op}, as a control").answer.verdict == "shows":
        said = ", ".join(filter(None, (trials.first.message, trials.first.ending)))
        how = "is flaky, and also fails" if trials.is_flaky else "fails in the same way"
        raise UselessCheckError(
            f"The {trials.fault.noun} {how} on an unrelated model of one {op}{f' ({said})' * bool(said)}. "
            "Try it by hand on a healthy model."
        )
