"""What scripts rely on: exit statuses, accepted findings, several targets, the schemas."""

import json
from pathlib import Path

import jsonschema
import onnx
import pytest

from tests.report.cases import GATE, GATE_RULE, example, faulty_node, saved, traced
from tests.simulation.device import RUNNER
from tests.support import model, run_cli

NODE = faulty_node(example()).name
SCHEMAS = Path(__file__).parents[2] / "docs/schemas"


@pytest.mark.parametrize(
    ("name", "target", "causes", "status"),
    [
        ("tda4vh_gate", "tda4vh@9.2", "wrong-result,crash", 0),
        ("tda4vh_gate", "tda4vh@9.2", "none", 0),
        ("tda4vh_gate", "tda4vh@9.2", "fallback", 1),
        ("tda4vh_gate", "tda4vh@9.2", "unknown", 1),  # it adds to the default three
        ("tda4vh_gate", "stm32mp25", "fallback", 0),
        ("tda4vh_gate", "stm32mp25", "slow", 1),
        ("tda4vm_softmax", "tda4vm@10.1", "crash", 0),
        ("tda4vm_softmax", "tda4vm@10.1", "suspected", 1),
        ("tda4vh_gate", "tda4vh", "fallbak", 2),
        ("tda4vh_gate", "tda4vh", "none,crash", 2),
    ],
)
def test_fail_on(tmp_path, name, target, causes, status):
    assert run_cli("check", saved(tmp_path, name), "-t", target, "--fail-on", causes).exit_code == status


def test_what_is_unknown_can_fail_and_is_not_called_right(tmp_path):
    (tmp_path / "p.toml").write_text("format = 1\n")
    arguments = ("check", saved(tmp_path), "--profile", tmp_path / "p.toml")
    assert (done := run_cli(*arguments)).exit_code == 0 and "Right" not in done.stdout
    assert run_cli(*arguments, "--fail-on", "unknown").exit_code == 1


@pytest.mark.parametrize("entry", [GATE_RULE, f"{GATE_RULE}@{NODE}", f"{GATE_RULE}@{NODE[:2]}*"])
def test_an_accepted_finding_passes_and_stays_visible(tmp_path, entry):
    arguments = ("check", saved(tmp_path), *GATE, "--accept", entry)
    done = run_cli(*arguments, "--json")
    result = json.loads(done.stdout)
    assert (done.exit_code, result["whole"]) == (0, False)
    assert [one["accepted"] for node in result["nodes"] for one in node["findings"]] == [True]
    assert f"accepted fallback  {GATE_RULE}" in run_cli(*arguments).stdout


def test_accepting_one_node_leaves_the_other_failing(tmp_path):
    text = "(float[1,8,4,4] x, float[1,8,1,1] g) => (y) { [one] a = Mul(x, g) [two] y = Mul(a, g) }"
    onnx.save(model(text), tmp_path / "m.onnx")
    arguments = ("check", tmp_path / "m.onnx", *GATE, "--accept", f"{GATE_RULE}@one", "--json")
    result = json.loads((done := run_cli(*arguments)).stdout)
    marks = [[one.get("accepted") for one in node["findings"] if one["rule"] == GATE_RULE] for node in result["nodes"]]
    assert (done.exit_code, marks) == (1, [[True], [None]])


def test_accepting_an_operator_covers_its_q_and_dq_nodes(tmp_path):
    arguments = ("check", saved(tmp_path, "n6_sub"), "-t", "stm32n6@2.1")
    nodes = json.loads(run_cli(*arguments, "--json").stdout)["nodes"]
    entries = [
        f"--accept={one['rule']}@{node['name']}" for node in nodes if node["op"] == "Sub" for one in node["findings"]
    ]
    assert (run_cli(*arguments).exit_code, run_cli(*arguments, *entries).exit_code) == (1, 0)


@pytest.mark.parametrize(
    ("entry", "status", "words"),
    [
        (GATE_RULE[:-1], 2, f"Did you mean '{GATE_RULE}'"),
        (f"{GATE_RULE}@{NODE}x", 2, f"Did you mean '{NODE}'"),
        (f"{GATE_RULE}@", 2, "lacks a rule or a node"),
        (f"{GATE_RULE}@stem", 1, "matches no finding"),
    ],
)
@pytest.mark.parametrize("command", ["check", "fix"])
def test_a_mistyped_acceptance_is_said(tmp_path, command, entry, status, words):
    extra = ("-o", tmp_path / "out.onnx", "--keep", NODE) if command == "fix" else ()
    done = run_cli(command, saved(tmp_path), *GATE, *extra, "--accept", entry)
    assert done.exit_code == status and words in " ".join(done.output.split())


def test_fix_accepts_what_it_leaves(tmp_path):
    arguments = ("fix", saved(tmp_path), *GATE, "-o", tmp_path / "out.onnx", "--keep", NODE)
    assert (run_cli(*arguments).exit_code, run_cli(*arguments, "--accept", GATE_RULE).exit_code) == (1, 0)


@pytest.mark.parametrize(
    ("arguments", "pairs"),
    [
        ("-t tda4vh --sdk 9.2,10.1", ["tda4vh 9.2", "tda4vh 10.1"]),
        ("-t TDA4VH -t n6 --sdk 2.1 --sdk 9.2", ["tda4vh 9.2", "stm32n6 2.1"]),
        ("-t tda4vh@9.2,am62a --sdk 10.0", ["tda4vh 9.2", "am62a 10.0"]),
    ],
)
def test_several_targets_give_each_ones_own_result(tmp_path, arguments, pairs):
    done = run_cli("check", path := saved(tmp_path), *arguments.split(), "--json", "--no-rank")
    alone = [run_cli("check", path, "-t", pair.split()[0], "--sdk", pair.split()[1], "--json") for pair in pairs]
    assert (done.exit_code, json.loads(done.stdout)["checks"]) == (1, [json.loads(one.stdout) for one in alone])


def test_side_by_side_names_the_release_that_cures_it(tmp_path):
    lines = run_cli("check", saved(tmp_path), "-t", "tda4vh", "--sdk", "9.2,10.1").stdout.splitlines()
    assert "Whole and right on 1 of 2: tda4vh 10.1." in lines
    assert f"1   .   {GATE_RULE} (fallback)" in lines


def test_a_toolchain_takes_one_target(tmp_path):
    assert run_cli("check", saved(tmp_path), "-t", "tda4vh,am62a", "--run").exit_code == 2


def test_real_output_fits_the_published_schemas(tmp_path):
    gate, out = saved(tmp_path), tmp_path / "out.onnx"
    runs = [
        ("CheckResult", "check", gate, *GATE, "--accept", GATE_RULE, "--fail-on", "slow"),
        ("CheckedSideBySide", "check", gate, "-t", "tda4vh,stm32n6"),
        ("ConfirmedResult", "check", gate, *GATE, "--runner", RUNNER),
        ("Fixed", "fix", gate, *GATE, "-o", out),
        ("Healed", "fix", gate, "--runner", RUNNER, "-o", out),
        ("Compared", "compare", *traced(tmp_path)),
        ("Reduced", "reduce", gate, "--check", "sh -c '! grep -q Sigmoid $0' {model}", "-o", tmp_path / "small"),
        ("Exported", "probe", "--op", "Abs", "--quick", "--export", tmp_path / "suite"),
        ("Probed", "probe", "--op", "Abs", "--quick", "--runner", RUNNER),
        ("Quantized", "quantize", gate, "-t", "stm32n6", "--random-inputs", "-o", out),
        ("Parted", "split", gate, *GATE, "-o", tmp_path / "parts"),
    ]
    for form, command, *arguments in runs:
        schema = json.loads((SCHEMAS / f"{command}.json").read_text("utf-8"))
        reference = {"$ref": f"#/$defs/{form}"}
        assert reference in schema["anyOf"]
        validator = jsonschema.Draft202012Validator(schema | reference)
        validator.validate(json.loads(run_cli(command, *arguments, "--json").stdout))
        assert not validator.is_valid({})
