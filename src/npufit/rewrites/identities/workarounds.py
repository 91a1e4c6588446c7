"""Forms that change no operator, for wrong fusions and for overflow in fp16.

A barrier keeps a compiler from fusing an operator with its neighbour; no optimiser that we know takes one out.
Rescaling keeps squares, sums and products in range, by a power of two that is taken off early and put back late.
"""

import math
from collections.abc import Callable
from functools import partial, update_wrapper

from npufit.graph import Op, Tensor
from npufit.graph.op_types import MOVES, PRODUCTS, RELABELS
from npufit.rewrites.builder import Builder
from npufit.rewrites.identities.shared.arithmetic import uniform_value
from npufit.rewrites.registry import Grade, Rewrite, Role, found, register, require, rewrite

# f(c * x) = c * f(x) for a positive c
_PROPORTIONAL = (MOVES - {"Split", "Dropout"}) | {
    *("Relu", "LeakyRelu", "PRelu", "Abs", "Neg", "CumSum", "AveragePool", "GlobalAveragePool"),
    *("ReduceSum", "ReduceMean", "ReduceL1", "ReduceL2", "Div"),
}
_ADDITIVE = ("Add", "Sub", "Sum", "Mean", "Max", "Min", "Concat")
_BILINEAR = ("Mul", *sorted(PRODUCTS))
_POWERS = ("Pow", "Sqrt", "ReduceSumSquare")
_SCALABLE = (*sorted(_PROPORTIONAL), *_ADDITIVE, *_BILINEAR, *_POWERS)
_GROWING = (*_BILINEAR, "Pow", "Add", "Sub", "Sum", "Mean", "ReduceSum", "ReduceSumSquare")
_AVERAGING = ("ReduceMean", "ReduceL2", "AveragePool", "GlobalAveragePool", "Mean")
_STARTS = tuple(dict.fromkeys((*_GROWING, *_AVERAGING, "Sqrt")))
_LONGEST_CHAIN = 10
_EARLIER_OPERATORS = 3
_LARGEST_STEP = 12  # 2^12 and 2^-12 are normal numbers in fp16


@rewrite(grade=Grade.EXACT, needs_evidence=True, role=Role.BARRIER_AFTER)
def barrier_after_by_halves(op: Op, g: Builder) -> Tensor:
    """y = Concat(the first half of y, the second half), which parts an operator from the next"""
    return _halves(g, _copy(op, g))


@rewrite(grade=Grade.EXACT, needs_evidence=True, role=Role.BARRIER_BEFORE)
def barrier_before_by_halves(op: Op, g: Builder) -> Tensor:
    """x = Concat(the first half of x, the second half), which parts an operator from those before it"""
    return _copy(op, g, _halves)


@rewrite(grade=Grade.EXACT, needs_evidence=True, role=Role.BARRIER_AFTER)
def barrier_after_by_signs(op: Op, g: Builder) -> Tensor:
    """y = Relu(y) - Relu(-y), which parts an operator from the next"""
    require(not op.output.is_quantized, "it is quantised")
    return _signs(g, _copy(op, g))


@rewrite(grade=Grade.EXACT, needs_evidence=True, role=Role.BARRIER_BEFORE)
def barrier_before_by_signs(op: Op, g: Builder) -> Tensor:
    """x = Relu(x) - Relu(-x), which parts an operator from those before it"""
    return _copy(op, g, _signs)


def _copy(op: Op, g: Builder, barrier: Callable[[Builder, Tensor], Tensor] | None = None) -> Tensor:
    """A copy of the operator, with `barrier` on each operand that another operator computes."""
    is_standard = op.form or not op.node.domain
    require(is_standard and len(op.node.outputs) == 1 and not op.node.captures, "it is not a plain operator")
    require(op.type not in RELABELS and op.variables, "it computes nothing")
    require(op.attrs.get("coordinate_transformation_mode") != "tf_crop_and_resize", "it crops as it resizes")
    if barrier is None:
        return g.with_quant(g.like(op, *op.slots), op.output.quant)
    guarded = {x.name: barrier(g, x) for x in op.variables if x.producer}
    require(guarded, "no operator comes before it")
    return g.like(op, *(x and guarded.get(x.name, x) for x in op.slots))


def _halves(g: Builder, x: Tensor) -> Tensor:
    # Channels first, since every importer can cut and join them.
    axes = [*range(1, x.rank), 0][: x.rank]
    axis = found(next((axis for axis in axes if x.shape[axis] > 1), None), "a single value has no halves")
    middle = x.shape[axis] // 2
    return g.concat([g.slice(x, axis, 0, middle), g.slice(x, axis, middle, x.shape[axis])], axis)


def _signs(g: Builder, x: Tensor) -> Tensor:
    require(x.is_float and not x.is_quantized, "it is quantised, or works on integers")
    return g.minus(g.op("Relu", x), g.op("Relu", g.negated(x)))


def rescale(op: Op, g: Builder, exponent: int) -> Tensor:
    """Sqrt(sum(x * x)) = k * Sqrt(sum(x / k * x / k)), and so for any chain that grows and then shrinks

    The id gives k. The form that scales up multiplies by it first, for values so small that fp16 loses their squares.
    """
    require(op.output.is_float and not op.output.is_quantized, "it is not computed in floating point")
    require(_passes_factor(op), "a factor does not pass through it")
    chain = [op]
    while len(chain) < _LONGEST_CHAIN and (following := chain[-1].only_consumer) and _passes_factor(following):
        if following.type not in (*_ADDITIVE, *_BILINEAR) and following.inputs[0].root != chain[-1].output.root:
            break
        chain.append(following)
    # The factor is put back where the values are back in range: after the first root, or else the last average.
    roots = [index for index, one in enumerate(chain) if (_power(one) or 1) < 1 or one.type == "ReduceL2"]
    ends = roots[:1] or [index for index, one in enumerate(chain) if _shrinks(one)]
    require(ends, "nothing after it makes the values smaller again")
    chain = chain[: ends[-1] + 1]
    return _times(g, _scaled_result(g, chain[-1], exponent, chain, _EARLIER_OPERATORS), -exponent)


# Only the device can tell which factor keeps its values in range, so each is offered as a form of its own.
for name, power in {"by-16": -4, "by-256": -8, "by-4096": -12, "up-by-256": 8}.items():
    form = update_wrapper(partial(rescale, exponent=power), rescale)
    register(Rewrite(f"rescale-{name}", _STARTS, Grade.ROUNDING, form, needs_evidence=True, role=Role.RESCALES))


def _scaled(g: Builder, x: Tensor, exponent: float, chain: list[Op], depth: int) -> Tensor:
    """x * 2^exponent, with the factor applied as early as it can be."""
    op = x.producer
    if op is None or not exponent or x.is_quantized:
        return _times(g, x, exponent)
    if op in chain:
        return _scaled_result(g, op, exponent, chain, depth)
    # The other square of re * re + im * im overflows as well.
    is_source = op.type in _GROWING and not (op.type in PRODUCTS and chain[0].type != "Add")
    if depth and is_source and op.only_consumer and _passes_factor(op):
        return _scaled_result(g, op, exponent, chain, depth - 1)
    return _times(g, x, exponent)


def _scaled_result(g: Builder, op: Op, exponent: float, chain: list[Op], depth: int) -> Tensor:
    g.absorb(op)
    shares = [0.0] * len(op.inputs)
    if op.type in _ADDITIVE:
        shares = [exponent] * len(shares)
    elif op.type in _BILINEAR:
        factors = [index for index, x in enumerate(op.inputs[:2]) if not x.is_constant]
        carried = [index for index in factors if op.inputs[index].producer in chain] or factors
        shares = [exponent / len(carried) if index in carried else 0 for index in range(2)] + [exponent]
    else:
        shares[0] = exponent / (_power(op) or 1)
    made: dict[tuple[str, float], Tensor] = {}
    for x, share in zip(op.inputs, shares):
        if (x.name, share) not in made:
            made[x.name, share] = _scaled(g, x, share, chain, depth)
    return g.like(op, *(made[x.name, share] for x, share in zip(op.inputs, shares)))


def _times(g: Builder, x: Tensor, exponent: float) -> Tensor:
    require(abs(exponent) <= 4 * _LARGEST_STEP, "its factor would be too large")
    steps = 1 if x.is_constant else math.ceil(abs(exponent) / _LARGEST_STEP)
    for _ in range(steps if exponent else 0):
        x = g.mul(x, 2.0 ** (exponent / steps))
    return x


def _power(op: Op) -> float | None:
    """The p of f(c * x) = c^p * f(x)."""
    if op.type == "Pow":
        return uniform_value(op.inputs[1])
    return {"Sqrt": 0.5, "ReduceSumSquare": 2}.get(op.type, 1)


def _passes_factor(op: Op) -> bool:
    is_plain = op.type in _SCALABLE and not op.node.domain and len(op.outputs) == 1 and not op.output.is_quantized
    is_first_only = op.type in (*_ADDITIVE, *_BILINEAR) or all(x.root != op.inputs[0].root for x in op.inputs[1:])
    return is_plain and is_first_only and (_power(op) or 0) > 0


def _shrinks(op: Op) -> bool:
    if op.type == "Mul":
        return any(x.is_constant and abs(x.value).max() < 1 for x in op.inputs)
    return op.type in (*_AVERAGING, "Div", *_BILINEAR, "Sub")
