"""Features of operators that broadcast their operands."""

from npufit.graph.features.registry import op_feature
from npufit.graph.operators import Op, Tensor

BROADCASTING = (
    *("Add", "Sub", "Mul", "Div", "Pow", "Mod", "Sum", "Mean", "Max", "Min", "PRelu", "Where"),
    *("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "And", "Or", "Xor"),
)
_AXIS_LETTERS = "WHCN"


def axis_letters(axes_from_end: list[int]) -> str:
    """Axes by their place from the end: W, H, C, and N for all before those."""
    found = {_AXIS_LETTERS[min(position, 3)] for position in axes_from_end}
    return "".join(letter for letter in reversed(_AXIS_LETTERS) if letter in found)


def _stretched(op: Op, tensor: Tensor) -> list[int]:
    sizes = (*reversed(tensor.shape), *(1,) * op.output.rank)
    return [position for position, size in enumerate(reversed(op.output.shape)) if sizes[position] != size]


def smallest_operand(op: Op) -> Tensor:
    return min(reversed(op.inputs), key=lambda tensor: tensor.size)


@op_feature(*BROADCASTING)
def same_shapes(op: Op) -> bool:
    """Whether all operands have the very same shape, rank included."""
    return len({tensor.shape for tensor in op.inputs}) == 1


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
    return axis_letters([position for tensor in op.inputs for position in _stretched(op, tensor)])


@op_feature(*BROADCASTING)
def small_operand_axes(op: Op) -> str:
    """The axes along which the smallest operand varies, as letters of NCHW; empty for a scalar."""
    return axis_letters([position for position, size in enumerate(reversed(smallest_operand(op).shape)) if size > 1])


@op_feature(*BROADCASTING)
def small_operand_elements(op: Op) -> int:
    """Number of values in the smallest operand."""
    return smallest_operand(op).size
