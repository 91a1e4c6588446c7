"""The repro.py of a bundle."""

import json
import sys

import numpy as np
import pytest

from npufit.numerics.samples import random_inputs
from npufit.reduction.bundle import write_bundle
from npufit.rules.target import Target, resolve
from npufit.toolchain.interface import Outcome
from tests.reduce.helpers import Device, script
from tests.support import graph
from tests.toolchains.standins import Replay

PLAIN = graph("(float[4] x) => (float[4] y) { y = Neg(x) }")
QUANTIZED = graph("(float[4] x) => (float[4] y) { q = QuantizeLinear(x, s) y = DequantizeLinear(q, s) }", s=0.5)


def bundle(folder, small, kind="crash", target=None, feeds=None):
    outcome = Outcome("crash") if kind == "crash" else Outcome("ok", outputs={"y": np.zeros(4, np.float32)})
    write_bundle(folder, small, feeds or random_inputs(small), kind, outcome, Device(None), target or Target())
    return folder


@pytest.mark.parametrize("small", [PLAIN, QUANTIZED], ids=["float", "QDQ"])
def test_it_compiles_and_runs_with_tis_runtime(tmp_path, monkeypatch, small):
    folder = bundle(tmp_path / "out", small, target=resolve("tda4vm"))
    replay = Replay(tmp_path, monkeypatch).install_tidl()
    finished = script(folder)
    assert (finished.returncode, finished.stderr) == (0, "")
    calls = replay.calls
    assert [call["stage"] for call in calls] == ["compile", "infer"]
    assert ("advanced_options:prequantized_model" in calls[0]) is (small is QUANTIZED)
    assert ("preQuantizedModel = 1" in (folder / "report.md").read_text()) is (small is QUANTIZED)


def test_windows_paths_and_spaces_survive(tmp_path):
    folder = bundle(tmp_path / "a folder", PLAIN)
    (tmp_path / "echo.py").write_text("import json, sys; print(json.dumps(sys.argv[1:]))")
    start, paths = [sys.executable, str(tmp_path / "echo.py")], [r"C:\ST\new.json", r"C:\Program Files\ST", r"\\host\x"]
    typed = f'{" ".join(start)} {paths[0]} "{paths[1]}" {paths[2]} {{model}}'
    for arguments in ([typed], [*start, *paths, "{model}"]):
        assert json.loads(script(folder, *arguments).stdout.splitlines()[-2:][0]) == [
            *paths,
            str(folder / "model.onnx"),
        ]


def test_outputs_that_cannot_be_compared_are_no_pass(tmp_path):
    logarithm = graph("(float[4] x) => (float[4] y) { y = Log(x) }")
    bundle(tmp_path, logarithm, "wrong-result", feeds={"x": -np.ones(4, np.float32)})
    finished = script(tmp_path, "--outputs", tmp_path / "actual.npz")
    assert (finished.returncode, "could be compared" in finished.stderr) == (2, True)
