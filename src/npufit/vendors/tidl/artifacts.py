"""The text files of an artifacts folder, and the tables of time by layer. Readers take tidy text unless they say."""

import math
import re
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from npufit.text import table_rows
from npufit.toolchain.build import NpuLayer, UnusableLogError
from npufit.toolchain.text import tidy

NET_LOG_NAME_LENGTH = 50  # it keeps only the end of a longer name
# A tensor's name, and the last of the suffixes that the importer has added to it.
RENAMED = re.compile(r"(.+?)(_netFormat|_original|__\d+|_TIDL_\d+|_flatten|_det|_pad_\d*|_crop_layer)")
_NUMBER = re.compile(r"\d{1,9}", re.ASCII)
_GRAPHVIZ_ROW = re.compile(
    r"^(\d{1,9}) (?:(.{1,600}?) )?(\w{1,60}) outputAdjNodes (?:.{0,2000}?diagInfo ?(.*))?", re.M | re.A
)
_NET_LOG_ROW = re.compile(r"^(\d{1,9}) ?\| ?TIDL_(\w{1,60}?)(?:Layer)? ?\| ?([^|\n]{0,600}?) ?\|", re.M | re.A | re.I)
_ROW_NUMBER = re.compile(r"^(\d{1,9})(?: \d| ?\|)", re.M | re.A)
_LAYER_COUNT = re.compile(r"Num of Layer Detected ?: ?(\d{1,9})", re.A | re.I)
_CYCLES, _ESTIMATE = "layer cycles", "proctime(us)"
_GROUPED_DIGITS = re.compile(r"\d{1,3}([,. ]\d{3})+")
_SUM = re.compile(r"Sum of Layer Cycles +(\d{1,20})", re.IGNORECASE | re.ASCII)


class GraphvizNode(NamedTuple):
    name: str
    op: str
    diagnosis: str


class ListedLayer(NamedTuple):
    tensor: str
    kind: str = ""  # such as "Convolution"; only the netLog gives it


def is_allowed_nodes(name: str, text: str) -> bool:
    return "allowednode" in name.lower() or (text.count("\n") >= 2 and bool(_groups(text.split())))


def read_allowed_nodes(name: str, text: str) -> list[list[int]]:
    """The node indices of each subgraph."""
    numbers = [line for line in text.split("\n") if _NUMBER.fullmatch(line)] if "\n" in text else text.split()
    groups = _groups(numbers)
    if groups is None:
        raise UnusableLogError(f"{name} is cut short: it does not hold the subgraphs that it counts", "Give all of it.")
    return groups


def _groups(words: list[str]) -> list[list[int]] | None:
    if not words or not all(map(_NUMBER.fullmatch, words)):
        return None
    numbers, at = list(map(int, words)), 1
    groups = []
    while at < len(numbers):
        groups.append(numbers[at + 1 : at + 1 + numbers[at]])
        at += 1 + numbers[at]
    return groups if at == len(numbers) and len(groups) == numbers[0] else None


def read_node_count(text: str) -> int | None:
    """From onnxrtMetaData.txt: how many nodes the graph had that the provider saw."""
    found = re.search(r"numGraphNodes ?= ?(\d{1,9})", text, re.IGNORECASE | re.ASCII)
    return int(found[1]) if found else None


def read_graphviz(text: str) -> dict[int, GraphvizNode]:
    return {int(index): GraphvizNode(name, op, why) for index, name, op, why in _GRAPHVIZ_ROW.findall(text)}


def read_net_log(text: str) -> dict[int, ListedLayer]:
    return {int(index): ListedLayer(tensor, kind) for index, kind, tensor in _NET_LOG_ROW.findall(text)}


def lacks_rows(text: str, graphviz: Collection[int], layers: Collection[int]) -> bool:
    """Both listings number their rows from 0. graphvizInfo.txt and the netLog state first how many there are."""
    if graphviz:
        return text.partition("\n")[0] != str(text.count("outputAdjNodes"))
    numbers = {int(number) for number in _ROW_NUMBER.findall(text)} if layers else set()
    stated = _LAYER_COUNT.search(text)
    return len(numbers) < (int(stated[1]) if stated else max(numbers, default=-1) + 1)


def read_timings(text: str) -> dict[int, NpuLayer]:
    """The cycles that a board measured, or the time that the compiler estimates. The columns vary by release.

    `text` is not yet tidy, which would lose its tabs.
    """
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
                step.estimated = True
            steps[index] = step
    return steps


def lacks_cycles(text: str) -> bool:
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
