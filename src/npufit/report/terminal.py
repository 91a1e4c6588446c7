"""Text for people. Everything passes through `clean`, since names come from strangers' models and logs."""

import re
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Literal, NamedTuple

import click

Tone = Literal["plain", "strong", "faint", "good", "warn", "bad"]
_COLOURS = {"good": "green", "warn": "yellow", "bad": "red"}
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_WIDEST = 110
_NARROWEST_TEXT = 24  # beside a wide label, a line that is too long reads better than one word a line


class Line(NamedTuple):
    text: str = ""
    tone: Tone = "plain"
    indent: int = 0
    label: str = ""
    wrap: bool = True
    nodes: Sequence[str] = ()  # those that it lists, which a page turns into links


class Table(NamedTuple):
    rows: list[list[str]]  # the header first
    indent: int


_recording: ContextVar[list[Line | Table] | None] = ContextVar("recording", default=None)


def record(printer: Callable[[], None]) -> list[Line | Table]:
    """What `printer` would print. Pages and notebooks lay this out anew, so that each sentence is written once."""
    parts: list[Line | Table] = []
    token = _recording.set(parts)
    try:
        printer()
    finally:
        _recording.reset(token)
    return parts


def as_text(parts: Iterable[Line | Table]) -> str:
    return "\n".join(text for part in parts for text, _ in _laid_out(part))


def clean(text: str) -> str:
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def say(text: str = "", tone: Tone = "plain", indent: int = 0, *, label: str = "", wrap: bool = True) -> None:
    """One paragraph on standard output, hanging under its label. Pass wrap=False for a command to paste."""
    _emit(Line(clean(text), tone, indent, label, wrap))


def say_nodes(nodes: Sequence[tuple[str, str]], label: str, *, verbose: bool) -> None:
    """A list of nodes, each as its name and its operator."""
    names = [f"{name} ({op})" if op else name for name, op in nodes]
    text = clean(some(names, len(names) if verbose else 4))
    _emit(Line(text, indent=2, label=label, nodes=[clean(name) for name, _ in nodes]))


def table(header: Sequence[str], rows: Iterable[Sequence[object]], indent: int = 2) -> None:
    """Aligned columns. The last one wraps."""
    _emit(Table([[clean(str(cell)) for cell in row] for row in (header, *rows)], indent))


def _emit(part: Line | Table) -> None:
    if (parts := _recording.get()) is not None:
        parts.append(part)
    else:
        click.echo("\n".join(_styled(text, tone) for text, tone in _laid_out(part)))


def _laid_out(part: Line | Table) -> list[tuple[str, Tone]]:
    if isinstance(part, Table):
        widths = [max(map(len, column)) for column in zip(*part.rows)][:-1]
        lines = []
        for index, row in enumerate(part.rows):
            label = "".join(f"{cell:<{width}}  " for cell, width in zip(row, widths))
            lines += _laid_out(Line(row[-1], "plain" if index else "faint", part.indent, label))
        return lines
    first = " " * part.indent + part.label
    width = max(min(shutil.get_terminal_size((100, 24)).columns, _WIDEST), len(first) + _NARROWEST_TEXT)
    if not part.wrap or len(first + part.text) <= width:
        return [((first + part.text).rstrip(), part.tone)]
    wrapper = textwrap.TextWrapper(width, first, " " * len(first), break_long_words=False, break_on_hyphens=False)
    return [(text, part.tone) for text in wrapper.wrap(part.text)]


def say_written(path: str) -> None:
    """Nothing when the model was only returned, as from Python."""
    if path:
        say()
        say(f"Wrote {path}", "strong", wrap=False)


def tell(text: str) -> None:
    """Progress and messages go to standard error."""
    click.echo(clean(text), err=True)


def as_json(result: object) -> bytes:
    import msgspec

    try:
        return msgspec.json.format(msgspec.json.encode(result), indent=1) + b"\n"
    except UnicodeEncodeError:  # a path that is not UTF-8 can only be written with escapes
        import json

        return json.dumps(msgspec.to_builtins(result), indent=1).encode() + b"\n"


def print_json(result: object) -> None:
    sys.stdout.buffer.write(as_json(result))
    sys.stdout.buffer.flush()


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "es" if noun.endswith(("s", "sh", "ch")) else "s")


def some(names: Sequence[str], shown: int = 4) -> str:
    return ", ".join(names[:shown]) + (f" and {len(names) - shown:,} more" if len(names) > shown else "")


def size(byte_count: int | None) -> str:
    if byte_count is None:
        return "?"
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if byte_count >= scale:
            return f"{byte_count / scale:.1f} {unit}"
    return f"{byte_count} B"


def percent(share: float) -> str:
    """Never rounds to all or nothing, which would hide the very thing that the user is looking for."""
    if 0.999 < share < 1 - 1e-12:
        return ">99.9%"
    return "<0.1%" if 0 < share < 0.001 else f"{share:.1%}".replace(".0", "")


def _styled(line: str, tone: Tone) -> str:
    if tone == "plain":
        return line
    return click.style(line, fg=_COLOURS.get(tone), bold=tone != "faint" or None, dim=tone == "faint" or None)
