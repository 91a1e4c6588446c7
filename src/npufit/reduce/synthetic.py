"""Made-up values in the place of trained weights and recorded data, and a list of what is still the user's."""

import math
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import onnx
from onnx import numpy_helper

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
    arrays |= {name: Weight(tensor).array for node in graph.nodes for name, tensor in _embedded(node.proto)}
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
        return np.asarray(generator.integers(int(finite.min()), int(finite.max()), array.shape, endpoint=True)).astype(
            array.dtype
        )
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
    if secret == "weight" and array.size and (array == array.flat[0]).all() and _is_textbook(array.flat[0]):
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


def _embedded(node: onnx.NodeProto) -> Iterator[tuple[str, onnx.TensorProto]]:
    """The tensors inside a node: a Constant's value, and the weights of an If or Loop body."""
    graphs = inner_graphs(node)
    for body in graphs:
        yield from ((tensor.name, tensor) for tensor in body.initializer)
    for one in (node, *(inner for body in graphs for inner in body.node)):
        yield from ((one.output[0], attribute.t) for attribute in one.attribute if attribute.HasField("t"))


def _with_embedded(node: Node, values: dict[str, Array]) -> Node:
    if not any(name in values for name, _ in _embedded(node.proto)):
        return node
    proto = node.to_proto()
    for name, tensor in _embedded(proto):
        # Two branches may each have a tensor of this name.
        if name in values:
            fitted = np.resize(values[name], tuple(tensor.dims)).astype(Weight(tensor).array.dtype)
            tensor.CopyFrom(numpy_helper.from_array(fitted, tensor.name))
    return replace(node, proto=proto)
