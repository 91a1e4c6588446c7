"""TIDL's tables by layer: the cycles that a board measured, or the time that the compiler estimates."""

import math
import re
from contextlib import suppress

from npufit.text import table_rows
from npufit.toolchain.account import NpuLayer
from npufit.toolchain.text import tidy

_CYCLES, _ESTIMATE = "layer cycles", "proctime(us)"
_GROUPED_DIGITS = re.compile(r"\d{1,3}([,. ]\d{3})+")
_SUM = re.compile(r"Sum of Layer Cycles +(\d{1,20})", re.IGNORECASE | re.ASCII)


def read_timings(text: str) -> dict[int, NpuLayer]:
    """`text` is not yet tidy, which would lose its tabs. The columns vary by release."""
    lowered = " ".join(text.lower().split())
    if _CYCLES not in lowered and _ESTIMATE not in lowered:
        return {}
    steps: dict[int, NpuLayer] = {}
    for cells, separator in table_rows(tidy(text.replace("\t", ";")).split("\n"), (_CYCLES, _ESTIMATE)):
        with suppress(KeyError, ValueError):  # the row of sums, and whatever follows the table
            index = _count(cells.get("layer") or cells["lyrnum"])
            step = NpuLayer(f"layer {index}", "npu")
            if _CYCLES in cells:
                step.cycles = _count(cells[_CYCLES])
            else:
                step.milliseconds, step.reason = _number(cells[_ESTIMATE], separator) / 1000, "estimated"
            steps[index] = step
    return steps


def lacks_rows(text: str) -> bool:
    """Whether the rows of the last table of cycles add up to less than the sum below them."""
    *tables, _ = _SUM.split(text)
    return bool(tables) and sum(step.cycles or 0 for step in read_timings(tables[-2]).values()) < int(tables[-1])


def _count(cell: str) -> int:
    return round(_number(re.sub(r"\D", "", cell) if _GROUPED_DIGITS.fullmatch(cell) else cell, ","))


def _number(cell: str, separator: str) -> float:
    """A spreadsheet that writes a decimal comma separates its cells with something else."""
    has_decimal_comma = separator != "," and cell.rfind(",") > cell.rfind(".")
    digits = cell.replace(".", "").replace(",", ".") if has_decimal_comma else cell.replace(",", "")
    number = float(digits.replace(" ", ""))
    if not math.isfinite(number):
        raise ValueError(cell)
    return number
