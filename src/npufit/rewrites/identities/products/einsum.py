"""Einsum with any equation, as products of two operands at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from npufit.graph import Op, Tensor
from npufit.rewrites.builder import Builder
from npufit.rewrites.identities.shared.axes import pieces
from npufit.rewrites.identities.shared.permuting import permute_into
from npufit.rewrites.registry import Grade, require, rewrite

MAX_BLOCKS = 64
_FIRST_ELLIPSIS_LABEL = 0x100  # outside the letters that an equation may use


@dataclass(frozen=True)
class _Term:
    """A tensor with one label for each axis. Axes of size 1 have none, which makes broadcasting vanish."""

    tensor: Tensor
    sizes: dict[str, int]

    def arranged(self, g: Builder, *groups: str) -> Tensor:
        """With one axis for each group of labels."""
        labels = list(self.sizes)
        spread = g.reshape(self.tensor, list(self.sizes.values()))
        perm = [labels.index(label) for label in "".join(groups)]
        return permute_into(g, spread, perm, [math.prod(self.sizes[label] for label in group) for group in groups])


# Takes both terms and the labels of the stack, the rows, the depth and the columns; gives a result and its labels.
_Product = Callable[[Builder, _Term, _Term, str, str, str, str], tuple[Tensor, str]]


@rewrite("Einsum", grade=Grade.ROUNDING)
def einsum_to_matmul(op: Op, g: Builder) -> Tensor:
    """Einsum = MatMuls of rank 3 at most, between Transposes and Reshapes"""
    return _contract(op, g, _stacked_product)


@rewrite("Einsum", grade=Grade.ROUNDING)
def einsum_by_blocks(op: Op, g: Builder) -> Tensor:
    """A block-diagonal Einsum such as bkp,kqp->bkq = one MatMul of rank 2 a block, joined again"""
    return _contract(op, g, _block_product)


@rewrite("Einsum", grade=Grade.ROUNDING)
def einsum_to_mul_sum(op: Op, g: Builder) -> Tensor:
    """Einsum = a broadcast Mul of rank 4 and a ReduceSum"""
    return _contract(op, g, _broadcast_product)


def _stacked_product(
    g: Builder, a: _Term, b: _Term, stack: str, rows: str, depth: str, columns: str
) -> tuple[Tensor, str]:
    if not depth:
        return _broadcast_product(g, a, b, stack, rows, depth, columns)
    lead = [stack] if stack else []
    product = g.op("MatMul", a.arranged(g, *lead, rows, depth), b.arranged(g, *lead, depth, columns))
    return product, stack + rows + columns


def _block_product(
    g: Builder, a: _Term, b: _Term, stack: str, rows: str, depth: str, columns: str
) -> tuple[Tensor, str]:
    count = math.prod(a.sizes[label] for label in stack)
    require(1 < count <= MAX_BLOCKS, f"it does not have between 2 and {MAX_BLOCKS} blocks")
    left, right = a.arranged(g, rows, stack + depth), b.arranged(g, depth, stack + columns)
    blocks = [g.op("MatMul", *pair) for pair in zip(pieces(g, left, 1, count), pieces(g, right, 1, count))]
    return g.concat(blocks, 1), rows + stack + columns


def _broadcast_product(
    g: Builder, a: _Term, b: _Term, stack: str, rows: str, depth: str, columns: str
) -> tuple[Tensor, str]:
    product = g.mul(a.arranged(g, stack, rows, depth, ""), b.arranged(g, stack, "", depth, columns))
    return g.op("ReduceSum", product, axes=[2], keepdims=1) if depth else product, stack + rows + columns


def _contract(op: Op, g: Builder, product: _Product) -> Tensor:
    require(all(tensor.size for tensor in op.inputs), "the tensor is empty")
    labelled, wanted = _parse(op)
    terms = [_term(g, tensor, labels) for tensor, labels in zip(op.inputs, labelled)]
    require(len(terms) > 1 or product is _stacked_product, "it has a single operand")
    result = terms.pop(0)
    while terms:
        other = terms.pop(0)
        needed = {*wanted, *(label for term in terms for label in term.sizes)}
        a, b = _summed(g, result, needed | set(other.sizes)), _summed(g, other, needed | set(result.sizes))
        if a.tensor.is_constant:  # NPUs want the weights second
            a, b = b, a
        stack = "".join(label for label in a.sizes if label in b.sizes and label in needed)
        depth = "".join(label for label in a.sizes if label in b.sizes and label not in needed)
        rows = "".join(label for label in a.sizes if label not in b.sizes)
        columns = "".join(label for label in b.sizes if label not in a.sizes)
        tensor, labels = product(g, a, b, stack, rows, depth, columns)
        result = _Term(tensor, {label: (a.sizes | b.sizes)[label] for label in labels})
    result = _summed(g, result, set(wanted))
    return g.reshape(result.arranged(g, "".join(label for label in wanted if label in result.sizes)), op.output.shape)


def _parse(op: Op) -> tuple[list[str], str]:
    """The labels of each operand and of the result, with every ellipsis spelt out."""
    left, arrow, wanted = op.attrs["equation"].replace(" ", "").partition("->")
    terms = left.split(",")
    hidden = [tensor.rank - len(term.replace("...", "")) for term, tensor in zip(terms, op.inputs)]
    ellipsis = "".join(chr(_FIRST_ELLIPSIS_LABEL + index) for index in range(max(hidden)))
    if not arrow:
        wanted = "..." + "".join(sorted(label for label in left if label.isalpha() and left.count(label) == 1))
    spelt = [term.replace("...", ellipsis[len(ellipsis) - count :]) for term, count in zip(terms, hidden)]
    return spelt, wanted.replace("...", ellipsis)


def _term(g: Builder, tensor: Tensor, labels: str) -> _Term:
    sizes = {label: size for label, size in zip(labels, tensor.shape) if size > 1}
    if math.prod(sizes.values()) == tensor.size:
        return _Term(tensor, sizes)
    # A label that stands twice takes a diagonal.
    grids = dict(zip(sizes, np.indices(list(sizes.values()))))
    places = np.ravel_multi_index([grids.get(label, 0) for label in labels], tensor.shape)
    return _Term(g.op("Gather", g.reshape(tensor, (1, -1)), places.reshape(-1), axis=1), sizes)


def _summed(g: Builder, term: _Term, needed: set[str]) -> _Term:
    kept = {label: size for label, size in term.sizes.items() if label in needed}
    if kept == term.sizes:
        return term
    axes = [axis for axis, label in enumerate(term.sizes) if label not in kept]
    return _Term(g.op("ReduceSum", g.reshape(term.tensor, list(term.sizes.values())), axes=axes, keepdims=1), kept)
