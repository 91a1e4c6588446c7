"""Moves a float16 model to float32. Every weight keeps its value, and only the rounding between layers goes."""

from dataclasses import replace

import numpy as np
from onnx import TensorProto

from npufit.graph import Graph, Node, Weight
from npufit.rewrites.registry import require


def in_float32(graph: Graph) -> Graph:
    """Inputs and outputs keep their type, and get a Cast beside them."""
    half = {name for name, known in graph.types.items() if known.element == TensorProto.FLOAT16}
    edge = half & {*graph.inputs, *graph.outputs}
    sources = (node for node in graph.nodes if node.op != "Cast" and half.isdisjoint(node.inputs))
    require(half.isdisjoint(name for node in sources for name in node.outputs), "an operator makes float16 by itself")
    require(not any(node.has_bodies for node in graph.nodes), "it has bodies")
    require(edge.isdisjoint(graph.weights), "a weight is an output")
    names = graph.copy()
    wide = {name: names.fresh_name(f"{name}_float32") for name in sorted(edge)}

    def cast(source: str, result: str, element: int) -> Node:
        return Node.make(names.fresh_name(f"{result}_cast"), "Cast", [source], [result], {"to": element})

    nodes = [cast(name, wide[name], TensorProto.FLOAT) for name in graph.inputs if name in wide]
    for node in graph.nodes:
        is_narrowing = node.op == "Cast" and node.outputs[0] in half
        moved = node.with_attributes({"to": TensorProto.FLOAT}) if is_narrowing else node
        nodes.append(replace(moved.reading(wide), outputs=tuple(wide.get(name, name) for name in node.outputs)))
        nodes += [cast(wide[name], name, TensorProto.FLOAT16) for name in node.outputs if name in wide]
    widened = {name: Weight(graph.value(name).astype(np.float32)) for name in half.intersection(graph.weights)}
    declared = {name: known for name, known in graph.source.declared.items() if name in edge or name not in half}
    return graph.copy(nodes=nodes, weights=graph.weights | widened, source=replace(graph.source, declared=declared))
