"""The backward pass: how much the outputs move with each value of each tensor.

The outputs are multiplied by random signs, and each part of each output is divided by its own signal power. So the
expected square of `sum(gradient * error)` is the noise-to-signal ratio that an error causes, averaged over the parts.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from npufit.graph import Array, Graph, Op, UnknownError
from npufit.graph.runtime import RunError
from npufit.numerics.measures import is_ordinary
from npufit.numerics.parts import parts_of
from npufit.numerics.reference import Feeds, Reference
from npufit.numerics.streaming import Stream
from npufit.quantizer.statistics.derivatives import BackwardStep, Kernels, operand_gradient

_ONE_DETECTION = 0.25  # the power of a single score of 0.5: scores that are all near zero need no finer steps for that


class Backward:
    """Holds all tensors of one sample at a time. Raises RunError when ONNX Runtime cannot run the graph."""

    def __init__(self, graph: Graph, samples: Sequence[Feeds]) -> None:
        """`samples` give the power of the outputs."""
        self._graph, self._ops, self._kernels = graph, list(graph.ops()), Kernels()
        results = (tensor.name for op in self._ops for tensor in op.outputs)
        self._forward = Stream(graph, [name for name in (*graph.inputs, *results) if _is_numeric(graph, name)])
        self._weights = output_weights(graph, samples)
        self._random = np.random.default_rng(0)

    def __call__(self, feeds: Feeds) -> Iterator[tuple[str, Array, Array]]:
        """Each float32 run-time tensor with its values and its gradient, from the outputs back."""
        values = dict(self._forward(feeds))
        gradients: dict[str, Array] = {}
        # Where there is no derivative, as for indices, this is the output noise that a ratio of 1 in a tensor causes.
        importance: dict[str, float] = defaultdict(float)
        for name in self._graph.outputs:
            if name in self._weights and self._weights[name].shape == values[name].shape:
                gradients[name] = self._signs(values[name]) * self._weights[name]
            else:
                importance[name] = 1 / len(self._graph.outputs)

        def finished(name: str) -> Iterator[tuple[str, Array, Array]]:
            if name in values and values[name].dtype == np.float32:
                gradient = gradients.get(name, np.zeros_like(values[name]))
                if importance[name] and (power := _mean_square(values[name]) * values[name].size):
                    gradient = gradient + self._signs(gradient) * math.sqrt(importance[name] / power)
                gradients[name] = _finite(np.asarray(gradient))
                importance[name] = 0.0
                yield name, values[name], gradients[name]

        for op in reversed(self._ops):
            for tensor in op.outputs:
                yield from finished(tensor.name)
            with np.errstate(all="ignore"):
                self._step_back(op, values, gradients, importance)
            for tensor in op.outputs:
                values.pop(tensor.name, None)
                gradients.pop(tensor.name, None)
        for name in self._graph.inputs:
            yield from finished(name)

    def _step_back(self, op: Op, values: Feeds, gradients: Feeds, importance: dict[str, float]) -> None:
        """Adds to the gradients of the operands. One that has no derivative is as important as the results."""
        results = [tensor.name for tensor in op.outputs]
        step = BackwardStep(op, values, [gradients[name] for name in results if name in gradients], self._kernels)
        derived, underived = set(), set()
        for index, tensor in enumerate(op.inputs):
            if step.gradients and tensor.name in values and values[tensor.name].dtype == np.float32:
                try:
                    gradient = operand_gradient(step, index)
                except (UnknownError, RunError, ValueError, KeyError):  # a form of it that the product does not fit
                    underived.add(tensor.name)
                else:
                    gradients[tensor.name] = gradients[tensor.name] + gradient if tensor.name in gradients else gradient
                    derived.add(tensor.name)
        of_indices = sum(importance[name] for name in results)
        for name in dict.fromkeys(op.node.reads):
            importance[name] += of_indices
            if name not in self._graph.constants and (name in underived or name not in derived):
                real = (one for one in results if one in gradients)
                importance[name] += sum(
                    _mean_square(gradients[one]) * _mean_square(values[one]) * values[one].size for one in real
                )

    def _signs(self, like: Array) -> Array:
        return np.asarray(self._random.integers(0, 2, like.shape, np.int8) * 2 - 1, np.float32)


def output_weights(graph: Graph, samples: Sequence[Feeds]) -> dict[str, Array]:
    """For each float32 output of a fixed shape, the factors that make a sum of squared errors a ratio to the signal."""
    names = [name for name in graph.outputs if graph.type(name).dtype == "float32" and name not in graph.constants]
    shapes = {name: shape for name in names if (shape := graph.type(name).shape) is not None}
    peaks, powers = ({name: np.zeros(shape) for name, shape in shapes.items()} for _ in range(2))
    for results in map(Reference(graph, list(shapes)), samples) if shapes else ():
        for name, values in results.items():
            if values.shape == shapes[name]:
                sizes = np.where(is_ordinary(values), np.abs(values), 0).astype(np.float64)
                peaks[name], powers[name] = np.maximum(peaks[name], sizes), powers[name] + sizes**2 / len(samples)
    weights = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    for name, weight in weights.items():
        parts = parts_of(graph, name, np.asarray(peaks[name], np.float32))
        for part in parts:
            power = max(float(part.of(powers[name]).sum()), _ONE_DETECTION if part.kind == "probability" else 0)
            share = 1 / (len(parts) * len(graph.outputs))
            weight[... if part.mask is None else part.mask] = math.sqrt(share / max(power, 1e-30)) if power else 0
    return weights


def _is_numeric(graph: Graph, name: str) -> bool:
    dtype = graph.type(name).dtype
    return dtype is not None and dtype.kind in "biuf"


def _finite(values: Array) -> Array:
    is_finite = np.isfinite(values)
    return values if is_finite.all() else np.where(is_finite, values, np.float32(0))


def _mean_square(values: Array) -> float:
    return float(np.square(values[is_ordinary(values)], dtype=np.float64).sum()) / max(values.size, 1)
