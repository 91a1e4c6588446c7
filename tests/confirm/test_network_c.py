"""check --log on ST's generated network.c."""

import json
from collections import Counter

import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from npufit.toolchain.logs import read_logs
from npufit.vendors.stedgeai.reports import read_file
from tests.support import SHARED, needs_shared, run_cli
from tests.targets.cases import one, quantized
from tests.toolchains import synthetic

BUILDS = SHARED / "vendor-results/n6-builds"
PLACES = {"pure_hw": "npu", "blob": "npu", "hybrid": "hybrid", "pure_sw": "cpu"}
EPOCHS = st.lists(st.sampled_from(list(PLACES)), min_size=1, max_size=6)
WORK = {
    "pure_hw": "/* Unit= 10 [CONV_ACC_V2 0] */\n/* kind=Conv node=Conv2D_{n} */",
    "hybrid": "/* Unit= 27 [PROCESSOR 0] */\n/* kind=Transpose node=Transpose_{n} */",
    "pure_sw": "/* Unit= 27 [PROCESSOR 0] */\n/* kind=Softmax node=Softmax_{n} */\n"
    "/* Node Softmax_{n} mapped on EmbedNets (INTEGER) as Softmax */\nll_sw_forward_softmax_integer(&info);",
}


def network(flags, scale=0.1, without=()):
    """An epoch for each flag, but for those whose numbers are in `without`."""
    code, rows = [], []
    for n, flag in ((n, flag) for n, flag in enumerate(flags, 1) if n not in without):
        call = "NULL" if flag == "blob" else f"LL_ATON_End_EpochBlock_{n}"
        if flag != "blob":
            code += [f"/* scheduling epoch={n} nodes=1 */", f"static void {call}(void *block)", "{"]
            code += [WORK[flag].format(n=n), "}"]
        rows += ["{", ".start_epoch_block = NULL,", f".end_epoch_block = {call},", f".flags = EpochBlock_Flags_{flag},"]
        rows += [f".epoch_num = {n},", f".last_epoch_num = {n},", "},"]
    lines = [
        *(
            "/*",
            ' * GIT_BRANCH      "STAI-3.0"',
            ' * --onnx-input = "m.onnx"',
            " */",
            "/* scheduling epoch=0 nodes=9 */",
        ),
        *(*code, f"/* scheduling epoch={len(flags) + 1} nodes=1 */", "/* scheduling DONE */"),
        *("const Item *LL_ATON_EpochBlockItems_net(void) {", *rows, "{ .flags = EpochBlock_Flags_last_eb, },", "}"),
        *("const Info *LL_ATON_Internal_Buffers_Info_net(void)", "{"),
        *(f"static const float buff_info_Conv2D_1_out_0_quant_scale[] = {{ {scale} }};", "}"),
    ]
    return "\n".join(lines) + "\n"


def is_taken_for_complete(text):
    reading = read_file("network.c", text)
    return reading is not None and reading.build.built and reading.build.gap is None


@given(EPOCHS, st.sampled_from(["\n", "\r\n"]))
def test_every_epoch_is_read(flags, ending):
    build = read_file("network.c", network(flags).replace("\n", ending)).build
    assert (build.version, build.gap) == ("3.0", None)
    assert [step.placement for step in build.steps] == [PLACES[flag] for flag in flags]


@given(EPOCHS, st.data())
def test_a_cut_or_edited_file_is_never_complete(flags, data):
    text, n = network(flags), data.draw(st.integers(1, len(flags)))
    assert not is_taken_for_complete(text[: data.draw(st.integers(0, len(text) - 2))])
    assert not is_taken_for_complete(text[data.draw(st.integers(1, len(text))) :])
    assert not is_taken_for_complete(network(flags, without=[n]))
    if flags[n - 1] in ("pure_sw", "hybrid"):
        assert not is_taken_for_complete(text.replace(f"Flags_{flags[n - 1]}", "Flags_pure_hw"))
        assert not is_taken_for_complete(text.replace(f"= LL_ATON_End_EpochBlock_{n},", "= NULL,"))
        assert not is_taken_for_complete(text.replace(WORK[flags[n - 1]].format(n=n), ""))


@pytest.mark.parametrize(("scale", "status"), [(0.1, 1), (0.2, 2)])
def test_the_scales_tie_it_to_its_model(tmp_path, scale, status):
    onnx.save(quantized(one("1,8,4,4", "c = Conv(x, w) y = Softmax(c)", w=(8, 8, 1, 1))), tmp_path / "model.onnx")
    (tmp_path / "detector.c").write_text(network(["blob", "pure_sw"], scale))
    (tmp_path / "main.c").write_text('puts("TOOL ERROR: not of ST");')
    result = run_cli("check", tmp_path / "model.onnx", "--log", tmp_path, "--json")
    assert result.exit_code == status
    if status == 1:
        nodes = json.loads(result.stdout)["nodes"]
        assert [node["confirmed"] for node in nodes if not node.get("wrapper")] == ["npu", "cpu"]


def test_a_whole_report_beside_it_counts_alone(tmp_path):
    (tmp_path / "network.c").write_text(network(["pure_sw"]))
    (tmp_path / "report.txt").write_text(synthetic.epoch_table(["HW"]))
    assert read_logs([tmp_path]).build.files == [str(tmp_path / "report.txt")]


@needs_shared
def test_real_files_are_complete_and_hold_the_epochs_of_their_reports():
    for path in BUILDS.glob("*/*_network.c"):
        build, report = read_logs([path]).build, path.with_name(path.name.replace("network.c", "report.txt"))
        assert (build.gap, build.version) == (None, path.name[:3])
        if report.exists():
            listed = [step for step in read_logs([report]).build.steps if step.placement in ("cpu", "hybrid")]
            assert {(s.label, s.op, s.placement) for s in listed} <= {(s.label, s.op, s.placement) for s in build.steps}


@needs_shared
@pytest.mark.parametrize(
    ("folder", "log", "hybrid"),
    [
        (BUILDS / "yolo26_320_qdq_int8_od_coco-person-st", "4.0_network.c", (2, 4, 2, 2)),
        (BUILDS / "yolov11n_micro_224_int8", "4.0_report.txt", (1, 3, 2, 3)),
        (SHARED / "samples/st-pairs/yolov8n_224", "log_4.0.1.txt", (0, 1, 2, 5)),
    ],
)
def test_real_builds_agree_with_the_prediction(folder, log, hybrid):
    result = json.loads(run_cli("check", folder / "model.onnx", "--log", folder / log, "--json").stdout)
    predicted = Counter(node["op"] for node in result["nodes"] if node["predicted"] == "hybrid")
    assert tuple(predicted[op] for op in ("Split", "Transpose", "Resize", "Concat")) == hybrid
    assert result["disagreements"] == []
