"""Draws a document as text. Everything passes through `clean`, since names come from strangers' models and logs."""

import json
import re
import shutil
import textwrap
from collections.abc import Iterator

import click

from npufit.report.document import (
    Content,
    Document,
    Field,
    Medium,
    NodeList,
    Note,
    Section,
    Table,
    Text,
    Tone,
    Verbatim,
)
from npufit.report.words import cut_short, some

_COLOURS = {"good": "green", "warn": "yellow", "bad": "red"}
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_WIDEST = 110
_NARROWEST_TEXT = 24  # beside a wide label, a line that is too long reads better than one word a line
_STEP = "  "

_Lines = Iterator[tuple[str, Tone]]


def show(document: Document, *, verbose: bool = False) -> None:
    click.echo("\n".join(_styled(line, tone) for line, tone in _document(document, verbose)))


def as_text(document: Document, *, verbose: bool = False) -> str:
    return "\n".join(line for line, _ in _document(document, verbose))


def tell(text: str) -> None:
    """Progress and messages go to standard error."""
    click.echo(clean(text), err=True)


def as_json(result: object) -> bytes:
    import msgspec

    plain = str.__str__  # msgspec takes no subclass of str. Any other type stays an error
    try:
        return msgspec.json.format(msgspec.json.encode(result, enc_hook=plain), indent=1) + b"\n"
    except UnicodeEncodeError:  # a path that is not UTF-8 can only be written with escapes
        return json.dumps(msgspec.to_builtins(result, enc_hook=plain), indent=1).encode() + b"\n"


def clean(text: str) -> str:
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def node_names(part: NodeList, most: int | None = None) -> str:
    """With `most`, the name of an operator that has a number may be cut short, since options take that number too."""
    names = [
        f"{cut_short(name) if most and op.startswith('#') else name} ({op})" for name, op in zip(part.names, part.ops)
    ]
    names = names or list(part.names)
    return some(names, most or len(names))


def _document(document: Document, verbose: bool) -> _Lines:
    medium: Medium = "verbose" if verbose else "brief"
    yield from _section(document.answer, medium)
    for section in document.sections:
        lines = list(_section(section, medium)) if medium in section.shown_in else []
        if lines and not section.is_joined:
            yield "", "plain"
        yield from lines


def _section(section: Section, medium: Medium) -> _Lines:
    if section.title:
        yield from _paragraph("", section.title, section.tone)
    for part in section.parts:
        if medium in part.shown_in:
            yield from _part(part, section, is_brief=medium == "brief")


def _part(part: Content, section: Section, *, is_brief: bool) -> _Lines:
    margin = _STEP if section.title else ""

    def labelled(label: str) -> str:
        return margin + (f"{label}: " if label else "").ljust(section.label_width)

    match part:
        case Text():
            yield from _paragraph(margin + _STEP * part.indent, part.text, part.tone)
        case Field():
            yield from _paragraph(labelled(part.label), (is_brief and part.short) or part.text, part.tone)
        case NodeList():
            yield from _paragraph(labelled(part.label), node_names(part, part.most if is_brief else None), "plain")
        case Verbatim():
            start = labelled(part.label) if part.label else margin + _STEP * part.indent
            yield (start + clean(part.text)).rstrip(), part.tone
        case Table():
            yield from _table(part, is_brief=is_brief)
        case Note():
            yield from _paragraph("Note: ", part.text, "faint")


def _table(table: Table, *, is_brief: bool) -> _Lines:
    """Aligned columns. The last one wraps."""
    margin, shown = "" if table.is_flush else _STEP, table.rows[: table.most if is_brief else None]
    rows = [[clean(str(cell)) for cell in row] for row in (table.header, *shown)] if shown else []
    widths = [max(map(len, column)) for column in zip(*rows)][:-1]
    for index, row in enumerate(rows):
        start = margin + "".join(f"{cell:<{width}}  " for cell, width in zip(row, widths))
        yield from _paragraph(start, row[-1], "plain" if index else "faint")
    if table.more and len(shown) < len(table.rows):
        yield from _paragraph(margin, table.more, "faint")


def _paragraph(start: str, text: str, tone: Tone) -> _Lines:
    """Wraps `text`, which hangs under the end of `start`."""
    start, text = clean(start), clean(text)
    width = max(min(shutil.get_terminal_size((100, 24)).columns, _WIDEST), len(start) + _NARROWEST_TEXT)
    if len(start + text) <= width:
        yield (start + text).rstrip(), tone
        return
    wrapper = textwrap.TextWrapper(width, start, " " * len(start), break_long_words=False, break_on_hyphens=False)
    yield from ((line, tone) for line in wrapper.wrap(text))


def _styled(line: str, tone: Tone) -> str:
    if tone == "plain":
        return line
    return click.style(line, fg=_COLOURS.get(tone), bold=tone != "faint" or None, dim=tone == "faint" or None)
