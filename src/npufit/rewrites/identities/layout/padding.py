"""Pad, in every mode and with negative amounts."""

from collections.abc import Iterator

import numpy as np

from npufit.graph import Array, Op, Tensor
from npufit.rewrites.builder import MAX_NEW_WEIGHTS, Builder
from npufit.rewrites.identities.shared.arithmetic import require_unmasked
from npufit.rewrites.identities.shared.axes import AlongAxis, along_axes, gather, image_view, pad, take, with_length
from npufit.rewrites.identities.shared.axis_maps import take_by_matmul
from npufit.rewrites.registry import Grade, found, require, rewrite


@rewrite("Pad", grade=Grade.EXACT)
def pad_to_concat(op: Op, g: Builder) -> Tensor:
    """Pad = Concat with a constant, or with Slices of the input for the modes edge, reflect and wrap"""
    if op.attrs["mode"] != "constant":
        return _by_indices(op, g, take)
    x = op.inputs[0]
    for axis, before, after in _amounts(op):
        x = pad(g, x, axis, before, after, op.attrs["value"])
    return x


@rewrite("Pad", grade=Grade.EXACT)
def pad_to_gather(op: Op, g: Builder) -> Tensor:
    """Pad in the modes edge, reflect and wrap = Gather with constant indices"""
    require(op.attrs["mode"] != "constant", "it pads with a constant")
    return _by_indices(op, g, gather)


@rewrite("Pad", grade=Grade.ROUNDING)
def pad_to_matmul(op: Op, g: Builder) -> Tensor:
    """Pad = a product with a matrix of 0 and 1 along each axis, plus the constant on the border"""
    return _with_border(op, g, _by_indices(op, g, take_by_matmul))


@rewrite("Pad", grade=Grade.ROUNDING)
def pad_channels_to_conv(op: Op, g: Builder) -> Tensor:
    """Padding the channels with zeros = a 1x1 Conv that copies each channel, and has no weights for the new ones"""
    x, amounts = op.inputs[0], list(_amounts(op))
    require(op.attrs["mode"] == "constant" and x.is_float and not op.attrs["value"], "it does not pad reals with zeros")
    require(x.rank == 4 and [axis for axis, *_ in amounts] == [1], "it does not pad just the channels of an image")
    require_unmasked(x)
    require(x.shape[1] * op.output.shape[1] <= MAX_NEW_WEIGHTS, "it has too many channels")
    weight = _sources(op, *amounts[0])[:, None] == np.arange(x.shape[1])
    return g.conv(x, weight.astype(x.dtype)[:, :, None, None])


@rewrite("Pad", grade=Grade.ROUNDING)
def pad_to_conv(op: Op, g: Builder) -> Tensor:
    """Constant padding of a plane = a padded depthwise Conv whose kernel is a single 1"""
    x, pads = op.inputs[0], op.attrs["pads"]
    require(op.attrs["mode"] == "constant" and x.is_float, "it does not pad real numbers with a constant")
    require(x.rank == 4 and _is_spatial(op), "it does not just enlarge the height and width")
    require_unmasked(x)
    weight = np.zeros((x.shape[1], 1, 3, 3), x.dtype)
    weight[..., 1, 1] = 1
    return _with_border(op, g, g.conv(x, weight, group=x.shape[1], pads=[side + 1 for side in pads[2:4] + pads[6:]]))


@rewrite("Pad", grade=Grade.EXACT)
def pad_to_plain_pads(op: Op, g: Builder) -> Tensor:
    """Pad = Slices for negative amounts, and Pads with all axes and the value stated, a non-zero value being added"""
    x, is_constant = op.inputs[0], op.attrs["mode"] == "constant"
    is_odd = "axes" in op.given or "" in op.node.inputs or min(op.attrs["pads"]) < 0
    require(is_odd or (is_constant and op.attrs["value"]), "it is in that form already")
    for axis, before, after in _amounts(op):
        x = g.slice(x, axis, max(-before, 0), x.shape[axis] - max(-after, 0))
    if max(op.attrs["pads"]) > 0:
        x = g.op("Pad", x, pads=[max(side, 0) for side in op.attrs["pads"]], mode=op.attrs["mode"])
    return _with_border(op, g, x)


@rewrite("Pad", grade=Grade.EXACT)
def pad_on_height(op: Op, g: Builder) -> Tensor:
    """Pad along the batch or the channels = Pad along the height of a rank-4 view"""
    x = op.inputs[0]
    require(x.rank > 4 or any(axis < x.rank - 2 for axis, *_ in _amounts(op)), "it pads only the last two axes")
    for axis, before, after in _amounts(op):
        view, at = image_view(x.shape, axis)
        if at == 1:
            view, at = (1, 1, view[1], view[2] * view[3]), 2
        pads = [0] * 8
        pads[at], pads[at + 4] = before, after
        padded = g.op("Pad", g.reshape(x, view), pads=pads, mode=op.attrs["mode"], value=op.attrs["value"] or None)
        x = g.reshape(padded, with_length(x.shape, axis, -1))
    return x


@rewrite("Pad", grade=Grade.ROUNDING)
def pad_into_conv(op: Op, g: Builder) -> Tensor:
    """Conv(Pad(x, 0)) = a Conv with more padding"""
    conv = found(op.only_consumer, "no Conv is its only reader")
    require(conv.type == "Conv" and all(one.is_constant for one in conv.inputs[1:]), "no Conv is its only reader")
    require(op.attrs["mode"] == "constant" and not op.attrs["value"] and _is_spatial(op), "it is not zero padding")
    g.absorb(conv)
    pads, rank = op.attrs["pads"], op.output.rank
    total = np.add(conv.attrs["pads"], pads[2:rank] + pads[rank + 2 :])
    return g.like(conv, op.inputs[0], *conv.inputs[1:], pads=total)


def _amounts(op: Op) -> Iterator[tuple[int, int, int]]:
    x, pads = op.inputs[0], op.attrs["pads"]
    for axis, (before, after) in enumerate(zip(pads, pads[x.rank :])):
        require(x.shape[axis] + min(before, 0) + min(after, 0) > 0, "nothing of its input is left")
        if before or after:
            yield axis, before, after


def _is_spatial(op: Op) -> bool:
    return all(axis >= 2 and min(sides) >= 0 for axis, *sides in _amounts(op))


def _sources(op: Op, axis: int, before: int, after: int) -> Array:
    """Where each position of the result comes from; -1 stands for the constant. Cropping comes first."""
    kept = np.arange(max(-before, 0), op.inputs[0].shape[axis] - max(-after, 0))
    sides = (max(before, 0), max(after, 0))
    if op.attrs["mode"] == "constant":
        return np.pad(kept, sides, constant_values=-1)
    return np.asarray(np.pad(kept, sides, op.attrs["mode"]))


def _by_indices(op: Op, g: Builder, pick: AlongAxis) -> Tensor:
    by_axis = [(axis, _sources(op, axis, before, after)) for axis, before, after in _amounts(op)]
    return along_axes(g, op.inputs[0], by_axis, pick)


def _with_border(op: Op, g: Builder, padded_with_zeros: Tensor) -> Tensor:
    if op.attrs["mode"] != "constant" or not op.attrs["value"]:
        return padded_with_zeros
    require(op.output.is_float, "its values are not real numbers")
    border = np.zeros(op.output.shape, op.output.dtype)
    for axis, before, after in _amounts(op):
        np.moveaxis(border, axis, 0)[_sources(op, axis, before, after) < 0] = op.attrs["value"]
    return g.add(g.with_quant(padded_with_zeros, op.inputs[0].quant), border)
