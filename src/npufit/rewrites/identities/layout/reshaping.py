"""Reshape and its kin, and whole runs of operators that only move data, replaced by their net effect."""

import heapq
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from npufit.graph import Array, Op, Tensor
from npufit.graph.op_types import RESHAPES
from npufit.rewrites.builder import Builder
from npufit.rewrites.identities.layout.indexing import along_one_axis, constant_indices, positions
from npufit.rewrites.identities.layout.transpose import depth_move_axes
from npufit.rewrites.identities.shared.axes import cut, take
from npufit.rewrites.identities.shared.axis_maps import take_by_conv
from npufit.rewrites.identities.shared.permuting import permute
from npufit.rewrites.reasons import Declined
from npufit.rewrites.registry import Grade, found, of_type, require, rewrite

_TRACEABLE = (*RESHAPES, "Transpose", "Slice", "Split", "Gather", "Concat")
MAX_RUN = 512
_MAX_INDICES = 1 << 20


@rewrite(*RESHAPES, grade=Grade.EXACT)
def merge_reshapes(op: Op, g: Builder) -> Tensor:
    """Reshape(Reshape(x)) = one Reshape, or none; likewise Squeeze, Unsqueeze and Flatten"""
    first = last = op
    while (earlier := first.inputs[0].producer) and earlier.type in RESHAPES and len(g.covered) < MAX_RUN:
        g.absorb(first := earlier)
    while (later := last.only_consumer) and later.type in RESHAPES and len(g.covered) < MAX_RUN:
        g.absorb(last := later)
    require(first is not last, "no other Reshape is next to it")
    return g.reshape(first.inputs[0], last.output.shape)


@rewrite(*_TRACEABLE, grade=Grade.EXACT)
def moves_to_one_transpose(op: Op, g: Builder) -> Tensor:
    """Any run of Reshapes, Transposes, Slices, Gathers and Concats = the Slices and Transposes of its net effect"""
    x, sources = _trace(op, g)
    steps = _strides(sources)
    by_stride = sorted(range(len(steps)), key=lambda at: -steps[at][1])
    offset, room, view, bounds = int(sources.flat[0]), x.size, [], []
    for count, stride in (steps[at] for at in by_stride):
        start, offset = divmod(offset, stride)
        require(room % stride == 0 and start + count <= room // stride, "its net effect is no Slice or Transpose")
        view.append(room // stride)
        bounds.append((start, start + count))
        room = stride
    x = g.reshape(x, (*view, room))
    for axis, (start, end) in enumerate([*bounds, (offset, offset + 1)]):
        x = cut(g, x, axis, start, end)
    return g.reshape(permute(g, x, [*np.argsort(by_stride).tolist(), len(view)]), sources.shape)


@rewrite(*_TRACEABLE, grade=Grade.EXACT)
def moves_to_slices(op: Op, g: Builder) -> Tensor:
    """A run of moves whose net effect lies along one axis, such as a channel shuffle = Slices and a Concat"""
    x, sources = _trace(op, g)
    outer, length, indices = along_one_axis(sources.reshape(-1), x)
    return g.reshape(take(g, g.reshape(x, (outer, length, -1)), 1, indices), sources.shape)


@rewrite(*_TRACEABLE, grade=Grade.ROUNDING)
def moves_to_conv(op: Op, g: Builder) -> Tensor:
    """A run of moves that only picks or shuffles an image's channels = a 1x1 Conv whose weights of 0 and 1 do that"""
    x, sources = _trace(op, g)
    require(x.rank == 4 and x.shape[0] == 1, "it does not start from one image")
    plane = math.prod(x.shape[2:])
    require(sources.size % plane == 0, "it does not move whole channels")
    channels = sources.reshape(-1)[::plane] // plane
    is_by_channel = np.array_equal(sources.reshape(-1, plane), channels[:, None] * plane + np.arange(plane))
    require(is_by_channel, "it does not move whole channels")
    require(not np.array_equal(channels, np.arange(x.shape[1])), "it changes no channel's place")
    return g.reshape(take_by_conv(g, x, 1, channels), sources.shape)


@rewrite(*_TRACEABLE, grade=Grade.EXACT)
def moves_to_depth_move(op: Op, g: Builder) -> Tensor:
    """A run of moves that is a pixel shuffle or its inverse = DepthToSpace or SpaceToDepth"""
    x, sources = _trace(op, g)
    require(x.rank == sources.ndim == 4 and x.size == sources.size, "it is no pixel shuffle")
    low, high = sorted((x.shape[2], sources.shape[2]))
    block, grows = high // low, x.shape[2] == low
    deep, wide = (x.shape, sources.shape) if grows else (sources.shape, x.shape)
    is_shaped = block > 1 and deep[1] == wide[1] * block**2 and wide[2:] == (deep[2] * block, deep[3] * block)
    require(is_shaped, "it is no pixel shuffle")
    op_type = "DepthToSpace" if grows else "SpaceToDepth"
    for mode in ("DCR", "CRD"):
        view, perm = depth_move_axes(op_type, mode, x.shape, block)
        if np.array_equal(positions(x).reshape(view).transpose(perm).reshape(-1), sources.reshape(-1)):
            return g.op(op_type, x, blocksize=block, mode=mode if mode == "CRD" else None)
    raise Declined("it is no pixel shuffle")


def meeting_points(op: Op, belongs: Callable[[Op], Any]) -> Iterator[Op]:
    """`op`, then each later operator that all of its results flow into, for as long as the way there `belongs`."""
    places = op.graph.positions
    waiting, seen = [(places[op.node], op)], {op.node}
    while waiting and len(seen) <= MAX_RUN:
        _, current = heapq.heappop(waiting)
        if not waiting:
            yield current
        readers = current.consumers
        if any(x.is_graph_output for x in current.outputs) or not all(map(belongs, readers)):
            return
        for reader in readers:
            if reader.node not in seen:
                seen.add(reader.node)
                heapq.heappush(waiting, (places[reader.node], reader))


def run_before(last: Op, is_inner: Callable[[Tensor], Any]) -> list[Op]:
    """`last` with the producers of the inner tensors that lead to it, in running order."""
    run, seen = [last], {last.node}
    for current in run:
        require(len(run) <= MAX_RUN, f"it is part of a run of more than {MAX_RUN} operators")
        for x in current.variables:
            if (producer := x.producer) and producer.node not in seen and is_inner(x):
                seen.add(producer.node)
                run.append(producer)
    return sorted(run, key=lambda one: last.graph.positions[one.node])


def _is_move(op: Op) -> bool:
    is_fixed = all(x.is_constant for x in op.parameter_inputs.values())
    wanted = len(op.inputs) if op.type == "Concat" else 1
    return op.type in _TRACEABLE and is_fixed and len(op.variables) == wanted and not op.inputs[0].is_constant


def _trace(op: Op, g: Builder) -> tuple[Tensor, Array]:
    """Absorb the longest run of moves around `op` that has one input. Gives it, and each result's place in it."""
    require(_is_move(op), "it does not just move one run-time tensor")
    for last in reversed([one for one in meeting_points(op, _is_move) if len(one.outputs) == 1]):
        for is_inner in (_comes_from_move, _comes_from_single_move):
            run = run_before(last, is_inner)
            made = {x.name for one in run for x in one.outputs}
            entering = {x.root: x for one in run for x in one.variables if x.root not in made}
            if len(entering) == 1 and len(run) > 1 and any(one.node is op.node for one in run):
                g.absorb(*run)
                (x,) = entering.values()
                traced = {x.root: positions(x)}
                for one in run:
                    results = _moved(one, [traced[x.root] for x in one.variables])
                    traced.update(zip((x.name for x in one.outputs), results))
                require(last.output.size, "its result is empty")
                return x, traced[last.output.name]
    raise Declined("it is not part of a run of moves with one input")


def _comes_from_move(x: Tensor) -> bool:
    return x.producer is not None and _is_move(x.producer)


def _comes_from_single_move(x: Tensor) -> bool:
    return x.producer is not None and _is_move(x.producer) and x.producer.type != "Concat"


def _moved(op: Op, operands: list[Array]) -> list[Array]:
    x = operands[0]
    if op.type == "Split":
        return np.split(x, np.cumsum(op.attrs["split"])[:-1], op.attrs["axis"])
    if op.type == "Transpose":
        x = x.transpose(op.attrs["perm"])
    elif op.type == "Slice":
        x = x[tuple(slice(kept.start, kept.stop if kept.stop >= 0 else None, kept.step) for kept in op.attrs["ranges"])]
    elif op.type == "Gather":
        x = x.take(constant_indices(op), op.attrs["axis"])
    elif op.type == "Concat":
        x = np.concatenate(operands, op.attrs["axis"])
    return [x.reshape(op.output.shape)]


def _strides(sources: Array) -> list[tuple[int, int]]:
    """(count, stride) of nested loops, outermost first, that visit these places."""
    places, loops = sources.reshape(-1), []
    while len(places) > 1:
        steps = np.diff(places)
        count = int(np.append(steps != steps[0], True).argmax()) + 1
        is_regular = steps[0] > 0 and len(places) % count == 0
        require(is_regular and (np.diff(places.reshape(-1, count)) == steps[0]).all(), "its net effect is irregular")
        loops.append((count, int(steps[0])))
        places = places[::count]
    return loops[::-1]


@rewrite(*RESHAPES, "Transpose", "Expand", "Tile", "Gather", "Concat", grade=Grade.EXACT)
def relabel_to_reshape(op: Op, g: Builder) -> Tensor:
    """Squeeze, Unsqueeze, Flatten, or any move that keeps the order of the elements = a Reshape with a plain shape"""
    x = op.inputs[0]
    require(x.size == op.output.size, "it changes the number of elements")
    if op.type == "Transpose":
        moved = [axis for axis in op.attrs["perm"] if x.shape[axis] != 1]
        require(moved == sorted(moved), "it changes the order of the elements")
    elif op.type == "Gather":
        require((np.diff(constant_indices(op)) == 1).all(), "it changes the order of the elements")
    elif op.type == "Reshape":
        is_plain = op.given.get("shape") == op.output.shape and not op.given.get("allowzero")
        require(not is_plain or x.shape == op.output.shape, "it is in that form already")
    return g.reshape(x, op.output.shape)


@rewrite("Reshape", grade=Grade.EXACT)
def reshape_to_squeeze(op: Op, g: Builder) -> Tensor:
    """A Reshape that only drops and adds axes of length 1 = Squeeze, then Unsqueeze"""
    x, shape = op.inputs[0], op.output.shape
    require([size for size in x.shape if size != 1] == [size for size in shape if size != 1], "it regroups axes")
    require(x.rank > 1, "its input is a vector")
    for op_type, sizes in (("Squeeze", x.shape), ("Unsqueeze", shape)):
        if 1 in sizes:
            x = g.op(op_type, x, axes=[axis for axis, size in enumerate(sizes) if size == 1])
    return x


@rewrite("Reshape", grade=Grade.EXACT)
def reshape_to_flatten(op: Op, g: Builder) -> Tensor:
    """A Reshape to two axes that splits none = Flatten"""
    x, shape = op.inputs[0], op.output.shape
    axes = [axis for axis in range(x.rank + 1) if shape == (math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))]
    require(axes and x.rank > 1, "it does not flatten into two axes")
    return g.op("Flatten", x, axis=axes[-1])


@rewrite("Reshape", "MatMul", grade=Grade.ROUNDING)
def matmul_on_unmerged_rows(op: Op, g: Builder) -> Tensor:
    """Reshape(Reshape(x, [rows, k]) @ W) = x @ W, which has no axis as long as all the rows together"""
    reason = "it is not part of a Reshape, MatMul, Reshape"
    product = op if op.type == "MatMul" else found(op.only_consumer, reason)
    require(product.type == "MatMul" and product.inputs[1].is_constant and product.inputs[1].rank == 2, reason)
    first, last = (of_type(one, RESHAPES, reason) for one in (product.inputs[0].producer, product.only_consumer))
    require(first.inputs[0].shape[-1:] == first.output.shape[-1:], "the first Reshape changes the summed axis")
    g.absorb(first, product, last)
    result = g.with_quant(g.op("MatMul", first.inputs[0], product.inputs[1]), product.output.quant)
    return g.reshape(result, last.output.shape)


@rewrite("Reshape", grade=Grade.EXACT, needs_evidence=True)
def reshape_to_gather(op: Op, g: Builder) -> Tensor:
    """Reshape = Gather from the flattened tensor, with indices that count up in the new shape"""
    x, shape = op.inputs[0], op.output.shape
    require(0 < x.size <= _MAX_INDICES, f"it needs between 1 and {_MAX_INDICES:,} values")
    row = g.op("Squeeze", g.op("Flatten", x, axis=0), axes=[0])
    return g.op("Gather", row, np.arange(x.size).reshape(shape), axis=0)
