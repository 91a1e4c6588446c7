"""Resize in every mode."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.rewrites.families import check_all, fewer, ints, opsets, rewrites_in, single, table_tests
from tests.rewrites.harness import op_types, quantized, rewritten
from tests.support import graph

NAMES = rewrites_in("resize")
BY_MATRICES = "resize-axis-to-conv resize-to-transposed-conv resize-to-sliced-conv resize-to-matmul"
BY_COPIES = "resize-to-slices resize-to-row-slices resize-to-gather"
COORDINATES = ["half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"]
ROUNDINGS = ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]
lengths = st.integers(4, 14)
ratios = st.sampled_from([0.25, 0.5, 0.7, 1, 1.5, 2, 3, 4])


def resize(mode="nearest", scales=(2, 2), coordinates="half_pixel", x=(1, 2, 8, 8), opset=13, more="", sizes=None):
    settings = f'mode="{mode}", coordinate_transformation_mode="{coordinates}"{more}'
    if sizes:
        return partial(
            single, x, f"Resize<{settings}>(x, none, none, sizes)", opset, none=np.zeros(0), sizes=ints(*x[:2], *sizes)
        )
    scales = np.array([1] * (len(x) - len(scales)) + list(scales), np.float32)
    return partial(single, x, f"Resize<{settings}>(x, none, scales)", opset, none=np.zeros(0), scales=scales)


@fewer
@given(
    lengths,
    lengths,
    st.tuples(ratios, ratios) | ratios.map(lambda one: (one, one)),
    st.sampled_from(["nearest", "linear", "cubic"]),
    st.sampled_from(COORDINATES),
    st.sampled_from(ROUNDINGS),
    st.booleans(),
    opsets,
    st.booleans(),
)
def test_resize(height, width, scales, mode, coordinates, rounding, by_size, opset, is_quantized):
    sizes = (int(height * scales[0]), int(width * scales[1])) if by_size else None
    original = resize(mode, scales, coordinates, (1, 3, height, width), opset, f', nearest_mode="{rounding}"', sizes)()
    is_nearest = mode == "nearest"
    due = {BY_MATRICES: True, BY_COPIES: is_nearest, "resize-to-weighted-gathers": not is_nearest}
    # Interpolation weights can need more than 8 bits; the verifier then turns the rewrite down.
    check_all(original, NAMES, due, is_quantized and is_nearest)


@fewer
@given(st.lists(st.integers(2, 6), min_size=1, max_size=5), st.data(), st.sampled_from(ROUNDINGS))
def test_nearest_along_any_axes(shape, data, rounding):
    scales = [data.draw(st.sampled_from([0.5, 1, 1, 1.4, 2])) for _ in shape]
    original = resize("nearest", scales, "asymmetric", tuple(shape), more=f', nearest_mode="{rounding}"')()
    check_all(original, NAMES, {BY_MATRICES: True, BY_COPIES: True})


@fewer
@given(lengths, lengths, st.integers(2, 4), st.sampled_from(COORDINATES[:2]), opsets)
def test_whole_ratios(height, width, ratio, coordinates, opset):
    small, large = (1, 2, height, width), (1, 2, height * ratio, width * ratio)
    rewritten(resize("nearest", (ratio, 2), x=small, opset=opset)(), "resize-to-plain-nearest")
    rewritten(resize("linear", (ratio, ratio), coordinates, small, opset)(), "resize-to-nearest-and-conv")
    rewritten(
        resize("linear", coordinates=coordinates, x=large, opset=opset, sizes=small[2:])(), "resize-to-strided-conv"
    )


@pytest.mark.parametrize(
    "make",
    [
        resize("linear", (0.5, 0.25), opset=18, more=", antialias=1", x=(1, 2, 16, 16)),
        resize("cubic", (2, 0.6), more=", exclude_outside=1, cubic_coeff_a=-0.5"),
        resize("linear", (1.3, 0.6), "half_pixel_symmetric", opset=19),
        resize("nearest", (2, 3), "tf_half_pixel_for_nn", opset=11, more=', nearest_mode="floor"'),
        resize("linear", (1.1, 2)),
        resize("linear", (2,), x=(2, 3, 7)[1:]),
        partial(
            single,
            (1, 2, 4, 8),
            'Resize<mode="linear", axes=[3,2], keep_aspect_ratio_policy="not_larger">(x, , , s)',
            18,
            s=ints(16, 30),
        ),
        partial(
            single,
            (1, 2, 8, 8),
            'Resize<mode="linear", coordinate_transformation_mode="tf_crop_and_resize">(x, roi, , s)',
            roi=np.array([0, 0, 0.2, 0.1, 1, 1, 0.9, 1.2]),
            s=ints(1, 2, 8, 5),
        ),
    ],
)
def test_rare_settings(make):
    check_all(make(), NAMES, {BY_MATRICES: True})


@pytest.mark.parametrize(
    ("name", "coordinates", "side"),
    [
        ("resize-to-nearest-and-conv", "half_pixel", 28),
        ("resize-to-nearest-and-conv", "asymmetric", 14),
        ("resize-to-transposed-conv", "align_corners", 14),
        ("resize-axis-to-conv", "align_corners", 20),
    ],
)
def test_quantized_interpolation_stays_within_a_step(name, coordinates, side):
    rewritten(quantized(resize("linear", coordinates=coordinates, x=(1, 8, 7, 7), sizes=(side, side))()), name)


@pytest.mark.parametrize("name", ["resize-axis-to-conv", "resize-to-sliced-conv"])
def test_odd_sizes_on_the_last_axis_stay_cheap(name):
    result = rewritten(resize("linear", x=(1, 8, 31, 151), sizes=(31, 67))(), name)
    assert set(op_types(result)) <= {"Reshape", "Slice", "Split", "Concat", "Conv"}
    assert sum(op.inputs[1].size for op in result.ops() if op.type == "Conv") < 8 * 31 * 151 * 67 / 10


def test_a_repeating_pattern_takes_few_slices():
    assert op_types(rewritten(resize(scales=(1.5, 0.5), x=(1, 1, 300, 301))(), "resize-to-slices"))["Slice"] < 10


NEAREST, LINEAR, ODD = resize(), resize("linear"), resize("linear", (0.7, 1.5))
CORNERS, HALF = resize("linear", coordinates="align_corners"), resize(scales=(0.5, 1))
INTEGERS = partial(graph, "(uint8[1,1,4,4] x) => (y) { [culprit] y = Resize(x, , s) }", s=np.array([1.0, 1, 0.5, 1]))
TABLE = {
    "resize-to-plain-nearest": (NEAREST, "Resize", HALF, "does not just repeat"),
    "resize-to-half-pixel": (resize("linear", coordinates="pytorch_half_pixel"), "Resize", CORNERS, "other positions"),
    "resize-sizes-to-scales": (resize(sizes=(16, 4)), "Resize", NEAREST, "already"),
    "resize-to-slices": (HALF, "Slice Concat", LINEAR, "interpolates"),
    "resize-to-row-slices": (HALF, "Slice Concat", LINEAR, "interpolates"),
    "resize-to-gather": (INTEGERS, "Gather", LINEAR, "interpolates"),
    "resize-to-maxpool": (HALF, "MaxPool", NEAREST, "every k-th"),
    "resize-axis-to-conv": (ODD, "Conv", INTEGERS, "integers"),
    "resize-to-dilated-convs": (LINEAR, "Conv Pad", INTEGERS, "integers"),
    "resize-to-transposed-conv": (ODD, "Transpose Conv", INTEGERS, "integers"),
    "resize-to-sliced-conv": (ODD, "Split Concat Conv", INTEGERS, "integers"),
    "resize-to-matmul": (ODD, "Transpose MatMul", INTEGERS, "integers"),
    "resize-to-weighted-gathers": (ODD, "Gather Mul Add", NEAREST, "does not interpolate"),
    "resize-to-strided-conv": (resize("linear", (0.5, 0.25)), "Slice Conv", LINEAR, "enlarges"),
    "resize-to-nearest-and-conv": (LINEAR, "Slice Concat Resize Conv", CORNERS, "place to place"),
    "resize-to-conv-transpose": (LINEAR, "Slice Concat ConvTranspose", resize("linear", (1.5, 1.5)), "whole number"),
}
test_example_and_near_miss = table_tests(NAMES, TABLE)
