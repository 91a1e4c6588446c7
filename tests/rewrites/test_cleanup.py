import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from npufit.graph import load, to_proto
from npufit.rewrites.cleanup import convert_opset, drop_no_ops, make_static
from npufit.rewrites.reasons import Declined
from npufit.rewrites.registry import Grade
from tests.rewrites.harness import assert_same_results, op_types, quantized
from tests.support import graph, model

WEIGHTS = {
    "last": [-1],
    "first": [0],
    "pair": [1, 3],
    "six": 6.0,
    "pads": [0, 0, 1, 0, 0, 0, 2, 1],
    "grow": np.array([1, 1, 1.5, 2]),
    "shrink": np.array([1, 1, 0.6, 0.5]),
    "gain": (6,),
}
OLD_AND_NEW = [
    (7, 'y = Upsample<mode="linear", scales=[1.0,1.0,2.0,2.0]>(x)'),
    (7, "y = Clip<min=0.5>(x)"),
    (7, "y = Dropout<ratio=0.3>(x)"),
    (9, "y = Upsample(x, grow)"),
    (9, "y = Slice<starts=[1], ends=[3], axes=[2]>(x)"),
    (9, "y, i = TopK<k=2>(x)"),
    (10, "y = Resize(x, shrink)"),
    (10, "y = Pad<pads=[0,0,1,0,0,0,2,1], value=1.5>(x)"),
    (11, "y = Softmax<axis=1>(x)"),
    (11, "y, b = Split<axis=1, split=[1,3]>(x)"),
    (11, "y = Unsqueeze<axes=[0]>(x)"),
    (13, "y = Softmax<axis=1>(x)"),
    (13, "y = Resize(x, , shrink)"),
    (13, "y = Squeeze(x, first)"),
    (13, "y, b = Split<axis=1>(x)"),
    (14, "y = HardSwish(x)"),
    (17, "y = LayerNormalization(x, gain)"),
    (18, "y = ReduceMean<keepdims=0>(x, last)"),
    (18, "y, b = Split<axis=2, num_outputs=2>(x)"),
    (19, "y = Pad(x, pads, six)"),
    (20, "y = Gelu(x)"),
]


@pytest.mark.parametrize("wanted", [11, 13, 18, 21])
def test_opsets_move_up_and_down(wanted):
    for opset, body in OLD_AND_NEW:
        original = graph(f"(float[1,4,5,6] x) => (y) {{ {body} }}", opset, **WEIGHTS)
        proto = to_proto(convert_opset(original, wanted))
        onnx.checker.check_model(proto, full_check=True)
        assert proto.opset_import[0].version == wanted, body
        assert_same_results(original, load(proto))


def test_per_channel_scales_cannot_go_below_opset_13():
    original = quantized(graph("(float[1,2,4,4] x) => (y) { y = Conv(x, w) }", w=(3, 2, 1, 1)))
    with pytest.raises(Declined, match="per-channel"):
        convert_opset(original, 11)


def test_static_work_is_done_ahead():
    text = """(float[N,6] x, float[6] w) => (y, s) {
        s = Shape(x) twice = Add(w, w) [kept] a = Mul(x, twice) unused = Neg(a) [last] y = Reshape(a, s) }"""
    original = load(model(text, w=(6,)))
    static, done = make_static(original)
    assert [(node.name, node.op) for node in static.nodes] == [("s", "Constant"), ("kept", "Mul"), ("last", "Reshape")]
    assert [value.name for value in to_proto(static).graph.input] == ["x"]
    assert "pinned input x to 1x6" in done
    assert_same_results(original, static, Grade.EXACT)
    assert make_static(load(to_proto(static)))[1] == []


def test_quantised_weights_stay_quantised():
    original = quantized(graph("(float[1,2,4,4] x) => (y) { y = Conv(x, w) }", w=(3, 2, 1, 1)))
    (conv,) = make_static(original)[0].ops()
    assert conv.inputs[1].is_quantized


@given(st.booleans(), st.booleans())
def test_nested_ifs_on_constants_become_their_branches(outer, inner):
    text = """(float[3] x) => (float[3] y) { y = If(outer) <
        then_branch = a () => (float[3] t) { r = Relu(x) t = If(inner) <
            then_branch = b () => (float[3] u) { u = Add(r, r) },
            else_branch = c () => (float[3] u) { u = Sub(r, x) }> },
        else_branch = d () => (float[3] t) <float[1] k = {2}> { r = Neg(x) t = Mul(r, k) }> }"""
    original = graph(text, outer=outer, inner=inner)
    static = drop_no_ops(make_static(original)[0])[0]
    assert set(op_types(static)) == ({"Relu", "Add" if inner else "Sub"} if outer else {"Neg", "Mul"})
    onnx.checker.check_model(to_proto(static), full_check=True)
    assert_same_results(original, static, Grade.EXACT)


def test_no_ops_go_but_the_interface_stays():
    text = """(float[3] x) => (y, copy) {
        a = Identity(x) [work] b = Relu(a) c = Cast<to=1>(b) [kept] d = Identity(c) e = Neg(d) y = Dropout(e)
        copy = Identity(x) }"""
    original = graph(text)
    dropped = drop_no_ops(original, keep=["kept"])[0]
    assert [node.op for node in dropped.nodes] == ["Relu", "Identity", "Neg", "Identity"]
    assert_same_results(original, dropped, Grade.EXACT)
