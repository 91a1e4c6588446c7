"""Joins the results of several of our nodes into one, for the node or operator that the user's file has."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from npufit.graph import Graph, Node
from npufit.graph.bodies import Inlined
from npufit.prediction.findings import inside
from npufit.prediction.result import CheckResult, NodeResult

Result = TypeVar("Result", bound=CheckResult)


class Holder(NamedTuple):
    name: str
    op: str
    output: str
    position: int | None = None


def onto_branch_holders(graph: Graph, inlined: Inlined, result: CheckResult) -> None:
    """Puts the results for the nodes of an inlined branch back on the If that the user's model has."""
    given = graph.source.given_names
    holders = {
        node: Holder(given.get(node.name, node.name), node.op, next(filter(None, node.outputs))) for node in graph.nodes
    }
    owners = {node: holders[node] for node in inlined.graph.nodes if node in holders}
    for node, one in zip(inlined.graph.nodes, result.nodes):
        if owner := inlined.owners.get(node):
            owners[node] = holders[owner.node]
            one.findings = [inside(finding, owner.path, one.op) for finding in one.findings]
            one.findings_on_npu = [inside(finding, owner.path, one.op) for finding in one.findings_on_npu]
    _join(inlined.graph, result, list(holders.values()), owners)


def onto_file_operators(graph: Graph, result: Result) -> Result:
    """One entry for each operator of an imported file, in the place of one for each node. ONNX stays as it is."""
    if imported := graph.source.imported:
        holders = {one: Holder(one.name, one.type, one.name, one.position) for one in imported.operators}
        owners = {node: holders[imported.operators[at]] for node, at in _operator_of(graph).items()}
        _join(graph, result, list(holders.values()), owners)
    return result


def entries_by_node(graph: Graph, nodes: Sequence[NodeResult]) -> dict[Node, NodeResult]:
    """The entry of a result's `nodes` that stands for each node. A layout node of an import has none."""
    if graph.source.imported is None or not nodes or nodes[0].index is None:
        return dict(zip(graph.nodes, nodes))
    return {node: nodes[at] for node, at in _operator_of(graph).items()}


def _operator_of(graph: Graph) -> dict[Node, int]:
    """The place in the file's operators that each node counts towards. Q and DQ nodes follow a neighbour."""
    assert graph.source.imported
    operators = graph.source.imported.operators
    owners = {node: at for at, one in enumerate(operators) for node in map(graph.node, one.nodes) if node}
    for op in graph.as_in_file().ops():
        if op.node in owners:
            owners |= {part: owners[op.node] for part in op.nodes if part not in owners}
    return owners


def _join(graph: Graph, result: CheckResult, holders: Sequence[Holder], owners: Mapping[Node, Holder]) -> None:
    parts: dict[Holder, list[NodeResult]] = defaultdict(list)
    for node, one in zip(graph.nodes, result.nodes):
        if node in owners:
            parts[owners[node]].append(one)
    kind = type(result.nodes[0]) if result.nodes else NodeResult
    result.nodes = [
        replace(kind.joined(parts[one]), name=one.name, op=one.op, output=one.output, index=one.position)
        for one in holders
    ]
    given = graph.source.given_names
    result.rename({node.name: one.name for node, one in owners.items() if given.get(node.name) != one.name})
