"""Turns measurements into the rules of a profile."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from npufit.graph.features import reader
from npufit.learning import learn, named, rules_of
from npufit.probing.case import Case
from npufit.probing.faults import Fault, Measured, is_healthy
from npufit.probing.result import Learned
from npufit.rules.schema import Conditions, Limit, Placement, Rule

PREFIX = "probe"
Origin = dict[str, Any]  # the keys that all rules of a run share: `source`, `seen_on` and `devices`


def learned_rules(cases: Sequence[Case], measured: Measured, faults: Sequence[Fault], origin: Origin) -> list[Learned]:
    rules = [rule for fault in faults for rule in _fault_rules(fault, measured, origin)]
    rules += [*_fusions(cases, measured, faults, origin), *_placements(cases, measured, origin)]
    return list({one.rule.id: one for one in rules}.values())


def _fault_rules(fault: Fault, measured: Measured, origin: Origin) -> list[Learned]:
    example = min(fault.cases, key=lambda case: (measured[case.name].presumed, len(case.name), case.elements))
    seen = measured[example.name]
    detail = f"In the case {example.name!r}: {seen.detail.rstrip('.')}." if seen.detail else ""
    only_on_npu = fault.kind == "wrong-result" and bool(seen.placements)
    rules = rules_of(fault.lesson, PREFIX, fault.kind, detail=detail, only_on_npu=only_on_npu, **origin)
    if fault.lesson.is_guess and example.family:  # no real model has just the shapes of the suite's cases
        rules = [rule for rule in rules if rule.evidence == "inferred"]
    return [Learned(rule, len(fault.cases), example.name) for rule in rules]


def _fusions(cases: Sequence[Case], measured: Measured, faults: Sequence[Fault], origin: Origin) -> Iterator[Learned]:
    """Operators that run on the NPU together, though one of them would not alone."""
    refusals = [one for one in faults if one.kind == "fallback" and len(one.lesson.links) == 1]
    groups = [case for case in cases if len(case.ops) > 1 and any(one.explains(case) for one in refusals)]
    fused = {case.example: case for case in groups if is_healthy(measured[case.name], "fallback")}
    apart = [case.example for case in groups if measured[case.name].status == "fallback"]
    for lesson in learn(list(fused), apart):
        if lesson.is_certain:
            measured_rule, *_ = rules_of(lesson, PREFIX, None, placement="npu", **origin)
            yield Learned(measured_rule, len(lesson.failing), fused[lesson.failing[0]].name)


def _placements(cases: Sequence[Case], measured: Measured, origin: Origin) -> Iterator[Learned]:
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
