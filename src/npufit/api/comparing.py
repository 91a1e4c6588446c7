"""`npufit compare`: names the layers that a device gets wrong, from its traces, from its outputs, or by running it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from msgspec import Struct, structs

from npufit.api.report import Report
from npufit.api.request import Data, File, Files, Request, as_data, command, paths, require_at_least, silent
from npufit.comparison import summary
from npufit.comparison.outputs import OutputSource, examine_outputs
from npufit.comparison.pictures import check_folder, write_heat_maps
from npufit.comparison.summary import ComparedData, Output, QuantizationLoss, Unmatched
from npufit.comparison.traces import examine_traces, in_our_terms, open_traces
from npufit.device.examination import Culprit, KnownPrecision, Layer, Mistake, in_graph_order
from npufit.device.locate import Locator
from npufit.device.session import Progress, Session
from npufit.errors import InputError
from npufit.graph import Array, Graph
from npufit.numerics.reference import Feeds
from npufit.numerics.samples import random_inputs
from npufit.numerics.usability import Usability
from npufit.report.compare import compare_document
from npufit.report.terminal import as_json
from npufit.rules.schema import Precision
from npufit.rules.target import Target


@dataclass(kw_only=True)
class CompareOptions(Request):
    traces: File | Mapping[str, Array] | None = None
    layer_info: Files = ()
    outputs: Data = ()
    max_calls: int = 24
    restart: bool = False
    heatmaps: File | None = None
    html: File | None = None
    progress: Progress = silent

    def announce(self, call: str) -> None:
        self.tell(call)
        self.progress(call, 0, 1)


class Compared(Report, Struct, kw_only=True, dict=True):
    """In its JSON, an error that cannot be measured is null."""

    command = "compare"
    document = compare_document

    verdict: Literal["match", "mismatch", "incomplete", "crash"]  # incomplete: an output was not compared
    culprits: list[Culprit] = []
    harness: list[Mistake] = []  # of the code around the device
    source: str  # "traces", "outputs", or the toolchain's name and version
    platform: str | None = None  # emulator, board or runner, when npufit ran the model itself
    target: str | None = None
    sdk: str | None = None
    precision: Precision | None = None
    toolchain_calls: int = 0
    failure: str = ""  # the toolchain's words when the verdict is "crash"
    samples: int = 1  # on which the outputs were compared
    examined_samples: int = 1  # those of them on which the layers were judged
    usability: dict[str, Usability] = {}  # by output, whether or not a layer is at fault
    outputs: list[Output] = []
    quantization_loss: QuantizationLoss | None = None
    layers: list[Layer] = []
    unmatched: list[Unmatched] = []
    notes: list[str] = []

    @property
    def ok(self) -> bool:
        return self.verdict == "match"

    @property
    def judged(self) -> int:
        return sum(layer.is_judged for layer in self.layers)

    def to_json(self) -> str:
        """Without the pictures; `heat_maps` names their files."""
        culprits = [structs.replace(one, pictures=None) for one in self.culprits]
        return as_json(structs.replace(self, culprits=culprits)).decode()


@command(CompareOptions)
def compare(options: CompareOptions) -> Compared:
    """The first layer that the device gets wrong, and what is wrong with it.

    The keywords are the options of `npufit compare`. `traces`, `outputs` and `inputs` may also be arrays by name.
    """
    traces, outputs, heatmaps, progress = options.traces, as_data(options.outputs), options.heatmaps, options.progress
    if (traces is not None) + bool(outputs) + options.is_run != 1:
        raise InputError(
            "compare needs one source of device results. Give one of --traces, --outputs, --run, --runner."
        )
    if options.restart:
        options.refuse_without_toolchain(restart=True)
    require_at_least(1, max_calls=options.max_calls)
    target, graph, layer_info = options.resolve(required=False), options.graph, paths(options.layer_info)
    options.also_read += layer_info + ([] if isinstance(traces, Mapping) else paths(traces or ()))
    options.check_outputs(html=options.html)
    options.claim(heatmaps=heatmaps)
    if heatmaps:
        check_folder(Path(heatmaps))
    samples = options.samples
    if traces is not None:
        tensors = (
            in_our_terms(graph, traces) if isinstance(traces, Mapping) else open_traces(graph, Path(traces), layer_info)
        )
        result = compare_traces(graph, samples, tensors, target, progress)
    elif outputs:
        result = compare_outputs(graph, samples, outputs, target, progress)
    else:
        with options.session(target, limit=options.max_calls, caches=True, restart=options.restart) as session:
            session.tell = options.announce
            result = compare_run(graph, samples or [random_inputs(graph)], session, target, progress)
    if result.verdict in ("match", "incomplete") and not result.judged:
        reason = next((layer.reason for layer in result.layers), "no node computes an output")
        raise InputError(f"No layer can be judged, since {reason}. Try other --inputs, or `npufit split`.")
    result.attach(options).with_page(options.html)
    if heatmaps:
        write_heat_maps(result.culprits, Path(heatmaps))
    return result


def compare_traces(
    graph: Graph, samples: Sequence[Feeds], traces: Mapping[str, Array], target: Target, progress: Progress = silent
) -> Compared:
    return _result(graph, examine_traces(graph, samples, traces, target, progress), target, "traces")


def compare_outputs(
    graph: Graph, samples: Sequence[Feeds], outputs: OutputSource, target: Target, progress: Progress = silent
) -> Compared:
    return _result(graph, examine_outputs(graph, samples, outputs, target, progress), target, "outputs")


def compare_run(
    graph: Graph, samples: Sequence[Feeds], session: Session, target: Target, progress: Progress = silent
) -> Compared:
    toolchain, handover = session.toolchain, session.handover_notes(graph)
    graph = toolchain.given(graph)
    precision = KnownPrecision.of(target, toolchain)
    locator = Locator(session, graph, samples, precision, progress)
    failure = locator.take(session.run(graph, samples, session.task_for(graph), dump_layers=True))
    source = f"{toolchain.name} {toolchain.version}".strip()
    if failure:
        result = Compared(verdict="crash", source=source, target=target.name, sdk=target.sdk, failure=failure)
    else:
        found = locator.locate()
        data = ComparedData(found, locator.judge.usability(), summary.traced_metrics(graph, locator.sample.found))
        result = _result(graph, replace(data, examined_samples=locator.examined), target, source)
    result.platform, result.samples = toolchain.platform, len(samples)
    result.toolchain_calls = session.calls + session.extra_calls
    result.notes += [*handover, toolchain.run_note] if toolchain.run_note else handover
    if session.resumed_calls:
        resumed = f"{session.resumed_calls} of the calls"
        result.notes.append(f"The answers to {resumed} come from an interrupted run. --restart asks again.")
    return result


def _result(graph: Graph, data: ComparedData, target: Target, source: str) -> Compared:
    found = data.found
    precision, family = target.precision or found.precision, target.family
    if found.culprits and target.rules:
        summary.link_defects(graph.as_in_file(), found.culprits, replace(target, precision=precision))
    if data.family and not target.name:
        family = data.family
    usability = {name: summary.beside_disputes(found, one) for name, one in data.usability.items()}
    usable = {one.is_usable for one in usability.values()}
    worst_error = max((one.error for one in usability.values()), default=0.0)
    culprits, loss = in_graph_order(graph, found.culprits), summary.quantization_loss(graph, found, worst_error, family)
    summary.name_file_operators(graph, [*culprits, *found.layers])
    return Compared(
        verdict="mismatch" if found.shows_a_fault or False in usable else "incomplete" if None in usable else "match",
        culprits=summary.marking_repeats(culprits),
        harness=found.mistakes,
        source=source,
        target=target.name,
        sdk=target.sdk,
        precision=precision,
        samples=data.samples,
        examined_samples=data.examined_samples,
        usability=usability,
        outputs=data.outputs,
        quantization_loss=loss,
        layers=found.layers,
        unmatched=data.unmatched,
        notes=[*found.notes, *summary.layer_notes(found, target)],
    )
