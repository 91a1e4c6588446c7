"""Sets the measurements beside what earlier rules predict, and lifts the rules that a run is entitled to lift."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from npufit.check.conditions import Clause
from npufit.check.judge import Judge, infer_precision
from npufit.check.learning import named
from npufit.check.literals import spelled
from npufit.graph import UnknownError
from npufit.graph.features import AnyOf, reader
from npufit.probe.case import Case
from npufit.probe.lessons import PREFIX
from npufit.probe.result import Comparison, Difference, Learned, Measurement, Status
from npufit.targets.schema import FAILING_KINDS, Conditions, Limit, Precision, Rule
from npufit.targets.target import Target


class Baseline:
    def __init__(self, target: Target, cases: Sequence[Case], measured: Mapping[str, Measurement]) -> None:
        self._measured = measured
        self._cases = [
            case for case in cases if measured[case.name].status != "unclear" and not measured[case.name].is_faint
        ]
        judges: dict[Precision, Judge] = {}
        self._spoken: dict[str, list[Rule]] = {}
        for case in self._cases:
            precision = infer_precision(case.graph, target)
            if precision not in judges:
                judges[precision] = Judge(target, case.graph)
            rules = {rule.id: rule for op in case.ops for rule in judges[precision](op).rules}
            self._spoken[case.name] = [rule for rule in rules.values() if rule.kind in FAILING_KINDS]

    def comparison(self, against: str, platform: str) -> Comparison:
        groups: dict[tuple[str, str, Status, tuple[str, ...]], list[Case]] = defaultdict(list)
        for case in self._cases:
            found, spoken = self._measured[case.name], self._spoken[case.name]
            claims = [rule for rule in spoken if rule.fails and (rule.kind != "fallback" or found.placements)]
            if not (any(rule.kind == found.kind for rule in spoken) if found.kind else not claims):
                predicted = ", ".join(sorted({str(rule.kind) for rule in claims})) or "right"
                groups[case.subject, predicted, found.status, tuple(rule.id for rule in claims)].append(case)
        differences = []
        for (subject, predicted, status, ids), some in groups.items():
            example = min(some, key=lambda case: len(case.name))
            claims = [rule for rule in self._spoken[example.name] if rule.id in ids]
            is_kept = status == "right" and not all(
                may_lift(rule, self._measured[example.name], platform) for rule in claims
            )
            note = "only a run on a board lifts this rule" if is_kept else ""
            differences.append(Difference(subject, predicted, status, list(ids), len(some), example.name, note))
        return Comparison(against, len(self._cases) - sum(map(len, groups.values())), differences)

    def refuted(self, platform: str) -> dict[str, list[Case]]:
        """For each rule, the cases that came out right against its word, where that counts."""
        cases = defaultdict(list)
        for case in self._cases:
            for rule in self._spoken[case.name]:
                if self._measured[case.name].status == "right" and may_lift(rule, self._measured[case.name], platform):
                    cases[rule.id].append(case)
        return cases

    def lifting_rules(self, platform: str, **origin: Any) -> Iterator[Learned]:
        """Each silences a rule, and only between the values at which it was seen not to hold."""
        for rule_id, cases in self.refuted(platform).items():
            for subject in sorted({case.subject for case in cases if len(case.ops) == 1}):
                right = [case for case in cases if case.subject == subject and not case.has_rare_data]
                spoken_on = [case for case in self._cases if case.subject == subject and self._rule(case, rule_id)]
                rule = self._rule(spoken_on[0], rule_id)
                assert rule is not None
                when = _seen_values(rule, right) if right and rule.fails else None
                if when is None:
                    continue
                holds = Clause(when, reader, rule_id)
                if not any(self._measured[case.name].kind == rule.kind and holds(case.ops[0]) for case in spoken_on):
                    lifting = Rule(id="", evidence="measured", ops=[subject], when=when, overrides=[rule_id], **origin)
                    yield Learned(named(lifting, PREFIX), len(right), right[0].name)

    def _rule(self, case: Case, rule_id: str) -> Rule | None:
        return next((rule for rule in self._spoken[case.name] if rule.id == rule_id), None)


def may_lift(rule: Rule, right: Measurement, platform: str) -> bool:
    """An emulator never clears a defect seen on a board, and neither does a runner that may be one."""
    is_accelerated = bool(right.placements) and not {"cpu", "unknown"}.intersection(right.placements)
    if rule.kind == "fallback":
        return is_accelerated
    if platform == "board":
        return True
    is_same_bench = platform == "runner" and rule.seen_on is None and rule.id.startswith(f"{PREFIX}-")
    return is_same_bench or (rule.seen_on in ("emulator", "compiler") and (is_accelerated or platform == "emulator"))


def _seen_values(rule: Rule, cases: Sequence[Case]) -> Conditions | None:
    """What the rule's own features were in these cases, or None when that cannot be written down."""
    when: Conditions = {}
    for feature in dict.fromkeys(["quantized", *rule.when, *(name for some in rule.unless for name in some)]):
        values: list[Any] = [None]
        with suppress(UnknownError):
            read = [reader(feature)(case.ops[0]) for case in cases]
            values = [item for value in read for item in (value if isinstance(value, AnyOf) else [value])]
            if all(value is None for value in values):
                when[feature] = Limit(present=False)
                continue
        texts = [text for value in dict.fromkeys(values) if (text := spelled(value)) is not None]
        if not texts:
            return None
        is_range = len(texts) > 1 and all(type(value) is int for value in values)
        when[feature] = Limit(min=min(values), max=max(values)) if is_range else texts if len(texts) > 1 else texts[0]
    return when
