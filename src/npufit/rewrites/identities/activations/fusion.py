"""Activations that an exporter has spelt out, recognised by their curve and written as vendors expect them."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from npufit.graph import Array, Op, Tensor
from npufit.rewrites.builder import Builder
from npufit.rewrites.identities.activations.smooth import erf_gelu, tanh_gelu
from npufit.rewrites.identities.shared.arithmetic import uniform_value
from npufit.rewrites.identities.shared.regions import Region, regions, sources
from npufit.rewrites.reasons import Declined
from npufit.rewrites.registry import Grade, found, require, rewrite

# Dense where activations bend, and far enough out to meet any Clip.
_SIZES = np.concatenate([np.geomspace(1e-4, 0.1, 8), np.linspace(0.13, 9, 90), np.geomspace(10, 1e30, 30)])
_POINTS = np.concatenate([-_SIZES[::-1], [0], _SIZES])
_EXP_OVERFLOWS_FROM = 80
_TOLERANCE = 4e-6  # constants such as the root of 2 are often written with six digits
_erf = np.vectorize(math.erf, otypes=[float])


def _sigmoid(x: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -x)))


def _gelu(x: Array) -> Array:
    return np.asarray(x * (1 + _erf(x / math.sqrt(2))) / 2)


_OPERATORS: dict[str, Callable[..., Any]] = {
    **{"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide, "Pow": np.power, "Neg": np.negative},
    **{"Max": np.maximum, "Min": np.minimum, "Abs": np.abs, "Exp": np.exp, "Log": np.log, "Tanh": np.tanh},
    **{"Greater": np.greater, "GreaterOrEqual": np.greater_equal, "Less": np.less, "LessOrEqual": np.less_equal},
    **{"Where": np.where, "Erf": _erf, "Sigmoid": _sigmoid, "Reciprocal": np.reciprocal},
    **{"Relu": lambda x: np.maximum(x, 0), "Softplus": lambda x: np.logaddexp(0, x)},
}
_PARTS = (*_OPERATORS, "Clip", "HardSigmoid")
_CURVES: dict[str, Array] = {
    "Gelu": _gelu(_POINTS),
    "TanhGelu": _POINTS * (1 + np.tanh(math.sqrt(2 / math.pi) * (_POINTS + 0.044715 * _POINTS**3))) / 2,
    "HardSwish": _POINTS * np.clip(_POINTS / 6 + 0.5, 0, 1),
    "HardSigmoid": np.clip(_POINTS / 6 + 0.5, 0, 1),
    "Mish": _POINTS * np.tanh(np.logaddexp(0, _POINTS)),
    "Softplus": np.logaddexp(0, _POINTS),
    "Softsign": _POINTS / (1 + np.abs(_POINTS)),
    "Swish": _POINTS * _sigmoid(_POINTS),
    "Sigmoid": _sigmoid(_POINTS),
    "Tanh": np.tanh(_POINTS),
    "Relu": np.maximum(_POINTS, 0),
}


@rewrite(*_PARTS, grade=Grade.ROUNDING)
def fuse_activation(op: Op, g: Builder) -> Tensor:
    """Gelu, HardSwish, Mish, Swish, Elu, LeakyRelu and others, spelt out in any order = the one operator"""
    region = _region(op, g, _operator_for, "it is not part of a known activation")
    region.require_original()
    name, settings = found(_operator_for(region.value), "it is not part of a known activation")
    return g.op(name, region.source, **settings)


@rewrite("Erf", "Div", "Mul", grade=Grade.ROUNDING)
def gelu_to_usual_order(op: Op, g: Builder) -> Tensor:
    """GELU spelt out in any order = Div by the root of 2, Erf, Add 1, Mul by x, Mul by 0.5, which vendors fuse"""
    return erf_gelu(g, _region(op, g, _is_curve("Gelu"), "it is not part of a GELU").source)


@rewrite("Erf", "Div", "Mul", "Add", grade=Grade.ROUNDING)
def erf_gate_to_gelu(op: Op, g: Builder) -> Tensor:
    """c * x * (Erf(a * x) + b) = p * GELU(k * x) + q * x, so that a vendor's GELU fusion is right to fire"""
    for x in sources(op, _PARTS) if op.output.is_float else ():
        for region in regions(op, x, _POINTS, _evaluate, lambda _: True):
            erfs = [one for one in region.members if one.type == "Erf"]
            fit = _as_scaled_gelu(region, erfs[0]) if len(erfs) == 1 and not _has_guard(region) else None
            if fit:
                stretch, gain, slope = fit
                require(abs(stretch - 1) > _TOLERANCE or slope or abs(gain - 1) > _TOLERANCE, "it is a true GELU")
                g.absorb(*region.members)
                result = g.affine(erf_gelu(g, g.affine(x, stretch)), gain)
                return g.add(result, g.mul(x, slope)) if slope else result
    raise Declined("it is not part of an x * (Erf(a * x) + b)")


@rewrite("Tanh", "Pow", "Gelu", "FastGelu", grade=Grade.APPROXIMATE)
def tanh_gelu_to_erf(op: Op, g: Builder) -> Tensor:
    """GELU's tanh form is within 0.0005 of its Erf form"""
    if op.type in ("Gelu", "FastGelu"):
        require(op.type == "FastGelu" or op.attrs.get("approximate") == "tanh", "it is the Erf form already")
        return erf_gelu(g, g.affine(op.inputs[0], offset=op.input(1)))
    return erf_gelu(g, _region(op, g, _is_curve("TanhGelu"), "it is not part of a GELU in tanh form").source)


@rewrite("Erf", "Gelu", grade=Grade.APPROXIMATE)
def erf_gelu_to_tanh(op: Op, g: Builder) -> Tensor:
    """GELU's Erf form is within 0.0005 of its tanh form"""
    if op.type == "Gelu":
        require(op.attrs.get("approximate") != "tanh", "it is the tanh form already")
        return tanh_gelu(g, op.inputs[0])
    return tanh_gelu(g, _region(op, g, _is_curve("Gelu"), "it is not part of a GELU").source)


def _region(op: Op, g: Builder, is_wanted: Callable[[Array], object], reason: str) -> Region[Array]:
    for x in sources(op, _PARTS):
        for region in regions(op, x, _POINTS, _evaluate, is_wanted) if x.is_float else ():
            if len(region.members) > 1 and region.members[-1].output.is_float and not _has_guard(region):
                g.absorb(*region.members)
                return region
    raise Declined(reason)


def _evaluate(op: Op, values: Mapping[str, Array]) -> Array | None:
    if op.type not in _PARTS or op.output.shape != op.variables[0].shape:
        return None
    operands: list[Any] = [uniform_value(x) if x.is_constant else values[x.root] for x in op.inputs]
    if any(operand is None for operand in operands) or (op.type in ("Max", "Min") and len(operands) != 2):
        return None
    with np.errstate(all="ignore"):
        if op.type == "Clip":
            return np.asarray(np.clip(operands[0], op.attrs["min"], op.attrs["max"]))
        if op.type == "HardSigmoid":
            return np.asarray(np.clip(operands[0] * op.attrs["alpha"] + op.attrs["beta"], 0, 1))
        return np.asarray(_OPERATORS[op.type](*operands))


def _agrees(values: Array, curve: Array) -> bool:
    # An Exp that overflows leaves points undefined; a form that has a value there is only better.
    defined = np.isfinite(values) | (np.abs(_POINTS) < _EXP_OVERFLOWS_FROM)
    return bool(np.allclose(values[defined], curve[defined], _TOLERANCE, _TOLERANCE / 4))


def _has_guard(region: Region[Array]) -> bool:
    """Whether an operator changes next to nothing, such as + 1e-7. It may keep a later Log or Div from zero."""
    steps = ((region.values[one.variables[0].root], region.values[one.output.root]) for one in region.members)
    return any(_agrees(after, before) and not np.array_equal(after, before, equal_nan=True) for before, after in steps)


def _is_curve(name: str) -> Callable[[Array], bool]:
    return lambda values: _agrees(values, _CURVES[name])


def _operator_for(values: Array) -> tuple[str, dict[str, Any]] | None:
    name = next((name for name, curve in _CURVES.items() if _agrees(values, curve)), None)
    if name == "TanhGelu":
        return "Gelu", {"approximate": "tanh"}
    if name:
        return name, {"alpha": 1 / 6, "beta": 0.5} if name == "HardSigmoid" else {}
    far_left, is_negative = float(values[0]), _POINTS < 0
    if not math.isfinite(far_left):
        return None
    if far_left != _POINTS[0] and _agrees(values, np.where(is_negative, far_left / _POINTS[0], 1) * _POINTS):
        return "LeakyRelu", {"alpha": far_left / _POINTS[0]}
    if _agrees(values, np.where(is_negative, -far_left * np.expm1(np.minimum(_POINTS, 0)), _POINTS)):
        return "Elu", {"alpha": -far_left}
    return None


def _as_scaled_gelu(region: Region[Array], erf: Op) -> tuple[float, float, float] | None:
    """(k, p, q) such that the region computes p * GELU(k * x) + q * x."""
    stretch = float(region.values[erf.inputs[0].root][-1] / _POINTS[-1]) * math.sqrt(2)
    left, right = (float(region.value[end] / _POINTS[end]) for end in (0, -1))
    if not (math.isfinite(stretch + left + right) and 1e-3 < abs(stretch) < 1e3):
        return None
    stretch = abs(stretch)
    gain = (right - left) / stretch
    return (stretch, gain, left) if _agrees(region.value, gain * _gelu(stretch * _POINTS) + left * _POINTS) else None
