import errno
import importlib.util
import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from npufit.api.reducing import reduce as reduce_command
from npufit.cli import npufit
from npufit.errors import InputError
from npufit.graph import load
from npufit.numerics.samples import random_inputs
from npufit.reduction.bundle import write_bundle
from npufit.reduction.proof import PROOF_CALLS
from npufit.reduction.tester import STATE_FILE
from npufit.rules.target import Target, resolve
from npufit.toolchain.interface import Outcome
from tests.reduce.helpers import Device, Planted, has, kept, network, reduce, reduced, script
from tests.support import SHARED, graph, model, needs_shared, run_cli

FINDS_POOL = "sh -c '! grep -q AveragePool \"$0\"' {model}"


@pytest.fixture
def model_file(tmp_path):
    onnx.save(network(3), tmp_path / "net.onnx")
    return tmp_path / "net.onnx"


def on_device(spoil, folder, kind=None):
    return reduce(load(network(3)), Device(spoil), folder, fault=kind, shrink=False)


def test_check_writes_a_bundle_whose_script_shows_the_fault(model_file, tmp_path):
    result = run_cli("reduce", model_file, "--check", FINDS_POOL, "-o", tmp_path / "out", "--json")
    assert json.loads(result.stdout)["operators"] == [{"name": "pool", "op": "AveragePool"}]
    assert "Call 2" in result.stderr
    assert {"model.onnx", "inputs.npz", "expected.npz", "report.md"} < {
        path.name for path in (tmp_path / "out").iterdir()
    }
    assert script(tmp_path / "out", FINDS_POOL).returncode == 1
    assert script(tmp_path / "out", "true {model}").returncode == 0
    assert script(tmp_path / "out", "--outputs", "missing.npz").returncode == 2


def test_a_check_that_hangs(model_file, tmp_path):
    check = "sh -c 'if grep -q AveragePool \"$0\"; then sleep 9; fi' {model}"
    result = run_cli("reduce", model_file, "--check", check, "--timeout", 0.4, "--no-shrink", "-o", tmp_path / "out")
    assert "Hang" in result.stdout
    assert [node.name for node in load(tmp_path / "out/model.onnx").nodes] == ["pool"]


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ([], 2, "Say in one way"),
        (["--check", "true"], 2, "has no {model}"),
        (["--check", "true {model}"], 2, "does not show the fault"),
        (["--check", "no-such-program {model}"], 3, "Cannot start"),
        (["--check", "false {model}"], 3, "unrelated model"),
        (["--check", "false {model}", "--match", "("], 2, "no regular expression"),
    ],
)
def test_refusals_leave_nothing(model_file, tmp_path, arguments, status, words):
    result = run_cli("reduce", model_file, "-o", tmp_path / "out/deep/er", *arguments)
    assert (result.exit_code, words in result.stderr) == (status, True)
    assert not (tmp_path / "out").exists()


def test_interactive_resumes_after_the_input_ends(model_file, tmp_path):
    onnx.save(model("(float[4] x) => (float[4] y) { y = Neg(x) }"), model_file)
    arguments = ["reduce", str(model_file), "--interactive", "--no-shrink", "-o", str(tmp_path / "out")]
    assert CliRunner().invoke(npufit, arguments, input="y\ny\n").exit_code == 130
    result = CliRunner().invoke(npufit, arguments, input="n\n" + "y\nn\n" * 3)
    assert (result.exit_code, "Resuming after 2" in result.stderr) == (0, True)


def test_resuming_repeats_no_call_and_a_finished_run_saves_nothing(tmp_path):
    test, budget = has("conv0", "relu2"), iter(range(5))

    def interrupted(candidate):
        if next(budget, None) is None:
            raise KeyboardInterrupt
        return test(candidate)

    first, second, third = Planted(interrupted), Planted(test), Planted(test)
    with pytest.raises(KeyboardInterrupt):
        reduce(load(network()), first, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == [STATE_FILE]
    assert "conv" not in (tmp_path / STATE_FILE).read_text()
    reduce(load(network()), second, tmp_path)
    reduce(load(network()), third, tmp_path)
    assert first.seen + second.seen == third.seen
    assert not (tmp_path / STATE_FILE).exists()


def test_saved_state_of_another_run_or_format_is_not_used(tmp_path):
    (tmp_path / STATE_FILE).write_text('{"format": 99}')
    with pytest.raises(InputError, match="format 99"):
        reduced(load(network()), has("pool"), tmp_path)
    (tmp_path / STATE_FILE).write_text('{"format": 1, "run": "other", "answers": []}')
    assert kept(reduced(load(network()), has("pool"), tmp_path)) == ["pool"]


def test_only_our_own_unchanged_files_are_replaced(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    reduced(load(network()), has("pool"), tmp_path)
    reduced(load(network()), has("conv0"), tmp_path)
    with pytest.raises(InputError, match="also an input"):
        reduced(load(tmp_path / "model.onnx"), has("conv0"), tmp_path)
    (tmp_path / "report.md").write_text("edited")
    with pytest.raises(InputError, match="no earlier output"):
        reduced(load(network()), has("pool"), tmp_path)
    assert ((tmp_path / "notes.txt").read_text(), (tmp_path / "report.md").read_text()) == ("mine", "edited")


@pytest.mark.parametrize("name", ["report.md", "model.onnx", "reproducer.json"])
def test_a_read_only_file_of_an_earlier_bundle_stays(tmp_path, name):
    reduced(load(network(1)), has("pool"), tmp_path)
    (tmp_path / name).chmod(0o444)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(InputError, match="read-only"):
        reduced(load(network(1)), pytest.fail, tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("name", ["reproducer.json", STATE_FILE])
def test_nothing_is_written_through_a_link(tmp_path, name):
    (tmp_path / "mine.json").write_text('{"npufit_reproducer": 1}')
    (tmp_path / name).symlink_to("mine.json")
    with pytest.raises(InputError, match="is a link"):
        reduced(load(network(1)), pytest.fail, tmp_path, restart=True)


def test_a_full_disk_harms_no_earlier_bundle_and_leaves_no_new_folder(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    small = graph("(float[4] x) => (y) { y = Relu(x) }")
    arguments = (small, random_inputs(small), "crash", Outcome("crash"), Device(None), Target())
    write_bundle(tmp_path, *arguments)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.setattr(Path, "write_bytes", full)
    for folder in (tmp_path, tmp_path / "new/folder"):
        with pytest.raises(InputError, match="No space"):
            write_bundle(folder, *arguments)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_wrong_fusion_is_found_without_a_rule(tmp_path):
    def drops_fused_relu(graph):
        hidden = [node for node in graph.nodes if node.origin == "relu1" and node.inputs[0] not in graph.outputs]
        fused = [node for node in hidden if node.inputs[0] in graph.producers]
        nodes = [
            type(node).make(node.name, "Identity", node.inputs, node.outputs) if node in fused else node
            for node in graph.nodes
        ]
        return graph.copy(nodes=nodes)

    result = on_device(drops_fused_relu, tmp_path)
    assert (kept(result), result.fault, result.calls) == (["conv1", "relu1"], "wrong-result", 4 + PROOF_CALLS)
    assert "heatmap.png" in result.files
    assert script(tmp_path, "--outputs", tmp_path / "actual.npz").returncode == 1
    assert script(tmp_path, "--outputs", tmp_path / "expected.npz").returncode == 0


def test_a_crash_keeps_its_signal(tmp_path):
    def crashes(graph):
        number = 11 if graph.node("add1") else 6 if graph.node("pool") else None
        return number and Outcome("crash", "died", number)

    assert kept(on_device(crashes, tmp_path)) == ["add1"]


class Hanging(Device):
    """It never answers for `add2`. For the operator `slow` it takes 100 s."""

    def __init__(self, slow=""):
        super().__init__(self.answer)
        self.slow, self.waits = slow, []

    def answer(self, graph):
        if graph.node("add2") or (graph.node(self.slow) and self.time_limit < 100):
            self.waits.append(self.time_limit)
            return Outcome("timeout", f"no answer within {self.time_limit:g} s")
        return None


def test_the_search_for_a_hang_gives_up_early_and_the_proof_does_not(tmp_path):
    device = Hanging()
    result = reduce(load(network()), device, tmp_path, shrink=False)
    assert (kept(result), result.fault, result.message) == (["add2"], "hang", "no answer within 600 s")
    search, proof = device.waits[:-5], device.waits[-5:]  # one call confirms the hang before the proof's four
    assert (search[-1], proof) == (20, [600] * 5)


def test_a_slow_operator_is_not_taken_for_the_hang(tmp_path):
    told = []
    result = reduce(load(network()), Hanging("conv1"), tmp_path, shrink=False, tell=told.append)
    assert (kept(result), result.flaky) == (["add2"], False)
    assert any("was slow and did not hang" in line for line in told)


def test_a_check_that_fails_only_on_the_users_own_file(model_file, tmp_path):
    proto = onnx.load(model_file)
    proto.doc_string = "poison"
    onnx.save(proto, model_file)
    result = run_cli("reduce", model_file, "--check", FINDS_POOL.replace("AveragePool", "poison"), "-o", tmp_path / "o")
    assert (result.exit_code, "fails on your file" in result.stderr) == (2, True)


@pytest.mark.parametrize(("answer", "words"), [("other", "not in the way asked for"), ("yes", "returned 'yes'")])
def test_a_persons_answer_that_is_not_the_fault(model_file, tmp_path, answer, words):
    with pytest.raises(InputError, match=words):
        reduce_command(model_file, output=tmp_path / "out", ask=lambda _: answer)


def test_a_fallback_needs_no_search(tmp_path):
    def places(graph):
        return Outcome("ok", placement={node.name: "cpu" if node.name == "relu2" else "npu" for node in graph.nodes})

    result = on_device(places, tmp_path, "fallback")
    assert (kept(result), result.calls) == (["relu2"], 2 + PROOF_CALLS)


@pytest.mark.parametrize(
    ("target", "file", "command"),
    [
        ("tda4vm", "inputs.bin", "TIDL_TOOLS_PATH"),
        ("stm32n6", "validation_inputs.npz", "--target stm32n6 --st-neural-art"),
        ("stm32mp25", "validation_inputs.npz", "stedgeai generate -m model.onnx --target stm32mp25"),
    ],
)
def test_a_bundle_without_calls_in_the_vendors_terms(tmp_path, target, file, command):
    small = graph("(float[2,4] x) => (float[2,4] y) { [\"```'''$x\"] y = MatMul(x, w) }", w=(4, 4))
    device, outcome = Device(None), Outcome("ok", outputs={"y": np.zeros((2, 4), np.float32)})
    result = write_bundle(tmp_path, small, random_inputs(small), "wrong-result", outcome, device, resolve(target))
    report = (tmp_path / "report.md").read_text()
    assert (device.calls, file in result.files, command in report, "all zeros" in report) == (0, True, True, True)
    assert [one.name for one in result.original_data] == ["x", "w"]
    assert "````text" in report
    assert script(tmp_path, "--outputs", tmp_path / "actual.npz").returncode == 1


@needs_shared
@pytest.mark.skipif(not importlib.util.find_spec("onnxruntime_qnn"), reason="needs npufit[qnn]")
@pytest.mark.parametrize(("case", "operators"), [("ceil_pool", 1), ("nearest_down", 1), ("gelu_like", 5)])
def test_real_miscompiles(tmp_path, case, operators):
    file = SHARED / f"cases/qnn-faults/{case}.onnx"
    result = json.loads(
        run_cli("reduce", file, "-t", "sm8650", "--run", "--no-shrink", "-o", tmp_path, "--json").stdout
    )
    assert len(result["operators"]) == operators
    assert result["calls"] <= 4 + PROOF_CALLS
    assert "FAULT: the results are wrong" in script(tmp_path).stdout
