"""A boundary at the tensors or nodes that the user names."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from npufit.errors import InputError, did_you_mean
from npufit.graph import Graph, Patch
from npufit.graph.cutting import ancestors
from npufit.graph.operators import is_qdq_node
from npufit.prediction.boundary import Boundary, boundary_around
from npufit.quantization.writer import round_like


def boundary_at(graph: Graph, names: Sequence[str], code_types: Collection[str] | None) -> tuple[Graph, Boundary]:
    """The head computes `names` and no more. The graph that comes back is the one that the boundary belongs to."""
    tensors = list(dict.fromkeys(tensor for name in names for tensor in _tensors_called(graph, name)))
    graph = graph.copy()
    for tensor in tensors:
        _keep_quantized(graph, tensor)
    needed = {node for node in ancestors(graph, tensors) if not graph.is_constant(node)}
    operators = {node for node in needed if not is_qdq_node(graph, node)}
    if not operators:
        raise InputError(f"No operator comes before {tensors[0]!r}, so the head would be empty. Name a later tensor.")
    around = boundary_around(graph, operators, code_types)
    # Q and DQ nodes after a named tensor belong to the tail, unless the head's own operators read through them.
    head = needed | set(around.head)
    for node in around.head:
        source = node.inputs[0]
        if node not in needed and (source in tensors or graph.producers.get(source) not in head):
            head.discard(node)
    running = [node for node in graph.nodes if not graph.is_constant(node)]
    tail = [node for node in running if node not in head]
    read = {name for node in tail for name in node.reads} | graph.output_set
    ordered = [node for node in running if node in head]
    others = [name for node in ordered for name in node.outputs if name in read]
    return graph, replace(around, head=ordered, tail=tail, tensors=list(dict.fromkeys([*tensors, *others])))


def _tensors_called(graph: Graph, name: str) -> list[str]:
    if name in graph.inputs or name in graph.constants:
        kind = "an input of the model" if name in graph.inputs else "a constant"
        raise InputError(f"--at {name!r} is {kind}. Name a tensor that an operator computes at run time.")
    if name in graph.producers:
        return [name]
    node = graph.node(name)
    if node and not graph.is_constant(node):
        return [tensor for tensor in node.outputs if tensor and graph.is_used(tensor)]
    parts = [part.strip() for part in name.split(",")]
    if len(parts) > 1 and all(parts):  # a list, as the vendors' options take it
        return [tensor for part in parts for tensor in _tensors_called(graph, part)]
    hint = did_you_mean(name, graph.producers.keys() - graph.constants)
    raise InputError(f"The model has no tensor or node called {name!r}. {hint}`npufit check -v` lists the nodes.")


def _keep_quantized(graph: Graph, tensor: str) -> None:
    """A cut between an operator and its Q would leave the operator in float, so the head gets a Q and a DQ of its own.

    The tail's Q then meets values that are rounded already, and gives the same integer values.
    """
    producer = graph.producers[tensor]
    results = () if is_qdq_node(graph, producer) else graph.op(producer).outputs
    quantize = next((result.qdq_node for result in results if result.name == tensor), None)
    if quantize is None or len(graph.consumers(tensor)) > 1:
        return
    raw = graph.fresh_name(f"{tensor}_raw")
    renamed = replace(producer, outputs=tuple(raw if name == tensor else name for name in producer.outputs))
    nodes = [renamed, *round_like(graph, quantize, raw, tensor)]
    graph.apply(Patch.at(graph.positions[producer], nodes, [producer]))
