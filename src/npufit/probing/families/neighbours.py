"""Operators that compilers fuse, and look-alikes that they must not."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from npufit.graph import Shape
from npufit.probing.case import CaseBuilder, require
from npufit.probing.families.elementwise import smaller
from npufit.probing.families.registry import FAMILIES, Build, CaseFamily
from npufit.probing.families.statistics import batch_norm
from npufit.probing.families.windows import convolve

# Adds one operator to a tensor, in one of three variants.
StepBuilder = Callable[[CaseBuilder, str, int], str]
_SIZES = {"batch": (1, 2), "channels": (4, 3, 16), "height": (6, 9), "width": (8, 5, 20)}


def _plain(op: str, *variants: dict[str, Any]) -> StepBuilder:
    return lambda model, x, variant: model.op(op, x, **(variants[variant % len(variants)] if variants else {}))


def _arithmetic(op: str, *, is_constant: bool) -> StepBuilder:
    def link(model: CaseBuilder, x: str, variant: int) -> str:
        broadcasts = ("channel", "scalar", "row") if is_constant else ("none", "channel", "row")
        values = model.values(smaller(model.shape(x), broadcasts[variant]), "positive" if op == "Div" else "distinct")
        return model.op(op, x, model.operand(values, is_constant))

    return link


def _conv(model: CaseBuilder, x: str, variant: int) -> str:
    require(len(model.shape(x)) == 4)
    variants: list[dict[str, Any]] = [{}, {"kernel": 1, "bias": False}, {"groups": "depthwise", "stride": 2}]
    return convolve(model, x, **variants[variant])


def _product(op: str) -> StepBuilder:
    def link(model: CaseBuilder, x: str, variant: int) -> str:
        inner = model.shape(x)[-1]
        weight = model.weight((inner, 6), inner, is_constant=variant != 1)
        return model.op(op, x, weight, model.constant(model.values([6], "distinct")) if op == "Gemm" else "")

    return link


def _conv_transpose(model: CaseBuilder, x: str, variant: int) -> str:
    channels = model.shape(x)[1]
    return model.op("ConvTranspose", x, model.weight((channels, 4, 2 + variant, 2 + variant), channels), strides=[2, 2])


def _pool(op: str) -> StepBuilder:
    windows = [([2, 2], [2, 2], [0] * 4), ([3, 3], [1, 1], [1] * 4), ([3, 3], [2, 2], [0] * 4)]
    return _plain(
        op, *({"kernel_shape": kernel, "strides": strides, "pads": pads} for kernel, strides, pads in windows)
    )


def _transpose(model: CaseBuilder, x: str, variant: int) -> str:
    orders = [(0, 1, 3, 2), (0, 2, 3, 1), (0, 3, 1, 2)]
    return model.op("Transpose", x, perm=orders[variant] if len(model.shape(x)) == 4 else (1, 0))


def _pad(model: CaseBuilder, x: str, variant: int) -> str:
    settings: list[dict[str, Any]] = [{}, {"value": 1.5}, {"mode": "reflect"}]
    return model.op("Pad", x, pads=[0, 0, 1, 2, 0, 0, 2, 1], **settings[variant])


_LINKS: dict[str, StepBuilder] = {
    **{op: _plain(op) for op in ("Relu", "Sigmoid", "Tanh", "Neg")},
    **{op: _arithmetic(op, is_constant=False) for op in ("Add", "Mul", "Sub")},
    **{f"{op} constant": _arithmetic(op, is_constant=True) for op in ("Add", "Mul", "Sub", "Div")},
    **{op: _product(op) for op in ("MatMul", "Gemm")},
    **{op: _pool(op) for op in ("MaxPool", "AveragePool")},
    "Clip": _plain("Clip", {"min": 0.0, "max": 1.5}, {"min": -1.0, "max": 1.0}, {"min": 0.0, "max": 6.0}),
    "LeakyRelu": _plain("LeakyRelu", {"alpha": 0.3}, {"alpha": 0.1}),
    "HardSigmoid": _plain("HardSigmoid", {}, {"alpha": 1 / 6}),
    "Softmax": _plain("Softmax", {"axis": -1}, {"axis": 1}, {"axis": -2}),
    "Reshape": lambda model, x, variant: model.op("Reshape", x, shape=(1, -1, *model.shape(x)[-1:][: variant % 2])),
    "Concat": lambda model, x, variant: model.op("Concat", x, model.input(model.shape(x)), axis=(1, -1, -2)[variant]),
    "Resize": _plain("Resize", *({"scales": [1, 1, 2, 2], "mode": mode} for mode in ("nearest", "linear"))),
    "BatchNormalization": lambda model, x, variant: batch_norm(model, x),
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "Pad": _pad,
    "Transpose": _transpose,
}
_ACTIVATIONS = ("Relu", "Clip", "LeakyRelu", "Sigmoid", "Tanh", "HardSigmoid")
_FOLDED = ("Add", "Mul", "Add constant", "Mul constant", "Sub constant", "Div constant", "BatchNormalization")
_POOLS = ("MaxPool", "AveragePool")
# Each of the first is followed by each of the second.
_NEIGHBOURS = (
    (("Conv", "Gemm", "MatMul"), (*_ACTIVATIONS, *_FOLDED, "Transpose", "Reshape", "Softmax", "Concat")),
    (("Conv",), (*_POOLS, "Conv", "Pad", "Resize", "Sub")),
    (("ConvTranspose",), ("Relu", "Clip", "Add constant", "BatchNormalization")),
    (("Add", "Mul", "BatchNormalization", "Add constant", "Mul constant"), (*_ACTIVATIONS[:4], *_FOLDED[:4], "Conv")),
    (("Sub", "Concat", *_POOLS, "Resize"), ("Relu", "Clip", "Add", "Conv")),
    (("Pad", "Relu", "Transpose"), ("Conv", *_POOLS)),
    (("Transpose",), ("Transpose", "MatMul", "Softmax", "Reshape", "Add", "Relu")),
    (("Mul constant", "Div constant"), ("Softmax", "MatMul")),
    (("Relu", "Sigmoid", "Neg", "Softmax"), ("Clip", "Add", "Add constant", "Mul", "Transpose", "MatMul")),
)


def _pair(first: str, second: str, model: CaseBuilder, op: str, shape: Shape, variants: tuple[int, int]) -> str:
    x = model.input((shape[0] * shape[1], shape[-1]) if first == "Gemm" else shape)
    return _LINKS[second](model, _LINKS[first](model, x, variants[0]), variants[1])


def _gate(activation: str, model: CaseBuilder, op: str, shape: Shape, settings: dict[str, float]) -> str:
    x = model.input(shape)
    return model.op("Mul", x, model.op(activation, x, **settings))


def _gelu(model: CaseBuilder, op: str, shape: Shape, divisor: float, offset: float, half: float, order: str) -> str:
    """x * (Erf(x / divisor) + offset) * half, which is Gelu only for sqrt(2), 1 and 0.5."""
    x = model.input(shape)
    shifted = model.op("Add", model.op("Erf", model.op("Div", x, model.constant(divisor))), model.constant(offset))
    if order == "half last":
        return model.op("Mul", model.op("Mul", x, shifted), model.constant(half))
    if order == "half first":
        return model.op("Mul", model.op("Mul", x, model.constant(half)), shifted)
    return model.op("Mul", x, model.op("Mul", shifted, model.constant(half)))


def _hard_swish(model: CaseBuilder, op: str, shape: Shape, offset: float, top: float) -> str:
    x = model.input(shape)
    clipped = model.op("Clip", model.op("Add", x, model.constant(offset)), min=0.0, max=top)
    return model.op("Div", model.op("Mul", x, clipped), model.constant(6.0))


def _layer_norm(model: CaseBuilder, op: str, shape: Shape, axis: int, power: float, epsilon: float) -> str:
    x = model.input(shape, "distinct")
    centred = model.op("Sub", x, model.op("ReduceMean", x, axes=[axis]))
    spread = model.op("ReduceMean", model.op("Pow", centred, model.constant(power)), axes=[axis])
    return model.op("Div", centred, model.op("Sqrt", model.op("Add", spread, model.constant(epsilon))))


def _transposed_product(model: CaseBuilder, op: str, shape: Shape, axes: int) -> str:
    sizes, order = shape[-axes:], (*range(axes - 2), axes - 1, axes - 2)
    return model.op("MatMul", model.input(sizes), model.op("Transpose", model.input(sizes, "unit"), perm=order))


def _shuffle(model: CaseBuilder, op: str, shape: Shape, groups: int, perm: tuple[int, ...]) -> str:
    batch, channels, *plane = shape
    split = model.op(
        "Reshape", model.input((batch, groups * channels, *plane)), shape=(batch, groups, channels, *plane)
    )
    return model.op("Reshape", model.op("Transpose", split, perm=perm), shape=(batch, -1, *plane))


def _add(name: str, ops: str, build: Build, draws: int, *, is_brief: bool = False, **options: Sequence[Any]) -> None:
    FAMILIES[name] = CaseFamily(name, tuple(ops.split()), build, options | _SIZES | {"opset": (13,)}, draws, is_brief)


def _register() -> None:
    for firsts, seconds in _NEIGHBOURS:
        for first, second in itertools.product(firsts, seconds):
            ops, variants = f"{first} {second}".replace(" constant", ""), [*itertools.product(range(3), repeat=2)]
            draws = 3 if {first, second} & {"Conv", "Pad", "Softmax"} else 1
            _add(f"{first} > {second}", ops, partial(_pair, first, second), draws, is_brief=True, variants=variants)
    slopes: tuple[dict[str, float], ...] = ({"alpha": 1 / 6}, {}, {"alpha": 0.5}, {"alpha": 1 / 6, "beta": 0.2})
    _add("x * Sigmoid(x)", "Sigmoid Mul", partial(_gate, "Sigmoid"), 2, is_brief=True, settings=({},))
    _add("x * HardSigmoid(x)", "HardSigmoid Mul", partial(_gate, "HardSigmoid"), 4, settings=slopes)
    for order in ("half last", "half first", "half inside"):
        constants: dict[str, Any] = {"divisor": (math.sqrt(2), 3.0, 0.7), "offset": (1.0, 2.0), "half": (0.5, 0.8)}
        _add(f"Gelu, {order}", "Div Erf Add Mul", partial(_gelu, order=order), 3, **constants)
    _add("HardSwish spelled out", "Add Clip Mul Div", _hard_swish, 2, offset=(3.0, 1.0), top=(6.0, 4.0))
    moments: dict[str, Any] = {"axis": (-1, 1), "power": (2.0, 4.0), "epsilon": (1e-3, 3.0)}
    _add("LayerNormalization spelled out", "ReduceMean Sub Pow Add Sqrt Div", _layer_norm, 2, **moments)
    _add("x @ Transpose(y)", "Transpose MatMul", _transposed_product, 2, axes=(3, 2, 4))
    _add("Channel shuffle", "Reshape Transpose", _shuffle, 3, groups=(2, 3), perm=((0, 2, 1, 3, 4), (0, 2, 1, 4, 3)))


_register()
