"""Inputs on which a wrong identity shows: ties, zeros, tails, tiny and large values, sentinels, infinities and NaN."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from npufit.graph import Array, Graph, Op, Tensor
from npufit.graph.cutting import ancestors
from npufit.graph.node import FLOAT16_MAX
from npufit.graph.op_types import COPIES, MOVES, RELABELS
from npufit.numerics.reference import Feeds
from npufit.rewrites.bounds import ATTENTIONS, LARGEST_TERM, TERMS, Bounds, is_sum

COMPARISONS = frozenset({"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"})
# These are there to meet infinities and NaN, wherever those come from.
SELECTING = COMPARISONS | {"Where", "IsNaN", "IsInf", "Max", "Min", "Clip", "Sign", "ThresholdedRelu", "Shrink"}
# ONNX does not say where NaN ranks, and ONNX Runtime's answer depends on where in the tensor it stands.
_RANKING = frozenset({"MaxPool", "GlobalMaxPool", "ReduceMax", "ReduceMin", "ArgMax", "ArgMin", "Hardmax", "TopK"})
_COPYING = COPIES | {"Concat", "Pad"}
# Any value of an integer that only these read is valid. Others take it as a size, a divisor or an exponent.
_TAKE_ANY_INTEGER = SELECTING | {"Cast", "Add", "Sub", "Mul", "Neg", "Abs", "Relu", "Concat", "DequantizeLinear"}
_TAKE_ANY_FIRST = MOVES | _RANKING | {"Div", "Mod", "Pad", "ReduceSum", "CumSum"}
# Outside these sizes ONNX Runtime's own result for them is noise: it multiplies a state by an approximated gate, takes
# a square off a running sum, or leaves out an epsilon.
_COMPOSITE = ATTENTIONS | {"LSTM", "GRU", "RNN", "DFT", "STFT", "LRN", "MeanVarianceNormalization"}
MODEST_TERM, _SMALLEST_COMPOSITE_TERM = 1024.0, 1e-4
_MODEST_TERMS = Bounds(-MODEST_TERM, MODEST_TERM, False)  # also for any sum in float16
_LARGEST_LRN_TERM = 100  # alpha times a square: what is left of it in the running sum stays below rounding
_SMALLEST_TERM = 1e-9  # of other sums: a norm's epsilon stays far below its square
_LARGEST_ID = 30_000
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_BLOCK = 4099  # values that are drawn, then repeated; a prime, so that they never fall in with a row
_MOST_CONSTANTS = 16
_SENTINELS = (-1e9, -1e9, 1e9, -1e4, FLOAT16_MAX, 2**24 + 1)  # the last is the first integer that float32 lacks

Sampler = Callable[[np.random.Generator, int, "_InputRange"], Array]


@dataclass(frozen=True)
class _InputRange:
    dtype: np.dtype[Any]
    bounds: Bounds
    constants: Array  # those of the graph, which its comparisons and bounds may tie with

    @property
    def ends(self) -> Array:
        """The most extreme finite values."""
        largest = float(np.finfo(self.dtype).max) if self.dtype.kind == "f" else math.inf
        return np.clip([self.bounds.low, self.bounds.high], -largest, largest)


@dataclass(frozen=True)
class ValueKind:
    words: str
    draw: Sampler
    is_plain: bool = False  # its values are of one size, and a tie among them is meant
    is_mixed: bool = False  # it holds so many sorts of value that it is worth running on a large graph
    needs: Callable[[Bounds], bool] = lambda _: True
    is_fine: bool = False  # its results may be tiny, and must not drown in the rounding of ordinary ones
    is_even: bool = False  # all its values are about equal, so what rounding does to one result it may do to any


def _sized(low: float, high: float) -> Sampler:
    return lambda random, count, _: random.choice([-1, 1], count) * low * (high / low) ** random.random(count)


def _among_ordinary(special: Callable[[_InputRange], Any]) -> Sampler:
    """Sparse in the first half, so that ordinary values show beside them, and dense in the second."""

    def draw(random: np.random.Generator, count: int, of: _InputRange) -> Array:
        shares = np.roll(np.where(np.arange(count) < count // 2, 0.1, 0.6), random.integers(count))
        return np.where(random.random(count) < shares, random.choice(special(of), count), random.normal(0, 2, count))

    return draw


def _ties(random: np.random.Generator, count: int, of: _InputRange) -> Array:
    halves = random.integers(-6, 7, count) / 2
    others = [random.integers(-64, 256, count), np.zeros(count), random.choice(of.constants, count)]
    return np.asarray(np.choose(random.integers(0, 6, count), [halves, halves, halves, *others]))


def _close_together(random: np.random.Generator, count: int, _: _InputRange) -> Array:
    return random.normal(random.choice([-1e3, 1e3]), 1, count)


def _throughout(random: np.random.Generator, count: int, of: _InputRange) -> Array:
    low, high = of.ends
    shares = random.random(count).round(1)  # so that the ends themselves come often
    return np.asarray(low * (1 - shares) + high * shares)


def plausible_values(size: float, *, is_signed: bool) -> Sampler:
    """Stands in for a user's data: reals of about that size, and integers as small as flags or as large as ids."""

    def draw(random: np.random.Generator, count: int, of: _InputRange) -> Array:
        if of.dtype.kind != "f":
            low, high = of.ends.clip(-_LARGEST_ID, _LARGEST_ID)
            ids = _LARGEST_ID ** random.random(count), random.uniform(low, high, count)
            return np.asarray(np.choose(random.integers(0, 3, count), [random.choice(of.constants, count), *ids]))
        if is_signed:
            return random.normal(0, size, count)
        return size * random.uniform(0.02, 1, count)

    return draw


VALUE_KINDS = (
    ValueKind("sentinels such as -1e9", _among_ordinary(lambda _: _SENTINELS), is_mixed=True),
    ValueKind("ties and zeros", _ties, is_plain=True, is_mixed=True),
    ValueKind("ordinary values", lambda random, count, _: random.normal(0, 1, count), is_plain=True),
    ValueKind("the tails of its function", _sized(3, 120), is_fine=True),
    ValueKind("values of very different sizes", _sized(1 / LARGEST_TERM, LARGEST_TERM)),
    ValueKind("tiny values", _sized(1e-10, 1e-7)),
    ValueKind("large values close together", _close_together, is_even=True),
    ValueKind("zeros alone", lambda _, count, __: np.zeros(count)),
    ValueKind("values throughout its range", _throughout),
    ValueKind(
        "the largest values",
        _among_ordinary(lambda of: of.ends),
        is_mixed=True,
        needs=lambda one: one.peak > LARGEST_TERM,
    ),
    ValueKind(
        "infinities", _among_ordinary(lambda _: [-np.inf, np.inf]), is_mixed=True, needs=lambda one: one.peak == np.inf
    ),
    ValueKind("NaN", _among_ordinary(lambda _: [np.nan]), is_mixed=True, needs=lambda one: one.has_nan),
)


def is_composite(graph: Graph) -> bool:
    """Whether it holds an operator with many inner steps, such as an LSTM, or an attention that is spelt out."""
    types = {node.op for node in graph.nodes}
    return bool(types & _COMPOSITE) or types >= {"MatMul", "Softmax"}


def only_copies(graph: Graph) -> bool:
    """Whether it only moves real values. Then it treats all alike, and ordinary ones show any mistake."""
    is_real = all(known.dtype is not None and known.dtype.kind == "f" for known in graph.inputs.values())
    return is_real and all(node.op in _COPYING for node in graph.nodes)


def promised_bounds(graph: Graph, results: Sequence[str]) -> dict[str, Bounds]:
    """The values of each input for which a grade is promised: all, except those that no sum or ranking can take.

    An input that the `results` do not depend on is only there for their readers, and stays finite.
    """
    nodes = ancestors(graph, results)
    read = {name for node in nodes for name in node.reads}
    found = {name: Bounds.of_type(known.dtype) if name in read else TERMS for name, known in graph.inputs.items()}
    sources = {name: {name} for name in graph.inputs}
    for node in nodes:
        reaching = [sources.get(name, set()) for name in node.reads]
        # A mask ends at its Softmax, and is no term of the sums after it.
        sources |= dict.fromkeys(node.outputs, set() if node.op == "Softmax" else set().union(*reaching))
        op = graph.op(node)
        if is_sum(op):  # an attention's mask is not among its terms
            limit = _terms_of(op)
            limited = reaching[:3] if op.type in ATTENTIONS else reaching
        elif _leaves_nan_open(op):
            limit, limited = Bounds(has_nan=False), reaching
        elif _is_power(op):
            limit, limited = TERMS, reaching[:1]
        elif op.type == "Pow":  # C gives the roots of -inf, and of no other negative number
            limit, limited = Bounds(-_FLOAT32_MAX), reaching[:1]
        else:
            continue
        for name in set().union(*limited):
            found[name] &= _MODEST_TERMS if is_sum(op) and graph.type(name).dtype == "float16" else limit
    return found


def _terms_of(op: Op) -> Bounds:
    if op.type == "LRN":
        reach = math.sqrt(_LARGEST_LRN_TERM / (abs(op.attrs["alpha"]) or 1))
        return _MODEST_TERMS & Bounds(-reach, reach)
    return _MODEST_TERMS if is_composite(op.graph) else TERMS


def _is_power(op: Op) -> bool:
    """A square or a higher one, which overflows as soon as a sum of squares does."""
    if op.type == "Pow":
        return op.inputs[1].is_constant and bool((op.inputs[1].value >= 2).all())
    return op.type == "Mul" and op.inputs[0].name == op.inputs[1].name


def _leaves_nan_open(op: Op) -> bool:
    is_to_integer = op.type == "Cast" and op.output.dtype.kind in "iu"
    has_run_time_bounds = op.type == "Clip" and not all(one.is_constant for one in op.parameter_inputs.values())
    return (
        op.type in _RANKING
        or is_to_integer
        or has_run_time_bounds
        or op.node.attributes.get("reduction") in ("max", "min")
    )


class HostileInputs:
    """Draws a graph's inputs within their bounds."""

    def __init__(self, graph: Graph, bounds: Mapping[str, Bounds]) -> None:
        small = (graph.value(name) for name in graph.weights if (graph.type(name).size or 0) == 1)
        constants = [float(value.item()) for value in small if value.dtype.kind in "iuf"][:_MOST_CONSTANTS]
        tying = np.array([0.0, *filter(math.isfinite, constants)])
        has_sums = any(map(is_sum, graph.ops()))
        self._smallest = _SMALLEST_COMPOSITE_TERM if is_composite(graph) else _SMALLEST_TERM * has_sums
        self._inputs = {}
        for name, known in graph.inputs.items():
            dtype = known.dtype
            if dtype is not None and (valid := Bounds() if dtype.kind == "f" else _valid_integers(Tensor(graph, name))):
                self._inputs[name] = _InputRange(dtype, bounds[name] & valid, tying)

    def kinds(self, *, is_brief: bool = False) -> list[ValueKind]:
        """Those that can reach it. The brief list, for a large graph, has only those that mix many values."""
        kinds = (kind for kind in VALUE_KINDS if kind.is_mixed or not is_brief)
        return [kind for kind in kinds if any(kind.needs(one.bounds) for one in self._inputs.values())]

    def feeds(self, draw: Sampler, ordinary: Feeds, seed: int) -> Feeds:
        """`ordinary` gives the inputs that must not be varied."""
        random, feeds = np.random.default_rng(seed), dict(ordinary)
        for name, one in self._inputs.items():
            values = draw(random, max(1, min(feeds[name].size, _BLOCK)), one)
            values = np.where(np.abs(values) < self._smallest, np.sign(values) * self._smallest, values)
            feeds[name] = np.resize(_inside(values, one, random), feeds[name].shape)
        return feeds


def _inside(values: Array, of: _InputRange, random: np.random.Generator) -> Array:
    low, high = of.bounds.low, of.bounds.high
    values = values if of.bounds.has_nan else np.nan_to_num(values, posinf=math.inf, neginf=-math.inf)
    values = np.where(np.isinf(values), values, values.clip(*of.ends) if of.dtype == "float16" else values)
    # The mirror image keeps a value's size. Of those that still lie outside, half go to an end and half anywhere.
    values = np.where((values < low) | (values > high), -values, values)
    is_moved = ((values < low) | (values > high)) & (random.random(values.size) < 0.5)
    if is_moved.any() and of.bounds.peak < LARGEST_TERM:
        values = np.where(is_moved, random.uniform(low, high, values.size), values)
    values = values.clip(low, high)
    return np.asarray(values if of.dtype.kind == "f" else values.round(), of.dtype)


def _valid_integers(tensor: Tensor) -> Bounds | None:
    """The values that an integer tensor may take. None where only the ordinary ones are known to be valid."""
    if tensor.dtype.kind not in "iu":
        return None
    # A sum or a difference of two must not wrap around. Quantised values and pixels span their type.
    bits = 8 * tensor.dtype.itemsize
    valid = Bounds.of_type(tensor.dtype) & (Bounds(-(2 ** (bits // 2 + 13)), 2 ** (bits // 2 + 13)))
    reached = [tensor]
    for one in reached:
        for op in one.consumers:
            if op.type in ("Gather", "GatherElements") and op.inputs[1].root == one.root:
                length = op.inputs[0].shape[op.attrs["axis"]]
                valid &= Bounds(-length, length - 1)
            elif not _takes_any(op, one):
                return None
            elif _holds_integers(op) and op.output.name not in (known.name for known in reached):
                if op.type not in RELABELS | {"Cast"} and not _is_only_computed_with(op.output):
                    return None
                reached.append(op.output)
    return valid


def _takes_any(op: Op, tensor: Tensor) -> bool:
    places = [index for index, name in enumerate(op.node.inputs) if name == tensor.name]
    return not places or bool(op.form) or op.type in _TAKE_ANY_INTEGER or (op.type in _TAKE_ANY_FIRST and places == [0])


def _holds_integers(op: Op) -> bool:
    return op.output.dtype.kind in "iu" and not op.output.is_quantized


def _is_only_computed_with(tensor: Tensor) -> bool:
    """Whether no index or size is made from it, whose limits would be hard to trace back."""
    return all(_takes_any(op, tensor) for op in tensor.consumers)
