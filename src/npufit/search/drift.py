"""Keeps repeated runs from adding up quantisation steps.

Without sample data, a run may move a quantised output by one step. A second run would allow itself another, so the
model carries the names of the operators whose cure was one step too many.
"""

from collections.abc import Collection
from dataclasses import replace

import msgspec
import onnx

from npufit.graph import Graph
from npufit.graph.saving import mark

_KEY = "npufit.left_for_noise.1"  # it ends in the version of its format: a JSON list of node names


def left_for_noise(graph: Graph) -> list[str]:
    stored = next((entry.value for entry in graph.source.header.metadata_props if entry.key == _KEY), "[]")
    try:
        return msgspec.json.decode(stored, type=list[str])
    except msgspec.DecodeError:
        return []


def noting_left_for_noise(graph: Graph, names: Collection[str]) -> Graph:
    header = onnx.ModelProto()
    header.CopyFrom(graph.source.header)
    mark(header, _KEY, msgspec.json.encode(sorted(names)).decode())
    return graph.copy(source=replace(graph.source, header=header))
