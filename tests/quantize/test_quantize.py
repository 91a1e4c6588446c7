import json

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from npufit.api.quantizing import quantize_graph
from npufit.graph import load, to_proto
from npufit.numerics.loss import measure_loss
from npufit.numerics.reference import run
from npufit.numerics.samples import random_inputs
from npufit.quantizer.preparation import fold_into_weights
from npufit.quantizer.sampling import split_samples
from npufit.rules.target import resolve
from tests.rewrites.harness import assert_same_results, op_types
from tests.support import dims, graph, model, run_cli

# Sub, PRelu, ReduceMean and Tanh are among those that ONNX Runtime's quantize_static skips.
NETWORK = """(float[1,3,8,8] x) => (float[1,8,1,1] y) {
    [conv] a = Conv<pads = [1, 1, 1, 1]>(x, w, b)
    [prelu] c = PRelu(a, slope)
    [sub] d = Sub(c, offset)
    [mean] e = ReduceMean<axes = [2, 3]>(d)
    [tanh] y = Tanh(e)
}"""
WEIGHTS = {"w": (8, 3, 3, 3), "b": (8,), "slope": (8, 1, 1), "offset": (8, 1, 1)}
DETECTOR = """(float[1,4,32] box_logits, float[1,3,32] class_logits) => (float[1,32,7] y) {
    boxes = Mul(box_logits, stride) scores = Sigmoid(class_logits)
    [join] joined = Concat<axis = 1>(boxes, scores) y = Transpose<perm = [0, 2, 1]>(joined)
}"""


def quantised(original, target="stm32n6", precision=None, fix=False, **options):
    samples = [random_inputs(original, seed) for seed in range(8)]
    result, report = quantize_graph(original, resolve(target, precision=precision), samples, fix=fix, **options)
    proto = to_proto(result)
    onnx.checker.check_model(proto, full_check=True)
    result = load(proto)
    assert (result.inputs, result.outputs) == (original.inputs, original.outputs)
    # Eight tiny samples say little of a ninth, so the forms are judged on those that gave the ranges.
    report.loss = measure_loss(original, result, split_samples(samples).fit)
    return result, report


def snr(report):
    return min(loss.snr_db or np.inf for loss in report.loss)


@pytest.mark.parametrize(
    ("target", "precision", "activations", "weights", "per_channel"),
    [
        ("stm32n6", None, "int8", "int8", True),
        ("stm32mp25", None, "uint8", "uint8", False),
        ("tda4vm", None, "int8", "int8", False),
        ("sm8650", None, "uint8", "int8", True),
        ("sm8650", "int16", "uint16", "int8", True),
    ],
)
def test_every_operator_and_constant_is_in_the_targets_scheme(target, precision, activations, weights, per_channel):
    result, report = quantised(graph(NETWORK, 11, **WEIGHTS), target, precision)
    assert [op.name for op in result.ops()] == ["conv", "prelu", "sub", "mean", "tanh"]
    assert all(tensor.is_quantized for op in result.ops() for tensor in (*op.inputs, *op.outputs))
    assert {op.output.quant.dtype.name for op in result.ops()} == {activations}
    weight = result.op(result.node("conv")).inputs[1].quant
    assert (weight.dtype.name, weight.axis is not None) == (weights, per_channel)
    assert target != "tda4vm" or not any(op.output.quant.zero_point for op in result.ops())
    assert snr(report) > 25


def test_the_reported_loss_is_the_real_one():
    original = graph(NETWORK, **WEIGHTS)
    samples = [random_inputs(original, seed) for seed in range(12)]
    result, report = quantize_graph(original, resolve("stm32n6"), samples, fix=False)
    held_out = split_samples(samples).report
    assert report.held_out == len(held_out) == 2
    pairs = [[run(one, feeds)["y"] for one in (original, result)] for feeds in held_out]
    expected, actual = np.array(pairs).swapaxes(0, 1)
    assert report.loss[0].largest_error == pytest.approx(np.abs(expected - actual).max())
    ratio = np.linalg.norm(expected) / np.linalg.norm(expected - actual)
    assert report.loss[0].snr_db == pytest.approx(20 * np.log10(ratio), abs=1e-3)


@pytest.mark.parametrize(
    ("body", "weights"),
    [
        ("y = Clip(x, low, high)", {"low": np.float32(0.5), "high": np.float32(2)}),
        ("y = Pow(x, power)", {"power": np.float32(2)}),
        ("m = Add(x, mask) y = Softmax(m)", {"mask": [0, 0, -np.inf, 0, -1e9, 0]}),
        ("y = Pad(x, pads, value)", {"pads": [0, 1, 0, 1], "value": np.float32(9)}),
        ("y = Gemm<beta = 0.5, alpha = 2.0, transB = 1>(x, w, b)", {"w": (5, 6), "b": (5,)}),
        ("y = Gemm(x, w, b)", {"w": (6, 5), "b": (4, 1)}),
        ("y = Gemm(x, w, b)", {"w": np.eye(6, 7) * 0.01, "b": np.linspace(0.011, 0.02, 7)}),
        ("y = MatMul(w, x)", {"w": (5, 4)}),
        ("y = MatMul(x, w)", {"w": (2, 6, 3)}),
        ("a = MatMul(x, w) y = Gemm<transB = 1>(a, w)", {"w": (6, 6)}),
        ("x_scale = Neg(x) x_QuantizeLinear_Output = Abs(x) y = Sub(x_scale, x_QuantizeLinear_Output)", {}),
        ("y = BatchNormalization(x, one, b, b, one)", {"one": np.linspace(1, 2, 6), "b": (6,)}),
        ("w = Tanh(x) y = Gemm<transB = 1>(x, w, b)", {"b": (4,)}),
        ("a, b = Split<axis = 1>(x) y = Mul(a, b)", {}),
        ("c = Greater(x, zero) y = Where(c, x, zero)", {"zero": np.float32(0)}),
        ("v = Reshape(x, s) y = ConvTranspose<group = 2>(v, w, b)", {"s": [1, 4, 2, 3], "w": (4, 3, 2, 2), "b": (6,)}),
    ],
)
def test_forms_that_trip_a_default_quantiser(body, weights):
    result, report = quantised(graph(f"(float[4,6] x) => (y) {{ {body} }}", **weights))
    assert all(op.is_quantized for op in result.ops())
    assert snr(report) > 28


def test_a_relu_is_left_to_the_q_node_unless_others_need_its_input():
    text = "(float[4,6] x) => (%s) { a = MatMul(x, w) y = Relu(a) }"
    assert op_types(quantised(graph(text % "y", w=(6, 6)))[0]) == {"MatMul": 1}
    assert snr(quantised(graph(text % "y, a", w=(6, 6)))[1]) > 30


def test_a_long_model_rounds_each_tensor_once_and_shares_its_weights():
    steps = " ".join(f"m{i} = MatMul(t{i}, w) t{i + 1} = Add(m{i}, t0)" for i in range(30))
    result, report = quantised(graph(f"(float[4,6] t0) => (t30) {{ {steps} }}", w=np.eye(6) / 2))
    assert sum(node.op == "QuantizeLinear" for node in result.nodes) == 61
    assert sum(weight.type.dims == (6, 6) for weight in result.weights.values()) == 1
    assert snr(report) > 28


def test_a_detectors_scores_survive_next_to_its_boxes():
    original = graph(DETECTOR, stride=np.float32(100))
    result, report = quantised(original, fix=True)
    feeds = random_inputs(original, 0)
    np.testing.assert_allclose(run(result, feeds)["y"][..., 4:], run(original, feeds)["y"][..., 4:], atol=0.02)
    assert "wipe out 'scores'" in report.in_float[0].reason


@pytest.mark.parametrize("reader", ["MatMul(j, w)", "Gemm(j, w)"])
def test_a_narrow_input_that_the_next_layer_relies_on_survives(reader):
    text = f"(float[4,6] a, float[4,6] b) => (y) {{ t = Mul(b, tiny) j = Concat<axis = 1>(a, t) y = {reader} }}"
    weight = np.random.default_rng(0).standard_normal((12, 5)) * np.repeat([1, 500], 6)[:, None]
    _, report = quantised(graph(text, tiny=np.float32(0.002), w=weight))
    assert snr(report) > 28


def test_scores_survive_on_their_way_to_a_selection():
    text = DETECTOR.replace("(float[1,32,7] y)", "(best, places)").replace(
        "\n}", " best, places = TopK<axis = 1>(y, k) }"
    )
    assert quantised(graph(text, stride=np.float32(100), k=[3]))[1].in_float[0].node == "join"


def test_a_concat_of_like_ranges_is_quantised():
    assert not quantised(graph(DETECTOR, stride=np.float32(0.5)))[1].in_float


def test_a_score_can_reach_one_though_no_sample_does():
    original = graph("(float[1,8] x) => (y) { a = Add(x, bias) y = Sigmoid(a) }", bias=np.float32(-6))
    assert next(op for op in quantised(original)[0].ops() if op.type == "Sigmoid").output.quant.range[1] > 0.99


def test_indices_and_what_follows_a_selection_stay_exact():
    text = """(float[1,600] x, int64[1,4] i) => (y, picked) {
        r = Relu(x) values, places = TopK(r, k) f = Cast<to = 1>(places) y = Div(f, two)
        g = Cast<to = 1>(i) h = Mul(g, far) j = Cast<to = 7>(h) picked = GatherElements<axis = 1>(r, j)
    }"""
    result, _ = quantised(graph(text, k=[3], two=np.float32(2), far=np.float32(83)))
    assert {op.type for op in result.ops() if op.output.is_quantized} <= {"Relu", "GatherElements"}


def test_a_gru_is_rewritten_before_it_is_quantised():
    text = """(float[1,1,8] x, float[1,1,8] h) => (float[1,1,8] next) {
        "", next = GRU<hidden_size = 8, linear_before_reset = 1>(x, w, r, "", "", h)
    }"""
    original = graph(text, w=(1, 24, 8), r=(1, 24, 8))
    _, report = quantised(original, fix=True, min_snr=0)  # one tiny sample is set aside, and it clips
    assert report.ok and report.after.whole
    assert snr(report) > 20


def test_a_lost_output_fails_and_names_the_cause():
    text = "(float[4,64] x) => (y) { [lift] a = Add(x, far) [drop] y = Sub(a, far) }"
    original = graph(text, far=np.float32(4000))
    _, report = quantised(original)
    assert not report.ok
    assert report.noise_sources[0].node == "lift"


def test_a_softmax_that_is_spelt_out_is_quantised_as_one():
    text = """(float[4,6] x) => (y) {
        top = ReduceMax<axes = [1]>(x) d = Sub(x, top) e = Exp(d) total = ReduceSum(e, last) y = Div(e, total)
    }"""
    assert op_types(quantised(graph(text, last=[1]), "sm8650")[0]) == {"Softmax": 1}


def test_a_kept_node_stays_in_float():
    result, _ = quantised(graph(NETWORK, **WEIGHTS), keep_float=["tanh"], fix=True)
    assert not result.op(result.node("tanh")).is_quantized


@given(st.sampled_from(["Conv", "ConvTranspose"]), st.integers(1, 2), st.integers(1, 2), st.booleans())
def test_folding_into_weights_keeps_the_results(layer, groups, axes, has_bias):
    weight = (6, 4 // groups) if layer == "Conv" else (4, 6 // groups)
    text = f"""(float[{dims((1, 4, *[5] * axes))}] x) => (y) {{
        [layer] a = {layer}<group = {groups}>(x, w{", b" * has_bias})
        n = BatchNormalization(a, scale, b, mean, variance) m = Mul(gain, n) y = Add(m, ramp)
    }}"""
    shapes = {
        "w": (*weight, *[1] * axes),
        "b": (6,),
        "scale": (6,),
        "mean": (6,),
        "gain": (6, *[1] * axes),
        "ramp": (5,),
    }
    original = graph(text, variance=np.linspace(0.5, 2, 6), **shapes)
    folded = original.copy()
    assert fold_into_weights(folded, ()) == 2  # the ramp is not per channel
    assert_same_results(original, folded)


@pytest.fixture
def folder(tmp_path):
    onnx.save(model(NETWORK.replace("float[1,3", "float[N,3"), **WEIGHTS), tmp_path / "model.onnx")
    np.savez(tmp_path / "data.npz", x=np.random.default_rng(0).standard_normal((12, 3, 8, 8), np.float32))
    return tmp_path


def test_the_command_gives_a_model_that_checks_clean(folder):
    out = folder / "int8.onnx"
    result = run_cli(
        "quantize", folder / "model.onnx", "-t", "n6", "--inputs", folder / "data.npz", "-o", out, "--json"
    )
    assert result.exit_code == 0, result.output
    assert json.loads(result.stdout)["samples"] == 12
    assert run_cli("check", out, "-t", "n6").exit_code == 0
    again = run_cli("quantize", out, "-t", "n6", "--random-inputs", "-o", folder / "twice.onnx")
    assert (again.exit_code, "quantised already" in again.stderr) == (2, True)


def test_random_data_must_be_asked_for(folder):
    arguments = ["quantize", folder / "model.onnx", "-t", "n6", "-o", folder / "int8.onnx"]
    assert run_cli(*arguments).exit_code == 2
    assert not (folder / "int8.onnx").exists()
    assert "random data" in run_cli(*arguments, "--random-inputs").stdout


@pytest.mark.parametrize("name", ["model.onnx", "data.npz"])
def test_an_input_is_never_overwritten(folder, name):
    before = (folder / name).read_bytes()
    result = run_cli(
        "quantize", folder / "model.onnx", "-t", "n6", "--inputs", folder / "data.npz", "-o", folder / name
    )
    assert (result.exit_code, (folder / name).read_bytes()) == (2, before)


def test_a_threshold_needs_no_boolean_and_no_cpu():
    text = "(float[1,8,16,16] x) => (y) { a = Conv(x, w) c = Greater(a, k) b = Tanh(a) y = Where(c, a, b) }"
    result = quantize_graph(graph(text, 17, w=(8, 8, 1, 1), k=0.3), resolve("stm32n6"), None)[1]
    assert result.after.whole and result.loss[0].snr_db > 25


@pytest.mark.parametrize("shift, adds", [(0.0, 0), (0.5, 1)])
def test_adding_zero_is_not_rounded_again(shift, adds):
    text = "(float[1,3,4,4] x) => (y) { t = Tanh(x)  m = Mul(t, unit)  a = Add(m, shift)  y = Sigmoid(a) }"
    result, _ = quantised(graph(text, unit=1.0, shift=shift))
    assert (op_types(result).get("Mul", 0), op_types(result).get("Add", 0)) == (0, adds)
