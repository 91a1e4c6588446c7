"""One pasted line is enough, and a fault of the setup is never the model's."""

import json
import re
import shlex
import sys
import time
import tomllib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import npufit
from npufit.graph import save
from npufit.plugins import vendors
from npufit.toolchain.logs import read_logs
from npufit.toolchain.messages import catalogue, find_messages
from tests.support import SHARED, graph, run_cli

MODEL = """(float[1,4,8,8] x) => (float[1,4,8,8] y) {
    [first] a = Relu(x)
    [culprit] y = Sub(a, x)
}"""
NO_PROVIDER = "UserWarning: Specified provider 'QNNExecutionProvider' is not in available provider names."
NO_DSP = "QnnDsp <E> Failed to load skel, error: 4000"
NO_MEMORY = "E Fatal model generation error: 35072"
# Each line, its message, and the fault of the setup.
LINES = [
    (NO_PROVIDER, "log-provider-missing", "install"),
    (NO_DSP, "qnn-log-no-dsp", "device"),
    (NO_MEMORY, "st-log-generator-killed", "memory"),
    ("EP Error Unknown Provider Type: TIDLCompilationProvider", "tidl-log-provider-missing", "install"),
    ("'inArgs' should be a user_data_object of name:", "tidl-log-mixed-tools", "versions"),
    ("IPC: ERROR: Unable to create TX channels for CPU [c7x_1]", "tidl-log-no-device", "device"),
    ("what(): wstring_convert::from_bytes", "st-log-path-characters", "path"),
    ("Elementwise subtraction with none of the inputs constant", "tidl-log-sub-refused", None),
    ("Fallback unsupported op (node_unit) Erf to cpu.", "st-log-vsinpu-operator", None),
    ("could not create op: q::Add", "qnn-log-create-op", None),
    ("Unsupported model IR version: 10, max supported IR version: 9", "log-ir-version", None),
]


@pytest.fixture
def model(tmp_path):
    save(graph(MODEL), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


@pytest.fixture
def paste(tmp_path):
    def run(text, *options):
        (tmp_path / "paste.txt").write_text(text)
        ran = run_cli("check", "--log", tmp_path / "paste.txt", *options, "--json")
        ran.text = " ".join(run_cli("check", "--log", tmp_path / "paste.txt", *options).stdout.split())
        ran.json = json.loads(ran.stdout) if ran.exit_code < 2 else None
        return ran

    return run


@pytest.mark.parametrize(("line", "rule", "setup"), LINES)
def test_one_line_is_enough(paste, model, line, rule, setup):
    alone, with_model = paste(line), paste(line, model)
    assert [(one["rule"], one.get("setup")) for one in alone.json["findings"]] == [(rule, setup)]
    for ran in (alone, with_model):
        assert (ran.exit_code, bool(ran.json["whole"])) == (1, False)
        assert ran.text.startswith("The setup is") == bool(setup)
        assert not (setup and re.search("reduce|Not right|Confirmed", ran.text))
    assert with_model.json["right"] is None or not setup


@given(
    st.sampled_from(LINES),
    st.sampled_from(["", "> ", "2026-01-02 10:11:12,345 ", "[rank0]: ", "\x1b[1;31m", "RuntimeError: ", "x " * 700]),
    st.booleans(),
    st.data(),
)
def test_it_may_be_pasted_in_any_way(tmp_path_factory, case, prefix, is_in_traceback, data):
    line, rule, _ = case
    at = data.draw(st.integers(0, len(line) - 1))
    text = prefix + line[:at] + data.draw(st.sampled_from(["", "\n", "\r\n    "])) + line[at:]
    path = tmp_path_factory.getbasetemp() / "paste.txt"
    path.write_text('Traceback (most recent call last):\n  File "run.py", line 3\n' * is_in_traceback + text)
    found = read_logs([path]).build.messages
    assert rule.split("log-")[1] in [one.id.split("log-")[1] for one in found]


@pytest.mark.parametrize("cut", ["Failed to load\nskel", "Failed to lo\nad skel"])
def test_a_wrapped_line_is_joined(paste, cut):
    assert [one["rule"] for one in paste(f"QnnDsp <E> {cut}, error: 4000").json["findings"]] == ["qnn-log-no-dsp"]


@pytest.mark.parametrize(
    "text",
    [
        "Segmentation fault (core dumped)",
        "Traceback (most recent call last):\nModuleNotFoundError: No module named 'flask'",
        "QnnDsp <I> QnnBackend_create done successfully",
        "VSINPU: 1; number of nodes in the graph: 41; number of nodes supported by VSINPU: 41",
        "tidl\nNumber of OD backbone nodes = 0",
        "acuity: Could not load dynamic library 'libcudart.so'; dlerror: cannot open shared object file",
        "onnxruntime: Specified provider 'CUDAExecutionProvider' is not in available provider names",
    ],
)
def test_text_that_tells_nothing_is_refused(paste, text):
    ran = paste(text)
    assert (ran.exit_code, ran.stdout, len(ran.stderr.splitlines())) == (2, "", 1)


@pytest.mark.parametrize(
    ("text", "rules"),
    [
        (f"QnnDsp <E> odd\n{NO_DSP}\nSegmentation fault", ["qnn-log-no-dsp"]),
        ("Stub lib id mismatch\nFailed to load skel", ["qnn-log-mixed-libraries"]),
        ("Check node[1] ADD fail\nError during NBG compilation", ["st-log-node-refused"]),
        ("TOOL ERROR: odd\nFileNotFoundError: network.c", ["st-log-error"]),
        ('File "tidl/run.py"\nIndexError: list index out of range', ["log-exception"]),
    ],
)
def test_only_the_cause_is_reported(paste, text, rules):
    assert [one["rule"] for one in paste(text).json["findings"]] == rules


def test_a_message_blames_the_node_that_it_names(paste, model):
    ran = paste('QnnDsp <E> "culprit" generated: could not create op', model, "-t", "sm8650")
    assert [[one["rule"] for one in node["findings"]] for node in ran.json["nodes"]] == [[], ["qnn-log-create-op"]]


@pytest.mark.parametrize("target", ["tda4vm", "stm32mp25", "sm8650"])
def test_onnx_runtimes_own_messages_fit_any_chip(paste, model, target):
    assert paste("[ONNXRuntimeError] : 3 : NO_SUCHFILE", model, "-t", target).exit_code == 1


RUNNER = """
import sys, numpy, onnx, onnxruntime
model, inputs, outputs = sys.argv[1:]
if any(node.op_type == "Sub" for node in onnx.load(model).graph.node):
    print({line!r})
    if {fails}:
        sys.exit(1)
numpy.savez(outputs, *onnxruntime.InferenceSession(model).run(None, dict(numpy.load(inputs))))
"""


def run_with(model, command, line, *, fails=True):
    script = model.with_name("runner.py")
    script.write_text(RUNNER.format(line=line, fails=fails))
    runner = shlex.join([sys.executable, str(script)]) + " {model} {inputs} {outputs}"
    arguments = {
        "check": [model],
        "compare": [model],
        "fix": [model, "-o", model.with_name("fixed.onnx")],
        "reduce": [model, "-o", model.with_name("reduced")],
        "probe": ["--op", "Sub", "-o", model.with_name("profile.toml")],
    }
    return run_cli(command, *arguments[command], "--runner", runner)


@pytest.mark.parametrize("command", ["check", "compare", "fix", "reduce", "probe"])
def test_in_a_run_it_is_a_broken_toolchain(model, command):
    ran = run_with(model, command, NO_DSP)
    assert (ran.exit_code, ran.stdout) == (3, "")
    assert "ADSP_LIBRARY_PATH" in ran.stderr


@pytest.mark.parametrize(
    ("line", "fails", "status"),
    [(NO_PROVIDER, False, 3), (NO_DSP, False, 0), (NO_MEMORY, True, 1), ("FileNotFoundError: net.bin", True, 1)],
)
def test_what_the_model_can_cause_or_a_run_survives_is_not(model, line, fails, status):
    assert run_with(model, "check", line, fails=fails).exit_code == status


def test_explain_knows_a_message():
    assert "ADSP_LIBRARY_PATH" in run_cli("explain", "qnn-log-no-dsp").stdout


def test_the_entries_are_sound():
    files = Path(npufit.__file__).parent.rglob("messages.toml")
    entries = [entry for file in files for entry in tomllib.loads(file.read_text())["message"]]
    assert len({entry["id"] for entry in entries}) == len(entries)
    for entry in entries:
        assert "setup" in entry or "doubtful" not in entry
        assert "setup" not in entry or "reduce" not in entry["advice"]


def test_no_pattern_is_slow_on_its_own_words():
    start = time.process_time()
    for vendor in vendors():
        for known in catalogue(vendor).values():
            words = " ".join(re.findall(r"[A-Za-z_]{2,}:?", known.pattern)[:2]) + " "
            line = (words * 1000)[:1000]
            for text in (line, line.replace(" ", ""), line[:30] + " " * 970):
                re.search(known.pattern, text, re.IGNORECASE)
        find_messages("Number of OD backbone nodes = 0 " * 3000, vendor)
    assert time.process_time() - start < 5


REPORTS = {
    "t21": ["tidl-log-sub-refused"],
    "t24": ["tidl-log-mixed-tools"],
    "t25": ["tidl-log-no-backbone"],
    "t26": ["tidl-log-provider-missing"],
    "s32": ["st-log-path-characters"],
    "m01": ["st-log-vsinpu-pool", "st-log-vsinpu-split", "st-log-vsinpu-operator", "log-signal"],
    "m11": ["st-log-generator-killed"],
    "m12": ["st-log-operand-types"],
    "q01": ["qnn-log-create-op"],
}


@pytest.mark.skipif(not (SHARED / "cases/reports-2").is_dir(), reason="needs the shared reports")
@pytest.mark.parametrize("name", REPORTS)
def test_public_reports(paste, name):
    ran = paste((SHARED / f"cases/reports-2/{name}_log.txt").read_text())
    assert (ran.exit_code, [one["rule"] for one in ran.json["findings"]]) == (1, REPORTS[name])
