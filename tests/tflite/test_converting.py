"""The ONNX that fix, quantize and split write: its layout, and how it is verified."""

import json
import subprocess
from dataclasses import replace

import numpy as np
import onnx
import pytest

import npufit
from npufit.errors import InputError
from npufit.graph import load
from npufit.graph.tflite import interpreter
from npufit.graph.tflite.table import TABLE
from npufit.graph.tflite.writing import constant
from npufit.numerics.conversion import converted
from tests.support import run_cli
from tests.tflite.files import RELU, File, small_network

WEIGHT = np.float32(np.random.default_rng(0).normal(size=(4, 1, 3, 4)))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.tflite"


def op_types(file):
    written, conversion = converted(load(file))
    assert conversion.verified
    return [op.type for op in written.ops()]


def test_a_flatten_goes_into_the_weights_and_a_clamp_into_the_range(path, litert_in_process):
    assert op_types(small_network(path, integer=True)) == ["Transpose", "Conv", "MaxPool", "Reshape", "Gemm"]


def test_a_channels_first_model_needs_no_transpose(path, litert_in_process):
    f = File()
    x = f.op("PAD", f.op("TRANSPOSE", f.input([1, 4, 5, 6]), [0, 2, 3, 1]), [[0, 0], [1, 1], [1, 1], [0, 0]])
    f.save(path, f.op("TRANSPOSE", f.conv(x, WEIGHT, activation=RELU), [0, 3, 1, 2]))
    assert op_types(path) == ["Pad", "Conv", "Relu"]
    graph = load(path)
    assert graph.node(graph.source.imported.operators[0].name).attributes["perm"] == (0, 2, 3, 1)


def test_one_dimensional_convolutions_stay_channels_first(path, litert_in_process):
    f = File()
    x = f.input([1, 9, 4])
    for _ in range(2):
        x = f.op("RESHAPE", f.conv(f.op("EXPAND_DIMS", x, np.int32(-3)), WEIGHT), [1, 9, 4])
        x = f.op("ADD", x, np.float32([1, 2, 3, 4]), options="Add")
    f.save(path, f.op("MEAN", x, [1], options="Reducer"))
    assert op_types(path).count("Transpose") == 1


def test_a_channel_shuffle_takes_one_transpose(path, litert_in_process):
    f = File()
    x = f.op("RESHAPE", f.conv(f.input([1, 5, 6, 4]), WEIGHT), [1, 5, 6, 2, 2])
    x = f.op("RESHAPE", f.op("TRANSPOSE", x, [0, 1, 2, 4, 3]), [1, 5, 6, 4])
    f.save(path, f.conv(x, WEIGHT))
    assert op_types(path)[1:-1] == ["Conv", "Reshape", "Transpose", "Reshape", "Conv"]


@pytest.mark.parametrize("integer", [False, True])
def test_a_wrong_conversion_writes_nothing(path, tmp_path, monkeypatch, litert_in_process, integer):
    entry = TABLE["CONV_2D"]

    def too_large(op, w):
        return w.node("Mul", entry.convert(op, w), constant(1.05 if integer else 1.001, np.float32))

    monkeypatch.setitem(TABLE, "CONV_2D", entry._replace(convert=too_large))
    with pytest.raises(InputError, match=r"operator 0 \(CONV_2D, 'conv'\) differs"):
        npufit.fix(small_network(path, integer=integer), "stm32n6", output=tmp_path / "out.onnx")
    assert not (tmp_path / "out.onnx").exists()


def test_wrong_weights_show_through_the_noise_of_dynamic_range_kernels(path, monkeypatch, litert_in_process):
    f, entry = File(), TABLE["FULLY_CONNECTED"]
    weight = f.constant(np.random.default_rng(0).integers(-127, 128, (64, 64), np.int8), scale=0.01)
    f.save(path, f.op("FULLY_CONNECTED", f.input([1, 64]), weight, None, options="FullyConnected"))
    assert len(converted(load(path))[1].within_noise) == 1

    def with_two_columns_swapped(op, w):
        x, weight, bias = op.inputs
        swapped = weight.holding(weight.array[:, [1, 0, *range(2, 64)]], weight.quant)
        return entry.convert(replace(op, inputs=[x, swapped, bias]), w)

    monkeypatch.setitem(TABLE, "FULLY_CONNECTED", entry._replace(convert=with_two_columns_swapped))
    with pytest.raises(InputError, match="differs"):
        converted(load(path))


def test_fix_says_that_the_format_changed(path, tmp_path):
    result = npufit.fix(small_network(path, integer=True), "stm32n6", output=tmp_path / "out.onnx")
    assert result.ok and "Converted from TFLite to ONNX" in result.to_text()
    assert json.loads(result.to_json())["conversion"].items() >= {"verified": True, "reference": "LiteRT"}.items()
    assert [node.op for node in result.before.nodes] == ["CONV_2D", "MAX_POOL_2D", "RESHAPE", "FULLY_CONNECTED"]
    body = onnx.load(tmp_path / "out.onnx").graph
    assert [one.name for one in (*body.input, *body.output)] == ["image", "scores"]
    result.save(tmp_path / "out.onnx")  # it is known as npufit's own


def test_quantize_takes_a_float_file(path, litert_in_process):
    result = npufit.quantize(small_network(path), "stm32n6", random_inputs=True, fix=False)
    assert result.conversion.verified and result.loss[0].snr_db > 20


@pytest.mark.parametrize("fault", ["crashed", "did not finish"])
def test_a_failing_litert_leaves_the_conversion_unverified(path, monkeypatch, fault):
    code = "import os; os.abort()" if fault == "crashed" else "import time; time.sleep(60)"
    start = subprocess.run
    monkeypatch.setattr(interpreter, "TIME_LIMIT_SECONDS", 60 if fault == "crashed" else 0.05)
    monkeypatch.setattr(subprocess, "run", lambda command, **rest: start([command[0], "-S", "-c", code], **rest))
    result = npufit.split(small_network(path), at="pool")
    assert not result.ok and fault in result.conversion.not_verified_because
    assert "not verified" in " ".join(result.to_text().split())


def test_a_custom_operator_is_split_off(path, tmp_path, litert_in_process):
    f = File()
    x = f.op("FlexErf", f.conv(f.input([1, 5, 6, 4]), WEIGHT), out=f.tensor([1, 5, 6, 4]))
    f.save(path, f.conv(x, WEIGHT))
    result = npufit.split(path)
    assert result.ok and [one.node for one in result.obstacles] == ["t4"]
    assert (result.conversion.tensors, [one.index for one in result.conversion.opaque]) == (2, [1])
    assert {node.domain for node in result.models[0].graph.node} == {""}
    refusal = run_cli("quantize", path, "-t", "stm32n6", "--random-inputs", "-o", tmp_path / "out.onnx")
    assert refusal.exit_code == 2 and "npufit split" in refusal.output
