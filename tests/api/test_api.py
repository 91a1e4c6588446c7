import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

import click
import numpy as np
import onnx
import pytest

import npufit
from npufit.cli import npufit as command_line
from npufit.graph import to_proto
from npufit.numerics.samples import random_inputs
from tests.report.cases import GATE, example, saved
from tests.simulation.device import RUNNER, tensors_of
from tests.simulation.networks import net
from tests.support import run_cli

FUNCTIONS = ["check", "compare", "fix", "probe", "quantize", "reduce", "split"]


@pytest.fixture(autouse=True)
def quiet(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    yield
    assert capfd.readouterr() == ("", "")


def test_the_public_surface():
    assert npufit.__all__ == ["InputError", "NpufitError", "ToolchainError", *FUNCTIONS]
    assert all(inspect.isfunction(getattr(npufit, name)) for name in FUNCTIONS)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_option_is_a_keyword(name):
    keywords = set(inspect.signature(getattr(npufit, name)).parameters)
    options = {one.name for one in command_line.get_command(click.Context(command_line), name).params}
    assert options - keywords <= {"as_json", "verbose", "interactive", "no_shrink"}


def test_the_import_is_light_and_subpackages_do_not_hide_the_functions():
    script = """
import inspect, pkgutil, sys, npufit
assert not {"onnx", "numpy", "click", "msgspec"} & set(sys.modules)
assert not {module.name for module in pkgutil.iter_modules(npufit.__path__)} & set(npufit.__all__)
assert all(map(inspect.isfunction, (npufit.check, npufit.split, npufit.fix)))
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_results_are_the_json_and_the_text_of_the_command(tmp_path):
    path = saved(tmp_path)
    for source in (path, str(path), example()):
        result = npufit.check(source, "tda4vh", sdk="9.2")
        assert (result.ok, result.partitions) == (False, 2)
        assert json.loads(result.to_json()) == json.loads(run_cli("check", path, *GATE, "--json").stdout)
    assert result.to_text() + "\n" == run_cli("check", path, *GATE).stdout


def test_an_unused_accept_is_noted_once_for_all_targets():
    result = npufit.check(example(), ["tda4vh", "am62a"], accept="tidl-softmax-not-flat")
    assert result.to_text().count("matches no finding") == result.to_text().count("Note: --accept") == 1


def test_fix_hands_back_a_model_and_touches_nothing(tmp_path):
    proto = example()
    result = npufit.fix(proto, "tda4vh", sdk="9.2")
    onnx.checker.check_model(result.model, full_check=True)
    assert result.ok and npufit.check(result.model, "tda4vh", sdk="9.2").partitions == 1
    assert proto == example() and list(tmp_path.iterdir()) == [] and "Wrote" not in result.to_text()
    result.save("fixed.onnx")
    assert npufit.check("fixed.onnx", "tda4vh", sdk="9.2").ok


def test_save_refuses_the_original(tmp_path):
    with pytest.raises(npufit.InputError, match="also an input"):
        npufit.fix(path := saved(tmp_path), "tda4vh").save(path)


def test_fix_with_a_runner_and_no_output_writes_nothing(tmp_path):
    result = npufit.fix(example(), runner=RUNNER)
    assert result.confirmed and result.model.graph.node and "Before" in result.to_html()
    assert list(tmp_path.iterdir()) == []


def test_compare_takes_arrays():
    feeds = random_inputs(net())
    result = npufit.compare(to_proto(net()), inputs=feeds, traces=tensors_of(net(), feeds, gate=np.zeros_like))
    assert [culprit.node for culprit in result.culprits] == ["gate"]
    assert json.loads(result.to_json())["culprits"][0]["pictures"] is None and result.culprits[0].pictures


def test_reduce_asks_a_function():
    def ask(folder):
        return "shows" if b"Sigmoid" in (folder / "model.onnx").read_bytes() else "gone"

    assert [node.op for node in npufit.reduce(example(), ask=ask, output="small").operators] == ["Sigmoid"]


def test_quantize_and_split_hand_back_their_models(tmp_path):
    proto = example()
    quantized = npufit.quantize(proto, "stm32n6", random_inputs=True).model
    assert "QuantizeLinear" in {node.op_type for node in quantized.graph.node}
    head, tail = npufit.split(proto, "tda4vh", sdk="9.2").models
    assert len(head.graph.node) + len(tail.graph.node) == len(proto.graph.node)
    assert proto == example() and list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"target": "tda4vn"}, "Did you mean"),
        ({"target": "tda4vh", "sdk": 9.2}, "one string"),
        ({"target": "tda4vh", "precision": "fp16"}, "no precision"),
        ({"target": "tda4vh", "shape": {"x": (0, 8, 24, 40)}}, "above 0"),
        ({"target": "tda4vh", "model": b"bytes"}, "No model"),
        ({"target": "tda4vh", "inputs": np.zeros((1, 8, 24, 40))}, "as a dictionary"),
        ({}, "No target"),
    ],
)
def test_bad_input_raises_our_error(options, words):
    with pytest.raises(npufit.InputError, match=words):
        npufit.check(**{"model": example(), **options})


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_misspelt_keyword_names_the_function_and_the_right_spelling(name):
    with pytest.raises(TypeError, match=rf"^{name}\(\) has no keyword 'shapes'. Did you mean 'shape'"):
        getattr(npufit, name)(example(), shapes={})


def test_none_and_numpy_numbers_are_taken():
    result = npufit.check(
        example(), "tda4vh", shape={"x": np.array([1, 8, 24, 40])}, log=None, accept=None, profile=None
    )
    assert json.loads(result.to_json())["partitions"] == 1


def test_split_does_not_pretend_to_run():
    with pytest.raises(npufit.InputError, match="asks no toolchain"):
        npufit.split(example(), "tda4vh", sdk="9.2", runner=RUNNER)


PATHS = {
    "check": ["model", "profile", "log", "html", "netron", "model_explorer"],
    "fix": ["inputs", "output", "html"],
    "compare": ["traces", "outputs"],
    "probe": ["export", "import_from"],
    "quantize": ["inputs"],
    "split": ["output"],
}


@pytest.mark.parametrize("path", ["a\0b", Path("a\0b"), "long" * 100])
@pytest.mark.parametrize(("name", "keyword"), [(name, keyword) for name in PATHS for keyword in PATHS[name]])
def test_an_impossible_path_raises_our_error(name, keyword, path, tmp_path):
    with pytest.raises(npufit.InputError):
        getattr(npufit, name)(**{"model": None if name == "probe" else example(), "target": "stm32n6", keyword: path})
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("fix", {"max_added_compute": float("nan")}),
        ("fix", {"max_calls": 0}),
        ("check", {"timeout": -1}),
        ("compare", {"max_calls": 0}),
        ("probe", {"pack": 0}),
        ("probe", {"on": "desk"}),
        ("reduce", {"repeat": 0, "output": "small"}),
    ],
)
def test_a_value_that_the_command_line_refuses(name, options):
    with pytest.raises(npufit.InputError, match=next(iter(options)).replace("_", "-")):
        getattr(npufit, name)(example(), runner=RUNNER, **options)


def test_the_examples_of_the_manual_run(tmp_path):
    saved(tmp_path)
    manual = (Path(__file__).parents[2] / "docs/api.md").read_text("utf-8")
    blocks = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})
