"""Every sample counts, and what could not be compared is no pass."""

import numpy as np
import pytest

from npufit.errors import InputError
from npufit.numerics import reference
from npufit.reduction.proof import PROOF_CALLS
from npufit.toolchain.interface import OneBuildToolchain, Outcome, Toolchain
from tests.reduce.helpers import Device, Planted, kept, reduce
from tests.support import graph

CHAIN = graph("(float[64] x) => (float[64] y) { [neg] a = Neg(x) [abs] b = Abs(a) [root] y = Sqrt(b) }")
CALM = [{"x": np.random.default_rng(seed).standard_normal(64, np.float32)} for seed in range(5)]
LOUD = {"x": CALM[0]["x"] * 1000}


def saturating_root(graph, feeds):
    """Its Sqrt never gives more than 8, and its Neg is on the CPU."""
    values = reference.run(graph, feeds)
    outputs = {name: np.minimum(one, 8) if graph.producers[name].op == "Sqrt" else one for name, one in values.items()}
    return Outcome("ok", outputs=outputs, placement={node.name: "cpu" for node in graph.nodes if node.op == "Neg"})


class EachSample(Toolchain):
    name, platform, float_precision = "test", "emulator", "float32"

    def _call(self, graph, feeds, scratch, dump_layers):
        return saturating_root(graph, feeds)


class AllSamples(OneBuildToolchain):
    name, platform, float_precision = "test", "emulator", "float32"

    def _build_and_run(self, graph, samples, scratch, dump_layers):
        return (saturating_root(graph, feeds) for feeds in samples)


@pytest.mark.parametrize(("toolchain", "survey"), [(EachSample, 6), (AllSamples, 1)])
def test_a_wrong_result_on_the_last_sample_outranks_a_fallback(tmp_path, toolchain, survey):
    device = toolchain()
    result = reduce(CHAIN, device, tmp_path, samples=[*CALM, LOUD], shrink=False)
    assert (result.fault, kept(result), result.original_data) == ("wrong-result", ["root"], [])
    assert "The fault first showed on sample 6 of 6." in result.notes
    assert result.calls == device.calls == survey + 3 + PROOF_CALLS


def test_a_check_that_reads_the_inputs_gets_each_sample(tmp_path):
    def test(candidate):
        return candidate.graph.node("abs") and any(np.abs(array).max() > 100 for array in candidate.feeds.values())

    result = reduce(CHAIN, Planted(test, sees_inputs=True), tmp_path, samples=[*CALM[:2], LOUD], shrink=False)
    assert kept(result) == ["abs"]
    with pytest.raises(InputError, match="on any of the 5 samples"):
        reduce(CHAIN, Planted(test, sees_inputs=True), tmp_path, samples=CALM)


@pytest.mark.parametrize("toolchain", [EachSample, AllSamples])
def test_a_layer_that_the_outputs_hide_is_found_on_a_later_sample(tmp_path, toolchain):
    hiding = graph("(float[64] x) => (float[64] y) { [abs] a = Abs(x) [root] b = Sqrt(a) y = Sign(b) }")
    result = reduce(hiding, toolchain(), tmp_path, samples=[*CALM[:2], LOUD], fault="wrong-result", shrink=False)
    assert kept(result) == ["root"]


@pytest.mark.parametrize(
    ("body", "outcome", "cause"),
    [
        ("a = Abs(x) n = Neg(a) y = Log(n)", None, "NaN everywhere"),
        ("y = Neg(x)", Outcome("ok"), "results lack it"),
        ("y = RandomUniformLike(x)", None, "not compared, since it depends on random"),
        ("y = com.microsoft.Unknown(x)", Outcome("ok", outputs={"y": np.zeros(64)}), "cannot run"),
    ],
)
def test_what_was_not_compared_is_not_called_healthy(tmp_path, body, outcome, cause):
    small = graph(f"(float[64] x) => (float[64] y) {{ {body} }}")
    with pytest.raises(InputError, match=f"nor to be right.*{cause}"):
        reduce(small, Device(lambda _: outcome), tmp_path, samples=CALM[:1])


def test_nor_is_one_sample_among_others(tmp_path):
    small, sizes = graph("(float[64] x) => (float[64] y) { y = Log(x) }"), np.abs(CALM[0]["x"])
    with pytest.raises(InputError, match="was not compared"):
        reduce(small, Device(lambda _: None), tmp_path, samples=[{"x": sizes}, {"x": -sizes}])
