"""How the simulated device rounds. It shares no code with npufit's noise model."""

import numpy as np

from npufit.numerics.runs import execute

WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul")
ACTIVATIONS_TO_FUSE = ("Relu", "Clip")


def exact(values):
    return values


def half(values):
    with np.errstate(over="ignore"):
        return values.astype(np.float16).astype(np.float32)


def _step(values):
    return np.float32(np.abs(values[np.isfinite(values)]).max(initial=0) / 127 or 1)


def eight_bit(values):
    return np.asarray(np.rint(values / _step(values)) * _step(values), np.float32)


def power_of_two(values):
    step = np.exp2(np.ceil(np.log2(_step(values))))
    return np.asarray(np.rint(values / step) * step, np.float32)


def gaussian(values, steps=1.0):
    """8-bit noise on no grid."""
    noise = np.random.default_rng(values.size).standard_normal(values.shape, np.float32)
    return np.asarray(values + steps * _step(values) * noise, np.float32)


def hiss(values):
    return gaussian(values, steps=0.5)


def added(values):
    """The noise of rounding to 8 bits, on no grid and within the tensor's range."""
    noisy = values + _step(values) * np.random.default_rng(values.size).uniform(-0.5, 0.5, values.shape)
    return np.asarray(np.clip(noisy, values.min(), values.max()), np.float32)


class NumberFormat:
    """Rounds each float32 tensor by its own range."""

    def __init__(self, rounding, *, rounds_weights=False, fuses=False, adds_to_quantized=True):
        """Without `adds_to_quantized`, the operators that the model has quantised get no further noise."""
        self._rounding, self._rounds_weights, self._fuses = rounding, rounds_weights, fuses
        self._adds_to_quantized = adds_to_quantized

    def input(self, name, values):
        return self._rounded(values)

    def operands(self, graph, node, arguments):
        if self._rounds_weights and node.op in WEIGHTED and node.inputs[1] in graph.constants:
            return [arguments[0], self._rounded(arguments[1]), *arguments[2:]]
        return arguments

    def run(self, graph, node, arguments):
        return execute(graph, node, arguments)

    def result(self, graph, node, name, values):
        is_fused = [one.op in ACTIVATIONS_TO_FUSE for one in graph.consumers(name)] == [True]
        if self._fuses and is_fused and name not in graph.output_set:
            return values
        is_quantized = node.op.endswith("uantizeLinear") or graph.op(node).is_quantized
        return values if is_quantized and not self._adds_to_quantized else self._rounded(values)

    def _rounded(self, values):
        return self._rounding(values) if values.dtype == np.float32 and values.size else values


NAMED = {
    None: NumberFormat(exact),
    "int8": NumberFormat(eight_bit, adds_to_quantized=False),
    "float16": NumberFormat(half, adds_to_quantized=False),
    "power of two": NumberFormat(power_of_two, rounds_weights=True),
    "gaussian": NumberFormat(gaussian),
    # As an NPU does it: the weights are rounded too, and an activation is fused into the layer before it.
    "grid": NumberFormat(eight_bit, rounds_weights=True, fuses=True),
    "added": NumberFormat(added, rounds_weights=True, fuses=True),
    "half": NumberFormat(half, rounds_weights=True, fuses=True),
}


def number_format(noise):
    return noise if isinstance(noise, NumberFormat) else NumberFormat(noise) if callable(noise) else NAMED[noise]
