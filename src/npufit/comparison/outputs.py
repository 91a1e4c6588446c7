"""--outputs: compares a model with the final outputs that a device has written."""

from collections.abc import Sequence

import numpy as np

from npufit.comparison.output_files import OutputSource, by_sample, read_outputs
from npufit.comparison.summary import ComparedData, output_metrics
from npufit.device.examination import Examination, KnownPrecision, reference_errors_as_input, silent
from npufit.device.io_mistakes import examine_fairly, layout_mistakes
from npufit.device.session import Progress
from npufit.errors import InputError
from npufit.graph import Array, Graph
from npufit.numerics.alignment import align, arrangements
from npufit.numerics.data.inputs import read_inputs
from npufit.numerics.grids import in_real_numbers, stated_params
from npufit.numerics.measures import relative_error
from npufit.numerics.noise import OutputJudge
from npufit.numerics.reference import Feeds
from npufit.plugins import SavedRun
from npufit.rules.target import Target


def examine_outputs(
    graph: Graph, samples: Sequence[Feeds], source: OutputSource, target: Target, progress: Progress = silent
) -> ComparedData:
    """`samples` may be empty when a vendor's saved run holds the inputs."""
    stored = read_outputs(graph, source)
    if not samples and stored.run:
        samples = _saved_inputs(graph, stored.run)
    if not samples:
        raise InputError("--outputs needs the inputs that the device ran on. Give them with --inputs.")
    with reference_errors_as_input():
        judge = OutputJudge(graph, allows_layout=True)
        actuals = by_sample(graph, stored.entries, judge.reference(samples[0]), len(samples))
        references = [judge.add(feeds, actual) for feeds, actual in zip(samples, actuals)]
    precision, furthest = KnownPrecision(target.precision, target.usual_precision), judge.furthest_samples()
    found = _judge_samples(graph, samples, furthest, actuals, precision, progress)
    _name_stuck_outputs(found, references, actuals)
    if any(not culprit.located for culprit in found.culprits):
        found.notes.append("Final outputs cannot show which layer is wrong. Layer traces or --run can.")
    found.mistakes += layout_mistakes(found, harmless=True)
    if stored.run and len(stored.run.host_outputs) == len(graph.outputs):
        references = _host_outputs(graph, stored.run, references, found)
    metrics = output_metrics(graph, references, actuals)
    return ComparedData(found, judge.usability(), metrics, len(samples), len(furthest))


def _judge_samples(
    graph: Graph,
    samples: Sequence[Feeds],
    chosen: Sequence[int],
    actuals: list[Feeds],
    precision: KnownPrecision,
    progress: Progress,
) -> Examination:
    """That of the first of the `chosen` samples which is no match, or else of the first that could be judged."""
    match = Examination()
    for done, index in enumerate(chosen):
        progress("Judging samples", done, len(chosen))
        found = examine_fairly(graph, samples[index], actuals[index], precision)
        if misfit := next((layer for layer in found.layers if layer.status == "misfit"), None):
            raise InputError(f"The array for output {misfit.tensor!r} does not fit: {misfit.reason}. Check the file.")
        if not found.is_match:
            found.notes += [f"This is sample {index + 1} of {len(samples)}."] if len(samples) > 1 else []
            return found
        match = match if match.has_judged else found
    return match


def _saved_inputs(graph: Graph, run: SavedRun) -> list[Feeds]:
    arrays = run.inputs
    if arrays and len(arrays) != len(graph.inputs):
        raise InputError(
            f"The saved run holds {len(arrays)} inputs, and the model has {len(graph.inputs)}. Check the model."
        )
    fitted = {}
    for name, array in zip(graph.inputs, arrays):
        # The data is saved channels-last when the model was compiled that way.
        shape = (len(array), *(graph.type(name).shape or array.shape)[1:])
        layout, moved = next(arrangements(array, shape), ("", array))
        fitted[name] = moved if layout == "permuted" else array
    return read_inputs(graph, fitted) if fitted else []


def _host_outputs(graph: Graph, run: SavedRun, ours: list[Feeds], found: Examination) -> list[Feeds]:
    """The references for the metrics: the vendor's own run of the model, so that they equal the vendor's."""
    theirs = [dict(sample) for sample in ours]
    for name, arrays in zip(graph.outputs, run.host_outputs):
        quant = stated_params(graph, name)
        for sample, array in zip(theirs, arrays):
            expected = in_real_numbers(sample[name], quant)
            aligned = align(array, expected, quant)
            sample[name] = sample[name] if aligned is None else aligned.values
        if relative_error(in_real_numbers(ours[0][name], quant), in_real_numbers(theirs[0][name], quant)) > 0.25:
            found.notes.append(f"The saved run on the host also differs from this model at {name!r}. Is it the same?")
    return theirs


def _name_stuck_outputs(found: Examination, references: list[Feeds], actuals: list[dict[str, Array]]) -> None:
    for culprit in found.culprits:
        name = culprit.tensor
        is_same = all(np.array_equal(sample[name], actuals[0][name]) for sample in actuals)
        should_differ = any(relative_error(sample[name], references[0][name]) > 0.1 for sample in references)
        if is_same and should_differ and culprit.code not in ("all-zeros", "constant", "nan"):
            culprit.code = "input-independent"
            culprit.diagnosis = f"The output is independent of the input: all {len(actuals)} samples give the same."
