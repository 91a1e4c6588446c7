"""Operators that only move data, and views of a lower rank."""

import math
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.rewrites.arithmetic import assert_same_on, briefly
from tests.rewrites.families import check_all, fewer, ints, opsets, rewrites_in, single, table_tests
from tests.rewrites.harness import op_types, rewritten
from tests.support import dims, graph

NAMES = [name for name in rewrites_in("layout") if name not in rewrites_in("resize")]
shapes = st.lists(st.integers(1, 5), min_size=1, max_size=6) | st.lists(st.integers(1, 40), min_size=1, max_size=2)


@fewer
@given(shapes, st.data(), opsets, st.booleans())
def test_transpose(shape, data, opset, is_quantized):
    perm = data.draw(st.permutations(range(len(shape))))
    moved = [axis for axis in perm if shape[axis] > 1]
    due = {
        "transpose-to-slices": True,
        "transpose-to-gather": perm != sorted(perm),
        "transpose-to-plane-swaps move-at-rank-4": len(shape) != 4,
        "relabel-to-reshape": moved == sorted(moved),
    }
    check_all(single(shape, f"Transpose<perm={perm}>(x)", opset), NAMES, due, is_quantized)


@fewer
@given(
    st.tuples(*[st.integers(1, 3)] * 4), st.integers(2, 3), st.sampled_from(["DCR", "CRD", None]), opsets, st.booleans()
)
def test_depth_moves(sizes, block, mode, opset, is_quantized):
    batch, depth, height, width = sizes
    if mode:
        original = single(
            (batch, depth * block**2, height, width), f'DepthToSpace<blocksize={block}, mode="{mode}">(x)', opset
        )
    else:
        original = single((batch, depth, height * block, width * block), f"SpaceToDepth<blocksize={block}>(x)", opset)
    due = {
        "transpose-to-plane-swaps transpose-to-slices transpose-to-gather": True,
        "depth-move-to-transpose depth-move-to-conv": True,
        "depth-to-space-other-mode depth-to-space-after-conv": mode,
    }
    check_all(original, NAMES, due, is_quantized)


@fewer
@given(shapes, st.data(), opsets, st.booleans())
def test_slice(shape, data, opset, is_quantized):
    bounds = []
    for axis in data.draw(st.lists(st.integers(0, len(shape) - 1), min_size=1, max_size=3, unique=True)):
        start, step = (
            data.draw(st.integers(-shape[axis], shape[axis] - 1)),
            data.draw(st.sampled_from([1, 1, 2, 3, -1, -2])),
        )
        end = data.draw(st.sampled_from([2**63 - 1, start % shape[axis] + 3])) if step > 0 else -(2**63)
        bounds.append((start, end, axis - len(shape) * data.draw(st.integers(0, 1)), step))
    parameters = dict(zip("seat", (ints(*column) for column in zip(*bounds))))
    due = {
        "slice-to-gather slice-to-conv": True,
        "slice-one-axis-at-a-time": len(bounds) > 1,
        "slice-to-split": all(step == 1 for *_, step in bounds),
        "slice-steps-to-reshapes": any(step < 0 and start % shape[axis] > 1 for start, _, axis, step in bounds),
        "move-at-rank-4": len(shape) != 4,
    }
    check_all(single(shape, "Slice(x, s, e, a, t)", opset, **parameters), NAMES, due, is_quantized)


@fewer
@given(shapes, st.data(), st.sampled_from([13, 18]), st.booleans())
def test_split_and_concat(shape, data, opset, is_quantized):
    axis = data.draw(st.integers(0, len(shape) - 1))
    shape[axis] += 2
    text = f"(float[{dims(shape)}] x) => (a, b, c) {{ [culprit] a, b, c = Split<axis={axis}>(x, s) }}"
    due = {"split-to-slices slice-to-gather slice-to-conv": True, "move-at-rank-4": len(shape) != 4}
    check_all(graph(text, opset, s=ints(1, shape[axis] - 2, 1)), NAMES, due, is_quantized)
    parts = ["x", *data.draw(st.lists(st.sampled_from("xrc"), min_size=1, max_size=18))]
    text = f"(float[{dims(shape)}] x) => (y) {{ r = Relu(x) [culprit] y = Concat<axis={axis}>({', '.join(parts)}) }}"
    due = {
        "concat-to-pairs": len(parts) > 2,
        "concat-to-small-concats": len(parts) > 16,
        "concat-to-pad-add concat-to-matmul-add": len(parts) <= 16,
        "concat-on-channels": axis == len(shape) - 1,
    }
    check_all(graph(text, opset, c=tuple(shape)), NAMES, due)


@fewer
@given(
    shapes,
    st.sampled_from(["constant", "edge", "reflect", "wrap"]),
    st.sampled_from([0, 1.5]),
    st.data(),
    opsets,
    st.booleans(),
)
def test_pad(shape, mode, value, data, opset, is_quantized):
    lowest = -1 if mode == "constant" else 0
    pads = [data.draw(st.just(0) | st.integers(lowest * (size > 2), min(size - 1, 3))) for size in shape * 2]
    original = single(
        shape, f'Pad<mode="{mode}">(x, p, v)', 19 if mode == "wrap" else opset, p=ints(*pads), v=np.float32(value)
    )
    due = {
        "pad-to-concat pad-to-matmul": True,
        "pad-to-gather": mode != "constant",
        "pad-to-plain-pads": min(pads) < 0 or (mode == "constant" and value),
        "pad-on-height": len(shape) > 4 or (len(shape) > 2 and pads[0]),
    }
    check_all(original, NAMES, due, is_quantized and not value)


@fewer
@given(shapes, st.data(), st.sampled_from([(), (1,), (7,), (2, 3)]), opsets, st.booleans())
def test_gather(shape, data, form, opset, is_quantized):
    axis = data.draw(st.integers(0, len(shape) - 1))
    count = math.prod(form)
    indices = data.draw(st.lists(st.integers(-shape[axis], shape[axis] - 1), min_size=count, max_size=count))
    due = {
        "gather-to-slices gather-to-conv gather-to-matmul": True,
        "gather-positive-indices": min(indices) < 0,
        "gather-rows-of-a-matrix": (len(shape), axis, len(form)) != (2, 0, 1),
    }
    original = single(shape, f"Gather<axis={axis}>(x, i)", opset, i=ints(*indices).reshape(form))
    check_all(original, NAMES, due, is_quantized)


@fewer
@given(st.integers(1, 70), st.lists(st.integers(0, 4), min_size=1, max_size=5), st.integers(1, 5), st.integers(-3, 3))
def test_gather_with_a_repeating_pattern(length, pattern, step, shift):
    indices = (np.add.outer(np.arange(length // step + 1) * step, pattern).ravel() + shift).clip(0, length - 1)
    rewritten(single((2, length, 3), "Gather<axis=1>(x, i)", i=indices.astype(np.int64)), "gather-to-slices")


@fewer
@given(shapes, st.data(), st.sampled_from(["none", "add", "max"]), st.sampled_from([18, 21]))
def test_scatter_and_gather_nd(shape, data, reduction, opset):
    depth = data.draw(st.integers(1, len(shape)))
    picks = [data.draw(st.lists(st.integers(-size, -1), min_size=1, max_size=3, unique=True)) for size in shape[:depth]]
    indices = np.stack(np.meshgrid(*picks, indexing="ij"), -1).astype(np.int64)
    updates = dims((*indices.shape[:-1], *shape[depth:]))
    call = f'ScatterND<reduction="{reduction}">(x, i, u)'
    text = f"(float[{dims(shape)}] x, float[{updates}] u) => (y) {{ [culprit] y = {call} }}"
    check_all(
        graph(text, opset, i=indices), NAMES, {"scatter-to-concat": True, "scatter-to-gather": reduction == "none"}
    )
    check_all(single(shape, "GatherND(x, i)", opset, i=indices), NAMES, {"gather-elements-to-gather": True})


@fewer
@given(
    st.lists(st.sampled_from([(1, 1), (2, 2), (1, 4), (1, 3), (3, 3)]), min_size=1, max_size=6), opsets, st.booleans()
)
def test_expand_and_tile(pairs, opset, is_quantized):
    shape, wanted = zip(*pairs)
    due = {"expand-to-concat expand-to-gather expand-to-add expand-to-tile": True}
    check_all(single(shape, "Expand(x, s)", opset, s=ints(2, *wanted)), NAMES, due, is_quantized)
    due = {"expand-to-concat expand-to-gather": max(wanted[:4]) > 1, "relabel-to-reshape": max(wanted[:4]) == 1}
    check_all(single(shape[:4], "Tile(x, r)", opset, r=ints(*wanted[:4])), NAMES, due, is_quantized)


@fewer
@given(
    st.lists(st.sampled_from([(1, 1), (2, 2), (1, 3), (2, 1)]), min_size=1, max_size=7),
    st.sampled_from(["Add", "Sub", "Max"]),
    st.booleans(),
    st.booleans(),
    st.sampled_from([13, 18, 21]),
)
def test_elementwise_at_any_rank(pairs, op_type, is_constant, is_quantized, opset):
    a, b = zip(*pairs)
    second = "" if is_constant else f", float[{dims(b)}] b"
    text = f"(float[{dims(a)}] a{second}) => (y) {{ [culprit] y = {op_type}(a, b) }}"
    due = {
        "elementwise-down-to-rank-4": len(pairs) > 4,
        "elementwise-up-to-rank-4": len(pairs) < 4,
        "broadcast-by-concat": (1, 3) in pairs or ((2, 1) in pairs and not is_constant),
    }
    check_all(graph(text, opset, **({"b": b} if is_constant else {})), NAMES, due, is_quantized)


@fewer
@given(shapes, st.data(), st.sampled_from([14, 18]), st.booleans())
def test_runs_of_moves(shape, data, opset, is_quantized):
    perm = data.draw(st.permutations(range(len(shape))))
    axis, step = data.draw(st.integers(0, len(shape) - 1)), data.draw(st.integers(1, 2))
    steps = [
        "t = Reshape<allowzero=1>(x, s)",
        f"u = Transpose<perm={perm}>(t)",
        "v = Slice(u, b, e, a, k)",
        "w = Unsqueeze(v, a)",
        "y = Flatten(w)",
    ]
    at = data.draw(st.integers(0, len(steps) - 1))
    steps[at] = f"[culprit] {steps[at]}"
    start = data.draw(st.integers(0, shape[perm[axis]] - 1))
    weights = {"s": ints(*shape), "b": ints(start), "e": ints(99), "a": ints(axis), "k": ints(step)}
    original = graph(f"(float[1,{math.prod(shape)}] x) => (y) {{ {' '.join(steps)} }}", opset, **weights)
    due = {"moves-to-one-transpose": step == 1, "moves-to-slices": math.prod(shape) <= 512, "merge-reshapes": at >= 3}
    check_all(original, NAMES, due, is_quantized)


def one(call, x=(1, 4, 6, 6), opset=13, **weights):
    return partial(single, x, call, opset, **weights)


def body(text, x="1,4,6,6", **weights):
    return partial(graph, f"(float[{x}] x) => (y) {{ {text} }}", **weights)


def integers(call, **weights):
    return partial(graph, f"(int32[1,4,2,2] x) => (y) {{ [culprit] y = {call} }}", **weights)


def sliced(start, end, axis, step):
    return one("Slice(x, s, e, a, t)", s=ints(start), e=ints(end), a=ints(axis), t=ints(step))


def padded(mode="constant", pads=(0, 0, 1, 2, 0, 0, 2, 1), value=0):
    return one(f'Pad<mode="{mode}">(x, p, v)', p=ints(*pads), v=np.float32(value))


def scattered(indices, reduction="none"):
    text = f'(float[4,3] x, float[2,3] u) => (y) {{ [culprit] y = ScatterND<reduction="{reduction}">(x, i, u) }}'
    return partial(graph, text, 18, i=ints(*indices)[:, None])


def looked_up(table=(5, 3)):
    return partial(graph, "(int64[2,4] i) => (y) { [culprit] y = Gather(w, i) }", w=table)


def shuffled(view, perm, result):
    text = f"t = Reshape(x, v) [culprit] u = Transpose<perm={perm}>(t) y = Reshape(u, r)"
    return body(text, v=ints(*view), r=ints(*result))


def dense(x, depth, opset=13):
    text = "[culprit] t = Reshape(x, v) u = MatMul(t, w) y = Reshape(u, r)"
    return body(text, x, opset=opset, v=ints(-1, depth), w=(depth, 3), r=ints(1, -1, 3))


@fewer
@given(st.lists(st.integers(1, 5), min_size=1, max_size=4), st.booleans(), opsets)
def test_matmul_between_reshapes(shape, is_quantized, opset):
    check_all(dense(dims(shape), shape[-1], opset)(), NAMES, {"matmul-on-unmerged-rows": True}, is_quantized)


def gate(shape):
    return partial(graph, f"(float[1,2,8,12] x, float[{shape}] s) => (y) {{ [culprit] y = Mul(x, s) }}")


def drawn_examples(draw):
    """For the rewrites that need more luck than the tests above have: (graph text, input shape, weights) by id."""
    c, h, w, k = (draw(st.integers(2, 5)) for _ in range(4))
    image, sides = (1, c, h, w), [draw(st.integers(0, 2)) for _ in range(4)]
    plane_pads = {"p": ints(0, 0, *sides[:2], 0, 0, *sides[2:])}
    first, second = (draw(st.permutations(range(4))) for _ in range(2))
    shuffle = "t = Reshape(x, v) [culprit] u = Transpose<perm=[0,1,4,2,5,3]>(t) y = Reshape(u, r)"
    head = "t = Reshape(x, v) [culprit] u = Sigmoid(t) w = Mul(u, c) y = Reshape(w, r)"
    steps = {"s": ints(1, 0), "e": ints(99, 99), "a": ints(2, 3), "t": ints(k, 2)}
    return {
        "merge-transposes": (f"[culprit] t = Transpose<perm={first}>(x) y = Transpose<perm={second}>(t)", image, {}),
        "moves-to-depth-move": (
            shuffle,
            (1, c * k * k, h, w),
            {"v": ints(1, c, k, k, h, w), "r": ints(1, c, h * k, -1)},
        ),
        "moves-to-conv": (
            "t = Reshape(x, v) [culprit] u = Transpose<perm=[0,2,1,3]>(t) y = Reshape(u, r)",
            (1, (c + 1) * k, h, w),
            {"v": ints(1, k, c + 1, h * w), "r": ints(1, -1, h, w)},
        ),
        "chain-at-rank-4": (head, (1, c * k, h, w), {"v": ints(1, c, k, h, w), "c": (k, 1, w), "r": ints(1, -1, w)}),
        "reshape-to-squeeze": ("[culprit] y = Reshape(x, s)", image, {"s": ints(c, h, 1, w)}),
        "reshape-to-gather": ("[culprit] y = Reshape(x, s)", image, {"s": ints(h, 1, -1)}),
        "reshape-to-flatten": ("[culprit] y = Reshape(x, s)", image, {"s": ints(c, -1)}),
        "slice-steps-to-maxpool": ("[culprit] y = Slice(x, s, e, a, t)", (1, c, h, w + 1), steps),
        "concat-to-small-concats": (f"[culprit] y = Concat<axis={k - 2}>({', '.join('x' * (15 + k))})", image, {}),
        "pad-to-conv": ("[culprit] y = Pad(x, p, v)", image, {**plane_pads, "v": np.float32(k - 3)}),
        "pad-channels-to-conv": ("[culprit] y = Pad(x, p)", image, {"p": ints(0, sides[0], 0, 0, 0, k, 0, 0)}),
        "pad-into-conv": ("[culprit] t = Pad(x, p) y = Conv(t, w)", image, {**plane_pads, "w": (k, c, 2, 2)}),
        "pad-on-height": ("[culprit] y = Pad(x, p)", image, {"p": ints(0, k, *sides[:2], 0, 1, *sides[2:])}),
        "pad-to-plain-pads": ("[culprit] y = Pad(x, p)", image, {"p": ints(0, -1, *sides[:2], 0, 1, *sides[2:])}),
        "expand-to-resize": ("[culprit] y = Expand(x, s)", (c, 1, 1), {"s": ints(1, c, h * k, w * k)}),
        "expand-into-broadcast": ("[culprit] t = Expand(x, s) y = Sub(c, t)", (h, 1), {"s": ints(h, w), "c": (h, w)}),
    }


@briefly
@given(st.data(), opsets)
def test_particular_forms(data, opset):
    for name, (text, shape, weights) in drawn_examples(data.draw).items():
        rewritten(body(text, dims(shape), opset=opset, **weights)(), name)


@fewer
@given(st.lists(st.integers(1, 4), min_size=1, max_size=3), st.integers(1, 9), opsets)
def test_gather_with_indices_at_run_time(shape, rows, opset):
    original = graph(f"(int64[{dims(shape)}] i) => (y) {{ [culprit] y = Gather(w, i) }}", opset, w=(rows, 3))
    negative = np.resize(np.arange(-rows, rows), shape)
    for name in ("gather-indices-modulo", "gather-positive-indices", "gather-to-matmul"):
        assert_same_on(original, rewritten(original, name), i=negative)


SWAP, SAME = one("Transpose<perm=[0,2,1,3]>(x)"), one("Transpose<perm=[0,1,2,3]>(x)")
NO_VALUES = one("Transpose<perm=[1,0]>(x)", (0, 3))
TO_SPACE, NO_DEPTH = one("DepthToSpace<blocksize=2>(x)"), one("DepthToSpace<blocksize=2>(x)", (0, 4, 2, 2))
PLAIN, STEPPED, NOTHING = sliced(1, 4, 2, 1), sliced(1, 6, 2, 2), sliced(3, 3, 2, 1)
PAIR, MANY = one("Concat<axis=3>(x, x)"), one(f"Concat<axis=1>({', '.join('x' * 20)})")
PICKED, CROPPED = one("Gather<axis=1>(x, i)", i=ints(3, -4)), padded(pads=(0, 0, -6, 0, 0, 0, 1, 0))
SPREAD, KEPT = one("Expand(x, s)", (2, 1, 1), s=ints(1, 2, 8, 12)), one("Expand(x, s)", s=ints(1))
REGROUPED = one("Reshape(x, s)", s=ints(3, 48))
CHANNEL_SHUFFLE = shuffled((1, 2, 2, 6, 6), [0, 2, 1, 3, 4], (1, 4, 6, 6))
PIXEL_SHUFFLE = shuffled((1, 1, 2, 2, 6, 6), [0, 1, 4, 2, 5, 3], (1, 1, 12, 12))
HEAD = body(
    "t = Reshape(x, v) [culprit] u = Sigmoid(t) w = Mul(u, c) y = Reshape(w, r)",
    v=ints(1, 2, 2, 6, 6),
    c=(2, 1, 1, 6),
    r=ints(1, -1, 6),
)
TABLE = {
    "transpose-to-plane-swaps": (
        one("Transpose<perm=[1,3,0,2]>(x)", (2, 3, 4, 5)),
        "Transpose",
        one("Transpose<perm=[0,2,3,1]>(x)"),
        "already",
    ),
    "transpose-to-slices": (SWAP, "Split Concat", NO_VALUES, "empty"),
    "transpose-to-gather": (SWAP, "Gather", SAME, "no axis moves"),
    "merge-transposes": (
        body("[culprit] t = Transpose<perm=[0,2,1,3]>(x) y = Transpose(t)"),
        "Transpose",
        SWAP,
        "no other",
    ),
    "depth-move-to-transpose": (TO_SPACE, "Transpose", NO_DEPTH, "empty"),
    "depth-move-to-conv": (TO_SPACE, "ConvTranspose", integers("DepthToSpace<blocksize=2>(x)"), "not real"),
    "depth-to-space-other-mode": (TO_SPACE, "DepthToSpace", NO_DEPTH, "empty"),
    "depth-to-space-after-conv": (
        TO_SPACE,
        "Conv DepthToSpace",
        body("t = Conv(x, w) [culprit] y = DepthToSpace<blocksize=2>(t)", w=(4, 4, 1, 1)),
        "already",
    ),
    "slice-one-axis-at-a-time": (sliced(-4, 99, 2, 1), "Slice", PLAIN, "already"),
    "slice-steps-to-reshapes": (sliced(-1, -99, 3, -1), "Slice Concat", PLAIN, "steps are 1"),
    "slice-steps-to-maxpool": (STEPPED, "Slice MaxPool", sliced(0, 4, 1, 2), "over a plane"),
    "slice-by-rows": (sliced(1, 2, 3, 1), "Slice", STEPPED, "more than a run"),
    "slice-to-split": (PLAIN, "Split", STEPPED, "has steps"),
    "slice-to-gather": (STEPPED, "Gather", NOTHING, "empty"),
    "slice-to-conv": (sliced(0, 4, 1, 2), "Conv", NOTHING, "empty"),
    "split-to-slices": (
        body("[culprit] y, z = Split<axis=1>(x)"),
        "Slice",
        body("[culprit] y, z = Split<axis=1>(x, s)", s=ints(4, 0)),
        "empty",
    ),
    "concat-drop-empty": (
        body("[culprit] e = Slice(x, z, z) y = Concat<axis=0>(x, e, x)", z=ints(0)),
        "Concat",
        PAIR,
        "have elements",
    ),
    "concat-to-pairs": (MANY, "Concat", PAIR, "no more than two"),
    "concat-to-small-concats": (MANY, "Concat", PAIR, "no more than 16"),
    "concat-on-channels": (PAIR, "Transpose Concat", MANY, "already"),
    "concat-to-pad-add": (PAIR, "Pad Add", MANY, "more than 16"),
    "concat-to-matmul-add": (PAIR, "MatMul Add", integers("Concat<axis=1>(x, x)"), "not real"),
    "pad-to-concat": (padded("edge"), "Slice Concat", CROPPED, "nothing of its input"),
    "pad-to-gather": (padded("reflect"), "Gather", padded(), "with a constant"),
    "pad-to-matmul": (padded(value=2), "Transpose MatMul Add", CROPPED, "nothing of its input"),
    "pad-to-conv": (padded(), "Conv", padded("edge"), "with a constant"),
    "pad-channels-to-conv": (padded(pads=(0, -1, 0, 0, 0, 2, 0, 0)), "Conv", padded(), "just the channels"),
    "pad-to-plain-pads": (one("Pad(x, p, , a)", opset=18, p=ints(1, -2), a=ints(-1)), "Slice Pad", padded(), "already"),
    "pad-on-height": (padded(pads=(0, 1, 0, 0, 0, 2, 0, 0)), "Pad", padded(), "last two axes"),
    "pad-into-conv": (
        body("[culprit] t = Pad(x, p) y = Conv(t, w)", p=ints(0, 0, 1, 2, 0, 0, 0, 1), w=(2, 4, 3, 3)),
        "Conv",
        body('[culprit] t = Pad<mode="edge">(x, p) y = Conv(t, w)', p=ints(0, 0, 1, 2, 0, 0, 0, 1), w=(2, 4, 3, 3)),
        "not zero padding",
    ),
    "gather-to-slices": (PICKED, "Slice Concat", looked_up(), "at run time"),
    "gather-to-conv": (PICKED, "Conv", looked_up(), "at run time"),
    "gather-to-matmul": (
        looked_up(),
        "Less Add Where Equal Cast MatMul",
        looked_up(np.array([[-np.inf, 0]])),
        "infinities",
    ),
    "gather-positive-indices": (
        looked_up(),
        "Less Add Where Gather",
        one("Gather(x, i)", i=ints(0)),
        "no index is negative",
    ),
    "gather-indices-modulo": (looked_up(), "Mod Gather", PICKED, "constant"),
    "gather-rows-of-a-matrix": (looked_up(), "Gather", one("Gather(x, i)", (4, 3), i=ints(0)), "already"),
    "gather-elements-to-gather": (
        one("GatherElements<axis=1>(x, i)", (2, 3), i=ints(2, 0, -1, 1).reshape(2, 2)),
        "Gather",
        partial(graph, "(float[3] x, int64[2] i) => (y) { [culprit] y = GatherElements(x, i) }"),
        "at run time",
    ),
    "scatter-to-concat": (scattered((1, 2)), "Slice Concat", scattered((1, 1), "add"), "several updates"),
    "scatter-to-gather": (scattered((3, 0)), "Concat Gather", scattered((1, 2), "add"), "combines"),
    "relabel-to-reshape": (one("Flatten(x)"), "", SWAP, "changes the order"),
    "reshape-to-squeeze": (one("Reshape(x, s)", s=ints(4, 6, 1, 6)), "Squeeze Unsqueeze", REGROUPED, "regroups"),
    "reshape-to-gather": (
        REGROUPED,
        "Flatten Squeeze Gather",
        one("Reshape(x, s)", (2048, 1024), s=ints(-1)),
        "between 1 and",
    ),
    "reshape-to-flatten": (one("Reshape(x, s)", s=ints(4, -1)), "Flatten", REGROUPED, "does not flatten"),
    "merge-reshapes": (body("t = Flatten(x) [culprit] y = Unsqueeze(t, a)", a=ints(0)), "", REGROUPED, "no other"),
    "moves-to-one-transpose": (
        CHANNEL_SHUFFLE,
        "Transpose",
        body("[culprit] t = Flatten(x) y = Gather<axis=1>(t, i)", i=ints(0, 1, 5)),
        "irregular",
    ),
    "matmul-on-unmerged-rows": (dense("1,4,6,6", 6), "MatMul", dense("1,4,6,6", 4), "summed axis"),
    "moves-to-conv": (CHANNEL_SHUFFLE, "Conv", SWAP, "not part of a run"),
    "moves-to-slices": (CHANNEL_SHUFFLE, "Slice Concat", SWAP, "not part of a run"),
    "moves-to-depth-move": (
        PIXEL_SHUFFLE,
        "DepthToSpace",
        shuffled((1, 1, 2, 2, 6, 6), [0, 1, 4, 3, 5, 2], (1, 1, 12, 12)),
        "no pixel shuffle",
    ),
    "move-at-rank-4": (one("Concat<axis=0>(x, x)"), "Concat", PAIR, "already"),
    "elementwise-down-to-rank-4": (one("Relu(x)", (2, 3, 2, 2, 2)), "Relu", one("Relu(x)"), "already"),
    "elementwise-up-to-rank-4": (one("Relu(x)", (2, 3)), "Relu", one("Relu(x)"), "4 or more"),
    "chain-at-rank-4": (HEAD, "Sigmoid Mul", SWAP, "at most 4 axes"),
    "broadcast-by-resize": (gate("2,1,1"), "Concat Resize Mul", gate("12"), "over a plane"),
    "broadcast-by-concat": (gate("12"), "Concat Mul", gate("1,2,8,12"), "no run-time operand"),
    "expand-to-concat": (SPREAD, "Concat", KEPT, "repeats nothing"),
    "expand-to-gather": (SPREAD, "Gather", KEPT, "repeats nothing"),
    "expand-to-resize": (SPREAD, "Concat Resize", one("Expand(x, s)", s=ints(2, 1, 1, 1)), "over a plane"),
    "expand-to-add": (SPREAD, "Add", integers("Expand(x, s)", s=ints(2, 1, 1, 1)), "not real"),
    "expand-to-tile": (SPREAD, "Tile", KEPT, "repeats nothing"),
    "expand-into-broadcast": (
        body("[culprit] t = Expand(x, s) y = Mul(t, c)", "3,1", s=ints(3, 4), c=(3, 4)),
        "Mul",
        body("[culprit] t = Expand(x, s) y = Mul(t, c)", "3,1", s=ints(3, 4), c=(3, 1)),
        "full shape",
    ),
}
test_example_and_near_miss = table_tests(NAMES, TABLE)


@pytest.mark.parametrize(("make", "name"), [(HEAD, "chain-at-rank-4"), (PIXEL_SHUFFLE, "moves-to-one-transpose")])
def test_no_tensor_above_rank_4_is_left(make, name):
    assert max(op.output.rank for op in rewritten(make(), name).ops()) <= 4


def test_an_unrolled_unfold_becomes_one_transpose():
    cuts = " ".join(f"s{at} = Slice(x, b{at}, b{at + 1}, a) u{at} = Unsqueeze(s{at}, one)" for at in range(3))
    bounds = {f"b{at}": ints(2 * at) for at in range(4)}
    original = body(f"{cuts} [culprit] y = Concat<axis=1>(u0, u1, u2)", a=ints(3), one=ints(1), **bounds)()
    assert op_types(rewritten(original, "moves-to-one-transpose")).keys() == {"Reshape", "Transpose"}
