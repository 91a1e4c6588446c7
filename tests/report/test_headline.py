"""The headline, `whole` and `right`, the findings and the exit status say the same."""

import html
import json
import re

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import npufit
from npufit.confirmation.merge import Merger, conclude
from npufit.confirmation.result import OutputCheck
from npufit.graph import to_proto
from npufit.numerics.reference import run
from npufit.numerics.samples import random_inputs
from npufit.prediction.check import check
from npufit.prediction.result import all_findings
from npufit.report.confirm import confirmed_document
from npufit.report.document import Field, Text
from npufit.rules import catalog
from npufit.rules.target import resolve
from npufit.toolchain.build import BuildReport, Gap, Located, Message, Placed
from tests.fix.random_graphs import random_graph
from tests.rewrites.harness import quantized
from tests.support import graph, run_cli

TARGETS = ["sm8650", "stm32mp25", "stm32n6@2.2", "stm32n6", "tda4vm@8.0", "tda4vm@9.2", "tda4vh@10.1", "am67a"]
# They were seen in software kernels or in the runtime, or lie in the model's own grids.
HOLD_ON_THE_CPU = {
    # Rockchip's runtime lacks these operators on the CPU.
    *("rknn-no-cumsum-kernel", "rknn-no-grid-sample-kernel"),
    *("rknn-small-runtime-power", "rknn-small-runtime-operator", "rknn-small-runtime-average"),
    *("n6-large-software-output", "n6-mean-50x11-scrambled", "tidl-topk-double-free"),
    *("qnn-defect-quantized-pool-dilation", "qnn-defect-float64-boundary"),
    *(f"{family}-concat-wipes-out-input" for family in ("qnn", "tidl", "n6", "mp2", "vsinpu", "rknn")),
}
DETECTOR = """(float[1,4,32] b, float[1,3,32] s) => (y) {{
    boxes = Mul(b, stride) scores = {}(s) [join] j = Concat<axis = 1>(boxes, scores) y = {}
}}"""
POOLS = """(float[1,8,16,16] x) => (a, b, c) {
    a = AveragePool<kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1>(x)
    b = AveragePool<kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1>(a)
    c = Relu(x)
}"""
CRASH = Message("toolchain-crash", "abort", "The toolchain crashed on the model.", "measured", "a test", "crash")


def resolved(target):
    return resolve(*target.split("@"))


def subject_of(seed, is_quantized):
    subject = random_graph(seed, with_rare_layers=True)
    return quantized(subject) if is_quantized else subject


def assert_consistent(result, lines):
    found = list(all_findings(result))
    failing = {one.kind for one in found if one.fails}
    whole = next(line for line in lines if re.match("Whole|Not whole|Cannot tell if it runs whole", line.text))
    right = lines[lines.index(whole) + 1]
    is_cut_short = result.right_because == "not-compared" or result.whole_because == "partial-log"
    assert result.ok == (not failing and not is_cut_short)
    assert whole.text.startswith({True: "Whole", False: "Not whole", None: "Cannot tell"}[result.whole])
    starts = {True: ("Right", "No known defect", "Usable"), False: "Not right", None: "Cannot tell"}
    assert right.text.startswith(starts[result.right])
    assert (whole.tone == "bad", right.tone == "bad") == ("fallback" in failing, bool(failing - {"fallback"}))
    assert (result.right is False) == bool(failing - {"fallback"})
    if result.whole:
        assert result.partitions <= 1
        assert result.compute_share.get("gpu", 0) <= 0.5
        assert not {"cpu", "unknown"} & {node.placement for node in result.nodes}
    if right.text.startswith("Right, as far"):
        assert not [one for one in found if one.kind in ("wrong-result", "crash", "accuracy")]
    for node in result.nodes:
        if node.placement == "cpu":
            assert {one.rule for one in node.findings if one.kind == "wrong-result"} <= HOLD_ON_THE_CPU
        else:
            assert not node.findings_on_npu
            assert not [one for one in node.findings if one.kind == "fallback" and one.fails]
    return whole, right


@given(st.integers(0, 10**6), st.booleans())
def test_a_prediction_never_contradicts_itself(seed, is_quantized):
    proto = to_proto(subject_of(seed, is_quantized))
    several = npufit.check(proto, TARGETS, rank=False)
    rows = [line.split()[3:5] for line in several.to_text().splitlines() if re.match(r"\d  [a-z]", line)]
    for target, row in zip(TARGETS, rows, strict=True):
        name, _, sdk = target.partition("@")
        result = npufit.check(proto, name, sdk=sdk or None)
        lines = assert_consistent(result, result.document().answer.parts)
        assert [cell == "NO" for cell in row] == [result.whole is False, result.right is False]
        assert [cell == "yes" for cell in row] == [line.tone == "good" for line in lines]
    page = html.unescape(result.to_html())
    assert all(line.text in page for line in lines)


def confirmed(subject, target, placements, *, crashed=False, outputs=(), gap=None):
    on_npu = int("npu" in placements.values())
    build = BuildReport(tool="tool", built=not crashed, messages=[CRASH] * crashed, partitions=None if on_npu else 0)
    build.gap = gap
    located = Located({name: Placed(placement) for name, placement in placements.items()})
    result = Merger(subject, target, check(subject, target), build, located).merge()
    result.outputs, result.samples = list(outputs), 3 * bool(outputs)
    conclude(result)
    document = confirmed_document(result)
    parts = (part for section in (document.answer, *document.sections) for part in section.parts)
    return result, [part for part in parts if isinstance(part, Text | Field)]


def output(usable):
    return OutputCheck(
        name="y", error=0.0, within_noise=True, usable=usable, remark="" if usable else "was not compared"
    )


@given(st.integers(0, 10**6), st.booleans(), st.sampled_from(TARGETS), st.data())
def test_a_confirmed_result_never_contradicts_itself(seed, is_quantized, target, data):
    subject = subject_of(seed, is_quantized)
    sides = st.sampled_from(data.draw(st.sampled_from([["npu"], ["cpu"], ["npu", "cpu"], ["npu", "gpu"]])))
    placements = {op.name: data.draw(sides) for op in subject.ops()}
    for crashed, outputs in ((True, []), (False, []), (False, [output(True)]), (False, [output(True), output(None)])):
        result, lines = confirmed(subject, resolved(target), placements, crashed=crashed, outputs=outputs)
        assert_consistent(result, lines)
        assert result.ok or not lines[0].text.startswith("Confirmed")
        assert not (crashed and result.whole)
        assert len(outputs) == 1 or result.right is not True


def test_every_defect_of_an_npu_says_that_it_is_one():
    rules = (rule for family in catalog.families() for rule in catalog.built_in_rules(family))
    at_run_time = (rule for rule in rules if rule.kind == "wrong-result" or rule.seen_on in ("board", "emulator"))
    assert {one.id for one in at_run_time if one.kind in ("wrong-result", "crash") and not one.only_on_npu} == (
        HOLD_ON_THE_CPU
    )


@pytest.mark.parametrize("target", ["sm8650", "stm32mp25", "stm32n6", "tda4vh"])
def test_a_wiped_out_output_is_not_right(target, tmp_path):
    subject = quantized(graph(DETECTOR.format("Sigmoid", "Transpose(j)"), stride=np.float32(200)))
    assert not run(subject, random_inputs(subject))["y"][:, 4:].any()
    onnx.save(to_proto(subject), tmp_path / "model.onnx")
    ran = run_cli("check", tmp_path / "model.onnx", "-t", target, "--json")
    assert (ran.exit_code, json.loads(ran.stdout)["right"]) == (1, False)


@pytest.mark.parametrize(
    ("scores", "ending", "stride"),
    [("Sigmoid", "Tanh(j)", 200), ("Identity", "Transpose(j)", 60)],
    ids=["inside the model", "coarse, and no probability"],
)
def test_an_input_that_is_only_coarse_fails_nothing_and_is_not_called_right(scores, ending, stride):
    subject = quantized(graph(DETECTOR.format(scores, ending), stride=np.float32(stride)))
    result = npufit.check(to_proto(subject), "stm32mp25")
    assert (result.ok, result.right_because) == (True, "accuracy")
    assert "mp2-concat-coarsens-input" in result.to_text().splitlines()[2]


def test_a_model_on_the_gpu_is_not_whole_and_does_not_fail():
    proto = to_proto(graph("(float[1,4,8,8] x) => (y) { y = Conv(x, w) }", w=(4, 4, 3, 3)))
    result = npufit.check(proto, "stm32mp25")
    assert (result.whole, result.ok) == (False, True)
    assert "Whole and right on 1 of 2: sm8650" in npufit.check(proto, ["stm32mp25", "sm8650"]).to_text()


def test_a_defect_waits_while_the_whole_model_is_on_the_cpu():
    text = '(float[1,4,8,8] x) => (y) { y = Resize<mode = "linear">(x, , scales) }'
    subject, target = quantized(graph(text, scales=np.float32([1, 1, 0.5, 1]))), resolve("tda4vm", "8.0")
    result = check(subject, target)
    node = next(node for node in result.nodes if node.op == "Resize")
    assert (node.placement, node.findings, result.right) == ("cpu", [], True)
    assert [one.rule for one in node.findings_on_npu] == ["tidl-resize-asymmetric"]
    assert confirmed(subject, target, {node.name: "npu"})[0].right is False


def test_one_cause_is_said_once_with_its_count():
    subject, target = graph(POOLS), resolve("sm8650")
    assert "Not right: 1 wrong result (at 2 nodes) predicted." in npufit.check(to_proto(subject), "sm8650").to_text()
    result, lines = confirmed(subject, target, {"a": "cpu", "b": "cpu", "c": "npu"})
    assert ([one.nodes for one in result.disagreements], result.right) == ([["a", "b"]], None)
    assert any(line.text.startswith("2 nodes (a, b): AveragePool") for line in lines)
    result, _ = confirmed(subject, target, dict.fromkeys("abc", "cpu"))
    assert [one.nodes for one in result.disagreements if one.node] == [["a", "b", "c"]]


def test_a_suspicion_is_named_so_that_before_and_after_can_be_told_apart():
    text = "(int64[4] x) => (y) { y = Add(x, x) }"
    assert "qnn-defect-int64-range is suspected" in npufit.check(to_proto(graph(text)), "sm8650").to_text()


def test_the_claim_names_the_samples_and_what_was_not_compared():
    subject, target = graph("(float[4] x) => (y) { y = Relu(x) }"), resolve("sm8650")
    _, lines = confirmed(subject, target, {"y": "npu"}, outputs=[output(True)])
    assert (lines[0].text[:9], lines[3].text[:18]) == ("Confirmed", "Right on 3 samples")
    _, lines = confirmed(subject, target, {"y": "npu"}, outputs=[output(None)])
    assert (lines[0].text[:7], lines[3].text[:11]) == ("Checked", "Cannot tell")
    assert "y was not compared" in [line.text for line in lines]


def test_a_usable_output_that_is_far_off_is_not_shown_in_green():
    subject = graph("(float[4] x) => (y) { y = Relu(x) }")
    noisy = OutputCheck(name="y", error=0.3, within_noise=True, usable=True, remark="is 30% off")
    result, lines = confirmed(subject, resolve("sm8650"), {"y": "npu"}, outputs=[noisy])
    assert (result.ok, lines[3].text, lines[3].tone) == (True, "Usable on 3 samples, but y is 30% off.", "warn")


def test_a_partial_log_confirms_nothing():
    subject = graph("(float[4] x) => (y) { y = Relu(x) }")
    result, lines = confirmed(subject, resolve("sm8650"), {"y": "npu"}, gap=Gap("end", "log.txt"))
    assert_consistent(result, lines)
    assert (result.whole, result.right, lines[0].text[:23]) == (None, None, "Read from a partial log")
