"""The identities behind the five forum cases, at any size."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.rewrites.families import fewer, single
from tests.rewrites.harness import declined, op_types, quantized, rewritten
from tests.support import dims, graph

sizes = st.integers(1, 7)
shapes = st.lists(sizes, min_size=1, max_size=4)
opsets = st.sampled_from([11, 13, 18, 21])


@given(
    st.lists(st.sampled_from([(1, 1), (2, 2), (1, 3), (3, 1)]), max_size=3), sizes, sizes, sizes, opsets, st.booleans()
)
def test_matmul_to_mul_sum(batch, rows, depth, columns, opset, is_flipped):
    a, b = [pair[0] for pair in batch] + [rows, depth], [pair[1] for pair in batch] + [depth, columns]
    perm = [*range(len(b) - 2), len(b) - 1, len(b) - 2]
    stored, flip = ([b[axis] for axis in perm], f"Transpose<perm={perm}>") if is_flipped else (b, "Relu")
    text = f"(float[{dims(a)}] a, float[{dims(stored)}] s) => (y) {{ b = {flip}(s) [culprit] y = MatMul(a, b) }}"
    assert not {"MatMul", "Transpose"} & set(op_types(rewritten(graph(text, opset), "matmul-to-mul-sum")))


@pytest.mark.parametrize(("a", "b"), [("5", "5"), ("5", "2,5,3"), ("2,3,5", "5"), ("4,5", "2,5,3")])
def test_matmul_of_vectors_and_unequal_ranks(a, b):
    rewritten(graph(f"(float[{a}] a, float[{b}] b) => (y) {{ [culprit] y = MatMul(a, b) }}"), "matmul-to-mul-sum")


def test_large_matmul_is_split_into_blocks():
    text = "(float[200,128] a, float[128,100] b) => (y) { [culprit] y = MatMul(a, b) }"
    result = rewritten(graph(text), "matmul-to-mul-sum")
    assert max(op.output.size for op in result.ops()) <= 2**20


def test_matmul_with_a_weight_is_left():
    declined(graph("(float[2,3] a) => (y) { [culprit] y = MatMul(a, w) }", w=(3, 4)), "matmul-to-mul-sum", "constant")


@given(shapes, st.floats(-3, 3, width=32), st.sampled_from(["c, x", "x, c", "x, r"]), st.booleans(), opsets)
def test_sub_to_mul_add(shape, constant, operands, is_quantized, opset):
    second = "r = Relu(x)" if "r" in operands else ""
    original = graph(
        f"(float[{dims(shape)}] x) => (y) {{ {second} [culprit] y = Sub({operands}) }}", opset, c=np.float32(constant)
    )
    result = rewritten(quantized(original) if is_quantized else original, "sub-to-mul-add")
    assert not {"Sub", "Neg"} & set(op_types(result))
    assert all(op.is_quantized == is_quantized for op in result.ops())


def test_unsigned_sub_is_left():
    declined(graph("(uint32[3] a, uint32[3] b) => (y) { [culprit] y = Sub(a, b) }"), "sub-to-mul-add", "unsigned")


@given(shapes, st.sampled_from([np.int8, np.uint8]), opsets)
def test_neg_to_mul_stays_fully_quantized(shape, dtype, opset):
    original = quantized(graph(f"(float[{dims(shape)}] x) => (y) {{ [culprit] y = Neg(x) }}", opset), dtype)
    (op,) = rewritten(original, "neg-to-mul").ops()
    assert op.type == "Mul" and op.is_quantized and op.inputs[1].is_quantized


@given(shapes, st.sampled_from(["y = Sub(c, x)", "t = Neg(x) y = Add(c, t)", "t = Mul(x, c) y = Sub(t, c)"]))
def test_affine_to_depthwise(shape, body):
    original = graph(f"(float[{dims(shape)}] x) => (y) {{ [culprit] {body} }}", c=(shape[-1],))
    assert set(op_types(rewritten(original, "affine-to-depthwise"))) <= {"Conv", "Reshape"}


def test_quantized_one_minus_x_as_a_conv():
    original = graph("(float[1,1,1,32] x) => (y) { [culprit] y = Sub(c, x) }", c=np.ones((1, 1, 1, 32)))
    assert op_types(rewritten(quantized(original), "affine-to-depthwise")) == {"Conv": 1}


@given(st.integers(1, 3), sizes, st.sampled_from(["Sub(c, {})", "Mul({}, c)", "Neg({})"]), st.booleans(), opsets)
def test_affine_folds_into_a_neighbouring_conv(groups, width, affine, is_before, opset):
    conv = f"Conv<group={groups}>({{}}, w, b)"
    first, second = (
        (f"[culprit] t = {affine}", f"y = {conv}") if is_before else (f"t = {conv}", f"[culprit] y = {affine}")
    )
    text = f"(float[1,{2 * groups},4,{width}] x) => (y) {{ {first.format('x')} {second.format('t')} }}"
    original = graph(text, opset, w=(2 * groups, 2, 3, 1), b=(2 * groups,), c=(2 * groups, 1, 1))
    assert op_types(rewritten(original, f"affine-into-{'consumer' if is_before else 'producer'}")) == {"Conv": 1}


def test_affine_near_misses():
    text = "(float[1,2,4,4] x) => (y) { [culprit] t = Sub(c, x) y = Conv<pads=[1,1,1,1]>(t, w) }"
    declined(graph(text, c=(1,), w=(2, 2, 3, 3)), "affine-into-consumer", "padding")
    declined(graph(text, c=(1,), w=(2, 2, 3, 3)), "affine-into-producer", "no Conv")
    declined(graph(text, c=(4, 4), w=(2, 2, 3, 3)), "affine-to-depthwise", "more than one axis")


@given(sizes, st.integers(2, 48), st.integers(2, 48), st.sampled_from(["Mul", "Add", "Sub"]), opsets, st.booleans())
def test_broadcast_by_resize(channels, height, width, op_type, opset, is_quantized):
    text = (
        f"(float[1,{channels},{height},{width}] x, float[{channels},1,1] s) => (y) {{ [culprit] y = {op_type}(s, x) }}"
    )
    original = quantized(graph(text, opset)) if is_quantized else graph(text, opset)
    result = rewritten(original, "broadcast-by-resize", max_resize_ratio=4)
    for op in result.ops():
        assert len(op.inputs) <= 2
        assert op.type != "Resize" or op.attrs["scales"] in ((1, 1, 2, 2), (1, 1, 4, 4))
        assert op.type != op_type or op.inputs[0].shape == op.inputs[1].shape


@given(st.lists(st.sampled_from([(3, 3), (1, 5), (6, 1)]), max_size=4), opsets)
def test_broadcast_by_concat(pairs, opset):
    a, b = zip((2, 1), *pairs)
    text = f"(float[{dims(a)}] a, float[{dims(b[1:] or (1,))}] b) => (y) {{ [culprit] y = Mul(a, b) }}"
    last = list(rewritten(graph(text, opset), "broadcast-by-concat").ops())[-1]
    assert last.inputs[0].shape == last.inputs[1].shape


@given(st.lists(st.integers(1, 4), min_size=2, max_size=4), st.data(), opsets)
def test_softmax_by_rows(shape, data, opset):
    shape[0] = 2
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    text = f"(float[{dims(shape)}] x) => (y) {{ [culprit] y = Softmax<axis={axis}>(x) }}"
    result = rewritten(graph(text, opset), "softmax-by-rows")
    assert all(op.output.shape[:3] == (1, 1, 1) for op in result.ops() if op.type == "Softmax")


@given(shapes, st.data(), st.sampled_from([13, 18, 21]))
def test_softmax_to_sigmoid(shape, data, opset):
    axis = data.draw(st.integers(0, len(shape) - 1))
    shape[axis] = 2
    text = f"(float[{dims(shape)}] x) => (y) {{ [culprit] y = Softmax<axis={axis}>(x) }}"
    assert "Softmax" not in op_types(rewritten(graph(text, opset), "softmax-to-sigmoid"))


@given(shapes, st.integers(0, 1), opsets)
def test_softmax_before_argmax_is_dropped(shape, keepdims, opset):
    pick = f"ArgMax<axis=-1, keepdims={keepdims}>"
    text = f"(float[{dims(shape)}] x) => (y) {{ [culprit] p = Softmax<axis=-1>(x) y = {pick}(p) }}"
    assert op_types(rewritten(graph(text, opset), "drop-softmax-before-argmax")) == {"ArgMax": 1}


@pytest.mark.parametrize("name", ["softmax-by-elu", "softmax-by-sigmoids"])
@fewer
@given(st.integers(65, 90), st.sampled_from([2, 3, 19, 23, 200, 700]), st.permutations(range(3)), opsets)
def test_softmax_of_many_rows(name, rows, classes, order, opset):
    shape, axis = [(rows, classes, 2)[at] for at in order], order.index(1)
    if opset < 13:  # it spans all the axes from there on
        shape, axis = [rows, 1, classes], 2
    result = rewritten(single(shape, f"Softmax<axis={axis}>(x)", opset), name)
    assert not {"Softmax", "Exp", "Div"} & set(op_types(result))
    declined(single((64, classes), "Softmax<axis=1>(x)"), name, "at most 64 rows")
    declined(single((rows, 1025), "Softmax<axis=1>(x)"), name, "over 1,024")


@fewer
@given(
    st.sampled_from([1, 3, 131]),
    st.integers(8, 130),
    st.sampled_from([2, 3]),
    st.sampled_from([0.25, 0.5, 2, 3, 8]),
    st.sampled_from(["nearest", "linear"]),
    opsets,
)
def test_resize_to_dilated_convs(channels, length, axis, ratio, mode, opset):
    shape, scales = [1, channels, 3, 3], np.ones(4)
    shape[axis], scales[axis] = length, ratio
    original = single(shape, f'Resize<mode="{mode}">(x, roi, scales)', opset, roi=np.zeros(0), scales=scales)
    result = rewritten(original, "resize-to-dilated-convs")
    assert set(op_types(result)) <= {"Conv", "Pad", "Split", "Concat"}
    assert all(op.attrs["axis"] == 1 for op in result.ops() if op.type in ("Split", "Concat"))
    assert all(op.attrs["group"] <= 1024 for op in result.ops() if op.type == "Conv")


def test_resize_near_misses():
    def along_width(shape, ratio):
        return single(shape, 'Resize<mode="linear">(x, , scales)', scales=np.array([1, 1, 1, ratio], float))

    declined(along_width((1, 2, 4, 1000), 0.095), "resize-to-dilated-convs", "evenly spaced")
    declined(along_width((1, 32, 96, 160), 0.5), "resize-axis-to-conv", "4,096 groups")


def test_softmax_near_misses():
    other_axis = graph("(float[65,3] x) => (y) { [culprit] p = Softmax<axis=1>(x) y = ArgMax<axis=0>(p) }")
    declined(other_axis, "softmax-by-rows", "65 rows")
    declined(other_axis, "softmax-to-sigmoid", "two classes")
    declined(other_axis, "drop-softmax-before-argmax", "along its axis")
    flattening = graph("(float[1,2,2] x) => (y) { [culprit] p = Softmax<axis=1>(x) y = ArgMax<axis=1>(p) }", 11)
    declined(flattening, "drop-softmax-before-argmax", "other axes")
