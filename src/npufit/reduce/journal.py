"""The answers so far, on disk, so that an interrupted run goes on without repeating a call.

The search is deterministic, so its answers are all there is to save: no model and no values. A run that ends deletes
the file, because the toolchain behind a command may change unseen.
"""

from collections import defaultdict, deque
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from npufit.errors import InputError
from npufit.files import atomic_write

FORMAT = 1
FILE_NAME = ".npufit-reduce-state.json"
Verdict = Literal["shows", "gone", "other"]
FaultKind = Literal["check", "wrong-result", "crash", "hang", "fallback"]


class Answer(Struct, frozen=True, omit_defaults=True):
    verdict: Verdict
    kind: FaultKind = "check"
    ending: str = ""  # "exit status 1", "signal 11"
    message: str = ""  # one line, without local paths
    pattern: str = ""  # how a wrong result is wrong
    operators: tuple[int, ...] = ()  # the ones that this answer points at


class _Version(Struct):
    format: int


class _State(_Version):
    run: str  # a hash of the model, the data, the command and the options
    answers: list[tuple[str, Answer]]  # each after the hash of its question


class Journal:
    def __init__(self, folder: Path | None, run: str, tell: Callable[[str], None], *, restart: bool = False) -> None:
        """Without a folder nothing is saved."""
        self._path = folder and folder / FILE_NAME
        self._state = _State(FORMAT, run, [])
        self._earlier: dict[str, deque[Answer]] = defaultdict(deque)
        if self._path is None or restart or not self._path.exists():
            return
        found = _read(self._path)
        if found.run != run:
            tell("The interrupted run in this folder had another model, command or options. Starting afresh.")
            return
        tell(f"Resuming after {len(found.answers)} answered calls. --restart would ask them again.")
        self._state = found
        for question, answer in found.answers:
            self._earlier[question].append(answer)

    def replay(self, question: str) -> Answer | None:
        return self._earlier[question].popleft() if self._earlier.get(question) else None

    def add(self, question: str, answer: Answer) -> None:
        self._state.answers.append((question, answer))
        if self._path:
            with atomic_write(self._path) as stream:
                stream.write(msgspec.json.encode(self._state))

    def discard(self) -> None:
        if self._path:
            self._path.unlink(missing_ok=True)


def _read(path: Path) -> _State:
    try:
        content = path.read_bytes()
        if (version := msgspec.json.decode(content, type=_Version).format) != FORMAT:
            raise InputError(f"{path} has format {version}, and this npufit reads {FORMAT}. Add --restart.")
        return msgspec.json.decode(content, type=_State)
    except (OSError, msgspec.DecodeError) as error:
        raise InputError(f"The saved state {path} cannot be read. Add --restart to begin again.") from error
