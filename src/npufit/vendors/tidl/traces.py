"""TIDL's layer traces, matched to the model's tensors through layer_info.txt."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from pathlib import Path

import numpy as np

from npufit.errors import InputError
from npufit.files import read_text
from npufit.graph import Array, Graph
from npufit.numerics.alignment import from_file_layout
from npufit.numerics.data.arrays import ArrayReader, LazyArrays, read_bytes
from npufit.numerics.data.names import TensorNames
from npufit.numerics.data.paths import files_under
from npufit.text import without_colours
from npufit.vendors.tidl.artifacts import RENAMED

LAYER_INFO = "layer_info.txt"
_ENDING = r"_(\d{5,})x(\d{5,})(_float\.bin|\.y|_paded\.y)"
# TI's guides kept the 4-D form after the code had changed, so the fields tell the form and the SDK does not.
_FORMS = [
    re.compile(rf"(.*?)(\d{{4}})({sizes}){_ENDING}")
    for sizes in (r"_\d{4,5}_\d{4,5}_\d{5,}_\d{5,}", r"_\d{5,}_\d{5,}", r"_\d{5,}")
]
_ITEM_SIZES = {"_float.bin": (4,), ".y": (1, 2)}


class _Claim(IntEnum):
    """How sure it is that a layer holds a tensor's value. The surest one is read."""

    MISSHAPEN = 0
    RENAMED = 1
    CONVERTED = 2  # to or from the device's format
    NAMESAKE = 3
    CONVERTED_INPUT = 4  # the first layers read an input after its conversion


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
        """Floats, or integers. A .y file states neither sign nor scale, so its values come as unsigned."""
        dtype = np.dtype({1: "u1", 2: "<u2", 4: "<f4"}[int(self.item_size)])
        return read_bytes(self.path).view(dtype).reshape(self.shape)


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
    rows = [line.split() for line in without_colours(text).replace("\ufeff", "").splitlines()]
    rows = [row for row in rows if len(row) >= 3 and row[0].isdecimal() and row[1].isdecimal()]
    has_core_mode = all(len(row) > 3 and row[2].lstrip("-").isdecimal() for row in rows)
    names: dict[int, str] = {}
    for row in rows:
        # The closing data layer repeats id 0.
        names.setdefault(int(row[1]), " ".join(row[3 if has_core_mode else 2 :]))
    return names


def find_traces(folder: Path) -> list[TraceFile]:
    return [trace for path in files_under(folder) if (trace := parse_trace_name(path))]


def read_traces(graph: Graph, folder: Path, layer_info: Sequence[Path] = ()) -> LazyArrays:
    """The traces under `folder`. `layer_info` lists such files or folders that hold them; the default is `folder`."""
    nearby = files_under(*layer_info or [folder])
    listings = [path for path in nearby if path.name.endswith(LAYER_INFO) or path in layer_info]
    tables = {path: table for path in listings if (table := parse_layer_info(read_text(path)))}
    if not tables:
        raise InputError(
            f"TIDL numbers its traces, and no readable *{LAYER_INFO} is there to name them. "
            "Copy it from the artifacts' tempDir to the traces, or give that folder with --layer-info."
        )
    names = TensorNames(graph)
    unmatched: dict[str, str] = {}
    rivals: dict[str, list[tuple[_Claim, TraceFile]]] = {}
    for base, traces in _by_subgraph(find_traces(folder), unmatched).items():
        table = tables[max(tables, key=lambda path: _fitness(graph, names, base, traces, path, tables[path]))]
        for trace in traces:
            stated = table.get(trace.data_id)
            tensor, claim = _tensor_behind(graph, names, stated or "")
            if stated is None:
                unmatched[trace.path.name] = f"{LAYER_INFO} has no id {trace.data_id}"
            elif tensor is None:
                unmatched[trace.path.name] = f"the model has no tensor {stated!r}"
            elif graph.type(tensor).size in (None, math.prod(trace.shape)):
                rivals.setdefault(tensor, []).append((claim, trace))
            elif claim >= _Claim.NAMESAKE:
                rivals.setdefault(tensor, []).append((_Claim.MISSHAPEN, trace))
            else:
                unmatched[trace.path.name] = f"{stated!r} is a layer that the importer added"
    readers: dict[str, ArrayReader] = {}
    for tensor, claims in rivals.items():
        chosen = max(claims, key=lambda rival: (rival[0], rival[1].data_id))[1]
        _refuse_two_runs(chosen, [trace for _, trace in claims])
        readers[tensor] = partial(_as_ours, graph, tensor, chosen) if graph.source.imported else chosen.read
        added = [trace for claim, trace in claims if claim < _Claim.CONVERTED and trace is not chosen]
        unmatched.update({trace.path.name: f"the importer added this layer next to {tensor!r}" for trace in added})
    return LazyArrays(readers, unmatched)


def _as_ours(graph: Graph, tensor: str, trace: TraceFile) -> Array:
    """TIDL computes a TFLite model with the channels first, and only its data layers keep the file's layout."""
    array, shape = trace.read(), graph.type(tensor).shape
    assert graph.source.imported
    held = graph.source.imported.tensor_at.get(tensor)
    if shape is None or len(shape) != 4 or array.size != math.prod(shape):
        return array
    batch, height, width, channels = (shape[axis] for axis in (held and held.axes) or range(4))
    if array.shape[-3:] == (channels, height, width):
        array = np.moveaxis(array.reshape(batch, channels, height, width), 1, -1)
    return from_file_layout(graph, tensor, array) if held else array


def _by_subgraph(traces: list[TraceFile], unmatched: dict[str, str]) -> dict[Path, list[TraceFile]]:
    """For each layer the best of its files: floats, which need no scale, before integers."""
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


def _tensor_behind(graph: Graph, names: TensorNames, stated: str) -> tuple[str | None, _Claim]:
    # `a__1` must not be taken for a tensor `a_1`.
    renamed = None if stated in graph.types else RENAMED.fullmatch(stated)
    if not (renamed and renamed[2].startswith("__")) and (tensor := names.find(stated)):
        return tensor, _Claim.NAMESAKE
    suffixes = []
    while renamed:
        suffixes.append(renamed[2])
        if tensor := names.find(renamed[1]):
            if suffixes == ["_netFormat"] and tensor in graph.inputs:
                return tensor, _Claim.CONVERTED_INPUT
            return tensor, _Claim.CONVERTED if set(suffixes) <= {"_netFormat", "_original"} else _Claim.RENAMED
        renamed = RENAMED.fullmatch(renamed[1])
    return None, _Claim.RENAMED


def _refuse_two_runs(chosen: TraceFile, rivals: list[TraceFile]) -> None:
    for other in rivals:
        if other.path.name == chosen.path.name and other is not chosen and chosen.data_id > 1:
            raise InputError(
                f"{chosen.path.parent} and {other.path.parent} both hold {chosen.path.name}. Give one run only."
            )
