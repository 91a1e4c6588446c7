"""Puts the two models on the disk: both or neither, and never over a file that `split` did not write."""

import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from npufit.errors import InputError
from npufit.files import check_destination, output_folder
from npufit.graph import Graph, save
from npufit.graph.marks import is_marked, mark
from npufit.toolchain.process import interruptions_held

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
            check_destination(path, inputs, partial(is_marked, key=_MARK))
        if path.is_symlink() or (path.exists() and not path.is_file()):  # a finished draft is moved over it
            raise InputError(f"{path} is a link or a device, so it is left alone. Choose another output path.")
    return paths


def write(head: Graph, tail: Graph, paths: tuple[Path, Path]) -> None:
    folder = paths[0].parent
    with output_folder(folder), tempfile.TemporaryDirectory(prefix=".npufit-", dir=folder) as scratch:
        for role, part, path in zip(("head", "tail"), (head, tail), paths):
            try:
                save(part, Path(scratch, path.name), edit=partial(mark, key=_MARK, value=role))
            except InputError as error:  # it names the draft, which the user knows nothing of
                raise InputError(str(error).replace(str(Path(scratch)), str(folder))) from error
        drafts = sorted(Path(scratch).iterdir(), reverse=True)  # external data before the model that needs it
        for final in (folder / draft.name for draft in drafts):
            if final not in paths and final.exists():
                raise InputError(f"{final} exists already. Move it or choose another output path.")
        with interruptions_held():
            for draft in drafts:
                draft.replace(folder / draft.name)
