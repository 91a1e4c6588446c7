"""What is handed to the user passes ONNX's checker."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

import npufit
from npufit.errors import InputError
from npufit.graph import Node, Patch, Weight, load, to_proto
from npufit.graph.checker import checked
from tests.support import graph, model

SHRUNK = "(float[1,1,10,10] x) => (float[1,1,H,W] y) { r = Resize(x, , s) [last] y = Relu(r) }"


def test_a_size_on_which_onnx_and_its_runtime_differ_is_not_stated():
    original = model(SHRUNK, s=np.array([1, 1, 0.7, 0.7]))
    onnx.checker.check_model(original, full_check=True)
    with pytest.raises(onnx.shape_inference.InferenceError):
        onnx.checker.check_model(to_proto(load(original)), full_check=True)
    made = [
        npufit.fix(original, "stm32n6").model,
        npufit.quantize(original, "stm32n6", random_inputs=True, fix=False).model,
        *npufit.split(original, at="r").models,
    ]
    for one in made:
        onnx.checker.check_model(one, full_check=True)


def test_a_fault_of_our_own_is_not_written():
    original = load(model("(float[1,1,2,2] x) => (float[1,1,2,2] y) { y = Relu(x) }"))
    with pytest.raises(InputError, match=r"fails ONNX's checker.*Gelu"):
        checked(original.copy(nodes=[Node.make("c", "Gelu", ["x"], ["y"])]), original)


def test_a_fault_of_the_user_s_model_refuses_nothing():
    text = "(float[1,4] x) => (float[1,4] y) { n = LayerNormalization(x, w) y = Relu(n) }"
    original = model(text, 13, w=(4,))
    with pytest.raises(onnx.checker.ValidationError):
        onnx.checker.check_model(original)
    head, _ = npufit.split(original, at="n").models
    assert [node.op_type for node in head.graph.node] == ["LayerNormalization"]


def test_the_checker_writes_nothing_into_the_json(capfd):
    original = load(model("(float[1,1,2,2] x) => (float[1,1,2,2] y) { y = ImageScaler<bias=[0.0]>(x) }", 9))
    assert checked(original, original) is original
    assert not capfd.readouterr().out


def test_a_deprecated_operator_of_the_user_s_refuses_nothing():
    text = "(float[1,2,2] x) => (float[1,2,2] y) { y = GroupNormalization<num_groups=1>(x, w, w) }"
    original = load(model(text, 18, w=(1,)))
    assert to_proto(checked(original, original)) == to_proto(original)


def test_a_cut_at_a_tensor_of_unknown_rank_is_refused():
    text = "(float[1,6] x, int64[1,N] s) => (float[A] y) { f = Squeeze(s) r = Reshape(x, f) y = Reshape(r, flat) }"
    whole = load(model(text, flat=[-1]))
    with pytest.raises(InputError, match="rank of 'r' is not known"):
        checked(whole.copy(outputs=["r"]), whole)


def test_large_weights_are_not_read():
    original = load(model("(float[1,100] x) => (float[1,100] y) { y = MatMul(x, w) }", w=(100, 100)))
    unreadable = Weight(onnx.TensorProto(data_type=onnx.TensorProto.FLOAT, dims=(100, 100), raw_data=b"cut short"))
    made = original.copy(weights={"w": unreadable})
    assert checked(made, original) is made


def test_a_patch_that_is_not_valid_leaves_the_graph_as_it_was():
    subject = graph("(float[2] x) => (y) { [first] a = Relu(x) y = Neg(a) }")
    before, first = to_proto(subject), subject.node("first")
    added = [replace(first, name="new", outputs=("b",)), Node.make("mixed", "Add", ["b", "whole"], ["a"])]
    with pytest.raises(InputError, match="mixed"):
        subject.apply(Patch.at((0,), added, [first], {"whole": Weight(np.array([1, 2]))}))
    assert to_proto(subject) == before
    assert not subject.weights


def test_a_pinned_shape_that_a_branch_cannot_take_is_refused():
    text = """(bool c, float[1,N] x) => (float[1,M] y) { y = If<
        then_branch = a () => (float[1,A] z) { z = MatMul(x, w) },
        else_branch = b () => (float[1,B] z) { z = Relu(x) }>(c) }"""
    original = model(text, w=(4, 3))
    onnx.checker.check_model(npufit.fix(original, "sm8650", shape={"x": (1, 4)}).model, full_check=True)
    with pytest.raises(InputError, match="--shape"):
        npufit.fix(original, "sm8650", shape={"x": (1, 5)})


def test_the_parts_of_a_split_are_restated_where_onnx_misjudges_a_size():
    text = """(float[1,N] x) => (int64[K] y) {
        r = Relu(x) s = Squeeze(r) n = NonZero(s) t = Transpose(n) y = Squeeze(t, second) }"""
    for part in npufit.split(model(text, second=[1]), at="r", shape={"x": (1, 1)}).models:
        onnx.checker.check_model(part, full_check=True)
