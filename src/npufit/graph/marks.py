"""A key in a model's metadata, by which a command knows the files that it wrote."""

from pathlib import Path

import onnx

from npufit.errors import InputError
from npufit.graph.storage import Storage

WRITER = "npufit"  # on every model that npufit makes of a user's


def mark(model: onnx.ModelProto, key: str, value: str) -> None:
    entry = next((entry for entry in model.metadata_props if entry.key == key), None)
    (entry or model.metadata_props.add(key=key)).value = value


def is_marked(path: Path, key: str = WRITER) -> bool:
    try:
        return path.is_file() and any(entry.key == key for entry in Storage(path).read_model(path).metadata_props)
    except InputError:
        return False
