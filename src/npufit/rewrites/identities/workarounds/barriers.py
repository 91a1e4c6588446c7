"""Forms that keep a compiler from fusing an operator with its neighbour. No optimiser that we know takes them out."""

from collections.abc import Callable

from npufit.graph import Op, Tensor
from npufit.graph.op_types import RELABELS
from npufit.rewrites.builder import Builder
from npufit.rewrites.identities.shared.arithmetic import minus, negated
from npufit.rewrites.registry import Grade, Role, found, require, rewrite


@rewrite(grade=Grade.EXACT, needs_evidence=True, role=Role.BARRIER_AFTER)
def barrier_after_by_halves(op: Op, g: Builder) -> Tensor:
    """y = Concat(the first half of y, the second half), which parts an operator from the next"""
    return _halves(g, _again(op, g))


@rewrite(grade=Grade.EXACT, needs_evidence=True, role=Role.BARRIER_BEFORE)
def barrier_before_by_halves(op: Op, g: Builder) -> Tensor:
    """x = Concat(the first half of x, the second half), which parts an operator from those before it"""
    return _again(op, g, _halves)


@rewrite(grade=Grade.EXACT, needs_evidence=True, role=Role.BARRIER_AFTER)
def barrier_after_by_signs(op: Op, g: Builder) -> Tensor:
    """y = Relu(y) - Relu(-y), which parts an operator from the next"""
    require(not op.output.is_quantized, "it works on codes")
    return _signs(g, _again(op, g))


@rewrite(grade=Grade.EXACT, needs_evidence=True, role=Role.BARRIER_BEFORE)
def barrier_before_by_signs(op: Op, g: Builder) -> Tensor:
    """x = Relu(x) - Relu(-x), which parts an operator from those before it"""
    return _again(op, g, _signs)


def _again(op: Op, g: Builder, barrier: Callable[[Builder, Tensor], Tensor] | None = None) -> Tensor:
    is_standard = op.form or not op.node.domain
    require(is_standard and len(op.node.outputs) == 1 and not op.node.captures, "it is not a plain operator")
    require(op.type not in RELABELS and op.variables, "it computes nothing")
    require(op.attrs.get("coordinate_transformation_mode") != "tf_crop_and_resize", "it crops as it resizes")
    if barrier is None:
        return g.on_grid(g.like(op, *op.slots), op.output.quant)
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
    require(x.is_float and not x.is_quantized, "it works on integers or codes")
    return minus(g, g.op("Relu", x), g.op("Relu", negated(g, x)))
