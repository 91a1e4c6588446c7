"""A folder or an .npz of arrays that are named after tensors, read one at a time."""

import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

import numpy as np

from npufit.errors import InputError, first_line
from npufit.graph import Array, Graph
from npufit.numerics.data.arrays import TYPED_SUFFIXES, read_array, read_bytes
from npufit.numerics.data.names import TensorNames
from npufit.numerics.data.paths import in_natural_order, is_clutter

_RAW_SUFFIXES = frozenset({".bin", ".raw", ".dat"})
_DAMAGE = (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error)


class Dumps(Mapping[str, Array]):
    def __init__(self, graph: Graph, path: Path) -> None:
        self._readers: dict[str, Callable[[], Array]] = {}
        self._labels: dict[str, str] = {}
        self.unmatched: dict[str, str] = {}  # file or key to the reason
        self._names = TensorNames(graph)
        files = in_natural_order(one for one in path.rglob("*") if one.is_file() and not is_clutter(one))
        for file in files if path.is_dir() else [path]:
            label = file.relative_to(path).as_posix() if path.is_dir() else file.name
            suffix = file.suffix.lower()
            # A name with slashes may have become folders.
            name = self._names.find(label[: -len(suffix) or None]) or self._names.find(file.stem)
            if suffix in TYPED_SUFFIXES:
                self._add(label, name, partial(read_array, file))
            elif suffix in _RAW_SUFFIXES:
                dtype = raw_type(graph, name, file.stat().st_size) if name else np.dtype(np.uint8)
                if dtype is None:
                    self.unmatched[label] = f"its size does not fit {name!r}"
                else:
                    self._add(label, name, partial(_read_raw, file, dtype))
            elif suffix == ".npz" or not path.is_dir():
                self._add_archive(file, label if path.is_dir() else "", name)

    def __getitem__(self, name: str) -> Array:
        return self._readers[name]()

    def __contains__(self, name: object) -> bool:
        return name in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)

    def _add(self, label: str, name: str | None, reader: Callable[[], Array]) -> None:
        if name is None:
            self.unmatched[label] = "it is named after no tensor of the model, or after more than one"
        elif name in self._readers:
            raise InputError(f"Both {self._labels[name]} and {label} hold {name!r}. Keep the files of one run only.")
        else:
            self._readers[name], self._labels[name] = reader, label

    def _add_archive(self, path: Path, label: str, own_name: str | None) -> None:
        try:
            archive = zipfile.ZipFile(path)
        except _DAMAGE as error:
            raise InputError(
                f"Cannot read {path} as an .npz file ({first_line(error)}). Save it with np.savez."
            ) from error
        members = archive.namelist()
        for member in members:
            key = member.removesuffix(".npy")
            name = self._names.find(key) or (own_name if len(members) == 1 else None)
            self._add(f"{label}:{key}" if label else key, name, partial(_read_member, archive, member))


def raw_type(graph: Graph, name: str, byte_count: int) -> np.dtype[np.generic] | None:
    """What a file of this size holds, if it is the whole tensor and nothing more."""
    size, own = graph.type(name).size, graph.type(name).dtype
    if not size or own is None:
        return own if own is not None and size is None and byte_count % own.itemsize == 0 else None
    narrower = ("<f4", "<f2", "u1", "<f8") if own.kind == "f" else ("<i4", "<i2", "u1")
    return next((dtype for dtype in (own, *map(np.dtype, narrower)) if dtype.itemsize * size == byte_count), None)


def _read_raw(path: Path, dtype: np.dtype[np.generic]) -> Array:
    return read_bytes(path).view(dtype)


def _read_member(archive: zipfile.ZipFile, member: str) -> Array:
    try:
        with archive.open(member) as stream:
            return np.lib.format.read_array(stream, allow_pickle=False)
    except _DAMAGE as error:
        raise InputError(f"Cannot read {member} in {archive.filename} ({first_line(error)}). Save it again.") from error
