"""The text files of an artifacts folder. All readers take tidy text."""

import re
from collections.abc import Collection
from typing import NamedTuple

from npufit.errors import InputError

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
        raise InputError(f"{name} is cut short: it does not hold the subgraphs that it counts. Give all of the file.")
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


def lacks_rows(text: str, graphviz: Collection[int], layers: Collection[int]) -> bool:
    """Both listings number their rows from 0. graphvizInfo.txt and the netLog state first how many there are."""
    if graphviz:
        return text.partition("\n")[0] != str(text.count("outputAdjNodes"))
    numbers = {int(number) for number in _ROW_NUMBER.findall(text)} if layers else set()
    stated = _LAYER_COUNT.search(text)
    return len(numbers) < (int(stated[1]) if stated else max(numbers, default=-1) + 1)
