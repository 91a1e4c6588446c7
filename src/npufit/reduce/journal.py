"""The answers so far. The search is deterministic, so they are all there is to save: no model and no values."""

from collections import defaultdict, deque
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from msgspec import Struct

from npufit.toolchains.journal import FORMAT, State, StateFile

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


class _Answers(State):
    answers: list[tuple[str, Answer]]  # each after the hash of its question

    @property
    def progress(self) -> str:
        return f"{len(self.answers)} answered calls"


class Journal(StateFile[_Answers]):
    def __init__(self, folder: Path | None, run: str, tell: Callable[[str], None], *, restart: bool = False) -> None:
        super().__init__(folder / FILE_NAME if folder else None, _Answers(FORMAT, run, []), tell, restart=restart)
        self._earlier: dict[str, deque[Answer]] = defaultdict(deque)
        for question, answer in self.state.answers:
            self._earlier[question].append(answer)

    def replay(self, question: str) -> Answer | None:
        return self._earlier[question].popleft() if self._earlier.get(question) else None

    def add(self, question: str, answer: Answer) -> None:
        self.state.answers.append((question, answer))
        self.save()
