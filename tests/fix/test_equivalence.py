"""The one judge of whether two results of ONNX Runtime are the same."""

import numpy as np

from npufit.numerics.equivalence import damage, difference, output_difference, rounding
from tests.support import graph

ROUNDING = rounding(np.dtype(np.float32))
VALUES = np.random.default_rng(0).standard_normal(100).astype(np.float32)


def test_rounding_passes_and_more_does_not():
    assert not difference(VALUES, np.nextafter(VALUES, 9), ROUNDING).beyond
    assert difference(VALUES, np.nextafter(VALUES, 9)).beyond == 100
    assert difference(VALUES, VALUES + np.float32(1e-3), ROUNDING).beyond == 100


def test_sentinels_excuse_nothing_beside_them():
    masked = np.where(np.arange(100) < 95, np.float32(-1e9), VALUES)
    zeroed = np.where(np.arange(100) < 95, masked, np.float32(0))
    assert difference(masked, zeroed, ROUNDING).beyond == 5
    assert damage(masked, zeroed) == 1


def test_nan_in_the_reference_is_not_compared_and_any_other_is_wrong():
    holes = np.where(np.arange(100) < 30, np.float32(np.nan), VALUES)
    found = difference(holes, VALUES)
    assert (found.values, found.compared, found.beyond) == (100, 70, 0)
    assert difference(VALUES, holes, ROUNDING).beyond == 30
    assert difference(np.float32([np.inf, 1]), np.float32([-np.inf, 1]), ROUNDING).beyond == 1


def test_large_integers_are_told_apart():
    assert difference(np.int64([2**60, -5]), np.int64([2**60 + 1, -5])).largest == 1


def test_scores_are_not_judged_by_the_boxes_beside_them():
    subject = graph("(float[4,25] b, float[1,25] x) => (y) { s = Sigmoid(x) y = Concat<axis=0>(b, s) }")
    expected = np.concatenate([np.full((4, 25), 640), np.full((1, 25), 0.01)]).astype(np.float32)
    assert output_difference(subject, "y", expected, np.where(expected < 1, np.float32(0), expected)).beyond == 25
