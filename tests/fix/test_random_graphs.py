"""fix never changes a result, never makes a placement worse, always stops, and a second run makes nothing worse."""

import os

import numpy as np
import onnx
import pytest

from npufit.api.fixing import fix_graph
from npufit.graph import load, to_proto
from npufit.numerics.reference import run
from npufit.numerics.samples import random_inputs
from npufit.prediction.check import check
from npufit.rules.target import resolve
from npufit.search.options import SearchOptions
from tests.fix.random_graphs import random_graph
from tests.rewrites.harness import quantized

GRAPHS = int(os.environ.get("NPUFIT_GRAPHS", 12))  # for each target
SEEDS_A_TARGET = 100_000
TARGETS = [
    *(("tda4vm", "8.0"), ("tda4vm", "9.2"), ("tda4vl", "10.0"), ("tda4vh", "10.1"), ("am62a", "9.1"), ("am67a", None)),
    *(("stm32n6", "2.2"), ("stm32n6", None), ("stm32mp25", None), ("stm32mp23", None), ("sm8650", None)),
]


def harm(result):
    """Faults, partitions, and operators on the CPU. Ahead of a quantiser, those that will still be there after it."""
    nodes = [node for node in result.nodes if not node.wrapper]
    faults = sum(any(one.fails and one.kind != "fallback" for one in node.findings) for node in nodes)
    faults += sum(one.fails and one.kind != "fallback" for one in result.findings)
    is_ahead = result.precision == "int8" and "n6-float-model" in [one.rule for one in result.findings]
    on_cpu = sum((node.placement_once_cured if is_ahead else node.placement) == "cpu" for node in nodes)
    return faults, max(1, result.partitions), on_cpu, is_ahead


def assert_same_outputs(original, fixed):
    """On other data than `fix` has compared them on."""
    feeds = random_inputs(original, seed=99)
    actual = run(fixed, feeds)
    for output, expected in run(original, feeds).items():
        last = original.producers[output]
        step = float(original.value(last.inputs[1])) if last.op == "DequantizeLinear" else 0
        tolerance = 3.01 * step or 2e-4 * (1 + np.abs(expected).max())
        np.testing.assert_allclose(actual[output], expected, rtol=0, atol=tolerance, strict=True)


def subject(seed, name, sdk):
    original = random_graph(seed, with_rare_layers=seed % 4 == 2)
    needs_integers = name == "stm32n6"
    target = resolve(name, sdk, precision="int8" if needs_integers and seed % 2 else None)
    if seed % 3 == 0 or (needs_integers and seed % 3 == 1):
        original = quantized(original)
    return load(to_proto(original)), target


def exercise(seed, name, sdk):
    original, target = subject(seed, name, sdk)
    fixed, result = fix_graph(original, target)
    assert not [why for left in result.left for why in left.reasons.values() if "a bug in npufit" in why]

    proto = to_proto(fixed)
    onnx.checker.check_model(proto, full_check=True)
    saved = load(proto)
    assert (saved.inputs, saved.outputs) == (original.inputs, original.outputs)
    before, after = harm(result.before), harm(result.after)
    if result.equivalence.status == "amplified":
        assert after[0] < before[0], "only the cure of a fault is worth a difference that shows in the outputs"
    else:
        assert_same_outputs(original, saved)
    assert after == harm(check(saved, target))
    comparable = 1 if before[3] else 3  # the partitions that a quantiser will leave are not reported
    assert after[:comparable] <= before[:comparable]
    again, second = fix_graph(saved, target)
    assert harm(second.after)[:comparable] <= after[:comparable]
    if second.rewrites and second.equivalence.status != "amplified":
        assert_same_outputs(saved, again)
    return after[:3]


ONCE_WRONG = {
    "an opset lowered at the cost of placement": 100,
    "the nodes that a clean-up made of one, dropped together": 267,
    "harmless cures blamed for the step that a fault's cure moves": 100_497,
    "a second run that allowed itself another step": 700_162,
    "a cure dropped before the one that makes it fit": 500_450,
    "cures dropped in bulk": 100_966,
    "an operator given up on because others like it had failed": 398,
    "a partition of loose Q and DQ nodes": 1_000_695,
}


@pytest.mark.parametrize("seed", ONCE_WRONG.values(), ids=ONCE_WRONG)
def test_hard_graphs(seed):
    exercise(seed, *TARGETS[seed // SEEDS_A_TARGET])


@pytest.mark.parametrize(("seed", "on_cpu"), [(100_497, 0), (100_966, 1)])
def test_cures_that_do_no_harm_are_kept(seed, on_cpu):
    assert exercise(seed, *TARGETS[seed // SEEDS_A_TARGET]) == (0, 1, on_cpu)


def test_each_of_two_runs_moves_at_most_a_step_and_says_that_they_add_up():
    original, target = subject(700_162, *TARGETS[7])
    once, first = fix_graph(original, target, SearchOptions(whole=True))
    assert once.source.header.metadata_props == original.source.header.metadata_props
    twice, second = fix_graph(load(to_proto(once)), target, SearchOptions(whole=True))
    assert second.rewrites and "come on top" in first.equivalence.detail and "come on top" in second.equivalence.detail
    feeds = random_inputs(original)
    actual = run(twice, feeds)
    for output, expected in run(original, feeds).items():
        step = float(original.value(original.producers[output].inputs[1]))
        np.testing.assert_allclose(actual[output], expected, rtol=0, atol=2.01 * step)


@pytest.mark.parametrize(("name", "sdk"), TARGETS)
def test_random_graphs(name, sdk):
    first = TARGETS.index((name, sdk)) * SEEDS_A_TARGET
    for seed in range(first, first + GRAPHS):
        try:
            exercise(seed, name, sdk)
        except Exception as error:
            error.add_note(f"exercise({seed}, {name!r}, {sdk!r})")
            raise
