"""Runs a graph a piece at a time, so that every tensor can be looked at without all being held at once."""

from collections.abc import Collection, Iterator, Mapping

from npufit.graph import Array, Graph, Node, cut
from npufit.graph.cutting import ancestors
from npufit.numerics.reference import Reference

PIECE_ELEMENTS = 2**23


class Stream:
    """Gives the named run-time tensors in running order. Raises RunError when ONNX Runtime cannot."""

    def __init__(self, graph: Graph, names: Collection[str]) -> None:
        self._names = set(names)
        nodes = [node for node in ancestors(graph, names) if not graph.is_constant(node)]
        self._last_reader = {name: index for index, node in enumerate(nodes) for name in node.reads}
        self._pieces: list[tuple[Reference, int]] = []  # each with the number of nodes that have run after it
        start = 0
        for end in self._ends(graph, nodes):
            results = (name for node in nodes[start:end] for name in node.outputs if name)
            outputs = [name for name in results if name in self._names or self._is_needed(name, end)]
            self._pieces.append((Reference(cut(graph, nodes[start:end], outputs)), end))
            start = end

    def __call__(self, feeds: Mapping[str, Array]) -> Iterator[tuple[str, Array]]:
        yield from (pair for pair in feeds.items() if pair[0] in self._names)
        held = dict(feeds)
        for run, end in self._pieces:
            results = run(held)
            yield from (pair for pair in results.items() if pair[0] in self._names)
            held = {name: array for name, array in (held | results).items() if self._is_needed(name, end)}
            del results

    def _is_needed(self, name: str, done: int) -> bool:
        return self._last_reader.get(name, -1) >= done

    def _ends(self, graph: Graph, nodes: list[Node]) -> Iterator[int]:
        elements, joined_until = 0, -1
        for index, node in enumerate(nodes):
            for name in filter(None, node.outputs):
                elements += graph.type(name).size or 0
                if not graph.type(name).element:  # a sequence, or of unknown type: it cannot be a piece's input
                    joined_until = max(joined_until, self._last_reader.get(name, -1))
            if index == len(nodes) - 1 or (elements >= PIECE_ELEMENTS and index >= joined_until):
                yield index + 1
                elements = 0
