"""Compares a model with a toolchain that we can run ourselves, in as few calls as will do.

A healthy model and a plain fault take two calls: the model as it is, and the model with every tensor exposed.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from npufit.compare.examination import Examination, Progress, examine, silent
from npufit.compare.exposure import all_layers, exposing, layer_inputs, results_within
from npufit.compare.harness import examine_fairly, layout_mistakes
from npufit.compare.result import CompareResult, Culprit
from npufit.compare.search import Device, Search
from npufit.compare.summary import summarize, traced_metrics
from npufit.graph import Array, Graph
from npufit.numerics.noise import Precision, coarsest
from npufit.numerics.reference import Feeds
from npufit.targets.target import Target
from npufit.toolchains.seam import Outcome, Toolchain

DEFAULT_BUDGET = 24
_BLIND_CALLS = 4
# An output's error below this says nothing, whatever the other build does.
_NEGLIGIBLE: dict[Precision, float] = {"float32": 1e-4, "float16": 4e-3, "int16": 4e-3, "int8": 0.03}


def compare_run(
    graph: Graph,
    feeds: Feeds,
    toolchain: Toolchain,
    target: Target,
    *,
    budget: int = DEFAULT_BUDGET,
    outcome: Outcome | None = None,
    progress: Progress = silent,
) -> CompareResult:
    """At most `budget` calls. A caller that has just run `graph` on `feeds` saves one by passing that `outcome`."""
    device = Device(toolchain, budget, progress)
    outcome = outcome or device.run(graph, feeds, "the model as it is", dump_layers=True)
    source = f"{toolchain.name} {toolchain.version}".strip()
    if outcome.status == "ok":
        precision = target.precision or toolchain.float_precision
        shown = {**(outcome.layers or {}), **outcome.outputs}
        tensors = {name: array for name, array in shown.items() if name in graph.producers}
        plain = examine_fairly(graph, feeds, tensors, precision, progress)
        is_settled = bool(outcome.layers) or (bool(plain.harness) and plain.is_clean)
        found = plain if is_settled else _Inspection(graph, feeds, device, precision, tensors).look_inside(plain)
        _blame_shapes(graph, found, is_dumped=bool(outcome.layers))
        found.notes += device.notes + _placement_notes(outcome)
        result = summarize(graph, found, target, source)
        result.outputs = traced_metrics(graph, plain)
    else:
        failure = f"{outcome.status}: {outcome.message}"
        result = CompareResult(verdict="crash", source=source, target=target.name, sdk=target.sdk, failure=failure)
    result.platform, result.toolchain_calls = toolchain.platform, device.calls
    return result


@dataclass
class _Inspection:
    """Builds of the model with inner tensors exposed."""

    graph: Graph
    feeds: Feeds
    device: Device
    precision: Precision | None
    outputs: Mapping[str, Array]  # of the model as it is

    def look_inside(self, plain: Examination) -> Examination:
        graph, notes = self.graph, self.device.notes
        names = all_layers(graph)
        if not names:
            return self._closer(plain, names)
        exposed = self._exposed(names, "with its tensors exposed")
        if exposed is None:
            if not self.device.is_spent:
                notes.append(
                    "The toolchain fails when all tensors are exposed, so layers were judged in larger groups."
                )
            return self._hidden_faults(len(names), [])
        if exposed.culprits and plain.is_clean and _is_worse(graph, exposed, plain):
            nodes = ", ".join(culprit.node for culprit in exposed.culprits)
            notes.append(f"{nodes} went wrong only with all tensors exposed. The model as it is runs right.")
            return plain
        if not _is_worse(graph, plain, exposed):
            return self._closer(exposed, names)
        notes.append("Exposing the tensors changed the result, so the compiler fuses nodes differently then.")
        # Fusing can bring a float32 device down to float16, but hardly further.
        self.precision = self.precision or coarsest("float16", _precision_of(exposed))
        return _merge(exposed, self._hidden_faults(len(names), exposed.culprits))

    def _exposed(self, names: list[str], task: str) -> Examination | None:
        """None when that breaks the build, or brings the tensors back in a muddle."""
        tensors = self.device.try_run(exposing(self.graph, names), self.feeds, task)
        if not tensors:
            return None
        found = examine_fairly(self.graph, self.feeds, tensors, self.precision, self.device.progress)
        misfits = sum(layer.status == "misfit" for layer in found.layers)
        return found if misfits <= 0.25 * len(found.layers) + 1 else None

    def _closer(self, found: Examination, names: list[str]) -> Examination:
        """Within the culprits, also expose the tensors that were left out for their size."""
        suspects = {node for culprit in found.culprits for node in culprit.nodes}
        more = list(dict.fromkeys([*names, *results_within(self.graph, suspects)]))
        closer = self._exposed(more, "with the culprits' large tensors too") if len(more) > len(names) else None
        return closer if closer and len(closer.culprits) >= len(found.culprits) else found

    def _hidden_faults(self, exposed_count: int, known_culprits: list[Culprit]) -> Examination:
        graph, device = self.graph, self.device
        search = Search(graph, self.feeds, device, self.precision)
        found = examine(graph, self.feeds, self.outputs, self.precision)
        sparse = self._sparse(found, exposed_count)
        if sparse is None:
            blind_calls = _BLIND_CALLS if _output_error(graph, found) > _NEGLIGIBLE["int8"] else 0
            found = search.bisect(dict(self.outputs), found, blind_calls)
        else:
            found = sparse
        known = {node for culprit in known_culprits for node in culprit.nodes}
        fresh = [culprit for culprit in found.culprits if known.isdisjoint(culprit.nodes)]
        groups = [search.fused_group(culprit, is_whole=sparse is not None) for culprit in fresh]
        found.culprits = list({group.node: group for group in groups}.values())
        if device.is_spent and found.culprits:
            device.notes.append(f"The search stopped at its limit of {device.budget} toolchain calls.")
        return found

    def _sparse(self, plain: Examination, exposed_count: int) -> Examination | None:
        """With only the heavy operators' inputs exposed; None unless what is wrong with `plain` stays wrong then."""
        graph, names = self.graph, layer_inputs(self.graph)
        is_suspect = not plain.is_clean or _output_error(graph, plain) > _NEGLIGIBLE["float16"]
        if not is_suspect or not 0 < len(names) < exposed_count:
            return None
        tensors = self.device.try_run(exposing(graph, names), self.feeds, "with fewer tensors exposed")
        if not tensors:
            return None
        sparse = examine(graph, self.feeds, tensors, self.precision)
        return sparse if not _is_worse(graph, plain, sparse) and (sparse.culprits or plain.is_clean) else None


def _precision_of(found: Examination) -> Precision:
    return coarsest("float32", *(layer.precision for layer in found.layers if layer.status == "ok"))


def _merge(exposed: Examination, hidden: Examination) -> Examination:
    exposed.culprits += hidden.culprits
    for culprit in hidden.culprits:
        for layer in exposed.layers:
            if layer.tensor == culprit.tensor:
                layer.status, layer.local_error = "wrong", culprit.error
                layer.node, layer.op, layer.nodes = culprit.node, culprit.op, culprit.nodes
    return exposed


def _output_error(graph: Graph, found: Examination) -> float:
    return max(_output_errors(graph, found).values(), default=0.0)


def _output_errors(graph: Graph, found: Examination) -> dict[str, float]:
    ends = [layer for layer in found.layers if layer.tensor in graph.output_set]
    errors = {layer.tensor: math.inf if layer.status == "misfit" else layer.accumulated_error for layer in ends}
    return {name: error for name, error in errors.items() if not math.isnan(error)}


def _is_worse(graph: Graph, first: Examination, second: Examination) -> bool:
    """Whether one build's outputs are further from the reference than the other's noise makes likely."""
    others = _output_errors(graph, second)
    level = _precision_of(second)
    factor = 1.5 if first.culprits and second.is_clean else 3
    errors = _output_errors(graph, first).items()
    return any(error > factor * others.get(name, math.inf) + _NEGLIGIBLE[level] for name, error in errors)


def _blame_shapes(graph: Graph, found: Examination, *, is_dumped: bool) -> None:
    """A toolchain answers in the model's own shapes. One other shape is a fault, and many are the runner's habit."""
    odd = [layer for layer in found.layers if layer.status == "misfit" or layer.tensor in found.rearranged]
    if is_dumped or len(found.rearranged) >= min(2, len(found.layers)):
        found.harness += layout_mistakes(found, harmless=is_dumped)
        odd = [layer for layer in odd if layer.status == "misfit"]
    known = (layer for layer in odd if layer.tensor in found.evidence)
    # The later ones follow from the first.
    if first := next((layer for layer in known if not is_dumped or layer.tensor in graph.output_set), None):
        found.blame_shape(first)


def _placement_notes(outcome: Outcome) -> list[str]:
    on_cpu = [name for name, place in (outcome.placement or {}).items() if place == "cpu"]
    if not on_cpu:
        return []
    return [
        f"The toolchain leaves {len(on_cpu)} of the nodes to the CPU, {on_cpu[0]} first. They say nothing of the NPU."
    ]
