"""`fix` advises a cut only where it pays. The chip is a profile's, so no fitted constant matters."""

import shlex

import pytest

from npufit.api.fixing import fix_graph
from npufit.api.splitting import head_and_tail
from npufit.rules.schema import PerformanceTable, Profile, Rule
from npufit.rules.target import resolve
from npufit.search.options import SearchOptions
from tests.support import graph

KNOWN = {"evidence": "measured", "source": "test"}
CONSTANTS = {"npu": {"gmacs": 1000, "launch_us": 1}, "cpu": {"gmacs": 1, "launch_us": 1}, "partition_us": 200}
EARLY = "a = Conv(x, w) b = Sin(a) c = Conv(b, w) y = Conv(c, w)"
LATE = "a = Conv(x, w) b = Sin(a) c = Neg(b) d = Sin(c) e = Neg(d) y = Sin(e)"
BOTH = "a = Conv(x, w) b = Sin(a) c = Conv(b, w) d = Sin(c) e = Neg(d) f = Sin(e) h = Neg(f) y = Sin(h)"


def network(steps):
    return graph(f"(float[1,256,8,8] x) => (float[1,256,8,8] y) {{ {steps} }}", w=(256, 256, 1, 1))


def chip(kind="fallback"):
    placement = "cpu" if kind == "fallback" else "npu"
    rules = [
        Rule(id="no-sin", message="no", ops=["Sin"], placement=placement, kind=kind, **KNOWN),
        Rule(id="others", placement="npu", **KNOWN),
    ]
    return resolve(None, profiles=[Profile(rule=rules, performance=[PerformanceTable(set=CONSTANTS)])])


def advice(steps, kind="fallback"):
    subject = network(steps)
    return fix_graph(subject, chip(kind), SearchOptions(keep=[node.name for node in subject.nodes]))[1].advice


def test_a_cheap_fallback_before_heavy_layers_draws_no_cut():
    assert advice(EARLY) == []


def test_a_light_tail_of_many_partitions_is_cut_off():
    (line,) = advice(LATE)
    assert "cuts the new model at a:" in line
    assert "when cut" in line


def test_the_cut_comes_after_a_fallback_that_is_cheaper_than_the_layers_behind_it():
    line, options = advice(BOTH)
    assert ("saves time" in line, shlex.split(options)) == (True, ["--at=c"])
    result = head_and_tail(network(BOTH), chip(), ["c"]).result
    assert result.head.ms + result.tail.ms < result.uncut_ms


def test_a_cut_that_avoids_a_fault_pays_though_it_is_slower():
    assert "avoids no-sin" in advice(EARLY, "wrong-result")[0]


@pytest.mark.parametrize(("steps", "is_advised"), [("a = Conv(x, w) y = Sin(a)", True), (EARLY, False)])
def test_a_cut_saves_the_accuracy_of_an_output(steps, is_advised):
    assert any("saves an output's accuracy (no-sin)" in line for line in advice(steps, "accuracy")) == is_advised


def test_split_says_when_its_cut_costs_time():
    result = head_and_tail(network(EARLY), chip()).result
    assert result.head.ms < result.uncut_ms < result.tail.ms
    assert "This cut costs time." in result.to_text()
    assert head_and_tail(network(EARLY), at=["a"]).result.tail.ms is None  # no chip is named


def test_a_last_fallback_that_runs_on_the_cpu_either_way_draws_no_cut():
    assert advice("a = Conv(x, w) y = Sin(a)") == []
