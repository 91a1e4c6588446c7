"""Slice, Split and Concat."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from npufit.graph import Op, Tensor
from npufit.rewrites.builder import Builder
from npufit.rewrites.identities.shared.axes import (
    AlongAxis,
    along_axes,
    cut,
    gather,
    image_view,
    join,
    take,
    take_by_maxpool,
    with_length,
)
from npufit.rewrites.identities.shared.axis_maps import take_by_conv, take_by_matmul
from npufit.rewrites.registry import Grade, found, require, rewrite


@rewrite("Slice", grade=Grade.EXACT)
def slice_one_axis_at_a_time(op: Op, g: Builder) -> Tensor:
    """Slice = one Slice for each axis that is really cut, with its axis stated and its bounds inside the tensor"""
    x = op.inputs[0]
    for axis, kept in _cuts(op):
        # A backward Slice that takes the first element has no end inside the tensor.
        end = kept[-1] + 1 if kept.step > 0 else kept[-1] - 1 if kept[-1] else -x.shape[axis] - 1
        plain = {"starts": (kept.start,), "ends": (end,), "axes": (axis,)}
        require(any(op.given.get(key) != value for key, value in plain.items()), "it is in that form already")
        x = g.op("Slice", x, **plain, steps=None if kept.step == 1 else [kept.step])
    return x


@rewrite("Slice", grade=Grade.EXACT)
def slice_steps_to_reshapes(op: Op, g: Builder) -> Tensor:
    """x[::k] = the first column of x folded into rows of k; a reversal = Slices joined in the opposite order"""
    x, cuts = op.inputs[0], list(_cuts(op))
    require(any(kept.step != 1 for _, kept in cuts), "all of its steps are 1")
    for axis, kept in cuts:
        x = take(g, x, axis, kept)
    return x


@rewrite("Slice", grade=Grade.EXACT)
def slice_steps_to_maxpool(op: Op, g: Builder) -> Tensor:
    """x[a::k] over height and width = x[a:], then a 1x1 MaxPool with stride k"""
    x, cuts = op.inputs[0], dict(_cuts(op))
    stepped = {axis: kept.step for axis, kept in cuts.items() if kept.step != 1}
    require(x.is_float and x.rank == 4, "it is not a real-valued tensor of rank 4")
    require(stepped and min(stepped) >= 2 and min(stepped.values()) > 0, "it does not step forward over a plane")
    return take_by_maxpool(g, x, cuts)


@rewrite("Slice", grade=Grade.EXACT)
def slice_to_split(op: Op, g: Builder) -> Tensor:
    """x[a:b] = the middle part of a Split"""
    x = op.inputs[0]
    for axis, kept in _cuts(op):
        require(kept.step == 1, "it has steps")
        lengths = [length for length in (kept.start, len(kept), x.shape[axis] - kept.stop) if length]
        x = g.multi("Split", len(lengths), x, axis=axis, split=lengths)[bool(kept.start)]
    return x


@rewrite("Slice", grade=Grade.EXACT)
def slice_by_rows(op: Op, g: Builder) -> Tensor:
    """x[..., a:b] = the same of just those rows that hold it, with the last axis folded into rows"""
    x, cuts = op.inputs[0], list(_cuts(op))
    require([(axis, kept.step) for axis, kept in cuts] == [(x.rank - 1, 1)], "it cuts more than a run of the last axis")
    kept, length = cuts[0][1], x.shape[-1]
    width = next(size for size in range(math.isqrt(length), 0, -1) if length % size == 0)
    first, end = kept.start // width, math.ceil(kept.stop / width)
    require(width > 1 and (end - first) * width < length, "folding the axis leaves no row out")
    rows = cut(g, g.reshape(x, (-1, length // width, width)), 1, first, end)
    start = kept.start - first * width
    return cut(g, g.reshape(rows, (*x.shape[:-1], -1)), x.rank - 1, start, start + len(kept))


@rewrite("Slice", "Split", grade=Grade.EXACT)
def slice_to_gather(op: Op, g: Builder) -> list[Tensor]:
    """x[a:b:k] = Gather with the constant indices a, a + k, ..."""
    return _each_result(op, g, gather)


@rewrite("Slice", "Split", grade=Grade.ROUNDING)
def slice_to_conv(op: Op, g: Builder) -> list[Tensor]:
    """x[a:b:k] = a 1x1 Conv whose weights of 0 and 1 pick those positions, with the axis on the channels"""
    return _each_result(op, g, take_by_conv)


@rewrite("Split", grade=Grade.EXACT)
def split_to_slices(op: Op, g: Builder) -> list[Tensor]:
    """Split = one Slice for each part that is used"""
    return [cut(g, op.inputs[0], axis, kept.start, kept.stop) for ((axis, kept),) in _cuts_of_each_result(op)]


def _cuts(op: Op) -> Iterator[tuple[int, range]]:
    """The axes that a Slice really changes, with what it keeps of each."""
    require(op.output.size, "its result is empty")
    for axis, kept in enumerate(op.attrs["ranges"]):
        if kept != range(op.inputs[0].shape[axis]):
            yield axis, kept if len(kept) > 1 else range(kept.start, kept.start + 1)


def _cuts_of_each_result(op: Op) -> list[list[tuple[int, range]]]:
    if op.type == "Slice":
        return [list(_cuts(op))]
    require(all(op.attrs["split"]), "one of its parts is empty")
    bounds = itertools.pairwise(itertools.accumulate(op.attrs["split"], initial=0))
    return [[(op.attrs["axis"], range(start, end))] for start, end in bounds]


def _each_result(op: Op, g: Builder, pick: AlongAxis) -> list[Tensor]:
    indices = ([(axis, np.array(kept)) for axis, kept in cuts] for cuts in _cuts_of_each_result(op))
    return [along_axes(g, op.inputs[0], by_axis, pick) for by_axis in indices]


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
    """Adds terms of which all but one are zero at each position, so each partial sum fits the result's scale."""
    total = g.with_quant(terms[0], op.output.quant)
    for term in terms[1:]:
        total = g.with_quant(g.add(total, g.with_quant(term, op.output.quant)), op.output.quant)
    return total


def _parts(op: Op) -> list[Tensor]:
    """The inputs that are not empty. Copies of one tensor are the same object."""
    require(op.output.size, "its result is empty")
    by_name = {x.name: x for x in op.inputs}
    return [by_name[x.name] for x in op.inputs if x.size]


def _placed_parts(op: Op, g: Builder) -> Iterator[tuple[int, Tensor]]:
    parts = _parts(op)
    require(op.output.is_float, "its values are not real numbers")
    most = g.parameters.max_parts
    require(1 < len(parts) <= most, f"it joins only one tensor, or more than {most}")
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
