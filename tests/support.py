"""What many tests share: models from ONNX text, the command line, and other people's files."""

import csv
import os
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from onnx import numpy_helper

from npufit.cli import npufit
from npufit.graph import load
from npufit.graph.runtime import ir_version_for
from npufit.prediction.check import check
from npufit.rules.target import resolve

SHARED = Path(os.environ.get("NPUFIT_SHARED", Path(__file__).parents[2] / "shared"))
needs_shared = pytest.mark.skipif(
    not SHARED.is_dir(), reason="needs other people's models and vendor reports; set NPUFIT_SHARED to their folder"
)


def model(text, opset=13, **weights):
    """A ModelProto from ONNX text such as `(float[1,4] x) => (float[1,4] y) { [name] y = Relu(x) }`.

    Each keyword is a weight: an array, or a tuple that gives the shape of seeded random values.
    """
    imports = f'"" : {opset}' + (', "com.microsoft" : 1' if "com.microsoft" in text else "")
    proto = onnx.parser.parse_model(f"<ir_version: {ir_version_for(opset)}, opset_import: [{imports}]> test {text}")
    generator = np.random.default_rng(0)
    for name, value in weights.items():
        array = generator.standard_normal(value).astype(np.float32) if isinstance(value, tuple) else np.asarray(value)
        proto.graph.initializer.append(
            numpy_helper.from_array(array.astype(np.float32) if array.dtype == np.float64 else array, name)
        )
    return proto


def graph(text, opset=13, **weights):
    """The same as a Graph, with its shapes stored. An output may be written without a type: `=> (y)`."""
    return load(model(text, opset, **weights)).copy(source=None)


def dims(shape):
    """A shape for ONNX text: `float[{dims(shape)}] x`."""
    return ",".join(map(str, shape))


def verdicts(subject, target, sdk=None, **options):
    """Node name to its result, for a Graph."""
    return {node.name: node for node in check(subject, resolve(target, sdk, **options)).nodes}


def run_cli(*arguments):
    return CliRunner().invoke(npufit, [str(argument) for argument in arguments], catch_exceptions=False)


def shared_models():
    """(path, input shapes) of each readable real model."""
    if not SHARED.is_dir():
        return []
    with (SHARED / "models/MANIFEST.tsv").open() as stream:
        rows = [row for row in csv.DictReader(stream, delimiter="\t") if row["opset"] != "none"]
    return [
        (
            SHARED / "models" / row["file"],
            {
                name: [int(size) for size in sizes.split(",") if size]
                for name, sizes in re.findall(r"([^ ;]+)\[([\d,]*)\]", row["shapes_to_test"])
            },
        )
        for row in rows
    ]
