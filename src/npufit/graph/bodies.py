"""The bodies of If, Loop and Scan: which of them can run, each as a graph of its own, and constant Ifs inlined."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import onnx

from npufit.errors import InputError
from npufit.graph.cutting import cut, is_overridable
from npufit.graph.node import UNKNOWN_TYPE, Node, TensorType, Weight, bodies, captured_names, defined_in
from npufit.graph.operators import Op
from npufit.graph.rename import by_table, rename_in_place
from npufit.graph.structure import Graph

HOLDER = "holder"  # in a body's `memo`: the operator that runs it


class Body(NamedTuple):
    label: str  # the attribute that holds it
    graph: Graph | None  # None when it is malformed, or does not fit the tensors that reach it
    nodes: list[Node]  # its own, without what ties it to the outside


class Owner(NamedTuple):
    node: Node  # the top-level If
    path: str  # such as then_branch/pool


@dataclass(frozen=True)
class Inlined:
    graph: Graph
    owners: Mapping[Node, Owner]  # of the nodes that came out of a branch
    count: int = 0


def taken_branch(graph: Graph, node: Node) -> str | None:
    """The branch that an If always takes. None for any other node."""
    condition = _flag(graph, node.inputs[0]) if node.op == "If" and not node.domain else None
    return None if condition is None else "then_branch" if condition else "else_branch"


def is_decided(graph: Graph, node: Node) -> bool:
    """Whether it is an If whose branch is settled by folding constants. ONNX Runtime folds a Shape, but no Size."""
    if taken_branch(graph, node) is None or is_overridable(graph, node.inputs[0]):
        return False
    pending, seen = [node.inputs[0]], set()
    while pending:
        producer = graph.producers.get(pending.pop())
        if producer and producer not in seen and producer.op != "Shape":
            if producer.op == "Size" and producer.inputs[0] not in graph.constants:
                return False
            seen.add(producer)
            pending += producer.reads
    return True


def live_bodies(graph: Graph, node: Node) -> list[Body]:
    """The bodies of `node` that some input can make run. Each is built once for a graph."""
    reads = [(graph.type(name), name in graph.constants) for name in node.reads]
    known = graph.memo.setdefault("bodies", {})
    if (key := (node, *reads)) not in known:
        known[key] = [body_of(graph, node, label, proto) for label, proto in _live(graph, node)]
    return cast(list[Body], known[key])


def inline_branches(graph: Graph, is_wanted: Callable[[Op], bool] = lambda _: True) -> Inlined:
    """Replaces each If whose condition is constant, and that `is_wanted`, by the branch that it takes."""
    if not any(taken_branch(graph, node) for node in graph.nodes):
        return Inlined(graph, {})
    # One pass is enough: each node goes into the new graph in turn, so later conditions see earlier results.
    result, pending, count = graph.copy(nodes=()), graph.nodes[::-1], 0
    owners: dict[Node, Owner] = {}
    names = _Names(graph)
    while pending:
        node = pending.pop()
        label = taken_branch(result, node)
        if label and _is_sound(node, node.attributes[label]) and is_wanted(Op(result, node)):
            top, path = owners.pop(node, Owner(node, ""))
            made = _branch_nodes(result, node, label, names)
            owners |= {one: Owner(top, "/".join(filter(None, (path, label, name)))) for one, name in made.items()}
            pending += reversed(made)
            count += 1
        else:
            result.add(node, (len(result.positions),))
    return Inlined(result, owners, count)


def _flag(graph: Graph, name: str) -> bool | None:
    is_known = name in graph.constants and graph.type(name).size == 1
    return bool(graph.value(name).item() > 0) if is_known else None


def _is_sound(holder: Node, body: onnx.GraphProto) -> bool:
    """Whether its nodes stand in an order in which they can run, and it has the results that an If needs."""
    later = {name for node in body.node for name in node.output if name}
    for node in body.node:
        if not any(node.output) or not later.isdisjoint((*node.input, *captured_names(node))):
            return False
        later.difference_update(node.output)
    return holder.op != "If" or len(body.output) == len(holder.outputs)


def _live(graph: Graph, node: Node) -> Iterator[tuple[str, onnx.GraphProto]]:
    limits = node.inputs[:2] if node.op == "Loop" and not node.domain else ()
    if any(_flag(graph, name) is False and not is_overridable(graph, name) for name in limits):
        return  # no trips, or a condition that is false from the start
    taken = taken_branch(graph, node)
    for attribute in node.proto.attribute:
        if taken in (None, attribute.name) or is_overridable(graph, node.inputs[0]):
            for proto in [attribute.g] if attribute.type == attribute.GRAPH else attribute.graphs:
                yield attribute.name, proto


def body_of(graph: Graph, holder: Node, label: str, proto: onnx.GraphProto) -> Body:
    """One body of `holder`, typed by the tensors that reach it."""
    if not _is_sound(holder, proto):
        return Body(label, None, [])
    try:
        inputs = _input_types(graph, holder, proto)
        body = _as_graph(graph, holder, label, proto, inputs)
        # What a loop hands on may change its shape from trip to trip.
        while changed := _changing(holder, proto, cast(Graph, body.graph)):
            inputs |= changed
            body = _as_graph(graph, holder, label, proto, inputs)
    except InputError:
        return Body(label, None, [])
    return body


def _as_graph(graph: Graph, holder: Node, label: str, proto: onnx.GraphProto, inputs: Mapping[str, TensorType]) -> Body:
    outer, local = cut(graph, [holder]), set(defined_in(proto, nested=False))
    constants = [node for node in outer.nodes if node is not holder and local.isdisjoint(node.outputs)]
    captured = {name: outer.inputs[name] for name in holder.captures if name in outer.inputs and name not in local}
    weights = {name: weight for name, weight in outer.weights.items() if name not in local}
    weights |= {tensor.name: Weight(tensor) for tensor in proto.initializer}
    stated = {value.name: TensorType.from_proto(value.type) for value in (*proto.value_info, *proto.output)}
    declared = {name: known.without_sizes() for name, known in stated.items()}
    source = replace(graph.source, stored_shapes=None, listed_weights=(), declared=declared)
    body = Graph(constants, captured | dict(inputs), (), weights, graph.opsets, source)
    # A branch that is always taken is as good as part of the graph around it.
    body.memo[HOLDER] = graph.memo.get(HOLDER) if is_decided(graph, holder) else holder.op
    nodes = [Node.from_proto(inner, _label(inner), holder.origin) for inner in proto.node]
    # A body's results are read by its holder, and are no outputs of the model.
    results = {f"{label} {at}": value.name for at, value in enumerate(proto.output)}
    ends = [Node.make(end, "Identity", [name], [end]) for end, name in results.items()]
    for node in (*nodes, *ends):
        body.add(node, (len(body.positions),))
    return Body(label, body, nodes)


def _input_types(graph: Graph, holder: Node, proto: onnx.GraphProto) -> dict[str, TensorType]:
    given = [graph.type(name) for name in holder.inputs]
    if holder.op == "Loop":
        given[:2] = [TensorType(onnx.TensorProto.INT64, ()), TensorType(onnx.TensorProto.BOOL, ())]
    elif holder.op == "Scan" and graph.opset > 8:
        attributes = holder.attributes
        first = len(given) - attributes["num_scan_inputs"]
        for at, axis in zip(range(first, len(given)), attributes.get("scan_input_axes", (0,) * len(given))):
            if dims := given[at].dims:
                given[at] = given[at]._replace(dims=(*dims[:axis], *dims[axis:][1:]))
    else:
        given = []
    stated = {value.name: TensorType.from_proto(value.type) for value in proto.input}
    for tensor in proto.initializer:  # IR 3 lists the weights too
        stated.pop(tensor.name, None)
    return stated | {name: known for name, known in zip(stated, given) if known != UNKNOWN_TYPE}


def _changing(holder: Node, proto: onnx.GraphProto, body: Graph) -> dict[str, TensorType]:
    """The inputs of a Loop's body that come back with another shape, each with what stays the same."""
    changed = {}
    for taken, given in zip(proto.input[2:], proto.output[1:]) if holder.op == "Loop" else ():
        first, later = body.type(taken.name), body.type(given.name).dims
        if first.dims is not None:
            is_same_rank = later is not None and len(later) == len(first.dims)
            kept = tuple(a if a == b else None for a, b in zip(first.dims, later or ())) if is_same_rank else None
            if kept != first.dims:
                changed[taken.name] = first._replace(dims=kept)
    return changed


def _label(proto: onnx.NodeProto) -> str:
    return proto.name or next(filter(None, proto.output), proto.op_type)


class _Names:
    """Hands out names that nothing else in the model has, at any depth."""

    def __init__(self, graph: Graph) -> None:
        self._taken = {*graph.types, *(node.name for node in graph.nodes)}
        self._serials: dict[str, int] = {}
        self._inner = Counter(name for node in graph.nodes for body in bodies(node.proto) for name in defined_in(body))

    def fresh(self, stem: str) -> str:
        name = stem
        while name in self._taken or self._inner[name] > (name == stem):
            self._serials[stem] = self._serials.get(stem, 1) + 1
            name = f"{stem}_{self._serials[stem]}"
        self._taken.add(name)
        return name


def _branch_nodes(result: Graph, node: Node, label: str, names: _Names) -> dict[Node, str]:
    """The branch's nodes, renamed to stand in `result`, each with the name that it has in the branch."""
    body = onnx.GraphProto()
    body.CopyFrom(node.attributes[label])
    labels = [_label(inner) for inner in body.node]
    computed, used = {name for inner in body.node for name in inner.output}, set(defined_in(body))
    results = {value.name: name for value, name in zip(body.output, node.outputs) if name and name not in used}
    results = {inner: name for inner, name in results.items() if inner in computed}
    outer_names = {name: results.get(name) or names.fresh(name) for name in defined_in(body, nested=False)}
    rename_in_place(body, by_table(outer_names))
    for tensor in body.initializer:
        result.add_weight(tensor.name, Weight(tensor))
    nodes = {
        Node.from_proto(proto, names.fresh(proto.name or f"{node.name}_{proto.op_type}"), node.origin): name
        for proto, name in zip(body.node, labels)
    }
    return nodes | {
        Node.make(names.fresh(f"{node.name}_result"), "Identity", [value.name], [name], origin=node.origin): name
        for value, name in zip(body.output, node.outputs)
        if name and name != value.name
    }
