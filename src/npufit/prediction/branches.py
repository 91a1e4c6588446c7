"""Puts the results for the nodes of an inlined branch back on the If that the user's model has."""

from collections import Counter, defaultdict

from npufit.graph import Graph, Node
from npufit.graph.bodies import Inlined
from npufit.prediction.findings import inside
from npufit.prediction.result import CheckResult, NodeResult
from npufit.prediction.verdict import placement_of_parts


def onto_holders(graph: Graph, inlined: Inlined, result: CheckResult) -> None:
    """`result` is of the inlined graph, and becomes one of `graph`."""
    found = dict(zip(inlined.graph.nodes, result.nodes))
    parts: dict[Node, list[tuple[str, NodeResult]]] = defaultdict(list)
    for node, one in found.items():
        if owner := inlined.owners.get(node):
            parts[owner.node].append((owner.path, one))
    result.nodes = [found.get(node) or _joined(graph, node, parts[node]) for node in graph.nodes]
    holders = {node.name: owner.node.name for node, owner in inlined.owners.items()}
    for subgraph in result.subgraphs:
        subgraph.nodes = list(dict.fromkeys(holders.get(name, name) for name in subgraph.nodes))


def _joined(graph: Graph, holder: Node, parts: list[tuple[str, NodeResult]]) -> NodeResult:
    parts = [(path, one) for path, one in parts if not one.wrapper]
    results = [one for _, one in parts]
    placement = placement_of_parts(one.placement for one in results)
    once_cured = [one.placement_once_cured for one in results if one.placement_once_cured]
    partitions = (one.partition for one in results if one.partition is not None and placement != "cpu")
    return NodeResult(
        name=graph.source.given_names.get(holder.name, holder.name),
        op=holder.op,
        placement=placement,
        findings=[inside(finding, path, one.op) for path, one in parts for finding in one.findings],
        output=next(filter(None, holder.outputs)),
        partition=next(partitions, None),
        placement_once_cured=placement_of_parts(once_cured) if once_cured else None,
        undecided=list(dict.fromkeys(rule for one in results for rule in one.undecided)),
        undecided_defect=any(one.undecided_defect for one in results),
        units=dict(sum((Counter(one.units) for one in results), Counter[str]())),
        findings_on_npu=[inside(finding, path, one.op) for path, one in parts for finding in one.findings_on_npu],
    )
