"""Near misses that many families share."""

import numpy as np
import pytest

from tests.rewrites.harness import declined, rewritten
from tests.support import graph

# These hold for every value and attribute, so all that they need to know is their operand's type.
UNCONDITIONAL = {
    "clip-to-max-min": "Relu(u)",
    "comparison-mirrored": "Less(u, u)",
    "elu-to-selu": "Elu(u)",
    "floor-by-opposite": "Floor(u)",
    "gelu-to-primitives": "Gelu(u)",
    "hard-sigmoid-to-clip": "HardSigmoid(u)",
    "hard-sigmoid-to-relus": "HardSigmoid(u)",
    "hard-swish-to-hard-sigmoid": "HardSwish(u)",
    "hyperbolic-to-exp": "Cosh(u)",
    "inverse-hyperbolic-to-log": "Atanh(u)",
    "log-softmax-to-softmax": "LogSoftmax(u)",
    "log-to-reduction": "Log(u)",
    "logic-by-opposite": "Not(u)",
    "logic-to-arithmetic": "Not(u)",
    "lp-norm-to-primitives": "LpNormalization(u)",
    "lp-norm-to-reduction": "LpNormalization(u)",
    "lrn-to-conv": "LRN<size=3>(u)",
    "lrn-to-pool": "LRN<size=3>(u)",
    "mish-to-sigmoid": "Mish(u)",
    "mish-to-softplus": "Mish(u)",
    "neg-to-mul": "Neg(u)",
    "neg-to-sub": "Neg(u)",
    "reciprocal-to-div": "Reciprocal(u)",
    "round-to-floor": "Round(u)",
    "sigmoid-to-exp": "Sigmoid(u)",
    "sigmoid-to-tanh": "Sigmoid(u)",
    "softmax-to-exp": "Softmax(u)",
    "softmax-to-log-softmax": "Softmax(u)",
    "softplus-to-exp": "Softplus(u)",
    "softsign-to-div": "Softsign(u)",
    "swish-to-sigmoid": "Swish(u)",
    "swish-to-tanh": "Swish(u)",
    "tan-to-div": "Tan(u)",
    "tanh-to-sigmoid": "Tanh(u)",
    "trigonometry-by-complement": "Cos(u)",
    "unfuse-matmul": "com.microsoft.FusedMatMul(u, u)",
    "where-to-gather": "Where(u, x, x)",
}
# These multiply by 0, or subtract a value from itself.
SPOIL_A_MASK = {
    "concat-to-matmul-add": "Concat<axis=3>(m, m)",
    "cumsum-to-matmul": "CumSum(m, two)",
    "depth-move-to-conv": "SpaceToDepth<blocksize=2>(m)",
    "depth-to-space-after-conv": "DepthToSpace<blocksize=2>(m)",
    "gather-to-conv": "Gather<axis=1>(m, two)",
    "gather-to-matmul": "Gather<axis=1>(m, two)",
    "leaky-to-prelu": "Relu(m)",
    "pad-channels-to-conv": "Pad(m, channels)",
    "pad-to-conv": "Pad(m, pads)",
    "pad-to-matmul": "Pad(m, pads)",
    "relu-to-abs": "Relu(m)",
    "resize-axis-to-conv": "Resize(m, , scales)",
    "resize-to-dilated-convs": "Resize(m, , scales)",
    "resize-to-conv-transpose": "Resize(m, , scales)",
    "slice-to-conv": "Slice(m, starts, ends)",
}
SETTINGS = {"two": 2, "pads": [0, 0, 1, 1] * 2, "scales": [1.0, 1, 2, 2], "starts": [0, 1], "ends": [1, 3]}
SETTINGS["channels"] = [0, 1, 0, 0] * 2


@pytest.mark.parametrize(("rewrite_id", "node"), UNCONDITIONAL.items())
def test_an_operand_of_unknown_type(rewrite_id, node):
    declined(
        graph(f"(float[4] x) => (y) {{ u = Novel(x) [culprit] y = {node} }}", 24), rewrite_id, "not known|not static"
    )


def masked(mask, node, value):
    text = f"(float[1,4,4,4] x, bool[4] kept) => (y) {{ {mask} [culprit] y = {node} }}"
    return graph(text, low=np.float32(value), **SETTINGS)


@pytest.mark.parametrize(("rewrite_id", "node"), SPOIL_A_MASK.items())
def test_a_mask_never_turns_into_nan(rewrite_id, node):
    where = "w = Where(kept, x, low) m = Transpose<perm=[0,1,3,2]>(w)"
    for value in (-np.inf, np.finfo(np.float32).min):
        declined(masked(where, node, value), rewrite_id, "mask")
    declined(masked("m = Pad(x, pads, low)", node, -np.inf), rewrite_id, "mask")
    rewritten(masked("w = Where(kept, x, low) m = Sigmoid(w)", node, -np.inf), rewrite_id)
