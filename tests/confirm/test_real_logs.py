"""check --log on what the vendors' tools really wrote."""

import json
from collections import Counter

import pytest

from npufit.toolchain.logs import read_logs
from tests.support import SHARED, needs_shared, run_cli

pytestmark = needs_shared
SAMPLES = SHARED / "samples"


def check(*arguments):
    ran = run_cli("check", *arguments, "--json")
    return ran.exit_code, json.loads(ran.stdout)


@pytest.mark.parametrize(
    ("file", "version", "epochs", "on_cpu", "hybrid", "status"),
    [
        ("generate-2.0.0-epoch-controller.txt", "2.0.0-20049", 21, 1, 0, 0),
        ("generate-2.1.0-transformer.txt", "2.1.0-20194", 407, 126, 24, 1),
        ("generate-2.2.0-unknown-row.txt", "2.2.0-20266", 95, 4, 22, 0),
        ("generate-3.0.0.txt", "3.0.0-20426", 56, 1, 0, 1),
        ("generate-4.0.0", "4.0.0-20500", 18, 0, 0, 0),
        ("c_info-2.2.0-software-nodes.json", "2.2.0-20266", None, 15, 0, 1),
        ("validate-2.2.0", "2.2.0-20266", 5, 0, 0, 0),
        ("console-4.0.1-yolov8n.txt", "4.0.1-20581", 108, 5, 8, 1),
        ("console-2.2.0-progress-bars.txt", "2.2.0-20266", 5, 0, 0, 0),
    ],
)
def test_st_builds(file, version, epochs, on_cpu, hybrid, status):
    exit_code, result = check("--log", SAMPLES / "st" / file)
    build = result["toolchain"]
    places = Counter(step["placement"] for step in build["steps"])
    assert (build["version"], build["counts"].get("epochs")) == (version, epochs)
    assert (places["cpu"], places["hybrid"], exit_code, result["target"]) == (on_cpu, hybrid, status, "stm32n6")


@pytest.mark.parametrize(
    ("file", "rules"),
    [
        ("st/error-2.2.0-out-of-memory.txt", ["st-log-ir-version", "st-log-out-of-memory"]),
        (
            "st/error-4.0.1-not-implemented.txt",
            ["st-log-malformed-export", "st-log-layer-format", "st-log-not-quantized"],
        ),
        ("tidl/logs/excerpt-8.x-model-check-warning.txt", ["tidl-log-dataflow-null", "toolchain-fallback"]),
    ],
)
def test_failures(file, rules):
    exit_code, result = check("--log", SAMPLES / file)
    assert (exit_code, [finding["rule"] for finding in result["findings"]]) == (1, rules)


@pytest.mark.parametrize(
    ("file", "partitions", "counts", "steps"),
    [
        ("logs/compile-tflite-mobilenetv1.txt", 1, {"npu": 34, "cpu": 0}, 0),
        ("logs/import-9.0-resnet18-onnx.txt", 1, {"cpu": 0}, 0),
        ("logs/infer-9.0-resnet18-onnx.txt", None, {}, 0),
        ("logs/excerpt-8.0-per-node-verdicts.txt", None, {}, 3),
        ("logs/excerpt-8.x-deny-list.txt", 1, {"npu": 48, "cpu": 7}, 1),
        ("logs/layer-cycles-table.txt", None, {}, 8),
        ("tflite-mobilenetv1-tda4vm", 1, {"npu": 34}, 33),
        ("tflite-deeplabv3-tda4vm", 1, {"npu": 81}, None),
    ],
)
def test_tidl(file, partitions, counts, steps):
    build = check("--log", SAMPLES / "tidl" / file)[1]["toolchain"]
    assert (build["partitions"], build["counts"]) == (partitions, counts)
    assert steps in (None, len(build["steps"]))


def test_the_evaluation_report_is_read_by_its_header():
    for file, l2r, cos in [
        ("console-4.0.1-yolov8n.txt", 0.023530848, 0.99973),
        ("validate-2.2.0/network_validate_report.txt", 0.000799048, 1),
    ]:
        metrics = check("--log", SAMPLES / "st" / file)[1]["toolchain"]["accuracy"][0]["metrics"]
        assert (metrics["l2r"], metrics["cos"]) == (l2r, cos)


@pytest.mark.parametrize(
    ("pair", "log", "on_cpu", "costs"),
    [
        ("mobilefacenet", "c_info_2.1.0.json", {"PRelu": 33, "QLinearConv": 1, "BatchNormalization": 1}, {}),
        ("mobilenet_v2_224", "log_2.2.0.txt", {"ReduceMean": 1}, {"node_mean": 0.961}),
        ("ppocrv4_det", ".", {"HardSigmoid": 1}, {}),
        ("stft_tcnn", "report_2.0.0.txt", {"Conv": 6, "Sigmoid": 1}, {}),
        ("yolov8n_224", ".", {"Softmax": 1, "Sub": 1}, {"/model.22/dfl/Softmax": 7.181, "/model.22/Sub": 0.293}),
    ],
)
def test_reports_with_their_models(pair, log, on_cpu, costs):
    folder = SAMPLES / "st-pairs" / pair
    exit_code, result = check(folder / "model.onnx", "--log", folder / log)
    nodes = [node for node in result["nodes"] if node["confirmed"] == "cpu"]
    assert (exit_code, Counter(node["op"] for node in nodes)) == (1, on_cpu)
    assert {node["name"]: node["milliseconds"] for node in nodes if "milliseconds" in node} == costs


@pytest.mark.parametrize("log", ["mobilenet_v2_224/log_4.0.1.txt", "stft_tcnn/report_2.2.0.txt"])
def test_a_report_of_another_model_is_refused(log):
    ran = run_cli("check", SAMPLES / "st-pairs/mobilenet_v2_224/model.onnx", "--log", SAMPLES / "st-pairs" / log)
    assert (ran.exit_code, "another model" in ran.stderr) == (2, True)


def test_a_report_that_ends_before_its_epochs_is_cut_short(tmp_path):
    lines = (SAMPLES / "st/generate-3.0.0.txt").read_bytes().splitlines(keepends=True)
    (tmp_path / "cut.txt").write_bytes(b"".join(lines[:400]))
    for log in (tmp_path / "cut.txt", SAMPLES / "tidl/logs/excerpt-10.0-version-table.txt"):
        ran = run_cli("check", "--log", log)
        assert (ran.exit_code, ran.stdout, "cut short" in ran.stderr) == (2, "", True)


def test_no_whole_log_is_taken_for_a_partial_one():
    patterns = ("samples/st*/**/*.txt", "vendor-results/*-builds/**/*.txt", "vendor-results/*/logs/*.txt")
    logs = [log for pattern in patterns for log in SHARED.glob(pattern) if "perf_sim" not in log.name]
    assert len(logs) > 100
    assert [log for log in logs if read_logs([log]).build.gap] == []


def test_every_build_that_failed_shows_a_crash():
    logs = [*SHARED.glob("vendor-results/*/logs/*.failed.txt")]
    logs.append(SHARED / "vendor-results/n6-builds/baseline_conv2d_32f_7x7_int8/4.0_report.txt")
    assert [log for log in logs if not read_logs([log]).build.shows_crash] == []
