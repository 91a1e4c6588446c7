"""Seeded random networks over the operators that real models use, with awkward sizes and attributes."""

import math

import numpy as np

from npufit.errors import InputError
from npufit.graph import Graph, Node, TensorType, Weight
from npufit.graph.cutting import ancestors
from npufit.graph.parameters import parameter_positions
from npufit.graph.runtime import RunError
from npufit.numerics.reference import run
from npufit.numerics.samples import random_inputs
from npufit.rewrites.builder import parameter_array

UNARY = ("Relu", "Sigmoid", "Tanh", "Neg", "Abs", "Erf", "Softplus", "Softsign", "Elu", "LeakyRelu", "HardSigmoid")
MAX_ELEMENTS = 20_000


def random_graph(seed, with_rare_layers=False):
    graph = (_OddNetwork if with_rare_layers else _Network)(np.random.default_rng(seed)).build()
    try:
        run(graph, random_inputs(graph))
    except RunError:  # valid ONNX that ONNX Runtime has no kernel for, such as a pool over four axes
        return random_graph(seed + 1_000_003, with_rare_layers)
    return graph


class _Network:
    def __init__(self, random):
        self.random = random
        shape = (self.pick(1, 1, 1, 2), *(int(size) for size in random.integers(1, 13, self.pick(1, 2, 3, 3, 3, 3, 4))))
        self.graph = Graph((), {"x": TensorType(1, shape)}, (), {}, {"": self.pick(11, 13, 13, 17, 18, 21)})
        self.tensors = ["x"]

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def layers(self):
        weighted = (self.conv, self.pool, self.unary, self.binary, self.resize, self.reduce, self.dense)
        return (*weighted, self.move, self.index, self.normalize)

    def build(self):
        wanted = self.random.integers(2, 9)
        while len(self.tensors) <= wanted:
            x = self.pick(*self.tensors[-2:], self.tensors[-1])
            self.pick(*self.layers())(x, self.graph.type(x).shape)
        outputs = list(dict.fromkeys([self.tensors[-1], self.pick(*self.tensors[1:])]))
        return self.graph.copy(nodes=ancestors(self.graph, outputs), outputs=outputs)

    def weight(self, value):
        name = self.graph.fresh_name("w")
        array = (self.random.standard_normal(value) * 0.4).astype(np.float32) if isinstance(value, tuple) else value
        self.graph.add_weight(name, Weight(np.asarray(array)))
        return name

    def add(self, op, *inputs, results=1, **settings):
        """Settings that are not valid for the shapes at hand are simply skipped. Returns the result, or None."""
        if None in inputs:
            return None
        inputs, name = list(inputs), self.graph.fresh_name(op.lower())
        for index, key in parameter_positions(op, self.graph.opset).items():
            value = settings.pop(key, () if key == "roi" else None)
            given = "" if value is None else self.weight(parameter_array(key, value, np.dtype(np.float32)))
            inputs.insert(index, given)
        while not inputs[-1]:
            inputs.pop()
        node = Node.make(name, op, inputs, [f"{name}_out", *(f"{name}_out{at}" for at in range(1, results))], settings)
        try:
            self.graph.copy().add(node, (len(self.graph.positions),))
        except InputError:
            return None
        self.graph.add(node, (len(self.graph.positions),))
        result = self.graph.type(node.outputs[0])
        if result.dims and result.dtype == "float32" and 0 < result.size <= MAX_ELEMENTS:
            self.tensors += node.outputs[::-1]
        return node.outputs[0] if result.element else None

    def window(self, shape, largest):
        kernel = [int(self.random.integers(1, min(size, largest) + 1)) for size in shape[2:]]
        pads = [int(self.random.integers(size)) * self.pick(0, 1) for size in kernel * 2]
        return {"kernel_shape": kernel, "pads": pads, "strides": [self.pick(1, 1, 2, 3) for _ in kernel]}

    def conv(self, x, shape):
        if len(shape) > 2:
            window, group = self.window(shape, 7), self.pick(1, 1, shape[1])
            each = (shape[1] // group, self.pick(1, 2, 5))
            if self.pick(0, 0, 1):
                weight = self.weight((shape[1], each[1], *window["kernel_shape"]))
                self.add("ConvTranspose", x, weight, group=group, **window)
                return
            spans = zip(window["kernel_shape"], shape[2:])
            dilations = [self.pick(1, 2) if 2 * size <= side else 1 for size, side in spans]
            weight = self.weight((group * each[1], each[0], *window["kernel_shape"]))
            self.add("Conv", x, weight, self.weight((group * each[1],)), group=group, dilations=dilations, **window)

    def pool(self, x, shape):
        if len(shape) > 2:
            op = self.pick("MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool")
            settings = {} if "Global" in op else self.window(shape, 5)
            if settings and not any(settings["pads"]) and min(settings["kernel_shape"]) >= max(settings["strides"]):
                settings["ceil_mode"] = self.pick(0, 1)
            self.add(op, x, **settings, **({"count_include_pad": self.pick(0, 1)} if op == "AveragePool" else {}))

    def unary(self, x, shape):
        op = self.pick(*UNARY, "Clip", "Identity", "PRelu", "Pow")
        operands = {"PRelu": [(shape[-1],)], "Pow": [np.float32(self.pick(2, 3))]}.get(op, [])
        bounds = {"min": self.pick(-1, 0, 0.25), "max": self.pick(1, 6)} if op == "Clip" else {}
        self.add(op, x, *map(self.weight, operands), **bounds)

    def binary(self, x, shape):
        constant = self.weight(tuple(self.pick(1, size) for size in shape[self.random.integers(len(shape)) :]))
        operands = [x, self.pick(constant, *self.tensors)][:: self.pick(1, -1)]
        self.add(self.pick("Add", "Sub", "Mul", "Max", "Min"), *operands)

    def resize(self, x, shape):
        if len(shape) == 4:
            self.add(
                "Resize",
                x,
                scales=[1, 1, self.pick(0.5, 1, 1.5, 2, 3), self.pick(0.5, 1, 2)],
                mode=self.pick("nearest", "linear"),
                coordinate_transformation_mode=self.pick("half_pixel", "asymmetric", "align_corners"),
                nearest_mode=self.pick("floor", "ceil", "round_prefer_floor"),
            )

    def reduce(self, x, shape):
        axes = sorted({int(axis) for axis in self.random.integers(len(shape), size=2)})
        op = self.pick("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceL2")
        self.add(op, x, axes=axes, keepdims=self.pick(0, 1))

    def dense(self, x, shape):
        self.add("MatMul", x, self.pick(self.weight((shape[-1], self.pick(1, 3, 8))), *self.tensors))

    def normalize(self, x, shape):
        op = self.pick("Softmax", "LogSoftmax", "BatchNormalization", "LayerNormalization")
        if "Softmax" in op:
            self.add(op, x, axis=int(self.random.integers(len(shape))))
        elif op == "BatchNormalization" and len(shape) > 1:
            self.add(op, x, *(self.weight(shape[1:2]) for _ in range(3)), self.weight(np.ones(shape[1], np.float32)))
        elif op == "LayerNormalization" and self.graph.opset >= 17 and shape[-1] > 3:
            self.add(op, x, self.weight(shape[-1:]), self.weight(shape[-1:]))

    def move(self, x, shape):
        op, axis = self.pick("Transpose", "Reshape", "Unsqueeze", "Concat"), int(self.random.integers(len(shape)))
        if op == "Transpose":
            self.add(op, x, perm=[int(one) for one in self.random.permutation(len(shape))])
        elif op == "Reshape":
            self.add(op, x, shape=[*shape[:axis], *self.pick([-1], [2, -1], [-1, 3, 1])])
        elif op == "Unsqueeze":
            self.add(op, x, axes=[axis])
        else:
            self.add(op, x, *(self.pick(x, *self.tensors) for _ in range(self.pick(1, 2))), axis=axis)

    def index(self, x, shape):
        op, axis = self.pick("Slice", "Gather", "Pad", "Tile"), int(self.random.integers(len(shape)))
        if op == "Slice":
            self.add(op, x, starts=[self.pick(0, 1, -2)], ends=[2**62], axes=[axis], steps=[self.pick(1, 2)])
        elif op == "Gather":
            indices = self.random.integers(-shape[axis], shape[axis], self.pick((), (3,)))
            self.add(op, x, self.weight(np.asarray(indices)), axis=axis)
        elif op == "Pad":
            pads = [self.pick(0, 1) if size > 1 else 0 for size in shape * 2]
            self.add(op, x, pads=pads, mode=self.pick("constant", "edge", "reflect"), value=self.pick(None, 1.5))
        else:
            self.add(op, x, repeats=[self.pick(1, 1, 2) for _ in shape])


class _OddNetwork(_Network):
    """Half of its layers are of the kinds that exporters write less often."""

    def layers(self):
        rare = (self.activation, self.quotient, self.choice, self.gemm, self.shuffle, self.split, self.attention)
        return (*super().layers(), *rare, self.recurrent, self.statistics, self.gate)

    def activation(self, x, shape):
        op = self.pick("HardSwish", "Gelu", "Mish", "Selu", "Celu", "Sin", "Exp", "ThresholdedRelu", "Sum", "Mean")
        operands = [x, self.pick(*self.tensors), x] if op in ("Sum", "Mean") else [x]
        self.add(op, *([self.add("Tanh", x)] if op in ("Exp", "Sin") else operands))

    def quotient(self, x, shape):
        positive = self.add("Add", self.add(self.pick("Abs", "Sigmoid"), x), self.weight(np.float32(0.5)))
        op = self.pick("Div", "Div", "Sqrt", "Log", "Reciprocal")
        self.add(op, *([self.pick(x, self.weight(shape[-1:]))] if op == "Div" else []), positive)

    def choice(self, x, shape):
        """On the model's input alone, since a rounding error before a comparison may flip it."""
        mask = self.add(self.pick("Less", "Greater"), "x", self.weight(np.float32(self.pick(0, 0.3))))
        if self.pick(0, 1):
            self.add("Where", mask, x, self.pick(self.weight(()), *self.tensors))
        else:
            self.add("Mul", x, self.add("Cast", mask, to=1))

    def gemm(self, x, shape):
        axis, columns, flipped = int(self.random.integers(len(shape))), self.pick(1, 4, 7), self.pick(0, 1)
        weight = self.weight((math.prod(shape[axis:]), columns)[:: 1 - 2 * flipped])
        flat = self.add("Flatten", x, axis=axis)
        self.add("Gemm", flat, weight, self.weight((columns,)), transB=flipped, alpha=self.pick(1.0, 1.0, 0.5))

    def shuffle(self, x, shape):
        if len(shape) == 4 and shape[1] % 4 == 0:
            self.add("DepthToSpace", x, blocksize=2, mode=self.pick("DCR", "CRD"))
        elif len(shape) == 4 and shape[2] % 2 == shape[3] % 2 == 0:
            self.add("SpaceToDepth", x, blocksize=2)
        elif 1 in shape and self.pick(0, 1):
            self.add("Squeeze", x, axes=[shape.index(1)])
        elif 1 in shape:
            self.add("Expand", x, shape=[3 if size == 1 else size for size in shape])

    def split(self, x, shape):
        axis = int(self.random.integers(len(shape)))
        if shape[axis] > 1:
            self.add("Split", x, results=2, axis=axis, split=[1, shape[axis] - 1])

    def attention(self, x, shape):
        if len(shape) > 1:
            keys = self.add("Transpose", x, perm=[*range(len(shape) - 2), len(shape) - 1, len(shape) - 2])
            scores = self.add("MatMul", self.add("Tanh", x), self.add("Tanh", keys))
            self.add("MatMul", self.add("Softmax", scores, axis=len(shape) - 1), x)

    def recurrent(self, x, shape):
        if len(shape) == 3:
            (op, gates), hidden, ways = self.pick(("RNN", 1), ("GRU", 3), ("LSTM", 4)), self.pick(2, 5), self.pick(1, 2)
            sizes = [(gates * hidden, shape[2]), (gates * hidden, hidden), (2 * gates * hidden,)]
            weights = [self.weight((ways, *size)) for size in sizes]
            self.add(op, x, *weights, hidden_size=hidden, direction=("forward", "bidirectional")[ways - 1])

    def statistics(self, x, shape):
        if len(shape) > 2 and math.prod(shape[2:]) > 3 and self.pick(0, 1):
            self.add("InstanceNormalization", x, self.weight(shape[1:2]), self.weight(shape[1:2]), epsilon=0.01)
        elif len(shape) == 4:
            self.add("LRN", x, size=3, alpha=0.1)
        else:
            self.add("CumSum", x, axis=int(self.random.integers(len(shape))), reverse=self.pick(0, 1))

    def gate(self, x, shape):
        if len(shape) > 2:
            self.add("Mul", x, self.add("Sigmoid", self.add("GlobalAveragePool", x)))
