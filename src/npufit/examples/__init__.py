"""Small models that show the cases from the vendors' forums. Each is ONNX text in cases.toml, with seeded weights."""

from __future__ import annotations

import tomllib
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from npufit.errors import InputError

if TYPE_CHECKING:
    import onnx

_FOLDER = Path(__file__).parent


class ForumCase(msgspec.Struct, frozen=True):
    target: str
    sdk: str
    story: str
    graph: str
    opset: int = 13
    weights: dict[str, list[int]] = {}  # name to shape


def examples() -> dict[str, ForumCase]:
    return msgspec.convert(tomllib.loads((_FOLDER / "cases.toml").read_text("utf-8")), dict[str, ForumCase])


def find(name: str) -> tuple[str, ForumCase]:
    """By its name in any letter case, or by a part of it. A part that several share means the first of them."""
    known, wanted = examples(), name.lower().removesuffix(".onnx").replace("-", "_")
    for candidate in (wanted, *(full for full in known if wanted and f"_{wanted}_" in f"_{full}_")):
        if candidate in known:
            return candidate, known[candidate]
    raise InputError(f"There is no example {name!r}. Choose one of {', '.join(known)}.")


def is_example(path: Path) -> bool:
    """Whether a file is just what `build` gives for one of them, so that replacing it loses nothing."""
    contents = (build(example).SerializeToString() for example in examples().values())
    return any(path.stat().st_size == len(content) and path.read_bytes() == content for content in contents)


def build(example: ForumCase) -> onnx.ModelProto:
    import numpy as np
    import onnx

    from npufit.graph.runtime import ir_version_for

    header = f'<ir_version: {ir_version_for(example.opset)}, opset_import: ["" : {example.opset}]>'
    model, generator = onnx.parser.parse_model(f"{header} example {example.graph}"), np.random.default_rng(0)
    for name, shape in example.weights.items():
        values = generator.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))
        model.graph.initializer.append(onnx.numpy_helper.from_array(values.astype(np.float32), name))
    return onnx.shape_inference.infer_shapes(model)
