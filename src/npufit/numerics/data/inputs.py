"""The user's sample data (--inputs) as feeds for a graph. docs/inputs.md lists the forms."""

import math
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from npufit.errors import InputError
from npufit.graph import Array, Graph
from npufit.numerics.data.arrays import ARRAY_SUFFIXES, Stack, is_text, is_typed, read_bytes, read_stack, read_stacks
from npufit.numerics.data.names import Names
from npufit.numerics.data.paths import exists, matching_paths, visible
from npufit.numerics.data.preparation import IMAGE_SUFFIXES, Preparation, read_image, split_settings
from npufit.numerics.data.raw import doubt, looks_signed
from npufit.numerics.data.spool import Lazy, Spool
from npufit.numerics.precision import stated_params
from npufit.numerics.reference import Feeds
from npufit.plugins import vendors

InputSource = Sequence[str] | Mapping[str, Array]
MAX_SAMPLES = 100_000
# Keys that go by position from 0, such as those of np.savez without names, and keys for a model's only input.
_KEYS = ("in_{}", "arr_{}", "input_{}", "x_test", "inputs")
_LIKELY_RAW_TYPES = ("uint8", "int8", "float16", "int16", "float32", "int32", "float64", "int64")

_UNREAD_PICTURES = frozenset({".heic", ".heif", ".avif", ".jp2", ".jxl", ".exr", ".dng"})
_RAW_SUFFIXES = frozenset({".bin", ".raw", ".dat", ".y", ".yuv", ".rgb"})
_BINARY_SUFFIXES = frozenset({".npz", *ARRAY_SUFFIXES, *IMAGE_SUFFIXES, *_RAW_SUFFIXES})
# Notes, scripts and models, and the expected outputs that ONNX's test data sets keep beside the inputs.
_NO_SAMPLE = re.compile(
    r".*\.(md|rst|json|ya?ml|toml|xml|ini|cfg|log|py|sh|bat|onnx)|(readme|licen[cs]e)(\.txt)?|labels?\.(txt|csv)"
    r"|output_\d+\.pb",
    re.IGNORECASE,
)

Columns = Mapping[str, Iterable[Array]]  # input name to its samples, which may still have to be read
_HELD_BYTES = 2**24  # of each input, by `open_inputs`


def read_inputs(graph: Graph, source: InputSource) -> list[Feeds]:
    """One feed dictionary a sample, from the values of --inputs or from arrays by input name."""
    return list(open_inputs(graph, source, math.inf))


def open_inputs(graph: Graph, source: InputSource, held_bytes: float = _HELD_BYTES) -> Sequence[Feeds]:
    """As `read_inputs`, in memory that does not grow: the samples beyond `held_bytes` wait in a temporary file."""
    columns: dict[str, Spool] = defaultdict(lambda: Spool(held_bytes))
    for more in _read(graph, source, columns):
        for name, samples in more.items():
            columns[name].extend(samples)
    return (
        _as_feeds(graph, {name: spool.arrays for name, spool in columns.items()})
        if source or isinstance(source, Mapping)
        else []
    )


def _read(graph: Graph, source: InputSource, filled: Container[str]) -> Iterator[Columns]:
    """The samples of each file in turn. `filled` are the inputs that have some by now."""
    if isinstance(source, Mapping):
        yield _from_archive(graph, source, Preparation(), "The sample data")
        return
    unnamed: list[tuple[Path, Preparation]] = []
    for text in source:
        name, paths, preparation = _parse(graph, text)
        for path in paths:
            if name is None:
                unnamed.append((path, preparation))
            else:
                for file in _sample_files(graph, [name], path, preparation):
                    yield {name: _read_for(graph, name, file, preparation)}
    yield from _read_unnamed(graph, [name for name in graph.inputs if name not in filled], unnamed)


def input_files(graph: Graph, source: Sequence[str]) -> list[Path]:
    """The files behind the values of --inputs, which no command may write over."""
    paths = [path for text in source for path in _parse(graph, text)[1]]
    return [file for path in paths for file in (path.rglob("*") if path.is_dir() else [path])]


def split_name(text: str, names: Sequence[str], kind: str) -> tuple[str | None, str]:
    """NAME=FILE as its two parts. Either may itself hold an equals sign."""
    if "=" not in text or exists(Path(text)):
        return None, text
    known = Names(names)
    for sign in re.finditer("=", text):
        if name := known.find(text[: sign.start()].strip()):
            return name, text[sign.end() :].strip()
    raise InputError(
        f"{text!r} names no file and no {kind} of the model. Its {kind}s are {', '.join(map(repr, names))}."
    )


def _parse(graph: Graph, text: str) -> tuple[str | None, list[Path], Preparation]:
    text, preparation = split_settings(text)
    name, place = split_name(text, list(graph.inputs), "input")
    return name, matching_paths(place), preparation


def _sample_files(graph: Graph, names: list[str], path: Path, preparation: Preparation) -> list[Path]:
    """The files that a path stands for. What a folder holds besides them must not be a sample of `names` too."""
    if not path.is_dir():
        return [path]
    files, others = _folder_samples(path)
    for other in others:
        if other.suffix.lower() in _UNREAD_PICTURES or any(_fits(graph, name, other, preparation) for name in names):
            raise InputError(
                f"{other} looks like a sample too, but is of another kind or folder than {files[0]}. "
                f"Name those to read by patterns, such as '{files[0].parent / ('*' + files[0].suffix)}'."
            )
    return files


def _fits(graph: Graph, name: str, path: Path, preparation: Preparation) -> bool:
    try:
        return bool(list(_read_for(graph, name, path, preparation)))
    except InputError:
        return False


def _read_unnamed(graph: Graph, names: list[str], given: list[tuple[Path, Preparation]]) -> Iterator[Columns]:
    """Reads the files that the user did not tie to an input. `names` are the inputs that still have no data."""
    files = [(file, settings) for path, settings in given for file in _sample_files(graph, names, path, settings)]
    if files and not names:
        raise InputError(f"Every input already has its data, so {files[0][0]} is left over. Write it as NAME=FILE.")
    for path, preparation in files:
        owner = _owner(list(graph.inputs), path) or (names[0] if len(names) == 1 else None)
        if path.suffix.lower() == ".npz":
            yield _from_archive(graph, read_stacks(path), preparation, str(path), names)
        elif owner and owner not in names:
            raise InputError(f"{path} is named after input {owner!r}, which has its data. Write it as NAME=FILE.")
        elif owner:
            yield {owner: _read_for(graph, owner, path, preparation)}
        elif is_typed(path) or path.suffix.lower() in IMAGE_SUFFIXES:
            raise InputError(f"The model has several inputs, and {path} is named after none. Write it as NAME=FILE.")
        else:
            yield _from_raw(graph, names, path, preparation)


def _owner(names: list[str], path: Path) -> str | None:
    """The input that a file, or the folder that it is in, is named after."""
    known = Names(names)
    numbered = re.fullmatch(r"input_(\d+)\.pb", path.name)
    if numbered and int(numbered[1]) < len(names):
        return names[int(numbered[1])]
    return known.find(path.stem) or known.find(path.parent.name)


def _read_for(graph: Graph, name: str, path: Path, preparation: Preparation) -> Iterable[Array]:
    suffix = path.suffix.lower()
    if suffix == ".npz":
        return _from_archive(graph, read_stacks(path), preparation, str(path), [name])[name]
    if suffix in IMAGE_SUFFIXES:
        return [_typed(graph, name, read_image(path, name, graph.type(name), preparation), str(path))]
    if not is_typed(path):
        return _from_raw(graph, [name], path, preparation)[name]
    array, shape = read_stack(path, preparation.decimal), graph.type(name).shape
    if isinstance(array, Stack):
        return _samples(graph, name, array, preparation, str(path))
    if is_text(path) and not array.size:
        raise InputError(f"{path} has no line of numbers alone. Take out any column of text, or check the path.")
    if is_text(path) and shape is not None and array.ndim == 2:
        array = _shaped_table(array, preparation.stored_shape(shape), path)
    return _samples(graph, name, array, preparation, str(path))


def _shaped_table(table: Array, shape: tuple[int, ...], path: Path) -> Array:
    """A table as one sample in any rows, or as several in rows that fit: `1,5` on each line may be one number."""
    size, columns = math.prod(shape), table.shape[1]
    core = [length for length in shape if length != 1]
    if len(core) == 2 and columns == core[0] != core[1] and len(table) % core[1] == 0:
        raise InputError(
            f"{path} has {len(table)} rows of {columns}, and the input {core[0]} of {core[1]}. "
            "Transpose it, or write each sample on one line."
        )
    row_sizes = {math.prod(shape[axis:]) for axis in range(len(shape) + 1)}
    is_regular = table.size == size or columns in row_sizes or len(table) == 1
    return table.reshape(-1, *shape) if size and table.size and table.size % size == 0 and is_regular else table


def _from_archive(
    graph: Graph,
    arrays: Mapping[str, Array | Stack],
    preparation: Preparation,
    label: str,
    names: Sequence[str] | None = None,
) -> Columns:
    names = list(graph.inputs) if names is None else names
    known, keys = Names(names), {}
    for key in sorted(arrays, key=lambda key: key in names):
        keys[known.find(key)] = key
    if not any(name in keys for name in names):
        keys.update(zip(names, _keys_by_position(arrays, len(names), label)))
    if missing := [name for name in names if name not in keys]:
        held = ", ".join(map(repr, list(arrays)[:8])) or "nothing"
        raise InputError(
            f"{label} has no array for input {missing[0]!r}; it holds {held}. Key the arrays by input name."
        )
    return {name: _samples(graph, name, arrays[keys[name]], preparation, label) for name in names}


def _keys_by_position(arrays: Mapping[str, Array | Stack], count: int, label: str) -> list[str]:
    """The keys of `count` inputs in an archive that does not use their names, or none."""
    forms = [*((key, 1) for vendor in vendors() for key in vendor.input_keys), *((key, 0) for key in _KEYS)]
    for form, first in sorted(forms, key=lambda pair: "{}" not in pair[0]):
        *keys, further = (form.format(at) for at in range(first, first + count + 1))
        if len(set(keys)) < count or not keys or not all(key in arrays for key in keys):
            continue
        if (
            further != keys[0]
            and further in arrays
            and _outline(arrays[further]).shape == _outline(arrays[keys[0]]).shape != ()
        ):
            raise InputError(
                f"{label} holds more numbered arrays than there are inputs, and {further!r} would be left out. "
                "Stack the samples in one array, keyed by input name."
            )
        return keys
    return []


def _from_raw(graph: Graph, names: list[str], path: Path, preparation: Preparation) -> Columns:
    """Reads a file that holds all of `names` back to back, frame after frame."""
    data = read_bytes(path)
    shapes, own = [], []
    for name in names:
        shape, dtype = graph.type(name).shape, graph.type(name).dtype
        if shape is None or dtype is None:
            raise InputError(f"Raw data has no shape, and input {name!r} has a dynamic one. Pin it with --shape.")
        shapes.append(preparation.stored_shape(shape))
        own.append(dtype)
    choices = [[preparation.dtype] * len(names)] if preparation.dtype else [own]
    if not preparation.dtype and data.size == sum(map(math.prod, shapes)):
        choices.append([np.dtype(np.uint8)] * len(names))  # one frame of pixels
    frames = [np.dtype([(f"f{at}", *both) for at, both in enumerate(zip(dtypes, shapes))]) for dtypes in choices]
    frame = next((one for one in frames if one.itemsize and data.size and data.size % one.itemsize == 0), None)
    if frame is None:
        what = f"input {names[0]!r} takes" if len(names) == 1 else "the model's inputs take together"
        raise InputError(
            f"{path} has {data.size:,} bytes, which is no multiple of the {frames[0].itemsize:,} that {what}. "
            "State its type, as in FILE,dtype=uint8, or give each input its own NAME=FILE."
        )
    records = data.view(frame)
    for at, name in enumerate(() if preparation.dtype else names):
        _require_evident_type(graph, name, records[f"f{at}"], preparation, path)
    return {name: _samples(graph, name, records[f"f{at}"], preparation, str(path)) for at, name in enumerate(names)}


def _require_evident_type(graph: Graph, name: str, frames: Array, preparation: Preparation, path: Path) -> None:
    """Refuse raw data whose type the user has not stated, if it may well be another."""
    reason, own, quant = doubt(frames, len(frames)), graph.type(name).dtype, stated_params(graph, name)
    if frames.dtype != own:  # one byte for each value, taken for pixels
        if looks_signed(frames):
            reason = "they look like int8"
        elif quant and quant.dtype == np.int8 and not preparation.normalises:
            reason = "they may as well be the int8 values that the model makes of it"
    if reason:
        counts = {kind: divmod(frames.nbytes, frames[0].size * np.dtype(kind).itemsize) for kind in _LIKELY_RAW_TYPES}
        fitting = ", ".join(f"{count:,} of {kind}" for kind, (count, rest) in counts.items() if not rest)
        raise InputError(
            f"The type of the raw data in {path} is ambiguous: as {frames.dtype} values for input {name!r}, {reason}. "
            f"Its size fits these numbers of frames: {fitting}. State which it is: '{path},dtype=TYPE'."
        )


def _outline(given: Array | Stack) -> Array:
    """The array, or for one that is not read yet a stand-in of its shape and type that takes no memory."""
    return np.broadcast_to(np.zeros((), given.dtype), given.shape) if isinstance(given, Stack) else np.asarray(given)


def _samples(graph: Graph, name: str, given: Array | Stack, preparation: Preparation, label: str) -> Iterator[Array]:
    array = _outline(given)
    if array.dtype.kind not in "biuf" and graph.type(name).dtype not in (array.dtype, object):
        raise InputError(f"{label} holds {array.dtype} for input {name!r}, not numbers. Save it again.")
    dims = graph.type(name).dims
    stored = None if dims is None else preparation.stored_shape(dims)
    samples = next(_unstacked(array, stored), None)
    if samples is None:
        shown = ["?" if size is None else size for size in stored or ()]
        is_last = array.ndim > 2 and [*array.shape[-1:], *array.shape[-3:-1]] == shown[-3:]
        hint = "Add ,nhwc after the file's name." if is_last else "Reshape it, or pin the input with --shape."
        raise InputError(f"Input {name!r} needs the shape {shown}, and {label} has {list(array.shape)}. {hint}")
    if len(samples) > MAX_SAMPLES:
        raise InputError(f"{label} holds more than {MAX_SAMPLES:,} samples. Give fewer.")
    read = given.parts(len(samples), samples.shape[1:]) if isinstance(given, Stack) else samples
    return (_typed(graph, name, preparation.apply(np.asarray(sample)), label) for sample in read)


def _unstacked(array: Array, dims: tuple[int | None, ...] | None) -> Iterator[Array]:
    """`array` with its samples along a first axis. Axes of size 1 may be missing or added."""
    if dims is None:
        yield array[np.newaxis]
        return
    for stack in (array[np.newaxis], array, array[:, np.newaxis] if array.ndim else array):
        is_ranked = stack.ndim == len(dims) + 1 and len(stack)
        if is_ranked and all(want in (None, have) for want, have in zip(dims, stack.shape[1:])):
            yield stack
    shape = [size for size in dims if size is not None]
    if len(shape) == len(dims) and array.size:
        core = [size for size in shape if size != 1]
        for tail in (array.shape, array.shape[1:]):
            if [size for size in tail if size != 1] in (core, [math.prod(shape)]):
                yield array.reshape(-1, *shape)


def _typed(graph: Graph, name: str, array: Array, label: str) -> Array:
    dtype, quant = graph.type(name).dtype, stated_params(graph, name)
    if dtype is None or dtype.kind not in "biuf":
        return array.copy()
    if quant and dtype.kind == "f" and array.dtype == quant.dtype == np.int8:
        return quant.dequantize(array).astype(dtype)  # the device's own integers; uint8 would be pixels
    if quant and dtype.kind in "iu" and array.dtype.kind == "f":
        return array.copy()  # integer or real values: `_as_integers` decides for all samples at once
    return _cast(name, array, dtype, label)


def _cast(name: str, array: Array, dtype: np.dtype[Any], label: str) -> Array:
    with np.errstate(all="ignore"):
        typed = np.array(array, dtype, order="C")
    if not np.array_equal(*((np.isfinite(typed), np.isfinite(array)) if dtype.kind == "f" else (typed, array))):
        raise InputError(f"Input {name!r} is {dtype}, which cannot hold the values in {label}. Convert them first.")
    if dtype.kind != "f" and array.dtype == np.float64 and np.abs(array).max(initial=0) >= 2**53:
        raise InputError(f"{label} has integers too large to be exact as text or float64. Save them as {dtype}.")
    return typed


def _as_integers(graph: Graph, name: str, samples: Sequence[Array]) -> Sequence[Array]:
    """Floats for a quantised input are real values if any sample has a fraction, and else its integer values."""
    dtype, quant = graph.type(name).dtype, stated_params(graph, name)
    if quant is None or dtype is None or dtype.kind not in "iu":
        return samples
    floats = [sample for sample in samples if sample.dtype.kind == "f"]
    if all(np.array_equal(sample, np.rint(sample)) for sample in floats):
        return [_cast(name, sample, dtype, "the sample data") for sample in samples]
    low, high = (quant.dequantize(np.array(end, dtype)) for end in (np.iinfo(dtype).min, np.iinfo(dtype).max))
    if any(np.isnan(one).any() or (np.abs(one - np.clip(one, low, high)) > high - low).mean() > 0.5 for one in floats):
        raise InputError(
            f"Input {name!r} holds {low.min():.3g} to {high.max():.3g}, and a sample has NaN or lies far outside that. "
            "Scale it, as in FILE,scale=1/255."
        )
    return [quant.quantize(sample) if sample.dtype.kind == "f" else sample for sample in samples]


def _as_feeds(graph: Graph, columns: Mapping[str, Sequence[Array]]) -> Sequence[Feeds]:
    """One feed dictionary a sample. An input with a single one, such as a state, keeps it for all."""
    if missing := [name for name in graph.inputs if name not in columns]:
        raise InputError(f"There is no sample data for input {missing[0]!r}. Add --inputs '{missing[0]}=FILE'.")
    count = max(map(len, columns.values()), default=1)
    if short := [name for name, samples in columns.items() if len(samples) not in (1, count)]:
        raise InputError(f"Input {short[0]!r} has {len(columns[short[0]])} samples, and another {count}. Give as many.")
    columns = {name: _as_integers(graph, name, columns[name]) for name in graph.inputs}
    return Lazy(range(count), lambda at: {name: samples[at % len(samples)] for name, samples in columns.items()})


def _folder_samples(folder: Path) -> tuple[list[Path], list[Path]]:
    """The files of the likeliest kind, or else those of the folders within; and the other files that may be samples."""
    entries = visible(folder)
    files = [path for path in entries if (path.is_file() or not path.exists()) and not _NO_SAMPLE.fullmatch(path.name)]
    inner = [path for path in entries if path.is_dir() and not folder.resolve().is_relative_to(path.resolve())]
    if inner and not any(_likelihood(path) > 1 for path in files):
        parts = [_folder_samples(path) for path in inner]
        return [one for part in parts for one in part[0]], [*files, *(one for part in parts for one in part[1])]
    if not files:
        raise InputError(f"The folder {folder} holds no sample files. Check the path.")
    best = max(map(_likelihood, files))
    samples = [path for path in files if _likelihood(path) == best]
    deeper = [next(path.rglob(f"[!.]*{samples[0].suffix}"), None) for path in inner]
    return samples, [*sorted(set(files) - set(samples)), *filter(None, deeper)]


def _likelihood(path: Path) -> int:
    """Ranks a file as a sample: binary data, then tables, then a .txt, which is as often a note."""
    suffix = path.suffix.lower()
    return 3 if suffix in _BINARY_SUFFIXES else 1 if suffix == ".txt" else 2 if is_text(path) else 0
