"""The ways to ask whether a candidate still has the fault: a check command, or a person at a board."""

import re
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from npufit.device.parts import Parts
from npufit.device.piece import Piece, plain_arrays
from npufit.errors import InputError, ToolchainError
from npufit.graph import save
from npufit.numerics.data.arrays import write_npz
from npufit.numerics.reference import Feeds
from npufit.reduction.journal import Answer, FaultKind, Verdict
from npufit.reduction.messages import Vocabulary
from npufit.reduction.result import Setup
from npufit.rules.target import Target
from npufit.toolchain.process import CommandTemplate, Finished, run_process
from npufit.toolchain.text import lines_of, telling_line

_CANNOT_RUN = (126, 127)  # a shell's statuses for a program that is missing or not executable


@dataclass(frozen=True)
class Observation:
    answer: Answer
    outputs: Feeds | None = None  # the device's, when they are wrong


class Fault(ABC):
    identity: str  # what a resumed run must share with the interrupted one
    advice: str  # for when the whole model does not show it
    noun = "check"
    sees_inputs = True
    runs_many_samples = False  # in one call
    is_manual = False

    def __init__(self, match: str | None = None) -> None:
        try:
            self._match = None if match is None else re.compile(match)
        except re.error as error:
            raise InputError(f"--match is no regular expression: {error}. Escape its special characters.") from error

    def prepare(self, parts: Parts) -> None:
        self._parts, self.vocabulary = parts, Vocabulary(parts.graph)

    @abstractmethod
    def observe(self, candidate: Piece, first: Answer | None) -> Observation:
        """One call. `first` is the whole model's answer, which says what the same fault is."""

    def survey(self, wholes: Sequence[Piece]) -> Answer:
        """One call on the whole model, with a sample each. There are several only if `runs_many_samples`."""
        return self.observe(wholes[0], None).answer

    @abstractmethod
    def setup(self, target: Target) -> Setup: ...

    def _failure(self, kind: FaultKind, ending: str, log: str, candidate: Piece, first: Answer | None) -> Answer:
        """A failure is the same fault when it ends the same way and says the same thing."""
        lines, words = lines_of(log), self.vocabulary
        line = "" if kind == "hang" else telling_line(lines, is_cut_short=ending.startswith("signal"))
        if self._match:
            matching = [one for one in lines if self._match.search(one)]
            is_same = bool(matching) or not self._match.pattern
            line = matching[-1] if matching and self._match.pattern else line
        elif first is None:
            is_same = True
        else:
            wanted = words.gist(first.message, {})
            alike = (one for one in (line, *reversed(lines)) if words.gist(one, candidate.old_names).is_like(wanted))
            found = next(alike, None) if first.message else None if line else ""
            is_same = ending == first.ending and found is not None
            line = found or line
        is_same = is_same and (first is None or kind == first.kind)
        named = words.gist(line, {}).names if first is None else ()
        operators = tuple(sorted(self._parts.numbers[name] for name in named if name in self._parts.numbers))
        return Answer("shows" if is_same else "other", kind, ending, words.scrubbed(line), operators=operators)


class CheckCommand(Fault):
    """The user's command, which exits non-zero while the fault is there."""

    noun = "command"
    advice = "The check command exits with 0, and must exit non-zero while the fault is there."

    def __init__(self, command: str, time_limit: float, match: str | None = None) -> None:
        super().__init__(match)
        self._command, self._time_limit = CommandTemplate(command, "--check", ("model",)), time_limit
        self.identity = repr((command, time_limit, match, Path.cwd()))
        self.sees_inputs = self._command.uses("inputs") or self._command.uses("expected")

    def observe(self, candidate: Piece, first: Answer | None) -> Observation:
        with _on_disk(candidate, with_data=self.sees_inputs) as files:
            finished = self._run(files)
        if finished.status == 0:
            return Observation(Answer("gone"))
        ending = finished.ending(self._time_limit)
        if finished.status in _CANNOT_RUN and first is None:
            cause = telling_line(lines_of(finished.log)) or ending
            raise ToolchainError(f"The check command cannot run ({cause}). Try it by hand on the model.")
        if finished.status is None:
            return Observation(self._failure("hang", ending, "", candidate, first))
        return Observation(self._failure("check", ending, finished.log, candidate, first))

    def setup(self, target: Target) -> Setup:
        return replace(setup_of(target, "check"), time_limit=self._time_limit)

    def fails_on_file(self, model: Path, whole: Piece) -> bool:
        """Whether the user's own file fails, where the copy that npufit saved does not."""
        with _on_disk(whole, with_data=self.sees_inputs) as files:
            return self._run(files | {"model": model.absolute()}).status != 0

    def _run(self, files: dict[str, Path]) -> Finished:
        return run_process(self._command.filled(**files), self._time_limit)


class Person(Fault):
    """Someone who flashes each candidate by hand. `ask` is given the folder that holds it."""

    identity = "interactive"
    advice = "Check the inputs and the build."
    is_manual = True

    def __init__(self, ask: Callable[[Path], Verdict]) -> None:
        super().__init__()
        self._ask = ask

    def observe(self, candidate: Piece, first: Answer | None) -> Observation:
        with _on_disk(candidate, with_data=True) as files:
            return Observation(Answer(self._ask(files["model"].parent)))

    def setup(self, target: Target) -> Setup:
        return setup_of(target, "person")


def setup_of(target: Target, platform: str) -> Setup:
    return Setup(
        target=target.name,
        device=target.device.title if target.device else None,
        sdk=target.tools or None,
        firmware=target.firmware or None,
        precision=target.precision,
        platform=platform,
    )


def write_candidate(candidate: Piece, folder: Path, *, with_data: bool = True) -> dict[str, Path]:
    """The same three files for a check as for the bundle, so that what was checked is what is stored."""
    files = {"model": folder / "model.onnx", "inputs": folder / "inputs.npz", "expected": folder / "expected.npz"}
    save(candidate.graph, files["model"])
    if with_data:
        for key, arrays in (("inputs", candidate.feeds), ("expected", candidate.expected or {})):
            write_npz(files[key], plain_arrays(arrays))
    return files


@contextmanager
def _on_disk(candidate: Piece, *, with_data: bool) -> Iterator[dict[str, Path]]:
    with tempfile.TemporaryDirectory(prefix="npufit-") as scratch:
        yield write_candidate(candidate, Path(scratch), with_data=with_data)
