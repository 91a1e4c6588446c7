import ast
import errno
import json
import os
import pickle
import shlex

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from npufit.api import splitting
from npufit.api.fixing import fix_graph
from npufit.api.splitting import head_and_tail as split
from npufit.errors import InputError
from npufit.graph import load, to_proto
from npufit.numerics.reference import run
from npufit.numerics.samples import random_inputs
from npufit.prediction.boundary import best_boundary
from npufit.prediction.judge import Judge
from npufit.rules.schema import Profile, Rule
from npufit.rules.target import resolve
from tests.rewrites.harness import op_types, quantized
from tests.support import graph, model, run_cli

DETECTOR = """(float[1,3,16,16] image, float[1] threshold) => (int64[?,3] picked, float[1,8,16,16] features) {
    [stem] features = Conv<pads = [1, 1, 1, 1]>(image, w)
    [box_conv] box_map = Conv(features, wb)
    [score_conv] logits = Conv(features, ws)
    [squash] score_map = Sigmoid(logits)
    [box_view] boxes = Reshape(box_map, box_shape)
    [score_view] scores = Reshape(score_map, score_shape)
    [nms] picked = NonMaxSuppression(boxes, scores, limit, threshold)
}"""
WEIGHTS = {"w": (8, 3, 3, 3), "wb": (4, 8, 1, 1), "ws": (1, 8, 1, 1)}
WEIGHTS |= {"box_shape": [1, 256, 4], "score_shape": [1, 1, 256], "limit": [5]}
CLASSIFIER = """(float[1,4,8,8] x) => (float[1,4,8,8] y) {
    [conv] a = Conv(x, w) [relu] b = Relu(a) [softmax] c = Softmax<axis = 1>(b) [gain] y = Mul(c, b)
}"""


def detector():
    return graph(DETECTOR.replace(", float[1] threshold", "").replace(", threshold", ""), **WEIGHTS)


def classifier():
    return quantized(graph(CLASSIFIER, w=(4, 4, 1, 1)))


def refusing(op, **when):
    known = {"evidence": "measured", "source": "test"}
    refusal = Rule(id=f"no-{op}", message="no", ops=[op], when=when, placement="cpu", kind="fallback", **known)
    return Profile(rule=[refusal, Rule(id=f"all-but-{op}", placement="npu", **known)])


def assert_together_equal(original, parts):
    feeds = random_inputs(original, 7)
    head, tail = (load(to_proto(part)) for part in (parts.head, parts.tail))
    actual = run(tail, feeds | run(head, feeds))
    assert tail.outputs == original.outputs
    for name, expected in run(original, feeds).items():
        np.testing.assert_array_equal(actual[name], expected, strict=True)


def test_without_a_target_the_head_ends_before_nms():
    original = detector()
    parts = split(original)
    assert op_types(parts.tail) == {"NonMaxSuppression": 1}
    assert set(parts.head.outputs) == {"features", "boxes", "scores"}
    assert parts.result.equivalent
    assert_together_equal(original, parts)


def test_a_quantised_model_crosses_as_codes_and_its_head_is_whole():
    original = classifier()
    parts = split(original, resolve("stm32n6"))
    assert [(one.name, one.dtype) for one in parts.result.boundary] == [("b_Q_out", "int8")]
    assert parts.result.head_check.whole
    assert all(op.is_quantized for op in parts.tail.ops())
    assert_together_equal(original, parts)


def test_codes_that_the_toolchain_does_not_take_at_a_boundary_cross_as_float():
    parts = split(classifier(), resolve("tda4vh"), at=["b_Q_out"])
    assert parts.head.outputs == ("b_Q_out",)  # a name is always honoured
    rules = [refusing("Softmax")]
    assert split(classifier(), resolve("tda4vh", profiles=rules)).head.outputs == ("b",)


@pytest.mark.parametrize("name", ["a_raw", "a_Q_out", "a"])
def test_a_named_cut_anywhere_around_q_and_dq_keeps_the_head_quantised(name):
    original = classifier()
    parts = split(original, at=[name])
    assert parts.head.outputs == (name,)
    assert [op.is_quantized for op in parts.head.ops()] == [True]
    assert_together_equal(original, parts)


def test_a_skip_connection_crosses_too():
    parts = split(graph(CLASSIFIER, w=(4, 4, 1, 1)), at=["softmax"])
    assert parts.head.outputs == ("c", "b")


def test_a_light_operator_that_swells_the_boundary_goes_to_the_tail():
    text = """(float[1,256,8,8] x) => (y) {
        wide = Conv(x, w) small = Conv(wide, v) large = Resize(small, "", scales) y = NonZero(large)
    }"""
    boundary = best_boundary(graph(text, w=(256, 256, 1, 1), v=(1, 256, 1, 1), scales=[1.0, 1, 4, 4]))
    assert boundary.tensors == ["small"]


def test_the_head_does_not_end_in_an_operator_that_fails_as_an_output():
    original = detector()
    rules = [refusing("NonMaxSuppression"), refusing("Reshape", **{"out0.graph_output": True})]
    boundary = best_boundary(original, Judge(resolve(None, profiles=rules), original))
    assert set(boundary.tensors) == {"features", "box_map", "score_map"}


@given(st.data())
def test_any_cut_of_any_graph_equals_the_original(data):
    names, lines = ["x", "z"], []
    for index in range(data.draw(st.integers(2, 8))):
        op = data.draw(st.sampled_from(["Add", "Mul", "Max"]))
        lines.append(f"t{index} = {op}({data.draw(st.sampled_from(names))}, {names[-1]})")
        names.append(f"t{index}")
    early = data.draw(st.sampled_from(names[2:-1]))
    original = graph(f"(float[2,3] x, float[2,3] z) => ({names[-1]}, {early}) {{ {' '.join(lines)} }}")
    if data.draw(st.booleans()):
        original = quantized(original)
    at = data.draw(st.lists(st.sampled_from(names[2:-1]), min_size=1, max_size=2))
    assert_together_equal(original, split(original, at=at))


def test_an_operator_without_operands_can_be_in_the_head():
    text = "(float[4] x) => (y) { none = SequenceEmpty() s = SequenceInsert(none, x) a = SequenceAt(s, k) y = Neg(a) }"
    original = graph(text, k=0)
    assert_together_equal(original, split(original, at=["a"]))


def test_the_head_ends_before_a_shape_that_the_data_decides():
    subject = graph("(float[4] x, int64[1] n) => (y) { a = Relu(x) [tile] t = Tile(a, n) y = Neg(t) }")
    boundary = best_boundary(subject)
    assert (boundary.tensors, [node.name for node in boundary.obstacles]) == (["a"], ["tile"])


def test_a_cut_that_changed_the_results_is_refused(monkeypatch):
    make = splitting._part
    wrong = graph("(float[1,4,8,8] b) => (float[1,4,8,8] y) { y = Neg(b) }")
    monkeypatch.setattr(
        splitting, "_part", lambda whole, nodes, outputs: wrong if "y" in outputs else make(whole, nodes, outputs)
    )
    with pytest.raises(InputError, match="would change 'y'"):
        split(graph(CLASSIFIER, w=(4, 4, 1, 1)), at=["b"])


def renamed(names):
    proto = to_proto(graph(CLASSIFIER, w=(4, 4, 1, 1)))
    del proto.graph.value_info[:]
    for node in proto.graph.node:
        node.name = names.get(node.name, node.name)
        node.input[:], node.output[:] = ([names.get(name, name) for name in side] for side in (node.input, node.output))
    return load(proto)


def test_vendor_options_keep_odd_names_as_text():
    subject = renamed({"b": "$(b);'", "gain": "it's"})
    (option,) = split(subject, resolve("stm32n6"), at=["relu"]).result.options
    assert shlex.split(option.text) == ["--cut-output-tensors", "$(b);'"]
    (option,) = split(subject, resolve("tda4vh"), at=["relu"]).result.options
    assert ast.literal_eval(f"{{{option.text}}}") == {"deny_list:layer_name": "softmax,it's"}


@pytest.mark.parametrize("name", ["a,b", "a b"])
def test_a_name_that_a_list_cannot_hold_gives_no_option(name):
    (option,) = split(renamed({"gain": name}), resolve("tda4vh"), at=["relu"]).result.options
    assert option.text is None
    assert repr(name) in option.caveat


def test_fix_recommends_the_same_cut():
    fixed, result = fix_graph(detector(), resolve("tda4vh"))
    (option,) = split(fixed, resolve("tda4vh")).result.options
    assert "npufit split" in result.advice[0]
    assert f"  {option.text}" in json.loads(result.to_json())["advice"]
    assert f"\n  {option.text}\n" in pickle.loads(pickle.dumps(result)).to_text()
    assert "nms" in option.text


@pytest.fixture
def saved(tmp_path):
    proto = model(DETECTOR, **WEIGHTS)
    onnx.helper.set_model_props(proto, {"classes": "face"})
    onnx.save(proto, tmp_path / "model.onnx")
    np.savez(tmp_path / "data.npz", image=np.ones((1, 3, 16, 16), np.float32), threshold=np.float32([0.5]))
    return tmp_path / "model.onnx"


@pytest.mark.parametrize(("output", "head"), [("new/parts", "new/parts/head.onnx"), ("m.onnx", "m_head.onnx")])
def test_the_command_writes_both_models_and_can_run_again(saved, output, head):
    for _ in range(2):
        result = run_cli("split", saved, "-o", saved.parent / output, "--inputs", saved.parent / "data.npz", "--json")
        assert result.exit_code == 0, result.output
    report = json.loads(result.stdout)
    assert report["head"]["path"] == str(saved.parent / head)
    assert report["tail"]["inputs"][0] == "threshold"
    for part in ("head", "tail"):
        written = onnx.load(report[part]["path"])
        onnx.checker.check_model(written, full_check=True)
        assert written.metadata_props[0].value == "face"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--at", "boxs"], "Did you mean 'boxes'"),
        (["--at", "image"], "an input of the model"),
        (["--at", "w"], "a constant"),
        (["--at", "picked"], "nothing to cut"),
    ],
)
def test_a_bad_cut_writes_nothing(saved, arguments, message):
    result = run_cli("split", saved, "-o", saved.parent / "parts", *arguments)
    assert (result.exit_code, message in result.stderr) == (2, True)
    assert not (saved.parent / "parts").exists()


@pytest.mark.parametrize("is_input", [True, False])
def test_a_file_of_the_users_is_never_overwritten(saved, is_input):
    theirs = saved.with_name("tail.onnx")
    theirs.write_bytes(saved.read_bytes())
    result = run_cli("split", theirs if is_input else saved, "-o", saved.parent)
    assert result.exit_code == 2
    assert theirs.read_bytes() == saved.read_bytes()
    assert not saved.with_name("head.onnx").exists()


def test_a_failed_write_leaves_no_folder(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    onnx.save(model(DETECTOR, **WEIGHTS), tmp_path / "model.onnx")
    monkeypatch.setattr(os, "fsync", full_disk)
    done = run_cli("split", tmp_path / "model.onnx", "-o", tmp_path / "new/parts")
    assert done.exit_code == 2 and f"Cannot write {tmp_path / 'new/parts/head.onnx'}: No space" in done.stderr
    assert list(tmp_path.iterdir()) == [tmp_path / "model.onnx"]
