"""ConvTranspose as a plain Conv, and the other way round."""

from collections.abc import Iterator

import numpy as np

from npufit.graph import Array, Op, Tensor
from npufit.rewrites.builder import Builder
from npufit.rewrites.identities.convolutions.kernels import undilated
from npufit.rewrites.identities.shared.axes import image_view, with_length
from npufit.rewrites.identities.shared.permuting import permute
from npufit.rewrites.identities.shared.windows import Window, placed
from npufit.rewrites.registry import Grade, require, rewrite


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
    x, weight, windows = op.inputs[0], _mirrored(undilated(op), op.attrs["group"]), []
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
