"""Every value that a candidate holds, wherever ONNX can keep one, and which of them are the user's secrets."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

from npufit.device.piece import INSIDE, Piece
from npufit.graph import Array, Node, Weight
from npufit.reduction.structure import Use, is_setting, is_textbook, nodes_of, uses

Role = Literal["weight", "data", "scale", "setting", "number"]
SECRET_ROLES = ("weight", "data", "scale")
# What made-up values must be like. None can take the place of a tree's links: wrong ones hang ONNX Runtime.
Constraint = Literal["none", "distinct", "links"]
_LONGEST_SHAPE = 16  # the pads of eight axes; arithmetic on a longer tensor is no shape arithmetic
_PLAIN_TYPES: dict[int, type] = {
    **dict.fromkeys((AttributeProto.FLOAT, AttributeProto.FLOATS), np.float32),
    **dict.fromkeys((AttributeProto.INT, AttributeProto.INTS), np.int64),
    **dict.fromkeys((AttributeProto.STRING, AttributeProto.STRINGS), object),
}
_LABELS = re.compile(r"(cats|class(es|labels)|keys|pool)_.*|.*_vocabulary")
_LINKED_OPS = ("TreeEnsemble", "SVMClassifier", "TfIdfVectorizer")


@dataclass(frozen=True)
class Stored:
    """A tensor or an attribute whose values are in the bundle."""

    name: str  # a tensor's; or a node's first output, INSIDE, and the way to the values within that node
    role: Role
    array: Array
    constraint: Constraint = "none"

    @property
    def label(self) -> str:
        return self.name.replace(INSIDE, ".")


class _Slot(NamedTuple):
    name: str
    holder: onnx.TensorProto | AttributeProto
    use: Use | None = None
    constraint: Constraint = "none"

    @property
    def array(self) -> Array:
        if isinstance(self.holder, AttributeProto):
            return np.array(helper.get_attribute_value(self.holder), _PLAIN_TYPES[self.holder.type])
        return Weight(self.holder).array


def originals(candidate: Piece) -> list[Stored]:
    """All that still hold the user's values: the inputs, then the constants from the smallest up.

    Attributes that are structure are left out.
    """
    graph, read_as = candidate.graph, uses(candidate.graph.nodes)

    def stored(name: str, array: Array, use: Use | None, constraint: Constraint = "none") -> list[Stored]:
        if name in candidate.synthetic or not array.size:
            return []
        return [Stored(name, _role(array, use, is_input=name in candidate.feeds), array, constraint)]

    inputs = [one for name, array in candidate.feeds.items() for one in stored(name, array, read_as.get(name))]
    constants = []
    for name in filter(graph.is_used, graph.weights):
        constants += stored(name, graph.weights[name].array, read_as.get(name))
    for node in graph.nodes:
        for slot in _slots_of(node, read_as):
            constants += stored(slot.name, slot.array, slot.use, slot.constraint)
    return inputs + sorted(constants, key=lambda one: one.array.size)


def secrets(candidate: Piece) -> list[Stored]:
    return [stored for stored in originals(candidate) if stored.role in SECRET_ROLES]


def with_values(candidate: Piece, values: Mapping[str, Array]) -> Piece | None:
    """`values` are made up, and go by the names of `Stored`. None when they leave no sound model."""
    if not values:
        return candidate
    graph = candidate.graph
    return candidate.changed(
        {name: values.get(name, array) for name, array in candidate.feeds.items()},
        made_up=frozenset(values),
        weights={name: Weight(values[name]) if name in values else weight for name, weight in graph.weights.items()},
        nodes=[_holding(node, values) for node in graph.nodes],
    )


def _role(array: Array, use: Use | None, *, is_input: bool) -> Role:
    if use == "setting" or (use == "setting's source" and not is_input and array.size <= _LONGEST_SHAPE):
        return "setting"
    # Fusions depend on the numbers of a formula. In data, such as a token, only all zeros or all ones tell nothing.
    if is_textbook(array) and (not is_input or array.flat[0] in (0, 1)):
        return "number"
    return "scale" if use == "scale" else "data" if is_input else "weight"


def _slots_of(node: Node, read_as: Mapping[str, Use]) -> Iterator[_Slot]:
    """The values in a node of the graph itself. Those of a Constant go by its output's name, like a weight."""
    output = next(filter(None, node.outputs))
    for slot in _slots(node, read_as):
        yield slot._replace(name=f"{output}{INSIDE}{slot.name}" if slot.name else output)


def _slots(node: Node, read_as: Mapping[str, Use]) -> Iterator[_Slot]:
    is_literal = node.op == "Constant" and not node.domain
    use = read_as.get(node.outputs[0]) if is_literal else None
    for attribute in node.proto.attribute:
        name = "" if is_literal else attribute.name
        constraint = _constraint(node, attribute)
        if attribute.type in _PLAIN_TYPES and not is_setting(node, attribute):
            yield _Slot(name, attribute, use, constraint)
        if attribute.HasField("t"):
            yield _Slot(name, attribute.t, use, constraint)
        if attribute.HasField("sparse_tensor"):
            yield from _sparse_slots(name, attribute.sparse_tensor)
        if attribute.HasField("g"):
            yield from _body_slots(name, attribute.g)
        for index, tensor in enumerate(attribute.tensors):
            yield _Slot(f"{name}.{index}", tensor)
        for index, sparse in enumerate(attribute.sparse_tensors):
            yield from _sparse_slots(f"{name}.{index}", sparse)
        for index, body in enumerate(attribute.graphs):
            yield from _body_slots(f"{name}.{index}", body)


def _sparse_slots(name: str, sparse: onnx.SparseTensorProto) -> Iterator[_Slot]:
    yield _Slot(name, sparse.values)
    yield _Slot(f"{name}.indices".lstrip("."), sparse.indices, constraint="distinct")


def _body_slots(name: str, body: onnx.GraphProto) -> Iterator[_Slot]:
    """By position, since two bodies may use one name for different things."""
    nodes = nodes_of(body)
    read_as = uses(nodes)
    for index, tensor in enumerate(body.initializer):
        yield _Slot(f"{name}.initializer{index}", tensor, read_as.get(tensor.name))
    for index, sparse in enumerate(body.sparse_initializer):
        yield from _sparse_slots(f"{name}.sparse{index}", sparse)
    for index, node in enumerate(nodes):
        for slot in _slots(node, read_as):
            yield slot._replace(name=f"{name}.node{index}.{slot.name}".rstrip("."))


def _constraint(node: Node, attribute: AttributeProto) -> Constraint:
    if _LABELS.fullmatch(attribute.name):
        return "distinct"
    is_real = attribute.type in (AttributeProto.FLOAT, AttributeProto.FLOATS)
    is_real |= attribute.t.data_type in (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE, onnx.TensorProto.FLOAT16)
    return "links" if node.op.startswith(_LINKED_OPS) and not is_real else "none"


def _holding(node: Node, values: Mapping[str, Array]) -> Node:
    if not any(slot.name in values for slot in _slots_of(node, {})):
        return node
    node = replace(node, proto=node.to_proto())
    for name, holder, *_ in list(_slots_of(node, {})):
        if name not in values:
            continue
        if isinstance(holder, AttributeProto):
            holder.CopyFrom(helper.make_attribute(holder.name, values[name].tolist(), attr_type=holder.type))
        else:
            holder.CopyFrom(numpy_helper.from_array(values[name], holder.name))
    return node
