import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from npufit.graph import load, to_proto
from npufit.numerics.reference import run
from npufit.numerics.samples import random_inputs
from npufit.rewrites.candidate import propose
from npufit.rewrites.registry import all_rewrites
from tests.rewrites.harness import declined, note_example
from tests.support import graph

FORMS = [
    "QLinearConv<pads=[1,1,1,1]>(x, s, z, w, ws, wz, wide, z, b)",
    "QLinearMatMul(x, s, z, m, ws, wz, wide, z)",
    "com.microsoft.QLinearAdd(x, s, z, x, ws, z, wide, z)",
    "com.microsoft.QLinearSigmoid(x, s, z, ws, z)",
    "com.microsoft.QLinearConcat<axis=1>(wide, z, x, s, z, x, wide, z)",
    "com.microsoft.QLinearGlobalAveragePool<channels_last=0>(x, s, z, s, z)",
]


@given(st.sampled_from(FORMS), st.integers(1, 5), st.integers(2, 7), st.sampled_from([11, 13, 21]))
def test_qoperator_to_qdq(form, channels, width, opset):
    codes = np.random.default_rng(0).integers(-60, 60, (3, channels, 3, 3), np.int8)
    grids = {"s": np.float32(0.05), "ws": np.float32(0.01), "wide": np.float32(0.2), "z": np.int8(3), "wz": np.int8(0)}
    weights = {"w": codes, "b": np.int32([900, -70, 0]), "m": np.resize(codes, (width, 4)), **grids}
    original = graph(f"(int8[1,{channels},4,{width}] x) => (y) {{ [culprit] y = {form} }}", opset, **weights)
    changed = original.copy()
    changed.apply(propose(all_rewrites()["qoperator-to-qdq"], changed.op(changed.node("culprit"))).patch)
    (op,) = changed.ops()
    assert op.form is None and op.is_quantized
    feeds = random_inputs(original)
    steps = run(load(to_proto(changed)), feeds)["y"].astype(int) - run(original, feeds)["y"]
    assert np.abs(steps).max() <= 1
    note_example("qoperator-to-qdq", original)


def test_a_plain_operator_is_left():
    declined(graph("(float[3] x) => (y) { [culprit] y = Sigmoid(x) }"), "qoperator-to-qdq", "not in QOperator form")
