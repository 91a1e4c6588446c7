"""Activations, on their own and fused into another operator."""

import math
from dataclasses import replace

import numpy as np

from npufit.graph.tflite import layout
from npufit.graph.tflite.table import Call, LayoutNeed, converts, require
from npufit.graph.tflite.writing import Value, Writer, constant

FUSED = {0: "", 1: "RELU", 2: "RELU_N1_TO_1", 3: "RELU6", 4: "TANH", 5: "SIGN_BIT"}
_CLAMPS = {"RELU": (0, math.inf), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1), "RELU_0_TO_1": (0, 1)}
_PLAIN = {"LOGISTIC": "Sigmoid", "TANH": "Tanh", "HARD_SWISH": "HardSwish", "ELU": "Elu"}


def fused_activation(op: Call) -> str:
    return FUSED[op.option("fusedActivationFunction")]


def activated(op: Call, w: Writer, x: Value) -> Value:
    """`x` after the operator's fused activation. That needs no node if the result's integers reach no further."""
    if not (name := fused_activation(op)):
        return x
    require(name in _CLAMPS, f"its activation is {name}")
    if op.quant:
        (low, high), (lowest, highest), margin = _CLAMPS[name], op.quant.range, op.quant.step / 2
        if low < lowest + margin and high > highest - margin:
            return x
    return _clamped(w, w.rounded(x, op.quant), name)


def _clamped(w: Writer, x: Value, name: str) -> Value:
    if name == "RELU":
        return w.node("Relu", x)
    return w.node("Clip", x, *(constant(limit, x.dtype) for limit in _CLAMPS[name]))


@converts(*_CLAMPS, layout=LayoutNeed.ANY)
def clamp(op: Call, w: Writer) -> Value:
    return _clamped(w, op[0], op.type)


@converts(*_PLAIN, layout=LayoutNeed.ANY)
def plain(op: Call, w: Writer) -> Value:
    return w.node(_PLAIN[op.type], op[0])


@converts("LEAKY_RELU", layout=LayoutNeed.ANY)
def leaky_relu(op: Call, w: Writer) -> Value:
    return w.node("LeakyRelu", op[0], alpha=float(op.option("alpha")))


@converts("GELU", layout=LayoutNeed.ANY)
def gelu(op: Call, w: Writer) -> Value:
    return w.node("Gelu", op[0], approximate="tanh" if op.option("approximate") else "none")


@converts("SOFTMAX", "LOG_SOFTMAX", layout=LayoutNeed.ANY)
def softmax(op: Call, w: Writer) -> Value:
    x = op[0]
    # NPUs prefer the last axis, so a Transpose that is due anyway comes first.
    if not op.leads_to_channels_first or layout.same_memory(x.file_dims, x.order, layout.as_filed(x.rank)):
        x = w.filed(x)
    if (beta := op.option("beta", 1.0)) != 1 and beta > 0 and x.quant and x.integers:  # the same integers, rescaled
        x = w.dequantized(replace(x, quant=replace(x.quant, scale=np.asarray(x.quant.scale * beta, np.float32))))
    elif beta != 1:
        x = w.node("Mul", x, constant(beta, x.dtype))
    return w.node("Softmax" if op.type == "SOFTMAX" else "LogSoftmax", x, axis=x.axis(-1))
