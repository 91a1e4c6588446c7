"""Both ways into TIDL, against stand-ins."""

import json
import sys

import numpy as np
import onnx
import pytest

from npufit.errors import InputError, ToolchainError
from npufit.graph import load
from npufit.numerics.reference import run
from npufit.numerics.samples import random_inputs
from npufit.targets.target import resolve
from npufit.toolchains.selection import open_toolchain
from tests.support import SHARED, graph, model, needs_shared, run_cli
from tests.toolchains import synthetic
from tests.toolchains.standins import HERE, Replay, install


@pytest.fixture
def replay(tmp_path, monkeypatch):
    replay = Replay(tmp_path, monkeypatch)
    for name in ("tidl_model_import.out", "PC_dsp_test_dl_algo.out"):
        install(tmp_path / "tools" / name)
    monkeypatch.setenv("TIDL_TOOLS_PATH", str(tmp_path / "tools"))
    monkeypatch.setenv("NPUFIT_TIDL_PYTHON", sys.executable)
    return replay


@pytest.fixture
def providers(replay, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(HERE))
    replay.add("compile.log", synthetic.TIDL_10)
    for name, text in synthetic.TIDL_ARTIFACTS.items():
        replay.add(f"artifacts/{name}", text)
    return replay


def tidl(precision=None, **options):
    return open_toolchain(resolve("tda4vh", "10.1", precision=precision), options=options)


def test_it_compiles_runs_and_collects_traces(providers, tmp_path, monkeypatch):
    subject, shared = synthetic.gated(), tmp_path / "tmp"
    feeds, trace = random_inputs(subject), "tidl_trace_subgraph_0_0002_0001_0001_00001_00004_00006x00006_float.bin"
    expected = run(subject, feeds, ["a", "y"])
    providers.add(f"traces/{trace}", expected["a"].tobytes())
    providers.add("exit.crash", "")  # as 10.0 does, after it has written everything
    shared.mkdir()
    (shared / trace).write_text("the user's own")
    monkeypatch.setenv("TRACE_FOLDER", str(shared))
    toolchain = tidl("int16", **{"trace-folder": str(shared), "deny_list:layer_name": "gate"})
    outcome = toolchain(subject, feeds, dump_layers=True)

    assert (outcome.status, outcome.partitions, toolchain.version) == ("ok", 2, "10_01_04_00")
    assert (outcome.placement, outcome.reasons) == (
        {"first": "npu", "gate": "cpu", "last": "npu"},
        {"gate": "Not this one"},
    )
    np.testing.assert_array_equal(outcome.outputs["y"], expected["y"], strict=True)
    np.testing.assert_array_equal(outcome.layers["a"].ravel(), expected["a"].ravel())
    assert {path.name: path.read_text() for path in shared.iterdir()} == {trace: "the user's own"}
    compiled, inferred = providers.calls
    assert (compiled["soc"], compiled["tensor_bits"], compiled["deny_list:layer_name"]) == ("am69a", 16, "gate")
    assert inferred["stage"] == "infer"


def test_check_compiles_on_the_users_calibration_data(providers, tmp_path):
    onnx.save(model(synthetic.GATED), tmp_path / "model.onnx")
    np.savez(tmp_path / "frames.npz", x=np.ones((3, 4, 6, 6), "f"), g=np.ones((3, 4, 1, 1), "f"))
    calibration = f"calibration={tmp_path / 'frames.npz'}"
    ran = run_cli("check", tmp_path / "model.onnx", "-t", "tda4vh", "--run", "--tool-option", calibration, "--json")
    assert (ran.exit_code, [node["confirmed"] for node in json.loads(ran.stdout)["nodes"]]) == (
        1,
        ["npu", "cpu", "npu"],
    )
    assert [call["advanced_options:calibration_frames"] for call in providers.calls] == [3]


@pytest.mark.parametrize(
    ("file", "text"), [("compile.crash", ""), ("infer.log", "VX_ZONE_ERROR: Verify OpenVX graph failed")]
)
def test_a_crash_is_a_result(providers, file, text):
    providers.add(file, text)
    outcome = tidl()(synthetic.gated(), random_inputs(synthetic.gated()))
    assert (outcome.status, outcome.outputs, outcome.placement["gate"]) == ("crash", {}, "cpu")


def test_missing_tools_say_how_to_set_them_up(replay, tmp_path, monkeypatch):
    with pytest.raises(ToolchainError, match="no working TIDLCompilationProvider"):
        tidl()(synthetic.gated(), None)
    monkeypatch.delenv("TIDL_TOOLS_PATH")
    onnx.save(model(synthetic.GATED), tmp_path / "model.onnx")
    ran = run_cli("check", tmp_path / "model.onnx", "-t", "tda4vm", "--run")
    assert (ran.exit_code, "TIDL_TOOLS_PATH" in ran.stderr) == (3, True)


def config(path):
    return dict(line.split(" = ") for line in path.read_text().splitlines())


def test_native_feeds_many_raw_inputs_in_one_file(replay):
    subject = graph("(float[1,2,3,4] a, uint8[2,5] b) => (y, z) { y = Relu(a) z = Cast<to=1>(b) }")
    feeds = random_inputs(subject)
    expected = run(subject, feeds)
    replay.add("tidl_model_import/tidl_net.bin", "")
    replay.add("tidl_model_import/tidl_net.bin.layer_info.txt", "0 0 a \n1 1 y \n")
    replay.add("PC_dsp_test_dl_algo/outputs.bin", expected["y"].tobytes() + expected["z"].tobytes())
    replay.add("PC_dsp_test_dl_algo/traces/layer_0001_00001_00002_00004x00003_float.bin", expected["y"].tobytes())
    outcome = tidl("float32", flow="native")(subject, feeds, dump_layers=True)

    seen = replay.folder / "seen-PC_dsp_test_dl_algo"
    settings = config(seen / "import.txt")
    assert [settings[key] for key in ("inWidth", "inHeight", "inNumChannels")] == ["4 5", "3 2", "2 1"]
    assert [settings[key] for key in ("rawDataInElementType", "numParamBits", "inFileFormat")] == ["6 0", "32", "1"]
    assert (seen / "inputs.bin").read_bytes() == feeds["a"].tobytes() + feeds["b"].tobytes()
    assert replay.calls[1]["arguments"] == ["s:infer.txt"]
    np.testing.assert_array_equal(outcome.outputs["z"], expected["z"], strict=True)
    np.testing.assert_array_equal(outcome.layers["y"], expected["y"])


def test_native_has_no_fallback(replay):
    line = "[TIDL Import] ERROR: Layer type not supported by TIDL --- layer type - Mul,  Node name - gate -- [a.cpp, 1]"
    replay.add("tidl_model_import.log", line)
    outcome = tidl(flow="native")(synthetic.gated(), None)
    assert (outcome.status, list(outcome.reasons)) == ("refused", ["gate"])


def test_native_keeps_odd_names_out_of_its_configuration(replay):
    subject = load(model('(float[1,4] "a b") => (float[1,4] y) { y = Relu("a b") }'))
    with pytest.raises(InputError, match="cannot hold the name"):
        tidl(flow="native")(subject, None)


@needs_shared
def test_native_on_the_logs_of_a_real_run(replay):
    logs, subject = SHARED / "samples/tidl/logs", synthetic.gated()
    replay.add("tidl_model_import.log", logs / "import-9.0-resnet18-onnx.txt")
    replay.add("PC_dsp_test_dl_algo.log", logs / "infer-9.0-resnet18-onnx.txt")
    replay.add("tidl_model_import/tidl_net.bin", "")
    replay.add("PC_dsp_test_dl_algo/outputs.bin", bytes(4 * 144))
    outcome = tidl(flow="native")(subject, random_inputs(subject))
    assert (outcome.status, outcome.partitions, outcome.outputs["y"].shape) == ("ok", 1, (1, 4, 6, 6))
