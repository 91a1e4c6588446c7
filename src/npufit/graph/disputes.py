"""The nodes to which ONNX's inference gives another size than ONNX Runtime's kernels."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from npufit.graph.node import Node, UnknownError, Weight
from npufit.graph.op_types import POOLS
from npufit.graph.operators import Op
from npufit.graph.structure import Graph


def settle_shapes(graph: Graph, keep: Collection[str] = ()) -> tuple[Graph, list[str]]:
    """Restate such nodes, so that every importer finds the same size. Also says so in words."""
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
    return {"ceil_mode": None, "auto_pad": None, "pads": (*begins, *needed)} if is_same and is_valid else None
