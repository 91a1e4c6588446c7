"""Tables within text, as a tool prints them or a spreadsheet saves them."""

import csv
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

_SEPARATORS = "\t,;"
_PADDING = ' ";'


class Row(NamedTuple):
    cells: dict[str, str]  # by the lower-case name of their column; a short row has empty ones
    separator: str


def table_rows(lines: Iterable[str], columns: Collection[str]) -> Iterator[Row]:
    """Every line below a header, which is a line of several cells with one of `columns` among them."""
    header: list[str] = []
    separator = ""
    for line in lines:
        lowered = line.lower()
        for one in _SEPARATORS if any(name in lowered for name in columns) else ():
            cells = _cells(lowered, one)
            if len(cells) > 1 and any(name in cells for name in columns):
                header, separator = cells, one
                break
        else:
            if header:
                yield Row(dict.fromkeys(header, "") | dict(zip(header, _cells(line, separator))), separator)


def _cells(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True))
    return [cell.strip(_PADDING) for cell in cells]
