"""The data from which the page draws its maps: operators, their tensors' types, and a verdict on each. No weights."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from npufit.comparison.result import CompareResult
from npufit.confirmation.result import ConfirmedNode
from npufit.graph import Graph, Node, Tensor
from npufit.graph.operators import is_qdq_node
from npufit.prediction.result import CheckResult, Finding, NodeResult
from npufit.report.findings import Group, harm, print_group
from npufit.report.terminal import Line, clean, percent, record

Row = tuple[str, str]
_STATUS = {"ok": "ok", "wrong": "wrong", "unchecked": "unjudged"}  # any other is drawn as unknown


@dataclass
class Verdict:
    state: str  # the placement, or in a comparison the status; it chooses the colour
    partition: int | None = None
    mark: str = ""  # the worst finding's kind
    facts: Sequence[Row] = ()
    findings: Sequence[int] = ()


class Maps:
    def __init__(self) -> None:
        self.views: list[dict[str, Any]] = []
        self.graphs: list[dict[str, Any]] = []
        self.findings: list[list[Line]] = []
        self._drawn: dict[tuple[Node, ...], int] = {}
        self._numbers: dict[str, int] = {}

    def add_check(self, title: str, graph: Graph, result: CheckResult, *, is_fixed: bool = False) -> None:
        verdicts = {}
        for node, one in zip(graph.nodes, result.nodes):
            is_operator = not graph.is_constant(node) and not is_qdq_node(graph, node)
            if is_operator or (one.findings and not one.wrapper):
                by_rule: dict[str, list[Finding]] = defaultdict(list)  # a body may meet one rule many times
                for finding in sorted(one.findings, key=_harm):
                    by_rule[finding.rule].append(finding)
                numbers = [self._number(findings, is_fixed) for findings in by_rule.values()]
                verdicts[node] = Verdict(one.placement, one.partition, _mark(one.findings), _facts(one), numbers)
        shares = [(place, share, percent(share)) for place, share in result.compute_share.items()]
        self._add(title, graph, verdicts, shares)

    def add_comparison(self, graph: Graph, result: CompareResult) -> None:
        named = {op.name: Verdict("unjudged") for op in graph.ops()}
        for layer in result.layers:
            errors = (("own error", layer.local_error), ("accumulated", layer.accumulated_error))
            facts = [(label, f"{error:.3%}") for label, error in errors if math.isfinite(error)]
            facts += [("judged with", ", ".join(layer.nodes))] if 1 < len(layer.nodes) <= 12 else []
            facts += [("why", layer.reason)] if layer.reason else []
            named |= {
                name: Verdict(_STATUS.get(layer.status, "unknown"), facts=facts)
                for name in layer.nodes
                if name in named
            }
        for culprit in (one for one in result.culprits if one.node in named):
            facts = [("diagnosis", culprit.diagnosis), *named[culprit.node].facts]
            numbers = [self._number([finding], False) for finding in culprit.known_defects]
            named[culprit.node] = Verdict("wrong", None, "wrong-result", facts, numbers)
        self._add("Layers", graph, {op.node: named[op.name] for op in graph.ops()}, [])

    def _add(self, title: str, graph: Graph, verdicts: dict[Node, Verdict], shares: list[Any]) -> None:
        nodes = tuple(verdicts)
        if nodes not in self._drawn:
            self._drawn[nodes] = len(self.graphs)
            self.graphs.append(_structure(graph, nodes))
        rows = [(one.state, one.partition, one.mark, one.facts, one.findings) for one in verdicts.values()]
        self.views.append({"title": title, "graph": self._drawn[nodes], "shares": shares, "verdicts": rows})

    def _number(self, findings: list[Finding], is_fixed: bool) -> int:
        key = repr((findings, is_fixed))
        if key not in self._numbers:
            self._numbers[key] = len(self.findings)
            parts = record(partial(print_group, Group(findings, []), verbose=True, rewrites_tried=is_fixed))
            self.findings.append([part for part in parts if isinstance(part, Line)])
        return self._numbers[key]


def _structure(graph: Graph, nodes: Sequence[Node]) -> dict[str, Any]:
    numbers: dict[str, int] = {}
    tensors: list[tuple[str, str, str, str]] = []

    def number(tensor: Tensor) -> int:
        root = tensor.root
        if root not in numbers:
            numbers[root] = len(tensors)
            dims = tensor.type.dims
            shape = "?" if dims is None else "\u00d7".join("?" if dim is None else str(dim) for dim in dims) or "scalar"
            dtype = tensor.quant.dtype if tensor.quant else tensor.type.dtype
            ends = "input" if root in graph.inputs else "output" if tensor.is_graph_output else ""
            tensors.append((clean(root), str(dtype or ""), shape, "constant" if tensor.is_constant else ends))
        return numbers[root]

    rows = []
    for op in map(graph.op, nodes):
        node, captured = op.node, (Tensor(graph, name) for name in op.node.captures)
        read = [number(tensor) for tensor in (*op.inputs, *op.parameter_inputs.values(), *captured)]
        name = graph.source.given_names.get(node.name, node.name)
        origin = "" if node.origin in (node.name, name) else node.origin
        rows.append((clean(name), clean(node.op), clean(origin), read, list(map(number, op.outputs))))
    return {"nodes": rows, "tensors": tensors}


def _harm(finding: Finding) -> tuple[int, ...]:
    return harm(Group([finding], []))


def _mark(findings: Sequence[Finding]) -> str:
    if all(one.accepted is True for one in findings):
        return "accepted" if findings else ""
    failing = {one.kind for one in findings if one.fails and one.accepted is not True}
    return next((kind for kind in ("wrong-result", "crash", "fallback") if kind in failing), "caution")


def _facts(node: NodeResult) -> list[Row]:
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
