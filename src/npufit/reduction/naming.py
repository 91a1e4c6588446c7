"""Takes the user's words out of a model: comments and stack traces always, and names on request."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

import onnx
from google.protobuf.message import Message

from npufit.device.piece import INSIDE, Piece
from npufit.graph import Graph, Node, TensorType, Weight
from npufit.graph.node import all_bodies, initializers
from npufit.graph.rename import by_table, renamed_graph
from npufit.graph.runtime import operator_names

# The fields of ONNX's messages that hold the user's words or paths, and that no computation reads.
_NOTES = (
    *("doc_string", "metadata_props", "denotation", "dim_param", "external_data", "device_configurations"),
    *("overload", "ref_attr_name"),
)


def without_metadata(node: Node) -> Node:
    """Exporters leave the source file and line of every node in these fields."""
    proto = node.to_proto()
    for body in all_bodies(proto):
        body.name = "body"
        del body.value_info[:]  # they would go stale when sizes change
        del body.quantization_annotation[:]
    _clear_notes(proto)
    proto.DiscardUnknownFields()
    return replace(node, proto=proto)


def type_without_metadata(known: TensorType) -> TensorType:
    """A sequence's type keeps the names of its dimensions."""
    if not known.container:
        return known
    proto = known.to_proto()
    _clear_notes(proto)
    return TensorType.from_proto(proto)


def weight_without_metadata(weight: Weight) -> Weight:
    if not isinstance(weight.content, onnx.TensorProto):
        return weight
    proto = onnx.TensorProto()
    proto.CopyFrom(weight.content)
    _clear_notes(proto)
    proto.DiscardUnknownFields()
    return weight if proto.ByteSize() == weight.content.ByteSize() else Weight(weight.array)


def _clear_notes(root: Message) -> None:
    """At any depth."""
    messages = [root]
    for message in messages:
        for field, value in message.ListFields():
            if field.name in _NOTES:
                message.ClearField(field.name)
            elif field.message_type:
                inner = [value] if isinstance(value, Message) else list(value)
                for one in (
                    inner if field.name in ("t", "tensors", "sparse_tensor", "sparse_tensors", "indices") else ()
                ):
                    (one.values if isinstance(one, onnx.SparseTensorProto) else one).ClearField("name")
                messages += inner


def custom_operators(graph: Graph) -> list[str]:
    """Their names are the user's words, and no toolchain would know them by others."""
    protos = [node.to_proto() for node in graph.nodes]
    protos += [inner for proto in protos for body in all_bodies(proto) for inner in body.node]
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
