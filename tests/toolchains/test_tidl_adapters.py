"""Both ways into TIDL, against stand-ins."""

import json
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

from npufit.errors import InputError, ToolchainError
from npufit.graph import load
from npufit.numerics.reference import run
from npufit.numerics.samples import random_inputs
from npufit.reduction.bundle import setup_of
from npufit.rules.schema import Profile
from npufit.rules.target import resolve
from npufit.toolchain.selection import open_toolchain
from tests.support import SHARED, graph, model, needs_shared, run_cli
from tests.toolchains import synthetic
from tests.toolchains.standins import HERE, Replay, install


@pytest.fixture
def replay(tmp_path, monkeypatch):
    return Replay(tmp_path, monkeypatch).install_tidl()


def tidl(precision=None, **options):
    return open_toolchain(resolve("tda4vh", "10.1", precision=precision), options=options)


def samples_of(subject, count=3):
    return [{name: (array * (at + 1)) for name, array in random_inputs(subject).items()} for at in range(count)]


def test_it_compiles_once_then_runs_and_traces_each_sample(replay, tmp_path, monkeypatch):
    subject, shared = synthetic.gated(), tmp_path / "tmp"
    samples, trace = samples_of(subject), "tidl_trace_subgraph_0_0002_0001_0001_00001_00004_00006x00006_float.bin"
    replay.add("exit.crash", "")  # as 10.0 does, after it has written everything
    shared.mkdir()
    (shared / trace).write_text("the user's own")
    monkeypatch.setenv("TRACE_FOLDER", str(shared))
    toolchain = tidl("int16", **{"trace-folder": str(shared), "deny_list:layer_name": "gate"})
    outcomes = list(toolchain.run_samples(subject, samples, dump_layers=True))

    assert (toolchain.calls, toolchain.version) == (1, "10_01_04_00")
    for feeds, outcome in zip(samples, outcomes, strict=True):
        expected = run(subject, feeds, ["a", "y"])
        assert (outcome.status, outcome.partitions, outcome.reasons) == ("ok", 2, {"gate": "Not this one"})
        assert outcome.placement == {"first": "npu", "gate": "cpu", "last": "npu"}
        np.testing.assert_array_equal(outcome.outputs["y"], expected["y"], strict=True)
        np.testing.assert_array_equal(outcome.layers["a"].ravel(), expected["a"].ravel())
    assert {path.name: path.read_text() for path in shared.iterdir()} == {trace: "the user's own"}
    compiled = replay.calls[0]
    assert (compiled["soc"], compiled["tensor_bits"], compiled["deny_list:layer_name"]) == ("am69a", "16", "gate")
    assert compiled["advanced_options:calibration_frames"] == "3"
    assert [call["stage"] for call in replay.calls] == ["compile", "infer", "infer", "infer"]
    assert {call["level"] for call in replay.calls} == {"ORT_ENABLE_ALL"}


def test_the_profile_that_predicts_without_the_optimiser_also_builds_without_it(replay):
    target = resolve("tda4vh", "10.1", profiles=[Profile(disable=["tidl-optimizer-*"])])
    toolchain, subject = open_toolchain(target), synthetic.gated()
    assert toolchain(subject, random_inputs(subject)).status == "ok"
    assert [call["level"] for call in replay.calls] == ["ORT_DISABLE_ALL"] * 2
    assert setup_of(toolchain, target, {}).options == {"optimization": "none"}


def test_check_compiles_on_the_users_calibration_data(replay, tmp_path):
    onnx.save(model(synthetic.GATED), tmp_path / "model.onnx")
    np.savez(tmp_path / "frames.npz", x=np.ones((3, 4, 6, 6), "f"), g=np.ones((3, 4, 1, 1), "f"))
    calibration = f"calibration={tmp_path / 'frames.npz'}"
    ran = run_cli("check", tmp_path / "model.onnx", "-t", "tda4vh", "--run", "--tool-option", calibration, "--json")
    confirmed = [node["confirmed"] for node in json.loads(ran.stdout)["nodes"]]
    assert (ran.exit_code, confirmed) == (1, ["npu", "cpu", "npu"])
    assert [call["advanced_options:calibration_frames"] for call in replay.calls] == ["3"]


@pytest.mark.parametrize(
    ("file", "text", "statuses"),
    [
        ("compile.crash", "", ["crash"]),
        ("infer.log", "VX_ZONE_ERROR: Verify OpenVX graph failed", ["crash"]),
        ("infer.crash", "3", ["ok", "crash"]),  # from the third process on
    ],
)
def test_a_crash_is_the_last_result_and_keeps_the_log(replay, file, text, statuses):
    replay.add(file, text)
    outcomes = list(tidl().run_samples(synthetic.gated(), samples_of(synthetic.gated())))
    assert [outcome.status for outcome in outcomes] == statuses
    assert (outcomes[-1].outputs, outcomes[-1].placement["gate"]) == ({}, "cpu")
    assert "TIDL Tools Version" in outcomes[-1].log


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        ("artifacts/allowedNode.txt", "did not write allowedNode.txt"),
        ("artifacts/subgraph_1_tidl_net.bin", "did not write 1 of its 2 networks"),
        ("tools/tidl_model_import_onnx.so", "did not start: .*cannot open shared object"),
    ],
)
def test_the_cpus_results_never_pass_for_tidls(replay, file, cause):
    (replay.folder / file).unlink()
    with pytest.raises(ToolchainError, match=cause):
        tidl()(synthetic.gated(), random_inputs(synthetic.gated()))


def test_an_option_that_tidl_rejects_is_named(replay):
    with pytest.raises(ToolchainError, match="did not start: tensor_bits is not known"):
        tidl(tensor_bits="12")(synthetic.gated(), None)


def test_traces_that_went_elsewhere_are_an_error(replay, tmp_path):
    toolchain = tidl(**{"trace-folder": str(tmp_path)})
    with pytest.raises(ToolchainError, match="no layer trace"):
        toolchain(synthetic.gated(), random_inputs(synthetic.gated()), dump_layers=True)


def test_missing_tools_say_how_to_set_them_up(replay, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH")
    with pytest.raises(ToolchainError, match="no working TIDLCompilationProvider"):
        tidl()(synthetic.gated(), None)
    monkeypatch.delenv("TIDL_TOOLS_PATH")
    onnx.save(model(synthetic.GATED), tmp_path / "model.onnx")
    ran = run_cli("check", tmp_path / "model.onnx", "-t", "tda4vm", "--run")
    assert (ran.exit_code, "TIDL_TOOLS_PATH" in ran.stderr) == (3, True)


def test_native_imports_once_and_feeds_many_raw_inputs(replay):
    subject = graph("(float[1,2,3,4] a, uint8[2,5] b) => (y, z) { y = Relu(a) z = Cast<to=1>(b) }")
    samples = samples_of(subject, 2)
    outcomes = tidl("float32", flow="native").run_samples(subject, samples, dump_layers=True)
    for feeds, outcome in zip(samples, outcomes, strict=True):
        expected = run(subject, feeds)
        np.testing.assert_array_equal(outcome.outputs["z"], expected["z"], strict=True)
        np.testing.assert_array_equal(outcome.layers["y"].ravel(), expected["y"].ravel())
    imported, _, _ = replay.calls
    settings = [
        " ".join(imported[key]) for key in ("inWidth", "inHeight", "inNumChannels", "numParamBits", "numFrames")
    ]
    assert settings == ["4 5", "3 2", "2 1", "32", "2"]


@pytest.mark.parametrize(
    "nodes", ["q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)", "w = DequantizeLinear(z, s) y = Add(x, w)"]
)
def test_native_declares_a_quantised_model(replay, nodes):
    subject = graph(f"(float[1,4] x) => (y) {{ {nodes} }}", s=np.float32(0.1), z=np.int8(3))
    assert tidl(flow="native")(subject, None).status == "ok"


def test_native_never_reads_the_outputs_of_the_sample_before(replay):
    replay.add("PC_dsp_test_dl_algo.quits", "3")
    outcomes = tidl(flow="native").run_samples(synthetic.gated(), samples_of(synthetic.gated()))
    assert next(outcomes).status == "ok"
    with pytest.raises(ToolchainError, match="output file"):
        next(outcomes)


def test_native_has_no_fallback(replay):
    line = "[TIDL Import] ERROR: Layer type not supported by TIDL --- layer type - Mul,  Node name - gate -- [a.cpp, 1]"
    replay.add("tidl_model_import.log", line)
    replay.add("tidl_model_import.quits", "")
    outcome = tidl(flow="native")(synthetic.gated(), None)
    assert (outcome.status, list(outcome.reasons)) == ("refused", ["gate"])


def test_native_keeps_odd_names_out_of_its_configuration(replay):
    subject = load(model('(float[1,4] "a b") => (float[1,4] y) { y = Relu("a b") }'))
    with pytest.raises(InputError, match="cannot hold the name"):
        tidl(flow="native")(subject, None)


@pytest.mark.parametrize("flow", ["onnxruntime", "native"])
def test_an_ascii_locale_with_other_names(replay, tmp_path, flow):
    onnx.save(model(synthetic.GATED.replace(" x", ' "\u00e9"').replace("(x)", '("\u00e9")')), tmp_path / "model.onnx")
    np.savez(tmp_path / "in.npz", **{"\u00e9": np.ones((1, 4, 6, 6), "f"), "g": np.ones((1, 4, 1, 1), "f")})
    (scratch := tmp_path / "\u9879\u76ee").mkdir()
    # The stand-in must reach the toolchain's Python, and not npufit's.
    python = install(tmp_path / "python", f'#!/bin/sh\nPYTHONPATH="{HERE}" exec "{sys.executable}" "$@"\n')
    env = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "TMPDIR": str(scratch)}
    env |= {"PYTHONPATH": os.pathsep.join(sys.path), "NPUFIT_TIDL_PYTHON": str(python)}
    arguments = ["check", "model.onnx", "-t", "tda4vh", "--run", "--inputs", "in.npz", f"--tool-option=flow={flow}"]
    ran = subprocess.run(
        [sys.executable, "-m", "npufit", *arguments, "--json"], cwd=tmp_path, env=os.environ | env, capture_output=True
    )
    assert [output["error"] for output in json.loads(ran.stdout)["outputs"]] == [0], ran.stderr


@needs_shared
def test_native_on_the_logs_of_a_real_run(replay):
    logs, subject = SHARED / "samples/tidl/logs", synthetic.gated()
    replay.add("tidl_model_import.log", logs / "import-9.0-resnet18-onnx.txt")
    replay.add("PC_dsp_test_dl_algo.log", logs / "infer-9.0-resnet18-onnx.txt")
    outcome = tidl(flow="native")(subject, random_inputs(subject))
    assert (outcome.status, outcome.partitions, outcome.outputs["y"].shape) == ("ok", 1, (1, 4, 6, 6))
