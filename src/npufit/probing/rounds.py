"""What follows the first cases: rounds that look for the border of each fault, then rounds that test its hypothesis.

A test tries to refute a hypothesis with fresh cases that must fail if it is true. The likeliest to pass are healthy
cases that one change has moved just inside it. Failing cases at other sizes make up the number.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice

from npufit.learning.conditions import Condition
from npufit.learning.examples import SIZE
from npufit.probing.case import Case
from npufit.probing.causes import Cause, Measured, find_causes, is_healthy, plainest_forms
from npufit.probing.families import FAMILIES, Sizes, usual
from npufit.probing.measuring import Measurer
from npufit.probing.result import CaseVerdict
from npufit.probing.suite import Choices, Suite
from npufit.probing.verdicts import allow_for_loud_noise

_CLOSER_ROUNDS, _TESTING_ROUNDS = 3, 3
_NEIGHBOURS = {"wrong-result": 32, "crash": 16, "fallback": 8}  # new cases a round, around each such fault
_MOST_A_FAMILY = 64
_LARGEST_SIZE = 96  # of one axis, as in the inner layers of a real model
_LARGEST_PLAIN_SIZE = 32  # in a family that has only a few small sizes
_MOST_ELEMENTS = 60_000  # of a case that is given other sizes
_MOST_NEAR_MISSES = 48
_AXES = ("channels", "height", "width")
_SPARE_CASES = 1.25  # some will show nothing, as when the reference is in doubt
_HIDDEN_BY = {"wrong-result": ("crash", "fallback"), "fallback": ("crash",), "crash": ()}


class Rounds:
    def __init__(self, suite: Suite, measurer: Measurer, cases: Sequence[Case]) -> None:
        self._suite, self._measurer, self._measured = suite, measurer, measurer.measured
        self.cases = list(cases)
        self.tested: list[Cause] = []

    def run(self, *, is_quick: bool) -> None:
        self._look_closer(1 if is_quick else _CLOSER_ROUNDS)
        for _ in range(_TESTING_ROUNDS):
            if not self._test(find_causes(self.cases, self._measured, self.tested)):
                break
        causes = find_causes(self.cases, self._measured, self.tested)
        if narrow := plainest_forms(causes, self.cases, self._measured):
            self._test(
                [*(cause for cause in causes if cause.kind != "wrong-result" or cause.hypothesis.is_tested), *narrow]
            )

    def _test(self, causes: Sequence[Cause]) -> bool:
        """Runs fresh cases for each untested cause, and notes those that pass. Returns whether there were any cases."""
        measured, due = self._measured, [cause for cause in causes if _is_due(cause, self._measured)]
        drawn: dict[Cause, list[Case]] = {}
        for index, cause in enumerate(due):
            self._measurer.progress("Testing rules", index, len(due))
            challenger, needed = _Challenger(cause, causes, self._suite, measured), _needed(cause)
            if cause.kind == "crash":  # each takes a call of its own
                drawn[cause] = self._measurer.measure_until_one_runs(challenger.cases(self.cases, needed))
            else:
                drawn[cause] = list(challenger.cases(self.cases, math.ceil(_SPARE_CASES * needed)))
        fresh = sorted(chain(*drawn.values()), key=lambda case: len(case.ops))
        self._measurer.measure(fresh, "Testing rules")
        self.tested = [cause for cause in causes if cause.hypothesis.is_tested]
        for cause, some in drawn.items():
            found = [measured[case.name] for case in some]
            predicted = sum(one.kind == cause.kind and not one.presumed for one in found)
            if predicted >= _needed(cause) and not any(is_healthy(one, cause.kind) for one in found):
                self.tested.append(replace(cause, hypothesis=replace(cause.hypothesis, is_tested=True)))
        self._add(fresh, "Testing rules")
        return bool(fresh)

    def _look_closer(self, rounds: int) -> None:
        """More cases around each fault, for as long as its hypothesis fails to predict them."""
        fresh = self.cases
        causes: list[Cause] = []
        for _ in range(rounds):
            surprising = {case.family for case in fresh if _is_surprise(case, self._measured[case.name], causes)}
            causes = find_causes(self.cases, self._measured)
            fresh = self._neighbours(causes, surprising)
            self._add(fresh, "Looking closer")

    def _add(self, fresh: Sequence[Case], task: str) -> None:
        self._measurer.measure(fresh, task)
        self.cases = [*self.cases, *fresh]
        self._measurer.measure_if_no_longer_presumed(self.cases, task)
        allow_for_loud_noise(self.cases, self._measured)

    def _neighbours(self, causes: Sequence[Cause], families: set[str]) -> list[Case]:
        healthy = defaultdict(list)
        for case in self.cases:
            if self._measured[case.name].status == "right":
                healthy[case.family].append(case)
        fresh: list[Case] = []
        spent: Counter[str] = Counter()
        for cause in (cause for cause in causes if cause.hypothesis.borders or len(cause.hypothesis.links) > 1):
            by_family = defaultdict(list)
            for case in cause.cases:
                if case.family in families and not self._measured[case.name].presumed:
                    by_family[case.family].append(case)
            for family, failing in by_family.items():
                count = min(_NEIGHBOURS[cause.kind], _MOST_A_FAMILY - spent[family])
                fresh += self._suite.around(failing, healthy[family], count)
                spent[family] += count
        return sorted(fresh, key=lambda case: len(case.ops))


def _is_surprise(case: Case, found: CaseVerdict, known: Sequence[Cause]) -> bool:
    kinds = {cause.kind for cause in known if cause.explains(case)}
    return found.kind not in kinds if found.kind else bool(kinds) and found.status == "right" and not found.is_faint


def _is_due(cause: Cause, measured: Measured) -> bool:
    hypothesis = cause.hypothesis
    if cause.kind == "crash" and not hypothesis.borders:  # its least alike cases have been run already
        return False
    if any(measured[case.name].hung for case in cause.cases):  # each fresh case would be waited for in vain
        return False
    return (
        hypothesis.is_testable
        and not hypothesis.is_tested
        and any(not measured[case.name].presumed for case in cause.cases)
    )


def _needed(cause: Cause) -> int:
    """How many fresh cases it must predict: the more, the longer it is, since it may then fit by chance."""
    doubt = SIZE if cause.hypothesis.is_local else cause.hypothesis.cost
    return math.ceil((2 + doubt) * (1 if cause.kind == "crash" else 2))


class _Challenger:
    """Makes the fresh cases that test one cause."""

    def __init__(self, cause: Cause, causes: Sequence[Cause], suite: Suite, measured: Measured) -> None:
        self._cause, self._suite, self._measured = cause, suite, measured
        self._failing = [case for case in cause.cases if not measured[case.name].presumed]
        self._random = suite.generator(self._failing[0].name, len(self._failing))
        self._tries = Counter(setting for case in self._failing for setting in _settings(case.choices))
        # Only those that are seen to hide it: fused, an operator may run on the NPU that would not alone.
        hiding = (one for one in causes if one.kind in _HIDDEN_BY[cause.kind])
        self._hiding = [one for one in hiding if not any(map(one.explains, self._failing))]

    def cases(self, known: Sequence[Case], count: int) -> Iterator[Case]:
        families = dict.fromkeys(case.family for case in self._failing)
        entering = chain.from_iterable(self._from_healthy(family, known) for family in families)
        from_healthy = islice((case for case in entering if self._suite.hand_out(case.name)), count * 2 // 3 + 1)
        resized = (self._resized(self._random.choice(self._failing)) for _ in range(3 * count))
        return islice(chain(from_healthy, (case for case in resized if self._suite.hand_out(case.name))), count)

    def _from_healthy(self, family: str, known: Sequence[Case]) -> Iterator[Case]:
        """Healthy cases, changed so that the hypothesis holds. Settings that few failing cases have come first."""
        wanted = list(self._one_change_away(family, known))
        self._random.shuffle(wanted)
        wanted.sort(key=self._novelty)
        while wanted:
            if case := self._built(family, wanted.pop()):
                self._tries.update(_settings(case.choices))
                yield self._resized(case) if self._random.random() < 0.5 else case
                wanted.sort(key=self._novelty)

    def _one_change_away(self, family: str, known: Sequence[Case]) -> Iterator[Choices]:
        """Healthy cases that break just one condition, each with every change that may mend it."""
        hypothesis, options = self._cause.hypothesis, self._suite.options(FAMILIES[family])
        own = (case for case in known if case.family == family and not case.has_rare_data)
        healthy = [case for case in own if is_healthy(self._measured[case.name], self._cause.kind)]
        broken = [(case, [one for one in hypothesis.conditions if not one.holds(case.example)]) for case in healthy]
        near_misses = [
            (case, some[0]) for case, some in broken if len(some) == 1 and case.example.links == hypothesis.links
        ]
        near_misses.sort(key=lambda miss: -self._novelty(miss[0].choices))
        inside = next(case for case in self._failing if case.family == family)
        levers = self._levers(inside) if near_misses else {}
        for case, condition in near_misses[:_MOST_NEAR_MISSES]:
            for name in levers[condition]:
                values = _distinct([*usual(options[name]), inside.choices[name]])
                yield from ({**case.choices, name: value} for value in values)

    def _levers(self, inside: Case) -> dict[Condition, list[str]]:
        """For each condition, the options that change its feature."""
        family, conditions = FAMILIES[inside.family], self._cause.hypothesis.conditions
        levers: dict[Condition, list[str]] = {condition: [] for condition in conditions}
        for name, values in self._suite.options(family).items():
            built = (self._suite.build(family, {**inside.choices, name: value}) for value in _distinct(usual(values)))
            examples = [case.example for case in built if case]
            for condition in conditions:
                if any(one.values.get(condition.key) != inside.example.values.get(condition.key) for one in examples):
                    levers[condition].append(name)
        return levers

    def _resized(self, case: Case) -> Case:
        """The case with each size drawn anew, as far as the hypothesis still holds."""
        most_elements = max(_MOST_ELEMENTS, case.elements)
        options = FAMILIES[case.family].options.items()
        sizes = [(name, known) for name, known in options if isinstance(known, Sizes) or name in _AXES]
        for name, known in self._random.sample(sizes, len(sizes)):
            largest = min(max(known), _LARGEST_SIZE) if isinstance(known, Sizes) else _LARGEST_PLAIN_SIZE
            size = round(math.exp(self._random.uniform(math.log(min(known)), math.log(largest))))
            changed = self._built(case.family, {**case.choices, name: size})
            if changed and changed.elements <= most_elements:
                case = changed
        return case

    def _built(self, family: str, choices: Choices) -> Case | None:
        """The case with these choices, or None when there is none or it could not show the fault."""
        case = self._suite.build(FAMILIES[family], choices)
        if case is None or case.has_rare_data or not self._cause.explains(case):
            return None
        return None if any(one.explains(case) for one in self._hiding) else case

    def _novelty(self, choices: Choices) -> float:
        return sum(1 / (1 + self._tries[setting]) ** 2 for setting in _settings(choices))


def _settings(choices: Choices) -> list[tuple[str, str]]:
    return [(name, repr(value)) for name, value in choices.items() if name not in _AXES]


def _distinct(values: Sequence[object]) -> list[object]:
    return list({repr(value): value for value in values}.values())
