"""The documents of `probe`: what was found, the support table, and what differs from earlier rules."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

from npufit.report.document import BRIEF, DETAIL, Content, Document, Field, Note, Section, Table, Text, at_most
from npufit.report.words import count, some
from npufit.rules.describe import is_chain, show_limit, show_pattern, show_subject

if TYPE_CHECKING:
    from npufit.api.probing import Exported, Probed
    from npufit.probing.result import CaseStatus, LearnedRule, RuleComparison, Support
    from npufit.rules.schema import Unfinished

_SHOWN = 20
_PLATFORMS = {
    "board": "on a board",
    "emulator": "on an emulator, not a board",
    "compiler": "on a compiler alone",
    "simulator": "on its simulator, which does not run the compiled model",
}


def export_document(result: Exported) -> Document:
    answer: list[Content] = [
        Text(
            f"Wrote {count(result.cases, 'case')} as {count(len(result.pending), 'model')} to {result.folder}.",
            "strong",
        ),
        Text("Its README.txt says what to save beside each model. Then import the folder with --import and -o."),
        *map(Note, result.notes),
    ]
    return Document(Section(answer))


def probe_document(result: Probed) -> Document:
    calls = f" in {count(result.toolchain_calls, 'call')}" if result.toolchain_calls else ""
    where = _PLATFORMS.get(result.platform, "on a board or an emulator (--on says which)")
    answer = [
        Text(f"Probed {result.toolchain}, {where}: {count(len(result.cases), 'case')}{calls}.", "strong"),
        Text(_counts(result.totals), "good" if set(result.totals) <= {"right", "unclear"} else "warn"),
    ]
    if result.unfinished:
        answer.append(Text(_unfinished(result.unfinished, is_saved=result.profile is not None), "warn"))
    faults = [_fault(one) for one in result.rules if one.rule.kind]
    more = Text(f"And {count(len(faults) - _SHOWN, 'more rule')}; -v shows all.", "faint")
    sections = [
        *_support(result),
        *at_most(_SHOWN, faults, Section([more])),
        *map(_comparison, result.comparisons),
        Section(list(_closing(result))),
    ]
    return Document(Section(answer), sections)


def _unfinished(unfinished: Unfinished, *, is_saved: bool) -> str:
    left = f"with {count(unfinished.cases_left, 'case')} to go" if unfinished.cases_left else "while testing the rules"
    missing = f" Not reached: {some(unfinished.not_reached, 8)}." if unfinished.not_reached else ""
    return f"The time ran out {left}.{missing}{' The same command goes on from here.' * is_saved}"


def _support(result: Probed) -> Iterator[Section]:
    """Without -v, the table holds only what failed, and a list names the rest."""

    def table(rows: Iterable[Support]) -> Table:
        cells = [(row.subject, _counts(row.float), _counts(row.quantized)) for row in rows]
        return Table(("Operator", "Float", "Quantised"), cells)

    yield Section([table(result.support)], shown_in=DETAIL)
    failed = [row for row in result.support if {*row.float, *row.quantized} - {"right", "unclear"}]
    faulty = {show_subject(one.rule) for one in result.rules if one.rule.kind}
    yield Section([table(row for row in failed if not is_chain(row.subject) or row.subject in faulty)], shown_in=BRIEF)
    sound = [row.subject for row in result.support if row not in failed and "right" in (*row.float, *row.quantized)]
    if sound:
        singles = [subject for subject in sound if not is_chain(subject)]
        groups = [count(len(sound) - len(singles), "combination")] if len(sound) > len(singles) else []
        yield Section([Field("No fault", ", ".join([*singles, *groups]))], shown_in=BRIEF)


def _fault(learned: LearnedRule) -> Section:
    rule, kind = learned.rule, str(learned.rule.kind)
    parts = [
        Field("limit", "; ".join(filter(None, [*show_pattern(rule), show_limit(rule)])) or "always"),
        Field("why", rule.message.replace("{op}", show_subject(rule))),
        Field("evidence", f"{rule.evidence}, {count(learned.cases, 'case')}"),
    ]
    title = f"{kind.upper()}  {show_subject(rule)}  {rule.id}"
    return Section(parts, title, "warn" if kind == "fallback" else "bad", kind, label_width=10)


def _comparison(comparison: RuleComparison) -> Section:
    rows = [
        (
            one.subject,
            one.predicted,
            one.measured,
            one.cases,
            "; ".join(filter(None, [*one.rules, one.note])) or one.example,
        )
        for one in sorted(comparison.differences, key=lambda one: (is_chain(one.subject), -one.cases))
    ]
    header = ("Operator", "Predicted", "Measured", "Cases", "Rule or example")
    differing = sum(one.cases for one in comparison.differences)
    title = f"Against {comparison.against}: {count(comparison.agreeing, 'case')} as predicted, {differing:,} not."
    return Section([Table(header, rows, _SHOWN, f"And {len(rows) - _SHOWN:,} more; -v shows all.")], title)


def _closing(result: Probed) -> Iterator[Content]:
    yield from map(Note, result.notes)
    if result.cases and not result.reports_placement:
        yield Note("The toolchain did not say where nodes ran, so a right case may have run on the CPU.")
    if result.presumed:
        yield Note(
            f"{result.presumed:,} of the failing cases were not run: each is like several that were, and failed."
        )
    if result.pending:
        yield Text(f"Still to be run, and then imported: {some(result.pending, 12)}.", "warn")
    if result.profile:
        yield Text(
            f"Wrote {count(len(result.rules), 'rule')} to {result.profile}. Give it to check or fix with --profile."
        )
    elif result.rules:
        yield Text("No profile was written; -o FILE writes one.")


def _counts(counts: Mapping[CaseStatus, int]) -> str:
    return ", ".join(f"{number:,} {status}" for status, number in counts.items()) or "-"
