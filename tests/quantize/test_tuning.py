"""Ranges, weights and biases that are fitted to samples, judged on other samples."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from npufit.api.quantizing import quantize_graph
from npufit.graph import to_proto
from npufit.numerics.loss import measure_loss
from npufit.numerics.reference import run
from npufit.numerics.samples import random_inputs
from npufit.quantization.scheme import QuantScheme
from npufit.quantizer.methods import Calibration, badness, best_outcome
from npufit.quantizer.sampling import split_samples
from npufit.quantizer.weights.layers import WeightedLayer
from npufit.rules.target import resolve
from tests.support import dims, graph


def calibrated(subject, samples, target="stm32n6", bits=8):
    scheme = QuantScheme.of(resolve(target).scheme, bits)
    return Calibration(subject, scheme, split_samples(samples), (), lambda *_: None)


def kept(calibration, plan, samples):
    return measure_loss(calibration.graph, calibration.write(plan), samples)[0].snr_db


def correlated(subject, count, axis):
    """Samples whose channels have a mean and much in common, as a trained network's have."""
    noise = [random_inputs(subject, seed)["x"] for seed in range(count)]
    return [{"x": 1 + one.take([0], axis) + 0.1 * one} for one in noise]


@given(st.sampled_from(["Conv", "ConvTranspose"]), st.integers(1, 2), st.integers(1, 2), st.data())
def test_a_convolution_is_its_matrix_times_its_operands(kind, groups, batch, data):
    axes = data.draw(st.integers(1, 3))
    kernel, strides, dilations = (data.draw(st.lists(st.integers(1, 3), min_size=axes, max_size=axes)) for _ in "ksd")
    pads = data.draw(st.lists(st.integers(0, 2), min_size=2 * axes, max_size=2 * axes))
    text = f"""(float[{dims((batch, 4, *range(7, 7 + axes)))}] x) => (y) {{
        y = {kind}<group = {groups}, strides = {strides}, dilations = {dilations}, pads = {pads}>(x, w) }}"""
    subject = graph(text, w=(*((6, 4 // groups) if kind == "Conv" else (4, 6 // groups)), *kernel))
    layer, feeds = WeightedLayer(next(subject.ops())), random_inputs(subject)
    places = np.arange(layer.places)[::3]
    expected = layer.results(run(subject, feeds)["y"], places)
    np.testing.assert_allclose(layer.matrix @ layer.operands(feeds["x"], places), expected, atol=1e-4)
    np.testing.assert_array_equal(layer.weights(layer.matrix), subject.value("w"))


@pytest.mark.parametrize("target", ["sm8650", "stm32mp25", "tda4vm"])
@pytest.mark.parametrize(
    ("shape", "axis", "body", "weights"),
    [
        ("1,32,8,8", 1, "Conv<group = 2, pads = [1, 1, 1, 1]>(x, w)", {"w": (8, 16, 3, 3)}),
        ("1,32,6,6", 1, "ConvTranspose<strides = [2, 2]>(x, w, b)", {"w": (32, 8, 2, 2), "b": (8,)}),
        ("32,48", 0, "Gemm<transA = 1, transB = 1, alpha = 0.5>(x, w, b)", {"w": (8, 32), "b": (1, 8)}),
        ("2,24,32", 2, "MatMul(x, w)", {"w": (32, 8)}),
    ],
)
def test_fitted_weights_lose_far_less_than_the_nearest(shape, axis, body, weights, target):
    subject = graph(f"(float[{shape}] x) => (y) {{ y = {body} }}", **weights)
    samples = correlated(subject, 14, axis)
    calibration = calibrated(subject, samples[:10], target, bits=16)  # so that the weights' error is all there is
    plan = calibration.tuned_plan()
    fitted = calibration.with_fitted_weights(plan)
    assert kept(calibration, fitted, samples[10:]) > kept(calibration, plan, samples[10:]) + 6
    layer = next(calibration.write(fitted).ops())
    for bias in layer.inputs[2:]:  # integer kernels add it to the accumulator as it is
        np.testing.assert_allclose(bias.quant.scale, layer.inputs[0].quant.scale * layer.inputs[1].quant.scale, 1e-6)


def test_a_layer_wider_than_a_block_is_fitted_too():
    subject = graph("(float[64,1200] x) => (y) { y = MatMul(x, w) }", w=(1200, 4))
    samples = correlated(subject, 6, 1)
    calibration = calibrated(subject, samples[:4], bits=16)
    plan = calibration.tuned_plan()
    gain = kept(calibration, calibration.with_fitted_weights(plan), samples[4:]) - kept(calibration, plan, samples[4:])
    assert gain > 6


def test_shared_weights_are_fitted_once_for_all_their_readers():
    subject = graph("(float[64,32] x) => (y) { a = MatMul(x, w) n = Abs(x) b = MatMul(n, w) y = Add(a, b) }", w=(32, 8))
    samples = correlated(subject, 10, 1)
    calibration = calibrated(subject, samples[:8], bits=16)
    plan = calibration.tuned_plan()
    fitted = calibration.with_fitted_weights(plan)
    assert kept(calibration, fitted, samples[8:]) > kept(calibration, plan, samples[8:]) + 6
    assert sum(weight.type.dims == (32, 8) for weight in calibration.write(fitted).weights.values()) == 1


def test_a_clipped_token_that_matters_little_does_not_steer_the_weights():
    text = "(float[64,16] x) => (y) { a = Mul(x, loud) b = Gemm(a, w, bias) y = Mul(b, mask) }"
    subject = graph(
        text,
        loud=np.append(128.0, np.ones(63))[:, None],
        w=(16, 8),
        bias=(8,),
        mask=np.append(0.0, np.ones(63))[:, None],
    )
    samples = correlated(subject, 20, 1)
    calibration = calibrated(subject, samples[:16])
    plan = calibration.tuned_plan()
    assert kept(calibration, calibration.with_fitted_weights(plan), samples[16:]) > 30


def test_weights_that_are_exact_stay_as_they_are():
    subject = graph("(float[1,2,8,8] x) => (y) { y = Conv(x, w) }", w=np.full((1, 2, 2, 2), 0.25))
    calibration = calibrated(subject, correlated(subject, 8, 1))
    assert not calibration.with_fitted_weights(calibration.tuned_plan()).values


@pytest.mark.parametrize(("matters", "is_clipped"), [(0.0, True), (1.0, False)])
def test_an_outlier_is_clipped_only_if_the_output_does_without_it(matters, is_clipped):
    text = "(float[64,16] x) => (y) { a = Mul(x, gains) y = MatMul(a, w) }"
    weights = np.random.default_rng(0).standard_normal((16, 8)) * np.append(matters, np.ones(15))[:, None]
    subject = graph(text, gains=np.append(60.0, np.ones(15)), w=weights)
    calibration = calibrated(subject, [random_inputs(subject, seed) for seed in range(8)])
    assert (calibration.tuned_plan().activations["a"].range[1] < 20) == is_clipped


@pytest.mark.parametrize("tail", ["ArgMax<axis = 1>(f)", "Softmax(f)"])
def test_the_largest_values_are_not_clipped_where_they_decide(tail):
    subject = graph(f"(float[1,4,4096] x) => (y) {{ a = Mul(x, x) f = Flatten<axis = 2>(a) y = {tail} }}")
    calibration = calibrated(subject, [random_inputs(subject, seed) for seed in range(3)])
    assert calibration.reach.required["a"][1] == calibration.reach.ranges["a"][1] > 10
    assert calibration.ranges(calibration.scheme)["a"][1] >= calibration.reach.ranges["a"][1]


def test_a_score_can_be_high_though_no_sample_has_a_detection():
    text = "(float[1,4,8,8] x) => (y) { c = Conv(x, w, b) f = Flatten(c) y = Sigmoid(f) }"
    subject = graph(text, w=np.full((1, 4, 1, 1), 1.01), b=np.float32([-9]))
    samples = [{"x": np.clip(random_inputs(subject, seed)["x"], -3, 3)} for seed in range(12)]
    quantized, _ = quantize_graph(subject, resolve("stm32n6"), samples, fix=False)
    detection = {"x": np.full((1, 4, 8, 8), 2.9, np.float32)}
    np.testing.assert_allclose(run(quantized, detection)["y"], run(subject, detection)["y"], atol=0.05)


def test_a_rare_large_value_among_hundreds_of_samples_is_not_clipped():
    subject = graph("(float[1,8] x) => (y) { s = ReduceSum(x, last) a = Mul(s, x) y = Add(a, x) }", last=[1])
    samples = [
        {
            "x": np.tanh(random_inputs(subject, seed)["x"]) * (-1) ** np.arange(8, dtype="f") / 4
            + (-1) ** np.arange(8, dtype="f") / 2
        }
        for seed in range(200)
    ]
    samples[1] = {"x": np.full((1, 8), 0.7, np.float32)}  # no louder than the others, but its values add up
    calibration = calibrated(subject, samples)
    assert kept(calibration, calibration.tuned_plan(), [samples[1]]) > 25


def test_the_inputs_of_a_concat_are_rounded_once():
    text = "(float[32,8] x) => (y) { a = MatMul(x, v) b = MatMul(x, w) y = Concat<axis = 1>(a, b) }"
    subject = graph(text, v=(8, 4), w=(8, 4))
    chosen = calibrated(subject, correlated(subject, 4, 1)).tuned_plan().activations
    assert chosen["a"].same_as(chosen["y"]) and chosen["b"].same_as(chosen["y"])


def test_min_max_is_taken_where_tuning_loses(monkeypatch):
    subject = graph("(float[16,8] x) => (y) { y = MatMul(x, w) }", w=(8, 4))
    calibration = calibrated(subject, correlated(subject, 16, 1), bits=16)
    assert best_outcome(subject, calibration).method == "tuned"
    monkeypatch.setattr(calibration, "ranges", lambda _: dict.fromkeys(("x", "y"), (-1e5, 1e5)))
    outcome = best_outcome(subject, calibration)
    plain = measure_loss(
        subject, calibration.write(calibration.plain_plan(spares_a_bit=True)), calibration.samples.choose
    )
    assert (outcome.method, badness(outcome.loss)) == ("min-max", badness(plain))


def test_the_reporting_samples_change_nothing_in_the_model():
    text = """(int64[1,6] ids, float[1,6,8] x) => (y, best) {
        e = Gather(table, ids) a = Add(e, x) y = MatMul(a, w) best = ArgMax<axis = 2>(y) }"""
    subject = graph(text, table=(50, 8), w=(8, 4))
    samples = [random_inputs(subject, seed) for seed in range(12)]
    held = {id(feeds) for feeds in split_samples(samples).report}
    others = [feeds | {"x": feeds["x"] / 2} if id(feeds) in held else feeds for feeds in samples]
    results = [quantize_graph(subject, resolve("stm32n6"), one, fix=False, advise=False) for one in (samples, others)]
    assert to_proto(results[0][0]) == to_proto(results[1][0])
    assert results[0][1].loss[0].snr_db != results[1][1].loss[0].snr_db


def numbered(values):
    split = split_samples([{"x": np.array(value)} for value in values])
    return split, *([int(feeds["x"]) for feeds in part] for part in (split.fit, split.choose, split.report))


@pytest.mark.parametrize(
    ("count", "sizes"),
    [(1, (1, 1, 0)), (3, (3, 3, 0)), (4, (3, 3, 1)), (8, (6, 1, 1)), (32, (23, 4, 5)), (2000, (1856, 16, 128))],
)
def test_samples_are_set_aside_as_far_as_they_can_be_spared(count, sizes):
    split, fit, choose, report = numbered(range(count))
    assert (len(fit), len(choose), split.held_out) == sizes
    assert {*fit, *choose, *report} == set(range(count))
    assert not split.held_out or not {*report} & {*fit, *choose}


def test_a_repeated_sample_is_not_held_out_from_itself():
    split, fit, choose, report = numbered([*range(12)] * 3)
    assert (sorted(fit + choose + report), split.repeats) == ([*range(12)], 24)


def test_sorted_samples_are_set_aside_from_all_over():
    assert {value // 30 for value in numbered(range(120))[3]} == {0, 1, 2, 3}
