"""Moves a graph to another opset, up or down, through the operator view.

onnx.version_converter cannot lower most operators, and raises Resize to opset 11 with the wrong coordinate rule.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from npufit.errors import InputError
from npufit.graph import Graph, Node, Op, UnknownError, Weight
from npufit.graph.node import attribute_value, bodies
from npufit.graph.parameters import SOFTMAXES, parameter_positions
from npufit.graph.runtime import ir_version_for
from npufit.graph.shapes import schema_of
from npufit.rewrites.builder import parameter_array
from npufit.rewrites.registry import Declined, Grade, require, rewrites_for
from npufit.rewrites.verify import after_graph, before_graph, verify
from npufit.rewrites.wiring import propose

_RENAMED = {"Upsample": "Resize", "Scatter": "ScatterElements"}
# At these opsets the operator's meaning changed in a way that no setting undoes.
_BREAKS = {"GroupNormalization": 21, "DFT": 20, "Scan": 9}
_GRID_MODES = {"bilinear": "linear", "bicubic": "cubic"}
_DEEPEST_EXPANSION = 3


def convert_opset(graph: Graph, opset: int) -> Graph:
    """Raises Declined, naming the node, when some operator has no form at `opset`."""
    if opset == graph.opset:
        return graph
    graph = graph.copy()
    for node in list(graph.nodes):
        if node in graph.positions and (reason := _obstacle(graph.op(node), opset)):
            require(_expand(graph.op(node), opset, _DEEPEST_EXPANSION), f"node {node.name!r}: {reason}")
    weights = dict(graph.weights)
    nodes = [_converted(graph.op(node), opset, weights) for node in graph.nodes]
    used = {*graph.outputs, *(name for node in nodes for name in node.reads)}
    weights = {name: weight for name, weight in weights.items() if name in used}
    try:
        return graph.copy(nodes=nodes, weights=weights, opsets=graph.opsets | {"": opset})
    except InputError as error:
        raise Declined(str(error).partition(". Check")[0]) from error


def toward_opset(graph: Graph, opset: int) -> tuple[Graph, list[str]]:
    """The graph at `opset` where that can be done, and what came of it in words."""
    if opset == graph.opset:
        return graph, []
    try:
        return convert_opset(graph, opset), [f"moved from opset {graph.opset} to {opset}"]
    except Declined as reason:
        return graph, [f"stayed at opset {graph.opset}, not {opset}: {reason}"]


def with_ir_version(graph: Graph, newest: int) -> Graph:
    """The same graph in a file format no newer than `newest`, as far as its opset allows."""
    version = max(newest, ir_version_for(graph.opset))
    if graph.source.header.ir_version <= version:
        return graph
    header = onnx.ModelProto()
    header.CopyFrom(graph.source.header)
    header.ir_version = version
    return graph.copy(source=replace(graph.source, header=header))


def _obstacle(op: Op, opset: int) -> str | None:
    try:
        _converted(op, opset, {})
    except (Declined, UnknownError) as reason:
        return str(reason)
    return None


def _expand(op: Op, opset: int, depth: int, used: tuple[str, ...] = ()) -> bool:
    """Rewrite an operator into ones that the other opset has, in the fewest nodes."""
    graph, candidates = op.graph, []
    for rewrite in rewrites_for(op.type) if depth else ():
        try:
            if rewrite.grade is not Grade.APPROXIMATE and not rewrite.needs_evidence and rewrite.id not in used:
                candidates.append(propose(rewrite, op))
        except Declined:
            continue
    for candidate in sorted(candidates, key=lambda one: len(one.patch.added)):
        before = before_graph(candidate)
        undo = graph.apply(candidate.patch)
        try:
            verify(before, after_graph(graph, before), candidate.rewrite.grade)
            blocked = [node for node in undo.removed if _obstacle(graph.op(node), opset)]
            # Only a single leftover is followed, so that a failure further down has nothing else to undo.
            path = (*used, candidate.rewrite.id)
            if not blocked or (len(blocked) == 1 and _expand(graph.op(blocked[0]), opset, depth - 1, path)):
                return True
        except Declined:
            pass
        graph.apply(undo)
    return False


def _converted(op: Op, opset: int, weights: dict[str, Weight]) -> Node:
    node, graph = op.node, op.graph
    old, name = schema_of(node.op, "", graph.opset), _RENAMED.get(node.op, node.op) if opset >= 11 else node.op
    if node.domain or old is None:
        return node
    _require_portable_bodies(node.proto, graph.opset, opset)
    new = schema_of(name, "", opset)
    if new is None:
        raise Declined(f"opset {opset} has no {name}")
    if (new.name, new.since_version) == (old.name, old.since_version):
        return node
    low, high = sorted((graph.opset, opset))
    require(not low < _BREAKS.get(name, 0) <= high, f"{name} means something else at opset {opset}")

    configuring = parameter_positions(node.op, graph.opset)
    inputs = [tensor for index, tensor in enumerate(node.inputs) if index not in configuring]
    positions = {key: index for index, key in parameter_positions(name, opset).items()}
    settings: dict[str, Any] = {key: op.given.get(key) for key in op.parameter_inputs} | op.given
    attributes = {}
    for key, value in (settings | _restated(op, opset)).items():
        tensor = op.parameter_inputs.get(key)
        if key in positions and (tensor or value is not None):
            inputs += [""] * (positions[key] + 1 - len(inputs))
            inputs[positions[key]] = tensor.name if tensor else graph.fresh_name(f"{node.name}_{key}")
            if tensor is None:
                weights[inputs[positions[key]]] = Weight(parameter_array(key, value, op.inputs[0].dtype))
            continue
        require(tensor is None or tensor.is_constant, f"its {key} is computed at run time")
        if value is not None and key in new.attributes:
            attributes[key] = float(value) if key in ("min", "max") else value
        elif value is not None:
            default = old.attributes[key].default_value if key in old.attributes else None
            is_default = default is not None and default.type and attribute_value(default) == value
            require(is_default, f"{name} has no {key} at opset {opset}")
    require(len(inputs) <= new.max_input, f"{name} takes fewer inputs at opset {opset}")
    return Node.make(node.name, name, inputs, node.outputs, attributes, origin=node.origin)


def _restated(op: Op, opset: int) -> dict[str, Any]:
    """Settings that must be spelt out, or dropped with None, to mean at `opset` what they mean now."""
    if op.type in SOFTMAXES:
        rank, axes = op.inputs[0].rank, op.attrs["axes"]
        if axes == (rank - 1,):
            return {"axis": rank - 1}
        long_axes = [axis for axis in range(axes[0], rank) if op.inputs[0].shape[axis] > 1]
        is_same = len(long_axes) <= 1 if opset >= 13 > op.graph.opset else opset >= 13 or {*long_axes} <= {*axes}
        require(is_same, f"{op.type} spans other axes at opset {opset}")
        return {"axis": long_axes[0] if len(axes) > 1 and long_axes else axes[0]}
    if op.type == "Resize" and op.graph.opset < 11 <= opset:
        modes = {key: op.attrs[key] for key in ("mode", "coordinate_transformation_mode", "nearest_mode")}
        return modes | ({"roi": ()} if opset < 13 else {})
    if op.type == "Resize":
        require(
            opset >= 19 or op.attrs["coordinate_transformation_mode"] != "half_pixel_symmetric", "its mode is newer"
        )
        return {key: () for key in ("roi", "scales") if opset < 13 and key not in op.parameter_inputs}
    if op.type == "Pad":
        require(opset >= 19 or op.attrs["mode"] != "wrap", "its mode is newer")
        return {"value": op.given.get("value") or None}
    if op.type == "Split" and not op.parameter_inputs:
        return {"split": op.attrs["split"], "num_outputs": None}
    if op.type == "Reshape" and op.given.get("allowzero") and 0 not in op.attrs["shape"]:
        return {"allowzero": None}
    if op.type == "GridSample":
        modes = _GRID_MODES if opset >= 20 else {new: old for old, new in _GRID_MODES.items()}
        return {"mode": modes.get(op.attrs["mode"], op.attrs["mode"])}
    if op.type == "RoiAlign" and min(opset, op.graph.opset) < 16 <= max(opset, op.graph.opset):
        stated = op.attrs.get("coordinate_transformation_mode", "output_half_pixel")
        require(stated == "output_half_pixel", f"RoiAlign has no half_pixel at opset {opset}")
        return {"coordinate_transformation_mode": stated if opset >= 16 else None}
    if op.type in ("QuantizeLinear", "DequantizeLinear") and opset < 13:
        require(op.inputs[1].size == 1, "per-channel scales need opset 13")
        return {"axis": None}
    if op.type == "Dropout" and opset < 12:
        require(not np.any(op.given.get("training_mode")), "it is in training mode")
        return {"training_mode": None, "seed": None}
    return {}


def _require_portable_bodies(node: onnx.NodeProto, old_opset: int, opset: int) -> None:
    """Bodies are not converted, so each of their operators must read the same at both opsets."""
    for inner in (inner for body in bodies(node) for inner in body.node if not inner.domain):
        old, new = schema_of(inner.op_type, "", old_opset), schema_of(inner.op_type, "", opset)
        if old is not None and (new is None or new.since_version != old.since_version):
            is_same = (
                new is not None
                and inner.op_type not in (*SOFTMAXES, *_BREAKS, "Resize", "RoiAlign", "GridSample", "Split")
                and all(attribute.name in new.attributes for attribute in inner.attribute)
                and new.min_input <= len(inner.input) <= new.max_input
            )
            require(is_same, f"its body has a {inner.op_type}, which differs at opset {opset}")
        _require_portable_bodies(inner, old_opset, opset)
