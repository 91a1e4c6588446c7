"""Arrays in files: .npz, .npy, an ONNX TensorProto, comma-separated text, or raw bytes."""

import math
import re
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from npufit.errors import InputError, first_line
from npufit.files import read_text
from npufit.graph import Array

TYPED_SUFFIXES = frozenset({".npy", ".pb", ".csv"})  # these state their own shape or type
MAX_FILE_BYTES = 2**33
# RuntimeError is zipfile's for a password or an unknown compression, and MemoryError a header's wild promise.
_DAMAGE = (OSError, ValueError, TypeError, EOFError, RuntimeError, MemoryError, zipfile.BadZipFile, zlib.error)


def read_array(path: Path) -> Array:
    """The array of a file with one of `TYPED_SUFFIXES`."""
    readers = {".npy": _read_npy, ".pb": _read_proto, ".csv": _read_table}
    try:
        array = readers[path.suffix.lower()](path)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except (ValueError, TypeError, KeyError, EOFError, DecodeError) as error:
        raise InputError(f"Cannot read {path} as an array ({cause_of(error)}). Save it again.") from error
    return array


def read_npz(path: Path) -> dict[str, Array]:
    try:
        with np.load(path, allow_pickle=False) as archive:
            return {name: member for name, member in archive.items() if isinstance(member, np.ndarray)}
    except _DAMAGE as error:
        raise InputError(f"Cannot read {path} as an .npz file ({cause_of(error)}). Save it with np.savez.") from error


def write_npz(path: Path, arrays: Mapping[str, Array]) -> None:
    # np.savez takes names as keywords, and so fails on a tensor that is called "file".
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as stream:
                np.lib.format.write_array(stream, np.asarray(array), allow_pickle=False)


def cause_of(error: BaseException) -> str:
    """NumPy's own words would have the user turn unpickling on."""
    if "allow_pickle" in str(error) or "Python objects" in str(error):
        return "it holds pickled objects or other data, not arrays of numbers"
    return first_line(error)


def read_bytes(path: Path) -> Array:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} is larger than {MAX_FILE_BYTES >> 30} GiB. Give fewer samples.")
        return np.fromfile(path, np.uint8)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def _read_npy(path: Path) -> Array:
    with path.open("rb") as stream:
        if stream.read(6) != np.lib.format.MAGIC_PREFIX:
            raise ValueError("it is not an .npy file")
    # Mapped first, so that a header which promises terabytes fails at once.
    return np.array(np.load(path, mmap_mode="r", allow_pickle=False))


def _read_proto(path: Path) -> Array:
    tensor = onnx.TensorProto.FromString(path.read_bytes())
    if tensor.data_location == onnx.TensorProto.EXTERNAL or not tensor.data_type:
        raise ValueError("it holds no tensor of its own")
    return numpy_helper.to_array(tensor)


def _read_table(path: Path) -> Array:
    """A row of numbers a line. Comments, blank lines and titles above the numbers are passed over."""
    rows: list[list[float]] = []
    for number, line in enumerate(read_text(path).splitlines(), 1):
        line = line.replace('"', "").strip(" ,;\t")
        if not line or line.startswith("#"):
            continue
        # Where something else parts the cells, a comma is a spreadsheet's decimal point.
        cells = re.split("[;\t]", line.replace(",", ".")) if re.search("[;\t]", line) else line.split(",")
        try:
            rows.append([float(cell) for cell in cells])
        except ValueError:
            if rows or sum(bool(re.fullmatch(r"[-+.\deE ]+", cell)) for cell in cells) > len(cells) / 2:
                raise ValueError(f"line {number} holds something other than numbers") from None
    if len({len(row) for row in rows}) > 1:
        raise ValueError("its lines differ in length")
    return np.array(rows).reshape(len(rows), math.prod(np.shape(rows)[1:]))
