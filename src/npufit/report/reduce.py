"""The document of `reduce`, and the question of its interactive mode."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from npufit.reduction.checks import Presence
from npufit.reduction.forum import fault_in_words, original_data_in_words, tally_in_words
from npufit.reduction.secrets import SECRET_ROLES
from npufit.report.document import Content, Document, Field, Section, Table, Text
from npufit.report.terminal import tell
from npufit.report.words import count

if TYPE_CHECKING:
    from npufit.api.reducing import Reduced

_MOST_ROWS = 20
_ANSWERS: dict[str, Presence] = {
    "y": "shows",
    "yes": "shows",
    "n": "gone",
    "no": "gone",
    "o": "other",
    "other": "other",
}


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


def ask_person(folder: Path) -> Presence:
    tell(f"Try {folder / 'model.onnx'}. Beside it are inputs.npz and expected.npz.")
    question = "Does it show the fault? [y]es, [n]o, or it fails in an[o]ther way"
    try:
        answer = click.prompt(question, type=click.Choice(list(_ANSWERS), False), show_choices=False, err=True)
    except click.Abort:
        raise KeyboardInterrupt from None
    return _ANSWERS[answer]
