"""Slice and Split."""

import itertools
from collections.abc import Iterator

import numpy as np

from npufit.graph import Op, Tensor
from npufit.rewrites.builder import Builder
from npufit.rewrites.identities.shared.axes import AlongAxis, along_axes, cut, gather, take, take_by_maxpool
from npufit.rewrites.identities.shared.axis_maps import take_by_conv
from npufit.rewrites.registry import Grade, require, rewrite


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
