"""The answers about the whole model, worked out again once the nodes have their real placement."""

from collections import Counter
from collections.abc import Mapping

from npufit.confirmation import findings
from npufit.confirmation.result import ConfirmedResult, Disagreement
from npufit.graph import Graph, Node
from npufit.graph.work import operations
from npufit.prediction import answers
from npufit.prediction.partitions import partition
from npufit.prediction.result import NodeResult, Rightness, Wholeness
from npufit.prediction.summary import describe_subgraph
from npufit.rules.schema import Partitioning, Placement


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

    if stated and stated > 1 and answers.wholeness(result) != "fallback":
        result.findings.append(findings.split(result.toolchain))
    conclude(result)
    return result


def conclude(result: ConfirmedResult) -> None:
    """Sets `whole` and `right` from the findings, and from how far the toolchain got."""
    answers.conclude(result, _wholeness(result), _rightness(result))


def _wholeness(result: ConfirmedResult) -> Wholeness:
    placed, account = answers.wholeness(result), result.toolchain
    if placed not in ("on-npu", "unknown"):
        return placed
    return "not-built" if account.shows_crash and not account.built else "partial-log" if account.gap else placed


def _rightness(result: ConfirmedResult) -> Rightness:
    predicted, account = answers.rightness(result), result.toolchain
    if predicted in ("fault", "undecided"):
        return predicted
    if any(output.usable is None for output in result.outputs):
        return "not-compared"
    if account.gap or not (result.outputs or account.accuracy):
        return "not-run"
    is_doubted = any(one.kind == "wrong-result" and one.origin == "toolchain" for one in result.findings)
    is_doubted |= any(output.remark or not output.within_noise for output in result.outputs)
    return "outputs-noisy" if is_doubted else "outputs-agree"


def _groups(
    graph: Graph, nodes: Mapping[str, NodeResult], listed: list[list[str]] | None, partitioning: Partitioning
) -> list[list[Node]]:
    operators = {op.name: op.node for op in graph.ops()}
    if listed is not None:
        return [[operators[name] for name in group if name in operators] for group in listed]
    judged = (node for node in graph.nodes if node.name in operators or graph.is_constant(node))
    return partition(graph, {node for node in judged if nodes[node.name].placement == "cpu"}, partitioning).groups
