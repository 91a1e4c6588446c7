"""Keys that are alike for operators that the same rewrites will cure, and for graphs that differ only in names."""

from collections.abc import Collection, Hashable

from npufit.graph import Graph, Op

_SMALL_CONSTANT = 8
_SMALL_WEIGHT = 2**15


def signature(op: Op, kept: Collection[str]) -> Hashable:
    def outline(one: Op) -> Hashable:
        operands = (_operand(one.graph, name) for name in one.node.inputs)
        return one.node.op, one.node.attribute_key, one.is_quantized, one.name in kept, *operands

    producers = op.producers
    sharing = tuple(one.only_consumer is None for one in (op, *producers))
    return outline(op), tuple(map(outline, producers)), tuple(map(outline, op.consumers)), sharing


def structure(graph: Graph) -> Hashable:
    """Equal for two graphs only if they compute the same. Large weights count by their identity."""
    numbers = {name: index for index, name in enumerate((*graph.inputs, *graph.producers))}

    def operand(name: str) -> Hashable:
        weight = graph.weights.get(name)
        if weight is None:
            return numbers.get(name)
        return (weight.type, weight.array.tobytes()) if weight.array.size <= _SMALL_WEIGHT else weight

    nodes = (
        (node.op, node.domain, node.attribute_key, *map(operand, node.inputs + node.outputs)) for node in graph.nodes
    )
    return tuple(graph.inputs.values()), tuple(nodes), tuple(map(operand, graph.outputs))


def _operand(graph: Graph, name: str) -> Hashable:
    known, is_constant = graph.type(name), name in graph.constants
    is_small = is_constant and (known.size or 0) <= _SMALL_CONSTANT
    return known, graph.value(name).tobytes() if is_small else is_constant
