"""--outputs: compares a model with a device's final outputs, from files that may state no name, shape or type."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from npufit.comparison.summary import ComparedData, output_metrics
from npufit.device.examination import Examination, KnownPrecision, reference_errors_as_input, silent
from npufit.device.io_mistakes import examine_fairly, layout_mistakes
from npufit.device.session import Progress
from npufit.errors import InputError
from npufit.graph import Array, Graph
from npufit.numerics.alignment import align, arrangements
from npufit.numerics.data.arrays import is_typed, read_array, read_bytes, read_npz
from npufit.numerics.data.inputs import read_inputs, split_name
from npufit.numerics.data.names import Names
from npufit.numerics.data.paths import matching_paths, visible
from npufit.numerics.measures import is_real, relative_error
from npufit.numerics.noise import OutputJudge
from npufit.numerics.precision import in_real_numbers, stated_params
from npufit.numerics.reference import Feeds
from npufit.plugins import SavedRun, answers
from npufit.rules.target import Target

OutputSource = Sequence[str] | Mapping[str, Array]
_RAW_TYPES = ("<f4", "<f2", "u1", "<i2", "<i4", "<f8")


@dataclass(frozen=True)
class StoredArray:
    label: str
    array: Array
    name: str | None = None  # the output that it is tied to
    is_raw: bool = False  # bytes of an unknown type


def examine_outputs(
    graph: Graph, samples: Sequence[Feeds], source: OutputSource, target: Target, progress: Progress = silent
) -> ComparedData:
    """`samples` may be empty when a vendor's saved run holds the inputs."""
    arrays, saved = _read_outputs(graph, source)
    if not samples and saved:
        samples = _saved_inputs(graph, saved)
    if not samples:
        raise InputError("--outputs needs the inputs that the device ran on. Give them with --inputs.")
    with reference_errors_as_input():
        judge = OutputJudge(graph, allows_layout=True)
        actuals = _by_sample(graph, arrays, judge.reference(samples[0]), len(samples))
        references = [judge.add(feeds, actual) for feeds, actual in zip(samples, actuals)]
    precision, furthest = KnownPrecision(target.precision, target.usual_precision), judge.furthest_samples()
    found = _judge_samples(graph, samples, furthest, actuals, precision, progress)
    _name_stuck_outputs(found, references, actuals)
    if any(not culprit.located for culprit in found.culprits):
        found.notes.append("Final outputs cannot show which layer is wrong. Layer traces or --run can.")
    found.mistakes += layout_mistakes(found, harmless=True)
    if saved and len(saved.host_outputs) == len(graph.outputs):
        references = _host_outputs(graph, saved, references, found)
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
    """Examines the first of the `chosen` samples that is no match, or else the first that could be judged."""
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
            aligned = align(array, sample[name], quant)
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


def _read_outputs(graph: Graph, source: OutputSource) -> tuple[list[StoredArray], SavedRun | None]:
    """The arrays, and the run that they belong to if a vendor's tool has saved them."""
    names, arrays = Names(graph.outputs), []
    if isinstance(source, Mapping):
        return [StoredArray(key, np.asarray(array), names.find(key)) for key, array in source.items()], None
    for text in source:
        name, place = split_name(text, graph.outputs, "output")
        files = _files(place)
        if run := _saved_run(files):
            return [StoredArray(f"Output {at}", array) for at, array in enumerate(run.outputs, 1)], run
        for path in files:
            owner = name or names.find(path.stem)
            if path.suffix.lower() == ".npz":
                members = read_npz(path).items()
                arrays += [StoredArray(f"{path}:{key}", array, name or names.find(key)) for key, array in members]
            elif is_typed(path):
                arrays.append(StoredArray(str(path), read_array(path), owner))
            else:
                arrays.append(StoredArray(str(path), read_bytes(path), owner, is_raw=True))
    return arrays, None


def _by_sample(
    graph: Graph, entries: list[StoredArray], expected: Mapping[str, Array], count: int
) -> list[dict[str, Array]]:
    """For each of `count` samples, the arrays by output name. `expected` is the reference for the first sample."""
    tied: dict[str, list[StoredArray]] = {}
    for entry in entries:
        if entry.name:
            tied.setdefault(entry.name, []).append(entry)
    loose = [entry for entry in entries if not entry.name]
    open_names = [name for name in graph.outputs if name not in tied]
    if len(loose) == 1 and loose[0].is_raw and len(open_names) > 1:
        loose = _cut_apart(loose[0], [expected[name].size for name in open_names], count)
    if loose and open_names and len(loose) not in (len(open_names), len(open_names) * count):
        raise InputError(
            f"{len(loose)} unnamed arrays do not fit the model's {len(open_names)} outputs. Write each as NAME=FILE."
        )
    for at, name in enumerate(open_names if loose else ()):
        tied[name] = loose[at :: len(open_names)]
    if not tied:
        raise InputError("--outputs holds no arrays. Check the path.")
    columns = {name: _samples(graph, name, parts, expected[name], count) for name, parts in tied.items()}
    return [{name: column[at] for name, column in columns.items()} for at in range(count)]


def _files(place: str) -> list[Path]:
    paths = matching_paths(place)
    return [one for path in paths for one in (visible(path) if path.is_dir() else [path]) if not one.is_dir()]


def _saved_run(files: Sequence[Path]) -> SavedRun | None:
    return next((run for _, run in answers(lambda vendor: vendor.read_saved_run(files))), None)


def _cut_apart(whole: StoredArray, sizes: list[int], count: int) -> list[StoredArray]:
    """Splits bytes that hold all outputs back to back, frame after frame."""
    width, rest = divmod(whole.array.size, sum(sizes) * count)
    if rest or width not in (1, 2, 4, 8):
        return [whole]
    parts = np.split(whole.array.reshape(count, -1), np.cumsum(sizes[:-1]) * width, axis=1)
    return [StoredArray(whole.label, part.reshape(-1), is_raw=True) for part in parts]


def _samples(graph: Graph, name: str, parts: list[StoredArray], expected: Array, count: int) -> list[Array]:
    first = parts[0]
    if len(parts) == count:
        arrays = [part.array for part in parts]
    elif len(parts) == 1 and first.array.ndim and len(first.array) % count == 0:
        arrays = np.split(first.array, count)
    else:
        raise InputError(f"{first.label} does not hold {count} samples of {name!r}, as --inputs does. Give as many.")
    if first.is_raw:
        dtype = _raw_type(graph, name, arrays[0], expected)
        if dtype is None or any(array.size != arrays[0].size for array in arrays):
            raise InputError(
                f"{first.label} has {arrays[0].size:,} bytes a sample, which fit the {expected.size:,} values of "
                f"{name!r} in no type or padding. Check the file, and give one sample of --inputs for each."
            )
        arrays = [np.ascontiguousarray(array).view(dtype) for array in arrays]
    # An added axis of samples would hide that the rest is padded.
    return [array[0] if array.ndim > expected.ndim and len(array) == 1 else array for array in arrays]


def _raw_type(graph: Graph, name: str, data: Array, expected: Array) -> np.dtype[np.generic] | None:
    """The type that reads the bytes closest to `expected`, or None when none fits their number."""
    quant, errors = stated_params(graph, name), {}
    for dtype in (expected.dtype, *map(np.dtype, _RAW_TYPES)):
        if data.size % dtype.itemsize == 0 and (aligned := align(data.view(dtype), expected, quant)):
            # Any bytes make a padded buffer or integers of some scale, so those count only where they fit.
            is_bold = aligned.layout == "padded" or (dtype.kind == "i" and is_real(expected) and not quant)
            if aligned.error < (0.1 if dtype.kind == "i" else 0.5) or not is_bold:
                errors[dtype] = min(aligned.error, 1.0)
    return min(errors, key=errors.__getitem__, default=None)
