""".npz files, whatever the arrays are called."""

import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from npufit.errors import InputError, first_line
from npufit.graph import Array

# RuntimeError is zipfile's for a password or an unknown compression, and MemoryError a header's wild promise.
_DAMAGE = (OSError, ValueError, TypeError, EOFError, RuntimeError, MemoryError, zipfile.BadZipFile, zlib.error)


def read_npz(path: Path) -> dict[str, Array]:
    try:
        with np.load(path, allow_pickle=False) as archive:
            return {name: member for name, member in archive.items() if isinstance(member, np.ndarray)}
    except _DAMAGE as error:
        raise InputError(f"Cannot read {path} as an .npz file ({cause_of(error)}). Save it with np.savez.") from error


def cause_of(error: BaseException) -> str:
    """NumPy's own words would have the user turn unpickling on."""
    if "allow_pickle" in str(error) or "Python objects" in str(error):
        return "it holds pickled objects or other data, not arrays of numbers"
    return first_line(error)


def write_npz(path: Path, arrays: Mapping[str, Array]) -> None:
    # np.savez takes names as keywords, and so fails on a tensor that is called "file".
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as stream:
                np.lib.format.write_array(stream, np.asarray(array), allow_pickle=False)
