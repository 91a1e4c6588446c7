"""What must be spelt out, or must hold, for an operator to mean at another opset what it means now."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from npufit.graph import Graph, Node, Op, UnknownError, Weight
from npufit.graph.parameters import REDUCTIONS, SOFTMAXES
from npufit.graph.versions import crosses
from npufit.rewrites.registry import Declined, require

_GRID_MODES = {"bilinear": "linear", "bicubic": "cubic"}
_POOLS = ("MaxPool", "AveragePool", "LpPool")
_WITHOUT_INFINITY = (onnx.TensorProto.FLOAT8E4M3FNUZ, onnx.TensorProto.FLOAT8E5M2FNUZ)


def restated(op: Op, opset: int) -> dict[str, Any]:
    """Settings to give the operator at `opset`; None drops one. Raises Declined when no setting keeps its meaning."""
    _require_shared_meaning(op, opset)
    old, kind = op.graph.opset, op.node.op
    if kind in SOFTMAXES:
        rank, axes = op.inputs[0].rank, op.attrs["axes"]
        if axes == (rank - 1,):
            return {"axis": rank - 1}
        long_axes = [axis for axis in range(axes[0], rank) if op.inputs[0].shape[axis] > 1]
        is_same = len(long_axes) <= 1 if opset >= 13 > old else opset >= 13 or {*long_axes} <= {*axes}
        require(is_same, f"{kind} spans other axes at opset {opset}")
        return {"axis": long_axes[0] if len(axes) > 1 and long_axes else axes[0]}
    if op.type == "Resize" and old < 11:
        modes = {key: op.attrs[key] for key in ("mode", "coordinate_transformation_mode", "nearest_mode")}
        return modes | ({"roi": ()} if opset < 13 else {})
    if kind == "Resize":
        return {key: () for key in ("roi", "scales") if opset < 13 and key not in op.parameter_inputs}
    if kind == "Pad":
        return {"value": op.given.get("value") or None}
    if kind == "Split" and not op.parameter_inputs:
        return {"split": op.attrs["split"], "num_outputs": None}
    if kind == "Reshape" and op.given.get("allowzero") and 0 not in op.attrs["shape"]:
        return {"allowzero": None}
    if kind in REDUCTIONS and op.given.get("axes"):
        return {"noop_with_empty_axes": None}
    if kind == "GridSample":
        modes = _GRID_MODES if opset >= 20 else {new: former for former, new in _GRID_MODES.items()}
        return {"mode": modes.get(op.attrs["mode"], op.attrs["mode"])}
    if kind == "RoiAlign" and crosses(16, old, opset):
        stated = op.attrs.get("coordinate_transformation_mode", "output_half_pixel")
        require(stated == "output_half_pixel", f"RoiAlign has no half_pixel at opset {opset}")
        return {"coordinate_transformation_mode": stated if opset >= 16 else None}
    if kind in ("QuantizeLinear", "DequantizeLinear") and opset < 13:
        require(op.graph.type(op.node.inputs[1]).size == 1, "per-channel scales need opset 13")
        return {"axis": None}
    if kind == "Dropout" and opset < 12:
        require(not np.any(op.given.get("training_mode")), "it is in training mode")
        return {"training_mode": None, "seed": None}
    if kind == "Constant" and opset < 12 and not op.given.keys() & {"value", "sparse_value"}:
        return dict.fromkeys(op.given) | {"value": op.output.value}
    if kind == "ConvTranspose" and old < 11 and ("output_shape" in op.given or "SAME" in op.given.get("auto_pad", "")):
        # Opset 11 moved an odd padding to the other side.
        return {"auto_pad": None, "output_shape": None} | {key: op.attrs[key] for key in ("pads", "output_padding")}
    if kind in _POOLS and op.given.get("ceil_mode") and crosses(22, old, opset):
        return _without_empty_windows(op)
    return {}


def settle_shapes(graph: Graph, keep: Collection[str] = ()) -> tuple[Graph, list[str]]:
    """Restate the nodes to which ONNX gives another size than ONNX Runtime, so that every importer finds the same."""
    changed: dict[Node, list[Node]] = {}
    weights = dict(graph.weights)
    for node in (node for node in graph.nodes if not node.domain and node.name not in keep):
        if node.op in _POOLS and graph.opset < 22 and node.attributes.get("ceil_mode"):
            with suppress(Declined, UnknownError):
                if settings := _without_empty_windows(graph.op(node)):
                    changed[node] = [with_attributes(node, settings)]
        elif node.op == "NonZero" and graph.type(node.inputs[0]).dims == ():  # it runs as a list of one
            name, shape, listed = (graph.fresh_name(f"{node.name}_{role}") for role in ("Reshape", "shape", "list"))
            weights[shape] = Weight(np.ones(1, np.int64))
            reshape = Node.make(name, "Reshape", [node.inputs[0], shape], [listed], origin=node.origin)
            changed[node] = [reshape, replace(node, inputs=(listed,))]
    if not changed:
        return graph, []
    nodes = [one for node in graph.nodes for one in changed.get(node, [node])]
    words = f"restated {len(changed):,} nodes whose size importers work out in two ways"
    return graph.copy(nodes=nodes, weights=weights), [words]


def with_attributes(node: Node, attributes: dict[str, Any]) -> Node:
    """The node with these attributes set, or dropped for None. The others stay byte for byte."""
    proto = onnx.NodeProto()
    proto.CopyFrom(node.proto)
    del proto.attribute[:]
    proto.attribute.extend(one for one in node.proto.attribute if one.name not in attributes)
    stated = {key: value for key, value in attributes.items() if value is not None}
    proto.attribute.extend(Node.make("", "", (), (), stated).proto.attribute)
    return replace(node, proto=proto)


def _require_shared_meaning(op: Op, opset: int) -> None:
    """These definitions agree only on some operands."""
    graph, node = op.graph, op.node

    def passes(step: int, *kinds: str) -> bool:
        return node.op in kinds and crosses(step, graph.opset, opset)

    if passes(12, "Dropout") or passes(14, "BatchNormalization"):
        is_same = not any(node.outputs[1:]) or (node.op == "Dropout" and not graph.is_used(node.outputs[1]))
        require(is_same, f"the further results of {node.op} differ at opset {opset}")
    if passes(24, "Cast", "CastLike", "QuantizeLinear"):
        is_same = graph.type(node.outputs[0]).element not in _WITHOUT_INFINITY
        require(is_same, f"{node.op} turns an infinity into another value at opset {opset}")
    if passes(28, "Mod"):
        is_same = op.attrs["fmod"] or op.output.dtype.kind in "iu"
        require(is_same, "Mod of floats rounds the quotient down only from opset 28")
    if passes(28, "BitShift"):
        is_same = op.inputs[1].is_constant and bool((op.inputs[1].value < 8 * op.output.dtype.itemsize).all())
        require(is_same, "a shift by the whole width is defined only from opset 28")
    if passes(29, "Gemm"):
        require(op.inputs[0].rank == 2, "Gemm takes more than matrices only from opset 29")


def _without_empty_windows(op: Op) -> dict[str, Any]:
    """Before opset 22, ONNX counts a last window that starts in the end padding. ONNX Runtime never does."""
    attrs, sizes, results = op.attrs, op.inputs[0].shape[2:], op.output.shape[2:]
    begins, ends = attrs["pads"][: len(sizes)], attrs["pads"][len(sizes) :]
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(attrs["kernel_shape"], attrs["dilations"])]
    # How far the last window that counts reaches past the input.
    reaches = [
        (result - 1) * stride + span - size - begin
        for result, stride, span, size, begin in zip(results, attrs["strides"], spans, sizes, begins)
    ]
    if "SAME" in op.given.get("auto_pad", "") or all(reach >= end for reach, end in zip(reaches, ends)):
        return {}
    needed = tuple(map(max, reaches, ends))
    is_same = needed == ends or not attrs.get("count_include_pad")
    is_valid = all(pad < size for pad, size in zip(needed, attrs["kernel_shape"]))
    require(is_same and is_valid, f"{op.type} has one more window before opset 22")
    return {"ceil_mode": None, "auto_pad": None, "pads": (*begins, *needed)}
