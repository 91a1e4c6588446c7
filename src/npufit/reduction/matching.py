"""Decides from a toolchain's outcome whether a candidate shows the same fault as the whole model."""

import re
import signal
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from npufit.device.cutter import Cutter
from npufit.device.examination import KnownPrecision
from npufit.device.fault import FaultKind, kind_of_failure
from npufit.device.piece import Piece
from npufit.errors import InputError, ToolchainError
from npufit.graph import Array
from npufit.numerics.diagnosis import Diagnosis, diagnose
from npufit.numerics.noise import OutputVerdict, judge_outputs
from npufit.reduction.checks import Presence, UserCheck
from npufit.reduction.messages import ModelWords
from npufit.rules.target import Target
from npufit.toolchain.interface import Outcome, Toolchain
from npufit.toolchain.text import lines_of, telling_line

ReducedKind = Literal["check", FaultKind]  # "check" is whatever the user's command or a person calls a failure
_CANNOT_RUN = (126, 127)  # a shell's statuses for a program that is missing or not executable
# These diagnoses say little, and change with the size of the tensor.
_VAGUE_PATTERNS = ("mismatch", "scattered", "input-independent", "region-wrong")


class CheckAnswer(Struct, frozen=True, omit_defaults=True):
    """What is concluded from an outcome. It is saved for resuming, and so holds no values."""

    verdict: Presence
    kind: ReducedKind = "check"
    ending: str = ""  # "exit status 1", "signal 11"
    message: str = ""  # one line, without local paths
    pattern: str = ""  # how a wrong result is wrong
    operators: tuple[int, ...] = ()  # the ones that this answer points at
    sample: int = 0  # the one that it is about, where a call ran several
    is_undecided: bool = False  # the results are not known to be wrong, and the message says why they are not right
    calls: int = 1  # that it took

    @property
    def shows(self) -> bool:
        return self.verdict == "shows"


@dataclass(frozen=True)
class TriedPiece:
    piece: Piece
    answer: CheckAnswer
    outputs: Mapping[str, Array] | None = None  # the device's, when they are wrong
    verdicts: Mapping[str, OutputVerdict] = field(default_factory=dict)  # on those outputs


class FaultMatcher:
    def __init__(
        self, toolchain: Toolchain, target: Target, cutter: Cutter, kind: FaultKind | None, match: str | None
    ) -> None:
        """With no `kind`, the fault is the worst that the whole model shows. `match` is the option --match."""
        try:
            self._match = None if match is None else re.compile(match)
        except re.error as error:
            raise InputError(f"--match is no regular expression: {error}. Escape its special characters.") from error
        self.first: CheckAnswer | None = None  # the whole model's answer, which says what the same fault is
        self.precision = KnownPrecision.of(target, toolchain)
        self.is_user_check = isinstance(toolchain, UserCheck)
        self._is_command = toolchain.platform == "runner"
        self._asked_kind = kind
        self.use(cutter)

    @property
    def kind(self) -> ReducedKind | None:
        """The kind of fault that is looked for. None while any will do."""
        return self.first.kind if self.first else self._asked_kind

    def use(self, cutter: Cutter) -> None:
        """Takes candidates to be cut from this model from now on. Its operators have other numbers."""
        self._cutter, self._words = cutter, ModelWords(cutter.graph)
        self.first = self.first and replace(self.first, operators=())

    def judge(self, piece: Piece, outcome: Outcome) -> TriedPiece:
        if outcome.status != "ok":
            return TriedPiece(piece, self._judge_failure(piece, outcome))
        if self.is_user_check:
            return TriedPiece(piece, CheckAnswer("gone"))
        judges_outputs = self.kind in (None, "wrong-result")
        verdicts = verdicts_of(piece, outcome.outputs, self.precision) if judges_outputs else {}
        if wrong := worst_wrong(verdicts):
            found = diagnosis_of(wrong)
            pattern = "" if found.code in _VAGUE_PATTERNS else found.code
            is_same = self.first is None or self.first.pattern in ("", pattern)
            answer = CheckAnswer("shows" if is_same else "other", "wrong-result", "", found.words, pattern)
            return TriedPiece(piece, answer, dict(outcome.outputs), verdicts)
        if self.kind in (None, "fallback") and (fallback := self._judge_placement(piece, outcome)):
            return TriedPiece(piece, fallback)
        if judges_outputs and (doubt := _doubt(verdicts, is_whole=self.first is None)):
            return TriedPiece(piece, CheckAnswer("other", "wrong-result", message=doubt, is_undecided=True))
        return TriedPiece(piece, CheckAnswer("gone"))

    def _judge_failure(self, piece: Piece, outcome: Outcome) -> CheckAnswer:
        """A failure is the same fault when it ends the same way and says the same thing."""
        first, numbers = self.first, self._cutter.numbers
        kind: ReducedKind = kind_of_failure(outcome)
        if self.is_user_check and outcome.status == "refused":
            return CheckAnswer("other")
        if self.is_user_check and kind == "crash":
            kind = "check"
        ending, lines = self._ending_and_lines(outcome)
        line = telling_line(lines, is_cut_short=outcome.signal is not None)
        if kind == "check" and outcome.exit_status in _CANNOT_RUN and first is None:
            raise ToolchainError(f"The check command cannot run ({line or ending}). Try it by hand on the model.")
        if self._match:
            matching = [one for one in lines if self._match.search(one)]
            is_same = bool(matching) or not self._match.pattern
            line = matching[-1] if matching and self._match.pattern else line
        elif first is None or kind == "hang":  # a hang's ending states the time limit, which varies
            is_same = True
        elif first.message:
            alike = (
                one for one in (line, *reversed(lines)) if self._words.is_like(one, first.message, piece.old_names)
            )
            found = next(alike, None)
            is_same, line = ending == first.ending and found is not None, found or line
        else:
            is_same = ending == first.ending and not line
        named = self._words.signature(line).nodes if first is None else ()
        operators = tuple(sorted(numbers[name] for name in named if name in numbers))
        verdict: Presence = "shows" if is_same and self.kind in (None, kind) else "other"
        return CheckAnswer(verdict, kind, ending, self._words.redacted(line), operators=operators)

    def _ending_and_lines(self, outcome: Outcome) -> tuple[str, list[str]]:
        """How a failure ended, and the lines of output that may say why."""
        if outcome.status == "timeout":
            return outcome.message, []
        by_signal = outcome.signal and f"signal {outcome.signal}"
        if self._is_command:
            by_status = outcome.exit_status and f"exit status {outcome.exit_status}"
            return by_signal or by_status or "", lines_of(outcome.log)
        # An adapter has picked the line out of the vendor's chatter. Before a segmentation fault it is only chatter.
        line = "" if outcome.signal == signal.SIGSEGV else outcome.message
        return by_signal or outcome.status, lines_of(f"{outcome.log}\n{line}" if self._match else line)

    def _judge_placement(self, piece: Piece, outcome: Outcome) -> CheckAnswer | None:
        """The fault is one operator on the CPU for one reason: others may land there because they were cut out."""
        if self.kind == "fallback" and outcome.placement is None:
            raise InputError("This toolchain does not say where nodes run. A runner can, by writing {placement}.")
        first, numbers, words = self.first, self._cutter.numbers, self._words
        on_cpu = {
            numbers[node.origin]: outcome.reasons.get(node.name, "")
            for node in piece.graph.nodes
            if (outcome.placement or {}).get(node.name) == "cpu" and node.origin in numbers
        }
        if self._match:
            nodes = self._cutter.operators
            on_cpu = {
                at: why for at, why in on_cpu.items() if self._match.search(f"{nodes[at].op} {nodes[at].name} {why}")
            }
        explained_first = sorted(on_cpu, key=lambda at: (not on_cpu[at], at))
        number = next(iter(first.operators if first else explained_first), None)
        if number is None or number not in on_cpu:
            return None
        reason = words.redacted(on_cpu[number])
        is_same = not first or words.signature(reason, piece.old_names).words == words.signature(first.message).words
        return CheckAnswer("shows" if is_same else "other", "fallback", message=reason, operators=(number,))


def verdicts_of(piece: Piece, actual: Mapping[str, Array], precision: KnownPrecision) -> dict[str, OutputVerdict]:
    """The verdict on each output, or none at all when ONNX Runtime cannot run the piece."""
    if piece.expected is None:
        return {}
    return judge_outputs(piece.graph, piece.feeds, actual, *precision)


def worst_wrong(verdicts: Mapping[str, OutputVerdict]) -> OutputVerdict | None:
    """The output that lies furthest beyond the noise, if any does."""
    return max((one for one in verdicts.values() if one.is_wrong), key=lambda one: one.score, default=None)


def _doubt(verdicts: Mapping[str, OutputVerdict], *, is_whole: bool) -> str:
    """Why results without a fault cannot be called right, and what to do. Noise matters only in the whole model."""
    if not verdicts:
        return "ONNX Runtime cannot run this model, so its results were not compared. Use --check."
    for name, verdict in verdicts.items():
        if verdict.answer == "uncompared":
            return f"The output {name} {verdict.usability.remark}. Try other --inputs, or use --check."
        if is_whole and verdict.answer == "guessed":
            return (
                f"The output {name} is beyond the noise of {verdict.precision}. If the device computes in 8 bits, "
                f"that is noise; if not, add --precision {verdict.precision}."
            )
        if is_whole and not verdict.is_right:
            return (
                f"The output {name} {verdict.usability.remark}, and the device's noise explains that. "
                "`npufit compare` shows where the error grows."
            )
    return ""


def diagnosis_of(wrong: OutputVerdict) -> Diagnosis:
    if wrong.seen is None or wrong.assessment is None:
        return Diagnosis("shape", "The output has another shape than it should.")
    return diagnose(wrong.seen, wrong.assessment)
