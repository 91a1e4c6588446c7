"""Features of element-wise operators, matrix products and recurrent layers."""

import math
import string

import numpy as np

from npufit.graph.features.registry import op_feature
from npufit.graph.op_types import BROADCASTING, RECURRENT
from npufit.graph.operators import Op, Tensor

_AXIS_LETTERS = "WHCN"
_CONSTANT_TOLERANCE = 1e-3  # exporters write sqrt(2) with as few as four digits


def _axis_letters(axes_from_end: list[int]) -> str:
    """Axes by their place from the end: W, H, C, and N for all before those."""
    found = {_AXIS_LETTERS[min(position, 3)] for position in axes_from_end}
    return "".join(letter for letter in reversed(_AXIS_LETTERS) if letter in found)


def _stretched(op: Op, tensor: Tensor) -> list[int]:
    sizes = (*reversed(tensor.shape), *(1,) * op.output.rank)
    return [position for position, size in enumerate(reversed(op.output.shape)) if sizes[position] != size]


def _smallest_operand(op: Op) -> Tensor:
    return min(reversed(op.inputs), key=lambda tensor: tensor.size)


@op_feature(*BROADCASTING)
def same_shapes(op: Op) -> bool:
    """Whether all operands have the very same shape, rank included."""
    return len({tensor.shape for tensor in op.inputs}) == 1


@op_feature("HardSigmoid")
def reaches_one_at(op: Op) -> float:
    """The size of input from which the result is 1: 2.5 with ONNX's defaults, and 3 with PyTorch's."""
    alpha, rest = abs(op.attrs["alpha"]), max(1 - op.attrs["beta"], 0)
    return round(float(rest / alpha), 3) if alpha else math.inf if rest else 0.0


@op_feature(*BROADCASTING)
def broadcast_operands(op: Op) -> int:
    """Number of operands that are smaller than the result."""
    return sum(tensor.size != op.output.size for tensor in op.inputs)


@op_feature(*BROADCASTING)
def broadcast_input(op: Op) -> int | None:
    """Position of the first operand that is smaller than the result."""
    return next((index for index, tensor in enumerate(op.inputs) if tensor.size != op.output.size), None)


@op_feature(*BROADCASTING)
def broadcast_axes(op: Op) -> str:
    """The axes along which some operand is repeated, as letters of NCHW counted from the end; empty for none."""
    return _axis_letters([position for tensor in op.inputs for position in _stretched(op, tensor)])


@op_feature(*BROADCASTING)
def small_operand_axes(op: Op) -> str:
    """The axes along which the smallest operand varies, as letters of NCHW; empty for a scalar."""
    return _axis_letters([position for position, size in enumerate(reversed(_smallest_operand(op).shape)) if size > 1])


@op_feature(*BROADCASTING)
def small_operand_elements(op: Op) -> int:
    """Number of values in the smallest operand."""
    return _smallest_operand(op).size


@op_feature(*BROADCASTING)
def small_operand_is_constant(op: Op) -> bool:
    """Whether the smallest operand is a constant."""
    return any(tensor.is_constant and tensor.size == _smallest_operand(op).size for tensor in op.inputs)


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


@op_feature("Gemm")
def row_bias(op: Op) -> bool | None:
    """Whether the bias holds one value for each output column, as [N] or [1, N]."""
    bias, columns = op.input(2), op.output.shape[-1]
    return None if bias is None else bias.shape in ((columns,), (1, columns))


@op_feature("MatMul")
def stack_broadcast_axes(op: Op) -> str:
    """The axes before the matrices along which an operand is repeated: C, N, both or empty."""
    count = max(tensor.rank for tensor in op.inputs)
    left, right = ((*reversed(tensor.shape), *(1,) * count) for tensor in op.inputs)
    return _axis_letters([position for position in range(2, count) if left[position] != right[position]])


@op_feature("Einsum")
def plain_equation(op: Op) -> str:
    """The equation without spaces, and with its letters renamed a, b, c in order of appearance."""
    equation = op.attrs["equation"].replace(" ", "")
    letters = dict.fromkeys(filter(str.isalpha, equation))
    return str(equation.translate(dict(zip(map(ord, letters), string.ascii_letters))))


@op_feature(*RECURRENT)
def activations(op: Op) -> str | None:
    """The gate functions that the node names, joined by commas and spelled as in the file."""
    return ",".join(op.given.get("activations", ())) or None


@op_feature(*RECURRENT)
def stops_early(op: Op) -> bool:
    """Whether a constant sequence_lens is shorter than the input."""
    lengths = op.input(4)
    steps = op.inputs[0].shape[1 if op.attrs.get("layout") else 0]
    return lengths is not None and lengths.is_constant and bool(np.any(lengths.value < steps))
