"""The verifier on hostile values, and the bounds that decide which of them can reach a rewrite."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from npufit.graph import Tensor
from npufit.numerics.reference import run
from npufit.rewrites.bounds import TERMS, Bounds, bounds_of
from npufit.rewrites.hostile import VALUE_KINDS, HostileInputs
from npufit.rewrites.reasons import Declined, Reason
from npufit.rewrites.registry import Grade
from npufit.rewrites.verify import verify
from tests.support import graph

CONSTANTS = {"one": 1.0, "half": 0.5, "zero": 0.0, "two": 2.0, "low": -1.0, "six": 6.0, "last": [-1], "w": (8, 8)}


def declined_as(reason, words=None):
    return pytest.raises(Declined, match=words, check=lambda declined: declined.reason is reason)


def piece(body, inputs="float[8,8] x"):
    return graph(f"({inputs}) => (y) {{ {body} }}", **CONSTANTS)


ONE, PAIR = "float[8,8] x", "float[8,8] x, float[8,8] b"
# Each second form passes on normal random values.
WRONG_SOMEWHERE = [
    ("sentinels", PAIR, "y = Max(x, b)", "d = Sub(b, x) r = Relu(d) y = Add(x, r)"),
    ("sentinels", "int64[8,8] x", "y = Abs(x)", "f = Cast<to=1>(x) a = Abs(f) y = Cast<to=7>(a)"),
    ("sentinels", ONE, "y = Softplus(x)", "e = Exp(x) s = Add(e, one) y = Log(s)"),
    ("ties", ONE, "c = Less(x, six) y = Cast<to=1>(c)", "c = LessOrEqual(x, six) y = Cast<to=1>(c)"),
    ("zeros", ONE, "y = Sign(x)", "a = Abs(x) y = Div(x, a)"),
    ("infinities", ONE, "y = Relu(x)", "h = Mul(x, half) a = Abs(h) y = Add(h, a)"),
    ("NaN", PAIR, "c = Greater(x, b) y = Where(c, x, b)", "y = Max(x, b)"),
]


@pytest.mark.parametrize(("kind", "inputs", "original", "form"), WRONG_SOMEWHERE)
def test_a_form_that_is_wrong_somewhere_is_found_out(kind, inputs, original, form):
    with declined_as(Reason.OUT_OF_RANGE, kind):
        verify(piece(original, inputs), piece(form, inputs), Grade.ROUNDING)


def test_a_sum_in_another_order_passes_though_it_cancels():
    backwards = "r = Slice(x, last, first, last, last) y = ReduceSum(r, last)"
    text = "(float[64,300] x) => (y) {{ {} }}"
    before, after = (graph(text.format(one), last=[-1], first=[-999]) for one in ("y = ReduceSum(x, last)", backwards))
    assert verify(before, after, Grade.ROUNDING).largest_error > 0


def test_a_huge_value_excuses_no_error_in_another_row():
    shifted = "m = ReduceMax(x) d = Sub(x, m) s = ReduceMean<axes=[1]>(d) y = Add(s, m)"
    with declined_as(Reason.OUT_OF_RANGE, "sentinels"):
        verify(piece("y = ReduceMean<axes=[1]>(x)"), piece(shifted), Grade.ROUNDING)


def test_a_result_that_is_never_defined_is_no_pass():
    undefined = piece("a = Abs(x) n = Sub(low, a) y = Sqrt(n)")
    with declined_as(Reason.UNDEFINED):
        verify(undefined, undefined, Grade.EXACT)


@pytest.mark.parametrize(
    ("inputs", "body", "wanted"),
    [
        ("float[8,8] x", "s = Sigmoid(x) y = Mul(s, six)", Bounds(0, 6, True)),
        ("uint8[8,8] x", "c = Cast<to=1>(x) y = Sub(one, c)", Bounds(-254, 1, False)),
        ("float[8,8] x", "m = MatMul(x, w) y = Clip(m, low, six)", Bounds(-1, 6, False)),
        ("float[8,8] x", "y = MatMul(x, w)", TERMS),
        ("float[8,8] x", "m = MatMul(x, w) y = Div(one, m)", Bounds()),
    ],
)
def test_what_the_graph_proves(inputs, body, wanted):
    assert bounds_of(Tensor(piece(body, inputs), "y")) == wanted


def test_a_nan_is_not_forgotten_in_bfloat16():
    subject = piece("c = Clip(x, low, six) b = Cast<to=16>(c) y = Cast<to=1>(b)")
    assert bounds_of(Tensor(subject, "y")).has_nan


def test_a_product_of_constants_is_not_bounded_by_its_bias():
    subject = piece("s = Sigmoid(x) t = Abs(w) c = Mul(t, six) y = Gemm(c, t, s)")
    assert bounds_of(Tensor(subject, "y")).high >= run(subject, {"x": np.zeros((8, 8), np.float32)})["y"].max()


def test_a_sum_is_not_trusted_to_be_finite_where_that_matters():
    assert bounds_of(Tensor(piece("y = MatMul(x, w)"), "y"), trusts_sums=False) == Bounds()


STEPS = [
    *(f"{name}(@)" for name in ("Relu", "Abs", "Neg", "Sigmoid", "Tanh", "Exp", "Log", "Sqrt", "Softplus", "Floor")),
    *("Softmax(@)", "LogSoftmax(@)", "Sin(@)", "Reciprocal(@)", "Transpose(@)", "LpNormalization(@)", "Elu(@)"),
    *("Mul(@, @)", "Add(@, x)", "Sub(half, @)", "Div(@, two)", "Pow(@, two)", "Max(@, x)", "Clip(@, low, six)"),
    *("MatMul(@, w)", "Mul(@, low)", "Min(@, half)", "PRelu(@, low)", "Mod<fmod=1>(@, two)", "MatMul(@, x)"),
]


@given(st.lists(st.sampled_from(STEPS), min_size=1, max_size=5))
def test_no_value_leaves_its_bounds(steps):
    body = " ".join(f"t{at + 1} = {step.replace('@', f't{at}')}" for at, step in enumerate(steps))
    subject = piece(
        f"f = Cast<to=1>(v) h = Mul(f, half) t0 = Clip(h, low, six) x = Tanh(h) {body} y = Identity(t{len(steps)})",
        "int8[8,8] v",
    )
    proved = bounds_of(Tensor(subject, "y"), trusts_sums=False)
    hostile = HostileInputs(subject, {"v": Bounds()})
    for seed, kind in enumerate(VALUE_KINDS):
        values = run(subject, hostile.feeds(kind.draw, {"v": np.zeros((8, 8), np.int8)}, seed))["y"]
        seen, room = Bounds.of(values), 1e-5 * (1 + min(proved.peak, 1e30))
        assert np.isnan(values).all() or Bounds(proved.low - room, proved.high + room, proved.has_nan).holds(seen)
