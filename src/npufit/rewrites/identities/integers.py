"""Narrow integers by way of a wider type, which toolchains get right more often."""

from onnx import TensorProto, helper

from npufit.graph import Op, Tensor
from npufit.rewrites.builder import Builder
from npufit.rewrites.registry import Grade, require, rewrite


@rewrite("Cast", grade=Grade.EXACT)
def cast_through_int32(op: Op, g: Builder) -> Tensor:
    """Cast(x) = Cast(Cast(x, int32)) from an integer of 8 or 16 bits to a real"""
    x = op.inputs[0]
    require(x.dtype.kind in "iu" and x.dtype.itemsize <= 2, "its operand is not an integer of 8 or 16 bits")
    require(op.output.is_float, "its result is not real")
    wide = g.op("Cast", x, to=TensorProto.INT32)
    return g.op("Cast", wide, to=helper.np_dtype_to_tensor_dtype(op.output.dtype))
