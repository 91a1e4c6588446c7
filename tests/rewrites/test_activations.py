from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from npufit.numerics.reference import run
from npufit.rewrites.reasons import Declined
from tests.rewrites.arithmetic import (
    EDGES,
    assert_same_on,
    briefly,
    broadcastable,
    largest_value,
    opsets,
    replaced,
    shapes,
)
from tests.rewrites.harness import declined, op_types, quantized, rewritten
from tests.support import dims, graph

NEWER = {"HardSwish": 14, "Celu": 12, "Mish": 18, "Gelu": 20, "Swish": 24}
ELUS = ["Elu<alpha={a}>", "Selu<alpha={a}, gamma={b}>", "Celu<alpha={a}>"]
GELUS = ["Gelu", 'Gelu<approximate="tanh">', "com.microsoft.Gelu", "com.microsoft.FastGelu"]
SWISHES = ["Swish<alpha={a}>", "com.microsoft.QuickGelu<alpha={a}>"]
HARD_SIGMOID, LEAKY = "HardSigmoid<alpha={a}, beta={b}>", "LeakyRelu<alpha={b}>"
# Each rewrite, with operators that it replaces.
FORMS = {
    "sigmoid-to-tanh": ["Sigmoid"],
    "tanh-to-sigmoid": ["Tanh"],
    "sigmoid-to-exp": ["Sigmoid", "Tanh"],
    "elu-to-exp": ELUS,
    "elu-to-plain-elu": ELUS[1:],
    "elu-to-selu": ELUS[:1],
    "gelu-to-primitives": GELUS,
    "gelu-to-sigmoid": GELUS,
    "erf-to-tanh": ["Erf"],
    "erf-to-sigmoid": ["Erf"],
    "swish-to-sigmoid": SWISHES,
    "swish-to-tanh": SWISHES,
    "mish-to-softplus": ["Mish"],
    "mish-to-sigmoid": ["Mish"],
    "softplus-to-exp": ["Softplus"],
    "softplus-to-sigmoid": ["Softplus"],
    "softsign-to-div": ["Softsign"],
    "bound-to-clip": ["Relu"],
    "clip-to-max-min": ["Relu"],
    "relu-to-abs": ["Relu"],
    "leaky-to-relus": [LEAKY, "Abs"],
    "leaky-to-max": [LEAKY, "Abs"],
    "leaky-to-prelu": [LEAKY, "Abs", "Relu"],
    "hard-sigmoid-to-clip": [HARD_SIGMOID, "HardSwish"],
    "hard-sigmoid-to-relus": [HARD_SIGMOID],
    "hard-swish-to-hard-sigmoid": ["HardSwish"],
    "threshold-to-where": ["Sign", "ThresholdedRelu<alpha={a}>", "Shrink<lambd={a}, bias={b}>"],
    "sign-to-floor": ["Sign"],
    "floor-by-opposite": ["Floor", "Ceil"],
    "round-to-floor": ["Round"],
    "neg-to-sub": ["Neg"],
    "reciprocal-to-div": ["Reciprocal"],
    "div-to-pow": ["Reciprocal"],
    "function-to-pow": ["Sqrt", "Exp"],
    "pow-to-exp": ["Sqrt"],
    "exp-by-doubling": ["Exp"],
    "log-to-reduction": ["Log"],
    "hyperbolic-to-exp": ["Sinh", "Cosh"],
    "inverse-hyperbolic-to-log": ["Asinh", "Acosh", "Atanh"],
    "trigonometry-by-complement": ["Sin", "Cos", "Asin", "Acos"],
    "tan-to-div": ["Tan"],
}


def unary(node, shape, opset=13, dtype="float"):
    opset = max(opset, NEWER.get(node.partition("<")[0], 0))
    return graph(f"({dtype}[{dims(shape)}] x) => ({dtype}[{dims(shape)}] y) {{ [culprit] y = {node}(x) }}", opset)


def op_type(node):
    return node.partition("<")[0].removeprefix("com.microsoft.")


@pytest.mark.parametrize("rewrite_id", FORMS)
@briefly
@given(shapes, st.sampled_from([0.25, 1.0, 1.7]), st.sampled_from([0.1, 1.0, 2.5]), opsets, st.data())
def test_unary_forms(rewrite_id, shape, a, b, opset, data):
    node = data.draw(st.sampled_from(FORMS[rewrite_id]))
    replaced(unary(node.format(a=a, b=b), shape, opset), rewrite_id, op_type(node))


@pytest.mark.parametrize(("rewrite_id", "node"), [(key, node) for key, nodes in FORMS.items() for node in nodes])
def test_unary_forms_at_the_edges(rewrite_id, node):
    points = np.concatenate([EDGES, -EDGES])
    points = points[np.abs(points) < 20] if node == "Sin" else points
    original = unary(node.format(a=0.5, b=0.75), points.shape)
    assert_same_on(original, replaced(original, rewrite_id), 5e-6, x=points)


@pytest.mark.parametrize(
    ("rewrite_id", "node"),
    [
        ("leaky-to-prelu", "LeakyRelu<alpha=0.1>"),
        ("leaky-to-max", "LeakyRelu<alpha=0.1>"),
        ("leaky-to-relus", "Abs"),
        ("hard-swish-to-hard-sigmoid", "HardSwish"),
        ("bound-to-clip", "Relu"),
    ],
)
def test_unary_forms_stay_quantized(rewrite_id, node):
    replaced(unary(node, [1, 4, 8, 8]), rewrite_id, in_qdq=True)


def clip(shape, low, high, opset=13):
    text = f"(float[{dims(shape)}] x) => (y) {{ [culprit] y = Clip(x, low, high) }}"
    return graph(text, opset, low=np.float32(low), high=np.float32(high))


bounds = st.sampled_from([-np.inf, -2, -0.5, 0, 1e-9, 0.5, 6, np.inf])


@given(shapes, st.lists(bounds, min_size=2, max_size=2, unique=True).map(sorted), opsets)
def test_clip(shape, limits, opset):
    original = clip(shape, *limits, opset)
    replaced(original, "clip-to-max-min", "Clip")
    replaced(original, "clip-to-relus", "Clip")
    if limits[0] > 0 or limits[1] <= 0:
        (op,) = (op for op in replaced(original, "clip-from-zero").ops() if op.type == "Clip")
        assert op.attrs["min"] <= 0 < op.attrs["max"]


def test_a_tiny_lower_bound_still_guards_a_division():
    original = clip([3], 1e-12, 1)
    assert_same_on(original, replaced(original, "clip-to-relus"), 1e-20, x=np.float32([-1, 0, 1e-6]))


def test_relu6_by_relus_saturates_for_any_input():
    original = clip([4], 0, 6)
    assert_same_on(original, replaced(original, "clip-to-relus"), x=np.float32([-np.inf, -1e9, 1e9, np.inf]))


@pytest.mark.parametrize(
    ("body", "points"),
    [("a = Log(x) [culprit] y = Max(a, m)", [0, 1]), ("a = Exp(x) [culprit] y = Min(a, k)", [1, 50, 99])],
)
def test_a_distant_bound_holds_back_what_has_overflowed(body, points):
    original = graph(f"(float[{len(points)}] x) => (y) {{ {body} }}", k=100.0, m=-100.0)
    assert_same_on(original, replaced(original, "clip-to-relus"), x=np.float32(points))


def test_an_integer_bound_that_no_float_holds():
    original = graph("(int64[3] x) => (y) { [culprit] y = Min(x, k) }", k=np.int64(2**55 + 1))
    declined(original, "bound-to-clip", "single constant")


def test_round_next_to_a_half_and_at_the_end_of_fp16():
    halves = np.float32([-2.5, -1.5, -0.5, 0, 0.5, 1.5, 2.5, 60000.5])
    points = np.concatenate([halves, np.nextafter(halves, np.float32(9e4)), np.nextafter(halves, np.float32(-9e4))])
    original = unary("Round", points.shape)
    result = replaced(original, "round-to-floor")
    assert_same_on(original, result, 0, x=points)
    assert largest_value(result, x=points) < 65504


def test_clip_with_bounds_at_run_time():
    replaced(graph("(float[5] x, float low) => (y) { [culprit] y = Clip(x, low) }"), "clip-to-max-min", "Clip")


@briefly
@given(shapes, st.integers(1, 100), opsets)
def test_clip_plain_bounds(shape, code, opset):
    text = f"(float[{dims(shape)}] x) => (y) {{ high = DequantizeLinear(q, s) [culprit] y = Clip(x, , high) }}"
    (op,) = replaced(graph(text, opset, q=np.int8(code), s=np.float32(0.02)), "clip-plain-bounds").ops()
    assert not op.parameter_inputs["max"].is_quantized


@given(shapes, st.data(), opsets)
def test_prelu(shape, data, opset):
    text = f"(float[{dims(shape)}] x) => (y) {{ [culprit] y = PRelu(x, a) }}"
    slopes = broadcastable(data, shape)
    replaced(graph(text, opset, a=slopes), "leaky-to-relus", "PRelu")
    replaced(graph(text, opset, a=np.full(slopes, 0.2)), "prelu-to-leaky", "PRelu", in_qdq=True)


SPELT_OUT = [
    ("Gelu", "a = Mul(x, k0_70710678) [culprit] b = Erf(a) c = Add(k1, b) d = Mul(k0_5, c) y = Mul(d, x)"),
    (
        "Gelu",
        "[culprit] a = Pow(x, k3) b = Mul(a, k0_044715) c = Add(x, b) d = Mul(c, k0_7978846) "
        "e = Tanh(d) f = Add(e, k1) h = Mul(x, k0_5) y = Mul(h, f)",
    ),
    ("HardSwish", "a = Add(x, k3) b = Clip(a, k0, k6) c = Mul(x, b) [culprit] y = Div(c, k6)"),
    ("HardSigmoid", "a = Add(x, k3) [culprit] b = Clip(a, k0, k6) y = Div(b, k6)"),
    ("Mish", "a = Exp(x) b = Add(a, k1) [culprit] c = Log(b) d = Tanh(c) y = Mul(x, d)"),
    ("Swish", "a = Neg(x) [culprit] b = Exp(a) c = Add(b, k1) y = Div(x, c)"),
    ("LeakyRelu", "a = Greater(x, k0) b = Mul(x, k0_5) [culprit] y = Where(a, x, b)"),
    ("Elu", "a = Less(x, k0) b = Exp(x) c = Sub(b, k1) [culprit] y = Where(a, c, x)"),
]


def formula(body, shape=(4, 9), opset=24, outputs="y"):
    """A name such as k0_5 stands for the constant 0.5."""
    words = body.replace("(", " ").replace(")", " ").replace(",", " ").split()
    constants = {word: np.float32(word[1:].replace("_", ".")) for word in words if word[0] == "k"}
    return graph(f"(float[{dims(shape)}] x) => ({outputs}) {{ {body} }}", opset, **constants)


@given(st.sampled_from(SPELT_OUT), shapes, st.sampled_from([20, 22]))
def test_fuse_activation(case, shape, opset):
    original = formula(case[1], shape, max(opset, NEWER.get(case[0], 0)))
    assert op_types(rewritten(original, "fuse-activation")) == {case[0]: 1}


@briefly
@given(shapes, opsets)
def test_gelu_in_its_other_forms(shape, opset):
    exact, approximate = (formula(body, shape, opset) for _, body in SPELT_OUT[:2])
    usual = ["Div", "Erf", "Add", "Mul", "Mul"]
    assert [op.type for op in rewritten(exact, "gelu-to-usual-order").ops()] == usual
    assert [op.type for op in rewritten(approximate, "tanh-gelu-to-erf").ops()] == usual
    replaced(exact, "erf-gelu-to-tanh", "Erf")


GATE = "a = Div(x, k{}) [culprit] b = Erf(a) c = Add(b, k{}) d = Mul(x, c) y = Mul(d, k0_5)"


@given(shapes, st.sampled_from(["3", "0_4", "1_5"]), st.sampled_from(["1", "2", "0_25"]), opsets)
def test_a_gate_like_gelu_becomes_a_true_gelu(shape, divisor, offset, opset):
    result = rewritten(formula(GATE.format(divisor, offset), shape, opset), "erf-gate-to-gelu")
    (division,) = (op for op in result.ops() if op.type == "Div")
    assert division.inputs[1].value == np.float32(np.sqrt(2))


@pytest.mark.parametrize(
    "body",
    [
        "a = Sigmoid(x) [culprit] y = Clip(a, k0_0000001, k0_9999999)",
        "a = Relu(x) [culprit] y = Add(a, k0_0000001)",
        "a = Exp(x) b = Add(a, k1) [culprit] c = Log(b) y = Max(c, k0_00000001)",
    ],
)
def test_a_guard_against_zero_is_not_fused_away(body):
    original = formula(body, [3])
    with suppress(Declined):
        assert run(rewritten(original, "fuse-activation"), {"x": np.float32([-200, 0, 200])})["y"].min() > 0


def test_near_misses_of_fusion():
    for rewrite_id in ("fuse-activation", "gelu-to-usual-order", "erf-gelu-to-tanh", "tanh-gelu-to-erf"):
        declined(formula(GATE.format("1_42", "1")), rewrite_id, "not part")
    declined(formula(GATE.format("1_4142135", "1")), "erf-gate-to-gelu", "true GELU")
    declined(formula(SPELT_OUT[2][1], outputs="y, b"), "fuse-activation", "not part")
    declined(formula("a = Relu(x) [culprit] y = Min(a, k5000)"), "fuse-activation", "not part")


def test_near_misses():
    declined(unary("Elu", [3]), "elu-to-plain-elu", "already")
    declined(unary("Celu<alpha=-1.0>", [3]), "elu-to-exp", "not positive")
    for rewrite_id, node in [
        ("erf-to-tanh", "Erf"),
        ("erf-to-sigmoid", "Erf"),
        ("gelu-to-sigmoid", "Gelu"),
        ("softplus-to-sigmoid", "Softplus"),
        ("exp-by-doubling", "Exp"),
    ]:
        declined(unary(node, [3], dtype="double"), rewrite_id, "float32")
    for rewrite_id in ("leaky-to-relus", "leaky-to-max", "leaky-to-prelu"):
        declined(unary("Abs", [3], dtype="int32"), rewrite_id, "integers")
    for rewrite_id in ("sign-to-floor", "threshold-to-where"):
        declined(unary("Sign", [3], dtype="int32"), rewrite_id, "integers")
    declined(clip([3], 0, 6), "clip-from-zero", "already")
    declined(clip([3], 0, 6), "clip-plain-bounds", "already")
    declined(clip([3], 0, 1e9), "clip-to-relus", "huge")
    mixed = graph("(float[2] x) => (y) { [culprit] y = PRelu(x, a) }", a=[0.5, 2.0])
    declined(mixed, "leaky-to-max", "both sides")
    declined(mixed, "prelu-to-leaky", "several")


@pytest.mark.parametrize("rewrite_id", ["sigmoid-to-exp", "exp-by-doubling"])
def test_a_form_that_would_add_noise_to_codes_is_refused(rewrite_id):
    with pytest.raises(Declined):
        rewritten(quantized(unary(FORMS[rewrite_id][0], [1, 256])), rewrite_id)
