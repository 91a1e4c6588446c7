import gzip

import numpy as np
import onnx
import pytest

import npufit
from npufit.graph import load
from npufit.prediction.check import check
from npufit.rules.schema import Profile
from npufit.rules.target import resolve
from tests.support import SHARED, model, needs_shared
from tests.targets.cases import assert_only_first_draws, checked, findings, floats, ints, one, quantized

IMAGE = "1,8,16,16"


def conv(kernel, stride="1,1", group=1, more="", shape=IMAGE):
    return one(shape, f"y = Conv<strides=[{stride}], group={group}{more}>(x, w)", w=(8, 8 // group, *kernel))


def deconv(kernel, more):
    return one(IMAGE, f"y = ConvTranspose<strides=[2,2], {more}>(x, w)", w=(8, 8, kernel, kernel))


def pool(kernel, stride, op="MaxPool"):
    return one(IMAGE, f"y = {op}<kernel_shape=[{kernel},{kernel}], strides=[{stride},{stride}]>(x)")


def resize(height, width, settings='mode="nearest"'):
    return one(IMAGE, f'y = Resize<{settings}>(x, "", s)', s=floats(1, 1, height, width))


def pair(op, other):
    return one(f"{IMAGE}; float[{other}] b", f"y = {op}(x, b)")


def softmax(shape, axis=-1):
    return one(shape, f"y = Softmax<axis={axis}>(x)")


def sliced(axes, step=1):
    count = len(axes)
    bounds = {"a": ints(*[0] * count), "b": ints(*[4] * count), "c": ints(*axes), "d": ints(*[step] * count)}
    return one(IMAGE, "y = Slice(x, a, b, c, d)", **bounds)


def reshape(*shape):
    return one(IMAGE, "y = Reshape(x, s)", s=ints(*shape))


def scatter(data):
    return one("2", "y = ScatterND(d, i, x)", d=data, i=np.array([[0, 0], [1, 1]]))


def padded_pool(before):
    body = f"a = {before}(x) b = Pad(a, p) y = MaxPool<kernel_shape=[3,3]>(b)"
    return one(IMAGE, body, p=ints(0, 0, 1, 1, 0, 0, 1, 1))


def attention(axis):
    shape = "1,2,12,4" if axis == 2 else "1,6,4,4"
    return one(shape, f"q, k, v = Split<axis={axis}>(x) t = Transpose<perm=[0,1,3,2]>(q) y = MatMul(t, k)")


def gelu(divisor, outputs="y"):
    body = "d = Div(x, r) e = Erf(d) a = Add(e, one) m = Mul(x, a) y = Mul(m, half)"
    constants = {"r": np.float32(divisor), "one": np.float32(1), "half": np.float32(0.5)}
    return model(f"(float[1,8,16] x) => ({outputs}) {{ {body} }}", **constants)


def layernorm(axis):
    body = f"""m = ReduceMean<axes=[{axis}]>(x) c = Sub(x, m) p = Pow(c, two) v = ReduceMean<axes=[{axis}]>(p)
               g = Add(v, eps) s = Sqrt(g) y = Div(c, s)"""
    return one("1,8,16", body, two=np.float32(2), eps=np.float32(1e-5))


def shuffle(between=""):
    body = f"a = Reshape(x, s) b = Transpose<perm=[0,2,1,3,4]>(a) {between} y = Reshape(b, t)"
    return one(IMAGE, body, s=ints(1, 2, 4, 16, 16), t=ints(1, 8, 16, 16))


def patch_merging(last_op):
    cuts = [("a", "zero", "zero"), ("b", "one", "zero"), ("c", "zero", "one"), ("d", "one", "one")]
    body = " ".join(
        f"{n}r = Slice(g, {row}, end, one, two) {n} = Slice({n}r, {column}, end, two, two)" for n, row, column in cuts
    )
    constants = {"zero": ints(0), "one": ints(1), "two": ints(2), "end": ints(4), "s": ints(1, 4, 4, 8)}
    return one("1,16,8", f"g = Reshape(x, s) {body} y = {last_op}(a, b, c, d)", **constants)


def gemm(rows):
    return one(f"{rows},8", "y = Gemm(x, w, c)", w=(8, 4), c=(1, 4))


def padded(value=0, pads=(1, 1, 1, 1), axes=(2, 3)):
    return one(IMAGE, "y = Pad(x, p, v, a)", 18, p=ints(*pads), v=np.float32(value), a=ints(*axes))


def window(settings, shape=IMAGE):
    return one(shape, f"y = MaxPool<{settings}>(x)")


def cut(start, end):
    return one(IMAGE, "y = Slice(x, a, b, c)", a=ints(start), b=ints(end), c=ints(3))


def instance_norm(channels):
    return one(f"1,{channels},8,8", "y = InstanceNormalization(x, s, b)", s=(channels,), b=(channels,))


def lstm(settings=""):
    return one("3,1,4", f"y = LSTM<hidden_size=2{settings}>(x, w, r)", w=(1, 8, 4), r=(1, 8, 2))


PREVIEW = "am68a 11_00_00_00"
END_PADDED = "kernel_shape=[3,3], strides=[2,2], pads=[0,0,1,1]"
TRANSPOSED = "t = Transpose<perm=[0,1,3,2]>(x) s = Softmax<axis=2>(t) y = Transpose<perm=[0,1,3,2]>(s)"
FLOOR = 'mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor"'
ASYMMETRIC = 'mode="linear", coordinate_transformation_mode="asymmetric"'
DILATED, PADDED, PAD_3 = ", dilations=[2,2]", "pads=[1,1,1,1]", ", pads=[3,3,3,3]"
FIVE_AXES = one("2,3,4,5,6", "y = Transpose<perm=[0,1,2,4,3]>(x)")
SHAPED = one(IMAGE, "s = Shape(x) r = Reshape(x, s) y = Relu(r)")

# The rule, the target, a model that draws it, and a near miss: another model, or None and another target.
TABLE = [
    ("unsupported-operator", "tda4vm 8.2", one("1,8", "y = MatMul(x, w)", w=(8, 4)), None, "tda4vm 9.1"),
    ("unsupported-operator", "tda4vh 11.2", one(IMAGE, "y = Identity(x)"), None, "tda4vh 8.6"),
    ("fusion-only-operator", "tda4vh 9.2", one(IMAGE, "y = Sqrt(x)"), None, "tda4vh 10.1"),
    ("fusion-only-operator", "tda4vh 10.1", gelu(1.5), gelu(np.sqrt(2))),
    ("fusion-only-operator", "tda4vh 10.1", gelu(np.sqrt(2), outputs="y, e"), gelu(np.sqrt(2))),
    ("fusion-only-operator", "tda4vh 9.2", layernorm(1), layernorm(-1)),
    ("rank-above-4", "tda4vm 8.6", shuffle(between="other = Relu(x)"), shuffle()),
    ("slice-step", "tda4vh 10.1", patch_merging("Concat<axis=1>"), patch_merging("Concat<axis=3>")),
    ("qdq-model", "tda4vm 8.6", quantized(conv((3, 3))), None, "tda4vm 10.1"),
    ("conv-kernel", "tda4vh 10.1", conv((4, 4)), conv((5, 5))),
    ("conv-kernel", "tda4vh 10.1", conv((11, 11), "4,4"), conv((4, 4), "4,4")),
    ("conv-kernel", "tda4vh 10.1", conv((3, 3), "2,2", more=DILATED), conv((3, 3), more=DILATED)),
    ("conv-patch-embedding", "tda4vm 8.6", conv((4, 4), "4,4"), None, "tda4vm 9.1"),
    ("conv-uneven-patches", "tda4vh 11.2", conv((5, 5), "5,5"), conv((4, 4), "4,4")),
    ("conv-stride-3", "am62a 8.6", conv((3, 3), "3,3"), None, "tda4vm 8.6"),
    ("conv-unequal-strides", "tda4vh 9.2", conv((3, 3), "2,1"), conv((3, 3), "2,2")),
    ("conv-not-2d", "tda4vh 11.2", conv((3,), "1", shape="1,8,16"), conv((1, 3))),
    ("depthwise-size-8", "tda4vm 9.2", conv((5, 5), "2,2", group=8), None, "tda4vm 10.0"),
    ("depthwise-size-8", "tda4vm 8.0", conv((1, 1), group=8), conv((1, 1), group=4)),
    ("depthwise-size-11-0", "tda4vh 11.0", conv((1, 1), group=8), None, "tda4vh 11.2"),
    ("deconv-size-8", "tda4vm 9.2", deconv(4, "pads=[0,0,0,0]"), deconv(4, "pads=[1,1,1,1]")),
    ("deconv-16-bit", "am62a 9.2 int16", deconv(2, "pads=[0,0,0,0]"), None, "am62a 9.2"),
    ("deconv-odd-output", "tda4vh 10.1", deconv(3, PADDED), deconv(3, f"{PADDED}, output_padding=[1,1]")),
    ("gemm-not-flat", "tda4vm 8.6", one("4,8", "y = Gemm(x, w)", w=(8, 4)), one("1,8", "y = Gemm(x, w)", w=(8, 4))),
    ("matmul-broadcast", "tda4vh 9.1", pair("MatMul", "1,1,16,16"), None, "tda4vh 9.2"),
    ("pool-size-8", "tda4vm 8.6", pool(2, 1), pool(2, 2)),
    ("pool-size-8", "tda4vm 8.6", pool(5, 1), None, "tda4vm 8.6 int16"),
    ("pool-size-11-2", "tda4vh 11.2", pool(8, 8, "AveragePool"), pool(16, 1, "AveragePool")),
    ("global-pool-plane", "tda4vh 11.0", *(one(f"1,8,32,{w}", "y = GlobalAveragePool(x)") for w in (33, 32))),
    ("reduce-several-axes", "tda4vh 11.2", *(one(IMAGE, f"y = ReduceMean<axes=[{a}]>(x)") for a in ("2,3", "3"))),
    ("argmax-axis", "tda4vh 10.1", *(one(IMAGE, f"y = ArgMax<axis={axis}>(x)") for axis in (3, 1))),
    ("eltwise-broadcast", "tda4vh 8.6", pair("Mul", "1,8,1,1"), pair("Mul", IMAGE)),
    ("channel-gate-broadcast", "tda4vh 9.2", pair("Mul", "1,8,1,1"), None, "tda4vh 9.2 09_02_07_00"),
    ("channel-gate-broadcast", "tda4vh 9.2", pair("Add", "1,8,1,1"), None, "tda4vh 10.1"),
    ("width-broadcast", "tda4vh 9.2", pair("Mul", "1,8,16,1"), pair("Mul", "1,8,1,16")),
    ("sub-two-variables", "tda4vh 11.0", pair("Sub", IMAGE), None, "tda4vh 11.2"),
    ("sub-firmware", "tda4vh 11.2 10_01_04_00", pair("Sub", IMAGE), None, "tda4vh 11.2"),
    ("constant-operand-shape", "tda4vm 8.6", *(one(IMAGE, "y = Mul(x, c)", c=c) for c in ((16, 16), (8, 1, 1)))),
    ("clip-range", "tda4vh 10.1", *(one(IMAGE, "y = Clip(x, a)", a=np.float32(low)) for low in (0.5, 0))),
    ("activation-am62a", "am62a 9.2", one(IMAGE, "y = Tanh(x)"), None, "tda4vl 9.2"),
    ("softmax-flat-only", "tda4vm 8.6", softmax("1,1,4,100"), softmax("1,1,1,100")),
    ("softmax-not-flat", "tda4vm 9.2", softmax("1,1,4,100"), softmax("1,1,1,100")),
    ("softmax-not-flat", "tda4vm 10.0", softmax("4,100"), None, "tda4vh 10.0"),
    ("softmax-not-flat-later", "tda4vm 10.1", softmax("4,100"), None, "tda4vm 11.2"),
    ("softmax-transposes-vanish", "tda4vm 9.2", one("1,1,4,100", TRANSPOSED), None, "tda4vh 9.2"),
    ("softmax-axis", "tda4vh 11.2", softmax(IMAGE, 1), softmax(IMAGE, 2)),
    ("softmax-old-opset", "tda4vh 11.2", *(one(IMAGE, "y = Softmax<axis=2>(x)", opset) for opset in (11, 13))),
    ("resize-asymmetric", "tda4vm 8.0", resize(0.5, 1), resize(2, 2)),
    ("resize-asymmetric", "tda4vm 9.2", resize(0.5, 0.5, 'mode="linear"'), resize(8, 8, 'mode="linear"')),
    ("resize-ratio", "tda4vm 11.2", resize(3, 3), resize(4, 4)),
    ("resize-coordinates", "tda4vh 11.2", resize(2, 2, ASYMMETRIC), resize(2, 2, FLOOR)),
    ("concat-axis", "tda4vh 10.1", pair("Concat<axis=0>", IMAGE), pair("Concat<axis=3>", IMAGE)),
    ("concat-axis-unlisted", "tda4vh 9.2", pair("Concat<axis=2>", IMAGE), None, "tda4vh 09_02_07_00"),
    ("concat-repeated-input", "tda4vh 9.2", *(one(IMAGE, f"y = Concat<axis=1>({x})") for x in ("x, x, x", "x, x"))),
    ("slice-step", "tda4vh 11.2", sliced([3], step=2), sliced([3])),
    ("slice-axis-unconfirmed", "tda4vm 8.0", sliced([2]), sliced([1])),
    ("slice-several-axes", "tda4vh 9.2", sliced([2, 3]), sliced([2])),
    ("reshape-unconfirmed", "tda4vm 8.0", reshape(1, 128, 1, 16), None, "tda4vm 8.6"),
    ("reshape-batch", "tda4vm 8.6", reshape(8, 1, 16, 16), reshape(1, 128, 1, 16)),
    ("transpose-firmware", "tda4vh 11.2 10_01_00_01", FIVE_AXES, None, "tda4vh 11.2"),
    ("pad-axes", "tda4vh 10.1", *(one(IMAGE, "y = Pad(x, p)", p=np.eye(8, dtype=np.int64)[at]) for at in (1, 2))),
    ("gather-indices", "tda4vh 10.1", *(one("8,16", "y = Gather(x, i)", i=i) for i in (np.int64(1), ints(1)))),
    ("depth-to-space-chip", "am67a 10.1", one(IMAGE, "y = DepthToSpace<blocksize=2>(x)"), None, "tda4vl 10.1"),
    ("scatter-data-ignored", "tda4vh 9.2", scatter(np.ones((4, 4))), scatter(np.zeros((4, 4)))),
    ("sigmoid-hang", "tda4vm 8.2", one(IMAGE, "y = Sigmoid(x)"), None, "tda4vm 8.6"),
    ("topk-double-free", "tda4vm 9.2", one("1,1,8,4", "y, i = TopK<axis=2>(x, k)", k=ints(2)), None, "tda4vh 10.1"),
    ("pad-into-maxpool", "tda4vh 11.2", padded_pool("Tanh"), padded_pool("Relu")),
    ("conv-end-pad", "tda4vh 11.2", conv((3, 3), more=", pads=[1,1,0,0]"), conv((3, 3), more=", pads=[0,0,1,1]")),
    ("conv-pad-wider-than-input", "tda4vh 10.1", *(conv((7, 7), more=PAD_3, shape=f"1,8,8,{w}") for w in (2, 3))),
    ("batch-broadcast", "tda4vh 11.0", pair("Add", "2,8,16,16"), None, "tda4vh 11.2"),
    ("matmul-unsigned", "tda4vm 10.1", one("1,8,8", "r = Relu(x) y = MatMul(r, x)"), None, "tda4vh 10.1"),
    ("softmax-16-bit", "tda4vh 9.2 int16", softmax("1,100"), None, "tda4vh 09_02_09_00 int16"),
    ("softmax-default-axis", "tda4vh 10.1", *(one(x, "y = Softmax(x)", 11) for x in ("1,10,1,1", "1,10"))),
    ("gelu-firmware", "tda4vh 11.2 10_01_00_01", gelu(np.sqrt(2)), None, "tda4vh 11.2"),
    ("layernorm-16-bit", "tda4vh 9.1 int16", layernorm(-1), None, "tda4vh 9.1"),
    ("too-many-inputs", "tda4vh 10.1", *(one(IMAGE, f"y = Concat<axis=1>({'x,' * n}x)") for n in (24, 23))),
    ("transpose-width-outward", "tda4vh 11.2", one("2,3,4,5,6", "y = Transpose(x)"), FIVE_AXES),
    ("attention-layout", "tda4vm 10.0", attention(2), attention(1)),
    ("conv-unvalidated", "tda4vh 11.0", conv((4, 4)), conv((5, 5))),
    ("conv-stride-4", "tda4vh 11.0", conv((5, 5), "4,4"), conv((4, 4), "4,4")),
    ("conv-large-kernel-stride-2", "tda4vh 11.0", conv((8, 8), "2,2"), conv((6, 6), "2,2")),
    ("conv-stride-3", "am67a 11.2", conv((3, 3), "3,3", shape="1,8,9,9"), None, "tda4vh 11.2"),
    ("pool-size-10", "tda4vh 11.0", pool(3, 1), window("kernel_shape=[3,3], pads=[1,1,1,1]")),
    ("maxpool-storage-order", "tda4vh 11.0",
     window("kernel_shape=[2,2], strides=[2,2], storage_order=1"), None, "tda4vh 11.2"),
    ("global-pool-plane", "tda4vh 11.2", *(one(f"1,64,{w}", "y = GlobalAveragePool(x)") for w in (1025, 100))),
    ("global-pool-3d", "tda4vh 11.2", *(one(x, "y = GlobalAveragePool(x)") for x in ("1,1,4,4,4", "1,4,4,4"))),
    ("too-many-axes", "tda4vh 10.1", one("2,2,3,4,5", "f = Flatten(x) y = Relu(f)"), None, "tda4vh 11.2"),
    ("reduce-axes-input", "tda4vh 11.0",
     one(IMAGE, "y = ReduceMax(x, a)", 18, a=ints(2)), one(IMAGE, "y = ReduceMax<axes=[2]>(x)")),
    ("layernorm-scale", "tda4vh 11.2",
     *(one(IMAGE, "y = LayerNormalization(x, s)", 17, s=s) for s in ((16, 16), (16,)))),
    ("constant-operand-rank", "tda4vm 9.0", *(one(x, "y = Add(x, c)", 11, c=(1,)) for x in ("4,1,8", IMAGE))),
    ("cast-inside", "tda4vh 11.2", one(IMAGE, "r = Relu(x) c = Cast<to=1>(r) y = Relu(c)"), None, "tda4vh 11_02_16_00"),
    ("opset-above-19", "tda4vh 11.2", one(IMAGE, "y = Relu(x)", 21), None, "j742s2 11_02_17_00"),
    ("recurrent-settings", "tda4vh 11_02_16_00", lstm(", clip=1.0"), lstm()),
    ("operators-after-preview", PREVIEW, one(IMAGE, "y = Cos(x)"), None, "am68a 11.0"),
    ("gather-index-rows", "tda4vh 11.2",
     *(one("8,16", "y = Gather(x, i)", i=np.zeros((n, 2), np.int64)) for n in (2, 1))),
    ("concat-input-twice", "am67a 11.0", one(IMAGE, "y = Concat<axis=3>(x, x)"), pair("Concat<axis=3>", IMAGE)),
    ("batch-dropped", "tda4vm 8.1", one("2,8,16,16", "y = Relu(x)", 11), None, "tda4vm 8.2"),
    ("batch-of-large-planes", "tda4vm 8.2", *(conv((3, 3), shape=x) for x in ("2,8,224,224", "2,8,16,16"))),
    ("optimizer-makes-gemm", "tda4vh 11.0",
     *(one(x, "p = MatMul(x, w) y = Add(p, c)", w=(8, 4), c=(4,)) for x in ("2,8", "1,8"))),
]  # fmt: skip

# What failed in TI's tests, a near miss, and whether fix cures it.
TESTED = [
    ("gemm-variable-crash", one("1,8; float[8,4] b", "y = Gemm(x, b)"), gemm(1), True),
    ("gemm-rows", gemm(2), gemm(1), True),
    ("matmul-six-axes", *(one(f"2,4; float[{n},2,2,2,4,3] b", "y = MatMul(x, b)") for n in (2, 1)), True),
    ("deconv-dilation-ignored", deconv(2, "dilations=[2,2]"), deconv(2, "dilations=[1,1]"), True),
    ("deconv-groups",
     one(IMAGE, "y = ConvTranspose<strides=[2,2], group=2>(x, w)", w=(8, 4, 2, 2)), deconv(2, "group=1"), True),
    ("deconv-uneven-pads", deconv(4, "pads=[0,0,1,1]"), deconv(4, PADDED), True),
    ("deconv-3d",
     one("1,4,1,4,4", "y = ConvTranspose<strides=[2,2,2]>(x, w)", w=(4, 2, 2, 2, 2)), deconv(2, "group=1"), True),
    ("pool-uneven-pads", window(END_PADDED, "1,8,15,15"), window(END_PADDED), True),
    ("pool-extra-window", *(window(f"kernel_shape=[1,1], strides=[2,2], ceil_mode={on}") for on in (1, 0)), True),
    ("only-a-no-op", pool(1, 1), pool(1, 2), False),
    ("hard-sigmoid-wraps", one(IMAGE, "y = HardSigmoid<alpha=1.0>(x)"), one(IMAGE, "y = HardSigmoid(x)"), True),
    ("instance-norm-channels", instance_norm(4), instance_norm(1), True),
    ("prelu-variable-slope", pair("PRelu", "8,1,1"), one(IMAGE, "y = PRelu(x, s)", s=(8, 1, 1)), False),
    ("pad-value-wrong", padded(2), padded(), True),
    ("pad-width-axis", padded(pads=(1, 1), axes=(3,)), padded(), True),
    ("slice-bounds", cut(-4, 16), cut(2, 2**63 - 1), True),
    ("slice-bounds", cut(2, 17), cut(2, -1), True),
    ("gather-repeats-unit-axis", *(one(x, "y = Gather(x, i)", i=ints(0, 0)) for x in (IMAGE, "2,8,16,16")), True),
    ("gather-seven-axes",
     *(one(x, "y = Gather(x, i)", i=np.zeros((1, 2), np.int64)) for x in ("2,2,2,2,2,2", "2,2,2")), False),
    ("grid-sample-nearest",
     *(one(f"1,1,{n},{n}", 'y = GridSample<mode="nearest">(x, g)', 16, g=(1, 2, 2, 2)) for n in (160, 128)), False),
]  # fmt: skip


@pytest.mark.parametrize("row", TABLE, ids=lambda row: f"{row[0]} {row[1]}")
def test_rule_and_near_miss(row):
    assert_only_first_draws(f"tidl-{row[0]}", *row[1:])


@pytest.mark.parametrize(("rule", "hit", "miss", "is_curable"), TESTED, ids=[row[0] for row in TESTED])
def test_a_failure_of_tis_tests_is_foreseen_and_cured(rule, hit, miss, is_curable):
    assert_only_first_draws(f"tidl-{rule}", PREVIEW, hit, miss)
    assert not checked(hit, PREVIEW).ok
    if is_curable:
        assert npufit.fix(hit, "am68a", sdk="11_00_00_00").after.ok


def test_a_rule_is_only_suspected_beyond_its_evidence():
    graded = {
        sdk: [one.evidence for one in findings(checked(gemm(2), f"am68a {sdk}"))]
        for sdk in ("11_00_00_00", "11.0", "11.2")
    }
    assert graded == {"11_00_00_00": ["measured"], "11.0": ["inferred"], "11.2": []}


def test_a_suspicion_does_not_silence_a_documented_limit():
    assert [one.rule for one in findings(checked(padded(2), "am68a 11.0"))] == ["tidl-pad-value-wrong"]
    assert [one.rule for one in findings(checked(padded(2), "am68a 11.1"))] == ["tidl-pad-value"]


@pytest.mark.parametrize(
    ("proto", "rules"),
    [
        (SHAPED, ["tidl-computed-constant", "tidl-computed-setting"]),
        (one(IMAGE, "v = Neg(w) y = Conv(x, v)", w=(8, 8, 1, 1)), ["tidl-computed-constant", "tidl-computed-weight"]),
        (one(IMAGE, "a = Dropout(x) y = Relu(a)"), ["tidl-unsupported-operator"]),
    ],
)
def test_the_optimizer_is_on_unless_a_profile_disables_it(proto, rules):
    graph = load(proto).copy(source=None)
    assert findings(check(graph, resolve("tda4vh"))) == []
    without = resolve("tda4vh", profiles=[Profile(disable=["tidl-optimizer-*"])])
    assert [one.rule for one in findings(check(graph, without))] == rules


def test_the_optimizer_cannot_store_a_setting_that_arrives_at_run_time():
    result = checked(one(f"{IMAGE}; int64[1] a", "y = ReduceSum(x, a)"), "tda4vh 11.2")
    assert "tidl-computed-setting" in [one.rule for one in findings(result)]


def test_newer_tools_keep_a_newer_opset():
    assert [resolve("tda4vh", sdk).release.newest_opset for sdk in ("11.2", "11_02_16_00", "11_02_20_00")] == [
        19,
        21,
        21,
    ]


@pytest.mark.parametrize("edge", ["float", "float16"])
def test_fix_widens_float16_weights_and_keeps_the_interface(edge, tmp_path):
    body = f"h = Cast<to=10>(x) c = Conv(h, w) y = Cast<to={1 if edge == 'float' else 10}>(c)"
    proto = model(f"({edge}[{IMAGE}] x) => (y) {{ {body} }}", 13, w=np.full((8, 8, 1, 1), 0.1, np.float16))
    result = npufit.fix(proto, "am67a", sdk="11.1", output=tmp_path / "out.onnx")
    assert (result.before.ok, result.after.ok) == (False, True)
    written = onnx.load(tmp_path / "out.onnx").graph
    assert [one.data_type for one in written.initializer] == [onnx.TensorProto.FLOAT]
    assert {one.type.tensor_type.elem_type for one in (*written.input, *written.output)} == {
        getattr(onnx.TensorProto, edge.upper())
    }


@needs_shared
@pytest.mark.parametrize(
    ("file", "sdk", "off_npu", "partitions"),
    [
        ("alike-demo/model.onnx", "8.6", [], 1),
        ("crnn/rebuilt.onnx.gz", "9.0", ["MaxPool", "MaxPool", "MatMul", "Add"], 3),
        ("east-mobilenet/rebuilt_head.onnx", "9.0", ["Div"], 2),
    ],
)
def test_a_real_build_is_matched(file, sdk, off_npu, partitions):
    content = (SHARED / "vendor-results/tidl-builds" / file).read_bytes()
    proto = onnx.load_from_string(gzip.decompress(content) if file.endswith(".gz") else content)
    result = checked(proto, f"tda4vm {sdk}")
    assert [node.op for node in result.nodes if node.placement not in ("npu", "folded")] == off_npu
    assert result.partitions == partitions


def test_newer_firmware_is_offered_for_a_channel_gate():
    (finding,) = findings(checked(pair("Mul", "1,8,1,1"), "tda4vh 9.2"))
    assert finding.upgrade == "firmware 09_02_07_00"


def test_a_release_that_only_suspects_a_defect_is_not_offered_as_its_cure():
    (finding,) = (one for one in findings(checked(softmax("4,100"), "tda4vm 9.2")) if one.fails)
    assert finding.upgrade == "SDK 11.2"


def test_a_suspected_fallback_is_unknown_and_does_not_fail():
    result = checked(one(IMAGE, "y = Reshape(x, s)", 11, s=ints(1, 128, 1, 16)), "tda4vm 8.0")
    assert (result.nodes[0].placement, result.whole, result.ok) == ("unknown", None, True)


@pytest.mark.parametrize(
    ("sdk", "rule"), [("10.0", "tidl-symbolic-batch-stops-compiler"), ("11.2", "tidl-symbolic-batch")]
)
def test_a_symbolic_batch_fails_until_it_is_pinned(sdk, rule):
    proto, target = one("N,8,16,16", "y = Relu(x)"), resolve("tda4vm", sdk)
    assert [one.rule for one in findings(check(load(proto), target))] == [rule]
    assert check(load(proto, {"x": (1, 8, 16, 16)}), target).ok


@pytest.mark.parametrize(("sdk", "is_ok"), [("8.2", False), ("9.2", True)])
def test_missing_shapes_fail_only_where_that_was_seen(sdk, is_ok):
    result = check(load(one(IMAGE, "a = Relu(x) y = Relu(a)", 11)), resolve("tda4vm", sdk))
    assert ([one.kind for one in result.findings], result.ok) == (["crash"], is_ok)


def test_a_lone_erf_is_suspected_only_if_the_importer_lets_it_through():
    erf = next(node for node in checked(gelu(1.5), "tda4vh 9.2").nodes if node.op == "Erf")
    assert [one.kind for one in erf.findings] == ["fallback"]
    assert "deny_list" in erf.findings[0].advice
    assert [one.rule for one in erf.findings_on_npu] == ["tidl-lone-erf-as-identity"]
