"""Is an output usable? Each part is judged on its own scale, and what was not compared is no pass."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from npufit.numerics.noise import judge_outputs
from npufit.numerics.parts import parts_of
from npufit.numerics.reference import run
from npufit.numerics.samples import random_inputs
from npufit.numerics.usability import OutputTally
from tests.simulation.number_formats import eight_bit, half
from tests.support import graph

HEADS = "b = Sigmoid(x) [boxes] p = Mul(b, pixels) n = Sub(x, shy) [scores] q = Sigmoid(n)"


def detector(tail="y = Concat<axis=1>(p, q)", pixels=640.0, shy=0.0):
    return graph(f"(float[1,4,50] x) => (y) {{ {HEADS} {tail} }}", pixels=pixels, shy=shy, flat=np.array([1, -1]))


def graded(subject, spoil, feeds=None):
    feeds = feeds or random_inputs(subject)
    expected, tally = run(subject, feeds)["y"], OutputTally(subject, "y")
    tally.add(feeds, expected, np.asarray(spoil(expected.copy()), expected.dtype))
    return tally.on_worst_sample()


def without_scores(values):
    return np.where(values < 1, 0, values)


@pytest.mark.parametrize(
    "tail",
    [
        "y = Concat<axis=1>(p, q)",
        "c = Concat<axis=1>(p, q) t = Transpose<perm=[0,2,1]>(c) y = Reshape(t, flat)",
        "c = Concat<axis=1>(p, q) y = Abs(c)",  # the graph no longer tells, and the values do
    ],
)
def test_scores_are_judged_apart_from_the_boxes_beside_them(tail):
    subject = detector(tail)
    assert graded(subject, half).grade == "close"
    assert graded(subject, without_scores).remark.startswith("is all zeros in ")
    assert graded(subject, eight_bit).grade == "ruined"


def test_scores_beside_boxes_of_their_own_size_are_a_part_too():
    subject = detector(pixels=1.0, shy=3.0)

    def spoil(values):
        values[:, 4:] = 0
        return values

    assert graded(subject, spoil).remark == "is all zeros in the values from Sigmoid scores"


def test_scores_near_zero_may_be_rounded_away_unless_their_grid_could_hold_none():
    alone = graph("(float[1,4,50] x) => (y) { n = Sub(x, shy) y = Sigmoid(n) }", shy=9.0)
    assert graded(alone, np.zeros_like).grade == "close"
    assert graded(alone, np.negative).grade == "ruined"
    assert graded(detector(shy=9.0), lambda values: half(without_scores(values))).grade == "close"
    cut_out = detector("c = Concat<axis=1>(p, q) rest, y = Split<axis=1>(c)", shy=9.0)
    assert graded(cut_out, np.zeros_like).grade == "close"
    assert graded(detector(shy=9.0), eight_bit).grade == "ruined"


def test_a_channel_that_a_relu_has_all_but_switched_off_is_no_part():
    bias = np.array([0, 0, 0, -2.2]).reshape(4, 1)
    subject = graph(
        "(float[1,4,200] x) => (y) { a = Add(x, bias) b = Mul(a, gains) y = Relu(b) }", bias=bias, gains=1 + bias / 2.21
    )
    assert graded(subject, eight_bit).grade == "close"


@pytest.mark.parametrize(
    ("gain", "grade"), [(1.05, "close"), (1.3, "noisy"), (0.4, "ruined"), (-1, "ruined"), (np.nan, "ruined")]
)
def test_the_grades(gain, grade):
    assert graded(graph("(float[4,8] x) => (y) { y = Neg(x) }"), lambda values: values * gain).grade == grade


def test_near_ties_may_be_broken_either_way_and_clear_choices_may_not():
    subject = graph(
        "(float[1,64] x) => (y) { v, at = TopK(x, k) y = Gather(table, at) }", k=np.array([8]), table=(64, 4)
    )
    tied = {"x": 1 + np.arange(64, dtype="f")[None] // 56 + np.linspace(0, 1e-3, 64, dtype="f")}
    clear = {"x": 2 ** np.arange(64, dtype="f")[None] / 2**63}
    assert graded(subject, lambda rows: rows[:, ::-1], tied).is_usable
    assert not graded(subject, lambda rows: rows[:, ::-1], clear).is_usable
    assert not graded(subject, np.zeros_like, tied).is_usable


def test_a_sparse_mask_that_is_lost_is_ruined_though_most_of_it_is_right():
    assert graded(graph("(float[50,50] x) => (y) { y = Greater(x, k) }", k=2.0), np.zeros_like).grade == "ruined"


def test_one_ruined_sample_fails_a_device_and_not_an_average():
    subject = graph("(float[4,8] x) => (y) { y = Neg(x) }")
    tally = OutputTally(subject, "y")
    for seed in range(20):
        feeds = random_inputs(subject, seed)
        tally.add(feeds, -feeds["x"], -feeds["x"] * (0 if seed == 12 else 1.01))
    assert tally.on_worst_sample().remark == "is all zeros on sample 13 of 20"
    assert tally.on_average().grade == "noisy"


def test_a_silent_sample_is_held_to_the_usual_size_of_the_output():
    subject = graph("(float[4,8] x) => (y) { y = Neg(x) }")
    tally = OutputTally(subject, "y")
    for level in (1, 1, 1e-4):
        feeds = {"x": random_inputs(subject)["x"] * np.float32(level)}
        tally.add(feeds, -feeds["x"], 0.01 - feeds["x"])
    assert tally.on_worst_sample().grade == "close"


@pytest.mark.parametrize(
    ("body", "given_outputs", "words"),
    [
        ("a = Abs(x) n = Neg(a) y = Sqrt(n)", {"y": np.zeros((4, 8), "f")}, "NaN everywhere"),
        ("y = RandomNormalLike(x)", {"y": np.zeros((4, 8), "f")}, "random numbers"),
        ("y = Neg(x)", {}, "lack it"),
        ("y = NonZero(x)", {"y": np.zeros((2, 0), np.int64)}, "size depends on the data"),
    ],
)
def test_what_was_not_compared_is_neither_a_fault_nor_right(body, given_outputs, words):
    subject = graph(f"(float[4,8] x) => (y) {{ {body} }}")
    verdict = judge_outputs(subject, random_inputs(subject), given_outputs)["y"]
    assert (verdict.answer, verdict.is_wrong, verdict.is_right) == ("uncompared", False, False)
    assert words in verdict.usability.remark


def test_a_mask_may_be_any_large_number_but_must_not_vanish():
    subject = graph("(float[8,8] x) => (y) { m = Less(x, k) y = Where(m, never, x) }", k=0.0, never=-np.inf)
    feeds = random_inputs(subject)
    verdicts = [
        judge_outputs(subject, feeds, {"y": np.where(feeds["x"] < 0, np.float32(mask), feeds["x"])}, "float16")["y"]
        for mask in (-np.inf, -65504, 0)
    ]
    assert [verdict.is_wrong for verdict in verdicts] == [False, False, True]


@pytest.mark.parametrize(
    ("precision", "usual", "answer"),
    [(None, None, "guessed"), (None, "float16", "fault"), (None, "int8", "noise"), ("int8", "float16", "noise")],
)
def test_only_a_known_precision_excuses_8_bit_noise_that_lies_on_no_grid(precision, usual, answer):
    subject = graph("(float[1,8,8,8] x) => (y) { y = Conv(x, w) }", w=(8, 8, 1, 1))
    feeds = random_inputs(subject)
    right = run(subject, feeds)["y"]
    noisy = right + np.random.default_rng(0).normal(0, np.abs(right).max() / 150, right.shape).astype("f")
    assert judge_outputs(subject, feeds, {"y": noisy}, precision, usual)["y"].answer == answer
    assert judge_outputs(subject, feeds, {"y": eight_bit(right)}, precision, usual)["y"].answer == "noise"


@given(st.lists(st.integers(-3, 3), min_size=1, max_size=5), st.integers(0, 2), st.booleans())
def test_the_parts_cover_the_tensor_once_and_a_zeroed_one_is_never_right(exponents, axis, is_hidden):
    names = [f"p{index}" for index in range(len(exponents))]
    body = " ".join(f"{name} = Mul(x, k{name})" for name in names)
    tail = "y = Neg(c)" if is_hidden else "y = Identity(c)"
    gains = {f"k{name}": 30.0**exponent / 1e3 for name, exponent in zip(names, exponents)}
    subject = graph(f"(float[4,5,6] x) => (y) {{ {body} c = Concat<axis={axis}>({','.join(names)}) {tail} }}", **gains)
    feeds = random_inputs(subject)
    expected = run(subject, feeds)["y"]
    parts = parts_of(subject, "y", expected)
    covered = sum(np.ones(expected.shape, int) if part.mask is None else part.mask for part in parts)
    assert (covered == 1).all()
    assert judge_outputs(subject, feeds, {"y": expected * np.float32(1 + 1e-6)}, "float32")["y"].is_right
    for part in parts:
        zeroed = np.where(True if part.mask is None else part.mask, 0, expected)
        assert not judge_outputs(subject, feeds, {"y": zeroed}, "int8")["y"].is_right
