"""Features of matrix products and recurrent layers."""

import string

import numpy as np

from npufit.graph.features.elementwise import axis_letters
from npufit.graph.features.registry import op_feature
from npufit.graph.operators import Op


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
    return axis_letters([position for position in range(2, count) if left[position] != right[position]])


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
