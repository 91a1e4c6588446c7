"""A key that is alike for operators that the same rewrites will cure."""

from collections.abc import Collection, Hashable

from npufit.graph import Graph, Op

_SMALL_CONSTANT = 8


def signature(op: Op, kept: Collection[str]) -> Hashable:
    def outline(one: Op) -> Hashable:
        operands = (_operand(one.graph, name) for name in one.node.inputs)
        return one.node.op, one.node.attribute_key, one.is_quantized, one.name in kept, *operands

    producers = op.producers
    sharing = tuple(one.only_consumer is None for one in (op, *producers))
    return outline(op), tuple(map(outline, producers)), tuple(map(outline, op.consumers)), sharing


def _operand(graph: Graph, name: str) -> Hashable:
    known, is_constant = graph.type(name), name in graph.constants
    is_small = is_constant and (known.size or 0) <= _SMALL_CONSTANT
    return known, graph.value(name).tobytes() if is_small else is_constant
