"""Behind the loader, a TFLite file is judged, named and handed on in its own terms."""

import json
import shutil
import sys

import numpy as np
import pytest

import npufit
from npufit.errors import InputError, ToolchainError
from npufit.graph import load
from npufit.numerics.samples import random_inputs
from tests.support import SHARED, needs_shared
from tests.tflite.files import RELU, File, small_network
from tests.toolchains.standins import Replay

BUILDS = SHARED / "vendor-results/n6-builds"
OPERATORS = [
    (0, "CONV_2D", "conv"),
    (1, "MAX_POOL_2D", "pool"),
    (2, "RESHAPE", "flat"),
    (3, "FULLY_CONNECTED", "scores"),
]
# In the words of TI's source.
DELEGATE_LOG = """\
Supported TIDL layer type --- 1 Tflite layer type --- 3 layer output name---            conv
Unsupported (TIDL check) TIDL layer type --- 2 Tflite layer type --- 17 layer output name---            pool
Supported TIDL layer type --- 38 Tflite layer type --- 22 layer output name---            flat
Supported TIDL layer type --- 6 Tflite layer type --- 9 layer output name---          scores
 Preliminary number of subgraphs:2 , 3 nodes delegated out of 4 nodes
** ALL MODEL CHECK PASSED **
** ALL MODEL CHECK PASSED **
"""


@pytest.fixture
def integer(tmp_path):
    return small_network(tmp_path / "integer.tflite", integer=True)


def between_convs(path, kind, **settings):
    """image[1,6,8,3] > CONV_2D (first) > `kind` (middle) > CONV_2D with RELU (last)"""
    f = File()
    x = f.conv(
        f.input([1, 6, 8, 3], name="image"), np.ones((4, 3, 3, 3), "f"), out=f.tensor([1, 6, 8, 4], name="first")
    )
    x = f.op(kind, x, out=f.tensor([1, 6, 8, 4], name="middle"), **settings)
    return f.save(path, f.conv(x, np.ones((2, 1, 1, 4), "f"), out=f.tensor([1, 6, 8, 2], name="last"), activation=RELU))


def rules(result):
    return {node.index: [one.rule for one in node.findings] for node in result.nodes if node.findings}


@pytest.mark.parametrize("target", ["stm32n6", "tda4vh@8.6", "tda4vh"])
def test_there_is_one_entry_for_each_operator_and_layout_costs_nothing(integer, target):
    result = npufit.check(integer, target)
    assert [(node.index, node.op, node.name) for node in result.nodes] == OPERATORS
    assert (result.whole, result.partitions, rules(result)) == (True, 1, {})
    assert [one.rule for one in result.findings] == []  # such as those on the opset, or on QDQ before 9.1
    assert set(result.subgraphs[0].nodes) <= {name for _, _, name in OPERATORS}
    assert "_layout" not in result.to_html() + result.to_text(verbose=True)


def test_tidl_has_its_own_list_and_the_onnx_flow_is_the_way_out(tmp_path):
    path = between_convs(tmp_path / "m.tflite", "HARD_SWISH")
    result = npufit.check(path, "tda4vh", accept="tidl-tflite-unsupported-operator@#1")
    assert (rules(result), result.partitions, result.ok) == ({1: ["tidl-tflite-unsupported-operator"]}, 2, True)
    assert "middle (#1 HARD_SWISH)" in result.to_text()
    fixed = npufit.fix(path, "tda4vh")
    assert (fixed.before.whole, fixed.after.whole, fixed.keep_original) == (False, True, False)


def test_findings_show_shapes_and_axes_as_the_file_has_them(tmp_path):
    path = between_convs(tmp_path / "m.tflite", "SOFTMAX", options="Softmax", beta=1.0)
    assert "1x6x8x4" in npufit.check(path, "tda4vh@8.6").nodes[1].findings[0].message


def test_a_fused_activation_follows_its_operator_to_the_cpu(tmp_path):
    f = File()
    out = f.tensor([1, 2, 2, 4], name="conv")
    f.save(
        tmp_path / "m.tflite",
        f.conv(f.input([1, 6, 6, 3]), np.ones((4, 3, 3, 3), "f"), out=out, stride=3, activation=RELU),
    )
    result = npufit.check(tmp_path / "m.tflite", "am62a")
    assert ([node.placement for node in result.nodes], result.partitions) == (["cpu"], 0)


def test_layout_nodes_do_not_make_a_float_file_pass_for_quantised(tmp_path):
    result = npufit.check(small_network(tmp_path / "float.tflite"), "stm32n6")
    assert ([one.rule for one in result.findings], rules(result)) == (["n6-float-model"], {})


def test_tidl_is_not_known_to_take_float16_weights(tmp_path):
    f = File()
    weight = f.op("DEQUANTIZE", np.ones((4, 1, 1, 3), np.float16), out=f.tensor([4, 1, 1, 3]))
    f.save(tmp_path / "m.tflite", f.conv(f.input([1, 6, 6, 3]), weight, out=f.tensor([1, 6, 6, 4])))
    assert [node.placement for node in npufit.check(tmp_path / "m.tflite", "tda4vh").nodes] == ["folded", "unknown"]


def test_a_toolchain_that_reads_no_tflite_is_no_quiet_pass(integer):
    result = npufit.check(integer, "sm8650")
    assert (result.whole, result.right, {node.placement for node in result.nodes}) == (None, None, {"unknown"})
    assert any("reads no TFLite file" in note for note in result.notes)


@pytest.mark.parametrize(
    ("target", "option"), [("stm32mp25", "--cut-output-tensors 1"), ("tda4vh", "'deny_list:layer_name': 'middle,last'")]
)
def test_a_custom_operator_is_on_the_cpu_and_is_cut_off_in_the_vendors_words(tmp_path, target, option):
    path = between_convs(tmp_path / "m.tflite", "MyFilter")
    assert load(path).source.imported.tensors["first"].position == 1
    assert npufit.check(path, target).nodes[1].placement == "cpu"
    parted = npufit.split(path, target, at="#0")
    assert ([one.text for one in parted.options], parted.head_check.right) == ([option], True)


def test_fix_says_when_to_keep_the_file(integer):
    fixed = npufit.fix(integer, "stm32n6", keep="#0")
    assert (fixed.keep_original, fixed.after.nodes[0].index) == (True, None)
    assert "Keep your TFLite file" in fixed.to_text()


def test_tidls_log_and_artifacts_name_operators_by_tensor_and_by_index(integer, tmp_path):
    (tmp_path / "compile.log").write_text(DELEGATE_LOG)
    (tmp_path / "allowedNode.txt").write_text("2\n1\n0\n2\n2\n3\n")
    for log in ("compile.log", "allowedNode.txt"):
        result = npufit.check(integer, "tda4vh", log=tmp_path / log)
        assert [(node.index, node.confirmed) for node in result.nodes] == list(enumerate(["npu", "cpu", "npu", "npu"]))
        assert ([one.node for one in result.disagreements], result.partitions) == ([None, "pool"], 2)
    (tmp_path / "allowedNode.txt").write_text("1\n2\n0\n7\n")
    with pytest.raises(InputError, match="another model"):
        npufit.check(integer, "tda4vh", log=tmp_path / "allowedNode.txt")


def test_tidls_delegate_gets_the_file_and_its_scales(integer, tmp_path, monkeypatch):
    replay = Replay(tmp_path, monkeypatch).install_tidl()
    with pytest.raises(ToolchainError, match="cannot open shared object"):
        npufit.check(integer, "tda4vh", run=True)
    shutil.rmtree(replay.folder / "artifacts")
    for name in ("tools/tidl_model_import_tflite.so", "artifacts/2_tidl_net.bin", "artifacts/9_tidl_net.bin"):
        replay.add(name, "")
    replay.add("artifacts/allowedNode.txt", "2\n1\n0\n2\n2\n3\n")
    replay.add("compile.log", DELEGATE_LOG)
    result = npufit.check(integer, "tda4vh", run=True, inputs=random_inputs(load(integer)))
    assert [call["library"] for call in replay.calls] == ["tidl_model_import_tflite.so", "libtidl_tfl_delegate.so"]
    assert replay.calls[0]["advanced_options:quantization_scale_type"] == 3
    assert (result.nodes[1].confirmed, result.right, result.reference) == ("cpu", True, "LiteRT")


def test_traces_line_up_in_the_files_layout_and_in_tidls(integer, tmp_path):
    graph = load(integer)
    file, feeds = graph.source.imported, random_inputs(graph)
    healthy = feeds | file.run(feeds, ["conv", "pool", "scores"])
    result = npufit.compare(integer, traces={str(file.tensors[name].position): one for name, one in healthy.items()})
    assert (result.verdict, result.harness, [layer.index for layer in result.layers]) == ("match", [], [0, 1, 3])

    # 4x4x4 has the same shape in either layout.
    faulty = healthy | {"conv": np.roll(healthy["conv"], 1, axis=2)}
    faulty |= file.run({"conv": faulty["conv"]}, ["pool", "scores"])
    (tmp_path / "layer_info.txt").write_text("0 0 image\n1 1 conv\n2 2 pool\n")
    for number, name in enumerate(["image", "conv", "pool"]):
        array = np.moveaxis(file.tensors[name].quant.dequantize(faulty[name]), -1, 1)
        _, channels, height, width = array.shape
        array.tofile(tmp_path / f"tidl_trace_{number:04}_00001_{channels:05}_{width:05}x{height:05}_float.bin")
    culprits = npufit.compare(integer, traces=tmp_path).culprits
    assert [(one.index, one.op, one.nodes) for one in culprits] == [(0, "CONV_2D", ["conv"])]


def test_a_fault_of_the_tflite_route_alone_is_blamed_on_no_layer_of_the_onnx_form(integer, tmp_path):
    feeds = random_inputs(load(integer))
    right = load(integer).source.imported.run(feeds, ["scores"])["scores"]
    np.savez(tmp_path / "model.onnx.npz", scores=right)
    np.savez(tmp_path / "model.tflite.npz", scores=np.zeros_like(right))
    script = (
        "import sys, shutil, os; shutil.copy(sys.argv[3] + '/' + os.path.basename(sys.argv[1]) + '.npz', sys.argv[2])"
    )
    runner = f'{sys.executable} -S -c "{script}" {{model}} {{outputs}} {tmp_path}'
    result = npufit.compare(integer, runner=runner, inputs=feeds)
    assert (result.verdict, result.toolchain_calls, [one.located for one in result.culprits]) == (
        "mismatch",
        2,
        [False],
    )
    assert any("as ONNX does better" in note for note in result.notes)


def test_viewers_get_the_files_operators(integer, tmp_path):
    npufit.check(integer, "stm32n6", model_explorer=tmp_path / "data.json", netron=tmp_path / "copy.onnx")
    assert list(json.loads((tmp_path / "data.json").read_text())["results"]) == [name for _, _, name in OPERATORS]
    assert load(tmp_path / "copy.onnx").node("pool").proto.doc_string.startswith("npufit: #1 MAX_POOL_2D, npu")


@needs_shared
def test_sts_report_of_a_tflite_file_confirms_its_operators():
    folder = BUILDS / "fall_guard_st_ssd_mobilenet_v1_256v2"
    result = npufit.check(folder / "model.tflite", log=folder / "2.1_network_c_info.json")
    assert [node.index for node in result.nodes if node.confirmed == "cpu"] == [85, 103, 121, 139, 147]
    assert result.disagreements == []
    with pytest.raises(InputError, match="another model"):  # it has no signature, but its layers carry indices
        npufit.check(folder / "model.tflite", log=BUILDS / "spatial_cnn_int8/2.2_report.txt")
