"""Text for people. Everything passes through `clean`, since names come from strangers' models and logs."""

import re
import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence
from typing import Literal

import click

Tone = Literal["plain", "strong", "faint", "good", "warn", "bad"]
_COLOURS = {"good": "green", "warn": "yellow", "bad": "red"}
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_WIDEST = 110


def clean(text: str) -> str:
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def say(text: str = "", tone: Tone = "plain", indent: int = 0, *, label: str = "", wrap: bool = True) -> None:
    """One paragraph on standard output, hanging under its label. Pass wrap=False for a command to paste."""
    first = " " * indent + label
    lines = [first + clean(text)]
    if wrap and text:
        width = min(shutil.get_terminal_size((100, 24)).columns, _WIDEST)
        wrapper = textwrap.TextWrapper(width, first, " " * len(first), break_long_words=False, break_on_hyphens=False)
        lines = wrapper.wrap(clean(text))
    for line in lines:
        click.echo(_styled(line, tone))


def table(header: Sequence[str], rows: Iterable[Sequence[object]], indent: int = 2) -> None:
    """Aligned columns. The last one wraps."""
    cells = [[clean(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(len(row[column]) for row in cells) for column in range(len(header) - 1)]
    for index, row in enumerate(cells):
        label = "".join(f"{cell:<{width}}  " for cell, width in zip(row, widths))
        say(row[-1], "plain" if index else "faint", indent, label=label if row[-1] else label.rstrip())


def tell(text: str) -> None:
    """Progress and messages go to standard error."""
    click.echo(clean(text), err=True)


def print_json(result: object) -> None:
    import msgspec

    sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(result), indent=1) + b"\n")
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
    return ">99.9%" if 0.999 < share < 1 - 1e-12 else "<0.1%" if 0 < share < 0.001 else f"{share:.1%}".replace(".0", "")


def _styled(line: str, tone: Tone) -> str:
    if tone == "plain":
        return line
    return click.style(line, fg=_COLOURS.get(tone), bold=tone != "faint" or None, dim=tone == "faint" or None)
