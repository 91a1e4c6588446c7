"""The answers so far. The search is deterministic, so they are all there is to save: no model, value or name."""

import re
from collections import defaultdict, deque
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from npufit.reduction.messages import with_names_replaced
from npufit.toolchain.journal import FORMAT, State, StateFile

FILE_NAME = ".npufit-reduce-state.json"
Verdict = Literal["shows", "gone", "other"]
FaultKind = Literal["check", "wrong-result", "crash", "hang", "fallback"]
_NUMBERED_NAME = re.compile("\0([0-9]+)\0")


class Answer(Struct, frozen=True, omit_defaults=True):
    verdict: Verdict
    kind: FaultKind = "check"
    ending: str = ""  # "exit status 1", "signal 11"
    message: str = ""  # one line, without local paths
    pattern: str = ""  # how a wrong result is wrong
    operators: tuple[int, ...] = ()  # the ones that this answer points at
    sample: int = 0  # the one that it is about, where a call ran several
    is_undecided: bool = False  # the results are not known to be wrong, and the message says why they are not right


class _Answers(State):
    answers: list[tuple[str, Answer]]  # each after the hash of its question

    @property
    def progress(self) -> str:
        return f"{len(self.answers)} answered calls"


class Journal(StateFile[_Answers]):
    def __init__(
        self, folder: Path, run: str, names: Collection[str], tell: Callable[[str], None], *, restart: bool = False
    ) -> None:
        """`names` are the model's. In a saved message each is replaced by its number."""
        super().__init__(folder / FILE_NAME, _Answers(FORMAT, run, []), tell, restart=restart)
        self._numbers = {name: f"\0{number}\0" for number, name in enumerate(sorted(names))}
        self._earlier: dict[str, deque[Answer]] = defaultdict(deque)
        by_number = {number: name for name, number in self._numbers.items()}
        for question, answer in self.state.answers:
            message = _NUMBERED_NAME.sub(lambda found: by_number.get(found[0], found[0]), answer.message)
            self._earlier[question].append(replace(answer, message=message))

    def replay(self, question: str) -> Answer | None:
        return self._earlier[question].popleft() if self._earlier.get(question) else None

    def add(self, question: str, answer: Answer) -> None:
        message = with_names_replaced(answer.message, self._numbers)
        self.state.answers.append((question, replace(answer, message=message)))
        self.save()
