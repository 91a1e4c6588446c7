"""Text from other programs: its encoding, its colour codes and the cells of its tables. And a time in words."""

import csv
import json
import re
from collections.abc import Collection, Iterable, Iterator

# A paste may have lost the escape character, or show it in another form.
_COLOURS = re.compile(r"(?:\x1b|\\x1b|\\033|\^\[|\u241b|\ufffd)?\[[\d;]{1,20}m|\x1b\[[\d;?]{0,20}[A-Za-z]")
_SEPARATORS = "\t,;"
_PADDING = ' ";'


def decode(content: bytes, errors: str = "strict") -> str:
    """Text in UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    return content.decode(json.detect_encoding(content), errors)


def without_colours(text: str) -> str:
    return _COLOURS.sub("", text)


def duration(ms: float | None) -> str:
    """To two or three digits, which is more than any estimate has."""
    if ms is None:
        return "?"
    amount, unit = (ms / 1000, "s") if ms >= 1000 else (ms, "ms")
    return f"{amount:,.0f} {unit}" if amount >= 10 else f"{amount:.2g} {unit}" if amount >= 0.001 else "0 ms"


def size(byte_count: int | None) -> str:
    if byte_count is None:
        return "?"
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if byte_count >= scale:
            return f"{byte_count / scale:.1f} {unit}"
    return f"{byte_count} B"


def split_cells(line: str, separator: str) -> list[str]:
    """The cells of one line of CSV. Raises ValueError for one that is too long."""
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
    except csv.Error as error:
        raise ValueError(str(error)) from error


def table_rows(lines: Iterable[str], columns: Collection[str]) -> Iterator[tuple[dict[str, str], str]]:
    """Each line below a header, as its cells by the lower-case name of their column, and its separator.

    A header is a line of several cells with one of `columns` among them. A short row is filled with empty cells.
    """
    header: list[str] = []
    separator = ""
    for line in lines:
        lowered = line.lower()
        for one in _SEPARATORS if any(name in lowered for name in columns) else ():
            cells = _bare_cells(lowered, one)
            if len(cells) > 1 and any(name in cells for name in columns):
                header, separator = cells, one
                break
        else:
            if header:
                yield dict.fromkeys(header, "") | dict(zip(header, _bare_cells(line, separator))), separator


def _bare_cells(line: str, separator: str) -> list[str]:
    return [cell.strip(_PADDING) for cell in split_cells(line[: csv.field_size_limit()], separator)]
