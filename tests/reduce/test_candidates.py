import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from npufit.device.cutter import Cutter
from npufit.graph import load, to_proto
from npufit.numerics import reference
from npufit.numerics.samples import random_inputs
from tests.reduce.helpers import has, has_type, kept, network, reduced
from tests.support import graph, model

ONE, SCALE, ZERO = np.array([1]), np.float32(0.05), np.uint8(128)
CODES = np.random.default_rng(0).integers(0, 255, (4, 4, 3, 3), dtype=np.uint8)
AWKWARD = """(float[2,6] x, bool flag) => (y, z) {
    [shape] s = Shape(x)  [gather] n = Gather(s, one)  [concat] wanted = Concat <axis=0> (n, rest)
    [reshape] r = Reshape(x, wanted)  [relu] p = Relu(r)
    [nonzero] where = NonZero(p)  [cast] f = Cast <to=1> (where)  [count] m = Shape(f)  [fill] g = Expand(half, m)
    [add] y = Add(f, g)
    [split] pieces = SplitToSequence(x)  [at] first = SequenceAt(pieces, index)
    [choice] z = If(flag) <
        then_branch = a () => (float[1,6] u) { [inner_tanh] v = Tanh(first) [inner_neg] u = Neg(v) },
        else_branch = b () => (float[1,6] w) { [inner_abs] w = Abs(first) }>
}"""
QUANTIZED = """(float[1,4,8,8] x) => (float[1,4,8,8] y) {
    q0 = QuantizeLinear(x, scale, zero)  d0 = DequantizeLinear(q0, scale, zero)
    w = DequantizeLinear(codes, scale, zero)
    [conv] c = Conv <pads=[1,1,1,1]> (d0, w)
    q1 = QuantizeLinear(c, scale, zero)  d1 = DequantizeLinear(q1, scale, zero)
    [sigmoid] s = Sigmoid(d1)  q2 = QuantizeLinear(s, scale, zero)
    [packed] q3 = QLinearConv <pads=[1,1,1,1]> (q2, scale, zero, codes, scale, zero, scale, zero)
    y = DequantizeLinear(q3, scale, zero)
}"""


def awkward():
    return graph(AWKWARD, one=ONE, rest=-ONE, half=np.float32(0.5), index=np.array(0))


def quantized():
    return graph(QUANTIZED, scale=SCALE, zero=ZERO, codes=CODES)


def stored(folder):
    return load(folder / "model.onnx"), dict(np.load(folder / "inputs.npz"))


@given(st.sampled_from([awkward, quantized]), st.data())
def test_any_subset_is_valid_and_computes_what_it_did_in_the_whole(make, data):
    whole = make()
    feeds = random_inputs(whole)
    parts = Cutter(whole, feeds)
    candidate = parts.piece(data.draw(st.sets(st.sampled_from(range(len(parts.operators))), min_size=1)))
    onnx.checker.check_model(to_proto(candidate.graph), full_check=True)
    np.testing.assert_equal(candidate.expected, reference.run(whole, feeds, candidate.graph.outputs))


def test_a_quantized_operator_keeps_its_group(tmp_path):
    result = reduced(quantized(), has("conv"), tmp_path)
    small, _ = stored(tmp_path)
    assert kept(result) == ["conv"]
    assert small.op(small.node("conv")).is_quantized
    assert small.value("scale") == SCALE
    assert not np.array_equal(small.value("codes"), CODES)


def test_shape_arithmetic_can_be_the_fault(tmp_path):
    assert kept(reduced(awkward(), has_type("Gather"), tmp_path)) == ["gather"]


def test_an_if_is_opened(tmp_path):
    def test(candidate):
        return "Tanh" in onnx.printer.to_text(to_proto(candidate.graph))

    assert kept(reduced(awkward(), test, tmp_path, shrink=True)) == ["inner_tanh"]


def test_weights_data_and_metadata_are_gone(tmp_path):
    proto = network()
    proto.doc_string = proto.graph.name = proto.producer_name = "classified"
    for item in (*proto.graph.node, *proto.graph.initializer):
        item.doc_string = "/home/classified/train.py"
        item.metadata_props.add(key="stack", value="classified")
    original = load(proto)
    feeds = {"t0": np.random.default_rng(5).standard_normal((1, 6, 10, 12), np.float32)}
    result = reduced(original, has("conv0"), tmp_path, feeds=feeds, sees_inputs=True)
    everything = everything_in(tmp_path)
    assert not result.original_data
    for secret in (b"classified", original.value("w0").tobytes()[:16], feeds["t0"].tobytes()[:16]):
        assert secret not in everything


def everything_in(folder):
    return b"".join(path.read_bytes() for path in folder.iterdir())


def test_a_constant_that_stays_loses_its_notes(tmp_path):
    proto = model("(float[2,6] x) => (float[3,4] y) { [n] y = Reshape(x, shape) }", shape=np.array([3, 4]))
    proto.graph.initializer[0].doc_string = "classified"
    proto.graph.initializer[0].metadata_props.add(key="stack", value="classified")
    reduced(load(proto), has("n"), tmp_path)
    assert b"classified" not in everything_in(tmp_path)


@pytest.mark.parametrize(
    "node",
    [
        "y = ai.onnx.ml.Scaler <offset = [0.731947, 0.28431], scale = [1.0, 2.0]> (x)",
        "y = com.owner.Layer <weights = float[2] {0.731947, 0.28431}> (x)",
        """y = If(flag) <
            then_branch = a () => (float[1,2] u) { c = Constant <value_floats = [0.731947, 0.28431]> () u = Mul(x, c) },
            else_branch = b () => (float[1,2] v) { c = Constant <value_float = 0.5> () v = Mul(x, c) }>""",
    ],
    ids=["list of floats", "custom tensor", "constant in a branch"],
)
def test_weights_in_attributes_are_replaced(tmp_path, node):
    proto = model(f"(float[1,2] x, bool flag) => (float[1,2] y) {{ [n] {node} }}")
    proto.opset_import.extend(onnx.helper.make_opsetid(domain, 1) for domain in ("ai.onnx.ml", "com.owner"))
    result = reduced(load(proto), has("n"), tmp_path, must_run=False)
    assert {one.role for one in result.original_data} <= {"number", "setting"}
    assert np.float32(0.731947).tobytes() not in everything_in(tmp_path)
    assert b"0.7319" not in everything_in(tmp_path)


def test_the_domain_of_an_operator_that_is_cut_away_goes_with_it(tmp_path):
    proto = model("(float[4] x) => (float[4] y) { [n] t = Relu(x) y = com.owner.Layer(t) }")
    proto.opset_import.append(onnx.helper.make_opsetid("com.owner", 1))
    reduced(load(proto), has("n"), tmp_path, must_run=False)
    assert b"owner" not in everything_in(tmp_path)


def test_a_trained_scalar_is_replaced_and_a_textbook_one_is_not(tmp_path):
    text = "(float[4] x) => (float[4] y) { [a] p = Mul(x, gain) [b] q = Div(p, root) [c] y = Relu(q) }"
    reduced(graph(text, gain=np.float32(0.731947), root=np.float32(2**0.5)), has("a", "b"), tmp_path)
    small, _ = stored(tmp_path)
    assert small.value("root") == np.float32(2**0.5)
    assert small.value("gain") != np.float32(0.731947)


def test_anonymize_leaves_no_name(tmp_path):
    text = "(float[1,4] x_private) => (float[1,4] y_private) { [n_private] y_private = Softmax <axis=0> (x_private) }"

    def test(candidate):
        return any(
            node.attributes.get("axis") == 0 for node in candidate.graph.nodes
        ) and "error in n_private" + "".join(f" {node.name}" for node in candidate.graph.nodes)

    result = reduced(graph(text), test, tmp_path, anonymize=True, shrink=True)
    assert result.depends_on == ["Only when axis=0 on Softmax n0."]
    assert not any(b"private" in path.read_bytes() for path in tmp_path.iterdir())


def test_anonymize_keeps_a_name_that_the_fault_needs_and_says_so(tmp_path):
    result = reduced(load(network()), has("conv1"), tmp_path, anonymize=True)
    assert result.original_names == ["conv1"]


def test_shrinking_reports_what_the_fault_depends_on(tmp_path):
    def test(candidate):
        pool = candidate.graph.node("pool")
        return pool and pool.attributes.get("ceil_mode") and candidate.graph.type(pool.inputs[0]).shape[3] > 8

    result = reduced(load(network()), test, tmp_path, shrink=True)
    assert result.inputs == {"t6": [1, 1, 3, 9]}
    assert result.depends_on == [
        "Only when ceil_mode=1 on AveragePool pool.",
        "Shows when axis 3 of t6 is 9, and not when it is 8.",
    ]


@pytest.mark.parametrize(
    ("text", "weights"),
    [
        ("(float[1,16,16,16] x) => (y) { [n] y = Conv <group=16> (x, w, b) }", {"w": (16, 1, 3, 3), "b": (16,)}),
        ("(float[8,32] x) => (y) { [n] y = Gemm(x, w, b) }", {"w": (32, 32), "b": (32,)}),
        ("(float[1,8,6,4] x) => (y) { [n] y = Reshape(x, shape) }", {"shape": np.array([1, 8, 24])}),
        ("(float[5,1,8] x) => (y) { [n] y = LSTM <hidden_size=6> (x, w, r) }", {"w": (1, 24, 8), "r": (1, 24, 6)}),
    ],
)
def test_sizes_that_belong_together_shrink_together(tmp_path, text, weights):
    original = load(model(text, **weights))
    op = original.nodes[0]

    def test(candidate):
        node = candidate.graph.node("n")
        return node and ("group" not in op.attributes or node.attributes["group"] > 1)

    reduced(original, test, tmp_path, shrink=True)
    small, feeds = stored(tmp_path)
    assert feeds["x"].size <= 18
    assert all(weight.array.size <= 18 for weight in small.weights.values())
    np.testing.assert_equal(reference.run(small, feeds), dict(np.load(tmp_path / "expected.npz")))
