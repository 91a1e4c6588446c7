"""Puts the two models on the disk: both or neither, and never over a file that `split` did not write."""

import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import onnx

from npufit.errors import InputError
from npufit.files import check_destination
from npufit.graph import save
from npufit.graph.storage import Storage
from npufit.split.workflow import Split

_MARK = "npufit.split"


def destinations(output: Path, inputs: Sequence[Path]) -> tuple[Path, Path]:
    """DIR gives DIR/head.onnx and DIR/tail.onnx. NAME.onnx gives NAME_head.onnx and NAME_tail.onnx."""
    if output.suffix.lower() == ".onnx" and not output.is_dir():
        paths = output.with_stem(f"{output.stem}_head"), output.with_stem(f"{output.stem}_tail")
    elif output.exists() and not output.is_dir():
        raise InputError(f"{output} is a file. Give a folder, or a name that ends in .onnx.")
    else:
        paths = output / "head.onnx", output / "tail.onnx"
    for path in paths:
        if path.parent.exists() or path.parent != output:
            check_destination(path, inputs)
        if path.exists() and not _is_ours(path):
            raise InputError(f"{path} exists and is not from an earlier split. Move it or choose another output path.")
    return paths


def write(split: Split, paths: tuple[Path, Path]) -> None:
    folder = paths[0].parent
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".npufit-", dir=folder) as scratch:
            for role, part, path in zip(("head", "tail"), (split.head, split.tail), paths):
                save(part, Path(scratch, path.name), edit=partial(_mark, role=role))
            drafts = sorted(Path(scratch).iterdir(), reverse=True)  # external data before the model that needs it
            for final in (folder / draft.name for draft in drafts):
                if final not in paths and final.exists():
                    raise InputError(f"{final} exists already. Move it or choose another output path.")
            for draft in drafts:
                draft.replace(folder / draft.name)
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Choose another output path.") from error
    split.result.head.path, split.result.tail.path = map(str, paths)


def _mark(model: onnx.ModelProto, role: str) -> None:
    entries = {entry.key: entry.value for entry in model.metadata_props}
    onnx.helper.set_model_props(model, entries | {_MARK: role})


def _is_ours(path: Path) -> bool:
    try:
        return path.is_file() and any(entry.key == _MARK for entry in Storage(path).read_model(path).metadata_props)
    except InputError:
        return False
