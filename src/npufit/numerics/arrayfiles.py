"""One array from a file: .npy, an ONNX TensorProto, comma-separated text, or raw bytes."""

import glob
import math
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from npufit.errors import InputError
from npufit.files import read_text
from npufit.graph import Array
from npufit.numerics.archives import cause_of

TYPED_SUFFIXES = frozenset({".npy", ".pb", ".csv"})  # these state their own shape or type
MAX_FILE_BYTES = 2**33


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


def read_bytes(path: Path) -> Array:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} is larger than {MAX_FILE_BYTES >> 30} GiB. Give fewer samples.")
        return np.fromfile(path, np.uint8)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def matching_paths(text: str) -> list[Path]:
    """The file or folder of this name, or else those that it matches as a pattern."""
    path = Path(text).expanduser()
    found = [path] if text and exists(path) else in_natural_order(map(Path, glob.glob(str(path))))  # noqa: PTH207
    if not text or not found:
        raise InputError(f"Cannot read {text!r}: there is no such file. Check the path.")
    if special := [one for one in found if one.is_fifo() or one.is_char_device() or one.is_block_device()]:
        raise InputError(f"{special[0]} is a pipe or a device. Save its data to a file first.")
    return found


def exists(path: Path) -> bool:
    try:
        return path.exists()
    except (OSError, ValueError):  # a name too long for a file, for example
        return False


def visible(folder: Path) -> list[Path]:
    try:
        return in_natural_order(path for path in folder.iterdir() if not is_clutter(path))
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {error.strerror}. Check the path.") from error


def is_clutter(path: Path) -> bool:
    return path.name.startswith(".") or path.name.lower() in ("thumbs.db", "desktop.ini", "__macosx")


def in_natural_order(paths: Iterable[Path]) -> list[Path]:
    """frame2 before frame10."""
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path)))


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
