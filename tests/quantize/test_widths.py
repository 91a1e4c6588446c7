"""`quantize` aims for `--min-snr`: with 16 bits where the chip has them, and else with advice that it has tried."""

import json

import numpy as np
import onnx
import pytest

import npufit
from npufit.errors import InputError
from npufit.graph import load, to_proto
from npufit.numerics.loss import measure_loss
from npufit.numerics.samples import random_inputs
from tests.quantize.test_quantize import quantised
from tests.support import graph, run_cli

LIST = "advanced_options:output_feature_16bit_names_list"
SAMPLES = {"x": np.random.default_rng(0).standard_normal((12, 1, 8, 6, 6), np.float32)}


def offset_network(middle="", source="c"):
    """The signal rides on a large offset between `lift` and `drop`, where 8 bits lose it."""
    text = f"""(float[1,8,6,6] x) => (y) {{
        [first] a = Conv(x, w) [relu] r = Relu(a) [lift] b = Add(r, far) [turn] c = Transpose<perm=[0,1,3,2]>(b)
        {middle} [drop] d = Add({source}, back) [gate] e = Tanh(d) [last] y = Conv(e, w) }}"""
    far = np.linspace(-900, 900, 6, dtype=np.float32)
    return graph(text, w=np.random.default_rng(1).standard_normal((8, 8, 1, 1)) / 3, far=far, back=-far[:, None])


def test_only_the_layers_that_lose_the_signal_are_widened():
    original = offset_network()
    result, report = quantised(original, "sm8650")
    assert report.ok and report.widened.narrow_snr_db < 10 < 20 < report.snr_db
    assert {"lift", "turn", "drop"} <= set(report.widened.nodes) and report.widened.mac_share == 0
    for op in result.ops():
        widths = {one.quant.dtype.itemsize for one in (*op.variables, op.output)}
        assert widths == {2 if op.name in report.widened.nodes else 1}
    assert result.op(result.node("lift")).inputs[1].quant.dtype == np.uint16
    unseen = [random_inputs(original, seed) for seed in range(20, 24)]
    assert measure_loss(original, result, unseen)[0].snr_db > 20


def test_a_higher_aim_widens_more_and_a_low_one_nothing():
    assert quantised(offset_network(), "sm8650", min_snr=38)[1].widened.mac_share > 0
    plain = graph("(float[1,8,6,6] x) => (y) { y = Conv(x, w) }", w=(8, 8, 1, 1))
    assert quantised(plain, "sm8650")[1].widened is None


@pytest.mark.parametrize("precision", [None, "int16"])
def test_an_operator_that_is_wrong_in_16_bits_stays_narrow(precision):
    original = graph("(float[4,64] x) => (y) { a = Sigmoid(x) b = Add(a, one) [log] c = Log(b) y = Tanh(c) }", one=1.0)
    result, report = quantised(original, "sm8650", precision, min_snr=70, advise=False)
    assert result.op(result.node("log")).output.quant.dtype == np.uint8
    assert report.after.ok


def test_8_bits_can_be_demanded_and_the_advice_has_the_figure_that_it_gives():
    result, report = quantised(offset_network(), "sm8650", "int8")
    assert not report.ok and report.widened is None
    assert {op.output.quant.dtype.itemsize for op in result.ops()} == {1}
    (step,) = report.tried
    assert (step.step, step.reaches_aim) == ("allow-16-bits", True)
    assert step.snr_db == quantised(offset_network(), "sm8650")[1].snr_db


def test_a_chip_without_16_bits_fails_and_names_the_nodes_to_keep_in_float(tmp_path):
    onnx.save(to_proto(offset_network()), tmp_path / "in.onnx")
    np.savez(tmp_path / "in.npz", **SAMPLES)
    command = ["quantize", tmp_path / "in.onnx", "-t", "stm32mp25", "--inputs", tmp_path / "in.npz", "--no-fix"]
    missed = run_cli(*command, "-o", tmp_path / "out.onnx", "--html", tmp_path / "page.html")
    assert missed.exit_code == 1 and missed.stdout.startswith("Misses the aim of 20 dB")
    assert (tmp_path / "out.onnx").exists() and 'data-node="lift"' in (tmp_path / "page.html").read_text()
    options = next(line for line in missed.stdout.splitlines() if "--keep-float" in line).split()
    followed = json.loads(run_cli(*command, "-o", tmp_path / "out.onnx", "--json", *options).stdout)
    assert followed["reaches_aim"] and f"{followed['snr_db']:.1f} dB" in missed.stdout


def test_a_node_that_is_kept_in_float_is_not_left_between_dq_and_q():
    result, report = quantised(offset_network(), keep_float=["lift"], advise=False)
    lift = result.op(result.node("lift"))
    assert not any(tensor.is_quantized for tensor in (*lift.inputs, lift.output))
    assert report.snr_db > 20
    assert all(result.op(result.node(name)).is_quantized for name in ("gate", "last"))


def test_a_toolchain_that_takes_a_list_gets_a_float_model():
    result, report = quantised(offset_network(), "tda4vh")
    assert not any(node.op == "QuantizeLinear" for node in result.nodes)
    listed = report.widened.compile_options[LIST].split(",")
    assert "b" in listed and set(listed) <= result.producers.keys()
    assert report.reaches_aim and "simulated" in report.to_text().splitlines()[0] and LIST in report.to_text()


def test_an_sdk_that_refuses_a_list_beside_a_matmul_is_given_none():
    original = offset_network("t = Tanh(c) u = MatMul(t, t) v = Add(c, u)", "v")
    report = npufit.quantize(to_proto(original), "tda4vh@9.2", inputs=SAMPLES, fix=False)
    assert report.widened is None and not report.ok


def test_each_part_of_a_mixed_output_has_its_own_figure(monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    text = """(float[1,4,32] b, float[1,3,32] c) => (y) {
        boxes = Mul(b, stride) [score] scores = Sigmoid(c)
        joined = Concat<axis=1>(boxes, scores) y = Mul(joined, gain) }"""
    report = quantised(graph(text, stride=np.float32(8), gain=np.float32(0.9)), advise=False)[1]
    (loss,) = report.loss
    assert loss.snr_db > 30 and loss.kept_db == min(part.snr_db for part in loss.parts) < 20
    assert not report.ok and all(part.part in report.to_text() for part in loss.parts)


@pytest.mark.parametrize("aim", [float("nan"), float("inf"), -1])
def test_an_aim_must_be_a_number_of_decibels(aim):
    with pytest.raises(InputError, match="--min-snr"):
        npufit.quantize(to_proto(offset_network()), "sm8650", inputs=SAMPLES, min_snr=aim)


def per_channel(form, dtype):
    """Two Convs with integer edges. The first has its Clip(0, 1.5) only in the range of its Q."""
    generator, shift = np.random.default_rng(0), 128 * (dtype == np.uint8)
    weights = {
        "w": generator.integers(-127, 128, (8, 8, 1, 1), np.int8),
        "ws": generator.uniform(0.002, 0.006, 8).astype(np.float32),
        "wz": np.zeros(8, np.int8),
        **{name: np.float32(scale) for name, scale in (("xs", 0.03), ("ms", 1.5 / 255), ("ys", 0.02))},
        **{name: dtype(zero + shift) for name, zero in (("xz", 3), ("mz", -128), ("yz", -5))},
    }
    body = """m = QLinearConv(t, xs, xz, w, ws, wz, ms, mz) n = QLinearConv(m, ms, mz, w, ws, wz, ys, yz)"""
    if form == "qdq":
        body = """a = DequantizeLinear(t, xs, xz) k = DequantizeLinear<axis=0>(w, ws, wz) b = Conv(a, k)
            m = QuantizeLinear(b, ms, mz) c = DequantizeLinear(m, ms, mz) d = Conv(c, k)
            n = QuantizeLinear(d, ys, yz)"""
    name = np.dtype(dtype).name
    text = f"({name}[1,6,6,8] x) => (y) {{ t = Transpose<perm=[0,3,1,2]>(x) {body} y = Flatten(n) }}"
    return graph(text, **weights), (generator.integers(-100, 100, (12, 1, 6, 6, 8)) + shift).astype(dtype)


@pytest.mark.parametrize(("form", "dtype"), [("qdq", np.int8), ("qdq", np.uint8), ("qoperator", np.uint8)])
def test_a_model_with_scales_per_channel_is_quantised_again_per_tensor(form, dtype):
    original, samples = per_channel(form, dtype)
    report = npufit.quantize(to_proto(original), "stm32mp25", inputs={"x": samples}, fix=False)
    onnx.checker.check_model(report.model, full_check=True)
    result = load(report.model)
    assert (result.inputs, result.type("y")) == (original.inputs, original.type("y"))
    convs = [op for op in result.ops() if op.type == "Conv"]
    assert [op.inputs[1].quant.axis for op in convs] == [None, None]
    assert convs[1].output.quant.scale == np.float32(0.02)
    assert "Clip" not in {op.type for op in result.ops()}
    (loss,) = measure_loss(original, result, [{"x": np.flip(samples[0], 3).copy()}])
    assert loss.snr_db > 28 and report.requantized and report.snr_db == pytest.approx(loss.snr_db, abs=3)


def test_a_quantised_model_that_suits_the_chip_is_left_to_fix():
    original, samples = per_channel("qdq", np.int8)
    with pytest.raises(InputError, match="quantised already"):
        npufit.quantize(to_proto(original), "stm32n6", inputs={"x": samples})
