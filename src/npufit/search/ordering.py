"""Orders of the nodes that spare partitions, for a toolchain that ends one at any refused node that it meets."""

from collections.abc import Collection, Sequence

from npufit.graph import Graph, Node
from npufit.graph.operators import is_qdq_node


def cpu_nodes_together(graph: Graph, on_cpu: Collection[Node]) -> list[Node]:
    """The nodes in as few alternating runs of NPU and CPU as their dependencies allow, and otherwise as they were."""
    phase_of: dict[str, int] = {}
    phases = {}
    for node in graph.nodes:
        phase = max((phase_of.get(name, -1) for name in node.reads), default=-1)
        if node in on_cpu:
            phase |= 1  # odd phases are the CPU's, the very first (-1) included
        elif not graph.is_constant(node) and not is_qdq_node(graph, node):
            phase += phase & 1
        phases[node] = phase
        phase_of.update(dict.fromkeys(filter(None, node.outputs), phase))
    return sorted(graph.nodes, key=phases.__getitem__)


def farthest_roots_first(graph: Graph, nodes: Sequence[Node], on_cpu: Collection[Node]) -> list[Node]:
    """A breadth-first walk sees only the order of the roots. The one that leads to the CPU soonest should come last."""
    steps: dict[Node, int] = {}
    for node in reversed(nodes):
        later = (steps[reader] + 1 for name in node.outputs if name for reader in graph.consumers(name))
        steps[node] = 0 if node in on_cpu else min(later, default=len(nodes))

    def key(node: Node) -> tuple[int, int]:
        if graph.is_constant(node):
            return 0, 0
        is_root = all(name in graph.constants or name not in graph.producers for name in node.reads)
        return (1, -steps[node]) if is_root else (2, 0)

    return sorted(nodes, key=key)
