"""The backward pass gives true derivatives, and the noise that it predicts is the noise that comes."""

import numpy as np
import pytest

from npufit.numerics.loss import measure_loss
from npufit.numerics.reference import Reference
from npufit.numerics.samples import random_inputs
from npufit.quantization.parameters import QuantPlan
from npufit.quantization.scheme import QuantScheme
from npufit.quantization.writer import write_qdq
from npufit.quantizer.statistics import Backward, gather, predicted_noise
from tests.support import graph

CONSTANTS = {
    "w": (6, 2, 3, 2),
    "up": (4, 3, 2, 3),
    "m": (5, 3),
    "four": np.linspace(0.5, 2, 4),
    "five": np.linspace(0.5, 2, 5),
    "flat": [24, 5],
    "rows": [3, 0, 3],
    "pads": [0, 0, 1, 2, 0, 0, 2, 0],
    "twice": np.float32([1, 1, 2, 2]),
    "k": [2],
    "three": np.float32(3),
}
BODIES = [
    "y = Conv<group = 2, strides = [2, 3], pads = [1, 0, 2, 1], dilations = [1, 2]>(x, w)",
    "y = ConvTranspose<strides = [2, 2], pads = [1, 0, 0, 1], output_padding = [1, 0]>(x, up)",
    "t = Transpose<perm = [0, 1, 3, 2]>(x) a = MatMul(x, t) y = Softmax(a)",
    "a = MatMul(x, five) y = MatMul(four, a)",
    "f = Reshape(x, flat) a = Gemm<alpha = 2.0>(f, m) y = Gemm<transA = 1>(f, a)",
    'y = Einsum<equation = "bchw,bdhw->bcd">(x, x)',
    "y = LayerNormalization(x, five)",
    "y = InstanceNormalization(x, four, four)",
    "y = BatchNormalization(x, four, four, four, four)",
    "y = LpNormalization<axis = 1>(x)",
    "y = MaxPool<kernel_shape = [3, 2], strides = [2, 2], pads = [1, 0, 1, 1]>(x)",
    "y = AveragePool<kernel_shape = [2, 2], strides = [2, 1]>(x)",
    "g = GlobalAveragePool(x) s = Sigmoid(g) y = Mul(x, s)",
    "a = ReduceMax<axes = [1], keepdims = 0>(x) b = ReduceL2<axes = [1]>(x) y = Div(a, b)",
    "a, b = Split<axis = 1>(x) c = Sub(a, b) y = Concat<axis = 1>(c, x)",
    "g = Gather<axis = 1>(x, rows) y = Pad(g, pads, three)",
    'a = Resize(x, "", twice) b = Resize<mode = "linear">(x, "", twice) y = Add(a, b)',
    "y, places = TopK(x, k)",
    "a = HardSwish(x) b = Erf(x) c = Tanh(x) d = LogSoftmax(x) e = Relu(x) y = Sum(a, b, c, d, e)",
    "e = Exp(x) s = Sqrt(e) p = Pow(x, three) l = Log(s) y = Max(l, p)",
]


@pytest.mark.parametrize("body", BODIES)
def test_a_gradient_tells_how_the_output_moves(body):
    used = {name: value for name, value in CONSTANTS.items() if f"{name})" in body or f"{name}," in body}
    subject = graph(f"(float[1,4,6,5] x) => (y) {{ {body} }}", 17, **used)
    feeds, nudge = random_inputs(subject), 3e-4 * random_inputs(subject, 1)["x"]
    gradients = {name: gradient for name, _, gradient in Backward(subject, [feeds])(feeds)}
    run = Reference(subject)
    moves = gradients["y"] * (run({"x": feeds["x"] + nudge})["y"] - run({"x": feeds["x"] - nudge})["y"]) / 2
    assert (gradients["x"] * nudge).sum() == pytest.approx(moves.sum(), abs=0.02 * float(np.linalg.norm(moves)))


@pytest.mark.parametrize(
    "body",
    [
        "y = ArgMax<axis = 2>(a)",
        "y = CumSum(a, axis)",
        "y = LSTM<hidden_size = 2>(a, w, r)",
        "c = Greater(a, zero) y = Where(c, one, zero)",
        "y = NonMaxSuppression(a, scores, most)",
    ],
)
def test_what_has_no_derivative_still_counts_for_something(body):
    values = {"axis": np.array(1), "w": (1, 8, 4), "r": (1, 8, 2), "scores": (1, 1, 6), "most": [3]}
    values |= {"zero": np.float32(0), "one": np.float32(1)}
    used = {name: value for name, value in values.items() if f" {name})" in body or f" {name}," in body}
    subject = graph(f"(float[1,6,4] x) => (y) {{ a = Tanh(x) {body} }}", **used)
    found = gather(subject, [random_inputs(subject)])
    assert 1e-5 < predicted_noise(found["x"], QuantScheme().covering(-4, 4)) < 1e-3


@pytest.mark.parametrize(("low", "high"), [(-40, 40), (-2, 2)], ids=["rounded", "clipped"])
def test_the_predicted_noise_is_the_measured_one(low, high):
    text = "(float[64,16] x) => (y) { a = Mul(x, gains) b = Tanh(x) c = Add(a, b) y = MatMul(c, w) }"
    subject = graph(text, gains=np.geomspace(0.1, 2, 16), w=(16, 24))
    samples, quant = [random_inputs(subject, seed) for seed in range(16)], QuantScheme().covering(low, high)
    (loss,) = measure_loss(subject, write_qdq(subject, QuantPlan({"a": quant})), samples)
    assert -10 * np.log10(predicted_noise(gather(subject, samples)["a"], quant)) == pytest.approx(loss.snr_db, abs=1.5)


def test_zeros_and_ones_are_held_exactly():
    subject = graph("(int64[1,64] mask, float[1,64] x) => (y) { a = Cast<to = 1>(mask) y = Mul(a, x) }")
    found = gather(subject, [random_inputs(subject)])["a"]
    assert predicted_noise(found, QuantScheme().covering(0, 1)) < 1e-12
    assert predicted_noise(found, QuantScheme().covering(0, 0.5)) == pytest.approx(0.25, 0.01)


def test_a_saturated_value_is_not_free_to_clip():
    subject = graph("(float[1,4096] x) => (y) { a = Mul(x, gain) y = Sigmoid(a) }", gain=np.float32(40))
    samples, quant = [random_inputs(subject, seed) for seed in range(4)], QuantScheme().covering(-2, 2)
    (loss,) = measure_loss(subject, write_qdq(subject, QuantPlan({"a": quant})), samples)
    assert -10 * np.log10(predicted_noise(gather(subject, samples)["a"], quant)) == pytest.approx(loss.snr_db, abs=3)
