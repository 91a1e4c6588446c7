"""Operators that move, pick or repeat values."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from npufit.graph import Array, Shape
from npufit.probing.case import CaseBuilder, require
from npufit.probing.families.registry import ANY_RANK, SIZES, Sizes, family

AXES = (-1, 1, -2, 0)
_ORDERS = [order for rank in (2, 3, 4) for order in itertools.permutations(range(rank)) if order != tuple(range(rank))]
_HIGH_ORDERS = ((0, 2, 1, 3, 4), (0, 1, 3, 4, 2), (2, 0, 3, 1, 4), (0, 1, 4, 2, 5, 3), (0, 1, 3, 2, 4, 5))


def checked(axis: int, shape: Shape) -> int:
    require(-len(shape) <= axis < len(shape))
    return axis


def widened(shape: Shape, axes: Sequence[int], least: int) -> list[int]:
    """The shape with at least that size along each of the axes."""
    chosen = {checked(axis, shape) % len(shape) for axis in axes}
    return [max(size, least) if axis in chosen else size for axis, size in enumerate(shape)]


@family("Transpose", draws=20, perm=((0, 2, 3, 1), *_ORDERS, *_HIGH_ORDERS), **SIZES)
def transpose(model: CaseBuilder, op: str, shape: Shape, perm: tuple[int, ...]) -> str:
    sizes = (*shape[:2], *(2, 3)[6 - len(perm) :], *shape[2:]) if len(perm) > 4 else shape[-len(perm) :]
    return model.op(op, model.input(sizes), perm=perm)


@family("Reshape", draws=8, to=("rows", "flat", "swapped", "batch", "rank 5", "rank 6"), **ANY_RANK)
def reshape(model: CaseBuilder, op: str, shape: Shape, to: str) -> str:
    results = {
        "rows": (1, -1, shape[-1]),
        "flat": (0, -1),
        "swapped": shape[::-1],
        "batch": (-1, shape[-1]),
        "rank 5": (1, 1, -1, 1, shape[-1]),
        "rank 6": (1, 1, -1, 1, shape[-1], 1),
    }
    return model.op(op, model.input(shape), shape=results[to])


@family("Flatten", draws=3, axis=(1, 0, 2, -1), **ANY_RANK)
def flatten(model: CaseBuilder, op: str, shape: Shape, axis: int) -> str:
    return model.op(op, model.input(shape), axis=checked(axis, shape))


@family("Squeeze Unsqueeze", draws=3, opset=(13, 11), axis=(0, 1, -1), rank=(3, 2, 4), width=(10,), channels=(4,))
def unit_axis(model: CaseBuilder, op: str, shape: Shape, axis: int) -> str:
    x = model.values(shape)
    return model.op(op, model.fed(np.expand_dims(x, axis) if op == "Squeeze" else x), axes=[axis])


@family("Trilu", draws=2, opset=(14,), upper=(1, 0), k=(None, 2), rank=(4, 2), width=(8,), height=(6,), channels=(6,))
@family("Identity Dropout", draws=0, width=(10,), height=(7,))
def on_one_input(model: CaseBuilder, op: str, shape: Shape, **settings: Any) -> str:
    return model.op(op, model.input(shape), **settings)


@family(
    "Concat",
    draws=30,
    axis=(1, -1, -2, 0),
    count=Sizes((2, 3, 4, 5, 12)),
    equal=(False, True),
    last=("run-time", "constant", "repeated"),
    **ANY_RANK,
)
def concat(model: CaseBuilder, op: str, shape: Shape, axis: int, count: int, equal: bool, last: str) -> str:
    parts: list[str] = []
    for index in range(count):
        sizes = list(shape)
        sizes[checked(axis, shape)] += 0 if equal else index % 3
        is_last = index == count - 1
        if is_last and last == "repeated":
            parts.append(parts[0])
        else:
            parts.append(model.operand(model.values(sizes), is_last and last == "constant"))
    return model.op(op, *parts, axis=axis)


@family(
    "Split", draws=12, opset=(13, 11), axis=(1, -1, -2, 0), parts=((1, 1), (1, 2), (1, 1, 1), (2, 1, 3)), **ANY_RANK
)
def split(model: CaseBuilder, op: str, shape: Shape, axis: int, parts: tuple[int, ...]) -> list[str]:
    sizes, unit = list(shape), max(1, shape[checked(axis, shape)] // 2)
    sizes[axis] = unit * sum(parts)
    lengths = None if max(parts) == 1 else [unit * part for part in parts]
    return model.multi(op, len(parts), model.input(sizes), axis=axis, split=lengths)


@family(
    "Slice", draws=36, axes=((-1,), (1,), (-2,), (0,), (-2, -1)), step=(1, 2, 3, -1, -2), start=(1, 0, -3), **ANY_RANK
)
def slice_(model: CaseBuilder, op: str, shape: Shape, axes: tuple[int, ...], step: int, start: int) -> str:
    sizes = widened(shape, axes, 4)
    first, end = (start, -1 if step == 1 else 2**31 - 1) if step > 0 else (-1 - abs(start), -(2**31))
    count = len(axes)
    x = model.input(sizes, "distinct")
    return model.op(op, x, starts=[first] * count, ends=[end] * count, axes=axes, steps=[step] * count)


_PAD_AMOUNTS = {
    "even": ((1, 1), (1, 1)),
    "uneven": ((1, 2), (2, 1)),
    "rows": ((2, 2), (0, 0)),
    "columns": ((0, 0), (2, 2)),
    "end": ((0, 1), (0, 1)),
    "start": ((3, 0), (3, 0)),
    "channels": ((1, 2), (0, 0), (0, 0)),
    "batch": ((1, 0), (0, 0), (0, 0), (0, 0)),
    "crop": ((-1, 1), (1, -2)),
}


@family(
    "Pad",
    draws=60,
    opset=(13, 13, 13, 10, 19),
    mode=("constant", "reflect", "edge", "wrap"),
    amounts=tuple(_PAD_AMOUNTS),
    value=(None, 0.0, 1.5, -2.0),
    **ANY_RANK,
)
def pad(model: CaseBuilder, op: str, shape: Shape, mode: str, amounts: str, value: float | None) -> str:
    sides = [(0, 0)] * len(shape) + list(_PAD_AMOUNTS[amounts])
    begins, ends = zip(*sides[-len(shape) :])
    require(any(begins + ends) and (mode != "wrap" or model.graph.opset >= 19))
    require(mode == "constant" or all(0 <= min(pair) <= max(pair) < size for *pair, size in zip(begins, ends, shape)))
    x = model.input(shape, "distinct")
    return model.op(op, x, pads=begins + ends, mode=mode, value=value if mode == "constant" else None)


@family("Pad", draws=0, opset=(19,), mode=("wrap", "constant"), width=(10,), height=(7,), channels=(4,))
def newest(model: CaseBuilder, op: str, shape: Shape, mode: str) -> str:
    return pad(model, op, shape, mode, "uneven", None)


@family("SpaceToDepth", draws=3, blocksize=(2, 3, 4), **SIZES)
@family("DepthToSpace", draws=8, blocksize=(2, 3, 4), mode=(None, "CRD"), **(SIZES | {"channels": (3, 1, 8)}))
def blocks(model: CaseBuilder, op: str, shape: Shape, blocksize: int, **settings: Any) -> str:
    factors = (1, blocksize**2, 1, 1) if op == "DepthToSpace" else (1, 1, blocksize, blocksize)
    x = model.input([size * factor for size, factor in zip(shape, factors)], "distinct")
    return model.op(op, x, blocksize=blocksize, **settings)


@family("Tile Expand", draws=6, axis=AXES, times=(2, 5), **ANY_RANK)
def repeat(model: CaseBuilder, op: str, shape: Shape, axis: int, times: int) -> str:
    sizes, repeats = list(shape), [1] * len(shape)
    repeats[checked(axis, shape)] = times
    if op == "Tile":
        return model.op(op, model.input(shape), repeats=repeats)
    sizes[axis] = 1
    return model.op(op, model.input(sizes), shape=[size * count for size, count in zip(sizes, repeats)])


_INDICES = ("constant", "run-time", "negative constant", "negative run-time")


def _indices(model: CaseBuilder, values: Array, length: int, kind: str) -> str:
    model.has_rare_data = kind == "negative run-time"
    return model.operand(np.asarray(values - length if "negative" in kind else values), "constant" in kind)


@family(
    "Gather",
    draws=40,
    axis=(1, -1, -2, 0),
    picks=((3,), (), (1,), (2, 3), (1, 4)),
    indices=_INDICES,
    dtype=("int64", "int32"),
    table=(False, False, True),
    **ANY_RANK,
)
def gather(
    model: CaseBuilder, op: str, shape: Shape, axis: int, picks: Shape, indices: str, dtype: str, table: bool
) -> str:
    require(not (table and "constant" in indices))
    sizes = widened(shape, [axis], 4)
    data = model.operand(model.values(sizes, "distinct"), table)
    picked = np.resize(model.random.permutation(sizes[axis]), picks).astype(dtype)
    return model.op(op, data, _indices(model, picked, sizes[axis], indices), axis=axis)


@family(
    "GatherElements ScatterElements",
    draws=8,
    axis=AXES[:3],
    indices=_INDICES,
    rank=(3, 2, 4),
    channels=(4,),
    height=(5,),
    width=(8,),
)
def by_element(model: CaseBuilder, op: str, shape: Shape, axis: int, indices: str) -> str:
    picked = model.random.random(shape).argsort(axis=checked(axis, shape)).take([0, 1], axis)
    updates = [model.input(picked.shape, "distinct")] if op == "ScatterElements" else []
    return model.op(
        op, model.input(shape, "distinct"), _indices(model, picked, shape[axis], indices), *updates, axis=axis
    )


@family("GatherND ScatterND", draws=3, depth=(1, 2, 3), stored=(True, False), width=(8,))
def by_position(model: CaseBuilder, op: str, shape: Shape, depth: int, stored: bool) -> str:
    sizes = (5, 4, shape[-1])
    flat = model.random.permutation(math.prod(sizes[:depth]))[:4]
    positions = model.operand(np.stack(np.unravel_index(flat, sizes[:depth]), axis=-1), stored)
    updates = [model.input((4, *sizes[depth:]), "distinct")] if op == "ScatterND" else []
    return model.op(op, model.input(sizes, "distinct"), positions, *updates)
