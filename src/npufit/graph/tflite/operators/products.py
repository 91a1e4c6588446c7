"""Matrix products, and the biases of all sums of products."""

import math
from dataclasses import replace

import numpy as np

from npufit.graph.node import Array
from npufit.graph.quantization import QuantParams
from npufit.graph.tflite import layout
from npufit.graph.tflite.operators.activations import activated
from npufit.graph.tflite.table import Call, converts, require
from npufit.graph.tflite.writing import Value, Writer, constant


def bias_for(bias: Value | None, x: Value, weight: Value) -> Value | None:
    """An integer bias has the scale of the products, whatever the file states."""
    if bias is None or bias.array is None or bias.array.dtype.kind == "f" or not (x.quant and weight.quant):
        return bias
    integers, scale = bias.array.reshape(-1), np.asarray(x.quant.scale * weight.quant.scale)
    if (narrow := integers.astype(np.int32)).tolist() != integers.tolist():  # 16x8 models store 64 bits
        return constant(integers * scale.astype(np.float64), np.float32, bias.name)
    quant = QuantParams(scale, np.zeros(scale.shape, np.int32), 0 if scale.ndim else None)
    return constant(narrow, np.int32, bias.name, quant)


def columns_of(x: Value, rows: int) -> Array | None:
    """If our tensor, flattened in place to so many rows, has the file's rows: the file's index of each column."""
    if x.rank < 2 or x.order[0] != 0 or x.shape[0] != rows:
        return None
    return np.arange(math.prod(x.shape[1:])).reshape(x.shape[1:]).transpose([a - 1 for a in x.order[1:]]).reshape(-1)


@converts("FULLY_CONNECTED")
def fully_connected(op: Call, w: Writer) -> Value:
    require(not op.option("weightsFormat"), "its weights are shuffled")
    x, weight = op[0], w.filed(op[1])
    units, depth = weight.shape
    rows, bias = math.prod(x.shape) // depth, bias_for(op.optional(2), x, weight)
    shape = (*x.shape[:-1], units) if op.option("keepNumDims") else (rows, units)
    columns = x.columns
    if columns is not None and columns.size != depth:
        raise ValueError("its weights are not of the shape that the file states")
    if not layout.same_memory(x.shape, x.order, layout.as_filed(x.rank)):
        is_stored = weight.array is not None and not (weight.quant and weight.quant.axis)
        columns = columns_of(x, rows) if is_stored else None
        if columns is None:
            x = w.filed(x)
    if columns is not None:
        assert weight.array is not None
        weight = weight.holding(weight.array.take(columns, axis=1), weight.quant)
    if x.rank > 2 and x.dims[-1] == depth and rows > 1 and not (bias and op.quant):
        # As exporters write a dense layer on a sequence. Between integers the sum before the bias would have no scale.
        product = w.node("MatMul", x, w.laid_out(weight, (1, 0)))
        product = w.node("Add", product, bias) if bias else product
    else:
        product = w.node("Gemm", w.relabelled(x, (rows, depth)), w.filed(weight), *filter(None, [bias]), transB=1)
    product = activated(op, w, product)
    return product if product.dims == shape else w.relabelled(w.rounded(product, op.quant), shape)


@converts("BATCH_MATMUL")
def batch_matmul(op: Call, w: Writer) -> Value:
    operands = []
    for x, is_adjoint in ((op[0], op.option("adjX")), (op[1], op.option("adjY"))):
        order = layout.as_filed(x.rank)
        operands.append(w.laid_out(x, (*order[:-2], order[-1], order[-2]) if is_adjoint else order))
    product = w.node("MatMul", *operands)
    return replace(product, order=layout.as_filed(product.rank))
