"""One pass over the samples, forward and back, in memory that does not grow with their number."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from npufit.graph import Array, Graph, Op, QuantParams
from npufit.graph.op_types import PRODUCTS, WINDOWED
from npufit.numerics.reference import Feeds
from npufit.quantizer.statistics.backward import Backward
from npufit.quantizer.statistics.histogram import Histogram

_CHANNELS_FIRST = (*WINDOWED, "BatchNormalization", "InstanceNormalization", "GroupNormalization", "GlobalAveragePool")
_DEEP_MASK = -1e6  # stands for -inf
_CHANNELS_LAST = ("MatMul", "Gemm", "LayerNormalization", "RMSNormalization")


@dataclass
class TensorStatistics:
    """The arrays have one value for each channel."""

    axis: int | None  # of the channels; None where the whole tensor counts as one
    lows: Array
    highs: Array
    means: Array
    mean_squares: Array
    # The outputs' noise-to-signal ratio when the channel gets independent noise of variance 1: the sum of its squared
    # gradients. Zeros are left out, since every scale holds them exactly.
    sensitivity: Array
    histogram: Histogram
    # For the result of a product, the same sum over the channels, at each place: a class token outweighs the others.
    of_places: Array | None = None


def predicted_noise(statistics: TensorStatistics, parameters: QuantParams) -> float:
    """The outputs' noise-to-signal ratio from rounding and clipping this tensor alone. The ratios of tensors add up.

    It does not know that the result of a Reshape or the like is on its operand's steps already, and so adds nothing.
    """
    low, high = parameters.range
    return float(statistics.histogram.noise(np.array(parameters.step), np.array(low), np.array(high)))


def gather(
    graph: Graph,
    samples: Sequence[Feeds],
    names: Collection[str] | None = None,
    axes: Mapping[str, int | None] | None = None,
    done: Callable[[int, int], None] | None = None,
) -> dict[str, TensorStatistics]:
    """Of the named float32 run-time tensors, or of all. Raises RunError when ONNX Runtime cannot run the graph.

    `axes` overrides the channel axes that are inferred. `done` is told how many of how many samples have been read.
    """
    axes = {**channel_axes(graph), **(axes or {})}
    wanted = None if names is None else set(names)
    backward = Backward(graph, samples)
    products = {op.output.name for op in graph.ops() if op.type in PRODUCTS and op.output.type.size}
    found: dict[str, TensorStatistics] = {}
    for index, feeds in enumerate(samples):
        if done:
            done(index, len(samples))
        for name, values, gradient in backward(feeds):
            if wanted is None or name in wanted:
                if name not in found:
                    found[name] = _empty(axes.get(name), values)
                    if name in products and found[name].axis is not None:
                        found[name].of_places = np.zeros(values.size // len(found[name].lows), np.float32)
                with np.errstate(over="ignore", invalid="ignore"):
                    _add(found[name], values, gradient, 1 / len(samples))
    return found


def channel_axes(graph: Graph) -> dict[str, int]:
    """The axis that weights meet, as the nearest layer before a tensor tells, or else the nearest after it."""
    axes: dict[str, int] = {}
    ops = [op for op in graph.ops() if op.inputs and all(one.type.shape for one in (op.inputs[0], op.output))]
    for op in ops:
        if op.type in (*_CHANNELS_FIRST, *_CHANNELS_LAST):
            for tensor in (op.inputs[0], op.output):
                axes.setdefault(tensor.name, 1 if op.type in _CHANNELS_FIRST else tensor.rank - 1)
    for op in ops:
        for operand in op.variables:
            for result in op.outputs if operand.name in axes else ():
                if operand.type.shape and result.type.shape and len(operand.shape) == len(result.shape):
                    axes.setdefault(result.name, _moved(op, axes[operand.name]))
    for op in reversed(ops):
        for operand in op.variables if op.output.name in axes else ():
            if operand.type.shape and operand.rank == op.output.rank:
                axis = axes[op.output.name]
                axes.setdefault(operand.name, op.attrs["perm"][axis] if op.type == "Transpose" else axis)
    return axes


def _moved(op: Op, axis: int) -> int:
    return int(op.attrs["perm"].index(axis)) if op.type == "Transpose" else axis


def _empty(axis: int | None, values: Array) -> TensorStatistics:
    channels = 1 if axis is None else values.shape[axis]
    lows, highs = np.full(channels, np.inf), np.full(channels, -np.inf)
    return TensorStatistics(axis, lows, highs, np.zeros(channels), np.zeros(channels), np.zeros(channels), Histogram())


def _add(statistics: TensorStatistics, values: Array, gradient: Array, share: float) -> None:
    if not values.size:
        return
    axis = statistics.axis
    shape = (1, 1, -1) if axis is None else (math.prod(values.shape[:axis]), values.shape[axis], -1)
    values = np.ascontiguousarray(values).reshape(shape)
    lows, highs = values.min((0, 2)), values.max((0, 2))
    counted, lowest = values, float(lows.min())
    if not np.isfinite([lows, highs]).all():
        counted = np.nan_to_num(values, posinf=0, neginf=_DEEP_MASK)
        lowest = float(counted.min())
        values = np.where(np.isfinite(values), values, np.float32(0))
        lows, highs = values.min((0, 2)), values.max((0, 2))
    gradient = gradient.reshape(shape) * (values != 0)
    squares = np.minimum(gradient * gradient, np.float32(1e30))
    per_value = share * len(lows) / values.size
    statistics.lows, statistics.highs = np.minimum(statistics.lows, lows), np.maximum(statistics.highs, highs)
    statistics.means += np.einsum("icj->c", values) * per_value
    statistics.mean_squares += np.einsum("icj,icj->c", values, values) * per_value
    statistics.sensitivity += np.einsum("icj->c", squares) * share
    if statistics.of_places is not None:
        statistics.of_places += np.einsum("icj->ij", squares).reshape(-1) * share
    statistics.histogram.add(counted, gradient, squares, lowest, float(highs.max()))
