import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from npufit.api.fixing import fix_graph
from npufit.rules.target import resolve
from tests.rewrites.arithmetic import assert_same_on, briefly, flags, largest_value, opsets, replaced, shapes
from tests.rewrites.harness import declined, op_types, rewritten
from tests.support import dims, graph, verdicts

FORMS = ["norm-to-usual-chain", "norm-to-layer-norm", "norm-to-instance-norm", "norm-to-products", "norm-within-range"]
images = st.tuples(st.integers(1, 2), st.sampled_from([2, 4, 6]), st.integers(3, 5), st.integers(2, 4))


def norm(kind, shape, axis=-2):
    node, opset, weights = {
        "Layer": (f"LayerNormalization<axis={axis}, epsilon=0.01>(x, s, b)", 17, shape[axis:]),
        "RMS": (f"RMSNormalization<axis={axis}, epsilon=0.01>(x, s)", 23, shape[axis:]),
        "Instance": ("InstanceNormalization<epsilon=0.01>(x, s, b)", 17, shape[1:2]),
        "Group": ("GroupNormalization<num_groups=2, epsilon=0.01>(x, s, b)", 21, shape[1:2]),
    }[kind]
    text = f"(float[{dims(shape)}] x) => (float[{dims(shape)}] y) {{ [culprit] y = {node} }}"
    return graph(text, opset, s=tuple(weights), b=tuple(weights))


@pytest.mark.parametrize("rewrite_id", FORMS)
@briefly
@given(images, st.integers(-4, -2))
def test_norm_operators(rewrite_id, shape, axis):
    is_instance = rewrite_id == "norm-to-instance-norm"
    for kind in ("Layer", "Instance", "Group", "RMS")[: 3 if is_instance else 4]:
        replaced(norm(kind, shape[:3] if is_instance and kind == "Instance" else shape, axis), rewrite_id)


def test_a_quantized_layer_norm_over_several_axes_keeps_its_weights_inside():
    replaced(norm("Layer", (1, 4, 5, 6), -3), "norm-to-layer-norm", "Mul", "Add", in_qdq=True)


def test_the_usual_chain_is_the_one_that_tidl_fuses():
    result = replaced(norm("Instance", (1, 4, 5, 6)), "norm-to-usual-chain")
    assert {node.placement for node in verdicts(result, "tda4vh", "9.2").values()} == {"npu"}


@pytest.mark.parametrize("kind", ["Group", "RMS"])
def test_fix_goes_down_to_the_opset_at_which_tidl_fuses_a_norm(kind):
    _, result = fix_graph(norm(kind, (1, 4, 5, 6)), resolve("tda4vh", "9.2"))
    assert "cpu" not in {node.placement for node in result.after.nodes}


def test_no_tensor_of_the_rescaled_norm_leaves_the_range_of_fp16():
    original = norm("Layer", (2, 64), -1)
    result, x = replaced(original, "norm-within-range"), np.linspace(-2e4, 2e4, 128, dtype=np.float32).reshape(2, 64)
    assert largest_value(result, x=x) < 65504
    assert_same_on(original, result, 1e-5, x=x)


SPELT_OUT = [
    "m = ReduceMean<axes={axes}>(x) d = Sub(x, m) q = Mul(d, d) v = ReduceMean<axes={axes}>(q) w = Add(e, v) "
    "[culprit] r = Sqrt(w) n = Div(d, r) t = Mul(n, s) y = Add(t, b)",
    # From raw moments, as Flax writes it.
    "[culprit] m = ReduceMean<axes={axes}>(x) p = ReduceSumSquare<axes={axes}>(x) o = Div(p, count) "
    "mm = Mul(m, m) v = Sub(o, mm) u = Max(zero, v) w = Add(u, e) r = Sqrt(w) i = Reciprocal(r) k = Mul(i, s) "
    "d = Sub(x, m) t = Mul(d, k) y = Add(t, b)",
    # With the mean folded into the bias, as Keras writes it.
    "m = ReduceMean<axes={axes}>(x) [culprit] d = Sub(x, m) q = Pow(d, two) v = ReduceMean<axes={axes}>(q) "
    "w = Add(v, e) r = Sqrt(w) k = Div(s, r) t = Mul(x, k) u = Mul(m, k) c = Sub(b, u) y = Add(t, c)",
    "q = Pow(x, two) v = ReduceMean<axes={axes}>(q) w = Add(v, e) r = Sqrt(w) [culprit] n = Div(x, r) y = Mul(s, n)",
    # PyTorch's normalize.
    "[culprit] n = ReduceL2<axes={axes}>(x) c = Clip(n, tiny) y = Div(x, c)",
    "[culprit] y = LpNormalization<axis=1>(x)",
]


def spelt_out(body, shape, axes, outputs="y"):
    count = float(np.prod([shape[axis] for axis in axes]))
    text = f"(float[{dims(shape)}] x) => ({outputs}) {{ {body.format(axes=axes)} }}"
    return graph(text, 17, e=0.1, two=2.0, zero=0.0, tiny=1e-12, count=count, s=shape[-1:], b=shape[-1:])


@pytest.mark.parametrize(("back", "longest"), [([1, 5, 6, 4], 6), ([1, 6, 5, 4], 30)])
def test_rows_that_were_merged_for_a_norm_are_left_apart(back, longest):
    text = """(float[1,5,6,4] x) => (y) {
        f = Reshape(x, merged) [culprit] m = ReduceMean<axes=[0,2,3]>(f) d = Sub(f, m) q = Mul(d, d)
        v = ReduceMean<axes=[0,2,3]>(q) w = Add(v, e) r = Sqrt(w) n = Div(d, r) y = Reshape(n, back) }"""
    result = replaced(graph(text, 17, merged=[1, 30, 4, 1], back=back, e=0.1), "norm-to-products")
    assert max(max(op.output.shape) for op in result.ops()) == longest


@pytest.mark.parametrize("body", SPELT_OUT)
@briefly
@given(images, st.sampled_from([[3], [2], [2, 3], [1, 3]]))
def test_spelt_out_norms_are_fused(body, shape, axes):
    result = replaced(spelt_out(body, shape, axes), "norm-to-layer-norm", "Sqrt", "ReduceMean")
    assert op_types(result)["LayerNormalization"] == 1


def test_a_norm_spelt_as_batch_normalization():
    body = (
        "m = ReduceMean<axes=[0,2]>(x) d = Sub(x, m) q = ReduceSumSquare<axes=[0,2], keepdims=0>(d) v = Div(q, n) "
        "f = Reshape(m, flat) [culprit] y = BatchNormalization(x, s, b, f, v)"
    )
    original = graph(f"(float[1,5,8] x) => (y) {{ {body} }}", n=8.0, flat=[-1], s=(5,), b=(5,))
    replaced(original, "norm-to-usual-chain", "BatchNormalization")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("v = ReduceMean<axes={axes}>", "v = ReduceMean<axes=[0]>"),
        ("m = ReduceMean<axes={axes}>", "m = ReduceMean<axes={axes}, keepdims=0>"),
        ("Div(d, r)", "Div(x, r)"),
        ("Add(e, v)", "Add(s, v)"),
        ("Sub(x, m)", "Add(x, m)"),
    ],
)
def test_what_only_looks_like_a_norm_is_left(old, new):
    declined(spelt_out(SPELT_OUT[0].replace(old, new), (4, 4), [1]), "norm-to-instance-norm", "not part|the mean")


MAGNITUDE = "p = Pow(a, two) q = Mul(b, b) s = Add(p, q) t = Add(s, c) [culprit] y = Sqrt(t)"


def magnitude(body, shape, c, opset=13):
    return graph(f"(float[{dims(shape)}] a, float[{dims(shape)}] b) => (y) {{ {body} }}", opset, two=2.0, c=c)


@briefly
@given(shapes, st.sampled_from([0.0, 1e-12, 2.0]), opsets)
def test_magnitude_to_norm(shape, c, opset):
    original, zeros = magnitude(MAGNITUDE, shape, c, opset), np.zeros(shape, np.float32)
    assert_same_on(original, replaced(original, "magnitude-to-norm"), 1e-6, a=zeros, b=zeros)
    declined(magnitude(MAGNITUDE.replace("Mul(b, b)", "Mul(a, b)"), shape, c), "magnitude-to-norm", "more than squares")


def batchnorm(shape, inputs="", opset=13):
    weights = {"s": shape[1:2], "b": shape[1:2], "m": shape[1:2], "v": np.linspace(0.5, 2, shape[1])}
    inputs = "".join(f", float[{dims(weights.pop(name))}] {name}" for name in inputs)
    text = f"(float[{dims(shape)}] x{inputs}) => (y) {{ [culprit] y = BatchNormalization(x, s, b, m, v) }}"
    return graph(text, opset, **weights)


@given(images, st.integers(2, 4), st.sampled_from(["", "m", "sb"]), opsets)
def test_batchnorm(shape, rank, inputs, opset):
    replaced(batchnorm(shape[:rank], inputs, opset), "batchnorm-to-mul-add", "BatchNormalization")
    replaced(batchnorm(shape[:rank], "", opset), "affine-to-depthwise", "BatchNormalization")
    replaced(batchnorm(shape[: min(rank, 3)], inputs, opset), "batchnorm-at-rank-4")


def single(node, shape, opset=13):
    return graph(f"(float[{dims(shape)}] x) => (float[{dims(shape)}] y) {{ [culprit] y = {node}(x) }}", opset)


@given(st.sampled_from(["lp-norm-to-primitives", "lp-norm-to-reduction"]), shapes, st.integers(1, 2), st.data(), opsets)
def test_lp_normalization(rewrite_id, shape, p, data, opset):
    original = single(f"LpNormalization<p={p}, axis={data.draw(st.integers(-len(shape), 0))}>", shape, opset)
    result = replaced(original, rewrite_id, "LpNormalization")
    for size in (0, 1e-7, 1e4):
        assert_same_on(original, result, x=np.full(shape, size, np.float32))


@briefly
@given(images, st.sampled_from([1, 3, 5]), st.sampled_from([0.75, 0.6]), opsets)
def test_lrn_and_mean_variance(shape, size, beta, opset):
    for rewrite_id in ("lrn-to-conv", "lrn-to-pool"):
        replaced(single(f"LRN<size={size}, alpha=0.3, beta={beta}, bias=2.0>", shape, opset), rewrite_id, "LRN")
    replaced(single("MeanVarianceNormalization", shape, max(opset, 13)), "mean-variance-norm-to-primitives")


@given(flags, flags, opsets, st.integers(1, 4))
def test_skip_layer_normalization(is_centred, gives_sum, opset, rows):
    node = "SkipLayerNormalization(x, k, s, b, c)" if is_centred else "SkipSimplifiedLayerNormalization(x, k, s, c)"
    outputs, names = (
        (f"float[2,{rows},8] y, float[2,{rows},8] t", 'y, "", "", t') if gives_sum else (f"float[2,{rows},8] y", "y")
    )
    text = f"(float[2,{rows},8] x, float[2,{rows},8] k) => ({outputs}) {{ [culprit] {names} = com.microsoft.{node} }}"
    replaced(graph(text, opset, s=(8,), b=(8,), c=(8,)), "unfuse-skip-norm", node.partition("(")[0])


@pytest.mark.parametrize(
    ("rewrite_id", "op_type"),
    [
        ("softmax-along-width", "Softmax"),
        ("softmax-along-width", "LogSoftmax"),
        ("softmax-to-exp", "Softmax"),
        ("softmax-to-exp", "LogSoftmax"),
        ("softmax-to-log-softmax", "Softmax"),
        ("log-softmax-to-softmax", "LogSoftmax"),
    ],
)
@briefly
@given(shapes, st.data(), opsets)
def test_softmax(rewrite_id, op_type, shape, data, opset):
    axis = data.draw(st.integers(0, min(2, len(shape) - 1)))
    original = single(f"{op_type}<axis={axis}>", shape, opset)
    result = replaced(original, rewrite_id, in_qdq=rewrite_id == "softmax-along-width")
    assert_same_on(original, result, 1e-4, x=np.resize(np.float32([300, -300, 0]), shape))


@briefly
@given(images, st.sampled_from(["Softmax", "LogSoftmax"]), opsets)
def test_softmax_channels_to_height(shape, op_type, opset):
    result = replaced(single(f"{op_type}<axis=-1>", shape, opset), "softmax-channels-to-height")
    assert [op.output.shape[:2] for op in result.ops() if op.type == op_type] == [(1, 1)]
    declined(single(f"{op_type}<axis=1>", shape, opset), "softmax-channels-to-height", "not over the width")


SOFTMAX = "m = ReduceMax<axes={0}>(x) d = Sub(x, m) [culprit] e = Exp(d) s = ReduceSum<axes={1}>(e) y = Div(e, s)"


@given(images, st.sampled_from([[3], [1], [1, 2]]), st.sampled_from([11, 12]))
def test_fuse_softmax(shape, axes, opset):
    original = graph(f"(float[{dims(shape)}] x) => (y) {{ {SOFTMAX.format(axes, axes)} }}", opset)
    assert op_types(rewritten(original, "fuse-softmax"))["Softmax"] == 1


def test_near_misses():
    declined(norm("Layer", (2, 8), -1), "norm-to-layer-norm", "already")
    declined(norm("Instance", (1, 2, 3, 3)), "norm-to-instance-norm", "already")
    declined(norm("RMS", (2, 8), -1), "norm-to-instance-norm", "mean")
    with_mean = graph("(float[2,8] x) => (y, m) { [culprit] y, m = LayerNormalization(x, s) }", 17, s=(8,))
    for rewrite_id in FORMS:
        declined(with_mean, rewrite_id, "statistics")
    declined(spelt_out(SPELT_OUT[0], (4, 4), [1], "y, v"), "norm-to-usual-chain", "not part")
    declined(batchnorm((1, 2, 3, 3)), "batchnorm-at-rank-4", "already")
    declined(single("Softmax<axis=3>", (1, 2, 3, 4)), "softmax-along-width", "already")
    crossed = SOFTMAX.format([1], "[1], keepdims=0")
    declined(graph(f"(float[3,3] x) => (y) {{ {crossed} }}", 11), "fuse-softmax", "not part")
    text = "(float[1,2,8] x) => (y, float[1,2,1] m) { [culprit] y, m = com.microsoft.SkipLayerNormalization(x, x, s) }"
    declined(graph(text, s=(8,)), "unfuse-skip-norm", "statistics")
    text = "(float[2,3] x) => (y) { [culprit] y, m, v = BatchNormalization<training_mode=1>(x, s, s, s, s) }"
    declined(graph(text, 15, s=(3,)), "batchnorm-to-mul-add", "training")


@pytest.mark.parametrize(
    ("rewrite_id", "node"),
    [
        ("norm-to-usual-chain", "LayerNormalization<epsilon=1e-12>(x, s)"),
        ("norm-to-products", "LayerNormalization<epsilon=1e-12>(x, s)"),
        ("norm-to-usual-chain", "LpNormalization(x)"),
        ("mean-variance-norm-to-primitives", "MeanVarianceNormalization(x)"),
    ],
)
def test_a_row_of_zeros_never_gives_nan_in_fp16(rewrite_id, node):
    text = f"(float16[1,2,2,4] x) => (float16[1,2,2,4] y) {{ [culprit] y = {node} }}"
    declined(graph(text, 17, s=np.ones(4, np.float16)), rewrite_id, "would be 0 in float16")
