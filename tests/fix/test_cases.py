"""The five forum cases, from the command line and at other sizes."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from npufit.api.fixing import fix_graph
from npufit.examples import examples
from npufit.graph import load, to_proto
from npufit.numerics.equivalence import damage
from npufit.numerics.reference import run
from npufit.rewrites.identities.reductions.softmax import MAX_ROWS
from npufit.rules.target import resolve
from npufit.search.precision import PlacedGraph, PrecisionCheck
from tests.rewrites.harness import assert_same_results, op_types, quantized
from tests.support import SHARED, dims, graph, needs_shared, run_cli, verdicts

KINDS = {"mp25": "wrong-result", "n6_sub": "fallback", "n6_neg": "wrong-result", "tda4vh": "fallback"}
KINDS |= {"tda4vm_softmax": "crash", "tda4vm_resize": "wrong-result"}


def solve(path, name, folder):
    example = examples()[name]
    target = ("-t", example.target, "--sdk", example.sdk, "--json")
    checked = run_cli("check", path, *target)
    (culprit,) = (node for node in json.loads(checked.stdout)["nodes"] if node["name"] == "culprit")
    kind = next(kind for prefix, kind in KINDS.items() if name.startswith(prefix))
    assert (checked.exit_code, culprit["findings"][0]["kind"]) == (1, kind)
    assert run_cli("fix", path, *target, "-o", folder / "fixed.onnx").exit_code == 0
    again = run_cli("check", folder / "fixed.onnx", *target)
    assert (again.exit_code, json.loads(again.stdout)["partitions"]) == (0, 1)
    assert_same_results(load(path), load(folder / "fixed.onnx"))


@pytest.mark.parametrize("name", examples())
def test_each_example_is_solved_in_one_command(name, tmp_path):
    assert run_cli("example", name, "-o", tmp_path / "m.onnx").exit_code == 0
    solve(tmp_path / "m.onnx", name, tmp_path)


@needs_shared
@pytest.mark.parametrize("name", examples())
def test_each_thread_is_solved_in_one_command(name, tmp_path):
    solve(SHARED / "cases/threads" / f"{name}.onnx", name, tmp_path)


@needs_shared
def test_every_report_with_an_exact_rewrite_is_cured():
    for case in json.loads((SHARED / "cases/reports/cases.json").read_text()):
        original = load(SHARED / "cases/reports" / case["file"])
        fixed, result = fix_graph(original, resolve(case["target"], case["sdk"]))
        assert not result.before.ok and (result.ok or not case["exact_rewrite"]), case["file"]
        assert_same_results(original, fixed)


def cured(original, target, sdk):
    assert any(finding.fails for finding in verdicts(original, target, sdk)["culprit"].findings)
    fixed, result = fix_graph(original, resolve(target, sdk))
    assert result.ok and result.after.partitions == 1, result.left
    assert_same_results(original, fixed)
    return fixed


sizes = st.integers(2, 40)


@given(st.lists(st.integers(1, 3), max_size=2), sizes, sizes, sizes, st.booleans())
def test_matmul_at_any_size(batch, rows, depth, columns, is_flipped):
    perm = [*range(len(batch)), len(batch) + 1, len(batch)]
    b, flip = ([columns, depth], f"Transpose<perm={perm}>") if is_flipped else ([depth, columns], "Relu")
    inputs = f"float[{dims([*batch, rows, depth])}] a, float[{dims([*batch, *b])}] s"
    fixed = cured(graph(f"({inputs}) => (y) {{ b = {flip}(s) [culprit] y = MatMul(a, b) }}"), "stm32mp25", "2.2")
    assert not {"MatMul", "Gemm", "Einsum"} & set(op_types(fixed))


@given(st.lists(sizes, min_size=1, max_size=3), st.sampled_from(["y = Sub(c, x)", "n = Neg(x) y = Add(c, n)"]))
def test_one_minus_x_at_any_size(shape, body):
    original = quantized(graph(f"(float[1,{dims(shape)}] x) => (y) {{ [culprit] {body} }}", c=np.ones([1, *shape])))
    fixed = cured(original, "stm32n6", "2.1")
    assert op_types(fixed) == {"Mul": 1, "Add": 1}
    assert all(op.is_quantized for op in fixed.ops())


@given(sizes, st.integers(2, 90), st.integers(2, 90), st.sampled_from(["Mul(x, g)", "Mul(g, x)", "Add(x, g)"]))
def test_gate_at_any_size(channels, height, width, gate):
    body = f"m = GlobalAveragePool(x) g = Sigmoid(m) [culprit] s = {gate} y = Relu(s)"
    original = graph(f"(float[1,{channels},{height},{width}] x) => (y) {{ {body} }}", 11)
    cured(original, "tda4vh", "9.2")
    assert not verdicts(original, "tda4vh", "10.1")["culprit"].findings


@given(st.integers(2, MAX_ROWS), sizes, st.sampled_from(["1,1,R,L", "1,R,1,L", "1,R,L", "1,L,R", "1,1,L,R", "1,L,1,R"]))
def test_softmax_at_any_size(rows, length, layout):
    shape = layout.replace("R", str(rows)).replace("L", str(length))
    softmax = f"Softmax<axis={layout.split(',').index('L')}>"
    cured(graph(f"(float[{shape}] x) => (y) {{ r = Relu(x) [culprit] y = {softmax}(r) }}"), "tda4vm", "9.2")


@given(
    st.integers(1, 6),
    st.integers(4, 40),
    st.integers(4, 40),
    st.sampled_from([(0.5, 1), (1, 0.5), (0.25, 1), (1, 0.75), (2, 1), (1, 3), (0.5, 0.5)]),
    st.sampled_from(["nearest", "linear"]),
)
def test_resize_at_any_size(channels, height, width, ratios, mode):
    body = f'r = Relu(x) [culprit] s = Resize<mode="{mode}">(r, roi, scales) y = Relu(s)'
    text = f"(float[1,{channels},{height},{width}] x) => (y) {{ {body} }}"
    cured(graph(text, 11, roi=np.zeros(0), scales=np.array([1.0, 1, *ratios])), "tda4vm", "8.0")


@pytest.mark.parametrize(
    ("shape", "ratios"), [("96,160", (1, 0.5)), ("96,160", (0.5, 1)), ("48,80", (1, 2)), ("48,80", (2, 1))]
)
def test_a_resize_of_real_size_becomes_ordinary_convs(shape, ratios):
    text = f'(float[1,32,{shape}] x) => (y) {{ [culprit] y = Resize<mode="linear">(x, roi, scales) }}'
    original = graph(text, 11, roi=np.zeros(0), scales=np.array([1.0, 1, *ratios]))
    fixed, result = fix_graph(original, resolve("tda4vm", "8.0"))
    assert set(op_types(fixed)) == {"Conv", "Pad"} and not any(node.findings for node in result.after.nodes)
    assert max(op.attrs.get("group", 1) for op in fixed.ops()) <= 1024
    stored = sum(len(one.raw_data) for one in to_proto(fixed).graph.initializer)
    assert stored == result.rewrites[0].added_weight_bytes < 2**19


@pytest.mark.parametrize(("shape", "axis"), [("1,4,72,200", 3), ("1,1,20000,3", 3), ("1,19,16,32", 1)])
@pytest.mark.parametrize("sdk", ["9.1", "9.2"])
def test_a_softmax_of_many_rows(shape, axis, sdk):
    fixed = cured(graph(f"(float[{shape}] x) => (y) {{ [culprit] y = Softmax<axis={axis}>(x) }}"), "tda4vm", sdk)
    assert "Softmax" not in op_types(fixed) and len(fixed.nodes) < 32


@pytest.mark.parametrize(("shape", "most"), [((1, 4, 72, 200), 0.09), ((1, 1, 20000, 3), 0.025)])
def test_a_softmax_of_many_rows_in_8_bits(shape, most):
    """The figures of docs/cases.md; `pytest -s` prints them beside the error of the Softmax itself."""
    original = graph(f"(float[{dims(shape)}] x) => (y) {{ [culprit] y = Softmax<axis=3>(x) }}")
    pieces = [
        PlacedGraph(one, frozenset(one.nodes), frozenset()) for one in (original, cured(original, "tda4vm", "9.2"))
    ]
    for spread in (1, 2, 4, 8):
        feeds = {"x": np.random.default_rng(0).normal(0, spread, shape).astype(np.float32)}
        checks = (PrecisionCheck("int8", pieces[0], one, frozenset(), frozenset(), 0, 0) for one in pieces)
        own, new = (damage(run(original, feeds)["y"], check.results(feeds)["y"]) for check in checks)
        print(f"{shape}, spread {spread}: {new:.1%}, against {own:.1%}")
        assert new < most


def test_the_update_comes_before_the_rewrite(tmp_path):
    run_cli("example", "tda4vh_gate", "-o", tmp_path / "m.onnx")
    for command in (["check"], ["fix", "-o", tmp_path / "fixed.onnx"]):
        text = run_cli(*command, tmp_path / "m.onnx", "-t", "tda4vh", "--sdk", "9.2").stdout
        assert text.index("Update the PC tools") < text.index("broadcast-by-resize")
