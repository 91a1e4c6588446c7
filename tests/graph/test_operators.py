import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from npufit.graph import Node, Patch, UnknownError, cut
from npufit.numerics.reference import run
from npufit.numerics.samples import random_inputs
from tests.support import graph


def last(text, opset=13, **weights):
    return list(graph(text, opset, **weights).ops())[-1]


@pytest.mark.parametrize(
    ("body", "opset", "expected"),
    [
        ("ReduceSum<axes=[-1]>(x)", 11, {"axes": (3,), "keepdims": 1}),
        ("ReduceSum(x, minus_one)", 13, {"axes": (3,)}),
        ("ReduceMean(x)", 18, {"axes": (0, 1, 2, 3)}),
        ("Softmax(x)", 11, {"axes": (1, 2, 3)}),
        ("Softmax(x)", 13, {"axes": (3,)}),
        ("Clip<max=6.0>(x)", 7, {"min": -np.inf, "max": 6}),
        ("Clip(x, , six)", 13, {"min": -np.inf, "max": 6}),
        ("Pad<pads=[0,0,0,1,0,0,0,2], value=6.0>(x)", 10, {"pads": (0, 0, 0, 1, 0, 0, 0, 2), "value": 6}),
        ("Pad(x, pair, six, minus_one)", 18, {"pads": (0, 0, 0, 1, 0, 0, 0, 2), "value": 6}),
        ("Upsample<scales=[1.0,1.0,2.0,2.0]>(x)", 7, {"sizes": (1, 2, 10, 12), "nearest_mode": "floor"}),
        ("Resize<axes=[2,3]>(x, , , pair)", 18, {"scales": (1, 1, 1 / 5, 2 / 6), "sizes": (1, 2, 1, 2)}),
        ('MaxPool<kernel_shape=[2,3], auto_pad="SAME_LOWER">(x)', 11, {"pads": (1, 1, 0, 1), "strides": (1, 1)}),
        ("Squeeze(x)", 13, {"axes": (0,)}),
        ("Transpose(x)", 13, {"perm": (3, 2, 1, 0)}),
        ("Concat<axis=-3>(x, x)", 13, {"axis": 1}),
    ],
)
def test_settings_read_alike_at_every_opset(body, opset, expected):
    op = last(f"(float[1,2,5,6] x) => (y) {{ y = {body} }}", opset, minus_one=[-1], six=6.0, pair=[1, 2])
    assert {key: op.attrs[key] for key in expected} == expected


def test_a_setting_that_is_computed_at_run_time_is_unknown():
    op = last("(float[4,4] x, int64[1] axes) => (y) { y = ReduceSum(x, axes) }")
    with pytest.raises(UnknownError):
        op.attrs["axes"]


bounds = st.integers(-12, 12) | st.sampled_from([2**63 - 1, -(2**63)])


@given(bounds, bounds, st.sampled_from([1, 2, 3, -1, -2]))
def test_slice_ranges_are_what_onnx_runtime_takes(start, end, step):
    assume(step > 0 or end != 2**63 - 1)  # ONNX and ONNX Runtime disagree there
    sliced = graph("(float[7] x) => (y) { y = Slice(x, a, b, axes, step) }", a=[start], b=[end], axes=[0], step=[step])
    (op,) = sliced.ops()
    taken = run(sliced, {"x": np.arange(7, dtype=np.float32)})["y"].tolist()
    assert (list(op.attrs["ranges"][0]), op.output.shape) == (taken, (len(taken),))


@given(st.integers(3, 9), st.integers(2, 3), st.integers(1, 3), st.integers(0, 1), st.sampled_from([11, 22]))
def test_ceil_mode_shapes_are_what_onnx_runtime_gives(size, kernel, stride, pad, opset):
    settings = f"kernel_shape=[{kernel}], strides=[{stride}], pads=[{pad},{pad}], ceil_mode=1"
    pooled = graph(f"(float[1,1,{size}] x) => (y) {{ y = MaxPool<{settings}>(x) }}", opset)
    assert pooled.type("y").shape == run(pooled, random_inputs(pooled))["y"].shape


GRID = {"s": np.float32(0.5), "z": np.int8(3), "w": np.full((2, 1, 1, 1), 7, np.int8)}
QDQ = """(int8[1,1,4,4] x) => (y) {
    a = DequantizeLinear(x, s, z) b = DequantizeLinear(w, s, z) c = Conv(a, b) y = QuantizeLinear(c, s, z) }"""
QOPERATOR = "(int8[1,1,4,4] x) => (y) { y = QLinearConv(x, s, z, w, s, z, s, z) }"


@pytest.mark.parametrize("text", [QDQ, QOPERATOR])
def test_both_quantised_forms_give_one_view(text):
    (op,) = graph(text, **GRID).ops()
    assert (op.type, op.is_quantized, op.attrs["kernel_shape"]) == ("Conv", True, (1, 1))
    assert op.inputs[0].is_graph_input and op.output.is_graph_output
    assert op.inputs[1].value.ravel().tolist() == [2.0, 2.0]
    assert op.output.quant.range == (-65.5, 62.0)


def test_an_operator_with_no_q_after_it_is_not_quantised():
    assert not last("(int8[4] x) => (y) { a = DequantizeLinear(x, s, z) y = Sigmoid(a) }", **GRID).is_quantized


def test_contrib_operators_get_shapes():
    text = (
        '(float[1,2,8,8] x) => (y) { a = com.microsoft.FusedConv<activation="Relu">(x, w) y = com.microsoft.Gelu(a) }'
    )
    assert last(text, w=(3, 2, 3, 3)).output.shape == (1, 3, 6, 6)


CHAIN = "(float[3] x) => (y) { [scale] a = Mul(x, w) [squash] b = Tanh(a) [end] y = Neg(b) }"


def test_a_patch_drops_what_it_orphans_and_can_be_undone():
    patched = graph(CHAIN, w=(3,))
    before, old = list(patched.nodes), patched.node("squash")
    undo = patched.apply(Patch.at(patched.positions[old], [Node.make("new", "Relu", ["x"], ["b"])], [old]))
    assert ([node.name for node in patched.nodes], patched.weights) == (["new", "end"], {})
    patched.apply(undo)
    assert (patched.nodes, list(patched.weights)) == (before, ["w"])


def test_a_cut_takes_its_weights_and_opens_its_edges():
    whole = graph(CHAIN, w=(3,))
    part = cut(whole, [whole.node("scale"), whole.node("end")])
    assert (list(part.inputs), part.outputs, list(part.weights)) == (["x", "b"], ("a", "y"), ["w"])
