"""Compares a model with a toolchain that we can run ourselves, in as few calls as will do.

A healthy model and a plain fault take two calls: the model as it is, and the model with every tensor exposed.
"""

import math
from collections.abc import Mapping

from npufit.compare.examination import Examination, Progress, culprit_of, examine, silent
from npufit.compare.exposure import every_tensor, exposing, layer_inputs
from npufit.compare.harness import examine_fairly, layout_mistakes
from npufit.compare.result import CompareResult
from npufit.compare.search import Device, Search
from npufit.compare.summary import output_metrics, summarize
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
        tensors = {**(outcome.layers or {}), **outcome.outputs}
        precision = target.precision or toolchain.float_precision
        plain = examine_fairly(
            graph, feeds, {k: v for k, v in tensors.items() if k in graph.producers}, precision, progress
        )
        is_settled = bool(outcome.layers) or (bool(plain.harness) and plain.is_clean)
        found = plain if is_settled else _look_inside(graph, feeds, device, precision, outcome.outputs, plain)
        _blame_shapes(found, is_dumped=bool(outcome.layers))
        found.notes += device.notes + _placement_notes(outcome)
        result = summarize(graph, found, target, source)
        references = {
            name: one.plain
            for name, one in plain.evidence.items()
            if name in graph.output_set and one.plain is not None
        }
        result.outputs = output_metrics(graph, [references], [{name: outcome.outputs[name] for name in references}])
    else:
        failure = f"{outcome.status}: {outcome.message}"
        result = CompareResult(verdict="crash", source=source, target=target.name, sdk=target.sdk, failure=failure)
    result.platform, result.toolchain_calls = toolchain.platform, device.calls
    return result


def _look_inside(
    graph: Graph,
    feeds: Feeds,
    device: Device,
    precision: Precision | None,
    outputs: Mapping[str, Array],
    plain: Examination,
) -> Examination:
    names = every_tensor(graph)
    if not names:
        return plain
    tensors = device.try_run(exposing(graph, names), feeds, "with every tensor exposed")
    exposed = tensors and examine_fairly(graph, feeds, tensors, precision, device.progress)
    if exposed and sum(layer.status == "misfit" for layer in exposed.layers) <= 0.25 * len(exposed.layers) + 1:
        if exposed.culprits and plain.is_clean and _is_worse(graph, exposed, plain):
            nodes = ", ".join(culprit.node for culprit in exposed.culprits)
            device.notes.append(f"{nodes} went wrong only with all tensors exposed. The model as it is runs right.")
            return plain
        if not _is_worse(graph, plain, exposed):
            return exposed
        device.notes.append("Exposing the tensors changed the result, so the compiler fuses nodes differently then.")
        measured: list[Precision] = [layer.precision for layer in exposed.layers if layer.status == "ok"]
        # Fusing can bring a float32 device down to float16, but hardly further.
        precision = precision or coarsest("float16", *measured)
        return _merge(exposed, _hidden_faults(graph, feeds, device, precision, outputs, names, exposed))
    if not device.is_spent:
        device.notes.append("The toolchain fails when all tensors are exposed, so layers were judged in larger groups.")
    return _hidden_faults(graph, feeds, device, precision, outputs, names, None)


def _hidden_faults(
    graph: Graph,
    feeds: Feeds,
    device: Device,
    precision: Precision | None,
    outputs: Mapping[str, Array],
    all_names: list[str],
    exposed: Examination | None,
) -> Examination:
    search, known = Search(graph, feeds, device, precision), dict(outputs)
    found = examine(graph, feeds, known, precision)
    seen_already = {node for culprit in (exposed.culprits if exposed else ()) for node in culprit.nodes}
    names = layer_inputs(graph)
    is_suspect = not found.is_clean or _output_error(graph, found) > _NEGLIGIBLE["float16"]
    tensors = (
        is_suspect
        and 0 < len(names) < len(all_names)
        and device.try_run(exposing(graph, names), feeds, "with fewer tensors exposed")
    )
    sparse = examine(graph, feeds, tensors, precision) if tensors else None
    is_whole = sparse is not None and not _is_worse(graph, found, sparse) and (bool(sparse.culprits) or found.is_clean)
    if sparse and is_whole:
        found = sparse
    else:
        found = search.bisect(known, found, _BLIND_CALLS if _output_error(graph, found) > _NEGLIGIBLE["int8"] else 0)
    fresh = [culprit for culprit in found.culprits if seen_already.isdisjoint(culprit.nodes)]
    found.culprits = list(
        {group.node: group for group in (search.fused_group(one, is_whole=is_whole) for one in fresh)}.values()
    )
    if device.is_spent and found.culprits:
        device.notes.append(f"The search stopped at its limit of {device.budget} toolchain calls.")
    return found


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
    level = coarsest("float32", *(layer.precision for layer in second.layers if layer.status == "ok"))
    factor = 1.5 if first.culprits and second.is_clean else 3
    errors = _output_errors(graph, first).items()
    return any(error > factor * others.get(name, math.inf) + _NEGLIGIBLE[level] for name, error in errors)


def _blame_shapes(found: Examination, *, is_dumped: bool) -> None:
    """A toolchain answers in the model's own shapes. One other shape is a fault, and many are the runner's habit."""
    odd = [layer for layer in found.layers if layer.status == "misfit" or layer.tensor in found.rearranged]
    if is_dumped or len(found.rearranged) >= min(2, len(found.layers)):
        found.harness += layout_mistakes(found, harmless=is_dumped)
        odd = [layer for layer in odd if layer.status == "misfit"]
    for layer in odd:
        verdict = found.evidence.get(layer.tensor)
        if verdict and not (is_dumped and layer.tensor not in verdict.run.graph.output_set):
            reason = layer.reason or f"it is {found.rearranged[layer.tensor]}"
            found.culprits.append(
                culprit_of(verdict.run, "wrong-shape", f"The output has the wrong shape: {reason}.", math.inf)
            )
            layer.status = "wrong"
            break  # the later ones follow from it


def _placement_notes(outcome: Outcome) -> list[str]:
    on_cpu = [name for name, place in (outcome.placement or {}).items() if place == "cpu"]
    if not on_cpu:
        return []
    return [
        f"The toolchain leaves {len(on_cpu)} of the nodes to the CPU, {on_cpu[0]} first. They say nothing of the NPU."
    ]
