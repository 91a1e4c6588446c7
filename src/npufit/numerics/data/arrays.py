"""Arrays in files: .npz, .npy, an ONNX TensorProto, text, or raw bytes."""

import math
import shutil
import tempfile
import tokenize
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from npufit.errors import InputError, first_line
from npufit.files import StableFile, read_text
from npufit.graph import Array
from npufit.graph.storage import read_span
from npufit.numerics.data.tables import AmbiguousNumberError, Decimal, parse_table
from npufit.plugins import Vendor, vendors

_TEXT_SUFFIXES = frozenset({".csv", ".tsv", ".txt"})
ARRAY_SUFFIXES = frozenset({".npy", ".pb"})  # these state their own shape and type
MAX_FILE_BYTES = 2**33
_HELD_BYTES = 2**24
# RuntimeError is zipfile's for a password or an unknown compression, and MemoryError a header's wild promise.
_DAMAGE = (
    *(OSError, ValueError, TypeError, KeyError, EOFError, RuntimeError, MemoryError, OverflowError, SyntaxError),
    *(zipfile.BadZipFile, zlib.error, tokenize.TokenError, DecodeError),
)

ArrayReader = Callable[[], Array]


class LazyArrays(Mapping[str, Array]):
    """Arrays by name, each read when it is asked for and not kept."""

    def __init__(self, readers: Mapping[str, ArrayReader], unmatched: Mapping[str, str] | None = None) -> None:
        self._readers = readers
        self.unmatched = unmatched or {}  # the files or keys that stand for no tensor, each with the reason
        self.vendor: Vendor | None = None  # whose format the files have

    def __getitem__(self, name: str) -> Array:
        return self._readers[name]()

    def __contains__(self, name: object) -> bool:
        return name in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)


@dataclass(frozen=True)
class Stack:
    """A large array that stays in its file, to be read a sample at a time."""

    path: Path
    opened: Callable[[], AbstractContextManager[IO[bytes]]]
    start: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def parts(self, count: int, shape: tuple[int, ...]) -> Iterator[Array]:
        with _reading(self.path, "an array", "Save it again."), self.opened() as stream:
            stream.read(self.start)
            for _ in range(count):
                yield np.frombuffer(stream.read(math.prod(shape) * self.dtype.itemsize), self.dtype).reshape(shape)


def read_stack(path: Path, decimal: Decimal | None = None) -> Array | Stack:
    """As `read_array`, but a large .npy file is not read yet."""
    with _reading(path, "an array", "Save it again."):
        stack = _is_npy(path) and _stack(path, StableFile(path, MAX_FILE_BYTES).opened, path.stat().st_size)
    return stack or read_array(path, decimal)


def read_stacks(path: Path) -> dict[str, Array | Stack]:
    """As `read_npz`, but the large arrays are not read yet."""
    with _reading_npz(path):
        archive = zipfile.ZipFile(path)
        members = {name: archive.getinfo(f"{name}.npy") for name in _member_readers(path, archive)}
        stacks = {name: _stack(path, partial(archive.open, one), one.file_size) for name, one in members.items()}
    return {name: stacks[name] or read() for name, read in _member_readers(path, archive).items()}


def _stack(path: Path, opened: Callable[[], AbstractContextManager[IO[bytes]]], size: int) -> Stack | None:
    """None for a small array, and for any that is not plain numbers in C order to the end of its file."""
    if size <= _HELD_BYTES:
        return None
    _require_room(path, size)
    with opened() as stream:
        if np.lib.format.read_magic(stream) != (1, 0):
            return None
        shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(stream)
        is_plain = not is_fortran and dtype.kind in "biuf" and stream.tell() + math.prod(shape) * dtype.itemsize == size
        return Stack(path, opened, stream.tell(), shape, dtype) if is_plain else None


def is_text(path: Path) -> bool:
    suffix = path.suffix.lower()
    return suffix in _TEXT_SUFFIXES or any(suffix in vendor.text_suffixes for vendor in vendors())


def is_typed(path: Path) -> bool:
    """Whether `read_array` reads it. An .npy file under another name must not pass for raw data."""
    return path.suffix.lower() in ARRAY_SUFFIXES or is_text(path) or _is_npy(path)


def read_array(path: Path, decimal: Decimal | None = None) -> Array:
    """The array in an .npy, .pb or text file. `decimal` is the mark of a text file, if the user has stated it."""
    with _reading(path, "an array", "Save it again."), StableFile(path, MAX_FILE_BYTES).opened() as stream:
        if _is_npy(path):
            _require_room(path, path.stat().st_size)
            array: Array = np.lib.format.read_array(stream, allow_pickle=False)
            if stream.read(len(np.lib.format.MAGIC_PREFIX)) == np.lib.format.MAGIC_PREFIX:
                raise ValueError("it holds several arrays, one after the other, and not one stack of them")
            return array
        if is_text(path):
            return parse_table(read_text(path), decimal)
        if path.suffix.lower() != ".pb":
            raise ValueError("it is not an .npy file")
        tensor = onnx.TensorProto.FromString(stream.read())
        if tensor.data_location == onnx.TensorProto.EXTERNAL or not tensor.data_type:
            raise ValueError("it holds no tensor of its own")
        return numpy_helper.to_array(tensor)


def read_bytes(path: Path) -> Array:
    with _reading(path, "raw data", "Give a smaller file."):
        file = StableFile(path, MAX_FILE_BYTES)
        _require_room(path, file.size)
        return read_span(file, range(file.size))


def read_npz(path: Path) -> dict[str, Array]:
    return {name: read() for name, read in npz_readers(path).items()}


def npz_readers(path: Path) -> dict[str, ArrayReader]:
    with _reading_npz(path):
        return _member_readers(path, zipfile.ZipFile(path))


def lasting_npz_readers(path: Path) -> dict[str, ArrayReader]:
    """Readers for an .npz that is about to be deleted. A large one stays on disk, as a copy with no name."""
    with _reading_npz(path):
        if path.stat().st_size <= _HELD_BYTES:
            return {name: partial(np.asarray, array) for name, array in read_npz(path).items()}
        copy = tempfile.TemporaryFile()  # noqa: SIM115  (closed with the archive)
        with path.open("rb") as stream:
            shutil.copyfileobj(stream, copy)
        archive = zipfile.ZipFile(copy)
        weakref.finalize(archive, copy.close)
        return _member_readers(path, archive)


def write_npz(path: Path, arrays: Mapping[str, Array]) -> None:
    # np.savez takes names as keywords, and so fails on a tensor that is called "file".
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as stream:
                np.lib.format.write_array(stream, np.asarray(array), allow_pickle=False)


def _member_readers(path: Path, archive: zipfile.ZipFile) -> dict[str, ArrayReader]:
    def read(member: zipfile.ZipInfo) -> Array:
        _require_room(path, member.file_size)
        with _reading_npz(path), archive.open(member) as stream:
            return np.lib.format.read_array(stream, allow_pickle=False)

    members = (one for one in archive.infolist() if one.filename.endswith(".npy") and "__MACOSX/" not in one.filename)
    return {member.filename.removesuffix(".npy"): partial(read, member) for member in members}


def _is_npy(path: Path) -> bool:
    with _reading(path, "an array", "Check the path."), path.open("rb") as stream:
        return stream.read(len(np.lib.format.MAGIC_PREFIX)) == np.lib.format.MAGIC_PREFIX


def _require_room(path: Path, byte_count: int) -> None:
    if byte_count > MAX_FILE_BYTES:
        raise InputError(f"{path} holds more than {MAX_FILE_BYTES >> 30} GiB. Give fewer samples.")


@contextmanager
def _reading(path: Path, kind: str, advice: str) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except AmbiguousNumberError as error:
        raise InputError(
            f"In {path}, {error}. Save it without separators, or in --inputs add ,decimal=point or ,decimal=comma."
        ) from error
    except _DAMAGE as error:
        # NumPy's own words would have the user turn unpickling on.
        is_pickled = "allow_pickle" in str(error) or "Python objects" in str(error)
        cause = "it holds pickled objects or other data, not arrays of numbers" if is_pickled else first_line(error)
        raise InputError(f"Cannot read {path} as {kind} ({cause}). {advice}") from error


_reading_npz = partial(_reading, kind="an .npz file", advice="Save it with np.savez.")
