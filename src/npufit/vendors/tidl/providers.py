"""TIDL through TI's ONNX Runtime, or its TFLite delegate: one process compiles and calibrates, and another emulates."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from npufit.errors import InputError, ToolchainError, first_line
from npufit.graph import Array, Graph
from npufit.numerics.data.arrays import read_npz, write_npz
from npufit.rules.target import Target
from npufit.toolchain.interface import Outcome
from npufit.toolchain.process import Finished
from npufit.toolchain.programs import Job, Samples, choice, find_program, in_own_shape
from npufit.vendors.tidl import worker
from npufit.vendors.tidl.adapter import Tidl, is_prequantized

_ARTIFACTS, _OUTPUTS, _TRACES = "artifacts", "outputs.npz", "tidl_trace*"
_DELEGATES = {
    "TIDLCompilationProvider": "{tools}/tidl_model_import_tflite.so",
    "TIDLExecutionProvider": "libtidl_tfl_delegate.so",
}
_OPTIMIZER_RULES = "tidl-optimizer-"
_VERDICTS, _FLOAT_TRACES = 1, 4  # debug levels
# The provider prints this when it cannot load its library, and then crashes whatever the model.
_NO_LIBRARY = re.compile(r"^Error - +(.*\.so\b.*)", re.MULTILINE)
_REJECTED = re.compile(r"\bERROR ?: *(.+)|^EP Error (.+)", re.MULTILINE)


class OnnxRuntimeTidl(Tidl):
    other_formats = ("tflite",)

    def __init__(self, target: Target, time_limit: float, options: Mapping[str, str]) -> None:
        super().__init__(target, time_limit, options)
        python = options.get("python") or os.environ.get("NPUFIT_TIDL_PYTHON") or "python3"
        self._python = find_program([python], f"{python!r} cannot be run. Name TI's with --tool-option python=PATH.")
        self._trace_folder = Path(options.get("trace-folder", "/tmp")).expanduser()
        if "trace-folder" in options and not self._trace_folder.is_dir():
            raise InputError(f"The trace-folder {self._trace_folder} does not exist. Name the one that TIDL writes to.")
        # TI's examples leave the optimiser on. A profile without its rules says that the user's session does not.
        is_on = any(rule.id.startswith(_OPTIMIZER_RULES) for rule in target.rules)
        self._optimization = choice(options, "optimization", ("all", "none") if is_on else ("none", "all"))
        self.implied_options = {"optimization": "none"} if self._optimization == "none" else {}
        # The TDA4VM cannot compute with the scales of a TFLite file.
        self._takes_file_scales = target.scheme.per_channel
        # The installed tools may be of another release than the assumed one, and know their own default.
        is_default = not target.release or target.firmware in ("", *target.release.firmware[:1])
        self._firmware = {} if is_default else {"advanced_options:c7x_firmware_version": target.firmware}

    def _run_programs(self, graph: Graph, samples: Samples, job: Job, dump_layers: bool) -> Iterator[Outcome]:
        frames = self.calibration_frames(graph, samples)
        options = self._options(graph, len(frames))
        subgraphs = self._compile(graph, job, {"debug_level": _VERDICTS} | options, frames)
        if not samples:
            yield Outcome("ok")
        is_traced, traces = dump_layers and subgraphs > 0, job.folder / "traces"
        options |= {"debug_level": _FLOAT_TRACES if is_traced else 0}
        # A process for each sample: every inference writes its traces under the same names.
        for feeds in job.each(samples):
            with _collecting(self._trace_folder, traces) if is_traced else nullcontext():
                emulated = self._run(graph, job, "TIDLExecutionProvider", options, [feeds])
            self.require_network(job.require(emulated).log)
            outputs = _read_outputs(graph, job.folder / _OUTPUTS)
            layers = self.take_layers(graph, traces, job.folder / _ARTIFACTS) if is_traced else None
            yield Outcome("ok", outputs=outputs, layers=layers)

    def _compile(self, graph: Graph, job: Job, options: Mapping[str, object], frames: Samples) -> int:
        """Write the artifacts, and return how many subgraphs they hold."""
        artifacts = job.folder / _ARTIFACTS
        artifacts.mkdir()
        self.write_model(graph, job.folder)
        compiled = self._run(graph, job, "TIDLCompilationProvider", options, frames)
        job.reading = reading = self.read_reports(compiled.log, artifacts)
        listed = None if reading is None or reading.groups is None else len(reading.groups)
        written = len(list(artifacts.glob("*_tidl_net.bin")))
        is_written = listed is not None and written >= listed
        # 10.0 crashes on its way out, after the last frame has run.
        if not (is_written and (job.folder / _OUTPUTS).exists()):
            job.require(compiled)
        if not is_written:  # without its list of nodes TIDL would run all of the model on the CPU, and end well
            lacks = "allowedNode.txt" if listed is None else f"{listed - written} of its {listed} networks"
            raise ToolchainError(f"TIDL's compiler ended well but did not write {lacks}. Check its version.")
        return listed or 0

    def _options(self, graph: Graph, frames: int) -> dict[str, object]:
        return {
            "platform": "J7",
            "version": "7.2",
            "ti_internal_nc_flag": 1601,
            "tensor_bits": self.bits,
            "accuracy_level": 0,
            "advanced_options:calibration_iterations": 1,
            "advanced_options:add_data_convert_ops": 3,
            **self._scales_option(graph),
            **self._firmware,
            **self.passed_on,
            "tidl_tools_path": str(self.tools),
            "artifacts_folder": _ARTIFACTS,
            "advanced_options:calibration_frames": frames,  # the artifacts appear only after this many runs
        }

    def _scales_option(self, graph: Graph) -> dict[str, int]:
        if graph.source.imported is None:
            return {"advanced_options:prequantized_model": 1} if is_prequantized(graph) else {}
        is_kept = self._takes_file_scales and any(op.is_quantized for op in graph.ops())
        return {"advanced_options:quantization_scale_type": 3} if is_kept else {}

    def _run(self, graph: Graph, job: Job, provider: str, options: Mapping[str, object], frames: Samples) -> Finished:
        if graph.source.imported:
            provider = _DELEGATES[provider].format(tools=self.tools)
        else:
            options = {**options, "optimization": self._optimization}
        (job.folder / _OUTPUTS).unlink(missing_ok=True)
        (job.folder / "options.json").write_text(json.dumps(options, ensure_ascii=False), "utf-8", "surrogateescape")
        archives = [f"inputs{index}.npz" for index in range(len(frames))]
        for archive, frame in zip(archives, frames):
            write_npz(job.folder / archive, {name: frame[name] for name in graph.inputs})
        # Beside our modules it would import them in the place of others of the same name.
        script = shutil.copy(worker.__file__, job.folder)
        # Without -u, what TI's libraries have printed is lost when they crash.
        finished = job.attempt(self._python, "-u", script, provider, *archives, env=self.env)
        is_missing = finished.status == worker.MISSING
        cause = (_REJECTED if is_missing else _NO_LIBRARY).search(finished.log) if finished.status else None
        if cause:
            raise ToolchainError(
                f"{provider} did not start: {first_line(cause[cause.lastindex or 0])}. Check the options, and that "
                f"{self.tools} and {self._python} are of one release. See docs/toolchains.md."
            )
        if is_missing:
            raise ToolchainError(
                f"{self._python} has no working {provider}. Name the interpreter of edgeai-tidl-tools with "
                "--tool-option python=PATH. See docs/toolchains.md."
            )
        return finished


def _read_outputs(graph: Graph, path: Path) -> dict[str, Array]:
    try:
        arrays = read_npz(path)
        return {name: in_own_shape(graph, name, arrays[f"arr_{at}"]) for at, name in enumerate(graph.outputs)}
    except (InputError, KeyError) as error:
        raise ToolchainError("TIDL's emulation ended well but left outputs unwritten. Check its version.") from error


@contextmanager
def _collecting(shared: Path, own: Path) -> Iterator[None]:
    """TIDL writes its traces under fixed names in a shared folder. The user's earlier ones are set aside meanwhile."""
    own.mkdir()
    aside = Path(tempfile.mkdtemp(prefix="npufit-earlier-traces-", dir=shared))
    try:
        for path in [path for path in shared.glob(_TRACES) if path.is_file()]:
            with suppress(OSError):  # another user's, which TIDL cannot write over either
                path.rename(aside / path.name)
        others = set(shared.glob(_TRACES))
        try:
            yield
        finally:
            for path in set(shared.glob(_TRACES)) - others:
                shutil.move(path, own)
    finally:
        for path in list(aside.iterdir()):
            path.rename(shared / path.name)
        aside.rmdir()
