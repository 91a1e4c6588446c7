"""Finer features of windows, axes and matrix products, which importers put limits on."""

import numpy as np

from npufit.graph.features.elementwise import BROADCASTING, axis_letters, smallest_operand
from npufit.graph.features.layout import WITH_AXES, axes_from_end
from npufit.graph.features.registry import op_feature, tensor_feature
from npufit.graph.operators import Op, Tensor
from npufit.graph.parameters import WINDOWED


@op_feature(*WINDOWED)
def strides_divide_input(op: Op) -> bool:
    """Whether each side of the input is a multiple of its stride."""
    return all(size % stride == 0 for size, stride in zip(op.inputs[0].shape[2:], op.attrs["strides"]))


@op_feature(*WINDOWED)
def width_pad(op: Op) -> int:
    """The larger of the left and right pad."""
    pads = op.attrs["pads"]
    return int(max(pads[len(pads) // 2 - 1], pads[-1]))


@op_feature(*WINDOWED)
def pad_exceeds_width(op: Op) -> bool:
    """Whether the left or right pad is wider than the input."""
    return width_pad(op) > 0 and width_pad(op) > op.inputs[0].shape[-1]


@op_feature(*WINDOWED)
def end_pad_is_smaller(op: Op) -> bool:
    """Whether some axis is padded less at its end than at its beginning."""
    pads = op.attrs["pads"]
    return any(end < begin for begin, end in zip(pads, pads[len(pads) // 2 :]))


@op_feature("Conv")
def depthwise_like(op: Op) -> bool:
    """Whether each group has one output channel, and reads one input channel or as many as there are groups."""
    outputs, inputs_per_group = op.inputs[1].shape[:2]
    return outputs == op.attrs["group"] and inputs_per_group in (1, outputs)


@op_feature("ScatterND")
def update_rank(op: Op) -> int:
    """Number of axes in one update: 0 for single elements, 1 for whole lines."""
    return op.inputs[0].rank - op.inputs[1].shape[-1]


@op_feature(*WITH_AXES)
def first_axis_from_end(op: Op) -> int | None:
    """The outermost axis that it works on, as a negative number."""
    return min(axes_from_end(op), default=None)


@op_feature(*WITH_AXES)
def long_axis_count(op: Op) -> int:
    """Number of axes that it works on and that are longer than 1."""
    return sum(op.inputs[0].shape[axis] > 1 for axis in axes_from_end(op))


@op_feature("Transpose")
def last_axis_goes_to(op: Op) -> int:
    """Where the last axis ends up, as a negative number."""
    perm = op.attrs["perm"]
    return int(perm.index(len(perm) - 1)) - len(perm) if perm else -1


@op_feature("Transpose")
def undoes_producer(op: Op) -> bool:
    """Whether it is the only reader of a Transpose, and restores the order from before that one."""
    before = op.inputs[0].producer
    if before is None or before.type != "Transpose" or before.only_consumer is None:
        return False
    return all(before.attrs["perm"][axis] == index for index, axis in enumerate(op.attrs["perm"]))


@op_feature("MaxPool", "AveragePool", "Resize", "Div", "Transpose")
def no_op(op: Op) -> bool:
    """Whether its result is always its first operand."""
    if op.inputs[0].shape != op.output.shape:
        return False
    if op.type == "Div":
        return op.inputs[1].is_constant and bool(np.all(op.inputs[1].value == 1))
    if op.type == "Transpose":
        return list(op.attrs["perm"]) == sorted(op.attrs["perm"])
    if op.type == "Resize":
        return set(op.attrs["scales"]) == {1} and op.attrs["coordinate_transformation_mode"] != "tf_crop_and_resize"
    return {*op.attrs["kernel_shape"], *op.attrs["strides"]} == {1}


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


@op_feature(*BROADCASTING)
def small_operand_is_constant(op: Op) -> bool:
    """Whether the smallest operand is a constant."""
    return any(tensor.is_constant and tensor.size == smallest_operand(op).size for tensor in op.inputs)


@tensor_feature
def empty(tensor: Tensor) -> bool:
    """Whether one of its dimensions is known to be 0."""
    return 0 in (tensor.type.dims or ())


@tensor_feature
def counts_up(tensor: Tensor) -> bool:
    """Whether it is a constant run of consecutive numbers, such as 3, 4, 5."""
    return tensor.is_constant and bool(np.all(np.diff(tensor.value.reshape(-1)) == 1))
