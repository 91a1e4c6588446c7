"""Features of Resize: its ratios, and which of its settings matter, since kernels tend to ignore some."""

import math

import numpy as np

from npufit.graph.features.registry import op_feature
from npufit.graph.node import Array
from npufit.graph.operators import Op

_TIE_DIGITS = 4  # a float32 ratio such as 1/3 misses its ties by less than this


@op_feature("Resize")
def keeps_batch_and_channels(op: Op) -> bool:
    """Whether the first two axes keep their size."""
    return op.inputs[0].shape[:2] == op.output.shape[:2]


@op_feature("Resize")
def exact_ratios(op: Op) -> bool:
    """Whether each ratio times the input's size is the output's size, with nothing rounded away."""
    axes = zip(op.inputs[0].shape, op.output.shape, op.attrs["scales"])
    return all(math.isclose(source * scale, result, rel_tol=1e-5) for source, result, scale in axes)


@op_feature("Resize")
def shrinks_to_one(op: Op) -> bool:
    """Whether an axis longer than 1 becomes a single element."""
    return any(source > 1 == result for source, result in zip(op.inputs[0].shape, op.output.shape))


def _picks(source: int, result: int, scale: float, coordinates: str, rounding: str) -> Array:
    """The input index that nearest-neighbour resizing reads for each output index."""
    index = np.arange(result)
    if coordinates == "align_corners":
        position = index * (source - 1) / max(result - 1, 1)
    elif coordinates == "asymmetric" or (coordinates == "pytorch_half_pixel" and result == 1):
        position = index / scale
    elif coordinates == "tf_half_pixel_for_nn":
        position = (index + 0.5) / scale
    else:
        position = (index + 0.5) / scale - 0.5
    position = position.round(_TIE_DIGITS)
    rounded = {
        "floor": np.floor(position),
        "ceil": np.ceil(position),
        "round_prefer_floor": np.ceil(position - 0.5),
        "round_prefer_ceil": np.floor(position + 0.5),
    }
    return np.asarray(rounded.get(rounding, position).clip(0, source - 1))


def _picks_like(op: Op, coordinates: str, rounding: str) -> bool | None:
    attrs = op.attrs
    if attrs["mode"] != "nearest":
        return None
    return all(
        np.array_equal(
            _picks(source, result, scale, attrs["coordinate_transformation_mode"], attrs["nearest_mode"]),
            _picks(source, result, result / source, coordinates, rounding),
        )
        for source, result, scale in zip(op.inputs[0].shape, op.output.shape, attrs["scales"])
        if source and result and scale != 1
    )


@op_feature("Resize")
def picks_like_floor(op: Op) -> bool | None:
    """Whether a nearest Resize reads element floor(i * in / out) for output i, on every axis."""
    return _picks_like(op, "asymmetric", "floor")


@op_feature("Resize")
def picks_like_centres(op: Op) -> bool | None:
    """Whether a nearest Resize reads element floor((i + 0.5) * in / out) for output i, on every axis."""
    return _picks_like(op, "half_pixel", "round_prefer_ceil")


@op_feature("Resize")
def picks_like_corners(op: Op) -> bool | None:
    """Whether a nearest Resize reads the element nearest to i * (in - 1) / (out - 1), ties going up."""
    return _picks_like(op, "align_corners", "round_prefer_ceil")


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
