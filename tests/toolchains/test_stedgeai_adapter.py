"""stedgeai, against a stand-in."""

import io
import json

import numpy as np
import pytest

from npufit.errors import InputError, ToolchainError
from npufit.numerics.samples import random_inputs
from npufit.rules.target import resolve
from npufit.toolchain.selection import open_toolchain
from tests.support import SHARED, graph, needs_shared, run_cli
from tests.toolchains import synthetic
from tests.toolchains.standins import Replay, install

SOFTMAX = """(float[1,32] x) => (y) {
    [softmax] p = Softmax(x)
    q = QuantizeLinear(p, s, z)
    y = DequantizeLinear(q, s, z)
}"""


@pytest.fixture
def replay(tmp_path, monkeypatch):
    replay = Replay(tmp_path, monkeypatch)
    install(tmp_path / "core/scripts/N6_scripts/n6_loader.py")
    replay.program = install(tmp_path / "core/Utilities/linux/stedgeai")
    replay.add("generate.log", synthetic.epoch_table([("SW", "Softmax")]))
    replay.add("generate/network.c", "")
    replay.add("generate/model.nb", "VPMN")
    return replay


def stedgeai(replay, target="stm32n6", **options):
    return open_toolchain(resolve(target), options={"stedgeai": str(replay.program), **options})


def softmax(scale=0.5):
    return graph(SOFTMAX, s=np.float32(scale), z=np.int8(-128))


def saved_outputs(codes):
    stream = io.BytesIO()
    np.savez(stream, c_outputs_1=codes)
    return stream.getvalue()


def test_without_a_board_it_only_analyses(replay, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    replay.add("analyze.log", synthetic.epoch_table([("SW", "Softmax")]))
    toolchain = stedgeai(replay, profile="n6-extram@mine.json")
    assert toolchain(softmax(), None).placement == {"softmax": "cpu"}
    assert replay.calls[0]["arguments"][-2:] == ["--st-neural-art", f"n6-extram@{tmp_path / 'mine.json'}"]
    assert (toolchain.version, toolchain.platform) == ("2.2.0-20266", "compiler")
    with pytest.raises(ToolchainError, match="only on a board"):
        toolchain(softmax(), random_inputs(softmax()))


def on_board(replay, count=1, target="stm32n6"):
    samples = [{"x": np.full((1, 32), at, np.float32)} for at in range(count)]
    return list(stedgeai(replay, target, board="serial:921600").run_samples(softmax(), samples))


def test_it_generates_loads_and_validates_all_samples_at_once(replay):
    codes = np.array([-126, -124, -122], np.int8).repeat(32).reshape(3, 1, 1, 32)
    replay.add("validate/network_val_io.npz", saved_outputs(codes))
    outcomes = on_board(replay, 3)
    assert [call["stage"] for call in replay.calls] == ["generate", "n6_loader", "validate"]
    sent = np.load(replay.folder / "seen-validate/inputs.npz")["m_inputs_1"]
    assert (sent.shape, sent[:, 0].tolist()) == ((3, 32), [0, 1, 2])
    for value, outcome in zip((1, 2, 3), outcomes, strict=True):
        np.testing.assert_array_equal(outcome.outputs["y"], np.full((1, 32), value, np.float32), strict=True)
        assert outcome.placement == {"softmax": "cpu"}


@pytest.mark.parametrize("shape", [(2, 32), (6, 32), (3, 16)])
def test_outputs_of_another_size_are_an_error(replay, shape):
    replay.add("validate/network_val_io.npz", saved_outputs(np.zeros(shape, np.int8)))
    with pytest.raises(ToolchainError, match="does not fit 3 samples"):
        on_board(replay, 3)


def test_a_board_that_ran_another_build_is_an_error(replay):
    replay.add("validate/network_val_io.npz", saved_outputs(np.zeros((1, 32), np.int8)))
    replay.add("validate.log", synthetic.timings([("", 1)]))
    with pytest.raises(ToolchainError, match="not those that were built"):
        on_board(replay)


@pytest.mark.parametrize(("target", "file"), [("stm32n6", "generate.log"), ("stm32mp25", "generate/model.nb")])
def test_a_build_that_leaves_nothing_is_an_error(replay, target, file):
    replay.add(file, "")
    with pytest.raises(ToolchainError, match="ended well but wrote no"):
        on_board(replay, target=target)


@pytest.mark.parametrize(
    ("file", "text"), [("n6_loader.status", "1"), ("n6_loader.log", "Start operation did not achieve successfully")]
)
def test_a_failed_load_stops_the_run(replay, file, text):
    replay.add(file, text)
    with pytest.raises(ToolchainError, match="previous model"):
        on_board(replay)
    assert [call["stage"] for call in replay.calls] == ["generate", "n6_loader"]


def test_a_load_may_succeed_on_its_second_attempt(replay):
    replay.add("n6_loader.log", "Start operation did not achieve successfully!\nStart operation achieved successfully")
    replay.add("validate/network_val_io.npz", saved_outputs(np.zeros((1, 32), np.int8)))
    assert [outcome.status for outcome in on_board(replay)] == ["ok"]


def test_the_mp2_needs_no_loader(replay):
    replay.add("generate.log", "Model successfully compiled to NBG: st_ai_output/model.nb")
    replay.add("validate/network_val_io.npz", saved_outputs(np.zeros((1, 32), np.float16)))
    outcome = stedgeai(replay, "stm32mp25", board="mpu:board:npu")(softmax(), random_inputs(softmax()))
    assert [call["stage"] for call in replay.calls] == ["generate", "validate"]
    assert (outcome.status, outcome.placement) == ("ok", None)


def test_windows_paths_keep_their_backslashes(replay):
    replay.add("analyze.log", synthetic.epoch_table(["HW"]))
    stedgeai(replay, arguments=r'--custom C:\ST\custom.json -x "D:\My Models\new.json"')(softmax(), None)
    assert {r"C:\ST\custom.json", r"D:\My Models\new.json"} < set(replay.calls[0]["arguments"])


def test_a_scratch_folder_that_the_compiler_cannot_spell_is_not_the_models_fault(replay, tmp_path, monkeypatch):
    (tmp_path / "\u00e9").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "\u00e9"))
    replay.add("analyze.log", "  what():  wstring_convert::from_bytes\nInternal compiler error (signo=22)")
    replay.add("analyze.status", "255")
    with pytest.raises(ToolchainError, match="Set TMPDIR"):
        stedgeai(replay)(softmax(), None)


def test_set_up_errors(replay, monkeypatch):
    with pytest.raises(InputError, match="no --tool-option 'bord'"):
        stedgeai(replay, bord="serial")
    monkeypatch.setenv("PATH", "")
    with pytest.raises(ToolchainError, match=r"STEDGEAI_CORE_DIR.*acuity="):
        open_toolchain(resolve("stm32mp25"))


@needs_shared
def test_check_on_a_real_analysis(replay):
    pair = SHARED / "samples/st-pairs/ppocrv4_det"
    replay.add("analyze/network_analyze_report.txt", pair / "report_2.2.0.txt")
    replay.add("analyze/network_c_info.json", pair / "c_info_2.2.0.json")
    ran = run_cli(
        "check", pair / "model.onnx", "-t", "n6", "--run", f"--tool-option=stedgeai={replay.program}", "--json"
    )
    on_cpu = [node["name"] for node in json.loads(ran.stdout)["nodes"] if node["confirmed"] == "cpu"]
    assert (ran.exit_code, on_cpu) == (1, ["HardSigmoid.5"])


@needs_shared
def test_a_real_failure_is_a_refusal(replay):
    replay.add("analyze.log", SHARED / "samples/st/error-4.0.1-not-implemented.txt")
    replay.add("analyze.status", "255")
    outcome = stedgeai(replay)(softmax(), None)
    assert (outcome.status, "could be malformed" in outcome.message) == ("refused", True)


@needs_shared
def test_a_real_validation(replay):
    run = SHARED / "samples/st/validate-2.2.0"
    replay.add("generate.log", "")
    replay.add("generate/network_generate_report.txt", run / "network_generate_report.txt")
    replay.add("validate.log", run / "network_validate_report.txt")
    replay.add("validate/network_val_io.npz", saved_outputs(np.load(run / "network_val_io.npz")["c_outputs_1"][:1]))
    outcome = stedgeai(replay, board="serial:921600")(softmax(0.000424027), random_inputs(softmax()))
    assert outcome.outputs["y"][0, 0] == pytest.approx((96 + 128) * 0.000424027)
    assert outcome.reading.build.milliseconds == 0.462
