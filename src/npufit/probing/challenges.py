"""Tries to refute a lesson with fresh cases that, by its word, must fail.

The likeliest to pass are healthy cases that one change has moved just inside the lesson. Failing cases at other sizes
make up the number.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from npufit.learning.examples import SIZE
from npufit.learning.literals import Literal
from npufit.probing.case import Case
from npufit.probing.families import FAMILIES, Sizes
from npufit.probing.faults import Fault, Measured, is_healthy
from npufit.probing.measuring import Measurer
from npufit.probing.suite import Choices, Suite

_LARGEST_SIZE = 96  # of one axis, as in the inner layers of a real model
_LARGEST_PLAIN_SIZE = 32  # in a family that has only a few small sizes
_MOST_ELEMENTS = 60_000  # of a case that is given other sizes
_MOST_NEAR_MISSES = 48
_AXES = ("channels", "height", "width")
_SPARE_CASES = 1.25  # some will show nothing, as when the reference is in doubt
_HIDDEN_BY = {"wrong-result": ("crash", "fallback"), "fallback": ("crash",), "crash": ()}


def challenge(
    faults: Sequence[Fault], cases: Sequence[Case], suite: Suite, measurer: Measurer
) -> tuple[list[Case], list[Fault]]:
    """The new cases, all measured, and the faults that have foretold enough of them."""
    drawn: list[tuple[Fault, list[Case]]] = []
    due = [fault for fault in faults if _is_due(fault, measurer.measured)]
    for index, fault in enumerate(due):
        measurer.progress("Testing rules", index, len(due))
        challenger, needed = _Challenger(fault, faults, suite, measurer.measured), _needed(fault)
        if fault.kind == "crash":  # each takes a call of its own
            drawn.append((fault, measurer.measure_until_one_runs(challenger.cases(cases, needed))))
        else:
            drawn.append((fault, list(challenger.cases(cases, math.ceil(_SPARE_CASES * needed)))))
    fresh = sorted((case for _, some in drawn for case in some), key=lambda case: len(case.ops))
    measurer.measure(fresh, "Testing rules")
    tested = []
    for fault, some in drawn:
        found = [measurer.measured[case.name] for case in some]
        foretold = sum(one.kind == fault.kind and not one.presumed for one in found)
        if foretold >= _needed(fault) and not any(is_healthy(one, fault.kind) for one in found):
            tested.append(replace(fault, lesson=replace(fault.lesson, is_tested=True)))
    return fresh, tested


def _is_due(fault: Fault, measured: Measured) -> bool:
    lesson = fault.lesson
    if fault.kind == "crash" and not lesson.borders:  # its least alike cases have been run already
        return False
    return lesson.is_testable and not lesson.is_tested and any(not measured[case.name].presumed for case in fault.cases)


def _needed(fault: Fault) -> int:
    """The longer a lesson, the likelier it fits by chance, and the more it must foretell."""
    doubt = SIZE if fault.lesson.is_local else fault.lesson.cost
    return math.ceil((2 + doubt) * (1 if fault.kind == "crash" else 2))


class _Challenger:
    def __init__(self, fault: Fault, faults: Sequence[Fault], suite: Suite, measured: Measured) -> None:
        self._fault, self._suite, self._measured = fault, suite, measured
        self._failing = [case for case in fault.cases if not measured[case.name].presumed]
        self._random = suite.generator(self._failing[0].name, len(self._failing))
        self._tries = Counter(setting for case in self._failing for setting in _settings(case.choices))
        # Only those that are seen to hide it: fused, an operator may run on the NPU that would not alone.
        hiding = (one for one in faults if one.kind in _HIDDEN_BY[fault.kind])
        self._hiding = [one for one in hiding if not any(map(one.explains, self._failing))]

    def cases(self, known: Sequence[Case], count: int) -> Iterator[Case]:
        families = dict.fromkeys(case.family for case in self._failing)
        entering = chain.from_iterable(self._from_healthy(family, known) for family in families)
        from_healthy = islice((case for case in entering if self._suite.hand_out(case.name)), count * 2 // 3 + 1)
        resized = (self._resized(self._random.choice(self._failing)) for _ in range(3 * count))
        return islice(chain(from_healthy, (case for case in resized if self._suite.hand_out(case.name))), count)

    def _from_healthy(self, family: str, known: Sequence[Case]) -> Iterator[Case]:
        """Those with settings that the fewest failing cases have come first."""
        wanted = list(self._one_change_away(family, known))
        self._random.shuffle(wanted)
        while wanted:
            wanted.sort(key=self._novelty)
            case = None
            while wanted and case is None:
                case = self._built(family, wanted.pop())
            if case:
                self._tries.update(_settings(case.choices))
                yield self._resized(case) if self._random.random() < 0.5 else case

    def _one_change_away(self, family: str, known: Sequence[Case]) -> Iterator[Choices]:
        """Healthy cases that break just one condition, each with every change that may mend it."""
        lesson, options = self._fault.lesson, self._suite.options(FAMILIES[family])
        own = (case for case in known if case.family == family and not case.has_rare_data)
        healthy = [case for case in own if is_healthy(self._measured[case.name], self._fault.kind)]
        broken = [(case, [one for one in lesson.conditions if not one.holds(case.example)]) for case in healthy]
        near_misses = [
            (case, some[0]) for case, some in broken if len(some) == 1 and case.example.links == lesson.links
        ]
        near_misses.sort(key=lambda miss: -self._novelty(miss[0].choices))
        inside = next(case for case in self._failing if case.family == family)
        levers = self._levers(inside) if near_misses else {}
        for case, condition in near_misses[:_MOST_NEAR_MISSES]:
            for name in levers[condition]:
                values = _usual(options[name])
                values += [inside.choices[name]] if inside.choices[name] not in values else []
                yield from ({**case.choices, name: value} for value in values)

    def _levers(self, inside: Case) -> dict[Literal, list[str]]:
        """For each condition, the options that change its feature."""
        family, conditions = FAMILIES[inside.family], self._fault.lesson.conditions
        levers: dict[Literal, list[str]] = {condition: [] for condition in conditions}
        for name, values in self._suite.options(family).items():
            built = (self._suite.build(family, {**inside.choices, name: value}) for value in _usual(values))
            examples = [case.example for case in built if case]
            for condition in conditions:
                if any(one.values.get(condition.key) != inside.example.values.get(condition.key) for one in examples):
                    levers[condition].append(name)
        return levers

    def _resized(self, case: Case) -> Case:
        """With each size drawn anew, as far as the lesson still holds."""
        most_elements = max(_MOST_ELEMENTS, case.elements)
        sizes = [item for item in FAMILIES[case.family].options.items() if _is_size(*item)]
        for name, known in self._random.sample(sizes, len(sizes)):
            largest = min(max(known), _LARGEST_SIZE) if isinstance(known, Sizes) else _LARGEST_PLAIN_SIZE
            size = round(math.exp(self._random.uniform(math.log(min(known)), math.log(largest))))
            changed = self._built(case.family, {**case.choices, name: size})
            if changed and changed.elements <= most_elements:
                case = changed
        return case

    def _built(self, family: str, choices: Choices) -> Case | None:
        """None also when the case could not show the fault."""
        case = self._suite.build(FAMILIES[family], choices)
        if case is None or case.has_rare_data or not self._fault.explains(case):
            return None
        return None if any(one.explains(case) for one in self._hiding) else case

    def _novelty(self, choices: Choices) -> float:
        return sum(1 / (1 + self._tries[setting]) ** 2 for setting in _settings(choices))


def _settings(choices: Choices) -> list[tuple[str, str]]:
    return [(name, repr(value)) for name, value in choices.items() if name not in _AXES]


def _usual(values: Sequence[Any]) -> list[Any]:
    """Each once, and without the extreme size."""
    usual = values[:-1] if isinstance(values, Sizes) else values
    return list({repr(value): value for value in usual}.values())


def _is_size(name: str, values: Sequence[Any]) -> bool:
    return isinstance(values, Sizes) or name in _AXES
