"""Features that tell when an operator does nothing, so that a runtime may drop it."""

import numpy as np

from npufit.graph.features.registry import op_feature
from npufit.graph.operators import Op


@op_feature("MaxPool", "AveragePool", "Resize", "Div", "Transpose")
def no_op(op: Op) -> bool:
    """Whether its result is always its first operand."""
    if op.inputs[0].shape != op.output.shape:
        return False
    if op.type == "Div":
        return op.inputs[1].is_constant and bool(np.all(op.inputs[1].value == 1))
    if op.type == "Transpose":
        return list(op.attrs["perm"]) == sorted(op.attrs["perm"])
    if op.type == "Resize":
        return set(op.attrs["scales"]) == {1} and op.attrs["coordinate_transformation_mode"] != "tf_crop_and_resize"
    return {*op.attrs["kernel_shape"], *op.attrs["strides"]} == {1}


@op_feature("Slice")
def open_slice(op: Op) -> bool:
    """Whether it is written as [0:] on every axis, with the largest int64 as the end: a no-op at any shape."""
    if not all(tensor.is_constant for tensor in op.parameter_inputs.values()):
        return False
    wanted = {"starts": 0, "ends": np.iinfo(np.int64).max, "steps": 1}
    return all(np.all(np.asarray(op.given.get(key, value), np.int64) == value) for key, value in wanted.items())


@op_feature("Cast", "Expand")
def keeps_type(op: Op) -> bool:
    """Whether its result has the shape and element type of its operand."""
    return op.inputs[0].dtype == op.output.dtype and (op.type == "Cast" or op.inputs[0].shape == op.output.shape)


@op_feature("Add", "Sub", "Mul", "Div")
def neutral_operand(op: Op) -> bool:
    """Whether it adds or subtracts a single constant 0, or multiplies or divides by a single constant 1."""
    candidates = op.inputs if op.type in ("Add", "Mul") else op.inputs[1:]
    neutral = 0 if op.type in ("Add", "Sub") else 1
    return len(op.variables) == 1 and any(
        tensor.is_constant
        and tensor.size == 1
        and tensor.rank <= op.variables[0].rank
        and tensor.value.item() == neutral
        for tensor in candidates
    )
