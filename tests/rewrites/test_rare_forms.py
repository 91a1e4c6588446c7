"""Forms of an operator that the drawn examples seldom reach."""

import numpy as np
import pytest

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
