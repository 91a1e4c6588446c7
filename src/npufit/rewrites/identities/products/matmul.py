"""A MatMul of any rank and broadcast in other forms."""

import math

import numpy as np

from npufit.graph import Op, Shape, Tensor
from npufit.rewrites.builder import Builder
from npufit.rewrites.identities.shared.axes import pieces
from npufit.rewrites.identities.shared.permuting import flipped, is_flip
from npufit.rewrites.registry import Grade, require, rewrite

MAX_PRODUCT_ELEMENTS = 2**20
MAX_MATRICES = 64


@rewrite("MatMul", grade=Grade.ROUNDING)
def matmul_to_mul_sum(op: Op, g: Builder) -> Tensor:
    """(A @ B)[m, n] = sum over k of A[m, k] * B[k, n], in blocks of at most 2^20 products"""
    a, b = op.inputs
    require(len(op.variables) == 2, "one operand is constant, which a Conv or Gemm handles far more cheaply")
    require(a.size and b.size, "the tensor is empty")
    rows, depth = (1, *a.shape)[-2:]
    columns = b.shape[-1] if b.rank > 1 else 1
    batches = op.output.size // (rows * columns)
    flip = b.producer
    # With B = Transpose(Y), both operands already end in k, and the Transpose can go.
    is_flipped = flip is not None and is_flip(flip) and not flip.is_quantized
    if flip and is_flipped:
        g.absorb(flip)
        b = flip.inputs[0]
    a, b = _with_batch_axes(g, a, b, (rows, depth), (columns, depth) if is_flipped else (depth, columns))
    lead = a.rank - 2
    left = g.reshape(a, (*a.shape[:lead], rows, *((1, depth) if is_flipped else (depth, 1))))
    right = g.reshape(b, (*b.shape[:lead], 1, *b.shape[lead:]))
    column_axis, depth_axis = (lead + 1, lead + 2) if is_flipped else (lead + 2, lead + 1)
    column_step = max(1, min(columns, MAX_PRODUCT_ELEMENTS // (batches * depth)))
    row_step = max(1, MAX_PRODUCT_ELEMENTS // (batches * depth * column_step))
    column_blocks = _blocks(g, right, column_axis, column_step)
    strips = []
    for row_block in _blocks(g, left, lead, row_step):
        sums = [g.op("ReduceSum", g.mul(row_block, block), axes=[depth_axis], keepdims=0) for block in column_blocks]
        strips.append(g.concat(sums, lead + 1))
    return g.reshape(g.concat(strips, lead), op.output.shape)


@rewrite("MatMul", grade=Grade.ROUNDING)
def matmul_to_mul_conv(op: Op, g: Builder) -> Tensor:
    """A @ B = a 1x1 Conv of ones over the planes A[:, k] * B[k, :], with only B broadcast, in blocks of rows"""
    require(len(op.variables) == 2, "one operand is constant, which a Conv or Gemm handles far more cheaply")
    left, right = _stacks(op, g)
    count, depth, columns = right.shape
    require(right.size <= MAX_PRODUCT_ELEMENTS, "one row of its result takes too many products")
    a = g.reshape(g.transpose(g.reshape(left, (1, *left.shape)), (0, 1, 3, 2)), (1, count * depth, -1, 1))
    b = g.reshape(right, (1, count * depth, 1, columns))
    copying, summing = g.constant(np.ones((1, columns)), a.dtype), g.constant(np.ones((count, depth, 1, 1)), a.dtype)
    strips = []
    for rows in _blocks(g, a, 2, MAX_PRODUCT_ELEMENTS // right.size):
        spread = g.with_quant(g.op("MatMul", rows, copying), op.inputs[0].quant)
        strips.append(g.conv(g.mul(spread, b), summing, group=count))
    return g.reshape(g.concat(strips, 2), op.output.shape)


@rewrite("MatMul", grade=Grade.ROUNDING)
def matmul_to_rank_3(op: Op, g: Builder) -> Tensor:
    """Any MatMul = one of two matrices, or of two equal stacks of matrices"""
    left, right = _stacks(op, g)
    if left.shape[0] == 1:
        left, right = g.reshape(left, left.shape[1:]), g.reshape(right, right.shape[1:])
    require((left.shape, right.shape) != tuple(x.shape for x in op.inputs), "it has that form already")
    return g.reshape(g.op("MatMul", left, right), op.output.shape)


@rewrite("MatMul", grade=Grade.ROUNDING)
def matmul_by_matrices(op: Op, g: Builder) -> Tensor:
    """A MatMul of stacks = one MatMul of rank 2 for each pair of matrices, such as each head of an attention block"""
    left, right = _stacks(op, g)
    count = left.shape[0]
    require(1 < count <= MAX_MATRICES, f"it does not have between 2 and {MAX_MATRICES} pairs of matrices")
    products = [g.op("MatMul", *pair) for pair in zip(matrices(g, left), matrices(g, right))]
    return g.reshape(g.concat([g.reshape(one, (1, 1, *one.shape)) for one in products], 1), op.output.shape)


@rewrite("MatMul", grade=Grade.ROUNDING)
def matmul_transposed(op: Op, g: Builder) -> Tensor:
    """A @ B = Transpose(Transpose(B) @ Transpose(A)), which puts a constant A second"""
    a, b = op.inputs
    require(not b.is_constant, "its constant is second already")
    require(min(a.rank, b.rank) >= 2, "one operand is a vector")
    return flipped(g, g.op("MatMul", flipped(g, b), flipped(g, a)))


@rewrite("MatMul", grade=Grade.ROUNDING, needs_evidence=True)
def matmul_to_einsum(op: Op, g: Builder) -> Tensor:
    """A @ B = Einsum(bhij,bhjk->bhik)"""
    require(len(op.variables) == 2, "one operand is constant, which a Conv or Gemm handles far more cheaply")
    left, right = (g.reshape(x, (1, *x.shape)) for x in _stacks(op, g))
    return g.reshape(g.op("Einsum", left, right, equation="bhij,bhjk->bhik"), op.output.shape)


@rewrite("MatMul", grade=Grade.ROUNDING)
def matmul_of_negated(op: Op, g: Builder) -> Tensor:
    """A @ B = (-A) @ (-B), so that an operand that is never negative, such as a Softmax, is stored signed"""
    kinds = [x.producer.type for x in op.variables if x.producer]
    require(len(op.variables) == 2 and {"Softmax", "Relu", "Sigmoid"} & set(kinds), "no operand would be unsigned")
    return g.op("MatMul", *(g.negated(x) for x in op.inputs))


def matrices(g: Builder, x: Tensor) -> list[Tensor]:
    """The matrices of a stack. They are cut on the channel axis, which every importer can do."""
    stacked = g.reshape(x, (1, -1, *x.shape[-2:]))
    return [g.reshape(one, x.shape[-2:]) for one in pieces(g, stacked, 1, stacked.shape[1])]


def _stacks(op: Op, g: Builder) -> tuple[Tensor, Tensor]:
    """Both operands as [count, rows, columns]. Rows that all meet the same matrix count as one tall matrix."""
    a, b = op.inputs
    require(a.size and b.size, "the tensor is empty")
    a_matrix, b_matrix = (1, *a.shape)[-2:], b.shape[-2:] if b.rank > 1 else (b.size, 1)
    if math.prod(b.shape[:-2]) == 1:
        return g.reshape(a, (1, -1, a_matrix[1])), g.reshape(b, (1, *b_matrix))
    a, b = _with_batch_axes(g, a, b, a_matrix, b_matrix)
    lead = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (g.reshape(g.expand(x, (*lead, *x.shape[-2:])), (-1, *x.shape[-2:])) for x in (a, b))
    return a, b


def _with_batch_axes(g: Builder, a: Tensor, b: Tensor, a_matrix: Shape, b_matrix: Shape) -> tuple[Tensor, Tensor]:
    """Both operands at one rank, with as few batch axes as broadcasting allows, to keep the product at rank 4."""
    rank = max(a.rank, b.rank, 2) - 2
    merged: list[tuple[int, int]] = []
    for left, right in zip(*(((1,) * rank + x.shape[:-2])[len(x.shape[:-2]) :] for x in (a, b))):
        if merged and (left > 1, right > 1) == (merged[-1][0] > 1, merged[-1][1] > 1):
            merged[-1] = (merged[-1][0] * left, merged[-1][1] * right)
        elif left * right > 1:
            merged.append((left, right))
    a_batch, b_batch = zip(*(merged or [(1, 1)]))
    return g.reshape(a, (*a_batch, *a_matrix)), g.reshape(b, (*b_batch, *b_matrix))


def _blocks(g: Builder, x: Tensor, axis: int, step: int) -> list[Tensor]:
    return [g.slice(x, axis, start, min(start + step, x.shape[axis])) for start in range(0, x.shape[axis], step)]
