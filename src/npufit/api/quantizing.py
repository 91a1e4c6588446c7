"""`npufit.quantize`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

from npufit.api.fixing import fix_graph
from npufit.api.report import WithModel
from npufit.api.request import File, Names, OfflineOptions, Request, entry_point, listed
from npufit.errors import InputError
from npufit.graph import Graph, ModelSource, save
from npufit.graph.checker import checked
from npufit.numerics.reference import Feeds
from npufit.quantization import workflow
from npufit.quantization.preparation import refuse_unless_float
from npufit.quantization.result import QuantizeResult
from npufit.report.quantize import quantize_document
from npufit.rules.target import Target
from npufit.search.options import SearchOptions


class Quantized(WithModel, QuantizeResult, dict=True):
    command = "quantize"
    document = quantize_document


@entry_point
def quantize(
    model: ModelSource,
    target: str | None = None,
    *,
    output: File | None = None,
    random_inputs: bool = False,
    keep_float: Names = (),
    fix: bool = True,
    **options: Unpack[OfflineOptions],
) -> Quantized:
    """Quantise a float model in the target's scheme. The keywords are the options of `npufit quantize`."""
    request = Request(model, target, **options)
    request.refuse_toolchain("quantize")
    if request.inputs and random_inputs:
        raise InputError("Give either --inputs or --random-inputs, not both.")
    if not request.inputs and not random_inputs:
        raise InputError(
            "Ranges from random data would ruin the model's accuracy. "
            "Give real samples with --inputs DATA, or --random-inputs just to try the placement."
        )
    chosen, graph = request.resolve(), request.graph
    refuse_unless_float(graph)
    request.check_outputs(output=output)
    samples = None if random_inputs else request.samples
    quantized, result = workflow.quantize(graph, chosen, samples, listed(keep_float), fit if fix else None)
    quantized = checked(quantized, graph)
    if output is not None:
        save(quantized, Path(output))
    return Quantized.of(result, request, quantized, written=output)


def fit(graph: Graph, target: Target, samples: Sequence[Feeds], keep: Sequence[str]) -> tuple[Graph, list[str]]:
    fixed, result = fix_graph(graph, target, SearchOptions(keep=keep, is_measured_later=True), samples)
    return fixed, [applied.rewrite for applied in result.rewrites]
