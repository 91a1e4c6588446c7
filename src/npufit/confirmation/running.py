"""check --run and check --runner: one build, run on every sample."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec import UNSET

from npufit.confirmation import findings
from npufit.confirmation.merge import Merger, conclude, predicted_placements
from npufit.confirmation.result import ConfirmedResult, OutputCheck
from npufit.device.examination import KnownPrecision
from npufit.device.fault import Fault
from npufit.device.locate import first_wrong_layer
from npufit.device.session import Session
from npufit.errors import first_line
from npufit.graph import Graph
from npufit.graph.runtime import RunError
from npufit.numerics.noise import OutputJudge, OutputVerdict, worst_of
from npufit.numerics.noise.outputs import sample_limit_notes
from npufit.numerics.reference import Feeds, runtime_name
from npufit.numerics.samples import random_inputs
from npufit.prediction.check import check_nodes
from npufit.prediction.holders import entries_by_node
from npufit.prediction.result import CheckResult, ToolchainFinding
from npufit.rules.schema import Precision
from npufit.rules.target import Target
from npufit.toolchain.build import BuildReport, Located, Placed, ReadOutcome, node_called
from npufit.toolchain.interface import Outcome
from npufit.toolchain.messages import known_messages, prevailing

_FAILURES = {
    "refused": "The toolchain refuses the model.",
    "crash": "The toolchain crashed on the model.",
    "timeout": "The toolchain did not finish: it hangs on the model, or needs a longer --timeout.",
}


@dataclass(frozen=True)
class ToolchainRun:
    """What a toolchain made of a model, and how its outputs were judged."""

    result: ConfirmedResult
    feeds: Feeds  # the sample that went worst; empty when the model was only built
    verdicts: list[OutputVerdict]


def confirm_by_run(
    graph: Graph, target: Target, session: Session, samples: Sequence[Feeds] = (), shown: Precision | None = None
) -> ToolchainRun:
    """Without `samples` the model is only built. A runner always runs it, and then gets seeded random inputs.

    `shown` is the precision that the device's layers have shown, in an earlier run.
    """
    toolchain, handover = session.toolchain, session.handover_notes(graph)
    graph = toolchain.given(graph)
    predicted, view = check_nodes(graph, target), graph.as_in_file()
    if not samples and toolchain.platform == "runner":
        samples = [random_inputs(graph)]
    is_run = bool(samples) and session.runs_models
    outcomes = list(session.run(graph, samples or [None], session.task_for(graph)))
    outcome, sample = outcomes[-1], len(outcomes) - 1
    build, located = _read(view, target, predicted, outcome)
    build.notes += [*handover, toolchain.run_note] if is_run and toolchain.run_note else handover
    build.tool, build.version = toolchain.name, toolchain.version
    build.platform = toolchain.platform if is_run else "compiler"
    build.built, build.files = outcome.status == "ok", []
    checks: list[OutputCheck] = []
    verdicts: list[OutputVerdict] = []
    if outcome.status != "ok":
        _add_failure(build, outcome)
        build.notes += [f"It failed on sample {sample + 1} of {len(samples)}."] if sample else []
    elif is_run:
        try:
            judge = OutputJudge(graph)
            for feeds, one in zip(samples, outcomes):
                judge.add(feeds, one.outputs)
            precision = target.precision or toolchain.float_precision
            verdicts = list(judge.verdicts(precision, shown or target.usual_precision).values())
        except RunError as error:
            remark = f"was not compared, since {runtime_name(graph)} cannot run the model ({first_line(error, 160)})"
            checks = [OutputCheck(name, 0.0, False, None, remark) for name in graph.outputs]
        else:
            checks, worst = list(map(_check_of, verdicts)), worst_of(verdicts)
            sample = worst.sample if worst.answer != "noise" else judge.furthest_samples()[0]
            build.notes += sample_limit_notes(len(samples))
    else:
        build.notes.append("The model was built but not run. `npufit compare --run` checks its results.")
    if outcome.status == "ok" and all(one.placement == "unknown" for one in located.nodes.values()):
        build.notes.append("The toolchain does not say where nodes run, so their placement is only predicted.")
    merger = Merger(view, target, predicted, build, located)
    result = merger.merge(findings.from_verdicts(build, verdicts, runtime_name(graph)), was_tidied=_was_tidied(graph))
    result.reference = runtime_name(graph) if graph.source.imported else UNSET
    result.outputs, result.samples = checks, len(outcomes) if is_run else 0
    conclude(result)
    return ToolchainRun(result, samples[sample] if samples else {}, verdicts)


def blame_wrong_layer(run: ToolchainRun, graph: Graph, target: Target, session: Session) -> None:
    """If the outputs show a fault, spends one more call to put it on the first wrong layer."""
    if any(verdict.answer == "fault" for verdict in run.verdicts):
        precision = KnownPrecision.of(target, session.toolchain)
        if found := first_wrong_layer(session, graph, [run.feeds], precision, "with its tensors exposed"):
            add_faults(run.result, graph, [found[1]])


def add_faults(result: ConfirmedResult, graph: Graph, faults: Sequence[Fault]) -> None:
    """Adds each as a finding on its nodes. One without nodes stands for the model, unless such a finding does."""
    source = findings.toolchain_label(result.toolchain)
    nodes = {node.name: one for node, one in entries_by_node(graph, result.nodes).items()}
    for fault in faults:
        kind = fault.reported_kind
        finding = ToolchainFinding(f"toolchain-{kind}", kind, "measured", fault.message, source)
        site = [nodes[name] for name in fault.site if name in nodes]
        for node in site:
            node.findings += [] if finding in node.findings else [finding]
        if not site and not any(one.fails and one.kind != "fallback" for one in result.findings):
            result.findings.append(finding)
    conclude(result)


def _check_of(verdict: OutputVerdict) -> OutputCheck:
    usability = verdict.usability
    return OutputCheck(verdict.name, verdict.error, verdict.answer == "noise", usability.is_usable, usability.remark)


def _read(graph: Graph, target: Target, predicted: CheckResult, outcome: Outcome) -> tuple[BuildReport, Located]:
    if isinstance(outcome, ReadOutcome) and outcome.reading:
        build = outcome.reading.build
        located = outcome.reading.locate(graph, predicted_placements(graph, predicted))
    else:
        build, located, strangers = BuildReport(tool="", partitions=outcome.partitions), Located(), []
        for name, placement in (outcome.placement or {}).items():
            if node := node_called(graph, name):
                located.nodes[node.name] = Placed(placement, reason=outcome.reasons.get(name, ""))
            else:
                strangers.append(name)
        if strangers:
            build.notes.append(
                f"The placement names {len(strangers)} nodes that the model lacks, such as {strangers[0]!r}."
            )
    # The session has raised for a fault of the setup, so what is left of those is noise, or a lack of memory.
    left = (None,) if outcome.status == "ok" else (None, "memory")
    messages = [one for one in known_messages(outcome.log, target.vendor) if one.setup in left]
    build.messages = prevailing(messages, target.vendor, is_placed=bool(located.nodes))
    return build, located


def _add_failure(build: BuildReport, outcome: Outcome) -> None:
    """A known message says more than the bare failure, and takes its place."""
    if not any(message.is_crash for message in build.messages):
        advice = "`npufit reduce` with the same --run or --runner finds the nodes that cause it."
        meaning, source = _FAILURES[outcome.status], findings.toolchain_label(build)
        build.messages.append(
            findings.FailedCall(
                f"toolchain-{outcome.status}", outcome.message, meaning, "measured", source, "crash", advice
            )
        )


def _was_tidied(graph: Graph) -> bool:
    source = graph.source
    if source.imported:
        return False
    inner = (name for node in graph.nodes if not graph.is_constant(node) for name in node.outputs if name)
    lacks_shapes = source.stored_shapes is not None and not source.stored_shapes.issuperset(inner)
    return lacks_shapes or bool(source.pinned_inputs or source.dynamic_inputs)
