"""A result holds the weights that the command saw, whatever happens to their source."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import npufit
from npufit.graph import load, wire
from tests.support import model

SIZE = 128  # large enough for the weight to be read apart from the graph


def dense(value, size=SIZE):
    text = f"(float[1,{size}] x) => (float[1,{size}] y) {{ a = MatMul(x, w) y = LeakyRelu<alpha=0.5>(a) }}"
    return model(text, w=np.full((size, size), value, np.float32))


def export(value, size=SIZE, *, external=False):
    proto = dense(value, size)
    (weight,) = proto.graph.initializer
    Path("m.data").write_bytes(weight.raw_data)  # in place, which onnx.save refuses to do
    if external:
        onnx.external_data_helper.set_external_data(weight, "m.data")
        weight.ClearField("raw_data")
    onnx.save(proto, "m.onnx")


def weights(proto):
    return np.unique([numpy_helper.to_array(one) for one in proto.graph.initializer]).tolist()


CHANGES = {
    "rewritten": lambda external: export(2, external=external),
    "smaller": lambda external: export(2, 8, external=external),
    "emptied": lambda _: [os.truncate(name, 0) for name in ("m.onnx", "m.data")],
    "deleted": lambda _: [Path(name).unlink() for name in ("m.onnx", "m.data")],
}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_results_outlast_their_files(change, external):
    export(1, external=external)
    fixed, parted = npufit.fix("m.onnx", "sm8650"), npufit.split("m.onnx", at="a")
    checked, page = npufit.check("m.onnx", "sm8650"), npufit.check("m.onnx", "sm8650").to_html()
    CHANGES[change](external)
    fixed.save("out.onnx")
    assert weights(onnx.load("out.onnx")) == weights(fixed.model) == weights(parted.models[0]) == [1]
    assert checked.to_html() == page


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_weight_that_is_read_late_is_refused_if_its_file_changed(change, external):
    export(1, external=external)
    os.utime("m.data" if external else "m.onnx", (0, 0))  # a coarse clock could give the change the same time
    graph = load("m.onnx", lazily=True)
    CHANGES[change](external)
    with pytest.raises(npufit.InputError, match="changed or removed while"):
        graph.value("w")


def test_a_file_that_shrinks_while_it_is_parsed(monkeypatch):
    export(1)
    parse = wire.parse
    monkeypatch.setattr(wire, "parse", lambda *arguments: os.truncate("m.onnx", 9) or parse(*arguments))
    with pytest.raises(npufit.InputError, match="changed or removed while"):
        load("m.onnx")


@pytest.mark.parametrize("size", [2, SIZE])
def test_a_result_outlasts_the_callers_proto(size):
    proto = dense(1, size)
    fixed = npufit.fix(proto, "sm8650")
    assert proto == dense(1, size)
    before = fixed.model
    proto.graph.initializer[0].raw_data = bytes(4 * size * size)
    proto.graph.node[1].attribute[0].f = 9
    assert fixed.model == before
    assert weights(before) == [1]


def test_the_original_is_known_from_another_folder(tmp_path, monkeypatch):
    npufit.fix(dense(1), "sm8650", output="m.onnx")
    fixed = npufit.fix("m.onnx", "sm8650")
    Path("inner").mkdir()
    monkeypatch.chdir("inner")
    with pytest.raises(npufit.InputError, match="also an input"):
        fixed.save(tmp_path / "m.onnx")
