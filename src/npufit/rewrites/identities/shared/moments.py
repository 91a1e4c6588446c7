"""Recognises a normalisation or a Softmax that an exporter has spelt out, by following its algebra."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from npufit.graph import Array, Op, Tensor
from npufit.graph.op_types import RELABELS
from npufit.rewrites.identities.shared.arithmetic import uniform_value
from npufit.rewrites.identities.shared.regions import Region, regions, sources
from npufit.rewrites.reasons import Declined
from npufit.rewrites.registry import require

_SUMS = ("ReduceMean", "ReduceSum", "ReduceSumSquare", "ReduceL2")
_CHANGE_ONLY_SHAPE = (RELABELS - {"Dropout"}) | {"Expand"}
NORM_PARTS = (*_SUMS, "Sub", "Mul", "Div", "Pow", "Sqrt", "Reciprocal", "BatchNormalization")
SOFTMAX_PARTS = ("ReduceMax", "ReduceSum", "Sub", "Exp", "Div", "Max")
_WALKED = frozenset({*NORM_PARTS, *SOFTMAX_PARTS, *_CHANGE_ONLY_SHAPE, "Add", "Neg", "Relu", "Clip"})
_MAX_TERMS = 8
_NEGLIGIBLE_GUARD = 1e-10  # whether this is added to a norm or to its square under the root makes no difference


class _Powers(NamedTuple):
    """One product of x, its mean, the mean of its square, and the deviation."""

    x: int = 0
    mean: int = 0
    square: int = 0
    deviation: int = 0


_ONE, _X, _SQUARE, _DEVIATION = _Powers(), _Powers(x=1), _Powers(square=1), _Powers(deviation=1)


@dataclass(frozen=True)
class _Sum:
    """A sum of such products. Each has a constant factor, which broadcasts like x."""

    terms: dict[_Powers, Array]
    root: tuple[bool, float] | None = None  # whether the deviation is taken around the mean, and its epsilon

    def __add__(self, other: "_Sum") -> "_Sum":
        return self._joined(other, [*self.terms.items(), *other.terms.items()])

    def __mul__(self, other: "_Sum") -> "_Sum":
        products = [
            (_Powers(*map(sum, zip(left, right))), a * b)
            for left, a in self.terms.items()
            for right, b in other.terms.items()
        ]
        return self._joined(other, products)

    def _joined(self, other: "_Sum", terms: list[tuple[_Powers, Array]]) -> "_Sum":
        _need(not (self.root and other.root) or self.root == other.root)
        collected: dict[_Powers, Array] = {}
        for powers, factor in terms:
            collected[powers] = np.asarray(collected.get(powers, 0) + factor)
        # Factors that should cancel are products of rounded constants, such as 1/n times n.
        largest = {powers: max(np.abs(one).max() for same, one in terms if same == powers) for powers in collected}
        kept = {powers: one for powers, one in collected.items() if np.abs(one).max() > 1e-6 * largest[powers]}
        _need(len(kept) <= _MAX_TERMS)
        return _Sum(kept, self.root or other.root)


class Normalisation(NamedTuple):
    axes: tuple[int, ...]
    epsilon: float
    is_centred: bool
    scale: Array
    bias: Array


def spelt_out_norm(op: Op) -> tuple[Region[_Sum], Normalisation]:
    """The largest normalisation that `op` is part of, with any constant scale and bias."""
    for x, axes in _reduced_sources(op, _SUMS):
        for region in regions(op, x, _Sum({_X: np.ones(())}), partial(_norm_step, x, axes), lambda value: value.root):
            found = _as_norm(region.value, axes)
            if found and region.members[-1].output.shape == x.shape:
                return region, found
    raise Declined("it is not part of a normalisation")


def spelt_out_softmax(op: Op) -> tuple[Region[str], tuple[int, ...]]:
    """Exp(x) / sum(Exp(x)), with or without the largest value taken off first, and its axes."""
    for x, axes in _reduced_sources(op, ("ReduceMax", "ReduceSum")):
        for region in regions(op, x, "x", partial(_softmax_step, x, axes), lambda value: value == "softmax"):
            return region, axes
    raise Declined("it is not part of a Softmax")


def _softmax_step(x: Tensor, axes: tuple[int, ...], op: Op, values: Mapping[str, str]) -> str | None:
    _need(op.type in _WALKED and _is_aligned(op, x, axes))
    operands = tuple(values[tensor.root] for tensor in op.variables)
    bounds = [uniform_value(tensor) for tensor in op.inputs if tensor.is_constant]
    if (op.type in _CHANGE_ONLY_SHAPE and not bounds) or (op.type == "Max" and bounds == [-np.inf]):
        return operands[0]
    if bounds:
        return None
    return {
        ("ReduceMax", "x"): "peak",
        ("Sub", "x", "peak"): "shifted",
        ("Exp", "x"): "weights",
        ("Exp", "shifted"): "shifted weights",
        ("ReduceSum", "weights"): "total",
        ("ReduceSum", "shifted weights"): "shifted total",
        ("Div", "weights", "total"): "softmax",
        ("Div", "shifted weights", "shifted total"): "softmax",
    }.get((op.type, *operands))


def _reduced_sources(op: Op, reductions: tuple[str, ...]) -> Iterator[tuple[Tensor, tuple[int, ...]]]:
    """Tensors before `op` that are reduced, at once or after one more operator, with the axes."""
    for x in sources(op, _WALKED):
        readers = [one for one in Tensor(x.graph, x.root).consumers[:_MAX_TERMS] if one.type in _WALKED]
        readers += [after for one in readers if one.type in ("Mul", "Pow", "Exp") for after in one.consumers]
        reduced = (one for one in readers if one.type in reductions and one.inputs[0].type == x.type)
        for axes in dict.fromkeys(one.attrs["axes"] for one in reduced if x.is_float and x.size):
            yield x, axes


def _is_aligned(op: Op, x: Tensor, axes: tuple[int, ...]) -> bool:
    """Whether each statistic meets the line of x that it was taken from, and no data changes its place."""
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    count, result = int(np.prod(kept)), op.output.shape

    def is_in_place(tensor: Tensor) -> bool:
        padded = (1,) * (x.rank - tensor.rank) + tensor.shape
        return len(padded) == x.rank and all(size in allowed for size, allowed in zip(padded, zip(kept, x.shape)))

    if count == x.size:
        return False
    if op.type.startswith("Reduce"):
        return op.inputs[0].shape == x.shape and op.attrs["axes"] == axes
    if op.type == "BatchNormalization":
        return result == x.shape == op.inputs[0].shape and x.shape[1] == count == kept[1] and len(op.variables) == 3
    if all(map(is_in_place, (*op.variables, op.output))):
        return True
    # Statistics keep their order in any shape, as long as they meet only one another and scalars.
    return all(one.size == (1 if one.is_constant else count) for one in (*op.inputs, op.output))


def _norm_step(x: Tensor, axes: tuple[int, ...], op: Op, values: Mapping[str, _Sum]) -> _Sum | None:
    _need(op.type in _WALKED and _is_aligned(op, x, axes))
    operands = [_constant(tensor.value) if tensor.is_constant else values[tensor.root] for tensor in op.inputs]
    first, last = operands[0], operands[-1]
    if op.type in _CHANGE_ONLY_SHAPE:
        _need(op.output.shape == op.inputs[0].shape or all(one.size == 1 for one in first.terms.values()))
        return first
    if op.type in _SUMS:
        length = 1 if op.type == "ReduceMean" else int(np.prod([x.shape[axis] for axis in axes]))
        total = _mean(first if op.type in ("ReduceMean", "ReduceSum") else first * first) * _constant(length)
        return _root(total) if op.type == "ReduceL2" else total
    if op.type in ("Clip", "Max") and (guard := _guard(op)):
        guarded = values[op.variables[0].root]
        _need(guarded.terms.keys() == {_DEVIATION} and min(map(np.min, guarded.terms.values())) > 0)
        return guarded + _constant(guard)
    if op.type in ("Relu", "Max"):  # a variance taken from raw moments is often kept from rounding below zero
        _need(len(op.variables) == 1 and all(uniform_value(one) == 0 for one in op.inputs if one.is_constant))
        variance = values[op.variables[0].root]
        _root(variance)
        return variance
    if op.type == "BatchNormalization":
        _need(len(op.outputs) == 1 and op.inputs[1].is_constant and op.inputs[2].is_constant)
        scale, bias = (_constant(one.value.reshape(-1, *(1,) * (x.rank - 2))) for one in op.inputs[1:3])
        deviation = _root(last + _constant(op.attrs["epsilon"]))
        return (first + operands[3] * _constant(-1)) * _inverse(deviation) * scale + bias
    if op.type in ("Pow", "Sqrt", "Reciprocal"):
        exponent = {"Sqrt": 0.5, "Reciprocal": -1}.get(op.type) or uniform_value(op.inputs[1])
        _need(exponent in (2, 0.5, -0.5, -1))
        base = first * first if exponent == 2 else first if exponent == -1 else _root(first)
        return _inverse(base) if exponent in (-0.5, -1) else base
    match op.type:
        case "Add":
            return first + last
        case "Sub":
            return first + last * _constant(-1)
        case "Neg":
            return first * _constant(-1)
        case "Mul":
            return first * last
        case "Div":
            return first * _inverse(last)
    return None


def _guard(op: Op) -> float | None:
    """The tiny lower bound that keeps a norm from zero, as in PyTorch's `normalize`."""
    bounds = [uniform_value(one) for one in op.inputs if one.is_constant]
    if op.type == "Clip":
        bounds = [op.attrs["min"]] if op.attrs["max"] == np.inf else []
    is_tiny = len(op.variables) == len(bounds) == 1 and 0 < (bounds[0] or 0) <= _NEGLIGIBLE_GUARD
    return bounds[0] if is_tiny else None


def _constant(value: Array | float) -> _Sum:
    array = np.asarray(value, np.float64)
    _need(array.size and np.isfinite(array).all())
    return _Sum({_ONE: array.reshape(-1)[:1].reshape(()) if (array == array.flat[0]).all() else array})


def _mean(value: _Sum) -> _Sum:
    result = _Sum({})
    for powers, factor in value.terms.items():
        _need(powers.x <= 2 and factor.size == 1)
        averaged = powers._replace(x=0, mean=powers.mean + (powers.x == 1), square=powers.square + (powers.x == 2))
        result += _Sum({averaged: factor}, value.root)
    return result


def _root(value: _Sum) -> _Sum:
    """The root of c * (variance + epsilon), or of c * (the mean square + epsilon)."""
    terms, squared_mean = value.terms, _Powers(mean=2)
    _need(_SQUARE in terms and terms.keys() <= {_SQUARE, squared_mean, _ONE})
    _need(all(factor.size == 1 for factor in terms.values()))
    gain, offset = terms[_SQUARE].item(), terms[_ONE].item() if _ONE in terms else 0.0
    _need(gain > 0 and offset >= 0 and (squared_mean not in terms or np.isclose(terms[squared_mean], -gain, 1e-6, 0)))
    return _Sum({_DEVIATION: np.asarray(np.sqrt(gain))}, (squared_mean in terms, offset / gain))


def _inverse(value: _Sum) -> _Sum:
    if value.root and value.terms.keys() == {_DEVIATION, _ONE}:
        guard, gain = value.terms[_ONE], value.terms[_DEVIATION]
        _need(guard.size == gain.size == 1 and 0 < guard <= _NEGLIGIBLE_GUARD and gain > 0)
        value = _Sum({_DEVIATION: gain}, (value.root[0], value.root[1] + (guard / gain).item() ** 2))
    _need(len(value.terms) == 1)
    ((powers, factor),) = value.terms.items()
    _need(powers[:3] == (0, 0, 0) and factor.all())
    return replace(value, terms={_Powers(deviation=-powers.deviation): np.asarray(1 / factor)})


def _as_norm(value: _Sum, axes: tuple[int, ...]) -> Normalisation | None:
    terms, scaled, shifted = value.terms, _Powers(x=1, deviation=-1), _Powers(mean=1, deviation=-1)
    if value.root is None:
        return None
    is_centred, epsilon = value.root
    if terms.keys() - {_ONE} != ({scaled, shifted} if is_centred else {scaled}):
        return None
    if is_centred and not np.allclose(terms[shifted], -terms[scaled], 1e-6, 0):
        return None
    return Normalisation(axes, epsilon, is_centred, terms[scaled], terms.get(_ONE, np.zeros(())))


def _need(condition: object) -> None:
    require(condition, "the operator does not fit the formula")
