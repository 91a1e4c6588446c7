"""An operator moves to another opset only where it means the same there."""

import itertools

import numpy as np
import onnx
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator

import npufit
from npufit.graph import TensorType, load, to_proto, versions
from npufit.graph.checker import settle_shapes
from npufit.graph.op_types import SOFTMAXES
from npufit.graph.parameters import parameter_positions
from npufit.graph.runtime import RunError
from npufit.numerics.reference import run
from npufit.rewrites.cleanup import convert_opset, toward_opset
from npufit.rewrites.reasons import Declined
from npufit.rules.target import resolve
from tests.rewrites.harness import assert_same_results
from tests.support import graph, model

HAMMING = "(float[1,400] x) => (float[1,400] y) { w = HammingWindow(n) y = Mul(x, w) }"
ONES = {"x": np.ones((1, 400), np.float32)}
SCATTER = '(float[4] x, float[2] u) => (float[4] y) {{ y = ScatterElements<reduction="{}">(x, at, u) }}'


def in_branch(signature, body, output):
    """The same computation inside an If."""
    branch = f"b () => ({output} z) {{ {body.replace('y =', 'z =')} }}"
    return f"(bool c, {signature}) => ({output} y) {{ y = If<then_branch={branch}, else_branch={branch}>(c) }}"


@pytest.mark.parametrize(("opset", "edge"), [(29, 0.08), (28, 4 / 46)])
def test_a_hamming_window_keeps_the_coefficients_of_its_opset(opset, edge):
    original = model(HAMMING, opset, n=np.int32(400))
    fixed = npufit.fix(original, "tda4vh@10.1").model
    assert fixed.opset_import[0].version == 18
    for one in (original, fixed):
        assert run(load(one), ONES)["y"][0, 0] == pytest.approx(edge, abs=1e-6)


def test_the_reference_runs_what_is_newer_than_it_by_its_definition():
    x, w = np.random.default_rng(0).standard_normal((2, 2, 3, 4), np.float32)
    product = graph("(float[2,3,4] x) => (y) { y = Gemm<transB=1>(x, w) }", 29, w=w[0])
    np.testing.assert_allclose(run(product, {"x": x})["y"], x @ w[0].T, rtol=1e-5)
    norm = graph("(float[2,3,4] x) => (y) { y = MeanVarianceNormalization<axes=[0,1,2], epsilon=1.0>(x) }", 29)
    np.testing.assert_allclose(run(norm, {"x": x})["y"], (x - x.mean()) / (x.std() + 1), rtol=1e-4)


def test_the_reference_refuses_what_it_would_get_wrong():
    mean = graph(SCATTER.format("mean"), 29, at=[1, 1])
    with pytest.raises(RunError, match="no reduction 'mean'"):
        run(mean, {"x": np.zeros(4, np.float32), "u": np.ones(2, np.float32)})


def test_a_constant_that_only_onnx_can_compute_is_folded():
    folded = graph("(float[1] x) => (y) { c = Log1p(tiny) y = Add(x, c) }", 29, tiny=[1e-10])
    assert folded.value("c") == pytest.approx(1e-10, rel=1e-6)


CHANGED = [
    ("int32 n", "y = HammingWindow(n)", "float[N]", 29, 18, "means something else"),
    ("float[4] x, float[2] u", 'y = ScatterElements<reduction="mean">(x, at, u)', "float[4]", 29, 20, "'mean'"),
    ("float[4] x, float[2] u", 'y = ScatterElements<reduction="max">(x, at, u)', "float[4]", 18, 17, "'max'"),
    ("float[N] x", 'y = Pad<mode="wrap">(x, at)', "float[M]", 19, 18, "'wrap'"),
    ("float[N] x, float[N] u", "y = Mod(x, u)", "float[N]", 28, 20, "Mod of floats"),
    ("uint8[N] x, uint8[N] u", 'y = BitShift<direction="LEFT">(x, u)', "uint8[N]", 28, 20, "whole width"),
    ("float[N,3,4] x, float[4,5] u", "y = Gemm(x, u)", "float[N,3,5]", 29, 20, "more than matrices"),
    ("float[N] x", "y = Cast<to=18>(x)", "float8e4m3fnuz[N]", 24, 20, "an infinity"),
    ("float[N] x", "d, y = Dropout(x)", "bool[N]", 13, 11, "further results"),
    ("int32[N] x", "y = Relu(x)", "int32[N]", 14, 13, r"takes no tensor\(int32\)"),
    ("float[N,1,M] x", "y = Softmax<axis=0>(x)", "float[N,1,M]", 13, 11, "not static"),
    ("int64[N] x, int64 n, float[2] u", "y = OneHot(x, n, u)", "float[N,M]", 9, 11, "means something else"),
]


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize(("signature", "body", "output", "old", "new", "reason"), CHANGED)
def test_a_changed_definition_declines(signature, body, output, old, new, reason, is_nested):
    # The first axis would count as a batch of 1, which lets rewrites stand in.
    text = in_branch(signature, body, output) if is_nested else f"({signature}) => ({output} y) {{ {body} }}"
    proto = model(text, old, at=[1, 1])
    original = load(proto)
    original = original.copy(inputs={one.name: TensorType.from_proto(one.type) for one in proto.graph.input})
    with pytest.raises(Declined, match=reason):
        convert_opset(original, new)


def test_a_step_that_nobody_has_read_declines(monkeypatch):
    original = graph("(float[2,3] x) => (y) { a = Relu(x) y = Gemm(a, w) }", 29, w=(3, 4))
    assert convert_opset(original, 20).opset == 20
    monkeypatch.setattr(versions, "NEWEST_KNOWN_OPSET", 28)
    assert "how Gemm changed at opset 29" in versions.change_of_meaning(original.nodes[1].to_proto(), 29, 20)
    assert versions.change_of_meaning(original.nodes[0].to_proto(), 29, 20) is None
    with pytest.raises(Declined, match="does not know how GatherND changed at opset 29"):
        convert_opset(graph("(float[2,3] x, int64[1,1] at) => (y) { y = GatherND(x, at) }", 29), 20)


def test_no_default_changes_unnoticed():
    """An attribute that a node leaves out must keep its value, unless the operator has been seen to."""
    schemas = [one for one in onnx.defs.get_all_schemas_with_history() if not one.domain]
    schemas.sort(key=lambda one: (one.name, one.since_version))
    found = set()
    for old, new in itertools.pairwise(schemas):
        is_step = old.name == new.name and 7 < new.since_version <= versions.NEWEST_KNOWN_OPSET
        if is_step and new.since_version not in versions.REDEFINED.get(new.name, ()):
            moved = parameter_positions(new.name, new.since_version).values()
            for key, formal in old.attributes.items():
                twin = new.attributes.get(key)
                if key not in moved and (twin is None or twin.default_value != formal.default_value):
                    found.add(new.name)
    assert found == {*SOFTMAXES, "GridSample", "BatchNormalization"}  # the last lost `spatial`, which must be 1


@pytest.mark.parametrize(("old", "new"), [(11, 13), (11, 18), (13, 11), (21, 11)])
def test_bodies_are_converted(old, new):
    mean = "ReduceSum<axes=[2]>(s)" if old < 13 else "ReduceSum(s, last)"
    half = "Constant<value=float {0.5}>()" if old < 12 else "Constant<value_float=0.5>()"
    text = f"""(float[2,3,4] x) => (y) {{
        y = Loop<body = step (int64 i, bool go, float[2,3,4] v) => (bool on, float[2,3,4] w) {{
            on = Identity(go) h = {half} s = Softmax<axis=2>(v) m = {mean} t = Mul(m, h) w = Add(t, s)
        }}>(three, , x) }}"""
    original = graph(text, old, three=3, last=[2])
    moved = to_proto(convert_opset(original, new))
    for output in moved.graph.output:
        output.CopyFrom(helper.make_tensor_value_info("y", 1, (2, 3, 4)))
    onnx.checker.check_model(moved, full_check=True)
    assert moved.opset_import[0].version == new
    assert_same_results(original, load(moved))


def test_a_softmax_in_a_body_keeps_its_axes():
    original = graph(in_branch("float[2,3,4] x", "y = Softmax(x)", "float[2,3,4]"), 13)
    feeds = {"c": np.array(True), "x": np.arange(24, dtype=np.float32).reshape(2, 3, 4)}
    np.testing.assert_array_equal(run(convert_opset(original, 11), feeds)["y"], run(original, feeds)["y"])


def test_a_loop_that_carries_a_sequence_stays_at_its_opset():
    text = """(float[3] x) => (seq(float[3]) y) { e = SequenceEmpty()
        y = Loop<body = step (int64 i, bool go, seq(float[3]) v) => (bool on, seq(float[3]) w) {
            on = Identity(go) w = SequenceInsert(v, x) }>(two, , e) }"""
    result = npufit.fix(model(text, 17, two=2), "tda4vm@8.0")
    onnx.checker.check_model(result.model, full_check=True)
    assert any("Loop takes no seq(tensor(float)) at opset 11" in words for words in result.cleanups)


def test_a_function_that_is_not_inlined_holds_its_model_back():
    original = graph("(float[2] x) => (y) { y = Relu(x) }", 13)
    softmax = '<domain: "own", opset_import: ["" : 13]> F (a) => (b) { b = Softmax(a) }'
    original.source.header.functions.append(onnx.parser.parse_function(softmax))
    assert convert_opset(original, 14).opset == 14
    with pytest.raises(Declined, match="function 'F'"):
        convert_opset(original, 11)


def test_an_odd_padding_of_an_old_transposed_convolution_stays_on_its_side():
    text = '(float[1,1,3,3] x) => (y) { y = ConvTranspose<auto_pad="SAME_UPPER", strides=[2,2]>(x, w) }'
    original = graph(text, 9, w=(1, 1, 3, 3))
    moved = convert_opset(original, 13)
    assert moved.nodes[0].attributes["pads"] == (0, 0, 1, 1)
    assert_same_results(original, moved)


@pytest.mark.parametrize("opset", [13, 22])
@pytest.mark.parametrize("pool", ["MaxPool", "AveragePool"])
def test_a_window_in_the_padding_counts_for_nobody(pool, opset):
    settings = "kernel_shape=[2,3], strides=[2,2], pads=[1,0,1,0], ceil_mode=1"
    original = model(f"(float[1,1,5,6] x) => (float[1,1,H,W] y) {{ y = {pool}<{settings}>(x) }}", opset)
    fixed = npufit.fix(original, "stm32n6").model
    assert [dim.dim_value for dim in fixed.graph.output[0].type.tensor_type.shape.dim] == [1, 1, 3, 3]
    onnx.checker.check_model(fixed, full_check=True)
    assert_same_results(load(original), load(fixed))


def test_an_opset_that_the_ir_version_holds_comes_before_the_newest():
    release = resolve("tda4vh", "10.1").release
    relu = load(model("(float[2] x) => (y) { y = Relu(x) }", 21))
    assert toward_opset(relu, 21, release)[1] == ["moved from opset 21 to 18", "moved from IR version 10 to 8"]
    wrap = load(model('(float[1,N] x, int64[4] p) => (y) { y = Pad<mode="wrap">(x, p) }', 21))
    moved = "moved from opset 21 to 19, not 18: node 'y': Pad has no mode 'wrap' at opset 18"
    assert toward_opset(wrap, 21, release)[1] == [moved, "moved from IR version 10 to 9"]


def test_a_model_that_cannot_reach_the_validated_opset_stops_at_one_that_loads():
    original = model("(float[2,2] x, int64[2,1] at) => (float[2] y) { y = GatherND<batch_dims=1>(x, at) }", 17)
    moved, _ = toward_opset(load(original), 17, resolve("tda4vm", "8.6").release)
    assert (moved.opset, to_proto(moved).ir_version) == (12, 7)


@pytest.mark.parametrize(
    ("target", "landing"),
    [("tda4vm@8.6", (11, 7)), ("tda4vh@9.2", (18, 8)), ("tda4vh@11.2", (18, 8)), ("stm32n6@2.2", (20, 9))],
)
def test_a_recent_export_lands_within_the_sdk(target, landing):
    original = model("(float[1,2,4,4] x) => (float[1,3,4,4] y) { y = Conv(x, w) }", 21, w=(3, 2, 1, 1))
    for result in (npufit.fix(original, target), npufit.quantize(original, target, random_inputs=True)):
        assert (result.model.opset_import[0].version, result.model.ir_version) == landing
        assert not [one.rule for one in result.after.findings if "-above-" in one.rule]


def test_the_indices_of_a_scalar_get_one_size():
    text = "(float x) => (int64[N] y) { n = NonZero(x) t = Transpose(n) y = Squeeze(t, second) }"
    fixed = to_proto(settle_shapes(load(model(text, second=[1])))[0])
    onnx.checker.check_model(fixed, full_check=True)
    assert run(load(fixed), {"x": np.float32(2)})["y"].tolist() == [0]


def test_a_matrix_product_with_float16_scales_is_fixed_or_left():
    scale, zero = np.array([0.01], np.float16), np.array([120], np.uint8)
    weights = {"s": scale, "z": zero, "b": np.arange(100, 112, dtype=np.uint8).reshape(4, 3)}
    original = model("(uint8[2,4] a) => (uint8[2,3] y) { y = QLinearMatMul(a, s, z, b, s, z, s, z) }", 21, **weights)
    fixed = npufit.fix(original, "tda4vh@10.1").model
    feeds = {"a": np.arange(0, 240, 30, dtype=np.uint8).reshape(2, 4)}
    expected, actual = (ReferenceEvaluator(one).run(None, feeds)[0].astype(int) for one in (original, fixed))
    assert np.abs(expected - actual).max() <= 1


def test_the_axes_of_a_pad_may_be_int32():
    padded = graph("(float[2,4] x) => (y) { y = Pad(x, p, , at) }", 18, p=[1, 2], at=np.array([-1], np.int32))
    assert padded.type("y").shape == (2, 7)
