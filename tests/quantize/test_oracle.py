"""ONNX Runtime's `quantize_static` as an oracle: the same parameters and outputs, but for the stated differences."""

import numpy as np
import pytest
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

from npufit.api.quantizing import quantize_graph
from npufit.graph import load, save
from npufit.numerics.reference import run
from npufit.numerics.samples import random_inputs
from npufit.quantizer.sampling import split_samples
from npufit.rules.target import resolve
from tests.support import graph

TYPES = {"int8": QuantType.QInt8, "uint8": QuantType.QUInt8, "uint16": QuantType.QUInt16}
SCHEMES = [("stm32n6", "int8"), ("stm32mp25", "int8"), ("tda4vm", "int8"), ("sm8650", "int8"), ("sm8650", "int16")]
IMAGE, ROWS = "(float[1,4,8,8] x) => (y)", "(float[5,6] x) => (y)"
GRAPHS = {
    "convolutions": (
        IMAGE + """{
            [first] a = Conv<pads = [1, 1, 1, 1]>(x, w, b) [pool] p = MaxPool<kernel_shape = [2, 2]>(a)
            [depthwise] d = Conv<group = 6>(p, v) [up] y = ConvTranspose<strides = [2, 2]>(d, u, c) }""",
        {"w": (6, 4, 3, 3), "b": (6,), "v": (6, 1, 3, 3), "u": (6, 3, 2, 2), "c": (3,)},
    ),
    "dense layers": (
        ROWS + "{ [first] a = Gemm<transB = 1>(x, w, b) [second] c = Gemm(a, v, d) [third] y = MatMul(c, u) }",
        {"w": (7, 6), "b": (7,), "v": (7, 4), "d": (4,), "u": (4, 3)},
    ),
    "branches": (
        IMAGE + """{
            [left] a = Conv(x, w) [sum] s = Add(a, x) [product] m = Mul(s, a)
            [join] j = Concat<axis = 1>(m, s) [turn] y = Transpose<perm = [0, 2, 3, 1]>(j) }""",
        {"w": (4, 4, 1, 1)},
    ),
}  # fmt: skip


class Samples(CalibrationDataReader):
    def __init__(self, samples):
        self._samples = iter(samples)

    def get_next(self):
        return next(self._samples, None)


@pytest.fixture
def both(tmp_path):
    """Quantises a graph twice: (ours, theirs)."""

    def quantized(original, target="stm32n6", precision="int8"):
        samples = [random_inputs(original, seed) for seed in range(8)]
        ours, result = quantize_graph(original, resolve(target, precision=precision), samples, fix=False, tune=False)
        save(original, tmp_path / "float.onnx")
        quantize_static(
            tmp_path / "float.onnx",
            tmp_path / "theirs.onnx",
            Samples(split_samples(samples).fit),
            per_channel=result.per_channel,
            activation_type=TYPES[result.activations],
            weight_type=TYPES[result.weights],
            extra_options={"ActivationSymmetric": result.symmetric_activations},
        )
        return ours, load(tmp_path / "theirs.onnx")

    return quantized


def layers(graphs, name="layer"):
    return [one.op(one.node(name)) for one in graphs]


def integers(constant):
    return constant.graph.value(constant.qdq_node.inputs[0]).astype(np.int64)


def error(original, quantized):
    """The largest, as a share of the output's peak."""
    feeds = random_inputs(original, 0)
    expected = run(original, feeds)["y"]
    return np.abs(run(quantized, feeds)["y"] - expected).max() / np.abs(expected).max()


@pytest.mark.parametrize(("target", "precision"), SCHEMES)
@pytest.mark.parametrize(("text", "weights"), GRAPHS.values(), ids=GRAPHS)
def test_the_same_parameters_integer_values_and_outputs(both, text, weights, target, precision):
    original = graph(text, 21 if precision == "int16" else 13, **weights)
    graphs = both(original, target, precision)
    for node in original.nodes:
        ours, theirs = layers(graphs, node.name)
        for one, other in zip((*ours.inputs, *ours.outputs), (*theirs.inputs, *theirs.outputs), strict=True):
            assert (one.quant.dtype, one.quant.axis) == (other.quant.dtype, other.quant.axis)
            np.testing.assert_allclose(one.quant.scale, other.quant.scale, rtol=1e-6)
            np.testing.assert_array_equal(one.quant.zero_point, other.quant.zero_point)
            if one.is_constant:
                np.testing.assert_allclose(integers(one), integers(other), rtol=1e-6)
    feeds = random_inputs(original, 99)
    step = ours.output.quant.step
    np.testing.assert_allclose(*(run(one, feeds)["y"] for one in graphs), rtol=0, atol=step / 2)


def test_a_bias_that_would_overflow_gets_the_same_coarser_weights(both):
    tiny = np.random.default_rng(0).standard_normal((3, 6)) * [[1], [1e-6], [1]]
    original = graph(ROWS + "{ [layer] y = Gemm<transB = 1>(x, w, b) }", w=tiny, b=[0.5, 9.0, -1.0])
    ours, theirs = layers(both(original))
    np.testing.assert_allclose(ours.inputs[1].quant.scale, theirs.inputs[1].quant.scale, rtol=1e-6)
    assert np.abs(integers(ours.inputs[1])).max(1).tolist()[::2] == [127, 127]
    assert ours.inputs[2].value[1] == pytest.approx(9)


def test_difference_a_bias_beside_unsigned_weights_is_guarded_too(both):
    tiny = np.random.default_rng(0).standard_normal((6, 3)) * 1e-6
    original = graph(ROWS + "{ [layer] y = Gemm(x, w, b) }", w=tiny, b=[0.5, 9.0, -1.0])
    ours, theirs = both(original, "stm32mp25")
    assert error(original, ours) < 0.01 < 0.5 < error(original, theirs)


def test_difference_a_channel_of_zeros_takes_the_finest_scale_of_the_others(both):
    weight = np.random.default_rng(0).standard_normal((3, 6)) * [[1], [0], [1]]
    original = graph(ROWS + "{ [layer] y = Gemm<transB = 1>(x, w, b) }", w=weight, b=[0.5, 0.01, -1.0])
    ours, theirs = layers(both(original))
    assert ours.inputs[1].quant.scale[1] == ours.inputs[1].quant.scale[::2].min()
    assert ours.inputs[2].value[1] == pytest.approx(0.01, rel=0.02)
    assert theirs.inputs[2].value[1] == 0


@pytest.mark.parametrize("target", ["stm32n6", "stm32mp25"])
def test_difference_weights_are_exact_where_a_power_of_two_holds_them(both, target):
    weight = np.float32(np.arange(-7, 11).reshape(6, 3) / 4)
    ours, theirs = layers(both(graph(ROWS + "{ [layer] y = MatMul(x, w) }", w=weight), target))
    assert np.array_equal(ours.inputs[1].value, weight)
    assert not np.array_equal(theirs.inputs[1].value, weight)


def test_difference_a_constant_of_few_levels_is_exact(both):
    offsets = np.float32([0.5, 1, 1.5, 2, 2.5, 3.5])
    ours, theirs = layers(both(graph(ROWS + "{ [layer] y = Add(x, c) }", c=offsets)))
    assert np.array_equal(ours.inputs[1].value, offsets)
    assert not np.array_equal(theirs.inputs[1].value, offsets)


def test_difference_the_gain_of_a_normalisation_is_unsigned_beside_unsigned_activations(both):
    original = graph(ROWS + "{ [layer] y = LayerNormalization(x, gain, b) }", 17, gain=(6,), b=(6,))
    assert [op.inputs[1].quant.dtype.name for op in layers(both(original, "sm8650"))] == ["uint8", "int8"]


def test_difference_a_score_gets_its_full_range(both):
    original = graph(ROWS + "{ a = Add(x, low) [layer] y = Sigmoid(a) }", low=np.float32(-6))
    ours, theirs = layers(both(original))
    assert ours.output.quant.range[1] == pytest.approx(1)
    assert theirs.output.quant.range[1] < 0.5


def test_difference_a_clip_stays_when_zero_is_outside_it(both):
    original = graph(ROWS + "{ a = MatMul(x, w) y = Clip(a, low, high) }", w=(6, 6), low=1.0, high=5.0)
    ours, theirs = both(original)
    assert error(original, ours) < 0.02 < 0.1 < error(original, theirs)
