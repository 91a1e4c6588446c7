"""Features of convolutions and pools, of Pad, and of the two merged."""

import math

import numpy as np

from npufit.graph.features.registry import op_feature
from npufit.graph.op_types import BROADCASTING, CONVOLUTIONS, POOLS, WINDOWED
from npufit.graph.operators import Op
from npufit.graph.parameters import window_spans

_LONGEST_LOOK_BACK = 16
_FILTERS_READ = 16  # evenly spread; the filters of a bank are alike
_SMOOTH = 0.9  # a filter's correlation with itself shifted; that of learned weights across channels is near 0
_KEEPS_LAYOUT = (*BROADCASTING, "Relu", "LeakyRelu", "Clip", "Sigmoid", "Tanh", "HardSigmoid", "HardSwish", "Concat")


@op_feature(*WINDOWED)
def spatial_axes(op: Op) -> int:
    """1 for a 1-D window, 2 for a 2-D one."""
    return len(op.attrs["kernel_shape"])


@op_feature(*WINDOWED)
def equal_strides(op: Op) -> bool:
    """Whether the stride is the same on every axis."""
    return len(set(op.attrs["strides"])) == 1


@op_feature(*WINDOWED)
def odd_stride_factor(op: Op) -> int:
    """The largest odd factor of any of its strides: 25 for a stride of 50, and 1 for a power of two."""
    return max(int(stride // (stride & -stride)) for stride in op.attrs["strides"])


@op_feature(*WINDOWED)
def kernel_equals_stride(op: Op) -> bool:
    """Whether the windows tile the input with no gap and no overlap."""
    return bool(op.attrs["kernel_shape"] == op.attrs["strides"])


@op_feature(*WINDOWED)
def covers_plane(op: Op) -> bool:
    """Whether one unpadded window takes in the whole input."""
    return op.attrs["kernel_shape"] == op.inputs[0].shape[2:] and not any(op.attrs["pads"])


@op_feature(*WINDOWED)
def oversized_window_misses_input(op: Op) -> bool:
    """Whether the window is longer than the input on some axis, and yet some position of it leaves a value out."""
    sizes, spans = op.inputs[0].shape[2:], window_spans(op.attrs)
    axes = zip(sizes, spans, op.attrs["pads"], op.attrs["strides"], op.output.shape[2:])
    misses = any(span - before < size or (count - 1) * stride > before for size, span, before, stride, count in axes)
    return misses and any(span > size for span, size in zip(spans, sizes))


@op_feature(*POOLS)
def overhangs(op: Op) -> bool:
    """Whether ceil_mode makes a last window reach past the padded input."""
    pads, spans = op.attrs["pads"], window_spans(op.attrs)
    padded = [size + before + after for size, before, after in zip(op.inputs[0].shape[2:], pads, pads[len(spans) :])]
    last_starts = [(count - 1) * stride for count, stride in zip(op.output.shape[2:], op.attrs["strides"])]
    return any(start + span > size for start, span, size in zip(last_starts, spans, padded))


@op_feature("Conv", "Gemm", "MatMul")
def smooth_taps(op: Op) -> int:
    """The most non-zero taps in a constant filter that is smooth or periodic, as a wavelet is, read channels-last."""
    if not op.inputs[1].is_constant or not op.inputs[1].size or op.inputs[1].rank < 2:
        return 0
    weight = op.inputs[1].value
    if op.type != "Conv" and not op.attrs.get("transB"):  # a product's filters are its columns
        weight = np.swapaxes(weight, -1, -2).reshape(-1, weight.shape[-2])
    weight = weight[:: math.ceil(len(weight) / _FILTERS_READ)]
    taps = np.moveaxis(weight, 1, -1).reshape(len(weight), -1).astype(np.float64)
    curve = taps - taps.mean(axis=1, keepdims=True)
    # At every shift, so that folding a stride into the channels, which only interleaves the taps, hides nothing.
    overlaps = np.fft.irfft(np.abs(np.fft.rfft(curve, 2 * curve.shape[1])) ** 2)[:, : curve.shape[1]]
    is_smooth = overlaps[:, 1:].max(axis=1, initial=0) > _SMOOTH * overlaps[:, 0]
    return int(np.count_nonzero(taps[is_smooth & (np.ptp(taps, axis=1) > 0)], axis=1).max(initial=0))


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
    count = input_channels(op) // op.attrs.get("group", 1)
    return count > 1 and all(count % divisor for divisor in range(2, math.isqrt(count) + 1))


@op_feature(*WINDOWED)
def strides_divide_input(op: Op) -> bool:
    """Whether each side of the input is a multiple of its stride."""
    return all(size % stride == 0 for size, stride in zip(op.inputs[0].shape[2:], op.attrs["strides"]))


@op_feature("Conv")
def depthwise_like(op: Op) -> bool:
    """Whether each group has one output channel, and reads one input channel or as many as there are groups."""
    outputs, inputs_per_group = op.inputs[1].shape[:2]
    return outputs == op.attrs["group"] and inputs_per_group in (1, outputs)


@op_feature("Pad")
def follows_window(op: Op) -> bool:
    """Whether it reads a convolution or pool through element-wise operators alone, and so may run channels-last."""
    before = op.inputs[0].producer
    for _ in range(_LONGEST_LOOK_BACK):
        if before is None or before.type not in _KEEPS_LAYOUT or not before.variables:
            break
        before = before.variables[0].producer
    return before is not None and before.type in (*WINDOWED, "BatchNormalization", "InstanceNormalization", "Resize")


@op_feature(*WINDOWED)
def absorbs_pad(op: Op) -> bool:
    """Whether it is a Conv or AveragePool behind a zero Pad of the plane, which an optimiser merges into its pads."""
    source = op.inputs[0]
    pad = source.producer if op.type in ("Conv", "AveragePool") and not source.is_quantized else None
    if pad is None or pad.type != "Pad" or pad.only_consumer is None or pad.attrs["mode"] != "constant":
        return False
    if op.type == "AveragePool" and any(op.attrs["pads"]) and not op.attrs["count_include_pad"]:
        return False
    pads, rank = pad.attrs["pads"], source.rank
    return pad.attrs["value"] == 0 and min(pads) >= 0 and not any(pads[:2] + pads[rank : rank + 2])


@op_feature(*WINDOWED)
def merged_pads(op: Op) -> tuple[int, ...]:
    """Its pads, with those of a Pad that it absorbs."""
    pad, rank = op.inputs[0].producer, op.inputs[0].rank
    if pad is None or not absorbs_pad(op):
        return tuple(op.attrs["pads"])
    absorbed = pad.attrs["pads"][2:rank] + pad.attrs["pads"][rank + 2 :]
    return tuple(own + more for own, more in zip(op.attrs["pads"], absorbed))


@op_feature(*WINDOWED)
def start_pad(op: Op) -> int:
    """The largest of its merged pads at the beginning of an axis."""
    return int(max(merged_pads(op)[: len(op.attrs["kernel_shape"])]))


@op_feature(*WINDOWED)
def symmetric_pads(op: Op) -> bool:
    """Whether each axis is padded alike at both ends."""
    pads, count = op.attrs["pads"], len(op.attrs["kernel_shape"])
    return bool(pads[:count] == pads[count:])


@op_feature(*WINDOWED)
def first_row_is_padding(op: Op) -> bool:
    """Whether the first window along the outermost spatial axis holds nothing but padding."""
    return merged_pads(op)[0] >= window_spans(op.attrs)[0]


@op_feature(*POOLS)
def drops_last_window(op: Op) -> bool:
    """Whether ceil_mode would begin a last window past the input, which ONNX leaves out."""
    pads, count = op.attrs["pads"], len(op.attrs["kernel_shape"])
    axes = zip(op.inputs[0].shape[2:], pads, pads[count:], window_spans(op.attrs), op.attrs["strides"])
    return bool(op.attrs["ceil_mode"]) and any(
        math.ceil((size + before + after - span) / stride) * stride >= size + before
        for size, before, after, span, stride in axes
    )


@op_feature(*WINDOWED, "Pad")
def height_pad(op: Op) -> int:
    """The larger of the two pads on axis -2."""
    pads = op.attrs["pads"]
    return int(max(pads[len(pads) // 2 - 2], pads[-2])) if len(pads) > 2 else 0


@op_feature("Pad")
def last_axis_pad(op: Op) -> int:
    """The larger of the two pads on the last axis."""
    return width_pad(op)


@op_feature(*WINDOWED)
def width_pad(op: Op) -> int:
    """The larger of the left and right pad."""
    pads = op.attrs["pads"]
    return int(max(pads[len(pads) // 2 - 1], pads[-1]))


@op_feature(*WINDOWED)
def left_pad(op: Op) -> int:
    """Its merged pad at the beginning of the last axis."""
    pads = merged_pads(op)
    return int(pads[len(pads) // 2 - 1])


@op_feature(*WINDOWED)
def pad_exceeds_width(op: Op) -> bool:
    """Whether the left or right pad is wider than the input."""
    return width_pad(op) > 0 and width_pad(op) > op.inputs[0].shape[-1]


@op_feature(*WINDOWED)
def end_pad_is_smaller(op: Op) -> bool:
    """Whether some axis is padded less at its end than at its beginning."""
    pads = op.attrs["pads"]
    return any(end < begin for begin, end in zip(pads, pads[len(pads) // 2 :]))
