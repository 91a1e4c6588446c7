"""What `fix` or `quantize` would make of a model on one target, as far as placement and time go.

These are their own steps, without those that verify or measure. So the graphs are never written or handed out.
"""

from collections.abc import Collection
from dataclasses import replace

from msgspec import UNSET

from npufit.api.request import silent
from npufit.errors import InputError, first_line
from npufit.graph import Graph
from npufit.graph.features.paths import model_reader
from npufit.graph.runtime import RunError
from npufit.numerics.samples import random_inputs
from npufit.prediction.check import check
from npufit.prediction.judge import Judge
from npufit.prediction.per_tensor import with_single_scales
from npufit.prediction.ranking import Prospect, prospect
from npufit.prediction.result import CheckResult
from npufit.quantization.scheme import QuantScheme
from npufit.quantizer.methods import Calibration
from npufit.quantizer.preparation import prepare, refuse_unless_float
from npufit.quantizer.sampling import SampleSplit
from npufit.rules.target import Target
from npufit.search.options import SearchOptions
from npufit.search.search import search

_INTEGERS = ("int8", "int16")


def best_prospect(graph: Graph, target: Target, index: int, as_it_is: CheckResult) -> Prospect:
    """The best of the model as it is, quantised, and only fixed. Of equals, the one that is whole with least work."""
    graph, found, cause = graph.as_onnx(), [], None
    if _gains_by_quantizing(graph, target):
        try:
            found.append(prospect(index, check(_quantized(graph, target), target), "quantize"))
        except (InputError, RunError) as error:
            cause = f"It cannot be quantised. {first_line(error, 300)}"
    elif as_it_is.per_tensor_estimate is not UNSET:
        found.append(prospect(index, check(_fixed(with_single_scales(graph), target), target), "quantize"))
    if not found or any(found[0].tier):
        found.insert(0, prospect(index, check(_fixed(graph, target), target), "fix", cause))
    found.insert(0, prospect(index, as_it_is, None, cause))
    best = min(found, key=lambda one: (one.order, one.whole is not True))
    best.sdk = as_it_is.sdk
    return best


def _gains_by_quantizing(graph: Graph, target: Target) -> bool:
    """Not where the user asks for float, or the toolchain quantises a float model itself."""
    if target.precision not in (None, *_INTEGERS) or model_reader("model.quantized")(graph):
        return False
    return target.usual_precision not in (None, *_INTEGERS)


def _fixed(graph: Graph, target: Target, kept: Collection[str] = (), *, is_quantizing: bool = False) -> Graph:
    options = SearchOptions(keep=list(filter(graph.node, kept)), is_measured_later=is_quantizing, only_predicts=True)
    return search(graph, Judge(target, graph), options, ()).selection.graph


def _quantized(graph: Graph, target: Target) -> Graph:
    """With the ranges of one random sample, which the rules about scales need."""
    refuse_unless_float(graph)
    target = replace(target, precision=target.precision or "int8")
    scheme = QuantScheme.of(target.scheme, 16 if target.precision == "int16" else 8)
    graph = _fixed(prepare(graph, target, ())[0], target, is_quantizing=True)
    samples = [random_inputs(graph)]
    calibration = Calibration(graph, scheme, SampleSplit(samples, samples, samples), (), silent)
    quantized = calibration.write(calibration.plain_plan())
    return _fixed(quantized, target, [node.name for node in calibration.in_float], is_quantizing=True)
