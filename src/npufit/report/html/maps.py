"""The data from which the page draws its maps: operators, their tensors' types, and a verdict on each. No weights."""

from collections.abc import Callable, Sequence
from typing import Any

from npufit.graph import Graph, Node, Tensor
from npufit.prediction.result import Finding
from npufit.report.document import Field
from npufit.report.findings import Group, finding_section
from npufit.report.maps import GraphMap
from npufit.report.terminal import clean
from npufit.report.words import percent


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
        drawn = view.nodes(graph)
        number = self._graph_numbers.setdefault(tuple(drawn), len(self.graphs))
        if number == len(self.graphs):
            self.graphs.append(_structure(graph, list(drawn)))
        rows = []
        for node in drawn.values():
            facts = [(label, self._prose(text)) for label, text in node.facts]
            findings = [self._number(of_one_rule, view.is_fixed) for of_one_rule in node.findings]
            rows.append((node.state, node.partition, node.mark, facts, findings))
        shares = [(place, share, percent(share)) for place, share in view.shares]
        self.views.append(
            {"title": view.title, "stateLabel": view.state_label, "graph": number, "shares": shares, "verdicts": rows}
        )

    def _number(self, findings: list[Finding], is_fixed: bool) -> int:
        number = self._finding_numbers.setdefault(repr((findings, is_fixed)), len(self.findings))
        if number == len(self.findings):
            section = finding_section(Group(findings, []), rewrites_tried=is_fixed)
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
