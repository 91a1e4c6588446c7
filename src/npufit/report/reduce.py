"""The document of `reduce`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from npufit.reduction.forum import fault_in_words, original_data_in_words, tally_in_words
from npufit.reduction.secrets import SECRET_ROLES
from npufit.report.document import Content, Document, Field, Section, Table, Text
from npufit.report.words import count

if TYPE_CHECKING:
    from npufit.api.reducing import Reduced

_MOST_ROWS = 20


def reduce_document(result: Reduced) -> Document:
    kept = count(len(result.operators), "operator")
    rows = [(node.name, node.op) for node in result.operators]
    answer: list[Content] = [
        Text(f"Reduced {result.operators_before:,} to {kept} in {count(result.calls, 'call')}.", "good"),
        Table(("node", "operator"), rows, _MOST_ROWS, f"and {len(rows) - _MOST_ROWS:,} more"),
    ]
    has_secrets = any(original.role in SECRET_ROLES for original in result.original_data)
    first, *rest = original_data_in_words(result)
    sections = [
        Section(list(_fault(result))),
        Section([Text(first, "warn" if has_secrets else "plain"), *map(Text, rest)]),
        Section([Text(f"Wrote {result.written}: {', '.join(result.files)}. Read report.md before you post it.")]),
    ]
    return Document(Section(answer), sections)


def _fault(result: Reduced) -> Iterator[Content]:
    yield Field("Fault", fault_in_words(result))
    yield from (Text(finding, indent=1) for finding in result.depends_on)
    if result.flaky:
        yield Text(f"The check is flaky, and the reproducer may be too. {tally_in_words(result)}", "warn")
    yield from (Text(note, "faint") for note in result.notes)
