"""Features of operators that work along axes or rearrange them."""

import math

import numpy as np

from npufit.graph.features.registry import op_feature
from npufit.graph.node import UnknownError
from npufit.graph.op_types import REDUCTIONS, RESHAPES, SOFTMAXES
from npufit.graph.operators import Op, Tensor

WITH_AXES = (*REDUCTIONS, *SOFTMAXES, "Slice")
WITH_AXIS = (
    *("Concat", "Split", "ArgMax", "ArgMin", "Gather", "GatherElements", "ScatterElements", "TopK", "CumSum"),
    *("LayerNormalization", "LpNormalization", "RMSNormalization"),
)


def _axes(op: Op) -> tuple[int, ...]:
    if op.type == "Pad":
        pads, rank = op.attrs["pads"], op.inputs[0].rank
        return tuple(axis for axis in range(rank) if pads[axis] or pads[axis + rank])
    return tuple(op.attrs["axes"]) if op.type in WITH_AXES else (op.attrs["axis"],)


@op_feature(*WITH_AXES, *WITH_AXIS, "Pad")
def axes_from_end(op: Op) -> tuple[int, ...]:
    """The axes that it works on, as negative numbers: -1 is the width, -2 the height, -3 the channel."""
    return tuple(sorted(axis - op.inputs[0].rank for axis in _axes(op)))


@op_feature(*WITH_AXES, *WITH_AXIS, "Pad")
def axis_count(op: Op) -> int:
    """Number of axes that it works on."""
    return len(_axes(op))


@op_feature(*WITH_AXES, *WITH_AXIS, "Pad")
def outer_elements(op: Op) -> int:
    """Product of the dimensions before the first axis that it works on."""
    return math.prod(op.inputs[0].shape[: min(_axes(op), default=0)])


@op_feature("Concat", "Split")
def equal_parts(op: Op) -> bool:
    """Whether the parts that it joins or gives are all of one size."""
    return len({part.shape for part in (op.inputs if op.type == "Concat" else op.outputs)}) == 1


@op_feature("Concat")
def joins_shared_input(op: Op) -> bool:
    """Whether an input that another operator reads too has the result's scale already, so that nothing rescales it."""
    shared = [tensor.quant for tensor in op.variables if len(tensor.consumers) > 1]
    own = op.output.quant
    return any(quant.step == own.step if quant and own else quant is own for quant in shared)


@op_feature("Mul")
def reshaped_from_one_shape(op: Op) -> bool:
    """Whether both operands are computed in one shape, and then reshaped by more than leading ones up to 4 axes."""
    sources = [_before_reshapes(tensor) for tensor in op.inputs]
    if any(source is tensor or source.producer is None for source, tensor in zip(sources, op.inputs)):
        return False
    first, second = (_at_rank_4(source) for source in sources)
    return first == second and first not in map(_at_rank_4, op.inputs)


def _before_reshapes(tensor: Tensor) -> Tensor:
    while (producer := tensor.producer) and producer.type in RESHAPES:
        tensor = producer.inputs[0]
    return tensor


def _at_rank_4(tensor: Tensor) -> tuple[int, ...]:
    return (1,) * (4 - tensor.rank) + tuple(tensor.shape)


@op_feature("Transpose")
def moves_batch(op: Op) -> bool:
    """Whether the first axis changes place."""
    return bool(op.attrs["perm"]) and op.attrs["perm"][0] != 0


@op_feature(*RESHAPES)
def changes_batch(op: Op) -> bool:
    """Whether the size of the first axis changes."""
    return op.inputs[0].shape[:1] != op.output.shape[:1]


@op_feature("ScatterND")
def update_rank(op: Op) -> int:
    """Number of axes in one update: 0 for single elements, 1 for whole lines."""
    return op.inputs[0].rank - op.inputs[1].shape[-1]


@op_feature(*WITH_AXES)
def first_axis_from_end(op: Op) -> int | None:
    """The outermost axis that it works on, as a negative number."""
    return min(axes_from_end(op), default=None)


@op_feature(*WITH_AXES, "Gather")
def long_axis_count(op: Op) -> int:
    """Number of axes that it works on and that are longer than 1."""
    return sum(op.inputs[0].shape[axis] > 1 for axis in axes_from_end(op))


@op_feature("Slice")
def plain_bounds(op: Op) -> bool:
    """Whether no start is negative and no end lies outside its axis, but for the largest int64, which means all."""
    if "ranges" not in op.attrs:
        raise UnknownError("its bounds are known only at run time")
    sizes = [op.inputs[0].shape[axis] for axis in op.attrs["axes"]]
    ends_fit = all(abs(end) <= size or end == 2**63 - 1 for end, size in zip(op.given["ends"], sizes))
    return ends_fit and all(start >= 0 for start in op.given["starts"])


@op_feature("Transpose")
def last_axis_goes_to(op: Op) -> int:
    """Where the last axis ends up, as a negative number."""
    perm = op.attrs["perm"]
    return int(perm.index(len(perm) - 1)) - len(perm) if perm else -1


@op_feature("Transpose")
def undoes_producer(op: Op) -> bool:
    """Whether it is the only reader of a Transpose, and restores the order from before that one."""
    before = op.inputs[0].producer
    if before is None or before.type != "Transpose" or before.only_consumer is None:
        return False
    return all(before.attrs["perm"][axis] == index for index, axis in enumerate(op.attrs["perm"]))


@op_feature("Transpose")
def keeps_unit_axis(op: Op) -> bool:
    """Whether an axis of size 1 stays in its place, so that the same move works at a lower rank."""
    return any(axis == index and op.inputs[0].shape[axis] == 1 for index, axis in enumerate(op.attrs["perm"]))


@op_feature("Transpose")
def keeps_neighbours(op: Op) -> bool:
    """Whether two axes that follow one another still do afterwards, so that they can move as one."""
    return bool((np.diff(op.attrs["perm"]) == 1).any())


@op_feature("Gather")
def splits_axis(op: Op) -> bool:
    """Whether constant indices take each element once, row by row or column by column, as a Reshape would."""
    indices, length = op.inputs[1], op.inputs[0].shape[op.attrs["axis"]]
    if not indices.is_constant or indices.size != length:
        return False
    return any(np.array_equal(indices.value.ravel(order), np.arange(length)) for order in ("C", "F"))
