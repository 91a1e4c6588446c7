"""Blocks from every operator family, and seeded networks that bury them. Each block maps [1,8,12,12] to the same."""

import re

import numpy as np

from tests.support import graph

SHAPE = (1, 8, 12, 12)
_FILLER = "a = Conv<pads=[1,1,1,1]>(x, w3, b) c = Relu(a) d = Conv(c, w1, b) y = Add(d, x)"
BLOCKS = {
    "dilated": "y = Conv<dilations=[2,2], pads=[2,2,2,2]>(x, w3, b)",
    "depthwise": "a = Conv<group=8, pads=[1,1,1,1]>(x, wd, b) y = Clip(a, zero, two)",
    "down-up": "a = Conv<strides=[2,2], pads=[1,1,1,1]>(x, w3) "
    "y = ConvTranspose<strides=[2,2], pads=[1,1,1,1]>(a, w4, b)",
    "maxpool": "y = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(x)",
    "averagepool": "y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>(x)",
    "resize": 'a = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x) y = Resize<mode="linear", '
    'coordinate_transformation_mode="align_corners">(a, "", twice)',
    "pad": 'a = Pad<mode="reflect">(x, ring) y = Conv(a, w3)',
    "leaky": "a = LeakyRelu<alpha=0.3>(x) y = PRelu(a, channels)",
    "elu": "y = Elu<alpha=2.0>(x)",
    "gate": "a = GlobalAveragePool(x) c = Conv(a, w1, b) d = HardSigmoid<alpha=0.6>(c) y = Mul(x, d)",
    "swish": "a = Sigmoid(x) c = Mul(x, a) y = Tanh(c)",
    "softplus": "a = Softplus(x) y = Sub(a, channels)",
    "softmax": "a = Softmax<axis=1>(x) y = Mul(a, eight)",
    "batchnorm": "y = BatchNormalization<epsilon=0.5>(x, gain, b, b, gain)",
    "instancenorm": "y = InstanceNormalization(x, gain, b)",
    "layernorm": "y = LayerNormalization<epsilon=0.8>(x, row, row)",
    "gemm": "a = Reshape(x, rows) c = Gemm<transB=1, alpha=0.5>(a, square, row) y = Reshape(c, whole)",
    "matmul": "a = Transpose<perm=[0,1,3,2]>(x) c = MatMul(x, a) y = Div(c, eight)",
    "reduce": "a = ReduceMean<axes=[1]>(x) c = Sub(x, a) d = ReduceMax<axes=[3]>(c) y = Add(c, d)",
    "split": "a, c = Split<axis=1>(x) y = Concat<axis=1>(c, a)",
    "slice": "a = Slice(x, first, last, height) c = Slice(x, start, first, height) y = Concat<axis=2>(a, c)",
    "gather": "y = Gather<axis=3>(x, order)",
    "shuffle": 'a = DepthToSpace<blocksize=2, mode="CRD">(x) y = SpaceToDepth<blocksize=2>(a)',
    "max": "a = Neg(x) c = Abs(x) d = Sqrt(c) y = Max(a, d)",
    "where": "a = Greater(x, channels) c = Mul(x, half) y = Where(a, x, c)",
    "cumsum": "a = CumSum<reverse=1>(x, three) y = Mul(a, half)",
    "lrn": "y = LRN<size=3, alpha=1.0>(x)",
}


def _weights(random):
    def normal(*shape, scale=None):
        return random.standard_normal(shape) * (scale or np.prod(shape[1:]) ** -0.5)

    return {
        **{"w1": normal(8, 8, 1, 1), "w3": normal(8, 8, 3, 3), "w4": normal(8, 8, 4, 4) * 2, "wd": normal(8, 1, 3, 3)},
        **{"b": normal(8, scale=0.5), "channels": normal(8, 1, 1, scale=0.5), "square": normal(12, 12)},
        **{"gain": random.uniform(0.5, 2, 8), "row": random.uniform(0.5, 1.5, 12), "order": random.permutation(12)},
        **{"zero": 0.0, "half": 0.5, "one": 1.0, "two": 2.0, "eight": 8.0, "three": 3, "twice": [1, 1, 2.0, 2.0]},
        **{"ring": [0, 0, 1, 1, 0, 0, 1, 1], "rows": [-1, 12], "whole": list(SHAPE)},
        **{"start": [0], "first": [5], "last": [12], "height": [2]},
    }


def network(blocks, seed=0, opset=17, **constants):
    """The blocks, in ONNX text from x to y, with a residual pair of convolutions before and after them."""
    random, lines, weights, source = np.random.default_rng(seed), [], {}, "input"
    for index, block in enumerate([_FILLER, *blocks, _FILLER]):
        known, result = _weights(random) | constants, "output" if index == len(blocks) + 1 else f"y{index}"
        names = {"x": source, "y": result}

        def renamed(found, known=known, names=names, index=index):
            name = names.get(found[0], f"{found[0]}_{index}")
            if found[0] in known:
                weights[name] = known[found[0]]
            return name

        # Tensors are the lower-case words outside <attributes>.
        lines.append(re.sub(r"\b[a-z]\w*\b(?![^<>]*>)", renamed, block))
        source = result
    return graph(f"(float[1,8,12,12] input) => (output) {{ {' '.join(lines)} }}", opset, **weights)


NET = """(float[1,3,16,20] x) => (y) {
    [stem] a = Conv<pads=[1,1,1,1], kernel_shape=[3,3]>(x, w1)
    [norm] b = BatchNormalization(a, gain, bias, mean, variance)
    [relu] c = Relu(b)
    [depthwise] d = Conv<pads=[1,1,1,1], kernel_shape=[3,3], group=8>(c, w2)
    [gate] e = Sigmoid(d)
    [swish] f = Mul(d, e)
    [skip] g = Add(f, c)
    [pool] h = AveragePool<kernel_shape=[2,2], strides=[2,2]>(g)
    [head] y = Conv(h, w3)
}"""


def net():
    statistics = {"gain": np.linspace(0.1, 0.3, 8), "bias": (8,), "mean": (8,), "variance": np.ones(8)}
    return graph(NET, w1=(8, 3, 3, 3), w2=(8, 1, 3, 3), w3=(4, 8, 1, 1), **statistics)
