"""--traces: compares a model with the layers that a device has dumped."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from npufit.comparison.summary import ComparedData, Unmatched, traced_metrics, traced_usability
from npufit.device.examination import Examination, KnownPrecision, silent
from npufit.device.io_mistakes import ANOTHER_INPUT, InputCheck, check_input, examine_fairly, layout_mistakes
from npufit.device.session import Progress
from npufit.errors import InputError
from npufit.graph import Array, Graph
from npufit.numerics.alignment import arrangements, from_file_layout
from npufit.numerics.data.arrays import ArrayReader, LazyArrays, is_typed, npz_readers, read_array, read_bytes
from npufit.numerics.data.names import TensorNames
from npufit.numerics.data.paths import files_under
from npufit.numerics.measures import is_real
from npufit.numerics.precision import stated_params
from npufit.numerics.reference import Feeds
from npufit.plugins import answers
from npufit.rules import catalog
from npufit.rules.target import Target

_RAW_SUFFIXES = frozenset({".bin", ".raw", ".dat"})
_MOST_NAN_PATTERNS = 8
_NO_TENSOR = "it is named after no tensor of the model, or after more than one"


def open_traces(graph: Graph, path: Path, layer_info: Sequence[Path] = ()) -> Mapping[str, Array]:
    """The traces in a vendor's own format, or else arrays that are named after tensors."""
    for vendor, traces in answers(lambda one: one.read_traces(graph, path, layer_info)) if path.is_dir() else ():
        traces.vendor = vendor
        return traces
    return in_our_terms(graph, _read_dumps(graph, path))


def in_our_terms(graph: Graph, traces: Mapping[str, Array]) -> Mapping[str, Array]:
    """Arrays by the names and in the layout of an imported file, as our graph holds those tensors."""
    if graph.source.imported is None:
        return traces
    names, readers = TensorNames(graph), {}
    is_lazy = isinstance(traces, LazyArrays)  # then its names are ours already
    unmatched = dict(traces.unmatched) if isinstance(traces, LazyArrays) else {}

    def read(key: str, name: str) -> Array:
        return from_file_layout(graph, name, np.asarray(traces[key]))

    for key in traces:
        if name := key if is_lazy else names.find(key):
            readers[name] = partial(read, key, name)
        else:
            unmatched[key] = _NO_TENSOR
    return LazyArrays(readers, unmatched)


def examine_traces(
    graph: Graph, samples: Sequence[Feeds], traces: Mapping[str, Array], target: Target, progress: Progress = silent
) -> ComparedData:
    """`samples` may be empty when the traces hold the inputs."""
    files = traces if isinstance(traces, LazyArrays) else LazyArrays({})
    unmatched = [Unmatched(*item) for item in files.unmatched.items()]
    if not any(
        name in graph.producers and (name not in graph.constants or name in graph.output_set) for name in traces
    ):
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
    family = (
        next((one.family for one in catalog.entries() if one.vendor is files.vendor), None) if files.vendor else None
    )
    unmatched += [Unmatched(one.tensor, one.reason) for one in found.layers if one.status == "misfit"]
    usability, metrics = traced_usability(graph, feeds, traces, found), traced_metrics(graph, found)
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
    """The last sample that fits the traced inputs, or else the last of all: each frame overwrites those before."""

    def check(index: int) -> dict[str, InputCheck]:
        return {name: check_input(graph, name, samples[index], raw) for name, raw in traced.items()}

    for index in reversed(range(len(samples))):
        checks = check(index)
        if all(one.mistake != ANOTHER_INPUT for one in checks.values()):
            return index, checks
    return len(samples) - 1, check(len(samples) - 1)


def _as_input(graph: Graph, name: str, raw: Array) -> Array | None:
    shape, dtype, quant = graph.type(name).shape, graph.type(name).dtype, stated_params(graph, name)
    arranged = next(arrangements(raw, raw.shape if shape is None else shape), None)
    if arranged is None or dtype is None or raw.dtype.kind not in "biuf":
        return None
    if dtype.kind == "f" and not is_real(raw):
        return (
            quant.dequantize(arranged[1].view(quant.dtype)) if quant and quant.dtype.itemsize == raw.itemsize else None
        )
    return np.array(arranged[1], dtype, order="C")


def _weigh_misfits(graph: Graph, traces: Mapping[str, Array], found: Examination) -> None:
    """Refuses traces of which most do not fit, and blames such an output. A few may be a compiler's own."""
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
    """Takes it for another frame, and no fault, when all readers of an untraced input are wrong and one unrelated."""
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


def _read_dumps(graph: Graph, path: Path) -> LazyArrays:
    """A folder or an .npz of arrays that are named after tensors."""
    readers: dict[str, ArrayReader] = {}
    labels: dict[str, str] = {}
    unmatched: dict[str, str] = {}
    for label, name, reader in _entries(graph, path):
        if name is None:
            unmatched[label] = _NO_TENSOR
        elif reader is None:
            unmatched[label] = f"its size does not fit {name!r}"
        elif name in readers:
            raise InputError(f"Both {labels[name]} and {label} hold {name!r}. Keep the files of one run only.")
        else:
            readers[name], labels[name] = reader, label
    return LazyArrays(readers, unmatched)


def _entries(graph: Graph, path: Path) -> Iterator[tuple[str, str | None, ArrayReader | None]]:
    """For each array: what the user knows it by, its tensor, and how to read it."""
    names = TensorNames(graph)
    for file in files_under(path):
        label = file.relative_to(path).as_posix() if path.is_dir() else file.name
        suffix = file.suffix.lower()
        # A name with slashes may have become folders.
        name = names.find(label.removesuffix(file.suffix)) or names.find(file.stem)
        if is_typed(file):
            yield label, name, partial(read_array, file)
        elif suffix in _RAW_SUFFIXES:
            yield label, name, _raw_reader(graph, name, file) if name else None
        elif suffix == ".npz" or not path.is_dir():
            members = npz_readers(file)
            for key, reader in members.items():
                own = names.find(key) or (name if len(members) == 1 else None)
                yield f"{label}:{key}" if path.is_dir() else key, own, reader
        elif whole_name := name or names.find(label):
            yield label, whole_name, _raw_reader(graph, whole_name, file)


def _raw_reader(graph: Graph, name: str, file: Path) -> ArrayReader | None:
    """The file's size tells its type, if it is the whole tensor and nothing more."""
    size, own, byte_count = graph.type(name).size, graph.type(name).dtype, file.stat().st_size
    if own is None:
        return None
    if size is None:
        fitting = [own] if byte_count % own.itemsize == 0 else []
    else:
        others = ("<f4", "<f2", "u1", "<f8") if own.kind == "f" else ("<i4", "<i2", "u1")
        fitting = [dtype for dtype in (own, *map(np.dtype, others)) if dtype.itemsize * size == byte_count]
    return partial(_read_raw, file, fitting[0]) if fitting else None


def _read_raw(path: Path, dtype: np.dtype[np.generic]) -> Array:
    values = read_bytes(path).view(dtype)
    # 16-bit integers have the same size. Read as float16 they give NaN of many bit patterns, and a device only of few.
    if dtype == np.float16 and np.unique(values[np.isnan(values)].view(np.uint16)).size > _MOST_NAN_PATTERNS:
        raise InputError(f"{path} has two bytes a value, but does not look like float16. Save the traces as .npy.")
    return values
