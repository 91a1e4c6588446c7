import click
import onnx
import pytest
from click.shell_completion import ShellComplete
from click.testing import CliRunner

from npufit.cli import npufit
from npufit.examples import examples
from tests.report.cases import GATE, example, faulty_node, saved
from tests.support import run_cli


def too_wide(text):
    return [line for line in text.splitlines() if len(line) > 80]


@pytest.mark.parametrize("name", examples())
def test_check_and_fix_fit_80_columns(tmp_path, monkeypatch, name):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.chdir(tmp_path)
    case, path = examples()[name], saved(tmp_path, name)
    target = ("-t", case.target, "--sdk", case.sdk)
    for arguments in (
        ("check", *target),
        ("check", "-t", case.target, "--sdk", "all", "--no-rank"),
        ("fix", *target, "-o", "f.onnx"),
    ):
        printed = run_cli(*arguments, path).stdout
        assert printed and too_wide(printed) == []


@pytest.mark.parametrize("command", npufit.list_commands(click.Context(npufit)))
def test_help_has_examples_and_fits(command):
    printed = run_cli(command, "--help").stdout
    assert f"    npufit {command} " in printed and too_wide(printed) == []


def test_colour_is_only_ours_and_only_for_a_terminal(tmp_path):
    proto = example()
    faulty_node(proto).name = "a\x1b]0;title\x07\nb"
    onnx.save(proto, tmp_path / "m.onnx")
    arguments = ["check", str(tmp_path / "m.onnx"), *GATE]
    coloured, piped = (CliRunner().invoke(npufit, arguments, color=color).stdout for color in (True, False))
    assert "\x1b[31m" in coloured and click.unstyle(coloured) == piped
    assert "\x1b" not in piped and r"a\x1b]0;title\x07\nb" in piped


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("STM32M", {"stm32mp23", "stm32mp25", "stm32mp23-vsinpu", "stm32mp25-vsinpu"}),
        ("am62a,stm32n", {"am62a,stm32n6"}),
        ("j784", {"j784s4"}),
    ],
)
def test_target_names_are_completed(typed, offered):
    completer = ShellComplete(npufit, {}, "npufit", "_NPUFIT_COMPLETE")
    assert {one.value for one in completer.get_completions(["check", "m.onnx", "-t"], typed)} == offered
