"""Moves a graph to another opset, up or down, through the operator view.

onnx.version_converter cannot lower most operators, and raises Resize to opset 11 with the wrong coordinate rule.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from npufit.errors import InputError
from npufit.graph import Graph, Node, Op, TensorType, UnknownError, Weight
from npufit.graph.bodies import body_of
from npufit.graph.checker import without_empty_windows
from npufit.graph.node import all_nodes, attribute_value, bodies, captured_names, defined_in
from npufit.graph.op_types import POOLS, QDQ, REDUCTIONS, SOFTMAXES
from npufit.graph.parameters import parameter_positions
from npufit.graph.runtime import ir_version_for, newest_opset_for
from npufit.graph.shapes import InvalidNodeError, schema_of
from npufit.graph.versions import change_of_meaning, crosses, defined_since
from npufit.rewrites.builder import parameter_array
from npufit.rewrites.candidate import propose
from npufit.rewrites.reasons import Declined
from npufit.rewrites.registry import Grade, require, rewrites_for
from npufit.rewrites.verify import after_graph, before_graph, verify
from npufit.rules.schema import Release

OLDEST_USEFUL_OPSET = 11  # the first with negative axes, and whose Resize, Pad and Slice say what the rewrites need
_RENAMED = {"Upsample": "Resize", "Scatter": "ScatterElements"}
# ONNX Runtime has these at every opset, with the meaning that ONNX gave them later or never.
_AT_EVERY_OPSET = frozenset({"LayerNormalization", "SimplifiedLayerNormalization", "ThresholdedRelu"})
DEEPEST_EXPANSION = 3
_GRID_MODES = {"bilinear": "linear", "bicubic": "cubic"}
_WITHOUT_INFINITY = (onnx.TensorProto.FLOAT8E4M3FNUZ, onnx.TensorProto.FLOAT8E5M2FNUZ)


def convert_opset(graph: Graph, opset: int) -> Graph:
    """The graph at `opset`. Raises Declined, naming the node, when an operator has no known form there."""
    if opset == graph.opset:
        return graph
    require(opset >= OLDEST_USEFUL_OPSET, f"npufit moves no model to an opset below {OLDEST_USEFUL_OPSET}")
    for function in graph.source.header.functions:
        is_same = not _changes(function.node, graph.opset, opset)
        require(is_same, f"the function {function.name!r} has operators that differ at opset {opset}")
    try:
        graph = graph.copy()
        for node in list(graph.nodes):
            if node in graph.positions and (reason := _obstacle(graph.op(node), opset)):
                require(expand(graph.op(node), opset, DEEPEST_EXPANSION), f"node {node.name!r}: {reason}")
        weights = dict(graph.weights)
        nodes = [_with_converted_bodies(op, _converted(op, opset, weights), opset) for op in map(graph.op, graph.nodes)]
        used = {*graph.outputs, *(name for node in nodes for name in node.reads)}
        weights = {name: weight for name, weight in weights.items() if name in used}
        return graph.copy(nodes=nodes, weights=weights, opsets=graph.opsets | {"": opset})
    except InputError as error:
        raise Declined(error.problem if isinstance(error, InvalidNodeError) else str(error)) from error


def toward_opset(graph: Graph, opset: int, release: Release | None = None) -> tuple[Graph, list[str]]:
    """The graph as near to `opset` as an SDK allows, and what came of it in words.

    First comes an opset within both of the SDK's limits, then the later ones that are within one of them.
    """
    limits = [release.newest_opset, release.newest_ir and newest_opset_for(release.newest_ir)] if release else []
    allowed = [min(opset, limit) for limit in limits if limit] or [opset]
    best, moved, done, obstacle = min(allowed), graph, [], ""
    for wanted in range(best, max(allowed) + 1):
        try:
            moved = convert_opset(graph, wanted)
            break
        except Declined as reason:
            obstacle = obstacle or f", not {best}: {reason}"
    if moved is not graph:
        done.append(f"moved from opset {graph.opset} to {moved.opset}{obstacle}")
    elif obstacle:
        done.append(f"stayed at opset {graph.opset}{obstacle}")
    moved, lowered = within_ir_version(moved, release)
    return moved, done + lowered


def within_ir_version(graph: Graph, release: Release | None) -> tuple[Graph, list[str]]:
    """The same graph in a file format that the SDK reads, as far as its opset allows, and that in words."""
    return with_ir_version(graph, (release and release.newest_ir) or graph.source.header.ir_version)


def with_ir_version(graph: Graph, newest: int) -> tuple[Graph, list[str]]:
    stated, version = graph.source.header.ir_version, max(newest, ir_version_for(graph.opset))
    if stated <= version:
        return graph, []
    header = onnx.ModelProto()
    header.CopyFrom(graph.source.header)
    header.ir_version = version
    return graph.copy(source=replace(graph.source, header=header)), [f"moved from IR version {stated} to {version}"]


def _obstacle(op: Op, opset: int) -> str | None:
    try:
        _converted(op, opset, {})
    except (Declined, UnknownError) as reason:
        return str(reason)
    return None


def expand(op: Op, opset: int, depth: int, used: tuple[str, ...] = ()) -> bool:
    """Rewrite an operator into ones that the other opset has, in the fewest nodes."""
    graph, candidates = op.graph, []
    for rewrite in rewrites_for(op.type) if depth else ():
        if rewrite.grade is not Grade.APPROXIMATE and not rewrite.needs_evidence and rewrite.id not in used:
            with suppress(Declined):
                candidates.append(propose(rewrite, op))
    for candidate in sorted(candidates, key=lambda one: len(one.patch.added)):
        before = before_graph(candidate)
        try:
            undo = graph.apply(candidate.patch)
        except InputError:
            continue
        with suppress(Declined):
            verify(before, after_graph(graph, before), candidate.rewrite.grade)
            blocked = [node for node in undo.removed if _obstacle(graph.op(node), opset)]
            # Only a single leftover is followed, so that a failure further down has nothing else to undo.
            path = (*used, candidate.rewrite.id)
            if not blocked or (len(blocked) == 1 and expand(graph.op(blocked[0]), opset, depth - 1, path)):
                return True
        graph.apply(undo)
    return False


def _converted(op: Op, opset: int, weights: dict[str, Weight]) -> Node:
    """The node at `opset`, its bodies aside. Settings that become inputs are added to `weights`."""
    node, graph = op.node, op.graph
    if node.domain:
        return node
    name = _RENAMED.get(node.op, node.op)
    old, new = schema_of(node.op, "", graph.opset), schema_of(name, "", opset)
    if old is None:
        # Opset 10 removed the experimental operators. What has no definition on either side belongs to a vendor.
        is_same = node.op in _AT_EVERY_OPSET or (new is None and graph.opset >= 10)
        require(is_same, f"opset {graph.opset} does not define {node.op}")
        return node
    if new is None:
        raise Declined(f"opset {opset} has no {name}")
    if (new.name, new.since_version) == (old.name, old.since_version):
        return node
    if change := change_of_meaning(node.to_proto(), graph.opset, opset):
        raise Declined(change)

    configuring = parameter_positions(node.op, graph.opset)
    inputs = [tensor for index, tensor in enumerate(node.inputs) if index not in configuring]
    positions = {key: index for index, key in parameter_positions(name, opset).items()}
    changed: dict[str, Any] = {key: op.given.get(key) for key in op.parameter_inputs} | _restated(op, opset)
    attributes: dict[str, Any] = {}
    for key, value in (op.given | changed).items():
        tensor = op.parameter_inputs.get(key)
        if key in positions and (tensor or value is not None):
            inputs += [""] * (positions[key] + 1 - len(inputs))
            inputs[positions[key]] = tensor.name if tensor else graph.fresh_name(f"{node.name}_{key}")
            if tensor is None:
                weights[inputs[positions[key]]] = Weight(parameter_array(key, value, op.inputs[0].dtype))
            attributes[key] = None
            continue
        require(tensor is None or tensor.is_constant, f"its {key} is computed at run time")
        if value is not None and key not in new.attributes:
            default = old.attributes[key].default_value if key in old.attributes else None
            is_default = default is not None and default.type and attribute_value(default) == value
            require(is_default, f"{name} has no {key} at opset {opset}")
            attributes[key] = None
        elif key in changed:
            attributes[key] = value
    while len(inputs) > new.min_input and not inputs[-1]:
        inputs.pop()
    require(new.min_input <= len(inputs) <= new.max_input, f"{name} takes other inputs at opset {opset}")
    _require_types(graph, inputs, new.inputs, f"{name} takes", opset)
    _require_types(graph, node.outputs, new.outputs, f"{name} gives", opset)
    return replace(node.with_attributes(attributes), op=name, inputs=tuple(inputs))


def _require_types(graph: Graph, tensors: Iterable[str], formals: Sequence[Any], subject: str, opset: int) -> None:
    """Declines a tensor whose type its formal input or output in the schema does not allow."""
    for index, name in enumerate(tensors):
        if formals and (known := _type_name(graph.type(name))):
            formal = formals[min(index, len(formals) - 1)]  # the last may be variadic
            require(known in formal.types, f"{subject} no {known} at opset {opset}")


def _type_name(known: TensorType) -> str | None:
    """As schemas spell it, such as seq(tensor(float)). None when it is not known."""
    if not known.container:
        return f"tensor({onnx.TensorProto.DataType.Name(known.element).lower()})" if known.element else None
    proto = known.to_proto()
    for word, field in (("seq", "sequence_type"), ("optional", "optional_type")):
        if proto.WhichOneof("value") == field:
            inner = _type_name(TensorType.from_proto(getattr(proto, field).elem_type))
            return inner and f"{word}({inner})"
    return None


def _changes(nodes: Iterable[onnx.NodeProto], old: int, new: int) -> bool:
    """Whether any of these nodes, or of their bodies, has another definition at the other opset."""
    ops = {node.op_type for node in all_nodes(nodes) if node.domain in ("", "ai.onnx")}
    return any(not (since := defined_since(op, "", old)) or since != defined_since(op, "", new) for op in ops)


def _with_converted_bodies(op: Op, node: Node, opset: int) -> Node:
    """`node`, which is `op` at the other opset, with its bodies converted too."""
    if not _changes((inner for body in bodies(node.proto) for inner in body.node), op.graph.opset, opset):
        return node
    proto = node.to_proto()
    for index, body in enumerate(bodies(proto)):
        try:
            _convert_body(op.graph, op.node, body, f"{node.name}_{index}", opset)
        except Declined as reason:
            raise Declined(f"in the body of {node.name!r}, {reason}") from reason
    return replace(node, proto=proto, captures=captured_names(proto))


def _convert_body(outer: Graph, holder: Node, body: onnx.GraphProto, label: str, opset: int) -> None:
    """Changes `body`, by converting it as a graph whose inputs include what it reads from outside."""
    _, typed, own = body_of(outer, holder, label, body)
    if typed is None:
        raise Declined("the nodes do not fit the tensors that reach them")
    # New tensors are named after their node, and must not take a name from outside the body.
    named = {f"{label}_{place}_{node.name}": node for place, node in enumerate(own)}
    nodes = [replace(node, name=name, origin=name) for name, node in named.items()]
    local = {*typed.weights, *defined_in(body, nested=False)}
    inputs = typed.inputs | {name: typed.type(name) for name in holder.captures if name not in local}
    whole = typed.copy(nodes=nodes, inputs=inputs, outputs=[value.name for value in body.output])
    moved = convert_opset(whole, opset)
    given = {name: node.proto.name for name, node in named.items()}
    protos = [replace(node, name=given.get(node.name, node.name)).to_proto() for node in moved.nodes]
    del body.node[:]
    body.node.extend(protos)
    added = (name for name in moved.weights if name not in typed.weights)
    body.initializer.extend(numpy_helper.from_array(moved.value(name), name) for name in added)


def _restated(op: Op, opset: int) -> dict[str, Any]:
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
    if kind in QDQ and opset < 13:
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
    if kind in POOLS and op.given.get("ceil_mode") and crosses(22, old, opset):
        if (settings := without_empty_windows(op)) is None:
            raise Declined(f"{kind} has one more window before opset 22")
        return settings
    return {}


def _require_shared_meaning(op: Op, opset: int) -> None:
    """Declines where the two definitions agree only on some operands, and not on these."""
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
