"""From measurements to the profile and the result."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from npufit.probing.baseline import Baseline
from npufit.probing.case import Case
from npufit.probing.faults import Fault, Measured, find_faults
from npufit.probing.result import CaseResult, Comparison, ProbeResult, Status, Support
from npufit.probing.rules import Origin, learned_rules
from npufit.rules.profiles import existing_profile, merge_profile
from npufit.rules.schema import Rule
from npufit.rules.target import Target

AUTHOR = "probe"


@dataclass(frozen=True)
class Survey:
    """What was measured, and on what."""

    cases: Sequence[Case]
    measured: Measured
    toolchain: str  # its name and version
    platform: str  # "board", "emulator", or "runner" when nobody has said
    is_thorough: bool  # it has tried each of its operators in every way that the suite knows
    tested: Sequence[Fault] = ()


def conclude(survey: Survey, target: Target, output: Path | None) -> ProbeResult:
    cases, measured = survey.cases, survey.measured
    origin: Origin = {
        "source": f"npufit probe on {survey.toolchain}",
        "seen_on": survey.platform if survey.platform in ("board", "emulator") else None,
        "devices": _devices(target),
    }
    rules = learned_rules(cases, measured, find_faults(cases, measured, survey.tested), origin)
    comparisons = []
    if target.rules:
        baseline = Baseline(target, cases, measured, survey.platform)
        parts = ["the built-in rules"] * bool(target.device) + ["--profile"] * bool(target.profiles)
        comparisons.append(baseline.comparison(" and ".join(parts)))
        rules += baseline.lifting_rules(origin)
    if output:
        comparisons += _write(output, [one.rule for one in rules], survey, target)
    found = [measured[case.name] for case in cases]
    return ProbeResult(
        toolchain=survey.toolchain,
        platform=survey.platform,
        target=target.name,
        profile=str(output) if output else None,
        reports_placement=any(one.placements for one in found),
        totals=dict(Counter(one.status for one in found).most_common()),
        presumed=sum(one.presumed for one in found),
        support=_support(cases, measured),
        rules=rules,
        comparisons=comparisons,
        cases=[
            CaseResult(case.name, case.subject, case.is_quantized, one.status, one.detail, one.presumed)
            for case, one in zip(cases, found)
        ],
    )


def _write(output: Path, rules: list[Rule], survey: Survey, target: Target) -> list[Comparison]:
    """Adds the rules to the profile, and compares the survey with what the profile held before.

    A thorough survey replaces the earlier rules about its operators. Any other drops only those that it refutes.
    """
    earlier, comparisons, refuted, outranking = existing_profile(output), [], set(), set()
    if earlier and earlier.rule:
        only_earlier = replace(target, family_name="", profiles=(earlier,))
        baseline = Baseline(only_earlier, survey.cases, survey.measured, survey.platform)
        comparisons.append(baseline.comparison(f"the earlier {output.name}"))
        refuted = set(baseline.refuted())
        if survey.platform != "board":  # what a board has shown stays on record as a board's
            outranking = {rule.id for rule in earlier.rule if rule.seen_on == "board"}
    probed = {op.type for case in survey.cases for op in case.ops} if survey.is_thorough else set()

    def is_outdated(rule: Rule) -> bool:
        ops = rule.ops or [op for step in rule.pattern for op in step.ops]
        is_ours = rule.devices == _devices(target) and rule.id not in outranking
        return is_ours and (rule.id in refuted or probed.issuperset(ops))

    fresh = [rule for rule in rules if rule.id not in outranking]
    merge_profile(output, fresh, AUTHOR, toolchain=survey.toolchain, target=target.name or "", is_outdated=is_outdated)
    return comparisons


def _devices(target: Target) -> list[str]:
    return [target.name] if target.name else []


def _support(cases: Sequence[Case], measured: Measured) -> list[Support]:
    counts: dict[str, tuple[Counter[Status], Counter[Status]]] = defaultdict(lambda: (Counter(), Counter()))
    for case in cases:
        counts[case.subject][case.is_quantized][measured[case.name].status] += 1
    ordered = sorted(counts, key=lambda subject: (" > " in subject, subject))
    return [Support(subject, *(dict(side.most_common()) for side in counts[subject])) for subject in ordered]
