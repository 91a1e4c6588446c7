"""Sets the measurements beside what earlier rules predict, and lifts the rules that a run is entitled to lift."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from npufit.graph import UnknownError
from npufit.graph.features import AnyOf, reader
from npufit.learning import named
from npufit.learning.literals import condition_for
from npufit.prediction.conditions import Clause
from npufit.prediction.judge import Judge, infer_precision
from npufit.probing.case import Case
from npufit.probing.faults import Measured
from npufit.probing.result import Comparison, Difference, Learned, Status
from npufit.probing.rules import PREFIX, Origin
from npufit.rules.schema import FAILING_KINDS, Conditions, Limit, Precision, Rule
from npufit.rules.target import Target


class Baseline:
    def __init__(self, target: Target, cases: Sequence[Case], measured: Measured, platform: str) -> None:
        self._measured, self._platform = measured, platform
        self._cases = [
            case for case in cases if measured[case.name].status != "unclear" and not measured[case.name].is_faint
        ]
        judges: dict[Precision, Judge] = {}
        self._spoken: dict[Case, dict[str, Rule]] = {}  # the rules that predict a fault, by id
        for case in self._cases:
            precision = infer_precision(case.graph, target)
            if precision not in judges:
                judges[precision] = Judge(target, case.graph)
            rules = (rule for op in case.ops for rule in judges[precision](op).rules)
            self._spoken[case] = {rule.id: rule for rule in rules if rule.kind in FAILING_KINDS}

    def comparison(self, against: str) -> Comparison:
        groups: dict[tuple[str, Status, tuple[str, ...]], list[Case]] = defaultdict(list)
        for case in self._cases:
            found, claims = self._measured[case.name], self._claims(case)
            is_foreseen = any(rule.kind == found.kind for rule in self._spoken[case].values())
            if not (is_foreseen if found.kind else not claims):
                groups[case.subject, found.status, tuple(rule.id for rule in claims)].append(case)
        differences = list(map(self._difference, groups.values()))
        return Comparison(against, len(self._cases) - sum(one.cases for one in differences), differences)

    def refuted(self) -> dict[str, list[Case]]:
        """For each rule, the cases that came out right against its word, where that counts."""
        cases = defaultdict(list)
        for case in self._cases:
            for rule in self._spoken[case].values():
                if self._measured[case.name].status == "right" and self._may_lift(rule, case):
                    cases[rule.id].append(case)
        return cases

    def lifting_rules(self, origin: Origin) -> Iterator[Learned]:
        """Each silences a rule, and only between the values at which it was seen not to hold."""
        for rule_id, cases in self.refuted().items():
            rule = self._spoken[cases[0]][rule_id]
            plain = [case for case in cases if len(case.ops) == 1 and not case.has_rare_data and rule.fails]
            for subject in sorted({case.subject for case in plain}):
                right = [case for case in plain if case.subject == subject]
                when = _seen_values(rule, right)
                if when is not None and not self._is_borne_out(rule, subject, when):
                    lifting = Rule(id="", evidence="measured", ops=[subject], when=when, overrides=[rule_id], **origin)
                    yield Learned(named(lifting, PREFIX), len(right), right[0].name)

    def _claims(self, case: Case) -> list[Rule]:
        """A fallback cannot be checked against a toolchain that does not say where nodes run."""
        is_placed = bool(self._measured[case.name].placements)
        return [rule for rule in self._spoken[case].values() if rule.fails and (rule.kind != "fallback" or is_placed)]

    def _difference(self, cases: Sequence[Case]) -> Difference:
        example = min(cases, key=lambda case: len(case.name))
        status, claims = self._measured[example.name].status, self._claims(example)
        predicted = ", ".join(sorted({str(rule.kind) for rule in claims})) or "right"
        is_kept = status == "right" and not all(self._may_lift(rule, example) for rule in claims)
        note = "only a run on a board lifts this rule" if is_kept else ""
        ids = [rule.id for rule in claims]
        return Difference(example.subject, predicted, status, ids, len(cases), example.name, note)

    def _is_borne_out(self, rule: Rule, subject: str, when: Conditions) -> bool:
        """Whether a case within `when` failed just as the rule says."""
        holds = Clause(when, reader, rule.id)
        spoken_on = (case for case in self._cases if case.subject == subject and rule.id in self._spoken[case])
        return any(self._measured[case.name].kind == rule.kind and holds(case.ops[0]) for case in spoken_on)

    def _may_lift(self, rule: Rule, right: Case) -> bool:
        """An emulator never clears a defect seen on a board, and neither does a runner that may be one."""
        placements = self._measured[right.name].placements
        is_accelerated = bool(placements) and not {"cpu", "unknown"}.intersection(placements)
        if rule.kind == "fallback":
            return is_accelerated
        if self._platform == "board":
            return True
        if rule.seen_on in ("emulator", "compiler"):
            return is_accelerated or self._platform == "emulator"
        return self._platform == "runner" and rule.seen_on is None and rule.id.startswith(f"{PREFIX}-")


def _seen_values(rule: Rule, cases: Sequence[Case]) -> Conditions | None:
    """What the rule's own features were in these cases, or None when that cannot be written down."""
    when: Conditions = {}
    for feature in dict.fromkeys(["quantized", *rule.when, *(name for some in rule.unless for name in some)]):
        try:
            read = [reader(feature)(case.ops[0]) for case in cases]
        except UnknownError:
            return None
        values = [item for value in read for item in (value if isinstance(value, AnyOf) else [value])]
        present = [value for value in values if value is not None]
        test = condition_for(present) if present else Limit(present=False)
        if test is None:
            return None
        when[feature] = test
    return when
