import itertools
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from npufit.errors import InputError, ToolchainError
from npufit.graph import load
from npufit.numerics.samples import random_inputs
from npufit.reduce.candidate import Candidate
from npufit.reduce.parts import Parts
from npufit.reduce.priors import prior
from npufit.reduce.search import Search, apply_all_that_hold
from tests.reduce.helpers import has, has_type, kept, network, reduced
from tests.support import SHARED, graph, needs_shared

SMALL = network(2)
UNARY = "Abs Neg Exp Log Sqrt Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Erf Elu Selu Celu Floor Ceil Round Sign Sigmoid"
UNARY = UNARY.split()


class Hidden:
    def __init__(self, test):
        self.test, self.asked = test, set()

    def shows(self, operators):
        self.asked.add(frozenset(operators))
        return self.test(set(operators))

    shows_as_final = shows

    def repeat_last_success(self):
        pass

    def is_irregular(self):
        return False


def search_a_chain(size, test):
    questions = Hidden(test)
    neighbours = [[other for other in (at - 1, at + 1) if 0 <= other < size] for at in range(size)]
    found = Search(dict.fromkeys(range(size), 1 / size), neighbours, questions).run(range(size))
    return set(found), len(questions.asked)


@given(st.lists(st.sets(st.integers(0, 199), min_size=1, max_size=6), min_size=1, max_size=3))
def test_the_result_shows_the_fault_and_no_operator_can_go(causes):
    def test(operators):
        return any(cause <= operators for cause in causes)

    found, _ = search_a_chain(200, test)
    assert test(found)
    assert not any(test(found - {one}) for one in found)


def test_a_long_chain_costs_about_a_call_an_operator():
    needed = set(range(400, 440))
    found, calls = search_a_chain(1000, needed.__le__)
    assert found == needed
    assert calls <= 85


@given(st.sets(st.integers(0, 15)))
def test_changes_are_made_except_those_that_lose_the_fault(harmful):
    made = []

    def holds(group):
        made.extend(group if harmful.isdisjoint(group) else ())
        return harmful.isdisjoint(group)

    assert set(apply_all_that_hold(list(range(16)), holds)) == harmful
    assert sorted(made) == sorted(set(range(16)) - harmful)


@pytest.mark.parametrize("names", [["pool"], ["conv3"], ["conv0", "add5"], ["conv2", "relu2", "add2"]])
def test_exactly_the_needed_operators_stay(tmp_path, names):
    assert kept(reduced(load(network()), has(*names), tmp_path)) == names


def test_it_stays_on_the_first_fault(tmp_path):
    def test(candidate):
        if has("conv4")(candidate):
            return f"error: tiling failed for conv4 after {len(candidate.graph.nodes)} layers"
        return has("pool")(candidate) and "error: tiling failed for pool after 1 layer"

    assert kept(reduced(load(network()), test, tmp_path)) == ["conv4"]


def test_a_toolchain_that_takes_only_one_input(tmp_path):
    def test(candidate):
        if len(candidate.graph.inputs) > 1:
            return "error: only one input is supported"
        return has("relu3")(candidate) and "error: internal"

    assert kept(reduced(load(network()), test, tmp_path)) == ["relu3"]


@pytest.mark.parametrize("seed", range(6))
def test_a_check_that_misses_still_finds_the_operator(tmp_path, seed):
    chance = random.Random(seed)

    def test(candidate):
        return has("relu2")(candidate) and (len(candidate.graph.nodes) == 19 or chance.random() < 0.7)

    result = reduced(load(network()), test, tmp_path)
    assert kept(result) == ["relu2"]


def test_a_flaky_check_is_noticed(tmp_path):
    answers = iter([True, False] * 200)
    result = reduced(load(network()), lambda one: has("relu2")(one) and next(answers), tmp_path)
    assert result.flaky
    assert kept(result) == ["relu2"]
    assert "flaky" in (tmp_path / "report.md").read_text()


@pytest.mark.parametrize("options", [{}, {"shrink": True}, {"anonymize": True}, {"repeat": 2}, {"max_calls": 6}])
def test_no_single_false_alarm_gives_a_reproducer_without_the_fault(tmp_path, options):
    def is_faulty(candidate):
        conv = candidate.graph.node("conv1")
        return bool(conv) and candidate.graph.type(conv.inputs[0]).shape[3] == 12

    for alarm in range(1, 13):
        calls = itertools.count()

        def test(candidate, calls=calls, alarm=alarm):
            return next(calls) == alarm or is_faulty(candidate)

        result = reduced(load(SMALL), test, tmp_path, **options)
        assert is_faulty(Candidate(load(tmp_path / "model.onnx"), {})), alarm
        assert result.times_shown >= 2


def test_no_single_miss_keeps_an_innocent_operator(tmp_path):
    for miss in range(1, 9):
        calls = itertools.count()
        result = reduced(load(SMALL), lambda one, at=miss, n=calls: next(n) != at and has("relu1")(one), tmp_path)
        assert kept(result) == ["relu1"], miss


@pytest.mark.parametrize(("types", "convs"), [(3, 60), (15, 100), (23, 60)])
def test_the_budgets_leave_room_for_the_repeat(types, convs):
    ops = [*UNARY[:types], *["Conv"] * convs, *["Relu"] * 200]
    nodes = " ".join(f"t{at + 1} = {op}(t{at}{', w' * (op == 'Conv')})" for at, op in enumerate(ops))
    chain = graph(f"(float[1,1,2,2] t0) => (t{len(ops)}) {{ {nodes} }}", w=(1, 1, 1, 1))
    parts = Parts(chain, random_inputs(chain))
    chances, neighbours = prior(parts), parts.neighbours()
    for number in range(types + convs):
        answers = Hidden(lambda operators, number=number: number in operators)
        assert Search(chances, neighbours, answers).run(range(len(ops))) == [number]
        whole, final, repeat, control = 1, 1, 1, number == 0
        calls = whole + len(answers.asked - {frozenset([number])}) + final + repeat + control
        assert calls <= (8 if number < types else 12), ops[number]


def test_a_check_that_always_fails_is_refused(tmp_path):
    with pytest.raises(ToolchainError, match="unrelated model"):
        reduced(load(network()), lambda _: "error: no licence", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_healthy_model_is_refused(tmp_path):
    with pytest.raises(InputError, match="does not show the fault"):
        reduced(load(network()), has_type("Softmax"), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_max_calls_writes_the_best_so_far_without_weights(tmp_path):
    result = reduced(load(network()), has("conv0", "add5"), tmp_path, max_calls=5)
    assert (result.calls <= 5, result.complete) == (True, False)
    assert {"conv0", "add5"} <= set(kept(result))
    assert not result.original_data


@needs_shared
def test_the_budgets_hold_on_a_real_model(tmp_path):
    real = load(SHARED / "models/ppocr_cls_mnv3.onnx", {"x": (1, 3, 48, 192)})
    convs = [node.name for node in real.nodes if node.op == "Conv"]
    for test, size, budget in ((has_type("Softmax"), 1, 8), (has(convs[30]), 1, 12), (has(convs[5], convs[40]), 2, 30)):
        result = reduced(real, test, tmp_path)
        assert len(result.operators) == size
        assert result.calls <= budget
