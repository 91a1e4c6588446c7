"""check --log on synthetic logs."""

import hashlib
import json

import numpy as np
import pytest

from npufit.graph import save
from tests.support import graph, run_cli
from tests.toolchains import synthetic

TWO_SOFTMAXES = """(float[1,4,6,6] x, float[1,9] v) => (float[1,4,6,6] y, float[1,9] w) {
    [planes] y = Softmax(x)
    [flat] w = Softmax(v)
}"""
INT8_PAIR = """(int8[1,8] x) => (int8[1,8] y) {
    xr = DequantizeLinear(x, s, z)
    [one] a = HardSigmoid(xr)
    aq = QuantizeLinear(a, s, z)
    ar = DequantizeLinear(aq, s, z)
    [two] "/two/out.0" = HardSigmoid(ar)
    y = QuantizeLinear("/two/out.0", s, z)
}"""
ISLAND = ["HW", ("SW", "DequantizeLinear"), ("SW", "HardSigmoid"), ("SW", "QuantizeLinear")]


@pytest.fixture
def check(tmp_path):
    def run(text, files, *options, **weights):
        path, folder = tmp_path / "model.onnx", tmp_path / "logs"
        save(graph(text, **weights), path)
        signature = hashlib.md5(path.read_bytes()).hexdigest()
        for name, content in ({"log.txt": files} if isinstance(files, str) else files).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(content.replace("SIGNATURE", signature))
        ran = run_cli("check", path, "--log", folder, *options, "--json")
        ran.text = " ".join(run_cli("check", path, "--log", folder, *options).stdout.split())
        ran.json = json.loads(ran.stdout) if ran.exit_code < 2 else None
        ran.nodes = {node["name"]: node for node in ran.json["nodes"]} if ran.json else {}
        return ran

    return run


@pytest.fixture
def check_int8(check):
    return lambda files, *options: check(INT8_PAIR, files, *options, s=np.float32(0.1), z=np.int8(0))


def rules(holder):
    return [finding["rule"] for finding in holder["findings"]]


@pytest.mark.parametrize(
    "files",
    [
        synthetic.TIDL_9,
        synthetic.TIDL_10,
        synthetic.TIDL_ARTIFACTS,
        synthetic.TIDL_ARTIFACTS | {"log.txt": synthetic.TIDL_9},
        {name: synthetic.TIDL_ARTIFACTS[name] for name in ("allowedNode.txt", "onnxrtMetaData.txt")},
    ],
    ids=["9", "10", "artifacts", "both", "indices"],
)
def test_the_toolchain_outranks_a_prediction_of_the_npu(check, files):
    ran = check(synthetic.GATED, files, "-t", "tda4vh", "--sdk", "10.1")
    gate = ran.nodes["gate"]
    assert (gate["predicted"], gate["confirmed"], gate["placement"], gate["basis"]) == ("npu", "cpu", "cpu", "stated")
    assert rules(gate) == ["toolchain-fallback"]
    assert [ran.nodes[name]["confirmed"] for name in ("first", "last")] == ["npu", "npu"]
    assert (ran.json["claim"], ran.json["partitions"], ran.json["predicted"]["partitions"]) == ("confirmed", 2, 1)
    assert [one["node"] for one in ran.json["disagreements"]] == [None, "gate"]
    assert ran.exit_code == 1
    assert "gate: Mul: predicted on the NPU, really on the CPU" in ran.text


def test_the_toolchain_refutes_a_predicted_fallback(check):
    log = "Final number of subgraphs created are : 1, - Offloaded Nodes - 3, Total Nodes - 3"
    ran = check(synthetic.GATED, log, "-t", "tda4vh", "--sdk", "9.2")
    assert (ran.nodes["gate"]["predicted"], ran.nodes["gate"]["placement"], rules(ran.nodes["gate"])) == (
        "cpu",
        "npu",
        [],
    )
    assert (ran.exit_code, ran.json["whole"], ran.json["partitions"]) == (0, True, 1)
    assert ran.json["disagreements"][1]["rules"]


def test_the_version_comes_from_the_log_and_the_chip_may_be_unknown(check):
    assert check(synthetic.GATED, synthetic.TIDL_10, "-t", "tda4vh").json["sdk"] == "10.1"
    ran = check(synthetic.GATED, synthetic.TIDL_10)
    assert (ran.json["target"], ran.nodes["gate"]["placement"], ran.json["disagreements"]) == (None, "cpu", [])


def test_totals_alone_make_the_predicted_node_only_likely(check):
    log = "Final number of subgraphs created are : 2, - Offloaded Nodes - 2, Total Nodes - 3"
    assert check(synthetic.GATED, log, "-t", "tda4vh", "--sdk", "9.2").nodes["gate"]["basis"] == "likely"
    ran = check(synthetic.GATED, log, "-t", "tda4vh", "--sdk", "10.1")
    assert (ran.exit_code, rules(ran.json), ran.nodes["gate"]["confirmed"]) == (1, ["toolchain-fallback-unnamed"], None)


def test_an_old_checkers_error_is_the_reason_for_a_fallback(check):
    ran = check(
        TWO_SOFTMAXES, "ERROR: [TIDL_SoftMaxLayer] y too wide\nUnsupported (TIDL check) TIDL layer type --- Softmax"
    )
    assert (ran.nodes["planes"]["reason"], ran.nodes["flat"]["confirmed"], ran.json["right_because"]) == (
        "y too wide",
        None,
        "not-run",
    )


def test_a_subgraphs_input_is_not_taken_for_its_work(check):
    files = {name: text for name, text in synthetic.TIDL_ARTIFACTS.items() if "layer_info" in name}
    files["tidl_trace_subgraph_1_perf.csv"] = "Layer, Layer Cycles\n2, 4321\n"
    ran = check(synthetic.GATED, files)
    assert [node["confirmed"] for node in ran.nodes.values()] == ["npu", None, "npu"]
    assert ran.nodes["last"]["cycles"] == 4321


def test_a_misleading_message_is_explained_on_its_node(check):
    log = "SUGGESTION: [TIDL_ResizeLayer] y Resize Layer with non-symmetric resize ratio is not optimal."
    text = "(float[1,2,4,4] x) => (float[1,2,2,4] y) { [halve] y = Resize(x, , scales) }"
    ran = check(text, log, scales=np.float32([1, 1, 0.5, 1]))
    assert (ran.exit_code, [one["kind"] for one in ran.nodes["halve"]["findings"]]) == (1, ["wrong-result"])


def test_a_message_without_a_name_finds_the_node_that_fits(check):
    ran = check(TWO_SOFTMAXES, "[C7x_1 ] 1.0 s: Output Transpose is not supported on this device")
    assert (rules(ran.nodes["planes"]), rules(ran.nodes["flat"])) == (["tidl-log-output-transpose"], [])
    assert (ran.exit_code, ran.json["toolchain"]["platform"]) == (1, "board")


def test_an_emulator_does_not_clear_a_defect_of_boards(check):
    log = "subgraphs created are : 1, - Offloaded Nodes - 2, Total Nodes - 2\nREF_ONLY FLOW\nALL MODEL CHECK PASSED"
    ran = check(TWO_SOFTMAXES, log, "-t", "tda4vm", "--sdk", "9.2")
    assert (ran.exit_code, ran.json["right"]) == (1, False)
    assert "tidl-softmax-not-flat" in rules(ran.nodes["planes"])


def test_an_epoch_that_fits_two_nodes_blames_neither(check_int8):
    ran = check_int8(synthetic.epoch_table(ISLAND))
    assert (ran.json["target"], ran.json["sdk"], ran.exit_code) == ("stm32n6", "2.2", 1)
    assert (ran.nodes["one"]["confirmed"], ran.nodes["two"]["confirmed"]) == (None, None)
    assert "among one, two" in ran.json["findings"][0]["message"]


def test_the_json_files_name_the_node_and_timings_give_its_cost(check_int8):
    epochs = [
        ("NODE_HW", "HardSigmoid_2", "HardSigmoid"),
        ("NODE_SW", "DequantizeLinear_inserted_id7", "DequantizeLinear"),
        ("NODE_SW", "HardSigmoid_5", "HardSigmoid"),
        ("NODE_SW", "QuantizeLinear_inserted_id8", "QuantizeLinear"),
    ]
    files = {
        "network_c_info.json": synthetic.c_info(epochs, "SIGNATURE"),
        "m_OE_3_3_1_Q.json": synthetic.name_table({"HardSigmoid_5": "_two_out_0"}, "SIGNATURE"),
        "validate.txt": synthetic.timings([("", 1), ("SW", 0.25), ("SW", 2), ("SW", 0.5)]),
    }
    ran = check_int8(files)
    assert (ran.nodes["one"]["confirmed"], ran.nodes["two"]["confirmed"]) == ("npu", "cpu")
    assert (ran.nodes["two"]["milliseconds"], ran.json["toolchain"]["platform"]) == (2.75, "board")


def test_timings_of_another_build_are_left_out(check_int8):
    ran = check_int8(synthetic.epoch_table(["HW", "HW"]) + synthetic.timings([("", 1), ("SW", 2)]))
    assert (ran.exit_code, ran.json["toolchain"]["milliseconds"]) == (0, None)
    assert "another build" in ran.text


def test_a_table_that_is_cut_short_is_no_pass(check_int8):
    ran = check_int8(synthetic.epoch_table(ISLAND).partition("epoch 2")[0])
    assert (ran.exit_code, ran.nodes["one"]["confirmed"]) == (1, None)


@pytest.mark.parametrize(("l2r", "cos", "status"), [(0.07, 0.9975, 0), (146.49, -0.857, 1)])
def test_the_evaluation_report(check_int8, l2r, cos, status):
    report = f"Output acc rmse mae l2r mean std snr nse cos tensor\nX-cross #1 n.a. 1 1 {l2r} 0 1 30 0.9 {cos} 'y'"
    ran = check_int8(synthetic.epoch_table(["HW"]) + report)
    assert (ran.exit_code, rules(ran.json)) == (status, ["toolchain-wrong-output"] * status)


@pytest.mark.parametrize(
    ("files", "options", "cause"),
    [
        (synthetic.epoch_table(["HW"]) + "model_hash : 0x" + "a" * 32, [], "signature"),
        ({"c_info.json": synthetic.c_info([("NODE_HW", "Relu_1", "Relu")], "a" * 32)}, [], "signature"),
        (synthetic.epoch_table(["HW"]) + "1 stranger (Conv) [b:1,c:2]", [], "another model"),
        (synthetic.TIDL_10.replace("gate", "stranger"), [], "another model"),
        ({"allowedNode.txt": "1\n1\n70\n"}, [], "another model"),
        (synthetic.TIDL_10, ["-t", "stm32n6"], "Change or leave out -t"),
        ({"a.txt": synthetic.TIDL_10, "b.txt": synthetic.epoch_table(["HW"])}, [], "different vendors"),
        ({"a.txt": synthetic.epoch_table(ISLAND), "b.txt": synthetic.epoch_table(["HW"])}, [], "different builds"),
        ({"c_info.json": synthetic.c_info([], "a" * 32)[:90]}, [], "cut off"),
        ("Dear diary", [], "nothing that it knows"),
        (synthetic.TIDL_10, ["--run"], "Choose one"),
    ],
)
def test_refusals(check, files, options, cause):
    ran = check(synthetic.GATED, files, *options)
    assert (ran.exit_code, ran.stdout, len(ran.stderr.splitlines())) == (2, "", 1)
    assert cause in ran.stderr


def test_a_log_is_read_without_its_model(tmp_path):
    (tmp_path / "log.txt").write_text(synthetic.TIDL_10.replace("gate", "ga\x07te"))
    ran = run_cli("check", "--log", tmp_path / "log.txt")
    assert ran.exit_code == 1
    assert "ga\\x07te" in ran.stdout
    assert "Not this one" in ran.stdout
