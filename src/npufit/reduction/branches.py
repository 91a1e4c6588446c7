"""Puts a branch in the place of its If, so that the operators inside can be searched like any others."""

from collections.abc import Iterator

import onnx

from npufit.device.piece import Piece
from npufit.graph import Graph, Node, Weight
from npufit.graph.node import captured_names
from npufit.graph.rename import by_table, renamed_node
from npufit.graph.runtime import RunError
from npufit.numerics import reference


def opened(candidate: Piece) -> Iterator[tuple[str, Piece]]:
    """For each If, the candidate with the branch that is taken and then with the other, where that one runs too."""
    graph = candidate.graph
    for node in graph.nodes:
        if node.op != "If" or node.domain:
            continue
        try:
            is_then = bool(reference.run(graph, candidate.feeds, node.inputs)[node.inputs[0]].all())
        except RunError:
            continue
        for key in ("then_branch", "else_branch") if is_then else ("else_branch", "then_branch"):
            nodes, weights = _inlined(graph.copy(), node, node.attributes[key])
            at = graph.nodes.index(node)
            nodes = [*graph.nodes[:at], *nodes, *graph.nodes[at + 1 :]]
            if result := candidate.changed(nodes=nodes, weights=graph.weights | weights):
                yield f"the {key} of {node.name} in its place", result


def _inlined(graph: Graph, holder: Node, body: onnx.GraphProto) -> tuple[list[Node], dict[str, Weight]]:
    local = [*(tensor.name for tensor in body.initializer), *(name for inner in body.node for name in inner.output)]
    names = {name: graph.fresh_name(name) for name in local if name}
    nodes = []
    for inner in body.node:
        name = graph.fresh_name(inner.name or f"{inner.output[0]}_node")
        inputs, outputs = tuple(inner.input), tuple(inner.output)
        node = Node(name, inner.op_type, inputs, outputs, inner.domain, inner, name, captured_names(inner))
        nodes.append(renamed_node(node, by_table(names)))
    for result, output in zip(body.output, holder.outputs):
        source = names.get(result.name, result.name)
        nodes.append(Node.make(graph.fresh_name(f"{holder.name}_result"), "Identity", [source], [output]))
    return nodes, {names[tensor.name]: Weight(tensor) for tensor in body.initializer}
