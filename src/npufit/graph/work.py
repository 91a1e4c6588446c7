"""How much an operator computes and how much a tensor weighs."""

import math

from npufit.graph.node import UnknownError
from npufit.graph.op_types import POOLS, RECURRENT, RELABELS
from npufit.graph.operators import Op, Tensor

ORDINARY_GROUPS = 1024  # about what the widest depthwise Convs of mobile networks have


def operations(op: Op) -> int:
    """Multiply-accumulates, or elements touched where there are none. 0 when the shapes are not known."""
    try:
        return _operations(op)
    except UnknownError:
        return 0


def _operations(op: Op) -> int:
    if op.type in RELABELS:
        return 0
    if op.type in ("Conv", "FusedConv"):
        return op.output.size * math.prod(op.inputs[1].shape[1:])
    if op.type == "ConvTranspose":
        return op.inputs[0].size * math.prod(op.inputs[1].shape[1:])
    if op.type in ("MatMul", "Gemm"):
        return op.output.size * op.inputs[0].shape[0 if op.attrs.get("transA") else -1]
    if op.type == "Einsum" and "." not in op.attrs["equation"]:
        terms = op.attrs["equation"].replace(" ", "").partition("->")[0].split(",")
        sizes = {letter: size for term, tensor in zip(terms, op.inputs) for letter, size in zip(term, tensor.shape)}
        return math.prod(sizes.values())
    if op.type in RECURRENT:
        return math.prod(op.inputs[0].shape[:2]) * (op.inputs[1].size + op.inputs[2].size)
    if op.type in POOLS:
        return op.output.size * math.prod(op.attrs["kernel_shape"])
    touched = op.outputs if op.type in ("Slice", "Gather") else (*op.variables, *op.outputs)
    return max(tensor.size for tensor in touched)


def stored_bytes(tensor: Tensor) -> int | None:
    """Its size in memory, as integers when it is quantised."""
    try:
        return tensor.size * (tensor.dtype if (codes := tensor.code_type) is None else codes).itemsize
    except UnknownError:
        return None
