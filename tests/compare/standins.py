"""A small network, and SYNTHETIC devices that run it with noise, faults and bad habits."""

import numpy as np

from npufit.graph.constants import run_node
from npufit.numerics.samples import random_inputs
from npufit.toolchain.seam import Outcome, Toolchain
from tests.support import graph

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


def exact(values):
    return values


def half(values):
    return values.astype(np.float16).astype(np.float32)


def eight_bit(values):
    step = np.abs(values).max() / 127 or 1
    return (np.rint(values / step) * step).astype(np.float32)


def hiss(values):
    """8-bit noise on no grid."""
    noise = np.random.default_rng(values.size).normal(0, np.abs(values).max() / 255, values.shape)
    return (values + noise).astype(np.float32)


def tensors_of(subject, feeds=None, noise=exact, **faults):
    """Every tensor. Each keyword names a node, and gives a function that spoils its result."""
    values = dict(random_inputs(subject) if feeds is None else feeds)
    for node in subject.nodes:
        given = [None if not name else values[name] if name in values else subject.value(name) for name in node.inputs]
        for name, result in zip(node.outputs, run_node(node, given, subject.opsets)):
            result = np.asarray(faults.get(node.name, exact)(result), result.dtype)
            values[name] = noise(result) if result.dtype == np.float32 else result
    return {name: value for name, value in values.items() if name in subject.producers}


class StandIn(Toolchain):
    name, platform = "stand-in", "runner"

    def __init__(self, noise=exact, faults=None, *, fused=(), most_outputs=None, prepare=exact):
        """With `fused`, the faults strike only when all those nodes are there and none but the last is exposed."""
        super().__init__()
        self.noise, self.faults, self.fused = noise, faults or {}, fused
        self.most_outputs, self.prepare = most_outputs, prepare

    def _call(self, subject, feeds, scratch, dump_layers):
        if self.most_outputs and len(subject.outputs) > self.most_outputs:
            return Outcome("crash", "too many outputs")
        nodes = [subject.node(name) for name in self.fused]
        is_fused = all(nodes) and not any(node.outputs[0] in subject.outputs for node in nodes[:-1])
        feeds = {name: self.prepare(value) if name == "x" else value for name, value in feeds.items()}
        values = tensors_of(subject, feeds, self.noise, **(self.faults if is_fused else {}))
        return Outcome("ok", outputs={name: values[name] for name in subject.outputs})
