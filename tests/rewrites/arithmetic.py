"""What the tests of the arithmetic identities share."""

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st

from npufit.numerics.reference import run
from tests.rewrites.harness import op_types, quantized, rewritten

shapes = st.lists(st.integers(1, 5), min_size=1, max_size=4)
opsets = st.sampled_from([11, 13, 18, 21])
flags = st.integers(0, 1)
# For tests that run once for each row of a table.
briefly = settings(max_examples=max(4, settings().max_examples // 8))
EDGES = np.array([0, 1e-6, 1e-3, 0.25, 0.5, 1, 1.5, 2.5, 3, 6, 17, 80, 1e4], np.float32)


def replaced(original, rewrite_id, *gone, in_qdq=False):
    """The rewritten graph, which has none of the operator types `gone`. `in_qdq` checks the quantised form too."""
    result = rewritten(original, rewrite_id)
    assert not set(gone) & set(op_types(result))
    if in_qdq:
        assert all(op.is_quantized for op in rewritten(quantized(original), rewrite_id).ops())
    return result


def assert_same_on(original, result, tolerance=2e-6, **feeds):
    """For chosen inputs, which random ones would miss."""
    expected, actual = run(original, feeds), run(result, feeds)
    for name, wanted in expected.items():
        np.testing.assert_allclose(actual[name], wanted, rtol=10 * tolerance, atol=tolerance)


def broadcastable(data, shape):
    """A shape that broadcasts to `shape`."""
    kept = [size if data.draw(st.booleans()) else 1 for size in shape]
    return tuple(kept[data.draw(st.integers(0, len(shape) - 1)) :])


def largest_value(graph, **feeds):
    """In any tensor that the graph computes."""
    tensors = run(graph, feeds, [op.output.name for op in graph.ops()])
    return max(np.abs(value).max() for value in tensors.values())
