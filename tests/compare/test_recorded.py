import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import npufit
from npufit.api.comparing import compare_outputs, compare_traces
from npufit.comparison.traces import open_traces
from npufit.errors import InputError
from npufit.graph import load, save
from npufit.numerics.metrics import metrics
from npufit.numerics.reference import run
from npufit.numerics.samples import random_inputs
from npufit.rules.target import Target
from npufit.vendors.tidl.traces import parse_layer_info, parse_trace_name
from tests.simulation.device import tensors_of
from tests.simulation.faults import at_nodes
from tests.simulation.fixed_point import FixedPoint, Settings
from tests.simulation.networks import net
from tests.simulation.number_formats import eight_bit, half
from tests.support import SHARED, graph, model, needs_shared, run_cli

MISTAKES = {
    "bgr": lambda x: x[:, ::-1],
    "layout": lambda x: x.transpose(0, 2, 3, 1).reshape(x.shape),
    "input-scale": lambda x: x * 255,
    "input-type": lambda x: np.trunc(x),
    "another-input": lambda x: random_inputs(net(), seed=1)["x"],
}


def report(*arguments):
    done = run_cli("compare", *arguments, "--json")
    assert done.exit_code in (0, 1), done.output
    return json.loads(done.stdout)


@pytest.fixture
def case(tmp_path):
    save(net(), tmp_path / "net.onnx")
    np.savez(tmp_path / "in.npz", **random_inputs(net()))
    (tmp_path / "traces").mkdir()
    return [tmp_path / "net.onnx", "--inputs", tmp_path / "in.npz", "-o", tmp_path / "maps"]


@pytest.mark.parametrize("traces_input", [False, True])
@pytest.mark.parametrize("code", MISTAKES)
def test_the_set_up_is_ruled_out_in_traces(code, traces_input):
    feeds = random_inputs(net())
    fed = {"x": np.ascontiguousarray(MISTAKES[code](feeds["x"]))}
    tensors = tensors_of(net(), fed, eight_bit) | (fed if traces_input else {})
    result = compare_traces(net(), [feeds], tensors, Target())
    assert (result.verdict, result.culprits, [mistake.code for mistake in result.harness]) == ("mismatch", [], [code])


@pytest.mark.parametrize("code", ["bgr", "layout", "input-scale"])
def test_the_set_up_is_ruled_out_in_final_outputs(code):
    feeds = random_inputs(net())
    tensors = tensors_of(net(), {"x": np.ascontiguousarray(MISTAKES[code](feeds["x"]))}, eight_bit)
    result = compare_outputs(net(), [feeds], {"y": tensors["y"]}, Target())
    assert (result.culprits, [mistake.code for mistake in result.harness]) == ([], [code])


def test_a_mistake_in_the_set_up_does_not_hide_a_fault():
    feeds = random_inputs(net())
    tensors = tensors_of(net(), {"x": feeds["x"][:, ::-1].copy()}, half, pool=np.zeros_like)
    result = compare_traces(net(), [feeds], tensors, Target())
    assert ([culprit.node for culprit in result.culprits], result.harness[0].code) == (["pool"], "bgr")


def test_swapped_outputs():
    subject = graph("(float[1,4,8,8] x) => (y, z) { y = Relu(x) z = Neg(x) }")
    feeds = random_inputs(subject)
    right = run(subject, feeds)
    result = compare_outputs(subject, [feeds], {"arr_0": right["z"], "arr_1": right["y"]}, Target())
    assert (result.culprits, [mistake.code for mistake in result.harness]) == ([], ["swapped-outputs"])


@pytest.mark.parametrize(
    ("stored", "codes"),
    [
        (lambda y: y, []),
        (lambda y: y.astype(np.float16), []),
        (lambda y: np.rint(y * 127 / np.abs(y).max()).astype(np.int8), []),
        (lambda y: y.transpose(0, 2, 3, 1), ["layout"]),
        (lambda y: np.pad(y, [(0, 0), (0, 0), (0, 0), (0, 6)]), ["padded-buffers"]),
        (lambda y: np.pad(y, [(0, 0), (0, 0), (1, 1), (1, 1)]), ["padded-buffers"]),
    ],
)
def test_raw_outputs_of_any_type_and_padding(case, tmp_path, stored, codes):
    stored(tensors_of(net())["y"]).tofile(tmp_path / "out.bin")
    result = report(*case, "--outputs", tmp_path / "out.bin")
    assert (result["culprits"], [mistake["code"] for mistake in result["harness"]]) == ([], codes)


def test_outputs_that_ignore_their_input():
    samples = [random_inputs(net(), seed) for seed in range(3)]
    stale = np.concatenate([tensors_of(net(), samples[0])["y"]] * 3)
    (culprit,) = compare_outputs(net(), samples, {"y": stale}, Target()).culprits
    assert (culprit.code, culprit.located) == ("input-independent", False)


def test_a_fault_in_a_late_sample_is_found():
    samples = [random_inputs(net(), seed) for seed in range(12)]
    outputs = np.concatenate([tensors_of(net(), feeds)["y"] for feeds in samples])
    outputs[11] = 0
    result = compare_outputs(net(), samples, {"y": outputs}, Target())
    assert (result.culprits[0].code, result.notes[0]) == ("all-zeros", "This is sample 12 of 12.")


def test_a_constant_output_is_judged_too():
    subject = graph("(float[4,4] x) => (y, anchors) { y = Relu(x) [grid] anchors = Mul(w, w) }", w=(4, 4))
    feeds = random_inputs(subject)
    right = run(subject, feeds)
    assert compare_outputs(subject, [feeds], right, Target()).ok
    (culprit,) = compare_outputs(subject, [feeds], right | {"anchors": right["anchors"] * 2}, Target()).culprits
    assert (culprit.node, culprit.code) == ("grid", "gain")


def test_traces_of_another_shape_are_no_match():
    feeds, tensors = [random_inputs(net())], tensors_of(net())
    (culprit,) = compare_traces(net(), feeds, tensors | {"y": tensors["y"][:, :2]}, Target()).culprits
    assert (culprit.node, culprit.code) == ("head", "wrong-shape")
    smaller = {name: array[..., :3] for name, array in tensors.items()}
    with pytest.raises(InputError, match="Most traces do not fit"):
        compare_traces(net(), feeds, smaller | {"a": tensors["a"]}, Target())


@pytest.mark.parametrize("is_flat", [False, True])
@pytest.mark.parametrize("faults", [{}, {"relu": lambda values: np.roll(values, 1, -1)}])
def test_dumps_whose_shape_does_not_show_that_their_channels_come_last(is_flat, faults):
    subject = graph(
        "(float[1,3,8,8] x) => (y) { cube = Conv(x, w) [relu] b = Relu(cube) y = Conv(b, v) }",
        w=(8, 3, 1, 1),
        v=(6, 8, 1, 1),
    )
    dumps = {name: array.transpose(0, 2, 3, 1) for name, array in tensors_of(subject, **faults).items()}
    dumps = {name: array.reshape(-1) if is_flat else array for name, array in dumps.items()}
    result = compare_traces(subject, [random_inputs(subject)], dumps, Target())
    assert ([culprit.node for culprit in result.culprits], result.ok) == (list(faults), not faults)


def test_tidl_traces_need_no_inputs_and_the_unmatched_are_listed(case, tmp_path):
    feeds, folder = random_inputs(net()), tmp_path / "traces"
    device = FixedPoint(net(), Settings(subgraphs=2), [feeds])
    device.write(device.traces(feeds, *at_nodes({"relu": lambda values: values * 0.8})), folder)
    (folder / "tidl_trace_subgraph_0_0099_00001_00001_00002x00002.y").write_bytes(bytes(4))
    (folder / "tidl_trace_subgraph_0_0098_00001_00001_00002x00002_float.bin").write_bytes(bytes(3))
    for listing in folder.glob("*.txt"):
        listing.write_text(listing.read_text().replace("\n", "\r\n"), "utf-16")
    result = report(case[0], *case[3:], "--traces", folder)
    assert [(one["node"], one["nodes"], one["code"]) for one in result["culprits"]] == [
        ("stem", ["stem", "norm", "relu"], "gain")
    ]
    assert sorted(one["name"].split("_")[4] for one in result["unmatched"]) == ["0098", "0099"]


def test_a_layer_that_the_importer_added_does_not_stand_in_for_its_namesake(tmp_path):
    for data_id in (1, 2, 3):
        (tmp_path / f"t_{data_id:04d}_00008_00020x00016.y").write_bytes(bytes([data_id]) * 2560)
    (tmp_path / "n.layer_info.txt").write_text("1 1 c \n2 2 c__1 \n3 3 d_TIDL_0 \n")
    traces = open_traces(net(), tmp_path)
    assert {name: int(array.max()) for name, array in traces.items()} == {"c": 1, "d": 3}
    assert list(traces.unmatched) == ["t_0002_00008_00020x00016.y"]


@given(
    st.sampled_from(["", "net.txt_", "tidl_trace_1234_", "tidl_trace_0001_0002_", "tidl_trace_subgraph_0_C7x_1_"]),
    st.integers(0, 1535),
    st.sampled_from(["{:05d}", "{:05d}_{:05d}", "{:04d}_{:04d}_{:05d}_{:05d}"]),
    st.lists(st.integers(1, 4), min_size=6, max_size=6),
)
def test_trace_names_read_back(tmp_path_factory, base, data_id, form, sizes):
    shape = (*sizes[: form.count("{")], *sizes[-2:])
    path = tmp_path_factory.mktemp("t") / f"{base}{data_id:04d}_{form.format(*sizes)}_{shape[-1]:05d}x{shape[-2]:05d}.y"
    path.write_bytes(bytes(int(np.prod(shape))))
    trace = parse_trace_name(path)
    assert (trace.base, trace.data_id, trace.shape) == (base, data_id, shape)


@given(st.lists(st.text("ab/;:0123", min_size=1), min_size=1), st.sampled_from(["", "1 "]))
def test_layer_info_reads_back(names, core_mode):
    rows = [f"{index + 7} {index} {core_mode}{name} " for index, name in enumerate(names)]
    assert parse_layer_info("\n".join(["Layers", *rows, f"99 0 {core_mode}closing "])) == dict(enumerate(names))


def test_heat_maps_replace_nothing_and_do_not_pile_up(case, tmp_path):
    for name, array in tensors_of(net(), pool=np.zeros_like).items():
        np.save(tmp_path / "traces" / f"{name}.npy", array)
    (tmp_path / "maps").mkdir()
    (tmp_path / "maps/pool.device.png").write_text("mine")
    for _ in range(2):
        files = report(*case, "--traces", tmp_path / "traces")["culprits"][0]["heat_maps"]
    assert (tmp_path / "maps/pool.device.png").read_text() == "mine"
    assert len(list((tmp_path / "maps").iterdir())) == 4
    colours = {kind: len(Image.open(path).getcolors()) for kind, path in files.items()}
    assert colours["device"] == 1 < colours["reference"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "one source"),
        (["--traces", "traces"], "No trace belongs"),
        (["--traces", "nowhere"], "no such file"),
        (["--traces", "net.onnx"], "as an .npz"),
        (["--outputs", "odd.bin"], "in no type or padding"),
        (["--outputs", "q=odd.bin"], "no output of the model"),
        (["--traces", "."], "layer_info.txt"),
        (["--outputs", "in.npz", "-o", "odd.bin/maps"], "need a folder"),
    ],
)
def test_bad_input_gets_one_line(case, tmp_path, monkeypatch, arguments, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "odd.bin").write_bytes(bytes(7))
    (tmp_path / "t_0001_00001_00001x00001.y").write_bytes(bytes(1))
    done = run_cli("compare", *case, *arguments)
    assert (done.exit_code, done.stderr.count("\n")) == (2, 1)
    assert words in done.stderr


@needs_shared
@pytest.mark.parametrize("file", ["network_val_io.npz", "network_val_c_outputs_1.csv"])
def test_sts_metrics_match_its_own_report(file, tmp_path):
    folder = SHARED / "samples/st/validate-2.2.0"
    stated = json.loads((folder / "network_c_info.json").read_text())["validation"]["val_metrics"][0]
    path = shutil.copy(folder / file, tmp_path) if file.endswith("npz") else folder / file
    result = report(next(folder.glob("*.onnx")), "--outputs", path)
    assert result["verdict"] == "match"
    for key in ("rmse", "mae", "l2r", "mean", "std", "nse", "cos"):
        assert result["outputs"][0]["metrics"][key] == pytest.approx(stated[key], rel=2e-5)


@needs_shared
def test_the_matmul_case(tmp_path):
    path = SHARED / "cases/threads/mp25_matmul.onnx"
    np.savez(tmp_path / "in.npz", **random_inputs(load(path)))
    np.savez(tmp_path / "out.npz", np.zeros((1, 16, 8), np.float16))
    arguments = ["--inputs", tmp_path / "in.npz", "--outputs", tmp_path / "out.npz", "-t", "stm32mp25", "-o", tmp_path]
    (culprit,) = report(path, *arguments)["culprits"]
    assert (culprit["node"], culprit["code"], bool(culprit["known_defects"])) == ("culprit", "all-zeros", True)


@needs_shared
def test_the_neg_case(tmp_path):
    x = np.random.default_rng(0).uniform(-2, 2, (10, 1, 1, 32))
    always = np.full(x.shape, 127, np.int8)
    np.savez(tmp_path / "n_val_io.npz", m_inputs_1=x, m_outputs_1=1 - x, c_outputs_1=always)
    result = report(SHARED / "cases/threads/n6_neg.onnx", "--outputs", tmp_path / "n_val_io.npz", "-o", tmp_path)
    assert [(culprit["op"], culprit["code"]) for culprit in result["culprits"]] == [("Neg", "constant")]


def test_the_metrics_that_the_neg_cases_author_posted():
    x = np.rint(np.random.RandomState(42).uniform(0, 255, (10, 32)))
    found = metrics(1 - x, np.ones_like(x))
    posted = (146.49307, 146.49307, -125.875, 75.05536, -2.809524, -0.857454)
    assert (found.rmse, found.l2r, found.mean, found.std, found.nse, found.cos) == pytest.approx(posted, rel=1e-6)


@needs_shared
@pytest.mark.parametrize(("name", "axis", "noun"), [("height", 2, "row"), ("width", 3, "column")])
def test_the_resize_case(name, axis, noun):
    subject = load(SHARED / f"cases/threads/tda4vm_resize_{name}.onnx")
    tensors = tensors_of(subject, culprit=lambda values: values.take(np.minimum(np.arange(16), 8), axis))
    (culprit,) = compare_traces(subject, [random_inputs(subject)], tensors, Target()).culprits
    assert (culprit.node, culprit.code) == ("culprit", "region-repeated")
    assert f"{noun} 8 is repeated in {noun}s 9 to 15" in culprit.diagnosis


def test_float_zeros_do_not_pass_for_the_code_zero():
    text = "(float[1] x) => (float[1] y) { s = Sigmoid(x) q = QuantizeLinear(s, k, z) y = DequantizeLinear(q, k, z) }"
    scorer = model(text, k=1 / 256, z=np.int8(-128))
    zero = np.zeros(1, np.float32)
    assert npufit.compare(scorer, inputs={"x": zero}, outputs={"y": zero}).verdict == "mismatch"
