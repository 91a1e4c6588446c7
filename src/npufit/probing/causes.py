"""Explains the failing cases by as few hypotheses as will do, and turns those into the rules of a profile."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import Any

from npufit.graph.features import reader
from npufit.learning import FEW_EXAMPLES, Example, Hypothesis, learn, named, rules_of
from npufit.learning.reach import reach
from npufit.probing.case import Case
from npufit.probing.result import CaseVerdict, LearnedRule
from npufit.rules.schema import Conditions, Kind, Limit, Placement, Rule

_KINDS: tuple[Kind, ...] = ("wrong-result", "crash", "fallback")
_PLAIN_FORMS_A_SUBJECT = 6
FEW_CRASHES = 2  # of one subject; they may be chance
Measured = Mapping[str, CaseVerdict]  # by the case's name
BySubject = Mapping[str, Sequence[Case]]
COMMAND = "probe"  # the author of the rules, with which their ids begin
SharedKeys = dict[str, Any]  # the keys that all rules of a run share: `source`, `seen_on` and `devices`


@dataclass(frozen=True, eq=False)
class Cause:
    """A hypothesis, and the failing cases that it explains."""

    kind: Kind
    hypothesis: Hypothesis
    cases: list[Case]

    def explains(self, case: Case) -> bool:
        if not self.hypothesis.is_certain and not case.has_rare_data and case not in self.cases:
            return False
        return case.matches(self.hypothesis)


def find_causes(cases: Sequence[Case], measured: Measured, tested: Sequence[Cause] = ()) -> list[Cause]:
    """Explains every failing case. The `tested` causes stay as they are, unless a case refutes them.

    Single operators come first: several together get a hypothesis only for what their parts do not explain.
    """
    found: list[Cause] = []
    for kind in _KINDS:
        failing = [case for case in cases if measured[case.name].kind == kind]
        healthy = [case for case in cases if is_healthy(measured[case.name], kind)]
        blamed = {case: _blamed(case, measured[case.name]) for case in failing}
        found += filter(None, (_upheld(cause, blamed, healthy) for cause in tested if cause.kind == kind))
        singles = [case for case in failing if len(case.ops) == 1]
        plain = _unexplained([case for case in singles if not case.has_rare_data], found, kind)
        found += _learned(kind, {case: blamed[case] for case in plain}, healthy)
        # No feature shows rare data, so a rule for it can only be a suspicion.
        rare = _unexplained([case for case in singles if case.has_rare_data], found, kind)
        healthy_on_rare = [case for case in healthy if case.has_rare_data]
        for cause in _learned(kind, {case: blamed[case] for case in rare}, healthy_on_rare, few=inf):
            found.append(replace(cause, hypothesis=replace(cause.hypothesis, is_certain=False)))
        groups = _unexplained([case for case in failing if len(case.ops) > 1], found, kind)
        found += _learned(kind, {case: blamed[case] for case in groups}, healthy)
    return found


def plainest_forms(causes: Sequence[Cause], cases: Sequence[Case], measured: Measured) -> list[Cause]:
    """Where only guesses or sizes explain wrong results: hypotheses that keep all settings of the plainest such cases.

    Real models mostly have those settings. Each of these hypotheses is a guess too, until it is tested at other sizes.
    """
    wrong = [cause for cause in causes if cause.kind == "wrong-result" and cause.hypothesis.is_certain]
    trusted = [cause for cause in wrong if not cause.hypothesis.is_guess and not cause.hypothesis.blames_size]
    guessed = dict.fromkeys(case for cause in wrong if cause not in trusted for case in cause.cases)
    found: list[Cause] = []
    for case in sorted(guessed, key=lambda case: (len(case.example.traits), len(case.name))):
        has_enough = sum(cause.cases[0].subject == case.subject for cause in found) >= _PLAIN_FORMS_A_SUBJECT
        if has_enough or any(cause.explains(case) for cause in (*trusted, *found)):
            continue
        (hypothesis,) = learn([case.example], [])
        alike = (one for one in cases if one.subject == case.subject)
        healthy = [one.example for one in alike if is_healthy(measured[one.name], "wrong-result")]
        if not any(map(hypothesis.holds, healthy)):
            found.append(Cause("wrong-result", replace(hypothesis, healthy=tuple(healthy), is_local=True), [case]))
    return found


def is_healthy(verdict: CaseVerdict, kind: Kind) -> bool:
    """Whether it speaks against a fault of this kind."""
    if kind == "wrong-result":
        return verdict.status == "right" and not verdict.is_faint
    if kind == "fallback":
        placements = set(verdict.placements)
        return bool(placements & {"npu", "gpu", "hybrid"}) and "cpu" not in placements
    return verdict.kind != "crash"


def _blamed(case: Case, verdict: CaseVerdict) -> Example:
    """The operators at fault: all of the case's, or for a fallback those on the CPU."""
    on_cpu = [op for op, placement in zip(case.ops, verdict.placements) if placement == "cpu"]
    return Example(*on_cpu) if verdict.status == "fallback" and len(on_cpu) < len(case.ops) else case.example


def _unexplained(failing: Sequence[Case], found: Sequence[Cause], kind: Kind) -> list[Case]:
    same = [cause for cause in found if cause.kind == kind]
    # An operator that is wrong alone may crash in company.
    related = [cause for cause in found if (cause.kind == "fallback") == (kind == "fallback")]
    return [case for case in failing if not any(one.explains(case) for one in (related if case.ops[1:] else same))]


def _learned(
    kind: Kind, failing: Mapping[Case, Example], healthy: Sequence[Case], few: float = FEW_EXAMPLES
) -> list[Cause]:
    subjects = {" > ".join(link.op for link in example.links) for example in failing.values()}
    subjects |= {case.subject for case in failing}
    others = [case.example for case in healthy if case.subject in subjects]
    case_of = {example: case for case, example in failing.items()}
    hypotheses = learn(list(case_of), others, few=few)
    return [Cause(kind, hypothesis, [case_of[example] for example in hypothesis.failing]) for hypothesis in hypotheses]


def _upheld(cause: Cause, failing: Mapping[Case, Example], healthy: Sequence[Case]) -> Cause | None:
    """The cause with all the cases that it explains by now, or None when one refutes it."""
    hypothesis, subjects = cause.hypothesis, {case.subject for case in cause.cases}
    if any(hypothesis.holds(case.example) for case in healthy if case.subject in subjects):
        return None
    own = {case: example for case, example in failing.items() if case.subject in subjects and hypothesis.holds(example)}
    return Cause(cause.kind, replace(hypothesis, failing=tuple(own.values())), list(own)) if own else None


def learned_rules(
    cases: Sequence[Case],
    measured: Measured,
    tested: Sequence[Cause],
    shared_keys: SharedKeys,
    unreached: Sequence[Case] | None = None,
) -> list[LearnedRule]:
    """The rules for the faults, for the fusions that avoid a fallback, and for the placement of all else.

    `unreached` is None once a run has ended. Until then, a rule is measured only if it is confirmed, and only for
    settings that have been run.
    """
    causes = find_causes(cases, measured, tested)
    waiting, by_subject = _by_subject(unreached or ()), _by_subject(cases)
    if unreached is not None:
        causes = [_provisional(cause, by_subject, measured, waiting) for cause in causes]
    rules = [rule for cause in causes for rule in _fault_rules(cause, measured, shared_keys)]
    rules += _fusions(cases, measured, causes, shared_keys, waiting)
    rules += _placements(cases, measured, shared_keys, waiting)
    return list({one.rule.id: one for one in rules}.values())


def _by_subject(cases: Sequence[Case]) -> BySubject:
    groups = defaultdict(list)
    for case in cases:
        groups[case.subject].append(case)
    return groups


def _provisional(cause: Cause, cases: BySubject, measured: Measured, waiting: BySubject) -> Cause:
    alike = (measured[case.name] for subject in {one.subject for one in cause.cases} for case in cases[subject])
    ran = [one for one in alike if one.kind == cause.kind and not one.presumed]
    if cause.kind == "crash":
        is_confirmed = any(one.builds > 1 for one in ran) or sum(not one.hung for one in ran) > FEW_CRASHES
    else:  # a fallback is checked before it is saved
        is_confirmed = cause.kind == "fallback" or any(one.was_alone for one in ran)
    return replace(cause, hypothesis=replace(_knowing(cause.hypothesis, waiting), is_confirmed=is_confirmed))


def _knowing(hypothesis: Hypothesis, waiting: BySubject) -> Hypothesis:
    subject = " > ".join(link.op for link in hypothesis.links)
    return replace(hypothesis, unreached=tuple(case.example for case in waiting.get(subject, ())))


def _fault_rules(cause: Cause, measured: Measured, shared_keys: SharedKeys) -> list[LearnedRule]:
    example = min(cause.cases, key=lambda case: (measured[case.name].presumed, len(case.name), case.elements))
    seen = measured[example.name]
    detail = f"In the case {example.name!r}: {seen.detail.rstrip('.')}." if seen.detail else ""
    only_on_npu = cause.kind == "wrong-result" and bool(seen.placements)
    rules = rules_of(cause.hypothesis, COMMAND, cause.kind, detail=detail, only_on_npu=only_on_npu, **shared_keys)
    if cause.hypothesis.is_guess and example.family:  # no real model has just the shapes of the suite's cases
        rules = [rule for rule in rules if rule.evidence == "inferred"]
    return [LearnedRule(rule, len(cause.cases), example.name) for rule in rules]


def _fusions(
    cases: Sequence[Case], measured: Measured, causes: Sequence[Cause], shared_keys: SharedKeys, waiting: BySubject
) -> Iterator[LearnedRule]:
    """Operators that run on the NPU together, though one of them would not alone."""
    refusals = [one for one in causes if one.kind == "fallback" and len(one.hypothesis.links) == 1]
    groups = [case for case in cases if len(case.ops) > 1 and any(one.explains(case) for one in refusals)]
    fused = {case.example: case for case in groups if is_healthy(measured[case.name], "fallback")}
    apart = [case.example for case in groups if measured[case.name].status == "fallback"]
    for hypothesis in learn(list(fused), apart):
        if hypothesis.is_certain:
            measured_rule, *_ = rules_of(_knowing(hypothesis, waiting), COMMAND, None, placement="npu", **shared_keys)
            yield LearnedRule(measured_rule, len(hypothesis.failing), fused[hypothesis.failing[0]].name)


def _placements(
    cases: Sequence[Case], measured: Measured, shared_keys: SharedKeys, waiting: BySubject
) -> Iterator[LearnedRule]:
    """Where operators run when no other rule objects, within the forms, types and ranks that were probed."""
    placed: dict[tuple[str, bool], list[Case]] = defaultdict(list)
    for case in cases:
        if len(case.ops) == 1 and set(measured[case.name].placements) - {"cpu", "unknown"}:
            placed[case.subject, case.ops[0].is_quantized].append(case)
    alike: dict[tuple[Placement, str], tuple[Conditions, list[Case]]] = {}
    for (subject, is_quantized), some in placed.items():
        ((placement, _),) = Counter(measured[case.name].placements[0] for case in some).most_common(1)
        rank = max(tensor.rank for case in some for tensor in (*case.ops[0].inputs, *case.ops[0].outputs))
        type_feature = "in0.code_type" if is_quantized else "in0.dtype"
        when: Conditions = {"quantized": is_quantized, "in0.static": True, "highest_rank": Limit(max=rank)}
        when[type_feature] = sorted({str(reader(type_feature)(case.ops[0])) for case in some})
        if unreached := [case.example for case in waiting.get(subject, ()) if case.is_quantized == is_quantized]:
            bounds = reach([case.example for case in some], unreached)
            when |= {one.key[1]: one.test for one in bounds if one.key[1] not in when}
        alike.setdefault((placement, repr(when)), (when, []))[1].extend(some)
    for (placement, _), (when, some) in alike.items():
        ops = sorted({case.subject for case in some})
        rule = Rule(id="", evidence="measured", ops=ops, when=when, otherwise=True, placement=placement, **shared_keys)
        yield LearnedRule(named(rule, COMMAND), len(some), some[0].name)
