"""TIDL's layer traces, matched to the model's tensors through layer_info.txt."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from npufit.errors import InputError
from npufit.files import read_text
from npufit.graph import Array, Graph
from npufit.numerics.data.arrays import read_bytes
from npufit.numerics.data.names import TensorNames
from npufit.numerics.data.paths import in_natural_order, is_clutter

LAYER_INFO = "layer_info.txt"
_ENDING = r"_(\d{5,})x(\d{5,})(_float\.bin|\.y|_paded\.y)"
# TI's guides kept the 4-D form after the code had changed, so the fields tell the form and the SDK does not.
_FORMS = [
    re.compile(rf"(.*?)(\d{{4}})({sizes}){_ENDING}")
    for sizes in (r"_\d{4,5}_\d{4,5}_\d{5,}_\d{5,}", r"_\d{5,}_\d{5,}", r"_\d{5,}")
]
_ITEM_SIZES = {"_float.bin": (4,), ".y": (1, 2)}
_RENAMED = re.compile(r"(.+?)(_netFormat|_original|__\d+|_TIDL_\d+|_flatten|_det|_pad_|_crop_layer)")


@dataclass(frozen=True)
class TraceFile:
    path: Path
    base: str  # tells the subgraphs apart
    data_id: int
    shape: tuple[int, ...]
    suffix: str

    @property
    def item_size(self) -> float:
        return self.path.stat().st_size / max(math.prod(self.shape), 1)

    @property
    def is_whole(self) -> bool:
        return self.item_size in _ITEM_SIZES.get(self.suffix, ())

    def read(self) -> Array:
        """Floats, or codes. A .y file states neither sign nor scale, so its codes come as unsigned."""
        dtype = np.dtype({1: "u1", 2: "<u2", 4: "<f4"}[int(self.item_size)])
        return read_bytes(self.path).view(dtype).reshape(self.shape)


class Traces(Mapping[str, Array]):
    """Tensor name to array, read from its file when asked for."""

    def __init__(self, files: Mapping[str, TraceFile], unmatched: Mapping[str, str]) -> None:
        self.files = files
        self.unmatched = unmatched  # file name to the reason

    def __getitem__(self, name: str) -> Array:
        return self.files[name].read()

    def __contains__(self, name: object) -> bool:
        return name in self.files

    def __iter__(self) -> Iterator[str]:
        return iter(self.files)

    def __len__(self) -> int:
        return len(self.files)


def parse_trace_name(path: Path) -> TraceFile | None:
    readings = []
    for found in filter(None, (form.fullmatch(path.name) for form in _FORMS)):
        base, data_id, sizes, width, height, suffix = found.groups()
        shape = (*map(int, sizes.split("_")[1:]), int(height), int(width))  # the name says width first
        readings.append(TraceFile(path, base, int(data_id), shape, suffix))
    # A base that ends in digits can pass for more fields. The file's size settles it.
    return next((one for one in readings if path.is_file() and one.is_whole), next(iter(readings), None))


def parse_layer_info(text: str) -> dict[int, str]:
    """Data id, by which traces are numbered, to name."""
    rows = [line.split() for line in text.splitlines()]
    rows = [row for row in rows if len(row) >= 3 and row[0].isdecimal() and row[1].isdecimal()]
    has_core_mode = all(len(row) > 3 and row[2].lstrip("-").isdecimal() for row in rows)
    names: dict[int, str] = {}
    for row in rows:
        # The closing data layer repeats id 0.
        names.setdefault(int(row[1]), " ".join(row[3 if has_core_mode else 2 :]))
    return names


def find_traces(folder: Path) -> list[TraceFile]:
    return [trace for path in _files_in([folder]) if (trace := parse_trace_name(path))]


def read_traces(graph: Graph, folder: Path, layer_info: Sequence[Path] = ()) -> Traces:
    """The traces under `folder`. `layer_info` lists such files or folders that hold them; the default is `folder`."""
    listings = [
        path for path in _files_in(layer_info or [folder]) if path.name.endswith(LAYER_INFO) or path in layer_info
    ]
    tables = {path: table for path in listings if (table := parse_layer_info(read_text(path)))}
    if not tables:
        raise InputError(
            f"TIDL numbers its traces, and no readable *{LAYER_INFO} is there to name them. "
            "Copy it from the artifacts' tempDir to the traces, or give that folder with --layer-info."
        )
    names = TensorNames(graph)
    unmatched: dict[str, str] = {}
    candidates: dict[str, list[tuple[tuple[int, int], TraceFile]]] = {}
    for base, traces in _by_subgraph(find_traces(folder), unmatched).items():
        table = tables[max(tables, key=lambda path: _fitness(graph, names, base, traces, path, tables[path]))]
        for trace in traces:
            stated = table.get(trace.data_id)
            tensor, rank = _tensor_behind(graph, names, stated) if stated else (None, 0)
            if tensor is None:
                reason = f"the model has no tensor {stated!r}" if stated else f"{LAYER_INFO} has no id {trace.data_id}"
                unmatched[trace.path.name] = reason
            elif graph.type(tensor).size not in (None, math.prod(trace.shape)) and rank < 2:
                unmatched[trace.path.name] = f"{stated!r} is a layer that the importer added"
            else:
                is_sized = graph.type(tensor).size in (None, math.prod(trace.shape))
                candidates.setdefault(tensor, []).append(((rank if is_sized else -1, trace.data_id), trace))
    files = {}
    for tensor, rivals in candidates.items():
        files[tensor] = max(rivals, key=lambda rival: rival[0])[1]
        _refuse_two_runs(files[tensor], [trace for _, trace in rivals])
        added = [trace for (rank, _), trace in rivals if rank < 1 and trace is not files[tensor]]
        unmatched.update({trace.path.name: f"the importer added this layer next to {tensor!r}" for trace in added})
    return Traces(files, unmatched)


def _files_in(places: Iterable[Path]) -> list[Path]:
    found = (path for place in places for path in (place.rglob("*") if place.is_dir() else [place]))
    return in_natural_order(path for path in found if path.is_file() and not is_clutter(path))


def _by_subgraph(traces: list[TraceFile], unmatched: dict[str, str]) -> dict[Path, list[TraceFile]]:
    """For each layer the best of its files: floats, which need no scale, before codes."""
    layers: dict[tuple[Path, int], list[TraceFile]] = {}
    for trace in traces:
        layers.setdefault((trace.path.parent / f"{trace.base}#", trace.data_id), []).append(trace)
    subgraphs: dict[Path, list[TraceFile]] = {}
    for (base, _), files in layers.items():
        if whole := [trace for trace in files if trace.is_whole]:
            subgraphs.setdefault(base, []).append(max(whole, key=lambda trace: trace.item_size))
        elif files[0].suffix == "_paded.y":
            unmatched[files[0].path.name] = "it keeps the buffer's padding; trace at a level that writes .y or floats"
        else:
            unmatched[files[0].path.name] = "its size does not fit the shape in its name; copy it again"
    return subgraphs


def _fitness(
    graph: Graph, names: TensorNames, base: Path, traces: list[TraceFile], listing: Path, table: dict[int, str]
) -> tuple[bool, int, bool]:
    """How well a listing fits one subgraph's traces: by its name, by the layers' sizes, and by its folder."""
    stem = re.sub(rf"[._]?(tidl_net)?(\.bin)?[._]?{LAYER_INFO}$", "", listing.name)
    is_named = bool(stem) and re.search(rf"(^|trace_|(?<!\d)_){re.escape(stem)}_(C7x_\d+_)?#", base.name) is not None
    tensors = [_tensor_behind(graph, names, table.get(trace.data_id, ""))[0] for trace in traces]
    sized = sum(graph.type(tensor or "").size == math.prod(trace.shape) for tensor, trace in zip(tensors, traces))
    return is_named, sized, listing.is_relative_to(base.parent)


def _tensor_behind(graph: Graph, names: TensorNames, stated: str) -> tuple[str | None, int]:
    """The tensor, and how sure it is that this layer holds its value. A renamed layer serves when no other does."""
    # `a__1` must not be taken for a tensor `a_1`.
    renamed = None if stated in graph.types else _RENAMED.fullmatch(stated)
    if not (renamed and renamed[2].startswith("__")) and (tensor := names.find(stated)):
        return tensor, 2
    suffixes = []
    while renamed:
        suffixes.append(renamed[2])
        if tensor := names.find(renamed[1]):
            # The first layers read an input after its conversion.
            is_converted = set(suffixes) <= {"_netFormat", "_original"}
            return tensor, 3 if suffixes == ["_netFormat"] and tensor in graph.inputs else int(is_converted)
        renamed = _RENAMED.fullmatch(renamed[1])
    return None, 0


def _refuse_two_runs(chosen: TraceFile, rivals: list[TraceFile]) -> None:
    for other in rivals:
        if other.path.name == chosen.path.name and other is not chosen and chosen.data_id > 1:
            raise InputError(
                f"{chosen.path.parent} and {other.path.parent} both hold {chosen.path.name}. Give one run only."
            )
