"""Holds every model that is handed to the user to ONNX's checker, and mends the sizes that the checker disputes."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import helper

from npufit.errors import InputError, first_line
from npufit.graph.node import Node, TensorType, UnknownError, Weight, all_bodies
from npufit.graph.op_types import POOLS
from npufit.graph.operators import Op
from npufit.graph.parameters import window_spans
from npufit.graph.saving import without_large_weights
from npufit.graph.shapes import LARGEST_SETTING, ONNX_ERRORS, schema_of
from npufit.graph.structure import Graph


def checked(made: Graph, original: Graph) -> Graph:
    """`made`, such that it passes the checker's full check when saved. Raises InputError when it cannot.

    A fault that the user's model has too, such as an operator that only a vendor defines, refuses nothing.
    """
    # The checker stops at such an operator, or else writes a warning into our standard output.
    undefined = _undefined(made)
    if (undefined and undefined <= _undefined(original)) or not _complaint(_outline(made)):
        return made
    made, _ = settle_shapes(made)
    made = made.copy(source=replace(made.source, disputed=_disputed(made)))
    complaint = _complaint(model := _outline(made))
    if not complaint or _complaint(_as_given(original)):
        return made
    for value in (*model.graph.input, *model.graph.output):
        if value.type.HasField("tensor_type") and not value.type.tensor_type.HasField("shape"):
            raise InputError(
                f"The rank of {value.name!r} is not known, and ONNX needs it at the edge of a model. "
                "Store its shape in the file, or cut elsewhere."
            )
    if _complaint(_outline(original, store_shapes=False)):
        raise InputError(f"At these input shapes the model is not valid ({complaint}). Give others with --shape.")
    raise InputError(f"The new model fails ONNX's checker ({complaint}), so it was not written. Report this as a bug.")


def _undefined(graph: Graph) -> set[str]:
    """The operators in the standard domain that ONNX does not define."""
    ops = {node.op for node in graph.nodes if not node.domain}
    inner = (one for node in graph.nodes for body in all_bodies(node.proto) for one in body.node)
    ops.update(one.op_type for one in inner if not one.domain)
    return {op for op in ops if not schema_of(op, "", graph.opset)}


def _complaint(model: onnx.ModelProto) -> str | None:
    try:
        onnx.checker.check_model(model, full_check=True)
    except ONNX_ERRORS as error:
        return first_line(error)
    return None


def _outline(graph: Graph, *, store_shapes: bool = True) -> onnx.ModelProto:
    """The model as it is saved, with its large weights as inputs, so that none is copied or read."""
    omitted = {name for name, weight in graph.weights.items() if (weight.type.size or 0) > LARGEST_SETTING}
    model, large = without_large_weights(graph, store_shapes=store_shapes, omitted=omitted)
    unlisted = sorted({*omitted, *large} - {value.name for value in model.graph.input})
    model.graph.input.extend(helper.make_value_info(name, graph.types[name].to_proto()) for name in unlisted)
    return model


def _as_given(graph: Graph) -> onnx.ModelProto:
    """The user's model without the sizes that npufit pinned or worked out."""
    model = _outline(graph, store_shapes=False)
    header = graph.source.header.graph
    stated = {value.name: value for value in (*header.input, *header.output)}
    for value in (*model.graph.input, *model.graph.output):
        value.CopyFrom(stated.get(value.name, value))
    return model


def _disputed(graph: Graph) -> frozenset[str]:
    """The tensors to which ONNX's inference gives another size than ONNX Runtime's kernels, which we follow."""
    model = _outline(graph, store_shapes=False)
    del model.graph.output[:]
    try:
        inferred = onnx.shape_inference.infer_shapes(model).graph.value_info
    except ONNX_ERRORS:
        return frozenset()
    return frozenset(one.name for one in inferred if TensorType.from_proto(one.type).contradicts(graph.type(one.name)))


def settle_shapes(graph: Graph, keep: Collection[str] = ()) -> tuple[Graph, list[str]]:
    """Restates the nodes that ONNX and ONNX Runtime size differently, so that both agree. Also says so in words."""
    changed: dict[Node, list[Node]] = {}
    weights = dict(graph.weights)
    for node in (node for node in graph.nodes if not node.domain and node.name not in keep):
        if node.op in POOLS and graph.opset < 22 and node.attributes.get("ceil_mode"):
            with suppress(UnknownError):
                if settings := without_empty_windows(graph.op(node)):
                    changed[node] = [node.with_attributes(settings)]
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


def without_empty_windows(op: Op) -> dict[str, Any] | None:
    """The settings that a pool with a ceil_mode needs for one size everywhere. None when there are no such.

    Before opset 22, ONNX counts a last window that starts in the end padding. ONNX Runtime never does.
    """
    attrs, sizes, results = op.attrs, op.inputs[0].shape[2:], op.output.shape[2:]
    begins, ends = attrs["pads"][: len(sizes)], attrs["pads"][len(sizes) :]
    # How far the last window that counts reaches past the input.
    reaches = [
        (result - 1) * stride + span - size - begin
        for result, stride, span, size, begin in zip(results, attrs["strides"], window_spans(attrs), sizes, begins)
    ]
    if "SAME" in op.given.get("auto_pad", "") or all(reach >= end for reach, end in zip(reaches, ends)):
        return {}
    needed = tuple(map(max, reaches, ends))
    is_same = needed == ends or not attrs.get("count_include_pad")
    is_valid = all(pad < size for pad, size in zip(needed, attrs["kernel_shape"]))
    return {"ceil_mode": None, "auto_pad": None, "pads": (*begins, *needed)} if is_same and is_valid else None
