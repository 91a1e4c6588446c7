"""Features of convolutions and pools."""

from npufit.graph.features.registry import op_feature
from npufit.graph.features.tensor import is_prime
from npufit.graph.op_types import CONVOLUTIONS, WINDOWED
from npufit.graph.operators import Op


@op_feature(*WINDOWED)
def spatial_axes(op: Op) -> int:
    """1 for a 1-D window, 2 for a 2-D one."""
    return len(op.attrs["kernel_shape"])


@op_feature(*WINDOWED)
def equal_strides(op: Op) -> bool:
    """Whether the stride is the same on every axis."""
    return len(set(op.attrs["strides"])) == 1


@op_feature(*WINDOWED)
def kernel_equals_stride(op: Op) -> bool:
    """Whether the windows tile the input with no gap and no overlap."""
    return bool(op.attrs["kernel_shape"] == op.attrs["strides"])


@op_feature(*WINDOWED)
def covers_plane(op: Op) -> bool:
    """Whether one unpadded window takes in the whole input."""
    return op.attrs["kernel_shape"] == op.inputs[0].shape[2:] and not any(op.attrs["pads"])


@op_feature("MaxPool", "AveragePool", "LpPool")
def overhangs(op: Op) -> bool:
    """Whether ceil_mode makes a last window reach past the padded input."""
    attrs, count = op.attrs, len(op.attrs["kernel_shape"])
    return any(
        (op.output.shape[2 + axis] - 1) * attrs["strides"][axis]
        + (attrs["kernel_shape"][axis] - 1) * attrs["dilations"][axis]
        >= op.inputs[0].shape[2 + axis] + attrs["pads"][axis] + attrs["pads"][axis + count]
        for axis in range(count)
    )


@op_feature(*CONVOLUTIONS)
def depthwise(op: Op) -> bool:
    """Whether each output channel reads one input channel of its own. One channel in and out counts."""
    return bool(op.attrs["group"] == input_channels(op) == output_channels(op))


@op_feature(*CONVOLUTIONS, "Gemm", "MatMul")
def input_channels(op: Op) -> int:
    """Input channels, or the length of the summed axis of a matrix product."""
    if op.type in ("Gemm", "MatMul"):
        return op.inputs[0].shape[0 if op.attrs.get("transA") else -1]
    weight = op.inputs[1].shape
    return weight[0] if op.type == "ConvTranspose" else int(weight[1] * op.attrs["group"])


@op_feature(*CONVOLUTIONS)
def output_channels(op: Op) -> int:
    """Output channels."""
    weight = op.inputs[1].shape
    return int(weight[1] * op.attrs["group"]) if op.type == "ConvTranspose" else weight[0]


@op_feature(*CONVOLUTIONS, "Gemm", "MatMul")
def prime_input_channels(op: Op) -> bool:
    """Whether the number of input channels in one group is prime."""
    return is_prime(input_channels(op) // op.attrs.get("group", 1))


@op_feature(*WINDOWED)
def strides_divide_input(op: Op) -> bool:
    """Whether each side of the input is a multiple of its stride."""
    return all(size % stride == 0 for size, stride in zip(op.inputs[0].shape[2:], op.attrs["strides"]))


@op_feature("Conv")
def depthwise_like(op: Op) -> bool:
    """Whether each group has one output channel, and reads one input channel or as many as there are groups."""
    outputs, inputs_per_group = op.inputs[1].shape[:2]
    return outputs == op.attrs["group"] and inputs_per_group in (1, outputs)
