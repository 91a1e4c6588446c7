"""The toolchain's word, laid over a prediction."""

import pytest

from npufit.confirmation.merge import Merger
from npufit.prediction.check import check
from npufit.prediction.result import all_findings
from npufit.rules.target import resolve
from npufit.toolchain.build import BuildReport, Located, Message, Placed
from tests.rewrites.harness import quantized
from tests.support import graph
from tests.toolchains.synthetic import GATED


def merged(subject, target, placements, *messages):
    build = BuildReport(tool="tool", built=True, messages=list(messages))
    located = Located({name: Placed(placement) for name, placement in placements.items()})
    return Merger(subject, target, check(subject, target), build, located).merge()


@pytest.mark.parametrize(("said", "is_refuted"), [("npu", True), ("unknown", False), ("cpu", False)])
def test_only_an_offloaded_node_refutes_a_fallback_of_the_whole_model(said, is_refuted):
    subject = quantized(graph("(float[1,4,6,6] x) => (y) { [only] y = Relu(x) }"))
    result = merged(subject, resolve("tda4vm", "9.0"), {"only": said})
    assert ("tidl-qdq-model" not in {one.rule for one in result.findings}) == is_refuted
    assert result.whole is is_refuted


def test_a_qdq_node_that_alone_is_on_the_cpu_counts_as_an_operator():
    subject = quantized(graph(GATED))
    stray = next(node.name for node in subject.nodes if node.op == "DequantizeLinear")
    result = merged(subject, resolve("stm32n6"), {"first": "npu", "gate": "npu", "last": "npu", stray: "cpu"})
    assert [node.name for node in result.nodes if node.placement == "cpu" and not node.wrapper] == [stray]
    assert not result.ok


@pytest.mark.parametrize(
    ("clues", "blamed", "suspects"),
    [
        ({"subjects": ["gate"]}, ["gate"], None),
        ({"subjects": ["b_out_0"]}, ["gate"], None),
        ({"subjects": ["Relu"]}, ["first", "last"], None),
        ({"ops": ["Mul"]}, ["gate"], None),
        ({"ops": ["Relu"]}, [], "first, last"),
    ],
)
def test_a_message_stands_on_the_nodes_that_it_singles_out(clues, blamed, suspects):
    message = Message("it-stops", "abort", "It stops.", "measured", "a test", "crash", **clues)
    result = merged(graph(GATED), resolve(None), {}, message)
    assert [node.name for node in result.nodes if node.findings] == blamed
    assert {one.seen.get("suspects") for one in all_findings(result)} == {suspects}
    assert result.right is False
