"""The adapter for Qualcomm's compiler, and `npufit accuracy`."""

import importlib.util
import json
import shlex
import signal
import sys
from contextlib import closing

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npufit.confirmation.accuracy import read_manifest
from npufit.errors import InputError, ToolchainError
from npufit.rules.target import resolve
from npufit.toolchain.selection import open_toolchain
from tests.support import graph, model, run_cli

TARGET = resolve("sm8650")
SPLIT = "(float[1,4] x) => (y) { [first] a = Relu(x)  [refused] b = Sinh(a)  [last] y = Abs(b) }"
FEEDS = {"x": np.ones((1, 4), np.float32)}
needs_qnn = pytest.mark.skipif(not importlib.util.find_spec("onnxruntime_qnn"), reason="needs npufit[qnn]")


@pytest.fixture(scope="module")
def emulator():
    with closing(open_toolchain(TARGET, time_limit=120)) as toolchain:
        yield toolchain


@needs_qnn
def test_it_reports_placement_reasons_and_outputs(emulator):
    outcome = emulator(graph(SPLIT), FEEDS)
    assert outcome.placement == {"first": "npu", "refused": "cpu", "last": "npu"}
    assert outcome.partitions == 2
    assert list(outcome.reasons) == ["refused"]
    assert "`refused`" in outcome.reasons["refused"]
    np.testing.assert_allclose(outcome.outputs["y"], np.sinh(FEEDS["x"]), rtol=2e-3)
    assert emulator(graph(SPLIT), None).outputs == {}


@needs_qnn
def test_renamed_and_removed_nodes_map_back_whatever_the_user_called_them(emulator):
    text = """(float[1,2,4,4] x) => (y) {
        [Conv] a = Conv(x, w)  [Conv_token_1] b = Sinh(a)  [Transpose] c = Identity(b)  [npufit0node] y = Relu(c) }"""
    outcome = emulator(graph(text, w=(2, 2, 1, 1)), None)
    assert outcome.placement == {"Conv": "npu", "Conv_token_1": "cpu", "Transpose": "folded", "npufit0node": "npu"}


@needs_qnn
def test_an_inlined_function_with_a_part_on_the_cpu_is_on_the_cpu(emulator):
    assert emulator(graph("(float[1,2,3,4,5] x) => (y) { y = Mish(x) }", 18), None).placement == {"y": "cpu"}


@needs_qnn
def test_an_exception_at_load_and_a_signal_are_outcomes(emulator):
    conv = "(float[1,4,12,12] x) => (y) { [dw] y = Conv<group=4, strides=[2,2], dilations=[2,2]>(x, w) }"
    refused = emulator(graph(conv, w=(4, 1, 3, 3)), None)
    assert refused.status == "refused"
    assert "'dw" in refused.message
    pool = graph("(float[1,4,6,8] x) => (y) { y = AveragePool<kernel_shape=[3,3], pads=[0,0,1,1]>(x) }")
    crashed = emulator(pool, {"x": np.ones((1, 4, 6, 8), np.float32)})
    assert (crashed.status, crashed.signal) == ("crash", signal.SIGSEGV)
    assert emulator(graph(SPLIT), FEEDS).status == "ok"


@needs_qnn
def test_it_recovers_from_a_time_out():
    with closing(open_toolchain(TARGET, time_limit=1e-4)) as toolchain:
        assert toolchain(graph(SPLIT), FEEDS).status == "timeout"
        toolchain.time_limit = 120
        assert toolchain(graph(SPLIT), FEEDS).status == "ok"
        assert toolchain.calls == 2


@needs_qnn
def test_a_backend_that_does_not_start_is_an_error_and_not_a_perfect_run():
    toolchain = open_toolchain(TARGET, options={"soc_model": "999"})
    with closing(toolchain), pytest.raises(ToolchainError, match="soc_model 999"):
        toolchain(graph(SPLIT), FEEDS)


def test_a_missing_package_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime_qnn", None)
    with pytest.raises(ToolchainError, match=r"npufit\[qnn\]"):
        open_toolchain(TARGET)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "models/deep").mkdir(parents=True)
    onnx.save(model(SPLIT), tmp_path / "models/split.onnx")
    onnx.save(model("(float[1,N] z) => (y) { [first] y = Relu(z) }"), tmp_path / "models/deep/dynamic.onnx")
    (tmp_path / "models/broken.onnx").write_text("no model")
    return tmp_path / "models"


def runner_that_says(folder, placement):
    script = folder.parent / "runner.py"
    script.write_text(
        "import sys, pathlib, numpy\n"
        "numpy.savez(sys.argv[2], y=numpy.zeros(1))\n"
        f"pathlib.Path(sys.argv[3]).write_text({json.dumps(placement)!r})\n"
    )
    return shlex.join([sys.executable, str(script)]) + " {model} {outputs} {placement}"


@needs_qnn
def test_accuracy_against_the_real_compiler(folder):
    result = run_cli("accuracy", folder, "-t", "sm8650", "--shape", "z=1x8", "--json")
    found = json.loads(result.stdout)
    assert result.exit_code == 0
    assert [one["status"] for one in found["models"]] == ["unreadable", "compared", "compared"]
    assert (found["models_agreeing"], found["nodes_agreeing"], found["nodes"]) == (2, 4, 4)


def test_accuracy_names_each_disagreement_with_a_runner(folder):
    (folder / "MANIFEST.tsv").write_text("file\tshapes\ndeep/dynamic.onnx\tz[1,8]\n")
    runner = runner_that_says(folder, {"first": "npu", "refused": "npu", "last": "folded"})
    result = run_cli("accuracy", folder, "-t", "sm8650", "--runner", runner)
    text = " ".join(result.stdout.split())
    assert result.exit_code == 1
    assert "such as refused: predicted cpu, really npu" in text
    assert "1 of 2 models" in text
    assert "3 of 4 nodes" in text


def test_accuracy_refuses_to_measure_nothing(folder):
    result = run_cli("accuracy", folder, "-t", "sm8650", "--runner", runner_that_says(folder, {"other": "npu"}))
    assert result.exit_code == 3
    assert run_cli("accuracy", folder / "split.onnx", "-t", "sm8650", "--runner", "x {model} {outputs}").exit_code == 2


NAMES = st.text("abc_/:.01", min_size=1, max_size=8)
SHAPES = st.dictionaries(NAMES, st.lists(st.integers(1, 999), max_size=4), max_size=3)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(SHAPES, st.sampled_from("\t,;"), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_a_manifest_reads_the_same_however_it_was_saved(tmp_path_factory, shapes, separator, encoding):
    cell = "; ".join(f"{name}{sizes}" for name, sizes in shapes.items())
    lines = ["Our models", "", separator.join(["File", "Note", "Shapes"]), "", f'a.onnx{separator * 2}"{cell}"']
    path = tmp_path_factory.mktemp("manifest") / "table.csv"
    path.write_bytes("\r\n".join(lines).encode(encoding))
    assert read_manifest(path) == {"a.onnx": shapes}


@pytest.mark.parametrize("text", ["file\tshapes\na.onnx\tx=1x3", "a.onnx\tx[1,3]", "file,shapes\na.onnx,x[1,3]"])
def test_a_manifest_that_cannot_be_read_says_why(tmp_path, text):
    (tmp_path / "table.tsv").write_text(text)
    with pytest.raises(InputError, match=r"table\.tsv has"):
        read_manifest(tmp_path / "table.tsv")
