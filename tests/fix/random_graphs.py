"""Seeded random networks over the operators that real models use, with awkward sizes and attributes."""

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


def random_graph(seed):
    graph = _Network(np.random.default_rng(seed)).build()
    try:
        run(graph, random_inputs(graph))
    except RunError:  # valid ONNX that ONNX Runtime has no kernel for, such as a pool over four axes
        return random_graph(seed + 1_000_003)
    return graph


class _Network:
    def __init__(self, random):
        self.random = random
        shape = (self.pick(1, 1, 1, 2), *(int(size) for size in random.integers(1, 13, self.pick(1, 2, 3, 3, 3, 3, 4))))
        self.graph = Graph((), {"x": TensorType(1, shape)}, (), {}, {"": self.pick(11, 13, 13, 17, 18, 21)})
        self.tensors = ["x"]

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def build(self):
        layers = (self.conv, self.pool, self.unary, self.binary, self.resize, self.reduce, self.dense, self.move)
        wanted = self.random.integers(2, 9)
        while len(self.tensors) <= wanted:
            x = self.pick(*self.tensors[-2:], self.tensors[-1])
            self.pick(*layers, self.index, self.normalize)(x, self.graph.type(x).shape)
        outputs = list(dict.fromkeys([self.tensors[-1], self.pick(*self.tensors[1:])]))
        return self.graph.copy(nodes=ancestors(self.graph, outputs), outputs=outputs)

    def weight(self, value):
        name = self.graph.fresh_name("w")
        array = (self.random.standard_normal(value) * 0.4).astype(np.float32) if isinstance(value, tuple) else value
        self.graph.add_weight(name, Weight(np.asarray(array)))
        return name

    def add(self, op, *inputs, **settings):
        """Settings that are not valid for the shapes at hand are simply skipped."""
        inputs, name = list(inputs), self.graph.fresh_name(op.lower())
        for index, key in parameter_positions(op, self.graph.opset).items():
            value = settings.pop(key, () if key == "roi" else None)
            given = "" if value is None else self.weight(parameter_array(key, value, np.dtype(np.float32)))
            inputs.insert(index, given)
        while not inputs[-1]:
            inputs.pop()
        node = Node.make(name, op, inputs, [f"{name}_out"], settings)
        try:
            self.graph.copy().add(node, (len(self.graph.positions),))
        except InputError:
            return
        self.graph.add(node, (len(self.graph.positions),))
        result = self.graph.type(node.outputs[0])
        if result.dims and 0 < result.size <= MAX_ELEMENTS:
            self.tensors.append(node.outputs[0])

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
