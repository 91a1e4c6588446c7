"""Gives a model neutral names, for --anonymize."""

from collections import Counter
from collections.abc import Iterator, Mapping

from npufit.device.piece import INSIDE, Piece
from npufit.graph import Graph
from npufit.graph.node import all_bodies, all_nodes, initializers
from npufit.graph.rename import by_table, renamed_graph
from npufit.graph.runtime import operator_names


def custom_operators(graph: Graph) -> list[str]:
    """Their names are the user's words, and no toolchain would know them by others."""
    protos = all_nodes(node.to_proto() for node in graph.nodes)
    custom = (one for one in protos if one.op_type not in operator_names("" if one.domain == "ai.onnx" else one.domain))
    return sorted({f"{one.domain}.{one.op_type}".lstrip(".") for one in custom})


def neutral_names(graph: Graph) -> dict[str, str]:
    """A new name for every node and tensor, which says only what kind of thing it is."""
    kinds: dict[str, str] = {}
    for name, kind in _named_things(graph):
        if name:
            kinds.setdefault(name, kind)
    serials: Counter[str] = Counter()
    names = {}
    for name, kind in kinds.items():
        while (fresh := f"{kind}{serials[kind]}") in kinds:
            serials[kind] += 1
        serials[kind] += 1
        names[name] = fresh
    return names


def _named_things(graph: Graph) -> Iterator[tuple[str, str]]:
    yield from ((name, "in") for name in graph.inputs)
    yield from ((name, "out") for name in graph.outputs)
    yield from ((name, "w") for name in graph.weights if graph.is_used(name))
    for node in graph.nodes:
        yield node.name, "n"
        yield from ((name, "t") for name in node.outputs)
        for body in all_bodies(node.proto):
            yield from ((tensor.name, "w") for tensor in initializers(body))
            yield from ((value.name, "t") for value in body.input)
            for inner in body.node:
                yield inner.name, "n"
                yield from ((name, "t") for name in inner.output)


def renamed(candidate: Piece, names: Mapping[str, str]) -> Piece:
    new = by_table(names)
    copy = renamed_graph(candidate.graph, new)
    feeds = {new(name): array for name, array in candidate.feeds.items()}
    old_names = {**candidate.old_names, **{fresh: name for name, fresh in names.items()}}
    places = (name.partition(INSIDE) for name in candidate.synthetic)
    return Piece(copy, feeds, frozenset(new(owner) + mark + way for owner, mark, way in places), old_names)
