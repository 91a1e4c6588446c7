"""Seeded random CNNs and transformers, in the forms that exporters write, and the check that two graphs agree."""

import os

import numpy as np

from npufit.numerics.reference import run
from npufit.numerics.samples import random_inputs
from tests.support import dims, graph


def seeds(count):
    return range(int(os.environ.get("NPUFIT_EXAMPLES", count)))


def assert_same(original, changed, feeds=None):
    """The outputs agree, and so does every other tensor that has kept its name."""
    feeds = feeds or random_inputs(original, 7)
    assert (changed.inputs, changed.outputs) == (original.inputs, original.outputs)
    names = [name for name in changed.producers if name in original.producers and name not in changed.constants]
    assert set(original.outputs) <= set(names)
    expected, actual = run(original, feeds, names), run(changed, feeds, names)
    for name in names:
        tolerance = 3e-4 * np.abs(expected[name][np.abs(expected[name]) < 1e3]).max(initial=0) + 1e-6
        np.testing.assert_allclose(actual[name], expected[name], rtol=3e-4, atol=tolerance, err_msg=name)


class Network:
    def __init__(self, seed, opset=17):
        self.random, self.opset, self.lines, self.weights = np.random.default_rng(seed), opset, [], {}

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def normal(self, *shape, size=1.0):
        return np.asarray(size * self.random.standard_normal(shape), np.float32)

    def op(self, op_type, *operands, results=1, **attributes):
        names = []
        for operand in operands:
            names.append(operand if isinstance(operand, str) else f"c{len(self.weights)}")
            if not isinstance(operand, str):
                self.weights[names[-1]] = np.asarray(operand)
        outputs = [f"t{len(self.lines)}_{index}" for index in range(results)]
        settings = ", ".join(f"{key} = {value!r}".replace("'", '"') for key, value in attributes.items())
        call = f"{op_type}{f'<{settings}>' if settings else ''}({', '.join(names)})"
        self.lines.append(f"[n{len(self.lines)}] {', '.join(outputs)} = {call}")
        return outputs[0] if results == 1 else outputs

    def conv(self, x, inputs, outputs, kernel=1, group=1, pad=True):
        weight = self.normal(outputs, inputs // group, kernel, kernel, size=(inputs // group) ** -0.5 / kernel)
        bias = self.pick([], [self.normal(outputs)])
        return self.op("Conv", x, weight, *bias, group=group, pads=[kernel // 2 * pad] * 4)

    def dense(self, x, inputs, outputs):
        product = self.op("MatMul", x, self.normal(inputs, outputs, size=inputs**-0.5))
        return product if self.random.random() < 0.2 else self.op("Add", self.normal(outputs), product)

    def graph(self, inputs, *outputs):
        return graph(f"({inputs}) => ({', '.join(outputs)}) {{ {' '.join(self.lines)} }}", self.opset, **self.weights)


def random_cnn(seed):
    """Every tensor is [1, 8, 4, 4]. The steps include those that a factor or an offset must not pass."""
    net = Network(seed)
    op, conv, shape = net.op, net.conv, [1, 8, 4, 4]
    tensors = [conv("x", 8, 8)]

    def other():
        return net.pick(*tensors)

    def halves(x):
        return op("Split", x, results=2, axis=1)

    def shuffle(x):
        return op("Reshape", op("Transpose", op("Reshape", x, [1, 2, 4, 4, 4]), perm=[0, 2, 1, 3, 4]), shape)

    def excite(x):
        return op("Mul", op("Sigmoid", conv(op("GlobalAveragePool", x), 8, 8)), x)

    def doubled(x):
        return op("Resize", x, '""', np.float32([1, 1, 2, 2]), mode=net.pick("nearest", "linear"))

    steps = [
        lambda x: conv(x, 8, 8, net.pick(1, 3), net.pick(1, 2, 8)),
        lambda x: op("ConvTranspose", x, net.normal(8, 8 // (group := net.pick(1, 2)), 1, 1), group=group),
        lambda x: op(net.pick("Relu", "LeakyRelu", "Abs", "Neg", "Tanh", "HardSwish", "Elu"), x),
        lambda x: op("PRelu", x, net.normal(8, 1, 1)),
        lambda x: op("Clip", x, net.pick(0.0, 0.0, -1.0), 1.0),
        lambda x: op("Mul", x, op(net.pick("Sigmoid", "HardSigmoid"), x)),
        lambda x: op(net.pick("Add", "Sub", "Max", "Mul"), x, other()),
        lambda x: op(net.pick("Add", "Mul", "Min"), x, net.normal(*net.pick((), (8, 1, 1), (4,), (8, 4, 4)))),
        lambda x: op("Div", x, np.abs(net.normal(*net.pick((), (8, 1, 1)))) + 1),
        lambda x: op(net.pick("MaxPool", "AveragePool"), x, kernel_shape=[3, 3], pads=[1] * 4),
        lambda x: op("AveragePool", x, kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1),
        lambda x: op("MaxPool", doubled(x), kernel_shape=[2, 2], strides=[2, 2]),
        lambda x: conv(op("Pad", x, [0, 0, 1, 1] * 2, net.pick(0.0, 1.0)), 8, 8, 3, pad=False),
        lambda x: op("Concat", halves(x)[1], op("Slice", other(), [1], [8], [1], [2]), axis=1),
        lambda x: conv(op("Concat", x, "x", net.normal(1, 2, 4, 4), other(), axis=1), 26, 8),
        lambda x: op("Slice", op("Concat", x, other(), axis=2), [2], [6], [2]),
        lambda x: op("Gather", x, net.random.integers(-8, 8, 8), axis=1),
        lambda x: op("Transpose", x, perm=[0, 1, 3, 2]),
        lambda x: op("Reshape", op("Transpose", x, perm=[0, 2, 3, 1]), shape),
        lambda x: conv(op("DepthToSpace", x, blocksize=2, mode=net.pick("DCR", "CRD")), 2, 8, 5, pad=False),
        lambda x: op("Sub", x, op("ReduceMean", other(), axes=net.pick([1], [2, 3]))),
        lambda x: op("InstanceNormalization", x, net.normal(8), net.normal(8), epsilon=0.1),
        lambda x: op("MatMul", x, other()),
        shuffle,
        excite,
    ]
    for _ in range(7):
        tensors.append(net.pick(steps[0], *[net.pick(*steps)] * 3)(tensors[-1]))
    head = op("Gemm", op("Flatten", tensors[-1]), net.normal(3, 128), *net.pick([], [net.normal(3)]), transB=1)
    return net.graph("float[1,8,4,4] x", head, *([other()] if net.random.random() < 0.2 else []))


def random_transformer(seed, norm=None):
    """5 tokens of 16 channels, with 2 heads."""
    net = Network(seed)
    op, dense, width = net.op, net.dense, 16
    is_post_norm = net.random.random() < 0.25
    kind = norm or net.pick("fused", "spelt-out", "rms")

    def normalised(x):
        gain, bias = 1 + net.normal(width, size=0.3), net.normal(width, size=0.3)
        if kind == "fused":
            return op("LayerNormalization", x, gain, *net.pick([], [bias]))
        x = x if kind == "rms" else op("Sub", x, op("ReduceMean", x, axes=[-1]))
        square = op("Pow", x, 2.0) if net.pick(0, 1) else op("Mul", x, x)
        root = op("Sqrt", op("Add", op("ReduceMean", square, axes=[-1]), 1e-5))
        scaled = op("Mul", op("Div", x, root) if net.pick(0, 1) else op("Mul", x, op("Reciprocal", root)), gain)
        return scaled if kind == "rms" else op("Add", scaled, bias)

    def attention(x):
        if net.pick(0, 1):
            parts = [op("Reshape", dense(x, width, width), [1, 5, 2, 8]) for _ in range(3)]
        else:
            joined = op("Reshape", dense(x, width, 3 * width), [1, 5, 3, 2, 8])
            parts = [op("Gather", joined, np.int64(index), axis=2) for index in range(3)]
        q, k, v = (op("Transpose", one, perm=[0, 2, *perm]) for one, perm in zip(parts, ([1, 3], [3, 1], [1, 3])))
        if net.pick(0, 1):
            scores = op("MatMul", op("Mul", q, 0.6), op("Mul", k, 0.6))
        else:
            scores = op("Div", op("MatMul", q, k), 2.8)
        scores = op("Add", scores, net.normal(5, 5)) if net.pick(0, 1) else scores
        mixed = op("MatMul", op("Softmax", scores, axis=net.pick(-1, -1, -1, 2)), v)
        return dense(op("Reshape", op("Transpose", mixed, perm=[0, 2, 1, 3]), [1, 5, width]), width, width)

    def mlp(x):
        h = dense(x, width, 32)
        if net.pick(0, 1):
            return dense(op("Mul", op("Mul", h, op("Sigmoid", h)), dense(x, width, 32)), 32, width)
        return dense(op("Mul", op("Mul", h, op("Add", op("Erf", op("Div", h, 2**0.5)), 1.0)), 0.5), 32, width)

    start = net.pick("patches", "activation", "words", "tokens")
    if start in ("patches", "activation"):
        inputs, planes = "float[1,3,2,2] x", net.conv("x", 3, width)
        planes = op("Relu", planes) if start == "activation" else planes
        x = op(
            "Concat",
            net.normal(1, 1, width),
            op("Transpose", op("Reshape", planes, [1, width, 4]), perm=[0, 2, 1]),
            axis=1,
        )
    elif start == "words":
        inputs, x = "int64[1,5] x", op("Gather", net.normal(9, width), "x")
    else:
        inputs, x = f"float[{dims([1, 5, width])}] x", "x"
    x = op("Add", x, net.normal(5, width))
    for sublayer in (attention, mlp):
        branch = sublayer(x if is_post_norm else normalised(x))
        branch = op("Mul", branch, net.normal(width)) if net.pick(0, 1) else branch
        x = normalised(op("Add", x, branch)) if is_post_norm else op("Add", branch, x)
    ends = [lambda: dense(op("Gather", normalised(x), np.int64(0), axis=1), width, 8), lambda: normalised(x), lambda: x]
    return net.graph(inputs, net.pick(*ends)())
