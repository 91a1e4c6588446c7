"""Predictions against what users reported, and against the reports of ST's compiler."""

import json
import re
from collections import Counter
from functools import cache

import pytest

from npufit.graph import load
from npufit.prediction.check import check
from npufit.rules.target import resolve
from tests.support import SHARED, needs_shared
from tests.targets.cases import findings

pytestmark = needs_shared
THREADS = [
    ("mp25_matmul", "stm32mp25", "2.2.0-20266", "wrong-result"),
    ("n6_sub", "stm32n6", "2.1", "fallback"),
    ("n6_neg", "stm32n6", "2.1", "wrong-result"),
    ("tda4vh_gate", "tda4vh", "9.2", "fallback"),
    ("tda4vm_softmax", "tda4vm", "9.2", "crash"),
    ("tda4vm_softmax_transposed", "tda4vm", "9.2", "crash"),
    ("tda4vm_resize_height", "tda4vm", "08_00_00_12", "wrong-result"),
    ("tda4vm_resize_width", "tda4vm", "08_00_00_12", "wrong-result"),
]
REPORTED = {
    "matmul_constant_weight": "tidl-unsupported-operator",
    "detector_head_rank5": "tidl-rank-above-4",
    "symbolic_batch": "tidl-symbolic-batch-stops-compiler",
    "no_shape_inference": "tidl-shapes-not-stored",
    "softmax_tail": "n6-softmax",
    "depthwise_stride2": "n6-depthwise-1d-stride-2",
    "constant_pad": "n6-constant-pad",
    "einsum_block_diagonal": "n6-einsum",
    "matmul_two_activations": "n6-matmul-two-variables",
    "subpixel_rank5": "n6-rank-5-transpose",
}
# Model, report, SDK; then what only ST lists and what only we do. docs/targets/README.md explains each difference.
PAIRS = [
    ("stft_tcnn/model.onnx", "report_2.0.0.txt", "2.0", {}, {}),
    ("stft_tcnn/model.onnx", "report_2.2.0.txt", "2.2", {}, {}),
    ("yolov8n_224/model.onnx", "log_4.0.1.txt", "4.0", {}, {}),
    ("mobilenet_v2_224/model.onnx", "log_2.2.0.txt", "2.2", {"GlobalAveragePool": 1}, {"ReduceMean": 1}),
    ("mobilenet_v2_224/model_for_4.0.1.onnx", "log_4.0.1.txt", "4.0", {"GlobalAveragePool": 1}, {"ReduceMean": 1}),
    ("ppocrv4_det/model.onnx", "report_2.2.0.txt", "2.2", {"HardSigmoid": 1}, {}),
    (
        "mobilefacenet/model.onnx",
        "report_2.1.0.txt",
        "2.1",
        {"Conv": 3, "Cast": 3, "Mul": 1, "Add": 1},
        {"QLinearConv": 1, "BatchNormalization": 1},
    ),
]
# Up to 2.2 the table prints hybrid epochs as software too.
HYBRID_EPOCHS = {"Concat", "DepthToSpace", "SpaceToDepth"}
WRAPPERS = {"QuantizeLinear", "DequantizeLinear"}


@cache
def pair(name):
    return load(SHARED / "samples/st-pairs" / name)


@pytest.mark.parametrize(("name", "chip", "sdk", "kind"), THREADS)
def test_only_the_culprit_of_a_thread_fails(name, chip, sdk, kind):
    result = check(load(SHARED / f"cases/threads/{name}.onnx"), resolve(chip, sdk))
    failing = {(node.name, one.kind) for node in result.nodes if not node.wrapper for one in node.findings if one.fails}
    assert failing == {("culprit", kind)}
    assert not any(finding.fails for finding in result.findings)


def test_the_gate_splits_the_graph_on_9_2_alone():
    graph = load(SHARED / "cases/threads/tda4vh_gate.onnx")
    assert check(graph, resolve("tda4vh", "9.2")).partitions == 2
    for target in (resolve("tda4vh", "10.1"), resolve("tda4vh", "9.2", "09_02_07_00")):
        result = check(graph, target)
        assert (result.partitions, findings(result)) == (1, [])


@pytest.mark.parametrize(("name", "rule"), REPORTED.items())
def test_a_report_draws_its_cause(name, rule):
    (case,) = (
        one for one in json.loads((SHARED / "cases/reports/cases.json").read_text()) if one["file"] == f"{name}.onnx"
    )
    result = check(load(SHARED / "cases/reports" / case["file"]), resolve(case["target"], case["sdk"]))
    drawn = next((node.findings for node in result.nodes if node.name == case["node"]), result.findings)
    assert rule in [finding.rule for finding in drawn if finding.fails]


@pytest.mark.parametrize(("name", "report", "sdk", "only_st", "only_ours"), PAIRS)
def test_cpu_operators_match_the_report_of_st(name, report, sdk, only_st, only_ours):
    text = (SHARED / "samples/st-pairs" / name).with_name(report).read_text(errors="replace")
    listed = re.findall(r"(?:-SW- +\(|\| +SW +\|) +(\w+)", text)
    theirs = Counter(op for op in listed if op not in WRAPPERS | HYBRID_EPOCHS)
    nodes = check(pair(name), resolve("stm32n6", sdk)).nodes
    ours = Counter(node.op for node in nodes if node.placement == "cpu" and not node.wrapper)
    assert listed
    assert (theirs - ours, ours - theirs) == (Counter(only_st), Counter(only_ours))


@pytest.mark.parametrize("name", sorted({row[0] for row in PAIRS}))
@pytest.mark.parametrize("sdk", ["2.1", "4.0"])
def test_a_deployed_model_draws_no_defect(name, sdk):
    drawn = findings(check(pair(name), resolve("stm32n6", sdk)))
    # Its scores reach 0.04 on a grid whose step is 1, so they are all 0, on any chip.
    own_faults = ["n6-concat-wipes-out-input"] if name.startswith("yolov8n") else []
    assert [finding.rule for finding in drawn if finding.fails and finding.kind != "fallback"] == own_faults
