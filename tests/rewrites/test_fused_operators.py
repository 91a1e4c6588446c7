"""ONNX Runtime's contrib operators, and attention."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from npufit.numerics.samples import random_inputs
from tests.rewrites.arithmetic import assert_same_on, briefly, flags, largest_value, opsets, replaced
from tests.rewrites.families import fewer
from tests.rewrites.harness import declined, op_types
from tests.support import dims, graph

sizes = st.integers(2, 5)


@given(
    st.sampled_from(
        [("Relu", ""), ("Tanh", ""), ("LeakyRelu", "0.2"), ("Clip", "-1.0, 2.0"), ("HardSigmoid", "0.1, 0.6")]
    ),
    st.integers(1, 2),
    flags,
    opsets,
    sizes,
)
def test_fused_conv(activation, groups, has_sum, opset, width):
    name, values = activation
    settings = f'activation="{name}", group={groups}, auto_pad="SAME_UPPER"'
    settings += f", activation_params=[{values}]" if values else ""
    node = f"com.microsoft.FusedConv<{settings}>(x, w, b{', x' * has_sum})"
    text = f"(float[1,4,5,{width}] x) => (float[1,4,5,{width}] y) {{ [culprit] y = {node} }}"
    replaced(graph(text, opset, w=(4, 4 // groups, 3, 2), b=(4,)), "unfuse-conv", "FusedConv")


@briefly
@given(st.sampled_from(['"Relu"', '"LeakyRelu", activation_alpha=0.3']), sizes, opsets)
def test_fused_gemm(activation, rows, opset):
    node = f"com.microsoft.FusedGemm<alpha=0.5, transB=1, activation={activation}>(x, w, b)"
    text = f"(float[{rows},3] x) => (float[{rows},4] y) {{ [culprit] y = {node} }}"
    replaced(graph(text, opset, w=(4, 3), b=(4,)), "unfuse-gemm", "FusedGemm")


@given(st.tuples(flags, flags, flags, flags), sizes, opsets)
def test_fused_matmul(flips, size, opset):
    settings = ", ".join(f"trans{name}={flip}" for name, flip in zip(("A", "B", "BatchA", "BatchB"), flips))
    cube = f"float[{dims([size] * 3)}]"
    text = (
        f"({cube} a, {cube} b) => ({cube} y) {{ [culprit] y = com.microsoft.FusedMatMul<alpha=0.5, {settings}>(a, b) }}"
    )
    replaced(graph(text, opset), "unfuse-matmul", "FusedMatMul")


@pytest.mark.parametrize("op_type", ["BiasGelu", "FastGelu"])
@pytest.mark.parametrize("rewrite_id", ["gelu-to-primitives", "gelu-to-sigmoid"])
def test_gelu_with_a_bias(op_type, rewrite_id):
    text = f"(float[2,5] x) => (float[2,5] y) {{ [culprit] y = com.microsoft.{op_type}(x, b) }}"
    replaced(graph(text, b=(5,)), rewrite_id, op_type)


@given(st.integers(1, 2), st.integers(1, 2), sizes, flags, st.sampled_from(["", ", softcap=2.0", ", scale=0.3"]), flags)
def test_attention(groups, sharing, length, is_causal, settings, has_mask):
    heads = groups * sharing
    node = f"Attention<q_num_heads={heads}, kv_num_heads={groups}, is_causal={is_causal}{settings}>"
    inputs = f"float[2,{length},{4 * heads}] q, float[2,{length},{4 * groups}] k, float[2,{length},{3 * groups}] v"
    text = f"({inputs}) => (y) {{ [culprit] y = {node}(q, k, v{', m' * has_mask}) }}"
    replaced(graph(text, 23, m=np.tri(length, k=1, dtype=bool)), "attention-to-primitives", "Attention")


@given(
    st.sampled_from(["Attention<{}>(x, w, b{})", "MultiHeadAttention<{}>(x, x, x, b{})"]),
    flags,
    st.sampled_from([None, [2, 3], [[1, 0, 1], [1, 1, 0]]]),
    opsets,
)
def test_runtime_attention(node, is_causal, mask, opset):
    node = node.format(f"num_heads=2, unidirectional={is_causal}", ", m" if mask else "")
    text = f"(float[2,3,8] x) => (float[2,3,8] y) {{ [culprit] y = com.microsoft.{node} }}"
    weights = {"w": np.random.default_rng(0).normal(0, 0.2, (8, 24)), "b": (24,), "m": np.int32(mask or 0)}
    replaced(graph(text, opset, **weights), "attention-to-primitives", node.partition("<")[0])


def test_the_mask_value_of_an_optimised_bert_stays_inside_fp16():
    node = "com.microsoft.Attention<num_heads=2, mask_filter_value=-3.4028234e38>(x, w, b, mask)"
    text = f"(float[2,3,8] x, int32[2,3] mask) => (y) {{ [culprit] y = {node} }}"
    original = graph(text, w=np.random.default_rng(0).normal(0, 0.2, (8, 24)), b=(24,))
    result = replaced(original, "attention-to-primitives")
    feeds = random_inputs(original) | {"mask": np.int32([[1, 0, 1], [0, 0, 0]])}
    assert_same_on(original, result, **feeds)
    assert largest_value(result, **feeds) < 65504


ROTARY_FORMS = ["rotary-to-slices", "rotary-to-matmul"]


@pytest.mark.parametrize("rewrite_id", ROTARY_FORMS)
@fewer
@given(st.integers(1, 2), sizes, st.integers(1, 3), st.integers(1, 9), flags, st.sampled_from([0, 2]), flags, st.data())
def test_rotary_embedding(rewrite_id, batch, tokens, heads, pairs, interleaved, unturned, is_flat, data):
    width = 2 * pairs + unturned
    shape = (batch, tokens, heads * width) if is_flat else (batch, heads, tokens, width)
    call, opset, positions, table = data.draw(
        st.sampled_from(
            [
                ("RotaryEmbedding<{}>(x, c, s, p)", 23, (batch, tokens), (16, pairs)),
                ("RotaryEmbedding<{}>(x, c, s)", 24, (1,), (batch, tokens, pairs)),
                ("com.microsoft.RotaryEmbedding<{}>(x, p, c, s)", 13, (batch, tokens), (16, pairs)),
                ("com.microsoft.RotaryEmbedding<{}>(x, p, c, s)", 17, (1,), (16, pairs)),
            ]
        )
    )
    node = call.format(
        f"interleaved={interleaved}, num_heads={heads}, rotary_embedding_dim={2 * pairs if unturned else 0}"
    )
    text = f"(float[{dims(shape)}] x, int64[{dims(positions)}] p) => (y) {{ [culprit] y = {node} }}"
    assert (
        max(
            op.output.rank for op in replaced(graph(text, opset, c=table, s=table), rewrite_id, "RotaryEmbedding").ops()
        )
        <= 4
    )


@fewer
@given(st.integers(1, 2), sizes, flags, flags, flags, st.sampled_from(["y, n", "y, n, total"]), opsets)
def test_embed_layer_normalization(batch, tokens, has_segments, has_mask, has_positions, outputs, opset):
    segments, table = ("segments", "kinds") if has_segments else ("", "")
    operands = f"words, {segments}, w, p, {table}, s, b, {'mask' * has_mask}, {'places' * has_positions}".rstrip(", ")
    inputs = ", ".join(f"int32[{batch},{tokens}] {name}" for name in ("words", "segments", "mask", "places"))
    node = f"com.microsoft.EmbedLayerNormalization<epsilon=0.01>({operands})"
    weights = {"w": (9, 6), "p": (5, 6), "kinds": (2, 6), "s": (6,), "b": (6,)}
    original = graph(f"({inputs}) => ({outputs}) {{ [culprit] {outputs} = {node} }}", opset, **weights)
    replaced(original, "unfuse-embed-norm", "EmbedLayerNormalization")


def block(heads, length, ending, outputs="y", opset=13):
    inputs = f"float[1,{heads},{length},3] q, float[1,{heads},3,{length}] k, float[1,{heads},{length},{length}] v"
    body = f"[culprit] s = MatMul(q, k) t = Div(s, c) p = Softmax<axis=-1>(t) {ending}"
    return graph(f"({inputs}) => ({outputs}) {{ {body} }}", opset, c=1.7)


USUAL, TRANSPOSED = "y = MatMul(p, v)", "f = Transpose<perm=[0,1,3,2]>(p) y = MatMul(v, f)"


@briefly
@given(sizes, sizes, opsets)
def test_attention_blocks(heads, length, opset):
    assert op_types(replaced(block(heads, length, USUAL, opset=opset), "attention-by-heads"))["Softmax"] == heads
    result = replaced(block(heads, length, TRANSPOSED, opset=opset), "attention-to-usual-layout")
    assert all(op.only_consumer.type == "MatMul" for op in result.ops() if op.type == "Softmax")


def test_the_ultralytics_block_loses_its_split_along_the_rows():
    body = (
        "q, k, v = Split<axis=2>(x, parts) r = Transpose<perm=[0,1,3,2]>(q) [culprit] s = MatMul(r, k) "
        f"t = Mul(s, c) p = Softmax<axis=-1>(t) {TRANSPOSED}"
    )
    original = graph(f"(float[1,2,8,5] x) => (y) {{ {body} }}", parts=[2, 2, 4], c=0.7)
    result = replaced(original, "attention-to-usual-layout", "Split")
    assert {op.attrs["axes"] for op in result.ops() if op.type == "Slice"} == {(3,)}


def test_near_misses():
    declined(block(2, 3, USUAL), "attention-to-usual-layout", "already")
    declined(block(2, 3, TRANSPOSED), "attention-by-heads", "first operand")
    declined(block(2, 3, USUAL, "y, p"), "attention-by-heads", "not part")
    text = '(float[1,1,2,2] q) => (y, s) { [culprit] y, "", "", s = Attention(q, q, q) }'
    declined(graph(text, 23), "attention-to-primitives", "scores")
    text = '(float[2,3] x) => (float[2,3] y) { [culprit] y = com.microsoft.FusedGemm<activation="Odd">(x, w) }'
    declined(graph(text, w=(3, 3)), "unfuse-gemm", "not known")
    node = 'com.microsoft.FusedConv<activation="Odd">(x, w)'
    declined(graph(f"(float[1,1,2,2] x) => (y) {{ [culprit] y = {node} }}", w=(1, 1, 1, 1)), "unfuse-conv", "not known")
    text = "(float[1,2,4] x) => (y) { [culprit] y = com.microsoft.RotaryEmbedding<scale=2.0>(x, p, c, c) }"
    for rewrite_id in ROTARY_FORMS:
        declined(graph(text, p=[0], c=(8, 2)), rewrite_id, "scaled")
    text = "(int32[1,2] i) => (y) { [culprit] y = com.microsoft.EmbedLayerNormalization(i, , w, w, , s, s) }"
    in_fp16 = graph(text, w=np.ones((9, 4), np.float16), s=np.ones(4, np.float16))
    declined(in_fp16, "unfuse-embed-norm", "epsilon of 1e-12 would be 0")
