"""What `fix` and `quantize` write loads and runs in the ONNX Runtime release that each SDK is built on.

These are the stock releases on the CPU, and not the vendors' builds. docs/opsets.md tells how to set them up.
"""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import npufit
from npufit.examples import build, examples
from npufit.graph import load, save
from npufit.numerics.reference import run
from npufit.numerics.samples import random_inputs
from npufit.numerics.tolerances import CLOSE_ERROR
from npufit.numerics.usability import OutputTally
from npufit.rules.catalog import families
from npufit.rules.target import releases_of
from tests.support import model, shared_models

RUNTIMES = os.environ.get("NPUFIT_RUNTIMES")
pytestmark = pytest.mark.skipif(not RUNTIMES, reason="needs old ONNX Runtimes; set NPUFIT_RUNTIMES to their folder")

# Two releases round differently, and in a quantised model one code that flips moves the layers after it.
LARGEST_ERROR = {"fix": 1e-3, "quantize": CLOSE_ERROR}
RUN = """
import sys, numpy, onnxruntime
version, model, inputs, outputs = sys.argv[1:]
assert onnxruntime.__version__ == version, onnxruntime.__version__
options = onnxruntime.SessionOptions()
options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
feeds = dict(zip([one.name for one in session.get_inputs()], numpy.load(inputs).values()))
numpy.savez(outputs, *session.run(None, feeds))
"""
RECENT = """(float[1,8,12,12] x) => (float[1,8,1,1] y) {
    c = Conv<pads=[1,1,1,1]>(x, w) g = Gelu(c) p = AveragePool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(g)
    r = Resize<mode="linear">(p, , twice) h = HardSwish(r) n = LayerNormalization(h, gain) s = Softmax<axis=1>(n)
    y = ReduceMax(s, plane) }"""


def targets():
    """For each family and runtime, the newest SDK that is built on it."""
    found = {}
    for name, family in families().items():
        for release in releases_of(family, device := family.device[0]):
            if release.onnxruntime:
                found[name, release.onnxruntime] = f"{device.name}@{release.version}"
    return [pytest.param(target, version, id=target) for (_, version), target in found.items()]


def models():
    """The examples, recent opsets, the shared models, and those in the folder NPUFIT_MODELS."""
    found = {name: (build(example), {}) for name, example in examples().items()}
    for opset in (20, 22, 29):
        weights = {"w": (8, 8, 3, 3), "twice": [1.0, 1.0, 2.0, 2.0], "gain": (12,), "plane": [2, 3]}
        found[f"opset{opset}"] = model(RECENT, opset, **weights), {}
    found |= {path.stem: (path, shapes) for path, shapes in shared_models()}
    if folder := os.environ.get("NPUFIT_MODELS"):
        found |= {path.stem: (path, {}) for path in sorted(Path(folder).glob("*.onnx"))}
    return [pytest.param(*entry, id=name) for name, entry in found.items()]


@pytest.mark.parametrize("command", LARGEST_ERROR)
@pytest.mark.parametrize(("target", "version"), targets())
@pytest.mark.parametrize(("source", "shapes"), models() if RUNTIMES else [])
def test_a_written_model_runs_in_the_sdk_s_runtime(source, shapes, target, version, command, tmp_path):
    python = Path(RUNTIMES, version, "Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not python.exists():
        pytest.skip(f"there is no {python}")
    path, inputs, outputs = tmp_path / "model.onnx", tmp_path / "inputs.npz", tmp_path / "outputs.npz"
    feeds = random_inputs(load(source, shapes))
    try:
        data = {"inputs": feeds} if command == "quantize" else {}
        result = getattr(npufit, command)(source, target, shape=shapes, output=path, **data)
    except npufit.NpufitError as error:
        assert any(words in str(error) for words in ("quantised already", "can be quantised", "nothing in float32")), (
            error
        )
        pytest.skip(str(error))
    written = load(path)
    np.savez(inputs, *(feeds[name] for name in written.inputs))
    child = subprocess.run([python, "-I", "-c", RUN, version, path, inputs, outputs], capture_output=True, text=True)
    foreseen = [one.rule for one in result.after.findings if one.kind == "crash" and one.evidence != "inferred"]
    if child.returncode and foreseen:
        pytest.xfail(f"as predicted by {foreseen}: {result.cleanups}")
    assert not child.returncode, child.stderr[-1000:]
    # A last digit decides which of several equal scores a TopK takes, even between two runs of one release.
    # So what enters it is compared, in place of the outputs.
    if scores := [node.inputs[0] for node in written.nodes if node.op == "TopK"][:1]:
        written = written.copy(outputs=scores)
        path.unlink()
        save(written, path)
        subprocess.run(child.args, check=True)
    with np.load(outputs) as actual:
        for (name, expected), values in zip(run(written, feeds).items(), actual.values(), strict=True):
            tally = OutputTally(written, name)
            tally.add(feeds, expected, values if values.shape == expected.shape else None)
            usability = tally.on_average()
            assert usability.is_usable and usability.error <= LARGEST_ERROR[command], (name, usability)
