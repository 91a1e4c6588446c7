"""Files that release 0.2.0 wrote still serve. They were made in the working directory /, which is part of a run's
identity, with a runner that ignores the slope of LeakyRelu:

fix-state          fix leaky.onnx --runner RUNNER -o out.onnx, until the runner failed from its fourth call on
learned.toml       the same to its end, with --learn
fix-state-firmware fix as above with FIRMWARE, until the runner failed in its second call
probe-state.json   probe --runner RUNNER --op LeakyRelu --form float --quick --pack 3, failing from the third call on
probed.toml        the same to its end, without --pack
probe-suite        probe --export probe-suite --op LeakyRelu --quick

probe-state-all-forms.json   probe --runner RUNNER --op Gemm,LeakyRelu, interrupted in its second round
probe-state-noisy.json       the same with --op Abs,Exp,Neg,Sigmoid,Tanh and 8-bit noise, interrupted after one pack
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from npufit.graph import load
from npufit.numerics.data.arrays import read_npz
from npufit.probing import measuring
from npufit.probing.verdicts import classify
from npufit.rules.catalog import read_profile
from tests.simulation.device import StandIn
from tests.simulation.faults import attribute_ignored
from tests.simulation.number_formats import number_format
from tests.support import run_cli

STORED = Path(__file__).parent / "0.2.0"
RUN = ("--runner", "board {model} {inputs} {outputs}")
FIRMWARE = ("-t", "tda4vh", "--sdk", "9.2", "--firmware", "09_02_07_00")
PROBE = ("probe", *RUN, "--op", "LeakyRelu", "--form", "float", "--quick")


@pytest.fixture
def board(monkeypatch):
    device = StandIn(attribute_ignored("LeakyRelu", "alpha"))
    device.name = "runner"
    monkeypatch.setattr("npufit.toolchain.selection.open_toolchain", lambda *_: device)
    monkeypatch.chdir("/")
    return device


def result_of(*arguments):
    return json.loads(run_cli(*arguments, "--json").stdout)


def test_fix_resumes(board, tmp_path):
    state = shutil.copytree(STORED / "fix-state", tmp_path / ".out.onnx.npufit-state")
    result = result_of("fix", STORED / "leaky.onnx", *RUN, "-o", tmp_path / "out.onnx")
    assert result["confirmed"] and not state.exists()
    # The third saved call tried that release's alternatives, which need not be today's.
    assert result["resumed_calls"] >= 2 and board.calls == result["calls"] - result["resumed_calls"]


def test_fix_resumes_under_a_named_firmware(board, tmp_path):
    shutil.copytree(STORED / "fix-state-firmware", tmp_path / ".out.onnx.npufit-state")
    assert result_of("fix", STORED / "leaky.onnx", *RUN, *FIRMWARE, "-o", tmp_path / "out.onnx")["resumed_calls"] == 1


def test_probe_resumes(board, tmp_path):
    state = Path(shutil.copy(STORED / "probe-state.json", tmp_path / ".p.toml.probe-state.json"))
    finished = run_cli(*PROBE, "--pack", "3", "-o", tmp_path / "p.toml")
    assert "Resuming after 3 cases" in finished.stderr and not state.exists()
    assert [(rule.ops, rule.kind) for rule in read_profile(tmp_path / "p.toml").rule] == [
        (["LeakyRelu"], "wrong-result")
    ]


def test_a_probe_state_does_not_serve_other_cases(board, tmp_path):
    shutil.copy(STORED / "probe-state.json", tmp_path / ".p.toml.probe-state.json")
    finished = run_cli(*PROBE, "--form", "int8", "-o", tmp_path / "p.toml")
    assert finished.exit_code == 0 and "Starting afresh" in finished.stderr


def resumed(name, folder, *options):
    shutil.copy(STORED / name, folder / ".p.toml.probe-state.json")
    return run_cli("probe", *options, "-o", folder / "p.toml", "--json")


def test_a_probe_with_quantised_cases_keeps_those_that_are_still_the_same_model(board, tmp_path, monkeypatch):
    asked = set()
    monkeypatch.setattr(measuring, "classify", lambda case, *rest: asked.add(case.name) or classify(case, *rest))
    finished = resumed("probe-state-all-forms.json", tmp_path, *RUN, "--op", "Gemm,LeakyRelu")
    assert "14 of its 117 cases are quantised differently" in finished.stderr
    assert "Resuming after 103 cases" in finished.stderr
    stored = json.loads((STORED / "probe-state-all-forms.json").read_text())["measured"]
    again = {name for name in asked & stored.keys() if stored[name]["status"] == "right"}
    assert "Gemm: form=int8" in again and len(again) <= 14 and all("form=" in name for name in again)
    assert "LeakyRelu: form=int8" in stored.keys() - asked
    assert [one["rule"]["ops"] for one in json.loads(finished.stdout)["rules"]] == [["LeakyRelu"]]


@pytest.mark.parametrize("other", [("--runner", "other {model} {inputs} {outputs}"), (*RUN, "--label", "SDK 2")])
def test_a_probe_state_does_not_serve_another_board(board, tmp_path, other):
    assert "Starting afresh" in resumed("probe-state-all-forms.json", tmp_path, *other, "--op", "Gemm,LeakyRelu").stderr


def test_kept_cases_do_not_make_an_8_bit_device_pass_for_float16(board, tmp_path):
    board.numbers = number_format("gaussian")
    finished = resumed("probe-state-noisy.json", tmp_path, *RUN, "--op", "Abs,Exp,Neg,Sigmoid,Tanh")
    assert "Resuming after 58 cases" in finished.stderr and not json.loads(finished.stdout)["rules"]


def test_an_exported_suite_is_imported(board, tmp_path):
    suite = shutil.copytree(STORED / "probe-suite", tmp_path / "suite")
    outcome = board(load(suite / "0001/model.onnx"), read_npz(suite / "0001/inputs.npz"))
    np.savez(suite / "0001/outputs.npz", **outcome.outputs)
    result = result_of("probe", "--import", suite)
    assert len(result["cases"]) == 8 and any(case["quantized"] for case in result["cases"])
    assert {(*one["rule"]["ops"], one["rule"]["kind"]) for one in result["rules"]} == {("LeakyRelu", "wrong-result")}


@pytest.mark.parametrize("name", ["learned.toml", "probed.toml"])
def test_a_profile_steers_fix(tmp_path, name):
    result = result_of("fix", STORED / "leaky.onnx", "--profile", STORED / name, "-o", tmp_path / "out.onnx")
    assert [node["name"] for node in result["before"]["nodes"] if node["findings"]] == ["leaky"]
    assert "LeakyRelu" not in {node.op for node in load(tmp_path / "out.onnx").nodes}


def test_a_later_probe_knows_the_earlier_ones_rule_as_its_own(board, tmp_path):
    profile = Path(shutil.copy(STORED / "probed.toml", tmp_path))
    board.faults = ()
    assert run_cli(*PROBE, "-o", profile).exit_code == 0
    assert not read_profile(profile).rule
