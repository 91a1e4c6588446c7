"""TI's TIDL: its adapters, and the readers of its logs, artifacts and traces."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from npufit.plugins import Vendor

if TYPE_CHECKING:
    from npufit.graph import Array, Graph
    from npufit.numerics.data.arrays import LazyArrays
    from npufit.rules.target import Target
    from npufit.toolchain.interface import Toolchain
    from npufit.vendors.tidl.reports import TidlReading


class TexasInstruments(Vendor):
    private_options = ("tools", "python", "calibration", "trace-folder")
    known_logs = "TIDL's logs and artifacts"
    input_file = "inputs.bin"

    def connect(self, target: Target, time_limit: float, options: Mapping[str, str]) -> Toolchain:
        from npufit.toolchain.programs import choice
        from npufit.vendors.tidl.native import NativeTidl
        from npufit.vendors.tidl.providers import OnnxRuntimeTidl

        is_native = choice(options, "flow", ("onnxruntime", "native")) == "native"
        return (NativeTidl if is_native else OnnxRuntimeTidl)(target, time_limit, options)

    def read_log(self, name: str, text: str) -> TidlReading | None:
        from npufit.vendors.tidl.reports import read_file

        return read_file(name, text)

    def combine_logs(self, readings: Sequence[TidlReading], model: Path | None, sdk: str | None) -> TidlReading:
        from npufit.vendors.tidl.reports import combine

        return combine(readings)

    def read_traces(self, graph: Graph, folder: Path, layer_info: Sequence[Path]) -> LazyArrays | None:
        from npufit.vendors.tidl.traces import find_traces, read_traces

        return read_traces(graph, folder, layer_info) if find_traces(folder) else None

    def write_inputs(self, arrays: Sequence[Array], path: Path) -> None:
        path.write_bytes(b"".join(array.tobytes() for array in arrays))


vendor = TexasInstruments(__file__)
