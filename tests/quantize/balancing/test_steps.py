"""What balancing gains, what it leaves alone, and how `quantize` and `fix` use it."""

import numpy as np
import pytest

import npufit
from npufit.graph import load, to_proto
from npufit.numerics.loss import measure_loss
from npufit.numerics.reference import run
from npufit.numerics.samples import random_inputs
from npufit.quantization.scheme import QuantScheme
from npufit.quantizer.balancing import balance, steps
from npufit.quantizer.balancing.acceptance import TargetCheck
from npufit.quantizer.balancing.folding import fold_factors
from npufit.quantizer.balancing.masks import bound_masks
from npufit.quantizer.balancing.scaling import ScaleLabels
from npufit.quantizer.balancing.streams import residual_streams
from npufit.quantizer.methods import quantize_plainly
from npufit.rules.target import resolve
from tests.quantize.balancing.networks import assert_same
from tests.rewrites.harness import op_types
from tests.support import graph, run_cli

SIZES = np.geomspace(0.01, 1, 8).astype(np.float32).reshape(8, 1, 1, 1)


def samples_for(original, count=8):
    return [random_inputs(original, seed) for seed in range(count)]


def uneven(activation="b = Relu(a)", sizes=SIZES):
    """The channels of `a` span two orders of magnitude, and the next layer needs them all alike."""
    first, second = np.random.default_rng(0).standard_normal((2, 8, 8, 1, 1))
    text = f"(float[1,8,8,8] x) => (float[1,8,8,8] y) {{ [first] a = Conv(x, v) {activation} [last] y = Conv(b, w) }}"
    return graph(text, 14, v=first * sizes, w=second / sizes.reshape(1, 8, 1, 1), zero=0.0, six=6.0)


def balanced(original, target="stm32mp25", **options):
    """The result, and what it gains in dB with plain ranges."""
    target, samples = resolve(target, precision="int8"), samples_for(original)
    scheme = QuantScheme.of(target.scheme)
    result = balance(original, target, scheme, samples, **options)
    losses = (
        measure_loss(original, quantize_plainly(one, scheme, samples), samples) for one in (original, result.graph)
    )
    before, after = (loss[0].snr_db for loss in losses)
    return result, after - before


@pytest.mark.parametrize("target", ["stm32mp25", "sm8650", "tda4vm"])
def test_uneven_channels_are_evened_for_nothing(target):
    result, gain = balanced(original := uneven(), target)
    assert gain > 15
    assert [node.name for node in result.graph.nodes] == [node.name for node in original.nodes]
    assert_same(original, result.graph)


@pytest.mark.parametrize("activation", ["s = Sigmoid(a) b = Mul(a, s)", "b = HardSwish(a)"])
def test_a_gated_activation_gets_a_mul_before_its_gate(activation):
    result, gain = balanced(original := uneven(activation), "sm8650")
    assert gain > 10
    assert op_types(result.graph)["Mul"] == 2
    assert_same(original, result.graph)


def test_a_relu6_stays_for_our_quantiser_and_is_exact_for_the_vendors():
    original = uneven("b = Clip(a, zero, six)", SIZES / 4)
    ours, gain = balanced(original, "sm8650")
    assert gain > 15
    assert op_types(ours.graph) == op_types(original)
    theirs, gain = balanced(original, "am62a", for_vendor=True)
    assert gain > 15
    assert_same(original, theirs.graph, {"x": 100 * random_inputs(original)["x"]})


@pytest.mark.parametrize("original", [uneven("b = Tanh(a)"), uneven("b = Relu(a)").copy(outputs=["y", "b"])])
def test_channels_that_cannot_change_are_left(original):
    assert balanced(original)[0].graph is original


def test_a_kept_node_is_left():
    assert not balanced(uneven(), kept=["last"])[0].steps


def test_shared_weights_stay_one():
    assert not balanced(uneven("c = Conv(x, v) b = Max(a, c)"))[0].steps


def test_a_rotation_spreads_a_large_channel():
    text = """(float[1,16,8] x) => (y) {
        a = MatMul(x, embed) n = LayerNormalization(a, gain, bias) h = MatMul(n, w) r = Relu(h) b = MatMul(r, v)
        s = Add(a, b) m = LayerNormalization(s, gain, bias) y = MatMul(m, head)
    }"""
    is_large = np.arange(256) == 3
    embed, w = (np.random.default_rng(0).standard_normal((rows, 256)) / rows**0.5 for rows in (8, 256))
    weights = {"embed": embed * np.where(is_large, 60, 1), "gain": np.where(is_large, 0.02, 1), "w": w, "v": w.T}
    result, gain = balanced(original := graph(text, 17, bias=np.zeros(256), head=(256, 8), **weights), "sm8650")
    assert "rotated 1 residual stream" in result.steps
    assert gain > 6
    assert_same(original, result.graph)


@pytest.mark.parametrize(("power", "axes", "count"), [(2.0, "[-1]", 1), (4.0, "[-1]", 0), (2.0, "[1, 2]", 0)])
def test_only_a_length_along_one_axis_begins_a_stream(power, axes, count):
    text = f"(float[1,8,8] x) => (y) {{ a = MatMul(x, w) p = Pow(a, n) y = ReduceMean<axes = {axes}>(p) }}"
    assert len(residual_streams(graph(text, w=(8, 8), n=power), ())) == count


@pytest.mark.parametrize(("factor", "count"), [(2.0, 1), (-2.0, 0)])
def test_only_a_positive_factor_folds_through_a_relu(factor, count):
    text = "(float[2,4] x) => (y) { a = MatMul(x, w) b = Relu(a) c = Mul(b, factor) y = Tanh(c) }"
    folded, found = fold_factors(original := graph(text, w=(4, 4), factor=factor), ())
    assert found == count
    assert_same(original, folded)


MASKS = {
    "product": "off = Sub(one, keep) mask = Mul(off, huge) s = Add(scores, mask)",
    "choice": "on = Greater(keep, zero) s = Where(on, scores, huge)",
    "chosen sum": "on = Greater(keep, zero) mask = Where(on, zero, huge) s = Add(scores, mask)",
}


def masked(form, huge, outputs="y"):
    text = f"(float[4,6] scores, float[4,6] keep) => ({outputs}) {{ {MASKS[form]} y = Softmax(s) }}"
    return graph(text, one=1.0, zero=0.0, huge=np.float32(huge))


def mask_samples(seed, kept=1.0):
    """The first row is wholly masked."""
    random = np.random.default_rng(seed)
    keep = (random.random((4, 6)) < 0.6) * np.array([[0], [kept], [kept], [kept]])
    return [{"scores": np.float32(3 * random.standard_normal((4, 6))), "keep": np.float32(keep)}]


@pytest.mark.parametrize("form", MASKS)
@pytest.mark.parametrize("huge", [-1e4, -1e9, np.finfo(np.float32).min])
def test_a_bounded_mask_gives_the_same_even_for_a_wholly_masked_row(form, huge):
    original = masked(form, huge)
    bounded, count, limit = bound_masks(original, (), mask_samples(0))
    assert count == 1
    assert min(weight.array.min() for weight in bounded.weights.values() if weight.array > -1e4) < -2 * limit
    for seed in range(1, 4):
        (feeds,) = mask_samples(seed)
        # The original's own sum with -10,000 rounds the scores of that row to 0.001.
        np.testing.assert_allclose(run(bounded, feeds)["y"], run(original, feeds)["y"], 2e-3, 1e-8)
        assert np.abs(run(bounded, feeds, ["s_balanced"])["s_balanced"]).max() < 100


@pytest.mark.parametrize(
    ("original", "kept"),
    [(masked("product", -1e7), 1.0), (masked("product", -1e4), 0.999), (masked("choice", -1e9, "y, s"), 1.0)],
    ids=["it rounds a masked row's scores coarsely", "it is not just 0 and 1", "the scores are an output"],
)
def test_a_mask_stays(original, kept):
    assert bound_masks(original, (), mask_samples(0, kept))[0] is original


def test_a_model_that_magnifies_rounding_gets_powers_of_two():
    first, second = (uneven().weights[name].array for name in "vw")
    text = "(float[1,8,8,8] x) => (y) { a = Conv(x, v) b = Relu(a) c = Conv(b, w) d = Mul(c, huge) y = Sin(d) }"
    original = graph(text, v=first, w=second, huge=1e5)
    result, _ = balanced(original, kept=["d"])
    assert result.steps == ["scaled the channels of 2 tensors"]
    feeds = random_inputs(original, 99)
    np.testing.assert_array_equal(run(result.graph, feeds)["y"], run(original, feeds)["y"])


def test_a_step_that_changes_the_outputs_is_dropped_with_the_reason(monkeypatch):
    scaled = ScaleLabels.scaled

    def wrongly(labels, *arguments):
        edit = scaled(labels, *arguments)
        edit.multiply(labels.graph.node("last"), 1, np.float32(1.01))
        return edit

    monkeypatch.setattr(ScaleLabels, "scaled", wrongly)
    result, _ = balanced(original := uneven())
    assert result.graph is original
    assert "Scaling the channels was left out: on the samples it moves 'y'" in result.dropped[0]


@pytest.mark.parametrize(
    ("extra", "words"), [("b = Hardmax(a)", "finding"), ("b = Conv<pads = [1, 1, 1, 1]>(a, big)", "longer")]
)
def test_a_fallback_or_a_slower_model_is_refused(extra, words):
    text = "(float[1,256,128,128] x) => (y) {{ a = Relu(x) {} y = Conv(b, w) }}"
    original, changed = (
        graph(text.format(one), w=(8, 256, 1, 1), big=(256, 256, 3, 3)) for one in ("b = Relu(a)", extra)
    )
    runs = TargetCheck(original, resolve("tda4vm"), None, {}, ())
    assert runs.objection(original) is None
    assert words in runs.objection(changed)


def data_for(original, count=12):
    return {"x": np.stack([feeds["x"] for feeds in samples_for(original, count)])}


def test_the_choosing_samples_can_overrule(monkeypatch):
    even = uneven(sizes=SIZES**0)
    monkeypatch.setattr(steps, "balance", lambda *_, **__: steps.Balanced(uneven(), ["made it worse"]))
    result = npufit.quantize(to_proto(even), "stm32mp25", inputs=data_for(even))
    assert "made it worse" not in result.cleanups
    assert any("on the samples it loses more" in note for note in result.notes)


def test_fix_balances_for_a_toolchain_that_quantises(tmp_path):
    original = uneven()
    (tmp_path / "in.onnx").write_bytes(to_proto(original).SerializeToString())
    np.savez(tmp_path / "data.npz", **data_for(original))
    shown = run_cli(
        "fix", tmp_path / "in.onnx", "-t", "tda4vm", "--inputs", tmp_path / "data.npz", "-o", tmp_path / "out.onnx"
    )
    assert "Balanced: scaled the channels of 2 tensors" in " ".join(shown.output.split())
    assert "3 samples that fitted nothing" in " ".join(shown.output.split())
    assert_same(original, written := load(tmp_path / "out.onnx"))
    assert {"a", "b"}.isdisjoint(written.producers)


@pytest.mark.parametrize(
    ("original", "target", "options", "outcome"),
    [
        (uneven(sizes=SIZES**0), "tda4vm", {}, "small-gain"),
        (uneven(), "tda4vm", {"inputs": data_for(uneven(), 3)}, "too-few-samples"),
        (uneven(), "tda4vm", {"inputs": None}, None),
        (uneven(), "tda4vm", {"balance": False}, None),
        (uneven(), "tda4vm", {"precision": "int16"}, None),
        (uneven(), "sm8650", {}, None),
    ],
)
def test_fix_leaves_a_model_alone(original, target, options, outcome):
    result = npufit.fix(to_proto(original), target, **({"inputs": data_for(original)} | options))
    assert (result.balancing and result.balancing.outcome) == outcome
    assert result.equivalence.status == "identical"
