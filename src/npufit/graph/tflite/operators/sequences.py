"""Recurrent layers over a whole sequence, and the Fourier transform of audio front ends."""

from collections.abc import Sequence

import numpy as np

from npufit.graph.quantization import QuantParams
from npufit.graph.tflite.operators.activations import fused_activation
from npufit.graph.tflite.operators.reductions import reduced
from npufit.graph.tflite.table import Call, converts, require
from npufit.graph.tflite.writing import FLOAT, Value, Writer, constant

_ACTIVATIONS = {"TANH": "Tanh", "RELU": "Relu"}
# TFLite lists the gates as input, forget, cell, output. ONNX has input, output, forget, cell.
_GATES = (0, 3, 1, 2)
_FIRST_WEIGHT, _FIRST_RECURRENT, _FIRST_BIAS, _STATES = 1, 5, 12, (18, 19)
_EXTRAS = (9, 10, 11, 16, 17, 20, 21, 22, 23)  # peepholes, a projection and layer normalisation
_AXIS_AS_INPUT_SINCE = 20


def _stacked(op: Call, w: Writer, slots: Sequence[int]) -> Value:
    """Constants joined along their first axis, for the one direction. Integer weights stay integers."""
    parts = [op[slot] for slot in slots]
    held = [(x.array, x.quant) for x in parts if x.array is not None and x.quant and x.quant.axis in (None, 0)]
    if len(held) == len(parts):
        rows = [np.broadcast_arrays(quant.scale, quant.zero_point, np.empty(len(array))) for array, quant in held]
        quant = QuantParams(np.concatenate([row[0] for row in rows]), np.concatenate([row[1] for row in rows]), 1)
        return constant(np.concatenate([array for array, _ in held])[np.newaxis], quant.dtype, quant=quant)
    values = []
    for x, stored in zip(parts, (op.stored.inputs[slot] for slot in slots)):
        array = w.array(x)
        values.append(stored.quant.dequantize(array) if stored and stored.quant and array.dtype.kind != "f" else array)
    return constant(np.concatenate(values)[np.newaxis], FLOAT)


def _recurrent(op: Call, w: Writer, kind: str, parts: Sequence[Value], activations: list[str]) -> Value:
    weight, recurrent, bias = parts
    assert bias.array is not None
    both = constant(np.concatenate([bias.array, np.zeros_like(bias.array)], axis=1), FLOAT)
    order = (0, 1, 2) if op.option("timeMajor") else (1, 0, 2)
    x, units = w.laid_out(op[0], order), recurrent.shape[-1]
    steps, batch, _ = (x.shape[axis] for axis in order)
    settings = {} if activations[-1] == "Tanh" else {"activations": activations}
    result = w.node(kind, x, weight, recurrent, both, order=(), hidden_size=units, **settings)
    return w.relabelled(w.rounded(result, op.quant), (steps, batch, units), order)


def _activation(op: Call, states: Sequence[int]) -> str:
    stored = [op.stored.inputs[slot] for slot in states]
    require(all(one and one.is_variable for one in stored), "its state comes from another operator")
    require(fused_activation(op) in _ACTIVATIONS, "ONNX lacks its activation")
    return _ACTIVATIONS[fused_activation(op)]


@converts("UNIDIRECTIONAL_SEQUENCE_LSTM")
def lstm(op: Call, w: Writer) -> Value:
    is_plain = op.optional(_FIRST_WEIGHT) and not op.option("diagonalRecurrentTensors")
    require(is_plain and not any(map(op.optional, _EXTRAS)), "it has coupled gates, peepholes, a projection or norms")
    activation, firsts = _activation(op, _STATES), (_FIRST_WEIGHT, _FIRST_RECURRENT, _FIRST_BIAS)
    parts = [_stacked(op, w, [first + gate for gate in _GATES]) for first in firsts]
    # TFLite also clips the cell, usually at 10, which ONNX cannot. The loader says so.
    return _recurrent(op, w, "LSTM", parts, ["Sigmoid", activation, activation])


@converts("UNIDIRECTIONAL_SEQUENCE_RNN")
def rnn(op: Call, w: Writer) -> Value:
    return _recurrent(op, w, "RNN", [_stacked(op, w, [slot]) for slot in (1, 2, 3)], [_activation(op, [4])])


@converts("RFFT2D", takes_complex=True)
def real_fourier_transform(op: Call, w: Writer) -> Value:
    x, (height, width) = w.filed(op[0]), w.ints(op[1])
    *outer, rows, columns = x.shape
    bins = (*outer, height, width // 2 + 1, 2)

    def along_axis_1(signal: Value, length: int, **settings: int) -> Value:
        if w.graph.opset >= _AXIS_AS_INPUT_SINCE:
            return w.node("DFT", signal, constant(length), constant(1), order=(), **settings)
        return w.node("DFT", signal, constant(length), order=(), axis=1, **settings)

    count = int(np.prod(outer))
    spectrum = along_axis_1(w.relabelled(x, (count * rows, columns, 1)), width, onesided=1)
    if (rows, height) != (1, 1):
        spectrum = along_axis_1(w.relabelled(spectrum, (count, rows, *bins[-2:])), height)
    return w.relabelled(spectrum, bins)


@converts("REAL", "IMAG", "COMPLEX_ABS", takes_complex=True)
def complex_part(op: Call, w: Writer) -> Value:
    x = w.filed(op[0])
    if op.type == "COMPLEX_ABS":
        return reduced(w, "ReduceL2", x, {x.rank - 1}, keep=False)
    return w.node("Gather", x, constant(int(op.type == "IMAG")), order=(), axis=x.rank - 1)
