"""Explains the failing cases by as few lessons as will do."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import inf

from npufit.learning import FEW_EXAMPLES, Example, Lesson, learn
from npufit.probing.case import Case
from npufit.probing.result import Measurement
from npufit.rules.schema import Kind

_KINDS: tuple[Kind, ...] = ("wrong-result", "crash", "fallback")
_PLAIN_FORMS_A_SUBJECT = 6
Measured = Mapping[str, Measurement]  # by the case's name


@dataclass(frozen=True, eq=False)
class Fault:
    kind: Kind
    lesson: Lesson
    cases: list[Case]

    def explains(self, case: Case) -> bool:
        if not self.lesson.is_certain and not case.has_rare_data and case not in self.cases:
            return False
        return any(map(self.lesson.holds, case.members if len(self.lesson.links) == 1 else [case.example]))


def find_faults(cases: Sequence[Case], measured: Measured, tested: Sequence[Fault] = ()) -> list[Fault]:
    """The `tested` faults stay as they are, unless a case refutes them. Others are learned from what those leave.

    Single operators come first: several together get a lesson only for what their parts do not explain.
    """
    found: list[Fault] = []
    for kind in _KINDS:
        failing = [case for case in cases if measured[case.name].kind == kind]
        healthy = [case for case in cases if is_healthy(measured[case.name], kind)]
        blamed = {case: _blamed(case, measured[case.name]) for case in failing}
        found += filter(None, (_upheld(fault, blamed, healthy) for fault in tested if fault.kind == kind))
        singles = [case for case in failing if len(case.ops) == 1]
        plain = _unexplained([case for case in singles if not case.has_rare_data], found, kind)
        found += _learned(kind, {case: blamed[case] for case in plain}, healthy)
        # No feature shows rare data, so a rule for it can only be a suspicion.
        rare = _unexplained([case for case in singles if case.has_rare_data], found, kind)
        healthy_on_rare = [case for case in healthy if case.has_rare_data]
        for fault in _learned(kind, {case: blamed[case] for case in rare}, healthy_on_rare, few=inf):
            found.append(replace(fault, lesson=replace(fault.lesson, is_certain=False)))
        groups = _unexplained([case for case in failing if len(case.ops) > 1], found, kind)
        found += _learned(kind, {case: blamed[case] for case in groups}, healthy)
    return found


def plainest_forms(faults: Sequence[Fault], cases: Sequence[Case], measured: Measured) -> list[Fault]:
    """Where only guesses or sizes explain wrong results: lessons that keep all settings of the plainest such cases.

    Real models mostly have those settings. Each of these lessons is a guess too, until it is tested at other sizes.
    """
    wrong = [fault for fault in faults if fault.kind == "wrong-result" and fault.lesson.is_certain]
    trusted = [fault for fault in wrong if not fault.lesson.is_guess and not fault.lesson.blames_size]
    guessed = dict.fromkeys(case for fault in wrong if fault not in trusted for case in fault.cases)
    found: list[Fault] = []
    for case in sorted(guessed, key=lambda case: (len(case.example.traits), len(case.name))):
        has_enough = sum(fault.cases[0].subject == case.subject for fault in found) >= _PLAIN_FORMS_A_SUBJECT
        if has_enough or any(fault.explains(case) for fault in (*trusted, *found)):
            continue
        (lesson,) = learn([case.example], [])
        alike = (one for one in cases if one.subject == case.subject)
        healthy = [one.example for one in alike if is_healthy(measured[one.name], "wrong-result")]
        if not any(map(lesson.holds, healthy)):
            found.append(Fault("wrong-result", replace(lesson, healthy=tuple(healthy), is_local=True), [case]))
    return found


def is_healthy(measurement: Measurement, kind: Kind) -> bool:
    """Whether it speaks against a fault of this kind."""
    if kind == "wrong-result":
        return measurement.status == "right" and not measurement.is_faint
    if kind == "fallback":
        placements = set(measurement.placements)
        return bool(placements & {"npu", "gpu", "hybrid"}) and "cpu" not in placements
    return measurement.kind != "crash"


def _blamed(case: Case, measurement: Measurement) -> Example:
    """Of several operators, a fallback concerns only those on the CPU."""
    on_cpu = [op for op, placement in zip(case.ops, measurement.placements) if placement == "cpu"]
    return Example(*on_cpu) if measurement.status == "fallback" and len(on_cpu) < len(case.ops) else case.example


def _unexplained(failing: Sequence[Case], found: Sequence[Fault], kind: Kind) -> list[Case]:
    same = [fault for fault in found if fault.kind == kind]
    # An operator that is wrong alone may crash in company.
    related = [fault for fault in found if (fault.kind == "fallback") == (kind == "fallback")]
    return [case for case in failing if not any(one.explains(case) for one in (related if case.ops[1:] else same))]


def _learned(
    kind: Kind, failing: Mapping[Case, Example], healthy: Sequence[Case], few: float = FEW_EXAMPLES
) -> list[Fault]:
    subjects = {" > ".join(link.op for link in example.links) for example in failing.values()}
    subjects |= {case.subject for case in failing}
    others = [case.example for case in healthy if case.subject in subjects]
    case_of = {example: case for case, example in failing.items()}
    lessons = learn(list(case_of), others, few=few)
    return [Fault(kind, lesson, [case_of[example] for example in lesson.failing]) for lesson in lessons]


def _upheld(fault: Fault, failing: Mapping[Case, Example], healthy: Sequence[Case]) -> Fault | None:
    """The fault with all the cases that it explains by now, or None when one refutes it."""
    lesson, subjects = fault.lesson, {case.subject for case in fault.cases}
    if any(lesson.holds(case.example) for case in healthy if case.subject in subjects):
        return None
    own = {case: example for case, example in failing.items() if case.subject in subjects and lesson.holds(example)}
    return Fault(fault.kind, replace(lesson, failing=tuple(own.values())), list(own)) if own else None
