"""ST Edge AI Core: its adapters, and the readers of its reports and validation files."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from npufit.plugins import SavedRun, Vendor

if TYPE_CHECKING:
    from npufit.graph import Array
    from npufit.rules.target import Target
    from npufit.toolchain.interface import Toolchain
    from npufit.vendors.stedgeai.reports import StReading


class StMicroelectronics(Vendor):
    private_options = ("stedgeai", "board", "loader", "acuity")
    known_logs = "ST Edge AI's reports, c_info.json and network.c"
    saved_run_file = "network_val_io.npz"
    input_file = "validation_inputs.npz"
    input_keys = ("m_inputs_{}", "c_inputs_{}", "m_inputs")
    output_keys = ("c_outputs_{}",)
    text_suffixes = (".tensor",)  # Acuity's
    compiled_formats = ((".nb", b"VPMN"),)

    def connect(self, target: Target, time_limit: float, options: Mapping[str, str]) -> Toolchain:
        from npufit.vendors.stedgeai.adapter import TOOLCHAINS

        return TOOLCHAINS[target.family_name](target, time_limit, options)

    def read_log(self, name: str, text: str) -> StReading | None:
        from npufit.vendors.stedgeai.reports import read_file

        return read_file(name, text)

    def logs_beside(self, path: Path) -> Sequence[Path]:
        from npufit.vendors.stedgeai.c_info import name_table_beside
        from npufit.vendors.stedgeai.network_c import networks_in

        return networks_in(path) if path.is_dir() else name_table_beside(path)

    def combine_logs(self, readings: Sequence[StReading], model: Path | None, sdk: str | None) -> StReading:
        from npufit.vendors.stedgeai.reports import combine

        return combine(readings, model, sdk)

    def read_saved_run(self, files: Sequence[Path]) -> SavedRun | None:
        from npufit.vendors.stedgeai.validation import find_validation, read_validation

        path = find_validation(files)
        return read_validation(path) if path else None

    def write_inputs(self, arrays: Sequence[Array], path: Path) -> None:
        from npufit.numerics.data.arrays import write_npz

        write_npz(path, {f"m_inputs_{at}": array for at, array in enumerate(arrays, 1)})


vendor = StMicroelectronics(__file__)
