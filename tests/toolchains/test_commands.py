"""How a user's command is split into words."""

import shlex
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from npufit.errors import InputError
from npufit.toolchain.process import CommandTemplate, split_command


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (r"--custom C:\ST\custom.json", ["--custom", r"C:\ST\custom.json"]),
        (r"--custom=C:\ST\new\1.json -v", [r"--custom=C:\ST\new\1.json", "-v"]),
        (r'"C:\Program Files (x86)\ST\run.exe" -v', [r"C:\Program Files (x86)\ST\run.exe", "-v"]),
        (r"'C:\Program Files\ST' -v", [r"C:\Program Files\ST", "-v"]),
        (r'--out "C:\My Work\" --in "D:\"', ["--out", "C:\\My Work\\", "--in", "D:\\"]),
        (r'--out="C:\My Work\" -v', ["--out=C:\\My Work\\", "-v"]),
        ("--out C:\\work\\ D:\\ out\\new\\", ["--out", "C:\\work\\", "D:\\", "out\\new\\"]),
        (r'\\nas\share\a.json "\\nas\my share\b"', [r"\\nas\share\a.json", r"\\nas\my share\b"]),
        (r"\\?\C:\long \\.\COM12 \\nas\c$\x", [r"\\?\C:\long", r"\\.\COM12", r"\\nas\c$\x"]),
        (r".\run.bat ..\a .venv\Scripts\python", [r".\run.bat", r"..\a", r".venv\Scripts\python"]),
        (r"C:\Users\O'Brien\a.json -v", [r"C:\Users\O'Brien\a.json", "-v"]),
        (r'C:\"Program Files"\ST\a.exe', [r"C:\Program Files\ST\a.exe"]),
        (r'ssh pc "copy \\nas\a D:\b"', ["ssh", "pc", r"copy \\nas\a D:\b"]),
        (r"模型\输入.json n6@C:\ST\a.json", [r"模型\输入.json", r"n6@C:\ST\a.json"]),
    ],
)
def test_a_windows_path_stays_as_it_was_typed(text, words):
    assert split_command(text, "--runner") == words


@pytest.mark.parametrize(
    "text",
    [
        r"./my\ board\ \(2\).sh a",
        r'python -c "print(\"a\nb\")" x',
        r"sh -c 'echo '\''a b'\'' \n' \; \$HOME",
        r'sh -c "tool \"C:\a b\" --name=\"x\""',
        "a '' \"\" #b",
    ],
)
def test_what_a_posix_shell_escapes_is_still_escaped(text):
    assert split_command(text, "--runner") == shlex.split(text)


@given(st.lists(st.text("aC:\\ \"'.={}$\n", max_size=8), max_size=4))
def test_any_quoted_words_come_back(words):
    assert split_command(shlex.join(words), "--runner") == words


def test_a_placeholder_may_follow_a_backslash():
    command = CommandTemplate(r"copy out\{model}", "--check", ["model"])
    assert command.filled(model=Path("m.onnx")) == ["copy", r"out\m.onnx"]


def test_an_open_quote_is_named():
    with pytest.raises(InputError, match=r"--check cannot be split.*quotes"):
        split_command(r'"C:\ST\run.exe {model}', "--check")
