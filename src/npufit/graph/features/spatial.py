"""Features of convolutions, pools and Resize."""

import math

from npufit.graph.features.registry import op_feature
from npufit.graph.features.tensor import is_prime
from npufit.graph.operators import Op
from npufit.graph.parameters import WINDOWED

CONVOLUTIONS = ("Conv", "FusedConv", "ConvTranspose")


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


@op_feature("Resize")
def plane_only(op: Op) -> bool:
    """Whether only the last two axes change."""
    return all(scale == 1 for scale in op.attrs["scales"][:-2])


@op_feature("Resize")
def ratios(op: Op) -> tuple[float, ...]:
    """The ratios of the last two axes."""
    return tuple(op.attrs["scales"][-2:])


@op_feature("Resize")
def equal_ratios(op: Op) -> bool:
    """Whether the last two axes change by the same ratio."""
    return len(set(ratios(op))) == 1


@op_feature("Resize")
def power_of_two_ratios(op: Op) -> bool:
    """Whether the ratios of the last two axes are 1, 2, 4 and so on."""
    return all(ratio >= 1 and math.log2(ratio).is_integer() for ratio in ratios(op))


@op_feature("Resize")
def whole_ratios(op: Op) -> bool:
    """Whether every axis grows by a whole factor or stays."""
    return all(scale.is_integer() for scale in op.attrs["scales"])
