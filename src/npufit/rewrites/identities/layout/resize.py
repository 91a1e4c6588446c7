"""Resize in every mode, as a plainer Resize, as copies, as filters and as matrices."""

from functools import partial, reduce
from typing import Any

import numpy as np

from npufit.graph import Array, Op, Tensor
from npufit.rewrites.builder import Builder
from npufit.rewrites.identities.shared.arithmetic import require_unmasked
from npufit.rewrites.identities.shared.axes import AlongAxis, gather, take, take_by_maxpool, take_by_runs
from npufit.rewrites.identities.shared.axis_maps import (
    fractions,
    map_axis_by_conv,
    map_axis_by_matmul,
    map_axis_by_shared_conv,
)
from npufit.rewrites.identities.shared.resize_weights import (
    NEAREST,
    Filter,
    are_alike,
    as_filter,
    resize_indices,
    resize_matrices,
)
from npufit.rewrites.registry import Grade, require, rewrite

_MAX_TAPS = 16


@rewrite("Resize", grade=Grade.EXACT)
def resize_to_plain_nearest(op: Op, g: Builder) -> Tensor:
    """A Resize that just repeats each value, or changes nothing = nearest, asymmetric, floor, with whole scales"""
    x, scales = op.inputs[0], [1] * op.output.rank
    for axis, indices in resize_indices(op).items():
        scales[axis] = len(indices) // x.shape[axis]
        require(
            np.array_equal(indices, np.arange(x.shape[axis]).repeat(scales[axis])), "it does not just repeat values"
        )
    if max(scales) == 1:
        return x
    _require_change(op, NEAREST)
    return g.resize(x, scales=scales, **NEAREST)


@rewrite("Resize", grade=Grade.ROUNDING)
def resize_to_half_pixel(op: Op, g: Builder) -> Tensor:
    """A Resize whose settings make no difference at its size = one with half_pixel coordinates and plain scales"""
    require(op.attrs["mode"] != "cubic", "it is cubic")
    plain = {"mode": op.attrs["mode"], "coordinate_transformation_mode": "half_pixel"}
    plain |= {"nearest_mode": "round_prefer_ceil"} if op.attrs["mode"] == "nearest" else {}
    _require_change(op, plain)
    return _with_scales(op, g, plain | {"antialias": 0, "exclude_outside": 0})


@rewrite("Resize", grade=Grade.ROUNDING)
def resize_sizes_to_scales(op: Op, g: Builder) -> Tensor:
    """A Resize given by sizes, by some axes or by an aspect ratio = one given by a scale for every axis"""
    require(op.given.keys() & {"sizes", "axes"}, "it is in that form already")
    return _with_scales(op, g, {})


def _with_scales(op: Op, g: Builder, settings: dict[str, Any]) -> Tensor:
    require(op.attrs["coordinate_transformation_mode"] != "tf_crop_and_resize", "it crops")
    # Readers that work out the size in double precision must get the same one.
    sizes = np.floor(np.array(op.attrs["scales"], np.float32) * np.array(op.inputs[0].shape, np.float64))
    require(np.array_equal(sizes, op.output.shape), "no float32 scale gives its size exactly")
    effect = resize_indices if op.attrs["mode"] == "nearest" else resize_matrices
    require(are_alike(effect(op), effect(op, by_scale=True, **settings)), "that would sample other positions")
    return g.like(op, op.inputs[0], keep_aspect_ratio_policy="stretch", **settings)


def _require_change(op: Op, plain: dict[str, Any]) -> None:
    has_extras = any(op.given.get(key) for key in ("sizes", "axes", "antialias", "exclude_outside"))
    differs = any(op.attrs[key] != value for key, value in plain.items())
    require(has_extras or differs or op.node.op == "Upsample", "it is in that form already")


@rewrite("Resize", grade=Grade.EXACT)
def resize_to_slices(op: Op, g: Builder) -> Tensor:
    """A nearest Resize = Slices and Concats, between Reshapes that keep them few where the pattern repeats"""
    return _along_axes(op, g, resize_indices(op), take)


@rewrite("Resize", grade=Grade.EXACT)
def resize_to_row_slices(op: Op, g: Builder) -> Tensor:
    """A nearest Resize = a Slice for each run of rows or columns, and Concats; it needs no Reshape"""
    return _along_axes(op, g, resize_indices(op), take_by_runs)


@rewrite("Resize", grade=Grade.EXACT)
def resize_to_gather(op: Op, g: Builder) -> Tensor:
    """A nearest Resize = Gather with constant indices along each axis"""
    return _along_axes(op, g, resize_indices(op), gather)


@rewrite("Resize", grade=Grade.EXACT)
def resize_to_maxpool(op: Op, g: Builder) -> Tensor:
    """A nearest Resize that keeps every k-th row and column = Slice, then a 1x1 MaxPool with stride k"""
    x, kept = op.inputs[0], {}
    require(x.rank == 4 and x.is_float, "it is not a real-valued tensor of rank 4")
    for axis, indices in resize_indices(op).items():
        steps = set(np.diff(indices).tolist()) or {1}
        require(axis >= 2 and len(steps) == 1 and min(steps) > 0, "it does not keep every k-th row and column")
        kept[axis] = range(int(indices[0]), int(indices[-1]) + 1, steps.pop())
    return take_by_maxpool(g, x, kept)


@rewrite("Resize", grade=Grade.ROUNDING)
def resize_axis_to_conv(op: Op, g: Builder) -> Tensor:
    """Resize along one axis = Reshape that puts the axis on the channels, a fixed 1x1 Conv, Reshape back

    It needs no stride and no Transpose. The Conv is grouped wherever the weights fall apart into equal blocks, and
    else cut into bands.
    """
    return _along_axes(op, g, resize_matrices(op), map_axis_by_conv)


@rewrite("Resize", grade=Grade.ROUNDING)
def resize_to_transposed_conv(op: Op, g: Builder) -> Tensor:
    """Resize along one axis = Transpose of the axis to the channels, one small 1x1 Conv, Transpose back"""
    return _along_axes(op, g, resize_matrices(op), map_axis_by_shared_conv)


@rewrite("Resize", grade=Grade.ROUNDING)
def resize_to_sliced_conv(op: Op, g: Builder) -> Tensor:
    """Resize along one axis = Splits and Concats that bring the axis to the channels, one small 1x1 Conv, and back"""
    return _along_axes(op, g, resize_matrices(op), partial(map_axis_by_shared_conv, by_slices=True))


@rewrite("Resize", grade=Grade.ROUNDING)
def resize_to_matmul(op: Op, g: Builder) -> Tensor:
    """Resize = a product with a fixed matrix along each axis"""
    return _along_axes(op, g, resize_matrices(op), map_axis_by_matmul)


@rewrite("Resize", grade=Grade.ROUNDING)
def resize_to_weighted_gathers(op: Op, g: Builder) -> Tensor:
    """An interpolating Resize = along each axis, the sum over its taps of a Gather times that tap's weights"""
    require(op.attrs["mode"] != "nearest", "it does not interpolate")
    require(not op.is_quantized, "every term would be rounded")
    require_unmasked(op.inputs[0])

    def weighted(g: Builder, x: Tensor, axis: int, matrix: Array) -> Tensor:
        count = max(int(np.count_nonzero(matrix, 1).max()), 1)
        require(count <= _MAX_TAPS, "it has too many taps")
        taps = np.argsort(matrix == 0, 1, kind="stable")[:, :count]
        weights = np.take_along_axis(matrix, taps, 1).T.reshape(count, -1, *(1,) * (x.rank - 1 - axis))
        return reduce(g.add, [g.mul(gather(g, x, axis, tap), weight) for tap, weight in zip(taps.T, weights)])

    return _along_axes(op, g, resize_matrices(op), weighted)


def _along_axes(op: Op, g: Builder, by_axis: dict[int, Array], apply: AlongAxis) -> Tensor:
    x = op.inputs[0]
    for axis, description in by_axis.items():
        x = apply(g, x, axis, description)
        # Weights that are not negative and sum to 1 at most keep every value on the input's range.
        if description.ndim == 2 and description.min() >= 0 and axis != list(by_axis)[-1]:
            g.with_quant(x, op.inputs[0].quant)
    return x


@rewrite("Resize", grade=Grade.ROUNDING)
def resize_to_strided_conv(op: Op, g: Builder) -> Tensor:
    """A Resize that shrinks by whole factors = its edges repeated, then a strided depthwise Conv"""
    require(max(op.attrs["scales"]) <= 1, "it enlarges")
    x, filters = _filtered_plane(op, g)
    return _depthwise(g, x, [one.taps[0] for one in filters], strides=[one.down for one in filters])


@rewrite("Resize", grade=Grade.ROUNDING)
def resize_to_nearest_and_conv(op: Op, g: Builder) -> Tensor:
    """An interpolating enlargement by whole factors = its edges repeated, a nearest Resize, a depthwise Conv"""
    require(op.attrs["mode"] != "nearest" and min(op.attrs["scales"]) >= 1, "it is no interpolating enlargement")
    x, filters = _filtered_plane(op, g)
    x, kernels = g.resize(x, scales=(1, 1, *(len(one.taps) for one in filters)), **NEAREST), []
    for axis, one in enumerate(filters, 2):
        # Repeating values is a box filter, so what is left of the whole filter is its quotient by that box.
        quotient = np.polydiv(_spread(one).astype(np.float64), np.ones(len(one.taps)))[0][::-1]
        used = np.flatnonzero(np.abs(quotient) > 1e-4)
        kernels.append(quotient[used[0] : used[-1] + 1])
        x = g.slice(x, axis, int(used[0]), int(used[-1]) + op.output.shape[axis])
    return _depthwise(g, x, kernels)


@rewrite("Resize", grade=Grade.ROUNDING)
def resize_to_conv_transpose(op: Op, g: Builder) -> Tensor:
    """An enlargement by whole factors = its edges repeated, then a strided depthwise ConvTranspose"""
    require(min(op.attrs["scales"]) >= 1, "it shrinks")
    x, filters = _filtered_plane(op, g)
    weight = _same_for_each_channel(g, x, [_spread(one) for one in filters])
    settings = {
        "strides": [len(one.taps) for one in filters],
        "pads": [one.taps.size - len(one.taps) for one in filters] * 2,
    }
    return g.op("ConvTranspose", x, weight, kernel_shape=weight.shape[2:], group=x.shape[1], **settings)


def _filtered_plane(op: Op, g: Builder) -> tuple[Tensor, list[Filter]]:
    """The filters of the height and the width, and the input with as much of its edges repeated as they read."""
    x, matrices, filters = op.inputs[0], resize_matrices(op), []
    require(x.rank == 4 and matrices and min(matrices) >= 2, "it does not resize the planes of a rank-4 tensor")
    require_unmasked(x)
    for axis in (2, 3):
        filters.append(as_filter(op, axis, matrices[axis]) if axis in matrices else Filter(np.ones((1, 1))))
        x = take(g, x, axis, filters[-1].sources(x.shape[axis], op.output.shape[axis]))
    return x, filters


def _spread(one: Filter) -> Array:
    """What a single input value becomes in the result."""
    return one.taps[:, ::-1].T.reshape(-1)


def _same_for_each_channel(g: Builder, x: Tensor, kernels: list[Array]) -> Tensor:
    return fractions(g, np.tile(np.outer(*kernels).astype(x.dtype), (x.shape[1], 1, 1, 1)))


def _depthwise(g: Builder, x: Tensor, kernels: list[Array], **settings: Any) -> Tensor:
    return g.conv(x, _same_for_each_channel(g, x, kernels), group=x.shape[1], **settings)
