"""Cures for faults of the HTP, as the rules predict them and as its emulator then runs them."""

from contextlib import closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from npufit.api.fixing import fix_graph
from npufit.graph import load, to_proto
from npufit.rewrites.cleanup import with_integer_types
from npufit.rewrites.reasons import Declined
from npufit.rewrites.registry import Grade
from npufit.rules.target import resolve
from npufit.search.options import SearchOptions
from npufit.toolchain.selection import open_toolchain
from tests.rewrites.harness import assert_same_results, declined, op_types, quantized, rewritten
from tests.support import dims, graph, model
from tests.targets.cases import ints, one
from tests.targets.test_qnn import DEFECTS, FALLBACKS, IMAGE, TARGET, WRONG_FROM, as_written, needs_qnn, observe

INT8, UINT8 = np.dtype(np.int8), np.dtype(np.uint8)
RANK_6 = "a = Reshape(x, split)  b = Reciprocal(a)  y = Reshape(b, merged)"
EMPTY = "[culprit] e = Slice(x, zero, zero, axis)"
SICK = {
    "cast-uint8": DEFECTS["cast-uint8"],
    "camera-frame": model(
        "(uint8[1,6,8,3] x) => (y) { t = Transpose<perm=[0,3,1,2]>(x)  c = Cast<to=1>(t)  d = Div(c, full)"
        "  y = Conv(d, w) }",
        full=255.0,
        w=(4, 3, 3, 3),
    ),
    "rank-6": one(IMAGE, RANK_6, split=ints(2, 2, 2, 3, 2, 4), merged=ints(4, 48)),
    "int8-lrn": DEFECTS["signed-8-bit-layout"],
    "int8-neg": FALLBACKS["signed-8-bit"],
    "int8-at-both-ends": model(
        f"(int8[{IMAGE}] x) => (y) {{ a = DequantizeLinear(x, s, z)  b = LeakyRelu(a)  y = QuantizeLinear(b, s, z) }}",
        s=0.05,
        z=np.int8(50),
    ),
    "empty-slice": one(IMAGE, f"{EMPTY}  c = Concat<axis=1>(x, e)  y = Relu(c)", zero=ints(0), axis=ints(1)),
    "roi-align": DEFECTS["roi-align-old-opset"],
    **{name: DEFECTS[name] for name in ("rms-norm-gain-first", "scaled-input-rank-5", "gather-from-flattened")},
    **{name: DEFECTS[name] for name in ("gemm-between-matrices", "pad-end-quantized", "pow-broadcast-base")},
    **{name: DEFECTS[name] for name in ("swish-16-bit", "swish-16-bit-after-mul")},
    **{name: DEFECTS[name] for name in ("outer-product-of-reshapes", "bias-after-rescaling", "bias-after-adding-zero")},
    "pad-of-slice": DEFECTS["pad-of-slice"],
    "blocks": FALLBACKS["block-weights-in-float"],
}
if TARGET.sdk != "2.7":
    del SICK["cast-uint8"], SICK["camera-frame"], SICK["blocks"]


@given(rows=st.integers(3, 9), width=st.integers(3, 9), lead=st.sampled_from(["", "1,", "2,3,"]), data=st.data())
def test_a_slice_by_rows_takes_the_same_values(rows, width, lead, data):
    start = data.draw(st.integers(0, rows * width - 2))
    text = f"(float[{lead}{rows * width}] x) => (y) {{ [culprit] y = Slice(x, a, b, axis) }}"
    before = graph(text, data.draw(st.sampled_from([11, 13, 21])), a=ints(start), b=ints(start + 2), axis=ints(-1))
    assert_same_results(before, rewritten(before, "slice-by-rows"), Grade.EXACT)


def test_a_line_of_prime_length_has_no_rows():
    text = "(float[1,31] x) => (y) { [culprit] y = Slice(x, a, b, axis) }"
    declined(graph(text, a=ints(2), b=ints(5), axis=ints(1)), "slice-by-rows", "no row")


@given(blocks=st.integers(1, 3), size=st.sampled_from([2, 16]), opset=st.sampled_from([21, 23]))
def test_weights_leave_their_blocks_with_their_values(blocks, size, opset):
    body = f"w = DequantizeLinear<axis=0, block_size={size}>(c, s)  [culprit] y = MatMul(x, w)"
    codes = np.arange(blocks * size * 3).reshape(-1, 3).astype(np.int8)
    scales = np.linspace(0.01, 0.1, blocks * 3, dtype=np.float32).reshape(-1, 3)
    before = graph(f"(float[2,{blocks * size}] x) => (y) {{ {body} }}", opset, c=codes, s=scales)
    after = rewritten(before, "weights-without-blocks")
    assert op_types(after) == {"MatMul": 1}
    assert_same_results(before, after, Grade.ROUNDING)
    declined(
        graph("(float[2,4] x) => (y) { [culprit] y = MatMul(x, w) }", w=(4, 3)), "weights-without-blocks", "not in"
    )


@given(shape=st.sampled_from(["8", "2,8", "1,2,3,8"]), opset=st.sampled_from([13, 17, 21]))
def test_a_guard_against_nan_is_dropped_only_from_integers(shape, opset):
    real = one(shape, "s = Softmax(x)  [culprit] n = IsNaN(s)  w = Where(n, zero, s)  y = Neg(w)", opset, zero=0.0)
    before = load(as_written(real, 8))
    after = rewritten(before, "drop-nan-guard")
    assert op_types(after).keys().isdisjoint({"IsNaN", "Where"})
    assert_same_results(before, after, Grade.ROUNDING)
    declined(load(real), "drop-nan-guard", "not quantised")


@pytest.fixture(scope="module")
def emulator():
    with closing(open_toolchain(TARGET, time_limit=120)) as toolchain:
        yield toolchain


@pytest.mark.parametrize("name", SICK)
def test_the_cure_is_found(name):
    _, result = fix_graph(load(SICK[name]), TARGET)
    assert not result.before.ok
    assert (result.after.whole, result.after.right) == (True, True)
    assert result.equivalence.status in ("identical", "rounding")


@needs_qnn
@pytest.mark.parametrize("name", SICK)
def test_the_emulator_runs_the_cure_whole_and_right(emulator, name):
    outcome, error = observe(emulator, fix_graph(load(SICK[name]), TARGET)[0])
    assert error < 1.5 * WRONG_FROM, outcome.message  # one step of these coarse grids is a twentieth of the peak
    assert outcome.partitions == 1
    assert "cpu" not in outcome.placement.values()


@given(
    st.sampled_from(["uint8", "int8", "uint16", "int16"]),
    st.sampled_from([1, 10, 11]),
    st.lists(st.integers(1, 5), min_size=1, max_size=4),
    st.sampled_from([11, 13, 19]),
)
def test_cast_through_int32(source, to, shape, opset):
    original = graph(f"({source}[{dims(shape)}] x) => (y) {{ [culprit] y = Cast<to={to}>(x) }}", opset)
    assert op_types(rewritten(original, "cast-through-int32")) == {"Cast": 2}


def test_an_integer_that_int32_cannot_hold_is_declined():
    declined(graph("(uint32[4] x) => (y) { [culprit] y = Cast<to=1>(x) }"), "cast-through-int32", "8 or 16 bits")


@given(
    st.lists(st.integers(1, 4), min_size=1, max_size=5),
    st.sampled_from(["x, e", "e, x", "x, e, x"]),
    st.sampled_from([11, 13, 18]),
    st.data(),
)
def test_concat_drop_empty(shape, parts, opset, data):
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    body = f"{EMPTY}  c = Concat<axis={axis}>({parts})  y = Relu(c)"
    original = graph(f"(float[{dims(shape)}] x) => (y) {{ {body} }}", opset, zero=ints(0), axis=ints(axis))
    assert "Slice" not in op_types(rewritten(original, "concat-drop-empty"))


def test_a_slice_with_elements_is_declined():
    body = "[culprit] e = Slice(x, zero, end)  y = Concat<axis=0>(x, e)"
    subject = graph(f"(float[4] x) => (y) {{ {body} }}", zero=ints(0), end=ints(1))
    declined(subject, "concat-drop-empty", "has elements")


def network(dtype, opset=13, channels=4):
    body = "c = Conv(x, w, b)  a = Add(c, offset)  l = LeakyRelu(a)  y = Mul(l, c)"
    weights = {"w": (channels, 4, 3, 3), "b": (channels,), "offset": (channels, 1, 1)}
    return quantized(graph(f"(float[{IMAGE}] x) => (y) {{ {body} }}", opset, **weights), dtype)


@given(st.sampled_from([(INT8, UINT8), (UINT8, INT8)]), st.sampled_from([11, 13, 21]), st.integers(1, 5))
def test_other_code_types_keep_every_value(types, opset, channels):
    original = network(types[0], opset, channels)
    moved = load(to_proto(with_integer_types(original, types[1], INT8)))
    assert_same_results(original, moved, Grade.EXACT)
    conv, *others = moved.ops()
    assert [tensor.quant.dtype for tensor in conv.inputs] == [types[1], INT8, np.int32]
    assert {tensor.quant.dtype for op in others for tensor in (*op.inputs, *op.outputs)} == {types[1]}


def test_codes_at_the_ends_keep_their_type():
    original = load(SICK["int8-at-both-ends"])
    moved = with_integer_types(original, UINT8, INT8)
    assert (moved.inputs, moved.type("y")) == (original.inputs, original.type("y"))
    assert_same_results(original, moved, Grade.EXACT)


def test_codes_of_the_wanted_type_are_declined():
    with pytest.raises(Declined, match="uint8 already"):
        with_integer_types(network(UINT8), UINT8, INT8)


def test_uint8_activations_become_int8_for_a_chip_that_refuses_them():
    fixed, result = fix_graph(network(UINT8), resolve("stm32n6"))
    assert (result.before.right, result.after.right) == (False, True)
    assert {op.output.quant.dtype for op in fixed.ops()} == {INT8}


def test_a_kept_operator_keeps_its_codes():
    original = network(INT8)
    (leaky,) = (op.name for op in original.ops() if op.type == "LeakyRelu")
    fixed, _ = fix_graph(original, TARGET, SearchOptions(keep=[leaky]))
    assert fixed.op(fixed.node(leaky)).output.quant.dtype == INT8
