"""Concat."""

import itertools
from collections.abc import Iterator

import numpy as np

from npufit.graph import Op, Tensor
from npufit.rewrites.builder import Builder
from npufit.rewrites.identities.shared.axes import image_view, join, with_length
from npufit.rewrites.identities.shared.axis_maps import take_by_matmul
from npufit.rewrites.registry import Grade, found, require, rewrite


@rewrite("Concat", grade=Grade.EXACT)
def concat_to_pairs(op: Op, g: Builder) -> Tensor:
    """Concat(a, b, c, ...) = a tree of two-input Concats, where copies of one tensor are doubled"""
    require(len(op.inputs) > 2 or not all(x.size for x in op.inputs), "it has no more than two inputs")
    return join(g, _parts(op), op.attrs["axis"], fan_in=2)


@rewrite("Concat", grade=Grade.EXACT)
def concat_to_small_concats(op: Op, g: Builder) -> Tensor:
    """Concat of many inputs = a tree of Concats with at most max_parts inputs each"""
    require(len(op.inputs) > g.parameters.max_parts, f"it has no more than {g.parameters.max_parts} inputs")
    return join(g, _parts(op), op.attrs["axis"])


@rewrite("Concat", grade=Grade.EXACT)
def concat_on_channels(op: Op, g: Builder) -> Tensor:
    """Concat along the height or width = Transposes around a Concat along the channels"""
    view, at = image_view(op.output.shape, op.attrs["axis"])
    require(at != 1, "it joins channels already")
    swap = (0, 2, 1, 3) if at == 2 else (0, 3, 2, 1)
    parts = [g.transpose(g.reshape(x, with_length(view, at, -1)), swap) for x in _parts(op)]
    return g.reshape(g.transpose(g.concat(parts, 1), swap), op.output.shape)


@rewrite("Concat", grade=Grade.EXACT)
def concat_to_pad_add(op: Op, g: Builder) -> Tensor:
    """Concat(a, b) = Pad(a, behind) + Pad(b, in front)"""
    view, at = image_view(op.output.shape, op.attrs["axis"])
    terms = []
    for start, x in _placed_parts(op, g):
        x = g.reshape(x, with_length(view, at, -1))
        pads = [0] * 8
        pads[at], pads[at + 4] = start, view[at] - start - x.shape[at]
        terms.append(g.op("Pad", x, pads=pads))
    return g.reshape(_disjoint_sum(op, g, terms), op.output.shape)


@rewrite("Concat", grade=Grade.ROUNDING)
def concat_to_matmul_add(op: Op, g: Builder) -> Tensor:
    """Concat(a, b) = a @ [I 0] + b @ [0 I]"""
    axis, terms = op.attrs["axis"], []
    for start, x in _placed_parts(op, g):
        terms.append(take_by_matmul(g, x, axis, np.arange(op.output.shape[axis]) - start))
    return _disjoint_sum(op, g, terms)


def _disjoint_sum(op: Op, g: Builder, terms: list[Tensor]) -> Tensor:
    """At every position all terms but one are zero, so the result's grid holds each partial sum."""
    total = g.on_grid(terms[0], op.output.quant)
    for term in terms[1:]:
        total = g.on_grid(g.add(total, g.on_grid(term, op.output.quant)), op.output.quant)
    return total


def _parts(op: Op) -> list[Tensor]:
    """The inputs that are not empty. Copies of one tensor are the same object."""
    require(op.output.size, "its result is empty")
    by_name = {x.name: x for x in op.inputs}
    return [by_name[x.name] for x in op.inputs if x.size]


def _placed_parts(op: Op, g: Builder) -> Iterator[tuple[int, Tensor]]:
    parts = _parts(op)
    require(op.output.is_float, "its values are not real numbers")
    require(
        1 < len(parts) <= g.parameters.max_parts, f"it joins only one tensor, or more than {g.parameters.max_parts}"
    )
    return zip(itertools.accumulate((x.shape[op.attrs["axis"]] for x in parts), initial=0), parts)


@rewrite("Concat", "Slice", grade=Grade.EXACT)
def concat_drop_empty(op: Op, g: Builder) -> Tensor:
    """Concat(x, an empty tensor) = x"""
    join = op
    if op.type == "Slice":
        require(not op.output.size, "its result has elements")
        join = found(op.only_consumer, "more than one operator reads it")
        require(join.type == "Concat", "no Concat reads it")
        g.absorb(join)
    parts = [tensor for tensor in join.inputs if tensor.size]
    require(0 < len(parts) < len(join.inputs), "all of its inputs have elements, or none has")
    return g.op("Concat", *parts, axis=join.attrs["axis"]) if parts[1:] else parts[0]
