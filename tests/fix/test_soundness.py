"""`fix` keeps a result on hostile values, on every sample, and in the device's precision."""

import json
from contextlib import closing
from importlib.util import find_spec

import numpy as np
import onnx
import pytest

from npufit.api.fixing import fix_graph
from npufit.errors import InputError
from npufit.graph import load
from npufit.numerics.precision import as_float16
from npufit.numerics.reference import run
from npufit.rules.target import resolve
from npufit.search.equivalence import EquivalenceCheck
from npufit.search.options import SearchOptions
from npufit.toolchain.selection import open_toolchain
from tests.support import graph, model, run_cli

SHAPE = (1, 8, 16, 16)
IMAGE, TWO_IMAGES = "float[1,8,16,16] x", "float[1,8,16,16] x, float[1,8,16,16] b"
TIDL, OLDER_TIDL, HTP = resolve("tda4vh", "10.1"), resolve("tda4vh", "9.2"), resolve("sm8650")
CONSTANTS = {"limit": 80.0, "tenth": 0.1, "zero": 0.0, "low": -1.0, "two": 2.0, "w": (8, 8, 1, 1)}
DEPTH = "c = Greater(x, tenth) d = Where(c, x, zero) y = Conv(d, w)"


def subject(body, inputs=IMAGE, **more):
    return graph(f"({inputs}) => (y) {{ {body} }}", 17, **(CONSTANTS | more))


def uniform(low, high, shape=SHAPE, seed=0):
    return np.random.default_rng(seed).uniform(low, high, shape).astype(np.float32)


def filled(*values):
    return np.resize(np.float32(values), SHAPE)


def reasons(result):
    return " ".join(why for left in result.left for why in left.reasons.values())


@pytest.mark.parametrize(
    ("target", "body", "feeds", "wanted"),
    [
        (TIDL, "c = Less(x, limit) y = Where(c, x, low)", {"x": filled(1, 2, np.inf, np.nan)}, filled(1, 2, -1, -1)),
        (TIDL, "c = Greater(x, zero) y = Where(c, x, zero)", {"x": filled(np.nan, -np.inf)}, filled(0)),
        (OLDER_TIDL, "y = Max(x, b)", {"x": filled(-1e9), "b": filled(7.5)}, filled(7.5)),
        (OLDER_TIDL, "y = Min(x, b)", {"x": filled(3e38, np.inf), "b": filled(7.5)}, filled(7.5)),
        (TIDL, "s = Softplus(x) y = Log(s)", {"x": filled(-12, -24)}, filled(-12, -24)),
        (OLDER_TIDL, "s = Softplus(x) y = Reciprocal(s)", {"x": filled(-20)}, filled(np.exp(20))),
    ],
)
def test_hostile_values_keep_their_results(target, body, feeds, wanted):
    fixed, _ = fix_graph(subject(body, TWO_IMAGES if "b" in feeds else IMAGE), target)
    np.testing.assert_allclose(run(fixed, feeds)["y"], wanted, rtol=1e-4)


def test_a_form_that_needs_a_range_asks_for_samples():
    _, result = fix_graph(subject(DEPTH), TIDL)
    assert not result.rewrites and "infinities" in reasons(result) and "--inputs" in reasons(result)


def test_a_range_that_the_graph_proves_needs_no_samples():
    original = subject(f"f = Cast<to=1>(p) x = Mul(f, tenth) {DEPTH}", "uint8[1,8,16,16] p")
    (applied,) = fix_graph(original, TIDL)[1].rewrites
    assert (applied.rewrite, applied.limits) == ("comparison-to-floor", [])


def test_a_range_that_samples_show_is_reported(tmp_path):
    onnx.save(model(f"({IMAGE}) => (float[1,8,16,16] y) {{ {DEPTH} }}", **CONSTANTS), tmp_path / "m.onnx")
    np.savez(tmp_path / "in.npz", x=uniform(0.2, 8, (12, *SHAPE[1:])))
    command = ("fix", tmp_path / "m.onnx", "-t", "tda4vh@10.1", "--inputs", tmp_path / "in.npz", "-o")
    text = " ".join(run_cli(*command, tmp_path / "a.onnx").stdout.split())
    assert "only while 'x' is a number from -1e+12 to 1e+12" in text and "all 12 samples" in text
    (applied,) = json.loads(run_cli(*command, tmp_path / "b.onnx", "--json").stdout)["rewrites"]
    assert applied["limits"] == [{"tensor": "x", "low": -1e12, "high": 1e12}]


@pytest.mark.parametrize("place", [0, 9, 38])
def test_one_sample_outside_the_range_is_enough(place):
    samples = [{"x": uniform(0.2, 8, seed=seed)} for seed in range(40)]
    samples[place]["x"][0, :, 0, 0] = np.nan
    fixed, result = fix_graph(subject(DEPTH), TIDL, None, samples)
    assert not result.rewrites and np.isfinite(run(fixed, samples[place])["y"]).all()


@pytest.mark.parametrize("has_samples", [True, False])
def test_ids_are_not_compared_in_8_bits(has_samples):
    original = subject("c = Equal(i, pad) y = Cast<to=1>(c)", "int64[1,64] i", pad=0)
    ids = np.int64([[101, 1, 2, 5, 13, *range(500, 26000, 500), *[0] * 8]])
    _, result = fix_graph(original, TIDL, None, [{"i": ids}] * has_samples)
    assert not result.rewrites and "in int8" in reasons(result)


def test_a_mask_of_flags_is():
    original = subject("c = Equal(i, pad) y = Cast<to=1>(c)", "int64[1,64] i", pad=0)
    assert fix_graph(original, TIDL, None, [{"i": np.arange(64).reshape(1, 64) % 2}])[1].ok


LEAVE_FLOAT16 = {
    "l1norm": ("y = LpNormalization<p=1>(x)", "float[1,1024] x", uniform(0, 255, (1, 1024)), True),
    "logsum": ("a = Abs(x) y = ReduceLogSum<axes=[1,2,3]>(a)", IMAGE, uniform(0, 255), True),
    "sumsq": ("y = ReduceSumSquare<axes=[1]>(x)", IMAGE, uniform(0, 255), False),
    "sumsq of small values": ("y = ReduceSumSquare<axes=[1]>(x)", IMAGE, uniform(0, 1), True),
    "sumsq of tiny values": ("y = ReduceSumSquare<axes=[1]>(x)", IMAGE, uniform(0, 1e-4), False),
    "fmod": ("y = Mod<fmod=1>(x, two)", IMAGE, uniform(0, 8000).round(), False),
}


@pytest.mark.parametrize("name", LEAVE_FLOAT16)
def test_an_operator_moves_only_where_float16_holds_it(name):
    body, inputs, values, is_cured = LEAVE_FLOAT16[name]
    _, result = fix_graph(subject(body, inputs), HTP, None, [{"x": values}])
    assert result.ok == is_cured
    assert is_cured or "in float16" in reasons(result)


@pytest.mark.skipif(not find_spec("onnxruntime_qnn"), reason="needs Qualcomm's emulator: pip install npufit[qnn]")
def test_the_emulator_agrees():
    with closing(open_toolchain(HTP)) as toolchain:
        for body, inputs, values, _ in LEAVE_FLOAT16.values():
            original, feeds = subject(body, inputs), {"x": values}
            actual = toolchain(fix_graph(original, HTP, None, [feeds])[0], feeds).outputs["y"]
            np.testing.assert_allclose(actual, run(original, feeds)["y"], rtol=0.01, atol=1e-6)


def test_a_late_sample_that_overflows_is_found():
    samples = [{"x": uniform(0, 255 if seed == 9 else 1, seed=seed)} for seed in range(12)]
    _, result = fix_graph(subject(LEAVE_FLOAT16["sumsq"][0]), HTP, None, samples)
    assert not result.rewrites and "sample 10" in reasons(result)


def test_pixels_are_assumed_without_samples():
    assert not fix_graph(subject(LEAVE_FLOAT16["sumsq"][0]), HTP)[1].rewrites


def test_an_operator_that_a_clean_up_would_move_is_checked_too():
    # An input with a default may change at run time, which keeps the Clip on the CPU until it becomes a weight.
    proto = model(f"({IMAGE}, float low) => (float[1,8,16,16] y) {{ y = Clip(x, low) }}", low=-1.0)
    small, large = (fix_graph(load(proto), HTP, None, [{"x": uniform(0, size)}])[1] for size in (1, 1e5))
    assert small.ok and not small.before.ok
    assert not large.ok and "out of range" in reasons(large)


def test_an_undefined_output_is_not_compared():
    _, result = fix_graph(subject("l = Log(x) c = Conv(l, w) s = Softplus(c) y = GlobalAveragePool(s)"), TIDL)
    assert result.rewrites and (result.equivalence.status, result.equivalence.compared) == ("local-only", 0)
    assert result.equivalence.detail.startswith("Not compared")


def test_a_partly_undefined_output_says_how_much_was_compared():
    original = subject("y = Log(x)")
    found = EquivalenceCheck(original, [{"x": filled(1, 2, 3, -1)}])(original)
    assert found.compared == 0.75 and "1,536 of 2,048" in found.detail and "very same" not in found.detail


def test_an_empty_output_is_not_compared():
    original = subject("c = Greater(x, limit) y = NonZero(c)")
    assert EquivalenceCheck(original, [])(original).status == "local-only"


def test_an_output_that_is_constant_on_the_data_proves_nothing():
    original, wrong = (subject(f"c = Greater(x, limit) t = {op}(x) y = Where(c, t, zero)") for op in ("Tanh", "Exp"))
    found = EquivalenceCheck(original, [])(wrong)
    assert found.status == "local-only" and "'y' is 0 throughout" in found.detail and "--inputs" in found.detail
    assert EquivalenceCheck(original, [{"x": filled(1, 2, 3, 81)}])(wrong).status == "differs"
    assert EquivalenceCheck(original, [{"x": filled(1, 2, 3, 81)}])(original).status == "identical"


def test_a_ruined_output_is_never_excused_as_amplified():
    # The reader that magnifies is too far away for the rewrite's own check to see.
    moves = " ".join(f"t{at + 1} = Transpose(t{at})" for at in range(8))
    original = subject(f"[culprit] t0 = Tanh(x) {moves} y = Sign(t8)")
    float32, forced = resolve("tda4vh", "10.1", precision="float32"), SearchOptions(use=["tanh-to-sigmoid@culprit"])
    assert fix_graph(original, float32, forced, [{"x": uniform(1, 2)}])[1].rewrites
    with pytest.raises(InputError, match="culprit"):
        fix_graph(original, float32, forced, [{"x": uniform(1, 2)}, {"x": uniform(-1e-9, 1e-9)}])


def test_the_simulated_float16_is_numpys():
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves[:-1] + halves[1:]) / 2
    sizes = np.concatenate([halves, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), np.float32([1e-40])])
    values = np.concatenate([sizes, -sizes])
    assert as_float16(values).tobytes() == values.astype(np.float16).astype(np.float32).tobytes()
