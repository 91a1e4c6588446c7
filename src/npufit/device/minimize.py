"""Finds the operators that a fault needs. The search knows them only as numbers, and the toolchain as a question.

Line the operators up, likeliest first, and look for the shortest front part of the line that still shows the fault.
Its last operator is needed, and all behind it can go. Each call halves the probability, not the count, and its answer
is of use however many operators the fault turns out to need. Then line up what is left, neighbours of the find first.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import accumulate
from typing import Protocol, TypeVar

from npufit.device.cutter import Cutter

AnyChange = TypeVar("AnyChange")
_CONSTANT_WEIGHT = 0.01  # of an operator's: a Constant node computes nothing
_NEAR, _LIKELY, _ANY = 0.3, 0.1, 0.6  # where the next operator is expected: near a find, by its prior, or anywhere
_NEAR_STEPS, _NEAR_DECAY = 4, 0.3  # how far nearness reaches, and what each step leaves of it
_NONE_MORE, _ALL_OF_THEM = 0.5, 2.0  # the odds that no further operator is needed, or the last in line again
_ALWAYS_SWEPT = 4  # up to this many finds, leaving out each in turn is cheap
_USUAL_SIZE = 2  # most faults need no more operators than this
_MOST_NAMED, _NAMED_STEPS = 10, 3  # operators that a log names are one pattern while they are that few and that near
_NEARBY = 32  # operators around one that is needed, among which a pattern mostly lies
_USUAL_GROWTHS, _MOST_GROWTHS = 2, 4
_SMALL_ENOUGH = 16  # operators; each further growth takes some five calls
_RARELY = 0.05


class Questions(Protocol):
    def shows(self, operators: Collection[int]) -> bool:
        """Whether these operators alone show the fault. Asking again costs nothing."""

    def shows_as_final(self, operators: Collection[int]) -> bool:
        """The same with synthetic values, which saves a call if these operators turn out to be the answer."""

    def repeat_last_success(self) -> None:
        """Spend a call on finding out whether answers can be trusted."""

    def is_irregular(self) -> bool:
        """Whether something hints that fewer operators can show a fault that more of them hide."""


def needed_operators(
    cutter: Cutter, questions: Questions, suspects: Collection[int] = (), *, among: Collection[int] | None = None
) -> list[int]:
    """The operators without which the fault is gone. The whole model shows it, and so do those in `among`.

    The last question that is answered with yes is about the result, with synthetic values if they keep the fault.
    """
    chances = prior(cutter, suspects)
    needed = Minimizer(chances, cutter.neighbours(), questions).run(set(chances if among is None else among))
    if not questions.shows_as_final(needed):
        questions.shows(needed)
    return needed


def prior(cutter: Cutter, suspects: Collection[int] = ()) -> dict[int, float]:
    """Each operator's chance to be needed before any call is made, the likeliest first.

    The suspects share half of it. For the rest three guesses count alike: the fault is in any one operator; it is in
    one operator of any one type; or it is in all operators of any one type, and then the first of them will do.
    """
    types = {number: cutter.graph.op(node).type for number, node in enumerate(cutter.operators)}
    counts = Counter(name for name in types.values() if name != "Constant")
    firsts = {name: number for number, name in reversed(types.items())}

    def weight(number: int, name: str) -> float:
        if name == "Constant":
            return _CONSTANT_WEIGHT / len(types)
        return 1 / counts.total() + (1 / counts[name] + (firsts[name] == number)) / len(counts)

    named = dict.fromkeys(suspects, 1.0)
    weights = {number: weight(number, name) for number, name in types.items() if number not in named}
    others = dict(sorted(weights.items(), key=lambda item: -item[1]))
    groups = [(group, sum(group.values())) for group in (named, others) if group]
    return {number: share / total / len(groups) for group, total in groups for number, share in group.items()}


class Minimizer:
    def __init__(self, prior: Mapping[int, float], neighbours: Sequence[Sequence[int]], questions: Questions) -> None:
        self._prior, self._neighbours, self._ask = prior, neighbours, questions
        self._needed: list[int] = []
        self._open: list[int] = []  # together with the needed ones, these are known to show the fault
        self._credit = 2  # calls that may be lost on guessing that a neighbour is needed
        self._last_was_needed = False

    def run(self, operators: Collection[int]) -> list[int]:
        """A subset of `operators`, which show the fault, from which no single one can be taken."""
        self._needed, self._open = [], [number for number in self._prior if number in operators]
        self._find_first()
        rounds = 1
        while self._open:
            if len(self._needed) <= _USUAL_SIZE:
                if self._ask.shows_as_final(self._needed) or self._ask.shows(self._needed):
                    break
            else:
                rounds += 1
                if rounds.bit_count() == 1:  # a check that misses now and then makes ever more operators look needed
                    self._ask.repeat_last_success()
                self._follow_neighbours()
            self._find_next()
        return self._cross_checked(self._needed)

    def _find_first(self) -> None:
        line = self._open
        self._bisect(line, [0.0, *(self._prior[number] for number in line)], shortest=1)
        if len(self._open) == len(line) - 1 and self._ask.is_irregular():
            # Nothing scattered was accepted. A toolchain may take only a connected model, so cut from the end.
            self._needed = []
            self._bisect(sorted(line), [0.0] + [1.0] * len(line), shortest=1)

    def _find_next(self) -> None:
        if not self._open:
            return
        near = self._nearness()
        near_total = sum(near.get(number, 0.0) for number in self._open) or 1.0
        prior_total = sum(self._prior[number] for number in self._open)
        chances = {
            number: _NEAR * near.get(number, 0.0) / near_total
            + _LIKELY * self._prior[number] / prior_total
            + _ANY / len(self._open)
            for number in self._open
        }
        line = sorted(self._open, key=lambda number: -chances[number])
        if self._ask.is_irregular():
            steps = self._steps_from_needed(len(self._neighbours))
            line.sort(key=lambda number: steps.get(number, len(self._neighbours)))
        weights = [_NONE_MORE, *(chances[number] for number in line)]
        is_large = len(self._needed) > _USUAL_SIZE
        if is_large and self._last_was_needed:  # as with a fault that needs a number of operators, whichever they are
            weights[-1] += _ALL_OF_THEM
        found = self._bisect(line, weights, shortest=0 if is_large else 1)
        if found is not None and not set(self._neighbours[found]).isdisjoint(self._needed):
            self._credit += 2

    def _bisect(self, line: list[int], weights: list[float], shortest: int) -> int | None:
        """`weights[n]` is the chance that the first n of the line are the fewest that will do."""
        below = list(accumulate(weights))
        low, high = shortest, len(line)
        while low < high:
            half = (below[low] - weights[low] + below[high]) / 2
            length = min(bisect_left(below, half, low, high), high - 1)
            if length > low and half - below[length - 1] < below[length] - half:
                length -= 1
            if self._ask.shows([*self._needed, *line[:length]]):
                high = length
            else:
                low = length + 1
        self._last_was_needed = high == len(line)
        self._open = line[: max(high - 1, 0)]
        if not high:
            return None
        self._needed.append(line[high - 1])
        return line[high - 1]

    def _follow_neighbours(self) -> None:
        """Along a chain the next operator is most likely needed, and leaving it out proves that in one call."""
        for needed in self._needed:  # grows on the way
            for number in self._neighbours[needed]:
                if self._credit > 0 and number in self._open:
                    self._open.remove(number)
                    if self._ask.shows([*self._needed, *self._open]):
                        self._credit -= 1
                    else:
                        self._needed.append(number)
                        self._credit += 1

    def _nearness(self) -> dict[int, float]:
        return {number: _NEAR_DECAY**steps for number, steps in self._steps_from_needed(_NEAR_STEPS).items()}

    def _steps_from_needed(self, limit: int, among: Collection[int] | None = None) -> dict[int, int]:
        steps = dict.fromkeys(self._needed, 0)
        queue = list(steps)
        for number in queue:
            for neighbour in self._neighbours[number]:
                if neighbour not in steps and steps[number] < limit and (among is None or neighbour in among):
                    steps[neighbour] = steps[number] + 1
                    queue.append(neighbour)
        return steps

    def _cross_checked(self, needed: list[int]) -> list[int]:
        """The first find was proved needed only in a large model. If it is not needed here, trust none of them."""
        if len(needed) == 1:
            return needed
        if self._ask.shows(needed[1:]):
            needed = needed[1:]
            self._ask.repeat_last_success()
        elif len(needed) > _ALWAYS_SWEPT and not self._ask.is_irregular():
            return needed
        size = 0
        while size != len(needed):
            size = len(needed)
            for number in list(needed):
                others = [other for other in needed if other != number]
                if others and self._ask.shows(others):
                    needed = others
        return needed


class ConnectedMinimizer(Minimizer):
    """For a caller that needs a place to rewrite, and no proof that it is the smallest.

    A compiler's pattern is connected, so what lies between two needed operators is taken along without a call.
    """

    def run(self, operators: Collection[int], named: Sequence[int] = ()) -> list[int]:
        """A few operators that show the fault, or more where it needs many. `named` are those that a log points at."""
        if not self._start_at(named):
            self._needed, self._open = [], [number for number in self._prior if number in operators]
            self._find_first()
            if not self._open or self._ask.shows_as_final(self._needed):
                return self._needed
            return self._trimmed(self._grown())
        found = self._trimmed(self._grown())
        if len(found) > 1 and self._ask.shows(found[1:]):  # a hint proves nothing
            return self.run(found[1:])
        return found

    def _trimmed(self, found: list[int]) -> list[int]:
        """Other failures can hide the fault in smaller models, and so make operators look needed."""
        for number in list(found) if len(found) <= _ALWAYS_SWEPT and self._ask.is_irregular() else ():
            others = [other for other in found if other != number]
            found = others if others and self._ask.shows(others) else found
        return found

    def _start_at(self, named: Sequence[int]) -> bool:
        """Whether the first of them shows the fault: alone, with the others near it, or with their neighbours too."""
        self._needed, self._open = list(named[:1]), []
        if not named or self._ask.shows_as_final(self._needed):
            return bool(named)
        for number in named[1:]:
            way = self._way_to(number, range(len(self._neighbours)), _NAMED_STEPS)
            if way is None or len(self._needed) + len(way) > _MOST_NAMED:
                break
            self._needed += way
        group, steps = self._needed, self._steps_from_needed(_NAMED_STEPS)
        self._needed = group[:1]
        for tried in (group, list(steps)[:_NEARBY]):
            if len(tried) > 1 and self._ask.shows(tried):
                self._open, self._last_was_needed = tried[1:], tried is group
                return True
        return False

    def _grown(self) -> list[int]:
        """Adds the furthest operator that is needed, and the way to it, until those show the fault."""
        for turn in range(_MOST_GROWTHS):
            if not self._open or (turn >= _USUAL_GROWTHS and len(self._needed) + len(self._open) <= _SMALL_ENOUGH):
                break
            steps = self._steps_from_needed(len(self._neighbours), {*self._open})
            line = sorted(self._open, key=lambda number: steps.get(number, len(self._neighbours)))
            weights = [_RARELY, *(1 / rank ** (1 + (rank > _NEARBY) / 2) for rank in range(1, len(line) + 1))]
            weights[-1] += sum(weights) * (self._last_was_needed and len(line) <= _MOST_NAMED)
            # The first turn also finds out whether one operator will do with its real values.
            if self._bisect(line, weights, shortest=1 if turn else 0) is None:
                break
            furthest = self._needed.pop()
            self._needed += self._way_to(furthest, {furthest, *self._open}, _MOST_NAMED) or [furthest]
            self._open = [number for number in self._open if number not in self._needed]
            ask = self._ask.shows_as_final if len(self._needed) <= _USUAL_SIZE else self._ask.shows
            if self._open and ask(self._needed):
                return self._needed
        return [*self._needed, *self._open]

    def _way_to(self, number: int, among: Collection[int], limit: int) -> list[int] | None:
        """That operator and the fewest that join it to the needed ones. None if it takes more than `limit`."""
        steps, way = self._steps_from_needed(limit, among), []
        if number not in steps:
            return None
        while steps[number]:
            way.append(number)
            number = next(one for one in self._neighbours[number] if steps.get(one) == steps[number] - 1)
        return way


def apply_all_that_hold(changes: Sequence[AnyChange], holds: Callable[[Sequence[AnyChange]], bool]) -> list[AnyChange]:
    """Make all the changes in one call if possible, and else by halves. Returns those that lose the fault.

    `holds` tries some changes on top of those that held before.
    """
    lost: list[AnyChange] = []
    pending = [(changes, False)] if changes else []
    while pending:
        group, is_known_to_fail = pending.pop()
        if not is_known_to_fail and holds(group):
            continue
        if len(group) == 1:
            lost.append(group[0])
            continue
        front, back = group[: len(group) // 2], group[len(group) // 2 :]
        pending += [(back, True)] if holds(front) else [(back, False), (front, True)]
    return lost
