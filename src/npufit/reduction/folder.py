"""The output folder. A file in it is replaced or removed only if npufit wrote it and nobody has changed it since."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

import msgspec

from npufit.errors import InputError
from npufit.files import require_writable
from npufit.plugins import vendors
from npufit.reduction import journal
from npufit.toolchain.process import interruptions_held

FORMAT = 1
MANIFEST = "reproducer.json"
FILE_NAMES = (
    *("model.onnx", "model.onnx.data", "inputs.npz", "expected.npz", "actual.npz", "report.md", "repro.py"),
    "heatmap.png",
)


class _Manifest(msgspec.Struct):
    npufit_reproducer: int  # the format
    sha256: dict[str, str] = {}


def check_folder(folder: Path, inputs: Iterable[Path] = ()) -> list[Path]:
    """Refuse a folder that cannot take a bundle without loss. Returns the files of an earlier bundle in it."""
    if os.path.lexists(folder) and not folder.is_dir():
        raise InputError(f"{folder} is a file. Give a folder for the reproducer.")
    for path in (folder / MANIFEST, folder / journal.FILE_NAME):
        if path.is_symlink():
            raise InputError(f"{path} is a link, and would be overwritten. Move it, or choose another folder.")
        require_writable(path)
    recorded, earlier = _recorded(folder), []
    sources = [path for path in inputs if path.exists()]
    names = dict.fromkeys((*FILE_NAMES, *(vendor.input_file for vendor in vendors() if vendor.input_file)))
    for path in (folder / name for name in names):
        if not os.path.lexists(path):
            continue
        if path.exists() and any(map(path.samefile, sources)):
            raise InputError(f"{path} is also an input, and inputs are never changed. Choose another folder.")
        if path.is_symlink() or not path.is_file() or recorded.get(path.name) != file_digest(path):
            raise InputError(
                f"{path} would be overwritten, and npufit did not write it as it is. Move it, or choose another folder."
            )
        require_writable(path)
        earlier.append(path)
    return earlier


def publish(draft: Path, folder: Path) -> list[str]:
    """Move a finished bundle in. An earlier one is touched only once nothing is left to write."""
    files = sorted(draft.iterdir())
    manifest = _Manifest(FORMAT, {path.name: file_digest(path) for path in files})
    (draft / MANIFEST).write_bytes(msgspec.json.format(msgspec.json.encode(manifest)) + b"\n")
    earlier = check_folder(folder)
    with interruptions_held():
        for path in earlier:
            path.unlink()
        for path in (draft / MANIFEST, *files):  # the manifest first, so that after a kill every file is known as ours
            path.replace(folder / path.name)
    return [*manifest.sha256, MANIFEST]


def file_digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _recorded(folder: Path) -> dict[str, str]:
    path = folder / MANIFEST
    if not os.path.lexists(path):
        return {}
    try:
        manifest = msgspec.json.decode(path.read_bytes(), type=_Manifest)
    except (OSError, msgspec.DecodeError) as error:
        raise InputError(f"{path} would be overwritten, and is not npufit's. Choose another folder.") from error
    if manifest.npufit_reproducer != FORMAT:
        raise InputError(f"{folder} holds a reproducer of format {manifest.npufit_reproducer}. Choose another folder.")
    return manifest.sha256
