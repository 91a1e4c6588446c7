"""Reductions, searches and normalisations."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from npufit.graph import Shape
from npufit.probing.case import CaseBuilder, require
from npufit.probing.families.layout import AXES, checked, widened
from npufit.probing.families.registry import ANY_RANK, WITH_CHANNELS, family

_REDUCED = ((-1,), (1,), (-2,), (-2, -1), (0,), (1, -1), None)
_FEW_SIZES = {"rank": (4, 2, 3), "channels": (4, 8), "height": (5, 4), "width": (6, 9)}
# Far above the default, so that a device that ignores it stands out of 8-bit noise.
_EPSILONS = (None, 0.5, 3.0)


@family(
    "ReduceProd ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceSumSquare",
    draws=3,
    axes=_REDUCED[:4],
    keepdims=(1, 0),
    **_FEW_SIZES,
)
@family(
    "ReduceMean ReduceSum ReduceMax ReduceMin", draws=18, opset=(13, 13, 18), axes=_REDUCED, keepdims=(1, 0), **ANY_RANK
)
def reduction(model: CaseBuilder, op: str, shape: Shape, axes: tuple[int, ...] | None, keepdims: int) -> str:
    reduced = [checked(axis, shape) % len(shape) for axis in axes] if axes else list(range(len(shape)))
    require(len(set(reduced)) == len(reduced))
    sizes = widened(shape, reduced, 3)
    values = model.values(sizes, "unit")
    # Each result gets a level of its own, since averages of plain noise are all alike.
    levels = model.values([1 if axis in reduced else size for axis, size in enumerate(sizes)], "positive")
    data = 1 + values / 3 if op == "ReduceProd" else np.abs(values) + levels if "Log" in op else values + 2 * levels - 3
    require(op not in ("ReduceSum", "ReduceL1") or np.abs(data).sum(tuple(reduced)).max() < 3e4)
    return model.op(op, model.fed(data), axes=axes, keepdims=keepdims)


@family("Hardmax", draws=2, axis=AXES[:3], **_FEW_SIZES)
@family("LogSoftmax", draws=10, opset=(13, 13, 11), axis=AXES, **ANY_RANK)
@family("Softmax", draws=30, opset=(13, 13, 11), axis=AXES, **ANY_RANK)
@family("CumSum", draws=10, opset=(14,), axis=AXES, exclusive=(0, 1), reverse=(0, 1), **_FEW_SIZES)
@family("LpNormalization", draws=4, axis=AXES[:3], p=(2, 1), **_FEW_SIZES)
@family("ArgMax ArgMin", draws=8, axis=AXES, keepdims=(1, 0), select_last_index=(None, None, 1), **ANY_RANK)
def along_axis(model: CaseBuilder, op: str, shape: Shape, axis: int, **settings: Any) -> str:
    sizes = widened(shape, [axis], 3)
    picks = op in ("ArgMax", "ArgMin", "Hardmax")
    x = _without_ties(model, sizes, axis) if picks else model.input(sizes, "distinct")
    return model.op(op, x, axis=axis, **settings)


@family("TopK", draws=12, axis=AXES[:3], k=(3, 1), largest=(1, 0), **ANY_RANK)
def top_k(model: CaseBuilder, op: str, shape: Shape, axis: int, k: int, largest: int) -> list[str]:
    require(shape[checked(axis, shape)] > k)
    return model.multi(op, 2, _without_ties(model, shape, axis), axis=axis, k=[k], largest=largest)


def _without_ties(model: CaseBuilder, shape: Sequence[int], axis: int) -> str:
    """The three lowest and highest values along `axis` stand so far apart that no rounding reorders them."""
    ranks, last = model.values(shape, "distinct").argsort(axis).argsort(axis), shape[axis] - 1
    spaced = np.minimum(ranks, 3) + np.maximum(ranks - max(last - 3, 3), 0)
    return model.fed((spaced - 3 + model.values(shape, "unit") / 4).astype(np.float32))


def _scale_and_bias(model: CaseBuilder, shape: Shape) -> list[str]:
    return [model.constant(model.values(shape, "positive")), model.constant(model.values(shape, "distinct") / 2)]


def batch_norm(model: CaseBuilder, x: str, epsilon: float | None = None) -> str:
    channels = model.shape(x)[1:2]
    moments = [model.constant(model.values(channels, "unit") * 2), model.constant(model.values(channels, "positive"))]
    return model.op("BatchNormalization", x, *_scale_and_bias(model, channels), *moments, epsilon=epsilon)


@family("BatchNormalization", draws=8, epsilon=_EPSILONS, **(WITH_CHANNELS | {"rank": (4, 2, 3, 5)}))
def batch_normalization(model: CaseBuilder, op: str, shape: Shape, epsilon: float | None) -> str:
    return batch_norm(model, model.input(shape), epsilon)


@family("GroupNormalization", draws=6, opset=(21,), epsilon=_EPSILONS, num_groups=(2, 1, 4), **WITH_CHANNELS)
@family("InstanceNormalization", draws=8, epsilon=_EPSILONS, **WITH_CHANNELS)
def channel_normalization(model: CaseBuilder, op: str, shape: Shape, **settings: Any) -> str:
    require(shape[1] % settings.get("num_groups", 1) == 0)
    return model.op(op, model.input(shape), *_scale_and_bias(model, shape[1:2]), **settings)


@family("LayerNormalization", draws=14, opset=(17,), axis=AXES[:3], epsilon=_EPSILONS, bias=(True, False), **ANY_RANK)
def layer_normalization(model: CaseBuilder, op: str, shape: Shape, axis: int, epsilon: float | None, bias: bool) -> str:
    affine = _scale_and_bias(model, shape[checked(axis, shape) :])
    x = model.input(shape, "distinct")
    return model.op(op, x, *affine[: 2 if bias else 1], axis=axis, epsilon=epsilon)


@family(
    "LRN",
    draws=6,
    size=(3, 5),
    alpha=(0.5, None, 2.0),
    beta=(None, 0.4),
    bias=(None, 3.0),
    **(_FEW_SIZES | {"rank": (4,)}),
)
def lrn(model: CaseBuilder, op: str, shape: Shape, **settings: Any) -> str:
    return model.op(op, model.input(shape), **settings)
