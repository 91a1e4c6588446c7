"""A folder or an .npz of arrays that are named after tensors."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from npufit.errors import InputError
from npufit.graph import Array, Graph
from npufit.numerics.data.arrays import ArrayReader, LazyArrays, is_typed, npz_readers, read_array, read_bytes
from npufit.numerics.data.names import TensorNames
from npufit.numerics.data.paths import files_under

_RAW_SUFFIXES = frozenset({".bin", ".raw", ".dat"})


def read_dumps(graph: Graph, path: Path) -> LazyArrays:
    readers: dict[str, ArrayReader] = {}
    labels: dict[str, str] = {}
    unmatched: dict[str, str] = {}
    for label, name, reader in _entries(graph, path):
        if name is None:
            unmatched[label] = "it is named after no tensor of the model, or after more than one"
        elif reader is None:
            unmatched[label] = f"its size does not fit {name!r}"
        elif name in readers:
            raise InputError(f"Both {labels[name]} and {label} hold {name!r}. Keep the files of one run only.")
        else:
            readers[name], labels[name] = reader, label
    return LazyArrays(readers, unmatched)


def _entries(graph: Graph, path: Path) -> Iterator[tuple[str, str | None, ArrayReader | None]]:
    """For each array: what the user knows it by, its tensor, and how to read it."""
    names = TensorNames(graph)
    for file in files_under(path):
        label = file.relative_to(path).as_posix() if path.is_dir() else file.name
        suffix = file.suffix.lower()
        # A name with slashes may have become folders.
        name = names.find(label.removesuffix(file.suffix)) or names.find(file.stem)
        if is_typed(file):
            yield label, name, partial(read_array, file)
        elif suffix in _RAW_SUFFIXES:
            yield label, name, _raw_reader(graph, name, file) if name else None
        elif suffix == ".npz" or not path.is_dir():
            members = npz_readers(file)
            for key, reader in members.items():
                own = names.find(key) or (name if len(members) == 1 else None)
                yield f"{label}:{key}" if path.is_dir() else key, own, reader
        elif whole_name := name or names.find(label):
            yield label, whole_name, _raw_reader(graph, whole_name, file)


def _raw_reader(graph: Graph, name: str, file: Path) -> ArrayReader | None:
    """The file's size tells its type, if it is the whole tensor and nothing more."""
    size, own, byte_count = graph.type(name).size, graph.type(name).dtype, file.stat().st_size
    if own is None:
        return None
    if size is None:
        fitting = [own] if byte_count % own.itemsize == 0 else []
    else:
        others = ("<f4", "<f2", "u1", "<f8") if own.kind == "f" else ("<i4", "<i2", "u1")
        fitting = [dtype for dtype in (own, *map(np.dtype, others)) if dtype.itemsize * size == byte_count]
    return partial(_read_raw, file, fitting[0]) if fitting else None


def _read_raw(path: Path, dtype: np.dtype[np.generic]) -> Array:
    return read_bytes(path).view(dtype)
