"""The rewrites that rules name for speed are taken in quantised models. A profile pins what makes them pay."""

import pytest

from npufit.api.fixing import fix_graph
from npufit.numerics.samples import random_inputs
from npufit.quantization.scheme import QuantScheme
from npufit.quantizer.methods import quantize_plainly
from npufit.rules.schema import PerformanceTable, Profile
from npufit.rules.target import resolve
from tests.support import graph

DEAR = Profile(performance=[PerformanceTable(set={"hybrid_us": 5000, "gpu": {"launch_us": 5000}})])
SHUFFLE = "t = Reshape(x, v) u = Transpose<perm=[0,2,1,3]>(t) y = Reshape(u, r)"
DECONV = "y = ConvTranspose<kernel_shape=[2,2], strides=[2,2]>(x, w)"
CASES = {
    "pad-channels-to-conv": ("stm32n6", "y = Pad(x, p)", {"p": [0, 0, 0, 0, 0, 4, 0, 0]}),
    "moves-to-conv": ("stm32n6", SHUFFLE, {"v": [1, 2, 4, 64], "r": [1, 8, 8, 8]}),
    "conv-dilation-to-kernel": ("stm32n6", "y = Conv<dilations=[1,2]>(x, w)", {"w": (8, 8, 1, 3)}),
    "conv-transpose-to-depth-to-space": ("stm32n6", DECONV, {"w": (8, 8, 2, 2)}),
    "matmul-to-conv": ("stm32mp25", "y = MatMul(x, w)", {"w": (8, 8)}),
    "averagepool-to-conv": (
        "stm32mp25",
        "y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>(x)",
        {},
    ),
}


def in_qdq(body, target, **weights):
    real = graph(f"(float[1,8,8,8] x) => (y) {{ {body} }}", **weights)
    return quantize_plainly(real, QuantScheme.of(target.scheme), [random_inputs(real)])


@pytest.mark.parametrize("rewrite", CASES)
def test_a_slow_operator_gives_way_to_a_faster_form(rewrite):
    chip, body, weights = CASES[rewrite]
    target = resolve(chip, "2.2", profiles=[DEAR])
    fixed, result = fix_graph(in_qdq(body, target, **weights), target)
    assert [one.rewrite for one in result.rewrites] == [rewrite]
    assert result.after.estimate.ms < result.before.estimate.ms
    assert all(op.is_quantized for op in fixed.ops())
    assert result.equivalence.status in ("identical", "rounding")


def test_no_rounding_is_dropped_for_speed_even_where_the_outputs_hide_it():
    target = resolve("stm32mp25", profiles=[DEAR])
    subject = in_qdq("a = Conv(x, w) b = Add(a, c) d = Abs(b) e = Neg(d) y = Relu(e)", target, w=(8, 8, 1, 1), c=0.3)
    assert [one.replaced for one in fix_graph(subject, target)[1].rewrites if one.replaced[1:]] == []
