"""TIDL through TI's ONNX Runtime: one process compiles and calibrates, and another emulates."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from npufit.errors import InputError, ToolchainError
from npufit.graph import Array, Graph, save
from npufit.numerics.data.arrays import read_npz, write_npz
from npufit.targets.target import Target
from npufit.toolchains.process import Finished
from npufit.toolchains.seam import Outcome
from npufit.toolchains.steps import ReadOutcome, StepFailedError, Steps, find_program, in_own_shape
from npufit.toolchains.tidl import worker
from npufit.toolchains.tidl.adapter import Tidl

_TRACES = "tidl_trace*"
_VERDICTS, _FLOAT_TRACES = 1, 4  # debug levels


class OnnxRuntimeTidl(Tidl):
    def __init__(self, target: Target, time_limit: float, options: Mapping[str, str]) -> None:
        super().__init__(target, time_limit, options)
        python = options.get("python") or os.environ.get("NPUFIT_TIDL_PYTHON") or "python3"
        self._python = find_program([python], f"{python!r} cannot be run. Name TI's with --tool-option python=PATH.")
        self._trace_folder = Path(options.get("trace-folder", "/tmp")).expanduser()
        if "trace-folder" in options and not self._trace_folder.is_dir():
            raise InputError(f"The trace-folder {self._trace_folder} does not exist. Name the one that TIDL writes to.")
        # The installed tools may be of another release than the assumed one, and know their own default.
        is_default = not target.release or target.firmware in ("", *target.release.firmware[:1])
        self._firmware = {} if is_default else {"advanced_options:c7x_firmware_version": target.firmware}

    def _steps(self, graph: Graph, feeds: Mapping[str, Array] | None, steps: Steps, dump_layers: bool) -> Outcome:
        artifacts, traces = steps.folder / "artifacts", steps.folder / "traces"
        artifacts.mkdir()
        save(graph, steps.folder / "model.onnx")
        frames = self.calibration_frames(graph, feeds)
        options = self._options(graph, artifacts, len(frames))
        compiled = self._run(graph, steps, "TIDLCompilationProvider", {"debug_level": _VERDICTS} | options, frames)
        reading = self.read_reports(compiled.log, artifacts)
        failure = compiled.failure(self.time_limit)
        # 10.0 crashes on its way out, after the last subgraph is written.
        written = len(list(artifacts.glob("*_tidl_net.bin")))
        is_written = failure and failure.signal and reading and 0 < written == reading.account.partitions
        if failure and not (is_written and (steps.folder / "outputs.npz").exists()):
            return ReadOutcome.of(graph, failure, reading)
        if feeds is None:
            return ReadOutcome.of(graph, Outcome("ok"), reading)

        (steps.folder / "outputs.npz").unlink()
        options |= {"debug_level": _FLOAT_TRACES if dump_layers else 0}
        try:
            with _collecting(self._trace_folder, traces) if dump_layers else nullcontext():
                emulated = self._run(graph, steps, "TIDLExecutionProvider", options, [feeds])
            self.require_network(steps.require(emulated).log)
        except StepFailedError as failed:
            return ReadOutcome.of(graph, failed.outcome, reading)
        arrays = read_npz(steps.folder / "outputs.npz")
        outputs = {name: in_own_shape(graph, name, arrays[f"arr_{at}"]) for at, name in enumerate(graph.outputs)}
        layers = self.read_layers(graph, traces, artifacts) if dump_layers and written else None
        return ReadOutcome.of(graph, Outcome("ok", outputs=outputs, layers=layers), reading)

    def _options(self, graph: Graph, artifacts: Path, frames: int) -> dict[str, object]:
        is_quantized = any(op.is_quantized for op in graph.ops())
        return {
            "platform": "J7",
            "version": "7.2",
            "ti_internal_nc_flag": 1601,
            "tensor_bits": self.bits,
            "accuracy_level": 0,
            "advanced_options:calibration_iterations": 1,
            "advanced_options:add_data_convert_ops": 3,
            **({"advanced_options:prequantized_model": 1} if is_quantized else {}),
            **self._firmware,
            **self.passed_on,
            "tidl_tools_path": str(self.tools),
            "artifacts_folder": str(artifacts),
            "advanced_options:calibration_frames": frames,  # the artifacts appear only after this many runs
        }

    def _run(
        self,
        graph: Graph,
        steps: Steps,
        provider: str,
        options: Mapping[str, object],
        frames: list[Mapping[str, Array]],
    ) -> Finished:
        archives = [f"inputs{index}.npz" for index in range(len(frames))]
        for archive, frame in zip(archives, frames):
            write_npz(steps.folder / archive, {name: frame[name] for name in graph.inputs})
        # Beside our modules it would import them in the place of others of the same name.
        script = shutil.copy(worker.__file__, steps.folder)
        finished = steps.attempt(self._python, script, provider, json.dumps(options), *archives, env=self.env)
        if finished.status == worker.MISSING:
            raise ToolchainError(
                f"{self._python} has no working {provider}. Name the interpreter of edgeai-tidl-tools with "
                "--tool-option python=PATH. See docs/toolchains.md."
            )
        return finished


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
