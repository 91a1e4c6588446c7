"""For each built-in operator, a function that draws one use of it on a tensor `x` of rank 4."""

import math
from itertools import pairwise

import numpy as np

from tests.tflite.files import SAME, VALID, File

CASES = {}
FLOAT, ALL = ("float32",), ("float32", "int8", "uint8", "int16")
SIGNED, BYTES = ("float32", "int8", "int16"), ("float32", "int8", "uint8")
STEPS = {"int8": (1 / 32, -3), "uint8": (1 / 32, 125), "int16": (1 / 8192, 0)}


def case(*kinds, types=FLOAT):
    def enter(draw):
        CASES.update(dict.fromkeys(kinds, (draw, types)))
        return draw

    return enter


class Draw(File):
    """A file with one type for all its activations."""

    def __init__(self, seed, dtype):
        super().__init__()
        self.random, self.dtype = np.random.default_rng(seed), dtype
        self.shape = [self.pick(1, 1, 2), self.pick(1, 4, 5, 6), self.pick(1, 4, 7), self.pick(1, 3, 4)]

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def number(self, low, high):
        return int(self.random.integers(low, high + 1))

    def held(self, times=1.0, scale=None, zero=None):
        if self.dtype == "float32":
            return {}
        step, usual = STEPS[self.dtype]
        return {"dtype": self.dtype, "scale": scale or step * times, "zero": usual if zero is None else zero}

    def result(self, times=1.0):
        return self.tensor(**self.held(times))

    def unit(self, low=0):
        """Kernels fix the integers of a result from `low` to 1."""
        limits = None if self.dtype == "float32" else np.iinfo(self.dtype)
        if limits is None or self.dtype == "int16":
            return self.tensor(**self.held(scale=1 / 32768))
        return self.tensor(**self.held(scale=(1 - low) / 256, zero=limits.min + 128 * -low))

    def operand(self, shape, constant=None):
        """An input or a constant, in the file's type."""
        if not (self.pick(True, False) if constant is None else constant):
            return self.picture(shape)
        if self.dtype == "float32":
            return self.constant(np.float32(self.random.normal(size=shape)))
        limits = np.iinfo(self.dtype)
        return self.constant(np.asarray(self.random.integers(limits.min, limits.max, shape), self.dtype), **self.held())

    def picture(self, shape):
        """An input, which half of the time has been through an operator that takes the channels first."""
        x = self.input(shape, **self.held())
        return self.pooled(x) if len(shape) == 4 and self.pick(True, False) else x

    def pooled(self, x):
        return self.op("MAX_POOL_2D", x, options="Pool2D", strideH=1, strideW=1, filterHeight=1, filterWidth=1)

    def weights(self, shape, axis=0):
        """A weight, per tensor or per channel, and its bias."""
        values, units = self.random.normal(size=shape) / math.sqrt(math.prod(shape) / shape[axis]), shape[axis]
        if self.dtype == "float32":
            return np.float32(values), np.float32(self.random.normal(size=units))
        is_unsigned = self.dtype == "uint8"
        scale = self.random.uniform(0.01, 0.02, 1 if is_unsigned else self.pick(1, units)).astype(np.float32)
        integers = np.clip(values / 0.015, -127, 127) + 128 * is_unsigned
        stored = integers.astype("uint8" if is_unsigned else "int8")
        bias = self.random.integers(-900, 900, units).astype("int64" if self.dtype == "int16" else "int32")
        weight = self.constant(stored, scale=scale, zero=128 * is_unsigned, axis=axis)
        return weight, self.constant(bias, scale=scale * np.float32(STEPS[self.dtype][0]))

    def window(self):
        return {
            "strideH": self.number(1, 3),
            "strideW": self.number(1, 2),
            "fusedActivationFunction": self.number(0, 3),
        }

    def broadcastable(self):
        return [self.pick(1, size) for size in self.shape][self.pick(0, 0, 1, 3, 4) :]

    def axis(self):
        return self.number(-4, 3)


@case("CONV_2D", "DEPTHWISE_CONV_2D", types=ALL)
def convolution(f, kind, x):
    _, height, width, channels = f.shape
    kernel, dilation, times = [f.number(1, 3), f.number(1, 4)], f.number(1, 2), f.number(1, 2)
    fits = all((k - 1) * dilation < size for k, size in zip(kernel, (height, width)))
    settings = f.window() | {"dilationHFactor": dilation, "dilationWFactor": dilation}
    settings["padding"] = f.pick(SAME, VALID) if fits else SAME
    if kind == "CONV_2D":
        depth = channels // f.pick(1, 2) if channels == 4 and f.dtype != "uint8" else channels
        return f.op(kind, x, *f.weights([4, *kernel, depth]), out=f.result(), options="Conv2D", **settings)
    weights = f.weights([1, *kernel, channels * times], 3)
    return f.op(kind, x, *weights, out=f.result(), options="DepthwiseConv2D", depthMultiplier=times, **settings)


@case("CONV_3D")
def convolution_3d(f, kind, x):
    x = f.op("RESHAPE", x, [1, *f.shape])
    settings = f.window() | {"strideD": f.number(1, 2)}
    return f.op(kind, x, *f.weights([2, 3, 2, f.shape[3], 3], 4), options="Conv3D", **settings)


@case("TRANSPOSE_CONV", types=ALL)
def transposed_convolution(f, kind, x):
    settings, kernel = f.window() | {"padding": f.pick(SAME, VALID)}, [f.number(1, 4), f.number(1, 3)]
    sizes = [
        size * stride - f.number(0, stride - 1) + (k - 1) * settings["padding"]
        for size, stride, k in zip(f.shape[1:3], (settings["strideH"], settings["strideW"]), kernel)
    ]
    weight, bias = f.weights([3, *kernel, f.shape[3]])
    shape = [f.shape[0], *sizes, 3]
    return f.op(kind, shape, weight, x, bias, out=f.result(), options="TransposeConv", **settings)


@case("L2_POOL_2D")
@case("MAX_POOL_2D", "AVERAGE_POOL_2D", types=ALL)
def pool(f, kind, x):
    height, width = f.number(1, 4), f.number(1, 3)
    padding = f.pick(SAME, VALID) if height <= f.shape[1] and width <= f.shape[2] else SAME
    return f.op(kind, x, options="Pool2D", filterHeight=height, filterWidth=width, padding=padding, **f.window())


@case("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", types=BYTES)
def resize(f, kind, x):
    sizes = [f.pick(2 * size, 3 * size, f.number(1, 15)) for size in f.shape[1:3]]
    mode = f.pick({}, {"alignCorners": True}, {"halfPixelCenters": True})
    return f.op(kind, x, sizes, options=kind.title().replace("_", ""), **mode)


@case("LOCAL_RESPONSE_NORMALIZATION")
def local_response(f, kind, x):
    return f.op(kind, x, options="LocalResponseNormalization", radius=f.number(0, 2), bias=1.5, alpha=0.3, beta=0.6)


@case("SPACE_TO_DEPTH", "DEPTH_TO_SPACE", types=BYTES)
def blocks(f, kind, x):
    x = f.op("TILE", x, [1, 2, 2, 1] if kind == "SPACE_TO_DEPTH" else [1, 1, 1, 4])
    return f.op(kind, x, options=kind.title().replace("_", ""), blockSize=2)


@case("SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND", types=BYTES)
def batches(f, kind, x):
    block = [f.number(1, 3), f.number(2, 3)]
    pads = [[1, (-size - 1) % one] for size, one in zip(f.shape[1:3], block)]
    x = f.op("SPACE_TO_BATCH_ND", x, block, pads)
    return x if kind == "SPACE_TO_BATCH_ND" else f.op(kind, x, block, f.pick(pads, [[0, 0], [0, 1]]))


@case("FULLY_CONNECTED", types=ALL)
def fully_connected(f, kind, x):
    keep, depth = f.pick(True, False), f.shape[3]
    if not keep and f.pick(True, True, False):
        depth = math.prod(f.shape[1:])
        x = f.op("RESHAPE", x, [-1, depth]) if f.pick(True, False) else x
    weight, bias = f.weights([5, depth])
    settings = {"keepNumDims": keep, "fusedActivationFunction": f.number(0, 3)}
    return f.op(kind, x, weight, f.pick(bias, None), out=f.result(), options="FullyConnected", **settings)


@case("BATCH_MATMUL", types=SIGNED)
def batch_matmul(f, kind, x):
    adjoint = {"adjX": f.pick(True, False), "adjY": f.pick(True, False)}
    shape = [f.shape[3 - adjoint["adjX"]], 5][:: -1 if adjoint["adjY"] else 1]
    y = f.operand(f.shape[f.number(0, 2) : 2] + shape)
    return f.op(kind, x, y, out=f.result(8), options="BatchMatMul", **adjoint)


@case("ADD", "SUB", "MUL", types=ALL)
@case("DIV")
def arithmetic(f, kind, x):
    operands = [x, f.operand(f.broadcastable())][:: f.pick(1, -1)]
    settings = {"potScaleInt16": False} if kind in ("ADD", "SUB") else {}
    settings["fusedActivationFunction"] = f.number(0, 3)
    return f.op(kind, *operands, out=f.result(1.7), options=kind.title(), **settings)


@case("MAXIMUM", "MINIMUM", types=ALL)
@case("SQUARED_DIFFERENCE", "PRELU", types=("float32", "int8"))
@case("FLOOR_DIV", "FLOOR_MOD")
def binary(f, kind, x):
    return f.op(kind, x, f.operand(f.broadcastable()))


@case("POW")
def power(f, kind, x):
    return f.op(kind, f.op("ABS", x), f.operand(f.broadcastable()))


@case("ADD_N")
def add_n(f, kind, x):
    return f.op(kind, x, f.operand(f.shape), f.operand(f.shape))


@case("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL", types=BYTES)
def comparison(f, kind, x):
    return f.op(kind, x, f.operand(f.broadcastable()), out=f.tensor(dtype="bool"))


@case("LOGICAL_AND", "LOGICAL_OR", "LOGICAL_NOT", "REDUCE_ANY", "REDUCE_ALL")
def logic(f, kind, x):
    if kind.startswith("REDUCE"):
        return reduction(f, kind, comparison(f, "LESS", x))
    return f.op(kind, *(comparison(f, "LESS", x) for _ in range(1 + (kind != "LOGICAL_NOT"))))


@case("SELECT", "SELECT_V2", types=("float32", "int8"))
def select(f, kind, x):
    shape = f.broadcastable() if kind == "SELECT_V2" else f.shape
    is_by_row = kind == "SELECT" and f.pick(True, False)
    condition = f.input(f.shape[:1], "bool") if is_by_row else comparison(f, "LESS", x)
    out = f.tensor(f.shape, **f.held())  # with single values LiteRT keeps the stored shape
    return f.op(kind, condition, x, f.operand(shape), out=out)


@case("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1", "HARD_SWISH", types=BYTES)
@case("ABS", "ELU", "EXP", types=("float32", "int8"))
@case("CEIL", "COS", "FLOOR", "NEG", "ROUND", "SIGN", "SIN", "SQUARE", "ZEROS_LIKE")
def unary(f, kind, x):
    return f.op(kind, x)


@case("SQRT", "RSQRT", "LOG")
def on_positive(f, kind, x):
    return f.op(kind, f.op("EXP", x))


@case("LOGISTIC", "TANH", types=ALL)
def saturating(f, kind, x):
    return f.op(kind, x, out=f.unit(-(kind == "TANH")))


@case("LEAKY_RELU", types=ALL)
def leaky_relu(f, kind, x):
    return f.op(kind, x, options="LeakyRelu", alpha=f.pick(0.1, 0.3))


@case("GELU", types=BYTES)
def gelu(f, kind, x):
    return f.op("MEAN", f.op(kind, x, options="Gelu", approximate=f.pick(True, False)), [3], options="Reducer")


@case("SOFTMAX", types=ALL)
def softmax(f, kind, x):
    return f.op(kind, x, out=f.unit(), options="Softmax", beta=f.pick(1.0, 0.5))


@case("LOG_SOFTMAX")
@case("L2_NORMALIZATION", types=BYTES)
def normalization(f, kind, x):
    return f.op(kind, x, out=f.unit(-1), options=None if kind == "LOG_SOFTMAX" else "L2Norm")


@case("QUANTIZE", "DEQUANTIZE", types=ALL)
def requantize(f, kind, x):
    x = f.op("QUANTIZE", x, out=f.tensor(dtype="int8", scale=0.043, zero=5))
    return x if kind == "QUANTIZE" else f.op(kind, x, out=f.tensor())


@case("FAKE_QUANT")
def fake_quant(f, kind, x):
    return f.op(kind, x, options="FakeQuant", min=f.pick(0.0, -1.3), max=2.1, numBits=8)


@case("CAST", types=BYTES)
def cast(f, kind, x):
    return f.op(kind, x, out=f.tensor(dtype=f.pick("int32", "float32", "bool")))


@case("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", types=SIGNED)
@case("REDUCE_PROD")
def reduction(f, kind, x):
    axes = f.pick([1, 2], [f.axis()], [f.axis(), f.axis()])
    return f.op(kind, x, axes, options="Reducer", keepDims=f.pick(True, False))


@case("ARG_MAX", "ARG_MIN", types=BYTES)
def arg_extreme(f, kind, x):
    dtype, code = f.pick(("int32", 2), ("int64", 4))
    return f.op(kind, x, [f.axis()], out=f.tensor(dtype=dtype), options=kind.title().replace("_", ""), outputType=code)


@case("TOPK_V2", types=BYTES)
def top_k(f, kind, x):
    return f.op(kind, x, np.int32(f.number(1, f.shape[3])), out=[f.result(), f.tensor(dtype="int32")])


@case("CUMSUM")
def cumulative_sum(f, kind, x):
    settings = {"exclusive": f.pick(True, False), "reverse": f.pick(True, False)}
    return f.op(kind, x, np.int32(f.axis()), options="Cumsum", **settings)


@case("RESHAPE", "TRANSPOSE", types=BYTES)
def rearranged(f, kind, x):
    """A chain of both, which ends at rank 4."""
    shape = f.shape
    for rank in (f.number(2, 5), f.number(2, 5), 4):
        if kind == "TRANSPOSE" and f.pick(True, True, False):
            perm = f.random.permutation(len(shape)).tolist()
            x, shape = f.op(kind, x, perm), [shape[axis] for axis in perm]
        factors = [factor for size in shape for factor in {4: (2, 2), 6: (2, 3)}.get(size, (size,))]
        cuts = [0, *sorted(f.number(0, len(factors)) for _ in range(rank - 1)), len(factors)]
        shape = [math.prod(factors[start:stop]) for start, stop in pairwise(cuts)]
        x = f.op("RESHAPE", x, shape) if f.pick(True, False) else f.op("RESHAPE", x, options="Reshape", newShape=shape)
    return x


@case("EXPAND_DIMS", "SQUEEZE", types=BYTES)
def ones(f, kind, x):
    x = f.op("EXPAND_DIMS", x, np.int32(axis := f.number(-5, 4)))
    return x if kind == "EXPAND_DIMS" else f.op(kind, x, options="Squeeze", squeezeDims=f.pick([], [axis]))


@case("CONCATENATION", "PACK", types=ALL)
def joined(f, kind, x):
    parts = [x, *(f.operand(f.shape) for _ in range(f.number(0, 2)))]
    if kind == "PACK":
        return f.op(kind, *parts, options="Pack", valuesCount=len(parts), axis=f.number(-5, 4))
    return f.op(kind, *parts, options="Concatenation", axis=f.axis())


@case("SPLIT", "SPLIT_V", "UNPACK", types=BYTES)
def parted(f, kind, x):
    size = f.shape[axis := f.axis()]
    if kind == "SPLIT_V" and size > 1:
        sizes = f.pick([1, size - 1], [-1, 1])
        return f.op(kind, x, sizes, np.int32(axis), out=[f.result(), f.result()], options="SplitV", numSplits=2)
    out = [f.result() for _ in range(size)]
    if kind == "UNPACK":
        return f.op(kind, x, out=out, options="Unpack", num=size, axis=axis)
    return f.op("SPLIT", np.int32(axis), x, out=out, options="Split", numSplits=size)


@case("PAD", "PADV2", "MIRROR_PAD", types=BYTES)
def pad(f, kind, x):
    if kind == "MIRROR_PAD":
        mode = f.pick(0, 1)
        pairs = [[f.number(0, min(size - 1 + mode, 2)) for _ in "ab"] for size in f.shape]
        return f.op(kind, x, pairs, options="MirrorPad", mode=mode)
    value = [f.operand([], constant=True)] if kind == "PADV2" else []
    return f.op(kind, x, f.random.integers(0, 3, (4, 2), np.int32), *value)


@case("TILE", "BROADCAST_TO", "BROADCAST_ARGS", types=BYTES)
def repeated(f, kind, x):
    if kind == "TILE":
        return f.op(kind, x, [f.number(1, 2) for _ in range(4)])
    shape = f.pick([], [2]) + [3 if size == 1 else size for size in f.shape]
    if kind == "BROADCAST_ARGS":
        shape = f.op(kind, f.op("SHAPE", x, out=f.tensor(dtype="int32"), options="Shape", outType=2), shape)
    return f.op("BROADCAST_TO", x, shape)


@case("SLICE", types=BYTES)
def plain_slice(f, kind, x):
    starts = [f.number(0, size - 1) for size in f.shape]
    return f.op(kind, x, starts, [f.pick(-1, f.number(1, size - start)) for size, start in zip(f.shape, starts)])


@case("STRIDED_SLICE", types=BYTES)
def strided_slice(f, kind, x):
    specs, masks = [], dict.fromkeys(("begin", "end", "ellipsis", "newAxis", "shrinkAxis"), 0)
    roles = [f.pick("range", "range", "shrinkAxis") for _ in f.shape]
    sizes = list(f.shape)
    if f.pick(True, False, False):
        start = f.number(0, 2)
        roles[start : start + 2], sizes[start : start + 2] = ["ellipsis"], [1]
    if f.pick(True, False, False):
        roles.insert(place := f.number(0, len(roles)), "newAxis")
        sizes.insert(place, 1)
    for at, (role, size) in enumerate(zip(roles, sizes)):
        first, step = f.number(-size, size - 1), f.pick(1, 1, 2, -1) if role == "range" else 1
        specs.append((first, f.pick(size + 3, first % size + 1) if step > 0 else -size - 1, step))
        for mask in [one for one in ("begin", "end") if f.pick(True, False)] if role == "range" else [role]:
            masks[mask] |= 1 << at
    settings = {f"{name}Mask": mask for name, mask in masks.items()}
    return f.op(kind, x, *map(list, zip(*specs)), options="StridedSlice", **settings)


@case("REVERSE_V2", types=BYTES)
def reverse(f, kind, x):
    return f.op(kind, x, [f.number(0, 3)])


@case("GATHER", types=BYTES)
def gather(f, kind, x):
    if f.pick(True, False, False):
        indices = f.random.integers(0, f.shape[1], (f.shape[0], 3), np.int32)
        return f.op(kind, x, indices, options="Gather", axis=1, batchDims=1)
    axis = f.axis()
    indices = np.asarray(f.random.integers(0, f.shape[axis], f.pick((), (3,), (2, 2)), f.pick(np.int32, np.int64)))
    return f.op(kind, x, indices, options="Gather", axis=axis)


@case("GATHER_ND", "SCATTER_ND")
def by_coordinates(f, kind, x):
    indices = f.random.integers(0, f.shape[: f.number(1, 3)], None, np.int32)[np.newaxis].repeat(2, 0)
    picked = f.op("GATHER_ND", x, indices)
    return picked if kind == "GATHER_ND" else f.op(kind, indices, picked, f.shape)


@case("EMBEDDING_LOOKUP")
def embedding_lookup(f, kind, x):
    table = f.constant(f.random.integers(-127, 128, (7, 4), np.int8), scale=f.random.uniform(0.1, 1, f.pick(1, 7)))
    return f.op(kind, f.input([3], "int32"), f.pick(table, f.operand([7, 4], constant=True)), out=f.tensor())


@case("DYNAMIC_UPDATE_SLICE", types=("float32", "int8"))
def update_slice(f, kind, x):
    starts = f.pick(f.input([4], "int32"), [f.number(-1, 5) for _ in f.shape])
    return f.op(kind, x, f.operand([f.pick(size, f.number(1, size)) for size in f.shape]), starts)


@case("ONE_HOT")
def one_hot(f, kind, x):
    indices = f.op("CAST", x, out=f.tensor(dtype="int32"))
    values = np.float32(2), np.float32(-1)
    return f.op(kind, indices, np.int32(3), *values, out=f.tensor(), options="OneHot", axis=f.number(-1, 4))


@case("SHAPE", "RANK", "FILL", "RANGE")
def from_sizes(f, kind, x):
    if kind in ("SHAPE", "FILL"):
        shape = f.op("SHAPE", x, out=f.tensor(dtype="int32"), options="Shape", outType=2)
        return f.op("SUB", x, f.op("FILL", shape, f.operand([]), out=f.tensor()), options="Sub")
    counted = f.op("RANGE", np.int32(-3), f.op("RANK", x, out=f.tensor(dtype="int32")), np.int32(2))
    return f.op("MUL", f.op("EXPAND_DIMS", x, np.int32(4)), f.op("CAST", counted, out=f.tensor()), options="Mul")


@case("UNIDIRECTIONAL_SEQUENCE_LSTM", "UNIDIRECTIONAL_SEQUENCE_RNN")
def recurrent(f, kind, x):
    is_time_major, depth = f.pick(True, False), f.shape[3]
    x = f.op("RESHAPE", x, shape := [f.shape[0] * f.shape[1], f.shape[2], depth])
    states = [f.tensor([shape[is_time_major], 3], isVariable=True) for _ in "hc"]
    settings = {"timeMajor": is_time_major, "fusedActivationFunction": f.pick(4, 4, 1)}
    (weights, biases), (again, _) = (zip(*(f.weights([3, size]) for _ in range(4))) for size in (depth, 3))
    if kind.endswith("RNN"):
        return f.op(kind, x, weights[0], again[0], biases[0], states[0], options="SequenceRNN", **settings)
    operands = [x, *weights, *again, None, None, None, *biases, None, None, *states]
    return f.op(kind, *operands, options="UnidirectionalSequenceLSTM", cellClip=f.pick(0.0, 10.0), **settings)


@case("RFFT2D", "REAL", "IMAG", "COMPLEX_ABS")
def spectrum(f, kind, x):
    lengths = [f.pick(1, 4), f.pick(2, 8)]
    bins = f.op("RFFT2D", x, lengths, out=f.tensor(dtype="complex64"))
    bins = f.op("RESHAPE", bins, [-1, lengths[1] // 2 + 1])
    return f.op("COMPLEX_ABS" if kind == "RFFT2D" else kind, bins, out=f.tensor())
