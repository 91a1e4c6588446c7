"""Keeps a toolchain's answers in a folder, so that a run asks nothing twice and can resume after an interruption."""

import hashlib
import re
import shutil
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import msgspec
from platformdirs import user_cache_path

from npufit.device.piece import Piece
from npufit.errors import InputError
from npufit.files import atomic_write
from npufit.graph import Graph
from npufit.graph.fingerprint import graph_digest
from npufit.numerics.data.arrays import read_npz, write_npz
from npufit.toolchain.interface import Outcome

FORMAT = 1
_OWN_FILE = re.compile(r"([0-9a-f]{64})\.(json|outputs\.npz|layers\.npz)")
_OWN_FOLDER = re.compile(r"[0-9a-f]{64}")
_CACHE_SECONDS = 24 * 3600  # for which an abandoned run can be resumed
_ARRAYS = ("outputs", "layers")


@dataclass(frozen=True)
class TimedOutcome:
    outcome: Outcome
    version: str  # of the toolchain
    seconds: float
    is_cut_short: bool  # it timed out under less than the full time limit


class _AnswerFile(msgspec.Struct):
    """An answer without its arrays, which lie beside it."""

    format: int
    version: str
    outcome: dict[str, Any]
    seconds: float = 0.0
    is_cut_short: bool = False
    firmware: str | None = None  # release 0.2.0 did not note it, and its answers serve any


class AnswerFolder:
    def __init__(self, folder: Path, identity: str = "", firmware: str = "") -> None:
        """`identity` and `firmware` are all that is known of the setup. Answers under another are never used."""
        self._folder, self._identity, self._firmware = folder, identity, firmware
        # This run's own, without their arrays. An adapter's outcome can hold more than a file does.
        self._written: dict[str, Outcome] = {}
        self._first_ir_versions: dict[str, int] = {}  # by the digest of a piece

    def key(self, piece: Piece) -> str:
        file = piece.graph.source.imported  # a toolchain may answer otherwise for the same model as ONNX
        version = piece.graph.source.header.ir_version  # and for a later copy in another version of the format
        is_first = self._first_ir_versions.setdefault(piece.digest, version) == version
        form = file.format if file else "" if is_first else str(version)
        return hashlib.sha256((self._identity + piece.digest + form).encode()).hexdigest()

    def read(self, key: str) -> TimedOutcome | None:
        """None also for an answer that is damaged or of another format, since asking again is always right."""
        with suppress(OSError, msgspec.DecodeError, TypeError, InputError):
            saved = msgspec.json.decode((self._folder / f"{key}.json").read_bytes(), type=_AnswerFile)
            if saved.format == FORMAT and saved.firmware in (None, self._firmware):
                outputs, layers = (read_npz(self._folder / f"{key}.{part}.npz") for part in _ARRAYS)
                outcome = self._written.get(key) or Outcome(**saved.outcome)
                outcome = replace(outcome, outputs=outputs, layers=layers or None)
                return TimedOutcome(outcome, saved.version, saved.seconds, saved.is_cut_short)
        return None

    def write(self, key: str, answer: TimedOutcome) -> None:
        outcome = answer.outcome
        try:
            self._folder.mkdir(mode=0o700, exist_ok=True)
            write_npz(self._folder / f"{key}.outputs.npz", outcome.outputs)
            write_npz(self._folder / f"{key}.layers.npz", outcome.layers or {})
        except OSError as error:
            raise InputError(
                f"Cannot write into {self._folder}: {error.strerror}. Free some space or choose another output path."
            ) from error
        rest = {one.name: getattr(outcome, one.name) for one in fields(Outcome) if one.name not in _ARRAYS}
        saved = _AnswerFile(FORMAT, answer.version, rest, answer.seconds, answer.is_cut_short, self._firmware)
        with atomic_write(self._folder / f"{key}.json") as stream:  # the last to be written, so it vouches for all
            stream.write(msgspec.json.encode(saved))
        self._written[key] = replace(outcome, outputs={}, layers=None)

    def delete(self, keys: Collection[str] | None = None) -> None:
        """Deletes those answers, or all, and nothing else that may be in their folder."""
        for path in self._folder.iterdir() if self._folder.is_dir() else ():
            if (found := _OWN_FILE.fullmatch(path.name)) and (keys is None or found[1] in keys):
                path.unlink()
        with suppress(OSError):
            self._folder.rmdir()


class CachedAnswers(AnswerFolder):
    """The answers of a command that has no output path to keep them beside. They lie in the user's cache.

    Saving is only a convenience here, so a full or read-only cache never stops the run.
    """

    def __init__(self, model: Graph, identity: str) -> None:
        runs = user_cache_path("npufit", appauthor=False) / "answers"
        super().__init__(runs / hashlib.sha256((identity + graph_digest(model)).encode()).hexdigest(), identity)
        self._is_usable = runs.is_absolute()
        with suppress(OSError):
            for folder in runs.iterdir() if self._is_usable else ():
                if _OWN_FOLDER.fullmatch(folder.name) and _age(folder) > _CACHE_SECONDS:
                    shutil.rmtree(folder, ignore_errors=True)
        self._is_usable &= _age(self._folder) <= _CACHE_SECONDS  # in case it could not be deleted

    def read(self, key: str) -> TimedOutcome | None:
        return super().read(key) if self._is_usable else None

    def write(self, key: str, answer: TimedOutcome) -> None:
        """Keeps no failure, since a board that has dropped out is a common reason to interrupt a run."""
        if not self._is_usable or answer.outcome.status != "ok":
            return
        try:
            self._folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            super().write(key, answer)
        except (OSError, InputError):
            self.delete()  # which gives the space back
            self._is_usable = False

    def delete(self, keys: Collection[str] | None = None) -> None:
        with suppress(OSError):
            super().delete(keys)


def _age(folder: Path) -> float:
    """The seconds since its oldest file was written. 0 for a folder that is missing or cannot be read."""
    with suppress(OSError):
        return time.time() - min(path.stat().st_mtime for path in (folder, *folder.iterdir()))
    return 0.0
