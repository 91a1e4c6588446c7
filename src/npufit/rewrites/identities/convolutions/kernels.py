"""Conv with another kernel, stride or dilation, and ConvTranspose as a Conv.

Each result still comes from one sum, so a quantised model gives the same integer values.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from npufit.graph import Array, Op, Tensor
from npufit.graph.parameters import window_spans
from npufit.rewrites.builder import Builder
from npufit.rewrites.identities.shared.axes import image_view, join, pad, take, with_length
from npufit.rewrites.identities.shared.permuting import permute
from npufit.rewrites.identities.shared.windows import Window, placed, slide, windows_of
from npufit.rewrites.registry import Grade, found, require, rewrite

_MAX_KERNEL = 15
_MAX_TAPS = 128
_POINTWISE = ("Relu", "Clip", "LeakyRelu", "Sigmoid", "Tanh", "HardSigmoid", "HardSwish", "BatchNormalization")


@rewrite("Conv", grade=Grade.ROUNDING)
def conv_kernel_to_odd_square(op: Op, g: Builder) -> Tensor:
    """An even or oblong kernel = an odd square one of at least 3x3, filled up with zeros"""
    windows, weight = windows_of(op), op.inputs[1].value
    side = max(3, *weight.shape[2:]) | 1
    require(side <= _MAX_KERNEL, "its kernel is too large")
    # Where there is one window the stride means nothing, so it can be the other axis's.
    stride = max((window.stride for window in windows if window.count > 1), default=1)
    squared, margins = [], [(0, 0), (0, 0)]
    for window in windows:
        dilation = window.dilation if window.kernel > 1 else 1
        before = min(max(side // 2 + window.first // dilation, 0), side - window.kernel)
        margins.append((before, side - window.kernel - before))
        step = window.stride if window.count > 1 else stride
        squared.append(
            replace(window, kernel=side, stride=step, dilation=dilation, first=window.first - before * dilation)
        )
    require(squared != windows, "it is in that form already")
    return slide(g, op, op.inputs[0], squared, np.pad(weight, margins))


@rewrite("Conv", grade=Grade.ROUNDING)
def conv_crop_kernel(op: Op, g: Builder) -> Tensor:
    """A kernel larger than its input = the same without the outer taps, which only ever see padding"""
    windows, weight, cropped = windows_of(op), op.inputs[1].value, []
    for window in windows:
        used = np.flatnonzero(window.inside.any(0))
        require(used.size, "it sees only padding")
        start, end = int(used[0]), int(used[-1]) + 1
        weight = weight.take(range(start, end), window.axis)
        cropped.append(replace(window, kernel=end - start, first=window.first + start * window.dilation))
    require(cropped != windows, "every tap of its kernel meets the input")
    return slide(g, op, op.inputs[0], cropped, weight)


@rewrite("Conv", "ConvTranspose", grade=Grade.ROUNDING)
def conv_dilation_to_kernel(op: Op, g: Builder) -> Tensor:
    """A dilated kernel = a larger one with zeros between the taps"""
    require(max(op.attrs["dilations"]) > 1, "it has no dilation")
    weight = _undilated(op)
    require(max(weight.shape[2:]) <= _MAX_KERNEL or op.output.rank == 3, "its kernel would be too large")
    ones = (1,) * (weight.ndim - 2)
    return g.like(op, op.inputs[0], weight, op.input(2), kernel_shape=weight.shape[2:], dilations=ones)


def _undilated(op: Op) -> Array:
    weight, dilations = op.inputs[1].value, op.attrs["dilations"]
    spread = np.zeros((*weight.shape[:2], *window_spans(op.attrs)), weight.dtype)
    spread[tuple(slice(None, None, step) for step in (1, 1, *dilations))] = weight
    return spread


@rewrite("Conv", grade=Grade.ROUNDING)
def conv_to_pointwise(op: Op, g: Builder) -> Tensor:
    """Conv = a shifted Slice for each tap, joined along the channels, then a 1x1 Conv"""
    require(max(*op.attrs["kernel_shape"], *op.attrs["strides"]) > 1, "it is a 1x1 Conv already")
    return _with_folded_taps(op, g, lambda window: np.arange(window.kernel)[:, None], is_strided=True)


@rewrite("Conv", grade=Grade.ROUNDING)
def conv_kernel_to_tiles(op: Op, g: Builder) -> Tensor:
    """A large kernel = its 3x3 tiles, each over a shifted Slice of its own, joined along the channels for one Conv"""
    require(max(op.attrs["kernel_shape"]) > 3, "its kernel is at most 3x3")

    def tiles(window: Window) -> Array:
        side = 3 if window.kernel > 1 else 1
        return np.arange(math.ceil(window.kernel / side) * side).reshape(-1, side)

    return _with_folded_taps(op, g, tiles, is_strided=False)


@rewrite("Conv", grade=Grade.ROUNDING)
def conv_stride_to_channels(op: Op, g: Builder) -> Tensor:
    """A Conv with stride k = the k phases of its input, joined along the channels, then a smaller Conv at stride 1"""
    windows = windows_of(op)
    require(any(1 < window.stride < window.kernel for window in windows), "no stride is shorter than its kernel")
    require(
        all(math.gcd(one.stride, one.dilation) == one.stride or one.dilation == 1 for one in windows), "it is dilated"
    )

    def phases(window: Window) -> Array:
        count = window.stride if window.dilation == 1 else 1
        return np.arange(math.ceil(window.kernel / count) * count).reshape(-1, count).T[: window.kernel]

    return _with_folded_taps(op, g, phases, is_strided=True)


@rewrite("Conv", grade=Grade.ROUNDING)
def conv_stride_to_transpose(op: Op, g: Builder) -> Tensor:
    """A Conv with stride k = Transposes that put each k x k block on the channels, then a smaller Conv at stride 1"""
    x, weight = op.inputs[:2]
    # The stride of a lone window means nothing, and a block as long would be mostly zeros.
    windows = [one if one.count > 1 else replace(one, stride=min(one.stride, one.kernel)) for one in windows_of(op)]
    require(any(min(one.stride, one.kernel) > 1 for one in windows), "it has no stride along its kernel")
    require(max(op.attrs["dilations"]) == 1, "it is dilated")
    blocks = []
    for one in windows:
        kernel = math.ceil(one.kernel / one.stride)
        blocks.append(Window(one.axis, one.count - 1 + kernel, one.count, kernel))
        x = pad(g, x, one.axis, -one.first, one.first + blocks[-1].length * one.stride - one.length)
        weight = pad(g, weight, one.axis, 0, kernel * one.stride - one.kernel)

    def to_depth(tensor: Tensor) -> Tensor:
        counts = [length // one.stride for length, one in zip(tensor.shape[2:], windows)]
        sides = [side for count, one in zip(counts, windows) for side in (count, one.stride)]
        view = g.reshape(tensor, (*tensor.shape[:2], *sides))
        moved = permute(g, view, (0, 1, *range(3, view.rank, 2), *range(2, view.rank, 2)))
        return g.reshape(moved, (tensor.shape[0], -1, *counts))

    return slide(g, op, to_depth(x), blocks, to_depth(weight).value)


def _with_folded_taps(op: Op, g: Builder, plan: Callable[[Window], Array], *, is_strided: bool) -> Tensor:
    """The Conv with a smaller kernel, over shifted copies of its input that are joined along the channels.

    `plan` arranges an axis's taps as [copy of the input, tap of the new kernel]. Taps past the kernel are zeros.
    With `is_strided` the copies are picked at the stride, which the Conv then no longer needs.
    """
    x, weight, groups, folded = op.inputs[0], op.inputs[1].value, op.attrs["group"], []
    for window in windows_of(op):
        axis, dealt = window.axis, plan(window)
        require(len(dealt) <= _MAX_TAPS, f"it would need more than {_MAX_TAPS} copies of its input")
        step, kernel = window.stride if is_strided else 1, dealt.shape[1]
        dilation = int(dealt[0, 1]) * window.dilation // step if kernel > 1 else 1
        window_now = replace(window, kernel=kernel, stride=window.stride // step, dilation=dilation)
        if len(dealt) > 1 or step > 1:
            length = (window.count - 1) * window_now.stride + window_now.span
            starts = (dealt[:, 0] * window.dilation).tolist()
            x = pad(g, x, axis, -window.first, max(window.first + starts[-1] + length * step - window.length, 0))
            copies = [take(g, x, axis, range(start, start + length * step, step)) for start in starts]
            x = join_in_groups(g, copies, groups)
            window_now = replace(window_now, length=length, first=0)
        folded.append(window_now)
        extra_taps = max(dealt.max() + 1 - window.kernel, 0)
        filled = np.pad(weight, [(0, extra_taps if at == axis else 0) for at in range(weight.ndim)])
        weight = np.concatenate([filled.take(taps, axis) for taps in dealt], 1)
    return slide(g, op, x, folded, weight)


def join_in_groups(g: Builder, parts: list[Tensor], groups: int) -> Tensor:
    """Joins along the channels, so that each group's share of every part stays together."""
    if groups == 1:
        return join(g, parts, 1)
    batch, _, *plane = parts[0].shape
    views = {part: g.reshape(part, (batch, groups, -1, *plane)) for part in dict.fromkeys(parts)}
    return g.reshape(join(g, [views[part] for part in parts], 2), (batch, -1, *plane))


@rewrite("Conv", grade=Grade.ROUNDING)
def conv_over_plane_to_pointwise(op: Op, g: Builder) -> Tensor:
    """A kernel as large as its unpadded input = Reshape of the plane onto the channels, then a 1x1 Conv"""
    x, weight = op.inputs[:2]
    is_whole = weight.shape[2:] == x.shape[2:] and not any(op.attrs["pads"]) and max(op.attrs["dilations"]) == 1
    require(is_whole and max(x.shape[2:]) > 1, "its kernel does not cover its whole input")
    x, weight = (g.reshape(one, (one.shape[0], -1, 1, 1)) for one in (x, weight))
    return g.reshape(g.conv(x, weight, op.input(2), group=op.attrs["group"]), op.output.shape)


@rewrite("Conv", grade=Grade.ROUNDING)
def conv_3d_to_2d(op: Op, g: Builder) -> Tensor:
    """A 3-D Conv = for each depth of its result a 2-D Conv, with the depths of the window on the channels"""
    require(op.output.rank == 5, "its window is not 3-D")
    depth, *plane = windows_of(op)
    require(depth.count <= _MAX_TAPS, "its result is too deep")
    x = depth.padded(g, op.inputs[0])
    weight = op.inputs[1].value.reshape(op.output.shape[1], -1, *op.attrs["kernel_shape"][1:])
    layers = []
    for taps in depth.taps - depth.first:
        stacked = g.reshape(take(g, x, 2, taps), (x.shape[0], -1, *x.shape[3:]))
        layer = slide(g, op, stacked, [replace(window, axis=window.axis - 1) for window in plane], weight)
        layers.append(g.reshape(layer, with_length(op.output.shape, 2, 1)))
    return join(g, layers, 2)


@rewrite("Conv", grade=Grade.ROUNDING)
def conv_stride_to_next_pointwise(op: Op, g: Builder) -> Tensor:
    """A strided Conv, an activation and a 1x1 Conv = the same three with the stride on the 1x1 Conv"""
    require(max(op.attrs["strides"]) > 1, "it has no stride")
    between, later = [], found(op.only_consumer, "no 1x1 Conv is its only reader")
    while later.type in _POINTWISE and len(later.variables) == 1:
        between.append(later)
        later = found(later.only_consumer, "no 1x1 Conv is its only reader")
    require(later.type == "Conv" and len(later.variables) == 1, "no 1x1 Conv is its only reader")
    require(max(later.attrs["kernel_shape"]) == 1 and not any(later.attrs["pads"]), "no 1x1 Conv is its only reader")
    g.absorb(*between, later)
    x = g.with_quant(g.like(op, *op.inputs, strides=(1,) * (op.output.rank - 2)), op.output.quant)
    for one in between:
        x = g.with_quant(g.like(one, x, *one.inputs[1:]), one.output.quant)
    return g.like(later, x, *later.inputs[1:], strides=np.multiply(op.attrs["strides"], later.attrs["strides"]))


@rewrite("Conv", grade=Grade.EXACT, needs_evidence=True)
def relu_before_conv_at_rank_4(op: Op, g: Builder) -> Tensor:
    """Conv(Relu(x)) in 1-D = the same with the Relu on a rank-4 view, which keeps it out of the Conv's pipeline"""
    relu = found(op.inputs[0].producer, "no Relu is before it")
    require(relu.type == "Relu" and op.output.rank == 3, "it is not a 1-D Conv after a Relu")
    g.absorb(relu)
    x = relu.inputs[0]
    result = g.with_quant(g.op("Relu", g.reshape(x, (*x.shape, 1))), relu.output.quant)
    return g.like(op, g.reshape(result, x.shape), *op.inputs[1:])


@rewrite("ConvTranspose", grade=Grade.ROUNDING)
def conv_transpose_to_zero_stuffing(op: Op, g: Builder) -> Tensor:
    """ConvTranspose = zeros between the input's values, then a Conv with the mirrored kernel"""
    x, weight, windows = op.inputs[0], _mirrored(op.inputs[1].value, op.attrs["group"]), []
    for axis, stride, begin in _axes(op):
        if stride > 1:
            view, at = image_view(with_length(x.shape, axis, x.shape[axis], 1), axis + 1)
            if at == 1:
                view, at = (1, 1, 1, view[2] * view[3]), 2
            stuffed = g.op("Pad", g.reshape(x, view), pads=[(stride - 1) * (side == at + 4) for side in range(8)])
            x = g.reshape(stuffed, with_length(x.shape, axis, -1))
        kernel, dilation = weight.shape[axis], op.attrs["dilations"][axis - 2]
        first = begin - (kernel - 1) * dilation
        windows.append(Window(axis, x.shape[axis], op.output.shape[axis], kernel, 1, dilation, first))
    return _conv(op, g, x, windows, weight, op.input(2))


@rewrite("ConvTranspose", grade=Grade.ROUNDING)
def conv_transpose_to_depth_to_space(op: Op, g: Builder) -> Tensor:
    """ConvTranspose with stride k = a Conv that gives the k x k phases of the result as channels, then DepthToSpace"""
    require(op.output.rank == 4 and len(set(op.attrs["strides"])) == 1, "it is not 2-D with equal strides")
    block, is_grouped = op.attrs["strides"][0], op.attrs["group"] > 1
    phases = _phases(op, g, by_phase=not is_grouped)
    return _trimmed(op, g, g.op("DepthToSpace", phases, blocksize=block, mode="CRD" if is_grouped else None))


@rewrite("ConvTranspose", grade=Grade.ROUNDING)
def conv_transpose_to_interleaving(op: Op, g: Builder) -> Tensor:
    """ConvTranspose with any strides = a Conv that gives the phases of the result as channels, then Transposes"""
    phases, strides = _phases(op, g, by_phase=False), op.attrs["strides"]
    counts, spatial = phases.shape[2:], range(2, op.output.rank)
    order = (0, 1, *(axis for at in spatial for axis in (at + len(strides), at)))
    y = permute(g, g.reshape(phases, (*op.output.shape[:2], *strides, *counts)), order)
    return _trimmed(op, g, g.reshape(y, (*op.output.shape[:2], *np.multiply(counts, strides))))


@rewrite("Conv", grade=Grade.ROUNDING, needs_evidence=True)
def conv_to_conv_transpose(op: Op, g: Builder) -> Tensor:
    """Conv at stride 1 = ConvTranspose with the mirrored kernel"""
    require(max(op.attrs["strides"]) == 1, "it has a stride")
    reaches = np.subtract(op.attrs["kernel_shape"], 1) * op.attrs["dilations"]
    pads = np.tile(reaches, 2) - op.attrs["pads"]
    require(pads.min() >= 0, "its padding is wider than its kernel")
    settings = {key: op.attrs[key] for key in ("kernel_shape", "strides", "dilations", "group")}
    weight = _mirrored(op.inputs[1].value, op.attrs["group"])
    return g.op("ConvTranspose", op.inputs[0], weight, op.input(2), pads=pads, **settings)


def _phases(op: Op, g: Builder, *, by_phase: bool) -> Tensor:
    """Channels [result channel, phase], or [phase, result channel] with `by_phase`."""
    require(max(op.attrs["strides"]) > 1, "it has no stride")
    x, weight, windows = op.inputs[0], _mirrored(_undilated(op), op.attrs["group"]), []
    for axis, stride, begin in _axes(op):
        # Result q * stride + phase takes input q + shift through the tap phase + begin - shift * stride.
        span = weight.shape[axis]
        shifts = np.arange(-((span - 1 - begin) // stride), (stride - 1 + begin) // stride + 1)
        taps = np.subtract.outer(np.arange(stride) + begin, shifts * stride)
        filled = np.concatenate(
            [np.flip(weight, axis), np.zeros(with_length(weight.shape, axis, 1), weight.dtype)], axis
        )
        dealt = np.moveaxis(filled.take(np.where((taps >= 0) & (taps < span), taps, span), axis), axis, 1)
        weight = dealt.reshape(-1, *dealt.shape[2:])
        windows.append(
            Window(axis, x.shape[axis], -(-op.output.shape[axis] // stride), len(shifts), first=int(shifts[0]))
        )
    order = np.arange(len(weight)).reshape(op.output.shape[1], -1)
    rows = (order.T if by_phase else order).reshape(-1)
    bias = op.input(2)
    return _conv(op, g, x, windows, weight[rows], bias.value[rows // order.shape[1]] if bias else None)


def _conv(op: Op, g: Builder, x: Tensor, windows: list[Window], weight: Array, bias: Tensor | Array | None) -> Tensor:
    require(all(window.inside.any() for window in windows), "its padding takes away all of its input")
    x, settings = placed(g, x, windows)
    return g.conv(x, weight, bias, group=op.attrs["group"], **settings)


def _trimmed(op: Op, g: Builder, y: Tensor) -> Tensor:
    for axis, size in enumerate(op.output.shape):
        y = g.slice(y, axis, 0, size)
    return y


def _axes(op: Op) -> Iterator[tuple[int, int, int]]:
    """(axis, stride, padding in front)"""
    return zip(range(2, op.output.rank), op.attrs["strides"], op.attrs["pads"])


def _mirrored(weight: Array, groups: int) -> Array:
    """A ConvTranspose's weights as a Conv's, or the reverse: channels swapped within each group, taps reversed."""
    swapped = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
    return np.ascontiguousarray(np.flip(swapped.reshape(-1, *swapped.shape[2:]), tuple(range(2, weight.ndim))))
