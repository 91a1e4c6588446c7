"""Matrix products without a MatMul."""

from npufit.graph import Op, Tensor
from npufit.rewrites.builder import Builder
from npufit.rewrites.registry import Grade, require, rewrite

MAX_PRODUCT_ELEMENTS = 2**20


@rewrite("MatMul", grade=Grade.ROUNDING)
def matmul_to_mul_sum(op: Op, g: Builder) -> Tensor:
    """(A @ B)[m, n] = sum over k of A[m, k] * B[k, n], in blocks of at most 2^20 products"""
    a, b = op.inputs
    require(len(op.variables) == 2, "one operand is constant, which a Conv or Gemm handles far more cheaply")
    rows, depth = (1, *a.shape)[-2:]
    columns = b.shape[-1] if b.rank > 1 else 1
    batches = op.output.size // (rows * columns)
    flip = b.producer
    swap = (*range(b.rank - 2), b.rank - 1, b.rank - 2)
    # With B = Transpose(Y), both operands already end in k, and the Transpose can go.
    is_flipped = flip is not None and flip.type == "Transpose" and flip.attrs["perm"] == swap and not flip.is_quantized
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


def _with_batch_axes(
    g: Builder, a: Tensor, b: Tensor, a_matrix: tuple[int, int], b_matrix: tuple[int, int]
) -> tuple[Tensor, Tensor]:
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
