"""How long a call should take, by the calls that ended well, and so when it counts as hanging."""

import math
from dataclasses import dataclass

from npufit.graph import Graph

_SHORTEST_LIMIT = 20.0
_FIRST_LIMIT, _TIMES_THE_LAST = 60.0, 3  # of a strict session before any good call, and after each time-out
_TIMES_THE_SLOWEST = 8
_TIMES_THE_EXPECTED = 4
_ELEMENTS_A_NODE = 20_000  # that count as much as one more node
# Beyond the largest model that has been timed: any step up to the first, and up to the second if a hang costs little.
_LEAST_GROWTH, _MOST_GROWTH = 1.5, 10
_TIMES_THE_SMALLEST = 3  # the limit of such a step, beside that of a lone operator


class OutOfTimeError(Exception):
    """The time that the user allowed is spent."""


def element_count(graph: Graph) -> int:
    """The number of values in all tensors of a model."""
    return sum(graph.type(name).size or 0 for name in (*graph.inputs, *graph.weights, *graph.producers))


@dataclass(frozen=True)
class ModelSize:
    nodes: int
    elements: int

    @staticmethod
    def of(graph: Graph) -> "ModelSize":
        return ModelSize(len(graph.nodes), element_count(graph))

    @property
    def work(self) -> float:
        return max(1.0, self.nodes + self.elements / _ELEMENTS_A_NODE)


class CallTimes:
    def __init__(self, longest: float, *, adapts: bool) -> None:
        """No limit is above `longest`, and without `adapts` none is below it."""
        self.longest, self.adapts = longest, adapts
        # For a command that checks each time-out later with more patience: its limits follow the expected time.
        self.is_strict = False
        self.stretch = 1.0  # of all limits
        self.timeouts_in_a_row = self.timeouts = 0
        self.good: list[tuple[ModelSize, float]] = []  # with their seconds

    def note_ending(self, *, timed_out: bool) -> None:
        self.timeouts += timed_out
        self.timeouts_in_a_row = self.timeouts_in_a_row + 1 if timed_out else 0

    def expected(self, size: ModelSize) -> float:
        """A fixed part, which the fastest call shows, and a part that grows with the model."""
        if not self.good:
            return 0.0
        calls = [(one.work, seconds) for one, seconds in self.good]
        if any(work >= calls[0][0] for work, _ in calls[1:]):  # the first may have included a start-up
            calls = calls[1:]
        fixed, largest = min(seconds for _, seconds in calls), max(work for work, _ in calls)
        rates = ((seconds - fixed) / work for work, seconds in calls if 2 * work >= min(size.work, largest))
        return max([fixed + max(rates) * size.work, *(seconds for work, seconds in calls if work <= size.work)])

    def limit(self, size: ModelSize) -> float:
        if not self.adapts:
            return self.longest
        if not self.good:
            return min(self.longest, _FIRST_LIMIT * _TIMES_THE_LAST**self.timeouts if self.is_strict else math.inf)
        if self.is_strict:
            wait = _TIMES_THE_EXPECTED * self.expected(size) * math.sqrt(max(1.0, self._growth(size)))
            wait += self.good[0][1] if self.timeouts_in_a_row else 0  # once killed, it may have to start up again
        else:
            nodes, elements = (max(1, *(getattr(one, name) for one, _ in self.good)) for name in ("nodes", "elements"))
            growth = max(1.0, size.nodes / nodes, size.elements / elements)
            wait = _TIMES_THE_SLOWEST * max(seconds for _, seconds in self.good) * math.sqrt(growth)
        return min(self.longest, math.ceil(self.stretch * max(_SHORTEST_LIMIT, wait)))

    def is_too_large_a_step(self, size: ModelSize) -> bool:
        """Whether the model is so far beyond those that were timed that a hang on it would have to be waited out."""
        if not self.adapts or not self.good or (growth := self._growth(size)) <= _LEAST_GROWTH:
            return False
        most = _SHORTEST_LIMIT if growth > _MOST_GROWTH else _TIMES_THE_SMALLEST * self.limit(ModelSize(1, 0))
        return self.limit(size) > most

    def _growth(self, size: ModelSize) -> float:
        return size.work / max(one.work for one, _ in self.good)
