"""Writes the culprits' heat maps. No file that is already there is ever replaced."""

import itertools
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from npufit.device.examination import Culprit
from npufit.errors import InputError
from npufit.files import atomic_write, output_folder
from npufit.numerics.data.names import bare
from npufit.numerics.data.paths import exists
from npufit.numerics.diagnosis import HeatMaps

_LONGEST_STEM = 55  # letters, of up to four bytes each


def check_folder(folder: Path) -> None:
    existing = next(path for path in (folder, *folder.absolute().parents) if exists(path))
    if not existing.is_dir():
        raise InputError(f"{existing} is a file, and the heat maps need a folder. Choose another path.")


def write_heat_maps(culprits: Sequence[Culprit], folder: Path | None) -> None:
    """Fills in `heat_maps`. With no `folder`, they go to a new one among the system's temporary files."""
    pictured = [(culprit, culprit.pictures) for culprit in culprits if culprit.pictures]
    if not pictured:
        return
    try:
        folder = folder or Path(tempfile.mkdtemp(prefix="npufit-heatmaps-"))
    except OSError as error:
        raise InputError(f"Cannot create a temporary folder: {error.strerror}. Name one with --heatmaps.") from error
    with output_folder(folder):
        for culprit, maps in pictured:
            stem = os.fsdecode(bare(culprit.node)[-_LONGEST_STEM:].encode())  # UTF-8 in any locale
            culprit.heat_maps = _write(folder, stem or "node", maps)


def _write(folder: Path, stem: str, maps: HeatMaps) -> dict[str, str]:
    images = {"reference": maps.reference, "device": maps.device, "difference": maps.difference}
    for serial in itertools.count(1):
        numbered = f"{stem}-{serial}" if serial > 1 else stem
        paths = {kind: folder / f"{numbered}.{kind}.png" for kind in images}
        if all(_is_free(path, images[kind]) for kind, path in paths.items()):
            break
    for kind, path in paths.items():
        with atomic_write(path) as stream:
            stream.write(images[kind])
    return {kind: str(path) for kind, path in paths.items()}


def _is_free(path: Path, content: bytes) -> bool:
    """A repeated run finds its own pictures, and does not pile up copies."""
    if path.is_symlink():
        return False
    return not path.exists() or (
        path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content
    )
