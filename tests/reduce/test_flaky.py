"""Checks that fail at random, and faults that come and go."""

import itertools
import random

import numpy as np
import pytest

from npufit.device.cutter import Cutter
from npufit.device.piece import Piece
from npufit.device.session import Session
from npufit.errors import NpufitError, ToolchainError
from npufit.graph import load
from npufit.reduction import proof
from npufit.reduction.checks import UserCheck
from npufit.reduction.matching import FaultMatcher
from npufit.reduction.tester import FlakyError, SavedAnswers
from npufit.reduction.tester import Tester as CandidateTester
from npufit.rules.target import Target
from npufit.toolchain.interface import Outcome
from tests.reduce.helpers import Device, has, kept, network, reduce, reduced
from tests.support import graph

SMALL = network(2)
TINY = graph("(float[4] x) => (float[4] y) { [n] y = Neg(x) }")
CUTTER = Cutter(TINY, {"x": np.ones(4, np.float32)})


class _NoMoreAnswersError(Exception):
    pass


class Scripted(UserCheck):
    def __init__(self, answers):
        super().__init__()
        self.pending = list(answers)

    def _call(self, *_, **__):
        if not self.pending:
            raise _NoMoreAnswersError
        return Outcome({"shows": "crash", "gone": "ok", "other": "refused"}[self.pending.pop(0)])

    __call__ = _call  # a scratch folder for each of these many calls would take minutes


def passes_proof(answers, *, is_flaky):
    """None when the proof would ask for more answers than these."""
    check = Scripted(["shows", *answers])
    matcher = FaultMatcher(check, Target(), CUTTER, None, None)
    tester = CandidateTester(Session(check), matcher, SavedAnswers(None, "", (), print))
    tester.shows(CUTTER.whole(), "")
    tester.is_flaky = is_flaky
    try:
        proof.prove(tester, [])
    except _NoMoreAnswersError:
        return None
    except (FlakyError, proof.UselessCheckError):
        return False
    return True


def accepted_sequences(*, is_flaky):
    pending, accepted = [[]], []
    for answers in pending:
        if (passes := passes_proof(answers, is_flaky=is_flaky)) is None:
            pending += [[*answers, "shows"], [*answers, "gone"]]
        elif passes:
            accepted.append(answers)
    return accepted


def test_all_the_answers_that_pass_a_proof_are_rare_at_any_chance_of_failure():
    """Every sequence of answers is tried. The long proof gives up after two misses here, to keep them few."""
    chance = np.linspace(0, 1, 101)
    for is_flaky in (False, True):
        accepted = accepted_sequences(is_flaky=is_flaky)
        total = sum(chance ** one.count("shows") * (1 - chance) ** one.count("gone") for one in accepted)
        assert 0 < total.max() <= 1 / 256


def test_a_control_that_fails_in_another_way_counts_for_nothing():
    assert passes_proof(["shows", "other"] * 4, is_flaky=False) is False
    assert passes_proof(["shows", "other", "shows"] * 4, is_flaky=False)
    assert passes_proof(["shows", "other"] * 8, is_flaky=True) is False


@pytest.mark.parametrize("options", [{}, {"shrink": True}, {"anonymize": True}, {"repeat": 3}, {"max_calls": 4}])
def test_a_check_that_fails_at_random_is_refused(tmp_path, options):
    for seed, chance in enumerate((0.3, 0.5, 0.5, 0.7, 0.9)):
        coin = random.Random(seed)
        with pytest.raises(NpufitError):
            reduced(TINY, lambda _, coin=coin, chance=chance: coin.random() < chance, tmp_path / "out", **options)
        assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("kind", ["crash", "wrong-result", "fallback"])
def test_so_is_a_toolchain(tmp_path, kind):
    coin = random.Random(1)

    def spoil(graph):
        is_bad = coin.random() < 0.5
        if kind == "fallback":
            return Outcome("ok", placement={node.name: "cpu" if is_bad else "npu" for node in graph.nodes})
        garbage = {name: np.full(graph.type(name).shape, 99, np.float32) for name in graph.outputs}
        return is_bad and (Outcome("crash", "link lost") if kind == "crash" else Outcome("ok", outputs=garbage))

    for _ in range(6):
        with pytest.raises(NpufitError):
            reduce(TINY, Device(spoil), tmp_path, fault=kind, shrink=False)


def test_an_interruption_gives_no_second_chance(tmp_path):
    answers = iter([True, True, False, True, False, None, True, True])

    def test(_):
        if (answer := next(answers)) is None:
            raise KeyboardInterrupt
        return answer

    with pytest.raises(KeyboardInterrupt):
        reduced(TINY, test, tmp_path)
    with pytest.raises(ToolchainError, match="unrelated model"):
        reduced(TINY, test, tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("rhythm", ["yyn", "ynn", "yynn", "yyyyn", "ynnnn"])
def test_a_check_that_misses_still_finds_the_operator(tmp_path, rhythm):
    answers = itertools.cycle(rhythm)
    assert kept(reduced(load(SMALL), lambda one: has("relu1")(one) and next(answers) == "y", tmp_path)) == ["relu1"]


def test_a_flaky_check_is_noticed(tmp_path):
    answers = itertools.cycle([True, False])
    result = reduced(load(SMALL), lambda one: has("relu1")(one) and next(answers), tmp_path)
    assert (result.flaky, kept(result)) == (True, ["relu1"])
    assert "flaky" in (tmp_path / "report.md").read_text()


@pytest.mark.parametrize("options", [{}, {"shrink": True}, {"anonymize": True}])
def test_no_single_false_alarm_gives_a_reproducer_without_the_fault(tmp_path, options):
    def is_faulty(candidate):
        conv = candidate.graph.node("conv1")
        return bool(conv) and candidate.graph.type(conv.inputs[0]).shape[3] == 12

    for alarm in range(1, 13, 2):
        calls = itertools.count()
        reduced(load(SMALL), lambda one, at=alarm, n=calls: next(n) == at or is_faulty(one), tmp_path, **options)
        assert is_faulty(Piece(load(tmp_path / "model.onnx"), {})), alarm


def test_no_single_miss_keeps_an_innocent_operator(tmp_path):
    for miss in range(1, 9):
        calls = itertools.count()
        result = reduced(load(SMALL), lambda one, at=miss, n=calls: next(n) != at and has("relu1")(one), tmp_path)
        assert kept(result) == ["relu1"], miss


@pytest.mark.parametrize("misses", [1, 2])
def test_missed_faults_make_up_no_condition(tmp_path, misses):
    small = graph("(float[2,4] x) => (y) { [n] y = Softmax <axis=0> (x) }")
    left = itertools.count(misses, -1)
    result = reduced(
        small, lambda one: has("n")(one) and (one.graph.node("n").attributes or next(left) <= 0), tmp_path, shrink=True
    )
    assert (result.depends_on, result.flaky) == ([], True)
