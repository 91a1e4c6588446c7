"""Many samples without the memory for them."""

import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import IO, Generic, TypeVar, overload

import numpy as np

from npufit.graph import Array

T = TypeVar("T")


class Lazy(Sequence[T], Generic[T]):
    """Items that are fetched by their index each time that they are asked for."""

    def __init__(self, indices: Sequence[int], fetch: Callable[[int], T]) -> None:
        self._indices, self._fetch = indices, fetch

    def __len__(self) -> int:
        return len(self._indices)

    def __iter__(self) -> Iterator[T]:
        return map(self._fetch, self._indices)

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> "Lazy[T]": ...
    def __getitem__(self, index: int | slice) -> "T | Lazy[T]":
        if isinstance(index, slice):
            return Lazy(self._indices[index], self._fetch)
        return self._fetch(self._indices[index])


class Spool:
    """Arrays in order. Those that come after the first `held_bytes` go to a temporary file without a name."""

    def __init__(self, held_bytes: float) -> None:
        self._room = held_bytes
        self._entries: list[Array | int] = []  # each array, or where it starts in the file

    def extend(self, arrays: Iterable[Array]) -> None:
        for array in arrays:
            self._room -= array.nbytes
            if self._room >= 0 or array.dtype.kind not in "biuf":
                self._entries.append(array)
            else:
                self._entries.append(self._file.seek(0, 2))
                np.lib.format.write_array(self._file, array, allow_pickle=False)

    @property
    def arrays(self) -> Sequence[Array]:
        return Lazy(range(len(self._entries)), self._fetch)

    def _fetch(self, index: int) -> Array:
        entry = self._entries[index]
        if not isinstance(entry, int):
            return entry
        self._file.seek(entry)
        return np.lib.format.read_array(self._file, allow_pickle=False)

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115  (closed with the spool)
        weakref.finalize(self, file.close)
        return file
