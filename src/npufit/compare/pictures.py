"""Writes the culprits' heat maps. No file that is already there is ever replaced."""

import itertools
import tempfile
from collections.abc import Sequence
from pathlib import Path

from npufit.compare.result import Culprit
from npufit.errors import InputError
from npufit.files import atomic_write
from npufit.numerics.data.names import bare

_LONGEST_STEM = 80


def check_folder(folder: Path) -> None:
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not existing.is_dir():
        raise InputError(f"{existing} is a file, and the heat maps need a folder. Choose another path.")


def write_heat_maps(culprits: Sequence[Culprit], folder: Path | None) -> None:
    """Fills in `heat_maps`. With no `folder`, they go to a new one among the system's temporary files."""
    pictured = [(culprit, culprit.pictures) for culprit in culprits if culprit.pictures]
    if not pictured:
        return
    try:
        folder = folder or Path(tempfile.mkdtemp(prefix="npufit-heatmaps-"))
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot create {error.filename}: {error.strerror}. Choose another --heatmaps.") from error
    for culprit, maps in pictured:
        images = {"reference": maps.reference, "device": maps.device, "difference": maps.difference}
        stem = bare(culprit.node)[-_LONGEST_STEM:] or "node"
        for serial in itertools.count(1):
            paths = {kind: folder / f"{stem}{f'-{serial}' if serial > 1 else ''}.{kind}.png" for kind in images}
            if all(_is_free(path, images[kind]) for kind, path in paths.items()):
                break
        for kind, path in paths.items():
            with atomic_write(path) as stream:
                stream.write(images[kind])
        culprit.heat_maps = {kind: str(path) for kind, path in paths.items()}


def _is_free(path: Path, content: bytes) -> bool:
    """A repeated run finds its own pictures, and does not pile up copies."""
    if path.is_symlink():
        return False
    return not path.exists() or (
        path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content
    )
