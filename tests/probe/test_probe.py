import numpy as np
import pytest

from npufit.api.probing import ProbeOptions, probe_toolchain
from npufit.device.session import Session
from npufit.errors import ToolchainError
from npufit.probing import rounds
from npufit.rules.catalog import read_profile
from npufit.rules.schema import Limit, Profile, Rule
from npufit.rules.target import Target, resolve
from tests.simulation.device import StandIn
from tests.simulation.faults import Planted
from tests.support import graph, model, verdicts


def run(device, *ops, target=None, **options):
    return probe_toolchain(Session(device), target or Target(), ProbeOptions(op=ops, **options))


def node(result, text, *profiles, **weights):
    """What check says of the node named `it`, with the learned rules."""
    learned = Profile(rule=[one.rule for one in result.rules])
    return verdicts(graph(text, **weights), None, profiles=[learned, *profiles])["it"]


def kinds(result, text, **weights):
    return [finding.kind for finding in node(result, text, **weights).findings if finding.fails]


def unary(call, shape="1,24,33,17"):
    return f"(float[{shape}] x) => (y) {{ [it] y = {call}(x) }}"


@pytest.mark.parametrize("noise", ["int8", "float16"])
def test_a_healthy_device_draws_no_rule_and_takes_few_calls(noise):
    result = run(StandIn(noise=noise), "Softmax", "Tanh", "ArgMax", "Floor", "ReduceMean", "Gemm")
    assert not result.rules
    assert set(result.totals) == {"right"}
    assert len(result.cases) > 20 * result.toolchain_calls


def test_an_ignored_attribute_is_flagged_at_other_sizes_and_values():
    result = run(StandIn(Planted("LeakyRelu", {"alpha": None}), noise="int8"), "LeakyRelu")
    assert kinds(result, unary("LeakyRelu<alpha=0.33>")) == ["wrong-result"]
    assert not kinds(result, unary("LeakyRelu<alpha=0.01>"))
    assert not kinds(result, unary("LeakyRelu"))


def test_a_limit_on_size_is_found_between_the_sizes_of_the_suite():
    result = run(StandIn(Planted("Relu", "zeros", lambda op: op.inputs[0].shape[-1] > 256)), "Relu", form=["float"])
    assert kinds(result, unary("Relu", "1,2,3,257"))
    assert not kinds(result, unary("Relu", "1,20,30,256"))


def test_a_rule_is_refuted_by_a_healthy_case_that_is_moved_inside_it(monkeypatch):
    monkeypatch.setattr(rounds, "_CLOSER_ROUNDS", 0)
    fault = Planted("LeakyRelu", "zeros", lambda op: op.attrs["alpha"] > 1 and op.inputs[0].rank > 1)
    result = run(StandIn(fault), "LeakyRelu", form=["float"])
    assert kinds(result, unary("LeakyRelu<alpha=1.5>"))
    assert not kinds(result, unary("LeakyRelu<alpha=1.5>", "50"))


def test_a_rule_on_a_setting_and_a_size_is_measured_once_it_has_predicted_fresh_cases():
    fault = Planted("LeakyRelu", "zeros", lambda op: op.attrs["alpha"] < 0.3 and op.inputs[0].shape[-1] > 12)
    assert kinds(run(StandIn(fault), "LeakyRelu", form=["float"]), unary("LeakyRelu<alpha=0.1>", "1,9,9,40"))


def test_a_fault_that_follows_no_feature_is_only_suspected():
    result = run(StandIn(Planted("Abs", "zeros", lambda op: sum(op.inputs[0].shape) % 3 == 1)), "Abs")
    assert result.totals["wrong"] and {one.rule.evidence for one in result.rules} == {"inferred"}


def test_a_board_that_drops_out_for_a_moment_draws_no_rule():
    class Hiccup(StandIn):
        def _call(self, *arguments):
            self.faults = [Planted("*", "crash")] if 1 < self.calls <= 6 else []
            return super()._call(*arguments)

    result = run(Hiccup(), "Tanh", pack=8)
    assert set(result.totals) == {"right"} and not result.rules


def test_a_wrong_fusion_becomes_a_pattern():
    dropped = Planted("Relu", "skip", lambda op: [one.type for one in op.producers] == ["Sub"])
    result = run(StandIn(dropped), "Relu", "Sub", quick=True)
    assert kinds(result, "(float[1,9,9,9] a, float[1,9,9,9] b) => (y) { s = Sub(a, b) [it] y = Relu(s) }")
    assert not kinds(result, unary("Relu"))


def test_an_operator_that_falls_back_alone_is_placed_where_it_is_fused():
    alone = Planted("Relu", "cpu", lambda op: not op.producers)
    result = run(StandIn(alone, places=True), "Relu", "Sub", quick=True)
    fused = "(float[1,9,9,9] a, float[1,9,9,9] b) => (y) { s = Sub(a, b) [it] y = Relu(s) }"
    assert (node(result, unary("Relu")).placement, node(result, fused).placement) == ("cpu", "npu")


@pytest.mark.parametrize("effect", ["crash", "hang"])
def test_an_operator_that_always_fails_does_not_cost_a_call_a_case(effect):
    result = run(StandIn(Planted("Slice", effect)), "Relu", "Slice", "Tanh")
    assert result.totals["crash"] > 50 and result.toolchain_calls < 25
    assert [one.rule.ops for one in result.rules] == [["Slice"]]
    assert not result.rules[0].rule.when


def test_a_failure_on_one_setting_spares_the_others():
    result = run(StandIn(Planted("Concat", "crash", lambda op: op.attrs["axis"] == 0)), "Concat")
    text = "(float[2,5,6,7] a, float[2,5,6,7] b) => (y) {{ [it] y = Concat<axis={}>(a, b) }}"
    assert kinds(result, text.format(0)) == ["crash"]
    assert not kinds(result, text.format(2))


def test_a_crash_for_want_of_an_attribute_is_not_blamed_on_its_default_value():
    result = run(StandIn(Planted("Elu", "crash", lambda op: "alpha" not in op.given)), "Elu", form=["float"])
    assert kinds(result, unary("Elu")) == ["crash"] and not kinds(result, unary("Elu<alpha=1.0>"))


def test_a_form_that_is_refused_whatever_the_operator_is_recognised():
    ops = ["Abs", "Cos", "Erf", "Exp", "Floor", "Log", "Neg", "Relu", "Sigmoid", "Sign", "Sin", "Sqrt", "Tanh"]
    result = run(StandIn(Planted("*", "crash", lambda op: op.is_quantized)), *ops, quick=True)
    assert all(case.quantized == (case.status == "crash") for case in result.cases)
    assert result.presumed and not kinds(result, unary("Tanh"))


def test_limits_on_a_whole_model_are_not_blamed_on_operators():
    for device in (StandIn(most_inputs=10), StandIn(places=True, most_on_npu=4)):
        assert set(run(device, "Abs", "Tanh", "Exp").totals) == {"right"}


def test_a_change_of_layout_is_placed_where_it_runs_within_a_model():
    at_edge = Planted("Flatten", "cpu", lambda op: not op.producers or op.attrs["axis"] == 0)
    result = run(StandIn(at_edge, places=True), "Flatten", form=["float"])
    text = "(float[1,9,9,9] x) => (y) {{ a = Relu(x) [it] b = Flatten<axis={}>(a) y = Relu(b) }}"
    assert [node(result, text.format(axis)).placement for axis in (1, 0)] == ["npu", "cpu"]


def test_placement_is_learned_only_where_it_was_probed():
    result = run(StandIn(Planted("Abs", "cpu"), places=True), "Abs", "Tanh")
    assert node(result, unary("Abs")).placement == "cpu"
    assert node(result, unary("Tanh")).placement == "npu"
    assert node(result, unary("Tanh", "2,2,2,2,2,2,2")).placement == "unknown"
    assert node(run(StandIn(), "Tanh"), unary("Tanh")).placement == "unknown"


@pytest.mark.parametrize(("platform", "is_lifted"), [(None, False), ("emulator", False), ("board", True)])
def test_only_a_board_lifts_a_defect_seen_on_a_board(platform, is_lifted):
    stated = {"kind": "wrong-result", "message": "Zeros.", "evidence": "reported", "source": "a forum"}
    earlier = Profile(rule=[Rule(id="tanh", ops=["Tanh"], seen_on="board", **stated)])
    result = run(StandIn(places=True), "Tanh", target=resolve(None, profiles=[earlier]), on=platform)
    assert [(one.predicted, one.measured) for one in result.comparisons[0].differences] == [("wrong-result", "right")]
    assert bool(node(result, unary("Tanh"), earlier).findings) != is_lifted


def test_a_refuted_fallback_is_lifted_only_at_the_values_that_were_run():
    stated = {"kind": "fallback", "placement": "cpu", "message": "Wide.", "evidence": "documented", "source": "a guide"}
    earlier = Profile(rule=[Rule(id="wide", ops=["Tanh"], when={"in0.width": Limit(min=32)}, **stated)])
    result = run(StandIn(places=True), "Tanh", target=resolve(None, profiles=[earlier]))
    assert node(result, unary("Tanh", "1,1,1,1100"), earlier).placement == "npu"
    assert node(result, unary("Tanh", "1,1,1,9000"), earlier).placement == "cpu"


def test_a_second_probe_tells_what_changed_and_replaces_only_its_own_operators(tmp_path):
    path = tmp_path / "p.toml"
    run(StandIn(Planted("Abs", "zeros"), Planted("Exp", "zeros")), "Abs", "Exp", output=path)
    result = run(StandIn(Planted("Tanh", "zeros")), "Abs", "Tanh", output=path)
    changes = {(one.subject, one.predicted, one.measured) for one in result.comparisons[0].differences}
    assert changes == {("Abs", "wrong-result", "right"), ("Tanh", "right", "wrong")}
    assert [rule.ops for rule in read_profile(path).rule] == [["Exp"], ["Tanh"]]


class Unplugged(StandIn):
    def _call(self, *arguments):
        self.faults = [Planted("*", "crash")] if self.calls > 3 else []
        return super()._call(*arguments)


def test_a_device_that_stops_answering_is_no_finding_and_the_run_resumes(tmp_path):
    path = tmp_path / "p.toml"
    with pytest.raises(ToolchainError, match="stopped working"):
        run(Unplugged(), "Abs", "Tanh", output=path, pack=8)
    assert read_profile(path).unfinished and not read_profile(path).rule
    resumed = run(StandIn(), "Abs", "Tanh", output=path, pack=8)
    assert set(resumed.totals) == {"right"}
    assert list(tmp_path.iterdir()) == [path]
    assert run(StandIn(), "Abs", "Tanh", output=path, pack=8).toolchain_calls == resumed.toolchain_calls + 2


def test_a_run_does_not_resume_on_a_model_with_another_attribute(tmp_path):
    def chain(alpha):
        nodes = f"a = Abs(x) b = Exp(a) c = Neg(b) y = LeakyRelu<alpha={alpha}>(c)"
        return {"model": model(f"(float[1,8] x) => (y) {{ {nodes} }}"), "output": tmp_path / "p.toml", "pack": 1}

    told = []
    with pytest.raises(ToolchainError):
        run(Unplugged(), **chain(0.1))
    run(StandIn(), **chain(0.2), tell=told.append)
    assert any("Starting afresh" in line for line in told)


def test_noise_that_may_be_8_bits_is_no_fault_in_later_rounds_either():
    result = run(StandIn(Planted("Tanh", "crash", lambda op: op.inputs[0].rank == 3), noise="gaussian"), "Tanh")
    assert result.totals["unclear"] and {one.rule.kind for one in result.rules} == {"crash"}


@pytest.mark.parametrize(("source", "is_lifted"), [("npufit probe on a runner", True), ("npufit fix --run", False)])
def test_a_runner_lifts_only_what_a_probe_has_learned(source, is_lifted):
    stated = {"kind": "wrong-result", "message": "Zeros.", "evidence": "measured", "source": source}
    earlier = Profile(rule=[Rule(id="renamed", ops=["Tanh"], **stated)])
    result = run(StandIn(), "Tanh", target=resolve(None, profiles=[earlier]))
    assert bool(node(result, unary("Tanh"), earlier).findings) != is_lifted


def test_a_device_that_runs_nothing_is_broken():
    device = StandIn(Planted("*", "crash"))
    with pytest.raises(ToolchainError, match="plainest"):
        run(device, "Tanh")
    assert device.calls <= 5


@pytest.mark.parametrize("quantized", [False, True])
def test_a_model_is_probed_at_its_own_shapes(quantized):
    wrap = "q = QuantizeLinear(b, s, z) c = DequantizeLinear(q, s, z)" if quantized else "c = Identity(b)"
    text = f"""(float[1,3,40,40] x) => (y) {{
        [first] a = Conv(x, w) [again] b = Conv<pads=[1,1,1,1]>(a, w) {wrap}
        [it] d = Conv<dilations=[2,2]>(c, w) [last] y = Relu(d) }}"""
    weights = {"w": (3, 3, 3, 3), "s": np.float32(0.5), "z": np.int8(0)}
    device = StandIn(Planted("Conv", {"dilations": None}))
    result = run(device, model=model(text, **weights))
    assert {case.name for case in result.cases if case.status == "wrong" and ">" not in case.name} == {"it"}
    assert kinds(result, text, **weights) == ["wrong-result"]
    assert not kinds(result, text.replace("<dilations=[2,2]>", ""), **weights)
