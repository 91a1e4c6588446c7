"""Vector-Jacobian products: the gradient of an operator's operand, from those of its results.

They serve to weigh noise, so a pool's border and a Resize's alignment are only approximated.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto, helper

from npufit.graph import Array, Op, UnknownError, cut
from npufit.graph.op_types import COPIES, RELABELS
from npufit.graph.parameters import window_spans
from npufit.graph.runtime import CpuSession
from npufit.numerics.reference import Reference

_NUDGE = 2.0**-7  # for the slope of an activation, whose bends are about 1 wide
_EXACT_INDICES = 2**24  # in float32


class Kernels:
    """The sessions that the products need, each started once."""

    def __init__(self) -> None:
        self._alone: dict[Op, Reference] = {}
        self._adjoints: dict[Op, CpuSession] = {}

    def alone(self, op: Op) -> Reference:
        if op not in self._alone:
            self._alone[op] = Reference(cut(op.graph, [op.node], [tensor.name for tensor in op.outputs]))
        return self._alone[op]

    def adjoint(self, op: Op) -> CpuSession:
        """A ConvTranspose for a Conv and the reverse, from `g` and the weights `w` to `x`."""
        if op not in self._adjoints:
            attrs = {key: op.attrs[key] for key in ("strides", "dilations", "pads", "group")}
            if op.type == "Conv":
                sizes, results, pads = op.inputs[0].shape[2:], op.output.shape[2:], attrs["pads"]
                sides = zip(sizes, results, attrs["strides"], window_spans(op.attrs), pads, pads[len(sizes) :])
                attrs["output_padding"] = [n + a + b - (m - 1) * step - span for n, m, step, span, a, b in sides]
            node = helper.make_node("ConvTranspose" if op.type == "Conv" else "Conv", ["g", "w"], ["x"], **attrs)
            g, w, x = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in "gwx")
            body = helper.make_graph([node], "adjoint", [g, w], [x])
            self._adjoints[op] = CpuSession(helper.make_model(body, opset_imports=[helper.make_opsetid("", 13)]))
        return self._adjoints[op]


@dataclass(frozen=True)
class BackwardStep:
    """One operator on one sample, on the way back."""

    op: Op
    values: Mapping[str, Array]  # of the run-time tensors
    gradients: list[Array]  # of its results
    kernels: Kernels

    def operand(self, index: int) -> Array:
        tensor = self.op.inputs[index]
        return tensor.value if tensor.is_constant else self.values[tensor.name]

    @property
    def x(self) -> Array:
        return self.operand(0)

    @property
    def y(self) -> Array:
        return self.values[self.op.output.name]

    @property
    def g(self) -> Array:
        return self.gradients[0]

    def rerun(self, first: Array) -> list[Array]:
        """The results for another first operand."""
        feeds = {name: self.values[name] for name in self.op.node.reads if name in self.values}
        return list(self.kernels.alone(self.op)(feeds | {self.op.inputs[0].name: np.asarray(first)}).values())


# The result may still have the axes that the operand was broadcast along.
Product = Callable[[BackwardStep, int], Array]


def operand_gradient(step: BackwardStep, index: int) -> Array:
    """Raises UnknownError where no product is known."""
    op = step.op
    product = _OF_ANY_OPERAND.get(op.type) or (_OF_FIRST_OPERAND.get(op.type) if index == 0 else None)
    if product is None:
        raise UnknownError(f"the derivative of {op.type} is not known")
    gradient, shape = np.asarray(product(step, index)), step.operand(index).shape
    if gradient.shape != shape:
        gradient = np.broadcast_to(gradient, np.broadcast_shapes(gradient.shape, shape))
        padded = (1,) * (gradient.ndim - len(shape)) + shape
        gradient = gradient.sum(tuple(axis for axis, size in enumerate(padded) if size == 1)).reshape(shape)
    return np.asarray(gradient, np.float32)


def _convolution(s: BackwardStep, _: int) -> Array:
    return np.asarray(s.kernels.adjoint(s.op).run(["x"], {"g": s.g, "w": s.operand(1)})[0])


def _matmul(s: BackwardStep, index: int) -> Array:
    a, b, g = s.x, s.operand(1), s.g
    if b.ndim == 1:
        b, g = b[:, None], g[..., None]
    if a.ndim == 1:
        a, g = a[None], g[..., None, :]
    gradient: Array = g @ b.swapaxes(-1, -2) if index == 0 else a.swapaxes(-1, -2) @ g
    return gradient[..., 0] if index and s.operand(1).ndim == 1 else gradient


def _gemm(s: BackwardStep, index: int) -> Array:
    attrs = s.op.attrs
    if index == 2:
        return np.asarray(s.g * attrs["beta"])
    a, b = (s.x.T if attrs["transA"] else s.x), (s.operand(1).T if attrs["transB"] else s.operand(1))
    gradient: Array = attrs["alpha"] * (a.T @ s.g if index else s.g @ b.T)
    return gradient.T if attrs["transB" if index else "transA"] else gradient


def _einsum(s: BackwardStep, index: int) -> Array:
    operands, result = s.op.attrs["equation"].replace(" ", "").split("->")
    terms = operands.split(",")
    others = [at for at in range(len(terms)) if at != index]
    equation = f"{','.join([result, *(terms[at] for at in others)])}->{terms[index]}"
    return np.asarray(np.einsum(equation, s.g, *map(s.operand, others), optimize=True))


def _copies(s: BackwardStep, _: int) -> Array:
    """Runs the operator on the values' own positions, to see where each went. Padding is at position 0."""
    if s.x.size >= _EXACT_INDICES:
        raise UnknownError("float32 cannot number so many values")
    results = s.rerun(np.arange(1, s.x.size + 1, dtype=s.x.dtype).reshape(s.x.shape))
    sources = results[0] if s.op.type != "Pad" or not s.op.attrs["value"] else results[0] - s.rerun(0 * s.x)[0]
    return np.bincount(sources.astype(np.intp).ravel(), s.g.ravel(), s.x.size + 1)[1:].reshape(s.x.shape)


def _concat(s: BackwardStep, index: int) -> Array:
    axis = s.op.attrs["axis"]
    start = sum(s.operand(before).shape[axis] for before in range(index))
    return s.g[(*[slice(None)] * axis, slice(start, start + s.operand(index).shape[axis]))]


def _top_k(s: BackwardStep, _: int) -> Array:
    gradient = np.zeros_like(s.x)
    np.put_along_axis(gradient, s.values[s.op.outputs[1].name], s.g, s.op.attrs["axis"])
    return gradient


def _resize(s: BackwardStep, index: int) -> Array:
    if s.op.attrs["mode"] == "nearest":
        return _copies(s, index)
    gradient = s.g
    for axis, (size, resized) in enumerate(zip(s.x.shape, s.y.shape)):
        if size != resized:
            sources = np.clip((np.arange(resized) + 0.5) * size / resized - 0.5, 0, size - 1)
            shares = np.maximum(0, 1 - np.abs(sources[:, None] - np.arange(size))).astype(np.float32)
            gradient = np.moveaxis(np.moveaxis(gradient, axis, -1) @ shares, -1, axis)
    return gradient


def _pool(s: BackwardStep, _: int) -> Array:
    attrs, sizes = s.op.attrs, s.x.shape[2:]
    margins = [(0, 0), (0, 0), *zip(attrs["pads"][: len(sizes)], window_spans(attrs))]
    padded = np.pad(s.x, margins, constant_values=-np.inf)
    gradient = np.zeros_like(padded)
    left = s.g / math.prod(attrs["kernel_shape"]) if s.op.type == "AveragePool" else s.g
    for tap in _taps(s):
        if s.op.type == "AveragePool":
            gradient[tap] += left
        else:  # the first of equal values takes it all
            taken = left * (padded[tap] == s.y)
            gradient[tap] += taken
            left = left - taken
    return gradient[tuple(slice(begin, begin + size) for (begin, _), size in zip(margins, s.x.shape))]


def _taps(s: BackwardStep) -> Iterator[tuple[slice, ...]]:
    """For each place in the window, the padded operand's values that are there."""
    attrs = s.op.attrs
    for offsets in itertools.product(*map(range, attrs["kernel_shape"])):
        sides = zip(offsets, attrs["dilations"], attrs["strides"], s.y.shape[2:])
        yield slice(None), slice(None), *(slice(at * gap, at * gap + n * step, step) for at, gap, step, n in sides)


def _kept(s: BackwardStep, reduced: Array) -> Array:
    """A reduction's result, or its gradient, with the axes that it lost."""
    axes = range(2, s.x.ndim) if s.op.type.startswith("Global") else s.op.attrs["axes"]
    return reduced.reshape([1 if axis in axes else size for axis, size in enumerate(s.x.shape)])


def _extreme(s: BackwardStep, _: int) -> Array:
    winners = s.x == _kept(s, s.y)
    axes = tuple(axis for axis, size in enumerate(_kept(s, s.y).shape) if size == 1)
    return np.asarray(winners * (_kept(s, s.g) / winners.sum(axes, np.float32, keepdims=True)))


def _normalization(s: BackwardStep, _: int) -> Array:
    kind, x, gain = s.op.type, s.x, s.operand(1)
    if kind in ("InstanceNormalization", "GroupNormalization"):
        groups = s.op.attrs["num_groups"] if kind == "GroupNormalization" else x.shape[1]
        g = (s.g.reshape(len(x), gain.size, -1) * gain[:, None]).reshape(len(x), groups, -1)
    else:
        g = (s.g * gain).reshape(*x.shape[: s.op.attrs["axis"]], -1)
    x = x.reshape(g.shape)
    if kind != "RMSNormalization":
        x, g = x - x.mean(-1, keepdims=True), g - g.mean(-1, keepdims=True)
    variance = (x * x).mean(-1, keepdims=True) + s.op.attrs["epsilon"]
    return np.reshape((g - x * ((g * x).mean(-1, keepdims=True) / variance)) / np.sqrt(variance), s.x.shape)


def _batch_normalization(s: BackwardStep, _: int) -> Array:
    gain = s.operand(1) / np.sqrt(s.operand(4) + s.op.attrs["epsilon"])
    return np.asarray(s.g * gain.reshape(-1, *[1] * (s.x.ndim - 2)))


def _unit_length(s: BackwardStep, _: int) -> Array:
    axis, order = s.op.attrs["axis"], s.op.attrs["p"]
    outward = s.y if order == 2 else np.sign(s.y)
    lengths = np.linalg.norm(s.x, order, axis, keepdims=True)
    return np.asarray((s.g - outward * (s.g * s.y).sum(axis, keepdims=True)) / lengths)


def _clip(s: BackwardStep, _: int) -> Array:
    return np.asarray(s.g * (s.x == s.y))


def _activation(s: BackwardStep, _: int) -> Array:
    """By central differences, on ONNX Runtime's own kernel."""
    return np.asarray(s.g * (s.rerun(s.x + _NUDGE)[0] - s.rerun(s.x - _NUDGE)[0]) * (0.5 / _NUDGE))


_ACTIVATIONS = (
    *("Celu", "Elu", "FastGelu", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Mish", "PRelu", "QuickGelu", "Selu"),
    *("Softplus", "Softsign", "Swish", "Sin", "Cos", "Atan", "Sinh", "Cosh", "Asinh"),
)
_NORMALIZATIONS = ("LayerNormalization", "RMSNormalization", "InstanceNormalization", "GroupNormalization")

_OF_FIRST_OPERAND: dict[str, Product] = {
    **dict.fromkeys((*COPIES, "Pad", "Trilu", "Compress"), _copies),
    **dict.fromkeys((*RELABELS, "Cast"), lambda s, _: s.g.reshape(s.x.shape)),
    **dict.fromkeys(_ACTIVATIONS, _activation),
    **dict.fromkeys(_NORMALIZATIONS, _normalization),
    **dict.fromkeys(("Conv", "ConvTranspose"), _convolution),
    **dict.fromkeys(("MaxPool", "AveragePool"), _pool),
    **dict.fromkeys(("ReduceMax", "ReduceMin", "GlobalMaxPool"), _extreme),
    **dict.fromkeys(("ReduceMean", "GlobalAveragePool"), lambda s, _: _kept(s, s.g) * (s.y.size / s.x.size)),
    "Abs": lambda s, _: s.g * np.sign(s.x),
    "BatchNormalization": _batch_normalization,
    "Clip": _clip,
    "Erf": lambda s, _: s.g * np.exp(-np.minimum(s.x * s.x, 30)) * (2 / math.sqrt(math.pi)),
    "Exp": lambda s, _: s.g * s.y,
    "Log": lambda s, _: s.g / s.x,
    "LogSoftmax": lambda s, _: s.g - np.exp(s.y) * s.g.sum(s.op.attrs["axes"], keepdims=True),
    "LpNormalization": _unit_length,
    "Neg": lambda s, _: -s.g,
    "Pow": lambda s, _: s.g * s.operand(1).astype(np.float32) * s.x ** (s.operand(1).astype(np.float32) - 1),
    "Reciprocal": lambda s, _: -s.g * s.y * s.y,
    "ReduceL1": lambda s, _: _kept(s, s.g) * np.sign(s.x),
    "ReduceL2": lambda s, _: _kept(s, s.g / s.y) * s.x,
    "ReduceLogSumExp": lambda s, _: _kept(s, s.g) * np.exp(s.x - _kept(s, s.y)),
    "ReduceSum": lambda s, _: _kept(s, s.g),
    "ReduceSumSquare": lambda s, _: _kept(s, s.g) * 2 * s.x,
    "Relu": lambda s, _: s.g * (s.x > 0),
    "Resize": _resize,
    "Sigmoid": lambda s, _: s.g * s.y * (1 - s.y),
    "Softmax": lambda s, _: s.y * (s.g - (s.g * s.y).sum(s.op.attrs["axes"], keepdims=True)),
    "Split": lambda s, _: np.concatenate(s.gradients, s.op.attrs["axis"]),
    "Sqrt": lambda s, _: s.g / (2 * s.y),
    "Tanh": lambda s, _: s.g * (1 - s.y * s.y),
    "TopK": _top_k,
    "Transpose": lambda s, _: s.g.transpose(np.argsort(s.op.attrs["perm"])),
}

_OF_ANY_OPERAND: dict[str, Product] = {
    **dict.fromkeys(("Add", "Sum"), lambda s, _: s.g),
    **dict.fromkeys(("Max", "Min"), lambda s, index: s.g * (s.operand(index) == s.y)),
    "Concat": _concat,
    "Div": lambda s, index: (-s.g * s.y if index else s.g) / s.operand(1),
    "Einsum": _einsum,
    "Gemm": _gemm,
    "MatMul": _matmul,
    "Mean": lambda s, _: s.g / len(s.op.inputs),
    "Mul": lambda s, index: s.g * s.operand(1 - index),
    "Sub": lambda s, index: -s.g if index else s.g,
    "Where": lambda s, index: s.g * (s.x if index == 1 else ~s.x),
}
