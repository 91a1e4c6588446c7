import importlib.util
from contextlib import closing

import numpy as np
import onnx
import pytest

from npufit.graph import load
from npufit.numerics.samples import random_inputs
from npufit.prediction.check import check
from npufit.probing.case import Case
from npufit.probing.families import FAMILIES
from npufit.probing.suite import CaseSelection, Suite
from npufit.probing.verdicts import classify
from npufit.toolchain.selection import open_toolchain
from tests.probe.reproducers import REPRODUCERS
from tests.targets.test_qnn import TARGET


@pytest.fixture(scope="module")
def emulator():
    if not importlib.util.find_spec("onnxruntime_qnn"):
        pytest.skip("needs npufit[qnn]")
    with closing(open_toolchain(TARGET, time_limit=120)) as toolchain:
        yield toolchain


def reproducer(rule):
    return load(onnx.parser.parse_model(REPRODUCERS[rule])).copy(source=None)


def findings(graph):
    return {finding.rule: finding.kind for node in check(graph, TARGET).nodes for finding in node.findings}


@pytest.mark.parametrize("rule", REPRODUCERS)
def test_the_reproducer_draws_its_rule_and_no_other_defect(rule):
    assert [drawn for drawn in findings(reproducer(rule)) if "defect" in drawn] == [rule]


@pytest.mark.parametrize("rule", REPRODUCERS)
def test_the_emulator_shows_the_fault(emulator, rule):
    graph = reproducer(rule)
    drawn = random_inputs(graph, pattern="positive").items()
    feeds = {name: np.full_like(array, -1) if array.dtype.kind == "i" else array for name, array in drawn}
    outcome = emulator(graph, feeds)
    kind = classify(Case(graph, feeds, name=rule), outcome, "float16").kind
    assert kind == findings(graph)[rule]


@pytest.mark.parametrize(("value", "status"), [(None, "wrong"), (0.0, "right")])
def test_a_result_that_is_all_padding_shows_the_known_fault_of_a_default_pad_value(emulator, value, status):
    suite, family = Suite(CaseSelection(), TARGET.scheme), FAMILIES["Pad"]
    choices = {"amounts": "crop", "value": value, "rank": 3, "batch": 2, "channels": 1, "width": 8, "form": "int8"}
    case = suite.build(family, suite.plain(family) | choices)
    assert not any(array.any() for array in case.expected.values())
    assert classify(case, emulator(case.graph, case.feeds), "float16").status == status
    assert ("qnn-defect-pad-signed-default" in findings(case.graph)) == (status == "wrong")


@pytest.mark.parametrize(("form", "at_the_input"), [("int16", "uint16"), ("mixed", "uint8")])
def test_the_wide_forms_are_those_of_quantize_and_run_right(emulator, form, at_the_input):
    suite, family = Suite(CaseSelection(forms=[form]), TARGET.scheme), FAMILIES["Conv"]
    case = suite.build(family, suite.plain(family))
    assert case.graph.value(case.graph.nodes[0].inputs[2]).dtype == at_the_input
    assert [tensor.quant.dtype.name for tensor in case.ops[-1].inputs] == ["uint16", "int8", "int32"]
    assert classify(case, emulator(case.graph, case.feeds), "float16").status == "right"
