"""Products with constant weights: dense layers in other forms, and Fourier transforms as dense layers."""

import math

import numpy as np

from npufit.graph import Array, Op, Tensor
from npufit.rewrites.builder import Builder
from npufit.rewrites.identities.shared.arithmetic import real_input
from npufit.rewrites.identities.shared.permuting import Lines, flipped, permute_into, plane
from npufit.rewrites.registry import Grade, found, of_type, require, rewrite

_LONGEST_TRANSFORM = 2048
_LAST_WITH_AXIS_ATTRIBUTE = 19


@rewrite("MatMul", grade=Grade.ROUNDING)
def matmul_to_gemm(op: Op, g: Builder) -> Tensor:
    """x @ W + b, with constant W and b = Gemm(x as a matrix, W, b)"""
    x, weight, bias = dense_layer(op, g)
    product = g.op("Gemm", g.reshape(x, (-1, weight.shape[0])), flipped(g, weight), bias, transB=1)
    return g.reshape(product, op.output.shape)


@rewrite("MatMul", "Gemm", grade=Grade.ROUNDING)
def matmul_to_conv(op: Op, g: Builder) -> Tensor:
    """x @ W + b, with constant W and b = a 1x1 Conv with the rows of x as its pixels; so is W @ x"""
    if op.type == "MatMul" and op.inputs[0].is_constant:
        return _weight_first_to_conv(op, g)
    x, weight, bias = dense_layer(op, g)
    depth, columns = weight.shape
    pixels = Lines(g, x, [x.rank - 1]).along_channels()
    planes = g.conv(pixels, g.reshape(flipped(g, weight), (columns, depth, 1, 1)), bias)
    return permute_into(g, planes, (0, 2, 3, 1), op.output.shape)


@rewrite("Gemm", grade=Grade.ROUNDING)
def gemm_to_matmul(op: Op, g: Builder) -> Tensor:
    """Gemm(A, B, C) = alpha * A @ B + beta * C"""
    a, b, gain, offset = _gemm_terms(op, g)
    return g.affine(g.op("MatMul", a, b), gain, offset)


@rewrite("Gemm", grade=Grade.ROUNDING)
def gemm_to_plain_gemm(op: Op, g: Builder) -> Tensor:
    """Any Gemm = a Gemm with no alpha, beta or transposes and a constant row as its bias, and the rest around it"""
    a, b, gain, offset = _gemm_terms(op, g)
    settings = tuple(op.attrs[key] for key in ("alpha", "beta", "transA", "transB"))
    bias = _row_bias(g, offset, b.shape[1]) if gain == 1 else None
    has_plain_bias = offset is None or (bias is not None and offset.shape == bias.shape)
    require(settings != (1, 1, 0, 0) or not has_plain_bias, "it is plain already")
    # A bias of zeros keeps an optimiser from making the following Add the Gemm's third input again.
    zeros = None if offset is None else np.zeros(b.shape[1])
    return g.affine(g.op("Gemm", a, b, bias or zeros), gain, None if bias else offset)


@rewrite("MatMul", "Gemm", grade=Grade.ROUNDING)
def matmul_pad_depth(op: Op, g: Builder) -> Tensor:
    """x @ W = [x, 0] @ [W; 0], with a depth that is a multiple of channel_multiple and so not prime"""
    x, weight, bias = dense_layer(op, g)
    depth, columns = weight.shape
    extra = -depth % g.parameters.channel_multiple
    require(extra, f"its depth is a multiple of {g.parameters.channel_multiple} already")
    rows = g.reshape(x, (-1, depth))
    zeros = g.with_quant(g.constant(np.zeros((rows.shape[0], extra)), x.dtype), op.inputs[0].quant)
    padded = g.with_quant(g.concat([rows, zeros], 1), op.inputs[0].quant)
    deeper = np.concatenate([weight.value, np.zeros((extra, columns), x.dtype)])
    return g.reshape(g.op("Gemm", padded, deeper.T, bias, transB=1), op.output.shape)


@rewrite("MatMul", "Gemm", grade=Grade.ROUNDING)
def matmul_split_depth(op: Op, g: Builder) -> Tensor:
    """x @ W = x[:k] @ W[:k] + x[k:] @ W[k:], in parts at most max_product_depth deep"""
    x, weight, bias = dense_layer(op, g)
    depth, columns = weight.shape
    deepest = g.parameters.max_product_depth
    require(depth > deepest, f"it is no deeper than {deepest}")
    step = math.ceil(depth / math.ceil(depth / deepest))
    rows, total = g.reshape(x, (-1, depth)), None
    for start in range(0, depth, step):
        end = min(start + step, depth)
        # Each part has a bias, or an optimiser would make the running total its third input.
        own_bias = bias if bias and not start else np.zeros(columns)
        part = g.op("Gemm", g.slice(rows, 1, start, end), weight.value[start:end].T, own_bias, transB=1)
        total = g.add(total, part) if total else part
    return g.reshape(total or rows, op.output.shape)


@rewrite("MatMul", "Gemm", "Split", grade=Grade.ROUNDING)
def split_projection(op: Op, g: Builder) -> list[Tensor]:
    """Split(x @ W + b) = x @ W1 + b1, x @ W2 + b2, ..., such as the Q, K and V of an attention block"""
    product = op
    for kind in ("Split", "Add"):
        product = found(product.variables[0].producer, "no MatMul comes before it") if product.type == kind else product
    require(product.type in ("MatMul", "Gemm"), "no MatMul comes before it")
    g.absorb(product)
    x, weight, bias = dense_layer(product, g)
    reason = "no Split of the product's columns follows"
    split = of_type(next((one for one in g.covered if one.type == "Add"), product).only_consumer, ["Split"], reason)
    require(split.attrs["axis"] == split.inputs[0].rank - 1, reason)
    require(op.type != "Split" or split.node is op.node, "another Split comes before it")
    g.absorb(split)
    rows, ends = g.reshape(x, (-1, weight.shape[0])), np.cumsum(split.attrs["split"]).tolist()
    return [
        g.reshape(g.op("Gemm", rows, g.slice(weight, 1, start, end), bias and g.slice(bias, 0, start, end)), one.shape)
        for start, end, one in zip([0, *ends], ends, split.outputs)
    ]


def dense_layer(op: Op, g: Builder, *, takes_bias: bool = True) -> tuple[Tensor, Tensor, Tensor | None]:
    """(x, W [depth, columns], b [columns]) of a dense layer. Absorbs the Add that holds a MatMul's bias."""
    x, weight = real_input(op), op.inputs[1]
    require(weight.is_constant and not x.is_constant, "its second operand is not a constant weight")
    require(x.size and weight.size, "the tensor is empty")
    if op.type == "Gemm":
        x, weight, _, offset = _gemm_terms(op, g)
        bias = _row_bias(g, offset, weight.shape[1])
        require(bias or offset is None, "its bias is not one constant row")
        return x, weight, bias
    require(math.prod(weight.shape[:-2]) == 1, "it has a stack of weight matrices")
    columns = weight.shape[-1] if weight.rank > 1 else 1
    following, bias = op.only_consumer, None
    is_bias = takes_bias and following and following.type == "Add" and len(following.variables) == 1 and weight.rank > 1
    # A Q between the two rounds and clips the product, and has to stay.
    if following and is_bias and following.output.shape == op.output.shape and not op.output.is_quantized:
        bias = _row_bias(g, next(one for one in following.inputs if one.is_constant), columns)
        g.absorb(*([following] if bias else []))
    return x, g.reshape(weight, (x.shape[-1], columns)), bias


def _gemm_terms(op: Op, g: Builder) -> tuple[Tensor, Tensor, float, Tensor | None]:
    """(A, B, gain, offset) such that the Gemm is A @ B * gain + offset. A constant B takes the gain in."""
    a, b, offset, gain = real_input(op), op.inputs[1], op.input(2), op.attrs["alpha"]
    a = flipped(g, a) if op.attrs["transA"] else a
    b = flipped(g, b) if op.attrs["transB"] else b
    if b.is_constant:
        b, gain = g.affine(b, gain), 1
    beta = op.attrs.get("beta", 1)
    return a, b, gain, g.affine(offset, beta) if offset and beta else None


def _row_bias(g: Builder, offset: Tensor | None, columns: int) -> Tensor | None:
    if offset is None or not offset.is_constant or math.prod(offset.shape[:-1]) > 1:
        return None
    return offset if offset.shape == (columns,) else g.constant(np.broadcast_to(offset.value.reshape(-1), columns))


def _weight_first_to_conv(op: Op, g: Builder) -> Tensor:
    weight, x = real_input(op), op.inputs[1]
    require(weight.rank == 2 and x.rank >= 2, "its constant is not one matrix")
    rows, depth = weight.shape
    stacked = g.reshape(x, (1, -1, depth, x.shape[-1]))
    pixels = permute_into(g, stacked, (0, 2, 1, 3), (1, depth, *plane(x.size // depth)))
    planes = g.conv(pixels, g.reshape(weight, (rows, depth, 1, 1)))
    return permute_into(g, g.reshape(planes, (1, rows, -1, x.shape[-1])), (0, 2, 1, 3), op.output.shape)


@rewrite("STFT", grade=Grade.ROUNDING)
def stft_to_conv(op: Op, g: Builder) -> Tensor:
    """The STFT of a real signal = a strided Conv whose filters are the windowed cosines and sines"""
    signal, step, window = op.inputs[0], op.inputs[1].value.item(), op.input(2)
    require(signal.shape[2:] in ((), (1,)), "its signal is complex")
    length = window.size if window else found(op.input(3), "it has no frame length").value.item()
    batch, frames, bins, _ = op.output.shape
    filters = _real_and_imaginary(_waves(length, length, bins, -1) * (window.value[:, None] if window else 1))
    filters = filters.reshape(length, -1).T[:, None]
    spectra = g.conv(g.reshape(signal, (batch, 1, -1)), filters, strides=(step,))
    return g.reshape(g.transpose(spectra, (0, 2, 1)), (batch, frames, bins, 2))


@rewrite("DFT", grade=Grade.ROUNDING)
def dft_to_matmul(op: Op, g: Builder) -> Tensor:
    """A DFT or its inverse = MatMul with the cosines and sines, on lines of interleaved real and imaginary parts"""
    x, is_inverse = op.inputs[0], op.attrs["inverse"]
    require(not (is_inverse and op.attrs["onesided"]), "it is the inverse of a one-sided transform")
    stated_length, stated_axis = op.input(1), op.input(2)
    default_axis = op.attrs["axis"] if g.opset <= _LAST_WITH_AXIS_ATTRIBUTE else -2
    axis = (stated_axis.value.item() if stated_axis else default_axis) % x.rank
    length = stated_length.value.item() if stated_length else x.shape[axis]
    sign, divisor = (1, length) if is_inverse else (-1, 1)
    waves = _waves(x.shape[axis], length, op.output.shape[axis], sign) / divisor
    # A row for each real part, and after it one for the imaginary part, if there is any.
    table = _real_and_imaginary(np.stack([waves, 1j * waves][: x.shape[-1]], 1))
    lines = Lines(g, x, [axis, x.rank - 1])
    spectra = g.op("MatMul", lines.as_matrix(), table.reshape(lines.length, -1))
    spectra = g.reshape(spectra, (*x.shape[:axis], *x.shape[axis + 1 : -1], -1, 2))
    return g.transpose(spectra, (*range(axis), x.rank - 2, *range(axis, x.rank - 2), x.rank - 1))


def _waves(samples: int, length: int, bins: int, sign: int) -> Array:
    """[sample, bin] of a transform of this length, which ignores any samples beyond it."""
    require(max(samples, length) <= _LONGEST_TRANSFORM, f"it is over more than {_LONGEST_TRANSFORM:,} samples")
    times = np.arange(samples)[:, None]
    return np.asarray(np.exp(sign * 2j * np.pi * times * np.arange(bins) / length) * (times < length))


def _real_and_imaginary(values: Array) -> Array:
    return np.stack([values.real, values.imag], -1)
