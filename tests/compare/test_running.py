import importlib.util
import json
import shlex
import sys

import numpy as np
import pytest

import npufit
from npufit.api.comparing import compare_run
from npufit.device import exposure, windows
from npufit.device.locate import run_exposed
from npufit.device.session import Session
from npufit.errors import InputError
from npufit.graph import save
from npufit.numerics.data.arrays import LazyArrays
from npufit.numerics.samples import random_inputs
from npufit.rules.target import Target
from npufit.toolchain.interface import Outcome
from tests.simulation.device import StandIn
from tests.simulation.faults import at_nodes
from tests.simulation.networks import net
from tests.simulation.number_formats import eight_bit, exact, half, hiss
from tests.support import SHARED, graph, model, needs_shared, run_cli

NOISES = [exact, half, eight_bit, hiss]


def shift(values):
    return np.roll(values, 1, -1)


def compared(device, **options):
    result = compare_run(net(), [random_inputs(net())], Session(device, **options), Target())
    assert result.toolchain_calls == device.calls
    return result


@pytest.mark.parametrize("noise", NOISES)
def test_a_healthy_device_and_a_plain_fault_take_two_calls(noise):
    healthy, faulty = compared(StandIn(noise=noise)), compared(StandIn(*at_nodes({"swish": shift}), noise=noise))
    assert (healthy.verdict, healthy.toolchain_calls) == ("match", 2)
    assert ([culprit.nodes for culprit in faulty.culprits], faulty.toolchain_calls) == ([["swish"]], 2)


def test_exposed_tensors_are_read_only_as_they_are_judged():
    class Lazy(StandIn):
        def _call(self, *arguments):
            return Outcome("ok", outputs=LazyArrays({"y": lambda: pytest.fail("it was read at once")}))

    assert "y" in next(run_exposed(Session(Lazy()), net(), ["a"], [random_inputs(net())], "exposed"))


@pytest.mark.parametrize("noise", NOISES)
def test_a_device_that_crashes_on_exposed_tensors_is_bisected(noise):
    assert compared(StandIn(noise=noise, most_outputs=1)).verdict == "match"
    result = compared(StandIn(*at_nodes({"swish": shift}), noise=noise, most_outputs=1))
    assert [culprit.nodes for culprit in result.culprits] == [["swish"]]
    assert result.toolchain_calls <= 9


@pytest.mark.parametrize("most_outputs", [None, 1])
@pytest.mark.parametrize("group", [["gate", "swish"], ["stem", "norm", "relu"], ["pool", "head"]])
def test_a_fault_that_exposure_hides_is_laid_on_its_fused_group(group, most_outputs):
    result = compared(StandIn(*at_nodes({group[-1]: shift}, fused=group), noise=half, most_outputs=most_outputs))
    assert [culprit.nodes for culprit in result.culprits] == [group]
    assert result.toolchain_calls <= (12 if most_outputs else 3)


def test_the_budget_holds_and_the_culprit_then_covers_the_fault():
    result = compared(StandIn(*at_nodes({"swish": shift}), noise=half, most_outputs=1), limit=3)
    assert result.toolchain_calls == 3
    assert "swish" in result.culprits[0].nodes
    assert not result.culprits[0].located


def test_a_run_of_the_same_kind_is_a_culprit_only_if_it_is_wrong_itself():
    pairs = " ".join(f"[neg{at}] n{at} = Neg(t{at}) [sin{at}] t{at + 1} = Sin(n{at})" for at in range(3))
    subject = graph(f"(float[1,4,8,8] t0) => (t3) {{ {pairs} }}")
    faults = [fault for at in (0, 2) for fault in at_nodes({f"sin{at}": shift}, [f"neg{at}", f"sin{at}"])]
    result = compare_run(subject, [random_inputs(subject)], Session(StandIn(*faults, noise=half)), Target())
    assert ([one.nodes for one in result.culprits], result.toolchain_calls) == ([["neg0", "sin0"], ["neg2", "sin2"]], 3)


def test_a_fused_group_loses_the_side_branch_that_it_does_not_need():
    subject = graph(
        "(float[1,4,8,8] x) => (y) { [side] a = Abs(x) [neg] b = Neg(x) [sin] c = Sin(b) [join] y = Add(a, c) }"
    )
    device = StandIn(*at_nodes({"join": shift}, ["neg", "sin", "join"]), noise=half)
    result = compare_run(subject, [random_inputs(subject)], Session(device), Target())
    assert [one.nodes for one in result.culprits] == [["neg", "sin", "join"]]


def test_a_large_model_is_searched_with_fewer_tensors_exposed_before_its_windows(monkeypatch):
    monkeypatch.setattr(windows, "MAX_ELEMENTS", 1000)
    lines = []
    result = compared(StandIn(*at_nodes({"swish": shift}, ["gate", "swish"]), noise=half), tell=lines.append)
    assert ([one.nodes for one in result.culprits], result.toolchain_calls) == ([["gate", "swish"]], 4)
    assert "fewer tensors" in lines[2]


def test_a_large_tensor_is_kept_with_its_activation_unless_they_go_wrong(monkeypatch):
    monkeypatch.setattr(exposure, "LARGE", 1000)
    healthy, faulty = compared(StandIn(noise=half)), compared(StandIn(*at_nodes({"relu": shift}), noise=half))
    assert (healthy.layers[0].nodes, healthy.toolchain_calls) == (["stem", "norm", "relu"], 2)
    assert ([culprit.nodes for culprit in faulty.culprits], faulty.toolchain_calls) == ([["relu"]], 3)


def test_exposure_keeps_to_its_budget_and_still_finds_the_layer(monkeypatch):
    monkeypatch.setattr(exposure, "MOST_EXPOSED", 8000)
    assert 5000 < sum(net().type(name).size for name in exposure.all_layers(net())) <= 8000
    assert [culprit.nodes for culprit in compared(StandIn(*at_nodes({"gate": shift}), noise=half)).culprits] == [
        ["gate"]
    ]


def test_a_runner_that_feeds_bgr_is_a_mistake_in_the_set_up():
    result = compared(StandIn(noise=eight_bit, prepare=lambda x: x[:, ::-1].copy()))
    assert (result.verdict, result.culprits, [mistake.code for mistake in result.harness]) == ("mismatch", [], ["bgr"])


def test_a_runner_that_answers_by_position_in_fp16(tmp_path):
    save(net(), tmp_path / "net.onnx")
    (tmp_path / "device.py").write_text(
        "import sys, numpy as np, onnxruntime\n"
        "results = onnxruntime.InferenceSession(sys.argv[1]).run(None, dict(np.load(sys.argv[2])))\n"
        "np.savez(sys.argv[3], *[array.astype('float16') for array in results])\n"
    )
    runner = shlex.join([sys.executable, str(tmp_path / "device.py")]) + " {model} {inputs} {outputs}"
    done = run_cli("compare", tmp_path / "net.onnx", "--runner", runner, "--json")
    report = json.loads(done.stdout)
    assert (done.exit_code, report["verdict"], report["culprits"], len(report["layers"])) == (0, "match", [], 9)
    crashed = run_cli("compare", tmp_path / "net.onnx", "--runner", "false {model} {outputs}")
    assert crashed.exit_code == 1
    assert "npufit reduce" in " ".join(crashed.stdout.split())


@needs_shared
@pytest.mark.skipif(not importlib.util.find_spec("onnxruntime_qnn"), reason="needs Qualcomm's emulator")
@pytest.mark.parametrize(
    ("name", "words"), [("ceil_pool", "border"), ("gelu_like", "Gelu"), ("nearest_down", "nearest_mode")]
)
def test_the_faults_of_qualcomms_emulator(name, words, tmp_path):
    done = run_cli(
        "compare", SHARED / f"cases/qnn-faults/{name}.onnx", "--run", "-t", "sm8650", "--json", "-o", tmp_path
    )
    (culprit,) = json.loads(done.stdout)["culprits"]
    assert (done.exit_code, culprit["node"]) == (1, "culprit")
    assert words in culprit["diagnosis"]
    assert culprit["known_defects"]


def test_a_model_of_which_nothing_can_be_judged_is_no_match():
    noise = model("(float[4,8] x) => (float[4,8] y) { y = RandomNormalLike(x) }")
    zeros = "import sys, numpy; numpy.savez(sys.argv[2], y=numpy.zeros((4, 8), 'f'))"
    with pytest.raises(InputError, match="random numbers"):
        npufit.compare(noise, runner=shlex.join([sys.executable, "-c", zeros]) + " {model} {outputs}")
