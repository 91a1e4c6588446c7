"""`probe` as text: what was found, the support table, and what differs from earlier rules."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from npufit.report.terminal import count, say, some, table
from npufit.rules.describe import show_limit, show_pattern, show_subject

if TYPE_CHECKING:
    from npufit.api.probing import Exported, Probed
    from npufit.probing.result import CaseStatus, LearnedRule, RuleComparison

_SHOWN = 20
_PLATFORMS = {"board": "on a board", "emulator": "on an emulator, not a board", "compiler": "on a compiler alone"}


def print_export(result: Exported) -> None:
    say(f"Wrote {count(result.cases, 'case')} as {count(len(result.pending), 'model')} to {result.folder}.", "strong")
    say("Its README.txt says what to save beside each model. Then import the folder with --import and -o.")
    for note in result.notes:
        say(note, "faint", label="Note: ")


def print_probe(result: Probed, *, verbose: bool = False) -> None:
    calls = f" in {count(result.toolchain_calls, 'call')}" if result.toolchain_calls else ""
    where = _PLATFORMS.get(result.platform, "on a board or an emulator (--on says which)")
    say(f"Probed {result.toolchain}, {where}: {count(len(result.cases), 'case')}{calls}.", "strong")
    say(_counts(result.totals), "good" if set(result.totals) <= {"right", "unclear"} else "warn")
    _print_support(result, verbose)
    faults = [one for one in result.rules if one.rule.kind]
    shown = faults if verbose else faults[:_SHOWN]
    for one in shown:
        _print_fault(one)
    if len(shown) < len(faults):
        say()
        say(f"And {count(len(faults) - len(shown), 'more rule')}; -v shows all.", "faint")
    for comparison in result.comparisons:
        _print_comparison(comparison, verbose)
    say()
    for note in _notes(result):
        say(note, "faint", label="Note: ")
    if result.pending:
        say(f"Still to be run, and then imported: {some(result.pending, 12)}.", "warn")
    if result.profile:
        say(f"Wrote {count(len(result.rules), 'rule')} to {result.profile}. Give it to check or fix with --profile.")
    elif result.rules:
        say("No profile was written; -o FILE writes one.")


def _print_support(result: Probed, verbose: bool) -> None:
    rows = [row for row in result.support if verbose or {*row.float, *row.quantized} - {"right", "unclear"}]
    faulty = {show_subject(one.rule) for one in result.rules if one.rule.kind}
    shown = [row for row in rows if verbose or " > " not in row.subject or row.subject in faulty]
    if shown:
        say()
        table(
            ("Operator", "Float", "Quantised"),
            [(row.subject, _counts(row.float), _counts(row.quantized)) for row in shown],
        )
    sound = [row.subject for row in result.support if row not in rows and "right" in (*row.float, *row.quantized)]
    if sound:
        singles = [subject for subject in sound if " > " not in subject]
        groups = [count(len(sound) - len(singles), "combination")] if len(sound) > len(singles) else []
        say()
        say(", ".join([*singles, *groups]), label="No fault: ")


def _print_fault(learned: LearnedRule) -> None:
    rule = learned.rule
    say()
    say(f"{str(rule.kind).upper()}  {show_subject(rule)}  {rule.id}", "warn" if rule.kind == "fallback" else "bad")
    conditions = "; ".join(filter(None, [*show_pattern(rule), show_limit(rule)])) or "always"
    say(conditions, indent=2, label="limit:    ")
    say(rule.message.replace("{op}", show_subject(rule)), indent=2, label="why:      ")
    say(f"{rule.evidence}, {count(learned.cases, 'case')}", indent=2, label="evidence: ")


def _print_comparison(comparison: RuleComparison, verbose: bool) -> None:
    differing = sum(one.cases for one in comparison.differences)
    say()
    say(
        f"Against {comparison.against}: {count(comparison.agreeing, 'case')} as predicted, {differing:,} not.", "strong"
    )
    ranked = sorted(comparison.differences, key=lambda one: (" > " in one.subject, -one.cases))
    rows = [
        (
            one.subject,
            one.predicted,
            one.measured,
            one.cases,
            "; ".join(filter(None, [*one.rules, one.note])) or one.example,
        )
        for one in (ranked if verbose else ranked[:_SHOWN])
    ]
    if rows:
        table(("Operator", "Predicted", "Measured", "Cases", "Rule or example"), rows)
    if len(rows) < len(ranked):
        say(f"And {len(ranked) - len(rows):,} more; -v shows all.", "faint", 2)


def _notes(result: Probed) -> Iterator[str]:
    yield from result.notes
    if result.cases and not result.reports_placement:
        yield "The toolchain did not say where nodes ran, so a right case may have run on the CPU."
    if result.presumed:
        yield f"{result.presumed:,} of the failing cases were not run: each is like several that were, and failed."


def _counts(counts: Mapping[CaseStatus, int]) -> str:
    return ", ".join(f"{number:,} {status}" for status, number in counts.items()) or "-"
