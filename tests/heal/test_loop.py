"""The loop against a synthetic 8-bit device. A cure is checked on the same device without its noise."""

import math
from functools import partial

import numpy as np
import pytest

from npufit.api.fixing import FixOptions
from npufit.api.healing import heal
from npufit.device.session import Session
from npufit.errors import ToolchainError
from npufit.numerics.reference import run
from npufit.numerics.samples import random_inputs
from npufit.prediction.check import check
from npufit.repair import measuring
from npufit.rules.schema import Profile, Rule
from npufit.rules.target import Target, resolve
from npufit.toolchain.interface import Outcome
from tests.simulation.device import StandIn
from tests.simulation.faults import (
    Planted,
    abort,
    attribute_ignored,
    fallback,
    input_dropped,
    padding_wrong,
    wrong_fusion,
)
from tests.simulation.networks import BLOCKS, network
from tests.support import graph

LEAKY = "(float[1,4,8,8] x) => (y) { [gate] a = Tanh(x) [leaky] y = LeakyRelu<alpha=0.5>(a) }"
IGNORES_ALPHA = attribute_ignored("LeakyRelu", "alpha")


def healed(model, *planted, calls=15, target=None, noise="grid", places=False, device=None, **options):
    device = device or StandIn(*planted, noise=noise, places=places)
    return heal(model, target or Target(), FixOptions(max_calls=calls, **options), toolchain=device)


def assert_cured(model, fixed, *planted):
    feeds = random_inputs(model, seed=5)
    outcome = StandIn(*planted, noise=None)(fixed, feeds)
    assert outcome.status == "ok"
    for name, expected in run(model, feeds).items():
        np.testing.assert_allclose(outcome.outputs[name], expected, atol=1e-3)


def types(model):
    return [op.type for op in model.ops()]


@pytest.mark.parametrize(
    ("block", "planted", "ops"),
    [
        ("dilated", attribute_ignored("Conv", "dilations"), ["Conv"]),
        ("max", input_dropped("Max", 1), ["Max"]),
        ("maxpool", padding_wrong("MaxPool"), ["MaxPool"]),
        ("swish", wrong_fusion("Mul", "Tanh"), ["Mul", "Tanh"]),
        ("softmax", abort("Softmax"), ["Softmax"]),
    ],
)
def test_a_buried_fault_is_found_and_cured(block, planted, ops):
    model = network([BLOCKS[block]])
    fixed, result = healed(model, planted)
    assert_cured(model, fixed, planted)
    assert [(fault.ops, fault.status) for fault in result.faults] == [(ops, "cured")]
    assert result.confirmed and result.ok and not result.before.ok
    assert result.calls <= 12


def test_a_healthy_model_stays_as_it_is():
    model = graph(LEAKY)
    fixed, result = healed(model)
    assert fixed is model and result.confirmed and not result.rewrites and result.calls == 2


def test_noise_on_zeros_is_no_fault_of_a_root_before_a_comparison():
    random = np.random.default_rng(6)
    model = network([BLOCKS[name] for name in random.choice(list(BLOCKS), 6, replace=False)], 6)
    assert {"Sqrt", "Greater"} <= set(types(model))
    assert not healed(model, noise="added")[1].faults


def test_a_crash_and_the_wrong_result_behind_it_are_both_cured():
    model, planted = graph(LEAKY), (abort("Tanh"), IGNORES_ALPHA)
    fixed, result = healed(model, *planted)
    assert_cured(model, fixed, *planted)
    assert {fault.kind for fault in result.faults} == {"crash", "wrong-result"}


def test_an_alternative_that_crashes_the_packed_call_is_dropped():
    model, planted = graph(LEAKY), (IGNORES_ALPHA, abort("PRelu"))
    fixed, result = healed(model, *planted)
    assert_cured(model, fixed, *planted)
    assert result.confirmed


def test_an_alternative_that_fails_in_the_whole_model_gives_way_to_the_next():
    model, planted = graph(LEAKY), (IGNORES_ALPHA, wrong_fusion("Tanh", "PRelu"))
    fixed, result = healed(model, *planted)
    assert_cured(model, fixed, *planted)
    assert "in the whole model" in result.faults[0].tried["leaky-to-prelu"]


def test_a_like_node_is_cured_though_this_input_hides_its_fault():
    text = """(float[1,4,8,8] x) => (y, z) {
        y = LeakyRelu<alpha=0.5>(x)  a = Abs(x)  b = Add(a, half)  z = LeakyRelu<alpha=0.5>(b) }"""
    fixed, _ = healed(graph(text, half=0.5), IGNORES_ALPHA)
    assert "LeakyRelu" not in types(fixed)


def test_values_beyond_float16_are_rescaled_and_say_little_of_other_models(tmp_path):
    text = """(float[1,4,8,8] x) => (y) {
        a = Mul(x, loud)  b = Mul(a, a)  c = ReduceMean<axes=[1]>(b)  y = Sqrt(c) }"""
    model = graph(text, loud=300.0)
    fixed, result = healed(model, noise="half", learn=tmp_path / "board.toml")
    learned = resolve(None, profiles=[tmp_path / "board.toml"])
    assert check(graph(text.replace("8,8", "9,9"), loud=1.0), learned).ok
    feeds = random_inputs(model)
    actual = StandIn(noise="half")(fixed, feeds).outputs["y"]
    np.testing.assert_allclose(actual, run(model, feeds)["y"], rtol=0.01)
    assert result.confirmed


def test_a_fault_that_only_the_whole_model_shows_is_learned_as_measured_for_its_shapes_alone(tmp_path):
    crowded = Planted("LeakyRelu", "cpu", lambda op: op.graph.node("gate"))
    healed(graph(LEAKY), device=StandIn(crowded, noise="grid", places=True), learn=tmp_path / "board.toml")
    learned = resolve(None, profiles=[tmp_path / "board.toml"])
    for size, evidence in (("8,8", "measured"), ("9,9", "inferred")):
        _, leaky = check(graph(LEAKY.replace("8,8", size)), learned).nodes
        assert [finding.evidence for finding in leaky.findings] == [evidence]


def test_a_fallback_is_cured_by_a_form_that_is_on_the_npu():
    fixed, result = healed(graph(LEAKY), fallback("LeakyRelu"), fallback("PRelu"), places=True)
    assert not {"LeakyRelu", "PRelu"} & set(types(fixed))
    assert result.before.whole is False and result.after.whole and result.confirmed


def test_a_right_form_on_the_cpu_beats_a_wrong_one_on_the_npu():
    forbid = ["leaky-to-max", "leaky-to-relus"]
    fixed, result = healed(graph(LEAKY), IGNORES_ALPHA, fallback("PRelu"), places=True, forbid=forbid)
    assert types(fixed) == ["Tanh", "PRelu"]
    assert [(fault.kind, fault.status) for fault in result.faults] == [
        ("wrong-result", "cured"),
        ("fallback", "remains"),
    ]
    assert not result.ok


def test_a_fault_without_a_cure_is_named_and_the_model_kept():
    model = graph(LEAKY)
    fixed, result = healed(model, IGNORES_ALPHA, keep=["leaky"])
    assert fixed is model and not result.ok and not result.confirmed
    assert [(fault.nodes, fault.status) for fault in result.faults] == [(["leaky"], "remains")]
    assert [node.name for node in result.after.nodes if node.findings] == ["leaky"]


def rule(op, **fields):
    fields |= {"kind": "wrong-result", "evidence": "reported", "source": "a test", "message": "Wrong."}
    return Target(profiles=(Profile(rule=[Rule(id="known", ops=[op], **fields)]),))


def test_the_users_model_wins_when_a_rule_makes_it_crash():
    model = graph("(float[1,4,8,8] x) => (y) { y = Tanh(x) }")
    aborts = Planted("*", "crash", lambda op: op.type not in ("Tanh", "Relu"))
    fixed, result = healed(model, aborts, target=rule("Tanh"))
    assert fixed is model and not result.rewrites


def test_a_run_does_not_clear_a_defect_seen_on_boards():
    target = rule("Tanh", seen_on="board")
    _, kept = healed(graph(LEAKY), target=target, keep=["gate"])
    assert not kept.ok and not kept.confirmed
    fixed, result = healed(graph(LEAKY), target=target)
    assert "Tanh" not in types(fixed) and any("only a board" in doubt for doubt in result.unconfirmed)


def test_an_alternative_with_a_known_defect_is_never_chosen():
    fixed, result = healed(graph(LEAKY), IGNORES_ALPHA, target=rule("PRelu", seen_on="board"))
    assert "PRelu" not in types(fixed) and result.confirmed


@pytest.mark.parametrize("calls", range(1, 6))
@pytest.mark.parametrize("planted", [IGNORES_ALPHA, abort("Tanh")])
def test_the_limit_holds_and_nothing_unmeasured_is_confirmed(calls, planted):
    model, device = graph(LEAKY), StandIn(planted, noise="grid")
    fixed, result = healed(model, calls=calls, device=device)
    assert device.calls == result.calls <= calls
    assert result.ok == result.confirmed == (fixed is not model)
    assert result.ok or any(fault.status == "remains" for fault in result.faults)


def test_a_toolchain_that_fails_on_everything_is_broken(tmp_path):
    class Dead(StandIn):
        def _call(self, *_):
            return Outcome("crash", "no route to the board")

    with pytest.raises(ToolchainError, match="no route to the board"):
        healed(graph(LEAKY), device=Dead(), output=tmp_path / "out.onnx")
    assert not list(tmp_path.iterdir())


def test_a_board_that_drops_out_is_not_blamed_on_the_model_and_the_run_resumes(tmp_path):
    class Unplugged(StandIn):
        def _call(self, *arguments):
            return Outcome("crash", "no route to the board") if self.calls > 3 else super()._call(*arguments)

    options = {"calls": 30, "output": tmp_path / "out.onnx", "learn": tmp_path / "board.toml"}
    with pytest.raises(ToolchainError, match="stopped working"):
        healed(graph(LEAKY), device=Unplugged(IGNORES_ALPHA, noise="grid"), **options)
    assert not options["learn"].exists()
    _, result = healed(graph(LEAKY), device=StandIn(IGNORES_ALPHA, noise="grid"), **options)
    assert result.confirmed and result.resumed_calls == 3


@pytest.mark.parametrize("is_mute", [False, True])
def test_a_board_that_drops_out_after_the_first_call_confirms_nothing(is_mute):
    class Unplugged(StandIn):
        def _call(self, *arguments):
            if self.calls > 1 and is_mute:
                raise ToolchainError("The runner wrote no outputs.")
            return Outcome("crash", "no route to the board") if self.calls > 1 else super()._call(*arguments)

    with pytest.raises(ToolchainError, match="stopped working"):
        healed(graph(LEAKY), device=Unplugged(noise="grid"))


def test_layers_that_the_toolchain_never_showed_are_not_confirmed():
    model = network([BLOCKS["swish"]])
    fixed, result = healed(model, device=StandIn(noise="grid", most_outputs=1))
    assert fixed is model and result.ok and not result.confirmed_right
    assert result.unconfirmed[0].startswith("That every layer is right")


@pytest.mark.parametrize(("most_values", "exposed"), [(4000, "its smaller tensors"), (1, "its tensors")])
def test_a_large_float_model_has_only_its_small_tensors_exposed_if_it_has_any(monkeypatch, most_values, exposed):
    monkeypatch.setattr(measuring, "_CHEAP_TO_EXPOSE", 4000)
    monkeypatch.setattr(measuring, "_SPOT_CHECKED", most_values)
    lines = []
    _, result = healed(network([BLOCKS["swish"]]), noise="half", tell=lines.append)
    assert result.confirmed and lines[1] == f"Call 2: with {exposed} exposed"


def test_a_wrong_fusion_is_cured_behind_a_fault_that_has_no_cure():
    text = "(float[1,4,8,8] x) => (y) { [leaky] a = LeakyRelu<alpha=0.5>(x)  b = Neg(a)  y = Tanh(b) }"
    _, result = healed(graph(text), IGNORES_ALPHA, wrong_fusion("Neg", "Tanh"), keep=["leaky"])
    assert {(*fault.ops, fault.status) for fault in result.faults} == {
        ("LeakyRelu", "remains"),
        ("Neg", "Tanh", "cured"),
    }


def test_a_layer_that_is_right_alone_is_tried_with_its_neighbours():
    after_tanh = Planted("LeakyRelu", {"alpha": None}, lambda op: any(one.type == "Tanh" for one in op.producers))
    fixed, result = healed(graph(LEAKY), after_tanh)
    assert_cured(graph(LEAKY), fixed, after_tanh)
    assert [(fault.ops, fault.status) for fault in result.faults] == [(["Tanh", "LeakyRelu"], "cured")]


def test_one_search_serves_every_pair_like_one_that_crashes():
    pairs = " ".join(f"a{at} = Tanh(t{at})  t{at + 1} = Elu(a{at})" for at in range(4))
    after_tanh = Planted("Elu", "crash", lambda op: any(one.type == "Tanh" for one in op.producers))
    _, result = healed(graph(f"(float[1,4,8,8] t0) => (t4) {{ {pairs} }}"), after_tanh)
    assert result.confirmed and [len(fault.nodes) for fault in result.faults] == [8]


def test_an_output_that_drowns_in_noise_is_no_fault_and_is_not_confirmed():
    model = graph("(float[1,4,8,8] x) => (y) { a = Tanh(x)  b = Mul(a, nearly_one)  y = Sub(a, b) }", nearly_one=0.99)
    fixed, result = healed(model, noise="added")
    assert fixed is model and result.ok and not result.faults
    assert not result.confirmed and not result.confirmed_right
    assert "output 'y'" in result.unconfirmed[0]


def test_an_output_that_noise_ruins_blames_no_layer_and_is_not_right():
    model = graph("(float[1,4,8,8] x) => (y) { a = Tanh(x)  b = Mul(a, nearly_one)  y = Sub(a, b) }", nearly_one=0.996)
    fixed, result = healed(model, noise="added")
    assert fixed is model and not result.ok and not result.confirmed_right
    assert [(fault.nodes, fault.status) for fault in result.faults] == [([], "remains")]
    assert [finding.rule for finding in result.after.findings] == ["toolchain-ruined-output"]


def test_an_interrupted_run_resumes_and_a_finished_one_does_not(tmp_path):
    class Interrupted(StandIn):
        def _call(self, *arguments):
            if self.calls == 4:
                raise KeyboardInterrupt
            return super()._call(*arguments)

    options = {"output": tmp_path / "out.onnx"}
    with pytest.raises(KeyboardInterrupt):
        healed(graph(LEAKY), device=Interrupted(IGNORES_ALPHA, noise="grid"), **options)
    for resumed in (3, 0):
        device = StandIn(IGNORES_ALPHA, noise="grid")
        _, result = healed(graph(LEAKY), device=device, **options)
        assert result.confirmed and (result.resumed_calls, device.calls) == (resumed, result.calls - resumed)
        assert {path.name for path in tmp_path.iterdir()} == {"out.onnx", "out.faults"}


def test_operators_like_one_that_crashes_are_cured_with_it_unless_their_like_has_passed():
    text = """(float[1,4,8,8] x) => (y) {
        [a] a = Elu<alpha=0.5>(x)  [plain] b = Elu(a)  [c] c = Elu<alpha=0.7>(b)  [d] y = Elu<alpha=0.9>(c) }"""
    _, result = healed(graph(text), abort("Elu", "alpha"))
    assert result.confirmed and sorted(one.node for one in result.rewrites) == ["a", "c", "d"]
    assert result.calls <= 10


class Timed(StandIn):
    """A model takes the seconds that `needs` gives for its operator types. It notes each limit that it runs into."""

    def __init__(self, needs, *planted):
        super().__init__(*planted, noise="grid")
        self.needs, self.waits, self.now = needs, [], 0.0

    def timing(self, monkeypatch):
        """Lets the session see how long the good calls have taken."""
        monkeypatch.setattr("npufit.device.session.Session", partial(Session, clock=lambda: self.now))
        return self

    def _call(self, model, *arguments):
        if self.needs(types(model)) > self.time_limit:
            self.waits.append(self.time_limit)
            return Outcome("timeout", f"no answer within {self.time_limit:g} s")
        self.now += self.needs(types(model)) + 0.01
        return super()._call(model, *arguments)


def hangs_on(op):
    return lambda ops: math.inf if op in ops else 0


def test_a_hang_takes_the_full_time_limit_only_for_the_whole_model_and_for_its_culprit():
    device = Timed(hangs_on("Softmax"))
    _, result = healed(network([BLOCKS["softmax"]]), device=device)
    assert result.confirmed and [(fault.kind, fault.ops) for fault in result.faults] == [("crash", ["Softmax"])]
    first, *search, last = device.waits
    assert first == last == 600 and search and max(search) < 60


def test_a_given_time_limit_is_never_shortened():
    device = Timed(hangs_on("Softmax"))
    healed(network([BLOCKS["softmax"]]), device=device, timeout=600)
    assert set(device.waits) == {600}


def test_an_alternative_that_hangs_is_not_waited_for():
    device = Timed(hangs_on("PRelu"), IGNORES_ALPHA)
    assert healed(graph(LEAKY), device=device)[1].confirmed
    assert set(device.waits) == {20}


def test_a_slow_whole_model_is_no_hang_though_its_parts_were_quick(monkeypatch):
    device = Timed(lambda ops: math.inf if "Tanh" in ops else 500 if "LeakyRelu" in ops and len(ops) > 1 else 0)
    _, result = healed(graph(LEAKY), device=device.timing(monkeypatch))
    assert result.confirmed and [fault.nodes for fault in result.faults] == [["gate"]]


@pytest.mark.parametrize(("hanging", "slow"), [("Tanh", "LeakyRelu"), ("LeakyRelu", "Tanh")])
def test_a_slow_operator_is_not_blamed_for_the_hang_of_another(monkeypatch, hanging, slow):
    device = Timed(lambda ops: math.inf if hanging in ops else 500 * (slow in ops))
    _, result = healed(graph(LEAKY), device=device.timing(monkeypatch))
    assert result.confirmed and [fault.ops for fault in result.faults] == [[hanging]]


def test_a_toolchain_that_hangs_on_exposed_tensors_is_waited_for_once_and_briefly():
    class Shy(StandIn):
        def _call(self, model, *arguments):
            if model.source.exposed:
                waits.append(self.time_limit)
                return Outcome("timeout", "no answer")
            return super()._call(model, *arguments)

    waits = []
    _, result = healed(graph(LEAKY), device=Shy(fallback("LeakyRelu"), noise="half", places=True))
    assert result.confirmed and result.rewrites and waits == [20]
