import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from npufit.graph import load
from tests.rewrites.arithmetic import briefly, flags, opsets, replaced, shapes
from tests.rewrites.harness import declined, op_types, rewritten
from tests.support import SHARED, dims, graph, needs_shared

sizes = st.integers(1, 6)
stacks = st.lists(st.sampled_from([(1, 1), (2, 2), (1, 3), (3, 1)]), max_size=2)


def dense(shape, columns, has_bias=False, opset=13):
    body = "t = MatMul(x, w) y = Add(b, t)" if has_bias else "y = MatMul(x, w)"
    return graph(f"(float[{dims(shape)}] x) => (y) {{ [culprit] {body} }}", opset, w=(shape[-1], columns), b=(columns,))


def product(a, b, opset=13):
    return graph(f"(float[{dims(a)}] s, float[{dims(b)}] b) => (y) {{ a = Relu(s) [culprit] y = MatMul(a, b) }}", opset)


@given(st.sampled_from(["matmul-to-gemm", "matmul-to-conv", "matmul-pad-depth"]), shapes, sizes, flags, opsets)
def test_dense_layers(rewrite_id, shape, columns, has_bias, opset):
    replaced(dense(shape, columns, has_bias, opset), rewrite_id, "MatMul", "Add", in_qdq=not has_bias)


@briefly
@given(st.integers(129, 400), flags, opsets)
def test_matmul_split_depth(depth, has_bias, opset):
    result = replaced(dense([2, depth], 3, has_bias, opset), "matmul-split-depth")
    assert all(op.inputs[0].shape[1] <= 64 for op in result.ops() if op.type == "Gemm")


@briefly
@given(shapes, sizes, sizes)
def test_weight_first_to_conv(shape, rows, depth):
    text = f"(float[{dims([*shape[:-1], depth, shape[-1]])}] x) => (y) {{ [culprit] y = MatMul(w, x) }}"
    replaced(graph(text, w=(rows, depth)), "matmul-to-conv", "MatMul")


@pytest.mark.parametrize("rewrite_id", ["gemm-to-matmul", "gemm-to-plain-gemm", "matmul-to-conv", "matmul-pad-depth"])
@briefly
@given(sizes, sizes, sizes, flags, flags, st.sampled_from([0.0, 1.0, -2.0]), st.data(), opsets)
def test_gemm(rewrite_id, rows, depth, columns, flips_a, flips_b, beta, data, opset):
    a, b = (rows, depth)[:: 1 - 2 * flips_a], (depth, columns)[:: 1 - 2 * flips_b]
    is_general = rewrite_id.startswith("gemm")
    bias = data.draw(st.sampled_from([(1,), (columns,), (1, columns), *[(rows, 1), (rows, columns)] * is_general]))
    operands = {"b": b, "c": bias}
    given_later = data.draw(st.sets(st.sampled_from("bc"))) if is_general else ()
    inputs = "".join(f", float[{dims(operands.pop(name))}] {name}" for name in sorted(given_later))
    node = f"Gemm<alpha=0.5, beta={beta}, transA={flips_a}, transB={flips_b}>(a, b, c)"
    result = replaced(
        graph(f"(float[{dims(a)}] a{inputs}) => (y) {{ [culprit] y = {node} }}", opset, **operands), rewrite_id
    )
    for op in result.ops():
        assert op.type != "Gemm" or (op.attrs["alpha"], op.attrs["beta"], op.attrs["transA"]) == (1, 1, 0)
        assert op.type != "Gemm" or all(x.is_constant for x in op.inputs[2:])


@pytest.mark.parametrize(
    "rewrite_id",
    ["matmul-to-rank-3", "matmul-by-matrices", "matmul-transposed", "matmul-to-einsum", "matmul-of-negated"],
)
@briefly
@given(stacks, sizes, sizes, sizes, st.sampled_from([13, 18]))
def test_products_of_two_tensors(rewrite_id, batch, rows, depth, columns, opset):
    a, b = zip((1, 1), (2, 2), *batch, (rows, depth), (depth, columns))
    replaced(product(a, b, opset), rewrite_id, in_qdq=True)


@given(stacks, sizes, sizes, sizes, opsets)
def test_matmul_to_mul_conv(batch, rows, depth, columns, opset):
    a, b = zip((1, 1), *batch, (rows, depth), (depth, columns))
    result = replaced(product(a, b, opset), "matmul-to-mul-conv")
    assert all(len(op.variables) == 1 for op in result.ops() if op.type == "MatMul")


def test_many_products_are_made_in_blocks_of_rows():
    result = replaced(product([2, 40, 128], [2, 128, 128]), "matmul-to-mul-conv")
    assert [op.output.shape[2] for op in result.ops() if op.type == "Mul"] == [32, 8]


@pytest.mark.parametrize(("a", "b"), [([5], [5]), ([5], [2, 5, 3]), ([2, 3, 5], [5])])
def test_vectors_become_matrices(a, b):
    replaced(product(a, b), "matmul-to-rank-3")


@briefly
@given(shapes, st.lists(sizes, min_size=2, max_size=3), st.sampled_from(["t", "y0"]), st.sampled_from([13, 18, 21]))
def test_split_projection(shape, widths, culprit, opset):
    outputs = ", ".join(f"y{index}" for index in range(len(widths)))
    body = f"t = MatMul(x, w) u = Add(t, b) {outputs} = Split<axis=-1>(u, widths)"
    body = body.replace("y0, ", "[culprit] y0, ") if culprit == "y0" else f"[culprit] {body}"
    text = f"(float[{dims(shape)}] x) => ({outputs}) {{ {body} }}"
    replaced(
        graph(text, opset, w=(shape[-1], sum(widths)), b=(sum(widths),), widths=widths), "split-projection", "Split"
    )


@briefly
@given(shapes, sizes, st.sampled_from(["Mul(t, c)", "Div(t, c)", "Sub(c, t)"]), opsets)
def test_affine_into_dense(shape, columns, node, opset):
    text = f"(float[{dims(shape)}] x) => (y) {{ t = MatMul(x, w) [culprit] y = {node} }}"
    replaced(graph(text, opset, w=(shape[-1], columns), c=(columns,)), "affine-into-dense", "MatMul", node[:3])


def einsum(equation, *operand_shapes, constants=0, opset=13):
    names = [f"x{index}" for index in range(len(operand_shapes))]
    count = len(names) - constants
    inputs = ", ".join(f"float[{dims(shape)}] {name}" for name, shape in zip(names[:count], operand_shapes))
    text = f'({inputs}) => (y) {{ [culprit] y = Einsum<equation="{equation}">({", ".join(names)}) }}'
    return graph(text, opset, **dict(zip(names[count:], map(tuple, operand_shapes[count:]))))


@given(
    st.lists(st.lists(st.sampled_from("abcd"), min_size=1, max_size=3), min_size=1, max_size=3),
    st.data(),
    st.sampled_from([13, 18, 21]),
)
def test_any_einsum(terms, data, opset):
    lengths = {label: data.draw(st.integers(1, 3)) for label in "abcd"}
    wanted = data.draw(st.none() | st.lists(st.sampled_from(sorted({*"".join(map("".join, terms))})), unique=True))
    equation = ",".join(map("".join, terms)) + ("" if wanted is None else "->" + "".join(wanted))
    original = einsum(equation, *([lengths[label] for label in term] for term in terms), opset=opset)
    for rewrite_id in ["einsum-to-matmul", "einsum-to-mul-sum"][: len(terms)]:
        replaced(original, rewrite_id, "Einsum")


@pytest.mark.parametrize("equation", ["...ij,...jk->...ik", "...ij, ...jk", "a...j,...jk->k...a"])
def test_einsum_with_an_ellipsis_that_broadcasts(equation):
    replaced(einsum(equation, [2, 1, 3, 4], [5, 3, 4, 2] if equation[0] == "a" else [2, 5, 4, 2]), "einsum-to-matmul")


@briefly
@given(sizes, st.integers(2, 20), sizes, sizes, st.sampled_from([13, 18, 21]))
def test_block_diagonal_einsum(batch, blocks, depth, columns, opset):
    original = einsum("bkp,kqp->bkq", [batch, blocks, depth], [blocks, columns, depth], constants=1, opset=opset)
    result = replaced(original, "einsum-by-blocks", "Einsum", "Transpose", in_qdq=True)
    assert op_types(result)["MatMul"] == blocks


@needs_shared
def test_the_reported_block_diagonal_einsum():
    result = rewritten(load(SHARED / "cases/reports/einsum_block_diagonal.onnx"), "einsum-by-blocks", "blocks")
    assert all(op.is_quantized for op in result.ops())


def test_near_misses():
    for rewrite_id in ("matmul-to-gemm", "matmul-to-conv", "matmul-pad-depth", "matmul-split-depth"):
        declined(product([2, 3], [3, 4]), rewrite_id, "not a constant")
    layer = dense([2, 8], 3)
    declined(layer, "matmul-pad-depth", "already")
    declined(layer, "matmul-split-depth", "no deeper")
    declined(layer, "matmul-to-rank-3", "already")
    declined(layer, "matmul-by-matrices", "pairs")
    declined(layer, "matmul-transposed", "already")
    declined(layer, "matmul-to-mul-conv", "constant")
    declined(layer, "matmul-to-einsum", "constant")
    declined(layer, "matmul-of-negated", "unsigned")
    declined(layer, "split-projection", "no Split")
    plain = "({}[2,3] a) => (y) {{ [culprit] y = Gemm(a, w) }}"
    declined(graph(plain.format("float"), w=(3, 4)), "gemm-to-plain-gemm", "already")
    declined(graph(plain.format("int32"), w=np.ones((3, 4), np.int32)), "gemm-to-matmul", "integers")
    by_rows = graph("(float[2,3] x) => (y) { t = MatMul(x, w) [culprit] y = Mul(t, c) }", w=(3, 4), c=(2, 1))
    declined(by_rows, "affine-into-dense", "columns")
    declined(einsum("ij,jk", [2, 3], [3, 4]), "einsum-by-blocks", "blocks")
    declined(einsum("ij->j", [2, 3]), "einsum-to-mul-sum", "single")
    declined(einsum("ij->j", [0, 3]), "einsum-to-matmul", "empty")
