"""A device's final outputs (--outputs), from files that may state neither name, shape nor type."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from npufit.errors import InputError
from npufit.graph import Array, Graph
from npufit.numerics.alignment import align
from npufit.numerics.data.arrays import is_typed, read_array, read_bytes, read_npz
from npufit.numerics.data.inputs import split_name
from npufit.numerics.data.names import Names
from npufit.numerics.data.paths import matching_paths, visible
from npufit.numerics.grids import in_real_numbers, stated_params
from npufit.numerics.measures import relative_error
from npufit.plugins import SavedRun, answers

OutputSource = Sequence[str] | Mapping[str, Array]
_RAW_TYPES = ("<f4", "<f2", "u1", "<i2", "<i4", "<f8")


@dataclass(frozen=True)
class StoredArray:
    label: str
    array: Array
    is_raw: bool = False  # bytes of an unknown type
    name: str | None = None  # the output that it is tied to


@dataclass
class StoredOutputs:
    entries: list[StoredArray] = field(default_factory=list)
    run: SavedRun | None = None  # where a vendor's tool has saved them


def read_outputs(graph: Graph, source: OutputSource) -> StoredOutputs:
    names, stored = Names(graph.outputs), StoredOutputs()
    if isinstance(source, Mapping):
        return StoredOutputs(
            [StoredArray(key, np.asarray(array), name=names.find(key)) for key, array in source.items()]
        )
    for text in source:
        name, place = split_name(text, graph.outputs, "output")
        files = _files(place)
        if run := _saved_run(files):
            return StoredOutputs([StoredArray(f"Output {at}", array) for at, array in enumerate(run.outputs, 1)], run)
        for path in files:
            owner = name or names.find(path.stem)
            if path.suffix.lower() == ".npz":
                arrays = read_npz(path)
                stored.entries += [
                    StoredArray(f"{path}:{key}", array, name=name or names.find(key)) for key, array in arrays.items()
                ]
            elif is_typed(path):
                stored.entries.append(StoredArray(str(path), read_array(path), name=owner))
            else:
                stored.entries.append(StoredArray(str(path), read_bytes(path), is_raw=True, name=owner))
    return stored


def by_sample(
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
    """All outputs back to back, frame after frame."""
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
    quant = stated_params(graph, name)
    wanted = in_real_numbers(expected, quant)

    def readings() -> Iterator[tuple[float, np.dtype[np.generic]]]:
        for dtype in (expected.dtype, *map(np.dtype, _RAW_TYPES)):
            aligned = None if data.size % dtype.itemsize else align(data.view(dtype), wanted, quant)
            if aligned:
                error = relative_error(wanted, aligned.values)
                # Any bytes make a padded buffer or integers of some scale, so those count only where they fit.
                is_bold = aligned.layout == "padded" or (dtype.kind == "i" and wanted.dtype.kind == "f" and not quant)
                if error < (0.1 if dtype.kind == "i" else 0.5) or not is_bold:
                    yield min(error, 1.0), dtype

    return min(readings(), key=lambda reading: reading[0], default=(0, None))[1]
