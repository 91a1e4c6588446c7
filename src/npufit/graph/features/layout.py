"""Features of operators that work along axes or rearrange them."""

import math

from npufit.graph.features.registry import op_feature
from npufit.graph.operators import Op
from npufit.graph.parameters import REDUCTIONS, SOFTMAXES

WITH_AXES = (*REDUCTIONS, *SOFTMAXES, "Slice")
_WITH_AXIS = (
    *("Concat", "Split", "ArgMax", "ArgMin", "Gather", "GatherElements", "ScatterElements", "TopK", "CumSum"),
    *("LayerNormalization", "LpNormalization", "RMSNormalization"),
)


def _axes(op: Op) -> tuple[int, ...]:
    if op.type == "Pad":
        pads, rank = op.attrs["pads"], op.inputs[0].rank
        return tuple(axis for axis in range(rank) if pads[axis] or pads[axis + rank])
    return tuple(op.attrs["axes"]) if op.type in WITH_AXES else (op.attrs["axis"],)


@op_feature(*WITH_AXES, *_WITH_AXIS, "Pad")
def axes_from_end(op: Op) -> tuple[int, ...]:
    """The axes that it works on, as negative numbers: -1 is the width, -2 the height, -3 the channel."""
    return tuple(sorted(axis - op.inputs[0].rank for axis in _axes(op)))


@op_feature(*WITH_AXES, *_WITH_AXIS, "Pad")
def axis_count(op: Op) -> int:
    """Number of axes that it works on."""
    return len(_axes(op))


@op_feature(*WITH_AXES, *_WITH_AXIS, "Pad")
def outer_elements(op: Op) -> int:
    """Product of the dimensions before the first axis that it works on."""
    return math.prod(op.inputs[0].shape[: min(_axes(op), default=0)])


@op_feature("Transpose")
def moves_batch(op: Op) -> bool:
    """Whether the first axis changes place."""
    return bool(op.attrs["perm"]) and op.attrs["perm"][0] != 0


@op_feature("Reshape", "Flatten", "Squeeze", "Unsqueeze")
def changes_batch(op: Op) -> bool:
    """Whether the size of the first axis changes."""
    return op.inputs[0].shape[:1] != op.output.shape[:1]
