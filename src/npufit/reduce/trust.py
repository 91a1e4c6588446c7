"""Calls that are spent on the check itself: is it flaky, and does it look at the model at all?"""

from collections.abc import Collection, Sequence

import numpy as np

from npufit.errors import NpufitError, ToolchainError
from npufit.graph import Graph, Node, TensorType
from npufit.reduce.candidate import Candidate
from npufit.reduce.trials import Trials

_CALLS_FOR_TWO = 30  # what --no-shrink promises for two operators
_FLAKY_CONTROLS = 10
_REPEATS_OF_ODD_RESULT = 4
_MOST_LEFT_OUT = 4  # in a larger result, asking about each operator again costs too much


class NothingToResumeError(NpufitError):
    """The user must change something first, so the answers so far are void."""


class UselessCheckError(NothingToResumeError, ToolchainError):
    """The check's answers say nothing about the model."""


def second_opinions(
    needed: list[int], denied: Sequence[frozenset[int]], neighbours: Sequence[Sequence[int]], calls: int
) -> list[list[int]]:
    """The sets of operators to ask about again. Whichever model is stored in the end is repeated anyway.

    `denied` holds the operators of each call that did not show the fault, and `calls` is the number made so far.
    """

    def denials(rest: list[int]) -> int:
        return sum(operators.issuperset(rest) for operators in denied)

    left_out = needed if 1 < len(needed) <= _MOST_LEFT_OUT else []
    without_one = [[other for other in needed if other != number] for number in left_out]
    # A single missed fault must not make an operator look needed.
    again = [rest for rest in without_one if denials(rest) < 2]
    if len(needed) > 2 or any(operators > set(needed) for operators in denied):  # the latter contradicts the result
        return again + [needed] * _REPEATS_OF_ODD_RESULT
    if len(needed) == 2 and needed[0] not in neighbours[needed[1]]:  # seldom a real fault, and often a flaky check's
        spare = max(_CALLS_FOR_TWO - calls - len(again), 0)
        again += [needed, min(without_one, key=denials), needed][:spare]
    return again


def control_model(avoided: Collection[str], opset: int) -> Candidate:
    """One plain operator, of none of the `avoided` types, that any working toolchain builds."""
    op = next((one for one in ("Relu", "Abs", "Softsign") if one not in avoided), "Softplus")
    feeds = {"control_input": np.ones((1, 4, 4, 4), np.float32)}
    node = Node.make("control", op, list(feeds), ["control_output"])
    inputs = {name: TensorType.of_array(array) for name, array in feeds.items()}
    return Candidate(Graph([node], inputs, node.outputs, {}, {"": opset}), feeds)


def refuse_blind_check(trials: Trials) -> None:
    """A command that fails on everything, or at random, would make any operator look guilty."""
    assert trials.first and trials.best
    if trials.fault.is_manual or trials.first.kind in ("wrong-result", "fallback"):
        return
    graph = trials.best.candidate.graph
    control = control_model({node.op for node in graph.nodes}, graph.opset)
    op = control.graph.nodes[0].op
    for _ in range(_FLAKY_CONTROLS if trials.is_flaky else 1):
        if trials.once(control, f"a lone {op}, as a control").answer.verdict == "shows":
            said = ", ".join(filter(None, (trials.first.message, trials.first.ending)))
            how = "is flaky, and also fails" if trials.is_flaky else "fails in the same way"
            raise UselessCheckError(
                f"The command {how} on an unrelated model of one {op} ({said}). Try it by hand on a healthy model."
            )
