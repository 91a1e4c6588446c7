import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.rewrites.arithmetic import assert_same_on, briefly, flags, opsets, replaced, shapes
from tests.rewrites.harness import declined
from tests.support import dims, graph

PAIRWISE = ["Sum", "Mean", "Max", "Min", "Prod"]
COMPOSITE = ["L1", "L2", "SumSquare", "LogSum", "LogSumExp"]


def reduction(kind, shape, axes, keepdims=1, opset=13):
    if opset >= (13 if kind == "Sum" else 18):
        node, weights = f"Reduce{kind}<keepdims={keepdims}>(x, axes)", {"axes": np.array(axes, np.int64)}
    else:
        node, weights = f"Reduce{kind}<keepdims={keepdims}, axes={list(axes)}>(x)", {}
    return graph(f"(float[{dims(shape)}] x) => (y) {{ [culprit] y = {node} }}", opset, **weights)


@pytest.mark.parametrize(
    ("rewrite_id", "kinds", "is_gone", "in_qdq"),
    [
        ("reduce-to-matmul", ["Sum", "Mean"], True, True),
        ("reduce-to-conv", ["Sum", "Mean"], True, True),
        ("reduce-to-global-pool", ["Mean", "Max"], True, True),
        ("reduce-to-global-pool", ["Sum", "Min"], True, False),
        ("reduce-along-height", PAIRWISE + COMPOSITE, False, False),
        ("reduce-by-halving", PAIRWISE, True, False),
        ("reduce-to-sum", COMPOSITE, True, False),
        ("sum-to-mean", ["Sum"], True, False),
        ("log-sum-to-mean", ["LogSum"], True, False),
        ("reduce-by-opposite", ["Max", "Min"], True, False),
    ],
)
@briefly
@given(shapes, st.data(), flags, opsets)
def test_reductions(rewrite_id, kinds, is_gone, in_qdq, shape, data, keepdims, opset):
    axes = data.draw(st.lists(st.integers(-len(shape), -1), min_size=1, unique=True))
    shape[axes[0]] += 1
    keepdims &= (len(shape), axes) != (4, [-2])
    for kind in kinds:
        gone = [f"Reduce{kind}"] if is_gone else []
        replaced(reduction(kind, shape, axes, keepdims, opset), rewrite_id, *gone, in_qdq=in_qdq)


@pytest.mark.parametrize("rewrite_id", ["reduce-to-matmul", "reduce-to-conv"])
def test_a_long_mean_has_no_subnormal_weights(rewrite_id):
    result = replaced(reduction("Mean", [1, 240, 320, 2], [1, 2]), rewrite_id)
    assert all(op.inputs[1].value.min() > 2**-14 for op in result.ops() if op.type in ("Conv", "MatMul"))


@given(st.sampled_from(PAIRWISE), shapes, flags, opsets)
def test_reduce_axis_by_axis(kind, shape, keepdims, opset):
    result = replaced(reduction(kind, [2, *shape], [0, -1], keepdims, opset), "reduce-axis-by-axis")
    assert all(len(op.attrs["axes"]) == 1 for op in result.ops() if op.type.startswith("Reduce"))


@given(st.sampled_from(PAIRWISE + COMPOSITE), shapes, flags, opsets)
def test_drop_trivial_reduction(kind, shape, keepdims, opset):
    replaced(reduction(kind, [*shape, 1], [-1], keepdims, opset), "drop-trivial-reduction", f"Reduce{kind}")


def test_log_sum_exp_does_not_overflow():
    original = reduction("LogSumExp", [2, 2], [1])
    assert_same_on(original, replaced(original, "reduce-to-sum"), x=np.float32([[500, 499], [-500, -np.inf]]))


def cumsum(shape, axis, settings="", opset=14):
    text = f"(float[{dims(shape)}] x) => (y) {{ [culprit] y = CumSum{settings}(x, axis) }}"
    return graph(text, opset, axis=np.array(axis))


@given(st.sampled_from(["cumsum-to-matmul", "cumsum-by-doubling"]), shapes, st.data(), flags, flags, opsets)
def test_cumsum(rewrite_id, shape, data, exclusive, reverse, opset):
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    shape[axis] += 1
    replaced(cumsum(shape, axis, f"<exclusive={exclusive}, reverse={reverse}>", opset), rewrite_id, "CumSum")


@pytest.mark.parametrize(
    "rewrite_id", ["arg-along-channels", "arg-by-opposite", "arg-last-to-first", "arg-to-reductions"]
)
@briefly
@given(st.sampled_from(["ArgMax", "ArgMin"]), shapes, st.data(), flags, flags, st.sampled_from([13, 18]))
def test_arg_forms_keep_ties(rewrite_id, op_type, shape, data, keepdims, is_last, opset):
    axis, is_last = data.draw(st.integers(-len(shape), -1)), int(is_last or rewrite_id == "arg-last-to-first")
    node = f"{op_type}<axis={axis}, keepdims={keepdims}, select_last_index={is_last}>"
    original = graph(f"(float[{dims(shape)}] x) => (y) {{ [culprit] y = {node}(x) }}", opset)
    tied = np.random.default_rng(0).integers(0, 2, shape).astype(np.float32)
    assert_same_on(original, replaced(original, rewrite_id), x=tied)


@given(shapes, st.data(), opsets)
def test_hardmax_to_argmax(shape, data, opset):
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    text = f"(float[{dims(shape)}] x) => (y) {{ [culprit] y = Hardmax<axis={axis}>(x) }}"
    replaced(graph(text, opset), "hardmax-to-argmax", "Hardmax")


def top_k(shape, axis, k, largest=1, opset=13):
    text = f"(float[{dims(shape)}] x) => (y, i) {{ [culprit] y, i = TopK<axis={axis}, largest={largest}>(x, k) }}"
    return graph(text, opset, k=[k])


@given(shapes, st.data(), flags, opsets)
def test_top_k_keeps_ties(shape, data, largest, opset):
    axis = data.draw(st.integers(-len(shape), len(shape) - 1).filter(lambda axis: (len(shape), axis % 4) != (4, 2)))
    tied = np.random.default_rng(0).integers(0, 2, shape).astype(np.float32)
    for rewrite_id, k in (("top-k-along-height", data.draw(st.integers(1, shape[axis]))), ("top-1-to-argmax", 1)):
        original = top_k(shape, axis, k, largest, opset)
        assert_same_on(original, replaced(original, rewrite_id), x=tied)


def test_near_misses():
    declined(top_k([1, 2, 3, 4], -2, 2), "top-k-along-height", "already")
    declined(top_k([5], 0, 2), "top-1-to-argmax", "more than one")
    for rewrite_id in (
        "reduce-to-matmul",
        "reduce-to-conv",
        "reduce-to-global-pool",
        "reduce-by-halving",
        "sum-to-mean",
    ):
        declined(reduction("Sum", [3, 1], [1]), rewrite_id, "no axis")
    declined(reduction("LogSum", [3, 1], [1]), "log-sum-to-mean", "no axis")
    declined(reduction("Max", [3, 1], [1]), "reduce-by-opposite", "no axis")
    declined(reduction("Max", [1, 2, 3, 4], [2]), "reduce-along-height", "already")
    declined(reduction("Max", [2, 3], [1]), "reduce-axis-by-axis", "several")
    declined(reduction("Max", [2, 3], [1]), "drop-trivial-reduction", "more than one")
    declined(reduction("Sum", [1, 70000], [1]), "sum-to-mean", "fp16")
    declined(graph("(int32[3] x) => (y) { [culprit] y = ReduceL2(x) }"), "reduce-to-sum", "integers")
    declined(cumsum([3000], 0), "cumsum-to-matmul", "too large")
    declined(cumsum([1], 0), "cumsum-by-doubling", "nothing")
    plain = graph("(int32[1,3,2,2] x) => (y) { [culprit] y = ArgMax<axis=1>(x) }")
    declined(plain, "arg-along-channels", "already")
    declined(plain, "arg-last-to-first", "already")
    declined(plain, "arg-by-opposite", "integers")
    declined(graph("(float[3000] x) => (y) { [culprit] y = ArgMax(x) }"), "arg-to-reductions", "fp16")
    declined(graph("(float[0,3] x) => (y) { [culprit] y = Hardmax(x) }"), "hardmax-to-argmax", "empty")
