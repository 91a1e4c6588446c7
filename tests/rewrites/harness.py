"""Applies one rewrite to the node named `culprit`, and checks the result with and without the engine's verifier."""

from collections import Counter

import numpy as np
import onnx
import pytest
from hypothesis import currently_in_test_context

from npufit.graph import load, to_proto
from npufit.numerics.reference import run
from npufit.numerics.samples import random_inputs
from npufit.quantization.calibration import measured_ranges
from npufit.quantization.parameters import plan_parameters, real_tensors
from npufit.quantization.scheme import QuantScheme
from npufit.quantization.writer import write_qdq
from npufit.rewrites.bounds import Bounds
from npufit.rewrites.candidate import propose
from npufit.rewrites.cleanup import convert_opset
from npufit.rewrites.reasons import Declined, Reason
from npufit.rewrites.registry import Grade, all_rewrites, found
from npufit.rewrites.verify import Verifier, after_graph, before_graph
from npufit.rules.schema import RewriteParameters
from tests.rewrites.audit import SEEN

# The rewrites that are right only in a range, which `fix` must prove or see in the samples, each with a range that
# it must hold in. Every other one is held to all values that a grade is promised for.
FINITE, MODEST = Bounds(-1e12, 1e12, False), Bounds(-50, 50, False)
RANGES = dict.fromkeys(("where-to-max",), Bounds(has_nan=False))
RANGES |= dict.fromkeys(
    (
        *("comparison-to-floor", "where-to-arithmetic", "leaky-to-prelu", "relu-to-abs", "round-to-floor"),
        *("concat-to-matmul-add", "depth-move-to-conv", "depth-to-space-after-conv", "gather-to-conv"),
        *("gather-to-matmul", "pad-to-conv", "pad-to-matmul", "slice-to-conv", "resize-axis-to-conv"),
        *("resize-to-conv-transpose", "resize-to-matmul", "resize-to-sliced-conv", "resize-to-transposed-conv"),
        *("divide-by-asinh", "log-by-asinh", "erf-gate-to-gelu", "inverse-hyperbolic-to-log", "mod-to-division"),
        *("elu-to-plain-elu", "resize-to-dilated-convs", "pad-channels-to-conv", "moves-to-conv"),
    ),
    FINITE,
)
RANGES |= dict.fromkeys(
    ("clip-to-relus", "max-to-relu", "fuse-activation", "reduce-axis-by-axis", "trigonometry-by-complement"), MODEST
)
RANGES["softmax-guard-to-mul"] = Bounds(-1e4, 1e4, False)
RANGES["attention-to-primitives"] = Bounds(-20, 20, False)  # a smaller number stands in for a mask beyond float16


def hold_to_grade(rewrite, before, after):
    verifier = Verifier(before, after, rewrite.grade)
    verifier.on_ordinary_values()
    try:
        verifier.on_hostile_values()
    except Declined as declined:
        if declined.reason is not Reason.OUT_OF_RANGE or rewrite.id not in RANGES:
            raise
        verifier.on_hostile_values(dict.fromkeys(before.inputs, RANGES[rewrite.id]))


def rewritten(original, rewrite_id, node="culprit", **parameters):
    """The rewritten graph, after asserting that it is valid ONNX with the same interface and the same results."""
    rewrite, graph = all_rewrites()[rewrite_id], original.copy()
    candidate = propose(rewrite, graph.op(graph.node(node)), parameters=RewriteParameters(**parameters))
    before = before_graph(candidate)
    graph.apply(candidate.patch)
    hold_to_grade(rewrite, before, after_graph(graph, before))
    proto = to_proto(graph)
    onnx.checker.check_model(proto, full_check=True)
    result = load(proto)
    assert (result.inputs, result.outputs) == (original.inputs, original.outputs)
    assert_same_results(original, result, rewrite.grade)
    note_example(rewrite_id, original)
    if currently_in_test_context() and sum(one[:2] == (rewrite_id, "opsets") for one in SEEN) == 1:
        _at_another_opset(original, rewrite_id, node)
    return result


def _at_another_opset(original, rewrite_id, node):
    """A few drawn examples may all share one opset, so a rewrite's first example is moved to a second."""
    for opset in {13, 18, 21, 23, 24} - {original.opset}:
        try:
            moved = convert_opset(original, opset)
            propose(all_rewrites()[rewrite_id], moved.op(found(moved.node(node), "it was spelt out")))
        except Declined:
            continue
        if moved.node(node).op == original.node(node).op:
            rewritten(moved, rewrite_id, node)
            return


def note_example(rewrite_id, graph):
    if currently_in_test_context():
        SEEN.update([(rewrite_id, "opsets", graph.opset), (rewrite_id, "shapes", str([*graph.inputs.values()]))])


def assert_same_results(original, result, grade=Grade.ROUNDING):
    feeds = random_inputs(original, seed=1234)
    expected, actual = run(original, feeds), run(result, feeds)
    for name, wanted in expected.items():
        last = original.producers.get(name)
        if grade is Grade.EXACT or wanted.dtype.kind != "f":
            np.testing.assert_array_equal(actual[name], wanted, strict=True)
        elif last and last.op == "DequantizeLinear":
            step = float(original.value(last.inputs[1]))
            np.testing.assert_allclose(actual[name], wanted, rtol=0, atol=step * 1.001, strict=True)
        else:
            share = 0.05 if grade is Grade.APPROXIMATE else 1e-4
            peak = np.abs(wanted[np.isfinite(wanted)]).max(initial=0.1)
            np.testing.assert_allclose(actual[name], wanted, rtol=share, atol=share * peak, strict=True)


def declined(graph, rewrite_id, reason, node="culprit"):
    """Assert that the rewrite declines, with a reason that matches the pattern."""
    with pytest.raises(Declined, match=reason):
        propose(all_rewrites()[rewrite_id], graph.op(graph.node(node)))
    SEEN.add((rewrite_id, "near miss", ""))


def op_types(graph):
    return Counter(op.type for op in graph.ops())


def quantized(graph, dtype=np.int8):
    """A float graph as QDQ, with the ranges that random data reaches."""
    names = [tensor.name for op in graph.ops() for tensor in real_tensors(op)]
    tensors = (pair for seed in range(3) for pair in run(graph, random_inputs(graph, seed), names).items())
    return write_qdq(graph, plan_parameters(graph, measured_ranges(tensors), QuantScheme(np.dtype(dtype))))
