"""How fix chooses, what the user can steer, and what it says."""

import json
from dataclasses import replace

import numpy as np
import onnx
import pytest

from npufit.api.fixing import fix_graph
from npufit.errors import InputError
from npufit.examples import build, examples
from npufit.graph import load, to_proto
from npufit.prediction.check import check
from npufit.rewrites import registry
from npufit.rules.schema import Profile, Rule
from npufit.rules.target import resolve
from npufit.search.objective import Score
from npufit.search.options import SearchOptions
from tests.rewrites.harness import assert_same_results, op_types
from tests.support import graph, model, run_cli


def example(name):
    one = examples()[name]
    return load(build(one)), resolve(one.target, one.sdk)


def refusing(*ops, kind="fallback"):
    """A made-up chip that takes every operator but these."""
    accepted = Rule(id="all", evidence="measured", source="test", placement="npu")
    placement = "cpu" if kind == "fallback" else None
    refused = Rule(
        id="no", evidence="measured", source="test", ops=[*ops], placement=placement, kind=kind, message="no"
    )
    return resolve(None, profiles=[Profile(rule=[accepted, refused])])


def minus(op, g):
    return g.mul(op.inputs[0], -1)


def test_a_rewrite_that_fails_its_check_is_dropped(only):
    original = graph("(float[8] x) => (y) { [culprit] y = Neg(x) }")
    only({("wrong", "Neg"): lambda op, g: g.op("Abs", op.inputs[0])})
    fixed, result = fix_graph(original, refusing("Neg"))
    assert op_types(fixed) == {"Neg": 1}
    assert "failed its check" in result.left[0].reasons["wrong"]
    only({("wrong", "Neg"): lambda op, g: g.op("Abs", op.inputs[0]), ("zright", "Neg"): minus})
    assert [one.rewrite for one in fix_graph(original, refusing("Neg"))[1].rewrites] == ["zright"]


def test_rewrites_chain_and_a_bad_link_is_avoided(only):
    only(
        {
            ("via-neg", "Sub"): lambda op, g: g.add(op.inputs[0], g.op("Neg", op.inputs[1])),
            ("cheap-but-wrong", "Neg"): lambda op, g: op.inputs[0],
            ("via-mul", "Neg"): minus,
        }
    )
    original = graph("(float[8] a, float[8] b) => (y) { [culprit] y = Sub(a, b) }")
    fixed, result = fix_graph(original, refusing("Sub", "Neg"))
    assert [one.chain for one in result.rewrites] == [["via-neg", "via-mul"]]
    assert all(node.origin == "culprit" and node.name.startswith("culprit_") for node in fixed.nodes)


def test_rewrites_that_undo_each_other_stop(only):
    only(
        {
            ("a", "Neg"): lambda op, g: g.op("Sub", 0, op.inputs[0]),
            ("b", "Sub"): lambda op, g: g.op("Neg", op.inputs[1]),
        }
    )
    assert not fix_graph(graph("(float[8] x) => (y) { y = Neg(x) }"), refusing("Sub", "Neg"))[1].rewrites


def test_a_cure_that_adds_a_partition_is_left(only):
    only({("via-mul", "Neg"): minus})
    original = graph("(float[64] x) => (y) { a = MatMul(x, w) b = Erf(a) [culprit] c = Neg(b) y = Erf(c) }", w=(64, 64))
    result = fix_graph(original, refusing("Neg", "Erf"))[1]
    assert (result.rewrites, result.after.partitions) == ([], 1)
    assert "add a partition" in next(one for one in result.left if one.node == "culprit").reasons[""]


def test_a_cheap_last_node_is_not_traded_for_a_huge_graph(only):
    def one_by_one(op, g):
        return g.concat([g.mul(g.slice(op.inputs[0], 0, at, at + 1), -1) for at in range(64)], 0)

    only({("huge", "Neg"): one_by_one})
    original = graph("(float[64] x) => (y) { a = MatMul(x, w) y = Neg(a) }", w=(64, 64))
    (left,) = fix_graph(original, refusing("Neg"))[1].left
    assert left.because == "slower" and left.cure_ms > left.fallback_ms and "--whole" in left.reasons["huge"]
    assert fix_graph(original, refusing("Neg"), SearchOptions(whole=True))[1].ok
    assert fix_graph(original, refusing("Neg", kind="wrong-result"))[1].ok


def test_the_user_can_choose_a_form_that_spares_the_arithmetic_units():
    original, target = example("n6_sub")
    assert op_types(fix_graph(original, target)[0]) == {"Mul": 1, "Add": 1}
    fixed, result = fix_graph(original, target, SearchOptions(use=["affine-to-depthwise"]))
    assert result.ok and op_types(fixed) == {"Conv": 1}
    assert_same_results(original, fixed)


def test_a_rewrite_can_be_forced_forbidden_or_kept_away():
    original, target = example("tda4vh_gate")
    forced = fix_graph(original, resolve("tda4vh", "10.1"), SearchOptions(use=["broadcast-by-concat@culprit"]))[1]
    assert [one.rewrite for one in forced.rewrites] == ["broadcast-by-concat"]
    others = fix_graph(original, target, SearchOptions(forbid=["broadcast-by-resize"]))[1]
    assert others.ok and all("broadcast-by-resize" not in one.chain for one in others.rewrites)
    kept = fix_graph(original, target, SearchOptions(keep=["culprit"]))[1]
    assert not kept.rewrites and kept.left[0].reasons == {"": "--keep holds it"}
    capped = fix_graph(original, target, SearchOptions(max_added_compute=0))[1]
    assert not capped.ok and "--max-added-compute" in capped.left[0].reasons["broadcast-by-resize"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (SearchOptions(use=["neg-to-mull"]), "Did you mean 'neg-to-mul'"),
        (SearchOptions(keep=["culprt"]), "Did you mean 'culprit'"),
        (SearchOptions(use=["neg-to-mul@stem"]), "not for Conv"),
        (SearchOptions(use=["neg-to-mul"], forbid=["neg-to-mul"]), "both"),
    ],
)
def test_mistaken_options_are_named(options, cause):
    with pytest.raises(InputError, match=cause):
        fix_graph(*example("tda4vh_gate"), options)


def test_a_healthy_model_is_left_alone():
    original = example("tda4vh_gate")[0]
    fixed, result = fix_graph(original, resolve("tda4vh", "10.1"))
    assert (fixed.nodes, result.rewrites, result.cleanups) == (original.nodes, [], [])


def test_a_random_model_rests_on_the_local_checks():
    original = graph("(float[8] x) => (y) { r = RandomNormalLike(x) y = Neg(r) }")
    result = fix_graph(original, refusing("Neg"))[1]
    assert result.rewrites and result.equivalence.status == "local-only" and "random" in result.equivalence.detail


def test_nodes_are_reordered_where_the_vendor_partitions_by_file_order():
    text = """(float[1,4,8,8] x, float[1,4,8,8] z) => (y, p, q) {
        a = Relu(x) p = Sign(a) b = Relu(z) q = Sign(b) y = Add(x, b) }"""
    result = fix_graph(graph(text, 11), resolve("tda4vh", "9.2"), SearchOptions(keep=["p", "q"]))[1]
    assert result.before.partitions > 1 and result.after.partitions == 1


def test_a_large_softmax_is_left_with_the_ways_out(tmp_path):
    text = "(float[1,1,128,1200] x) => (float[1,1,128,1200] y) { s = Relu(x) [culprit] y = Softmax<axis=3>(s) }"
    onnx.save(onnx.shape_inference.infer_shapes(model(text)), tmp_path / "m.onnx")
    result = run_cli("fix", tmp_path / "m.onnx", "-t", "tda4vm", "--sdk", "9.2", "-o", tmp_path / "out.onnx")
    assert result.exit_code == 1 and (tmp_path / "out.onnx").exists()
    for way_out in ("TIDL-4631", "deny_list", "npufit split"):
        assert way_out in result.stdout


def test_the_json_holds_two_checks_and_the_rewrites(tmp_path):
    run_cli("example", "n6_neg", "-o", tmp_path / "m.onnx")
    np.savez(tmp_path / "x.npz", x=np.zeros((1, 1, 1, 32), np.float32))
    arguments = ("-t", "STM32N6", "--inputs", tmp_path / "x.npz", "--json", "-o", tmp_path / "out.onnx")
    document = json.loads(run_cli("fix", tmp_path / "m.onnx", *arguments).stdout)
    assert (document["before"]["right"], document["after"]["right"]) == (False, True)
    assert [(one["rewrite"], one["node"], one["grade"]) for one in document["rewrites"]] == [
        ("neg-to-mul", "culprit", "bit-exact")
    ]
    assert "your sample data" in document["equivalence"]["detail"]


def test_a_fourier_transform_written_as_a_conv_is_cured_cheaply():
    text = "(float[1,1,1280] x) => (y) { y = Conv<kernel_shape=[512], strides=[160]>(x, w) }"
    result = fix_graph(graph(text, 13, w=(64, 1, 512)), resolve("tda4vh", "10.1"))[1]
    assert result.after.whole and result.operations_after < 4 * result.operations_before


def test_a_rewrite_that_would_make_a_huge_constant_is_declined(only):
    only({("huge", "Neg"): lambda op, g: g.mul(op.inputs[0], np.broadcast_to(np.float32(-1), (2**30, 8)))})
    result = fix_graph(graph("(float[8] x) => (y) { y = Neg(x) }"), refusing("Neg"))[1]
    assert "a tensor of more than" in result.left[0].reasons["huge"]


def test_clean_ups_that_would_only_add_partitions_are_left_out():
    """ONNX infers no shape behind an old GreaterOrEqual, so the HTP takes nothing there until the shapes are stored."""
    text = """(float[64,64] x) => (y) {
        a = MatMul(x, w) b = GreaterOrEqual(a, x) c = Cast<to=1>(b) d = Relu(c) e = Shrink(d) f = Relu(e) y = Shrink(f)
    }"""
    original, target = load(model(text, 13, w=(64, 64))), resolve("sm8650")
    fixed, result = fix_graph(original, target, SearchOptions(keep=["e", "y"]))
    assert result.after.partitions == result.before.partitions == check(load(to_proto(fixed)), target).partitions
    assert "does harm" in result.cleanups[-1]


def test_a_model_that_stays_on_the_cpu_gets_no_more_operators_there():
    original = graph("(float[1,8] x) => (y) { [culprit] y = Sub(one, x) }", one=1.0)
    result = fix_graph(original, resolve("stm32n6"))[1]
    assert not result.rewrites and "--precision int8" in result.left[0].reasons[""]
    assert fix_graph(original, resolve("stm32n6", precision="int8"))[1].rewrites


def test_a_form_that_would_overflow_float16_is_declined_there():
    original = graph("(float[8] x) => (y) { s = Sigmoid(x) b = Add(s, e) [culprit] y = Div(x, b) }", e=1e-5)
    target = refusing("Div", "Reciprocal", "Pow", "Log", "ReduceLogSum")
    assert fix_graph(original, target)[1].rewrites[0].rewrite == "divide-by-asinh"
    in_float16 = fix_graph(original, replace(target, precision="float16"))[1]
    assert "in float16 on the NPU its result is out of range" in in_float16.left[0].reasons["divide-by-asinh"]


def test_only_the_cure_of_a_fault_may_have_side_effects():
    assert Score(faults=-1, off_npu=1).is_gain and not Score(ns=-1).is_gain
    assert not Score(off_npu=-1, suspected_faults=1).is_gain and not Score(measured_losses=-1, off_npu=1).is_gain


def test_a_chain_that_fails_in_the_whole_model_gives_way_to_the_next(only):
    """The Sign that shows the lost digits is too far away for the chain's own check."""
    only(
        {
            ("cheap", "Neg"): lambda op, g: g.op("Sub", 1, g.op("Add", op.inputs[0], 1)),
            ("dear", "Neg"): lambda op, g: g.op("Mul", g.op("Mul", minus(op, g), 2), 0.5),
        }
    )
    moves = " ".join(f"t{at + 1} = Transpose(t{at})" for at in range(8))
    original = graph(f"(float[8,8] x) => (y) {{ t0 = Neg(x) {moves} y = Sign(t8) }}")
    for size, wanted in ((1, "cheap"), (1e-9, "dear")):
        result = fix_graph(original, refusing("Neg"), None, [{"x": np.full((8, 8), size, np.float32)}])[1]
        assert [one.rewrite for one in result.rewrites] == [wanted]


def test_hopeless_operators_do_not_use_up_the_search_for_a_later_one(only):
    def only_the_shortest(op, g):
        registry.require(op.output.size == 2, "it is too long")
        return minus(op, g)

    def via_neg(op, g):
        return g.add(op.inputs[0], g.op("Neg", op.inputs[1]))

    only({("via-neg", "Sub"): via_neg, ("short", "Neg"): only_the_shortest})
    sizes = range(20, 1, -1)
    inputs, outputs = ", ".join(f"float[{n}] x{n}" for n in sizes), ", ".join(f"y{n}" for n in sizes)
    body = " ".join(f"r{n} = Relu(x{n}) y{n} = Sub(x{n}, r{n})" for n in sizes)
    result = fix_graph(graph(f"({inputs}) => ({outputs}) {{ {body} }}"), refusing("Sub", "Neg"))[1]
    assert [(one.node, one.chain) for one in result.rewrites] == [("y2", ["via-neg", "short"])]


def test_reasons_come_with_the_most_useful_first(only):
    def guarded(op, g):
        registry.require(False, "it does not match")

    only({("a", "Neg"): guarded, ("b", "Neg"): lambda op, g: g.op("Abs", op.inputs[0]), ("c", "Neg"): minus})
    result = fix_graph(graph("(float[8] x) => (y) { y = Neg(x) }"), refusing("Neg"), SearchOptions(forbid=["c"]))[1]
    assert list(result.left[0].reasons) == ["c", "b", "a"]


@pytest.mark.parametrize(
    "norm",
    [
        "n = LayerNormalization(a, gain)",
        "m = ReduceMean(a, last) c = Sub(a, m) s = Pow(c, two) v = ReduceMean(s, last) p = Add(v, e) d = Sqrt(p) "
        "n = Div(c, d)",
    ],
)
def test_the_opset_is_lowered_to_one_at_which_a_rule_fuses_the_pattern(norm):
    text = f"(float[1,50,64] x) => (y) {{ a = MatMul(x, w) {norm} y = MatMul(n, w) }}"
    original = graph(text, 18, w=(64, 64), gain=(64,), last=[-1], two=2.0, e=1e-5)
    fixed, result = fix_graph(original, resolve("tda4vh", "9.2"))
    assert (result.before.whole, result.after.whole, fixed.opset) == (False, True, 17)


def test_the_opset_stays_where_no_pattern_would_gain():
    fixed, result = fix_graph(graph("(float[1,4,8,8] x) => (y) { y = Neg(x) }", 18), resolve("tda4vh", "9.2"))
    assert result.rewrites and fixed.opset == 18


def test_a_model_with_the_search_state_of_an_older_release_is_fixed(tmp_path):
    proto = build(examples()["n6_neg"])
    onnx.helper.set_model_props(proto, {"npufit": "1", "npufit.left_for_noise.1": '["culprit"]'})
    onnx.save(proto, tmp_path / "m.onnx")
    assert run_cli("fix", tmp_path / "m.onnx", "-t", "stm32n6", "-o", tmp_path / "out.onnx").exit_code == 0
    assert "Neg" not in op_types(load(tmp_path / "out.onnx"))


def test_a_forced_rewrite_that_declines_is_not_replaced_by_another(only):
    """The cure of its neighbour makes the search come back to the node."""

    def declines(op, g):
        registry.require(False, "it does not match")

    only({("asked-for", "Neg"): declines, ("other", "Neg"): minus})
    original = graph("(float[8] x) => (y) { [culprit] a = Neg(x) y = Neg(a) }")
    with pytest.raises(InputError, match="asked-for cannot be used on 'culprit': it does not match"):
        fix_graph(original, refusing("Neg"), SearchOptions(use=["asked-for@culprit"]))


def test_what_a_cure_made_is_cured_together_with_its_neighbour(only):
    """The link cannot take in the Abs, which its chain did not make."""

    def three_in_one(op, g):
        registry.require(op.only_consumer and op.only_consumer.type == "Neg", "no Neg reads it")
        g.absorb(op.only_consumer, op.only_consumer.only_consumer)
        return g.op("Sub", 0, op.inputs[0])

    def into_abs(op, g):
        registry.require(op.only_consumer and op.only_consumer.type == "Abs", "no Abs reads it")
        g.absorb(op.only_consumer)
        return g.op("Abs", op.inputs[1])

    only({("three-in-one", "Neg"): three_in_one, ("into-abs", "Sub"): into_abs})
    original = graph("(float[8] x) => (y) { a = Neg(x) b = Neg(a) c = Neg(b) y = Abs(c) }")
    result = fix_graph(original, refusing("Sub", "Neg"))[1]
    assert not result.left and [one.chain for one in result.rewrites] == [["three-in-one"], ["into-abs"]]
