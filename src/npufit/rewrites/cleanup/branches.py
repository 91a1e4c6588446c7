"""An If whose condition is constant becomes the branch that it takes."""

from collections.abc import Mapping

import onnx

from npufit.graph import Graph, Node, Weight
from npufit.graph.node import bodies, captured_names


def inline_constant_branches(graph: Graph) -> tuple[Graph, int]:
    """One pass is enough: each node goes into the new graph in turn, so later conditions see earlier results."""
    if not any(_is_decided(graph, node) for node in graph.nodes):
        return graph, 0
    result, pending, inlined = graph.copy(nodes=()), graph.nodes[::-1], 0
    while pending:
        node = pending.pop()
        if _is_decided(result, node):
            pending += _branch_nodes(graph, result, node)[::-1]
            inlined += 1
        else:
            result.add(node, (len(result.positions),))
    return result, inlined


def _is_decided(graph: Graph, node: Node) -> bool:
    return node.op == "If" and not node.domain and node.inputs[0] in graph.constants


def _branch_nodes(original: Graph, result: Graph, node: Node) -> list[Node]:
    body = onnx.GraphProto()
    body.CopyFrom(node.attributes["then_branch" if result.value(node.inputs[0]).item() else "else_branch"])
    # Two branches may each use a name of their own that the other uses too.
    own = [*(tensor.name for tensor in body.initializer), *(name for inner in body.node for name in inner.output)]
    _rename(body, {name: original.fresh_name(name) for name in own if name})
    for tensor in body.initializer:
        result.add_weight(tensor.name, Weight(tensor))
    nodes = [
        Node(
            original.fresh_name(proto.name or f"{node.name}_{proto.op_type}"),
            proto.op_type,
            tuple(proto.input),
            tuple(proto.output),
            proto.domain,
            proto,
            node.origin,
            captured_names(proto),
        )
        for proto in body.node
    ]
    return nodes + [
        Node.make(original.fresh_name(f"{node.name}_result"), "Identity", [value.name], [name], origin=node.origin)
        for value, name in zip(body.output, node.outputs)
        if name
    ]


def _rename(body: onnx.GraphProto, names: Mapping[str, str]) -> None:
    for named in (*body.initializer, *body.input, *body.output, *body.value_info):
        named.name = names.get(named.name, named.name)  # type: ignore[attr-defined]
    for node in body.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
        for inner in bodies(node):
            _rename(inner, names)
