"""Comparisons, logic and Where as arithmetic on masks of 0 and 1, since many NPUs have no booleans."""

from functools import reduce
from typing import Any

import numpy as np

from npufit.graph import Op, QuantParams, Tensor
from npufit.rewrites.bounds import bounds_of
from npufit.rewrites.builder import Builder
from npufit.rewrites.identities.shared.arithmetic import real_input, require_finite, uniform_value
from npufit.rewrites.reasons import Declined
from npufit.rewrites.registry import Grade, found, of_type, require, rewrite

_MIRRORED = {"Greater": "Less", "Less": "Greater", "GreaterOrEqual": "LessOrEqual", "LessOrEqual": "GreaterOrEqual"}
_COMPARISONS = (*_MIRRORED, "Equal")
_LOGIC = ("Not", "And", "Or", "Xor")
_DEEPEST_LOGIC = 4
_BLOCKED = -1e4
_FAR_BELOW = -3e4  # finite in float16
_EXACT_FLOAT16_INTEGERS = 2048


@rewrite("Where", *_MIRRORED, grade=Grade.EXACT)
def where_to_max(op: Op, g: Builder) -> Tensor:
    """Where(a > b, a, b) = Max(a, b), and likewise Min"""
    where = _reader(op, "Where")
    comparison = of_type(where.inputs[0].producer, _MIRRORED, "no comparison chooses")
    compared, chosen = ([_identity(x) for x in tensors] for tensors in (comparison.inputs, where.inputs[1:]))
    require(chosen in (compared, compared[::-1]), "it does not choose between what it compares")
    g.absorb(comparison, where)
    takes_larger = comparison.type.startswith("Greater") == (chosen == compared)
    operands = sorted(where.inputs[1:], key=lambda tensor: tensor.is_constant)
    return g.expand(g.op("Max" if takes_larger else "Min", *operands), where.output.shape)


@rewrite("Where", grade=Grade.ROUNDING)
def where_to_arithmetic(op: Op, g: Builder) -> Tensor:
    """Where(c, a, b) = m * a + (1 - m) * b, with m = Cast(c); a constant side is chosen beforehand if c is constant"""
    condition, a, b = op.inputs
    require(a.dtype.kind in "fi", "it does not choose between signed numbers")
    if not condition.is_constant:
        return _blend(g, op, g.cast(condition, a.dtype))
    chosen = condition.value
    if chosen.all() or not chosen.any():
        return g.expand(a if chosen.all() else b, op.output.shape)
    require_finite(*op.variables)
    terms = [
        g.constant(np.where(mask, x.value, 0), x.dtype) if x.is_constant else g.mul(x, g.constant(mask, x.dtype))
        for x, mask in sorted([(a, chosen), (b, ~chosen)], key=lambda pair: pair[0].is_constant)
    ]
    return g.affine(terms[0], offset=terms[1]) if terms[0].shape == op.output.shape else g.add(*terms)


@rewrite("Where", grade=Grade.EXACT)
def where_by_opposite(op: Op, g: Builder) -> Tensor:
    """Where(Not(c), a, b) = Where(c, b, a)"""
    condition, a, b = op.inputs
    negation = of_type(condition.producer, ["Not"], "no Not comes before it")
    g.absorb(negation)
    return g.op("Where", negation.inputs[0], b, a)


@rewrite("Where", grade=Grade.EXACT, needs_evidence=True)
def where_to_gather(op: Op, g: Builder) -> Tensor:
    """Where(c, a, b) = GatherElements([b, a], c), which never touches the value that is not chosen"""
    condition, a, b = (g.reshape(g.expand(x, op.output.shape), (1, -1)) for x in op.inputs)
    rows = g.cast(condition, np.dtype(np.int32))
    return g.reshape(g.op("GatherElements", g.concat([b, a], 0), rows, axis=0), op.output.shape)


@rewrite("Where", grade=Grade.APPROXIMATE)
def softmax_mask_to_add(op: Op, g: Builder) -> Tensor:
    """Softmax(Where(c, x, -huge)) = Softmax(x - 10000 * not c), unless scores are huge or a whole row is masked"""
    condition, a, b = op.inputs
    softmax = of_type(op.only_consumer, ["Softmax"], "it does not mask the scores of a Softmax")
    require(_is_blocking(a) != _is_blocking(b), "it does not mask the scores of a Softmax")
    g.absorb(softmax)
    mask = g.cast(condition, a.dtype)
    scores, blocked = (b, mask) if _is_blocking(a) else (a, g.minus(1, mask))
    return g.like(softmax, g.expand(g.add(scores, g.mul(blocked, _BLOCKED)), op.output.shape))


@rewrite("IsNaN", "Where", grade=Grade.ROUNDING)
def softmax_guard_to_mul(op: Op, g: Builder) -> Tensor:
    """Where(IsNaN(s), 0, s) for s = Softmax(x + Where(c, 0, -inf)) = Softmax(x - 30000 * not c) * any(c)

    PyTorch's attention guards so against rows that are masked in full.
    """
    reason = "it does not guard a masked Softmax against NaN"
    guard = _reader(op, "Where", through=("IsNaN",))
    test, softmax = (
        of_type(guard.inputs[0].producer, ["IsNaN"], reason),
        of_type(guard.inputs[2].producer, ["Softmax"], reason),
    )
    require(uniform_value(guard.inputs[1]) == 0 and test.inputs[0].root == guard.inputs[2].root, reason)
    add = of_type(softmax.inputs[0].producer, ["Add"], reason)
    scores, mask = sorted(add.inputs, key=lambda x: x.is_constant or bool(x.producer and x.producer.type == "Where"))
    require(list(softmax.attrs["axes"]) == [softmax.output.rank - 1] and mask.shape[-1:] == scores.shape[-1:], reason)
    require_finite(scores)
    g.absorb(add, softmax, test, guard)
    if mask.is_constant:
        require(np.isfinite(mask.value).any(axis=-1).all(), "a row is masked in full")
        return g.like(softmax, g.add(scores, mask))
    choice = of_type(mask.producer, ["Where"], reason)
    require(uniform_value(choice.inputs[1]) == 0 and _is_blocking(choice.inputs[2]), reason)
    g.absorb(choice)
    condition = choice.inputs[0]
    if (repeat := condition.producer) and repeat.type == "Expand":
        g.absorb(repeat)
        condition = repeat.inputs[0]
    is_logic = condition.producer is not None and condition.producer.type in _LOGIC
    kept = _mask(g, condition, scores.dtype, _DEEPEST_LOGIC) if is_logic else g.cast(condition, scores.dtype)
    require(kept.shape[-1:] == scores.shape[-1:], reason)
    any_kept = g.op("Clip", g.op("ReduceSum", kept, axes=[kept.rank - 1], keepdims=1), min=0, max=1)
    if uniform_value(choice.inputs[2]) == -np.inf:
        weights = g.mul(g.like(softmax, g.add(scores, g.affine(kept, -_FAR_BELOW, _FAR_BELOW))), any_kept)
    else:  # the lowest float swallows the scores of a row that is masked in full, which then has equal weights
        require(uniform_value(choice.inputs[2]) == np.finfo(scores.dtype).min, reason)
        weights = g.like(
            softmax, g.add(g.mul(scores, any_kept), g.mul(g.affine(kept, -_FAR_BELOW, _FAR_BELOW), any_kept))
        )
    return g.expand(weights, guard.output.shape)


@rewrite("Where", "Cast", *_COMPARISONS, *_LOGIC, grade=Grade.ROUNDING)
def comparison_to_floor(op: Op, g: Builder) -> Tensor:
    """a < b, for a Where or a Cast = -Floor(Clip(a - b, -1, 0)), a mask of 0 and 1 with no boolean tensor"""
    reader = _reader(op, "Where", "Cast")
    require(reader.inputs[0].dtype.kind == "b" and reader.output.is_float, "it does not turn booleans into reals")
    require(reader.inputs[0].producer, "no comparison comes before it")
    g.absorb(reader)
    mask = _mask(g, reader.inputs[0], reader.output.dtype, _DEEPEST_LOGIC)
    return _blend(g, reader, mask) if reader.type == "Where" else mask


@rewrite("Where", "Cast", *_MIRRORED, grade=Grade.ROUNDING)
def comparison_to_hard_sigmoid(op: Op, g: Builder) -> Tensor:
    """A quantised a < b, for a Where or a Cast = a HardSigmoid so steep that it rises within one quantisation step"""
    reader = _reader(op, "Where", "Cast")
    comparison = of_type(reader.inputs[0].producer, _MIRRORED, "no comparison comes before it")
    result_quant = found(reader.output.quant, "its result is not quantised")
    g.absorb(comparison, reader)
    x, edge, slope = _edge_between_steps(g, comparison)
    # Holds 0 and 1 exactly in any scheme.
    mask_quant = QuantParams(np.array(1 / 64, np.float32), np.zeros((), result_quant.dtype))

    def mask(slope: float) -> Tensor:
        return g.with_quant(g.op("HardSigmoid", x, alpha=slope, beta=0.5 - slope * edge), mask_quant)

    if reader.type == "Cast":
        return mask(slope)
    sides = [(side, mask(sign * slope)) for side, sign in zip(reader.inputs[1:], (1, -1)) if uniform_value(side) != 0]
    require(sides, "both sides are zero")
    terms = [g.with_quant(g.mul(share, side), result_quant) for side, share in sides]
    return g.expand(reduce(g.add, terms), reader.output.shape)


def _edge_between_steps(g: Builder, comparison: Op) -> tuple[Tensor, float, float]:
    """x, edge and slope, such that the comparison holds where slope * (x - edge) >= 1, and fails where it is <= -1."""
    a, b = comparison.inputs
    is_less, is_strict = comparison.type.startswith("Less"), not comparison.type.endswith("OrEqual")
    if a.is_constant:
        a, b, is_less = b, a, not is_less
    quant, threshold = found(a.quant, "it does not compare quantised values"), uniform_value(b)
    require(quant.axis is None and quant.dtype.itemsize == 1, "its operand does not have one scale and 8 bits")
    if threshold is None:
        require(quant.same_as(b.quant), "it compares neither with one number nor at one scale")
        middle = np.array(np.iinfo(quant.dtype).min + 128, quant.dtype)
        quant, threshold = QuantParams(quant.scale, middle), 0.0  # a large difference saturates, and keeps its sign
        a = g.with_quant(g.op("Sub", a, b), quant)
    levels = quant.dequantize(np.arange(256) + np.iinfo(quant.dtype).min)
    below = np.count_nonzero(levels < threshold if is_less == is_strict else levels <= threshold)
    return a, float(levels[0]) + (below - 0.5) * quant.step, (-2 if is_less else 2) / quant.step


@rewrite("Equal", "Cast", "MatMul", grade=Grade.ROUNDING)
def one_hot_product_to_gather(op: Op, g: Builder) -> Tensor:
    """Cast(i == 0, 1, 2, ...) @ W = Gather(W, i), with a row of zeros for an i that is out of range"""
    product = _reader(op, "MatMul", through=("Equal", "Cast"))
    reason = "it does not multiply a one-hot tensor"
    to_real = of_type(product.inputs[0].producer, ["Cast"], reason)
    equal = of_type(to_real.inputs[0].producer, ["Equal"], reason)
    require(len(equal.variables) == 1, reason)
    index, table = equal.variables[0], product.inputs[1]
    classes = next(tensor for tensor in equal.inputs if tensor.is_constant)
    require(index.dtype in (np.int32, np.int64) and index.shape[-1:] == (1,), "it does not compare an index")
    is_ramp = classes.shape[-1:] == (classes.size,) and (classes.value == np.arange(classes.size)).all()
    require(is_ramp and table.is_constant and table.rank == 2, "it does not look rows up in a constant table")
    g.absorb(equal, to_real, product)
    rows = g.add(g.op("Clip", g.reshape(index, (-1,)), min=-1, max=classes.size), 1)
    return g.reshape(g.op("Gather", g.constant(np.pad(table.value, ((1, 1), (0, 0)))), rows), product.output.shape)


@rewrite(*_MIRRORED, grade=Grade.EXACT)
def comparison_mirrored(op: Op, g: Builder) -> Tensor:
    """a > b = b < a"""
    return g.op(_MIRRORED[op.type], *op.inputs[::-1])


@rewrite(*_COMPARISONS, grade=Grade.EXACT)
def comparison_by_logic(op: Op, g: Builder) -> Tensor:
    """a >= b = a > b or a == b; a > b = a >= b and not a == b; a == b = a >= b and a <= b"""
    require(op.inputs[0].dtype.kind in "fiu", "it does not compare numbers")
    if op.type == "Equal":
        return g.op("And", g.op("GreaterOrEqual", *op.inputs), g.op("LessOrEqual", *op.inputs))
    same = g.op("Equal", *op.inputs)
    if op.type.endswith("OrEqual"):
        return g.op("Or", g.op(op.type.removesuffix("OrEqual"), *op.inputs), same)
    return g.op("And", g.op(f"{op.type}OrEqual", *op.inputs), g.op("Not", same))


@rewrite(*_LOGIC, grade=Grade.EXACT)
def logic_by_opposite(op: Op, g: Builder) -> Tensor:
    """a and b = not (not a or not b), and the reverse; a xor b = not (a == b); not a = (a == false)"""
    if op.type == "Not":
        return g.op("Equal", op.inputs[0], np.array(False))
    if op.type == "Xor":
        return g.op("Not", g.op("Equal", *op.inputs))
    return g.op("Not", g.op("Or" if op.type == "And" else "And", *(g.op("Not", x) for x in op.inputs)))


@rewrite(*_LOGIC, grade=Grade.EXACT)
def logic_to_arithmetic(op: Op, g: Builder) -> Tensor:
    """a and b = (a * b > 0.5) on masks of 0 and 1, and likewise or, xor and not"""
    masks = [g.cast(x, np.dtype(np.float32)) for x in op.inputs]
    return g.op("Greater", _combined(g, op.type, masks), 0.5)


@rewrite("Sign", "ThresholdedRelu", "Shrink", grade=Grade.ROUNDING)
def threshold_to_where(op: Op, g: Builder) -> Tensor:
    """Sign, ThresholdedRelu and Shrink = comparisons and Where"""
    x = real_input(op)
    if op.type == "ThresholdedRelu":
        return g.op("Where", g.op("Greater", x, op.attrs["alpha"]), x, 0)
    edge, bias = op.attrs.get("lambd", 0), op.attrs.get("bias", 0)
    above, below = (
        g.constant(sign, x.dtype) if op.type == "Sign" else g.affine(x, offset=-sign * bias) for sign in (1, -1)
    )
    return g.op("Where", g.op("Less", x, -edge), below, g.op("Where", g.op("Greater", x, edge), above, 0))


@rewrite("Sign", grade=Grade.EXACT)
def sign_to_floor(op: Op, g: Builder) -> Tensor:
    """Sign(x) = (x > 0) - (x < 0), by Clip and Floor"""
    x = real_input(op)
    return g.minus(_is_negative(g, g.negated(x)), _is_negative(g, x))


def _reader(op: Op, *types: str, through: tuple[str, ...] = (*_COMPARISONS, *_LOGIC)) -> Op:
    """`op` itself, or the operator of one of these types that alone takes its result."""
    for _ in range(_DEEPEST_LOGIC + 1):
        if op.type in types:
            return op
        following = op.only_consumer
        if op.type not in through or following is None:
            break
        op = following
    raise Declined(f"its result does not go into one {' or '.join(types)} alone")


def _is_blocking(x: Tensor) -> bool:
    return (uniform_value(x) or 0) <= _BLOCKED


def _identity(x: Tensor) -> object:
    value = uniform_value(x)
    return x.root if value is None else value


def _require_no_test_for_nan(condition: Tensor) -> None:
    """Declines a condition that looks for NaN or infinity, as in nan_to_num. Such a value times 0 is NaN."""
    tests = [condition]
    for test in tests:
        if (op := test.producer) is None or len(tests) > 2**_DEEPEST_LOGIC:
            continue
        tests += [x for x in op.inputs if x.dtype.kind == "b"]
        is_self_test = len(op.inputs) > len({x.root for x in op.inputs})
        is_comparing = op.type in _COMPARISONS and (is_self_test or any(bounds_of(x).has_mask for x in op.inputs))
        require(not is_comparing and op.type not in ("IsNaN", "IsInf"), "it looks for values that are not finite")


def _mask(g: Builder, condition: Tensor, dtype: np.dtype[Any], depth: int) -> Tensor:
    op = condition.producer
    if op is None or not depth or op.type not in (*_COMPARISONS, *_LOGIC):
        require(depth < _DEEPEST_LOGIC, "no comparison comes before it")
        return g.cast(condition, dtype)
    g.absorb(op)
    if op.type in _LOGIC:
        return _combined(g, op.type, [_mask(g, x, dtype, depth - 1) for x in op.inputs])
    require_finite(*op.inputs)
    a, b = op.inputs if op.type in ("Less", "GreaterOrEqual", "Equal") else op.inputs[::-1]
    # Integers turn into reals in order, and stay apart from a constant that reals hold exactly.
    is_small = any(x.is_constant and (np.abs(x.value) < _EXACT_FLOAT16_INTEGERS).all() for x in op.inputs)
    require(a.dtype == dtype or (a.dtype.kind in "iu" and is_small), "it compares values of another type")
    a, b = g.cast(a, dtype), g.cast(b, dtype)
    difference = g.affine(a, offset=-b.value) if b.is_constant else g.add(g.negated(b), a)
    if op.type == "Equal" and not op.inputs[0].is_float:
        return g.op("Relu", g.minus(1, g.op("Abs", difference)))
    is_less = _is_negative(g, g.negated(g.op("Abs", difference)) if op.type == "Equal" else difference)
    return is_less if op.type in ("Less", "Greater") else g.minus(1, is_less)


def _is_negative(g: Builder, x: Tensor) -> Tensor:
    return g.op("Clip", g.negated(g.op("Floor", x)), min=0, max=1)


def _combined(g: Builder, logic: str, masks: list[Tensor]) -> Tensor:
    if logic == "Not":
        return g.minus(1, masks[0])
    both = g.mul(*masks)
    return both if logic == "And" else g.add(g.add(*masks), g.mul(both, -1 if logic == "Or" else -2))


def _blend(g: Builder, where: Op, mask: Tensor) -> Tensor:
    condition, a, b = where.inputs
    require_finite(a, b)
    _require_no_test_for_nan(condition)
    sides = [(a, mask), (b, g.minus(1, mask))]
    terms = [g.mul(share, x) if x.is_constant else g.mul(x, share) for x, share in sides if uniform_value(x) != 0]
    require(terms, "both sides are zero")
    return g.expand(reduce(g.add, terms), where.output.shape)
