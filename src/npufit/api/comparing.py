"""`npufit.compare`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Unpack

from msgspec.structs import replace

from npufit.api.report import Report, refuse_other_page
from npufit.api.request import (
    Data,
    File,
    Files,
    Options,
    Request,
    as_data,
    entry_point,
    paths,
    require_at_least,
    silent,
)
from npufit.comparison import CompareResult, compare_outputs, compare_run, compare_traces, open_traces
from npufit.comparison.examination import Progress
from npufit.comparison.pictures import check_folder, write_heat_maps
from npufit.comparison.running import DEFAULT_BUDGET
from npufit.device.session import Session
from npufit.errors import InputError
from npufit.graph import Array, ModelSource
from npufit.numerics.samples import random_inputs
from npufit.report.compare import compare_document
from npufit.report.terminal import as_json


class Compared(Report, CompareResult, dict=True):
    command = "compare"
    document = compare_document

    def to_json(self) -> str:
        """Without the pictures; `heat_maps` names their files."""
        return as_json(replace(self, culprits=[replace(one, pictures=None) for one in self.culprits])).decode()


@entry_point
def compare(
    model: ModelSource,
    target: str | None = None,
    *,
    traces: File | Mapping[str, Array] | None = None,
    layer_info: Files = (),
    outputs: Data = (),
    max_calls: int = DEFAULT_BUDGET,
    heatmaps: File | None = None,
    html: File | None = None,
    progress: Progress = silent,
    **options: Unpack[Options],
) -> Compared:
    """The first layer that the device gets wrong, and what is wrong with it.

    The keywords are the options of `npufit compare`. `traces`, `outputs` and `inputs` may also be arrays by name.
    """
    request, outputs = Request(model, target, **options), as_data(outputs)
    if (traces is not None) + bool(outputs) + request.is_run != 1:
        raise InputError(
            "compare needs one source of device results. Give one of --traces, --outputs, --run, --runner."
        )
    require_at_least(1, max_calls=max_calls)
    chosen, graph = request.resolve(required=False), request.graph
    request.check_outputs(html=html)
    request.claim(heatmaps=heatmaps)
    read = paths(layer_info) + ([] if traces is None or isinstance(traces, Mapping) else [Path(traces)])
    refuse_other_page(html, read)
    request.other_paths += read
    if heatmaps:
        check_folder(Path(heatmaps))
    samples = request.samples
    if traces is not None:
        tensors = traces if isinstance(traces, Mapping) else open_traces(graph, Path(traces), paths(layer_info))
        result = compare_traces(graph, samples, tensors, chosen, progress)
    elif outputs:
        result = compare_outputs(graph, samples, outputs, chosen, progress)
    else:
        with request.toolchain(chosen) as toolchain:
            samples = samples or [random_inputs(graph)]
            session = Session(toolchain, tell=lambda line: progress(line, 0, 1))
            result = compare_run(graph, samples, session, chosen, budget=max_calls, progress=progress)
    if result.verdict in ("match", "incomplete") and not result.judged:
        reason = next((layer.reason for layer in result.layers), "no node computes an output")
        raise InputError(f"No layer can be judged, since {reason}. Try other --inputs, or `npufit split`.")
    compared = Compared.of(result, request).with_page(html)
    if heatmaps:
        write_heat_maps(compared.culprits, Path(heatmaps))
    return compared
