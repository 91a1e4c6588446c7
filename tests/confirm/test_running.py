"""check --runner, with runners that stand for a healthy, a faulty and a crashing device."""

import json
import shlex
import sys

import numpy as np
import onnx
import pytest

import npufit
from tests.simulation.device import StandIn
from tests.simulation.faults import Planted
from tests.support import model, run_cli
from tests.toolchains.synthetic import GATED

RUNNER = """
import json, sys
import numpy as np
inputs = np.load(sys.argv[2])
y = np.maximum(np.maximum(inputs["x"], 0) * inputs["g"], 0)
placement = None
{change}
np.savez(sys.argv[3], y=y)
if placement:
    json.dump(placement, open(sys.argv[4], "w"))
"""


@pytest.fixture
def check(tmp_path):
    def run(change, *options):
        onnx.save(model(GATED), tmp_path / "model.onnx")
        (tmp_path / "runner.py").write_text(RUNNER.format(change=change))
        command = shlex.join([sys.executable, str(tmp_path / "runner.py")]) + " {model} {inputs} {outputs} {placement}"
        ran = run_cli("check", tmp_path / "model.onnx", "--runner", command, *options)
        ran.json = json.loads(ran.stdout) if "--json" in options and ran.exit_code < 2 else None
        return ran

    return run


def test_with_no_target_nothing_is_assumed(check):
    ran = check("", "--json")
    assert (ran.exit_code, ran.json["whole"], ran.json["outputs"][0]["within_noise"]) == (0, None, True)
    assert {node["placement"] for node in ran.json["nodes"]} == {"unknown"}


def test_the_runners_placement_counts(check):
    ran = check('placement = {"first": "npu", "gate": "cpu", "y": "NPU"}', "--json")
    assert [node["placement"] for node in ran.json["nodes"]] == ["npu", "cpu", "npu"]
    assert (ran.exit_code, ran.json["partitions"]) == (1, 2)


def test_a_prediction_stands_where_the_runner_is_silent(check):
    ran = check("", "-t", "tda4vh", "--sdk", "9.2")
    assert ran.exit_code == 1
    assert "only predicted" in ran.stdout


def test_the_users_inputs_reach_the_runner(check, tmp_path):
    np.savez(tmp_path / "in.npz", x=np.full((1, 4, 6, 6), 3, "f"), g=np.ones((1, 4, 1, 1), "f"))
    assert check('assert (inputs["x"] == 3).all()', "--inputs", tmp_path / "in.npz").exit_code == 0


@pytest.mark.parametrize(
    ("change", "rule", "seen"),
    [
        ("y *= 0", "toolchain-wrong-output", "all zeros"),
        ("sys.exit('the driver failed')", "toolchain-crash", "the driver failed"),
        ("import time; time.sleep(60)", "toolchain-timeout", "no answer"),
    ],
)
def test_a_fault_is_a_finding(check, change, rule, seen):
    ran = check(change, "--json", "--timeout", 1 if "sleep" in change else 60)
    (finding,) = ran.json["findings"]
    assert (ran.exit_code, ran.json["right"], finding["rule"], finding["evidence"]) == (1, False, rule, "measured")
    assert seen in str(finding["seen"])


@pytest.mark.parametrize(("effect", "blamed", "calls"), [("zeros", ["gate"], 2), ("cpu", [], 1)])
def test_a_wrong_output_is_laid_on_its_layer_with_one_more_call(monkeypatch, effect, blamed, calls):
    device = StandIn(Planted("Mul", effect), noise="float16")
    monkeypatch.setattr("npufit.toolchain.selection.open_toolchain", lambda *_: device)
    result = npufit.check(model(GATED), run=True)
    assert ([node.name for node in result.nodes if node.findings], device.calls) == (blamed, calls)


def test_a_runner_that_writes_nothing_is_broken(check):
    ran = check("print('no route to the board'); sys.exit()")
    assert (ran.exit_code, "no route to the board" in ran.stderr) == (3, True)
