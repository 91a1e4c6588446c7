import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from npufit.numerics.reference import run
from tests.rewrites.harness import declined, op_types, rewritten
from tests.support import dims, graph

SHAPES = st.lists(st.integers(1, 6), min_size=1, max_size=4)
OPSETS = st.sampled_from([11, 13, 18])
DIVISORS = ["s = Mul(x, x) t = Add(s, e) b = Sqrt(t)", "s = Abs(x) b = Add(e, s)", "b = Max(x, e)", "b = Clip(x, e)"]


@given(SHAPES, OPSETS, st.sampled_from(DIVISORS), st.sampled_from(["Div(x, b)", "Reciprocal(b)"]), st.integers(-9, 1))
def test_divide_by_asinh(shape, opset, divisor, call, exponent):
    original = graph(f"(float[{dims(shape)}] x) => (y) {{ {divisor} [culprit] y = {call} }}", opset, e=10.0**exponent)
    result = rewritten(original, "divide-by-asinh")
    assert not op_types(result).keys() & {"Div", "Reciprocal"}
    for size in (0, 1e-6, 1e9):
        feeds = {"x": np.full(shape, size, np.float32)}
        np.testing.assert_allclose(run(result, feeds)["y"], run(original, feeds)["y"], rtol=1e-5)


@given(SHAPES, OPSETS, st.sampled_from(DIVISORS), st.integers(-9, -1))
def test_log_by_asinh(shape, opset, operand, exponent):
    original = graph(f"(float[{dims(shape)}] x) => (y) {{ {operand} [culprit] y = Log(b) }}", opset, e=10.0**exponent)
    result = rewritten(original, "log-by-asinh")
    assert "Log" not in op_types(result)
    for size in (0, 1e-6, 1e9):
        feeds = {"x": np.full(shape, size, np.float32)}
        np.testing.assert_allclose(run(result, feeds)["y"], run(original, feeds)["y"], atol=1e-5)


@pytest.mark.parametrize("divisor", ["b = Add(x, e)", "b = Abs(x)", "s = Abs(x) t = Mul(s, x) b = Add(t, e)"])
def test_a_divisor_that_can_reach_zero_is_declined(divisor):
    declined(graph(f"(float[4] x) => (y) {{ {divisor} [culprit] y = Div(x, b) }}", e=1.0), "divide-by-asinh", "zero")
    declined(graph(f"(float[4] x) => (y) {{ {divisor} [culprit] y = Log(b) }}", e=1.0), "log-by-asinh", "zero")


def test_a_clip_with_a_bound_at_run_time_proves_nothing():
    text = "(float[4] x, float low) => (y) { c = Clip(x, low) b = Add(c, e) [culprit] y = Div(x, b) }"
    declined(graph(text, e=30.0), "divide-by-asinh", "zero")


@given(SHAPES, OPSETS, st.data())
def test_softmax_without_div(shape, opset, data):
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    shape = [min(size, 4) for size in shape]
    original = graph(f"(float[{dims(shape)}] x) => (y) {{ [culprit] y = Softmax<axis = {axis}>(x) }}", opset)
    assert not op_types(rewritten(original, "softmax-without-div")).keys() & {"Div", "Softmax"}


def test_a_long_softmax_is_declined():
    declined(graph("(float[1,5000] x) => (y) { [culprit] y = Softmax(x) }"), "softmax-without-div", "over 4096")
