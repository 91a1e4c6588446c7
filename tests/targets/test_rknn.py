"""Each case draws one of Rockchip's rules, and its near miss draws none. The real toolkit must then do just that."""

from contextlib import closing

import numpy as np
import pytest

import npufit
from npufit.graph import load
from npufit.numerics.reference import run
from npufit.numerics.samples import random_inputs
from npufit.rules.target import resolve
from npufit.toolchain.selection import open_toolchain
from tests.targets.cases import assert_only_first_draws, checked, findings, floats, ints, one
from tests.toolchains.test_rknn import needs_rknn

IMAGE = "1,16,8,8"


def weights(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32) / 4


def attention(scores="z = MatMul(x, k)", tail="t = Transpose<perm = [0, 1, 3, 2]>(s) o = MatMul(v, t) y = Relu(o)"):
    body = f"{scores} s = Softmax<axis = 3>(z) {tail}"
    return one("1,2,16,16; float[1,2,16,16] k; float[1,2,16,16] v", body, c=0.25)


def projection(bias):
    body = """m = MatMul(x, w) b = Add(bias, m) r = Reshape(b, heads) t = Transpose<perm = [2, 0, 3, 1, 4]>(r)
        q = Gather(t, first) k = Gather(t, second) v = Gather(t, third) turned = Transpose<perm = [0, 1, 3, 2]>(k)
        u = MatMul(q, turned) z = Mul(u, c) s = Softmax<axis = 3>(z) y = MatMul(s, v)"""
    picks = dict(zip(("first", "second", "third"), map(np.int64, range(3))))
    return one("1,20,32", body, w=weights(32, 96), bias=bias, heads=ints(1, 20, 3, 2, 16), c=0.25, **picks)


def projection_by_head(bias, turned_first=False):
    if turned_first:
        parts = """t = Transpose<perm = [0, 2, 1, 3]>(r) q, key, v = Split<axis = 3>(t, parts)
            k = Transpose<perm = [0, 1, 3, 2]>(key)"""
    else:
        parts = """query, key, value = Split<axis = 3>(r, parts) q = Transpose<perm = [0, 2, 1, 3]>(query)
            k = Transpose<perm = [0, 2, 3, 1]>(key) v = Transpose<perm = [0, 2, 1, 3]>(value)"""
    body = f"""m = MatMul(x, w) b = Add(bias, m) r = Reshape(b, heads) {parts}
        u = MatMul(q, k) z = Mul(u, c) s = Softmax<axis = 3>(z) y = MatMul(s, v)"""
    return one("4,16,32", body, w=weights(32, 96), bias=bias, heads=ints(4, 16, 2, 48), parts=ints(8, 8, 32), c=0.25)


def strided(stride):
    return one(f"1,1,{24 * stride}", f"y = Conv<strides = [{stride}]>(x, w)", w=weights(16, 1, 2 * stride))


def box_decoder(tail):
    body = f"""a = Reshape(x, flat) b = Reshape(small, flat) j = Concat<axis = 2>(a, b) q = Reshape(j, bins)
        t = Transpose<perm = [0, 2, 1, 3]>(q) s = Softmax<axis = 1>(t) c = Conv<kernel_shape = [1, 1]>(s, w)
        r = Reshape(c, sides) {tail}"""
    shapes = {"flat": ints(1, 64, -1), "bins": ints(1, 4, 16, 80), "sides": ints(1, 4, 80)}
    return one("1,64,8,8; float[1,64,4,4] small", body, w=weights(1, 16, 1, 1), **shapes)


def dense_pair(second):
    body = f"r = Relu(x) a = Gemm(x, w) b = Gemm({second}, other) y = Add(a, b)"
    return one("1,32", body, w=weights(32, 8), other=weights(32, 8) + 1)


def padded(window, mode="constant", before="Tanh"):
    body = f'r = {before}(x) p = Pad<mode = "{mode}">(r, pads) y = {window}'
    return one(IMAGE, body, pads=ints(0, 0, 1, 1, 0, 0, 1, 1), w=weights(16, 16, 3, 3))


def resized(settings):
    return one(IMAGE, f"y = Resize<{settings}>(x, , scales)", scales=floats(1, 1, 2, 2))


def layer_norm(settings):
    return one("1,5,32", f"y = LayerNormalization<{settings}>(x, gain)", 17, gain=weights(32))


def averaged(counts):
    return one(IMAGE, f"y = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1], count_include_pad = {counts}>(x)")


MAX_POOL = "MaxPool<kernel_shape = [2, 2]>(p)"
BIASES = np.zeros(96, np.float32), weights(96)
CASES = {
    "opset-above-19": (one(IMAGE, "y = Relu(x)", 20), one(IMAGE, "y = Relu(x)", 19)),
    "layer-norm-default-attributes": (layer_norm("axis = -1"), layer_norm("axis = -1, epsilon = 0.001")),
    "resize-cubic": (resized('mode = "cubic"'), resized('mode = "linear"')),
    "attention-transposed-weights": (attention(), attention("u = MatMul(x, k) z = Mul(u, c)")),
    "attention-at-output": (attention(tail="y = MatMul(s, v)"), attention(tail="o = MatMul(s, v) y = Relu(o)")),
    "projection-uniform-bias": tuple(map(projection, BIASES)),
    "projection-uniform-bias-split": tuple(map(projection_by_head, BIASES)),
    "projection-uniform-bias-transposed": tuple(projection_by_head(bias, turned_first=True) for bias in BIASES),
    "box-distribution-sliced": (
        box_decoder("left, right = Split<axis = 1>(r) y = Sub(left, right)"),
        box_decoder("y = Tanh(r)"),
    ),
    "sum-of-dense-layers": (dense_pair("x"), dense_pair("r")),
    "pad-before-conv": (padded("Conv(p, w)"), padded("Conv(p, w)", "reflect")),
    "pad-before-max-pool": (padded(MAX_POOL), padded(MAX_POOL, before="Relu")),
    "max-pool-larger-than-input": tuple(
        one(f"1,16,{side},{side}", "y = MaxPool<kernel_shape = [5, 5], pads = [2, 2, 2, 2]>(x)") for side in (4, 3)
    ),
    "softmax-old-inner-axis": tuple(one("1,8,6,4", f"y = Softmax<axis = {axis}>(x)", 11) for axis in (-2, 2)),
    "grouped-3d-conv": tuple(one("1,3,4,16,8", "y = Conv<group = 3>(x, w)", w=weights(n, 1, 3, 3, 1)) for n in (6, 3)),
    "cpu-operator": (one(IMAGE, "y = Min(x, c)", c=0.5), one(IMAGE, "y = Clip(x, , c)", c=0.5)),
    "average-leaves-out-padding": (averaged(0), averaged(1)),
    "resize-align-corners": (
        resized('mode = "linear", coordinate_transformation_mode = "align_corners"'),
        resized('mode = "linear"'),
    ),
    "matrix-rows": tuple(one(f"{rows},16", "r = Relu(x) y = Gemm(r, w)", w=weights(16, 32)) for rows in (20, 24)),
}


@pytest.mark.parametrize("name", CASES)
def test_the_rule_speaks_of_the_case_and_not_of_its_near_miss(name):
    assert_only_first_draws(f"rknn-{name}", "rk3588 2.5", *CASES[name])


# Only a board shows these: the target, the case, its near miss, and the evidence there.
LEAST = one(IMAGE, "y = Min(x, c)", c=0.5)
RUNNING_SUM = one("1,16", "y = CumSum(x, axis)", axis=np.int64(1))
BOARD_CASES = {
    "conv-stride-overflow": ("rk3588 2.5", strided(50), strided(56), "reported"),
    "conv-stride-overflow-other-chips": ("rk3576 2.5", strided(9), strided(10), "inferred"),
    "small-runtime-operator": ("rv1106 2.5", LEAST, one(IMAGE, "y = Clip(x, , c)", c=0.5), "inferred"),
    "small-runtime-average": ("rv1106 2.5", averaged(0), averaged(1), "inferred"),
    "small-runtime-power": ("rv1106 2.5", *(one(IMAGE, "y = Pow(x, c)", c=c) for c in (4.0, 2.0)), "inferred"),
    "no-cumsum-kernel": ("rk3568 2.5", RUNNING_SUM, one("1,16", "y = Relu(x)"), "inferred"),
    "no-grid-sample-kernel": (
        "rk3588 2.5",
        one(f"{IMAGE}; float[1,8,8,2] grid", "y = GridSample(x, grid)", 16),
        resized('mode = "linear"'),
        "inferred",
    ),
}


def evidence(name, target, proto):
    return {finding.evidence for finding in findings(checked(proto, target)) if finding.rule == f"rknn-{name}"}


@pytest.mark.parametrize("name", BOARD_CASES)
def test_a_fault_of_the_board_is_claimed_as_far_as_its_report_goes(name):
    target, hit, miss, expected = BOARD_CASES[name]
    assert_only_first_draws(f"rknn-{name}", target, hit, miss)
    assert evidence(name, target, hit) == {expected}


def test_only_the_small_runtime_lacks_its_operators():
    assert [evidence("small-runtime-operator", f"{chip} 2.5", LEAST) for chip in ("rv1103", "rk3588")] == [
        {"inferred"},
        set(),
    ]


def test_chips_differ():
    assert_only_first_draws("rknn-cpu-operator", "rk3588 2.5", one(IMAGE, "y = Sin(x)"), None, "rk3576 2.5")
    assert [checked(one(IMAGE, "y = Relu(x)"), f"{chip} 2.5").precision for chip in ("rk3566", "rv1103")] == [
        "float16",
        "int8",
    ]


@pytest.fixture(scope="module")
def toolkit():
    with closing(open_toolchain(resolve("rk3588"))) as toolchain:
        yield toolchain


def observed(toolkit, proto):
    """The kind of fault that the toolkit shows, if any."""
    graph = load(proto)
    feeds = random_inputs(graph)
    outcome = toolkit(graph, feeds)
    if outcome.status != "ok":
        return "crash"
    expected = run(graph, feeds)["y"]
    if np.abs(outcome.outputs["y"] - expected).max() > 0.05 * np.abs(expected).max():
        return "wrong-result"
    return "fallback" if "cpu" in outcome.placement.values() else None


@needs_rknn
@pytest.mark.parametrize("name", CASES)
def test_the_toolkit_agrees_and_fix_cures_it(toolkit, name):
    hit, miss = CASES[name]
    (kind,) = {finding.kind for finding in findings(checked(hit, "rk3588 2.5")) if finding.rule == f"rknn-{name}"}
    cured = npufit.fix(hit, "rk3588", whole=True).model
    assert [observed(toolkit, proto) for proto in (hit, miss, cured)] == [kind, None, None]


@needs_rknn
def test_the_stride_overflows_its_register_until_fix_has_run(toolkit):
    graphs = map(load, (strided(50), strided(56), npufit.fix(strided(50), "rk3588").model))
    outcomes = [toolkit(graph, random_inputs(graph)) for graph in graphs]
    assert [outcome.status for outcome in outcomes] == ["ok"] * 3
    assert ["REGTASK" in outcome.log for outcome in outcomes] == [True, False, False]
