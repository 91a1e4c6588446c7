"""The loop against importers and optimisers that fail as real ones do, on a device without noise."""

import numpy as np
import onnx
import pytest

import npufit
from npufit.api.fixing import FixOptions
from npufit.api.healing import heal
from npufit.device.exposure import exposing
from npufit.errors import ToolchainError
from npufit.graph import load
from npufit.numerics.reference import run
from npufit.numerics.samples import random_inputs
from npufit.repair.hints import is_same_failure, named_operators, named_types, named_versions
from npufit.repair.overflow import made_up_sample
from npufit.rules.target import Target
from npufit.toolchain.interface import Outcome
from npufit.toolchain.runner import of_fewer_outputs
from tests.simulation.device import StandIn
from tests.simulation.faults import abort, attribute_ignored
from tests.support import graph, model, run_cli

SMALL = "(float[1,4,4,4] x) => (y) { [a] t = Tanh(x)  [b] y = Elu(t) }"
PATTERN = ("Sigmoid", "Neg", "Tanh", "Abs", "Relu")
ENDS = ("Relu", "Elu", "Softplus", "Softsign", "Erf")


class Picky(StandIn):
    """Fails with the first message that one of its functions gives for a model."""

    def __init__(self, *objections, log="", **options):
        super().__init__(**options)
        self.objections, self.log = objections, log

    def _call(self, subject, *arguments):
        if message := next(filter(None, (objection(subject) for objection in self.objections)), None):
            return Outcome("crash", message, exit_status=1, log=self.log)
        return super()._call(subject, *arguments)


def chain_of(types, message):
    def ends_chain(op, rest):
        return op.type == rest[-1] and (len(rest) == 1 or any(ends_chain(one, rest[:-1]) for one in op.producers))

    return lambda subject: any(ends_chain(op, types) for op in subject.ops()) and message


def chain(*types):
    nodes = " ".join(f"[n{at}] t{at + 1} = {name}(t{at})" for at, name in enumerate(types))
    return graph(f"(float[1,4,4,4] t0) => (t{len(types)}) {{ {nodes} }}")


def cured(subject, device, **options):
    fixed, result = heal(subject, Target(), FixOptions(**options), toolchain=device)
    feeds = random_inputs(subject, seed=3)
    outcome = device(fixed, feeds)
    assert outcome.status == "ok" and result.confirmed
    assert (list(fixed.inputs), fixed.outputs) == (list(subject.inputs), subject.outputs)
    for name, expected in run(subject, feeds).items():
        np.testing.assert_allclose(outcome.outputs[name], expected, atol=1e-4)
    return fixed, result


@pytest.mark.parametrize(("message", "opset", "calls"), [("opset 20, need <= 18", 18, 3), ("bad model", 17, 8)])
def test_the_opset_is_lowered_to_what_a_message_names_or_a_control_shows(message, opset, calls):
    fixed, result = cured(graph(SMALL, 20), Picky(lambda one: one.opset > 18 and message))
    assert fixed.opset == opset and result.calls <= calls and not result.rewrites
    assert f"moved from opset 20 to {opset}" in result.cleanups and result.faults[0].cleanups


def test_a_file_format_that_is_too_new_is_lowered():
    proto = model(SMALL)
    proto.ir_version = 10
    fixed, _ = cured(load(proto), Picky(lambda one: one.source.header.ir_version > 8 and "Unsupported IR version: 10"))
    assert fixed.opset == 13


def test_names_are_made_plain_only_for_a_toolchain_that_needs_it():
    proto = model(SMALL)
    for node in proto.graph.node:
        node.name = f"/layer.0/{node.name}"
    fixed, _ = cured(load(proto), Picky(lambda one: any("/" in node.name for node in one.nodes) and "no such file"))
    assert [(node.name, node.origin) for node in fixed.nodes] == [(f"layer_0_{at}", f"/layer.0/{at}") for at in "ab"]


def test_an_operator_of_onnx_runtime_becomes_standard_ones():
    subject = graph(
        '(float[1,4,4,4] x) => (y) { y = com.microsoft.FusedConv<activation="Relu">(x, w) }', w=(4, 4, 1, 1)
    )
    fixed, result = cured(subject, Picky(lambda one: len(one.opsets) > 1 and "TypeError"))
    assert [node.op for node in fixed.nodes] == ["Conv", "Relu"] and result.calls == 3


def test_a_default_is_stated_for_an_importer_that_knows_none():
    device = Picky(lambda one: any(node.op == "Elu" and not node.attributes for node in one.nodes) and "KeyError")
    fixed, result = cured(graph(SMALL), device)
    assert fixed.node("b").attributes == {"alpha": 1.0} and not result.rewrites


def test_one_search_parts_every_pattern_like_one_that_crashes():
    subject = chain("Elu", *PATTERN, "Softsign", "Sin", *PATTERN, "Cos")
    _, result = cured(subject, Picky(chain_of(PATTERN, "IndexError")))
    assert [(tuple(fault.ops), len(fault.nodes)) for fault in result.faults] == [(PATTERN, 10)]
    assert result.calls <= 22


@pytest.mark.parametrize(("log", "calls"), [("at n9_fused\nIndexError", 7), ("at n2\nIndexError", 14)])
def test_a_name_in_the_log_saves_calls_and_a_wrong_one_misleads_nothing(log, calls):
    subject = chain(*["Abs", "Sin", "Neg"] * 3, "Elu", "Cos")
    _, result = cured(subject, Picky(chain_of(["Elu"], "IndexError"), log=log))
    assert [fault.nodes for fault in result.faults] == [["n9"]] and result.calls <= calls


def test_an_opset_and_two_crashes_among_the_same_operators_are_got_through():
    subject = graph("(float[1,4,4,4] x) => (y) { a = Sigmoid(x)  b = Tanh(a)  y = Elu(b) }", 20)
    patterns = chain_of(["Sigmoid", "Tanh"], "ValueError"), chain_of(["Elu"], "IndexError")
    _, result = cured(subject, Picky(lambda one: one.opset > 19 and "opset must be 19", *patterns))
    assert [(fault.ops, fault.status) for fault in result.faults] == [
        ([], "cured"),
        (["Sigmoid", "Tanh"], "cured"),
        (["Elu"], "cured"),
    ]


def test_a_failure_that_only_cutting_brings_about_is_not_chased():
    device = Picky(lambda one: len(one.inputs) > 1 and "too many inputs", chain_of(["Elu"], "IndexError"))
    _, result = cured(chain("Abs", "Sin", "Abs", "Cos", "Elu", "Neg"), device, max_calls=40)
    assert [fault.ops for fault in result.faults] == [["Elu"]]


def test_what_was_cured_is_kept_though_a_later_crash_remains():
    device = Picky(lambda one: one.opset > 19 and "opset must be 19", chain_of(["Elu"], "no Elu"))
    fixed, result = heal(graph(SMALL, 20), Target(), FixOptions(keep=["b"]), toolchain=device)
    assert fixed.opset == 19 and not result.ok and not result.confirmed
    assert [(fault.nodes, fault.status) for fault in result.faults] == [([], "cured"), (["b"], "remains")]


def test_hints_are_read_from_derived_names_and_from_the_names_of_rules():
    subject = graph(
        "(float[1,4,4,4] x) => (y) { [p_1] a = Abs(x)  [p_12] y = AveragePool<kernel_shape=[1,1]>(a) }",
    )
    failure = Outcome("crash", "ValueError: 1 is bad", log="name: p_1#2\nname: p_12_rs\nin _fuse_abs_into_avgpool")
    assert named_operators(subject, failure) == ["p_12", "p_1"]
    assert named_types(subject, failure) == {"Abs", "AveragePool"} and named_versions(failure) is None
    assert named_versions(Outcome("crash", "v2.5.0: opset 20 is above 19.")) == [20, 19]
    assert is_same_failure(subject, Outcome("crash", "ValueError: 7 is bad"), failure)
    assert not is_same_failure(subject, Outcome("crash", "IndexError: 1 is bad"), failure)


def test_an_overflow_from_random_inputs_is_not_the_fault_of_every_cure():
    subject = graph("(float[1,4,4,4] x) => (y) { a = Mul(x, loud)  y = Elu(a) }", loud=1e5)
    assert made_up_sample(subject)[1] < 1 == made_up_sample(graph(SMALL))[1]
    fixed, result = heal(subject, Target(), FixOptions(), toolchain=StandIn(abort("Mul"), noise="half"))
    assert "Mul" not in [op.type for op in fixed.ops()] and result.after.toolchain.built
    assert "random inputs take this model beyond float16" in result.unconfirmed[0]


def test_an_overflow_that_no_input_size_avoids_costs_no_call_for_each_form():
    subject = graph("(float[1,4,4,4] x) => (y) { a = Sigmoid(x)  b = Add(a, loud)  y = Exp(b) }", loud=11.0)
    _, result = heal(subject, Target(), FixOptions(), toolchain=StandIn(noise="half"))
    (fault,) = result.faults
    assert fault.ops == ["Exp"] and "--inputs" in fault.tried["any other form"] and result.calls == 3


def test_of_exposed_tensors_that_a_runner_drops_only_the_sure_ones_are_taken():
    text = "(float[1,4] x) => (y) { a = Concat<axis=1>(x, x)  b = Abs(a)  c = Concat<axis=1>(b, x)  y = ReduceSum(c) }"
    subject = exposing(graph(text), ["a", "b", "c"])

    def found(**sizes):
        readers = {key: lambda size=size: np.zeros(size) for key, size in sizes.items()}
        return {name: reader().size for name, reader in of_fewer_outputs(subject, readers).items()}

    assert found(arr_0=1, arr_1=8, arr_2=12) == {"y": 1, "c": 12}  # the second may be a or b
    assert found(y=1, b=8) == {"y": 1, "b": 8}
    for sizes in ({"a": 8, "b": 8, "c": 12}, {"arr_0": 8, "arr_1": 8, "arr_2": 12}):
        with pytest.raises(ToolchainError, match="must give them all"):
            found(**sizes)


@pytest.fixture
def to_quantize(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = "(float[1,4,8,8] x) => (float[1,4,8,8] y) { [conv] y = Conv<dilations=[2,2], pads=[2,2,2,2]>(x, w) }"
    onnx.save(model(text, w=(4, 4, 3, 3)), "model.onnx")
    np.savez("samples.npz", x=np.random.default_rng(0).standard_normal((12, 4, 8, 8), np.float32))
    device = StandIn(attribute_ignored("Conv", "dilations"))
    monkeypatch.setattr("npufit.toolchain.selection.open_toolchain", lambda *_: device)
    return device


def test_quantize_repairs_its_model_and_reports_what_the_device_keeps(to_quantize):
    result = npufit.quantize("model.onnx", inputs="samples.npz", runner="unused", output="out.onnx")
    device = result.device
    assert result.ok and device.confirmed and [fault.status for fault in device.faults] == ["cured"]
    assert device.samples == result.held_out == 2 and device.calls == to_quantize.calls
    assert device.snr_db == pytest.approx(device.cpu_snr_db, abs=0.5) and device.snr_db > 20
    assert all(op.attrs["dilations"] == (1, 1) for op in load("out.onnx").ops() if op.type == "Conv")


def test_quantize_keeps_the_devices_loss_apart_from_the_predicted_one(to_quantize):
    done = run_cli(
        "quantize", "model.onnx", "--inputs", "samples.npz", "--runner", "unused", "--no-fix", "-o", "o.onnx"
    )
    assert done.exit_code == 1
    assert "The device misses the aim of 20 dB" in done.stdout and "Keeps the aim of 20 dB" in done.stdout


def test_a_crash_that_any_branch_shows_is_cured_before_the_fork():
    branches = " ".join(f"[a{at}] a{at} = Abs(t) [r{at}] r{at} = {name}(a{at})" for at, name in enumerate(ENDS))
    outputs = ", ".join(f"r{at}" for at in range(len(ENDS)))
    subject = graph(
        f"(float[1,4,4,4] x) => ({outputs}) {{ [s] s = Sigmoid(x) [n] n = Neg(s) [t] t = Tanh(n) {branches} }}"
    )
    objections = [chain_of(("Sigmoid", "Neg", "Tanh", "Abs", name), "fusion failed") for name in ENDS]
    _, result = cured(subject, Picky(*objections, log="\n".join(f"at 'a{at}'" for at in range(len(ENDS)))))
    assert result.calls < 50  # cured branch by branch, it takes 77
