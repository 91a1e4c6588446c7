"""--outputs: compares a model with the final outputs that a device has written."""

from collections.abc import Sequence

import numpy as np

from npufit.compare.examination import Examination, Progress, silent
from npufit.compare.harness import examine_fairly, layout_mistakes
from npufit.compare.output_files import OutputSource, by_sample, read_outputs
from npufit.compare.result import CompareResult
from npufit.compare.summary import output_metrics, summarize
from npufit.errors import InputError, first_line
from npufit.graph import Array, Graph
from npufit.graph.runtime import RunError
from npufit.numerics.alignment import align, arrangements, error_of
from npufit.numerics.data.inputs import read_inputs
from npufit.numerics.grids import in_real_numbers, stated_grid
from npufit.numerics.measures import relative_error
from npufit.numerics.noise import Precision
from npufit.numerics.reference import Feeds, Reference
from npufit.targets.target import Target
from npufit.toolchains.stedgeai.validation import Validation

MOST_JUDGED_SAMPLES = 10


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
    found = _judge_samples(graph, samples, references, actuals, target.precision, progress)
    _name_stuck_outputs(found, references, actuals)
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


def _judge_samples(
    graph: Graph,
    samples: Sequence[Feeds],
    references: list[Feeds],
    actuals: list[Feeds],
    precision: Precision | None,
    progress: Progress,
) -> Examination:
    """That of the first sample which is wrong. Of many samples, those furthest from the reference are judged."""

    def distance(index: int) -> float:
        return max(error_of(graph, name, references[index][name], raw) for name, raw in actuals[index].items())

    chosen = list(range(len(samples)))
    if len(chosen) > MOST_JUDGED_SAMPLES:
        chosen = sorted(sorted(chosen, key=distance, reverse=True)[:MOST_JUDGED_SAMPLES])
    for done, index in enumerate(chosen):
        progress("Judging samples", done, len(chosen))
        found = examine_fairly(graph, samples[index], actuals[index], precision)
        if misfit := next((layer for layer in found.layers if layer.status == "misfit"), None):
            raise InputError(f"The array for output {misfit.tensor!r} does not fit: {misfit.reason}. Check the file.")
        if not found.has_judged:
            reason = found.layers[0].reason if found.layers else "no node computes them"
            raise InputError(f"The outputs cannot be judged, since {reason}. Use --traces or --run.")
        if found.culprits or not all(mistake.harmless for mistake in found.harness):
            found.notes += [f"This is sample {index + 1} of {len(samples)}."] if len(samples) > 1 else []
            return found
    if len(samples) > len(chosen):
        found.notes.append(f"The {len(chosen)} samples with most error were judged. The metrics cover all of them.")
    return found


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
            aligned = align(array, expected, grid)
            sample[name] = sample[name] if aligned is None else aligned.values
        if relative_error(in_real_numbers(ours[0][name], grid), in_real_numbers(theirs[0][name], grid)) > 0.25:
            result.notes.append(f"ST's own run on the host also differs from this model at {name!r}. Is it the same?")
    return theirs


def _name_stuck_outputs(found: Examination, references: list[Feeds], actuals: list[dict[str, Array]]) -> None:
    for culprit in found.culprits:
        name = culprit.tensor
        is_same = all(np.array_equal(sample[name], actuals[0][name]) for sample in actuals)
        should_differ = any(relative_error(sample[name], references[0][name]) > 0.1 for sample in references)
        if is_same and should_differ and culprit.code not in ("all-zeros", "constant", "nan"):
            culprit.code = "input-independent"
            culprit.diagnosis = f"The output is independent of the input: all {len(actuals)} samples give the same."
