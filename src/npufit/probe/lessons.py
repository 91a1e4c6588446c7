"""Turns measurements into the rules of a profile."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from npufit.check.learning import FEW_EXAMPLES, Example, Lesson, learn, named
from npufit.graph.features import reader
from npufit.probe.case import Case
from npufit.probe.result import Learned, Measurement
from npufit.targets.schema import Conditions, Kind, Limit, Placement, Rule

PREFIX = "probe"
_KINDS: tuple[Kind, ...] = ("wrong-result", "crash", "fallback")
_ALWAYS_NARROW = 1 << 30


@dataclass(frozen=True)
class Fault:
    kind: Kind
    lesson: Lesson
    cases: list[Case]

    def explains(self, case: Case) -> bool:
        if not self.lesson.is_certain and not case.has_rare_data and case not in self.cases:
            return False
        return any(map(self.lesson.holds, case.members if len(self.lesson.links) == 1 else [case.example]))


def faults(cases: Sequence[Case], measured: Mapping[str, Measurement]) -> list[Fault]:
    """Single operators first: several together get a rule only for what their parts do not explain."""
    found: list[Fault] = []
    for kind in _KINDS:
        failing = [case for case in cases if measured[case.name].kind == kind]
        healthy = [case for case in cases if _is_healthy(measured[case.name], kind)]
        for is_single, is_rare in ((True, False), (True, True), (False, False)):
            # A part that misbehaves alone can crash or be wrong in company.
            known = [one for one in found if one.kind == kind or (not is_single and "fallback" not in (one.kind, kind))]
            fresh = [case for case in failing if (len(case.ops) == 1, case.has_rare_data) == (is_single, is_rare)]
            fresh = [case for case in fresh if not any(one.explains(case) for one in known)]
            subjects = {case.subject for case in fresh}
            others = [case for case in healthy if case.subject in subjects and (case.has_rare_data or not is_rare)]
            examples = [_blamed(case, measured[case.name]) for case in fresh]
            if kind == "fallback" and not is_single:
                ops = {example.links[0].op for example in examples if len(example.links) == 1}
                others += [case for case in healthy if case.subject in ops]
            few = _ALWAYS_NARROW if is_rare else FEW_EXAMPLES
            for lesson in learn(examples, [case.example for case in others], few=few):
                sure = replace(lesson, is_certain=lesson.is_certain and not is_rare)
                found.append(Fault(kind, sure, [fresh[index] for index in lesson.covered]))
    return found


def _is_healthy(measurement: Measurement, kind: Kind) -> bool:
    if kind == "wrong-result":
        return measurement.status == "right" and not measurement.is_faint
    if kind == "fallback":
        return (
            bool({"npu", "gpu", "hybrid"}.intersection(measurement.placements)) and "cpu" not in measurement.placements
        )
    return measurement.kind != "crash"


def _blamed(case: Case, measurement: Measurement) -> Example:
    """Of several operators, a fallback concerns only those on the CPU."""
    on_cpu = [op for op, placement in zip(case.ops, measurement.placements) if placement == "cpu"]
    return Example(*on_cpu) if measurement.status == "fallback" and len(on_cpu) < len(case.ops) else case.example


def learned_rules(cases: Sequence[Case], measured: Mapping[str, Measurement], **origin: Any) -> list[Learned]:
    """`origin` holds the keys that all rules share: `source`, `seen_on` and `devices`."""
    found = faults(cases, measured)
    rules = [_fault_rule(fault, measured, origin) for fault in found]
    rules += [*_fusions(cases, measured, found, origin), *_placements(cases, measured, origin)]
    return list({one.rule.id: one for one in rules}.values())


def _fault_rule(fault: Fault, measured: Mapping[str, Measurement], origin: dict[str, Any]) -> Learned:
    example = min(fault.cases, key=lambda case: (measured[case.name].presumed, len(case.name), case.elements))
    seen = measured[example.name]
    message = fault.lesson.message(fault.kind)
    if seen.detail:
        message += f" In the case {example.name!r}: {seen.detail.rstrip('.')}."
    only_on_npu = fault.kind == "wrong-result" and bool(seen.placements)
    rule = fault.lesson.rule(PREFIX, fault.kind, message=message, only_on_npu=only_on_npu, **origin)
    return Learned(rule, len(fault.cases), example.name)


def _fusions(
    cases: Sequence[Case], measured: Mapping[str, Measurement], found: list[Fault], origin: dict[str, Any]
) -> Iterator[Learned]:
    """Operators that run on the NPU together, though one of them would not alone."""
    refusals = [one for one in found if one.kind == "fallback" and len(one.lesson.links) == 1]
    groups = [case for case in cases if len(case.ops) > 1 and any(one.explains(case) for one in refusals)]
    fused = [case for case in groups if _is_healthy(measured[case.name], "fallback")]
    apart = [case.example for case in groups if measured[case.name].status == "fallback"]
    for lesson in learn([case.example for case in fused], apart):
        if lesson.is_certain:
            rule = lesson.rule(PREFIX, None, placement="npu", **origin)
            yield Learned(rule, len(lesson.covered), fused[lesson.covered[0]].name)


def _placements(
    cases: Sequence[Case], measured: Mapping[str, Measurement], origin: dict[str, Any]
) -> Iterator[Learned]:
    """Where operators run when no other rule objects, within the forms, types and ranks that were probed."""
    placed: dict[tuple[str, bool], list[Case]] = defaultdict(list)
    for case in cases:
        if len(case.ops) == 1 and set(measured[case.name].placements) - {"cpu", "unknown"}:
            placed[case.subject, case.ops[0].is_quantized].append(case)
    alike: dict[tuple[Placement, bool, int, tuple[str, ...]], list[Case]] = defaultdict(list)
    for (_, is_quantized), some in placed.items():
        ((placement, _),) = Counter(measured[case.name].placements[0] for case in some).most_common(1)
        rank = max(tensor.rank for case in some for tensor in (*case.ops[0].inputs, *case.ops[0].outputs))
        types = {str(reader("in0.code_type" if is_quantized else "in0.dtype")(case.ops[0])) for case in some}
        alike[placement, is_quantized, rank, tuple(sorted(types))] += some
    for (placement, is_quantized, rank, names), some in alike.items():
        when: Conditions = {"quantized": is_quantized, "in0.static": True, "highest_rank": Limit(max=rank)}
        when["in0.code_type" if is_quantized else "in0.dtype"] = list(names)
        ops = sorted({case.subject for case in some})
        rule = Rule(id="", evidence="measured", ops=ops, when=when, otherwise=True, placement=placement, **origin)
        yield Learned(named(rule, PREFIX), len(some), some[0].name)
