"""Any subset of a graph's nodes as a graph of its own, and what a tensor is computed from."""

from collections.abc import Iterable, Mapping, Sequence

from npufit.graph.imported import OPAQUE_DOMAIN
from npufit.graph.node import Node, TensorType, Weight
from npufit.graph.op_types import QDQ
from npufit.graph.structure import Graph


def cut(
    graph: Graph,
    nodes: Iterable[Node],
    outputs: Sequence[str] | None = None,
    types: Mapping[str, TensorType] | None = None,
) -> Graph:
    """`nodes` with the constants that they need. Every other tensor that they read becomes an input.

    `outputs` defaults to each tensor that leaves the subset. `types` gives inputs a type that inference could not,
    for example from recorded values. None of the user's metadata comes along.
    """
    chosen = set(nodes)
    kept, weights = set(chosen), {}
    pending = [name for node in sorted(chosen, key=graph.positions.__getitem__) for name in node.reads][::-1]
    inputs: dict[str, TensorType] = {}
    while pending:
        name = pending.pop()
        producer = graph.producers.get(name)
        if producer in kept:
            continue
        if name in graph.weights:
            weights[name] = graph.weights[name]
        elif producer is None or name not in graph.constants:
            inputs[name] = (types or {}).get(name) or graph.type(name)
        elif producer.op in QDQ:  # a quantised weight stays quantised
            kept.add(producer)
            pending.extend(producer.reads)
        else:
            weights[name] = Weight(graph.value(name))
    ordered = sorted(kept, key=graph.positions.__getitem__)
    if outputs is None:
        outputs = [
            name
            for node in ordered
            if node in chosen
            for name in filter(None, node.outputs)
            if name in graph.output_set or not kept.issuperset(graph.consumers(name))
        ] or list(filter(None, ordered[-1].outputs))
    return Graph(ordered, inputs, outputs, weights, graph.opsets)


def before_opaque(graph: Graph) -> Graph:
    """The part that ONNX Runtime can run. What it hands to the rest takes the place of the outputs that it loses."""
    lost: set[str] = set()
    kept, handed = [], list(graph.outputs)
    for node in graph.nodes:
        if node.domain == OPAQUE_DOMAIN or not lost.isdisjoint(node.reads):
            lost.update(node.outputs)
            handed += [name for name in node.reads if name not in graph.constants]
        else:
            kept.append(node)
    outputs = [name for name in dict.fromkeys(handed) if name not in lost]
    return graph.copy(nodes=kept, outputs=outputs) if lost and outputs else graph


def ancestors(graph: Graph, tensors: Iterable[str], stop_at: Iterable[str] = ()) -> list[Node]:
    """The nodes that compute `tensors` from the graph's inputs or from `stop_at`, in running order."""
    seen, found, pending = set(stop_at), set(), list(tensors)
    while pending:
        name = pending.pop()
        if name not in seen:
            seen.add(name)
            if producer := graph.producers.get(name):
                found.add(producer)
                pending.extend(producer.reads)
    return sorted(found, key=graph.positions.__getitem__)


def is_overridable(graph: Graph, name: str) -> bool:
    """Whether a constant is, or is computed from, a weight that is also an input, so that a caller may override it."""
    if name not in graph.constants or not graph.source.overridable_weights:
        return False
    shapes = (node.inputs[0] for node in ancestors(graph, [name]) if node.op in ("Shape", "Size"))
    nodes = ancestors(graph, [name], stop_at=shapes)
    read = (one for node in nodes if node.op not in ("Shape", "Size") for one in node.reads)
    return not graph.source.overridable_weights.isdisjoint((name, *read))
