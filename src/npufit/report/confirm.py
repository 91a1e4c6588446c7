"""The documents of `check --run` and `check --log`. Each line says whether it is predicted or confirmed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from npufit.confirmation.findings import UNNAMED_FALLBACK, toolchain_label
from npufit.confirmation.result import ConfirmedNode, ConfirmedResult, OutputCheck
from npufit.prediction.result import all_findings
from npufit.report.check import placement_cell
from npufit.report.document import (
    BRIEF,
    DETAIL,
    Content,
    Document,
    Field,
    GraphMap,
    Section,
    Table,
    Text,
    Tone,
    at_most,
    notes,
)
from npufit.report.estimate import estimate_section
from npufit.report.findings import (
    PLACES,
    Group,
    finding_section,
    finding_sections,
    right_answer,
    target_label,
    whole_answer,
)
from npufit.report.words import count, percent, some, tally
from npufit.rules.schema import SetupCause
from npufit.text import size
from npufit.toolchain.build import BuildReport, BuildStep, NpuLayer

if TYPE_CHECKING:
    from npufit.api.checking import Logged

_MAX_ROWS = 25
_SLOWEST_LAYERS = 5
_SETUP: dict[SetupCause, str] = {
    "install": "a part of the tools is missing",
    "versions": "its parts are of versions that do not match",
    "device": "the device cannot be reached",
    "path": "a file or folder cannot be used",
    "usage": "the tool was called wrongly",
    "memory": "there is too little memory for this model",
}


def confirmed_document(result: ConfirmedResult) -> Document:
    build = result.toolchain
    nodes = [node for node in result.nodes if isinstance(node, ConfirmedNode)]
    operators = [node for node in nodes if not node.wrapper and {node.predicted, node.placement} != {"folded"}]
    off_npu = [node for node in operators if {node.predicted, node.placement} & {"cpu", "gpu", "hybrid"}]
    off_npu.sort(key=lambda node: (-(node.milliseconds or 0), node.placement != "cpu"))
    sections = [
        _disagreements(result),
        Section([_node_table(build, off_npu, _MAX_ROWS)], shown_in=BRIEF),
        Section([_node_table(build, nodes)], shown_in=DETAIL),
        *finding_sections(result),
        estimate_section(result),
        Section(list(_measurements(build))),
        Section(
            at_most(_MAX_ROWS, [Field("Output", *_output(output, _reference(result))) for output in result.outputs])
        ),
        notes([*_harmless(build), *result.notes]),
    ]
    answer = Section(list(_confirmed_answer(result, operators)))
    return Document(answer, sections, [GraphMap("Placement", result)])


def log_document(result: Logged) -> Document:
    build = result.toolchain
    off_npu = [step for step in build.steps if step.placement != "npu"]
    sections = [
        Section([_step_table(build, off_npu, _MAX_ROWS)], shown_in=BRIEF),
        Section([_step_table(build, build.steps)], shown_in=DETAIL),
        *(finding_section(Group([finding])) for finding in result.findings),
        Section(list(_measurements(build))),
        notes([*_harmless(build), *result.notes]),
    ]
    return Document(Section(list(_log_answer(result))), sections)


def _confirmed_answer(result: ConfirmedResult, operators: list[ConfirmedNode]) -> Iterator[Content]:
    has_failure = False in (result.whole, result.right) or result.right_because == "not-compared"
    yield from _source(result.toolchain, has_failure=has_failure, has_spoken=result.claim == "confirmed")
    if result.target:
        yield Text(f"Predicted for {target_label(result)}", "faint")
    yield Text(*_whole(result, operators))
    yield Text(*_right(result))
    compared = [node for node in operators if node.basis == "stated" and node.predicted != "unknown"]
    if compared and not result.disagreements:
        yield Text(f"No disagreement with the prediction, on {count(len(compared), 'operator')} placed for certain.")


def _log_answer(result: Logged) -> Iterator[Content]:
    build = result.toolchain
    yield from _source(build, has_failure=result.whole is False or any(one.fails for one in result.findings))
    if result.whole is None:
        yield Text("The log does not show whether the model runs whole.", "warn")
    else:
        parts = "" if result.partitions is None else f" {count(result.partitions, 'NPU partition')}."
        answer = "Whole: nothing falls back to the CPU." if result.whole else "Not whole."
        yield Text(answer + parts, "good" if result.whole else "bad")
    if any(finding.fails and finding.kind != "fallback" and not finding.setup for finding in result.findings):
        yield Text("Not right: the log shows a failure or a wrong result.", "bad")
    elif build.built:
        yield Text("The build reached its end.")
    if build.counts:
        yield Field(
            "Totals", ", ".join(f"{number:,} {PLACES.get(what, what)}" for what, number in build.counts.items())
        )
    if result.whole is None and result.partitions is not None:
        yield Field("NPU partitions", str(result.partitions))
    if layers := [step for step in build.steps if isinstance(step, NpuLayer)]:
        named = ", ".join(tally(step.op for step in layers if step.op))
        yield Field("Layers on the NPU", f"{len(layers):,}" + (f" ({named})" if named else ""))


def _source(build: BuildReport, *, has_failure: bool, has_spoken: bool = True) -> Iterator[Content]:
    """A reader takes "Confirmed" for a pass, so it never heads a failure."""
    for cause, evidence in {one.setup: one.evidence for one in build.messages if one.setup}.items():
        yield Text(f"The setup is {'probably ' * (evidence == 'inferred')}at fault: {_SETUP[cause]}.", "bad")
    has_failure |= build.shows_crash
    heading = "Nothing is confirmed by" if not has_spoken else "Checked with" if has_failure else "Confirmed by"
    yield Text(f"{'Read from a partial log of' if build.gap else heading} {toolchain_label(build)}", "strong")
    if build.files:
        of_model = f"; a build of {build.model}" if build.model else ""
        yield Field("Read", some(build.files, 3) + of_model, "faint")


def _whole(result: ConfirmedResult, operators: list[ConfirmedNode]) -> tuple[str, Tone]:
    text, tone = whole_answer(result)
    placed = sum(node.confirmed is not None for node in operators)
    if any(finding.rule == UNNAMED_FALLBACK for finding in result.findings):
        named = sum(node.confirmed == "cpu" for node in operators)
        parts = "" if result.toolchain.partitions is None else f"{count(result.partitions, 'NPU partition')}, "
        return f"Not whole: {parts}{count(named, 'named operator')} and some unnamed on the CPU.", "bad"
    if result.whole is None and result.toolchain.blames_setup:
        return "Cannot tell if it runs whole: the toolchain did not get that far.", "warn"
    if result.whole_because == "fallback" and all(node.placement != "cpu" for node in operators):
        return "Not whole: the toolchain leaves work to the CPU.", "bad"
    if placed == len(operators) or result.whole is None:
        return text, tone
    if not placed:
        return f"{text} That is only predicted.", "warn" if tone == "good" else tone
    return f"{text} The toolchain places {placed:,} of the {len(operators):,} operators; the rest are predicted.", tone


def _right(result: ConfirmedResult) -> tuple[str, Tone]:
    """As for a prediction, but it says what the toolchain itself has shown, and on how many samples."""
    shown = (one for one in all_findings(result) if one.origin in ("message", "toolchain") and not one.setup)
    kinds = {one.kind for one in shown if one.fails}
    samples = count(result.samples, "sample")
    if "crash" in kinds:
        return "Not right: the toolchain fails, or warns that the board will.", "bad"
    if "wrong-result" in kinds:
        seen = f", in a run of {samples}" if result.samples else ""
        return f"Not right: the toolchain's output shows a wrong result{seen}.", "bad"
    if result.outputs and result.right_because == "outputs-agree":
        return f"Right on {samples}: the outputs match {_reference(result)} within noise.", "good"
    if result.outputs and result.right_because == "outputs-noisy":
        worst = max(result.outputs, key=lambda one: (not one.within_noise, bool(one.remark), one.error))
        return f"Usable on {samples}, but {worst.name} {worst.remark or 'is beyond the usual noise'}.", "warn"
    return right_answer(result)


def _reference(result: ConfirmedResult) -> str:
    return result.reference or "ONNX Runtime"


def _output(output: OutputCheck, reference: str) -> tuple[str, Tone]:
    if output.usable is None:
        return f"{output.name} {output.remark}", "warn"
    noise = "within noise" if output.within_noise else "beyond noise"
    use = "" if output.usable else f", {'but' if output.within_noise else 'and'} not usable"
    remark = f". It {output.remark}" if output.remark else ""
    tone: Tone = "bad" if not output.usable else "plain" if output.within_noise and not remark else "warn"
    return f"{output.name} is {output.error:.2%} from {reference}, {noise}{use}{remark}", tone


def _disagreements(result: ConfirmedResult) -> Section:
    lines = []
    for one in result.disagreements:
        rules = f" ({', '.join(one.rules)})" if one.rules else ""
        where = f"{count(len(one.nodes), 'node')} ({some(one.nodes, 3)})" if one.nodes[1:] else one.node or "model"
        lines.append(Text(f"{where}: {one.message}{rules}"))
    title = f"{count(len(lines), 'disagreement')} with the prediction; the toolchain's word counts"
    more = Text(f"and {len(lines) - _MAX_ROWS} more; --verbose shows all", "faint")
    return Section(at_most(_MAX_ROWS, lines, more), title if lines else "", "warn")


def _node_table(build: BuildReport, nodes: list[ConfirmedNode], most: int | None = None) -> Table:
    """The steps off the NPU that belong to no node come last."""
    rows = [_node_row(build, node) for node in nodes]
    for step in build.steps:
        if step.placement in ("cpu", "hybrid") and not (step.nodes or step.inserted):
            rows.append(("", placement_cell(step.placement), step.op, _cost(build, step), f"?  [{step.label}]"))
    return _table(("predicted", "confirmed", "op", "time", "node"), rows, most)


def _step_table(build: BuildReport, steps: list[BuildStep], most: int | None = None) -> Table:
    rows = [(one.label, placement_cell(one.placement), one.op, _cost(build, one), _about(one)) for one in steps]
    return _table(("step", "confirmed", "op", "time", "about"), rows, most)


def _node_row(build: BuildReport, node: ConfirmedNode) -> tuple[str, ...]:
    confirmed = (node.confirmed or "-") + (" (likely)" if node.basis == "likely" else "")
    details = "; ".join(filter(None, (_span(node.steps), node.reason)))
    name = " ".join(reversed(node.names)) + (f"  [{details}]" if details else "")
    return placement_cell(node.predicted), placement_cell(confirmed), node.op, _cost(build, node), name


def _span(labels: list[str]) -> str:
    return f"{labels[0]} .. {labels[-1].rpartition(' ')[2]}" if len(labels) > 1 else "".join(labels)


def _table(header: tuple[str, ...], rows: Sequence[tuple[str, ...]], most: int | None) -> Table:
    """Leaves out the empty columns, and sums up the rows beyond `most` by their operator."""
    used = [column for column in range(len(header)) if any(row[column] for row in rows[:most])]
    more = f"and {some(tally(row[header.index('op')] for row in rows[most:]), 8)}; --verbose shows all"
    return Table([header[column] for column in used], [[row[column] for column in used] for row in rows], most, more)


def _about(step: BuildStep) -> str:
    name = "" if step.name == step.label else step.name
    return "; ".join(filter(None, (some(step.tensors, 2) or name, "in float" if step.in_float else "", step.reason)))


def _cost(build: BuildReport, timed: BuildStep | ConfirmedNode) -> str:
    if timed.milliseconds is None:
        return f"{timed.cycles:,} cycles{' (estimated)' * bool(build.estimate)}" if timed.cycles else ""
    return _time(build, timed.milliseconds)


def _time(build: BuildReport, milliseconds: float) -> str:
    share = f" {percent(milliseconds / build.milliseconds)}" if build.milliseconds else ""
    return f"{milliseconds:.3f} ms{share}"


def _measurements(build: BuildReport) -> Iterator[Content]:
    timed = [step for step in build.steps if step.milliseconds or step.cycles]
    if timed and build.milliseconds:
        spent: dict[str, float] = defaultdict(float)
        for step in timed:
            spent[step.placement] += step.milliseconds or 0
        shares = (f"{PLACES.get(place, place)} {_time(build, time)}" for place, time in spent.items())
        yield Field("Timed", f"{build.milliseconds:g} ms an inference: {', '.join(shares)}")
    if own := build.estimate:
        sizes = {"activations": own.activation_bytes, "weights": own.weight_bytes}
        parts = [f"{own.cycles:,} cycles in the layers that it counts"] if own.cycles else []
        parts += [f"{size(number)} of {what}" for what, number in sizes.items() if number]
        yield Field("The compiler's estimate", ", ".join(parts) or "none")
    layers = [step for step in timed if isinstance(step, NpuLayer)]
    layers.sort(key=lambda step: -(step.cycles or step.milliseconds or 0))
    if layers:
        yield Text("Slowest layers on the NPU:")
        rows = [(one.label, _cost(build, one), some(one.nodes) or _about(one)) for one in layers]
        yield Table(("step", "time", "node"), rows, _SLOWEST_LAYERS)
    for output in build.accuracy:
        metrics = ", ".join(f"{name} {value:.6g}" for name, value in output.metrics.items())
        yield Field("Accuracy", f"{output.output}: {metrics}")


def _harmless(build: BuildReport) -> list[str]:
    return [f'"{message.text}" {message.meaning}' for message in build.messages if message.kind is None]
