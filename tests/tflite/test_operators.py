"""Every operator of the table against LiteRT, on seeded shapes, settings, types and layouts."""

import os
import zlib

import numpy as np
import onnx
import pytest

from npufit.graph import load, to_proto
from npufit.graph.tflite.table import TABLE
from npufit.numerics.conversion import converted
from npufit.numerics.reference import run
from npufit.numerics.samples import random_inputs
from tests.tflite.cases import CASES, Draw

EXAMPLES = int(os.environ.get("NPUFIT_EXAMPLES", 2))


def drawn(kind, example, path):
    draw, types = CASES[kind]
    f = Draw(zlib.crc32(f"{kind}{example}".encode()), types[(example + len(kind)) % len(types)])
    made = draw(f, kind, f.picture(f.shape))
    outputs = [made] if type(made) is int else made
    graph = load(f.save(path, *outputs))
    first = graph.type(graph.outputs[0])
    if len(first.dims) == 4 and first.dtype == f.dtype and f.pick(True, False):
        graph = load(f.save(path, f.pooled(outputs[0]), *outputs[1:]))
    return graph


@pytest.mark.parametrize("kind", CASES)
def test_agrees_with_litert(kind, tmp_path, litert_in_process):
    for example in range(EXAMPLES):
        graph = drawn(kind, example, tmp_path / "model.tflite")
        feeds = random_inputs(graph, example)
        written, conversion = converted(graph, [feeds])
        assert conversion.verified and not conversion.opaque, (example, conversion)
        onnx.checker.check_model(to_proto(written), full_check=True)
        # End to end as well, and the graph that `check` judges, which keeps the file's own TRANSPOSEs.
        ours = run(graph, feeds)
        for name, theirs in graph.source.imported.run(feeds, graph.outputs).items():
            assert (ours[name].shape, ours[name].dtype) == (theirs.shape, theirs.dtype)
            steps = {"int8": 1, "uint8": 1, "int16": 16}.get(str(theirs.dtype), 0.05 if "QUANT" in kind else 1e-4)
            np.testing.assert_allclose(np.float64(ours[name]), theirs, 1e-4, steps, err_msg=f"example {example}")


def test_every_operator_has_a_case():
    assert TABLE.keys() - CASES.keys() == {"DENSIFY"}  # test_reading.py has that one
