"""What both ways into TIDL share: the tools folder, the bit width, calibration data and reading the build."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from npufit.errors import InputError, ToolchainError
from npufit.graph import Array, Graph
from npufit.rules.target import Target
from npufit.toolchain.interface import Outcome
from npufit.toolchain.messages import known_messages
from npufit.toolchain.programs import (
    ProgramFailedError,
    ProgramToolchain,
    Samples,
    calibration_samples,
    read_build,
    texts_of,
)
from npufit.vendors.tidl import console, reports, vendor
from npufit.vendors.tidl.traces import read_traces

_BITS = {"int8": 8, "int16": 16, "float32": 32}
_SOCS = ("am68pa", "am68a", "am69a", "am62a", "am67a")  # what TI's tools call the chips
_OWN_OPTIONS = ("flow", "optimization", *vendor.private_options)
_LISTINGS = ("allowedNode.txt", "onnxrtMetaData.txt", "graphvizInfo.txt")


class Tidl(ProgramToolchain):
    name = console.TOOL
    platform = "emulator"
    dumps_layers = True

    def __init__(self, target: Target, time_limit: float, options: Mapping[str, str]) -> None:
        """Options that are not ours are TI's own, and are passed on."""
        super().__init__(time_limit)
        self.float_precision = target.precision or "int8"
        if self.float_precision not in _BITS:
            raise InputError(f"TIDL does not compute in {target.precision}. Choose --precision int8, int16 or float32.")
        self.bits = _BITS[self.float_precision]
        tools = options.get("tools") or os.environ.get("TIDL_TOOLS_PATH")
        if not tools or not Path(tools).expanduser().is_dir():
            raise ToolchainError(
                f"TI's tools are not {f'in {tools}' if tools else 'set up'}. Install edgeai-tidl-tools "
                "and set TIDL_TOOLS_PATH, or give --tool-option tools=FOLDER. See docs/toolchains.md."
            )
        self.tools = Path(tools).expanduser().absolute()
        names = (target.device.name, *target.device.aliases) if target.device else ()
        libraries = filter(None, (str(self.tools), os.environ.get("LD_LIBRARY_PATH")))
        self.env = {
            "SOC": next((name for name in names if name in _SOCS), ""),
            "TIDL_TOOLS_PATH": str(self.tools),
            "LD_LIBRARY_PATH": os.pathsep.join(libraries),
            "TIDL_RT_ONNX_VARDIM": "1",
        }
        self.passed_on = {key: value for key, value in options.items() if key not in _OWN_OPTIONS}
        self._calibration = options.get("calibration")

    def calibration_frames(self, graph: Graph, samples: Samples) -> Samples:
        return calibration_samples(graph, samples, self._calibration)

    def read_reports(self, log: str, folder: Path) -> reports.TidlReading | None:
        texts = {"the log": log} | texts_of(path for name in _LISTINGS for path in folder.rglob(name))
        if reading := read_build(texts, reports.read_file, reports.combine):
            self.version = reading.build.version or self.version
        return reading

    def take_layers(self, graph: Graph, traces: Path, artifacts: Path) -> dict[str, Array]:
        """Read the traces of one sample, and delete them so that none can pass for the next sample's."""
        try:
            layers = dict(read_traces(graph, traces, [artifacts]))
        except InputError as error:
            raise ToolchainError(f"TIDL's layer traces cannot be read. {error}") from error
        if not layers:
            raise ToolchainError(
                "TIDL ended well but left no layer trace of this model. Check the room on the disk, and "
                "--tool-option trace-folder."
            )
        shutil.rmtree(traces)
        return layers

    def require_network(self, log: str) -> None:
        """When the network cannot be created the run goes on, ends well, and gives values near zero."""
        for message in known_messages(log, vendor):
            if message.id == "tidl-log-not-created":
                raise ProgramFailedError(Outcome("crash", message.text))


def is_prequantized(graph: Graph) -> bool:
    """TIDL refuses every DequantizeLinear unless it is told so, even one that serves only a weight."""
    return any(node.op == "DequantizeLinear" for node in graph.nodes) or any(op.is_quantized for op in graph.ops())
