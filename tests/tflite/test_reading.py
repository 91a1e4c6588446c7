"""How the file is stored, and files that are damaged."""

import os
import sys
import time

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

import npufit
from npufit.errors import InputError
from npufit.graph import load
from npufit.graph.imported import OPAQUE_DOMAIN
from npufit.numerics.conversion import converted
from npufit.numerics.reference import run
from npufit.numerics.samples import random_inputs
from tests.support import run_cli
from tests.tflite.cases import CASES, Draw
from tests.tflite.files import File, small_network

pytestmark = pytest.mark.usefixtures("litert_in_process")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.bin"  # the content tells the format


def dense_layer(f, weight, path):
    """A graph that gives its weight, transposed, for the unit matrix."""
    graph = load(f.save(path, f.op("FULLY_CONNECTED", f.input([4, 4]), weight, None, options="FullyConnected")))
    assert converted(graph)[1].verified
    return run(graph, {next(iter(graph.inputs)): np.eye(4, dtype=np.float32)})[graph.outputs[0]].T


def test_float16_weights(path):
    f, values = File(), np.float16(np.arange(8).reshape(2, 4) / 3)
    assert np.array_equal(dense_layer(f, f.op("DEQUANTIZE", values, out=f.tensor([2, 4])), path), values)


def test_four_bit_weights(path):
    f, values = File(), np.int8([[-7, 1, 2, 7], [0, -1, 5, -3]])
    packed = np.uint8(values.ravel()[::2] & 15) | np.uint8(values.ravel()[1::2] & 15) << 4
    weight = f.constant(packed, shape=[2, 4], dtype="int4", scale=[0.5, 0.25])
    assert np.array_equal(dense_layer(f, weight, path), values * [[0.5], [0.25]])


def test_old_dynamic_range_weights_are_signed(path):
    f, values = File(), np.int8([[-127, 1, 2, 127], [0, -1, 5, -3]])
    assert np.array_equal(dense_layer(f, f.constant(values.view(np.uint8), scale=0.5), path), values / 2)


def test_an_lstm_keeps_its_integer_weights(path):
    f, random = File(), np.random.default_rng(0)
    weights = [f.constant(random.integers(-127, 128, (16, 16), np.int8), scale=at / 4000) for at in range(5, 13)]
    biases = [np.float32(random.normal(size=16)) for _ in range(4)]
    states = [f.tensor([1, 16], isVariable=True) for _ in "hc"]
    operands = [f.input([1, 9, 16]), *weights, None, None, None, *biases, None, None, *states]
    y = f.op("UNIDIRECTIONAL_SEQUENCE_LSTM", *operands, options="UnidirectionalSequenceLSTM", fusedActivationFunction=4)
    written, conversion = converted(load(f.save(path, y)))
    assert conversion.verified and "state of zero" in conversion.notes[0]
    (lstm,) = (op for op in written.ops() if op.type == "LSTM")
    assert [one.quant.dtype for one in lstm.inputs[1:3]] == [np.int8] * 2


def test_sparse_weights_in_blocks(path):
    def compressed(*values):
        return schema.Int32VectorT(list(values))

    f, whole = File(), schema.DimensionMetadataT(denseSize=2)
    blocks = schema.DimensionMetadataT(1, 0, 1, compressed(0, 1, 3), 1, compressed(1, 0, 1))
    sparsity = schema.SparsityParametersT([0, 1, 2], [1], [whole, blocks, whole])
    weight = f.constant(np.float32([1, 2, 3, 4, 5, 6]), shape=[2, 4], sparsity=sparsity)
    assert dense_layer(f, f.op("DENSIFY", weight, out=f.tensor([2, 4])), path).tolist() == [[0, 0, 1, 2], [3, 4, 5, 6]]


def test_data_after_the_flatbuffer(path):
    f, values = File(), np.float32([1, 2, 3])
    y = f.op("ADD", f.input([3], name="x"), values, options="Add")
    f.model.buffers[1] = schema.BufferT(offset=2048, size=12)
    path.write_bytes(f.content(y).ljust(2048, b"\0") + values.tobytes() + b"PK\x05\x06" + bytes(18))
    graph = load(path)
    assert run(graph, {"x": values})[graph.outputs[0]].tolist() == [2, 4, 6]
    assert converted(graph)[1].verified
    path.write_bytes(path.read_bytes()[:2050])
    with pytest.raises(InputError, match="cut short"):
        load(path)


def test_names_that_are_empty_taken_or_no_text(path):
    f = File()
    x = f.input([2], name="x")
    for name in ("", "y", "y_2", b"\xff", "y"):
        x = f.op("NEG", x, out=f.tensor(name=name))
    graph = load(f.save(path, x, x, 0))
    assert [one.name for one in graph.source.imported.operators] == ["tensor_1", "y_2_2", "y_2", "\ufffd", "y"]
    assert graph.outputs == ("y", "y_3", "x")
    assert converted(graph)[1].verified


def test_free_sizes_come_from_shape(path):
    f = File()
    x = f.input([1, 1, 1, 3], name="x", shapeSignature=[-1, -1, -1, 3])
    f.save(path, f.conv(x, np.ones((2, 3, 3, 3), np.float32), stride=2))
    graph = load(path, {"x": (2, 9, 6, 3)})
    assert graph.type(graph.outputs[0]).shape == (2, 5, 3, 2)
    assert converted(graph)[1].verified
    for shapes, cause in (({}, r"\?x\?x\?x3. Give"), ({"x": (1, 3, 9, 6)}, "does not fit"), ({"y": (1,)}, "are 'x'")):
        with pytest.raises(InputError, match=cause):
            load(path, shapes)


def test_a_composite_is_its_subgraph(path):
    f = File()
    body = File(model=f.model)
    inner = body.input([2])
    f.bodies.append(body.subgraph(body.op("MUL", inner, body.op("LOGISTIC", inner), options="Mul")))
    settings = {"name": "silu", "decompositionSubgraphIndex": 1, "compositeAttributes": list(flexbuffers.Dumps({}))}
    graph = load(f.save(path, f.op("STABLEHLO_COMPOSITE", f.input([2]), options="StableHLOComposite", **settings)))
    assert [graph.node(name).op for name in graph.source.imported.operators[0].nodes] == ["Sigmoid", "Mul"]
    assert converted(graph)[1].verified
    f.operators[0].builtinOptions2.decompositionSubgraphIndex = 0
    with pytest.raises(InputError, match="nested without end"):
        load(f.save(path, 1))


def test_other_signatures_and_states_are_noted(path):
    f = Draw(0, "float32")
    y = CASES["UNIDIRECTIONAL_SEQUENCE_RNN"][0](f, "UNIDIRECTIONAL_SEQUENCE_RNN", f.input(f.shape))
    f.model.signatureDefs = [schema.SignatureDefT(signatureKey="decode", subgraphIndex=1)]
    first, second = load(f.save(path, y)).source.notes
    assert "'decode'" in first and "state of zero" in second


def test_the_detection_post_process_is_one_node_with_its_shapes(path):
    f = File()
    operands = f.input([1, 20, 4]), f.input([1, 20, 3], "uint8", scale=1 / 256), np.ones((20, 4), np.float32)
    options = bytes(flexbuffers.Dumps({"max_detections": 5, "max_classes_per_detection": 2}))
    outputs = f.op("TFLite_Detection_PostProcess", *operands, out=[f.tensor() for _ in range(4)], custom=options)
    graph = load(f.save(path, *outputs))
    assert [graph.type(name).shape for name in graph.outputs] == [(1, 10, 4), (1, 10), (1, 10), (1,)]
    assert [op.node.domain for op in graph.ops()] == [OPAQUE_DOMAIN]


def test_without_the_extra(path, monkeypatch):
    small_network(path)
    for name in [name for name in sys.modules if name.startswith("npufit.graph.tflite.")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.delattr("npufit.graph.tflite.loading", raising=False)
    monkeypatch.setitem(sys.modules, "ai_edge_litert", None)
    result = run_cli("check", path, "-t", "stm32n6")
    assert result.exit_code == 2 and "pip install 'npufit[tflite]'" in result.output


def test_a_small_file_cannot_ask_for_much_memory(path):
    f = File()
    x = f.op("TILE", np.int32([1, 2]), [2**30], out=f.tensor(dtype="int32"))
    with pytest.raises(InputError, match="too long"):
        load(f.save(path, f.op("RESHAPE", f.input([2]), x)))


def test_damaged_files_are_read_or_refused_in_one_line(path):
    """Cuts, changed bytes and changed numbers, in files of every operator."""
    random, kinds, refused = np.random.default_rng(0), list(CASES), 0
    rounds = int(os.environ.get("NPUFIT_EXAMPLES", 25))
    for seed in range(rounds):
        draw, types = CASES[kind := kinds[random.integers(len(kinds))]]
        f = Draw(seed, types[seed % len(types)])
        made = draw(f, kind, f.picture(f.shape))
        content = f.content(*([made] if type(made) is int else made))
        for attempt in range(10):
            damaged = bytearray(content if attempt else content[: random.integers(8, len(content) - 4)])
            for place in random.integers(2, len(damaged) // 4, attempt % 3 + 1) * 4 if attempt else ():
                number = f.pick(-1, 0, 1, 2, 7, 2**31 - 1, -(2**31), 2**20, f.number(0, 255) << 8 * f.number(0, 2))
                damaged[place : place + 4] = number.to_bytes(4, "little", signed=True)
            path.write_bytes(damaged)
            start = time.process_time()
            try:
                npufit.check(path, "stm32n6") if attempt == 1 else load(path)
            except InputError as error:
                refused += 1
                assert "\n" not in str(error)
            assert time.process_time() - start < 5, (seed, attempt)
    assert rounds < refused < 10 * rounds


def test_inputs_and_outputs_stay_the_files(path):
    graph = load(small_network(path, integer=True))
    assert [(name, one.shape, one.dtype) for name, one in graph.inputs.items()] == [("image", (1, 8, 8, 3), np.int8)]
    assert run(graph, random_inputs(graph))["scores"].dtype == np.int8
    assert all(op.is_quantized for op in graph.ops())
