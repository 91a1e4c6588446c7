"""Qualcomm's real compiler and emulator take what `quantize` and the gap rewrites write."""

from contextlib import closing

import numpy as np
import pytest

from npufit.api.fixing import fix_graph
from npufit.graph import load, to_proto
from npufit.numerics.reference import run
from npufit.numerics.samples import random_inputs
from npufit.rules.target import resolve
from npufit.search.options import SearchOptions
from npufit.toolchain.selection import open_toolchain
from tests.quantize.test_gaps import between, samples_for
from tests.quantize.test_quantize import DETECTOR, NETWORK, WEIGHTS, quantised
from tests.quantize.test_widths import offset_network
from tests.support import graph
from tests.targets.test_qnn import as_written

pytest.importorskip("onnxruntime_qnn", reason="needs npufit[qnn]")
HTP = resolve("sm8650")


@pytest.fixture(scope="module")
def emulator():
    with closing(open_toolchain(HTP, None, 120, {})) as toolchain:
        yield toolchain


def assert_runs_whole(emulator, subject, tolerance=0.08):
    feeds = random_inputs(subject)
    outcome = emulator(subject, feeds)
    assert (outcome.status, outcome.partitions) == ("ok", 1), outcome.message
    assert "cpu" not in outcome.placement.values(), outcome.reasons
    for name, expected in run(subject, feeds).items():
        np.testing.assert_allclose(outcome.outputs[name], expected, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize("precision", ["int8", "int16"])
def test_a_quantised_network(emulator, precision):
    assert_runs_whole(emulator, quantised(graph(NETWORK, **WEIGHTS), "sm8650", precision, fix=True)[0])


@pytest.mark.parametrize("precision", ["int8", "int16"])
@pytest.mark.parametrize("norm", ["LayerNormalization", "InstanceNormalization"])
def test_a_normalisation_with_gains_of_both_signs(emulator, norm, precision):
    original = graph(f"(float[1,8,4,8] x) => (y) {{ y = {norm}(x, gain, b) }}", 17, gain=(8,), b=(8,))
    assert_runs_whole(emulator, quantised(original, "sm8650", precision)[0])


def test_attention_in_16_bits_is_as_exact_as_on_the_cpu(emulator):
    body = """n = LayerNormalization(x, gain, b) t = Transpose<perm=[0,2,1]>(n)
        s = MatMul(n, t) p = Softmax(s) y = MatMul(p, x)"""
    original = graph(f"(float[1,12,32] x) => (y) {{ {body} }}", 17, gain=np.linspace(-0.4, 0.5, 32), b=(32,))
    assert_runs_whole(emulator, quantised(original, "sm8650", "int16")[0], tolerance=0.002)


def test_a_spelt_out_mish_is_not_made_into_one_that_splits_the_graph(emulator):
    mish = "s = Softplus(c) t = Tanh(s) m = Mul(c, t)"
    original = graph(f"(float[1,8,8,8] x) => (y) {{ c = Conv(x, w) {mish} y = Conv(m, w) }}", 18, w=(8, 8, 1, 1))
    assert_runs_whole(emulator, quantised(original, "sm8650", "int8", fix=True, advise=False)[0], tolerance=0.2)


def test_a_bias_and_a_branch_of_zeros_in_16_bits(emulator):
    body = "m = MatMul(x, w) a = Add(zeros, m) g = Mul(zeros, a) h = Add(zeros, g) y = Add(a, h)"
    small = np.random.default_rng(0).normal(0, 0.005, (32, 32)).astype(np.float32)
    original = graph(f"(float[1,12,32] x) => (y) {{ {body} }}", 17, w=small, zeros=np.zeros(32, np.float32))
    written = as_written(to_proto(original))
    assert max(tensor.quant.step for op in load(written).ops() for tensor in op.inputs if op.type == "Add") < 1e-4
    assert_runs_whole(emulator, load(written), tolerance=0.002)


@pytest.mark.parametrize(("precision", "tolerance"), [("int8", 0.08), ("int16", 0.002)])
def test_a_mask_of_the_lowest_float_that_is_computed_at_run_time(emulator, precision, tolerance):
    body = "g = Greater(k, zero) c = Cast<to=1>(g) m = Mul(c, lowest) a = Add(x, m) y = Softmax(a)"
    original = graph(f"(float[2,8,16] x, float[1,1,16] k) => (y) {{ {body} }}", 17, zero=0.0, lowest=-3.4e38)
    written, feeds = quantised(original, "sm8650", precision)[0], random_inputs(original)
    np.testing.assert_allclose(emulator(written, feeds).outputs["y"], run(original, feeds)["y"], atol=tolerance)


def test_mixed_widths(emulator):
    result, report = quantised(offset_network(), "sm8650")
    assert report.widened
    assert_runs_whole(emulator, result)


def test_a_detector_that_ends_in_float(emulator):
    assert_runs_whole(emulator, quantised(graph(DETECTOR, stride=np.float32(100)), "sm8650")[0])


@pytest.mark.parametrize("form", [(np.uint8, 13), (np.uint16, 21)])
def test_closed_gaps(emulator, form):
    body = "[first] m = Conv(a, w) [second] n = PRelu(m, slope) [third] b = Sigmoid(n)"
    original = between(body, form=form, ending=False, w=(4, 8, 1, 1), slope=(4, 1, 1))
    options = SearchOptions(use=[f"quantize-operator@{node}" for node in ("first", "second", "third")])
    assert_runs_whole(emulator, fix_graph(original, HTP, options, samples_for(original))[0])
