"""Runs a graph node by node twice over: from its inputs alone, and from the tensors that a device shows."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from npufit.graph import Array, Graph, Node
from npufit.graph.runtime import RunError
from npufit.numerics.measures import is_real, peak
from npufit.numerics.reference import is_random
from npufit.numerics.runs import Run, arguments_of, execute


@dataclass(eq=False, slots=True)
class TensorValue:
    """A tensor on its way through the graph. One that the device did not show remembers what it was made from."""

    name: str
    local: Array | None  # from the device's tensors; None when it cannot be computed
    plain: Array | None  # from the graph's inputs alone
    node: Node | None = None
    parents: tuple["TensorValue", ...] = ()
    is_downstream: bool = False  # of a fault
    doubt: str = ""  # why a layer that reads it cannot be blamed
    is_fitted: bool = False  # whether its scale is an estimate

    def replace_with(self, shown: Array) -> None:
        """Later nodes read the device's array in place of the computed one."""
        self.local, self.node, self.parents = shown, None, ()


class ReferenceWalk:
    """Yields each computed tensor in graph order, and holds it only until its last reader has run."""

    def __init__(self, graph: Graph, feeds: Mapping[str, Array]) -> None:
        self._graph, self._feeds = graph, feeds
        self._live: dict[str, TensorValue] = {}
        # These fill the fields of the same names in each Run.
        self.peaks: dict[str, float] = {}
        self.floors: dict[str, float] = {}
        self.steps: dict[str, float] = {}

    def __iter__(self) -> Iterator[TensorValue]:
        graph = self._graph
        nodes = [node for node in graph.nodes if not graph.is_constant(node) or graph.output_set & set(node.outputs)]
        readers = Counter(name for node in nodes for name in set(node.reads))
        values = self._live = {name: self._input(name) for name in graph.inputs}
        for node in nodes:
            parents = tuple(values[name] for name in dict.fromkeys(node.reads) if name not in graph.constants)
            for value in self._compute(node, parents):
                yield value
                if readers[value.name]:
                    values[value.name] = value
            for parent in parents:
                readers[parent.name] -= 1
                if not readers[parent.name]:
                    del values[parent.name]
                    parent.plain = None
                    if parent.node:  # a shown one is still the input of a run
                        parent.local = None

    def correct(self, shown: Mapping[str, Array]) -> None:
        """Better readings of shown tensors, for the nodes that have yet to read them."""
        for name in shown.keys() & self._live.keys():
            self._live[name].local = shown[name]

    def run_to(self, value: TensorValue) -> Run:
        """The nodes between `value` and the tensors that the device has shown."""
        nodes, sources, pending, visited = set(), [], [value], {value}
        while pending:
            current = pending.pop()
            if current.node is None:
                sources.append(current)
                continue
            nodes.add(current.node)
            pending += [parent for parent in current.parents if parent not in visited]
            visited.update(current.parents)
        inputs = {source.name: source.local for source in sources if source.local is not None}
        ordered = sorted(nodes, key=self._graph.positions.__getitem__)
        fitted = frozenset(source.name for source in sources if source.is_fitted)
        return Run(self._graph, ordered, inputs, value.name, self.peaks, self.floors, self.steps, fitted)

    def _input(self, name: str) -> TensorValue:
        given = self._feeds.get(name)
        self._note_range(name, given)
        return TensorValue(name, given, given)

    def _compute(self, node: Node, parents: tuple[TensorValue, ...]) -> list[TensorValue]:
        plain = self._execute(node, {parent.name: parent.plain for parent in parents}, is_plain=True)
        is_same = all(parent.local is parent.plain for parent in parents)
        local = plain if is_same else self._execute(node, {parent.name: parent.local for parent in parents})
        is_downstream = any(parent.is_downstream for parent in parents)
        doubt = "it draws random numbers" if is_random(self._graph, [node]) else ""
        doubt = doubt or next((parent.doubt for parent in parents if parent.doubt), "")
        names = list(filter(None, node.outputs))
        for name, array in zip(names, plain):
            self._note_range(name, array)
        return [TensorValue(*named, node, parents, is_downstream, doubt) for named in zip(names, local, plain)]

    def _execute(self, node: Node, given: Mapping[str, Array | None], *, is_plain: bool = False) -> list[Array | None]:
        known = {name: array for name, array in given.items() if array is not None}
        if len(known) == len(given):
            try:
                return list(execute(self._graph, node, arguments_of(self._graph, node, known)))
            except RunError:
                # A vendor's own operator has no reference, and wrong indices from the device have no result.
                if is_plain and not node.domain:
                    raise
        return [None] * len(node.outputs)

    def _note_range(self, name: str, array: Array | None) -> None:
        if array is not None and is_real(array) and array.size:
            low, high = float(array.min()), float(array.max())
            self.floors[name] = low
            self.peaks[name] = max(-low, high) if math.isfinite(high - low) else peak(array)
