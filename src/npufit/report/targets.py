"""The documents of `targets` and `explain`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from npufit.report.document import Document, Field, Section, Table, Text, Tone, fields, notes
from npufit.rules.listing import Explanation, TargetEntry, TargetList

_EVIDENCE = {
    "measured": "measured with a real toolchain",
    "reported": "reported by a user, or seen in a vendor's compiler report",
    "documented": "stated in the vendor's documentation or source",
    "inferred": "inferred, so it is shown but never fails a check",
}


def targets_document(result: TargetList) -> Document:
    rows = [
        (entry.name, entry.title, " to ".join(dict.fromkeys((entry.sdks[0], entry.sdks[-1]))), ", ".join(entry.aliases))
        for entry in result.targets
    ]
    table = Table(("target", "chip", "SDK", "also accepted"), rows, is_flush=True)
    hint = Text("Without --sdk the newest release applies. `npufit targets NAME` lists builds and firmware.", "faint")
    return Document(Section([table]), [Section([hint])])


def target_document(entry: TargetEntry) -> Document:
    about = [Field("also", ", ".join(entry.aliases)), _units(entry.units)]
    releases = [
        _section(
            f"SDK {one.version}" + (" (the default)" if one is entry.releases[-1] else ""),
            [
                Field("builds", ", ".join(one.tools)),
                Field("firmware", ", ".join(one.firmware)),
                Field("note", one.note),
            ],
        )
        for one in entry.releases
    ]
    answer = _section(f"{entry.name}: {entry.title}, built with {entry.toolchain}", about)
    return Document(answer, [*releases, notes(filter(None, [entry.caveat]))])


def explanation_document(rule: Explanation) -> Document:
    parts = [
        Field("about", rule.subject),
        *fields("pattern", rule.pattern),
        Field("why", rule.message),
        Field("limit", rule.limit),
        Field("holds", f"{rule.origin}: {rule.holds_for}"),
        _units(rule.definition.units),
        Field("passes", ", ".join(f"{name} = {value}" for name, value in rule.definition.parameters.items())),
        Field("silences", ", ".join(rule.definition.overrides)),
        Field("evidence", _EVIDENCE[rule.evidence] + (f" ({rule.seen_on})" if rule.seen_on else "")),
        Field("source", rule.source),
        Field("way out", f"npufit fix can try {', '.join(rule.rewrites)}." if rule.rewrites else ""),
        Field("way out", rule.advice),
    ]
    hint = Text("A check fills in each {feature} with the node's own value; docs/features.md defines them.", "faint")
    answer = _section(f"{rule.rule}  ({rule.outcome})", parts, "bad" if rule.fails else "strong")
    return Document(answer, [Section([hint])] if "{" in rule.message + rule.advice else [])


def _units(units: Mapping[str, int]) -> Field:
    return Field("units", ", ".join(f"{number} {unit}" for unit, number in units.items()))


def _section(title: str, parts: Iterable[Field], tone: Tone = "strong") -> Section:
    """Leaves out the empty fields."""
    return Section([one for one in parts if one.text], title, tone, label_width=10)
