"""Bad input ends in one line and status 2, and a stopped run leaves nothing behind."""

import json
import os
import random
import signal
import subprocess
import sys
import time
import zipfile
from contextlib import suppress

import numpy as np
import onnx
import pytest

from npufit.cli.options import parse_shapes
from npufit.errors import InputError
from npufit.files import read_text
from npufit.graph import load
from npufit.prediction.check import check
from npufit.report.terminal import as_json
from npufit.rewrites.cleanup import make_static
from npufit.rules.target import resolve
from tests.support import model, run_cli

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals, pipes and limits")


def healthy(**weights):
    return model("(float[1,4] x) => (float[1,4] y) { a = Add(x, w) y = Neg(a) }", w=(4,), **weights)


def with_constant(body, **weights):
    return model(f"(float[1] x) => (float[1] y) {{ {body} s = ReduceSum<keepdims=0>(b) y = Add(x, s) }}", **weights)


def with_weight(**content):
    proto = healthy()
    proto.graph.initializer[0].CopyFrom(onnx.TensorProto(name="w", data_type=1, dims=[4], **content))
    return proto


def at_opset(version):
    proto = healthy()
    proto.opset_import[0].version = version
    return proto


NEGATIONS = " ".join(f"c{i + 1} = Neg(c{i})" for i in range(20))
BAD_MODELS = {
    "declared shape": (model("(float[1,4] x) => (float[1,5] y) { y = Relu(x) }"), "declared as float32[1,5]"),
    "declared type": (model("(float[1,4] x) => (int64[1,4] y) { y = Relu(x) }"), "declared as int64"),
    "short bytes": (with_weight(raw_data=b"123"), "do not fit its shape"),
    "short list": (with_weight(float_data=[1]), "do not fit its shape"),
    "future opset": (at_opset(999), "uses opset 999"),
    "tile": (with_constant("b = Tile(w, r)", w=(2, 2), r=[20_000, 20_000]), "too large"),
    "nonzero": (
        with_constant("e = Expand(w, r) n = NonZero(e) b = Cast<to=1>(n)", w=(1,), r=[100, 100, 100, 250]),
        "too large",
    ),
    "many constants": (
        with_constant(f"c0 = Expand(w, r) {NEGATIONS} b = Neg(c20)", w=(1,), r=[10_000, 10_000]),
        "add up to",
    ),
    "huge input": (model("(float[100000,100000] x) => (y) { y = Relu(x) }"), "too large"),
    "no scale": (model("(uint8[4] x) => (y) { y = com.microsoft.QLinearAdd(x) }"), "lacks an input"),
    "no output scale": (
        model("(uint8[4] x) => (y) { y = com.microsoft.QLinearAdd(x, s, z, x, s) }", s=1.0, z=np.uint8(0)),
        "lacks an input",
    ),
    "wrong domain": (model("(float[4] x) => (y) { y = com.microsoft.Conv(x) }"), "there is no Conv"),
    "no kernel": (model("(float[1,1,4] x) => (y) { a = Novel(x) y = MaxPool(a) }"), "lacks kernel_shape"),
    "no condition": (
        model(
            "(float[4] x) => (y) { y = If<then_branch=t() => (a) {a = Neg(x)}, else_branch=e() => (b) {b = Abs(x)}>() }"
        ),
        "is not valid",
    ),
}


def assert_refused(result, cause):
    assert result.exit_code == 2
    (line,) = result.stderr.splitlines()
    assert cause in line


@pytest.mark.parametrize("command", ["check", "fix", "split"])
@pytest.mark.parametrize("case", BAD_MODELS)
def test_a_bad_model_is_refused_in_one_line(case, command, tmp_path):
    proto, cause = BAD_MODELS[case]
    onnx.save(proto, path := tmp_path / "bad.onnx")
    output = [] if command == "check" else ["-o", tmp_path / "out.onnx"]
    assert_refused(run_cli(command, path, "-t", "tda4vm", *output), cause)
    assert list(tmp_path.iterdir()) == [path]


def test_a_stale_inner_shape_is_noted_and_mended():
    proto = healthy()
    proto.graph.value_info.append(onnx.helper.make_tensor_value_info("a", 1, [1, 9]))
    graph = load(proto)
    assert "wrong shape for 'a'" in graph.source.notes[0]
    assert "stored the inferred shapes" in make_static(graph)[1]


def test_an_output_may_state_the_shape_that_onnx_infers():
    """Before opset 22 ONNX counts a last window that ONNX Runtime drops."""
    pool = "MaxPool<kernel_shape=[1], strides=[2], ceil_mode=1>"
    assert load(model(f"(float[1,1,2] x) => (float[1,1,2] y) {{ y = {pool}(x) }}")).type("y").shape == (1, 1, 1)


def test_a_constant_that_onnx_runtime_has_no_kernel_for():
    graph = load(with_constant("h = Cast<to=16>(w) n = Neg(h) b = Cast<to=1>(n)", w=[1.5, 2.0]))
    assert graph.value("s") == -3.5


def test_a_range_may_take_lists_of_one_number():
    graph = load(with_constant("b = Range(start, end, step)", start=0.0, end=[3.0], step=1.0))
    assert graph.value("b").tolist() == [0, 1, 2]


def test_only_names_must_be_utf8(tmp_path):
    proto, path = healthy(), tmp_path / "model.onnx"
    proto.doc_string = "Modele"
    path.write_bytes(proto.SerializeToString().replace(b"Modele", b"Mod\xe8le"))
    assert load(path).outputs == ("y",)
    path.write_bytes(proto.SerializeToString().replace(b"Neg", b"N\xe8g"))
    assert_refused(run_cli("check", path, "-t", "tda4vm"), "broken name")


def test_a_damaged_file_is_judged_or_refused(tmp_path):
    text = "(float[1,2,4,4] x) => (y) { c = Conv<pads=[1,1,1,1]>(x, w) r = Reshape(c, s) y = Softmax<axis=0>(r) }"
    sound, target = model(text, w=(1, 2, 3, 3), s=[2, -1]).SerializeToString(), resolve("tda4vm")
    generator, judged = random.Random(0), 0
    for serial in range(300):
        damaged = bytearray(sound)
        damaged[generator.randrange(len(sound))] = generator.choice((0, 1, 2, 127, 255))
        (path := tmp_path / f"{serial}.onnx").write_bytes(damaged)
        with suppress(InputError):
            judged += bool(as_json(check(load(path), target)))
    assert 30 < judged < 270


@pytest.mark.parametrize("text", ["in:0=2x4", "in:0 = [2, 4]", "'in:0'=2 4;", "in:0:2,4", "in:0[2,4]", "in:0:[2,4]"])
def test_a_shape_as_other_tools_write_it(text):
    assert parse_shapes((text,)) == {"in:0": (2, 4)}


def test_data_files_that_hold_no_numbers(tmp_path):
    onnx.save(healthy(), path := tmp_path / "model.onnx")
    np.save(tmp_path / "pickled.npy", np.array([{}]))
    np.savez(tmp_path / "x.npz", x=np.ones((1, 4), np.float32))
    np.savez(tmp_path / "words.npz", y=np.array([list("abcd")]))
    with zipfile.ZipFile(tmp_path / "notes.npz", "w") as archive:
        archive.writestr("notes.txt", "hello")
    for file, cause in (("pickled.npy", "pickled objects"), ("notes.npz", "no arrays"), ("words.npz", "not numbers")):
        assert_refused(run_cli("compare", path, "--inputs", tmp_path / "x.npz", "--outputs", tmp_path / file), cause)


def check_with_rule(folder, lines):
    onnx.save(healthy(), folder / "model.onnx")
    rule = 'id = "mine"\nkind = "crash"\nmessage = "It hangs."\nevidence = "measured"\nsource = "our bench"'
    (folder / "board.toml").write_text(f"[[rule]]\n{rule}\n{lines}")
    return run_cli("check", folder / "model.onnx", "-t", "tda4vh", "--profile", folder / "board.toml")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('ops = ["GlobalAvgPool"]', "Did you mean 'GlobalAveragePool'"),
        ('devices = ["tda4hv"]', "`devices`"),
        ('sdk = { since = "ten" }', "`since`"),
        ('when = { "in0.rank" = 2, "in0.size" = { min = "4" } }', '"in0.size".min'),
    ],
)
def test_a_mistake_in_a_profile_names_its_key(line, cause, tmp_path):
    assert_refused(check_with_rule(tmp_path, line), cause)


def test_a_profile_may_name_contrib_operators_and_spell_a_chip_freely(tmp_path):
    assert "It hangs." in check_with_rule(tmp_path, 'ops = ["Add", "FusedConv"]\ndevices = ["TDA4VH"]').stdout


def test_json_can_hold_a_path_that_is_not_utf8():
    assert json.loads(as_json({"path": "o\udcff"})) == {"path": "o\udcff"}


@posix_only
def test_a_device_or_an_idle_pipe_does_not_hang(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert_refused(run_cli("check", tmp_path / "pipe", "-t", "tda4vm"), "is empty")
    assert_refused(run_cli("check", "/dev/zero", "-t", "tda4vm"), "is a device")
    assert_refused(run_cli("explain", "rule", "--profile", "/dev/zero"), "is a device")


@posix_only
@pytest.mark.parametrize("command", ["fix", "split"])
@pytest.mark.parametrize(("name", "cause"), [("a" * 300 + ".onnx", "too long"), ("loop/x.onnx", "symbolic links")])
def test_an_impossible_output_path(command, name, cause, tmp_path):
    onnx.save(healthy(), tmp_path / "model.onnx")
    (tmp_path / "loop").symlink_to("loop")
    assert_refused(run_cli(command, tmp_path / "model.onnx", "-t", "tda4vm", "-o", tmp_path / name), cause)


def start(folder, *arguments, **options):
    (folder / "scratch").mkdir()
    env = os.environ | {"TMPDIR": str(folder / "scratch"), **options.pop("env", {})}
    command = [sys.executable, "-m", "npufit", *arguments]
    return subprocess.Popen(command, cwd=folder, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options)


@posix_only
def test_a_full_disk_keeps_the_earlier_output(tmp_path):
    import resource

    onnx.save(model("(float[9000] x) => (y) { y = Add(x, w) }", w=np.ones(9000)), tmp_path / "model.onnx")
    (tmp_path / "out.onnx").write_text("earlier")
    arguments = ["fix", "model.onnx", "-t", "tda4vm", "-o", "out.onnx"]
    child = start(tmp_path, *arguments, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (999, 999)))
    assert child.communicate()[1].startswith(b"Error: Cannot write out.onnx")
    assert child.returncode == 2
    assert (tmp_path / "out.onnx").read_text() == "earlier"
    assert {path.name for path in tmp_path.iterdir()} == {"model.onnx", "out.onnx", "scratch"}


@posix_only
def test_a_lost_terminal_leaves_no_child_and_no_scratch(tmp_path):
    onnx.save(healthy(), tmp_path / "model.onnx")
    runner = "sh -c 'echo $$ > draft; mv draft pid; exec sleep 60' {model} {outputs}"
    arguments = ["compare", "model.onnx", "--runner", runner]
    child = start(tmp_path, *arguments, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL))
    while not (tmp_path / "pid").exists() and child.poll() is None:
        time.sleep(0.05)
    child.send_signal(signal.SIGHUP)
    child.communicate()
    assert child.returncode == 128 + signal.SIGHUP
    assert not list((tmp_path / "scratch").iterdir())
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)


def test_a_name_that_the_terminal_cannot_show(tmp_path):
    proto = healthy()
    proto.graph.node[1].name = "\u53cd"
    onnx.save(proto, tmp_path / "model.onnx")
    child = start(tmp_path, "check", "model.onnx", "-t", "tda4vm", "-v", env={"PYTHONIOENCODING": "latin-1"})
    assert rb"\u53cd" in child.communicate()[0]


@posix_only
def test_a_closed_pipe_is_no_finding(tmp_path):
    child = start(tmp_path, "targets")
    child.stdout.close()
    with child:
        assert not child.stderr.read()
    assert child.returncode == 128 + signal.SIGPIPE


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_short_unicode_text_is_never_taken_for_a_code_page(tmp_path, encoding):
    (tmp_path / "values.csv").write_text(text := "1.0,\u22122.0\n", encoding)
    assert read_text(tmp_path / "values.csv") == text
