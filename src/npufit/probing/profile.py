"""Learns a profile from the measurements, compares it with earlier rules, and writes it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from msgspec import UNSET, structs

from npufit.graph import UnknownError
from npufit.graph.features import AnyOf, reader
from npufit.learning import named
from npufit.learning.conditions import condition_for
from npufit.prediction.conditions import Clause
from npufit.prediction.judge import Judge, infer_precision
from npufit.probing.case import Case
from npufit.probing.causes import COMMAND, Cause, Measured, SharedKeys, learned_rules
from npufit.probing.result import CaseStatus, LearnedRule, RuleComparison, RuleDifference
from npufit.rules.profiles import existing_profile, merge_profile
from npufit.rules.schema import FAILING_KINDS, Conditions, Limit, Precision, ProbedRule, Rule, Unfinished, seen_on
from npufit.rules.target import Target

_UNFINISHED = " (unfinished run "


@dataclass(frozen=True)
class Measurements:
    cases: Sequence[Case]
    measured: Measured
    is_thorough: bool  # it has tried each of its operators in every way that the suite knows
    tested: Sequence[Cause] = ()
    pending: Sequence[str] = ()  # folders of an exported suite that still wait for their outputs
    toolchain: str = "an exported suite"  # its name and version
    platform: str = "runner"  # "board", "emulator", or "runner" when nobody has said
    run: str = ""  # the hash by which a run is resumed
    unreached: Sequence[Case] | None = None  # None once the run has ended

    @property
    def mark(self) -> str:
        """Ends the source of each rule that this run writes before its end, so that it can take them back."""
        return f"{_UNFINISHED}{self.run[:8]})"

    @property
    def unfinished(self) -> Unfinished | None:
        if self.unreached is None:
            return None
        reached, left = ({case.subject for case in some if len(case.ops) == 1} for some in (self.cases, self.unreached))
        return Unfinished(len(self.unreached), sorted(left - reached), sorted(left & reached))


def learn_profile(
    found: Measurements, target: Target, output: Path | None
) -> tuple[list[LearnedRule], list[RuleComparison]]:
    """The rules that the measurements give, which it adds to `output`, and how they differ from earlier rules."""
    shared_keys: SharedKeys = {
        "source": f"npufit probe on {found.toolchain}{'' if found.unreached is None else found.mark}",
        "seen_on": None if found.platform == "compiler" else seen_on(found.platform),
        "devices": _devices(target),
    }
    rules = learned_rules(found.cases, found.measured, found.tested, shared_keys, found.unreached)
    comparisons = []
    if target.rules:
        baseline = _Baseline(target, found)
        parts = ["the built-in rules"] * bool(target.device) + ["--profile"] * bool(target.profiles)
        comparisons.append(baseline.comparison(" and ".join(parts)))
        rules += baseline.lifting_rules(shared_keys)
    if output:
        comparisons += _write(output, [one.rule for one in rules], found, target, shared_keys)
    return rules, comparisons


def _write(
    output: Path, rules: list[Rule], found: Measurements, target: Target, shared_keys: SharedKeys
) -> list[RuleComparison]:
    """Adds the rules to the profile, and compares the measurements with what the profile held before this run.

    A thorough probe replaces the earlier rules about its operators. Any other drops only those that it refutes.
    An unfinished one only overrides those, so that its end can still be compared with them all.
    """
    stored, has_ended = existing_profile(output), found.unreached is None
    earlier = [rule for rule in stored.rule if not rule.source.endswith(found.mark)] if stored else []
    comparisons, refuted, kept = [], set(), set() if has_ended else {rule.id for rule in earlier}
    if stored and earlier:
        baseline = _Baseline(replace(target, family_name="", profiles=(structs.replace(stored, rule=earlier),)), found)
        comparisons.append(baseline.comparison(f"the earlier {output.name}"))
        if has_ended:
            refuted = set(baseline.refuted())
        else:
            rules = [*rules, *(one.rule for one in baseline.lifting_rules(shared_keys))]
        if found.platform != "board":  # what a board has shown stays on record as a board's
            kept |= {rule.id for rule in earlier if rule.seen_on == "board"}
    probed = {op.type for case in found.cases for op in case.ops} if found.is_thorough else set()

    def is_outdated(rule: Rule) -> bool:
        ops = rule.ops or [op for step in rule.pattern for op in step.ops]
        is_ours = rule.devices == _devices(target) and rule.id not in kept
        return rule.source.endswith(found.mark) or (is_ours and (rule.id in refuted or probed.issuperset(ops)))

    fresh = {rule.id: rule for rule in rules if rule.id not in kept}
    others = (rule for rule in earlier if rule.id not in fresh and not is_outdated(rule))
    is_another_unfinished = has_ended and any(_UNFINISHED in rule.source for rule in others)
    merge_profile(
        output,
        list(fresh.values()),
        COMMAND,
        toolchain=found.toolchain,
        target=target.name or "",
        is_outdated=is_outdated,
        unfinished=UNSET if is_another_unfinished else found.unfinished,
    )
    return comparisons


def _devices(target: Target) -> list[str]:
    return [target.name] if target.name else []


class _Baseline:
    """Sets the measurements beside what earlier rules predict, and lifts the rules that a run is entitled to lift."""

    def __init__(self, target: Target, found: Measurements) -> None:
        self._measured, self._platform = found.measured, found.platform
        verdicts = {case: found.measured[case.name] for case in found.cases}
        self._cases = [case for case, one in verdicts.items() if one.status != "unclear" and not one.is_faint]
        judges: dict[Precision, Judge] = {}
        self._predicting: dict[Case, dict[str, Rule]] = {}  # the rules that predict a fault, by id
        for case in self._cases:
            precision = infer_precision(case.graph, target)
            if precision not in judges:
                judges[precision] = Judge(target, case.graph)
            rules = (rule for op in case.ops for rule in judges[precision](op).rules)
            self._predicting[case] = {rule.id: rule for rule in rules if rule.kind in FAILING_KINDS}

    def comparison(self, against: str) -> RuleComparison:
        groups: dict[tuple[str, CaseStatus, tuple[str, ...]], list[Case]] = defaultdict(list)
        for case in self._cases:
            found, claims = self._measured[case.name], self._claims(case)
            is_predicted = any(rule.kind == found.kind for rule in self._predicting[case].values())
            if not (is_predicted if found.kind else not claims):
                groups[case.subject, found.status, tuple(rule.id for rule in claims)].append(case)
        differences = list(map(self._difference, groups.values()))
        return RuleComparison(against, len(self._cases) - sum(one.cases for one in differences), differences)

    def refuted(self) -> dict[str, list[Case]]:
        """For each rule, the cases that came out right although it predicts a fault, if this run may lift it."""
        cases = defaultdict(list)
        for case in self._cases:
            for rule in self._predicting[case].values():
                if self._measured[case.name].status == "right" and self._may_lift(rule, case):
                    cases[rule.id].append(case)
        return cases

    def lifting_rules(self, shared_keys: SharedKeys) -> Iterator[LearnedRule]:
        """Rules that each silence a refuted one, and only between the values at which it was seen not to hold."""
        for rule_id, cases in self.refuted().items():
            rule = self._predicting[cases[0]][rule_id]
            plain = [case for case in cases if len(case.ops) == 1 and not case.has_rare_data and rule.fails]
            for subject in sorted({case.subject for case in plain}):
                right = [case for case in plain if case.subject == subject]
                when = _seen_values(rule, right)
                if when is not None and not self._is_borne_out(rule, subject, when):
                    lifting = Rule(
                        id="", evidence="measured", ops=[subject], when=when, overrides=[rule_id], **shared_keys
                    )
                    yield LearnedRule(named(lifting, COMMAND), len(right), right[0].name)

    def _claims(self, case: Case) -> list[Rule]:
        """The failing rules that this run can check. A fallback needs a toolchain that says where nodes run."""
        is_placed = bool(self._measured[case.name].placements)
        return [
            rule for rule in self._predicting[case].values() if rule.fails and (rule.kind != "fallback" or is_placed)
        ]

    def _difference(self, cases: Sequence[Case]) -> RuleDifference:
        example = min(cases, key=lambda case: len(case.name))
        status, claims = self._measured[example.name].status, self._claims(example)
        predicted = ", ".join(sorted({str(rule.kind) for rule in claims})) or "right"
        is_kept = status == "right" and not all(self._may_lift(rule, example) for rule in claims)
        note = "only a run on a board lifts this rule" if is_kept else ""
        ids = [rule.id for rule in claims]
        return RuleDifference(example.subject, predicted, status, ids, len(cases), example.name, note)

    def _is_borne_out(self, rule: Rule, subject: str, when: Conditions) -> bool:
        """Whether a case within `when` failed just as the rule says."""
        holds = Clause(when, reader, rule.id)
        predicted = (case for case in self._cases if case.subject == subject and rule.id in self._predicting[case])
        return any(self._measured[case.name].kind == rule.kind and holds(case.ops[0]) for case in predicted)

    def _may_lift(self, rule: Rule, right: Case) -> bool:
        """An emulator never clears a defect seen on a board, and neither does a runner that may be one."""
        placements = self._measured[right.name].placements
        is_accelerated = bool(placements) and not {"cpu", "unknown"}.intersection(placements)
        if rule.kind == "fallback":
            return is_accelerated
        if self._platform == "board":
            return True
        if rule.seen_on in ("emulator", "compiler"):
            return is_accelerated or seen_on(self._platform) == "emulator"
        # Not one from `fix --learn`, whose fault may need the rest of a model.
        return self._platform == "runner" and rule.seen_on is None and isinstance(rule, ProbedRule)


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
