"""Models and files that are not plain float tensors of a fixed shape."""

import numpy as np
import pytest

from npufit.api.comparing import compare_outputs, compare_traces
from npufit.numerics.alignment import align
from npufit.numerics.diagnosis import heat_maps
from npufit.numerics.reference import run
from npufit.numerics.samples import random_inputs
from npufit.rules.target import Target
from tests.simulation.device import tensors_of
from tests.support import graph


def statuses(subject, tensors):
    result = compare_traces(subject, [random_inputs(subject)], tensors, Target())
    return {layer.nodes[-1]: layer.status for layer in result.layers}


def test_a_size_that_rounding_can_change_is_no_fault_and_later_layers_are_judged():
    subject = graph("(float[64] x) => (y) { m = Greater(x, k) [pick] a = Compress(x, m) [turn] y = Neg(a) }", k=0.0)
    fewer = tensors_of(subject)["a"][1:]
    assert statuses(subject, {"a": fewer, "y": -fewer}) == {"pick": "unchecked", "turn": "ok"}
    assert statuses(subject, {"a": fewer, "y": fewer}) == {"pick": "unchecked", "turn": "wrong"}


def test_a_loop_is_one_layer():
    subject = graph(
        """(float[4,8] x) => (y) { [loop] y = Loop(turns, "", x)
        <body = twice (int64 i, bool go, float[4,8] a) => (bool on, float[4,8] b) { on = Identity(go) b = Add(a, x) }> }
        """,
        turns=3,
    )
    right = 4 * random_inputs(subject)["x"]
    assert [statuses(subject, {"y": right * gain})["loop"] for gain in (1, 0.75)] == ["ok", "wrong"]


def test_integer_operators_may_be_one_step_off_inside_a_run():
    subject = graph(
        """(float[1,8,8,8] x) => (y) { q = QuantizeLinear(x, s, z) c = QLinearConv(q, s, z, w, ws, z, s, z)
        d = QLinearConv(c, s, z, w, ws, z, s, z) t = Transpose(d) y = Transpose(t) }""",
        s=0.05,
        ws=0.005,
        z=np.array(0, np.int8),
        w=np.random.default_rng(0).integers(-99, 99, (8, 8, 1, 1), np.int8),
    )
    right = run(subject, random_inputs(subject))["y"]
    near = np.clip(right + np.random.default_rng(0).integers(-1, 2, right.shape), -128, 127).astype(np.int8)
    assert [*statuses(subject, {"y": near}).values(), *statuses(subject, {"y": right // 2}).values()] == ["ok", "wrong"]


def test_one_raw_file_holds_all_outputs_frame_after_frame(tmp_path):
    subject = graph("(float[4,8] x) => (y, z) { y = Neg(x) z = ReduceSum(x, axes) }", axes=np.array([1]))
    samples = [random_inputs(subject, seed) for seed in range(3)]
    (tmp_path / "all.bin").write_bytes(b"".join(one.tobytes() for x in samples for one in run(subject, x).values()))
    assert compare_outputs(subject, samples, [str(tmp_path / "all.bin")], Target()).verdict == "match"


@pytest.mark.parametrize("is_flat", [False, True])
@pytest.mark.parametrize("rim", [(0, 3), (2, 2)])
def test_padding_is_cut_off(rim, is_flat):
    values = np.random.default_rng(0).standard_normal((1, 3, 6, 5), "f")
    padded = np.pad(values, [(0, 0), (0, 0), rim if rim[0] else (0, 0), rim])
    aligned = align(padded.reshape(-1) if is_flat else padded, values, None)
    assert (aligned.layout, aligned.error) == ("padded", 0)


def test_one_wrong_row_of_a_tall_tensor_stays_in_its_heat_map():
    right = np.zeros((1, 3000, 8, 3), "f")
    wrong = right.copy()
    wrong[0, 1234, :, 2] = 1
    maps = heat_maps(right, wrong)
    assert (maps.channel, maps.difference_range) == ((0, 2), 1)
    assert maps.device != maps.reference
