import json

import numpy as np
import onnx
import pytest

import npufit
from tests.support import SHARED, needs_shared, run_cli
from tests.targets.cases import assert_only_first_draws, checked, findings, floats, ints, one, quantized

IMAGE = "1,8,16,16"
FLOOR = 'mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor"'


def int8(shape, body, skip=(), **weights):
    return quantized(one(shape, body, **weights), skip=skip)


def pointwise(channels):
    return int8(f"1,{channels},40", "y = Conv(x, w)", w=(8, channels, 1))


def depthwise(shape, stride, kernel, before="Identity"):
    return int8(shape, f"r = {before}(x) y = Conv<group=8, strides=[{stride}]>(r, w)", w=(8, 1, *kernel))


def resize(settings):
    return int8(IMAGE, f'y = Resize<{settings}>(x, "", s)', skip=["s"], s=floats(1, 1, 2, 2))


def padded(after, **weights):
    return int8(IMAGE, f"a = Pad(x, p) y = {after}", p=ints(0, 0, 0, 1, 0, 0, 0, 0), **weights)


def sliced(end):
    return int8(IMAGE, "y = Slice(x, a, b, c)", a=ints(1), b=ints(end), c=ints(3))


def residual(dilation, end="y = Add(x, s)"):
    body = f"c = Conv<dilations=[{dilation}], pads=[{dilation},{dilation}]>(x, w) s = Slice(c, a, b, t) {end}"
    return quantized(one("1,8,16", body, w=(8, 8, 2), a=ints(0), b=ints(16), t=ints(2)), -128, skip=["sum"])


def skip_connection(channels):
    return int8(IMAGE, "c = Conv(x, w) y = Concat<axis=1>(c, x)", w=(channels, 8, 1, 1))


def split(axis, *sizes):
    return int8(IMAGE, f"a, b = Split<axis={axis}>(x, s) y = Concat<axis={axis}>(b, a)", s=ints(*sizes))


def filter_bank(taps):
    weight = np.tile(taps.reshape(1, 1, 4, 112), (8, 1, 1, 1)).transpose(0, 3, 1, 2)
    return int8("1,112,1,64", "y = Conv(x, w)", w=weight.astype(np.float32))


def strided(stride):
    return int8("1,1,1,640", f"y = Conv<strides=[1,{stride}]>(x, w)", w=(8, 1, 1, 32))


def pooled(settings):
    return int8(IMAGE, f"y = MaxPool<kernel_shape=[2,2], {settings}>(x)")


def mean_by_input(noop):
    return one(IMAGE, f"y = ReduceMean<noop_with_empty_axes={noop}>(x, a)", 18, a=ints(2, 3))


def linear(coordinates):
    return resize(f'mode="linear", coordinate_transformation_mode="{coordinates}"')


def long_residual(width):
    return int8(f"1,4,1,{width}", "c = Conv(x, w) y = Add(c, x)", w=(4, 4, 1, 1))


def normalised(before):
    return int8(IMAGE, f"{before} s = Add(m, c) y = Conv(s, w)", c=(8, 1, 1), w=(8, 8, 1, 1))


def conv(**options):
    return quantized(one(IMAGE, "c = Conv(x, w) y = Relu(c)", w=(8, 8, 3, 3)), **options)


def gated(shape):
    return int8(shape, "m = Mul(x, x) y = Conv<group=2>(m, w)", w=(8, 4, 1, 1))


def transposed(shape, order):
    return int8(shape, f"y = Transpose<perm=[{order}]>(x)")


EINSUM = int8("1,12", 'y = Einsum<equation="ij,jk->ik">(x, w)', w=(12, 8))
NEG = int8(IMAGE, "y = Neg(x)")
PRODUCT = "1,16,12; float[1,12,8] b", "y = MatMul(x, b)"
DENSE = "1,16,12", "y = MatMul(x, w)"
MEAN = "y = ReduceMean<axes=[2,3]>(x)"
ONE = np.ones(())
WAVELET, NOISE = 8 * np.sin(np.arange(448) / 20), np.random.default_rng(0).normal(0, 3, 448)
PROVIDER = "stm32mp25-vsinpu 6.1"

# The rule, the target, a model that draws it, and a near miss: another model, or None and another target.
TABLE = [
    ("n6-float-model", "stm32n6 2.2", one(IMAGE, "y = Relu(x)"), int8(IMAGE, "y = Relu(x)")),
    ("n6-not-quantized", "stm32n6 2.2", int8(IMAGE, "y = Sigmoid(x)", skip=["y"]), int8(IMAGE, "y = Sigmoid(x)")),
    ("n6-not-quantized", "stm32n6 2.2", conv(skip=["c", "y"]), conv(skip=["c"])),
    ("n6-float-constant", "stm32n6 2.1", *(int8(IMAGE, "y = PRelu(x, s)", skip, s=(8, 1, 1)) for skip in (["s"], []))),
    ("n6-unsigned-activations", "stm32n6 4.0", conv(dtype=np.uint8), conv()),
    ("n6-sub-constant-first", "stm32n6 2.1", *(int8(IMAGE, f"y = Sub({x})", c=ONE) for x in ("c, x", "x, c"))),
    ("n6-neg-returns-zero", "stm32n6 2.1", NEG, int8(IMAGE, "y = Mul(x, c)", c=-ONE)),
    ("n6-neg-returns-zero", "stm32n6 4.0", NEG, quantized(one(IMAGE, "y = Neg(x)"), zero_point=-128)),
    ("n6-neg-returns-zero", "stm32n6 2.2", NEG, None, "stm32n6 2.0"),
    ("n6-abs-zero-point", "stm32n6 2.1", *(quantized(one(IMAGE, "y = Abs(x)"), zero) for zero in (3, 0))),
    ("n6-div-variable", "stm32n6 2.1", int8(IMAGE, "y = Div(x, x)"), int8(IMAGE, "y = Div(x, c)", ["c"], c=ONE)),
    ("n6-selu", "stm32n6 3.0", int8(IMAGE, "y = Selu(x)"), None, "stm32n6 4.0"),
    ("n6-broadcast-both-ways", "stm32n6 2.1", *(int8(f"8,1; float[{b}] b", "y = Mul(x, b)") for b in ("1,8", "8,8"))),
    ("n6-matmul-two-variables", "stm32n6 4.0", int8(*PRODUCT), int8(*DENSE, w=(12, 8))),
    ("n6-257-input-channels", "stm32n6 2.2", pointwise(257), pointwise(256)),
    ("n6-prime-input-channels", "stm32n6 2.2", pointwise(251), pointwise(3)),
    ("n6-resize-mode", "stm32n6 2.2", resize('mode="linear"'), resize(FLOOR)),
    ("n6-depthwise-1d-stride-2", "stm32n6 4.0", depthwise("1,8,64", "2", [3]), depthwise(IMAGE, "2,2", [3, 3])),
    ("n6-relu-into-long-depthwise", "stm32n6 4.0", *(depthwise("1,8,64", "1", [k], "Relu") for k in (7, 5))),
    ("n6-residual-after-causal-slice", "stm32n6 4.0", residual(2), residual(1)),
    ("n6-constant-pad", "stm32n6 4.0", padded("MaxPool<kernel_shape=[2,2]>(a)"), padded("Conv(a, w)", w=(8, 8, 3, 3))),
    ("n6-constant-pad", "stm32n6 4.0", padded("MaxPool<kernel_shape=[2,2]>(a)"), None, "stm32n6 2.2"),
    ("n6-slice-open-end", "stm32n6 4.0", sliced(2**63 - 1), sliced(16)),
    ("n6-einsum", "stm32n6 4.0", EINSUM, int8(*DENSE, w=(12, 8))),
    ("n6-rank-5-transpose", "stm32n6 4.0", transposed("1,2,3,4,5", "0,2,3,4,1"), transposed(IMAGE, "0,2,3,1")),
    ("n6-bool-discards-quantization", "stm32n6 4.0", int8(IMAGE, "y = Equal(x, x)"), None, "stm32n6 2.2"),
    ("n6-dimension-too-long", "stm32n6 2.1", *(int8(f"1,{size}", "y = Relu(x)") for size in (65536, 65535))),
    ("n6-tensor-exceeds-on-chip", "stm32n6 4.0", *(int8(f"1,{size},1024", "y = Relu(x)") for size in (2817, 2816))),
    ("n6-wide-activations", "stm32n6 4.0", quantized(one(IMAGE, "y = Relu(x)", 21), dtype=np.int16), conv()),
    ("n6-reshape-vector-input", "stm32n6 4.0", *(int8(x, "y = Reshape(x, s)", s=ints(3, 1)) for x in ("3", "1,3"))),
    ("n6-grouped-pointwise-on-vector", "stm32n6 4.0", gated("1,8,1,1"), gated(IMAGE)),
    ("n6-large-software-output", "stm32n6 4.0", *(int8("1,64,1024", f"y = {op}(x)") for op in ("Softmax", "Relu"))),
    ("n6-mean-50x11-scrambled", "stm32n6 2.2", *(int8(f"1,8,{h},11", MEAN) for h in (50, 25))),
    ("n6-gemm-variable-bias", "stm32n6 4.0", *(int8("1,8", f"y = Gemm(x, w, {c})", w=(8, 8), c=(8,)) for c in "xc")),
    ("mp2-float-matmul-zeros", "stm32mp25 2.2", one(*PRODUCT), one(*DENSE, w=(12, 8))),
    ("mp2-float-matmul-zeros", "stm32mp23 2.2", one("16,12; float[12,8] b", PRODUCT[1]), int8(*PRODUCT)),
    ("mp2-matmul-rank-5", "stm32mp25 2.2", *(int8(x, "y = MatMul(x, x)") for x in ("1,2,3,4,4", "2,3,4,4"))),
    ("mp2-per-channel-weights", "stm32mp25 2.2", conv(per_channel=True), conv()),
    ("mp2-float16-overflow", "stm32mp25 2.2", *(one(IMAGE, "y = Add(x, c)", c=floats(c)) for c in (-1e9, -np.inf))),
    ("n6-residual-after-causal-slice", "stm32n6 4.1", *(residual(d, "sum = Add(x, s) y = Relu(sum)") for d in (2, 1))),
    ("n6-concat-shared-input", "stm32n6 4.0", skip_connection(16), skip_connection(8)),
    ("n6-split-inner-axis", "stm32n6 4.0", split(2, 8, 8), split(1, 4, 4)),
    ("n6-not-quantized", "stm32n6 4.0", *(int8(IMAGE, f"t = {op}(x) y = Relu(t)", "x") for op in ("Exp", "Transpose"))),
    ("n6-wide-codes-not-importable", "stm32n6 2.1", quantized(one(IMAGE, "y = Relu(x)", 21), dtype=np.int16), conv()),
    ("n6-prelu-variable-slope", "stm32n6 2.2", *(int8("1,8", f"y = PRelu(x, {s})", s=(8,)) for s in "xs")),
    ("n6-long-smooth-filter", "stm32n6 2.2", filter_bank(WAVELET), filter_bank(NOISE)),
    ("mp2-dimension-too-long", "stm32mp25 2.2", *(int8(f"1,{size}", "y = Relu(x)") for size in (65536, 65535))),
    ("mp2-quantized-input-scaling", "stm32mp25 2.2", *(normalised(f"m = {op}") for op in ("Mul(x, c)", "Relu(x)"))),
    ("vsinpu-old-operator", PROVIDER, one("1,8", "y = Pad<pads=[0,1,0,1]>(x)", 10), one("1,8", "y = Relu(x)", 10)),
    ("vsinpu-per-channel-weights", PROVIDER, conv(per_channel=True), conv()),
    ("vsinpu-gather-int64", PROVIDER, *(one(f"4,8; {kind}[2] i", "y = Gather(x, i)") for kind in ("int64", "int32"))),
]  # fmt: skip
# The same, for rules that `fix` must cure.
CURABLE = [
    ("n6-abs-ignores-zero-point", "stm32n6 2.2", *(quantized(one(IMAGE, "y = Abs(x)"), zero) for zero in (3, 0))),
    ("n6-conv-long-stride", "stm32n6 2.2", strided(16), strided(4)),
    ("n6-broadcast-second-operand", "stm32n6 2.2", *(int8(IMAGE, "y = Sub(x, c)", c=c) for c in ((8, 1, 1), ONE))),
    ("n6-concat-first-axis", "stm32n6 2.2", *(int8("1,8", f"y = Concat<axis={axis}>(x, x)") for axis in (0, 1))),
    ("n6-gather-first-axis", "stm32n6 2.2", int8("4,8", "y = Gather(x, i)", i=ints(1)), conv()),
    ("n6-flatten-batch", "stm32n6 2.2", *(int8(IMAGE, f"y = Flatten<axis={axis}>(x)") for axis in (2, 1))),
    ("n6-pool-dilated", "stm32n6 2.2", pooled("dilations=[2,2]"), pooled("dilations=[1,1]")),
    ("n6-pool-storage-order", "stm32n6 2.2", pooled("storage_order=1"), pooled("storage_order=0")),
    ("n6-reduce-noop", "stm32n6 2.2", *(quantized(mean_by_input(noop)) for noop in (1, 0))),
    ("mp2-matmul-depth-1", "stm32mp25 2.2", *(int8(f"4,16,{k}", "y = MatMul(x, w)", w=(k, 8)) for k in (1, 2))),
    ("mp2-conv-add-long-row", "stm32mp25 2.2", long_residual(8192), long_residual(8191)),
    ("mp2-long-sum", "stm32mp25 2.2", *(one(f"1,2,{n}", "y = ReduceSum(x, a)", a=ints(2)) for n in (24001, 512))),
    ("vsinpu-no-builder", PROVIDER, int8(IMAGE, "y = ConvTranspose<strides=[2,2]>(x, w)", w=(8, 8, 2, 2)), conv()),
    ("vsinpu-pool-dilations", PROVIDER, pooled("dilations=[1,1]"), pooled("strides=[2,2]")),
    ("vsinpu-uneven-split", PROVIDER, split(1, 3, 5), split(1, 4, 4)),
    ("vsinpu-pad-form", PROVIDER, *(one("1,8", "y = Pad(x, p)", p=ints(0, pad, 0, 0)) for pad in (-1, 1))),
    ("vsinpu-resize-by-sizes", PROVIDER, one(IMAGE, 'y = Resize(x, "", "", s)', s=ints(1, 8, 32, 32)), resize(FLOOR)),
    ("vsinpu-resize-form", PROVIDER, resize('mode="cubic"'), resize('mode="linear"')),
    ("vsinpu-resize-misread", PROVIDER, linear("pytorch_half_pixel"), linear("half_pixel")),
    ("vsinpu-mean-axes-input", PROVIDER, mean_by_input(0), one(IMAGE, MEAN)),
    ("vsinpu-gemm-bias", PROVIDER, *(one("4,8", "y = Gemm(x, w, c)", w=(8, 6), c=c) for c in ((4, 6), (6,)))),
    ("vsinpu-matmul-vectors", PROVIDER, *(one("8", "y = MatMul(x, w)", w=w) for w in ((8,), (8, 2)))),
]  # fmt: skip


@pytest.mark.parametrize("row", TABLE + CURABLE, ids=lambda row: f"{row[0]} {row[1]}")
def test_rule_and_near_miss(row):
    assert_only_first_draws(*row)


@pytest.mark.parametrize("row", CURABLE, ids=lambda row: row[0])
def test_fix_cures_it(row, tmp_path):
    rule, (chip, sdk), path = row[0], row[1].split(), tmp_path / "model.onnx"
    onnx.save(row[2], path)
    result = run_cli(
        "fix", path, "-t", chip, "--sdk", sdk, "-o", tmp_path / "out.onnx", "--suspicions", "--whole", "--json"
    )
    assert rule not in json.dumps(json.loads(result.stdout)["after"]["nodes"])
    assert result.exit_code == 0


def test_a_long_smooth_filter_is_cured_only_by_shorter_sums(tmp_path):
    onnx.save(filter_bank(WAVELET / 16), tmp_path / "model.onnx")
    np.savez(tmp_path / "inputs.npz", x=np.random.default_rng(0).normal(0, 0.3, (4, 1, 112, 1, 64)).astype(np.float32))
    options = "--suspicions", "--inputs", tmp_path / "inputs.npz", "-o", tmp_path / "out.onnx"
    run_cli("fix", tmp_path / "model.onnx", "-t", "stm32n6", *options)
    assert [node.op_type for node in onnx.load(tmp_path / "out.onnx").graph.node].count("Conv") == 4


def test_a_symbolic_batch_keeps_a_model_from_the_provider_until_it_is_pinned(tmp_path):
    onnx.save(one("N,8", "y = Relu(x)"), tmp_path / "model.onnx")
    result = run_cli("fix", tmp_path / "model.onnx", "-t", "vsinpu", "--shape", "x=1x8", "-o", tmp_path / "out.onnx")
    assert "vsinpu-symbolic-input" in run_cli("check", tmp_path / "model.onnx", "-t", "vsinpu").stdout
    assert (result.exit_code, run_cli("check", tmp_path / "out.onnx", "-t", "vsinpu").exit_code) == (0, 0)


def test_the_provider_is_run_only_through_a_runner(tmp_path):
    onnx.save(conv(), tmp_path / "model.onnx")
    result = run_cli("check", tmp_path / "model.onnx", "-t", "stm32mp25-vsinpu", "--run")
    assert (result.exit_code, "--runner" in result.stderr) == (3, True)


def test_a_float_model_is_told_once_and_shown_what_would_remain():
    result = checked(one(IMAGE, "c = Conv(x, w) r = Sigmoid(c) y = Softmax(r)", w=(8, 8, 3, 3)), "stm32n6 4.0")
    assert [finding.rule for finding in findings(result)] == ["n6-float-model", "n6-softmax"]
    assert [node.placement for node in result.nodes] == ["cpu"] * 3
    assert [node.placement_once_cured for node in result.nodes] == ["npu", "npu", "cpu"]


def test_the_working_form_of_one_minus_x_takes_two_arithmetic_units():
    result = checked(int8("1,1,1,32", "m = Mul(x, c) y = Add(d, m)", c=-ONE, d=np.ones((1, 1, 1, 32))), "stm32n6 2.1")
    assert not findings(result)
    assert (result.units["ARITH"].uses, result.units["ARITH"].available) == (2, 4)


@pytest.mark.parametrize(("op", "on_cpu"), [("Softmax", 1), ("Elu", 3)])
def test_only_a_float_kernel_takes_its_q_and_dq_to_the_cpu(op, on_cpu):
    result = checked(int8(IMAGE, f"y = {op}(x)"), "stm32n6 4.0")
    assert sum(node.placement == "cpu" for node in result.nodes) == on_cpu


def test_a_hybrid_operator_is_slow_but_whole():
    result = checked(resize(FLOOR), "stm32n6 4.0")
    assert [(node.placement, node.findings[0].kind) for node in result.nodes if node.findings] == [("hybrid", "slow")]
    assert result.whole


def test_the_cure_for_a_float_matmul_runs_on_the_gpu():
    body = "a = Unsqueeze(x, two) c = Unsqueeze(b, one) m = Mul(a, c) y = ReduceSum<keepdims=0>(m, last)"
    result = checked(one("1,16,12; float[1,8,12] b", body, one=ints(1), two=ints(2), last=ints(3)), "stm32mp25 2.2")
    assert [node.placement for node in result.nodes[2:]] == ["gpu", "gpu"]
    assert (result.ok, result.whole, result.whole_because) == (True, False, "on-gpu")


@needs_shared
def test_a_suspected_sum_does_not_break_up_its_normalisation():
    result = npufit.quantize(
        SHARED / "models/magika_v3_3.onnx", "stm32n6", shape={"bytes": (1, 2048)}, random_inputs=True
    )
    assert "norm-to-products" in result.rewrites and result.loss[0].snr_db > 15
