"""What a page's map of the graph says of each node. It is worked out only when a page is drawn."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from npufit.confirmation.result import ConfirmedNode
from npufit.graph import Graph, Node
from npufit.graph.operators import is_qdq_node
from npufit.prediction.result import CheckResult, Finding, NodeResult
from npufit.report.findings import Group, harm

if TYPE_CHECKING:
    from npufit.api.comparing import Compared

_STATES = {"ok": "ok", "wrong": "wrong", "unsure": "unsure", "unchecked": "unjudged"}  # any other is unknown


@dataclass
class MapNode:
    state: str  # the placement, or in a comparison the status; it chooses the colour
    partition: int | None = None
    mark: str = ""  # the worst finding's kind
    facts: Sequence[tuple[str, str]] = ()
    findings: Sequence[list[Finding]] = ()  # by rule


@dataclass
class GraphMap:
    title: str
    state_label: str  # what a node's state is called
    nodes: Callable[[Graph], dict[Node, MapNode]]  # those to draw
    shares: Iterable[tuple[str, float]] = ()  # of the compute, by state
    is_fixed: bool = False  # it shows the model that `fix` made, and not the user's


def placement_map(title: str, result: CheckResult, *, is_fixed: bool = False) -> GraphMap:
    return GraphMap(title, "runs on", partial(_placed_nodes, result), result.compute_share.items(), is_fixed)


def layer_map(result: Compared) -> GraphMap:
    return GraphMap("Layers", "status", partial(_judged_nodes, result))


def _placed_nodes(result: CheckResult, graph: Graph) -> dict[Node, MapNode]:
    drawn = {}
    for node, one in zip(graph.nodes, result.nodes):
        is_operator = not graph.is_constant(node) and not is_qdq_node(graph, node)
        if is_operator or (one.findings and not one.wrapper):
            by_rule: dict[str, list[Finding]] = defaultdict(list)  # a body may meet one rule many times
            for finding in sorted(one.findings, key=lambda finding: harm(Group([finding], []))):
                by_rule[finding.rule].append(finding)
            drawn[node] = MapNode(one.placement, one.partition, _mark(one.findings), _facts(one), [*by_rule.values()])
    return drawn


def _judged_nodes(result: Compared, graph: Graph) -> dict[Node, MapNode]:
    named = {op.name: MapNode("unjudged") for op in graph.ops()}
    for layer in result.layers:
        errors = (("own error", layer.local_error), ("accumulated", layer.accumulated_error))
        facts = [(label, f"{error:.3%}") for label, error in errors if math.isfinite(error)]
        facts += [("judged with", ", ".join(layer.nodes))] if 1 < len(layer.nodes) <= 12 else []
        facts += [("why", layer.reason)] if layer.reason else []
        named |= dict.fromkeys(named.keys() & layer.nodes, MapNode(_STATES.get(layer.status, "unknown"), facts=facts))
    for culprit in (one for one in result.culprits if one.node in named):
        facts = [("diagnosis", culprit.diagnosis), *named[culprit.node].facts]
        named[culprit.node] = MapNode("wrong", None, "wrong-result", facts, [[one] for one in culprit.known_defects])
    return {op.node: named[op.name] for op in graph.ops()}


def _mark(findings: Sequence[Finding]) -> str:
    if all(one.accepted is True for one in findings):
        return "accepted" if findings else ""
    failing = {one.kind for one in findings if one.fails and one.accepted is not True}
    return next((kind for kind in ("wrong-result", "crash", "fallback") if kind in failing), "caution")


def _facts(node: NodeResult) -> list[tuple[str, str]]:
    facts = {
        "once cured": node.placement_once_cured,
        "undecided": ", ".join(node.undecided),
        "on the NPU": ", ".join(dict.fromkeys(f"would meet {one.rule}" for one in node.findings_on_npu)),
        "units": ", ".join(f"{number} {unit}" for unit, number in node.units.items()),
    }
    if isinstance(node, ConfirmedNode):
        basis = " (likely)" if node.basis == "likely" else ""
        facts |= {"predicted": node.predicted, "confirmed": f"{node.confirmed or 'no'}{basis}", "reason": node.reason}
        facts["time"] = "" if node.milliseconds is None else f"{node.milliseconds:.3f} ms"
    return [(label, text) for label, text in facts.items() if text]
