"""Numbers as people write them: with a decimal point or comma, and with or without thousands separators."""

import re
from collections.abc import Iterator, Sequence
from typing import Literal

Decimal = Literal["point", "comma"]
Row = tuple[int, list[str]]  # a line's number and its cells

_GROUPED = re.compile(
    r"(?P<whole>[-+]?[1-9]\d{0,2}(?P<mark>[.,'\u2019 \xa0\u2009\u202f])(?:(?:\d{3}(?P=mark))*|(?:\d\d,)+)\d{3})"
    r"(?:(?!(?P=mark))(?P<decimal>[.,])(?P<fraction>\d+))?"
)
_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_SIGNS: dict[Decimal, str] = {"point": ".", "comma": ","}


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


def numbers(rows: Sequence[Row], separator: str | None, decimal: Decimal | None) -> list[list[float]]:
    """The value of each cell. Raises ValueError for one that is no number, or that the other cells leave ambiguous."""
    sign = _SIGNS[decimal] if decimal else _decimal_sign(rows, separator)

    def value(line: int, cell: str) -> float:
        is_grouped = sign not in cell and _AMBIGUOUS.fullmatch(cell)
        if (found := number(cell[:-4] + cell[-3:] if is_grouped else cell)) is None:
            raise ValueError(f"line {line} holds {cell!r}, which is no number")
        return found

    return [[value(line, cell) for cell in cells] for line, cells in rows]


def _decimal_sign(rows: Sequence[Row], separator: str | None) -> str:
    """The decimal mark, by the cells that can be read in one way only."""
    doubtful = [(line, cell) for line, cell in _cells(rows) if cell[-4:-3] in ".," and _AMBIGUOUS.fullmatch(cell)]
    if not doubtful:
        return "."
    shown = {_shown_sign(cell) for _, cell in _cells(rows) if not _AMBIGUOUS.fullmatch(cell)}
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


def _cells(rows: Sequence[Row]) -> Iterator[tuple[int, str]]:
    return ((line, cell) for line, cells in rows for cell in cells)
