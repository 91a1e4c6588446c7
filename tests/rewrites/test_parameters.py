"""The limits that rules pass to rewrites."""

import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from npufit import rewrites
from npufit.graph import load, save
from tests.rewrites.families import fewer, ints, single
from tests.rewrites.harness import rewritten
from tests.support import graph, run_cli

RULE = """
[[rule]]
id = "deep-{kernel}"
ops = ["Conv"]
when = {{ input_channels = {{ min = 50 }}, "attr.kernel_shape" = "{kernel}x{kernel}" }}
placement = "cpu"
kind = "fallback"
message = "It is too deep."
rewrites = ["conv-split-input-channels"]
parameters = {{ {parameters} }}
evidence = "measured"
source = "a test"
"""
OTHERWISE = '[[rule]]\nid = "rest"\notherwise = true\nplacement = "npu"\nevidence = "measured"\nsource = "a test"\n'


def fix(folder, subject, *options, rules=None):
    save(subject, folder / "model.onnx")
    if rules:
        (folder / "chip.toml").write_text(rules + OTHERWISE)
        options += ("--profile", folder / "chip.toml")
    return run_cli("fix", folder / "model.onnx", "-o", folder / "fixed.onnx", *options)


def conv_channels(folder):
    return [op.inputs[0].shape[1] for op in load(folder / "fixed.onnx").ops() if op.type == "Conv"]


def test_each_finding_passes_its_own_limit(tmp_path):
    text = "(float[1,80,5,5] x) => (y, z) { y = Conv(x, point) z = Conv(x, square) }"
    rules = RULE.format(kernel=1, parameters="max_conv_channels = 40")
    rules += RULE.format(kernel=3, parameters="max_conv_channels = 20")
    assert fix(tmp_path, graph(text, point=(2, 80, 1, 1), square=(2, 80, 3, 3)), rules=rules).exit_code == 0
    assert conv_channels(tmp_path) == [40, 40, 20, 20, 20, 20]


@pytest.mark.parametrize(("target", "parts"), [("stm32n6", [80] * 2), ("tda4vh", [54, 53, 53])])
def test_use_takes_the_targets_limit_or_else_the_default(tmp_path, target, parts):
    subject = single((1, 160, 2, 2), "Conv(x, w)", w=(2, 160, 1, 1))
    fix(tmp_path, subject, "-t", target, "--use", "conv-split-input-channels@culprit")
    assert conv_channels(tmp_path) == parts


@pytest.mark.parametrize(
    ("parameters", "words"),
    [
        ("max_channels = 8", "no rewrite has the parameter `max_channels`; there are max_parts, max_conv_channels"),
        *((f"max_parts = {value}", "`max_parts` must be a whole number") for value in (1, 2.5, '"8"', "true", 10**9)),
    ],
)
def test_a_wrong_parameter_gets_one_line(tmp_path, parameters, words):
    result = fix(tmp_path, single((1, 4), "Relu(x)"), rules=RULE.format(kernel=1, parameters=parameters))
    assert result.exit_code == 2 and words in result.stderr and "rule[0]" in result.stderr
    assert len(result.stderr.strip().splitlines()) == 1


@fewer
@given(st.integers(2, 7), st.integers(8, 23))
def test_no_concat_or_split_has_more_parts_than_allowed(most, length):
    reversal = {"s": ints(-1), "e": ints(-99), "a": ints(2), "k": ints(-1)}
    for rewrite_id, subject in {
        "concat-to-small-concats": single((1, 2, 3), f"Concat<axis=1>({', '.join('x' * length)})"),
        "transpose-to-slices": single((1, length, 23), "Transpose<perm=[0,2,1]>(x)"),
        "slice-steps-to-reshapes": single((1, 2, length), "Slice(x, s, e, a, k)", **reversal),
        "matmul-by-matrices": single((length, 2, 3), "MatMul(x, w)", w=(length, 3, 2)),
    }.items():
        result = rewritten(subject, rewrite_id, max_parts=most)
        assert max(max(len(op.inputs), len(op.outputs)) for op in result.ops()) <= most


def test_no_rewrite_names_a_vendor():
    names = re.compile(r"TIDL|TDA4|STM32|\bST\b|\bTI\b|Qualcomm|QNN|\bHTP\b|Acuity|Rockchip")
    assert [path.name for path in Path(rewrites.__file__).parent.rglob("*.py") if names.search(path.read_text())] == []
