"""Tries to refute a lesson, with fresh cases that it says will fail and that differ in all that it leaves free."""

import math
import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from npufit.probe.case import Case
from npufit.probe.families import FAMILIES, Sizes
from npufit.probe.faults import Fault, is_healthy
from npufit.probe.measuring import Measurer
from npufit.probe.suite import Suite

_LARGEST_SIZE = 128  # of one axis; as in the inner layers of a real model
_LARGEST_PLAIN_SIZE = 32  # in a family that has only a few small sizes
_LEAST_TRIED, _PLAINEST = 0.5, 0.25  # the chances that an option takes such a value; otherwise it stays
_SPARE_CASES = 1.3  # some will show nothing, as when they run on the CPU
_TRIES_A_CASE = 2


def challenge(faults: Sequence[Fault], suite: Suite, measurer: Measurer) -> tuple[list[Case], list[Fault]]:
    """The new cases, all measured, and the faults that have foretold enough of them."""
    measured = measurer.measured
    drawn: dict[int, list[Case]] = {}
    for index, fault in enumerate(faults):
        if _is_due(fault):
            measurer.progress("Testing rules", index, len(faults))
            parents = [case for case in fault.cases if not measured[case.name].presumed]
            fresh = _challengers(suite, parents, _test_for(fault, faults), _needed(fault))
            if fault.kind == "crash":  # each takes a call of its own
                drawn[index] = measurer.measure_until_one_runs(islice(fresh, _needed(fault)))
            else:
                drawn[index] = list(islice(fresh, math.ceil(_SPARE_CASES * _needed(fault))))
    cases = sorted((case for some in drawn.values() for case in some), key=lambda case: len(case.ops))
    measurer.measure(cases, "Testing rules")
    tested = []
    for index, some in drawn.items():
        fault, found = faults[index], [measured[case.name] for case in some]
        foretold = sum(one.kind == fault.kind and not one.presumed for one in found)
        if foretold >= _needed(fault) and not any(is_healthy(one, fault.kind) for one in found):
            tested.append(replace(fault, lesson=replace(fault.lesson, is_tested=True)))
    return cases, tested


def _is_due(fault: Fault) -> bool:
    """An operator that always crashes has already been run in its least alike cases."""
    lesson = fault.lesson
    return lesson.is_testable and not lesson.is_tested and (bool(lesson.borders) or fault.kind != "crash")


def _needed(fault: Fault) -> int:
    """The longer a lesson, the likelier it fits by chance, and the more it must foretell."""
    return math.ceil((2 + fault.lesson.cost) * (1 if fault.kind == "crash" else 2))


def _test_for(fault: Fault, faults: Sequence[Fault]) -> Callable[[Case], bool]:
    """Whether a case can show the fault. A crash would hide any other, and a fallback a wrong result."""
    hiding = {"wrong-result": ("crash", "fallback"), "fallback": ("crash",)}.get(fault.kind, ())
    types = {op.type for case in fault.cases for op in case.ops}
    others = [one for one in faults if one.kind in hiding and one.lesson.links[-1].op in types]
    if len(fault.lesson.links) > 1:  # fused, an operator may run on the NPU that would not alone
        others = [one for one in others if not any(map(one.explains, fault.cases))]
    return lambda case: (
        fault.explains(case) and not case.has_rare_data and not any(one.explains(case) for one in others)
    )


def _challengers(suite: Suite, parents: Sequence[Case], can_show: Callable[[Case], bool], count: int) -> Iterator[Case]:
    """Each is a failing case with one option after the other changed, as far as the lesson still holds for it."""
    if not parents:
        return
    generator = suite.generator(parents[0].name, len(parents))
    tries = Counter((case.family, name, repr(value)) for case in parents for name, value in case.choices.items())
    for _ in range(math.ceil(count * _SPARE_CASES * _TRIES_A_CASE)):
        case = generator.choice(parents)
        family = FAMILIES[case.family]
        options = suite.options(family)
        # Sizes come last, since a small case is quicker to build.
        for name in sorted(options, key=lambda name: (_is_size(name, options[name]), generator.random())):
            values, chance = options[name], generator.random()
            if chance >= _LEAST_TRIED + _PLAINEST:
                continue
            if _is_size(name, values):
                value = _any_size(values, generator)
            elif chance < _LEAST_TRIED:
                value = min(values, key=lambda one: (tries[family.name, name, repr(one)], generator.random()))
            else:
                value = values[0]
            tries[family.name, name, repr(value)] += 1
            changed = value != case.choices[name] and suite.build(family, {**case.choices, name: value})
            if changed and can_show(changed):
                case = changed
        if suite.hand_out(case.name):
            yield case


def _is_size(name: str, values: Sequence[Any]) -> bool:
    return isinstance(values, Sizes) or name in ("channels", "height", "width")


def _any_size(known: Sequence[int], generator: random.Random) -> int:
    largest = min(max(known), _LARGEST_SIZE) if isinstance(known, Sizes) else _LARGEST_PLAIN_SIZE
    return round(math.exp(generator.uniform(math.log(min(known)), math.log(largest))))
