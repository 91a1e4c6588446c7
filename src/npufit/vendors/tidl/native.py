"""TIDL-RT without ONNX Runtime: TI's importer and PC inference programs. There is no CPU to fall back to."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from npufit.errors import InputError, ToolchainError, first_line
from npufit.graph import Array, Graph, save
from npufit.rules.schema import Placement
from npufit.rules.target import Target
from npufit.toolchain.interface import Outcome
from npufit.toolchain.process import Finished
from npufit.toolchain.programs import Job, ProgramFailedError, Samples, find_program
from npufit.vendors.tidl.adapter import Tidl, is_prequantized

_ELEMENT_TYPES = {"uint8": 0, "int8": 1, "uint16": 2, "int16": 3, "float32": 6}
_AXES = ("numBatches", "inDIM1", "inDIM2", "inNumChannels", "inHeight", "inWidth")
_ONNX, _RAW, _FLOAT_TRACES, _FLOAT_OUTPUT, _CONVERT_BOTH_ENDS = 2, 1, 3, 2, 3
_NETWORK, _BUFFERS = "tidl_net.bin", "tidl_io_1.bin"
_REFUSAL = re.compile(r"^.*(?:not sup+orted|unsupported).*$", re.IGNORECASE | re.MULTILINE)


class NativeTidl(Tidl):
    def __init__(self, target: Target, time_limit: float, options: Mapping[str, str]) -> None:
        super().__init__(target, time_limit, options)
        self._importer, self._emulator = (
            find_program([self.tools / name], f"{self.tools} has no {name}. Copy it there from TI's SDK.")
            for name in ("tidl_model_import.out", "PC_dsp_test_dl_algo.out")
        )

    def _run_programs(self, graph: Graph, samples: Samples, job: Job, dump_layers: bool) -> Iterator[Outcome]:
        folder, frames = job.folder, self.calibration_frames(graph, samples)
        _write_config(folder / "import.txt", self._import_settings(graph, len(frames)))
        save(graph, folder / "model.onnx")
        _write_raw(graph, folder / "calibration.bin", frames)
        imported = job.attempt(self._importer, "import.txt", env=self.env)
        reading = self.read_reports(imported.log, folder)
        if failure := self._import_failure(imported, folder):
            job.reading = reading
            raise ProgramFailedError(failure)
        placement: dict[str, Placement] = {op.name: "npu" for op in graph.ops()}
        built = Outcome("ok", placement=placement, partitions=1)
        if not samples:
            yield built
        # A process for each sample: every frame writes its traces under the same names.
        for feeds in job.each(samples):
            outputs = self._emulate(graph, feeds, job, dump_layers)
            layers = self.take_layers(graph, folder / "traces", folder) if dump_layers else None
            yield replace(built, outputs=outputs, layers=layers)

    def _emulate(self, graph: Graph, feeds: Mapping[str, Array], job: Job, dump_layers: bool) -> dict[str, Array]:
        folder = job.folder
        _write_raw(graph, folder / "inputs.bin", [feeds])
        (folder / "outputs.bin").unlink(missing_ok=True)  # the program can give up with exit status 0
        (folder / "traces").mkdir(exist_ok=True)
        settings = {
            "netBinFile": _NETWORK,
            "ioConfigFile": _BUFFERS,
            "inData": "inputs.bin",
            "outData": "outputs.bin",
            "inFileFormat": _RAW,
            "rawDataInElementType": _element_types(graph),
            "numFrames": 1,
            "writeOutput": _FLOAT_OUTPUT,
            "writeTraceLevel": _FLOAT_TRACES if dump_layers else 0,
            "traceDumpBaseName": "traces/layer_",
        }
        _write_config(folder / "infer.txt", settings)
        self.require_network(job.run(self._emulator, "s:infer.txt", env=self.env).log)
        return _read_outputs(graph, folder / "outputs.bin")

    def _import_settings(self, graph: Graph, frames: int) -> dict[str, object]:
        shapes = [_six_axes(graph, name) for name in graph.inputs]
        sizes = {axis: " ".join(str(shape[at]) for shape in shapes) for at, axis in enumerate(_AXES)}
        if all(shape[1:3] == (1, 1) for shape in shapes):  # 8.x knows four axes
            del sizes["inDIM1"], sizes["inDIM2"]
        return {
            "modelType": _ONNX,
            "numParamBits": self.bits,
            "numFeatureBits": self.bits,
            "inElementType": _element_types(graph),
            "rawDataInElementType": _element_types(graph),
            "inDataNorm": 0,
            **({} if self.bits == 32 else {"addDataConvertToNet": _CONVERT_BOTH_ENDS}),
            **({"preQuantizedModel": 1} if is_prequantized(graph) else {}),
            **sizes,
            "tidlStatsTool": f'"{self._emulator}"',
            "perfSimTool": f'"{self.tools / "ti_cnnperfsim.out"}"',
            "graphVizTool": f'"{self.tools / "tidl_graphVisualiser.out"}"',
            "perfSimConfig": f'"{self.tools / "device_config.cfg"}"',
            **self.passed_on,
            "inputNetFile": "model.onnx",
            "outputNetFile": _NETWORK,
            "outputParamsFile": _BUFFERS.removesuffix("1.bin"),
            "inDataNamesList": _name_list(list(graph.inputs)),
            "outDataNamesList": _name_list(list(graph.outputs)),
            "inData": "calibration.bin",
            "inFileFormat": _RAW,
            "numFrames": frames,
        }

    def _import_failure(self, imported: Finished, folder: Path) -> Outcome | None:
        """The importer can give up with exit status 0, so its files decide too."""
        failure = imported.failure(self.time_limit)
        has_errors = re.search(r"\b[1-9]\d* ERRORS", imported.log, re.IGNORECASE)
        if not failure and not has_errors and all((folder / name).exists() for name in (_NETWORK, _BUFFERS)):
            return None
        if (refusal := _REFUSAL.search(imported.log)) and not (failure and failure.signal):
            return Outcome("refused", first_line(refusal[0]))
        return failure or Outcome("refused", "the importer wrote no usable network")


def _six_axes(graph: Graph, name: str) -> tuple[int, ...]:
    """Right-aligned, except that the first of four axes is the batch."""
    shape = graph.type(name).shape
    if shape is None or len(shape) > len(_AXES):
        raise InputError(f"TIDL-RT needs a fixed shape of at most six axes for input {name!r}. Pin it with --shape.")
    return (shape[0], 1, 1, *shape[1:]) if len(shape) == 4 else (1,) * (len(_AXES) - len(shape)) + shape


def _element_types(graph: Graph) -> str:
    for name, known in graph.inputs.items():
        if str(known.dtype) not in _ELEMENT_TYPES:
            raise InputError(f"TIDL-RT reads no raw {known.dtype}, as in input {name!r}. Leave out flow=native.")
    return " ".join(str(_ELEMENT_TYPES[str(known.dtype)]) for known in graph.inputs.values())


def _name_list(names: list[str]) -> str:
    if odd := [name for name in names if re.search(r'[\s,"#=]', name) or not name.isprintable()]:
        raise InputError(f"TIDL-RT's configuration cannot hold the name {odd[0]!r}. Rename it, or drop flow=native.")
    return f'"{",".join(names)}"'


def _write_config(path: Path, settings: Mapping[str, object]) -> None:
    path.write_text("".join(f"{key} = {value}\n" for key, value in settings.items()), "utf-8", "surrogateescape")


def _write_raw(graph: Graph, path: Path, frames: Samples) -> None:
    """One file: all inputs of the first frame back to back, then those of the next."""
    with path.open("wb") as stream:
        for frame in frames:
            for name, known in graph.inputs.items():
                stream.write(np.asarray(frame[name], known.dtype).tobytes())


def _read_outputs(graph: Graph, path: Path) -> dict[str, Array]:
    sizes = [graph.type(name).size or 0 for name in graph.outputs]
    if not path.exists() or path.stat().st_size != 4 * sum(sizes):
        raise ToolchainError("TIDL-RT's output file does not have the size of the model's outputs. Check its version.")
    parts = np.split(np.fromfile(path, "<f4"), np.cumsum(sizes)[:-1])
    return {name: part.reshape(graph.type(name).shape or ()) for name, part in zip(graph.outputs, parts)}
