""".npz files, whatever the arrays are called."""

import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from npufit.errors import InputError, first_line
from npufit.graph import Array


def read_npz(path: Path) -> dict[str, Array]:
    try:
        with np.load(path, allow_pickle=False) as archive:
            return dict(archive)
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"Cannot read {path} as an .npz file ({first_line(error)}). Save it with np.savez.") from error


def write_npz(path: Path, arrays: Mapping[str, Array]) -> None:
    # np.savez takes names as keywords, and so fails on a tensor that is called "file".
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as stream:
                np.lib.format.write_array(stream, np.asarray(array), allow_pickle=False)
