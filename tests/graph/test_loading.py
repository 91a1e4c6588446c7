import os

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from npufit.errors import InputError
from npufit.graph import load, save, saving, to_proto, wire
from npufit.numerics.reference import run
from npufit.numerics.samples import random_inputs
from tests.support import graph, model, needs_shared, run_cli, shared_models

DENSE = "(float[1,128] x) => (float[1,64] y) { [dense] y = MatMul(x, w) }"


def dense():
    return model(DENSE, w=(128, 64))


def with_external_weights(folder, location="weights.bin"):
    folder.mkdir(exist_ok=True)
    onnx.save(dense(), folder / "m.onnx", save_as_external_data=True, location="weights.bin", size_threshold=0)
    proto = onnx.load(folder / "m.onnx", load_external_data=False)
    proto.graph.initializer[0].external_data[0].value = location
    (folder / "m.onnx").write_bytes(proto.SerializeToString())
    return folder / "m.onnx"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (dense().SerializeToString()[:-3000], "cut short"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS"),
        (b"\x1c\0\0\0TFL3\0\0", "TFLite"),
        (b"PK\x03\x04archive", "PyTorch"),
        (b"VPMN\0\0\0\0", ".nb"),
        (b"just some text\n", "not an ONNX model"),
        (model("(float[2] x) => (y) { a = Add(x, b) b = Relu(a) y = Relu(b) }").SerializeToString(), "cycle"),
        (model("(float[2] x) => (y) { y = Add(x, ghost) }").SerializeToString(), "nothing produces"),
        (model("(float[2] x) => (y) { y = Relu(x) y = Neg(x) }").SerializeToString(), "written twice"),
        (model("(float[2] x, float[3] z) => (y) { [sum] y = Add(x, z) }").SerializeToString(), "'sum'"),
        (model("(float[6] x) => (y) { y = Reshape(x, s) }", s=[2, 2]).SerializeToString(), "6 elements"),
        (model("(float[1,3,4,4] x) => (y) { y = Conv(x, w) }", w=(2, 4, 1, 1)).SerializeToString(), "channels"),
        (model("(float[1] x) => (y) { y = Expand(x, s) }", s=[2**20, 2**20]).SerializeToString(), "too large"),
        (model("(float[2] x) => (y) { y = Relu(x) }", opset=6).SerializeToString(), "opset 6"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_model_gets_one_line_and_no_output(tmp_path, content, cause):
    (tmp_path / "m.onnx").write_bytes(content)
    result = run_cli("fix", tmp_path / "m.onnx", "-t", "tda4vh", "-o", tmp_path / "out.onnx")
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert cause in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]


@given(st.data())
def test_a_damaged_file_loads_or_is_refused(tmp_path_factory, data):
    text = "(float[1,2,4,4] x) => (y) { c = Conv<pads=[1,1,1,1]>(x, w) r = Reshape(c, s) y = Softmax<axis=1>(r) }"
    content = bytearray(model(text, w=(2, 2, 3, 3), s=[2, 16]).SerializeToString())
    for _ in range(data.draw(st.integers(1, 3))):
        content[data.draw(st.integers(0, len(content) - 1))] = data.draw(st.integers(0, 255))
    path = tmp_path_factory.mktemp("damaged") / "m.onnx"
    path.write_bytes(content)
    assert run_cli("check", path, "-t", "tda4vh").exit_code in (0, 1, 2)


@given(st.lists(st.integers(0, 3 * wire.LARGE_WEIGHT_BYTES // 4), max_size=4))
def test_the_wire_format_agrees_with_protobuf(sizes):
    proto = model("(float[2] x) => (y) { y = Relu(x) }", **{f"w{index}": (size,) for index, size in enumerate(sizes)})
    content = proto.SerializeToString()
    light, spans = wire.parse(lambda span: content[span.start : span.stop], len(content))
    large = {name: content[span.start : span.stop] for name, span in spans.items()}
    headers = [tensor for tensor in light.graph.initializer if tensor.name in large]
    rest = onnx.ModelProto.FromString(light.SerializeToString())
    del rest.graph.initializer[:]
    rest.graph.initializer.extend(tensor for tensor in light.graph.initializer if tensor.name not in large)
    again = onnx.ModelProto.FromString(b"".join(wire.serialize(rest, [(one, large[one.name]) for one in headers])))
    assert sorted(again.graph.initializer, key=lambda tensor: tensor.name) == list(proto.graph.initializer)
    assert again.graph.node == proto.graph.node


def test_external_weights_are_read_from_the_models_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(with_external_weights(tmp_path).parent)
    np.testing.assert_array_equal(load("m.onnx").value("w"), load(dense()).value("w"))


@pytest.mark.parametrize("way", ["parent", "absolute", "symlink", "hard link", "missing", "short"])
def test_external_weights_cannot_come_from_elsewhere(tmp_path, way):
    secret = tmp_path / "secret.bin"
    secret.write_bytes(bytes(128 * 64 * 4))
    location = {"parent": "../secret.bin", "absolute": str(secret)}.get(way, "other.bin")
    path = with_external_weights(tmp_path / "model", location)
    if way in ("symlink", "hard link"):
        (os.symlink if way == "symlink" else os.link)(secret, path.parent / location)
    if way == "short":
        (path.parent / location).write_bytes(b"0")
    with pytest.raises(InputError, match="outside" if way in ("parent", "absolute", "symlink") else way):
        load(path)


def test_saving_never_touches_an_input(tmp_path):
    path = with_external_weights(tmp_path)
    (tmp_path / "link.onnx").symlink_to(path)
    for name in ("m.onnx", "weights.bin", "link.onnx"):
        with pytest.raises(InputError, match="also an input"):
            save(load(path), tmp_path / name)


def test_a_huge_model_is_saved_with_a_data_file_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "MAX_SINGLE_FILE_BYTES", 1000)
    (tmp_path / "out.onnx.data").write_bytes(b"of an earlier model")
    original = load(with_external_weights(tmp_path))
    save(original, tmp_path / "out.onnx")
    assert (tmp_path / "out.onnx.data").read_bytes() == b"of an earlier model"
    stored = onnx.numpy_helper.to_array(onnx.load(tmp_path / "out.onnx").graph.initializer[0])
    np.testing.assert_array_equal(stored, original.value("w"))


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    (tmp_path / "out.onnx").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(InputError, match="No space"):
        save(load(dense()), tmp_path / "out.onnx")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"out.onnx": b"old"}


def test_inputs_are_pinned():
    proto = model("(float[N,3,H,W] x, float[N,H] m) => (y, m) { y = Relu(x) }")
    assert [known.dims for known in load(proto).inputs.values()] == [(1, 3, None, None), (1, None)]
    assert [known.dims for known in load(proto, {"x": (2, 3, 8, 9)}).inputs.values()] == [(2, 3, 8, 9), (2, 8)]
    for shapes, cause in (({"z": (1,)}, "inputs are 'x', 'm'"), ({"x": (1, 4, 8, 8)}, r"\?x3x\?x\?")):
        with pytest.raises(InputError, match=cause):
            load(proto, shapes)


def test_unnamed_duplicate_and_unsorted_nodes():
    loaded = load(model("(float[2] x) => (y) { [twin] y = Neg(b) a = Relu(x) [twin] b = Abs(a) }"))
    assert [node.op for node in loaded.nodes] == ["Relu", "Abs", "Neg"]
    assert [loaded.source.given_names.get(node.name, node.name) for node in loaded.nodes] == ["a", "twin", "twin"]
    assert run(loaded, {"x": np.float32([-1, 2])})["y"].tolist() == [0, -2]


def test_shape_arithmetic_is_followed():
    text = """(float[N,6,4] x) => (y) {
        s = Shape(x) c = Gather(s, one) half = Div(c, two) to = Concat<axis=0>(half, rest) y = Reshape(x, to) }"""
    loaded = load(model(text, one=[1], two=[2], rest=[-1]))
    assert loaded.type("y").shape == (3, 8)
    assert [op.type for op in loaded.ops()] == ["Reshape"]


def test_a_long_chain_of_constants_needs_no_recursion():
    body = " ".join(f"s{index + 1} = Identity(s{index})" for index in range(3000))
    assert graph(f"(float[6] x) => (y) {{ {body} y = Reshape(x, s3000) }}", s0=[2, 3]).type("y").shape == (2, 3)


def test_bodies_keep_what_they_capture():
    text = """(float[2] x, bool c) => (y) { r = Relu(x) y = If(c) <
        then_branch = t () => (float[2] a) { a = Add(r, w) }, else_branch = e () => (float[2] b) { b = Neg(x) }> }"""
    loaded = graph(text, w=(2,))
    assert set(loaded.nodes[-1].reads) == {"c", "r", "w", "x"}
    onnx.checker.check_model(to_proto(loaded), full_check=True)


@needs_shared
@pytest.mark.parametrize(("path", "shapes"), shared_models(), ids=lambda value: getattr(value, "stem", ""))
def test_inferred_types_are_those_that_onnx_runtime_gives(path, shapes):
    loaded = load(path, shapes)
    for name, array in run(loaded, random_inputs(loaded), list(loaded.producers)).items():
        known = loaded.type(name)
        assert known.shape in (None, array.shape) and known.dtype == array.dtype, name


@pytest.mark.parametrize(("opset", "ops"), [(17, ["Softmax"]), (11, ["Scores"])])
def test_a_function_of_another_opset_is_inlined_if_its_operators_are_the_same(opset, ops):
    proto = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["" : 18, "own" : 1]>
        test (float[2,3] x) => (float[2,3] y) {{ y = own.Scores(x) }}
        <domain: "own", opset_import: ["" : {opset}]> Scores (a) => (b) {{ b = Softmax(a) }}""")
    loaded = load(proto)
    assert [node.op for node in loaded.nodes] == ops
    assert bool(loaded.source.notes) == (ops == ["Softmax"])
    assert proto.functions[0].opset_import[0].version == opset
