"""Acuity. The tests that run it are opt-in: set NPUFIT_ACUITY to its environment. Each call takes 4 GB."""

import json
import os

import numpy as np
import pytest

from npufit.api.fixing import fix_graph
from npufit.errors import ToolchainError
from npufit.graph import load
from npufit.numerics.reference import run
from npufit.numerics.samples import random_inputs
from npufit.rules.target import resolve
from npufit.toolchain.selection import open_toolchain
from npufit.vendors.stedgeai.acuity.adapter import with_plain_names
from npufit.vendors.stedgeai.acuity.engines import read_placement
from tests.support import graph, verdicts

needs_acuity = pytest.mark.skipif(not os.environ.get("NPUFIT_ACUITY"), reason="set NPUFIT_ACUITY to run Acuity")
CHAIN = """(float[1,4,6,6] x, float[1,4,1,1] "g */") => (y) {
    [act] a = Sigmoid(x)
    [gate] b = Mul(a, "g */")
    [turn] y = Transpose<perm=[0,2,3,1]>(b)
}"""
MATMUL = "(float[1,16,12] x, float[1,8,12] y) => (z) { t = Transpose<perm=[0,2,1]>(y) z = MatMul(x, t) }"


def topology(engines, outputs):
    """Synthetic: a chain of operations, in the layout of the driver's dump."""
    layers = {
        f"op_{at}": {"inputs": [f"@op_{at - 1}:out0" if at else "@inputs_0:out0"], "parameters": {"target": engine}}
        for at, engine in enumerate(engines)
    }
    layers |= {f"outputs_{at}": {"inputs": [f"@op_{source}:out0"]} for at, source in enumerate(outputs)}
    return json.dumps({"Layers": layers}).encode()


def test_engines_are_told_apart_only_between_outputs():
    subject = graph(CHAIN)
    each = read_placement(subject, ["y", "a", "b"], topology(["TP", "TP", "SH", "TP"], [3, 0, 2]))
    assert each == {"act": "npu", "gate": "gpu", "turn": "npu"}
    assert set(read_placement(subject, ["y"], topology(["TP", "SH", "TP"], [2])).values()) == {"unknown"}
    assert set(read_placement(subject, ["y"], topology(["NN", "TP"], [1])).values()) == {"npu"}


def test_an_edge_that_the_dump_leaves_out_does_not_hide_the_shader():
    dump = topology(["SH", "TP"], [1]).replace(b'["@op_0:out0"]', b"[]")
    assert read_placement(graph("(float[1,4] x) => (y) { [norm] y = Softmax(x) }"), ["y"], dump) == {"norm": "gpu"}


def test_the_drivers_own_software_is_the_cpu():
    subject = graph("(float[1,4] x) => (y) { [act] y = Relu(x) }")
    assert read_placement(subject, ["y"], topology(["SW"], [0])) == {"act": "cpu"}


def test_no_name_of_the_user_reaches_the_c_source():
    subject = graph(CHAIN)
    model, plain = with_plain_names(subject)
    assert b"*/" not in model.SerializeToString()
    feeds = random_inputs(subject)
    renamed = run(load(model), {plain[name]: array for name, array in feeds.items()})
    np.testing.assert_array_equal(renamed[plain["y"]], run(subject, feeds)["y"])


def test_an_environment_without_it_is_a_missing_toolchain(tmp_path):
    with pytest.raises(ToolchainError, match="acuitylite"):
        open_toolchain(resolve("stm32mp25"), options={"acuity": str(tmp_path)})


@needs_acuity
def test_its_engines_are_the_predicted_ones():
    outcome = open_toolchain(resolve("stm32mp25"))(graph(CHAIN), None)
    assert outcome.placement == {"act": "npu", "gate": "gpu", "turn": "npu"}
    assert outcome.placement == {name: node.placement for name, node in verdicts(graph(CHAIN), "stm32mp25").items()}


@needs_acuity
@pytest.mark.parametrize(("precision", "tolerance"), [("float16", 0.02), ("int8", 0.15)])
def test_every_sample_runs_on_one_build_that_is_calibrated_on_all(precision, tolerance):
    subject = graph("(float[1,4,6,6] x) => (y) { y = Relu(x) }")
    samples = [{"x": np.linspace(-top, top, 144, dtype="f").reshape(1, 4, 6, 6)} for top in (1, 10, 3)]
    acuity = open_toolchain(resolve("stm32mp25", precision=precision))
    for feeds, outcome in zip(samples, acuity.run_samples(subject, samples), strict=True):
        np.testing.assert_allclose(outcome.outputs["y"], run(subject, feeds)["y"], atol=tolerance)
    assert acuity.calls == 1


@needs_acuity
def test_the_matmul_cure_emulates_right():
    target, original = resolve("stm32mp25"), graph(MATMUL)
    cured, feeds = fix_graph(original, target)[0], random_inputs(original)
    assert "MatMul" not in {node.op for node in cured.nodes}
    np.testing.assert_allclose(open_toolchain(target)(cured, feeds).outputs["z"], run(original, feeds)["z"], atol=0.05)
