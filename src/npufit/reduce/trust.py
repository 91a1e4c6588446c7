"""Calls that are spent on the check itself: is it flaky, and does it look at the model at all?"""

import numpy as np

from npufit.errors import NpufitError, ToolchainError
from npufit.graph import Graph, Node, TensorType
from npufit.reduce.candidate import Candidate
from npufit.reduce.synthetic import secrets, with_synthetic
from npufit.reduce.trials import FlakyError, Trials

# The calls that --no-shrink promises not to exceed: for a rare operator, for any one, and for two.
ALLOWED_FOR_RARE, ALLOWED_FOR_ONE, ALLOWED_FOR_TWO = 8, 12, 30
REPEATS_OF_SEVERAL = 3
_FLAKY_CONTROLS = 10


class NothingToResumeError(NpufitError):
    """The user must change something first, so the answers so far are void."""


class UselessCheckError(NothingToResumeError, ToolchainError):
    """The check's answers say nothing about the model."""


def confirm(trials: Trials, size: int, allowed: int | None) -> None:
    """Repeat the answers that a result of `size` operators rests on. Raises FlakyError when one of them changes.

    A missed fault makes an innocent operator look needed, so a result of several is repeated more often.
    """
    assert trials.best
    if trials.is_patient:
        return
    best = trials.best.candidate
    # One missed fault must never be the reason that trained weights are posted.
    hidden = with_synthetic(best, tensors) if (tensors := secrets(best)) else None
    if hidden and trials.once(hidden, "synthetic values again").answer.verdict == "shows":
        raise FlakyError
    for _ in range(REPEATS_OF_SEVERAL if size > 1 and not trials.fault.is_manual else 1):
        if allowed is None or trials.calls < allowed:
            trials.repeat_best()


def refuse_blind_check(trials: Trials, opsets: dict[str, int]) -> None:
    """A command that fails on everything, or at random, would make any operator look guilty."""
    assert trials.first and trials.best
    if trials.fault.is_manual or trials.first.kind in ("wrong-result", "fallback"):
        return
    used = {node.op for node in trials.best.candidate.graph.nodes}
    op = next((one for one in ("Relu", "Abs", "Softsign") if one not in used), "Softplus")
    feeds = {"control_input": np.ones((1, 4, 4, 4), np.float32)}
    node = Node.make("control", op, list(feeds), ["control_output"])
    inputs = {name: TensorType.of_array(array) for name, array in feeds.items()}
    control = Candidate(Graph([node], inputs, node.outputs, {}, opsets), feeds)
    for _ in range(_FLAKY_CONTROLS if trials.is_flaky else 1):
        if trials.once(control, f"a lone {op}, as a control").answer.verdict == "shows":
            said = ", ".join(filter(None, (trials.first.message, trials.first.ending)))
            how = "is flaky, and also fails" if trials.is_flaky else "fails in the same way"
            raise UselessCheckError(
                f"The command {how} on an unrelated model of one {op} ({said}). Try it by hand on a healthy model."
            )
