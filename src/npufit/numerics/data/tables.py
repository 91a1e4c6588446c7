"""Numbers in text: CSV as a spreadsheet or pandas saves it, np.savetxt's columns, or one number a line.

A number may have a decimal point or comma, and thousands separators.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import dropwhile
from typing import Literal

import numpy as np

from npufit.graph import Array
from npufit.text import split_cells, without_colours

_DECORATION = re.compile(r"[\[\]\ufeff\u200b\x1a]")  # a pasted list's brackets, and stray marks
_SIGNS = {0x2212: ord("-")} | {wide: wide - 0xFEE0 for wide in range(0xFF01, 0xFF5F)}  # a true minus, and full width
# Nothing, a Markdown fence, or a comment. A spreadsheet's #DIV/0! or #N/A is none.
_NO_CONTENT = re.compile(r"$|```|#(?!N/A|[A-Z/0]+[!?])")
_NUMBER_LIKE = re.compile(r"[-+(]?[.,]?\d[-+.,\deE %)]*|#?n/?a|null|none|#[A-Z/0]+[!?]", re.IGNORECASE)
_PLAIN = re.compile(r"[^, ]+")
# What commas that part the cells would misread: 1,050 and 0,5 100,5.
_CUT_NUMBER = re.compile(r"(?<![\w.])[1-9]\d?,0\d\d(?!\d)|\d+ \d{3}(?!\d)")
_MAYBE_CUT = re.compile(r",0\d\d| \d{3}")  # much quicker to search for
_NONE = "\n"  # the separator of a single column
Decimal = Literal["point", "comma"]
NumberRow = tuple[int, list[str]]  # a line's number and its cells

_GROUPED = re.compile(
    r"(?P<whole>[-+]?[1-9]\d{0,2}(?P<mark>[.,'\u2019 \xa0\u2009\u202f])(?:(?:\d{3}(?P=mark))*|(?:\d\d,)+)\d{3})"
    r"(?:(?!(?P=mark))(?P<decimal>[.,])(?P<fraction>\d+))?"
)
_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_MARKS: dict[Decimal, str] = {"point": ".", "comma": ","}


def parse_table(text: str, decimal: Decimal | None = None) -> Array:
    """A row of numbers a line. Comments, blank rows, titles, column heads and pandas' index are passed over.

    Raises ValueError, with words for the user.
    """
    lines = _content(text)
    if not lines:
        return np.empty((0, 0))
    separator = _separator([line for _, line in lines])
    rows: list[NumberRow] = []
    heads: list[str] = []
    for place, line in lines:
        cells = _cells(line, separator)
        filled = [at for at, cell in enumerate(cells) if cell]
        if not rows and (_is_head(cells) or _is_pandas_head(cells, lines)):
            # Under a row of names as wide as itself, "about 5" is a spoilt sample and no further head.
            has_number = any(number(word) is not None for cell in cells for word in cell.split())
            if has_number and len(filled) == sum(map(bool, heads)) and _is_head(cells):
                raise ValueError(f"line {place} holds {line.strip()[:40]!r}, which is neither names nor numbers")
            heads = cells
        elif filled:
            rows.append((place, cells[filled[0] : filled[-1] + 1]))
            if separator == "," and _MAYBE_CUT.search(line) and (found := _CUT_NUMBER.search(_unquoted(line))):
                raise ValueError(f"line {place} holds {found[0]!r}, which may have a thousands separator")
    values = numbers(rows, separator, decimal)
    if odd := next((row for row in rows if len(row[1]) != len(rows[0][1])), None):
        raise ValueError(
            f"line {odd[0]} has {len(odd[1])} numbers and line {rows[0][0]} has {len(rows[0][1])}; "
            "a cell may be empty, or parted by a decimal comma or a thousands separator"
        )
    table = np.array(values).reshape(len(rows), len(values[0]) if rows else 0)
    is_headless_first = len(heads) == table.shape[1] > 1 and not heads[0]
    return table[:, 1:] if is_headless_first and np.array_equal(table[:, 0], range(len(table))) else table


def _content(text: str) -> list[tuple[int, str]]:
    """Each line that holds anything, with its number."""
    lines = enumerate(_DECORATION.sub("", without_colours(text)).translate(_SIGNS).splitlines(), 1)
    return [(place, line) for place, line in lines if not _NO_CONTENT.match(line.strip(' \xa0,;\t"'))]


def _separator(lines: list[str]) -> str | None:
    """None stands for blanks. A column of single numbers has no separator, whatever marks they hold."""
    column = list(dropwhile(lambda cell: _is_head([cell]) and _is_head(re.split(r"[\s,;|]", cell)), map(_bare, lines)))
    if all(number(cell) is not None for cell in column) and any(_PLAIN.fullmatch(cell) for cell in column):
        return _NONE
    return next((mark for mark in ";\t|," if mark in _unquoted(lines[-1])), None)


def _bare(line: str) -> str:
    return line.strip().removeprefix('"').removesuffix('"')


def _unquoted(line: str) -> str:
    return re.sub(r'"[^"]*"', '""', line)


def _cells(line: str, separator: str | None) -> list[str]:
    if separator == _NONE:
        return [_bare(line)]
    if separator is None:
        # A no-break space stands within a number, or else between two that were pasted from a web page.
        words = map(_bare, re.findall(r'"[^"]*"|[^ \t"]+', line))
        return [cell for word in words for cell in (word.split() if number(word) is None else [word])]
    return split_cells(line, separator)


def _is_head(cells: list[str]) -> bool:
    """Whether a line is a title or the columns' names. One with mostly numbers, or gaps for them, is data."""
    filled = [cell for cell in cells if cell]
    data = sum(number(cell) is not None or bool(_NUMBER_LIKE.fullmatch(cell)) for cell in filled)
    return bool(filled) and 2 * data <= len(filled)


def _is_pandas_head(cells: list[str], lines: list[tuple[int, str]]) -> bool:
    """pandas heads its columns 0, 1, 2 and so on. Above whole numbers, only its index tells that from data."""
    has_index = not cells[0]
    heads = cells[has_index:]
    if len(lines) < 2 or heads != [str(at) for at in range(len(heads))]:
        return False
    last = lines[-1][1].lstrip(" ")
    return last[0].isdigit() if has_index else len(heads) > 2 and "." in last


class AmbiguousNumberError(ValueError):
    def __init__(self, line: int, cell: str) -> None:
        decimal, whole = cell.replace(",", "."), re.sub("[.,]", "", cell)
        super().__init__(
            f"line {line} holds {cell!r}, which is {float(decimal):g}, or {whole} with a thousands separator"
        )


def number(cell: str) -> float | None:
    """A lone comma or point is taken for the decimal mark."""
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        found = _GROUPED.fullmatch(cell)
        return found and float(f"{re.sub(r'[^-0-9]', '', found['whole'])}.{found['fraction'] or 0}")


def numbers(rows: Sequence[NumberRow], separator: str | None, decimal: Decimal | None) -> list[list[float]]:
    """The value of each cell. Raises ValueError for one that is no number, or that the other cells leave ambiguous."""
    sign = _MARKS[decimal] if decimal else _decimal_sign(rows, separator)

    def value(line: int, cell: str) -> float:
        is_grouped = sign not in cell and _AMBIGUOUS.fullmatch(cell)
        if (found := number(cell[:-4] + cell[-3:] if is_grouped else cell)) is None:
            raise ValueError(f"line {line} holds {cell!r}, which is no number")
        return found

    return [[value(line, cell) for cell in cells] for line, cells in rows]


def _decimal_sign(rows: Sequence[NumberRow], separator: str | None) -> str:
    """The decimal mark, by the cells that can be read in one way only."""
    doubtful = [(line, cell) for line, cell in _each_cell(rows) if cell[-4:-3] in ".," and _AMBIGUOUS.fullmatch(cell)]
    if not doubtful:
        return "."
    shown = {_shown_sign(cell) for _, cell in _each_cell(rows) if not _AMBIGUOUS.fullmatch(cell)}
    if len(signs := shown - {""}) == 1:
        return signs.pop()
    # Programs write 1.250 all the time. It is in doubt where a European spreadsheet is likely: between semicolons,
    # or with a last zero that the whole numbers around it lack.
    for line, cell in doubtful:
        if signs or "," in cell or separator == ";" or (separator != "," and shown and cell.endswith("0")):
            raise AmbiguousNumberError(line, cell)
    return "."


def _shown_sign(cell: str) -> str:
    if found := _GROUPED.fullmatch(cell):
        return found["decimal"] or {".": ",", ",": "."}.get(found["mark"], "")
    return "," if "," in cell else "." if "." in cell else ""


def _each_cell(rows: Sequence[NumberRow]) -> Iterator[tuple[int, str]]:
    return ((line, cell) for line, cells in rows for cell in cells)
