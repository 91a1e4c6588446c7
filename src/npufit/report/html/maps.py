"""The data from which the page draws its maps: operators, their tensors' types, and a verdict on each. No weights."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from npufit.confirmation.result import ConfirmedNode
from npufit.graph import Graph, Node, Tensor
from npufit.graph.features.files import file_shape
from npufit.graph.operators import is_qdq_node
from npufit.prediction.holders import entries_by_node
from npufit.prediction.result import CheckResult, Finding, NodeResult
from npufit.report.document import Field, GraphMap
from npufit.report.findings import Group, finding_section, harm
from npufit.report.terminal import clean
from npufit.report.words import percent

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


class MapData:
    """Maps refer to graphs and findings by number, so that the page holds each once."""

    def __init__(self, prose: Callable[[str], str]) -> None:
        """`prose` makes a sentence fit for the page."""
        self.views: list[dict[str, Any]] = []
        self.graphs: list[dict[str, Any]] = []
        self.findings: list[list[tuple[str, str, str]]] = []
        self._prose = prose
        self._graph_numbers: dict[tuple[Node, ...], int] = {}
        self._finding_numbers: dict[str, int] = {}

    def add(self, view: GraphMap, graph: Graph) -> None:
        is_as_onnx = isinstance(view.result, CheckResult) and all(one.index is None for one in view.result.nodes)
        graph = graph.as_onnx() if is_as_onnx else graph.as_in_file()
        if isinstance(result := view.result, CheckResult):
            drawn, state_label = _placed_nodes(result, graph), "runs on"
            shares = [(place, share, percent(share)) for place, share in result.compute_share.items()]
        else:
            drawn, state_label, shares = _judged_nodes(result, graph), "status", []
        if file := graph.shown_file:  # an operator of the file is drawn once
            drawn = {node: one for node, one in drawn.items() if file.operator_called(node.name)}
        number = self._graph_numbers.setdefault(tuple(drawn), len(self.graphs))
        if number == len(self.graphs):
            self.graphs.append(_structure(graph, list(drawn)))
        rows = []
        for node in drawn.values():
            facts = [(label, self._prose(text)) for label, text in node.facts]
            findings = [self._number(of_one_rule, view.is_fixed) for of_one_rule in node.findings]
            rows.append((node.state, node.partition, node.mark, facts, findings))
        self.views.append(
            {"title": view.title, "stateLabel": state_label, "graph": number, "shares": shares, "verdicts": rows}
        )

    def _number(self, findings: list[Finding], is_fixed: bool) -> int:
        number = self._finding_numbers.setdefault(repr((findings, is_fixed)), len(self.findings))
        if number == len(self.findings):
            section = finding_section(Group(findings), rewrites_tried=is_fixed)
            lines = [(one.label, self._prose(one.text), one.tone) for one in section.parts if isinstance(one, Field)]
            self.findings.append([("", self._prose(section.title), section.tone), *lines])
        return number


def _structure(graph: Graph, nodes: Sequence[Node]) -> dict[str, Any]:
    numbers: dict[str, int] = {}
    tensors: list[tuple[str, str, str, str]] = []

    def number(tensor: Tensor) -> int:
        root = tensor.root
        if root not in numbers:
            numbers[root] = len(tensors)
            dims = tensor.type.dims if tensor.type.shape is None else file_shape(tensor)
            shape = "?" if dims is None else "\u00d7".join("?" if dim is None else str(dim) for dim in dims) or "scalar"
            dtype = tensor.quant.dtype if tensor.quant else tensor.type.dtype
            ends = "input" if root in graph.inputs else "output" if tensor.is_graph_output else ""
            tensors.append((clean(root), str(dtype or ""), shape, "constant" if tensor.is_constant else ends))
        return numbers[root]

    rows = []
    for op in map(graph.op, nodes):
        node, captured = op.node, (Tensor(graph, name) for name in op.node.captures)
        name = graph.source.given_names.get(node.name, node.name)
        origin = "" if node.origin in (node.name, name) else node.origin
        if operator := graph.shown_file and graph.shown_file.operator_of.get(node.name):
            parts = [graph.op(part) for part in map(graph.node, operator.nodes) if part]
            made = {tensor.root: tensor for part in parts for tensor in part.outputs}
            operands = {tensor.root: tensor for part in parts for tensor in part.inputs}
            read = [number(tensor) for root, tensor in operands.items() if root not in made]
            written = [number(tensor) for root, tensor in made.items() if root not in operands]
            rows.append((clean(name), clean(f"#{operator.position} {operator.type}"), "", read, written))
            continue
        read = [number(tensor) for tensor in (*op.inputs, *op.parameter_inputs.values(), *captured)]
        rows.append((clean(name), clean(node.op), clean(origin), read, list(map(number, op.outputs))))
    return {"nodes": rows, "tensors": tensors}


def _placed_nodes(result: CheckResult, graph: Graph) -> dict[Node, MapNode]:
    drawn = {}
    for node, one in entries_by_node(graph, result.nodes).items():
        is_operator = not graph.is_constant(node) and not is_qdq_node(graph, node)
        if is_operator or (one.findings and not one.wrapper):
            by_rule: dict[str, list[Finding]] = defaultdict(list)  # a body may meet one rule many times
            for finding in sorted(one.findings, key=lambda finding: harm(Group([finding]))):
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
