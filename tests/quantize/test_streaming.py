"""Calibration looks at every tensor, a piece of the model at a time."""

import numpy as np
import pytest

from npufit.numerics import streaming
from npufit.numerics.reference import run
from npufit.numerics.samples import random_inputs
from tests.fix.random_graphs import random_graph
from tests.support import graph

WITH_A_SEQUENCE = """(float[4,6] x) => (y) {
    a = Relu(x) s = SplitToSequence(a) b = Neg(x) c = SequenceAt(s, at) y = Add(b, c) }"""


@pytest.mark.parametrize("seed", [*range(12), None])
def test_pieces_give_what_the_whole_does(seed, monkeypatch):
    monkeypatch.setattr(streaming, "PIECE_ELEMENTS", 1)
    model = graph(WITH_A_SEQUENCE, at=1) if seed is None else random_graph(seed)
    names = [name for name in (*model.inputs, *model.producers) if model.type(name).element]
    feeds = random_inputs(model)
    streamed = list(streaming.Stream(model, names)(feeds))
    assert [name for name, _ in streamed] == names
    for (_, actual), expected in zip(streamed, run(model, feeds, names).values(), strict=True):
        np.testing.assert_array_equal(actual, expected)
