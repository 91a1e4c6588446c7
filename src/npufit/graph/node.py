"""The immutable parts of a graph: nodes, tensor types and weights. Graphs share them freely."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import onnx
from onnx import AttributeProto, helper, numpy_helper

from npufit.errors import InputError, first_line

Array = npt.NDArray[Any]
Shape = tuple[int, ...]
FLOAT16_MAX = 65504.0
ELEMENTS = frozenset(onnx.TensorProto.DataType.values())


class UnknownError(Exception):
    """A shape, type or value is known only at run time."""


class TensorType(NamedTuple):
    """What is known of a tensor before the model runs. None stands for unknown."""

    element: int = 0
    dims: tuple[int | None, ...] | None = None
    container: bytes | None = None  # the serialised TypeProto of a sequence, map or optional

    @classmethod
    def of_array(cls, array: Array) -> TensorType:
        return cls(helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)

    @classmethod
    def from_proto(cls, proto: onnx.TypeProto) -> TensorType:
        if not proto.HasField("tensor_type"):
            return cls(container=proto.SerializeToString() or None)
        tensor = proto.tensor_type
        if tensor.elem_type not in ELEMENTS:
            raise InputError(f"The model has a tensor of the unknown type {tensor.elem_type}. Export it again.")
        if not tensor.HasField("shape"):
            return cls(tensor.elem_type)
        dims = (d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else None for d in tensor.shape.dim)
        return cls(tensor.elem_type, tuple(dims))

    def to_proto(self) -> onnx.TypeProto:
        if self.container:
            return onnx.TypeProto.FromString(self.container)
        return helper.make_tensor_type_proto(self.element, self.dims)

    @property
    def dtype(self) -> np.dtype[Any] | None:
        return helper.tensor_dtype_to_np_dtype(self.element) if self.element else None

    @property
    def shape(self) -> Shape | None:
        """The dimensions, when all of them are known."""
        return None if self.dims is None or None in self.dims else self.dims  # type: ignore[return-value]

    @property
    def size(self) -> int | None:
        shape = self.shape
        return None if shape is None else math.prod(shape)

    def without_sizes(self) -> TensorType:
        """The same element type and rank."""
        return self._replace(dims=self.dims and (None,) * len(self.dims))

    def contradicts(self, inferred: TensorType) -> bool:
        """Whether a file that states this type is wrong."""
        if self.element and inferred.element and self.element != inferred.element:
            return True
        # Tools write no dimensions, or a 0, for what they do not know.
        if self.dims == inferred.dims or not self.dims or inferred.dims is None:
            return False
        pairs = zip(self.dims, inferred.dims)
        return len(self.dims) != len(inferred.dims) or any(ours and its and ours != its for its, ours in pairs)


UNKNOWN_TYPE = TensorType()


class Weight:
    """A stored tensor. A large one is an array, which is never copied on its way to ONNX Runtime or to a file."""

    def __init__(self, content: Array | onnx.TensorProto) -> None:
        self.content = content
        if isinstance(content, onnx.TensorProto):
            self.type = TensorType(content.data_type, tuple(content.dims))
        else:
            self.type = TensorType.of_array(content)

    @cached_property
    def array(self) -> Array:
        if not isinstance(self.content, onnx.TensorProto):
            return self.content
        try:
            return numpy_helper.to_array(self.content)
        except (ValueError, TypeError, KeyError) as error:
            cause = first_line(error)
            raise InputError(f"Weight {self.content.name!r} is damaged ({cause}). Export the model again.") from error


@dataclass(frozen=True, slots=True, eq=False)
class Node:
    name: str  # unique in its graph
    op: str
    inputs: tuple[str, ...]  # "" is an omitted optional input
    outputs: tuple[str, ...]
    domain: str
    proto: onnx.NodeProto  # holds the attributes and metadata; the fields above outrank its own
    origin: str  # the user's node that this one stands for
    captures: tuple[str, ...] = ()  # outer tensors that its If or Loop bodies read

    @classmethod
    def make(
        cls,
        name: str,
        op: str,
        inputs: Sequence[str],
        outputs: Sequence[str],
        attributes: Mapping[str, Any] | None = None,
        *,
        domain: str = "",
        origin: str | None = None,
    ) -> Node:
        proto = onnx.NodeProto()
        for key, value in (attributes or {}).items():
            if isinstance(value, np.ndarray):
                value = numpy_helper.from_array(value)
            is_empty_list = isinstance(value, list | tuple) and not value
            proto.attribute.append(
                helper.make_attribute(key, value, attr_type=AttributeProto.INTS if is_empty_list else None)
            )
        return cls(name, op, tuple(inputs), tuple(outputs), domain, proto, origin or name, captured_names(proto))

    @classmethod
    def from_proto(cls, proto: onnx.NodeProto, name: str, origin: str) -> Node:
        domain = "" if proto.domain == "ai.onnx" else proto.domain
        inputs, outputs = tuple(proto.input), tuple(proto.output)
        return cls(name, proto.op_type, inputs, outputs, domain, proto, origin, captured_names(proto))

    @property
    def has_bodies(self) -> bool:
        return any(bodies(self.proto))

    @property
    def reads(self) -> tuple[str, ...]:
        """Every tensor that must exist before this node runs."""
        names = self.inputs + self.captures if self.captures else self.inputs
        return tuple(filter(None, names)) if "" in names else names

    @property
    def attributes(self) -> dict[str, Any]:
        return {attribute.name: attribute_value(attribute) for attribute in self.proto.attribute}

    @property
    def attribute_key(self) -> bytes:
        return b"".join([attribute.SerializeToString() for attribute in self.proto.attribute])

    def reading(self, renames: Mapping[str, str]) -> Node:
        """This node with some of its inputs exchanged. Captured tensors stay as they are."""
        return replace(self, inputs=tuple(renames.get(name, name) for name in self.inputs))

    def with_attributes(self, attributes: Mapping[str, Any]) -> Node:
        """This node with these attributes set, or dropped for None. The others stay byte for byte."""
        proto = onnx.NodeProto()
        proto.CopyFrom(self.proto)
        del proto.attribute[:]
        proto.attribute.extend(one for one in self.proto.attribute if one.name not in attributes)
        stated = {key: value for key, value in attributes.items() if value is not None}
        proto.attribute.extend(Node.make("", "", (), (), stated).proto.attribute)
        return replace(self, proto=proto)

    def to_proto(self) -> onnx.NodeProto:
        proto = onnx.NodeProto()
        proto.CopyFrom(self.proto)
        proto.name, proto.op_type = self.name, self.op
        proto.input[:], proto.output[:] = self.inputs, self.outputs
        if self.domain or proto.domain:
            proto.domain = self.domain
        return proto


def attribute_value(attribute: AttributeProto) -> Any:
    """An attribute as plain Python: text, numbers, tuples of them, an array or a GraphProto."""
    value = helper.get_attribute_value(attribute)
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, list):
        return tuple(item.decode(errors="replace") if isinstance(item, bytes) else item for item in value)
    return Weight(value).array if isinstance(value, onnx.TensorProto) else value


def bodies(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.type == AttributeProto.GRAPH:
            yield attribute.g
        elif attribute.type == AttributeProto.GRAPHS:
            yield from attribute.graphs


def all_bodies(*nodes: onnx.NodeProto) -> list[onnx.GraphProto]:
    """The bodies of the nodes at any depth, the outer ones first."""
    found = [body for node in nodes for body in bodies(node)]
    for body in found:
        found += [deeper for inner in body.node for deeper in bodies(inner)]
    return found


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """The nodes, and those of their bodies at any depth."""
    for node in nodes:
        yield node
        for body in bodies(node):
            yield from all_nodes(body.node)


def initializers(body: onnx.GraphProto) -> list[onnx.TensorProto]:
    """The dense and the sparse weights of a body."""
    return [*body.initializer, *(sparse.values for sparse in body.sparse_initializer)]


def defined_in(body: onnx.GraphProto, *, nested: bool = True) -> Iterator[str]:
    """The tensors that a body makes, with or without those of the bodies in it."""
    yield from (value.name for value in body.input)
    yield from (tensor.name for tensor in initializers(body))
    for node in body.node:
        yield from filter(None, node.output)
        for inner in bodies(node) if nested else ():
            yield from defined_in(inner)


def captured_names(node: onnx.NodeProto) -> tuple[str, ...]:
    """The outer tensors that a node's bodies read."""
    captured: dict[str, None] = {}
    for body in bodies(node):
        local = {"", *defined_in(body, nested=False)}
        read = [name for inner in body.node for name in (*inner.input, *captured_names(inner))]
        captured.update((name, None) for name in (*read, *(value.name for value in body.output)) if name not in local)
    return tuple(captured)
