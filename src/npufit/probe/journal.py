"""The measurements so far, on disk, so that an interrupted run goes on where it stopped.

A run that ends deletes the file, because the toolchain behind a command may change unseen.
"""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct

from npufit.errors import InputError
from npufit.files import atomic_write
from npufit.probe.result import Measurement

FORMAT = 1
MAX_STATE_BYTES = 64 << 20
T = TypeVar("T")


class Versioned(Struct):
    format: int


class _State(Versioned):
    run: str  # a hash of the toolchain, the options and the model
    version: str
    measured: dict[str, Measurement]


class Journal:
    def __init__(self, path: Path | None, run: str, tell: Callable[[str], None], *, restart: bool = False) -> None:
        """Without a path nothing is saved."""
        self._path, self._state = path, _State(FORMAT, run, "", {})
        if path and path.exists() and not restart:
            found = read_versioned(path, _State, "Add --restart to begin again.")
            if found.run == run:
                tell(f"Resuming after {len(found.measured):,} cases. --restart would run them again.")
                self._state = found
            else:
                tell("The interrupted run had another toolchain, model or options. Starting afresh.")
        self.measured = self._state.measured

    @property
    def version(self) -> str:
        return self._state.version

    def save(self, version: str) -> None:
        if self._state.version not in ("", version):
            raise InputError(f"The interrupted run was on version {self.version}, not {version}. Add --restart.")
        self._state.version = version
        if self._path:
            with atomic_write(self._path) as stream:
                stream.write(msgspec.json.encode(self._state))

    def discard(self) -> None:
        if self._path:
            self._path.unlink(missing_ok=True)


def read_versioned(path: Path, kind: type[T], remedy: str) -> T:
    try:
        if path.stat().st_size > MAX_STATE_BYTES:
            raise InputError(f"{path} is larger than {MAX_STATE_BYTES >> 20} MiB. {remedy}")
        content = path.read_text("utf-8-sig")
        if (version := msgspec.json.decode(content, type=Versioned).format) != FORMAT:
            raise InputError(f"{path} has format {version}, and this npufit reads {FORMAT}. {remedy}")
        return msgspec.json.decode(content, type=kind)
    except (OSError, UnicodeDecodeError, RecursionError, msgspec.DecodeError) as error:
        raise InputError(f"{path} is missing or damaged. {remedy}") from error
