"""Partitions formed from runs of accepted nodes. They are not the fewest possible, and node order changes them."""

from collections import deque
from collections.abc import Collection, Iterator

from npufit.graph import Graph, Node
from npufit.rules.schema import Partitioning


def by_runs(graph: Graph, on_cpu: Collection[Node], settings: Partitioning) -> list[list[Node]]:
    """Any refused node ends a run, even on an unrelated branch. A run that reads from just one group then joins it."""
    nodes = [node for node in graph.nodes if node in on_cpu or not graph.is_constant(node)]
    if settings.order == "breadth-first":
        nodes = _breadth_first(graph, nodes)
    operators = {op.node for op in graph.ops()}
    is_quantized = any(node not in operators and node not in on_cpu for node in nodes)
    limit = (is_quantized and settings.max_quantized_nodes) or settings.max_nodes or len(nodes)

    # Runs come in an order in which they can execute, and joining never changes what a group reads from outside.
    # So one pass reaches the state that repeated merging would.
    groups: list[list[Node]] = []
    source_of: dict[str, int | None] = dict.fromkeys(graph.inputs)  # a group's index; None for anything else
    source_of.update((name, None) for node in on_cpu for name in node.outputs if name)
    for run in _runs(nodes, on_cpu, limit):
        sources = {source_of[name] for node in run for name in node.reads if name in source_of}
        index = sources.pop() if len(sources) == 1 else None
        if index is None or len(groups[index]) + len(run) > limit:
            index = len(groups)
            groups.append([])
        groups[index] += run
        source_of.update((name, index) for node in run for name in node.outputs if name)
    computing = ([node for node in group if node in operators] for group in groups)
    return [sorted(group, key=graph.positions.__getitem__) for group in computing if group]


def _runs(nodes: list[Node], on_cpu: Collection[Node], limit: int) -> Iterator[list[Node]]:
    run: list[Node] = []
    for node in nodes:
        if run and (node in on_cpu or len(run) == limit):
            yield run
            run = []
        if node not in on_cpu:
            run.append(node)
    if run:
        yield run


def _breadth_first(graph: Graph, nodes: list[Node]) -> list[Node]:
    """First in, first out. A further root is taken up only once the queue is empty."""
    readers: dict[Node, list[Node]] = {node: [] for node in nodes}
    waiting = dict.fromkeys(nodes, 0)
    for node in nodes:
        for producer in {graph.producers.get(name) for name in node.reads}:
            if producer is not None and producer in readers:
                readers[producer].append(node)
                waiting[node] += 1
    ordered = []
    for root in [node for node in nodes if not waiting[node]]:
        queue = deque([root])
        while queue:
            ordered.append(node := queue.popleft())
            for reader in readers[node]:
                waiting[reader] -= 1
                if not waiting[reader]:
                    queue.append(reader)
    return ordered
