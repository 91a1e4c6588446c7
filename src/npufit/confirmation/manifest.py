"""The models of a folder, and the table that gives their input shapes."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from npufit.errors import InputError
from npufit.files import read_text
from npufit.text import table_rows

Shapes = Mapping[str, Sequence[int]]
MANIFEST = "MANIFEST.tsv"
_SHAPE_COLUMNS = ("shapes", "shapes_to_test")
_SHAPE = re.compile(r"(.+)\[([0-9,x ]{0,200})\]")


def list_models(folder: Path, manifest: Path | None = None) -> dict[str, Shapes]:
    """Every model's path within the folder, with the input shapes that the manifest gives it."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Name one that holds .onnx files; for one model, use check --run.")
    paths = sorted(path for path in folder.rglob("*") if path.suffix.lower() == ".onnx" and path.is_file())
    if not paths:
        raise InputError(f"{folder} holds no .onnx file. Check the path.")
    if manifest is None and (folder / MANIFEST).is_file():
        manifest = folder / MANIFEST
    shapes = read_manifest(manifest) if manifest else {}
    files = (path.relative_to(folder).as_posix() for path in paths)
    return {file: shapes.get(file, {}) for file in files}


def read_manifest(path: Path) -> dict[str, Shapes]:
    """A table with the columns `file` and `shapes`, the latter written like `x[1,3,224,224]; rate[]`."""
    shapes = {}
    for cells, _ in table_rows(read_text(path).splitlines(), _SHAPE_COLUMNS):
        file = Path(cells.get("file", "").replace("\\", "/"))
        if file.suffix.lower() == ".onnx":
            column = next(name for name in _SHAPE_COLUMNS if name in cells)
            shapes[file.as_posix()] = _parse_shapes(cells[column], path)
    if not shapes:
        raise InputError(f"{path} has no columns file and shapes with an .onnx file below. See docs/accuracy.md.")
    return shapes


def _parse_shapes(cell: str, path: Path) -> Shapes:
    shapes = {}
    for entry in filter(str.strip, cell.split(";")):
        match = _SHAPE.fullmatch(entry.strip())
        if not match:
            raise InputError(f"{path} has the shape {entry.strip()[:80]!r}. Write it like input[1,3,224,224].")
        shapes[match[1].strip()] = [int(size) for size in re.findall("[0-9]+", match[2])]
    return shapes
