"""The one way to call a toolchain: each call is counted, announced, limited in time, and kept for resuming."""

import math
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import numpy as np

from npufit.device.answers import AnswerFolder, TimedOutcome
from npufit.device.piece import Piece
from npufit.device.timing import CallTimes, ModelSize, OutOfTimeError
from npufit.errors import SetupError, ToolchainError
from npufit.graph import Array, Graph, Node, TensorType
from npufit.toolchain.interface import Outcome, Toolchain
from npufit.toolchain.messages import require_sound_setup

Sample = Mapping[str, Array] | None  # None asks for the build alone
Progress = Callable[[str, int, int], None]  # is told the task, and how many of how many steps are done

_FAILURES_BEFORE_DOUBT = 10  # in a row; then the toolchain must show that it still works


class OutOfCallsError(Exception):
    """The limit on calls is reached."""


class Session:
    """The calls of one command. With `answers`, nothing is asked twice and an interrupted run resumes.

    A command that must not keep arrays saves its conclusions in a `StateFile` instead.
    """

    def __init__(
        self,
        toolchain: Toolchain,
        *,
        identity: str = "",
        limit: int | None = None,
        answers: AnswerFolder | None = None,
        adapts_time_limit: bool = True,
        tell: Callable[[str], None] = lambda _: None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`identity` is all that is known of the toolchain's setup. What was saved under another is never used."""
        self.toolchain, self.identity, self.limit, self.tell = toolchain, identity, limit, tell
        self.calls = 0  # one model on any number of samples is one, also when it was answered before an interruption
        self.resumed_calls = 0
        self.extra_calls = 0  # what further samples cost on a toolchain that builds anew for each
        self.successes = 0
        self.failures = 0
        self.timeouts = 0
        self.controls: list[Piece] = []  # if given, `try_piece` runs them first, and after many failures in a row
        self.passed_types: set[str] = set()  # of the operators in calls that ended well
        self.keeps_passed_graphs = False
        self.passed_graphs: list[Graph] = []  # of those calls, if they are kept
        self.times, self.clock = CallTimes(toolchain.time_limit, adapts=adapts_time_limit), clock
        self.deadline = math.inf  # by `clock`. A call that cannot end before it raises OutOfTimeError
        self._answers, self._time_limit = answers, toolchain.time_limit
        self._asked: set[str] = set()  # the keys of the answers that this run has counted
        self._noise: set[str] = set()  # the messages about the setup that calls have printed and survived
        self._latest_failures: list[str] = []  # the keys of the calls since the last good one

    @property
    def left(self) -> float:
        return math.inf if self.limit is None else self.limit - self.calls

    @property
    def failures_in_a_row(self) -> int:
        return len(self._latest_failures)

    @property
    def runs_models(self) -> bool:
        """False for a compiler, which only builds."""
        return self.toolchain.platform != "compiler"

    def task_for(self, graph: Graph) -> str:
        """What to call a run of the user's whole model."""
        file = graph.source.imported
        return (
            f"your {file.title} file as it is"
            if file and self.toolchain.takes_own_file(graph)
            else "the model as it is"
        )

    def handover_notes(self, graph: Graph) -> list[str]:
        """In which format the toolchain gets a model that is not ONNX."""
        file = graph.source.imported
        if file is None:
            return []
        if self.toolchain.takes_own_file(graph):
            return [
                f"The toolchain got your {file.title} file as it is. Any part of it, or changed form, goes as ONNX."
            ]
        why = "--shape changes" if file.format in self.toolchain.other_formats else "it does not read"
        return [f"The toolchain got the model as ONNX, since {why} your {file.title} file."]

    def run(
        self,
        graph: Graph,
        samples: Sequence[Sample],
        task: str,
        *,
        dump_layers: bool = False,
        is_patient: bool = True,
        asks_anew: bool = False,
    ) -> Iterator[Outcome]:
        """Yields an outcome for each sample, up to the first failure: the saved ones, then those of one call.

        Without `is_patient`, the good calls so far set the time limit. They say too little of a whole model's time.
        """
        graph, answers = self.toolchain.given(graph), None if asks_anew else self._answers
        given = [
            {name: one[name] for name in graph.inputs} if one is not None and self.runs_models else None
            for one in samples
        ]
        fresh, is_counted = None, False
        for index, feeds in enumerate(given):
            key = answers.key(Piece(graph, feeds or {})) if answers else ""
            answer = self._usable(answers.read(key), key, is_patient=is_patient) if answers and not fresh else None
            is_new = answer is None or key not in self._asked
            if is_new and not is_counted:
                self.count_call(task, is_resumed=answer is not None)
                is_counted = True
            elif answer is None and fresh is None:  # the earlier run was interrupted among these samples
                self.resumed_calls -= 1
            if answer is None:
                fresh = fresh or self._call(graph, given[index:], dump_layers=dump_layers, is_patient=is_patient)
                answer = next(fresh)
                if answers:
                    answers.write(key, answer)
            if is_new:
                self._note(graph, answer, key)
            yield answer.outcome
            if answer.outcome.status != "ok" or feeds is None:
                return

    def run_one(self, graph: Graph, feeds: Sample, task: str, *, is_patient: bool = True) -> Outcome:
        return next(self.run(graph, [feeds], task, is_patient=is_patient))

    def try_piece(self, piece: Piece, task: str, *, is_patient: bool = False, is_control: bool = False) -> Outcome:
        """Runs a model that npufit made. A toolchain that has worked, and breaks on such a model, has crashed on it.

        A control is always asked anew, since a saved answer says nothing of the toolchain's state now.
        """
        is_in_doubt = not self.successes or self.failures_in_a_row >= _FAILURES_BEFORE_DOUBT
        if self.controls and is_in_doubt and not is_control:
            self.require_working_toolchain()
        try:
            return next(self.run(piece.graph, [piece.feeds], task, is_patient=is_patient, asks_anew=is_control))
        except ToolchainError as error:  # such as a runner that writes nothing for this model
            if not self.successes or isinstance(error, SetupError):
                raise
            self.failures += 1
            self._latest_failures.append("")
            return Outcome("crash", str(error).rstrip("."))

    def count_call(self, task: str, *, is_resumed: bool = False) -> None:
        """Counts and announces a call. A command with a `StateFile` does this for each that it finds answered there."""
        if self.left <= 0:
            raise OutOfCallsError
        self.calls, self.resumed_calls = self.calls + 1, self.resumed_calls + is_resumed
        remark = " (answered before the interruption; --restart asks again)" if is_resumed else ""
        self.tell(f"Call {self.calls}: {task}{remark}")

    def require_working_toolchain(self, controls: Sequence[Piece] = ()) -> Piece:
        """The first control that passes. If none does, raises ToolchainError and keeps none of the failures before.

        A board that has stopped answering would otherwise make every operator look guilty. The default is the
        session's own controls.
        """
        message = ""
        for control in controls or self.controls:
            types = " and ".join(op.type for op in control.graph.ops())
            outcome = self.try_piece(control, f"a lone {types}, as a control", is_control=True)
            if outcome.status == "ok":
                self.controls.sort(key=lambda one: one is not control)  # the others may be of a form that it refuses
                return control
            message = outcome.message
        if self._answers:
            self._answers.delete(self._latest_failures)
        if self.successes:
            raise ToolchainError(f"The toolchain has stopped working: {message}. Mend it; the same command resumes.")
        raise ToolchainError(f"The toolchain fails on the plainest models too: {message}. Try it by hand.")

    def _usable(self, answer: TimedOutcome | None, key: str, *, is_patient: bool) -> TimedOutcome | None:
        """A saved answer, unless it is of another version, or a time-out that was given less time than is due now."""
        toolchain = self.toolchain
        if answer is None or (answer.is_cut_short and is_patient):
            return None
        if key not in self._asked and toolchain.version and answer.version not in ("", toolchain.version):
            return None
        toolchain.version = toolchain.version or answer.version
        return answer

    def _note(self, graph: Graph, answer: TimedOutcome, key: str) -> None:
        self._asked.add(key)
        if answer.outcome.status != "ok":
            self.failures, self.timeouts = self.failures + 1, self.timeouts + (answer.outcome.status == "timeout")
            self._latest_failures.append(key)
            return
        self.successes, self._latest_failures = self.successes + 1, []
        self.passed_types.update(node.op for node in graph.nodes)
        if self.keeps_passed_graphs and graph not in self.passed_graphs[-1:]:
            self.passed_graphs.append(graph)
        if answer.seconds:
            self.times.good.append((ModelSize.of(graph), answer.seconds))

    def _call(
        self, graph: Graph, samples: Sequence[Sample], *, dump_layers: bool, is_patient: bool
    ) -> Iterator[TimedOutcome]:
        toolchain, size = self.toolchain, ModelSize.of(graph)
        time_limit = self._time_limit if is_patient else self.times.limit(size)
        outcomes = _ask(toolchain, graph, samples, dump_layers)
        for index in range(len(samples)):
            started, calls_before = self.clock(), toolchain.calls
            if (time_left := self.deadline - started) <= 0:
                raise OutOfTimeError
            toolchain.time_limit = min(time_limit, time_left)
            try:
                outcome = next(outcomes)
            finally:
                toolchain.time_limit = self._time_limit
            self.times.note_ending(timed_out=outcome.status == "timeout")
            if outcome.status == "timeout" and time_left < time_limit:  # which says nothing of the model
                raise OutOfTimeError
            require_sound_setup(outcome.log, self._noise, has_failed=outcome.status != "ok")
            self.extra_calls += toolchain.calls - calls_before - (index == 0)
            is_cut_short = outcome.status == "timeout" and time_limit < self._time_limit
            yield TimedOutcome(outcome, toolchain.version, self.clock() - started, is_cut_short)


def _ask(toolchain: Toolchain, graph: Graph, samples: Sequence[Sample], dump_layers: bool) -> Iterator[Outcome]:
    if samples[0] is None:
        yield toolchain(graph, None)
    else:
        yield from toolchain.run_samples(graph, [one or {} for one in samples], dump_layers=dump_layers)


def control_model(avoided: Collection[str], opset: int) -> Piece:
    """One plain operator, of none of the `avoided` types, that any working toolchain builds."""
    op = next((one for one in ("Relu", "Abs", "Softsign") if one not in avoided), "Softplus")
    feeds = {"control_input": np.ones((1, 4, 4, 4), np.float32)}
    node = Node.make("control", op, list(feeds), ["control_output"])
    inputs = {name: TensorType.of_array(array) for name, array in feeds.items()}
    return Piece(Graph([node], inputs, node.outputs, {}, {"": opset}), feeds)
