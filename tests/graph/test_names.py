"""Renaming, and the keys that do not see it."""

import numpy as np

from npufit.graph.fingerprint import graph_digest, graph_key, operator_key
from npufit.graph.node import all_nodes
from npufit.graph.rename import renamed_graph
from npufit.numerics.reference import run
from tests.support import graph

NESTED = """(float[2] x, bool c) => (float[2] y) {
    r = Relu(x)
    y = If(c) <
        then_branch = a () => (float[2] p) {
            p = If(c) <
                then_branch = b () => (float[2] u) <float[2] w = {1, 2}> { [inner] u = Add(r, w) },
                else_branch = d () => (float[2] v) { v = Neg(r) }>
        },
        else_branch = e () => (float[2] q) { q = Clip(x, "", top) }>
}"""
CHAIN = "(float[1,16] x) => (y) { a = Mul(x, first) y = Mul(a, second) }"


def test_renaming_reaches_through_nested_bodies():
    subject = graph(NESTED, top=np.float32(1))
    digest = graph_digest(subject)
    renamed = renamed_graph(subject, lambda name: f"new_{name}")
    nodes = list(all_nodes(node.to_proto() for node in renamed.nodes))
    assert all(name.startswith("new_") for node in nodes for name in (node.name, *node.input, *node.output) if name)
    x = np.array([-1, 3], np.float32)
    for condition, expected in ((True, [1, 5]), (False, [-1, 1])):
        assert run(renamed, {"new_x": x, "new_c": np.array(condition)})["new_y"].tolist() == expected
    assert graph_digest(subject) == digest


def test_a_key_leaves_names_out_and_a_digest_does_not():
    subject = graph(CHAIN, first=2.0, second=3.0)
    renamed = renamed_graph(subject, str.upper)
    assert graph_key(renamed) == graph_key(subject) != graph_key(graph(CHAIN, first=2.0, second=4.0))
    assert graph_digest(renamed) != graph_digest(subject)


def test_operators_are_alike_whatever_their_weights_but_not_their_settings():
    ones = np.ones(16, np.float32)
    assert len(set(map(operator_key, graph(CHAIN, first=ones, second=2 * ones).ops()))) == 1
    assert len(set(map(operator_key, graph(CHAIN, first=2.0, second=3.0).ops()))) == 2
