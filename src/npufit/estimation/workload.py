"""What an operator asks of any chip, in the few numbers that its time depends on."""

import math
from typing import Literal, NamedTuple

from npufit.graph import Op, UnknownError
from npufit.graph.op_types import COPIES, POOLS, RECURRENT, RELABELS, SOFTMAXES, WEIGHTED
from npufit.graph.work import operations

Kernel = Literal["window", "pointwise", "depthwise", "move", "interleave", "arithmetic", "function"]
PRODUCT_KERNELS = frozenset({"window", "pointwise", "depthwise"})

_MOVERS = COPIES | {"Concat", "Pad", "Cast", "ScatterND", "ScatterElements"}
_SELECTORS = frozenset({"Slice", "Gather", "GatherND", "GatherElements"})
_FUNCTIONS = frozenset(
    {
        *SOFTMAXES,
        *("Exp", "Log", "Pow", "Sigmoid", "Tanh", "Erf", "Gelu", "Elu", "Selu", "Celu", "Softplus", "Mish", "Swish"),
        *("Sin", "Cos", "Tan", "Atan", "LRN", "ReduceLogSumExp", "TopK", "NonMaxSuppression", "GridSample"),
    }
)
# A mean, a variance and the result each take a pass over the data. An interpolation weighs four neighbours.
_PASSES = dict.fromkeys(("LayerNormalization", "InstanceNormalization", "GroupNormalization"), 3) | {"Resize": 4}


class Workload(NamedTuple):
    kernel: Kernel
    steps: int  # multiply-accumulates, or values handled
    read: int = 0  # of a product: the values of its run-time operands, its results and its weights
    written: int = 0
    weights: int = 0
    inputs: int = 1  # channels that each result sums
    outputs: int = 1
    is_strided: bool = False
    launches: int = 1  # one for each time step or each matrix of a stack
    enlarged: int = 0  # of a ConvTranspose: the values of its operand with zeros between them


def has_products(op: Op) -> bool:
    return op.type in WEIGHTED or op.type in RECURRENT


def is_depthwise(op: Op) -> bool:
    dims = op.inputs[1].type.dims if op.type in ("Conv", "FusedConv") else None
    return dims is not None and dims[1:2] == (1,) and op.node.attributes.get("group", 1) > 1


def workload(op: Op) -> Workload:
    """Raises UnknownError when a shape is not known, or how often a body runs."""
    if op.node.has_bodies:
        raise UnknownError(f"what {op.name!r} runs is decided at run time")
    if op.type in RELABELS or op.type in ("Shape", "Size"):
        return Workload("move", 0)
    sizes, written = [one.size for one in op.variables], sum(one.size for one in op.outputs)
    if has_products(op):
        return _product(op, sum(sizes), written)
    steps = written if op.type in _SELECTORS else max([written, *sizes])
    if op.type == "Concat" and op.output.rank > 1 and op.attrs["axis"] in (-1, op.output.rank - 1):
        return Workload("interleave", steps)
    if op.type in _MOVERS or (op.type == "Resize" and op.attrs.get("mode") == "nearest"):
        return Workload("move", steps)
    if op.type in POOLS:  # a 3x3 window is one step
        steps = max(steps, operations(op) // 9)
    return Workload("function" if op.type in _FUNCTIONS else "arithmetic", steps * _PASSES.get(op.type, 1))


def _product(op: Op, read: int, written: int) -> Workload:
    steps, weights = operations(op), sum(one.size for one in op.inputs[:3] if one.is_constant and one.rank > 1)
    if op.type in ("Conv", "FusedConv"):
        outputs, inputs, *window = op.inputs[1].shape
        if is_depthwise(op):
            return Workload("depthwise", steps, read, written, weights, 1, outputs)
        if math.prod(window) == 1:
            return Workload("pointwise", steps, read, written, weights, inputs, outputs)
        return Workload("window", steps, read, written, weights, inputs, outputs, max(op.attrs["strides"]) > 1)
    if op.type == "ConvTranspose":
        inputs, outputs, *_ = op.inputs[1].shape
        inputs, enlarged = inputs // op.attrs["group"], read * math.prod(op.attrs["strides"])
        return Workload("window", steps, read, written, weights, inputs, outputs, enlarged > read, enlarged=enlarged)
    if op.type in RECURRENT:
        directions, gates, hidden = op.inputs[2].shape
        times = op.inputs[0].shape[1 if op.attrs.get("layout") else 0]
        return Workload("pointwise", steps, read, written, weights * times, hidden, gates, False, times * directions)
    outputs = op.output.shape[-1] if op.output.rank else 1
    stack = math.prod(op.inputs[1].shape[:-2]) if op.type == "MatMul" else 1
    return Workload("pointwise", steps, read, written, weights, steps // (written or 1), outputs, False, stack)
