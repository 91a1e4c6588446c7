"""Ties the compiler's layers to the user's nodes.

A layer keeps its node's name, often with additions such as `#1` or `_2conv`. One that the compiler inserts takes a
tensor's name with `_rs`, `_tp` or the like. The log also says which nodes each of its rules removed and added.
"""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from npufit.graph import Graph, Node
from npufit.graph.op_types import QDQ
from npufit.rules.schema import Placement
from npufit.toolchain.build import BuildStep, Doubt, Located, Placed, Reading, other_model

_ADDITION = re.compile(r"[-_#]")
_MOST_SOURCES = 64  # of one layer. Chains of rules can merge without end


class Replacement(NamedTuple):
    removed: list[str]
    added: list[str]


@dataclass
class RknnReading(Reading):
    replacements: list[Replacement] = field(default_factory=list)  # in the order in which the compiler made them
    outputs: list[str] = field(default_factory=list)  # those that the compiled model has kept

    def locate(self, graph: Graph, predicted: Mapping[str, Placement]) -> Located:
        lineage, located = _Lineage(graph, self.replacements), Located()
        strays: Counter[tuple[Placement, str]] = Counter()
        for step in self.build.steps:
            own, sources = lineage.own_node(step.name), lineage.sources(step.name)
            if step.placement == "npu":
                step.nodes = list(dict.fromkeys([*([own.name] if own else []), *sources]))
                located.nodes |= {name: Placed("npu") for name in step.nodes if name not in located.nodes}
            elif step.inserted:
                continue
            elif blamed := own or lineage.likeliest(step, sources):
                step.nodes = [blamed.name]
                reason = "" if step.op == blamed.op else f"as a {step.op}"
                located.nodes[blamed.name] = Placed(step.placement, "stated" if own else "likely", reason)
            else:
                strays[step.placement, step.op] += 1
        if any(step.name for step in self.build.steps) and not any(map(lineage.knows, self.build.steps)):
            raise other_model("none of its layers is named after a node or tensor of this one")
        located.doubts = [Doubt(placement, op, count) for (placement, op), count in strays.items()]
        if self.build.built:  # what no layer stands for was folded, fused or dropped
            unseen = (node for node in graph.nodes if node.name not in located.nodes and node.op not in QDQ)
            merged = {name for step in self.build.steps for name in lineage.sources(step.name)}  # into a CPU layer
            located.nodes |= {
                node.name: Placed("folded" if graph.is_constant(node) or node.name in merged else "npu")
                for node in unseen
            }
        return located


class _Lineage:
    def __init__(self, graph: Graph, replacements: list[Replacement]) -> None:
        self._graph = graph
        self._sources: dict[str, list[str]] = {}
        for removed, added in replacements:
            sources = list(dict.fromkeys(source for name in removed for source in self.sources(name)))
            self._sources |= dict.fromkeys(added, sources[:_MOST_SOURCES])

    def own_node(self, name: str) -> Node | None:
        """The node that a layer is named after. An unnamed node goes by its output, as the layers around that do."""
        stem = self._stem(name)
        is_inserted = stem in self._graph.producers and name[len(stem) :].startswith(("_rs", "-rs", "_tp"))
        return None if is_inserted else self._graph.node(stem)

    def sources(self, name: str) -> list[str]:
        """The user's nodes that a layer has come from."""
        own = self.own_node(name)
        return self._sources.get(name) or ([own.name] if own else [])

    def knows(self, step: BuildStep) -> bool:
        return bool(self._stem(step.name) or self.sources(step.name))

    def likeliest(self, step: BuildStep, sources: list[str]) -> Node | None:
        """For a layer with a tensor's name: a source, best of its kind and next to that tensor, or else a neighbour."""
        graph, tensor = self._graph, self._stem(step.name)
        beside = [*filter(None, [graph.producers.get(tensor)]), *graph.consumers(tensor)]
        beside = [node for node in beside if node.op not in QDQ]
        nodes = [node for name in sources if (node := graph.node(name))] or beside
        return min(nodes, key=lambda node: (node.op != step.op, node not in beside), default=None)

    def _stem(self, name: str) -> str:
        """The longest beginning that is a name in the model."""
        graph, ends = self._graph, [len(name), *reversed([found.start() for found in _ADDITION.finditer(name[:1000])])]
        return next((stem for end in ends if graph.node(stem := name[:end]) or stem in graph.types), "")
