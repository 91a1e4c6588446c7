"""Each case states what the HTP rules predict. With the package installed, the real compiler must then do just that."""

import importlib.util
from contextlib import closing

import numpy as np
import onnx
import pytest

from npufit.graph import load, to_proto
from npufit.numerics.reference import run
from npufit.numerics.samples import random_inputs
from npufit.prediction.check import check
from npufit.probing.suite import _quantized
from npufit.quantization.scheme import QuantScheme
from npufit.rules import catalog
from npufit.rules.schema import Profile
from npufit.rules.target import resolve
from npufit.toolchain.selection import open_toolchain
from tests.probe.reproducers import REPRODUCERS
from tests.support import SHARED, model, needs_shared, shared_models
from tests.targets.cases import findings, floats, ints, one, quantized

TARGET = resolve("sm8650", catalog.entry("qnn").vendor.installed_sdk())
OLD, NEW = resolve("sm8650", "2.7"), resolve("sm8650", "2.9")
IMAGE, VIDEO = "1,4,6,8", "1,3,2,4,5"
WRONG_FROM = 0.05  # of the largest output; float16 noise stays below a hundredth
needs_qnn = pytest.mark.skipif(not importlib.util.find_spec("onnxruntime_qnn"), reason="needs npufit[qnn]")


def codes(proto, dtype=np.uint8, **options):
    return quantized(proto, 128 if np.dtype(dtype).kind == "u" else -20, dtype, **options)


def resize(attributes, ratios=(1, 1, 2, 2), shape=IMAGE):
    written = attributes.replace("coordinates", "coordinate_transformation_mode")
    return one(shape, f"y = Resize{written}(x, , ratios)", 19, ratios=floats(*ratios))


def pool(op, attributes):
    return one(IMAGE, f"y = {op}<{attributes}>(x)", 19)


def conv(attributes, weights=(4, 4, 3, 3), shape="1,4,12,12", op="Conv"):
    return one(shape, f"y = {op}<{attributes}>(x, w)", w=weights)


def pad(mode, *pads, shape=IMAGE):
    return one(shape, f'y = Pad<mode="{mode}">(x, pads)', 19, pads=ints(*pads))


def lstm(attributes="", more="", **weights):
    return one("3,1,4", f"y = LSTM<hidden_size=5{attributes}>(x, w, r{more})", w=(1, 20, 4), r=(1, 20, 5), **weights)


def gelu(factors, divisor=2**0.5):
    body = f"d = Div(x, divisor)  e = Erf(d)  sum = Add(e, unit)  {factors}"
    return one(IMAGE, body, divisor=divisor, unit=1.0, half=0.5)


def shuffle(batch, order="0,1,4,2,5,3"):
    body = f"a = Reshape(x, split)  b = Transpose<perm=[{order}]>(a)  y = Reshape(b, merged)"
    return one(f"{batch},8,3,5", body, split=ints(batch, 2, 2, 2, 3, 5), merged=ints(batch, 2, 6, 10))


def as_written(proto, bits=16, target=TARGET):
    """In the form that `quantize` gives it."""
    graph = load(proto)
    feeds = random_inputs(graph)
    values = feeds | run(graph, feeds, list(graph.producers))
    return to_proto(_quantized(graph, values, QuantScheme.of(target.scheme, bits))[0])


def in_blocks(largest_factor=None):
    """int4 weights with a scale for each block of 32: a real one, or an integer one in a 16-bit layer."""
    int4 = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.INT4)
    weights = {"c": np.random.default_rng(0).integers(-7, 8, (64, 32)).astype(int4), "z": np.zeros((2, 32), int4)}
    blocks = "w = DequantizeLinear<axis=0, block_size=32>(c, s, z)"
    if largest_factor is None:
        return one("1,8,64", f"{blocks}  y = MatMul(x, w)", 21, s=np.full((2, 32), 0.01, np.float32), **weights)
    body = f"""s = DequantizeLinear<axis=1>(f, u, o)  {blocks}  q = QuantizeLinear(x, t, h)
               d = DequantizeLinear(q, t, h)  m = MatMul(d, w)  r = QuantizeLinear(m, t, h)
               y = DequantizeLinear(r, t, h)"""
    weights |= {"f": np.array([[3] * 32, [largest_factor] * 32], np.uint8), "o": np.zeros(32, np.uint8)}
    return one("1,8,64", body, 21, u=np.full(32, 0.001, np.float32), t=0.001, h=np.uint16(32768), **weights)


def rms_norm(last):
    body = "p = Pow(x, two)  m = ReduceMean<axes=[-1]>(p)  e = Add(m, tiny)  s = Sqrt(e)  r = Reciprocal(s)"
    return one("1,6,32", f"{body}  n = Mul(x, r)  y = Mul({last})", two=2.0, tiny=1e-6, gain=(32,))


def swish(shape, first="c = Conv(x, w)", last="y = Mul(c, s)", **weights):
    channels = int(shape.split(",")[1])
    return as_written(one(shape, f"{first}  s = Sigmoid(c)  {last}", 21, w=(channels, channels, 1, 1), **weights))


def outer_product(shape, left, right, op="Mul"):
    body = f"t = Tanh(x)  n = Neg(x)  a = Reshape(t, left)  b = Reshape(n, right)  y = {op}(a, b)"
    return as_written(one(shape, body, 21, left=ints(*left), right=ints(*right)))


def rescaled_conv(step, between="r = QuantizeLinear(d, s, z)", per_channel=True):
    """A Conv with a large bias, whose input goes from a scale of 1e-4 to `step`."""
    body = f"""q = QuantizeLinear(x, first, z)  e = DequantizeLinear(q, first, z)  w = DequantizeLinear<axis=0>(wq, ws)
        c = Conv(e, w)  cq = QuantizeLinear(c, first, z)  d = DequantizeLinear(cq, first, z)  {between}
        a = DequantizeLinear(r, s, z)  v = DequantizeLinear<axis=0>(wq, ws)  b = DequantizeLinear<axis=0>(bq, bs)
        o = Conv(a, v, b)  oq = QuantizeLinear(o, last, z)  y = DequantizeLinear(oq, last, z)"""
    scales = np.linspace(0.001, 0.002, 4, dtype=np.float32) if per_channel else np.array(0.001, np.float32)
    weights = {"wq": np.random.default_rng(0).integers(-127, 127, (4, 4, 1, 1)).astype(np.int8), "ws": scales}
    bias = {"bq": (np.ones(4) / scales / step).astype(np.int32), "bs": np.array(scales * np.float32(step))}
    return one(IMAGE, body, 21, first=1e-4, s=step, last=2e-4, z=np.array(32768, np.uint16), **weights, **bias)


ADD_ZERO = "zero = DequantizeLinear(z, first, z)  sum = Add(d, zero)  r = QuantizeLinear(sum, s, z)"


def long_slice(length):
    return one(f"1,{length}", "y = Slice(x, a, b, axis)", a=ints(1000), b=ints(3000), axis=ints(1))


def listing_weights(proto):
    infos = (onnx.helper.make_tensor_value_info(w.name, w.data_type, w.dims) for w in proto.graph.initializer)
    proto.graph.input.extend(infos)
    return proto


def conv_and_norm():
    body = "c = Conv(x, w)  y = BatchNormalization(c, s, b, b, s)"
    return one(IMAGE, body, w=(4, 4, 1, 1), s=floats(1, 2, 3, 4), b=(4,))


HALF_LAST, HALF_INPUT = "m = Mul(x, sum)  y = Mul(m, half)", "m = Mul(x, half)  y = Mul(m, sum)"
HALF_SUM = "m = Mul(sum, half)  y = Mul(m, x)"
HARD_SIGMOID = "gate = HardSigmoid<alpha=0.16666667>(x)"
DYNAMIC_MATMUL = """codes, scale, zero = DynamicQuantizeLinear(x)  m = MatMulInteger(codes, w, zero, w_zero)
                    real = Cast<to=1>(m)  both = Mul(scale, w_scale)  y = Mul(real, both)"""

HEALTHY = {
    "outer-sum": outer_product("2,6,8", (2, 6, 1, 8), (2, 1, 6, 8), "Add"),
    "outer-product-of-one-matrix": outer_product("6,8", (6, 1, 8), (1, 6, 8)),
    "bias-after-adding-zero-at-one-scale": rescaled_conv(1e-4, ADD_ZERO),
    "bias-after-rescaling-per-tensor": rescaled_conv(2e-4, per_channel=False),
    **{f"swish-{shape}": swish(shape) for shape in ("1,8,8,12", "1,8,13,9", "1,33,20,8")},
    "swish-then-add": swish("1,8,10,10", last="m = Mul(c, s)  y = Add(m, x)"),
    "gelu": gelu(HALF_LAST),
    "gelu-halved-first": gelu(HALF_INPUT),
    "gelu-halved-sum": gelu(HALF_SUM),
    "hard-swish-gate-first": one(IMAGE, f"{HARD_SIGMOID}  y = Mul(gate, x)"),
    "pixel-shuffle": shuffle(batch=1),
    "nearest-doubling": resize(""),
    "nearest-floor-halving": resize('<coordinates="asymmetric", nearest_mode="floor">', (1, 1, 0.5, 0.5)),
    "nearest-tensorflow": resize('<coordinates="half_pixel", nearest_mode="round_prefer_ceil">', (1, 1, 1.5, 0.5)),
    "ceil-pool-that-fits": pool("AveragePool", "kernel_shape=[2,2], strides=[2,2], ceil_mode=1"),
    "dilated-depthwise": conv("group=4, dilations=[2,2]", (4, 1, 3, 3)),
    "conv-and-norm": conv_and_norm(),
    "edge-pad-after-conv": one(
        IMAGE, 'c = Conv(x, w)  y = Pad<mode="edge">(c, pads)', w=(4, 4, 1, 1), pads=ints(0, 0, 1, 1, 0, 0, 1, 1)
    ),
    "quantised-edge-pad": codes(pad("edge", 0, 0, 1, 2, 0, 0, 2, 1)),
    "uint8-neg": codes(one(IMAGE, "y = Neg(x)")),
    "lstm": lstm(),
    "log-16-bit-of-a-wide-range": as_written(one(IMAGE, "s = Sigmoid(x)  m = Mul(s, s)  y = Log(m)", 21)),
    "rms-norm-gain-last": rms_norm("n, gain"),
    "block-scales-that-fit": in_blocks(16),
    "inner-float64": one(IMAGE, "a = Cast<to=11>(x)  b = Mul(a, a)  y = Cast<to=1>(b)"),
    "attention-einsum": one("2,3,4; float[2,5,4] k", 'y = Einsum<equation="bid, bjd -> bij">(x, k)'),
    "rank-5-linear-layer": one(VIDEO, "m = MatMul(x, w)  y = Add(m, b)", w=(5, 3), b=(3,)),
    "dynamic-quantisation": one("3,8", DYNAMIC_MATMUL, w=np.eye(8, dtype=np.int8), w_zero=np.int8(0), w_scale=0.1),
}
FALLBACKS = {
    "unsupported-operator": one(IMAGE, "a = Sinh(x)  b = Identity(a)  c = Erf(b)  y = Relu(c)"),
    "dynamic-shape": one("16", "r = Relu(x)  n = NonZero(r)  y = Cast<to=1>(n)"),
    "shape-not-inferred": one(IMAGE, "r = Relu(x)  m = GreaterOrEqual(r, low)  y = Cast<to=1>(m)", low=-1.0),
    "rank-above-5": shuffle(batch=2, order="0,2,4,3,1,5"),
    "rank-above-4": one(VIDEO, "a = Relu(x)  b = Softplus(a)  y = Sigmoid(b)"),
    "rank-above-4-before-2-9": one(VIDEO, "y = Tanh(x)"),
    "block-weights-in-float": in_blocks(),
    "block-scales-too-wide": in_blocks(17),
    "einsum-16-bit-constant": as_written(one("3,4", 'y = Einsum<equation="ij,jk->ik">(x, w)', 21, w=(4, 5))),
    "float-rank-above-4": one(VIDEO, "y = HardSigmoid(x)"),
    "signed-8-bit": codes(one(IMAGE, "y = Neg(x)"), np.int8),
    "norm-gain-type": codes(one(IMAGE, "y = LayerNormalization(x, w)", 21, w=(8,)), np.uint16),
    "product-unsigned-16-bit": codes(one("3,4; float[4,5] z", "y = Gemm(x, z)", 21), np.uint16),
    "float64": one(IMAGE, "a = Sigmoid(x)  y = Cast<to=11>(a)"),
    "int64-output": one(IMAGE, "y = Cast<to=7>(x)"),
    "batch-norm-listed-as-input": listing_weights(conv_and_norm()),
    "conv-transpose-dilation": conv("dilations=[2,2]", op="ConvTranspose"),
    "pool-dilation": pool("MaxPool", "kernel_shape=[2,2], dilations=[2,2]"),
    "norm-axis": one(IMAGE, "y = LayerNormalization<axis=2>(x, w)", 17, w=(6, 8)),
    "gemm-factors": one("3,4", "y = Gemm<alpha=2.0>(x, w)", w=(4, 5)),
    "matmul-rank-5-weights": one(VIDEO, "y = MatMul(x, w)", w=(5, 3)),
    "einsum-equation": one("3,4", 'y = Einsum<equation="ij,jk->ki">(x, w)', w=(4, 5)),
    "pad-wrap": pad("wrap", 0, 0, 1, 1, 0, 0, 1, 1),
    "recurrent-activations": lstm(', activations=["Sigmoid", "Tanh", "Tanh"]'),
    "resize-axes": resize("", (1, 2, 1, 1)),
    "resize-asymmetric-rounding": resize('<coordinates="asymmetric">', (1, 1, 1.5, 1.5)),
}
DEFECTS = {
    "resize-nearest-centres": resize("", (1, 1, 0.5, 1)),
    "resize-nearest-floor": resize('<coordinates="asymmetric", nearest_mode="round_prefer_ceil">'),
    "resize-nearest-corners": resize('<coordinates="align_corners", nearest_mode="floor">'),
    "resize-opset-10-nearest": one(IMAGE, "y = Resize(x, ratios)", 10, ratios=floats(1, 1, 1.5, 1.5)),
    "resize-opset-10-linear": one(IMAGE, 'y = Resize<mode="linear">(x, ratios)', 10, ratios=floats(1, 1, 2, 2)),
    "resize-linear-ratio": resize('<mode="linear">', (1, 1, 1.25, 0.7)),
    "resize-linear-depth": resize('<mode="linear">', (1, 1, 2, 2, 2), VIDEO),
    "resize-to-one": resize('<mode="linear", coordinates="pytorch_half_pixel">', (1, 1, 1, 0.125)),
    "resize-exclude-outside": resize('<mode="cubic", exclude_outside=1>'),
    "resize-corners-floor": resize('<coordinates="align_corners", nearest_mode="floor">', (1, 1, 2), "1,2,8"),
    "gelu-constants-half-last": gelu(HALF_LAST, 3.0),
    "gelu-constants-half-input": gelu(HALF_INPUT, 3.0),
    "gelu-constants-half-sum": gelu(HALF_SUM, 3.0),
    "hard-swish-fusion": one(IMAGE, f"{HARD_SIGMOID}  y = Mul(x, gate)"),
    "scaled-softmax-axis": one(IMAGE, "a = Mul(x, factor)  y = Softmax<axis=1>(a)", factor=3.0),
    "scaled-softmax-negative": one(IMAGE, "a = Mul(x, factor)  y = Softmax(a)", factor=-2.0),
    "bias-then-scale-output": one(IMAGE, "a = Add(x, bias)  y = Mul(a, factor)", bias=(8,), factor=1.5),
    "cast-round-trip": one(IMAGE, "a = Cast<to=6>(x)  y = Cast<to=1>(a)"),
    "float64-boundary": one(IMAGE, "a = Cast<to=11>(x)  y = Exp(a)"),
    "cast-uint8": model("(uint8[2,8] x) => (y) { y = Cast<to=1>(x) }"),
    "depthwise-stride-dilation": conv("group=4, strides=[2,2], dilations=[2,2]", (4, 1, 3, 3)),
    "conv-3d-dilation": conv("dilations=[2,2,2]", (4, 4, 2, 2, 2), "1,4,6,6,6"),
    "empty-bias": one(IMAGE, 'y = Conv(x, w, "")', w=(4, 4, 3, 3)),
    "conv-top-padding": conv("pads=[3,3,3,3]"),
    "conv-one-channel-stride": conv("strides=[3,3]", (1, 1, 3, 3), "1,1,12,12"),
    "conv-stride-4-padding": conv("strides=[4,4], pads=[2,2,2,2]"),
    "conv-transpose-output-padding": conv(
        "group=4, strides=[2,2], output_padding=[1,1]", (4, 1, 3, 3), op="ConvTranspose"
    ),
    "average-pool-overhang": pool("AveragePool", "kernel_shape=[3,3], strides=[2,2], ceil_mode=1"),
    "pool-dropped-window": pool("MaxPool", "kernel_shape=[3,3], strides=[4,4], ceil_mode=1"),
    "pool-2x2-padding": pool("AveragePool", "kernel_shape=[2,2], strides=[2,2], pads=[1,1,0,0]"),
    "average-pool-uneven-pads": pool("AveragePool", "kernel_shape=[3,3], pads=[1,1,0,0]"),
    "average-pool-even-kernel": pool("AveragePool", "kernel_shape=[2,2], pads=[1,1,1,1], count_include_pad=1"),
    "average-pool-narrow-plane": one("1,4,2,2", "y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(x)"),
    "lp-pool-uneven-pads": pool("LpPool", "kernel_shape=[3,3], pads=[0,0,1,1]"),
    "quantized-pool-dilation": codes(pool("AveragePool", "kernel_shape=[2,2], dilations=[2,2]")),
    "pad-edge": pad("edge", 0, 0, 1, 2, 0, 0, 2, 1),
    "pad-signed-default": codes(pad("constant", 0, 0, 0, 1, 0, 0, 0, 1), np.int8),
    "pad-rank-5-quantized": codes(pad("reflect", 0, 0, 0, 0, 1, 0, 0, 0, 0, 1, shape=VIDEO)),
    "clip-attributes": one(IMAGE, "y = Clip<min=0.0, max=6.0>(x)", 10),
    "int64-constant": model("(int64[2] x) => (y) { y = Add(x, large) }", large=ints(2**33, 1)),
    "int64-transpose-output": one(IMAGE, "a = ArgMax<axis=1>(x)  y = Transpose<perm=[0,2,3,1]>(a)"),
    "gather-rank-5-first-axis": one("3,2,2,3,4", "y = Gather(x, picks)", picks=ints(1, 0)),
    "gather-to-rank-5": one("2,3,4,5", "y = Gather<axis=1>(x, picks)", picks=ints([1, 2])),
    "gather-last-axis-row": codes(one("2,3,5", "y = Gather<axis=2>(x, picks)", picks=ints([1, 2]))),
    "high-rank-unary": one(VIDEO, "y = Sign(x)"),
    "rank-6-unary": one("2,3,2,2,3,4", "y = Reciprocal(x)"),
    "matmul-rank-5-constant": one(VIDEO, "y = MatMul(x, w)", w=(1, 1, 1, 5, 3)),
    "signed-8-bit-layout": codes(one(IMAGE, "y = LRN<size=3>(x)"), np.int8),
    "lrn-16-bit": codes(one(IMAGE, "y = LRN<size=3>(x)", 21), np.uint16),
    "prelu-16-bit": codes(one(IMAGE, "y = PRelu(x, slopes)", 21, slopes=(4, 1, 1)), np.uint16),
    "log-16-bit": as_written(one(IMAGE, "s = Sigmoid(x)  a = Add(s, unit)  y = Log(a)", 21, unit=1.0)),
    "pad-of-slice": one(
        "1,8,48,64",
        """t = Transpose<perm=[0,1,3,2]>(x)  q = Slice(t, a, b, axis)  k = Slice(t, b, c, axis)
           v = Slice(t, c, d, axis)  qr = Relu(q)  kr = Relu(k)  kt = Transpose<perm=[0,1,3,2]>(kr)
           p = Pad(v, pads, unit)  m = MatMul(kt, p)  y = MatMul(qr, m)""",
        **{name: ints(16 * index) for index, name in enumerate("abcd")},
        axis=ints(3),
        pads=ints(0, 0, 0, 0, 0, 0, 0, 1),
        unit=1.0,
    ),
    "tanh-16-bit": quantized(one("1,16,64", "a = Tanh(x)  y = Mul(x, a)", 21), 32768, np.uint16),
    "outer-product-of-reshapes": outer_product("2,6,8", (2, 6, 1, 8), (2, 1, 6, 8)),
    "bias-after-rescaling": rescaled_conv(2e-4),
    "bias-after-adding-zero": rescaled_conv(2e-4, ADD_ZERO),
    "swish-16-bit": swish("1,8,12,12"),
    "swish-16-bit-after-mul": swish("1,32,20,8", "d = Conv(x, w)  c = Mul(d, factor)", factor=1.5),
    "mean-float16": model("(float16[2,8] x, float16[2,8] z) => (y) { y = Mean(x, z) }"),
    "bare-codes-layout": model("(uint8[1,4,6,8] x) => (y) { y = MaxPool<kernel_shape=[2,2]>(x) }"),
    "pow-quantized-exponent": codes(one(IMAGE, "y = Pow(base, x)", base=2.0)),
    "cumsum-8-bit": codes(one("2,3,4", "y = CumSum(x, axis)", axis=np.int64(0))),
    "group-norm-rank-3": one("2,4,6", "y = GroupNormalization<num_groups=4>(x, w, w)", 21, w=(4,)),
    "roi-align-old-opset": one(
        IMAGE, "y = RoiAlign<output_height=2, output_width=2>(x, box, image)", box=[[0.0, 0, 4, 4]], image=ints(0)
    ),
    "recurrent-short-sequence": lstm(more=", , lengths", lengths=np.array([2], np.int32)),
    "lstm-input-forget": lstm(", input_forget=1"),
    "block-scales-too-wide": in_blocks(100),
    "slice-exceeds-8-mib": long_slice(2**21 + 2),
    "rms-norm-gain-first": rms_norm("gain, n"),
    "scaled-input-rank-5": one(IMAGE, "a = Mul(x, factor)  y = Unsqueeze(a, axis)", factor=1.5, axis=ints(0)),
    "gather-from-flattened": one(
        "1,4,1,1",
        "c = Conv(x, w)  r = Reshape(c, flat)  g = Gather(r, picks)  y = Transpose<perm=[0,2,3,1]>(g)",
        w=(8, 4, 1, 1),
        flat=ints(-1),
        picks=np.arange(8)[::-1].reshape(1, 8, 1, 1),
    ),
    "gemm-between-matrices": one(
        "1,32",
        "r = Reshape(x, rows)  g = Gemm<transB=1>(r, w, b)  y = Reshape(g, line)",
        rows=ints(16, 2),
        w=(64, 2),
        b=(64,),
        line=ints(1, 1024),
    ),
    "conv-transpose-then-bias": as_written(
        one(IMAGE, "c = ConvTranspose<strides=[2,2]>(x, w)  y = Add(c, b)", 21, w=(4, 4, 2, 2), b=(4, 1, 1))
    ),
    "pad-end-quantized": codes(pad("constant", 0, 0, 0, 0, 0, 0, 1, 1)),
    "pow-broadcast-base": as_written(one(f"1,4,1,1; float[{IMAGE}] z", "a = Exp(x)  y = Pow(a, z)"), 8),
}
# The fault is certain but strikes only some data, so the rule is a suspicion. Each comes with such data.
SUSPICIONS = {
    "int64-range": (model("(int64[1] x, int64[1] z) => (y) { y = Add(x, z) }"), {"x": ints(2**33), "z": ints(1)}),
    "gather-negative-index": (codes(one(f"{IMAGE}; int64[2] i", "y = Gather<axis=1>(x, i)")), {"i": ints(-1, 0)}),
    "gather-elements-negative-index": (one("3,2; int64[1,2] i", "y = GatherElements(x, i)"), {"i": ints([-1, -2])}),
}


@pytest.fixture(scope="module")
def emulator():
    with closing(open_toolchain(TARGET, time_limit=120)) as toolchain:
        yield toolchain


def releases_with(rule_id):
    return [target for target in (OLD, NEW) if any(rule.id == rule_id for rule in target.rules)]


def failing(graph, target=TARGET):
    return {finding.rule for finding in findings(check(graph, target)) if finding.fails}


def observe(emulator, graph, **given):
    """The outcome, and its largest error as a share of the largest output."""
    generator = np.random.default_rng(0)
    feeds = {
        name: generator.uniform(*((-2, 2) if known.dtype.kind == "f" else (0, 100)), known.shape).astype(known.dtype)
        for name, known in graph.inputs.items()
    } | given
    outcome = emulator(graph, feeds)
    if outcome.status != "ok":
        return outcome, np.inf
    expected = run(graph, feeds)["y"].astype(np.float64)
    return outcome, np.nan_to_num(np.abs(outcome.outputs["y"] - expected).max() / np.abs(expected).max(), nan=np.inf)


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_model_is_predicted_whole_and_right(name):
    result = check(load(HEALTHY[name]), TARGET)
    assert (result.whole, result.right, result.partitions) == (True, True, 1)


@pytest.mark.parametrize("name", FALLBACKS)
def test_a_fallback_is_predicted_by_its_rule(name):
    assert failing(load(FALLBACKS[name]), releases_with(f"qnn-{name}")[-1]) == {f"qnn-{name}"}


@pytest.mark.parametrize("name", DEFECTS)
def test_a_defect_is_predicted_by_its_rule(name):
    drawn = failing(load(DEFECTS[name]), releases_with(f"qnn-defect-{name}")[-1])
    assert {rule for rule in drawn if "defect" in rule} == {f"qnn-defect-{name}"}


def test_two_of_six_axes_that_stay_together_are_merged_since_2_9():
    graph = load(shuffle(batch=2))
    assert (failing(graph, OLD), failing(graph, NEW)) == ({"qnn-rank-above-5"}, set())


@pytest.mark.parametrize("name", SUSPICIONS)
def test_a_fault_that_depends_on_the_data_is_shown_and_does_not_fail(name):
    result = check(load(SUSPICIONS[name][0]), TARGET)
    assert [finding.rule for finding in findings(result)] == [f"qnn-defect-{name}"]
    assert result.ok


def test_every_defect_has_a_case_and_one_wildcard_disables_them_all():
    defects = {rule.id for rule in catalog.built_in_rules("qnn") if rule.kind in ("wrong-result", "crash")}
    defects -= {"qnn-concat-wipes-out-input", "qnn-exceeds-memory"}  # faults of the model
    defects -= {
        "qnn-no-float-layout",
        "qnn-no-float-inside-layout",
        "qnn-no-float-nan-test",
        "qnn-defect-slice-exceeds-2-mib",
        "qnn-defect-slice-exceeds-4-mib",
    }  # other chips
    in_bodies = "layout-in-branch"  # its cases are in tests/check/test_bodies.py
    assert defects == {f"qnn-defect-{name}" for name in (*DEFECTS, *SUSPICIONS, in_bodies)} | set(REPRODUCERS)
    trusting = resolve("sm8650", profiles=[Profile(disable=["qnn-defect-*"])])
    assert defects.isdisjoint(rule.id for rule in trusting.rules)


def test_a_defect_of_the_npu_is_silent_on_a_node_that_the_cpu_runs():
    on_channels = resize("", (1, 0.5, 0.5, 1))
    assert failing(load(on_channels)) == {"qnn-resize-axes"}


def test_a_zero_pad_counts_as_the_padding_of_the_conv_that_absorbs_it():
    def padded(value):
        body = "p = Pad(x, pads, value)  y = Conv(p, w)"
        return load(one(IMAGE, body, pads=ints(0, 0, 3, 3, 0, 0, 3, 3), value=value, w=(4, 4, 3, 3)))

    assert failing(padded(0.0)) == {"qnn-defect-conv-top-padding"}
    assert failing(padded(1.0)) == set()


@needs_qnn
@pytest.mark.parametrize("name", [*HEALTHY, *FALLBACKS])
def test_the_compiler_places_as_predicted_and_computes_right(emulator, name):
    graph = load((HEALTHY | FALLBACKS)[name])
    predicted = check(graph, TARGET)
    if (name, TARGET.sdk) in (("block-weights-in-float", "2.7"), ("block-scales-too-wide", "2.7")):
        pytest.skip("2.7 moves only the weights to the CPU, or computes wrongly")
    outcome, error = observe(emulator, graph)
    assert error < WRONG_FROM, outcome.message
    operators = [node for node in predicted.nodes if not node.wrapper]
    on_cpu = {node.name for node in operators if outcome.placement[node.name] == "cpu"}
    assert on_cpu == {node.name for node in operators if node.placement == "cpu"}
    assert outcome.partitions == predicted.partitions


@needs_qnn
@pytest.mark.parametrize("name", [*DEFECTS, *SUSPICIONS])
def test_the_emulator_shows_the_defect_in_just_the_releases_of_its_rule(emulator, name):
    proto, given = SUSPICIONS.get(name) or (DEFECTS[name], {})
    kinds = [rule.kind for rule in TARGET.rules if rule.id == f"qnn-defect-{name}"]
    outcome, error = observe(emulator, load(proto), **given)
    assert outcome.status in (("refused", "crash") if kinds == ["crash"] else ("ok",))
    assert (error > WRONG_FROM) == bool(kinds)


@needs_shared
def test_each_planted_fault_is_found_on_its_culprit():
    paths = sorted((SHARED / "cases/qnn-faults").glob("*.onnx"))
    assert paths
    for path in paths:
        (culprit,) = (node for node in check(load(path), TARGET).nodes if node.name == "culprit")
        assert [finding.kind for finding in culprit.findings if finding.fails] == ["wrong-result"]


@needs_shared
def test_no_deployed_model_draws_a_defect():
    drawn = {path.name: failing(load(path, shapes)) for path, shapes in shared_models()}
    assert {name for name, rules in drawn.items() if any("defect" in rule for rule in rules)} == set()
