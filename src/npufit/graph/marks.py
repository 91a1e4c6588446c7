"""A key in a model's metadata, by which a command knows the files that it wrote."""

from pathlib import Path

import onnx

from npufit.errors import InputError
from npufit.graph.storage import Storage


def mark(model: onnx.ModelProto, key: str, value: str) -> None:
    entries = {entry.key: entry.value for entry in model.metadata_props}
    onnx.helper.set_model_props(model, entries | {key: value})


def is_marked(path: Path, key: str) -> bool:
    try:
        return path.is_file() and any(entry.key == key for entry in Storage(path).read_model(path).metadata_props)
    except InputError:
        return False
