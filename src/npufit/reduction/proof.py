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
from npufit.reduction.tester import FlakyError, Tester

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


def prove(tester: Tester, doubted: Sequence[Piece]) -> None:
    """Show that the best candidate fails because of what it is. Raises FlakyError when an answer changes.

    `doubted` are the healthy candidates on which the result rests most. They serve as controls.
    """
    if tester.is_flaky:
        _long_proof(tester)
    else:
        _short_proof(tester, doubted)


def _short_proof(tester: Tester, doubted: Sequence[Piece]) -> None:
    """In each round the reproducer must fail, and a control must not."""
    controls = cycle(doubted or reversed(tester.healthy))
    for _ in range(ROUNDS):
        _require_fault(tester)
        if _has_control(tester) and (control := next(controls, None)):
            _require_healthy(tester, [control])
        else:
            refuse_blind_check(tester)
        if not tester.was_healthy:  # a control that stops earlier, for another reason, tells nothing of chance
            _require_fault(tester)
    _require_healthy(tester, doubted[ROUNDS if _has_control(tester) else 0 :])


def _long_proof(tester: Tester) -> None:
    """For a fault that comes and goes. A model that passed may have it too, so the control is an unrelated one."""
    failures = misses = 0
    while failures < _FAILURES_OF_LONG_PROOF:
        is_shown = tester.shows_again()
        refuse_blind_check(tester)
        failures, misses = (failures + 1, 0) if is_shown and tester.was_healthy else (failures, misses + 1)
        if misses == 2 * tester.tries:
            raise FlakyError


def _has_control(tester: Tester) -> bool:
    """Whether a control tells anything. A fallback is one operator's, so no model without it could show the fault."""
    return tester.kind != "fallback"


def _require_fault(tester: Tester) -> None:
    if not tester.shows_again():
        raise FlakyError


def _require_healthy(tester: Tester, candidates: Sequence[Piece]) -> None:
    for candidate in candidates:
        if tester.try_once(candidate, "a model that passed, as a control").answer.shows:
            raise FlakyError


def refuse_blind_check(tester: Tester) -> None:
    """Spends a call on an unrelated model. A check that fails on everything would make any operator look guilty."""
    if not _has_control(tester):
        return
    graph = tester.best.piece.graph
    control = control_model({node.op for node in graph.nodes}, graph.opset)
    op = control.graph.nodes[0].op
    if tester.try_once(control, f"a lone {op}, as a control").answer.shows:
        said = ", ".join(filter(None, (tester.first.message, tester.first.ending)))
        how = "is flaky, and also fails" if tester.is_flaky else "fails in the same way"
        noun = "check" if tester.matcher.is_user_check else "toolchain"
        raise UselessCheckError(
            f"The {noun} {how} on an unrelated model of one {op}{f' ({said})' * bool(said)}. "
            "Try it by hand on a healthy model."
        )
