"""Resize in every mode, as a plainer Resize, as copies, as filters and as matrices.

ONNX Runtime itself tells what a Resize does along each axis, so every mode and coordinate rule is met.
"""

import math
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np

from npufit.graph import Array, Op, Tensor
from npufit.rewrites.builder import NEAREST, Builder
from npufit.rewrites.identities.shared.arithmetic import require_unmasked
from npufit.rewrites.identities.shared.axes import AlongAxis, gather, take, take_by_maxpool, take_by_runs
from npufit.rewrites.identities.shared.axis_maps import (
    MAX_AXIS_LENGTH,
    fractions,
    map_axis_by_conv,
    map_axis_by_matmul,
    map_axis_by_shared_conv,
)
from npufit.rewrites.identities.shared.folding import map_axis_by_folding
from npufit.rewrites.registry import Grade, require, rewrite

_MAX_TAPS = 16
_ROUNDING = 2e-5  # of a weight that was computed from float32 coordinates


@dataclass(frozen=True)
class _Filter:
    """Result i * up + phase is the sum over t of taps[phase, t] * x[i * down + first + t], with x's edges repeated."""

    taps: Array
    first: int = 0
    down: int = 1

    def sources(self, length: int, count: int) -> Array:
        """The positions of the input that `count` results read, in order."""
        periods = math.ceil(count / len(self.taps))
        return np.arange(self.first, self.first + (periods - 1) * self.down + self.taps.shape[1]).clip(0, length - 1)


@rewrite("Resize", grade=Grade.EXACT)
def resize_to_plain_nearest(op: Op, g: Builder) -> Tensor:
    """A Resize that just repeats each value, or changes nothing = nearest, asymmetric, floor, with whole scales"""
    x, scales = op.inputs[0], [1] * op.output.rank
    for axis, indices in _indices(op).items():
        scales[axis] = len(indices) // x.shape[axis]
        repeated = np.arange(x.shape[axis]).repeat(scales[axis])
        require(np.array_equal(indices, repeated), "it does not just repeat values")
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
    effect = _indices if op.attrs["mode"] == "nearest" else _matrices
    old, new = effect(op), effect(op, by_scale=True, **settings)
    require(all(np.allclose(old[axis], new[axis], 0, _ROUNDING) for axis in old), "that would sample other positions")
    return g.like(op, op.inputs[0], keep_aspect_ratio_policy="stretch", **settings)


def _require_change(op: Op, plain: dict[str, Any]) -> None:
    has_extras = any(op.given.get(key) for key in ("sizes", "axes", "antialias", "exclude_outside"))
    differs = any(op.attrs[key] != value for key, value in plain.items())
    require(has_extras or differs or op.node.op == "Upsample", "it is in that form already")


@rewrite("Resize", grade=Grade.EXACT)
def resize_to_slices(op: Op, g: Builder) -> Tensor:
    """A nearest Resize = Slices and Concats, between Reshapes that keep them few where the pattern repeats"""
    return _along_axes(op, g, _indices(op), take)


@rewrite("Resize", grade=Grade.EXACT)
def resize_to_row_slices(op: Op, g: Builder) -> Tensor:
    """A nearest Resize = a Slice for each run of rows or columns, and Concats; it needs no Reshape"""
    return _along_axes(op, g, _indices(op), take_by_runs)


@rewrite("Resize", grade=Grade.EXACT)
def resize_to_gather(op: Op, g: Builder) -> Tensor:
    """A nearest Resize = Gather with constant indices along each axis"""
    return _along_axes(op, g, _indices(op), gather)


@rewrite("Resize", grade=Grade.EXACT)
def resize_to_maxpool(op: Op, g: Builder) -> Tensor:
    """A nearest Resize that keeps every k-th row and column = Slice, then a 1x1 MaxPool with stride k"""
    x, kept = op.inputs[0], {}
    require(x.rank == 4 and x.is_float, "it is not a real-valued tensor of rank 4")
    for axis, indices in _indices(op).items():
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
    return _along_axes(op, g, _matrices(op), map_axis_by_conv)


@rewrite("Resize", grade=Grade.ROUNDING)
def resize_to_dilated_convs(op: Op, g: Builder) -> Tensor:
    """Resize along one axis = dilated Convs that fold the axis onto the channels, a fixed Conv, Pads and Convs back

    It needs no stride, Reshape or Transpose, and cuts and joins only channels.
    """
    return _along_axes(op, g, _matrices(op), map_axis_by_folding)


@rewrite("Resize", grade=Grade.ROUNDING)
def resize_to_transposed_conv(op: Op, g: Builder) -> Tensor:
    """Resize along one axis = Transpose of the axis to the channels, one small 1x1 Conv, Transpose back"""
    return _along_axes(op, g, _matrices(op), map_axis_by_shared_conv)


@rewrite("Resize", grade=Grade.ROUNDING)
def resize_to_sliced_conv(op: Op, g: Builder) -> Tensor:
    """Resize along one axis = Splits and Concats that bring the axis to the channels, one small 1x1 Conv, and back"""
    return _along_axes(op, g, _matrices(op), partial(map_axis_by_shared_conv, by_slices=True))


@rewrite("Resize", grade=Grade.ROUNDING)
def resize_to_matmul(op: Op, g: Builder) -> Tensor:
    """Resize = a product with a fixed matrix along each axis"""
    return _along_axes(op, g, _matrices(op), map_axis_by_matmul)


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

    return _along_axes(op, g, _matrices(op), weighted)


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


def _filtered_plane(op: Op, g: Builder) -> tuple[Tensor, list[_Filter]]:
    """The filters of the height and the width, and the input with as much of its edges repeated as they read."""
    x, matrices, filters = op.inputs[0], _matrices(op), []
    require(x.rank == 4 and matrices and min(matrices) >= 2, "it does not resize the planes of a rank-4 tensor")
    require_unmasked(x)
    for axis in (2, 3):
        filters.append(_as_filter(op, axis, matrices[axis]) if axis in matrices else _Filter(np.ones((1, 1))))
        x = take(g, x, axis, filters[-1].sources(x.shape[axis], op.output.shape[axis]))
    return x, filters


def _spread(one: _Filter) -> Array:
    """What a single input value becomes in the result."""
    return one.taps[:, ::-1].T.reshape(-1)


def _same_for_each_channel(g: Builder, x: Tensor, kernels: list[Array]) -> Tensor:
    return fractions(g, np.tile(np.outer(*kernels).astype(x.dtype), (x.shape[1], 1, 1, 1)))


def _depthwise(g: Builder, x: Tensor, kernels: list[Array], **settings: Any) -> Tensor:
    return g.conv(x, _same_for_each_channel(g, x, kernels), group=x.shape[1], **settings)


def _matrices(op: Op, **changes: Any) -> dict[int, Array]:
    """For each axis that changes, the matrix [new length, old length] that does it. Shrinking axes come first."""
    x, matrices = op.inputs[0], {}
    require(x.is_float, "it resizes integers, which round differently")
    for axis in _changed_axes(op):
        require(x.shape[axis] <= MAX_AXIS_LENGTH, "the resized axis is too long")
        matrices[axis] = _response(op, axis, np.eye(x.shape[axis], dtype=np.float32), changes).T.astype(x.dtype)
        require(matrices[axis].any(1).all() or not op.attrs.get("extrapolation_value"), "it extrapolates")
    return matrices


def _indices(op: Op, **changes: Any) -> dict[int, Array]:
    """For each axis that changes, the position that each result is copied from."""
    if op.attrs["mode"] != "nearest":
        matrices = _matrices(op)
        require(all(np.isin(one, (0, 1)).all() and one.any(1).all() for one in matrices.values()), "it interpolates")
        return {axis: matrix.argmax(1) for axis, matrix in matrices.items()}
    indices = {}
    for axis in _changed_axes(op):
        counted = np.arange(1, op.inputs[0].shape[axis] + 1, dtype=np.float32)
        indices[axis] = _response(op, axis, counted[None], changes)[0].astype(np.int64) - 1
        require(indices[axis].min() >= 0, "it extrapolates")
    return indices


def _changed_axes(op: Op) -> list[int]:
    scales, x = op.attrs["scales"], op.inputs[0]
    require(op.output.size, "its result is empty")
    # ONNX Runtime copies a tensor whose shape stays, whatever the ratios.
    if op.output.shape == x.shape:
        return []
    changed = (axis for axis in range(x.rank) if scales[axis] != 1 or _region(op, axis) != (0, 1))
    return sorted(changed, key=scales.__getitem__)


def _region(op: Op, axis: int) -> tuple[float, float]:
    """The share of the axis that is cropped out."""
    if op.attrs["coordinate_transformation_mode"] != "tf_crop_and_resize":
        return 0, 1
    rank, roi = op.inputs[0].rank, op.attrs["roi"]
    axes = [one % rank for one in op.given.get("axes", range(rank))]
    return (roi[axes.index(axis)], roi[axes.index(axis) + len(axes)]) if axis in axes else (0, 1)


def _response(op: Op, axis: int, signals: Array, changes: dict[str, Any]) -> Array:
    """Resize each row of `signals` with the operator's own settings."""
    g, (count, length), wanted = Builder(op), signals.shape, op.output.shape[axis]
    # The rows lie on the channel axis, which no mode interpolates. The width grows, so that the shape never stays.
    basis = g.constant(signals.reshape(1, count, length, 1))
    is_sized = "sizes" in op.given and op.attrs["keep_aspect_ratio_policy"] == "stretch" and "by_scale" not in changes
    ratio = {"sizes": (1, count, wanted, 2)} if is_sized else {"scales": (1, 1, op.attrs["scales"][axis], 2)}
    settings = ratio | {"keep_aspect_ratio_policy": "stretch", "extrapolation_value": 0.0} | changes
    settings.pop("by_scale", None)
    if op.attrs["coordinate_transformation_mode"] == "tf_crop_and_resize":
        start, end = _region(op, axis)
        settings["roi"] = (0, 0, start, 0, 1, 1, end, 1)
    result = g.like(op, basis, **settings).value[0, :, :, 0]
    require(result.shape[1] == wanted, "its ratio does not give its size")
    return result


def _as_filter(op: Op, axis: int, matrix: Array) -> _Filter:
    """The filter that applies `matrix`, for a ratio that is a whole number or one over a whole number."""
    scale, (count, length) = op.attrs["scales"][axis], matrix.shape
    up, down = max(round(scale), 1), max(round(1 / scale), 1)
    require(math.isclose(scale, up / down, rel_tol=1e-6), "its ratio is not a whole number, nor one over such")
    middle = count // up // 2
    rows = matrix[middle * up : (middle + 1) * up]
    used = np.flatnonzero(np.abs(rows).max(0) > _ROUNDING)
    require(used.size, "it extrapolates")
    found = _Filter(rows[:, used[0] : used[-1] + 1], int(used[0]) - middle * down, down)
    results = np.arange(count)[:, None]
    columns = (results // up * down + found.first + np.arange(found.taps.shape[1])).clip(0, length - 1)
    rebuilt = np.zeros(matrix.shape)
    np.add.at(rebuilt, (results, columns), found.taps[results[:, 0] % up])
    require(np.allclose(rebuilt, matrix, 0, _ROUNDING), "its weights differ from place to place")
    return found
