import json
import shlex
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from npufit.graph import load
from tests.simulation.device import StandIn
from tests.simulation.faults import attribute_ignored, wrong_fusion
from tests.support import SHARED, model, needs_shared, run_cli

TEXT = """(float[1,4,{size},{size}] x) => (float[1,4,{size},{size}] y) {{
    [first] a = Conv<dilations=[2,2], pads=[2,2,2,2]>(x, w)  [act] b = Elu(a)
    [last] y = Conv<pads=[1,1,1,1]>(b, w) }}"""
RUNNER = """
import json, sys
import numpy as np, onnx
from onnx.reference import ReferenceEvaluator
model = onnx.load(sys.argv[1])
for node in model.graph.node:
    if node.op_type == "LeakyRelu":
        del node.attribute[:]
np.savez(sys.argv[3], *ReferenceEvaluator(model).run(None, dict(np.load(sys.argv[2]))))
json.dump({node.name: "npu" for node in model.graph.node}, open(sys.argv[4], "w"))
"""
RUN = ("--runner", "unused {model} {outputs}")


@pytest.fixture
def plant(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(model(TEXT.format(size=8), w=(4, 4, 3, 3)), "model.onnx")
    onnx.save(model(TEXT.format(size=14), w=(4, 4, 3, 3)), "larger.onnx")

    def plant(*planted):
        monkeypatch.setattr("npufit.toolchain.selection.open_toolchain", lambda *_: StandIn(*planted, noise="grid"))

    plant(attribute_ignored("Conv", "dilations"))
    return plant


def fix(*arguments):
    finished = run_cli("fix", *arguments, "--json")
    return finished.exit_code, json.loads(finished.stdout)


def test_a_real_command_with_no_target(plant, monkeypatch, tmp_path):
    monkeypatch.undo()
    script, source = tmp_path / "runner.py", tmp_path / "leaky.onnx"
    script.write_text(RUNNER)
    onnx.save(model("(float[1,4,8,8] x) => (float[1,4,8,8] y) { y = LeakyRelu<alpha=0.5>(x) }"), source)
    command = shlex.join([sys.executable, str(script), "{model}", "{inputs}", "{outputs}", "{placement}"])
    status, result = fix(source, "--runner", command, "-o", tmp_path / "out.onnx")
    assert (status, result["confirmed"], result["platform"], result["unconfirmed"]) == (0, True, "runner", [])
    assert (result["before"]["right"], result["after"]["whole"]) == (False, True)
    assert [node.op for node in load(tmp_path / "out.onnx").nodes] == ["PRelu"]


def test_the_text_names_the_fault_its_cure_and_what_stays_open(plant):
    text = run_cli("fix", "model.onnx", *RUN, "-o", "out.onnx").stdout
    assert "Cured: wrong result in Conv" in text and "Not confirmed: Where nodes run" in text
    finished = run_cli("fix", "model.onnx", *RUN, "-o", "out.onnx", "--keep", "first")
    assert finished.exit_code == 1 and "Remains: wrong result in Conv" in finished.stdout


def test_the_reproducer_has_synthetic_values_and_replaces_nothing(plant):
    (fault,) = fix("model.onnx", *RUN, "-o", "out.onnx")[1]["faults"]
    folder = Path(fault["reproducer"])
    assert folder.parent == Path("out.faults") and not fault["reproducer_has_your_values"]
    small = load(folder / "model.onnx")
    assert [node.name for node in small.nodes] == ["first"]
    assert not np.isin(small.value("w"), load("model.onnx").value("w")).any()
    (folder / "report.md").write_text("my notes")
    (again,) = fix("model.onnx", *RUN, "-o", "out.onnx")[1]["faults"]
    assert again["reproducer"] != str(folder) and (folder / "report.md").read_text() == "my notes"


@pytest.mark.parametrize(
    ("planted", "flagged"),
    [(attribute_ignored("Conv", "dilations"), ["first"]), (wrong_fusion("Conv", "Elu"), ["first", "act"])],
)
def test_what_is_learned_serves_plain_check_and_fix_at_another_size(plant, planted, flagged):
    plant(planted)
    assert fix("model.onnx", *RUN, "-o", "out.onnx", "--learn", "board.toml")[1]["learned"]
    status, result = fix("larger.onnx", "--profile", "board.toml", "-o", "next.onnx")
    assert status == 0 and [node["name"] for node in result["before"]["nodes"] if node["findings"]] == flagged
    assert run_cli("check", "larger.onnx", *RUN).exit_code == 1
    assert run_cli("check", "next.onnx", *RUN).exit_code == 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("-t", "sm8650", "--learn", "board.toml"), "Add --run"),
        ((*RUN, "--learn", "model.onnx"), "also an input"),
        ((*RUN, "--learn", "larger.onnx"), "no profile"),
        ((*RUN, "--learn", "out.onnx"), "a path each"),
        ((*RUN, "--reproducers", "larger.onnx/here"), "is a file"),
    ],
)
def test_bad_paths_are_refused_before_any_call(plant, arguments, cause):
    finished = run_cli("fix", "model.onnx", "-o", "out.onnx", *arguments)
    assert finished.exit_code == 2 and cause in finished.stderr and "Call 1" not in finished.stderr
    assert not Path("out.onnx").exists()


@needs_shared
def test_a_real_fault_of_the_htp_with_its_rule_switched_off(tmp_path):
    pytest.importorskip("onnxruntime_qnn")
    profile = tmp_path / "off.toml"
    profile.write_text('disable = ["qnn-defect-*"]\n')
    source = SHARED / "cases/qnn-faults/nearest_down.onnx"
    status, result = fix(source, "-t", "sm8650", "--profile", profile, "--run", "-o", tmp_path / "out.onnx")
    assert (status, result["confirmed"], result["before"]["right"]) == (0, True, False)
