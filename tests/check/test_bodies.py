"""The bodies of If, Loop and Scan, by the rules and on Qualcomm's emulator."""

import json

import numpy as np
import onnx
import pytest

from npufit.api.fixing import fix_graph
from npufit.graph import load
from npufit.graph.bodies import inline_branches
from npufit.numerics.reference import run
from npufit.numerics.samples import random_inputs
from npufit.prediction.check import check
from npufit.prediction.judge import Judge
from npufit.rules.schema import Profile, Rule
from npufit.rules.target import resolve
from npufit.toolchain.selection import open_toolchain
from tests.support import model, run_cli
from tests.targets.test_qnn import needs_qnn

QNN = resolve("sm8650")
OVERHANG, LAYOUT = "qnn-defect-average-pool-overhang", "qnn-defect-layout-in-branch"
BAD = "[pool] @ = AveragePool<kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1>(x)"
GOOD = "@ = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x)"
NEG, RELU = "@ = Neg(x)", "@ = Relu(x)"
ONE = np.float32(1)


def branch(then, otherwise, condition="c", result="y", name="gate"):
    """@ stands for the result of each branch."""
    a, b = (f"{name}_{side}" for side in "ab")
    bodies = f"then_branch = t () => ({a}) {{ {then.replace('@', a)} }}"
    bodies += f", else_branch = e () => ({b}) {{ {otherwise.replace('@', b)} }}"
    return f"[{name}] {result} = If({condition}) <{bodies}>"


def loop(body, carried="x", name="gate"):
    """@ stands for what the body hands on, and s for what it is handed."""
    step = f"go = Identity(on) {body.replace('@', 'next')}"
    return f"[{name}] y = Loop(n, , {carried}) <body = b (int64 i, bool on, s) => (bool go, next) {{ {step} }}>"


def built(body, inputs="", **weights):
    """A condition c is a model input unless it is given as a weight."""
    flag = ", bool c" if "(c)" in body and "c" not in weights and " c = " not in body else ""
    proto = model(f"(float[1,8,16,16] x{flag}{inputs}) => (y) {{ {body} }}", 17, **weights)
    return load(onnx.shape_inference.infer_shapes(proto))


def gate(subject, target=QNN):
    return next(node for node in check(subject, target).nodes if node.name == "gate")


def drawn(node):
    return [(one.rule, one.inner) for one in node.findings if one.kind == "wrong-result"]


def profile(op, **keys):
    rule = Rule(id="mine", ops=[op], kind="wrong-result", message="Wrong.", evidence="measured", source="x", **keys)
    return resolve(None, profiles=[Profile(rule=[rule])])


@pytest.mark.parametrize(
    ("subject", "path"),
    [
        (built(branch(BAD, GOOD), c=True), "then_branch/pool"),
        (built(branch(GOOD, BAD), c=False), "else_branch/pool"),
        (built("s = Shape(x) n = Gather(s, k) c = Greater(n, k) " + branch(BAD, GOOD), k=1), "then_branch/pool"),
        (built(branch(branch(BAD, GOOD, result="@", name="in"), GOOD), c=True), "then_branch/in/then_branch/pool"),
    ],
)
def test_a_defect_in_the_branch_that_is_taken_stands_on_the_if(subject, path):
    result = check(subject, QNN)
    assert [node.name for node in result.nodes] == [node.name for node in subject.nodes]
    assert drawn(gate(subject)) == [(OVERHANG, path)]
    assert (result.whole, result.right, result.ok) == (True, False, False)
    assert "pool (AveragePool)" in gate(subject).findings[0].message


def test_a_branch_that_never_runs_draws_nothing():
    result = check(built(branch(GOOD, "e = Erf(x) " + BAD), c=True), QNN)
    assert (result.whole, result.right, result.nodes[0].findings) == (True, True, [])


def test_a_default_that_the_caller_can_override_decides_nothing():
    proto = model(f"(float[1,8,16,16] x, bool c) => (y) {{ {branch(GOOD, BAD)} }}", 17, c=True)
    assert drawn(gate(load(proto), profile("AveragePool"))) == [("mine", "else_branch/pool")]


def test_an_inlined_branch_is_partitioned_with_its_surroundings():
    subject = built("r = Relu(x) " + branch("e = Erf(r) " + BAD.replace("(x)", "(e)"), GOOD), c=True)
    result = check(subject, QNN)
    assert [part.nodes for part in result.subgraphs] == [["r"], ["gate"]]
    assert [(one.kind, one.inner) for one in result.nodes[1].findings] == [
        ("fallback", "then_branch/e"),
        ("wrong-result", "then_branch/pool"),
    ]


def test_a_pattern_is_found_across_the_edge_of_an_inlined_branch():
    inner = "e = Erf(d) p = Add(e, one) @ = Mul(x, p)"
    body = f"d = Div(x, k) {branch(inner, NEG, result='m')} y = Mul(m, half)"
    result = check(built(body, c=True, k=3.0, one=1.0, half=0.5), QNN)
    assert all("gelu-constants" in node.findings[0].rule for node in result.nodes)


def test_both_branches_count_when_the_data_decides():
    node = gate(built(branch(GOOD, BAD)))
    assert node.placement == "npu"
    assert {*drawn(node)} == {
        (LAYOUT, "then_branch/gate_a"),
        (LAYOUT, "else_branch/pool"),
        (OVERHANG, "else_branch/pool"),
    }
    assert not any(one.rewrites for one in node.findings)


@pytest.mark.parametrize(
    "subject",
    [
        built(branch(BAD, "e = Erf(x) " + GOOD.replace("(x)", "(e)"))),
        built(loop(BAD.replace("@", "p") + " @ = Add(s, p)", "z"), ", float[1,8,8,8] z", n=2),
    ],
)
def test_a_body_on_the_cpu_meets_no_defect_of_the_npu(subject):
    node = gate(subject)
    assert (node.placement, {one.kind for one in node.findings}) == ("cpu", {"fallback"})
    assert OVERHANG in [one.rule for one in node.findings_on_npu]
    assert check(subject, QNN).right


@pytest.mark.parametrize("condition", [{}, {"c": True}])
def test_tidl_keeps_an_if_on_the_cpu_and_is_not_known_to_build_it(condition):
    resize = '@ = Resize<mode = "linear">(x, , scales)'
    subject = built(branch(resize, resize), scales=np.float32([1, 1, 0.5, 1]), **condition)
    node = gate(subject, resolve("tda4vm", "8.0"))
    assert {(one.kind, one.fails) for one in node.findings if one.kind != "fallback"} == {("crash", False)}
    assert node.placement == "cpu"
    assert "tidl-resize-asymmetric" in [one.rule for one in node.findings_on_npu]


def test_a_body_of_unknown_placement_shows_its_defects():
    product = "t = Transpose<perm = [0, 2, 1]>(b) @ = MatMul(a, t)"
    subject = built(branch(product, product), ", float[1,16,12] a, float[1,8,12] b", c=True)
    node = gate(subject, resolve("stm32mp25", "2.2"))
    assert (node.placement, drawn(node)) == ("unknown", [("mp2-float-matmul-zeros", "then_branch/gate_a")])


@pytest.mark.parametrize(("trips", "found"), [(2, [("mine", "body/next")]), (0, [])])
def test_a_loop_is_judged_unless_it_never_runs(trips, found):
    assert drawn(gate(built(loop("@ = Neg(s)"), n=trips), profile("Neg", when={"in0.width": 16}))) == found


def test_a_shape_that_changes_from_trip_to_trip_is_not_taken_for_fixed():
    subject = built(loop("g = Neg(s) @ = Concat<axis = 3>(g, g)"), n=2)
    result = check(subject, profile("Neg", when={"in0.width": 32}))
    assert (result.nodes[0].undecided, result.right) == (["mine"], None)


@pytest.mark.parametrize(("axis", "shape"), [(1, "1x16x16"), (-1, "1x8x16")])
def test_a_scan_hands_its_body_one_slice(axis, shape):
    scan = f"[gate] y = Scan<num_scan_inputs = 1, scan_input_axes = [{axis}], body = b (s) => (t) {{ t = Neg(s) }}>(x)"
    assert drawn(gate(built(scan), profile("Neg", when={"in0.shape": shape}))) == [("mine", "body/t")]


def test_rules_see_the_values_of_captured_constants_at_any_depth():
    subject = built("k = Add(one, one) " + loop(branch("@ = Mul(s, k)", NEG, result="@", name="in")), n=2, one=1.0)
    for value, found in ((2, [("mine", "body/in/then_branch/in_a")]), (3, [])):
        assert drawn(gate(subject, profile("Mul", when={"const.value": value}))) == found


def test_a_function_is_judged_in_a_branch_and_a_branch_in_a_function():
    header = '<ir_version: 9, opset_import: ["" : 17, "my" : 1]>'
    function = '<domain: "my", opset_import: ["" : 17, "my" : 1]>'
    text = f"""{header} g (float[1,8,16,16] x) => (y) <bool c = {{1}}> {{ y = my.choose(x, c) }}
        {function} choose (x, c) => (y) {{ {branch("@ = my.shrink(x)", GOOD)} }}
        {function} shrink (x) => (y) {{ {BAD.replace("@", "y")} }}"""
    (node,) = check(load(onnx.parser.parse_model(text)), QNN).nodes
    assert [one.rule for one in node.findings] == [OVERHANG]


def test_a_body_that_cannot_be_judged_is_no_pass(tmp_path):
    unfit = "w = Constant<value = float[3] {1, 2, 3}>() @ = Add(x, w)"
    text = f"(float[1,8,16,16] x, bool c) => (float[1,8,16,16] y) {{ {branch(unfit, NEG)} }}"
    onnx.save(model(text, 17), tmp_path / "model.onnx")
    result = check(load(tmp_path / "model.onnx"), QNN)
    assert (result.nodes[0].placement, result.whole, result.right) == ("unknown", None, None)
    ran = run_cli("check", tmp_path / "model.onnx", "-t", "sm8650", "--fail-on", "unknown")
    assert (ran.exit_code, "could not be judged" in ran.stdout) == (1, True)


@pytest.mark.parametrize("condition", [{}, {"c": True}])
def test_a_branch_out_of_order_is_no_pass(condition):
    result = check(built(branch("@ = Neg(t) t = Relu(x)", NEG), **condition), QNN)
    assert (result.nodes[0].undecided, result.right) == (["body-not-judged"], None)


def test_each_operator_of_nested_bodies_is_judged_once(monkeypatch):
    body, depth, judged = NEG, 8, []
    for level in range(depth):
        body = branch(body, RELU, result="@", name=f"if{level}")
    own = Judge.without_bodies
    monkeypatch.setattr(Judge, "without_bodies", lambda judge, op: judged.append(op) or own(judge, op))
    assert check(built(body.replace("@", "y")), QNN).right
    assert len(judged) == 2 * depth + 1


def test_inlining_keeps_the_names_of_other_bodies_apart():
    first = branch("t = Neg(x) @ = Relu(t)", NEG, result="z", name="first")
    subject = built(first + loop("t = Abs(s) @ = Add(t, z)", "z"), c=True, n=2)
    inlined, feeds = inline_branches(subject).graph, random_inputs(subject)
    assert "t" not in inlined.types
    np.testing.assert_array_equal(run(inlined, feeds)["y"], run(subject, feeds)["y"])


def test_fix_cures_a_constant_branch():
    _, result = fix_graph(built(branch(BAD, GOOD), c=True), QNN)
    assert (result.before.right, result.after.right, result.ok) == (False, True, True)


def test_fix_says_that_a_fault_in_a_live_if_remains(tmp_path):
    onnx.save(model(f"(float[1,8,16,16] x, bool c) => (y) {{ {branch(BAD, GOOD)} }}", 17), tmp_path / "model.onnx")
    ran = run_cli("fix", tmp_path / "model.onnx", "-t", "sm8650", "-o", tmp_path / "out.onnx", "--json")
    result = json.loads(ran.stdout)
    assert (ran.exit_code, result["after"]["right"], result["left"][0]["node"]) == (1, False, "gate")


def test_fix_does_not_move_an_if_to_where_it_goes_wrong():
    pool = GOOD.replace("(x)", "(e)")
    _, result = fix_graph(built("e = Softsign(x) " + branch(pool, pool)), QNN)
    assert (result.before.right, result.after.right) == (True, True)


GELU = "d = Div(x, k) e = Erf(d) p = Add(e, k1) m = Mul(x, p) @ = Mul(m, k2)"
INNER_GELU = "".join(f"{k} = Constant<value = float {{{v}}}>() " for k, v in (("k", 2**0.5), ("k1", 1), ("k2", 0.5)))
EMULATED = {
    "elementwise": (built(branch(NEG, RELU)), "npu", True),
    "nested": (built(branch(branch(NEG, RELU, result="@", name="in"), NEG)), "npu", True),
    "pool": (built(branch(GOOD, GOOD)), "npu", False),
    "constant": (built(branch(BAD, GOOD), c=True), "npu", False),
    "constant, healthy": (built(branch(GOOD, BAD), c=True), "npu", True),
    "by Size": (built("n = Size(x) c = Greater(n, k) " + branch(GOOD, GOOD), k=1), "npu", False),
    "GELU": (built(branch(INNER_GELU + GELU, NEG)), "cpu", True),
    "shared name": (built(branch("t = Relu(x) @ = Neg(t)", "t = Abs(x) @ = Neg(t)")), "cpu", True),
    "outer weight": (built(branch("@ = Add(x, w)", NEG), w=ONE), "cpu", True),
    "outer weight, in use": (built("r = Div(w, x) " + branch("@ = Max(r, w)", NEG), w=ONE), "npu", True),
    "outer weight, folded": (built(branch("v = Neg(w) @ = Add(x, v)", NEG), w=ONE), "npu", True),
    "after the CPU": (built("e = Erf(x) " + branch("@ = Relu(e)", NEG)), "cpu", True),
    "loop": (built(loop(BAD.replace("@", "p") + " @ = Add(s, p)", "z"), ", float[1,8,8,8] z", n=2), "cpu", True),
}


@pytest.mark.parametrize("name", EMULATED)
def test_the_rules_predict_what_was_measured(name):
    subject, placement, is_right = EMULATED[name]
    assert (gate(subject).placement, check(subject, QNN).right) == (placement, is_right)


@needs_qnn
def test_the_emulator_does_what_was_measured():
    toolchain, seen = open_toolchain(QNN, time_limit=60), {}
    try:
        for name, (subject, _, _) in EMULATED.items():
            feeds = random_inputs(subject) | ({"c": np.array(True)} if "c" in subject.inputs else {})
            outcome = toolchain(subject, feeds)
            is_right = np.allclose(outcome.outputs["y"], run(subject, feeds)["y"], rtol=0.02, atol=0.02)
            seen[name] = (outcome.placement["gate"], is_right)
    finally:
        toolchain.close()
    assert seen == {name: case[1:] for name, case in EMULATED.items()}
