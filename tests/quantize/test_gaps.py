"""`fix` on what other quantisers leave behind."""

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from npufit.api.fixing import fix_graph
from npufit.graph import QuantParams, load, to_proto
from npufit.numerics.reference import run
from npufit.numerics.samples import random_inputs
from npufit.prediction.check import check
from npufit.quantization.parameters import holds_exactly, operand_parameters
from npufit.quantization.scheme import QuantScheme
from npufit.rewrites.candidate import propose
from npufit.rewrites.reasons import Declined
from npufit.rewrites.registry import Grade, all_rewrites
from npufit.rewrites.sample_values import SampleValues
from npufit.rewrites.verify import after_graph, before_graph, verify
from npufit.rules.target import resolve
from npufit.search.options import SearchOptions
from tests.rewrites.harness import declined, note_example, quantized, rewritten
from tests.support import SHARED, dims, graph, needs_shared

N6 = resolve("stm32n6")
SHAPES = st.lists(st.integers(2, 5), min_size=1, max_size=4)
FORMS = st.sampled_from([(np.int8, 10), (np.int8, 13), (np.uint8, 11), (np.uint8, 19), (np.int16, 21), (np.uint16, 21)])
DETECTOR = """(float[1,4,32] box_logits, float[1,3,32] class_logits) => (float[1,32,7] y) {
    boxes = Mul(box_logits, stride) scores = Sigmoid(class_logits)
    [culprit] joined = Concat<axis = 1>(boxes, scores) y = Transpose<perm = [0, 2, 1]>(joined)
}"""


def between(body, shape=(1, 8, 6, 6), form=(np.int8, 13), ending=True, **weights):
    """`body` reads the dequantised `a`. Its result `b` is quantised again if the model has that `ending`."""
    last = "k = QuantizeLinear(b, s, z) y = DequantizeLinear(k, s, z)" if ending else ""
    text = f"""(float[{dims(shape)}] x) => ({"y" if ending else "b"}) {{
        q = QuantizeLinear(x, s, z) a = DequantizeLinear(q, s, z) {body} {last}
    }}"""
    quant = QuantParams.covering(-4, 4, np.dtype(form[0]))
    return graph(text, form[1], s=quant.scale, z=quant.zero_point, **weights)


def samples_for(subject):
    return [random_inputs(subject, seed) for seed in range(4)]


def calibrated(original, rewrite_id):
    """The graph after a rewrite with ranges from samples, which has passed the check for noise."""
    result, values = original.copy(), SampleValues(samples_for(original))
    candidate = propose(all_rewrites()[rewrite_id], result.op(result.node("culprit")), samples=values)
    before = before_graph(candidate)
    feeds = values.values(result, before.inputs)
    result.apply(candidate.patch)
    verify(before, after_graph(result, before), Grade.NOISE, feeds)
    onnx.checker.check_model(to_proto(result), full_check=True)
    note_example(rewrite_id, original)
    return result


def assert_proper_qdq(result, dtype=np.int8):
    for op in result.ops():
        assert all(tensor.is_quantized for tensor in (*op.inputs, *op.outputs) if tensor.is_float), op
        assert op.output.quant.dtype == dtype


@given(SHAPES, FORMS, st.sampled_from(["Add(a, c)", "Sub(c, a)", "Mul(a, c)", "PRelu(a, c)"]))
def test_quantize_constants(shape, form, call):
    original = between(f"[culprit] b = {call}", shape, form, c=np.linspace(0.05, 0.45, shape[-1]))
    assert_proper_qdq(rewritten(original, "quantize-constants"), form[0])


@given(SHAPES, FORMS, st.sampled_from(["Tanh(r)", "Mul(r, a)", "Softmax<axis = 0>(r)"]), st.booleans())
def test_share_neighbour_grids_changes_no_integer_value(shape, form, call, is_clamped):
    ending = "n = Relu(m) b = Reshape(n, flat)" if is_clamped else "b = Reshape(m, flat)"
    original = between(f"r = Reshape(a, same) [culprit] m = {call} {ending}", shape, form, same=shape, flat=[-1])
    result = rewritten(original, "share-neighbour-grids")
    assert_proper_qdq(result, form[0])
    feeds = random_inputs(original)
    np.testing.assert_array_equal(run(result, feeds)["y"], run(original, feeds)["y"])


@given(SHAPES, FORMS, st.sampled_from(["Sigmoid(a)", "Mul(a, a)", "Exp(a)", "Sub(a, c)"]))
def test_quantize_operator(shape, form, call):
    original = between(f"[culprit] b = {call}", shape, form, ending=False, c=(shape[-1],))
    assert_proper_qdq(calibrated(original, "quantize-operator"), form[0])


@given(st.integers(40, 300), st.sampled_from([np.int8, np.uint8]), st.sampled_from([11, 13, 18]), st.integers(8, 40))
def test_concat_in_float(stride, dtype, opset, anchors):
    original = graph(DETECTOR.replace("32", str(anchors)), opset, stride=np.float32(stride))
    result = rewritten(quantized(original, dtype), "concat-in-float")
    feeds = random_inputs(original)
    np.testing.assert_allclose(run(result, feeds)["y"][..., 4:], run(original, feeds)["y"][..., 4:], atol=0.02)


def test_near_misses():
    declined(between("[culprit] b = Add(a, a)"), "quantize-constants", "float constant")
    declined(between("[culprit] m = Tanh(a) b = Exp(m)"), "share-neighbour-grids", "no QuantizeLinear follows")
    declined(between("m = Tanh(a) [culprit] b = Exp(m)"), "share-neighbour-grids", "no DequantizeLinear comes")
    declined(graph("(float[4] x) => (y) { [culprit] y = Tanh(x) }"), "quantize-operator", "not quantised")
    declined(between("[culprit] m = Exp(a) b = Floor(m)"), "quantize-operator", "decides an index")
    declined(quantized(graph(DETECTOR, stride=np.float32(1))), "concat-in-float", "wipes out none")


@given(st.lists(st.integers(-60, 60), min_size=1, max_size=9), st.sampled_from([0.5, 1, 8]), st.booleans())
def test_a_constant_of_few_levels_is_held_exactly(levels, step, symmetric):
    value = np.float32([1, *levels]) * np.float32(step)
    assert holds_exactly(operand_parameters(value, QuantScheme(symmetric=symmetric)), value)


def test_a_noisy_cure_waits_for_sample_data_and_then_reports_its_error():
    original = between("[first] m = Exp(a) [second] n = Sqrt(m) [third] b = Sigmoid(n)", ending=False)
    _, result = fix_graph(original, N6)
    assert not result.rewrites
    assert all("--inputs" in " ".join(left.reasons.values()) for left in result.left)
    fixed, result = fix_graph(original, N6, samples=samples_for(original))
    assert result.after.whole
    assert_proper_qdq(fixed)
    errors = [np.abs(run(fixed, feeds)["b"] - run(original, feeds)["b"]).max() for feeds in samples_for(original)]
    assert result.equivalence.status == "noise"
    assert result.equivalence.loss[0].largest_error == pytest.approx(max(errors))


def test_noise_that_drowns_the_signal_is_refused():
    original = between("[culprit] b = Add(a, far)", ending=False, far=np.float32(5000))
    with pytest.raises(Declined, match="of the signal"):
        calibrated(original, "quantize-operator")


def test_fix_never_quantises_a_float_model():
    original = graph("(float[1,8] x) => (y) { y = Sigmoid(x) }")
    assert not fix_graph(original, N6, samples=samples_for(original))[1].rewrites


@pytest.mark.parametrize(
    ("text", "rewrite_id", "weights"),
    [
        ("(float[1,257,9] x) => (y) { [culprit] y = Conv(x, w) }", "conv-split-input-channels", {"w": (8, 257, 1)}),
        ("(float[1,6,12] a, float[1,12,8] b) => (y) { [culprit] y = MatMul(a, b) }", "matmul-to-mul-sum", {}),
    ],
)
def test_sample_data_narrows_ranges_that_are_too_loose(text, rewrite_id, weights):
    real = graph(text, **weights)
    original, options = quantized(real), SearchOptions(use=[f"{rewrite_id}@culprit"])
    fixed, result = fix_graph(original, resolve("sm8650"), options, samples_for(real))
    assert result.rewrites[0].grade == "quantisation noise"
    assert result.equivalence.loss[0].snr_db > 28
    assert_proper_qdq(fixed)


def test_a_qoperator_model_keeps_its_form_around_the_cure():
    text = """(int8[1,4,6,6] x) => (int8[1,4,6,6] y) {
        c = QLinearConv(x, s, z, w, ws, z, s, z) a = DequantizeLinear(c, s, z)
        [prelu] b = PRelu(a, slope) y = QuantizeLinear(b, s, z)
    }"""
    weight = np.arange(-8, 8, dtype=np.int8).reshape(4, 4, 1, 1)
    constants = {
        "s": np.float32(0.05),
        "z": np.int8(0),
        "ws": np.float32(0.05),
        "slope": np.linspace(0.1, 0.4, 4)[:, None, None],
    }
    fixed, result = fix_graph(graph(text, 11, w=weight, **constants), N6)
    assert result.after.whole
    assert (fixed.opset, fixed.nodes[0].op) == (11, "QLinearConv")


@pytest.mark.parametrize("target", ["stm32n6", "stm32mp25", "tda4vh", "sm8650"])
@pytest.mark.parametrize(("stride", "is_wiped"), [(100, True), (1, False)])
def test_every_family_flags_a_wiped_out_input(target, stride, is_wiped):
    nodes = check(quantized(graph(DETECTOR, stride=np.float32(stride))), resolve(target)).nodes
    flagged = [node.name for node in nodes for finding in node.findings if finding.rule.endswith("wipes-out-input")]
    assert flagged == ["culprit"] * is_wiped


@pytest.mark.parametrize(("target", "use"), [("sm8650", []), ("stm32n6", []), ("stm32n6", ["concat-in-float@culprit"])])
def test_fix_restores_the_scores_even_where_that_costs_placement(target, use):
    real = graph(DETECTOR, stride=np.float32(100))
    fixed, _ = fix_graph(
        quantized(real, np.uint8 if target == "sm8650" else np.int8),
        resolve(target),
        SearchOptions(use=use),
        samples_for(real),
    )
    again, _ = fix_graph(fixed, resolve(target), samples=samples_for(real))  # which must not close it as a gap
    feeds = random_inputs(real)
    assert np.abs(run(again, feeds)["y"] - run(real, feeds)["y"])[..., 4:].max() < 0.02


def test_scores_that_were_put_on_the_boxes_scale_get_their_own():
    text = """(float[1,4] x) => (y) {
        q = QuantizeLinear(x, fine, z) a = DequantizeLinear(q, fine, z)
        m = Mul(a, stride) mq = QuantizeLinear(m, wide, z) boxes = DequantizeLinear(mq, wide, z)
        p = Sigmoid(a) pq = QuantizeLinear(p, wide, z) scores = DequantizeLinear(pq, wide, z)
        [culprit] j = Concat<axis = 1>(boxes, scores) jq = QuantizeLinear(j, wide, z) y = DequantizeLinear(jq, wide, z)
    }"""
    original = graph(text, fine=np.float32(0.03), wide=np.float32(3), z=np.int8(0), stride=np.float32(100))
    scores = run(rewritten(original, "concat-in-float"), {"x": np.float32([[-3, 0, 0.9, 3]])})["y"][0, 4:]
    np.testing.assert_allclose(scores, [0.047, 0.5, 0.711, 0.953], atol=0.01)


@needs_shared
@pytest.mark.parametrize(
    ("name", "left"),
    [
        ("mobilefacenet", set()),
        ("mobilenet_v2_224", set()),
        ("stft_tcnn", set()),
        ("yolov8n_224", {"Softmax", "Concat"}),
    ],
)
def test_sts_own_models_lose_their_avoidable_software_operators(name, left):
    """The detector joins its boxes and scores in float, which is the price of keeping the scores."""
    original = load(SHARED / "samples/st-pairs" / name / "model.onnx")
    _, result = fix_graph(original, N6, samples=samples_for(original)[:2])
    assert {node.op for node in result.after.nodes if node.placement == "cpu" and not node.wrapper} <= left
