"""Replays a run as healthy devices of one precision might, each rounding in its own way.

The spread of these trials is the noise that the precision explains. It follows the run's own weights and inputs, so a
depthwise Conv whose 8-bit weights lose whole channels is allowed much, and a Resize next to nothing.
"""

from dataclasses import replace

import numpy as np

from npufit.graph import Array, Node, Op
from npufit.graph.op_types import MOVES, RECURRENT, WEIGHTED
from npufit.graph.operators import is_qdq_node
from npufit.numerics.measures import is_real, peak
from npufit.numerics.noise.observation import Observation
from npufit.numerics.precision import stated_params
from npufit.numerics.runs import TABLES, Arguments, Run, execute, jumps
from npufit.numerics.tolerances import ROUNDING
from npufit.rules.schema import Precision

# Devices give these a fixed range, however small the values are.
_UNIT_RANGE = frozenset({"Sigmoid", "Softmax", "Tanh", "HardSigmoid", "Erf"})


def likely_range(run: Run, name: str, values: Array) -> float:
    """The magnitude that a fixed-point device has probably made room for."""
    return max(peak(values), calibrated_range(run, name))


def calibrated_range(run: Run, name: str) -> float:
    producer = run.graph.producers.get(name)
    return max(run.peaks.get(name, 0.0), 1.0 if producer and producer.op in _UNIT_RANGE else 0.0)


class Trials:
    def __init__(self, seen: Observation, precision: Precision) -> None:
        run = self._run = seen.run
        self._shape, self._rounding = seen.expected.shape, ROUNDING[precision]
        # Rounding leaves a zero as it is. An 8-bit device whose values lie on no grid may not.
        self._keeps_zeros = precision != "int8" or not is_real(seen.expected) or run.quant or seen.found_grid[0]
        self._random = np.random.default_rng(0)
        self._members = set(run.nodes)
        self.can_jump = any(map(jumps, run.ops))
        self._sign, self._seed = -1, 0

    def __call__(self) -> Array:
        """One more trial. It is NaN where rounding alone can derail the run."""
        # Nudges come in opposite pairs, so that every tie is broken both ways.
        self._sign = -self._sign
        self._seed += self._sign > 0
        inputs = {name: self._entering(name, value) for name, value in self._run.inputs.items()}
        with np.errstate(all="ignore"):
            result = replace(self._run, inputs=inputs).try_replay(self._shape, self._step)
        return np.full(self._shape, np.nan, np.float32) if result is None else result

    def _entering(self, name: str, value: Array) -> Array:
        if not is_real(value):
            return value
        if name in self._run.fitted:
            value = np.asarray(value * self._random.uniform(0.97, 1.03), value.dtype)
        is_inner = name not in self._run.graph.inputs and not stated_params(self._run.graph, name)
        if self._rounding.steps and is_inner and not self._run.reads_shown:
            return self._unrounded(value, self._step_of(name, value))
        readers = [node for node in self._run.graph.consumers(name) if node in self._members]
        if name in self._run.steps and all(node.op in WEIGHTED for node in readers):
            return value  # a multiplier takes the integers as they are
        return self._stored(name, value)

    def _unrounded(self, value: Array, step: float) -> Array:
        """What may have been rounded to `value`. In a flat channel, all values were rounded the same way."""
        channels = value[(slice(None),) * 2 + (slice(1),) * (value.ndim - 2)] if value.ndim > 2 else value
        finer = value + (self._uniform(value) + self._uniform(channels)) * (0.5 * step)
        return np.asarray(np.abs(finer) if value.min(initial=0) >= 0 else finer, value.dtype)

    def _step(self, node: Node, arguments: Arguments) -> list[Array]:
        graph = self._run.graph
        if is_qdq_node(graph, node):
            return execute(graph, node, arguments)
        op = graph.op(node)
        if jumps(op):
            arguments = [self._nudged(name, value) for name, value in zip(node.inputs + node.captures, arguments)]
        results = execute(graph, node, self._with_rounded_weights(op, arguments))
        for index, (name, value) in enumerate(zip(filter(None, node.outputs), results)):
            if op.form and name != self._run.tensor and not is_real(value):
                results[index] = self._flipped(value)
            elif is_real(value):
                if op.type in TABLES or (op.type == "Div" and not op.inputs[1].is_constant):
                    value = self._approximated(op, name, value)
                is_stored = name != self._run.tensor and (op.type not in MOVES or op.output.is_quantized)
                results[index] = self._stored(name, value) if is_stored else value
        return results

    def _stored(self, name: str, value: Array) -> Array:
        if quant := stated_params(self._run.graph, name):
            return np.asarray(value + self._uniform(value) * (0.6 * quant.step), value.dtype)
        if not self._rounding.steps:
            return np.asarray(value * (1 + self._uniform(value) * self._rounding.relative), value.dtype)
        step = self._step_of(name, value)
        if not self._keeps_zeros and self._sign > 0 and name not in self._run.steps:
            noisy = value + self._uniform(value) * step
            return np.asarray(np.abs(noisy) if self._needs_sign(name) else noisy, value.dtype)
        # Some devices round and some truncate.
        return self._rounded(value, step, self._random.uniform(0.1, 0.9))

    def _step_of(self, name: str, value: Array) -> float:
        return self._run.steps.get(name) or likely_range(self._run, name, value) / self._rounding.steps

    def _needs_sign(self, name: str) -> bool:
        return any(node.op in ("Sqrt", "Log", "Pow") for node in self._run.graph.consumers(name))

    def _approximated(self, op: Op, name: str, value: Array) -> Array:
        """Adds the error of a table. That is alike for similar values, and so does not average out."""
        reach = peak(value) if op.type == "Softmax" else likely_range(self._run, name, value)
        if not reach:
            return value
        size = self._rounding.table * reach * (3 if op.type in RECURRENT else 1.4)
        wave = np.sin(value * (self._random.uniform(3, 30) / reach) + self._random.uniform(0, 2 * np.pi))
        disturbed = value + size * wave
        return np.asarray(np.abs(disturbed) if value.min() >= 0 else disturbed, value.dtype)

    def _nudged(self, name: str, value: Array | None) -> Array | None:
        if value is None or not is_real(value) or name in self._run.graph.constants:
            return value
        size = self._rounding.relative * np.abs(value) + 1e-30
        if self._rounding.steps:
            size = size + (self._run.steps.get(name) or peak(value) / self._rounding.steps)
        nudges = np.random.default_rng([self._seed, *name.encode()]).uniform(-2, 2, value.shape)
        return np.asarray(value + self._sign * nudges * size, value.dtype)

    def _flipped(self, integers: Array) -> Array:
        limits = np.iinfo(integers.dtype)
        return np.asarray(
            np.clip(integers + np.rint(self._uniform(integers) * 0.7), limits.min, limits.max), integers.dtype
        )

    def _with_rounded_weights(self, op: Op, arguments: Arguments) -> Arguments:
        weights = {tensor.name for tensor in op.inputs if tensor.is_constant and not tensor.is_quantized}
        if op.form or op.type == "Pow" or not weights:
            return arguments
        rounded = list(arguments)
        for index, (name, value) in enumerate(zip(op.node.inputs, arguments)):
            is_statistic = op.type == "BatchNormalization" and index > 2
            if value is None or name not in weights or not is_real(value) or is_statistic:
                continue
            if not self._rounding.weight_steps:
                rounded[index] = np.asarray(value * (1 + self._uniform(value) * self._rounding.relative), value.dtype)
                continue
            step: Array | float = peak(value) / self._rounding.weight_steps
            if index == 1 and (gains := self._folded_gains(op, value)) is not None:
                step = np.maximum(step, peak(value * gains) / self._rounding.weight_steps / gains)
            rounded[index] = self._rounded(value, step, 0.5)
        return rounded

    def _folded_gains(self, op: Op, weight: Array) -> Array | None:
        """What each output channel of `weight` is multiplied by before a compiler rounds it."""
        norm = op if op.type == "BatchNormalization" else op.only_consumer
        if norm is None or not all(tensor.is_constant for tensor in norm.inputs[1:]):
            return None
        if norm.type == "BatchNormalization":
            gains = (1 if norm is op else norm.inputs[1].value) / np.sqrt(norm.inputs[4].value + norm.attrs["epsilon"])
        elif norm.type == "Mul" and op.type == "Conv":
            gains = norm.inputs[1].value
        else:
            return None
        axis = 1 if op.type == "ConvTranspose" or (op.type in ("Gemm", "MatMul") and not op.attrs.get("transB")) else 0
        if weight.ndim <= axis or gains.size != weight.shape[axis]:
            return None
        return np.asarray(np.maximum(np.abs(gains), 1e-12)).reshape((-1,) + (1,) * (weight.ndim - 1 - axis))

    def _rounded(self, value: Array, step: Array | float, offset: float) -> Array:
        if not np.all(step):
            return value
        # A scale that must be a power of two is up to twice as coarse as it need be.
        step = np.asarray(step * self._random.uniform(1, 2), np.float32)
        return np.asarray(np.floor(value / step + np.float32(offset)) * step, value.dtype)

    def _uniform(self, like: Array) -> Array:
        return self._random.random(like.shape, np.float32) * 2 - 1
