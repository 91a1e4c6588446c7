"""Settles everything that does not depend on the data: input shapes, constants, constant branches, dead nodes."""

from collections.abc import Collection
from dataclasses import replace

from npufit.graph import Graph, Node, Op, Patch, UnknownError, Weight
from npufit.graph.bodies import inline_branches
from npufit.graph.checker import settle_shapes
from npufit.graph.cutting import ancestors
from npufit.graph.op_types import MOVES
from npufit.graph.structure import Source

_MAX_EXPANDED_ELEMENTS = 2**24


def make_static(graph: Graph, keep: Collection[str] = ()) -> tuple[Graph, list[str]]:
    """The graph as it would read back from a file that we saved, and what had to be done, in words."""
    source, done = with_pinned_inputs(graph)
    if source.listed_weights:
        done.append(f"took {len(source.listed_weights):,} weights off the list of inputs")
    inlined = inline_branches(graph)
    graph, branches = inlined.graph, inlined.count
    if branches:
        done.append(f"replaced {branches:,} If nodes by the branch that they always take")

    alive = ancestors(graph, graph.outputs)
    if len(alive) < len(graph.nodes):
        done.append(f"removed {len(graph.nodes) - len(alive):,} nodes that no output needs")
    nodes, weights = _folded(graph, alive)
    if len(nodes) < len(alive):
        done.append(f"folded {len(alive) - len(nodes):,} constant nodes into weights")
    inner = (name for node in nodes for name in node.outputs if name and graph.types[name].dims is not None)
    if source.stored_shapes is not None and not source.stored_shapes.issuperset(inner):
        done.append("stored the inferred shapes")
    settled = replace(source, stored_shapes=None, listed_weights=())
    graph, restated = settle_shapes(graph.copy(nodes=nodes, weights=weights, source=settled), keep)
    return graph, done + restated


def with_pinned_inputs(graph: Graph) -> tuple[Source, list[str]]:
    """The graph's source once a file states the input shapes that were chosen for it, and that in words."""
    source, done = graph.source, []
    for name in (*source.pinned_inputs, *source.dynamic_inputs):
        if shape := graph.inputs[name].shape:
            done.append(f"pinned input {name} to {'x'.join(map(str, shape))}")
    still_dynamic = tuple(name for name, known in graph.inputs.items() if known.shape is None)
    return replace(source, pinned_inputs=(), dynamic_inputs=still_dynamic), done


def drop_no_ops(graph: Graph, keep: Collection[str] = ()) -> tuple[Graph, list[str]]:
    """Removes nodes that change nothing. They hide the patterns around them, from fusions and rewrites alike."""
    names = [op.name for op in graph.ops() if op.name not in keep and _changes_nothing(op)]
    graph, dropped = graph.copy() if names else graph, 0
    for name in names:
        if (node := graph.node(name)) and (patch := bypass(graph, node)):
            graph.apply(patch)
            dropped += 1
    return graph, [f"removed {dropped:,} nodes that change nothing"] if dropped else []


def bypass(graph: Graph, node: Node) -> Patch | None:
    """Let the readers of a node that changes nothing read its input. None when its name has to stay."""
    source, result = node.inputs[0], node.outputs[0]
    readers = graph.consumers(result)
    if any(map(graph.is_used, node.outputs[1:])) or any(result in reader.captures for reader in readers):
        return None
    if result not in graph.output_set:
        rewired = {reader.reading({result: source}): graph.positions[reader] for reader in readers}
        return Patch((node, *readers), rewired)
    producer, others = graph.producers.get(source), [one for one in graph.consumers(source) if one is not node]
    if producer is None or source in graph.output_set or any(source in reader.captures for reader in others):
        return None
    renamed = replace(producer, outputs=tuple(result if name == source else name for name in producer.outputs))
    rewired = {reader.reading({source: result}): graph.positions[reader] for reader in others}
    return Patch((node, producer, *others), {renamed: graph.positions[producer], **rewired})


def _changes_nothing(op: Op) -> bool:
    try:
        if op.type == "Cast":
            return op.inputs[0].dtype == op.output.dtype
        is_inference = op.type == "Dropout" and not (
            "training_mode" in op.parameter_inputs and op.attrs["training_mode"]
        )
        return op.type == "Identity" or is_inference
    except UnknownError:
        return False


def _folded(graph: Graph, alive: list[Node]) -> tuple[list[Node], dict[str, Weight]]:
    dequantized: set[str] = set()  # folding these would turn quantised weights back into float ones
    for node in alive:
        if node.op == "DequantizeLinear" or (node.op in MOVES and node.inputs[0] in dequantized):
            dequantized.update(node.outputs)
    needed, nodes, weights = set(graph.outputs), [], {}
    for node in reversed(alive):
        wanted = needed.intersection(node.outputs)
        if not wanted:
            continue
        is_literal_output = node.op == "Constant" and node.outputs[0] in graph.output_set
        if not graph.is_constant(node) or wanted & dequantized or _expands(graph, node) or is_literal_output:
            nodes.append(node)
            needed.update(node.reads)
        elif len(node.outputs) == 1 and wanted <= graph.output_set:
            nodes.append(Node.make(node.name, "Constant", (), node.outputs, {"value": graph.value(node.outputs[0])}))
        else:
            weights.update({name: Weight(graph.value(name)) for name in node.outputs if name in wanted})
    stored = {name: weight for name, weight in graph.weights.items() if name in needed}
    return nodes[::-1], stored | dict(reversed(weights.items()))


def _expands(graph: Graph, node: Node) -> bool:
    """Whether storing its result would bloat the file."""
    largest = max((graph.type(name).size or 0 for name in node.reads), default=None)
    return largest is not None and (graph.type(node.outputs[0]).size or 0) > max(_MAX_EXPANDED_ELEMENTS, largest)
