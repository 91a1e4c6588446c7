"""The text files of an artifacts folder, and the tables of cycles per layer. All take tidy text."""

import re
from contextlib import suppress
from typing import NamedTuple

from npufit.errors import InputError
from npufit.toolchains.account import Step

NET_LOG_NAME_LENGTH = 50  # it keeps only the end of a longer name
_NUMBER = re.compile(r"\d{1,9}", re.ASCII)
_GRAPHVIZ_ROW = re.compile(
    r"^(\d{1,9}) (?:(.{1,600}?) )?(\w{1,60}) outputAdjNodes (?:.{0,2000}?diagInfo ?(.*))?", re.M | re.A
)
_NET_LOG_ROW = re.compile(r"^(\d{1,9}) ?\| ?TIDL_(\w{1,60}?)(?:Layer)? ?\| ?([^|\n]{0,600}?) ?\|", re.M | re.A | re.I)


class GraphvizNode(NamedTuple):
    name: str
    op: str
    diagnosis: str


class Layer(NamedTuple):
    tensor: str
    kind: str = ""  # such as "Convolution"; only the netLog gives it


def is_allowed_nodes(name: str, text: str) -> bool:
    return "allowednode" in name.lower() or (text.count("\n") >= 2 and bool(_groups(text.split())))


def read_allowed_nodes(name: str, text: str) -> list[list[int]]:
    """The node indices of each subgraph."""
    numbers = [line for line in text.split("\n") if _NUMBER.fullmatch(line)] if "\n" in text else text.split()
    groups = _groups(numbers)
    if groups is None:
        raise InputError(f"{name} does not hold the subgraphs that it counts. Give the file as TIDL wrote it.")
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


def read_net_log(text: str) -> dict[int, Layer]:
    return {int(index): Layer(tensor, kind) for index, kind, tensor in _NET_LOG_ROW.findall(text)}


def read_timings(text: str) -> dict[int, Step]:
    """By layer: the cycles that a board measured, or the time that the compiler estimates. Columns vary by release."""
    steps: dict[int, Step] = {}
    header: list[str] = []
    for line in text.split("\n"):
        cells = [cell.strip(' "').lower() for cell in re.split("[,;]", line)]
        if "layer cycles" in cells or "proctime(us)" in cells:
            header = cells
        elif header:
            row = dict(zip(header, cells))
            with suppress(KeyError, ValueError):  # the row of sums, and whatever follows the table
                index = int(row.get("layer") or row["lyrnum"])
                step = Step(f"layer {index}", "npu")
                if "layer cycles" in row:
                    step.cycles = int(row["layer cycles"])
                else:
                    step.milliseconds, step.reason = float(row["proctime(us)"]) / 1000, "estimated"
                steps[index] = step
    return steps
