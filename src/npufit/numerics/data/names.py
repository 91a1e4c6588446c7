"""Finds the tensor behind a name that a vendor's tool or a file system has altered."""

import re
from collections.abc import Iterable
from urllib.parse import unquote

from npufit.files import as_unicode
from npufit.graph import Graph


def bare(name: str) -> str:
    """What is left of a name whichever way its slashes, colons and dots were made safe."""
    return re.sub(r"[\W_]+", "_", unquote(name)).strip("_").lower()


class Names:
    def __init__(self, names: Iterable[str]) -> None:
        self._exact = dict.fromkeys(names)
        self._by_file_name: dict[str, list[str]] = {}
        self._by_bare: dict[str, list[str]] = {}
        for name in self._exact:
            self._by_file_name.setdefault(re.sub(r"[/\\:]", "_", name), []).append(name)
            self._by_bare.setdefault(bare(name), []).append(name)

    def find(self, text: str) -> str | None:
        """The name that `text` stands for. None also when it could be either of two."""
        text = as_unicode(text)
        if not text or text in self._exact:
            return text or None
        fitting = self._by_file_name.get(text) or self._by_bare.get(bare(text), [])
        return fitting[0] if len(fitting) == 1 else None


class TensorNames:
    """The tensors that a graph computes or takes in, by their own name or by that of their node.

    Those of an imported file also go by the name or the index that they have there.
    """

    def __init__(self, graph: Graph) -> None:
        self._by_node = {node.name: node.outputs[0] for node in graph.nodes if not graph.is_constant(node)}
        self._tensors = Names(name for name in (*graph.inputs, *graph.producers) if name not in graph.constants)
        self._nodes = Names(self._by_node)
        in_file = graph.source.imported.tensors if graph.source.imported else {}
        ends = {*graph.inputs, *graph.outputs}  # these are just as the file has them
        ours = {name: name if name in ends else one.ours for name, one in in_file.items()}
        self._by_file = {str(one.position): ours[name] for name, one in in_file.items()} | ours
        self._in_file = Names(self._by_file)

    def find(self, text: str) -> str | None:
        if name := self._in_file.find(text):
            return self._by_file[name]
        return self._tensors.find(text) or self._by_node.get(self._nodes.find(text) or "")
