"""What an operator asks of any chip, in the few numbers that its time depends on."""

import math
from typing import Literal, NamedTuple

from npufit.graph import Op
from npufit.graph.op_types import COPIES, POOLS, RECURRENT, RELABELS, SOFTMAXES, WEIGHTED
from npufit.graph.work import operations

Kernel = Literal["product", "depthwise", "move", "arithmetic", "function"]

_MOVERS = COPIES | {"Concat", "Pad", "Cast", "ScatterND", "ScatterElements", "Resize", "Shape"}
_FUNCTIONS = frozenset(
    {
        *SOFTMAXES,
        *("Exp", "Log", "Pow", "Sigmoid", "Tanh", "Erf", "Gelu", "Elu", "Selu", "Celu", "Softplus", "Mish", "Swish"),
        *("Sin", "Cos", "Tan", "Atan", "LRN", "ReduceLogSumExp", "TopK", "NonMaxSuppression", "GridSample"),
    }
)
# Passes over the data, where there are several.
_PASSES = dict.fromkeys(("LayerNormalization", "InstanceNormalization", "GroupNormalization"), 3)


class Workload(NamedTuple):
    kernel: Kernel
    steps: int  # multiply-accumulates, or values handled
    read: int  # values of run-time operands
    written: int
    weights: int
    inputs: int = 1  # channels that are summed
    outputs: int = 1


def workload(op: Op) -> Workload:
    """Raises UnknownError when a shape is not known."""
    read, written = sum(one.size for one in op.variables), sum(one.size for one in op.outputs)
    if op.type in RELABELS:
        return Workload("move", 0, 0, 0, 0)
    if op.type in WEIGHTED or op.type in RECURRENT:
        weights = sum(one.size for one in op.inputs if one.is_constant)
        steps = operations(op)
        if op.type in ("Conv", "FusedConv"):
            outputs, inputs = op.inputs[1].shape[:2]
            is_depthwise = inputs == 1 and op.attrs["group"] > 1
            return Workload("depthwise" if is_depthwise else "product", steps, read, written, weights, inputs, outputs)
        outputs = op.output.shape[1 if op.type == "ConvTranspose" else -1] if op.output.rank else 1
        return Workload("product", steps, read, written, weights, math.ceil(steps / (written or 1)), outputs)
    if op.type in ("Slice", "Gather", "GatherND", "GatherElements"):
        read = written
    steps = max(read, written) if op.type in POOLS else operations(op) * _PASSES.get(op.type, 1)
    kernel: Kernel = "move" if op.type in _MOVERS else "function" if op.type in _FUNCTIONS else "arithmetic"
    return Workload(kernel, steps, read, written, 0)
