"""A run's answers so far, on disk, so that after an interruption it goes on without repeating a call.

A run that ends deletes the file, because the toolchain behind a command may change unseen.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

import msgspec
from msgspec import Struct

from npufit.errors import InputError
from npufit.files import atomic_write, read_bytes, require_writable

FORMAT = 1
MAX_STATE_BYTES = 64 << 20


class Versioned(Struct):
    format: int


class RunState(Versioned):
    run: str  # a hash of all that the answers depend on

    @property
    def progress(self) -> str:
        """Such as "12 cases"."""
        raise NotImplementedError


V = TypeVar("V", bound=Versioned)
S = TypeVar("S", bound=RunState)


class StateFile(Generic[S]):
    def __init__(
        self,
        path: Path | None,
        empty: S,
        tell: Callable[[str], None],
        *,
        restart: bool = False,
        same_run: str | None = None,
    ) -> None:
        """`state` is that of the interrupted run if it was the same run, or else `empty`. No path saves nothing.

        `same_run` is the hash that an earlier release gave this run.
        """
        self._path, self.state = path, empty
        if path:
            require_writable(path)
        if path is None or restart or not path.exists():
            return
        found = read_versioned(path, type(empty), "Add --restart to begin again.")
        if found.run in (empty.run, same_run):
            tell(f"Resuming after {found.progress}. --restart would begin again.")
            self.state = found
        else:
            tell("The interrupted run had another model, toolchain or options. Starting afresh.")

    @property
    def is_kept(self) -> bool:
        return self._path is not None

    def save(self) -> None:
        if self._path:
            write_versioned(self._path, self.state)

    def discard(self) -> None:
        if self._path:
            self._path.unlink(missing_ok=True)


def write_versioned(path: Path, content: Versioned) -> None:
    with atomic_write(path) as stream:
        stream.write(msgspec.json.encode(content))


def read_versioned(path: Path, kind: type[V], remedy: str) -> V:
    try:
        text = read_bytes(path, MAX_STATE_BYTES).decode("utf-8-sig")
        version = msgspec.json.decode(text, type=Versioned).format
        if version == FORMAT:
            return msgspec.json.decode(text, type=kind)
    except (InputError, UnicodeDecodeError, RecursionError, msgspec.DecodeError) as error:
        raise InputError(f"{path} is missing or damaged, and cannot be read. {remedy}") from error
    raise InputError(f"{path} has format {version}, and this npufit reads {FORMAT}. {remedy}")
