"""Many small graphs side by side in one model, so that one toolchain call answers for them all."""

import re
from collections.abc import Mapping, Sequence
from typing import TypeVar

import onnx

from npufit.graph.node import Node
from npufit.graph.rename import renamed_node
from npufit.graph.structure import Graph, Source

V = TypeVar("V")


class Pack:
    """Graphs of one opset as a single graph. They share no tensor, so a compiler can fuse nothing across them."""

    def __init__(self, pieces: Sequence[Graph], *, renames: bool = True) -> None:
        """Without `renames` the pieces keep their names, which must then differ already."""
        self._pieces = pieces
        self._prefixes = [f"p{index}_" if renames else "" for index in range(len(pieces))]
        ir_version = max(piece.source.header.ir_version for piece in pieces)
        declared = self.joined([piece.source.declared for piece in pieces])
        self.graph = Graph(
            [_prefixed(node, prefix) for prefix, piece in zip(self._prefixes, pieces) for node in piece.nodes],
            self.joined([piece.inputs for piece in pieces]),
            [prefix + name for prefix, piece in zip(self._prefixes, pieces) for name in piece.outputs],
            self.joined([piece.weights for piece in pieces]),
            {domain: version for piece in pieces for domain, version in piece.opsets.items()},
            Source(onnx.ModelProto(ir_version=ir_version), declared=declared),
        )

    def joined(self, by_piece: Sequence[Mapping[str, V]]) -> dict[str, V]:
        """One mapping for each piece, such as its inputs, under the names of the packed model."""
        return {prefix + name: value for prefix, own in zip(self._prefixes, by_piece) for name, value in own.items()}

    def share(self, index: int, by_name: Mapping[str, V]) -> dict[str, V]:
        """What a mapping of the packed model's nodes or outputs says of one piece, under that piece's own names."""
        piece, prefix = self._pieces[index], self._prefixes[index]
        names = (*piece.outputs, *(name for node in piece.nodes for name in (node.name, *node.outputs[:1])))
        return {name: by_name[prefix + name] for name in names if prefix + name in by_name}

    def named_in(self, message: str) -> list[int]:
        """The renamed pieces whose nodes or tensors a toolchain's message names."""
        found = set(re.findall(r"\bp[0-9]+_", message))
        return [index for index, prefix in enumerate(self._prefixes) if prefix in found]


def _prefixed(node: Node, prefix: str) -> Node:
    return renamed_node(node, lambda name: prefix + name)
