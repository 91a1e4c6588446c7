"""Conv, ConvTranspose and pools."""

import math
from functools import partial

import numpy as np
import onnx
from hypothesis import assume, given
from hypothesis import strategies as st

from npufit.graph import to_proto
from npufit.rewrites.registry import Grade
from tests.rewrites.arithmetic import briefly
from tests.rewrites.families import check_all, fewer, opsets, rewrites_in, single, table_tests
from tests.rewrites.harness import assert_same_results, op_types, quantized, rewritten
from tests.support import dims, graph

NAMES = rewrites_in("convolutions", "pools")
# The others keep the pool's windows, and with them the shape on which ONNX and the runtimes differ.
RESOLVE_CEIL_MODE = [name for name in NAMES if not name.startswith(("batch-", "window-", "pool-drop-"))]
ROUNDS_TWICE = {"conv-split-input-channels", "averagepool-to-cascade", "global-pool-in-two-stages"}
ROUNDS_TWICE |= {"conv-to-conv-transpose", "lppool-to-conv", "averagepool-to-matmul", "averagepool-axis-to-conv"}


@st.composite
def geometry(draw, ranks=(1, 2, 2, 2, 3), is_pool=False):
    """A plane, and attributes whose windows fit it."""
    rank = draw(st.sampled_from(ranks))

    def each(*choices):
        return draw(
            st.sampled_from(choices).map(lambda one: [one] * rank)
            | st.tuples(*[st.sampled_from(choices)] * rank).map(list)
        )

    kernel = each(1, 2, 3, 4, 5, 6, 7) if rank < 3 else each(1, 2, 3)
    settings = {"kernel_shape": kernel, "strides": each(1, 2, 3, 4), "dilations": each(1, 1, 1, 2, 3)}
    pads = settings["pads"] = [draw(st.integers(0, size - is_pool)) for size in kernel * 2]
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, settings["dilations"])]
    plane = [
        max(span - pads[at] - pads[at + rank], 1) + draw(st.integers(0, 24 // rank)) for at, span in enumerate(spans)
    ]
    if max(settings["dilations"]) == 1 and draw(st.integers(0, 4)) == 4:
        del settings["pads"]
        settings["auto_pad"] = draw(st.sampled_from(['"SAME_UPPER"', '"SAME_LOWER"']))
        settings["strides"] = list(map(min, settings["strides"], kernel))
    return plane, settings


def spelled(settings):
    return ", ".join(f"{key}={value}" for key, value in settings.items())


def due_for_windows(settings, batch):
    return {
        "batch-to-branches batch-to-channels": batch > 1,
        "window-1d-to-2d": len(settings["kernel_shape"]) == 1,
        "window-explicit-attributes": "auto_pad" in settings,
    }


@fewer
@given(
    geometry(),
    st.sampled_from([(1, 1, 1), (1, 3, 2), (2, 2, 3), (4, 1, 1), (3, 1, 2)]),
    st.sampled_from([1, 1, 2]),
    st.booleans(),
    opsets,
    st.booleans(),
)
def test_conv(layout, channels, batch, has_bias, opset, is_quantized):
    (plane, settings), (groups, inputs, outputs) = layout, channels
    call = f"Conv<{spelled(settings)}, group={groups}>(x, w{', b' * has_bias})"
    weights = {"w": (groups * outputs, inputs, *settings["kernel_shape"]), "b": (groups * outputs,)}
    kernel, strides, is_plain = settings["kernel_shape"], settings["strides"], not is_quantized
    due = due_for_windows(settings, batch) | {
        "conv-groups-to-dense conv-groups-to-branches": groups > 1,
        "conv-add-zero-channels": groups == 1,
        "conv-multiplier-to-depthwise": groups > 1 == inputs and outputs > 1,
        "conv-depthwise-to-groups": groups == 4,
        "conv-depthwise-to-mul-add": inputs == outputs == 1 and is_plain,
        "conv-bias-to-add": has_bias and is_plain,
        "conv-to-matmul": groups == 1 or is_plain,
        "conv-to-pointwise": max(*kernel, *strides) > 1,
        "conv-kernel-to-tiles": max(kernel) > 3,
        "conv-kernel-to-odd-square": len(set(kernel)) > 1 or kernel[0] % 2 == 0,
        "conv-dilation-to-kernel": max(settings["dilations"]) == 2,
        "conv-3d-to-2d": len(plane) == 3,
        "stride-to-slices": max(strides) > 1,
    }
    original = single((batch, groups * inputs, *plane), call, opset, **weights)
    check_all(original, NAMES, due, is_quantized, ROUNDS_TWICE)


@fewer
@given(
    geometry(is_pool=True),
    st.sampled_from([(1, 3, 2), (2, 2, 3), (4, 1, 1)]),
    st.integers(1, 2),
    st.data(),
    opsets,
    st.booleans(),
)
def test_conv_transpose(layout, channels, batch, data, opset, is_quantized):
    (plane, settings), (groups, inputs, outputs) = layout, channels
    if "pads" in settings:
        settings["output_padding"] = [data.draw(st.integers(0, stride - 1)) for stride in settings["strides"]]
        plane = [size + kernel for size, kernel in zip(plane, settings["kernel_shape"])]
    weights = {"w": (groups * inputs, outputs, *settings["kernel_shape"]), "b": (groups * outputs,)}
    original = single(
        (batch, groups * inputs, *plane),
        f"ConvTranspose<{spelled(settings)}, group={groups}>(x, w, b)",
        opset,
        **weights,
    )
    strides = settings["strides"]
    due = due_for_windows(settings, batch) | {
        "conv-transpose-to-zero-stuffing": True,
        "conv-transpose-to-interleaving": max(strides) > 1,
        "conv-transpose-to-depth-to-space": len(strides) == 2 and strides[0] == strides[1] > 1,
        "conv-groups-to-dense conv-groups-to-branches": groups > 1,
        "conv-bias-to-add": not is_quantized,
    }
    check_all(original, NAMES, due, is_quantized, ROUNDS_TWICE)


@fewer
@given(
    geometry(is_pool=True),
    st.sampled_from(["MaxPool", "AveragePool", "MaxPool", "AveragePool", "LpPool"]),
    st.integers(0, 1),
    st.integers(0, 1),
    st.integers(1, 2),
    opsets,
    st.booleans(),
)
def test_pool(layout, op_type, ceil_mode, counts_padding, batch, opset, is_quantized):
    plane, settings = layout
    settings["ceil_mode"] = ceil_mode
    if op_type == "AveragePool":
        settings["count_include_pad"] = counts_padding
        if opset < 19:
            del settings["dilations"]
    if op_type == "LpPool":
        settings["p"], opset = 1 + batch + counts_padding, 18
    # A dilated window could step over a short input altogether.
    assume(all(size >= dilation for size, dilation in zip(plane, settings.get("dilations", ()))))
    original = single((batch, 2, *plane), f"{op_type}<{spelled(settings)}>(x)", opset)
    names = NAMES if is_consistent(original) else RESOLVE_CEIL_MODE
    is_maximum, is_dilated = op_type == "MaxPool", max(settings.get("dilations", [1])) > 1
    due = {
        "maxpool-to-max-of-slices maxpool-to-reduce": is_maximum,
        "stride-to-slices": is_maximum and not is_dilated and max(settings["strides"]) > 1,
        "pool-ceil-to-padding": is_maximum and not is_dilated and ceil_mode,
        "averagepool-to-matmul averagepool-axis-to-conv": op_type == "AveragePool",
        "averagepool-to-conv": op_type == "AveragePool" and len(plane) == 1,
        "lppool-to-conv": op_type == "LpPool",
    }
    if names is NAMES and op_type != "LpPool":
        due |= due_for_windows(settings, batch)
    check_all(original, names, due, is_quantized, ROUNDS_TWICE)


def is_consistent(pool):
    """Before opset 22, ONNX's shape inference counts a last window that starts in the padding. Runtimes drop it."""
    try:
        onnx.checker.check_model(to_proto(pool), full_check=True)
    except onnx.shape_inference.InferenceError:
        return False
    return True


@fewer
@given(
    st.lists(st.integers(1, 23), min_size=1, max_size=3),
    st.sampled_from(["Max", "Average"]),
    st.integers(1, 2),
    opsets,
    st.booleans(),
)
def test_global_pool(plane, kind, batch, opset, is_quantized):
    due = {
        "global-pool-to-reduce global-pool-to-window": True,
        "global-maxpool-to-cascade": kind == "Max",
        "global-average-to-matmul": kind == "Average",
        "global-pool-at-rank-4": len(plane) != 2,
        "global-pool-in-two-stages": math.prod(plane) > 64,
        "batch-to-branches batch-to-channels": batch > 1,
    }
    check_all(single((batch, 3, *plane), f"Global{kind}Pool(x)", opset), NAMES, due, is_quantized, ROUNDS_TWICE)


def drawn_examples(draw):
    """For the rewrites that need more luck than the tests above have: (graph text, input shape, weights) by id."""
    c, k, stride = (draw(st.integers(2, 3)) for _ in range(3))
    h, w = (draw(st.integers(5, 9)) for _ in range(2))
    image, square, strides = (1, c, h, w), f"kernel_shape=[{k},{k}]", f"strides=[{stride},{stride}]"
    pads = [1, *(draw(st.integers(0, 1)) for _ in range(3))]
    padded = f"[culprit] y = AveragePool<{square}, {strides}, pads={pads}, ceil_mode={draw(st.integers(0, 1))}>(x)"
    tiled = f"[culprit] y = AveragePool<kernel_shape=[{2 * k},{2 * k}], strides=[{2 * k},{2 * k}]>(x)"
    strided, pooled = f"[culprit] t = Conv<{strides}>(x, w)", "[culprit] y = GlobalAveragePool(x)"
    averages = ["averagepool-to-conv", "averagepool-to-scaled-conv", "averagepool-to-unpadded-pools"]
    averages += ["averagepool-to-matmul", "averagepool-axis-to-conv"]
    return dict.fromkeys(averages, (padded, image, {})) | {
        "averagepool-to-cascade": (tiled, (1, c, h + k, w + k), {}),
        "pool-to-global-pool": (f"[culprit] y = MaxPool<kernel_shape=[{h},{w}], {strides}>(x)", image, {}),
        "global-average-to-matmul": (pooled, image, {}),
        "global-pool-in-two-stages": (pooled, (1, c, h + 4, w + 4), {}),
        "lppool-to-conv": (f"[culprit] y = LpPool<{square}, p={stride}, pads={pads}>(x)", image, {}),
        "maxpool-by-enlarging": (f"[culprit] y = MaxPool<kernel_shape=[2,2], pads={pads}>(x)", image, {}),
        "maxpool-drop-indices": (f"[culprit] y, i = MaxPool<{square}, {strides}>(x)", image, {}),
        "pool-drop-dilations": (f"[culprit] y = MaxPool<{square}, {strides}, dilations=[1,1]>(x)", image, {}),
        "conv-over-plane-to-pointwise": (f"[culprit] y = Conv<group={c}>(x, w)", image, {"w": (c * k, 1, h, w)}),
        "conv-split-input-channels": ("[culprit] y = Conv(x, w)", (1, 20 * h, w), {"w": (c, 20 * h, k)}),
        "conv-kernel-to-tiles": (f"[culprit] y = Conv<pads={pads}>(x, w)", image, {"w": (2, c, k + 2, 5)}),
        "conv-stride-to-channels": (f"{strided} y = Relu(t)", image, {"w": (2, c, k + 2, 4)}),
        "stride-to-maxpool": (f"{strided} y = Relu(t)", image, {"w": (2, c, k, k)}),
        "conv-stride-to-next-pointwise": (
            f"{strided} r = Tanh(t) y = Conv(r, v)",
            image,
            {"w": (2, c, k, k), "v": (3, 2, 1, 1)},
        ),
        "relu-before-conv-at-rank-4": ("t = Relu(x) [culprit] y = Conv(t, w)", (1, c, w), {"w": (2, c, k)}),
        "conv-transpose-to-depth-to-space": (
            f"[culprit] y = ConvTranspose<{strides}, pads={pads}>(x, w)",
            image,
            {"w": (c, 2, k, k)},
        ),
    }


@briefly
@given(st.data(), opsets)
def test_particular_forms(data, opset):
    for name, (text, shape, weights) in drawn_examples(data.draw).items():
        original = graph(f"(float[{dims(shape)}] x) => (y) {{ {text} }}", opset, **weights)
        rewritten(original, name)


def conv(settings="", x=(1, 4, 9, 9), w=(4, 4, 3, 3), op_type="Conv", bias=True):
    call = f"{op_type}{f'<{settings}>' if settings else ''}(x, w{', b' * bias})"
    return partial(single, x, call, w=w, b=(4,))


def pool(kind, settings, x=(1, 2, 12, 12)):
    return partial(single, x, f"{kind}Pool{f'<{settings}>' if settings else ''}(x)")


def after_depthwise(rest, w=(4, 4, 1)):
    text = f"(float[1,4,21] x) => (y) {{ [culprit] t = Conv<group=4, strides=[2], pads=[1,1]>(x, d) {rest} }}"
    return partial(graph, text, d=(4, 1, 3), w=w)


def with_indices(outputs):
    return partial(graph, f"(float[1,1,4,4] x) => ({outputs}) {{ [culprit] y, i = MaxPool<kernel_shape=[2,2]>(x) }}")


def before_conv(activation):
    text = f"(float[1,4,20] x) => (y) {{ t = {activation}(x) [culprit] y = Conv<group=4>(t, w) }}"
    return partial(graph, text, w=(4, 1, 7))


def in_qdq(make):
    return lambda: quantized(make())


PLAIN, STRIDED, PADDED = conv(), conv("strides=[2,1]"), conv("pads=[1,1,1,1]")
DEPTHWISE, GROUPED = conv("group=4", w=(4, 1, 3, 3)), conv("group=2", w=(4, 2, 3, 3))
POINTWISE, BATCHED = conv(w=(4, 4, 1, 1)), conv(x=(3, 4, 5, 5))
DECONV, DECONV_STRIDE_1 = conv("strides=[2,2]", op_type="ConvTranspose"), conv(op_type="ConvTranspose")
MAX_5 = pool("Max", "kernel_shape=[5,5], pads=[2,2,2,2]")
MAX_2, MAX_LONG = pool("Max", "kernel_shape=[2,2], strides=[2,2]"), pool("Max", "kernel_shape=[65]", (1, 1, 70))
CEIL = pool("Average", "kernel_shape=[3,3], strides=[2,2], ceil_mode=1")
TILED, LONG = pool("Average", "kernel_shape=[4,4], strides=[4,4]"), pool("Average", "kernel_shape=[2]", (1, 1, 5000))
GLOBAL, EMPTY = pool("GlobalAverage", ""), pool("GlobalMax", "", (0, 2, 3, 3))
TABLE = {
    "window-1d-to-2d": (conv(x=(1, 4, 9), w=(4, 4, 3)), "Conv", PLAIN, "not 1-D"),
    "window-explicit-attributes": (
        conv('auto_pad="SAME_LOWER"'),
        "Conv",
        conv("kernel_shape=[3,3], strides=[1,1], pads=[0,0,0,0]"),
        "already",
    ),
    "stride-to-slices": (STRIDED, "Conv Slice Concat", PLAIN, "no stride"),
    "stride-to-maxpool": (STRIDED, "Conv MaxPool", PLAIN, "no stride"),
    "padding-to-concat": (PADDED, "Concat Conv", CEIL, "does not count"),
    "padding-to-pad": (PADDED, "Pad Conv", PLAIN, "no window reaches"),
    "padding-to-symmetric": (conv("pads=[0,0,1,1]"), "Conv Slice", PADDED, "same on both sides"),
    "batch-to-branches": (BATCHED, "Split Conv Concat", PLAIN, "batch is 1"),
    "batch-to-channels": (BATCHED, "Conv", PLAIN, "batch is 1"),
    "conv-kernel-to-odd-square": (conv(w=(4, 4, 1, 4)), "Conv", PLAIN, "already"),
    "conv-crop-kernel": (conv("pads=[3,3,3,3]", (1, 4, 2, 2), (4, 4, 7, 7)), "Conv", PADDED, "every tap"),
    "conv-dilation-to-kernel": (conv("dilations=[2,3]"), "Conv", PLAIN, "no dilation"),
    "conv-to-pointwise": (PLAIN, "Slice Concat Conv", POINTWISE, "already"),
    "conv-kernel-to-tiles": (conv(x=(1, 4, 12, 12), w=(4, 4, 9, 9)), "Slice Concat Conv", PLAIN, "at most 3x3"),
    "conv-stride-to-channels": (STRIDED, "Slice Concat Conv", PLAIN, "no stride"),
    "conv-over-plane-to-pointwise": (conv("group=4", (1, 4, 7, 7), (4, 1, 7, 7)), "Conv", PLAIN, "does not cover"),
    "conv-3d-to-2d": (conv(x=(1, 4, 4, 4, 4), w=(4, 4, 3, 3, 3)), "Slice Conv Concat", PLAIN, "not 3-D"),
    "conv-stride-to-next-pointwise": (
        after_depthwise("r = Relu(t) y = Conv(r, w)"),
        "Conv Relu",
        after_depthwise("y = Conv(t, w)", (4, 4, 3)),
        "no 1x1",
    ),
    "relu-before-conv-at-rank-4": (before_conv("Relu"), "Relu Conv", before_conv("Tanh"), "after a Relu"),
    "conv-groups-to-dense": (GROUPED, "Conv", PLAIN, "one group"),
    "conv-depthwise-to-groups": (DEPTHWISE, "Conv", GROUPED, "not depthwise"),
    "conv-groups-to-branches": (GROUPED, "Split Conv Concat", PLAIN, "one group"),
    "conv-multiplier-to-depthwise": (
        conv("group=2", (1, 2, 5, 5), (4, 1, 3, 3)),
        "Concat Conv",
        DEPTHWISE,
        "multiplier",
    ),
    "conv-add-zero-channels": (PLAIN, "Concat Conv", GROUPED, "several groups"),
    "conv-split-input-channels": (conv(x=(1, 257, 1, 9), w=(4, 257, 1, 1)), "Slice Conv Add", PLAIN, "few input"),
    "conv-bias-to-add": (PLAIN, "Conv Add", in_qdq(PLAIN), "rounded"),
    "conv-to-matmul": (POINTWISE, "Transpose MatMul Add", in_qdq(GROUPED), "rounded"),
    "conv-depthwise-to-mul-add": (DEPTHWISE, "Slice Mul Add", GROUPED, "not depthwise"),
    "conv-to-conv-transpose": (PADDED, "ConvTranspose", STRIDED, "has a stride"),
    "conv-transpose-to-zero-stuffing": (
        DECONV,
        "Pad Conv",
        conv("pads=[0,0,9,0], strides=[2,2]", (1, 4, 1, 9), op_type="ConvTranspose"),
        "empty|not static",
    ),
    "conv-transpose-to-depth-to-space": (DECONV, "Conv DepthToSpace Slice", DECONV_STRIDE_1, "no stride"),
    "conv-transpose-to-interleaving": (DECONV, "Conv Transpose Slice", DECONV_STRIDE_1, "no stride"),
    "maxpool-to-cascade": (MAX_5, "MaxPool", MAX_2, "already"),
    "maxpool-to-max-of-slices": (MAX_5, "Slice Concat Max", MAX_LONG, "too long"),
    "maxpool-to-disjoint-pools": (pool("Max", "kernel_shape=[2,2]"), "Slice Concat MaxPool", MAX_2, "already"),
    "maxpool-by-enlarging": (pool("Max", "kernel_shape=[2,2], pads=[1,0,0,1]"), "Resize MaxPool", MAX_2, "at stride 1"),
    "lppool-to-conv": (
        pool("Lp", "kernel_shape=[3,3], p=3"),
        "Abs Pow Conv",
        partial(graph, "(float16[1,1,4] x) => (y) { [culprit] y = LpPool<kernel_shape=[2]>(x) }"),
        "overflow",
    ),
    "conv-stride-to-transpose": (conv("strides=[16]", (1, 4, 96), (4, 4, 32)), "Transpose Conv", PLAIN, "no stride"),
    "maxpool-to-reduce": (MAX_2, "ReduceMax", MAX_LONG, "too long"),
    "maxpool-drop-indices": (with_indices("y"), "MaxPool", with_indices("y, i"), "are used"),
    "pool-drop-dilations": (
        pool("Max", "kernel_shape=[2,2], dilations=[1,1]"),
        "MaxPool",
        pool("Max", "kernel_shape=[2,2], dilations=[2,1]"),
        "is dilated",
    ),
    "pool-ceil-to-padding": (
        CEIL,
        "AveragePool",
        pool("Average", "kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1, count_include_pad=1"),
        "overhang",
    ),
    "averagepool-to-cascade": (TILED, "AveragePool", CEIL, "padded"),
    "averagepool-to-conv": (
        CEIL,
        "Slice Conv Concat",
        pool("Average", "kernel_shape=[9,9], pads=[4,4,4,4]"),
        "too many",
    ),
    "averagepool-to-scaled-conv": (CEIL, "Conv Mul", TILED, "one divisor"),
    "averagepool-to-unpadded-pools": (CEIL, "Slice AveragePool Concat", TILED, "no window reaches"),
    "averagepool-to-matmul": (CEIL, "Transpose MatMul", LONG, "too long"),
    "averagepool-axis-to-conv": (CEIL, "Conv", LONG, "too long"),
    "global-pool-in-two-stages": (
        pool("GlobalAverage", "", (1, 2, 1, 1031)),
        "Concat GlobalAveragePool Mul",
        pool("GlobalMax", "", (1, 2, 7, 7)),
        "small",
    ),
    "global-pool-at-rank-4": (pool("GlobalMax", "", (1, 2, 12)), "GlobalMaxPool", GLOBAL, "already"),
    "global-pool-to-reduce": (GLOBAL, "ReduceMean", EMPTY, "empty"),
    "global-pool-to-window": (GLOBAL, "AveragePool", EMPTY, "empty"),
    "global-maxpool-to-cascade": (pool("GlobalMax", ""), "MaxPool", EMPTY, "empty"),
    "global-average-to-matmul": (
        GLOBAL,
        "MatMul",
        partial(graph, "(float16[1,1,200,200] x) => (y) { [culprit] y = GlobalAveragePool(x) }"),
        "16 bits",
    ),
    "pool-to-global-pool": (pool("Average", "kernel_shape=[12,12]"), "GlobalAveragePool", TILED, "not the whole"),
}
test_example_and_near_miss = table_tests(NAMES, TABLE)


def test_moving_the_stride_keeps_every_code():
    original = quantized(after_depthwise("r = Relu(t) y = Conv(r, w)")())
    result = rewritten(original, "conv-stride-to-next-pointwise")
    assert [op.attrs["strides"] for op in result.ops() if op.type == "Conv"] == [(1,), (2,)]
    assert_same_results(original, result, Grade.EXACT)


def test_zero_channels_keep_every_code_and_share_the_grid():
    original = quantized(conv(x=(1, 257, 1, 9), w=(4, 257, 1, 1))())
    result = rewritten(original, "conv-add-zero-channels")
    joined, _ = result.ops()
    assert joined.output.shape[1] == 264 and joined.inputs[1].quant.same_as(joined.inputs[0].quant)
    assert_same_results(original, result, Grade.EXACT)


def test_cascades_use_only_small_square_pools():
    for settings, count in (("kernel_shape=[13,13], pads=[6,6,6,6]", 6), ("kernel_shape=[8,8], strides=[8,8]", 3)):
        result = rewritten(pool("Max", settings, (1, 2, 16, 16))(), "maxpool-to-cascade")
        assert op_types(result) == {"MaxPool": count}
        assert max(np.max(op.attrs["kernel_shape"]) for op in result.ops()) <= 3
