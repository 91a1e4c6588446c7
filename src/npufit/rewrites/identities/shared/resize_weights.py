"""What a Resize does along each axis. ONNX Runtime itself supplies that, so every mode and coordinate rule is met."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from npufit.graph import Array, Op
from npufit.rewrites.builder import Builder
from npufit.rewrites.identities.shared.axis_maps import MAX_AXIS_LENGTH
from npufit.rewrites.registry import require

_ROUNDING = 2e-5  # of a weight that was computed from float32 coordinates
NEAREST = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}


def resize_matrices(op: Op, **changes: Any) -> dict[int, Array]:
    """For each axis that changes, the matrix [new length, old length] that does it. Shrinking axes come first."""
    x, matrices = op.inputs[0], {}
    require(x.is_float, "it resizes integers, which round differently")
    for axis in _changed_axes(op):
        require(x.shape[axis] <= MAX_AXIS_LENGTH, "the resized axis is too long")
        matrices[axis] = _response(op, axis, np.eye(x.shape[axis], dtype=np.float32), changes).T.astype(x.dtype)
        require(matrices[axis].any(1).all() or not op.attrs.get("extrapolation_value"), "it extrapolates")
    return matrices


def resize_indices(op: Op, **changes: Any) -> dict[int, Array]:
    """For each axis that changes, the position that each result is copied from."""
    if op.attrs["mode"] != "nearest":
        matrices = resize_matrices(op)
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


def are_alike(first: dict[int, Array], second: dict[int, Array]) -> bool:
    return all(np.allclose(first[axis], second[axis], 0, _ROUNDING) for axis in first)


@dataclass(frozen=True)
class Filter:
    """Result i * up + phase is the sum over t of taps[phase, t] * x[i * down + first + t], with x's edges repeated."""

    taps: Array
    first: int = 0
    down: int = 1

    def sources(self, length: int, count: int) -> Array:
        """The positions of the input that `count` results read, in order."""
        periods = math.ceil(count / len(self.taps))
        return np.arange(self.first, self.first + (periods - 1) * self.down + self.taps.shape[1]).clip(0, length - 1)


def as_filter(op: Op, axis: int, matrix: Array) -> Filter:
    """The filter that applies `matrix`, for a ratio that is a whole number or one over a whole number."""
    scale, (count, length) = op.attrs["scales"][axis], matrix.shape
    up, down = max(round(scale), 1), max(round(1 / scale), 1)
    require(math.isclose(scale, up / down, rel_tol=1e-6), "its ratio is not a whole number, nor one over such")
    middle = count // up // 2
    rows = matrix[middle * up : (middle + 1) * up]
    used = np.flatnonzero(np.abs(rows).max(0) > _ROUNDING)
    require(used.size, "it extrapolates")
    found = Filter(rows[:, used[0] : used[-1] + 1], int(used[0]) - middle * down, down)
    results = np.arange(count)[:, None]
    columns = (results // up * down + found.first + np.arange(found.taps.shape[1])).clip(0, length - 1)
    rebuilt = np.zeros(matrix.shape)
    np.add.at(rebuilt, (results, columns), found.taps[results[:, 0] % up])
    require(np.allclose(rebuilt, matrix, 0, _ROUNDING), "its weights differ from place to place")
    return found
