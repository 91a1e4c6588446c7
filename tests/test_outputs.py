"""No output option replaces what is read-only, or what npufit did not write."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import npufit
from npufit.numerics.data.names import Names
from npufit.rules.profiles import merge_profile
from tests.simulation.device import RUNNER
from tests.support import model, run_cli

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX modes, links and locales")
CHECK, FIX = ("check", "m.onnx", "-t", "tda4vm"), ("fix", "m.onnx", "-t", "tda4vm")
NEVER = ("--runner", "touch called {model} {outputs}")
# Each command, and the file that it writes when "out" ends it.
WRITERS = {
    "fix": ((*FIX, "-o"), "out"),
    "quantize": (("quantize", "m.onnx", "-t", "stm32n6", "--random-inputs", "-o"), "out"),
    "split": (("split", "m.onnx", "--at", "a", "-o"), "out/tail.onnx"),
    "example": (("example", "n6_neg", "-o"), "out"),
    "html": ((*CHECK, "--html"), "out"),
    "netron": ((*CHECK, "--netron"), "out"),
    "model explorer": ((*CHECK, "--model-explorer"), "out"),
    "probe": (("probe", "--runner", RUNNER, "--op", "Abs", "--quick", "-o"), "out"),
}


def small():
    return model("(float[1,4] x) => (float[1,4] y) { a = MatMul(x, w) y = Relu(a) }", w=(4, 4))


def contents():
    return {path: path.is_file() and (path.read_bytes(), path.stat().st_ino) for path in Path().rglob("*")}


def assert_left_alone(command, cause):
    before, done = contents(), run_cli(*command)
    assert (done.exit_code, done.stderr.count("\n")) == (2, 1)
    assert cause in done.stderr
    assert contents() == before


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(small(), "m.onnx")


@pytest.mark.parametrize("writer", WRITERS)
def test_an_earlier_output_is_replaced_unless_it_is_read_only(writer):
    command, written = WRITERS[writer]
    assert {run_cli(*command, "out").exit_code for _ in range(2)} <= {0, 1}
    Path(written).chmod(0o444)
    Path("link").symlink_to("out")
    for path in ("out", "link"):
        assert_left_alone((*command, path), "read-only")


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("content", [small().SerializeToString(), b"<!doctype html><p>Mine"], ids=["model", "page"])
def test_a_file_of_the_users_is_left_alone(writer, content):
    command, written = WRITERS[writer]
    Path(written).parent.mkdir(exist_ok=True)
    Path(written).write_bytes(content)
    Path("link.html").symlink_to("out")
    for path in ("out", "link.html"):
        assert_left_alone((*command, path), "left alone")


@pytest.mark.parametrize(
    "command",
    [
        (*FIX, *NEVER, "-o"),
        (*FIX, *NEVER, "-o", "new.onnx", "--learn"),
        (*FIX, *NEVER, "-o", "new.onnx", "--reproducers"),
        ("compare", "m.onnx", *NEVER, "--heatmaps"),
        ("compare", "m.onnx", *NEVER, "--html"),
        ("reduce", "m.onnx", *NEVER, "-o"),
        ("probe", *NEVER, "-o"),
        ("probe", "--export"),
        ("split", "m.onnx", "--at", "a", "-o"),
    ],
)
def test_a_read_only_folder_is_refused_before_the_work(command):
    Path("kept").mkdir(0o555)
    assert_left_alone((*command, "kept/out"), "read-only")


def test_a_result_is_saved_over_an_earlier_one_only():
    fixed = npufit.fix(small(), "tda4vm", output="out.onnx", runner=RUNNER)
    fixed.save("out.onnx")
    with pytest.raises(npufit.InputError, match="left alone"):
        fixed.save("m.onnx")
    assert onnx.load("m.onnx") == small()


def test_a_label_and_a_file_name_that_the_locale_left_undecoded():
    undecoded = "é".encode().decode("ascii", "surrogateescape")
    merge_profile(Path("out.toml"), [], "probe", toolchain=undecoded)
    assert 'toolchain = "é"' in Path("out.toml").read_text("utf-8")
    assert Names(["é", "e"]).find(undecoded) == "é"


def test_names_and_paths_beyond_ascii_in_an_ascii_locale(tmp_path):
    proto = model('(float[N,4] "entrée") => (y) { ["nœud"] y = MatMul("entrée", w) }', w=(4, 4096))
    (scratch := tmp_path / "répertoire").mkdir()
    onnx.save(proto, scratch / "modèle.onnx", save_as_external_data=True, location="données.bin")
    np.save(scratch / "ä.npy", np.ones((2, 4), np.float32))
    env = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "TMPDIR": str(scratch)}
    command = ["-m", "npufit", "fix", "modèle.onnx", "--runner", RUNNER, "--shape", "entrée=2x4", "--keep", "nœud"]
    command += ["--inputs", "entrée=ä.npy", "-o", "ö.onnx", "--html", "ü.html"]
    script = "import npufit, sys; npufit.check(sys.argv[1], runner=sys.argv[2], html=sys.argv[3]).show()"
    for arguments in (command, ["-c", script, "modèle.onnx", RUNNER, "ß.html"]):
        done = subprocess.run([sys.executable, *arguments], cwd=scratch, env=env, capture_output=True, check=False)
        assert done.returncode == 0, done.stderr
    assert onnx.load(scratch / "ö.onnx").graph.node[0].name == "nœud"
    assert "modèle.onnx" in (scratch / "ü.html").read_text("utf-8")
    assert (scratch / "ß.html").exists()
