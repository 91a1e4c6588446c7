"""The rewrites that rules name for speed are taken in quantised models. A profile pins what makes them pay."""

import pytest

from npufit.api.fixing import fix_graph
from npufit.rules.schema import PerformanceTable, Profile
from npufit.rules.target import resolve
from tests.rewrites.harness import quantized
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


@pytest.mark.parametrize("rewrite", CASES)
def test_a_slow_operator_gives_way_to_a_faster_form(rewrite):
    chip, body, weights = CASES[rewrite]
    subject = quantized(graph(f"(float[1,8,8,8] x) => (y) {{ {body} }}", **weights))
    fixed, result = fix_graph(subject, resolve(chip, "2.2", profiles=[DEAR]))
    assert [one.rewrite for one in result.rewrites] == [rewrite]
    assert result.after.estimate.ms < result.before.estimate.ms
    assert all(op.is_quantized for op in fixed.ops())
    assert result.equivalence.status in ("identical", "rounding")
