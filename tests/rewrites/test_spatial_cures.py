"""`fix` finds the spatial and layout rewrites: by our rules for TI and ST, and on Qualcomm's emulator."""

import importlib.util

import numpy as np
import pytest

from npufit.api.fixing import fix_graph
from npufit.numerics.reference import run
from npufit.numerics.samples import random_inputs
from npufit.rules.target import resolve
from npufit.search.options import SearchOptions
from npufit.toolchain.selection import open_toolchain
from tests.rewrites.families import ints, single
from tests.rewrites.harness import op_types, quantized
from tests.support import graph

IMAGE = (1, 4, 10, 12)


def cured(original, device, sdk=None):
    result, report = fix_graph(original, resolve(device, sdk))
    assert report.rewrites and not report.left and report.after.partitions == 1
    return result


@pytest.mark.parametrize(
    "shapes", ["1,4,23,37 1,4,1,1", "1,4,5,6 1,1,5,1", "2,4,8,8 2,4,1,1", "1,9,6 1,9,1", "3,1 1,7"]
)
def test_any_broadcast_on_tidl_9_2(shapes):
    a, b = shapes.split()
    cured(graph(f"(float[{a}] a, float[{b}] b) => (y) {{ y = Mul(a, b) }}"), "tda4vh", "9.2")


@pytest.mark.parametrize(("mode", "sizes"), [("nearest", (10, 5)), ("linear", (7, 19)), ("cubic", (20, 24))])
def test_any_resize_on_tidl_8_0(mode, sizes):
    original = single(IMAGE, f'Resize<mode="{mode}">(x, e, e, s)', 11, e=np.zeros(0), s=ints(1, 4, *sizes))
    assert not {"Transpose", "MatMul", "Gather"} & set(op_types(cured(original, "tda4vm", "8.0")))


def test_a_rank_5_head_on_tidl_8_6():
    steps = "t = Reshape(x, s) u = Transpose<perm=[0,1,3,4,2]>(t) v = Sigmoid(u) y = Reshape(v, r)"
    original = graph(f"(float[1,34,5,5] x) => (y) {{ {steps} }}", 11, s=ints(1, 2, 17, 5, 5), r=ints(1, 50, 17))
    cured(original, "tda4vm", "8.6")


def test_a_depthwise_conv_over_its_whole_map_on_the_n6():
    cured(quantized(single((1, 512, 7, 7), "Conv<group=512>(x, w)", w=(512, 1, 7, 7))), "stm32n6")


@pytest.mark.skipif(not importlib.util.find_spec("onnxruntime_qnn"), reason="needs npufit[qnn]")
def test_the_htp_emulator_computes_the_cured_forms():
    text = """(float[1,4,10,12] x, int64[4,10,12] i) => (a, b, c, d, e) {
        a = AveragePool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(x)
        b = Resize(x, , half)
        c = Pad<mode="edge">(x, pads)
        d = MaxPool<kernel_shape=[3,3], dilations=[2,2]>(x)
        planes = Squeeze(x, first)
        e = GatherElements(planes, i)
    }"""
    original = graph(text, 17, half=np.array([1, 1, 0.5, 1]), pads=ints(0, 0, 1, 2, 0, 0, 2, 1), first=ints(0))
    target, feeds = resolve("sm8650"), random_inputs(original, 1)
    feeds["i"] = np.resize(ints(-1, 2, -4), (4, 10, 12))
    toolchain = open_toolchain(target)
    try:
        outcome = toolchain(fix_graph(original, target, SearchOptions(suspicions=True))[0], feeds)
    finally:
        toolchain.close()
    assert outcome.partitions == 1 and "cpu" not in outcome.placement.values()
    for name, expected in run(original, feeds).items():
        np.testing.assert_allclose(outcome.outputs[name], expected, atol=0.02, err_msg=name)
