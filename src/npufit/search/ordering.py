"""Some vendors end a partition at any refused node in the file, even on another branch. Order can spare that."""

from collections.abc import Collection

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
