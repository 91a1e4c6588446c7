"""Time decides between sound models. The made-up chip has constants of its own, so no fitted value matters."""

import json
from dataclasses import replace

import onnx
import pytest

import npufit
from npufit.api.fixing import fix_graph, search_graph
from npufit.estimation import Costs
from npufit.rewrites import registry
from npufit.rewrites.registry import Grade
from npufit.rules.schema import PerformanceTable, Profile, Rule
from npufit.rules.target import resolve
from npufit.search.objective import Score, best_of
from npufit.search.options import SearchOptions
from tests.rewrites.harness import op_types
from tests.support import graph, model, run_cli

MS = 10**6
FREE = {"move_ns": 0, "arithmetic_ns": 0, "function_ns": 0, "gmacs": 1e9}
WHOLE = SearchOptions(whole=True)


def rule(*ops, **stated):
    return Rule(id="-".join(ops) or "all", evidence="measured", source="test", ops=[*ops], **stated)


def refused(*ops, **stated):
    return rule(*ops, placement="cpu", kind="fallback", message="no", **stated)


def chip(*rules, cpu_ms=1, partition_ms=0, **constants):
    """Any operator takes 1 ms on the NPU and 10 ms on the GPU, and boundaries are free."""
    times = {"npu": 1, "gpu": 10, "cpu": cpu_ms}
    constants |= {engine: FREE | {"launch_us": 1000 * ms} for engine, ms in times.items()}
    constants |= {"partition_us": 1000 * partition_ms, "boundary_ns": 0}
    return resolve(
        None, profiles=[Profile(rule=[rule(placement="npu"), *rules], performance=[PerformanceTable(set=constants)])]
    )


def negated_in(steps):
    def identity(op, g):
        result = g.mul(op.inputs[0], -1)
        for _ in range(steps - 1):
            result = g.mul(result, 1)
        return result

    return identity


def chain(*ops):
    body = " ".join(f"t{at + 1} = {op}(t{at})" for at, op in enumerate(ops))
    return graph(f"(float[8] t0) => (t{len(ops)}) {{ {body} }}")


def test_soundness_comes_first_then_a_clear_gain_in_time_then_being_whole():
    def best(*scores, whole=False):
        return scores.index(best_of(scores, lambda one: one, Costs(chip()), whole=whole))

    assert best(Score(faults=1), Score(measured_losses=1), Score(too_large=1), Score(off_npu=9, ns=900 * MS)) == 3
    assert best(Score(faults=1), Score(measured_losses=1), Score(too_large=1)) == 2
    split = Score(partitions=2, off_npu=1, ns=100 * MS)
    assert best(split, Score(partitions=1, ns=102 * MS)) == 1
    assert best(split, Score(partitions=1, ns=104 * MS)) == 0
    assert best(split, Score(partitions=1, ns=900 * MS), whole=True) == 1


def test_a_slower_cure_is_declined_with_both_times_unless_whole_or_a_fault_demands_it(only):
    only({("long", "Neg"): negated_in(5)})
    original, target = chain("Relu", "Neg", "Relu"), chip(refused("Neg"), partition_ms=2)
    result = fix_graph(original, target)[1]
    (left,) = result.left
    assert (result.ok, left.because, left.cure_ms, left.fallback_ms) == (False, "slower", 5, 3)
    assert "5.00 ms, against 3.00 ms" in left.reasons["long"]
    assert fix_graph(original, target, WHOLE)[1].ok
    assert fix_graph(original, chip(rule("Neg", kind="crash", message="no")))[1].ok


@pytest.mark.parametrize(("partition_ms", "cured"), [(5, 2), (3, 0)])
def test_cures_that_remove_a_partition_only_together_are_priced_together(only, partition_ms, cured):
    only({("long", "Neg"): negated_in(3)})
    text = "(float[8] x) => (y) { r = Relu(x) s = Abs(r) a = Neg(r) b = Neg(s) y = Add(a, b) }"
    for original in (chain("Relu", "Neg", "Neg", "Relu"), graph(text)):
        result = fix_graph(original, chip(refused("Neg"), partition_ms=partition_ms))[1]
        assert len(result.rewrites) == cured and result.after.estimate.ms <= result.before.estimate.ms


def test_a_cure_that_pays_is_taken_beside_one_that_does_not_and_a_second_run_finds_nothing(only):
    only({("long", "Neg"): negated_in(3)})
    original, target = chain("Relu", "Neg", "Relu", "Neg"), chip(refused("Neg"), partition_ms=5)
    fixed, result = fix_graph(original, target)
    assert [one.node for one in result.rewrites] == ["t2"] and [one.node for one in result.left] == ["t4"]
    assert not fix_graph(fixed, target)[1].rewrites


@pytest.mark.parametrize(("cpu_ms", "partitions"), [(9, 2), (3, 1)])
def test_a_partition_is_added_only_for_a_clear_gain(only, cpu_ms, partitions):
    only({("short", "Neg"): negated_in(1)})
    target = chip(refused("Neg", "Erf"), cpu_ms=cpu_ms, partition_ms=5)
    assert fix_graph(chain("Relu", "Erf", "Neg", "Erf"), target)[1].after.partitions == partitions


def test_a_cure_that_would_not_fit_in_memory_is_declined_even_with_whole(only):
    only({("wide", "Neg"): lambda op, g: g.slice(g.mul(g.concat([op.inputs[0]] * 8, 0), -1), 0, 0, 1024)})
    original = graph("(float[1024] x) => (y) { r = Relu(x) n = Neg(r) y = Relu(n) }")
    small, large = (chip(refused("Neg"), memory={"external_kib": kib}) for kib in (16, 1024))
    assert "more memory" in fix_graph(original, small, WHOLE)[1].left[0].reasons[""]
    assert fix_graph(original, large, WHOLE)[1].ok


@pytest.mark.parametrize(
    ("hints", "others", "is_taken"), [(["short"], 3, True), ([], 3, False), (["short"], 400, False)]
)
def test_a_sound_operator_is_rewritten_for_a_clear_gain_that_a_rule_names(only, hints, others, is_taken):
    only({("short", "Neg"): negated_in(1)})
    target = chip(rule("Neg", placement="gpu", rewrites=hints))
    assert bool(fix_graph(chain("Neg", *["Relu"] * others), target)[1].rewrites) == is_taken


def test_a_hint_outranks_a_small_gain_in_time_but_neither_a_large_one_nor_accuracy(only):
    def moved_in(steps):
        return lambda op, g: g.concat(
            [g.slice(op.inputs[0], 0, at, at + 8 // steps) for at in range(0, 8, 8 // steps)], 0
        )

    def chosen(others, grade):
        only({("hinted", "Transpose"): moved_in(4), ("plain", "Transpose"): moved_in(2)})
        known = registry._REWRITES
        known |= {"hinted": replace(known["hinted"], grade=grade), "plain": replace(known["plain"], grade=Grade.EXACT)}
        target = chip(refused("Transpose", rewrites=["hinted"]), cpu_ms=20)
        return fix_graph(chain("Transpose", *["Relu"] * others), target)[1].rewrites[0].rewrite

    assert [chosen(200, Grade.EXACT), chosen(1, Grade.EXACT), chosen(200, Grade.ROUNDING)] == [
        "hinted",
        "plain",
        "plain",
    ]


def test_ahead_of_quantising_only_the_defects_of_quantised_models_are_cured():
    ahead = SearchOptions(is_measured_later=True)
    product = graph("(float[1,16,12] a, float[1,12,8] b) => (y) { y = MatMul(a, b) }")
    target = resolve("stm32mp25", "2.2", precision="int8")
    assert "MatMul" not in op_types(search_graph(product, target, SearchOptions()).graph)
    assert op_types(kept := search_graph(product, target, ahead).graph) == {"MatMul": 1} and not kept.source.planned
    crashes = chip(rule("Neg", when={"quantized": True, "in0.code_type": "int8"}, kind="crash", message="no"))
    assert "Neg" in op_types(search_graph(chain("Neg"), crashes, SearchOptions()).graph)
    assert "Neg" not in op_types(search_graph(chain("Neg"), crashes, ahead).graph)


def test_a_clamp_that_quantising_removes_is_not_cured_ahead_of_it():
    original = graph("(float[8] x) => (y) { s = Abs(x) y = Clip(s, low, high) }", low=0.0, high=6.0)
    crashes = chip(rule("Clip", kind="crash", message="no"))
    assert "Clip" not in op_types(search_graph(original, crashes, SearchOptions()).graph)
    assert "Clip" in op_types(search_graph(original, crashes, SearchOptions(is_measured_later=True)).graph)


def test_nothing_is_rewritten_beyond_the_last_partition():
    original = chain(*["Relu", "Sign"] * 17, "Relu", "Neg", "Relu")
    result = fix_graph(original, resolve("tda4vh", "9.2"), SearchOptions(keep=[f"t{2 * at}" for at in range(1, 18)]))[1]
    assert not result.rewrites and "used up" in next(one for one in result.left if one.op == "Neg").reasons[""]


def test_both_reports_give_time_memory_file_size_and_noise(tmp_path):
    source, out = tmp_path / "m.onnx", tmp_path / "out.onnx"
    onnx.save(model("(float[1,64] x) => (float[1,64] y) { a = MatMul(x, w) y = Neg(a) }", w=(64, 64)), source)
    document = json.loads(run_cli("fix", source, "-t", "tda4vh@9.2", "--whole", "--json", "-o", out).stdout)
    assert [document[f"file_bytes_{when}"] for when in ("before", "after")] == [
        one.stat().st_size for one in (source, out)
    ]
    result = npufit.quantize(source, "stm32n6", random_inputs=True)
    assert result.file_bytes_after == result.model.ByteSize() < result.file_bytes_before
    before, after = (line for line in result.to_text().splitlines() if line.startswith(("before", "after")))
    assert "16.0 KiB" in before and " ms " in before and "4.0 KiB" in after and "dB SNR" in after
