"""Element-wise operators and moves of any rank or batch, on a view of rank 4 with a batch of 1."""

from collections.abc import Sequence

import numpy as np

from npufit.graph import Op, Tensor
from npufit.graph.op_types import BROADCASTING, RESHAPES
from npufit.rewrites.builder import Builder
from npufit.rewrites.identities.layout.broadcast import grow
from npufit.rewrites.identities.layout.indexing import SCATTERS, constant_indices, scatter_by_slices
from npufit.rewrites.identities.layout.reshaping import meeting_points, run_before
from npufit.rewrites.identities.shared.axes import image_view, merge_axes, merged_shape, take, with_length
from npufit.rewrites.identities.shared.permuting import permute
from npufit.rewrites.registry import Grade, require, rewrite

_ELEMENTWISE = (
    *BROADCASTING,
    *("Not", "Cast", "Abs", "Neg", "Sign", "Reciprocal"),
    *("Relu", "LeakyRelu", "Clip", "Elu", "Selu", "Celu", "Gelu", "Mish", "Sigmoid", "HardSigmoid", "HardSwish"),
    *("Tanh", "Softplus", "Softsign", "Erf", "Exp", "Log", "Sqrt", "Sin", "Cos", "Floor", "Ceil", "Round"),
    *("Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh", "IsNaN", "IsInf", "Swish"),
)
_ALONG_AXES = ("Transpose", "Slice", "Split", "Concat")
_IN_CHAINS = (*_ELEMENTWISE, *_ALONG_AXES, *RESHAPES, *SCATTERS, "Gather", "Expand", "Softmax")


@rewrite(*_ALONG_AXES, grade=Grade.EXACT)
def move_at_rank_4(op: Op, g: Builder) -> list[Tensor]:
    """Transpose, Slice, Split or Concat = the same between Reshapes, at rank 4 with a batch of 1 wherever it can be"""
    return _on_another_view(op, g)


# Vector kernels treat the end of a row apart, so a function's last bit can depend on the shape.
@rewrite(*_ELEMENTWISE, grade=Grade.ROUNDING)
def elementwise_down_to_rank_4(op: Op, g: Builder) -> list[Tensor]:
    """f(x) = Reshape(f(Reshape(x))), at rank 4 with a batch of 1, by merging axes that are broadcast alike"""
    require(op.output.rank >= 4, "its rank is below 4")
    return _on_another_view(op, g)


@rewrite(*_ELEMENTWISE, grade=Grade.ROUNDING, needs_evidence=True)
def elementwise_up_to_rank_4(op: Op, g: Builder) -> list[Tensor]:
    """An element-wise operator below rank 4 = the same between Reshapes that add leading axes"""
    require(op.output.rank < 4, "its rank is 4 or more")
    return _lowered(op, g, op.inputs)


@rewrite(*_IN_CHAINS, grade=Grade.ROUNDING)
def chain_at_rank_4(op: Op, g: Builder) -> list[Tensor]:
    """A whole chain of operators on tensors above rank 4 = the same chain on views of rank 4"""
    require(any(x.rank > 4 for x in (*op.variables, *op.outputs)), "its tensors have at most 4 axes")
    for last in meeting_points(op, _fits_chain):
        if all(x.rank <= 4 for x in last.outputs):
            break
    run = run_before(last, lambda x: x.rank > 4 and x.producer and _fits_chain(x.producer))
    require(len(run) > 1 and _fits_chain(op), "it is not part of a chain")
    g.absorb(*run)
    views: dict[str, Tensor] = {}
    for one in run:
        results = _lowered(one, g, [views.get(x.root, x) for x in one.inputs])
        views.update(zip((x.name for x in one.outputs), results))
    return results


def _on_another_view(op: Op, g: Builder) -> list[Tensor]:
    shapes = [x.shape for x in (*op.variables, *op.outputs)]
    require(any(len(shape) != 4 or shape[0] != 1 for shape in shapes), "it is in that form already")
    results = _lowered(op, g, op.inputs)
    made = [step.output.shape for step in g.draft.ops() if step.type == op.type]
    require(made != [op.output.shape] or any(len(shape) != 4 for shape in shapes), "none of its axes can be merged")
    return results


def _fits_chain(op: Op) -> bool:
    has_indices = op.type in ("Gather", *SCATTERS)
    return op.type in _IN_CHAINS and (not has_indices or op.inputs[1].is_constant)


def _lowered(op: Op, g: Builder, operands: Sequence[Tensor]) -> list[Tensor]:
    require(all(x.size for x in (*operands, *op.outputs)), "one of its tensors is empty")
    x = operands[0]
    if op.type in _ELEMENTWISE:
        results = [_elementwise(op, g, operands)]
    elif op.type in ("Split", "Concat", "Softmax"):
        results = _along_axis(op, g, operands)
    elif op.type == "Transpose":
        results = [permute(g, x, op.attrs["perm"])]
    elif op.type == "Slice":
        for axis, kept in enumerate(op.attrs["ranges"]):
            view, at = image_view(x.shape, axis)
            x = g.reshape(take(g, g.reshape(x, view), at, kept), with_length(x.shape, axis, len(kept)))
        results = [x]
    elif op.type == "Gather":
        results = [take(g, x, op.attrs["axis"], constant_indices(op))]
    elif op.type == "Expand":
        results = [grow(g, x, op.output.shape)]
    elif op.type in SCATTERS:
        results = [scatter_by_slices(op, g, x, operands[2])]
    else:
        results = [x]
    return [g.reshape(result, wanted.shape) for result, wanted in zip(results, op.outputs)]


def _along_axis(op: Op, g: Builder, operands: Sequence[Tensor]) -> list[Tensor]:
    view, at = image_view(operands[0].shape, op.attrs["axis"])
    viewed = {x.name: g.reshape(x, with_length(view, at, -1)) for x in operands}
    parts = [viewed[x.name] for x in operands]
    if op.type == "Split":
        return g.multi("Split", len(op.outputs), *parts, axis=at, split=op.attrs["split"])
    if op.type == "Concat":
        return [g.with_quant(g.concat(parts, at), op.output.quant)]
    require(len(op.attrs["axes"]) == 1 and (g.opset >= 13 or at == 3), "its Softmax spans several axes")
    return [g.with_quant(g.op("Softmax", *parts, axis=at), op.output.quant)]


def _elementwise(op: Op, g: Builder, operands: Sequence[Tensor]) -> Tensor:
    shape = op.output.shape
    shapes = [(1,) * (len(shape) - x.rank) + x.shape for x in operands]
    groups = merge_axes(shape, lambda left, right: all((one[left] > 1) == (one[right] > 1) for one in shapes))
    if len(groups) > 4:
        # Its operands take turns in being broadcast, so no axes merge until they are written out.
        grown = [g.constant(np.broadcast_to(x.value, shape)) if x.is_constant else grow(g, x, shape) for x in operands]
        return _elementwise(op, g, grown)
    is_scalar = [x.is_constant and x.size == 1 and x.rank <= 4 for x in operands]
    views = [
        x if kept else g.reshape(x, merged_shape(one, groups)) for x, one, kept in zip(operands, shapes, is_scalar)
    ]
    return g.with_quant(g.like(op, *views), op.output.quant)
