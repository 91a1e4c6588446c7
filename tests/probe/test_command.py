import json

import numpy as np
import onnx
import pytest

import npufit
from npufit.graph import load, to_proto
from npufit.numerics.data.arrays import read_npz
from npufit.probing import rounds
from npufit.probing.suite import CaseSelection, Suite
from npufit.rules.schema import Scheme
from tests.simulation.device import RUNNER, StandIn
from tests.simulation.faults import Planted
from tests.support import model, run_cli


def test_every_family_builds_valid_models():
    suite = Suite(CaseSelection(is_quick=True, forms=["int8", "float"]), Scheme())
    for family in suite.families:
        cases = suite.drawn(family, 1)
        assert cases, family.name
        onnx.checker.check_model(to_proto(cases[0].graph), full_check=True)


def test_a_runner_without_a_target_gives_a_profile_that_check_and_fix_obey(tmp_path, monkeypatch):
    monkeypatch.setattr(rounds, "_TESTING_ROUNDS", 0)  # each call starts a Python
    profile, path, fixed = tmp_path / "p.toml", tmp_path / "m.onnx", tmp_path / "fixed.onnx"
    done = run_cli("probe", "--runner", RUNNER, "--op", "leakyrelu,Abs", "--quick", "--form", "float", "-o", profile)
    assert done.exit_code == 0
    assert "WRONG-RESULT  LeakyRelu" in done.stdout and "FALLBACK  Abs" in done.stdout
    onnx.save(model("(float[1,9,31,31] x) => (float[1,9,31,31] y) { y = LeakyRelu<alpha=0.3>(x) }"), path)
    assert run_cli("check", path, "--profile", profile).exit_code == 1
    assert run_cli("fix", path, "--profile", profile, "-o", fixed).exit_code == 0
    assert "LeakyRelu" not in {node.op for node in load(fixed).nodes}


def test_an_exported_suite_is_split_until_the_failure_is_found(tmp_path):
    folder, profile = tmp_path / "suite", tmp_path / "p.toml"
    device = StandIn(Planted("Cos", "crash"), Planted("Abs", "zeros"), noise="float16")
    exported = run_cli("probe", "--export", folder, "--op", "Abs,Cos,Tanh", "--quick", "--json")
    pending = json.loads(exported.stdout)["pending"]
    assert run_cli("probe", "--import", folder, "-o", profile).exit_code == 2
    while pending:
        for place in (folder / name for name in pending):
            outcome = device(load(place / "model.onnx"), read_npz(place / "inputs.npz"))
            if outcome.status == "ok":
                np.savez(place / "outputs.npz", *outcome.outputs.values())
            else:
                (place / "failed.txt").write_text("Kernel panic\r\n", encoding="utf-16")
        result = json.loads(run_cli("probe", "--import", folder, "-o", profile, "--json").stdout)
        pending = result["pending"]
    rules = [one["rule"] for one in result["rules"]]
    assert [(rule["ops"], rule["kind"]) for rule in rules] == [(["Abs"], "wrong-result"), (["Cos"], "crash")]
    assert "Kernel panic" in profile.read_text()


def test_an_interrupted_export_leaves_nothing(tmp_path):
    def progress(task, done, total):
        if task == "Writing" and done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        npufit.probe(export=tmp_path / "suite", op="Abs", pack=2, progress=progress)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        ([], 2, "Say in one way"),
        (["--run"], 2, "Add -t"),
        (["--runner", RUNNER, "--op", "Convolve"], 2, "no 'Convolve'"),
        (["--runner", RUNNER, "-o", "notes.txt"], 2, "left alone"),
        (["--export", "."], 2, "not an empty folder"),
        (["--import", "."], 2, "--export wrote"),
        (["--runner", "no-such-program {model} {outputs}", "--op", "Abs"], 3, "Cannot start"),
    ],
)
def test_bad_input_gets_its_cause_and_nothing_is_written(tmp_path, monkeypatch, arguments, status, said):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("my notes")
    done = run_cli("probe", *arguments)
    assert (done.exit_code, said in done.stderr) == (status, True), done.stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["my notes"]
