"""A fault that npufit sees for itself through --run or --runner: a wrong result, a crash, a hang or a fallback."""

import re
import signal
from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

from npufit.errors import InputError
from npufit.graph import Array
from npufit.numerics.diagnosis import Diagnosis, diagnose
from npufit.numerics.noise import OutputVerdict, Precision, judge_outputs
from npufit.reduce.candidate import Candidate
from npufit.reduce.faults import Fault, Observation, setup_of
from npufit.reduce.journal import Answer, FaultKind
from npufit.reduce.result import Setup
from npufit.targets.target import Target
from npufit.toolchains.seam import Outcome, Toolchain

# These say little, and change with the size of the tensor.
_VAGUE_PATTERNS = ("mismatch", "scattered", "input-independent", "region-wrong")
# A report gives only the tool options that name no path or host.
_PLAIN_VALUE = re.compile(r"\w+|-?\d+\.\d+")
_LOCAL_OPTIONS = ("acuity", "board", "calibration", "loader", "python", "stedgeai", "tools", "trace-folder")


class DeviceFault(Fault):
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
        self._settings = dict(settings or {})
        self.identity = repr(
            (toolchain.name, command, Path.cwd(), toolchain.time_limit, kind, match, settings, self.precision)
        )
        if kind not in (None, "wrong-result"):
            self.advice = f"The toolchain reports no {kind}. Leave out --fault to take any kind."

    def observe(self, candidate: Candidate, first: Answer | None) -> Observation:
        wanted = first.kind if first else self.kind
        outcome = self.toolchain(candidate.graph, None if wanted == "fallback" else candidate.feeds)
        if outcome.status != "ok":
            kind: FaultKind = "hang" if outcome.status == "timeout" else "crash"
            answer = self._crash(kind, outcome, candidate, first)
            return Observation(answer if wanted in (None, kind) else replace(answer, verdict="other"))
        if wanted in (None, "wrong-result"):
            if wanted and not first and candidate.expected is None:
                raise InputError("ONNX Runtime cannot run this model, so its results cannot be judged. Use --check.")
            if wrong := worst_output(candidate, outcome.outputs, self.precision):
                found = diagnosis_of(wrong)
                pattern = "" if found.code in _VAGUE_PATTERNS else found.code
                is_same = first is None or first.pattern in ("", pattern)
                answer = Answer("shows" if is_same else "other", "wrong-result", "", found.words, pattern)
                return Observation(answer, dict(outcome.outputs))
        if wanted == "fallback" and outcome.placement is None:
            raise InputError("This toolchain does not say where nodes run. A runner can, by writing {placement}.")
        if wanted in (None, "fallback") and outcome.placement:
            return Observation(self._fallback(outcome, candidate, first))
        return Observation(Answer("gone"))

    def setup(self, target: Target) -> Setup:
        return setup_with(self.toolchain, target, self._settings)

    def _crash(self, kind: FaultKind, outcome: Outcome, candidate: Candidate, first: Answer | None) -> Answer:
        if kind == "hang":
            return self._failure(kind, outcome.message, "", candidate, first)
        if self.toolchain.platform == "runner":  # its message ends in the exit status or the signal
            return self._failure(kind, outcome.message.rpartition("(")[2].rstrip(")"), outcome.log, candidate, first)
        # An adapter has picked the line out of the vendor's chatter. Before a segmentation fault it is only chatter.
        line = "" if outcome.signal == signal.SIGSEGV else outcome.message
        ending = f"signal {outcome.signal}" if outcome.signal else outcome.status
        return self._failure(kind, ending, f"{outcome.log}\n{line}" if self._match else line, candidate, first)

    def _fallback(self, outcome: Outcome, candidate: Candidate, first: Answer | None) -> Answer:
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


def worst_output(
    candidate: Candidate, actual: Mapping[str, Array], precision: Precision | None
) -> OutputVerdict | None:
    """The output that lies furthest beyond the noise, if any does."""
    if candidate.expected is None:
        return None
    verdicts = judge_outputs(candidate.graph, candidate.feeds, actual, precision).values()
    return max((one for one in verdicts if one.is_wrong), key=lambda one: one.score, default=None)


def diagnosis_of(wrong: OutputVerdict) -> Diagnosis:
    if wrong.seen is None or wrong.assessment is None:
        return Diagnosis("shape", "The output has another shape than it should.")
    return diagnose(wrong.seen, wrong.assessment)


def setup_with(toolchain: Toolchain, target: Target, settings: Mapping[str, str]) -> Setup:
    plain = {
        key: value for key, value in settings.items() if key not in _LOCAL_OPTIONS and _PLAIN_VALUE.fullmatch(value)
    }
    return replace(
        setup_of(target, toolchain.platform),
        toolchain=toolchain.name,
        version=toolchain.version,
        precision=target.precision or toolchain.float_precision,
        time_limit=toolchain.time_limit,
        options=plain,
    )
