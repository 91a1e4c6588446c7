"""Features that every operator has."""

from collections import Counter

from npufit.graph import work
from npufit.graph.features.registry import op_feature
from npufit.graph.operators import Op


@op_feature()
def op(op: Op) -> str:
    """The plain operator: Conv for QLinearConv, Resize for Upsample."""
    return op.type


@op_feature()
def onnx_op(op: Op) -> str:
    """The operator as an ONNX file names it."""
    return op.node.op


@op_feature()
def domain(op: Op) -> str:
    """The operator's domain; empty for standard ONNX."""
    return op.node.domain


@op_feature()
def inputs(op: Op) -> int:
    """Number of data operands. Axes, pads and other settings do not count."""
    return len(op.inputs)


@op_feature()
def outputs(op: Op) -> int:
    """Number of results."""
    return len(op.outputs)


@op_feature()
def variables(op: Op) -> int:
    """Number of data operands that are known only at run time."""
    return len(op.variables)


@op_feature()
def constants(op: Op) -> int:
    """Number of constant data operands."""
    return len(op.inputs) - len(op.variables)


@op_feature()
def repeats(op: Op) -> int:
    """The most times that one tensor appears among the data operands."""
    return max(Counter(tensor.root for tensor in op.inputs).values(), default=0)


@op_feature()
def quantized(op: Op) -> bool:
    """Whether all run-time operands and results are held as integers."""
    return op.in_integers


@op_feature()
def empty_inputs(op: Op) -> int:
    """Number of inputs that are written as an empty name."""
    return op.node.inputs.count("")


@op_feature()
def unused_outputs(op: Op) -> int:
    """Number of results that nothing reads."""
    return sum(not op.graph.is_used(tensor.name) for tensor in op.outputs)


@op_feature()
def operations(op: Op) -> int:
    """Multiply-accumulates, or elements touched where there are none."""
    return work.operations(op)


@op_feature()
def highest_rank(op: Op) -> int:
    """The highest rank among its data operands and results."""
    return max(tensor.rank for tensor in (*op.inputs, *op.outputs))
