"""Renames tensors and nodes, also inside the bodies of If, Loop and Scan."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import onnx

from npufit.graph.node import Node, all_bodies, bodies, initializers
from npufit.graph.structure import Graph

Renaming = Callable[[str], str]  # it is never asked about "", which stands for an omitted operand or no name


def by_table(names: Mapping[str, str]) -> Renaming:
    """The renaming that changes these names and keeps all others."""
    return lambda name: names.get(name, name)


def renamed_graph(graph: Graph, new: Renaming) -> Graph:
    """A copy in which every node and tensor has its new name."""
    declared = {new(name): known for name, known in graph.source.declared.items() if name in graph.types}
    return graph.copy(
        nodes=[renamed_node(node, new) for node in graph.nodes],
        inputs={new(name): known for name, known in graph.inputs.items()},
        outputs=[new(name) for name in graph.outputs],
        weights={new(name): weight for name, weight in graph.weights.items()},
        source=replace(graph.source, declared=declared),
    )


def renamed_node(node: Node, new: Renaming) -> Node:
    """A copy in which the node, its tensors and all that its bodies hold have their new names."""
    proto = node.to_proto() if node.has_bodies else node.proto
    for body in bodies(proto):
        rename_in_place(body, new, nodes_too=True)
    inputs, outputs, captures = (
        tuple(name and new(name) for name in names) for names in (node.inputs, node.outputs, node.captures)
    )
    return replace(node, name=new(node.name), inputs=inputs, outputs=outputs, captures=captures, proto=proto)


def rename_in_place(root: onnx.GraphProto, new: Renaming, *, nodes_too: bool = False) -> None:
    """Gives each tensor of `root`, and of the bodies in it, its new name."""
    for body in (root, *all_bodies(*root.node)):
        for value in (*body.input, *body.output, *body.value_info):
            value.name = value.name and new(value.name)
        for tensor in initializers(body):
            tensor.name = tensor.name and new(tensor.name)
        for node in body.node:
            node.input[:] = [name and new(name) for name in node.input]
            node.output[:] = [name and new(name) for name in node.output]
            if nodes_too and node.name:
                node.name = new(node.name)
