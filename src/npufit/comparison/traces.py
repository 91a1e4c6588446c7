"""--traces: compares a model with the layers that a device has dumped."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from npufit.comparison.dumps import read_dumps
from npufit.comparison.summary import ComparedData, Unmatched, traced_metrics, traced_usability
from npufit.device.examination import Examination, KnownPrecision, silent
from npufit.device.io_mistakes import ANOTHER_INPUT, InputCheck, check_input, examine_fairly, layout_mistakes
from npufit.device.session import Progress
from npufit.errors import InputError
from npufit.graph import Array, Graph
from npufit.numerics.alignment import arrangements
from npufit.numerics.data.arrays import LazyArrays
from npufit.numerics.grids import stated_params
from npufit.numerics.measures import is_real
from npufit.numerics.reference import Feeds
from npufit.plugins import answers
from npufit.rules import catalog
from npufit.rules.target import Target


def open_traces(graph: Graph, path: Path, layer_info: Sequence[Path] = ()) -> LazyArrays:
    """The traces in a vendor's own format, or else arrays that are named after tensors."""
    for vendor, traces in answers(lambda one: one.read_traces(graph, path, layer_info)) if path.is_dir() else ():
        traces.vendor = vendor
        return traces
    return read_dumps(graph, path)


def examine_traces(
    graph: Graph, samples: Sequence[Feeds], traces: Mapping[str, Array], target: Target, progress: Progress = silent
) -> ComparedData:
    """`samples` may be empty when the traces hold the inputs."""
    unmatched = [Unmatched(*item) for item in traces.unmatched.items()] if isinstance(traces, LazyArrays) else []
    if not any(name in graph.producers for name in traces):
        example = f" For example, {unmatched[0].name}: {unmatched[0].reason}." if unmatched else ""
        raise InputError(f"No trace belongs to a layer of this model.{example} Check the model and the folder.")
    before = Examination()
    feeds = _own_feeds(graph, samples, traces, before)
    found = examine_fairly(graph, feeds, traces, KnownPrecision(target.precision, target.usual_precision), progress)
    if not found.has_judged and not before.mistakes:
        reason = found.layers[0].reason
        raise InputError(f"No layer can be judged; for the first, {reason}. Give the device's input with --inputs.")
    _weigh_misfits(graph, traces, found)
    _excuse_another_input(graph, traces, found)
    found.mistakes += before.mistakes + layout_mistakes(found, harmless=True)
    found.notes += before.notes
    vendor = traces.vendor if isinstance(traces, LazyArrays) else None
    family = next((one.family for one in catalog.entries() if one.vendor is vendor), None) if vendor else None
    unmatched += [Unmatched(one.tensor, one.reason) for one in found.layers if one.status == "misfit"]
    usability, metrics = traced_usability(graph, feeds, found), traced_metrics(graph, found)
    return ComparedData(found, usability, metrics, unmatched=unmatched, family=family)


def _own_feeds(graph: Graph, samples: Sequence[Feeds], traces: Mapping[str, Array], found: Examination) -> Feeds:
    """The inputs as the device saw them, as far as they are known."""
    traced = {name: np.asarray(traces[name]) for name in graph.inputs if name in traces}
    if not samples:
        return {name: own for name, raw in traced.items() if (own := _as_input(graph, name, raw)) is not None}
    index, checks = _traced_sample(graph, samples, traced)
    if len(samples) > 1:
        found.notes.append(f"Traces hold one frame. Sample {index + 1} of {len(samples)} was taken as its input.")
    found.mistakes += dict.fromkeys(one.mistake for one in checks.values() if one.mistake)
    feeds = samples[index] | {name: one.as_seen for name, one in checks.items()}
    return {name: array for name, array in feeds.items() if array is not None}


def _traced_sample(
    graph: Graph, samples: Sequence[Feeds], traced: Mapping[str, Array]
) -> tuple[int, dict[str, InputCheck]]:
    """Each frame's traces overwrite those before, so the last one is the likeliest, and stands when none fits."""

    def check(index: int) -> tuple[int, dict[str, InputCheck]]:
        return index, {name: check_input(graph, name, samples[index], raw) for name, raw in traced.items()}

    for index, checks in map(check, reversed(range(len(samples)))):
        if all(one.mistake != ANOTHER_INPUT for one in checks.values()):
            return index, checks
    return check(len(samples) - 1)


def _as_input(graph: Graph, name: str, raw: Array) -> Array | None:
    shape, dtype, quant = graph.type(name).shape, graph.type(name).dtype, stated_params(graph, name)
    arranged = next(arrangements(raw, raw.shape if shape is None else shape), None)
    if arranged is None or dtype is None or raw.dtype.kind not in "biuf":
        return None
    if dtype.kind == "f" and not is_real(raw):
        is_stated = quant is not None and quant.dtype.itemsize == raw.itemsize
        return quant.dequantize(arranged[1].view(quant.dtype)) if quant and is_stated else None
    return np.array(arranged[1], dtype, order="C")


def _weigh_misfits(graph: Graph, traces: Mapping[str, Array], found: Examination) -> None:
    """A few inner arrays may be a compiler's own. Most of them, or an output, must not pass as a match."""
    misfits = [layer for layer in found.layers if layer.status == "misfit"]
    if 2 * len(misfits) > len(found.layers):
        raise InputError(
            f"Most traces do not fit the model; for {misfits[0].tensor!r}, {misfits[0].reason}. "
            "Check the model and --shape."
        )
    for layer in misfits:
        states_its_shape = np.ndim(traces[layer.tensor]) == len(graph.type(layer.tensor).dims or ())
        if layer.tensor in graph.output_set and states_its_shape:
            found.blame_shape(layer)


def _excuse_another_input(graph: Graph, traces: Mapping[str, Array], found: Examination) -> None:
    """With no trace of the input, another frame shows as first layers that follow nothing and later ones that pass."""
    untraced = {name for name in graph.inputs if name not in traces}
    first = [layer for layer in found.layers if any(_reads(graph, node, untraced) for node in layer.nodes)]
    tensors = {layer.tensor for layer in first}
    culprits = [culprit for culprit in found.culprits if culprit.tensor in tensors]
    is_unrelated = any(culprit.code == "unrelated" for culprit in culprits)
    if is_unrelated and len(culprits) == len(first) < len(found.layers):
        found.culprits = [culprit for culprit in found.culprits if culprit.tensor not in tensors]
        found.mistakes.append(ANOTHER_INPUT)
        for layer in first:
            layer.status, layer.reason = "unchecked", "the input that it ran on is not known"


def _reads(graph: Graph, name: str, inputs: set[str]) -> bool:
    node = graph.node(name)
    return node is not None and any(tensor.root in inputs for tensor in graph.op(node).inputs)
