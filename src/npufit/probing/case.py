"""One small model with its data, and several of them side by side in one build."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from npufit.graph import Graph, Op
from npufit.graph.packing import Pack
from npufit.learning import Example
from npufit.numerics.reference import Feeds

MAX_PACK_ELEMENTS = 8_000_000


@dataclass(eq=False)
class Case:
    """Every name in its graph begins with `prefix_for(name)`, so that any cases can share a model."""

    name: str
    graph: Graph
    feeds: Feeds
    has_rare_data: bool = False  # such as negative indices, which no feature of a model can show
    family: str = ""
    choices: Mapping[str, Any] = field(default_factory=dict)  # the family's options that built it
    repeats: str = ""  # the case that it is a copy of, on another of the user's samples

    @cached_property
    def ops(self) -> list[Op]:
        return list(self.graph.ops())

    @cached_property
    def subject(self) -> str:
        return " > ".join(op.type for op in self.ops)

    @cached_property
    def example(self) -> Example:
        return Example(*self.ops)

    @cached_property
    def members(self) -> list[Example]:
        """Each of its operators as an example of its own."""
        return [self.example] if len(self.ops) == 1 else [Example(op) for op in self.ops]

    @cached_property
    def is_quantized(self) -> bool:
        return any(tensor.is_quantized for op in self.ops for tensor in (*op.inputs, *op.outputs))

    @cached_property
    def elements(self) -> int:
        return sum(known.size or 0 for known in self.graph.types.values())


def prefix_for(name: str) -> str:
    return f"c{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:10]}_"


def packed(cases: Sequence[Case]) -> tuple[Graph, Feeds]:
    pack = Pack([case.graph for case in cases], renames=False)
    return pack.graph, pack.joined([case.feeds for case in cases])


def next_pack(cases: Iterable[Case], size: int) -> list[Case]:
    """The first case, and those after it that can share its model."""
    pack: list[Case] = []
    elements = 0
    for case in cases:
        if not pack or (case.graph.opset == pack[0].graph.opset and elements + case.elements <= MAX_PACK_ELEMENTS):
            pack.append(case)
            elements += case.elements
            if len(pack) == size:
                break
    return pack
