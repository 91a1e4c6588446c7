"""One device gets one answer from compare, check, fix and probe, on every sample."""

import importlib.util

import numpy as np
import pytest

import npufit
from npufit.api.comparing import compare_outputs, compare_run, compare_traces
from npufit.api.fixing import FixOptions
from npufit.api.healing import heal
from npufit.api.probing import ProbeOptions, probe_toolchain
from npufit.confirmation.running import confirm_by_run
from npufit.device.session import Session
from npufit.graph import to_proto
from npufit.numerics.reference import run
from npufit.numerics.samples import random_inputs
from npufit.report.compare import compare_document
from npufit.report.terminal import show
from npufit.rules.target import Target, resolve
from tests.simulation.device import StandIn, tensors_of
from tests.simulation.faults import at_nodes
from tests.simulation.networks import net
from tests.simulation.number_formats import eight_bit, exact, half, hiss
from tests.support import graph, model

DETECTOR = """(float[1,16,100] x) => (y) {
    a = Conv(x, wb) s = Sigmoid(a) p = Mul(s, pixels) c = Conv(x, wc) q = Sigmoid(c) [join] y = Concat<axis=1>(p, q)
}"""


def detector():
    return graph(DETECTOR, wb=(4, 16, 1), wc=(4, 16, 1), pixels=640.0)


def scores_times(gain):
    return lambda values: values * np.repeat([1, gain], 4).reshape(8, 1)


def answers(subject, samples, device, target=None):
    """Whether compare --run, check --run and fix --run pass it."""
    target = target or Target()
    compared = compare_run(subject, samples, Session(device), target)
    checked = confirm_by_run(subject, target, Session(device), samples).result
    healed = heal(subject, target, FixOptions(max_calls=4), samples, device)[1]
    return compared.ok, checked.ok, healed.confirmed_right


def printed(result, capsys):
    show(compare_document(result))
    return " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("gain", [0, -1, 0.8])
def test_wrong_scores_beside_right_boxes_are_laid_on_the_concat(gain):
    subject, device = detector(), StandIn(*at_nodes({"join": scores_times(gain)}), noise=half)
    samples = [random_inputs(subject)]
    assert answers(subject, samples, device) == (False, False, False)
    assert answers(subject, samples, StandIn(noise=half)) == (True, True, True)
    (culprit,) = compare_run(subject, samples, Session(device), Target()).culprits
    assert (culprit.node, culprit.error) == ("join", pytest.approx(abs(1 - gain), abs=0.01))
    outputs = device(subject, samples[0]).outputs
    assert compare_outputs(subject, samples, outputs, resolve("sm8650")).culprits


def test_noise_excuses_the_layers_of_an_8_bit_detector_and_not_its_output(capsys):
    subject, device = detector(), StandIn(noise=eight_bit)
    samples = [random_inputs(subject)]
    assert answers(subject, samples, device) == (False, False, False)
    result = compare_run(subject, samples, Session(device), Target())
    assert (result.verdict, result.culprits, result.quantization_loss.layers[0].node) == ("mismatch", [], "join")
    assert printed(result, capsys).startswith("Mismatch: an output is too far off to be used.")


def test_a_fault_on_a_late_sample_is_found_by_every_command():
    subject = graph("(float[1,8,8,8] x) => (y) { [square] a = Mul(x, x) [root] y = Sqrt(a) }")
    samples = [{"x": random_inputs(subject, seed)["x"] * (300 if seed == 38 else 1)} for seed in range(40)]
    saturating = StandIn(*at_nodes({"square": lambda values: np.minimum(values, 6e4)}), noise=half)
    assert answers(subject, samples[:38], saturating) == (True, True, True)
    assert answers(subject, samples, saturating)[:2] == (False, False)
    result = compare_run(subject, samples, Session(saturating), Target())
    assert ([one.node for one in result.culprits], result.notes[0]) == (["square"], "This is sample 39 of 40.")
    _, healed = heal(subject, Target(), FixOptions(max_calls=4), samples, saturating)
    assert not healed.before.right


def test_probe_runs_an_operator_on_every_sample_and_only_suspects_what_one_shows():
    subject = graph("(float[1,8,8,8] x) => (y) { [square] y = Mul(x, x) }")
    samples = [{"x": random_inputs(subject, seed)["x"] * size} for seed, size in enumerate((1, 1000, 1))]
    with np.errstate(over="ignore"):
        options = ProbeOptions(to_proto(subject), inputs={"x": np.stack([one["x"] for one in samples])})
        result = probe_toolchain(Session(StandIn(noise="float16")), Target(), options)
    assert [(case.name, case.status) for case in result.cases] == [("square, on sample 2", "wrong")]
    assert [one.rule.evidence for one in result.rules] == ["inferred"]


def test_a_layer_that_is_wrong_on_one_sample_is_found_though_no_output_shows_it():
    subject = graph("(float[1,8,8,8] x) => (y) { [grow] a = Mul(x, k) [bound] y = Tanh(a) }", k=2.0)
    samples = [{"x": random_inputs(subject, seed)["x"] * size} for seed, size in enumerate((1, 1, 100))]
    device = StandIn(*at_nodes({"grow": lambda values: np.clip(values, -20, 20)}), noise=half)
    assert [one.node for one in compare_run(subject, samples, Session(device), Target()).culprits] == ["grow"]


def test_the_claim_names_the_limit_on_samples(capsys):
    subject = graph("(float[4,8] x) => (y) { a = Neg(x) y = Exp(a) }")
    result = compare_run(
        subject, [random_inputs(subject, seed) for seed in range(40)], Session(StandIn(noise=half)), Target()
    )
    assert (result.verdict, result.samples, result.examined_samples) == ("match", 40, 32)
    assert "on the 32 of 40 samples" in printed(result, capsys)


@pytest.mark.skipif(not importlib.util.find_spec("onnxruntime_qnn"), reason="needs Qualcomm's emulator")
def test_the_emulator_runs_all_samples_on_one_build():
    square = model("(float[1,8,16,16] x) => (float[1,8,16,16] y) { [square] y = Mul(x, x) }")
    x = np.random.default_rng(0).standard_normal((3, 8, 16, 16), np.float32) * np.float32([1, 1000, 1]).reshape(
        3, 1, 1, 1
    )
    result = npufit.compare(square, "sm8650", run=True, inputs={"x": x})
    assert ([one.code for one in result.culprits], result.toolchain_calls) == (["overflow"], 1)
    assert result.usability["y"].sample == 1


def test_swapped_classes_are_a_mismatch_however_loud_the_noise_could_be():
    text = "(float[1,64] x) => (y) { a = MatMul(x, w) b = Sub(a, a_nearly) c = Mul(b, k) y = Softmax(c) }"
    feeds, weight = {"x": np.ones((1, 64), "f")}, np.linspace(-1, 3, 128).reshape(64, 2)
    subject = graph(text, w=weight, a_nearly=weight.sum(0) - [0.03, 0], k=100.0)
    swapped = {"y": run(subject, feeds)["y"][:, ::-1]}
    for target in (Target(), Target(precision="int8")):
        result = compare_outputs(subject, [feeds], swapped, target)
        assert (result.verdict, result.culprits, result.usability["y"].grade) == ("mismatch", [], "ruined")


def test_one_output_cannot_show_that_a_device_has_8_bits(capsys):
    feeds, outputs = [random_inputs(net())], {"y": tensors_of(net(), noise=hiss)["y"]}
    unknown = compare_outputs(net(), feeds, outputs, Target())
    assert (unknown.verdict, unknown.culprits) == ("mismatch", [])
    assert "--precision int8" in printed(unknown, capsys)
    assert compare_outputs(net(), feeds, outputs, resolve("sm8650")).culprits
    assert compare_outputs(net(), feeds, outputs, resolve("tda4vh")).ok
    assert compare_outputs(net(), feeds, outputs, Target(precision="int8")).ok


def test_a_few_slight_faults_do_not_pass_for_the_noise_of_8_bits():
    faults = dict.fromkeys(["stem", "swish", "pool"], hiss)
    result = compare_traces(net(), [random_inputs(net())], tensors_of(net(), noise=exact, **faults), Target())
    assert [one.node for one in result.culprits] == list(faults)


def test_a_missing_output_and_traces_that_stop_early_are_no_match(capsys):
    subject = graph("(float[4,8] x) => (y, z) { a = Neg(x) y = Exp(a) z = Abs(a) }")
    feeds, tensors = [random_inputs(subject)], tensors_of(subject)
    assert compare_outputs(subject, feeds, {"y": tensors["y"]}, Target()).verdict == "incomplete"
    result = compare_traces(subject, feeds, {"a": tensors["a"], "y": tensors["y"]}, Target())
    assert (result.verdict, result.ok, result.culprits) == ("incomplete", False, [])
    assert "Output 'z' was not compared" in printed(result, capsys)
    assert compare_traces(subject, feeds, {name: tensors[name] for name in "yz"}, Target()).ok


def test_a_reference_of_nan_passes_nowhere_and_blames_nothing():
    subject = graph("(float[4,8] x) => (y) { a = Abs(x) n = Neg(a) [root] r = Sqrt(n) y = Exp(r) }")
    samples, device = (
        [random_inputs(subject)],
        StandIn(*at_nodes({"root": lambda values: np.full_like(values, 50)}), noise=half),
    )
    with np.errstate(over="ignore"):
        assert answers(subject, samples, device) == (False, False, False)
        result = compare_run(subject, samples, Session(device), Target())
    assert (result.verdict, result.culprits) == ("incomplete", [])


@pytest.mark.parametrize("garbage", [lambda values: values * 100, np.zeros_like])
def test_a_layer_that_fails_only_on_garbage_is_no_culprit(garbage):
    subject = graph("(float[1,8,8,8] x) => (y) { [first] a = Neg(x) b = Abs(a) [frail] y = Mul(b, b) }")

    def frail(values):  # as a kernel that has no room for such values
        return values if 1 < values.max() < 1000 else np.ones_like(values)

    tensors = tensors_of(subject, noise=half, first=garbage, frail=frail)
    result = compare_traces(subject, [random_inputs(subject)], tensors, Target())
    assert [one.node for one in result.culprits] == ["first"]
    assert "garbage" in result.notes[0]


def test_one_cause_is_told_once_with_its_count(capsys):
    body = " ".join(f"[turn{at}] t{at + 1} = Neg(t{at})" for at in range(12))
    subject = graph(f"(float[1,4,8,8] t0) => (t12) {{ {body} }}")
    faults = {f"turn{at}": lambda values: np.roll(values, 1, -1) for at in range(12)}
    result = compare_traces(subject, [random_inputs(subject)], tensors_of(subject, **faults), Target())
    assert [one.same_as for one in result.culprits] == [None, *["turn0"] * 11]
    text = printed(result, capsys)
    assert (text.count("is shifted"), "Likewise 11 more" in text) == (1, True)


def test_fix_writes_no_reproducer_that_needs_the_users_values(tmp_path):
    subject = graph("(float[1,4,8,8] x) => (y) { [turn] y = Neg(x) }")
    feeds = random_inputs(subject)
    feeds["x"][0, 0, 0, 0] = 1.25

    class Picky(StandIn):
        def _call(self, graph, given, scratch, dump_layers):
            outcome = super()._call(graph, given, scratch, dump_layers)
            for values in outcome.outputs.values():
                values *= values.flat[0] != -1.25
            return outcome

    options = FixOptions(max_calls=10, reproducers=tmp_path / "faults")
    _, result = heal(subject, Target(), options, [feeds], Picky(noise=half))
    assert [(fault.reproducer, fault.reproducer_has_your_values) for fault in result.faults] == [(None, True)]
    assert not list(tmp_path.iterdir())
