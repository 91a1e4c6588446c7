"""Compares a model with what a device has already written: layer traces, or final outputs."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from npufit.compare.dumps import Dumps
from npufit.compare.examination import Examination, Progress, silent
from npufit.compare.harness import ANOTHER_INPUT, check_input, examine_fairly, layout_mistakes
from npufit.compare.outputs import OutputSource, by_sample, read_outputs
from npufit.compare.result import CompareResult, Unmatched
from npufit.compare.summary import output_metrics, summarize
from npufit.errors import InputError, first_line
from npufit.graph import Array, Graph
from npufit.graph.runtime import RunError
from npufit.numerics.alignment import Scales, align, arrangements
from npufit.numerics.data.inputs import read_inputs
from npufit.numerics.grids import in_real_numbers, stated_grid
from npufit.numerics.measures import is_real, relative_error
from npufit.numerics.reference import Feeds, Reference
from npufit.targets import catalog
from npufit.targets.target import Target
from npufit.toolchains.stedgeai.validation import Validation
from npufit.toolchains.tidl.traces import Traces, find_traces, read_traces

MOST_JUDGED_SAMPLES = 10


def open_traces(graph: Graph, path: Path, layer_info: Sequence[Path] = ()) -> Traces | Dumps:
    if missing := [one for one in (path, *layer_info) if not one.exists()]:
        raise InputError(f"Cannot read {missing[0]}: there is no such file or folder. Check the path.")
    return read_traces(graph, path, layer_info) if path.is_dir() and find_traces(path) else Dumps(graph, path)


def compare_traces(
    graph: Graph, samples: Sequence[Feeds], traces: Mapping[str, Array], target: Target, progress: Progress = silent
) -> CompareResult:
    """`samples` may be empty when the traces hold the inputs."""
    unmatched = [Unmatched(*item) for item in traces.unmatched.items()] if isinstance(traces, Traces | Dumps) else []
    if not any(name in graph.producers for name in traces):
        example = f" For example, {unmatched[0].name}: {unmatched[0].reason}." if unmatched else ""
        raise InputError(f"No trace belongs to a layer of this model.{example} Check the model and the folder.")
    before = Examination()
    feeds = _own_feeds(graph, samples, traces, before)
    found = examine_fairly(graph, feeds, traces, target.precision, progress)
    if not any(layer.status in ("ok", "wrong", "disputed") for layer in found.layers) and not before.harness:
        reason = found.layers[0].reason
        raise InputError(f"No layer can be judged; for the first, {reason}. Give the device's input with --inputs.")
    _excuse_another_input(graph, traces, found)
    found.harness += before.harness + layout_mistakes(found, harmless=True)
    found.notes += before.notes
    if unseen := [name for name in graph.outputs if name not in traces and name in graph.producers]:
        found.notes.append(f"Output {unseen[0]!r} has no trace, so the nodes after the last trace were not judged.")
    family = catalog.families().get("tidl") if isinstance(traces, Traces) else None
    result = summarize(graph, found, target, "traces", family)
    result.unmatched = unmatched + [Unmatched(one.tensor, one.reason) for one in found.layers if one.status == "misfit"]
    ends = {name: verdict.seen for name, verdict in found.evidence.items() if name in graph.output_set and verdict.seen}
    plain = {
        name: verdict.plain for name, verdict in found.evidence.items() if name in ends and verdict.plain is not None
    }
    result.outputs = output_metrics(graph, [plain], [{name: ends[name].actual for name in plain}])
    return result


def compare_outputs(
    graph: Graph, samples: Sequence[Feeds], source: OutputSource, target: Target, progress: Progress = silent
) -> CompareResult:
    """`samples` may be empty when ST's validation files hold the inputs."""
    stored = read_outputs(graph, source)
    if not samples and stored.validation:
        samples = _validation_inputs(graph, stored.validation)
    if not samples:
        raise InputError("--outputs needs the inputs that the device ran on. Give them with --inputs.")
    references = _reference_outputs(graph, samples)
    actuals = by_sample(graph, stored.entries, references[0], len(samples))
    judged = min(len(samples), MOST_JUDGED_SAMPLES)
    for index in range(judged):
        progress("Judging samples", index, judged)
        found = examine_fairly(graph, samples[index], actuals[index], target.precision)
        if misfit := next((layer for layer in found.layers if layer.status == "misfit"), None):
            raise InputError(f"The array for output {misfit.tensor!r} does not fit: {misfit.reason}. Check the file.")
        if found.culprits or found.harness:
            break
    _name_deaf_outputs(found, references, actuals)
    if found.culprits and index:
        found.notes.append(f"The samples before sample {index + 1} match.")
    elif len(samples) > judged:
        found.notes.append(f"The first {judged} samples were judged. The metrics cover all {len(samples)}.")
    if missing := [name for name in graph.outputs if name not in actuals[0]]:
        found.notes.append(f"Not judged, for lack of data: output {', '.join(map(repr, missing))}.")
    if any(not culprit.located for culprit in found.culprits):
        found.notes.append("Final outputs cannot show which layer is wrong. Layer traces or --run can.")
    found.harness += layout_mistakes(found, harmless=True)
    result = summarize(graph, found, target, "outputs")
    if stored.validation and len(stored.validation.m_outputs) == len(graph.outputs):
        references = _host_outputs(graph, stored.validation, references, result)
    result.outputs = output_metrics(graph, references, actuals)
    return result


def _own_feeds(graph: Graph, samples: Sequence[Feeds], traces: Mapping[str, Array], found: Examination) -> Feeds:
    """The inputs as the device saw them, as far as they are known."""
    traced = {name: np.asarray(traces[name]) for name in graph.inputs if name in traces}
    if not samples:
        return {name: own for name, raw in traced.items() if (own := _as_input(graph, name, raw)) is not None}
    # Each frame's traces overwrite those before, so the last one is the likeliest.
    for index in reversed(range(len(samples) if traced else 0)):
        checks = {name: check_input(graph, name, samples[index], raw) for name, raw in traced.items()}
        if index == 0 or all(mistake != ANOTHER_INPUT for _, mistake in checks.values()):
            break
    else:
        index, checks = len(samples) - 1, {}
    if len(samples) > 1:
        found.notes.append(f"Traces hold one frame. Sample {index + 1} of {len(samples)} was taken as its input.")
    found.harness += dict.fromkeys(mistake for _, mistake in checks.values() if mistake)
    feeds = samples[index] | {name: own for name, (own, _) in checks.items()}
    return {name: array for name, array in feeds.items() if array is not None}


def _as_input(graph: Graph, name: str, raw: Array) -> Array | None:
    shape, dtype, grid = graph.type(name).shape, graph.type(name).dtype, stated_grid(graph, name)
    arranged = next(arrangements(raw, raw.shape if shape is None else shape), None)
    if arranged is None or dtype is None:
        return None
    if dtype.kind == "f" and not is_real(raw):
        is_stated = grid is not None and grid.dtype.itemsize == raw.itemsize
        return grid.dequantize(arranged[1].view(grid.dtype)) if grid and is_stated else None
    return np.array(arranged[1], dtype, order="C")


def _excuse_another_input(graph: Graph, traces: Mapping[str, Array], found: Examination) -> None:
    """With no trace of the input, another frame shows as first layers that follow nothing and later ones that pass."""
    untraced = {name for name in graph.inputs if name not in traces}
    first = [layer for layer in found.layers if any(_reads(graph, node, untraced) for node in layer.nodes)]
    tensors = {layer.tensor for layer in first}
    culprits = [culprit for culprit in found.culprits if culprit.tensor in tensors]
    is_unrelated = any(culprit.code == "unrelated" for culprit in culprits)
    if is_unrelated and len(culprits) == len(first) < len(found.layers):
        found.culprits = [culprit for culprit in found.culprits if culprit.tensor not in tensors]
        found.harness.append(ANOTHER_INPUT)
        for layer in first:
            layer.status, layer.reason = "unchecked", "the input that it ran on is not known"


def _reads(graph: Graph, name: str, inputs: set[str]) -> bool:
    node = graph.node(name)
    return node is not None and any(tensor.root in inputs for tensor in graph.op(node).inputs)


def _reference_outputs(graph: Graph, samples: Sequence[Feeds]) -> list[Feeds]:
    try:
        reference = Reference(graph)
        return [reference(feeds) for feeds in samples]
    except RunError as error:
        raise InputError(f"ONNX Runtime cannot run the model ({first_line(error)}). Check --inputs.") from error


def _validation_inputs(graph: Graph, run: Validation) -> list[Feeds]:
    arrays = run.m_inputs or run.c_inputs
    if arrays and len(arrays) != len(graph.inputs):
        raise InputError(
            f"ST's files hold {len(arrays)} inputs, and the model has {len(graph.inputs)}. Check the model."
        )
    fitted = {}
    for name, array in zip(graph.inputs, arrays):
        # ST saves the data channels-last when the model was compiled that way.
        shape = (len(array), *(graph.type(name).shape or array.shape)[1:])
        layout, moved = next(arrangements(array, shape), ("", array))
        fitted[name] = moved if layout == "permuted" else array
    return read_inputs(graph, fitted) if fitted else []


def _host_outputs(graph: Graph, run: Validation, ours: list[Feeds], result: CompareResult) -> list[Feeds]:
    """ST's metrics set the device against ST's own run of the model."""
    theirs = [dict(sample) for sample in ours]
    for name, arrays in zip(graph.outputs, run.m_outputs):
        grid = stated_grid(graph, name)
        for sample, array in zip(theirs, arrays):
            expected = in_real_numbers(sample[name], grid)
            aligned = align(array, expected, grid, Scales())
            sample[name] = sample[name] if aligned is None else aligned.values
        if relative_error(in_real_numbers(ours[0][name], grid), in_real_numbers(theirs[0][name], grid)) > 0.25:
            result.notes.append(f"ST's own run on the host also differs from this model at {name!r}. Is it the same?")
    return theirs


def _name_deaf_outputs(found: Examination, references: list[Feeds], actuals: list[dict[str, Array]]) -> None:
    for culprit in found.culprits:
        name = culprit.tensor
        is_same = all(np.array_equal(sample[name], actuals[0][name]) for sample in actuals)
        should_differ = any(relative_error(sample[name], references[0][name]) > 0.1 for sample in references)
        if is_same and should_differ and culprit.code not in ("all-zeros", "constant", "nan"):
            culprit.code = "input-independent"
            culprit.diagnosis = f"The output is independent of the input: all {len(actuals)} samples give the same."
