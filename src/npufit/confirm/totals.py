"""The answers about the whole model, worked out again once the nodes have their real placement."""

from collections import Counter
from collections.abc import Mapping

from npufit.check.partitions import partition
from npufit.check.result import NodeResult
from npufit.check.summary import describe_subgraph
from npufit.confirm import findings
from npufit.confirm.result import ConfirmedResult, Disagreement
from npufit.graph import Graph, Node
from npufit.graph.work import operations
from npufit.targets.schema import Partitioning, Placement


def add_up(
    graph: Graph, result: ConfirmedResult, listed: list[list[str]] | None, partitioning: Partitioning
) -> ConfirmedResult:
    """`listed` holds the subgraphs where the vendor lists them. Its count outranks ours in any case."""
    nodes = {node.name: one for node, one in zip(graph.nodes, result.nodes)}
    work = {op.node: operations(op) for op in graph.ops()}
    total, stated = sum(work.values()) or 1, result.toolchain.partitions
    groups = _groups(graph, nodes, listed, partitioning)
    result.partitions = len(groups) if stated is None else stated
    if result.target and stated not in (None, result.predicted.partitions):
        message = f"NPU partitions: predicted {result.predicted.partitions}, really {stated}."
        result.disagreements.insert(0, Disagreement(None, message))
    groups = groups if len(groups) == result.partitions else []
    group_of = {node.name: index for index, group in enumerate(groups) for node in group}
    for name, node in nodes.items():
        node.partition = group_of.get(name)
    result.subgraphs = [describe_subgraph(graph, one, sum(work[node] for node in one) / total) for one in groups]

    shares: Counter[Placement] = Counter()
    for operator, amount in work.items():
        shares[nodes[operator.name].placement] += amount
    result.compute_share = {placement: amount / total for placement, amount in shares.most_common() if amount}

    everywhere = (*result.findings, *(finding for node in result.nodes for finding in node.findings))
    failing = {finding.kind for finding in everywhere if finding.fails}
    if stated and stated > 1 and "fallback" not in failing:
        result.findings.append(findings.split(result.toolchain))
    is_unsure = any(node.placement == "unknown" for node in result.nodes)
    result.whole = False if "fallback" in failing or result.partitions > 1 else None if is_unsure else True
    result.right = False if failing - {"fallback"} else None if result.predicted.right is None else True
    return result


def _groups(
    graph: Graph, nodes: Mapping[str, NodeResult], listed: list[list[str]] | None, partitioning: Partitioning
) -> list[list[Node]]:
    operators = {op.name: op.node for op in graph.ops()}
    if listed is not None:
        return [[operators[name] for name in group if name in operators] for group in listed]
    judged = (node for node in graph.nodes if node.name in operators or graph.is_constant(node))
    return partition(graph, {node for node in judged if nodes[node.name].placement == "cpu"}, partitioning).groups
