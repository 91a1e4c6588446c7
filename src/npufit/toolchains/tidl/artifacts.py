"""The text files of an artifacts folder. All readers take tidy text."""

import re
from typing import NamedTuple

from npufit.errors import InputError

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
