"""The one way to call a toolchain: each call is counted, announced, limited in time, and kept for resuming."""

import math
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import numpy as np

from npufit.device.answers import AnswerFolder
from npufit.device.piece import Piece
from npufit.errors import ToolchainError
from npufit.graph import Array, Graph, Node, TensorType
from npufit.toolchain.seam import Outcome, Toolchain

Sample = Mapping[str, Array] | None  # None asks for the build alone

_SLOWEST_CALLS_WAITED = 8  # a call hangs after this many times the slowest good one, and more for a larger model
_SHORTEST_TIME_LIMIT = 20.0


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
        limit: int | None = None,
        answers: AnswerFolder | None = None,
        adapts_time_limit: bool = True,
        tell: Callable[[str], None] = lambda _: None,
    ) -> None:
        self.toolchain, self.limit, self.tell = toolchain, limit, tell
        self.calls = 0  # one model on any number of samples is one, also when it was answered before an interruption
        self.resumed_calls = 0
        self.extra_calls = 0  # what further samples cost on a toolchain that builds anew for each
        self.successes = 0
        self.failures_in_a_row = 0
        self.passed_types: set[str] = set()  # of the operators in calls that ended well
        self.passed_graphs: list[Graph] = []  # of those calls
        self._answers, self._adapts_time_limit, self._time_limit = answers, adapts_time_limit, toolchain.time_limit
        self._asked: set[str] = set()  # the keys of the answers that this run has counted
        self._latest_failures: list[str] = []
        self._has_hung = False
        self._slowest, self._most_nodes, self._most_elements = 0.0, 1, 1  # of the calls that ended well

    @property
    def left(self) -> float:
        return math.inf if self.limit is None else self.limit - self.calls

    @property
    def runs_models(self) -> bool:
        """False for a compiler, which only builds."""
        return self.toolchain.platform != "compiler"

    def run(
        self, graph: Graph, samples: Sequence[Sample], task: str, *, dump_layers: bool = False, is_patient: bool = False
    ) -> Iterator[Outcome]:
        """Yields an outcome for each sample, up to the first failure. It takes one call unless all are known.

        The time limit is the full one until a call has hung, and always with `is_patient`.
        """
        is_adapted = self._has_hung and not is_patient
        return self._outcomes(graph, samples, task, dump_layers=dump_layers, is_adapted=is_adapted)

    def run_one(self, graph: Graph, feeds: Sample, task: str, *, is_patient: bool = False) -> Outcome:
        return next(self.run(graph, [feeds], task, is_patient=is_patient))

    def try_piece(self, piece: Piece, task: str) -> Outcome:
        """Runs a model that npufit cut out or packed. A toolchain that has worked and breaks on it has crashed."""
        try:
            return next(self._outcomes(piece.graph, [piece.feeds], task, dump_layers=False, is_adapted=True))
        except ToolchainError as error:  # such as a runner that writes nothing for this model
            if not self.successes:
                raise
            self.failures_in_a_row += 1
            return Outcome("crash", str(error).rstrip("."))

    def count_call(self, task: str, *, is_resumed: bool = False) -> None:
        """Counts and announces a call. A command with a `StateFile` does this for each that it finds answered there."""
        if self.left <= 0:
            raise OutOfCallsError
        self.calls, self.resumed_calls = self.calls + 1, self.resumed_calls + is_resumed
        remark = " (answered before the interruption; --restart asks again)" if is_resumed else ""
        self.tell(f"Call {self.calls}: {task}{remark}")

    def require_working_toolchain(self, controls: Sequence[Piece]) -> None:
        """Raises ToolchainError if all `controls` fail, and then keeps none of the failures before them.

        A board that has stopped answering would otherwise make every operator look guilty.
        """
        message = ""
        for control in controls:
            self.count_call(f"a lone {control.graph.nodes[0].op}, as a control")
            outcome = next(self._call(control.graph, [control.feeds], dump_layers=False, is_adapted=False))
            self._note(control.graph, outcome)
            if outcome.status == "ok":
                return
            message = outcome.message
        if self._answers:
            self._answers.delete(self._latest_failures)
        if self.successes:
            raise ToolchainError(f"The toolchain has stopped working: {message}. Mend it; the same command resumes.")
        raise ToolchainError(f"The toolchain fails on the plainest models too: {message}. Try it by hand.")

    def _outcomes(
        self, graph: Graph, samples: Sequence[Sample], task: str, *, dump_layers: bool, is_adapted: bool
    ) -> Iterator[Outcome]:
        given = [
            {name: one[name] for name in graph.inputs} if one is not None and self.runs_models else None
            for one in samples
        ]
        fresh, is_counted = None, False
        for index, feeds in enumerate(given):
            key = self._answers.key(Piece(graph, feeds or {})) if self._answers else ""
            outcome = self._saved(key) if fresh is None else None
            if not is_counted and (outcome is None or key not in self._asked):
                self.count_call(task, is_resumed=outcome is not None)
                is_counted = True
            elif outcome is None and fresh is None:  # the earlier run was interrupted among these samples
                self.resumed_calls -= 1
            if outcome is None:
                fresh = fresh or self._call(graph, given[index:], dump_layers=dump_layers, is_adapted=is_adapted)
                outcome = next(fresh)
                if self._answers:
                    self._answers.write(key, outcome, self.toolchain.version)
            if not key or key not in self._asked:
                self._note(graph, outcome, key)
            yield outcome
            if outcome.status != "ok" or feeds is None:
                return

    def _saved(self, key: str) -> Outcome | None:
        if not (found := self._answers and self._answers.read(key)):
            return None
        outcome, version = found
        self.toolchain.version = self.toolchain.version or version
        return outcome

    def _note(self, graph: Graph, outcome: Outcome, key: str = "") -> None:
        self._asked.add(key)
        self._has_hung |= outcome.status == "timeout"
        if outcome.status == "ok":
            self.successes, self.failures_in_a_row, self._latest_failures = self.successes + 1, 0, []
            self.passed_graphs += [] if graph in self.passed_graphs[-1:] else [graph]
            self.passed_types.update(node.op for node in graph.nodes)
        else:
            self.failures_in_a_row += 1
            self._latest_failures.append(key)

    def _call(
        self, graph: Graph, samples: Sequence[Sample], *, dump_layers: bool, is_adapted: bool
    ) -> Iterator[Outcome]:
        toolchain, nodes, elements = self.toolchain, len(graph.nodes), element_count(graph)
        time_limit = self._time_limit
        if is_adapted and self._adapts_time_limit and self._slowest:
            growth = max(1.0, nodes / self._most_nodes, elements / self._most_elements)
            wait = max(_SHORTEST_TIME_LIMIT, _SLOWEST_CALLS_WAITED * self._slowest * math.sqrt(growth))
            time_limit = min(time_limit, math.ceil(wait))
        outcomes = _ask(toolchain, graph, samples, dump_layers)
        for index in range(len(samples)):
            started, calls_before, toolchain.time_limit = time.monotonic(), toolchain.calls, time_limit
            try:
                outcome = next(outcomes)
            finally:
                toolchain.time_limit = self._time_limit
            self.extra_calls += toolchain.calls - calls_before - (index == 0)
            if outcome.status == "ok":
                self._slowest = max(self._slowest, time.monotonic() - started)
                self._most_nodes, self._most_elements = max(self._most_nodes, nodes), max(self._most_elements, elements)
            yield outcome


def _ask(toolchain: Toolchain, graph: Graph, samples: Sequence[Sample], dump_layers: bool) -> Iterator[Outcome]:
    if samples[0] is None:
        yield toolchain(graph, None)
    else:
        yield from toolchain.run_samples(graph, [one or {} for one in samples], dump_layers=dump_layers)


def element_count(graph: Graph) -> int:
    """The number of values in all tensors of a model."""
    return sum(graph.type(name).size or 0 for name in (*graph.inputs, *graph.weights, *graph.producers))


def control_model(avoided: Collection[str], opset: int) -> Piece:
    """One plain operator, of none of the `avoided` types, that any working toolchain builds."""
    op = next((one for one in ("Relu", "Abs", "Softsign") if one not in avoided), "Softplus")
    feeds = {"control_input": np.ones((1, 4, 4, 4), np.float32)}
    node = Node.make("control", op, list(feeds), ["control_output"])
    inputs = {name: TensorType.of_array(array) for name, array in feeds.items()}
    return Piece(Graph([node], inputs, node.outputs, {}, {"": opset}), feeds)
