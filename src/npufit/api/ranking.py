"""What `fix` or `quantize` would make of a model on one target, as far as placement and time go.

These are their own steps, without those that verify or measure. So the graphs are never written or handed out.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from npufit.api.fixing import search_graph
from npufit.api.request import silent
from npufit.errors import InputError, first_line
from npufit.graph import Graph
from npufit.graph.features.paths import model_reader
from npufit.graph.runtime import RunError
from npufit.numerics.samples import random_inputs
from npufit.prediction.check import check
from npufit.prediction.ranking import Prospect, prospect, ranked
from npufit.prediction.result import CheckResult
from npufit.quantization.scheme import QuantScheme
from npufit.quantizer.concats import wiping_nodes
from npufit.quantizer.methods import Calibration
from npufit.quantizer.preparation import prepare, refuse_unless_float
from npufit.quantizer.requantizing import IntegerEdges, dequantized, is_for_requantizing
from npufit.quantizer.sampling import SampleSplit
from npufit.rules.target import Target
from npufit.search.options import SearchOptions

_INTEGERS = ("int8", "int16")


def rank_targets(graph: Graph, targets: Sequence[Target], checks: Sequence[CheckResult]) -> list[Prospect]:
    """Best first. `checks` are those of the model as it is."""
    graph, prospects = graph.as_onnx(), []
    alike: dict[Hashable, list[int]] = defaultdict(list)
    for index, one in enumerate(targets):
        alike[one.family_name, one.tools, one.firmware, repr(one.scheme), *(rule.id for rule in one.rules)].append(
            index
        )
    for indices in alike.values():
        rehearsal = _Rehearsal(graph, targets[indices[0]])
        prospects += [_best_prospect(rehearsal, targets[index], index, checks[index]) for index in indices]
    return ranked(prospects)


@dataclass
class _Rehearsal:
    """The models for the first of the chips that share a toolchain and its rules."""

    graph: Graph
    target: Target
    cause: str | None = None  # why it cannot be quantised or fixed

    @cached_property
    def fixed(self) -> Graph | None:
        return self._made(_fixed, "fixed")

    @cached_property
    def quantized(self) -> Graph | None:
        return self._made(_quantized, "quantised") if _gains_by_quantizing(self.graph, self.target) else None

    def _made(self, make: Callable[[Graph, Target], Graph], word: str) -> Graph | None:
        try:
            with np.errstate(all="ignore"):  # made-up ranges may overflow, and no value is kept
                return make(self.graph, self.target)
        except (InputError, RunError) as error:
            self.cause = self.cause or f"It cannot be {word}. {first_line(error, 300)}"
            return None


def _best_prospect(rehearsal: _Rehearsal, target: Target, index: int, as_it_is: CheckResult) -> Prospect:
    """The best of the model as it is, only fixed, and quantised. Of equals, a whole one, and then the least work."""
    quantized = [prospect(index, check(made, target), "quantize")] if (made := rehearsal.quantized) else []
    is_settled = any(one.is_usable and (one.estimate.ms or 0) <= (as_it_is.estimate.ms or 0) for one in quantized)
    fixed = None if is_settled else rehearsal.fixed
    found = [prospect(index, as_it_is, None, rehearsal.cause)]
    found += [prospect(index, check(fixed, target), "fix", rehearsal.cause)] if fixed else []
    best = min(found + quantized, key=lambda one: (one.order, one.whole is not True))
    best.sdk = as_it_is.sdk
    return best


def _gains_by_quantizing(graph: Graph, target: Target) -> bool:
    """Not where the user asks for float, or the toolchain quantises a float model itself."""
    if target.precision not in (None, *_INTEGERS) or target.usual_precision in (None, *_INTEGERS):
        return False
    return not model_reader("model.quantized")(graph) or is_for_requantizing(graph, target)


def _fixed(graph: Graph, target: Target, kept: Collection[str] = (), *, is_quantizing: bool = False) -> Graph:
    options = SearchOptions(keep=list(filter(graph.node, kept)), is_measured_later=is_quantizing, only_predicts=True)
    return search_graph(graph, target, options).graph


def _quantized(graph: Graph, target: Target) -> Graph:
    """With the ranges of one random sample, which the rules about scales need."""
    if target.precision == "int16" and (remedy := target.family.quantized_models.instead_of_int16):
        raise InputError(remedy)
    target = replace(target, precision=target.precision or "int8")
    scheme = QuantScheme.of(target.scheme, 16 if target.precision == "int16" else 8)
    edges = IntegerEdges.of(graph) if is_for_requantizing(graph, target) else None
    if edges:
        graph = dequantized(edges.opened(graph), edges.real_samples([random_inputs(graph)]))
    refuse_unless_float(graph)
    graph, samples = prepare(graph, target, ())[0], [random_inputs(graph)]
    graph = _fixed(graph, target, wiping_nodes(graph, scheme, samples), is_quantizing=True)
    calibration = Calibration(graph, scheme, SampleSplit(samples, samples, samples), (), silent)
    graph = calibration.write(calibration.plain_plan())
    graph = _fixed(graph, target, [node.name for node in calibration.in_float], is_quantizing=True)
    return edges.closed(graph) if edges else graph
