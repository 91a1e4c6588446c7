"""Measures the channels, and states the noise of each tensor and weight as a function of their factors."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from npufit.graph import Array, Op, Tensor
from npufit.numerics.reference import Feeds
from npufit.quantization.parameters import keeps_parameters
from npufit.quantization.scheme import QuantScheme
from npufit.quantizer.balancing.equalizing import NoiseTerm, TensorNoise, WeightNoise
from npufit.quantizer.balancing.layers import GAIN, WEIGHT, bias_of_matmul, constant_position
from npufit.quantizer.balancing.scaling import ScaleLabels
from npufit.quantizer.statistics.backward import Backward

_WEIGHT_STEPS = 127
_DEVIATIONS = 2.0  # a channel that a Relu has shut on the samples may still open this far
_LEAST_IMPORTANCE = 0.01  # of a channel, against the tensor's mean: the samples do not show all that it is good for
_CLIP_MARGIN = 1.4  # the bound of a Clip cannot widen with later samples, as a range can
_UNCORRECTED = 0.02  # the share of a mean's power that still counts as noise once biases are corrected


@dataclass
class _Measured:
    """Arrays with the tensor's rank, and a size of 1 on the axes along which its channels do not lie."""

    lows: Any = np.inf
    highs: Any = -np.inf
    usual_lows: Any = 0.0  # the mean over the samples of each one's least value
    usual_highs: Any = 0.0
    means: Any = 0.0
    squares: Any = 0.0
    sensitivity: Any = 0.0

    def add(self, values: Array, gradient: Array, shape: Sequence[int], share: float) -> None:
        kept = [axis for axis, size in enumerate(shape) if size > 1]
        others = tuple(axis for axis in range(values.ndim) if axis not in kept)
        lows, highs = values.min(others, keepdims=True), values.max(others, keepdims=True)
        if not np.isfinite([lows, highs]).all():
            return self.add(np.where(np.isfinite(values), values, 0), gradient, shape, share)
        every, per_value = list(range(values.ndim)), share * lows.size / values.size

        def summed(*arrays: Array) -> Array:
            total = np.einsum(*(part for one in arrays for part in (one, every)), kept)
            return np.asarray(np.nan_to_num(np.reshape(total, shape)), np.float64)

        self.lows, self.highs = np.minimum(self.lows, lows), np.maximum(self.highs, highs)
        self.usual_lows, self.usual_highs = self.usual_lows + lows * share, self.usual_highs + highs * share
        self.means += summed(values) * per_value
        self.squares += summed(values, values) * per_value
        self.sensitivity += summed(gradient, gradient) * share
        return None

    @property
    def variances(self) -> Array:
        return np.asarray(np.maximum(self.squares - self.means**2, 0))

    def reaches(self, low: float, high: float) -> Array:
        """How far above and below zero other inputs may take each channel, after a clamp to these bounds.

        A channel whose peak varies much from one sample to the next gets more room.
        """
        least = _DEVIATIONS * np.sqrt(self.variances) * (low == 0)
        above = np.maximum(1.5 * self.highs - 0.5 * self.usual_highs, least)
        below = 1.5 * self.lows - 0.5 * self.usual_lows
        return np.stack([np.clip(above, 0, high), -np.clip(below, low, 0)]).astype(np.float64)


class ChannelNoise:
    """Raises RunError when ONNX Runtime cannot run the graph."""

    def __init__(self, labels: ScaleLabels, scheme: QuantScheme, samples: Sequence[Feeds]) -> None:
        self._labels, self._scheme = labels, scheme
        self._rounded = [op for op in labels.graph.ops() if _is_rounded(op) and labels[op.output].any()]
        shapes = {op.output.name: labels[op.output].shape for op in self._rounded}
        shapes |= {
            extra.op.inputs[0].name: labels[extra.op.inputs[0]].shape for extra in labels.extras if extra.kind == "clip"
        }
        for op, axis in [*((layer.op, layer.axis) for layer, _, _ in labels.layers), *labels.gains]:
            for tensor in (op.variables[0], op.output):
                row = [size if index == axis else 1 for index, size in enumerate(tensor.shape)]
                shapes[tensor.name] = np.broadcast_shapes(shapes.get(tensor.name, ()), row)
        self._measured = {name: _Measured() for name in shapes}
        backward = Backward(labels.graph, samples)
        for feeds in samples:
            for name, values, gradient in backward(feeds):
                if name in shapes:
                    with np.errstate(over="ignore", invalid="ignore"):
                        self._measured[name].add(values, gradient, shapes[name], 1 / len(samples))

    def terms(self) -> list[NoiseTerm]:
        return [*filter(None, map(self._of_result, self._rounded)), *self._of_layers(), *self._of_gains()]

    def room_below(self, clip: Op) -> tuple[Array, Array]:
        """The labels of a Clip's operand, and the factor by which each stays below the upper bound."""
        reach = self._measured[clip.inputs[0].name].reaches(0, clip.attrs["max"])[0]
        room = np.maximum(clip.attrs["max"] / np.maximum(_CLIP_MARGIN * reach, 1e-30), 1)
        return np.broadcast_to(self._labels[clip.inputs[0]], room.shape).reshape(-1), room.reshape(-1)

    def _of_result(self, op: Op) -> TensorNoise | None:
        measured = self._measured[op.output.name]
        reaches = measured.reaches(*_clamp_after(op.output)).reshape(2, -1)
        widths = reaches.sum(0)
        if not widths.any():
            return None
        seen, squares = measured.sensitivity.reshape(-1), np.maximum(widths, 1e-6 * widths.max()) ** 2
        sensitivity = seen + _LEAST_IMPORTANCE * np.minimum(seen.mean(), (seen * squares).mean() / squares)
        if self._scheme.symmetric:
            reaches = np.stack([2 * reaches.max(0), 0 * widths])
        labels = np.broadcast_to(self._labels[op.output], measured.highs.shape).reshape(-1)
        unit = reaches.max()
        return TensorNoise(labels, reaches / unit, sensitivity * (unit / (2**self._scheme.bits - 1)) ** 2 / 12)

    def _of_layers(self) -> Iterator[WeightNoise]:
        for layer, inputs, outputs in self._labels.layers:
            op = layer.op
            per_channel = self._scheme.per_channel and (op.type != "ConvTranspose" or layer.groups == 1)
            inputs, outputs = (np.broadcast_to(self._labels.resolved(one), one.shape) for one in (inputs, outputs))
            is_free = inputs.any() and len(inputs) > layer.groups if per_channel else inputs.any() or outputs.any()
            if is_free:
                blocks = np.abs(layer.blocks(op.inputs[WEIGHT].value))
                taps = blocks.shape[3] / (np.prod(op.attrs["strides"]) if op.type == "ConvTranspose" else 1)
                power = self._power(op.inputs[0], layer.axis) * taps
                yield from self._of_weights(blocks.max(3), inputs, op, layer.axis, power, per_channel=per_channel)

    def _of_gains(self) -> Iterator[WeightNoise]:
        for op, axis in self._labels.gains:
            gains = np.abs(op.inputs[constant_position(op) if op.type == "Mul" else GAIN].value).reshape(-1, 1, 1)
            inputs = np.broadcast_to(self._labels[op.variables[0]].reshape(-1), len(gains))
            power = self._measured[op.variables[0].name].squares if op.type == "Mul" else np.ones(len(gains))
            yield from self._of_weights(gains, inputs, op, axis, power, per_channel=False)

    def _of_weights(
        self, peaks: Array, inputs: Array, op: Op, axis: int, power: Array, *, per_channel: bool
    ) -> Iterator[WeightNoise]:
        sensitivity = _per_channel(self._measured[op.output.name].sensitivity, axis)
        outputs = np.broadcast_to(self._labels[op.output].reshape(-1), len(sensitivity))
        if 0 < peaks.max() < np.inf:
            sensitivity = sensitivity / _WEIGHT_STEPS**2 / 12
            yield WeightNoise(peaks, inputs, outputs, power, sensitivity, per_channel=per_channel)

    def _power(self, tensor: Tensor, axis: int) -> Array:
        measured = self._measured[tensor.name]
        return _per_channel(measured.variances + _UNCORRECTED * measured.means**2, axis)


def _per_channel(values: Array, axis: int) -> Array:
    return np.asarray(np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1).sum(1))


def _is_rounded(op: Op) -> bool:
    """Whether its result gets steps of its own. A clamp shares its operand's, and a MatMul its bias's."""
    if op.output.type.dtype != "float32" or not op.output.type.size or not op.variables or keeps_parameters(op):
        return False
    if op.type in ("Relu", "Clip"):
        source = op.inputs[0].producer
        return not (source and source.only_consumer and not keeps_parameters(source))
    return not (op.type == "MatMul" and bias_of_matmul(op))


def _clamp_after(tensor: Tensor) -> tuple[float, float]:
    readers = tensor.consumers
    if len(readers) == 1 and readers[0].type in ("Relu", "Clip"):
        return min(readers[0].attrs.get("min", 0), 0), max(readers[0].attrs.get("max", np.inf), 0)
    return -np.inf, np.inf
