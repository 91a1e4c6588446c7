"""Q and DQ nodes that belong to no quantised operator. A runtime that offloads them can make partitions of them."""

from collections.abc import Mapping

from npufit.graph import Graph, Node
from npufit.graph.operators import is_qdq_node
from npufit.prediction.partitions import by_dependency
from npufit.prediction.verdict import Verdict, placed


def with_conversions(
    graph: Graph, verdicts: Mapping[Node, Verdict], groups: list[list[Node]]
) -> tuple[list[list[Node]], set[Node]]:
    """The partitions once these nodes count, and those of them that the NPU runs. One alone makes no partition."""
    loose = _loose_conversions(graph, verdicts)
    if not loose:
        return groups, set()
    levels = by_dependency(graph, placed(verdicts, "cpu"), placed(verdicts, "folded"), also=loose)
    groups = [group for group in levels if len(group) > 1 or group[0] not in loose]
    offloaded = {node for group in groups for node in group if node in loose}
    return [[node for node in group if node not in loose] or group for group in groups], offloaded


def _loose_conversions(graph: Graph, verdicts: Mapping[Node, Verdict]) -> set[Node]:
    def takes_wrappers(node: Node | None) -> bool:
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
            is_taken = takes_wrappers(graph.producers.get(node.inputs[0]))
        else:  # each reader gets a copy of its own
            readers = graph.consumers(node.outputs[0])
            is_taken = node.outputs[0] not in graph.output_set and all(map(takes_wrappers, readers))
        if not is_taken:
            loose.add(node)
    return loose
