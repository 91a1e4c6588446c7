"""A fault that npufit sees for itself through --run or --runner: a wrong result, a crash, a hang or a fallback."""

import signal
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from npufit.device.piece import Piece
from npufit.errors import InputError
from npufit.graph import Array
from npufit.numerics.diagnosis import Diagnosis, diagnose
from npufit.numerics.noise import OutputVerdict, Precision, judge_outputs
from npufit.plugins import vendors
from npufit.reduction.faults import Fault, Observation, setup_of
from npufit.reduction.journal import Answer, FaultKind
from npufit.reduction.redaction import is_public_option
from npufit.reduction.result import Setup
from npufit.rules.target import Target
from npufit.toolchain.seam import OneBuildToolchain, Outcome, Toolchain

# These say little, and change with the size of the tensor.
_VAGUE_PATTERNS = ("mismatch", "scattered", "input-independent", "region-wrong")


class DeviceFault(Fault):
    noun = "toolchain"
    advice = "The toolchain builds it, and its outputs are within the noise of its precision. Try other --inputs."

    def __init__(
        self,
        toolchain: Toolchain,
        target: Target,
        kind: FaultKind | None = None,
        match: str | None = None,
        settings: Mapping[str, str] | None = None,
        command: str | None = None,
    ) -> None:
        """With no `kind`, the fault is the worst that the whole model shows."""
        super().__init__(match)
        self.toolchain, self.kind = toolchain, kind
        self.precision: Precision | None = target.precision or toolchain.float_precision
        self.runs_many_samples = isinstance(toolchain, OneBuildToolchain)
        self._settings, self._usual = dict(settings or {}), target.usual_precision
        self.identity = repr(
            (toolchain.name, command, Path.cwd(), toolchain.time_limit, kind, match, settings, self.precision)
        )
        if kind not in (None, "wrong-result"):
            self.advice = f"The toolchain reports no {kind}. Leave out --fault to take any kind."

    def observe(self, candidate: Piece, first: Answer | None) -> Observation:
        is_fallback = (first.kind if first else self.kind) == "fallback"
        return self._judge(self.toolchain(candidate.graph, None if is_fallback else candidate.feeds), candidate, first)

    def survey(self, wholes: Sequence[Piece]) -> Answer:
        """A fallback is the same for every sample, and a later one may show worse."""
        found = Answer("gone")
        outcomes = self.toolchain.run_samples(wholes[0].graph, [whole.feeds for whole in wholes])
        for sample, (whole, outcome) in enumerate(zip(wholes, outcomes)):
            answer = replace(self._judge(outcome, whole, None).answer, sample=sample)
            if answer.verdict == "shows" and answer.kind != "fallback":
                return answer
            if answer.verdict == "other" and found.verdict == "gone":
                found = answer
        return found

    def verdicts(self, candidate: Piece, actual: Mapping[str, Array]) -> dict[str, OutputVerdict]:
        return verdicts_of(candidate, actual, self.precision, self._usual)

    def setup(self, target: Target) -> Setup:
        return setup_with(self.toolchain, target, self._settings)

    def _judge(self, outcome: Outcome, candidate: Piece, first: Answer | None) -> Observation:
        wanted = first.kind if first else self.kind
        if outcome.status != "ok":
            kind: FaultKind = "hang" if outcome.status == "timeout" else "crash"
            answer = self._crash(kind, outcome, candidate, first)
            return Observation(answer if wanted in (None, kind) else replace(answer, verdict="other"))
        verdicts = self.verdicts(candidate, outcome.outputs) if wanted in (None, "wrong-result") else {}
        if wrong := worst_wrong(verdicts):
            found = diagnosis_of(wrong)
            pattern = "" if found.code in _VAGUE_PATTERNS else found.code
            is_same = first is None or first.pattern in ("", pattern)
            answer = Answer("shows" if is_same else "other", "wrong-result", "", found.words, pattern)
            return Observation(answer, dict(outcome.outputs))
        if wanted == "fallback" and outcome.placement is None:
            raise InputError("This toolchain does not say where nodes run. A runner can, by writing {placement}.")
        answer = Answer("gone")
        if wanted in (None, "fallback") and outcome.placement:
            answer = self._fallback(outcome, candidate, first)
        is_clean = wanted in (None, "wrong-result") and answer.verdict == "gone"
        if is_clean and (doubt := _doubt(verdicts, is_whole=first is None)):
            answer = Answer("other", "wrong-result", message=doubt, is_undecided=True)
        return Observation(answer)

    def _crash(self, kind: FaultKind, outcome: Outcome, candidate: Piece, first: Answer | None) -> Answer:
        if kind == "hang":
            return self._failure(kind, outcome.message, "", candidate, first)
        if self.toolchain.platform == "runner":  # its message ends in the exit status or the signal
            return self._failure(kind, outcome.message.rpartition("(")[2].rstrip(")"), outcome.log, candidate, first)
        # An adapter has picked the line out of the vendor's chatter. Before a segmentation fault it is only chatter.
        line = "" if outcome.signal == signal.SIGSEGV else outcome.message
        ending = f"signal {outcome.signal}" if outcome.signal else outcome.status
        return self._failure(kind, ending, f"{outcome.log}\n{line}" if self._match else line, candidate, first)

    def _fallback(self, outcome: Outcome, candidate: Piece, first: Answer | None) -> Answer:
        """The fault is one operator on the CPU for one reason: others may land there because they were cut out."""
        numbers, words = self._parts.numbers, self.vocabulary
        on_cpu = {
            numbers[node.origin]: outcome.reasons.get(node.name, "")
            for node in candidate.graph.nodes
            if (outcome.placement or {}).get(node.name) == "cpu" and node.origin in numbers
        }
        if self._match:
            nodes = self._parts.operators
            on_cpu = {
                at: why for at, why in on_cpu.items() if self._match.search(f"{nodes[at].op} {nodes[at].name} {why}")
            }
        explained_first = sorted(on_cpu, key=lambda at: (not on_cpu[at], at))
        number = next(iter(first.operators if first else explained_first), None)
        if number is None or number not in on_cpu:
            return Answer("gone")
        reason = words.scrubbed(on_cpu[number])
        is_same = first is None or words.gist(reason, candidate.old_names).words == words.gist(first.message, {}).words
        return Answer("shows" if is_same else "other", "fallback", message=reason, operators=(number,))


def verdicts_of(
    candidate: Piece, actual: Mapping[str, Array], precision: Precision | None, usual: Precision | None
) -> dict[str, OutputVerdict]:
    """None at all when ONNX Runtime cannot run the candidate."""
    if candidate.expected is None:
        return {}
    return judge_outputs(candidate.graph, candidate.feeds, actual, precision, usual)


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


def setup_with(toolchain: Toolchain, target: Target, settings: Mapping[str, str]) -> Setup:
    private = {key for vendor in vendors() for key in vendor.private_options}
    plain = {key: one for key, one in settings.items() if key not in private and is_public_option(key, one)}
    return replace(
        setup_of(target, toolchain.platform),
        toolchain=toolchain.name,
        version=toolchain.version,
        precision=target.precision or toolchain.float_precision,
        time_limit=toolchain.time_limit,
        options=plain,
    )
