import numpy as np

from npufit.graph.packing import Pack
from npufit.numerics.reference import run
from npufit.numerics.samples import random_inputs
from tests.support import graph

BRANCHING = """(float[2] x, bool c) => (float[2] y) {
    y = If(c) <then_branch = a () => (float[2] t) { t = Add(x, w) },
               else_branch = b () => (float[2] e) { e = Neg(x) }> }"""


def test_pieces_with_the_same_names_keep_their_own_results():
    pieces = [graph(BRANCHING, w=[1.0, 2.0]), graph("(float[2] x) => (y) { y = Mul(x, w) }", w=[3.0, 4.0])] * 2
    feeds = [random_inputs(piece, seed) for seed, piece in enumerate(pieces)]
    pack = Pack(pieces)
    outputs = run(pack.graph, pack.joined(feeds))
    for index, piece in enumerate(pieces):
        np.testing.assert_array_equal(pack.share(index, outputs)["y"], run(piece, feeds[index])["y"])
