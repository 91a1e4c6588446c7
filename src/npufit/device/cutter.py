"""Cuts any subset of a model's operators out as a piece that runs, and that holds none of its metadata."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

import numpy as np
import onnx
from google.protobuf.message import Message

from npufit.device.piece import Piece, plain_arrays
from npufit.errors import InputError, first_line
from npufit.graph import Graph, Node, TensorType, Weight, cut
from npufit.graph.cutting import ancestors
from npufit.graph.node import all_bodies
from npufit.graph.operators import is_qdq_node
from npufit.graph.runtime import RunError
from npufit.graph.structure import Source
from npufit.numerics import reference
from npufit.numerics.reference import Feeds
from npufit.numerics.samples import random_inputs

MAX_RECORDED_ELEMENTS = 2**22  # above this, values are computed again for each piece instead of kept
# The fields of ONNX's messages that hold the user's words or paths, and that no computation reads.
_NOTES = (
    *("doc_string", "metadata_props", "denotation", "dim_param", "external_data", "device_configurations"),
    *("overload", "ref_attr_name"),
)


class Cutter:
    """Operators are numbered in running order. Q and DQ nodes are no operators: they come with their neighbours."""

    def __init__(
        self, graph: Graph, feeds: Feeds, *, synthetic: Collection[str] = (), records_all: bool = False
    ) -> None:
        """`records_all` spends memory on every tensor, for a caller that cuts many pieces."""
        inputs = {name: TensorType.of_array(feeds[name]) for name in graph.inputs}
        nodes = [_node_without_metadata(node) for node in graph.nodes]
        declared = {name: _type_without_metadata(known) for name, known in graph.source.declared.items()}
        source = Source(onnx.ModelProto(ir_version=graph.source.header.ir_version), declared=declared)
        weights = {name: _weight_without_metadata(weight) for name, weight in graph.weights.items()}
        self.graph = graph.copy(
            nodes=nodes, inputs=inputs, weights=weights, opsets=_used_opsets(graph, nodes), source=source
        )
        self.operators = [node for node in nodes if not is_qdq_node(self.graph, node)] or nodes
        if not self.operators:
            raise InputError("The model has no nodes, so there is nothing to reduce.")
        self.numbers = {node.name: number for number, node in enumerate(self.operators)}
        self.run_error = ""  # why ONNX Runtime cannot run the model, if it cannot
        self._feeds = {name: np.asarray(feeds[name]) for name in inputs}
        self._synthetic = frozenset(synthetic)
        self._recorded: Feeds = dict(self._feeds)
        self._uncuttable: set[str] = set()
        self._record(records_all)

    def whole(self) -> Piece:
        return Piece(self.graph, self._feeds, self._synthetic)

    def piece(self, numbers: Iterable[int]) -> Piece:
        """These operators alone. A cut edge becomes an input that is fed what flowed through it."""
        chosen = {self.operators[number] for number in numbers}
        if len(chosen) == len(self.operators):
            return self.whole()
        try:
            return self._cut(self._with_qdq_nodes(chosen, self._uncuttable))
        except InputError:
            # A recorded rank can contradict ONNX's shape rules, as with NonZero of a scalar. Leave such edges uncut.
            dynamic = {name for name in self.graph.producers if self.graph.type(name).shape is None}
            return self._cut(self._with_qdq_nodes(chosen, self._uncuttable | dynamic))

    def producers(self, number: int) -> list[int]:
        """The operators that feed this one, through any Q and DQ nodes."""
        found, pending = [], list(self.operators[number].reads)
        for name in pending:
            if node := self.graph.producers.get(name):
                if node.name in self.numbers:
                    found.append(self.numbers[node.name])
                else:
                    pending.extend(node.reads)
        return list(dict.fromkeys(found))

    def neighbours(self) -> list[list[int]]:
        adjacent: list[list[int]] = [[] for _ in self.operators]
        for number in range(len(adjacent)):
            for producer in self.producers(number):
                adjacent[number].append(producer)
                adjacent[producer].append(number)
        return adjacent

    def _cut(self, nodes: set[Node]) -> Piece:
        graph = self.graph
        read = {name for node in nodes for name in node.reads if name not in graph.constants}
        values = self._values(sorted(name for name in read if graph.producers.get(name) not in nodes))
        piece = cut(graph, nodes, self._outputs(nodes), {name: TensorType.of_array(values[name]) for name in values})
        # A valid model states the rank of each output, also where inference finds none.
        ranks = {
            name: TensorType.of_array(value)._replace(dims=(None,) * value.ndim)
            for name in piece.outputs
            if (value := self._recorded.get(name)) is not None
        }
        source = replace(graph.source, declared={**graph.source.declared, **ranks})
        piece = piece.copy(opsets=_used_opsets(graph, piece.nodes), source=source)
        made_up = piece.inputs.keys() - self._recorded.keys() if self.run_error else set()
        return Piece(piece, {name: values[name] for name in piece.inputs}, self._synthetic | made_up)

    def _with_qdq_nodes(self, chosen: set[Node], uncut: set[str]) -> set[Node]:
        """Add the Q and DQ nodes on both sides, and the producers of what cannot be an input, such as a sequence."""
        graph, nodes = self.graph, set(chosen)
        before = [name for node in chosen for name in node.reads]
        for name in before:
            node = graph.producers.get(name)
            if node and node not in nodes and (node.name not in self.numbers or name in uncut):
                nodes.add(node)
                before.extend(node.reads)
        after = [name for node in chosen for name in node.outputs if name]
        for name in after:
            readers = graph.consumers(name)
            qdq_nodes = [node for node in readers if node.name not in self.numbers and node.inputs[0] == name]
            # Exporters repeat a Q or DQ node for each reader. One is enough, unless a kept operator needs its own.
            for node in [node for node in qdq_nodes if node in nodes] or qdq_nodes[:1]:
                nodes.add(node)
                after.append(node.outputs[0])
        return nodes

    def _outputs(self, nodes: set[Node]) -> list[str]:
        """Only loose ends and the model's own outputs: exposing an inner tensor would undo a vendor's fusion."""
        graph, outputs = self.graph, []
        for node in sorted(nodes, key=graph.positions.__getitem__):
            used = [name for name in node.outputs if graph.is_used(name)] or list(filter(None, node.outputs))
            for name in used:
                readers = [reader for reader in graph.consumers(name) if reader in nodes]
                is_read = any(reader.op not in ("Shape", "Size") for reader in readers)
                if name in graph.output_set or not is_read:
                    outputs.append(name)
        return outputs

    def _record(self, records_all: bool) -> None:
        """Run the model once, for the values of its tensors and for the types that inference could not find."""
        graph = self.graph
        computed = [name for name in graph.producers if name not in graph.constants]
        fits = records_all or sum(graph.type(name).size or 0 for name in computed) <= MAX_RECORDED_ELEMENTS
        wanted = [name for name in computed if fits or graph.type(name).shape is None or name in graph.output_set]
        try:
            values = reference.run(graph, self._feeds, wanted) if wanted else {}
        except RunError as error:
            self.run_error, values = first_line(error), {}
        self._recorded |= plain_arrays(values)
        for name in computed:
            known = graph.type(name)
            can_be_made = known.shape is not None and known.dtype is not None and known.dtype.kind in "biuf"
            if name not in self._recorded and not can_be_made:
                self._uncuttable.add(name)

    def _values(self, names: list[str]) -> Feeds:
        graph, missing = self.graph, [name for name in names if name not in self._recorded]
        values = {name: self._recorded[name] for name in names if name in self._recorded}
        if missing and self.run_error:
            return values | random_inputs(Graph([], {name: graph.type(name) for name in missing}, [], {}, graph.opsets))
        if missing:
            return values | reference.run(graph.copy(nodes=ancestors(graph, missing), outputs=missing), self._feeds)
        return values


def _used_opsets(graph: Graph, nodes: Sequence[Node]) -> dict[str, int]:
    """The domain of a custom operator often names its owner."""
    domains = {"", *(node.domain for node in nodes)}
    domains.update(inner.domain for node in nodes for body in all_bodies(node.proto) for inner in body.node)
    return {domain: version for domain, version in graph.opsets.items() if domain in domains}


def _node_without_metadata(node: Node) -> Node:
    """Drops comments and the like, in which exporters leave the source file and line of every node."""
    proto = node.to_proto()
    for body in all_bodies(proto):
        body.name = "body"
        del body.value_info[:]  # they would go stale when sizes change
        del body.quantization_annotation[:]
    _clear_notes(proto)
    proto.DiscardUnknownFields()
    return replace(node, proto=proto)


def _type_without_metadata(known: TensorType) -> TensorType:
    """Drops the names of dimensions, which a sequence's type keeps."""
    if not known.container:
        return known
    proto = known.to_proto()
    _clear_notes(proto)
    return TensorType.from_proto(proto)


def _weight_without_metadata(weight: Weight) -> Weight:
    if not isinstance(weight.content, onnx.TensorProto):
        return weight
    proto = onnx.TensorProto()
    proto.CopyFrom(weight.content)
    _clear_notes(proto)
    proto.DiscardUnknownFields()
    return weight if proto.ByteSize() == weight.content.ByteSize() else Weight(weight.array)


def _clear_notes(root: Message) -> None:
    """Clears those fields, and the names of tensors that attributes hold, at any depth."""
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
