"""Findings that rest on the toolchain's own output."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import islice
from typing import TYPE_CHECKING

from msgspec import UNSET
from msgspec.structs import replace

from npufit.numerics.usability import grade_of
from npufit.prediction.result import Finding, MessageFinding, ToolchainFinding
from npufit.rules import catalog
from npufit.rules.schema import Kind
from npufit.toolchain.build import Accuracy, BuildReport, Doubt, Message, Placed

if TYPE_CHECKING:
    from npufit.numerics.noise.outputs import Answer, OutputVerdict

UNNAMED_FALLBACK = "toolchain-fallback-unnamed"
_WRONG, _ODD = "toolchain-wrong-output", "toolchain-odd-output"
_MOST_NAMES, _MOST_SUBJECTS = 10, 4
_SHOWN_METRICS = ("cos", "l2r", "rmse")
_PLATFORMS = {
    "board": "on a board",
    "emulator": "on an emulator",
    "compiler": "compiler only",
    "runner": "",
    "simulator": "on its simulator, which does not run the compiled model",
}
_MOST_OUTPUTS = 8
_LOCATE = "`npufit compare` with the same --run or --runner compares every layer, and draws the wrong ones."


class FailedCall(Message):
    """Stands for a failure that no known message in the log explains."""


def toolchain_label(build: BuildReport) -> str:
    """The toolchain with its version, and what it ran on."""
    if build.platform == "runner":
        return "the runner, on whatever stands behind it"
    return f"{' '.join(filter(None, (build.tool, build.version)))}, {_PLATFORMS[build.platform]}"


def _measured(build: BuildReport, rule: str, kind: Kind, message: str, advice: str = "") -> Finding:
    return ToolchainFinding(rule, kind, "measured", message, toolchain_label(build), advice=advice)


def _some(names: Sequence[str], most: int = _MOST_NAMES) -> str:
    return ", ".join(names[:most]) + (" ..." if len(names) > most else "")


def fallback(build: BuildReport, placed: Placed) -> Finding:
    rule, message = "toolchain-fallback", "The toolchain runs it on the CPU."
    if placed.basis == "likely":
        rule = "toolchain-fallback-likely"
        message = "The toolchain runs such an operator on the CPU without naming it, and this node fits best."
    seen = {"reason": placed.reason} if placed.reason else {}
    return replace(_measured(build, rule, "fallback", message), seen=seen)


def unnamed_fallback(build: BuildReport, doubts: list[Doubt]) -> list[Finding]:
    parts = []
    for doubt in (doubt for doubt in doubts if doubt.placement == "cpu"):
        among = f" (among {_some(doubt.candidates)})" if doubt.candidates and doubt.op else ""
        parts.append(f"{doubt.count} {doubt.op or 'more'}{among}")
    message = f"The toolchain runs operators on the CPU that its output does not tie to a node: {'; '.join(parts)}."
    advice = "Give --log the whole output folder, whose other files name the nodes."
    return [_measured(build, UNNAMED_FALLBACK, "fallback", message, advice)] if parts else []


def fallback_without_model(build: BuildReport) -> list[Finding]:
    on_cpu = [step for step in build.steps if step.placement == "cpu"]
    ops = Counter(step.op or "other" for step in on_cpu if not (step.conversion or step.inserted))
    ops += Counter(other=max(build.counts.get("cpu", 0) - len(on_cpu), 0))
    message = f"The toolchain runs these on the CPU: {', '.join(f'{number} {op}' for op, number in ops.most_common())}."
    advice = "Give the model as well, to see them by node name and with the rule behind each."
    return [_measured(build, "toolchain-fallback", "fallback", message, advice)] if ops else []


def housekeeping(build: BuildReport) -> list[Finding]:
    """Work on the CPU that belongs to no operator of the model."""
    inserted = Counter(step.op for step in build.steps if step.inserted and step.placement == "cpu")
    listed = ", ".join(f"{number} {op}" for op, number in inserted.most_common())
    message = f"The compiler changes the layout of tensors in steps of its own, on the CPU: {listed}."
    return _conversions(build) + ([_measured(build, "toolchain-inserted-steps", "slow", message)] if inserted else [])


def _conversions(build: BuildReport) -> list[Finding]:
    """Conversions on the CPU where no operator is: they serve a float input or output."""
    on_cpu = [step for step in build.steps if step.placement == "cpu"]
    if not on_cpu or not all(step.conversion for step in on_cpu):
        return []
    message = f"The CPU converts between float and int8 in {_some([step.label for step in on_cpu])}."
    advice = "Keep inputs and outputs in int8, which is the default without --input-data-type and --output-data-type."
    return [_measured(build, "toolchain-conversions", "slow", message, advice)]


def split(build: BuildReport) -> Finding:
    message = f"The toolchain splits the model into {build.partitions} subgraphs, with the CPU between them."
    return _measured(build, "toolchain-split", "fallback", message)


def from_verdicts(build: BuildReport, verdicts: Sequence[OutputVerdict], reference: str) -> list[Finding]:
    """One finding for each way in which outputs have failed."""
    seen: dict[Answer, dict[str, str]] = defaultdict(dict)
    for one in verdicts:
        is_ruined = one.usability.grade == "ruined"
        if is_ruined or one.answer not in ("noise", "uncompared"):
            seen["noise" if one.answer == "uncompared" else one.answer][one.name] = (
                one.usability.remark or f"is {one.error:.2%} off"
            )
    found = []
    for answer, outputs in seen.items():
        precision = next(one.precision for one in verdicts if one.name in outputs)
        beyond = f"Outputs differ from {reference}'s by more than {precision} explains."
        rule, message, advice = {
            "fault": (_WRONG, beyond, _LOCATE),
            "slight": (_ODD, beyond, _LOCATE),
            "guessed": (_WRONG, beyond, f"If the device computes in 8 bits, add --precision int8. {_LOCATE}"),
            "noise": (
                "toolchain-ruined-output",
                f"Outputs are too far from {reference}'s to be used, though {precision} can be this noisy here.",
                "`npufit compare` with the same --run or --runner shows whether a node is at fault, or only noise.",
            ),
        }[answer]
        shown = dict(islice(outputs.items(), _MOST_OUTPUTS))
        found.append(_wrong_output(build, rule, message, shown, advice))
    return found


def _wrong_output(build: BuildReport, rule: str, message: str, seen: dict[str, str], advice: str) -> Finding:
    finding = _measured(build, rule, "wrong-result", message, advice)
    return replace(finding, seen=seen, evidence="inferred" if rule == _ODD else "measured")


def from_message(message: Message, suspects: Sequence[str] = ()) -> Finding:
    assert message.kind
    seen = {"log": message.text}
    if message.subjects and not message.nodes:
        seen["names"] = _some(message.subjects, _MOST_SUBJECTS)
    if suspects:
        seen["suspects"] = _some(suspects)
    finding = (ToolchainFinding if isinstance(message, FailedCall) else MessageFinding)(
        message.id, message.kind, message.evidence, message.meaning, message.source, seen=seen, advice=message.advice
    )
    return replace(finding, setup=message.setup or UNSET)


def from_accuracy(build: BuildReport) -> list[Finding]:
    return [finding for output in build.accuracy if (finding := _judged(build, output))]


def _judged(build: BuildReport, output: Accuracy) -> Finding | None:
    """A vendor's metrics say whether the output is usable, and nothing of the cause."""
    cos, is_constant = output.metrics.get("cos", 1.0), output.constant is not None
    # No result at that angle to the reference can be closer to it than this.
    errors = (output.metrics.get("l2r", 0.0), 1.0 if cos <= 0 else math.sqrt(abs(1 - cos * cos)))
    grade = grade_of(math.inf if math.isnan(sum(errors)) else max(errors))
    if output.metrics.get("rmse") == 0 or (grade == "close" and not is_constant):
        return None
    is_ruined = grade == "ruined" or (is_constant and grade != "close")
    message = f"Output {output.output} is further from the reference than quantisation usually takes it."
    if is_constant:
        message = f"Output {output.output} is {output.constant:g} everywhere, whatever the input."
    seen = {name: f"{output.metrics[name]:.4g}" for name in _SHOWN_METRICS if name in output.metrics}
    files = (one.vendor.saved_run_file for one in catalog.entries() if one.family.title == build.tool)
    advice = f"`npufit compare MODEL --outputs {next(files, '') or 'FILE'}` looks for the node."
    return _wrong_output(build, _WRONG if is_ruined else _ODD, message, seen, advice)
