"""Groups the accepted operators into NPU subgraphs, the way the target's toolchain does."""

from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import groupby, islice

from npufit.graph import Graph, Node
from npufit.graph.operators import is_qdq_node
from npufit.prediction.verdict import Verdict, placed
from npufit.rules.schema import Partitioning, Placement


@dataclass
class Partitions:
    groups: list[list[Node]]  # operators only: no constants and no Q/DQ nodes
    demoted: dict[Node, str] = field(default_factory=dict)  # accepted, but sent to the CPU by the named rule


def partition(
    graph: Graph, on_cpu: Collection[Node], settings: Partitioning, removed: Collection[Node] = ()
) -> Partitions:
    """`on_cpu` holds the refused operators, and the constant nodes that the toolchain does not fold.

    `removed` holds the operators that it drops before it partitions, such as Identity.
    """
    is_in_runs = settings.method == "consecutive"
    groups = _by_runs(graph, on_cpu, settings) if is_in_runs else _by_dependency(graph, on_cpu, removed)
    result = Partitions([])
    for group in groups:
        if all(node.op in settings.needs_more_than for node in group):
            result.demoted.update(dict.fromkeys(group, settings.trivial_rule))
        else:
            result.groups.append(group)
    if settings.max_partitions is not None:
        ranked = sorted(result.groups, key=len, reverse=True) if settings.keep == "largest" else result.groups
        for group in ranked[settings.max_partitions :]:
            result.demoted.update(dict.fromkeys(group, settings.over_limit_rule))
        result.groups = [group for group in result.groups if group[0] not in result.demoted]
    return result


class PartitionCount:
    """The fewest partitions that come before each node, however the nodes are ordered. It takes them as they run."""

    def __init__(self, settings: Partitioning) -> None:
        self._limit = settings.max_partitions if settings.keep == "first" else None
        self._trivial = settings.needs_more_than
        self._ready: dict[str, tuple[int, int]] = {}  # as in `_by_dependency`

    def is_beyond_the_limit(self, node: Node) -> bool:
        """Whether it is sure to run on the CPU, since a toolchain that keeps the first partitions has made them all."""
        return self._limit is not None and self._levels(node)[0] >= self._limit

    def add(self, node: Node, placement: Placement) -> None:
        if self._limit is not None:
            direct, through_cpu = self._levels(node)
            if placement == "cpu":
                direct = through_cpu
            elif placement != "folded" and node.op not in self._trivial:
                through_cpu = direct + 1
            self._ready.update(dict.fromkeys(node.outputs, (direct, through_cpu)))

    def _levels(self, node: Node) -> tuple[int, int]:
        operands = [self._ready.get(name, (0, 0)) for name in node.reads if name] or [(0, 0)]
        return max(level for level, _ in operands), max(level for _, level in operands)


def _by_dependency(
    graph: Graph, on_cpu: Collection[Node], removed: Collection[Node] = (), also: Collection[Node] = ()
) -> list[list[Node]]:
    """A group takes every accepted operator that does not wait for the CPU to finish with an earlier group.

    `also` holds the Q and DQ nodes that count as operators.
    """
    operators = {op.node for op in graph.ops() if op.node not in removed}.union(also)
    # For each tensor: the first group that can read it, and the first that can read what the CPU makes of it.
    ready: dict[str, tuple[int, int]] = {}
    groups: dict[int, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        operands = [ready[name] for name in node.reads if name in ready] or [(0, 0)]
        direct, through_cpu = max(level for level, _ in operands), max(level for _, level in operands)
        if node in on_cpu:
            direct = through_cpu
        elif node in operators:
            groups[direct].append(node)
            through_cpu = direct + 1
        elif graph.is_constant(node) and not any(name in ready for name in node.reads if name in graph.constants):
            continue
        ready.update(dict.fromkeys(node.outputs, (direct, through_cpu)))
    return [groups[level] for level in sorted(groups)]


def _by_runs(graph: Graph, on_cpu: Collection[Node], settings: Partitioning) -> list[list[Node]]:
    """Groups runs of accepted nodes. They are not the fewest possible, and node order changes them.

    Any refused node ends a run, even on an unrelated branch. A run that reads from just one group then joins it.
    """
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
    for is_refused, members in groupby(nodes, lambda node: node in on_cpu):
        while not is_refused and (run := list(islice(members, limit))):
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


def with_conversions(
    graph: Graph, verdicts: Mapping[Node, Verdict], groups: list[list[Node]]
) -> tuple[list[list[Node]], set[Node]]:
    """Counts in the Q and DQ nodes that belong to no quantised operator, for a runtime that offloads them.

    Returns the partitions, and those of the nodes that the NPU runs. One alone makes no partition.
    """
    loose = _loose_conversions(graph, verdicts)
    if not loose:
        return groups, set()
    levels = _by_dependency(graph, placed(verdicts, "cpu"), placed(verdicts, "folded"), also=loose)
    groups = [group for group in levels if len(group) > 1 or group[0] not in loose]
    offloaded = {node for group in groups for node in group if node in loose}
    return [[node for node in group if node not in loose] or group for group in groups], offloaded


def _loose_conversions(graph: Graph, verdicts: Mapping[Node, Verdict]) -> set[Node]:
    def takes_qdq_nodes(node: Node | None) -> bool:
        if node is None or node not in verdicts:
            return False
        verdict = verdicts[node]
        if verdict.placement != "cpu":
            return True
        is_known = not any(rule.leaves_wrappers or rule.integer_kernel for rule in verdict.rules)
        return is_known and graph.op(node).is_quantized

    loose = set()
    for node in graph.nodes:
        if not is_qdq_node(graph, node) or graph.is_constant(node):
            continue
        if node.op == "QuantizeLinear":
            is_taken = takes_qdq_nodes(graph.producers.get(node.inputs[0]))
        else:  # each reader gets a copy of its own
            readers = graph.consumers(node.outputs[0])
            is_taken = node.outputs[0] not in graph.output_set and all(map(takes_qdq_nodes, readers))
        if not is_taken:
            loose.add(node)
    return loose
