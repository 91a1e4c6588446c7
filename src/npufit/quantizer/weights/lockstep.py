"""Runs a graph on several samples at once, up to one node and later on from there."""

from collections.abc import Sequence

from npufit.graph import Array, Graph, Node, cut
from npufit.numerics.reference import Feeds, Reference


class Lockstep:
    """Holds only the tensors that later nodes read. Nodes that have not run may be exchanged for others."""

    def __init__(self, graph: Graph, samples: Sequence[Feeds]) -> None:
        self._graph, self._held = graph, [dict(feeds) for feeds in samples]
        self._names = [node.name for node in graph.nodes if not graph.is_constant(node)]
        self._index = {name: index for index, name in enumerate(self._names)}
        self._last_reader = _last_readers(graph)
        self._done = 0

    def operand(self, node: str) -> list[Array]:
        """The first operand of a node on each sample. Raises RunError when ONNX Runtime cannot get there."""
        return self._advance(self._index[node], self._node(node).inputs[0])

    def result(self, node: str) -> list[Array]:
        return self._advance(self._index[node] + 1, self._node(node).outputs[0])

    def _node(self, name: str) -> Node:
        node = self._graph.node(name)
        assert node
        return node

    def _advance(self, end: int, wanted: str) -> list[Array]:
        def is_needed(name: str) -> bool:
            return name == wanted or self._last_reader.get(name, -1) >= end

        nodes = list(map(self._node, self._names[self._done : end]))
        if outputs := [name for node in nodes for name in node.outputs if is_needed(name)]:
            run = Reference(cut(self._graph, nodes, outputs))
            for index, held in enumerate(self._held):
                self._held[index] = {name: values for name, values in (held | run(held)).items() if is_needed(name)}
        self._done = end
        return [held[wanted] for held in self._held]


def most_held(graph: Graph) -> int:
    """The most values that one sample has alive between two nodes."""
    last_reader, alive = _last_readers(graph), {name: graph.type(name).size or 0 for name in graph.inputs}
    most = total = sum(alive.values())
    for index, node in enumerate(node for node in graph.nodes if not graph.is_constant(node)):
        for name in node.outputs:
            alive[name] = graph.type(name).size or 0
            total += alive[name]
        total -= sum(alive.pop(name, 0) for name in (*node.reads, *node.outputs) if last_reader.get(name, -1) <= index)
        most = max(most, total)
    return most


def _last_readers(graph: Graph) -> dict[str, int]:
    nodes = (node for node in graph.nodes if not graph.is_constant(node))
    return {name: index for index, node in enumerate(nodes) for name in node.reads}
