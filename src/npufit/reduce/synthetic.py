"""Made-up values in the place of trained weights and recorded data, and a list of what is still the user's."""

import math
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

from npufit.graph import Array, Graph, Node, Weight
from npufit.graph.constants import QUANTIZE_OPS
from npufit.graph.parameters import input_parameters
from npufit.graph.quantization import integer_form
from npufit.reduce.candidate import Candidate
from npufit.reduce.naming import inner_graphs

Role = Literal["weight", "data", "scale", "setting", "number"]
SECRET_ROLES = ("weight", "data")
_GELU_CUBIC = 0.044715
_LARGEST_TRAINED = 1e6  # above this a number is a mask or a limit
_LONGEST_SHAPE = 16  # an integer vector up to this length is taken for a shape or a list of axes
_PLAIN_TYPES: dict[int, type] = {
    **dict.fromkeys((AttributeProto.FLOAT, AttributeProto.FLOATS), np.float32),
    **dict.fromkeys((AttributeProto.INT, AttributeProto.INTS), np.int64),
    **dict.fromkeys((AttributeProto.STRING, AttributeProto.STRINGS), object),
}
Holder = onnx.TensorProto | AttributeProto


@dataclass(frozen=True)
class Stored:
    """A tensor whose values are in the bundle."""

    name: str
    role: Role
    array: Array


def originals(candidate: Candidate) -> list[Stored]:
    """All that still hold the user's values: the inputs, then the constants from the smallest up."""
    graph = candidate.graph
    roles = _roles(graph)
    inputs = [Stored(name, _role(roles.get(name), array, "data"), array) for name, array in candidate.feeds.items()]
    arrays = {name: weight.array for name, weight in graph.weights.items() if graph.is_used(name)}
    embedded = [(name, _array_of(holder)) for node in graph.nodes for name, holder in _embedded(node.proto)]
    # Of several under one name the largest stands for all, since it is the likeliest to be trained.
    arrays |= dict(sorted(embedded, key=lambda item: item[1].size))
    constants = [Stored(name, _role(roles.get(name), array, "weight"), array) for name, array in arrays.items()]
    constants.sort(key=lambda stored: stored.array.size)
    return [stored for stored in (*inputs, *constants) if stored.name not in candidate.synthetic and stored.array.size]


def secrets(candidate: Candidate) -> list[Stored]:
    return [stored for stored in originals(candidate) if stored.role in SECRET_ROLES]


def with_synthetic(candidate: Candidate, tensors: Iterable[Stored]) -> Candidate | None:
    return with_values(candidate, {stored.name: _like(stored) for stored in tensors})


def with_values(candidate: Candidate, values: dict[str, Array]) -> Candidate | None:
    """`values` are made up, for inputs and constants by name."""
    if not values:
        return candidate
    graph = candidate.graph
    return candidate.changed(
        {name: values.get(name, array) for name, array in candidate.feeds.items()},
        made_up=frozenset(values),
        weights={name: Weight(values[name]) if name in values else weight for name, weight in graph.weights.items()},
        nodes=[_with_embedded(node, values) for node in graph.nodes],
    )


def _like(stored: Stored) -> Array:
    """Of the original only the sign and the order of magnitude are kept, so that later layers stay in range."""
    array, generator = stored.array, np.random.default_rng(zlib.crc32(stored.name.encode()))
    if array.dtype.kind == "b":
        return np.asarray(generator.random(array.shape) < 0.5)
    if array.dtype.kind == "O":
        return np.array([f"text{index}" for index in range(array.size)], object).reshape(array.shape)
    finite = array[np.isfinite(array)].astype(np.float64)
    if not finite.size:
        finite = np.zeros(1)
    if "int" in array.dtype.name:  # codes and indices: the range that is known to be valid
        codes = generator.integers(int(finite.min()), int(finite.max()), array.shape, endpoint=True)
        return np.asarray(codes).astype(array.dtype)
    spread = _power_of_two(float(finite.std() or np.abs(finite).max()))
    centre = round(float(finite.mean()) / spread) * spread
    values = centre + spread * generator.standard_normal(array.shape)
    if finite.min() >= 0:  # a variance, or what a Sqrt or a Log reads
        values = np.abs(values)
    return np.asarray(values).astype(array.dtype)


def _power_of_two(value: float) -> float:
    return float(2.0 ** round(math.log2(value))) if value else 1.0


def _role(by_use: Role | None, array: Array, secret: Role) -> Role:
    if by_use in ("scale", "setting"):
        return by_use
    is_one_number = array.size and array.dtype.kind in "biuf" and (array == array.flat[0]).all()
    if secret == "weight" and is_one_number and _is_textbook(array.flat[0]):
        return "number"  # the 0.5 of a formula, or a block of zeros: fusions depend on them
    is_wide_integer = array.dtype.kind in "iu" and array.dtype.itemsize >= 4
    if is_wide_integer and by_use is None and array.ndim <= 1 and array.size <= _LONGEST_SHAPE:
        return "setting"
    return secret


def _is_textbook(value: object) -> bool:
    """Whether a person wrote this number, as opposed to training: it is round, or its inverse or its square is."""
    if not isinstance(value, np.floating) or not 0 < abs(value) < _LARGEST_TRAINED:
        return True
    size, precision = abs(float(value)), 4 * float(np.finfo(np.float32 if value.itemsize > 2 else np.float16).eps)
    forms = (size, 1 / size, size**2, size**-2, size**2 * math.pi, size / _GELU_CUBIC)
    return any(math.isclose(form, float(f"{form:.3g}"), rel_tol=precision) for form in forms)


def _roles(graph: Graph) -> dict[str, Role]:
    """What their readers make of some tensors."""
    roles: dict[str, Role] = {}
    inner = [
        Node(proto.name, proto.op_type, tuple(proto.input), tuple(proto.output), proto.domain, proto, proto.name)
        for node in graph.nodes
        for body in inner_graphs(node.proto)
        for proto in body.node
    ]
    for node in (*graph.nodes, *inner):
        if node.op in QUANTIZE_OPS:
            roles |= dict.fromkeys(node.inputs[1:], "scale")
            roles.setdefault(node.inputs[0], "weight")
        elif form := integer_form(node):
            for index, name in enumerate(node.inputs):
                roles[name] = "weight" if index in (*form.operands, form.bias) else "scale"
        else:
            positions = input_parameters(node, graph.opset)
            roles |= {name: "setting" for index, name in enumerate(node.inputs) if index in positions}
    return roles


def _embedded(node: onnx.NodeProto) -> Iterator[tuple[str, Holder]]:
    """The values inside a node: in its attributes, and in its If or Loop bodies. Several may share a name."""
    graphs = inner_graphs(node)
    for body in graphs:
        tensors = (*body.initializer, *(sparse.values for sparse in body.sparse_initializer))
        yield from ((tensor.name, tensor) for tensor in tensors)
    for one in (node, *(inner for body in graphs for inner in body.node)):
        name = next(filter(None, one.output), one.name)
        yield from ((name, holder) for attribute in one.attribute for holder in _holders(one, attribute))


def _holders(node: onnx.NodeProto, attribute: AttributeProto) -> Sequence[Holder]:
    if attribute.HasField("t"):
        return [attribute.t]
    if attribute.HasField("sparse_tensor"):
        return [attribute.sparse_tensor.values]
    # Outside the standard domain a list of floats can be trained, as in ai.onnx.ml's regressors and trees.
    if (node.op_type == "Constant" and attribute.type in _PLAIN_TYPES) or (node.domain and attribute.floats):
        return [attribute]
    return attribute.tensors


def _array_of(holder: Holder) -> Array:
    if isinstance(holder, AttributeProto):
        return np.array(helper.get_attribute_value(holder), _PLAIN_TYPES[holder.type])
    return Weight(holder).array


def _with_embedded(node: Node, values: dict[str, Array]) -> Node:
    if not any(name in values for name, _ in _embedded(node.proto)):
        return node
    proto = node.to_proto()
    for name, holder in _embedded(proto):
        if name not in values or not (old := _array_of(holder)).size:
            continue
        fitted = np.resize(values[name], old.shape).astype(old.dtype)
        if isinstance(holder, AttributeProto):
            holder.CopyFrom(helper.make_attribute(holder.name, fitted.tolist()))
        else:
            holder.CopyFrom(numpy_helper.from_array(fitted, holder.name))
    return replace(node, proto=proto)
