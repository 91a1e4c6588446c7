"""Forms for faults that only a run shows: wrong fusions, and overflow in fp16."""

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st

from npufit.graph import to_proto
from npufit.numerics.samples import random_inputs
from tests.rewrites.arithmetic import assert_same_on, briefly, largest_value, opsets, replaced, shapes
from tests.rewrites.harness import declined
from tests.support import dims, graph

BARRIERS = ["barrier-after-by-halves", "barrier-before-by-halves", "barrier-after-by-signs", "barrier-before-by-signs"]
RESCALINGS = ["rescale-by-16", "rescale-by-256", "rescale-by-4096", "rescale-up-by-256"]
CHAINS = [
    "[culprit] q = Mul(x, x) m = ReduceMean<axes=[-1]>(q) s = Add(m, small) y = Sqrt(s)",
    "[culprit] q = Pow(x, two) p = Mul(z, z) s = Add(q, p) r = Sqrt(s) y = Tanh(r)",
    "q = Mul(x, x) [culprit] y = ReduceMean<axes=[-1]>(q)",
    "t = Transpose(z) [culprit] p = MatMul(x, t) s = Mul(p, small) y = Softmax(s)",
    "[culprit] s = ReduceSumSquare<axes=[-1]>(x) r = Sqrt(s) y = Div(x, r)",
    "[culprit] y = ReduceL2<axes=[-1]>(x)",
]


def chain(body, shape=(3, 8), opset=13):
    return graph(f"(float[{dims(shape)}] x, float[{dims(shape)}] z) => (y) {{ {body} }}", opset, two=2.0, small=1e-3)


@pytest.mark.parametrize("rewrite_id", BARRIERS)
@briefly
@given(shapes, st.sampled_from(["Tanh(a)", "Add(a, c)", "Softmax<axis=0>(a)", "Concat<axis=0>(a, x)"]), opsets)
def test_barriers(rewrite_id, shape, node, opset):
    text = f"(float[2,{dims(shape)}] x) => (y) {{ a = Sigmoid(x) [culprit] b = {node} y = Abs(b) }}"
    result = replaced(graph(text, opset, c=(1,)), rewrite_id, in_qdq="halves" in rewrite_id)
    (op,) = (op for op in result.ops() if op.type == ("Abs" if "after" in rewrite_id else "Sigmoid"))
    assert {one.type for one in op.producers + op.consumers} <= {"Concat", "Slice", "Add", "Mul", "Relu"}


@pytest.mark.parametrize("rewrite_id", BARRIERS[::2])
def test_a_barrier_survives_the_optimiser(rewrite_id, tmp_path):
    original = graph("(float[1,2,4,4] x) => (y) { [culprit] a = Conv(x, w) y = Sigmoid(a) }", w=(2, 2, 1, 1))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    for subject, is_fused in ((original, True), (replaced(original, rewrite_id), False)):
        onnxruntime.InferenceSession(to_proto(subject).SerializeToString(), options)
        kinds = {node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node}
        assert ("Sigmoid" not in kinds) == is_fused


@given(
    st.sampled_from(RESCALINGS),
    st.sampled_from(CHAINS),
    st.tuples(st.integers(1, 5), st.integers(1, 5)),
    st.sampled_from([11, 13, 17]),
)
def test_rescaling_keeps_the_result(rewrite_id, body, shape, opset):
    replaced(chain(body, shape, opset), rewrite_id)


@pytest.mark.parametrize("body", CHAINS[:5])
def test_rescaling_keeps_every_tensor_inside_fp16(body):
    original = chain(body)
    feeds = {name: np.sign(value) * np.float32(20) for name, value in random_inputs(original).items()}
    feeds["x"][0, 0] = feeds["z"][0, 0] = 400
    result = replaced(original, "rescale-by-256")
    assert largest_value(result, **feeds) < 65504 < largest_value(original, **feeds)
    assert_same_on(original, result, **feeds)


def test_near_misses():
    for rewrite_id in RESCALINGS:
        declined(chain("[culprit] s = Add(x, z) y = Tanh(s)"), rewrite_id, "smaller again")
    for rewrite_id in BARRIERS:
        declined(chain("[culprit] y = Flatten(x)"), rewrite_id, "nothing")
    declined(chain("[culprit] y = Tanh(x)"), "barrier-before-by-signs", "no operator")
