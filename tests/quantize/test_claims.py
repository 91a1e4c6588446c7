"""`quantize` calls no ruined output right, reads every sample, and writes only what the toolchain imports."""

import json

import numpy as np
import onnx
import pytest

import npufit
from npufit.errors import InputError
from npufit.graph import load
from npufit.numerics.loss import measure_loss
from npufit.rules.profiles import merge_profile
from npufit.rules.schema import Rule
from tests.support import model, run_cli

GENERATOR = np.random.default_rng(0)
LAYER = "(float[1,4,6,6] x) => (float[1,3,6,6] y) { y = Conv(x, w) }"
# The joined tensor passes an operator that computes, so the Concat cannot simply stay in float.
DETECTOR = """(float[1,7,32] x) => (float[1,7,32] y) {
    b, c = Split<axis=1>(x, parts) boxes = Mul(b, stride) scores = Sigmoid(c)
    joined = Concat<axis=1>(boxes, scores) y = Mul(joined, gain) }"""
RUINS = {
    "scores beside boxes": (DETECTOR, {"parts": [4, 3], "stride": 300.0, "gain": 0.9}, False),
    "a difference of large values": (
        "(float[1,7,32] x) => (float[1,7,32] y) { a = Add(x, far) y = Sub(a, far) }",
        {"far": 5000.0},
        False,
    ),
    "NaN": (
        "(float[1,7,32] x) => (float[1,7,32] y) { a = Sub(x, far) y = Sqrt(a) }",
        {"far": 99.0},
        None,
    ),
}


def samples(count, *shape):
    return {"x": GENERATOR.standard_normal((count, *shape), np.float32)}


@pytest.mark.parametrize("target", ["stm32n6", "tda4vh@11.2"])
@pytest.mark.parametrize(("text", "weights", "right"), RUINS.values(), ids=RUINS)
def test_a_lost_output_is_never_right(text, weights, right, target, tmp_path):
    onnx.save(model(text, **weights), tmp_path / "in.onnx")
    np.savez(tmp_path / "in.npz", **samples(8, 1, 7, 32))
    command = ["quantize", tmp_path / "in.onnx", "-t", target, "--inputs", tmp_path / "in.npz", "--no-fix"]
    command += ["--precision", "int8"]
    shown, written = (run_cli(*command, "-o", tmp_path / "out.onnx", *more) for more in ([], ["--json"]))
    assert shown.exit_code == written.exit_code == 1
    assert "Right" not in shown.stdout
    assert json.loads(written.stdout)["after"]["right"] in (False, right)


def test_an_output_that_holds_no_numbers_is_not_compared():
    text = "(float[1,4] x) => (seq(float[1,4]) y) { a = Relu(x) y = SequenceConstruct(a) }"
    result = npufit.quantize(model(text), "stm32mp25", inputs=samples(8, 1, 4), fix=False)
    assert not result.after.right
    assert not result.ok


def test_a_healthy_model_is_right():
    result = npufit.quantize(model(LAYER, w=(3, 4, 1, 1)), "stm32n6", inputs=samples(8, 1, 4, 6, 6))
    assert result.ok
    assert result.after.right


@pytest.mark.parametrize("at", [6, 39])  # the first would be set aside, were it like the others
def test_one_loud_sample_among_many_counts(at):
    original, data = model(LAYER, w=(3, 4, 1, 1)), samples(40, 1, 4, 6, 6)
    data["x"][at] *= 50
    result = npufit.quantize(original, "stm32n6", inputs=data)
    (loss,) = measure_loss(load(original), load(result.model), [{"x": data["x"][at]}])
    assert result.samples == 40
    assert loss.peak > 100
    assert loss.largest_error < 0.05 * loss.peak


def test_a_concat_is_balanced_by_every_sample():
    text = """(float[1,2,4,4] x, float[1,2,4,4] late) => (float[1,3,4,4] y) {
        a = Conv(x, v) b = Conv(late, v) joined = Concat<axis=1>(a, b) y = Conv(joined, w) }"""
    data = samples(12, 1, 2, 4, 4) | {"late": samples(12, 1, 2, 4, 4)["x"]}
    data["late"][:8] *= 1e-3
    original = model(text, v=(2, 2, 1, 1), w=(3, 4, 1, 1))
    result = npufit.quantize(original, "stm32n6", inputs=data)
    last = {name: values[-1] for name, values in data.items()}
    assert measure_loss(load(original), load(result.model), [last])[0].snr_db > 30


def test_16_bit_integers_are_not_written_for_a_toolchain_that_imports_none(tmp_path):
    with pytest.raises(InputError, match=r"float model.*tensor_bits = 16"):
        npufit.quantize(
            model(LAYER, w=(3, 4, 1, 1)), "tda4vh", precision="int16", random_inputs=True, output=tmp_path / "out.onnx"
        )
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("command", [npufit.check, npufit.fix])
def test_16_bit_integers_from_elsewhere_are_a_crash(command):
    wide = npufit.quantize(model(LAYER, w=(3, 4, 1, 1)), "sm8650", precision="int16", random_inputs=True).model
    result = command(wide, "tda4vh@11.2")
    assert not result.ok
    assert "tidl-16-bit-codes" in result.to_text()


def test_the_option_that_a_quantised_model_needs_is_named():
    option, original = "advanced_options:prequantized_model", model(LAYER, w=(3, 4, 1, 1))
    quantized = npufit.quantize(original, "tda4vh@11.2", random_inputs=True)
    for result in (quantized, npufit.check(quantized.model, "tda4vh@11.2"), npufit.fix(quantized.model, "tda4vh@11.2")):
        assert option in result.to_text()
    for silent in (npufit.check(original, "tda4vh@11.2"), npufit.check(quantized.model, "tda4vh@8.6")):
        assert option not in silent.to_text()


@pytest.mark.parametrize(("sdk", "loads"), [("8.6", 7), ("9.1", 8), ("9.2", 8), ("10.0", 8), ("10.1", 9), ("11.2", 9)])
def test_an_ir_version_that_the_runtime_refuses_fails_the_check(sdk, loads):
    original = onnx.shape_inference.infer_shapes(model(LAYER, 11, w=(3, 4, 1, 1)))
    for version in (loads, loads + 1):
        original.ir_version = version
        assert npufit.check(original, f"tda4vh@{sdk}").ok == (version == loads)


def test_a_rewrite_that_would_lose_the_output_is_not_applied(tmp_path):
    stated = {"kind": "fallback", "placement": "cpu", "message": "No.", "evidence": "measured", "source": "a test"}
    merge_profile(tmp_path / "p.toml", [Rule(id="no-norm", ops=["LpNormalization"], **stated)], "probe")
    # Squared, the quiet rows fall below one step of the loud ones.
    rows = {"x": samples(8, 1, 8, 100)["x"] * np.geomspace(1, 25, 8, dtype=np.float32)[:, None]}
    subject = model("(float[1,8,100] x) => (float[1,8,100] y) { [norm] y = LpNormalization(x) }")
    result = npufit.quantize(subject, "stm32mp25", inputs=rows, profile=tmp_path / "p.toml", whole=True)
    assert not result.rewrites and not result.loss[0].is_lost
    assert any("Rewriting norm would" in note for note in result.notes)


def test_a_model_that_quantising_slows_down_is_told_to_stay_as_it_is():
    steps = " ".join(f"t{at + 1} = Add(t{at}, x)" for at in range(40))
    tiny = model(f"(float[1,1,2,2] x) => (float[1,1,2,2] y) {{ t0 = Relu(x) {steps} y = Mul(t40, x) }}")
    large = model("(float[1,16,64,64] x) => (float[1,16,64,64] y) { y = Conv(x, w) }", w=np.ones((16, 16, 1, 1)))
    shown = [npufit.quantize(one, "stm32n6", random_inputs=True, fix=False).to_text() for one in (tiny, large)]
    assert ["faster as it is" in text for text in shown] == [True, False]


@pytest.mark.parametrize("target", ["stm32n6", "stm32mp25"])
def test_a_layer_that_onnx_runtime_has_fused_is_quantised_too(target):
    text = '(float[1,4,6,6] x) => (float[1,3,6,6] y) { y = com.microsoft.FusedConv<activation="Relu">(x, w) }'
    fused = model(text, w=GENERATOR.standard_normal((3, 4, 1, 1), np.float32))
    result = npufit.quantize(fused, target, random_inputs=True, fix=False)
    assert not result.in_float and result.after.whole
