"""From measurements to the profile and the result."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from npufit.probe.baseline import Baseline
from npufit.probe.case import Case
from npufit.probe.lessons import learned_rules
from npufit.probe.result import CaseResult, Measurement, ProbeResult, Status, Support
from npufit.targets.profiles import existing_profile, merge_profile
from npufit.targets.schema import Rule
from npufit.targets.target import Target

AUTHOR = "probe"


@dataclass(frozen=True)
class Bench:
    """What was measured."""

    toolchain: str  # its name and version
    platform: str  # "board", "emulator", or "runner" when nobody has said


def conclude(
    cases: Sequence[Case],
    measured: Mapping[str, Measurement],
    target: Target,
    bench: Bench,
    output: Path | None,
    *,
    is_thorough: bool,
) -> ProbeResult:
    """A thorough run replaces the earlier rules about its operators. Any other drops only those that it refutes."""
    origin: dict[str, Any] = {
        "source": f"npufit probe on {bench.toolchain}",
        "seen_on": bench.platform if bench.platform in ("board", "emulator") else None,
        "devices": [target.name] if target.name else [],
    }
    rules, comparisons = learned_rules(cases, measured, **origin), []
    if target.rules:
        baseline = Baseline(target, cases, measured)
        parts = ["the built-in rules"] * bool(target.device) + ["--profile"] * bool(target.profiles)
        comparisons.append(baseline.comparison(" and ".join(parts), bench.platform))
        rules += baseline.lifting_rules(bench.platform, **origin)
    earlier, refuted = existing_profile(output) if output else None, set()
    if output and earlier and earlier.rule:
        baseline = Baseline(replace(target, family_name="", profiles=(earlier,)), cases, measured)
        comparisons.append(baseline.comparison(f"the earlier {output.name}", bench.platform))
        refuted = set(baseline.refuted(bench.platform))
    probed = {op.type for case in cases for op in case.ops} if is_thorough else set()

    def is_outdated(rule: Rule) -> bool:
        ops = rule.ops or [op for step in rule.pattern for op in step.ops]
        outranks_us = rule.seen_on == "board" != bench.platform
        is_ours = rule.devices == origin["devices"] and not outranks_us
        return is_ours and (rule.id in refuted or probed.issuperset(ops))

    if output:
        fresh = [one.rule for one in rules]
        if earlier and bench.platform != "board":  # what a board has shown stays on record as a board's
            fresh = [
                rule for rule in fresh if not any(old.id == rule.id and old.seen_on == "board" for old in earlier.rule)
            ]
        merge_profile(
            output, fresh, AUTHOR, toolchain=bench.toolchain, target=target.name or "", is_outdated=is_outdated
        )
    found = [measured[case.name] for case in cases]
    return ProbeResult(
        toolchain=bench.toolchain,
        platform=bench.platform,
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


def _support(cases: Sequence[Case], measured: Mapping[str, Measurement]) -> list[Support]:
    counts: dict[str, tuple[Counter[Status], Counter[Status]]] = defaultdict(lambda: (Counter(), Counter()))
    for case in cases:
        counts[case.subject][case.is_quantized][measured[case.name].status] += 1
    ordered = sorted(counts, key=lambda subject: (" > " in subject, subject))
    return [Support(subject, *(dict(side.most_common()) for side in counts[subject])) for subject in ordered]
