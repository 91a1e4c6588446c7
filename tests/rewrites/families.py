"""Pushes one graph through every rewrite of some families, and checks tables of examples and near misses."""

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st

from npufit.rewrites.candidate import propose
from npufit.rewrites.reasons import Declined
from npufit.rewrites.registry import all_rewrites, rewrites_for
from tests.rewrites.audit import HAD_TO_FIRE
from tests.rewrites.harness import declined, op_types, quantized, rewritten
from tests.support import dims, graph

opsets = st.sampled_from([11, 13, 18, 21])
# Each example goes through a dozen rewrites, so fewer are enough.
fewer = settings(max_examples=max(settings().max_examples // 3, 1))


def rewrites_in(*places):
    """Those of some folders or files under identities/."""
    return [name for name, one in all_rewrites().items() if set(places) & set(one.identity.__module__.split("."))]


def single(shape, call, opset=13, **weights):
    """A graph of one operator on `x`, such as `Relu(x)`."""
    return graph(f"(float[{dims(shape)}] x) => (y) {{ [culprit] y = {call} }}", opset, **weights)


def ints(*values):
    return np.array(values, np.int64)


def check_all(original, names, due, is_quantized=False, rounds_twice=()):
    """Every one of `names` that takes the graph keeps its results. Those that round twice are tried in float only.

    `due` maps ids, separated by spaces, to whether those rewrites must take this graph. So a guard cannot be too tight.
    """
    subject = quantized(original) if is_quantized else original
    op = subject.op(subject.node("culprit"))
    owed = {name for ids, is_due in due.items() if is_due for name in ids.split()}
    assert owed <= {rewrite.id for rewrite in rewrites_for(op.type)} & {*names}
    HAD_TO_FIRE.append(bool(owed))
    for rewrite in rewrites_for(op.type):
        if rewrite.id not in names or (is_quantized and rewrite.id in rounds_twice):
            continue
        try:
            propose(rewrite, op)
        except Declined as reason:
            assert rewrite.id not in owed, f"{rewrite.id} must take this graph, but says: {reason}"
            assert "would change the shape" not in str(reason), rewrite.id
            assert "is not valid" not in str(reason), rewrite.id
            continue
        try:
            result = rewritten(subject, rewrite.id)
        except Exception as error:
            error.add_note(f"in {rewrite.id}")
            raise
        assert all(one.is_quantized == is_quantized for one in result.ops()), rewrite.id


def table_tests(names, table):
    """`table` gives each rewrite (a graph it takes, the operators it may leave, a near miss, the reason for that)."""

    @pytest.mark.parametrize("name", names)
    def test(name):
        example, wanted, near_miss, reason = table[name]
        assert set(op_types(rewritten(example(), name))) - {"Reshape"} == set(wanted.split())
        declined(near_miss(), name, reason)

    return test
