"""Placement for other graph viewers."""

import json
from collections.abc import Sequence
from pathlib import Path

import onnx

from npufit.files import read_start, write_text
from npufit.graph import Graph, save
from npufit.graph.saving import is_marked, mark, without_large_weights
from npufit.prediction.holders import entries_by_node
from npufit.prediction.result import NodeResult

_MARK = "npufit.placement"
_NAME = "npufit placement"
_COLOURS = {"npu": "#bfe6d5", "cpu": "#ffd3a1", "gpu": "#c5dbff", "hybrid": "#e0d0fa", "unknown": "#f5eab0"}
_FOLDED, _FAULTY = "#eeeeee", "#ffb3b3"


def is_netron_copy(path: Path) -> bool:
    return is_marked(path, _MARK)


def is_node_data(path: Path) -> bool:
    return _NAME.encode() in read_start(path, 64)


def write_for_netron(graph: Graph, nodes: Sequence[NodeResult], path: Path) -> None:
    """A copy of the model, as ONNX. Netron shows a node's doc_string as its description."""
    entries = entries_by_node(graph, nodes)

    def annotate(model: onnx.ModelProto) -> None:
        mark(model, _MARK, "1")
        for proto, own in zip(model.graph.node, graph.nodes):
            if (node := entries.get(own)) is None:
                continue
            place = ("" if node.index is None else f"{node.title}, ") + node.placement
            place += "" if node.partition is None else f", partition {node.partition}"
            findings = [f"{one.kind} {one.rule} ({one.evidence}): {one.message}" for one in node.findings]
            proto.doc_string = "\n".join(filter(None, [f"npufit: {place}", *findings, proto.doc_string]))

    save(graph, path, edit=annotate)


def write_for_model_explorer(graph: Graph, nodes: Sequence[NodeResult], path: Path) -> None:
    """Its custom node data for one graph: a value and a colour by node id."""
    results = {}
    for node_id, node in zip(_explorer_ids(graph), nodes):
        faults = [one.kind for one in node.findings if one.fails and one.kind != "fallback"]
        colour = _FAULTY if faults else _COLOURS.get(node.placement, _FOLDED)
        results[node_id] = {"value": ", ".join(dict.fromkeys([node.placement, *faults])), "bgColor": colour}
    write_text(path, json.dumps({"name": _NAME, "results": results}, indent=1) + "\n")


def _explorer_ids(graph: Graph) -> list[str]:
    """Its ONNX adapter uses node names, once onnx-ir has replaced the missing and the repeated ones."""
    if graph.source.imported:  # it takes the name of a result in the place of an id
        return [one.name for one in graph.source.imported.operators]
    if all(node.name == node.proto.name for node in graph.nodes):
        return [node.name for node in graph.nodes]
    import onnx_ir
    from onnx_ir.passes.common import NameFixPass

    model, large = without_large_weights(graph, store_shapes=False)
    for proto, node in zip(model.graph.node, graph.nodes):
        proto.name = node.proto.name
    model.graph.input.extend(onnx.ValueInfoProto(name=name) for name in large)
    return [str(node.name) for node in NameFixPass()(onnx_ir.from_proto(model)).model.graph]
