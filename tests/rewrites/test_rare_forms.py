"""Forms of an operator that the drawn examples seldom reach."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.rewrites.families import fewer, opsets
from tests.rewrites.harness import op_types, quantized, rewritten
from tests.support import graph

WEIGHTS = {
    "square": np.arange(16, dtype=np.float32).reshape(4, 4) / 9,
    "row": np.arange(1, 5, dtype=np.float32),
    "turns": np.arange(8, dtype=np.float32).reshape(2, 1, 2, 1, 2),
}
FORMS = [
    ("lppool-to-conv", "float[1,2,5,5] x", "[culprit] y = LpPool<p=1, kernel_shape=[2,2]>(x)", "Abs Conv"),
    ("clip-to-max-min", "float[3,4] x, float low", "[culprit] y = Clip(x, low)", "Max"),
    ("affine-into-producer", "float[3,4] x", "p = Gemm(x, square) [culprit] y = Mul(p, row)", "Gemm"),
    ("einsum-to-matmul", "float[4,3] x", '[culprit] y = Einsum<equation="ij,jk->ki">(square, x)', "MatMul Transpose"),
    ("elementwise-down-to-rank-4", "float[1,3,1,3,1] x", "[culprit] y = Mul(x, turns)", "Concat Mul"),
    ("maxpool-to-cascade", "float[1,2,1,9] x", "[culprit] y = MaxPool<kernel_shape=[1,5]>(x)", "MaxPool Slice"),
    ("maxpool-to-cascade", "float[1,2,1,8] x", "[culprit] y = MaxPool<kernel_shape=[1,8]>(x)", "MaxPool"),
    ("maxpool-to-cascade", "float[1,2,9,9] x", "[culprit] y = MaxPool<kernel_shape=[3,5]>(x)", "MaxPool Slice"),
]


@pytest.mark.parametrize(("name", "inputs", "body", "wanted"), FORMS)
def test_a_rare_form_keeps_its_results(name, inputs, body, wanted):
    used = {key: value for key, value in WEIGHTS.items() if key in body}
    result = rewritten(graph(f"({inputs}) => (y) {{ {body} }}", **used), name)
    assert set(op_types(result)) - {"Reshape"} == set(wanted.split())


def test_a_quantised_hard_sigmoid_is_clipped_first():
    original = quantized(graph("(float[8,8] x) => (y) { [culprit] y = HardSigmoid(x) }"))
    assert [op.type for op in rewritten(original, "hard-sigmoid-to-clip").ops()] == ["Clip", "Mul", "Add"]


# The tests of whole families draw these too seldom for the audit to rely on.
NARROW = {
    "conv-3d-to-2d": ("1,2,3,{n},4", "Conv(x, w)", {"w": (3, 2, 2, 2, 2)}),
    "conv-multiplier-to-depthwise": ("1,2,{n},4", "Conv<group=2>(x, w)", {"w": (4, 1, 3, 3)}),
    "conv-stride-to-transpose": ("1,2,{n},6", "Conv<strides=[2,2]>(x, w)", {"w": (3, 2, 3, 3)}),
    "maxpool-to-cascade": ("1,2,{n},7", "MaxPool<kernel_shape=[5,5], pads=[2,2,2,2]>(x)", {}),
    "maxpool-to-disjoint-pools": ("1,2,{n},5", "MaxPool<kernel_shape=[3,3]>(x)", {}),
    "pool-ceil-to-padding": ("1,2,{n},5", "MaxPool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1>(x)", {}),
    "resize-to-maxpool": (
        "1,2,{n},8",
        "Resize(x, roi, by)",
        {"roi": np.zeros(0, np.float32), "by": np.array([1, 1, 1, 0.5], np.float32)},
    ),
}


@pytest.mark.parametrize("name", NARROW)
@fewer
@given(st.integers(3, 9), opsets)
def test_a_narrow_rewrite_at_any_height(name, height, opset):
    shape, call, weights = NARROW[name]
    rewritten(graph(f"(float[{shape.format(n=height)}] x) => (y) {{ [culprit] y = {call} }}", opset, **weights), name)
