"""Rockchip's logs, from text written here, and its adapter. The real toolkit is opt-in: set NPUFIT_RKNN_PYTHON."""

import os
import sys
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import npufit
from npufit.errors import InputError, ToolchainError
from npufit.numerics.reference import run
from npufit.numerics.samples import random_inputs
from npufit.rules.target import resolve
from npufit.toolchain.selection import open_toolchain
from npufit.vendors.rknn.console import read_log
from tests.support import graph, model

needs_rknn = pytest.mark.skipif(not os.environ.get("NPUFIT_RKNN_PYTHON"), reason="needs NPUFIT_RKNN_PYTHON")
TEXT = """(float[1,6,4] x, float[1,4,2] w) => (y) {
    [product] p = MatMul(x, w) [power] e = Exp(p) [turn] t = Transpose<perm = [0, 2, 1]>(e) [gate] y = Relu(t)
}"""
RULER = "D RKNN: [10:00:00.000] " + "-" * 40
ROWS = [
    r"InputOperator FLOAT16 CPU \ (1,6,4) 0/0/0 0 InputOperator:x",
    "Reshape FLOAT16 CPU (1,6,4),(4) (1,6,1,4) 0/0/0 0 Reshape:x_rs",
    "Conv FLOAT16 NPU (1,6,1,4) (1,6,1,4) 1/2/2 0",
    "exMatMul FLOAT16 NPU (1,6,1,4) (1,6,1,2) 30/40/40 0 exMatMul:product#1",
    "Exp FLOAT16 CPU (1,6,1,2) (1,6,1,2) 0/0/0 0 Exp:power",
    "Transpose FLOAT16 CPU (1,6,1,2) (1,2,1,6) 0/0/0 0 Transpose:t_tp",
    "Relu FLOAT16 NPU (1,2,1,6) (1,2,1,6) 0/0/0 0 Relu:gate",
    "OutputOperator FLOAT16 CPU (1,2,6) \\ 0/0/0 0 OutputOperator:y",
]
LINES = [
    "I rknn-toolkit2 version: 2.5.0",
    "D base_optimize ...",
    "D     some_rule: remove node = ['turn'], add node = ['t_tp']",
    "I rknn building ...",
    "D RKNN: [10:00:00.000] ID   OpType  DataType Target InputShape OutputShape Cycles(DDR/NPU/Total) RW(KB) FullName",
    RULER,
    *(f"D RKNN: [10:00:00.000] {number}    {row}" for number, row in enumerate(ROWS)),
    RULER,
    "D RKNN: [10:00:00.000] Total Internal Memory Size: 1.5KB",
    "D RKNN: [10:00:00.000] Total Weight Memory Size: 0.25KB",
    "I rknn building done.",
]
LOG = "\n".join(LINES)


def logged(tmp_path, text, proto=None):
    (tmp_path / "build.log").write_text(text)
    return npufit.check(proto, "rk3588" if proto else None, log=[tmp_path / "build.log"])


def test_layers_are_tied_to_nodes_and_inserted_reshapes_stand_apart(tmp_path):
    result = logged(tmp_path, LOG, model(TEXT))
    assert [(node.confirmed, node.basis) for node in result.nodes] == [
        ("npu", "stated"),
        ("cpu", "stated"),
        ("cpu", "likely"),
        ("npu", "stated"),
    ]
    assert [(one.rule, one.kind) for one in result.findings] == [("toolchain-inserted-steps", "slow")]


def test_the_compilers_cycles_are_an_estimate_and_no_measurement(tmp_path):
    result = logged(tmp_path, LOG, model(TEXT))
    own = result.toolchain.estimate
    assert (own.cycles, own.activation_bytes, own.weight_bytes) == (42, 1536, 256)
    assert result.estimate.basis == "datasheet"


def test_a_board_table_gives_measured_times(tmp_path):
    rows = [row.replace("/0 0", "/0 100 0").replace("/40 0", "/40 2000 0.5/0.0/0.0 0") for row in ROWS]
    lines = [
        "ID OpType DataType Target InputShape OutputShape Cycles(DDR/NPU/Total) Time(us) RW(KB) FullName",
        *(f"{number + 1} {row}" for number, row in enumerate(rows)),
        "Total Operator Elapsed Per Frame Time(us): 2600",
    ]
    result = logged(tmp_path, "\n".join(lines), model(TEXT))
    assert (result.toolchain.platform, result.estimate.basis, result.estimate.ms) == ("board", "measured", 2.6)
    assert result.nodes[0].ms == 2


def test_a_failed_rule_is_named_with_its_nodes_and_its_option(tmp_path):
    failure = ["W build: Show op fuse match nodes:", "Rule: some_rule", "Op name: product#1", "Op name: turn"]
    result = logged(tmp_path, "\n".join([*LINES[:2], *failure, "ValueError: no"]), model(TEXT))
    crashes = {node.name: one for node in result.nodes for one in node.findings if one.kind == "crash"}
    assert list(crashes) == ["product", "turn"]
    assert "--tool-option disable_rules=some_rule" in crashes["turn"].advice


def test_the_log_of_another_model_is_refused(tmp_path):
    with pytest.raises(InputError, match="another model"):
        logged(tmp_path, LOG, model("(float[2] a) => (b) { [only] b = Relu(a) }"))


@settings(max_examples=30)
@given(st.integers(6, 13), st.booleans(), st.sampled_from(["", "> "]))
def test_a_table_that_lacks_a_row_or_its_end_is_partial(row, is_cut, quote):
    lines = LINES[:row] + ([] if is_cut else LINES[row + 1 :])
    build = read_log("log", "\r\n".join(quote + line for line in lines)).build
    assert (build.gap is None) == build.built == (row == 6 and not is_cut)  # a board numbers its rows from 1


def test_a_missing_toolkit_says_how_to_set_it_up(monkeypatch):
    monkeypatch.delenv("NPUFIT_RKNN_PYTHON", raising=False)
    with pytest.raises(ToolchainError, match="NPUFIT_RKNN_PYTHON"):
        open_toolchain(resolve("rk3588"))


STAND_IN = """
import os, time
with open(os.path.join(os.environ["PYTHONPATH"], "imports"), "a") as count: count.write(".")
class RKNN:
    def __init__(self, verbose=False): pass
    def config(self, target_platform, fault): self.fault = fault; return 0
    def load_onnx(self, model): return 0
    def build(self, **_):
        time.sleep(60) if self.fault == "hang" else os.abort()
"""


@pytest.mark.parametrize(("fault", "status"), [("hang", "timeout"), ("abort", "crash")])
def test_a_hang_or_a_signal_costs_no_new_worker(tmp_path, monkeypatch, fault, status):
    (tmp_path / "rknn").mkdir()
    (tmp_path / "rknn/api.py").write_text(STAND_IN)
    (tmp_path / "rknn_toolkit2-9.dist-info").mkdir()
    (tmp_path / "rknn_toolkit2-9.dist-info/METADATA").write_text("Name: rknn-toolkit2\nVersion: 9\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    options = {"python": sys.executable, "fault": fault}
    with closing(open_toolchain(resolve("rk3588"), None, 0.2 if fault == "hang" else 60, options)) as toolchain:
        assert [toolchain(graph(TEXT), None).status for _ in range(2)] == [status, status]
    assert (tmp_path / "imports").read_text() == "."


@pytest.fixture(scope="module")
def toolkit():
    with closing(open_toolchain(resolve("rk3588"))) as toolchain:
        yield toolchain


@needs_rknn
def test_outputs_that_the_compiler_drops_come_back_by_name(toolkit, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    subject = graph("(float[1,8,4,4] x) => (e, y, i, c) { e = Exp(x) y = Relu(x) i = Identity(e) c = Neg(k) }", k=2.0)
    feeds = random_inputs(subject)
    outcome = toolkit(subject, feeds)
    for name, expected in run(subject, feeds).items():
        np.testing.assert_allclose(outcome.outputs[name], expected, rtol=0.01, atol=0.01)
    assert (outcome.placement["e"], outcome.placement["y"]) == ("cpu", "npu")
    assert list(tmp_path.iterdir()) == []


@needs_rknn
def test_a_chip_without_float_quantises_from_the_samples():
    subject = graph("(float[1,8,4,4] x) => (y) { y = Tanh(x) }")
    feeds = random_inputs(subject)
    with closing(open_toolchain(resolve("rv1103"))) as toolchain:
        outcome = toolchain(subject, feeds)
    assert len(np.unique(outcome.outputs["y"])) < 128
    np.testing.assert_allclose(outcome.outputs["y"], np.tanh(feeds["x"]), atol=0.03)


@needs_rknn
def test_an_unknown_option_is_bad_input():
    toolchain = open_toolchain(resolve("rk3588"), options={"no_such": "1"})
    with closing(toolchain), pytest.raises(InputError, match="tool-option"):
        toolchain(graph(TEXT), None)


@needs_rknn
def test_an_input_with_no_axes_can_be_fed(toolkit):
    subject = graph("(float[1,8,4,4] x, float k) => (y) { y = Mul(x, k) }")
    feeds = random_inputs(subject)
    np.testing.assert_allclose(toolkit(subject, feeds).outputs["y"], feeds["x"] * feeds["k"], rtol=0.01, atol=0.01)
