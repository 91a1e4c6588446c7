"""Groups the accepted operators into NPU subgraphs, the way the target's toolchain does."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from npufit.graph import Graph, Node
from npufit.prediction.consecutive import by_runs
from npufit.rules.schema import Partitioning


@dataclass
class Partitions:
    groups: list[list[Node]]  # operators only: no constants and no Q/DQ wrappers
    demoted: dict[Node, str] = field(default_factory=dict)  # accepted, but sent to the CPU by the named rule


def partition(
    graph: Graph, on_cpu: Collection[Node], settings: Partitioning, removed: Collection[Node] = ()
) -> Partitions:
    """`on_cpu` holds the refused operators, and the constant nodes that the toolchain does not fold.

    `removed` holds the operators that it drops before it partitions, such as Identity.
    """
    is_in_runs = settings.method == "consecutive"
    groups = by_runs(graph, on_cpu, settings) if is_in_runs else by_dependency(graph, on_cpu, removed)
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


def by_dependency(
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
