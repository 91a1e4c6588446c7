import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.rewrites.arithmetic import assert_same_on, briefly, broadcastable, opsets, replaced, shapes
from tests.rewrites.harness import declined, op_types, quantized, rewritten
from tests.support import dims, graph


def applied(op_type, *operand_shapes, opset=13, dtype="float", first=None, last=None):
    """The operator on inputs of these shapes, with a constant before or after them."""
    names = [f"x{index}" for index in range(len(operand_shapes))]
    inputs = ", ".join(f"{dtype}[{dims(shape)}] {name}" for name, shape in zip(names, operand_shapes))
    constants = {name: value for name, value in (("first", first), ("last", last)) if value is not None}
    operands = ", ".join(["first"] * (first is not None) + names + ["last"] * (last is not None))
    return graph(f"({inputs}) => (y) {{ [culprit] y = {op_type}({operands}) }}", opset, **constants)


@pytest.mark.parametrize(
    ("rewrite_id", "op_types_replaced"),
    [
        ("add-to-sub", ["Add"]),
        ("mul-to-matmul", ["Mul"]),
        ("mul-to-prelu", ["Mul"]),
        ("div-to-reciprocal", ["Div"]),
        ("div-to-pow", ["Div"]),
        ("max-to-relu", ["Max", "Min"]),
        ("max-by-opposite", ["Max", "Min"]),
        ("comparison-mirrored", ["Greater", "Less", "GreaterOrEqual", "LessOrEqual"]),
        ("comparison-by-logic", ["Greater", "Less", "GreaterOrEqual", "LessOrEqual", "Equal"]),
    ],
)
@briefly
@given(shapes, st.data(), st.sampled_from([13, 18, 21]))
def test_two_broadcast_operands(rewrite_id, op_types_replaced, shape, data, opset):
    operands = data.draw(st.permutations([shape, broadcastable(data, shape)]))
    for op_type in op_types_replaced:
        original = applied(op_type, *operands, opset=opset)
        ties = {f"x{index}": np.ones(one, np.float32) for index, one in enumerate(operands)}
        assert_same_on(original, replaced(original, rewrite_id, op_type), **ties)


@given(st.sampled_from(["Sum", "Mean", "Max", "Min"]), shapes, st.sampled_from([1, 3, 4]), st.data(), opsets)
def test_many_operands(op_type, shape, count, data, opset):
    operands = [shape, *(broadcastable(data, shape) for _ in range(count - 1))]
    assert all(
        len(op.inputs) <= 2 for op in replaced(applied(op_type, *operands, opset=opset), "variadic-to-pairs").ops()
    )
    stacked = "max-to-reduction" if op_type in ("Max", "Min") else "add-to-conv"
    replaced(applied(op_type, *[shape] * max(2, count), opset=opset), stacked, op_type)


@briefly
@given(st.sampled_from(["Add", "Sub"]), shapes)
def test_add_to_conv(op_type, shape):
    replaced(applied(op_type, shape, shape), "add-to-conv", op_type)


@given(st.sampled_from(["Add", "Sub", "Mul", "Div"]), shapes, st.data(), st.sampled_from(["first", "last"]), opsets)
def test_constants_that_vary_along_several_axes(op_type, shape, data, place, opset):
    shape = [2, *shape[:2], 3]
    original = applied(op_type, shape, opset=opset, **{place: (*broadcastable(data, shape[1:-1]), 3)})
    (op,) = replaced(original, "constant-to-full-shape", in_qdq=op_type != "Div").ops()
    assert op.inputs[0].shape == op.inputs[1].shape
    (op,) = (
        op for op in replaced(original, "constant-to-channels", in_qdq=op_type != "Div").ops() if op.type == op_type
    )
    assert op.output.rank == 4 and {x.size for x in op.inputs if x.is_constant} == {op.output.shape[1]}


@briefly
@given(shapes, st.data(), opsets)
def test_one_constant(shape, data, opset):
    constant = np.full(broadcastable(data, shape), 0.3)
    replaced(applied("Div", shape, opset=opset, last=constant), "invert-constant", "Div", in_qdq=True)
    replaced(applied("Mul", shape, opset=opset, first=constant), "invert-constant", "Mul")
    (op,) = replaced(applied("Add", shape, opset=opset, first=constant), "swap-operands", in_qdq=True).ops()
    assert op.inputs[1].is_constant
    for op_type in ("Max", "Min"):
        replaced(applied(op_type, shape, opset=opset, first=constant), "bound-to-clip", op_type)
        replaced(applied(op_type, shape, opset=opset, last=-constant), "clip-to-relus", op_type)
    replaced(applied("Sub", shape, opset=opset, first=constant), "affine-to-batchnorm", "Sub")
    replaced(applied("Mul", shape, opset=opset, last=(shape[-1],)), "affine-to-batchnorm", "Mul")
    result = replaced(applied("Add", shape[:3], shape[:3], opset=opset), "operands-to-rank-4", in_qdq=True)
    assert all(op.output.rank == 4 for op in result.ops() if op.type == "Add")


@given(shapes, st.sampled_from([1.0, 2.0, 3.0, 7.0, -1.0, -2.0, 0.5, -0.5, 1.5, 0.75]), opsets)
def test_pow(shape, exponent, opset):
    original = applied("Pow", shape, opset=opset, last=exponent)
    replaced(original, "pow-to-products", "Pow")
    if exponent % 1 or exponent > 0:
        replaced(original, "pow-to-exp" if exponent % 1 else "pow-by-signs", "Pow")


def test_constant_base_square_and_inverse_root():
    replaced(applied("Pow", [2, 3], first=1.7), "pow-to-exp", "Pow")
    replaced(graph("(float[5] x) => (y) { [culprit] y = Mul(x, x) }"), "function-to-pow", "Mul")
    replaced(graph("(float[5] x) => (y) { r = Sqrt(x) [culprit] y = Reciprocal(r) }"), "div-to-pow", "Sqrt")


@given(shapes, st.sampled_from([0.5, -2.0, 4.0]), st.sampled_from([3, -3]), st.integers(0, 1), opsets)
def test_mod(shape, real_divisor, whole_divisor, fmod, opset):
    replaced(applied("Mod<fmod=1>", shape, opset=opset, last=real_divisor), "mod-to-division", "Mod")
    original = applied(f"Mod<fmod={fmod}>", [9], dtype="int32", last=np.int32(whole_divisor))
    assert_same_on(original, replaced(original, "mod-to-division", "Mod"), x0=np.arange(-4, 5, dtype=np.int32))


@given(
    st.sampled_from(["And", "Or", "Xor", "Not"]),
    st.sampled_from(["logic-by-opposite", "logic-to-arithmetic"]),
    shapes,
    opsets,
)
def test_logic(op_type, rewrite_id, shape, opset):
    replaced(
        applied(op_type, *[shape] * (1 if op_type == "Not" else 2), opset=opset, dtype="bool"), rewrite_id, op_type
    )


def choice(body, shape=(3, 4), opset=13, **weights):
    return graph(f"(float[{dims(shape)}] a, float[{dims(shape)}] b) => (y) {{ {body} }}", opset, **weights)


comparisons = st.sampled_from(["Greater", "Less", "GreaterOrEqual", "LessOrEqual"])


@given(comparisons, st.permutations(["a", "b"]), shapes, st.sampled_from([13, 18, 21]))
def test_where_to_max(comparison, sides, shape, opset):
    original = choice(f"c = {comparison}(a, b) [culprit] y = Where(c, {', '.join(sides)})", shape, opset)
    assert set(op_types(replaced(original, "where-to-max"))) <= {"Max", "Min"}


@given(
    comparisons | st.just("Equal"),
    st.sampled_from(["Where(e, a, k)", "Where(e, k, b)", "Cast<to=1>(e)"]),
    st.sampled_from(["And(c, d)", "Or(c, d)", "Xor(d, c)", "Not(c)"]),
    shapes,
    st.sampled_from([13, 18, 21]),
)
def test_comparisons_without_booleans(comparison, reader, logic, shape, opset):
    second = "" if "Not" in logic else "d = Less(k, b)"
    original = choice(f"[culprit] c = {comparison}(a, b) {second} e = {logic} y = {reader}", shape, opset, k=0.5)
    result = replaced(original, "comparison-to-floor")
    assert all(op.output.is_float for op in result.ops())
    a, b = np.random.default_rng(0).integers(0, 3, (2, *shape)).astype(np.float32) / 2
    assert_same_on(original, result, a=a, b=b)


@given(
    st.sampled_from(["Less", "Greater", "LessOrEqual", "GreaterOrEqual"]),
    st.sampled_from(["a, k", "k, a", "a, t"]),
    st.sampled_from(["Where(c, a, b)", "Where(c, k, b)", "Cast<to=1>(c)"]),
    st.sampled_from([0.0, 0.3, -50.0]),
    st.sampled_from([np.int8, np.uint8]),
    st.integers(12, 20),
    st.sampled_from([16, 18, 21]),
)
def test_quantised_comparisons_without_booleans(comparison, operands, reader, k, dtype, side, opset):
    body = f"t = Transpose(a) [culprit] c = {comparison}({operands}) y = {reader}"
    original = quantized(choice(body, [side, side], opset, k=k), dtype)
    result = replaced(original, "comparison-to-hard-sigmoid")
    assert all(op.is_quantized and op.output.is_float for op in result.ops())


def test_a_comparison_across_grids_keeps_its_boolean():
    original = choice("[culprit] c = Less(a, b) y = Cast<to=1>(c)", [8, 8])
    declined(quantized(original), "comparison-to-hard-sigmoid", "one scale")
    declined(original, "comparison-to-hard-sigmoid", "not quantised")


@given(shapes, st.data(), opsets)
def test_where(shape, data, opset):
    original = choice(
        "c = Less(a, b) d = Not(c) [culprit] y = Where(d, a, k)", shape, opset, k=broadcastable(data, shape)
    )
    replaced(original, "where-to-arithmetic", "Where")
    replaced(original, "where-to-gather", "Where")
    replaced(original, "where-by-opposite", "Not")
    mask = np.random.default_rng(1).random(broadcastable(data, shape)) < 0.5
    replaced(choice("[culprit] y = Where(m, k, a)", shape, opset, m=mask, k=-np.inf), "where-to-arithmetic", "Where")


@briefly
@given(st.integers(1, 3), st.integers(2, 40), st.sampled_from([11, 13]))
def test_softmax_mask_to_add(rows, length, opset):
    body = "s = ReduceMin<axes=[1]>(b) c = Greater(b, s) [culprit] t = Where(c, a, k) y = Softmax(t)"
    original = choice(body, (rows, length), opset, k=-np.inf)
    replaced(original, "softmax-mask-to-add", "Where")
    declined(original, "where-to-arithmetic", "infinite in fp16")


def guarded_attention(rows, length, opset=13, fill=-np.inf, instead=0.0):
    text = f"""(float[2,{rows},{length}] x, bool[1,1,{length}] c) => (y) {{
        both = And(causal, c) m = Where(both, zero, fill) t = Add(x, m) s = Softmax<axis = 2>(t)
        [culprit] n = IsNaN(s) y = Where(n, instead, s)
    }}"""
    causal = np.tri(rows, length, -1, bool)[None]  # its first row is masked in full
    return graph(text, opset, causal=causal, zero=0.0, fill=fill, instead=instead)


@briefly
@given(st.integers(1, 4), st.integers(2, 9), st.sampled_from([11, 13, 18]), st.sampled_from([-np.inf, -3.4028235e38]))
def test_softmax_guard_to_mul(rows, length, opset, fill):
    result = rewritten(guarded_attention(rows, length, opset, fill), "softmax-guard-to-mul")
    assert not {"IsNaN", "Where", "And"} & set(op_types(result))


def test_a_guard_that_puts_in_another_number_is_left():
    declined(guarded_attention(2, 3, instead=1.0), "softmax-guard-to-mul", "does not guard")


@pytest.mark.parametrize("test", ["c = IsNaN(a)", "d = IsInf(a) c = Not(d)", "c = Equal(a, a)", "c = Greater(a, k)"])
def test_a_where_that_replaces_nan_or_infinity_is_left(test):
    original = choice(f"{test} [culprit] y = Where(c, b, a)", k=1e30)
    declined(original, "where-to-arithmetic", "not finite")
    declined(original, "comparison-to-floor", "not finite|infinite|no comparison")


def one_hot(classes, shape=(2, 3), opset=13):
    text = f"(int32[{dims(shape)},1] i) => (y) {{ [culprit] e = Equal(i, c) h = Cast<to=1>(e) y = MatMul(h, w) }}"
    return graph(text, opset, c=np.int32(classes), w=(len(classes), 4))


@briefly
@given(shapes, st.integers(2, 9), st.sampled_from([13, 18, 21]))
def test_one_hot_product(shape, count, opset):
    original = one_hot(range(count), shape, opset)
    indices = np.resize(np.int32([-5, -1, 0, count - 1, count, 2**31 - 1]), (*shape, 1))
    assert_same_on(original, replaced(original, "one-hot-product-to-gather", "Equal", "MatMul"), i=indices)
    assert_same_on(original, replaced(original, "comparison-to-floor", "Equal"), i=indices)


@briefly
@given(shapes, opsets)
def test_casts(shape, opset):
    def chain(body):
        return graph(f"(uint8[{dims(shape)}] x) => (y) {{ {body} }}", opset, s=[-1])

    assert op_types(replaced(chain("t = Cast<to=6>(x) [culprit] y = Cast<to=1>(t)"), "merge-casts")) == {"Cast": 1}
    replaced(chain("[culprit] t = Cast<to=1>(x) y = Cast<to=2>(t)"), "merge-casts", "Cast")
    first, *_ = replaced(chain("t = Transpose(x) u = Reshape(t, s) [culprit] y = Cast<to=1>(u)"), "cast-at-input").ops()
    *_, last = replaced(chain("[culprit] t = Cast<to=1>(x) y = Reshape(t, s)"), "cast-at-output").ops()
    assert first.type == last.type == "Cast"


def test_near_misses():
    uneven = [(2, 3), (3,)]
    declined(applied("Max", *uneven), "variadic-to-pairs", "already")
    declined(applied("Max", *uneven), "max-to-reduction", "differ")
    declined(applied("Max", *uneven), "bound-to-clip", "single constant")
    declined(applied("Add", *uneven), "add-to-conv", "differ")
    declined(applied("Add", *uneven), "swap-operands", "already")
    declined(applied("Mul", *uneven), "function-to-pow", "square")
    declined(applied("Mul", (2, 1), (3,)), "mul-to-prelu", "full size")
    declined(applied("Add", *uneven, dtype="uint32"), "add-to-sub", "unsigned")
    for op_type, rewrite_id in [("Mul", "mul-to-matmul"), ("Div", "div-to-reciprocal"), ("Max", "max-by-opposite")]:
        declined(applied(op_type, *uneven, dtype="int32"), rewrite_id, "integers")
    declined(applied("Max", [2], last=[0.0, -1e30]), "max-to-relu", "infinite in fp16")
    declined(applied("Div", [2], last=1e-8), "invert-constant", "fp16")
    declined(applied("Div", [2], last=2.0), "div-to-pow", "run-time")
    per_channel = applied("Mul", [1, 3, 4, 4], last=(3, 1, 1))
    declined(per_channel, "constant-to-channels", "already")
    declined(per_channel, "operands-to-rank-4", "four")
    declined(applied("Mul", [3, 4], last=(3, 4)), "constant-to-full-shape", "full shape")
    declined(applied("Mul", [3, 4], last=(3, 4)), "affine-to-batchnorm", "more than one axis")
    declined(applied("Pow", [3], last=0.3), "pow-to-products", "no such form")
    declined(applied("Pow", [3], last=0.3), "pow-by-signs", "count")
    declined(applied("Pow", [3], last=2.0), "pow-to-exp", "negative")
    declined(applied("Mod<fmod=1>", [3], last=0.3), "mod-to-division", "power of two")
    declined(applied("Equal", [3], [3], dtype="bool"), "comparison-by-logic", "numbers")
    guarded = choice("c = Greater(a, b) l = Log(a) [culprit] y = Where(c, l, b)")
    declined(guarded, "where-to-arithmetic", "Log")
    declined(guarded, "comparison-to-floor", "Log")
    declined(guarded, "where-to-max", "between")
    declined(guarded, "where-by-opposite", "no Not")
    declined(guarded, "softmax-mask-to-add", "Softmax")
    declined(one_hot([0, 2, 1]), "one-hot-product-to-gather", "table")
    truncating = choice("r = Relu(a) t = Cast<to=6>(r) [culprit] u = Cast<to=1>(t) y = Relu(u)")
    declined(truncating, "merge-casts", "no other Cast")
    declined(truncating, "cast-at-input", "more than")
    declined(truncating, "cast-at-output", "more than")
