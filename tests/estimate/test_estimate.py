from itertools import pairwise

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import npufit
from benchmarks.estimate.mobilenets import Network, mobilenet
from npufit.estimation import Costs, itemize
from npufit.estimation.memory import Buffer, peak_bytes, spilled
from npufit.graph import load
from npufit.prediction.check import check
from npufit.rules.schema import PerformanceTable, Profile
from npufit.rules.target import resolve
from tests.support import graph, model, run_cli

CONV = "(float[1,16,32,32] x) => (y) { [conv] c = Conv<pads=[1,1,1,1]>(x, w)  [relu] y = Relu(c) }"


def convs(size, *channels, per_channel=True, **settings):
    """An int8 chain of Convs on a square image."""
    net = Network(per_channel)
    x = net.node("DequantizeLinear", "x", *net.grid)
    for inputs, outputs in pairwise(channels):
        x = net.conv(x, inputs, outputs, **settings)
    image = onnx.helper.make_tensor_value_info("x", onnx.TensorProto.INT8, [1, channels[0], size, size])
    output = onnx.helper.make_tensor_value_info(x, onnx.TensorProto.FLOAT, None)
    body = onnx.helper.make_graph(net.nodes, "convs", [image], [output], net.weights)
    return load(onnx.helper.make_model(body, opset_imports=[onnx.helper.make_opsetid("", 13)], ir_version=8))


def checked(subject, target, precision=None, **changes):
    profiles = [Profile(performance=[PerformanceTable(set=changes)])]
    return check(subject, resolve(target, precision=precision, profiles=profiles))


def test_nodes_and_overheads_add_up_and_each_chip_names_its_basis():
    subject = load(mobilenet(1, 0.25, 96, 5))
    bases = {"n6": "fitted", "mp25": "fitted", "mp23": "datasheet", "vsinpu": "datasheet", "am62a": "datasheet"}
    for target, basis in (bases | {"qnn": "datasheet"}).items():
        result = checked(subject, target)
        estimate = result.estimate
        assert sum(one.ms for one in (*result.nodes, *estimate.overheads)) == pytest.approx(estimate.ms)
        assert estimate.ms_range[0] < estimate.ms < estimate.ms_range[1]
        assert (estimate.basis, bool(estimate.notes), estimate.fits) == (basis, basis == "datasheet", True)


def test_a_product_takes_the_longest_of_computing_streaming_and_loading_weights():
    def ms(**npu):
        rates = {"launch_us": 0, "serial": 0, "gmacs": 1e6, "read_ns": 0, "write_ns": 0, "units": 1}
        memory = {"weights_gbps": npu.pop("weights_gbps", 1e6)}
        return sum(one.ms for one in checked(convs(10, 8, 16, kernel=3), "n6", npu=rates | npu, memory=memory).nodes)

    assert ms(gmacs=2) == pytest.approx(100 * 16 * 8 * 9 / 2e6)
    assert ms(gmacs=2, output_lanes=64) == pytest.approx(4 * ms(gmacs=2))
    assert ms(write_ns=3) == pytest.approx(100 * 16 * 3e-6)
    assert ms(weights_gbps=0.5, write_ns=1) == pytest.approx(16 * 8 * 9 / 0.5e6)


def test_a_float_model_is_estimated_as_it_really_runs():
    subject, values = graph(CONV, w=(64, 16, 3, 3)), 64 * 16 * 9
    sizes = {target: checked(subject, target).estimate.weight_bytes for target in ("tda4vm", "qnn", "n6")}
    assert sizes == {"tda4vm": values, "qnn": 2 * values, "n6": 4 * values}
    assert checked(subject, "tda4vm", "int16").nodes[0].ms > 1.5 * checked(subject, "tda4vm").nodes[0].ms
    assert checked(subject, "n6").estimate.ms > 50 * checked(convs(32, 16, 64, kernel=3), "n6").estimate.ms


def test_per_channel_weights_cost_the_stm32mp25_several_times_as_much():
    slow, fast = (checked(convs(56, 32, 96, 32, per_channel=one), "mp25").estimate.ms for one in (True, False))
    assert slow > 3 * fast


def test_a_fused_activation_takes_no_time_and_no_buffer():
    result = checked(graph(CONV, w=(64, 16, 3, 3)), "tda4vm")
    assert [bool(one.ms) for one in result.nodes] == [True, False]
    assert result.estimate.activation_bytes == (16 + 64) * 32 * 32


def test_a_skip_connection_stays_live_and_a_reshape_shares_its_buffer():
    text = """(float[1,8,10,10] x) => (y) {
        a = Conv(x, w)  b = Conv(a, w)  c = Conv(b, w)  d = Conv(c, w)
        s = Concat<axis=1>(d, %s)  y = Reshape(s, to) }"""
    peaks = [
        checked(graph(text % other, w=(8, 8, 1, 1), to=np.array([1, 16, 100, 1])), "tda4vm").estimate.activation_bytes
        for other in ("d", "a")
    ]
    assert peaks == [3 * 800, 4 * 800]


def test_a_fallback_pays_for_its_boundaries_and_partitions():
    subject = graph("(float[1,8,10,10] x) => (y) { a = Conv(x, w)  b = Sin(a)  y = Conv(b, w) }", w=(8, 8, 1, 1))
    costs, (first, _, last) = Costs(resolve("tda4vm")), subject.nodes
    estimate, _ = itemize(subject, dict(zip(subject.nodes, ("npu", "cpu", "npu"))), [[first], [last]], costs)
    assert [one.tensor for one in estimate.overheads] == ["x", "a", "b", "y", None]
    assert estimate.overheads[-1].ms == 2 * costs.partition_ms


def test_a_spill_and_a_model_that_does_not_fit_say_by_how_much():
    subject = convs(32, 16, 64, 16)  # 16 and 64 KiB are live together
    roomy, tight = (checked(subject, "n6", memory={"internal_kib": kib}) for kib in (80, 79))
    assert not roomy.findings
    assert (tight.estimate.external_bytes, tight.estimate.fits, tight.ok) == (64 * 1024, True, True)
    assert tight.estimate.ms == pytest.approx(roomy.estimate.ms + tight.estimate.spill_ms)
    assert tight.findings[0].message.startswith("64.0 KiB of its activations find no room")

    small = checked(subject, "n6", memory={"internal_kib": 70, "external_kib": 0, "board": "my board"})
    assert (small.estimate.fits, small.ok, small.findings[0].rule) == (False, False, "n6-exceeds-memory")
    assert "10.0 KiB too much for my board" in small.findings[0].message
    assert checked(subject, "n6", memory={"flash_kib": 1}).estimate.excess_bytes == roomy.estimate.weight_bytes - 1024


@given(st.lists(st.tuples(st.integers(1, 50), st.integers(0, 9), st.integers(0, 5)), max_size=20), st.integers(0, 150))
def test_what_does_not_spill_fits_the_chip(spans, capacity):
    stored = [Buffer(size, first, first + length) for size, first, length in spans]
    outside = set(map(id, spilled(stored, capacity)))
    assert peak_bytes([one for one in stored if id(one) not in outside]) <= capacity
    assert bool(outside) == (peak_bytes(stored) > capacity)


def test_what_is_not_known_widens_the_range_or_gives_no_figure():
    dynamic = check(
        load(model(CONV.replace("32,32", "H,W").replace("(y)", "(float[1,4,H,W] y)"), w=(4, 16, 3, 3))),
        resolve("tda4vm"),
    )
    assert (dynamic.estimate.ms, dynamic.estimate.fits, dynamic.nodes[0].ms) == (None, None, None)
    assert "--shape" in dynamic.estimate.notes[0]

    subject, costs = graph(CONV, w=(64, 16, 3, 3)), Costs(resolve("tda4vm"))
    known, unknown = (itemize(subject, dict.fromkeys(subject.nodes, at), [], costs)[0] for at in ("npu", "unknown"))
    assert unknown.ms == known.ms
    assert unknown.ms_range[1] > itemize(subject, dict.fromkeys(subject.nodes, "cpu"), [], costs)[0].ms

    tail = checked(graph(CONV.replace("Relu", "NonZero"), w=(64, 16, 3, 3)), "tda4vm").estimate
    assert tail.ms_range[1] > 4 * tail.ms
    assert any("depend on the data" in note for note in tail.notes)


def test_the_report_prices_a_fallback_and_a_profile_changes_one_chip(tmp_path):
    text = "(float[1,8,99,99] x) => (float[1,8,99,99] y) { a = Conv(x, w)  [odd] y = Softplus(a) }"
    onnx.save(model(text, w=(8, 8, 1, 1)), path := tmp_path / "m.onnx")
    shown = run_cli("check", path, "-t", "tda4vm", "--sdk", "9.2").stdout
    assert "from the datasheet" in shown
    assert any(line.split()[-3:] == ["CPU", "Softplus", "odd"] for line in shown.splitlines())

    (profile := tmp_path / "p.toml").write_text('[[performance]]\ndevices = ["J721E"]\nset.memory.external_kib = 1\n')
    assert [npufit.check(path, one, profile=profile).estimate.fits for one in ("tda4vm", "am62a")] == [False, True]
    profile.write_text("[[performance]]\nset.npu.gmacs = 0\n")
    refused = run_cli("check", path, "-t", "tda4vm", "--profile", profile)
    assert (refused.exit_code, "set.npu.gmacs" in refused.stderr) == (2, True)
