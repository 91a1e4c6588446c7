"""Several checks of one model as text: a row for each target, then which findings each one draws."""

from collections import defaultdict

from npufit.prediction.answers import all_findings
from npufit.prediction.result import CheckResult
from npufit.prediction.side_by_side import SideBySide
from npufit.report.findings import (
    Group,
    grouped_findings,
    harm,
    kind_in_words,
    print_group,
    print_notes,
    right_answer,
    whole_answer,
)
from npufit.report.terminal import percent, say, some, table

_MOST_COLUMNS = 10
_ONCE_FOR_ALL = {
    "No --sdk given": "Where no SDK was named, the newest known is assumed.",
    "Assuming this SDK's": "Each SDK's default firmware is assumed; --firmware names others.",
}


def labels(result: SideBySide) -> list[str]:
    """Short names that tell the checks apart."""
    short = [f"{one.target} {one.sdk}" for one in result.checks]
    return [
        name if short.count(name) == 1 else f"{name} {one.firmware or ''}".strip()
        for name, one in zip(short, result.checks)
    ]


def print_side_by_side(result: SideBySide, *, verbose: bool = False) -> None:
    names = labels(result)
    fitting = [name for name, one in zip(names, result.checks) if _answers(one) == ("yes", "yes")]
    say("Predicted. Right: no known defect applies. CPU, GPU, unknown: operators.", "faint")
    if fitting:
        say(f"Whole and right on {len(fitting)} of {len(names)}: {some(fitting, 8)}.", "good")
    else:
        say(f"Not known to be whole and right on any of the {len(names)}.", "warn" if result.ok else "bad")
    if curable := [name for name, one in zip(names, result.checks) if _has_cures(one)]:
        say(f"`npufit fix` knows a rewrite for every failure on {some(curable, 8)}.", "faint")
    say()
    rows = [(number, name, *_totals(one)) for number, (name, one) in enumerate(zip(names, result.checks), 1)]
    table(("#", "target", "whole", "right", "partitions", "CPU", "GPU", "unknown", "NPU work"), rows, indent=0)
    by_rule: dict[tuple[str, str], dict[int, Group]] = defaultdict(dict)
    for number, one in enumerate(result.checks, 1):
        for group in grouped_findings(one):
            by_rule[kind_in_words(group.findings[0]), group.findings[0].rule][number] = group
    ranked = sorted(by_rule.items(), key=lambda item: min(map(harm, item[1].values())))
    _print_matrix(ranked, len(names))
    for _, groups in ranked if verbose else ():
        say()
        print_group(max(groups.values(), key=lambda group: len(group.nodes)), verbose=True)
        say(", ".join(names[number - 1] for number in groups), indent=2, label="on:       ")
    if ranked and not verbose:
        say("--verbose explains each finding.", "faint")
    holders: dict[str, list[str]] = defaultdict(list)
    for name, one in zip(names, result.checks):
        for note in one.notes:
            holders[note].append(name)
    print_notes(list(dict.fromkeys(_with_subject(note, held, len(names), verbose) for note, held in holders.items())))


def _answers(result: CheckResult) -> tuple[str, str]:
    """A "yes" is a headline without any doubt."""
    pairs = ((result.whole, whole_answer(result)[1]), (result.right, right_answer(result)[1]))
    whole, right = ("NO" if answer is False else "yes" if tone == "good" else "?" for answer, tone in pairs)
    return whole, right


def _has_cures(result: CheckResult) -> bool:
    failing = [finding for finding in all_findings(result) if finding.fails]
    return bool(failing) and all(finding.rewrites for finding in failing)


def _totals(result: CheckResult) -> tuple[object, ...]:
    placed: list[str] = [node.placement for node in result.nodes if not node.wrapper]
    share = percent(result.compute_share.get("npu", 0))
    return *_answers(result), result.partitions, *map(placed.count, ("cpu", "gpu", "unknown")), share


def _print_matrix(ranked: list[tuple[tuple[str, str], dict[int, Group]]], total: int) -> None:
    if not ranked:
        return
    say()
    if total > _MOST_COLUMNS:
        rows = [(kind, f"{rule} on #{', #'.join(map(str, groups))}") for (kind, rule), groups in ranked]
        table(("kind", "rule"), rows, indent=0)
        return
    say("Nodes that each finding stands on (* the model as a whole):")
    numbers = range(1, total + 1)
    cells = [
        (*((len(groups[number].nodes) or "*") if number in groups else "." for number in numbers), f"{rule} ({kind})")
        for (kind, rule), groups in ranked
    ]
    table((*(f"#{number}" for number in numbers), "rule"), cells, indent=0)


def _with_subject(note: str, holders: list[str], total: int, verbose: bool) -> str:
    """A note that holds for only some of the targets names them."""
    for start, general in _ONCE_FOR_ALL.items():
        if note.startswith(start) and not verbose:
            return general
    return note if len(holders) == total or note.startswith("--accept") else f"{some(holders, 3)}: {note}"
