"""Numbers in text: CSV as a spreadsheet or pandas saves it, np.savetxt's columns, or one number a line."""

import csv
import re

import numpy as np

from npufit.graph import Array

_DECORATION = re.compile(r"\x1b\[[\d;]*m|[\[\]\ufeff\u200b\x1a]")  # colours, a pasted list's brackets, stray marks
_SIGNS = str.maketrans({"\N{MINUS SIGN}": "-", "\N{NO-BREAK SPACE}": " "})
# Nothing, a Markdown fence, or a comment. A spreadsheet's #DIV/0! or #N/A is none.
_NO_CONTENT = re.compile(r"$|```|#(?!N/A|[A-Z/0]+[!?])")
_NUMBER_LIKE = re.compile(r"[-+(]?[.,]?\d[-+.,\deE %)]*")


def parse_table(text: str) -> Array:
    """A row of numbers a line. Comments, blank rows, titles, column heads and pandas' index are passed over.

    Raises ValueError, with words for the user.
    """
    lines = _content(text)
    if not lines:
        return np.empty((0, 0))
    separator = _separator(lines[-1][1])
    rows: list[list[float]] = []
    heads: list[str] = []
    for number, line in lines:
        cells = _cells(line, separator)
        filled = [at for at, cell in enumerate(cells) if cell]
        numbers = [_number(cell) for cell in cells[filled[0] : filled[-1] + 1]] if filled else []
        if None not in numbers and not (not rows and _is_pandas_head(cells, lines)):
            rows += [[one for one in numbers if one is not None]] if numbers else []
        elif None in numbers and (rows or 2 * sum(bool(_NUMBER_LIKE.fullmatch(one)) for one in cells) > len(filled)):
            raise ValueError(f"line {number} holds {cells[filled[0] + numbers.index(None)]!r}, which is no number")
        else:
            heads = cells
    if len({len(row) for row in rows}) > 1:
        raise ValueError("its lines differ in length")
    table = np.array(rows).reshape(len(rows), len(rows[0]) if rows else 0)
    is_headless_first = len(heads) == table.shape[1] > 1 and not heads[0]
    return table[:, 1:] if is_headless_first and np.array_equal(table[:, 0], range(len(table))) else table


def _content(text: str) -> list[tuple[int, str]]:
    """Each line that holds anything, with its number."""
    lines = enumerate(_DECORATION.sub("", text).translate(_SIGNS).splitlines(), 1)
    return [(number, line) for number, line in lines if not _NO_CONTENT.match(line.strip(' ,;\t"'))]


def _separator(line: str) -> str | None:
    """None stands for blanks."""
    unquoted = re.sub(r'"[^"]*"', "", line)
    return next((mark for mark in ";\t|," if mark in unquoted), None)


def _cells(line: str, separator: str | None) -> list[str]:
    if separator is None:
        return line.replace('"', "").split()
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
    except csv.Error as error:
        raise ValueError(str(error)) from error


def _number(cell: str) -> float | None:
    """A comma that does not part the cells is a spreadsheet's decimal point."""
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return None


def _is_pandas_head(cells: list[str], lines: list[tuple[int, str]]) -> bool:
    """pandas heads its columns 0, 1, 2 and so on. Above whole numbers, only its index tells that from data."""
    has_index = not cells[0]
    heads = cells[has_index:]
    if len(lines) < 2 or heads != [str(at) for at in range(len(heads))]:
        return False
    last = lines[-1][1].lstrip(" ")
    return last[0].isdigit() if has_index else len(heads) > 2 and "." in last
