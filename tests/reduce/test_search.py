import pytest
from hypothesis import given
from hypothesis import strategies as st

from npufit.device.minimize import Minimizer, apply_all_that_hold
from npufit.errors import InputError, ToolchainError
from npufit.graph import load
from npufit.reduction.proof import PROOF_CALLS
from tests.reduce.helpers import has, has_type, kept, network, reduced
from tests.support import SHARED, needs_shared


class Hidden:
    """`test` gives None for a failure of another kind."""

    def __init__(self, test):
        self.test, self.asked = test, set()

    def shows(self, operators):
        self.asked.add(frozenset(operators))
        return self.test(set(operators))

    shows_as_final = shows

    def repeat_last_success(self):
        pass

    def is_irregular(self):
        return any(self.test(set(operators)) is None for operators in self.asked)


def search_a_chain(size, test, prior=None):
    questions = Hidden(test)
    neighbours = [[other for other in (at - 1, at + 1) if 0 <= other < size] for at in range(size)]
    found = Minimizer(prior or dict.fromkeys(range(size), 1 / size), neighbours, questions).run(range(size))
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


def test_a_fault_that_needs_any_thirty_operators_costs_under_two_calls_for_each():
    found, calls = search_a_chain(120, lambda operators: len(operators) >= 30)
    assert len(found) == 30 and calls < 60


def test_a_toolchain_that_takes_only_connected_models_is_searched_from_the_end():
    def test(operators):
        return 70 in operators if max(operators) - min(operators) < len(operators) else None

    scattered = dict.fromkeys((at * 37 % 120 for at in range(120)), 1 / 120)
    found, calls = search_a_chain(120, test, scattered)
    assert found == {70} and calls <= 25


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


def test_a_check_that_always_fails_is_refused(tmp_path):
    with pytest.raises(ToolchainError, match="unrelated model"):
        reduced(load(network()), lambda _: "error: no licence", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_healthy_model_is_refused(tmp_path):
    with pytest.raises(InputError, match="does not show the fault"):
        reduced(load(network()), has_type("Softmax"), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_max_calls_writes_the_best_so_far_without_weights(tmp_path):
    result = reduced(load(network()), has("conv0", "add5"), tmp_path, max_calls=13)
    assert (result.calls <= 13, result.complete) == (True, False)
    assert {"conv0", "add5"} <= set(kept(result))
    assert not result.original_data


@needs_shared
def test_the_calls_on_a_real_model(tmp_path):
    real = load(SHARED / "models/ppocr_cls_mnv3.onnx", {"x": (1, 3, 48, 192)})
    convs = [node.name for node in real.nodes if node.op == "Conv"]
    for test, size, budget in ((has_type("Softmax"), 1, 7), (has(convs[30]), 1, 11), (has(convs[5], convs[40]), 2, 22)):
        result = reduced(real, test, tmp_path)
        assert len(result.operators) == size
        assert result.calls <= budget + PROOF_CALLS
