"""ONNX Runtime's own fused operators, which its optimiser leaves in saved models, as standard ones."""

from npufit.graph import Op, Tensor
from npufit.graph.quantization import PLAIN_OPS_OF_INTEGER_FORMS
from npufit.rewrites.builder import Builder
from npufit.rewrites.identities.shared.activation_names import Activation
from npufit.rewrites.identities.shared.arithmetic import affine
from npufit.rewrites.identities.shared.permuting import flipped
from npufit.rewrites.registry import Grade, require, rewrite


@rewrite("FusedConv", grade=Grade.ROUNDING)
def unfuse_conv(op: Op, g: Builder) -> Tensor:
    """FusedConv(x, W, B, Z) = activation(Conv(x, W, B) + Z)"""
    window = {key: op.attrs[key] for key in ("strides", "dilations", "pads", "group")}
    result = affine(g, g.conv(op.inputs[0], op.inputs[1], op.input(2), **window), offset=op.input(3))
    if not op.attrs.get("activation"):
        return result
    values = iter(op.attrs.get("activation_params", ()))
    return Activation.named(op.attrs["activation"], alpha=values, beta=values, min=values, max=values).apply(g, result)


@rewrite("FusedGemm", grade=Grade.ROUNDING)
def unfuse_gemm(op: Op, g: Builder) -> Tensor:
    """FusedGemm(A, B, C) = activation(Gemm(A, B, C))"""
    product = g.op("Gemm", *op.inputs, **{key: op.attrs.get(key) for key in ("alpha", "beta", "transA", "transB")})
    if not op.attrs.get("activation"):
        return product
    prefix = "activation_"
    values = {key.removeprefix(prefix): iter([value]) for key, value in op.attrs.items() if key.startswith(prefix)}
    return Activation.named(op.attrs["activation"], **values).apply(g, product)


@rewrite("FusedMatMul", "TransposeMatMul", grade=Grade.ROUNDING)
def unfuse_matmul(op: Op, g: Builder) -> Tensor:
    """FusedMatMul(A, B) = alpha * MatMul(A, B), after the Transposes that it names"""
    operands = []
    for letter, x in zip("AB", op.inputs):
        if op.attrs.get(f"transBatch{letter}"):
            x = g.transpose(x, (*range(1, x.rank - 1), 0, x.rank - 1))
        operands.append(flipped(g, x) if op.attrs.get(f"trans{letter}") and x.rank > 1 else x)
    return affine(g, g.op("MatMul", *operands), op.attrs.get("alpha"))


@rewrite(*PLAIN_OPS_OF_INTEGER_FORMS, grade=Grade.ROUNDING)
def qoperator_to_qdq(op: Op, g: Builder) -> Tensor:
    """QLinearConv and its kin = DequantizeLinear, the plain operator, QuantizeLinear"""
    require(op.form, "it is not in QOperator form")
    require(op.type != "Softmax" or op.attrs["axes"] == (op.output.rank - 1,), "it spans other axes than the last")
    return g.like(op, *op.inputs)
