"""Convolutions, pools and resizing, which ONNX defines with the channels first."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from npufit.graph.constants import run_node
from npufit.graph.node import Array, Node
from npufit.graph.tflite.layout import channels_first
from npufit.graph.tflite.operators.activations import activated
from npufit.graph.tflite.operators.products import bias_for
from npufit.graph.tflite.table import Call, LayoutNeed, converts, require
from npufit.graph.tflite.writing import LONGEST_AXIS, Value, Writer, constant

NCHW = channels_first(4)
_SAME = 0


def _per_axis(op: Call, pattern: str, rank: int) -> list[int]:
    values = [op.option(pattern.format(axis), 1) for axis in "DHW"[5 - rank :]]
    if min(values) < 1:
        raise ValueError("a stride, a dilation or a size is below 1")
    return values


def _pads(op: Call, sizes: Sequence[int], spans: Sequence[int], strides: Sequence[int]) -> list[int]:
    """SAME puts the odd one at the end."""
    totals = [
        max((-(-size // stride) - 1) * stride + span - size, 0) if op.option("padding") == _SAME else 0
        for size, span, stride in zip(sizes, spans, strides, strict=True)
    ]
    return [total // 2 for total in totals] + [total - total // 2 for total in totals]


@converts("CONV_2D", "DEPTHWISE_CONV_2D", "CONV_3D", layout=LayoutNeed.CHANNELS_FIRST)
def convolution(op: Call, w: Writer) -> Value:
    weight_order = {"CONV_2D": NCHW, "DEPTHWISE_CONV_2D": (3, 0, 1, 2), "CONV_3D": (4, 3, 0, 1, 2)}[op.type]
    x, weight = w.laid_out(op[0], channels_first(len(weight_order))), w.laid_out(op[1], weight_order)
    _, depth, *kernel = (weight.shape[axis] for axis in weight_order)
    strides, dilations = _per_axis(op, "stride{}", x.rank), _per_axis(op, "dilation{}Factor", x.rank)
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations)]
    pads, group = _pads(op, x.shape[1:-1], spans, strides), x.shape[-1] // depth
    bias = bias_for(op.optional(2), x, weight)
    window: dict[str, Any] = {"kernel_shape": kernel, "strides": strides, "dilations": dilations, "pads": pads}
    return activated(op, w, w.node("Conv", x, weight, *filter(None, [bias]), group=group, **window))


@converts("TRANSPOSE_CONV", layout=LayoutNeed.CHANNELS_FIRST)
def transposed_convolution(op: Call, w: Writer) -> Value:
    x, weight = w.laid_out(op[2], NCHW), w.laid_out(op[1], (3, 0, 1, 2))
    sizes, kernel, strides = w.ints(op[0])[1:3], weight.shape[1:3], _per_axis(op, "stride{}", 4)
    begins = _pads(op, sizes, kernel, strides)[:2]
    full = [(size - 1) * stride + span for size, stride, span in zip(x.shape[1:3], strides, kernel)]
    ends = [whole - begin - size for whole, begin, size in zip(full, begins, sizes)]
    extra = [max(-end, 0) for end in ends]
    require(all(more < stride for more, stride in zip(extra, strides)), "its output is larger than its input reaches")
    bias = bias_for(op.optional(3), x, weight)
    settings: dict[str, Any] = {"output_padding": extra} if any(extra) else {}
    settings |= {"kernel_shape": kernel, "strides": strides, "pads": [*begins, *(max(end, 0) for end in ends)]}
    return activated(op, w, w.node("ConvTranspose", x, weight, *filter(None, [bias]), **settings))


@converts("MAX_POOL_2D", "AVERAGE_POOL_2D", "L2_POOL_2D", layout=LayoutNeed.CHANNELS_FIRST)
def pool(op: Call, w: Writer) -> Value:
    x = w.laid_out(op[0], NCHW)
    kernel, strides = [op.option("filterHeight"), op.option("filterWidth")], _per_axis(op, "stride{}", 4)
    window: dict[str, Any] = {"kernel_shape": kernel, "strides": strides}
    window["pads"] = _pads(op, x.shape[1:3], kernel, strides)
    if op.type == "L2_POOL_2D":
        return activated(op, w, w.node("Sqrt", w.node("AveragePool", w.node("Mul", x, x), **window)))
    return activated(op, w, w.node("MaxPool" if op.type == "MAX_POOL_2D" else "AveragePool", x, **window))


@converts("LOCAL_RESPONSE_NORMALIZATION", layout=LayoutNeed.CHANNELS_FIRST)
def local_response_normalization(op: Call, w: Writer) -> Value:
    size = 2 * op.option("radius") + 1
    alpha, beta, bias = (float(op.option(name)) for name in ("alpha", "beta", "bias"))
    return w.node("LRN", w.laid_out(op[0], NCHW), size=size, alpha=alpha * size, beta=beta, bias=bias)


@converts("DEPTH_TO_SPACE", "SPACE_TO_DEPTH", layout=LayoutNeed.CHANNELS_FIRST)
def depth_and_space(op: Call, w: Writer) -> Value:
    kind = "DepthToSpace" if op.type == "DEPTH_TO_SPACE" else "SpaceToDepth"
    return w.node(kind, w.laid_out(op[0], NCHW), blocksize=op.option("blockSize"))


@converts("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", layout=LayoutNeed.CHANNELS_FIRST)
def resize(op: Call, w: Writer) -> Value:
    x, sizes = w.laid_out(op[0], NCHW), w.ints(op[1])
    batch, *before, channels = x.shape
    if len(sizes) != 2 or not all(0 < size <= LONGEST_AXIS for size in (*sizes, *before)):
        raise ValueError(f"it resizes {before} to {sizes}")
    corners, centres = op.option("alignCorners"), op.option("halfPixelCenters")
    grid = "align_corners" if corners else "half_pixel" if centres else "asymmetric"
    is_multiple = not any(new % old for old, new in zip(before, sizes))
    settings: dict[str, Any] = {"mode": "linear", "coordinate_transformation_mode": grid}
    if op.type == "RESIZE_BILINEAR":
        require(not (corners and centres), "it aligns both the corners and the centres")
    else:
        picks = [_nearest(old, new, corners, centres) for old, new in zip(before, sizes)]
        repeats = is_multiple and all(np.array_equal(p, np.arange(p.size) * n // p.size) for p, n in zip(picks, before))
        grid = "asymmetric" if repeats else grid
        rounding = "floor" if grid == "asymmetric" else "round_prefer_ceil"
        settings = {"mode": "nearest", "coordinate_transformation_mode": grid, "nearest_mode": rounding}
        if not repeats and not all(_resize_picks(pick, old, settings, w) for pick, old in zip(picks, before)):
            return w.move("Gather", w.move("Gather", x, constant(picks[0]), axis=2), constant(picks[1]), axis=3)
    if is_multiple:
        scales = constant([1, 1, *(new // old for old, new in zip(before, sizes))], np.float32)
        return w.node("Resize", x, None, scales, **settings)
    return w.node("Resize", x, None, None, constant([batch, channels, *sizes]), **settings)


def _nearest(old: int, new: int, corners: bool, centres: bool) -> Array:
    """The source of each position, in LiteRT's float32 arithmetic."""
    scale = np.float32(old - 1) / np.float32(new - 1) if corners and new > 1 else np.float32(old) / np.float32(new)
    places = (np.arange(new, dtype=np.float32) + np.float32(0.5 * centres)) * scale
    return np.minimum(np.floor(places.astype(np.float64) + 0.5 * corners), old - 1).astype(np.int64)


def _resize_picks(picks: Array, old: int, settings: dict[str, Any], w: Writer) -> bool:
    """Whether ONNX's Resize takes the same sources. It divides where LiteRT multiplies, so ties can fall otherwise."""
    node = Node.make("", "Resize", ["x", "", "", "sizes"], ["y"], settings)
    arguments = [np.arange(old, dtype=np.float32), None, None, np.array([picks.size])]
    return np.array_equal(run_node(node, arguments, {"": w.graph.opset})[0], picks)
