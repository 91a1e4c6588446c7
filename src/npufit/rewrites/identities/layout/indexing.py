"""Gather and Scatter in all their kinds."""

import math

import numpy as np

from npufit.graph import Array, Op, Tensor
from npufit.rewrites.bounds import bounds_of
from npufit.rewrites.builder import Builder
from npufit.rewrites.identities.shared.axes import cut, gather, join, take
from npufit.rewrites.identities.shared.axis_maps import MAX_AXIS_LENGTH, take_by_conv, take_by_matmul
from npufit.rewrites.identities.shared.permuting import permute
from npufit.rewrites.registry import Grade, require, rewrite

MAX_TRACED_ELEMENTS = 2**24
SCATTERS = ("ScatterND", "ScatterElements")
_COMBINATIONS = {"add": "Add", "mul": "Mul", "max": "Max", "min": "Min"}


@rewrite("Gather", grade=Grade.EXACT)
def gather_to_slices(op: Op, g: Builder) -> Tensor:
    """Gather with constant indices = Slices, joined by a Concat"""
    return g.reshape(take(g, op.inputs[0], op.attrs["axis"], constant_indices(op)), op.output.shape)


@rewrite("Gather", grade=Grade.ROUNDING)
def gather_to_conv(op: Op, g: Builder) -> Tensor:
    """Gather with constant indices = a 1x1 Conv whose weights of 0 and 1 pick them, with the axis on the channels"""
    x, axis = op.inputs[0], op.attrs["axis"]
    return g.reshape(take_by_conv(g, x, axis, constant_indices(op)), op.output.shape)


@rewrite("Gather", grade=Grade.ROUNDING)
def gather_to_matmul(op: Op, g: Builder) -> Tensor:
    """Gather = a product with the one-hot form of the indices, which a comparison makes if they are not constant"""
    (x, indices), axis = op.inputs, op.attrs["axis"]
    if indices.is_constant:
        return g.reshape(take_by_matmul(g, x, axis, constant_indices(op)), op.output.shape)
    require(x.is_constant and x.is_float and axis == 0, "it does not look up rows of a constant table")
    require(not bounds_of(x).has_mask, "its table holds values that are infinities in fp16")
    require(x.shape[0] <= MAX_AXIS_LENGTH, "its table is too long")
    require(not op.output.is_quantized, "the one-hot form would not be quantised")
    column = g.reshape(_from_the_start(g, indices, x.shape[0]), (-1, 1))
    one_hot = g.op("Cast", g.op("Equal", column, np.arange(x.shape[0], dtype=indices.dtype)), to=x.type.element)
    return g.reshape(g.op("MatMul", one_hot, g.reshape(x, (x.shape[0], -1))), op.output.shape)


@rewrite("Gather", "GatherElements", grade=Grade.EXACT)
def gather_positive_indices(op: Op, g: Builder) -> Tensor:
    """x[i] = x[i + n] where i < 0"""
    x, indices = op.inputs
    require(not indices.is_constant or (indices.value < 0).any(), "no index is negative")
    require(not indices.producer or indices.producer.type != "Where", "its indices come from a Where already")
    return g.like(op, x, _from_the_start(g, indices, x.shape[op.attrs["axis"]]))


@rewrite("Gather", "GatherElements", grade=Grade.EXACT)
def gather_indices_modulo(op: Op, g: Builder) -> Tensor:
    """x[i] = x[i mod n], which is never negative"""
    x, indices = op.inputs
    require(not indices.is_constant, "its indices are constant")
    require(not indices.producer or indices.producer.type != "Mod", "its indices come from a Mod already")
    return g.like(op, x, g.op("Mod", indices, np.array(x.shape[op.attrs["axis"]], indices.dtype)))


@rewrite("Gather", grade=Grade.EXACT)
def gather_rows_of_a_matrix(op: Op, g: Builder) -> Tensor:
    """Gather along any axis, with indices of any rank = Gather of whole rows of a matrix, by a list of indices"""
    (x, indices), axis = op.inputs, op.attrs["axis"]
    require((x.rank, axis, indices.rank) != (2, 0, 1), "it is in that form already")
    outer, listed = math.prod(x.shape[:axis]), g.reshape(indices, (-1,))
    rows = permute(g, g.reshape(x, (outer, x.shape[axis], -1)), (1, 0, 2))
    picked = g.op("Gather", g.reshape(rows, (x.shape[axis], -1)), listed, axis=0)
    return g.reshape(permute(g, g.reshape(picked, (indices.size, outer, -1)), (1, 0, 2)), op.output.shape)


@rewrite("GatherND", "GatherElements", grade=Grade.EXACT)
def gather_elements_to_gather(op: Op, g: Builder) -> Tensor:
    """GatherND or GatherElements with constant indices = a plain Gather on a flattened view"""
    x, indices = op.inputs
    require(indices.is_constant, "its indices are known only at run time")
    sources = g.like(op, g.constant(positions(x)), indices).value
    outer, length, picked = along_one_axis(sources.reshape(-1), x)
    return g.reshape(gather(g, g.reshape(x, (outer, length, -1)), 1, picked), op.output.shape)


@rewrite(*SCATTERS, grade=Grade.EXACT)
def scatter_to_concat(op: Op, g: Builder) -> Tensor:
    """Scatter with constant indices = Concat of the updates with the Slices of the data around them"""
    return scatter_by_slices(op, g, op.inputs[0], op.inputs[2])


@rewrite(*SCATTERS, grade=Grade.EXACT)
def scatter_to_gather(op: Op, g: Builder) -> Tensor:
    """Scatter with constant indices = Gather from the data and the updates, flattened and joined"""
    data, _, updates = op.inputs
    require(op.attrs.get("reduction", "none") == "none", "it combines the updates with the data")
    owners = _owners(op, g)
    both = g.concat([g.reshape(data, (1, -1)), g.reshape(updates, (1, -1))], 1)
    return g.reshape(gather(g, both, 1, np.where(owners < 0, positions(data), data.size + owners).ravel()), data.shape)


def scatter_by_slices(op: Op, g: Builder, data: Tensor, updates: Tensor) -> Tensor:
    owners = _owners(op, g)
    # The updated positions must be every combination of some positions on each axis.
    hit = [
        np.flatnonzero(np.moveaxis(owners >= 0, axis, 0).reshape(size, -1).any(1))
        for axis, size in enumerate(data.shape)
    ]
    block = owners[np.ix_(*hit)]
    require(block.min() >= 0, "the positions that it updates do not form a block")
    outer, length, order = along_one_axis(block.reshape(-1), updates)
    result = g.reshape(take(g, g.reshape(updates, (outer, length, -1)), 1, order), block.shape)
    layers = [data]
    for axis, picked in enumerate(hit):
        layers.append(take(g, layers[-1], axis, picked))
    if (reduction := op.attrs.get("reduction", "none")) != "none":
        flat = (g.reshape(x, (1, 1, -1, block.shape[-1])) for x in (layers[-1], result))
        result = g.reshape(g.with_quant(g.op(_COMBINATIONS[reduction], *flat), op.output.quant), block.shape)
    for axis in reversed(range(data.rank)):
        result = _replaced(g, layers[axis], axis, hit[axis], result)
    return result


def _replaced(g: Builder, x: Tensor, axis: int, picked: Array, new: Tensor) -> Tensor:
    start, end, length = int(picked[0]), int(picked[-1]) + 1, x.shape[axis]
    if end - start == len(picked):
        head = [cut(g, x, axis, 0, start)] if start else []
        return join(g, [*head, new, *([cut(g, x, axis, end, length)] if end < length else [])], axis)
    sources = np.arange(length)
    sources[picked] = length + np.arange(len(picked))
    return take(g, join(g, [x, new], axis), axis, sources)


def _owners(op: Op, g: Builder) -> Array:
    """For each position of the result the update that lands there, or -1."""
    data, indices, updates = op.inputs
    require(indices.is_constant, "its indices are known only at run time")
    require(updates.size, "it has no updates")
    untouched = g.constant(np.full_like(positions(data), -1))
    owners = g.like(op, untouched, indices, g.constant(positions(updates)), reduction=None).value
    require(np.count_nonzero(owners >= 0) == updates.size, "several updates land on one position")
    return owners


def positions(x: Tensor) -> Array:
    """A tensor of the same shape that holds each element's place in memory."""
    require(0 < x.size <= MAX_TRACED_ELEMENTS, "its tensor is empty or too large")
    return np.arange(x.size, dtype=np.int32).reshape(x.shape)


def along_one_axis(sources: Array, x: Tensor) -> tuple[int, int, Array]:
    """(outer, length, indices) with x.flat[sources] = x.reshape(outer, length, -1)[:, indices], and few indices."""
    outer, length = 1, x.size
    for size in reversed(x.shape):
        if len(sources) % size or (sources[::size] % size).any():
            break
        if (sources.reshape(-1, size) - sources[::size, None] != np.arange(size)).any():
            break
        sources, length = sources[::size] // size, length // size
    for size in x.shape:
        if length % size or len(sources) % size:
            break
        rows = sources.reshape(size, -1) - np.arange(size)[:, None] * (length // size)
        if (rows != rows[0]).any():
            break
        sources, outer, length = rows[0], outer * size, length // size
    return outer, length, sources


def constant_indices(op: Op) -> Array:
    """A Gather's indices as a flat list, counted from the start."""
    (x, indices), axis = op.inputs, op.attrs["axis"]
    require(indices.is_constant, "its indices are known only at run time")
    listed, length = indices.value.reshape(-1).astype(np.int64), x.shape[axis]
    require(listed.size and -length <= listed.min() and listed.max() < length, "it has no indices, or one out of range")
    return np.asarray(listed % length)


def _from_the_start(g: Builder, indices: Tensor, length: int) -> Tensor:
    zero, count = (np.array(number, indices.dtype) for number in (0, length))
    return g.op("Where", g.op("Less", indices, zero), g.add(indices, count), indices)
