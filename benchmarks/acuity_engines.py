"""Measures which engine Acuity's driver gives each operator on the STM32MP25's core, and whether it computes right.

    python benchmarks/acuity_engines.py ACUITY_PYTHON [FORM ...]

Many operators share one model, since each call costs seconds and 4 GB. A model that fails is halved.
"""

import logging
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

from npufit.graph import load, to_proto
from npufit.numerics.reference import run
from npufit.numerics.samples import random_inputs
from npufit.vendors.stedgeai.acuity.adapter import Acuity

INPUTS = "float[1,8,8,8] x, float[1,8,8,8] z, float[1,8,1,1] gate, float[1,16] row, float[1,8,8] seq, float[1,8,8] key"
INPUTS += ", float[1,8,8,8] positive"
RANDOM_WEIGHTS = {
    **{"w1": (8, 8, 1, 1), "w3": (8, 8, 3, 3), "w7": (8, 8, 7, 7), "dw": (8, 1, 3, 3), "gw": (8, 4, 3, 3)},
    **{"w2": (8, 8, 2, 2), "w1d": (8, 8, 3), "dense": (16, 8), "square": (8, 8), "c": (8,), "chw": (8, 1, 1)},
}
EXACT_WEIGHTS = {
    **{"zero": np.float32(0), "two": np.float32(2), "six": np.float32(6), "var": np.ones(8, np.float32)},
    **{"up": np.float32([1, 1, 2, 2]), "flat": [1, 512], "at1": [1], "at2": [2], "at5": [5], "at3": [3]},
    **{"pads": [0, 0, 1, 1, 0, 0, 1, 1], "picks": [0, 3, 5], "repeats": [1, 1, 2, 1], "full": [1, 8, 8, 8]},
}
UNARY = "Sigmoid Relu LeakyRelu Tanh HardSigmoid HardSwish Elu Selu Softplus Softsign Abs Neg Exp Erf Sin Cos Floor"
UNARY += " Ceil Round Sign Softmax LogSoftmax GlobalAveragePool GlobalMaxPool Flatten Transpose"
SAME = "kernel_shape=[3,3], pads=[1,1,1,1]"
# Each reads the inputs above and gives Y; T is a step on the way. The operator that gives Y is the one measured.
CASES = {
    **{op: f"Y = {op}(x)" for op in UNARY.split()},
    **{op: f"Y = {op}(positive)" for op in ("Sqrt", "Log", "Reciprocal")},
    **{op: f"Y = {op}(x, z)" for op in ("Add", "Sub", "Mul", "Max", "Min")},
    **{f"{op} by a constant": f"Y = {op}(x, two)" for op in ("Add", "Sub", "Mul", "Div", "Pow")},
    **{f"{op} per channel": f"Y = {op}(x, chw)" for op in ("Add", "Mul", "PRelu")},
    **{f"{op} broadcast": f"Y = {op}(x, gate)" for op in ("Add", "Mul")},
    **{f"{op} H,W": f"Y = {op}<axes=[2,3]>(x)" for op in ("ReduceMean", "ReduceMax")},
    **{f"{op} W": f"Y = {op}<axes=[3]>(x)" for op in ("ReduceMean", "ReduceMax", "ReduceMin")},
    **{f"{op} 2x2": f"Y = {op}<kernel_shape=[2,2], strides=[2,2]>(x)" for op in ("MaxPool", "AveragePool")},
    **{f"{op} 3x3": f"Y = {op}<{SAME}>(x)" for op in ("MaxPool", "AveragePool")},
    **{f"Resize {mode}": f'Y = Resize<mode="{mode}">(x, , up)' for mode in ("nearest", "linear")},
    **{op: f"Y = {op}<blocksize=2>(x)" for op in ("DepthToSpace", "SpaceToDepth")},
    "Div": "Y = Div(x, positive)",
    "Clip 0..6": "Y = Clip(x, zero, six)",
    "Clip 0..2": "Y = Clip(x, zero, two)",
    "ReduceSum": "Y = ReduceSum(x, at3)",
    "BatchNormalization": "Y = BatchNormalization(x, c, c, c, var)",
    "InstanceNormalization": "Y = InstanceNormalization(x, c, c)",
    "LayerNormalization": "Y = LayerNormalization(seq, c, c)",
    "LpNormalization": "Y = LpNormalization<axis=1, p=2>(x)",
    "LRN": "Y = LRN<size=3>(x)",
    "Concat C": "Y = Concat<axis=1>(x, z)",
    "Concat W": "Y = Concat<axis=3>(x, z)",
    "Split": "Y, T = Split<axis=3>(x)",
    "Slice": "Y = Slice(x, at1, at5, at2)",
    "Slice step 2": "Y = Slice(x, at1, at5, at2, at2)",
    "Reshape": "Y = Reshape(x, flat)",
    "Pad": "Y = Pad(x, pads)",
    "Pad reflect": 'Y = Pad<mode="reflect">(x, pads)',
    "Gather": "Y = Gather<axis=1>(x, picks)",
    "Tile": "Y = Tile(x, repeats)",
    "Expand": "Y = Expand(gate, full)",
    "ArgMax": "Y = ArgMax<axis=1>(x)",
    "Gemm": "Y = Gemm(row, dense, c)",
    "MatMul by a constant, rank 2": "Y = MatMul(row, dense)",
    "MatMul by a constant, rank 3": "Y = MatMul(seq, square)",
    "MatMul": "Y = MatMul(seq, key)",
    "Conv 1x1": "Y = Conv<kernel_shape=[1,1]>(x, w1, c)",
    "Conv 3x3": f"Y = Conv<{SAME}>(x, w3, c)",
    "Conv 7x7": "Y = Conv<kernel_shape=[7,7]>(x, w7)",
    "Conv stride 2": f"Y = Conv<{SAME}, strides=[2,2]>(x, w3)",
    "Conv dilated": "Y = Conv<kernel_shape=[3,3], dilations=[2,2]>(x, w3)",
    "Conv depthwise": f"Y = Conv<{SAME}, group=8>(x, dw)",
    "Conv grouped": f"Y = Conv<{SAME}, group=2>(x, gw)",
    "Conv 1-D": "Y = Conv<kernel_shape=[3]>(seq, w1d)",
    "ConvTranspose": "Y = ConvTranspose<kernel_shape=[2,2], strides=[2,2]>(x, w2)",
    "Conv, Relu": "T = Conv<kernel_shape=[1,1]>(z, w1) Y = Relu(T)",
    "Conv, Add": "T = Conv<kernel_shape=[1,1]>(z, w1) Y = Add(T, x)",
    "Conv, Mul by a constant": "T = Conv<kernel_shape=[1,1]>(z, w1) Y = Mul(T, two)",
    "Conv, BatchNormalization": "T = Conv<kernel_shape=[1,1]>(z, w1) Y = BatchNormalization(T, c, c, c, var)",
}
# Activation type, and whether weights are per channel.
FORMS = {
    "float16": None,
    "uint8": (QuantType.QUInt8, False),
    "int8": (QuantType.QInt8, False),
    "per-channel": (QuantType.QInt8, True),
}
CASES_A_MODEL = 24
# Acuity builds none of these as ONNX Runtime quantises them, and each failure costs several calls.
FLOAT_ONLY = ("BatchNormalization", "InstanceNormalization", "LayerNormalization", "Conv, BatchNormalization")


def pack(labels):
    names = {label: f"y{index}" for index, label in enumerate(labels)}
    body = " ".join(
        CASES[label].replace("Y", name).replace("T ", f"t{name} ").replace("(T", f"(t{name}").replace("T)", f"t{name})")
        for label, name in names.items()
    )
    header = '<ir_version: 8, opset_import: ["" : 17]>'
    model = onnx.parser.parse_model(f"{header} pack ({INPUTS}) => ({', '.join(names.values())}) {{ {body} }}")
    generator = np.random.default_rng(0)
    weights = EXACT_WEIGHTS | {
        name: generator.standard_normal(size, np.float32) for name, size in RANDOM_WEIGHTS.items()
    }
    # Each node gets weights of its own, so that quantising one leaves the others alone.
    for node in model.graph.node:
        node.name = f"op_{node.output[0]}"
        for index, name in enumerate(node.input):
            if name in weights:
                node.input[index] = f"{node.name}_{index}"
                model.graph.initializer.append(numpy_helper.from_array(np.asarray(weights[name]), node.input[index]))
    graph = load(model)
    used = {name: known for name, known in graph.inputs.items() if graph.is_used(name)}
    return graph.copy(inputs=used, source=None), names


class OneSample(CalibrationDataReader):
    def __init__(self, feeds):
        self.samples = iter([feeds])

    def get_next(self):
        return next(self.samples, None)


def quantized(graph, feeds, dtype, per_channel):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        settings = {"activation_type": dtype, "weight_type": dtype, "per_channel": per_channel}
        every_op = sorted({node.op for node in graph.nodes})
        extra = {"ForceQuantizeNoInputCheck": True, "QDQKeepRemovableActivations": True}
        quantize_static(
            to_proto(graph), path, OneSample(feeds), op_types_to_quantize=every_op, extra_options=extra, **settings
        )
        return load(onnx.load(path))


def measure(acuity, form, labels):
    graph, names = pack(labels)
    feeds = random_inputs(graph)
    if "positive" in feeds:
        feeds["positive"] = np.abs(feeds["positive"]) + 0.5
    if FORMS[form]:
        graph = quantized(graph, feeds, *FORMS[form])
    outcome = acuity(graph, feeds)
    if outcome.status != "ok" and len(labels) > 1:
        measure(acuity, form, labels[: len(labels) // 2])
        measure(acuity, form, labels[len(labels) // 2 :])
    elif outcome.status != "ok":
        print(form, labels[0], outcome.status, outcome.message, sep="\t", flush=True)
    else:
        expected = run(graph, feeds)
        for label, name in names.items():
            error = np.abs(outcome.outputs[name].ravel() - expected[name].ravel()).max() / np.abs(expected[name]).max()
            remark = "left in float" if FORMS[form] and not graph.op(graph.node(f"op_{name}")).is_quantized else ""
            print(form, label, outcome.placement.get(f"op_{name}"), f"{error:.1%}", remark, sep="\t", flush=True)


def main(python, *forms):
    logging.disable(logging.WARNING)
    acuity = Acuity(300, python)
    print("form", "operator", "placement", "largest error", sep="\t")
    for form in forms or ("uint8", "float16", "per-channel"):
        has_weights = [label for label in CASES if label.startswith(("Conv", "Gemm", "MatMul by a constant, rank 2"))]
        labels = has_weights if form == "per-channel" else list(CASES)
        labels = [label for label in labels if not (FORMS[form] and label in FLOAT_ONLY)]
        for start in range(0, len(labels), CASES_A_MODEL):
            measure(acuity, form, labels[start : start + CASES_A_MODEL])


if __name__ == "__main__":
    main(*sys.argv[1:])
