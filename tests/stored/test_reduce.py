"""What `reduce` of release 0.2.0 wrote still serves. It ran in the working directory /, on softsign.onnx:

reproducer                 --check CHECK -t tda4vm
reduce-state-check.json    --check CHECK --no-shrink, interrupted in its fourth call
reduce-state-runner.json   --runner RUNNER --fault crash --no-shrink, interrupted in its fifth call

The commands' text is part of a run's identity. $BEFORE sent the interruption then, and counts the calls now.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from npufit.reduction.tester import STATE_FILE
from tests.reduce.helpers import script
from tests.support import run_cli

STORED = Path(__file__).parent / "0.2.0"
FAILS = """eval "$BEFORE"; if grep -q Softsign "$0"; then echo error: cannot map gate; exit 4; fi"""
CHECK = f"sh -c '{FAILS}' {{model}}"
RUNNER = f"""sh -c '{FAILS}; cp "$OUTPUTS" "$1"' {{model}} {{outputs}}"""


@pytest.mark.parametrize(
    ("way", "options", "saved"), [("check", [CHECK], 3), ("runner", [RUNNER, "--fault", "crash"], 4)]
)
def test_an_interrupted_run_resumes_with_all_its_answers(tmp_path, monkeypatch, way, options, saved):
    monkeypatch.chdir("/")
    monkeypatch.setenv("BEFORE", f"echo >> '{tmp_path}/calls'")
    monkeypatch.setenv("OUTPUTS", str(tmp_path / "any.npz"))
    np.savez(tmp_path / "any.npz", np.zeros(1))
    shutil.copy(STORED / f"reduce-state-{way}.json", tmp_path / STATE_FILE)
    run = run_cli("reduce", STORED / "softsign.onnx", f"--{way}", *options, "--no-shrink", "-o", tmp_path, "--json")
    result = json.loads(run.stdout)
    assert f"Resuming after {saved} answered calls" in run.stderr
    assert (result["operators"], result["message"]) == (
        [{"name": "gate", "op": "Softsign"}],
        "error: cannot map gate (exit status 4)",
    )
    assert len((tmp_path / "calls").read_text().splitlines()) == result["calls"] - saved


def test_a_reproducer_still_shows_its_fault_and_is_replaced_as_our_own(tmp_path):
    folder = shutil.copytree(STORED / "reproducer", tmp_path / "out")
    assert script(folder, CHECK).returncode == 1
    result = json.loads(run_cli("reduce", STORED / "softsign.onnx", "--check", CHECK, "-o", folder, "--json").stdout)
    assert sorted(path.name for path in folder.iterdir()) == sorted(result["files"])
    assert "inputs.bin" not in result["files"]
