"""Features that decide how a runtime folds, fuses and lowers an operator."""

import math
import string

import numpy as np

from npufit.graph.features.registry import op_feature, tensor_feature
from npufit.graph.operators import Op, Tensor
from npufit.graph.quantization import integer_form
from npufit.graph.work import MOVES

_CONSTANT_TOLERANCE = 1e-3  # exporters write sqrt(2) with as few as four digits
_LONGEST_LOOK_BACK = 16


@op_feature()
def highest_rank(op: Op) -> int:
    """The highest rank among its data operands and results."""
    return max(tensor.rank for tensor in (*op.inputs, *op.outputs))


@tensor_feature
def moved_codes(tensor: Tensor) -> bool:
    """Whether it holds the codes of a Q node or a QOperator, as they are or after moves that know no scale."""
    graph, name = tensor.graph, tensor.name
    for _ in range(_LONGEST_LOOK_BACK):
        node = graph.producers.get(name)
        if node is None or node.op not in MOVES:
            return node is not None and (node.op == "QuantizeLinear" or integer_form(node) is not None)
        name = node.inputs[0]
    return False


@op_feature()
def float64_io(op: Op) -> bool:
    """Whether it reads a float64 model input or writes a float64 model output."""
    if not any(tensor.type.dtype == np.float64 for tensor in (*op.inputs, *op.outputs)):
        return False
    results = [*op.outputs, *(reader.output for reader in op.consumers if reader.type == "Identity")]
    ends = [*(one for one in op.inputs if one.is_graph_input), *(one for one in results if one.is_graph_output)]
    return any(tensor.type.dtype == np.float64 for tensor in ends)


@op_feature()
def beside_inner_float64(op: Op) -> bool:
    """Whether it shares a static float64 tensor with a standard operator of which `float64_io` does not hold."""

    def is_static_float64(tensor: Tensor) -> bool:
        return tensor.type.dtype == np.float64 and tensor.type.shape is not None

    before = (tensor.producer for tensor in filter(is_static_float64, op.inputs))
    after = (reader for tensor in filter(is_static_float64, op.outputs) for reader in tensor.consumers)
    return any(other and not other.node.domain and not float64_io(other) for other in (*before, *after))


@op_feature("Slice")
def open_slice(op: Op) -> bool:
    """Whether it is written as [0:] on every axis, with the largest int64 as the end: a no-op at any shape."""
    if not all(tensor.is_constant for tensor in op.parameter_inputs.values()):
        return False
    wanted = {"starts": 0, "ends": np.iinfo(np.int64).max, "steps": 1}
    return all(np.all(np.asarray(op.given.get(key, value), np.int64) == value) for key, value in wanted.items())


@op_feature("Cast", "Expand")
def keeps_type(op: Op) -> bool:
    """Whether its result has the shape and element type of its operand."""
    return op.inputs[0].dtype == op.output.dtype and (op.type == "Cast" or op.inputs[0].shape == op.output.shape)


@op_feature("Add", "Sub", "Mul", "Div")
def neutral_operand(op: Op) -> bool:
    """Whether it adds or subtracts a single constant 0, or multiplies or divides by a single constant 1."""
    candidates = op.inputs if op.type in ("Add", "Mul") else op.inputs[1:]
    neutral = 0 if op.type in ("Add", "Sub") else 1
    return len(op.variables) == 1 and any(
        tensor.is_constant
        and tensor.size == 1
        and tensor.rank <= op.variables[0].rank
        and tensor.value.item() == neutral
        for tensor in candidates
    )


@op_feature("Transpose")
def keeps_unit_axis(op: Op) -> bool:
    """Whether an axis of size 1 stays in its place, so that the same move works at a lower rank."""
    return any(axis == index and op.inputs[0].shape[axis] == 1 for index, axis in enumerate(op.attrs["perm"]))


@op_feature("Gather")
def splits_axis(op: Op) -> bool:
    """Whether constant indices take each element once, row by row or column by column, as a Reshape would."""
    indices, length = op.inputs[1], op.inputs[0].shape[op.attrs["axis"]]
    if not indices.is_constant or indices.size != length:
        return False
    return any(np.array_equal(indices.value.ravel(order), np.arange(length)) for order in ("C", "F"))


@op_feature("Einsum")
def plain_equation(op: Op) -> str:
    """The equation without spaces, and with its letters renamed a, b, c in order of appearance."""
    equation = op.attrs["equation"].replace(" ", "")
    letters = dict.fromkeys(filter(str.isalpha, equation))
    return str(equation.translate(dict(zip(map(ord, letters), string.ascii_letters))))


@op_feature("LSTM", "GRU", "RNN")
def activations(op: Op) -> str | None:
    """The gate functions that the node names, joined by commas and spelled as in the file."""
    return ",".join(op.given.get("activations", ())) or None


@op_feature("LSTM", "GRU", "RNN")
def stops_early(op: Op) -> bool:
    """Whether a constant sequence_lens is shorter than the input."""
    lengths = op.input(4)
    steps = op.inputs[0].shape[1 if op.attrs.get("layout") else 0]
    return lengths is not None and lengths.is_constant and bool(np.any(lengths.value < steps))


def _other_operand(op: Op | None, tensor: Tensor) -> Tensor | None:
    return next((one for one in op.inputs if one.root != tensor.root), None) if op else None


def _is_about(tensor: Tensor | None, number: float) -> bool:
    return tensor is not None and tensor.is_constant and np.allclose(tensor.value, number, rtol=_CONSTANT_TOLERANCE)


@op_feature("Erf")
def spells_gelu(op: Op) -> bool:
    """Whether the nodes around it compute x * (Erf(x / sqrt(2)) + 1) * 0.5, in any order of the factors."""
    scaling, addition = op.inputs[0].producer, op.only_consumer
    product = addition.only_consumer if addition else None
    if scaling is None or addition is None or product is None or not scaling.variables:
        return False
    x, half = scaling.variables[0], _other_operand(product, addition.output)
    if half is not None and half.root == x.root:
        half = _other_operand(product.only_consumer, product.output)
    elif half is not None and not half.is_constant:
        half = _other_operand(half.producer, x)
    return (
        _is_about(_other_operand(scaling, x), math.sqrt(2 if scaling.type == "Div" else 0.5))
        and _is_about(_other_operand(addition, op.output), 1)
        and _is_about(half, 0.5)
    )
