"""Drives `stedgeai`: it analyses on any PC, and runs a model only on a board."""

import os
import re
import sys
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from npufit.errors import InputError, SetupError, ToolchainError
from npufit.graph import Array, Graph
from npufit.numerics.precision import in_real_numbers, stated_params
from npufit.rules.target import Target
from npufit.toolchain.interface import Outcome, Toolchain
from npufit.toolchain.messages import find_messages
from npufit.toolchain.process import split_command
from npufit.toolchain.programs import (
    Job,
    ProgramFailedError,
    ProgramToolchain,
    Samples,
    check_options,
    find_program,
    in_own_shape,
    read_build,
    texts_of,
)
from npufit.toolchain.text import last_match, tidy
from npufit.vendors.stedgeai import console, reports, vendor
from npufit.vendors.stedgeai.acuity.adapter import Acuity
from npufit.vendors.stedgeai.validation import read_validation

_OUTPUT = "st_ai_output"
_SYSTEM = {"win32": "windows", "darwin": "mac*"}.get(sys.platform, "linux")
_NO_BOARD = re.compile(r"HwIOError|E801|Invalid firmware|could not open port|Unable to bind", re.IGNORECASE)
_LOADED = re.compile(r"operation (achieved|did not achieve)")


class StEdgeAi(ProgramToolchain):
    name = console.TOOL
    known_options: tuple[str, ...] = ("stedgeai", "board", "arguments")
    other_formats = ("tflite",)
    setup = ""

    def __init__(self, target: Target, time_limit: float, options: Mapping[str, str]) -> None:
        super().__init__(time_limit)
        check_options(options, self.known_options, "stedgeai")
        root = os.environ.get("STEDGEAI_CORE_DIR")
        installed = sorted(Path(root).glob(f"Utilities/{_SYSTEM}/stedgeai*")) if root else []
        self.program = find_program(
            [options["stedgeai"]] if "stedgeai" in options else [*installed, "stedgeai"],
            "stedgeai cannot be found. Install ST Edge AI Core and set STEDGEAI_CORE_DIR, or give "
            f"--tool-option stedgeai=PATH.{self.setup}",
        )
        self.root = Path(root).absolute() if root else self.program.resolve().parent.parent.parent
        self.options, self.board = options, options.get("board")
        self._model = ""  # the name of the file of the current call
        self.platform = "board" if self.board else "compiler"
        self.extra = split_command(options.get("arguments", ""), "--tool-option arguments")

    @abstractmethod
    def _command(self, *, for_board: bool) -> str: ...

    @abstractmethod
    def _lacking(self, job: Job) -> str | None:
        """What a finished build always leaves, and this one did not."""

    @abstractmethod
    def _target_arguments(self) -> list[str]: ...

    def _load(self, job: Job) -> None:
        """Put what was built on the board, where `validate` does not do so itself."""

    def _run_programs(self, graph: Graph, samples: Samples, job: Job, dump_layers: bool) -> Iterator[Outcome]:
        if samples and not self.board:
            raise ToolchainError(
                "stedgeai runs a model only on a board. Name one with --tool-option board=..., "
                f"as docs/toolchains.md shows.{self.setup}"
            )
        self._model = self.write_model(graph, job.folder).name
        self.call(job, self._command(for_board=bool(samples)))
        # Up to 2.2 `validate` writes over c_info.json, so it is read now.
        output = job.folder / _OUTPUT
        texts = texts_of(sorted([*output.glob("*_report.txt"), *output.glob("*.json")]))
        job.reading = self._read(texts | {"the log": job.log})
        if lacking := self._lacking(job):
            raise ToolchainError(f"stedgeai ended well but wrote no {lacking}. Check its version.")
        if not samples:
            yield Outcome("ok")
            return
        self._load(job)
        outputs = self._validate(graph, samples, job)
        job.reading = reading = self._read(texts | {"the log": job.log})
        if reading and reading.timed_another_build:  # which may well give the same outputs
            raise ToolchainError("The epochs that the board ran are not those that were built. Load it again.")
        yield from (Outcome("ok", outputs=one) for one in outputs)

    def call(self, job: Job, command: str, *arguments: str) -> None:
        folders = ("--name", "network", "--output", _OUTPUT, "--workspace", "st_ai_ws")
        finished = job.attempt(
            self.program, command, "-m", self._model, *folders, *self.extra, *arguments, *self._target_arguments()
        )
        log = tidy(finished.log)
        self.version = console.read_console(log).version or self.version
        failure = finished.failure(self.time_limit)
        if failure is None:
            return
        if command == "validate" and _NO_BOARD.search(log):
            # A board that stops answering within a run may have hung on the model.
            raise (ToolchainError if "read timeout" in log else SetupError)(
                f"stedgeai cannot reach the board {self.board}: {failure.message}. Check the connection."
            )
        if "wstring_convert" in log and not str(job.folder).isascii():
            raise ToolchainError(f"ST's compiler cannot read the path {job.folder}. Set TMPDIR to one in ASCII.")
        causes = [
            message for message in find_messages(log, vendor) if message.is_crash and message.id.startswith("st-")
        ]
        if causes and not failure.signal:
            is_crash = command == "validate" or "signo=" in log
            failure = replace(failure, status="crash" if is_crash else "refused", message=causes[0].text)
        raise ProgramFailedError(failure)

    def _validate(self, graph: Graph, samples: Samples, job: Job) -> list[dict[str, Array]]:
        """Run all samples as one batch, and return the outputs of each."""
        batches = [_batch([np.asarray(feeds[name]) for feeds in samples]) for name in graph.inputs]
        vendor.write_inputs(batches, job.folder / "inputs.npz")
        self.call(job, "validate", "--mode", "target", "-d", str(self.board), "-vi", "inputs.npz")
        try:
            saved = read_validation(job.folder / _OUTPUT / "network_val_io.npz")
        except InputError as error:
            raise ToolchainError("stedgeai validate ended well but saved no outputs. Check its version.") from error
        if len(saved.outputs) != len(graph.outputs):
            raise ToolchainError(
                f"The board gave {len(saved.outputs)} outputs for {len(graph.outputs)}. Load it again."
            )
        outputs: list[dict[str, Array]] = [{} for _ in samples]
        for name, array in zip(graph.outputs, saved.outputs):
            size = graph.type(name).size
            if len(array) % len(samples) or (size is not None and array.size != size * len(samples)):
                raise ToolchainError(
                    f"The board's {name!r} has the shape {array.shape}, which does not fit {len(samples)} samples of "
                    "this model. Load it again, and leave -b out of --tool-option arguments."
                )
            for own, part in zip(outputs, np.split(_as_stated(graph, name, array), len(samples))):
                own[name] = in_own_shape(graph, name, part)
        return outputs

    def _read(self, texts: Mapping[str, str]) -> reports.StReading | None:
        reading = read_build(texts, reports.read_file, reports.combine)
        if reading:
            reading.is_own = True
            reading.build.accuracy = []  # the outputs themselves are at hand
        return reading


class NeuralArt(StEdgeAi):
    """The STM32N6."""

    known_options = (*StEdgeAi.known_options, "profile", "loader", "build-config")
    float_precision = "float32"

    def _target_arguments(self) -> list[str]:
        name, separator, file = self.options.get("profile", "").partition("@")
        profile = f"{name}@{Path(file).expanduser().absolute()}" if separator else name
        return ["--target", "stm32n6", "--st-neural-art", *filter(None, [profile])]

    def _command(self, *, for_board: bool) -> str:
        return "generate" if for_board else "analyze"

    def _lacking(self, job: Job) -> str | None:
        return None if job.reading and job.reading.is_complete else "whole table of epochs"

    def _load(self, job: Job) -> None:
        loader = Path(self.options.get("loader", self.root / "scripts/N6_scripts/n6_loader.py")).expanduser().absolute()
        if not loader.is_file():
            raise ToolchainError(f"ST's {loader} is not there. Name it with --tool-option loader=PATH.")
        python = find_program([self.program.with_name("python"), sys.executable], "No Python can run n6_loader.py.")
        network = job.folder / _OUTPUT / "network.c"
        arguments = ("-nf", str(network), "--build-config", self.options.get("build-config", "N6-DK"))
        try:
            loaded = job.attempt(python, loader, *arguments, folder=loader.parent)
            failure = loaded.failure(self.time_limit)
            # It may try twice, and reports on each attempt.
            admission = "the loader says so" if last_match(_LOADED, loaded.log) == "did not achieve" else None
            cause = failure.message if failure else admission
        except ProgramFailedError as late:
            cause = late.outcome.message
        if cause:
            raise ToolchainError(
                f"The board was not loaded ({cause}), so validating would measure its previous model. "
                f"Check the board and {loader.with_name('config.json')}."
            )


class Stm32Mpu(StEdgeAi):
    """The STM32MP25 and MP23. Their compiler reports no placement."""

    float_precision = "float16"
    setup = " Or use VeriSilicon's emulator, with --tool-option acuity=PYTHON."

    def _target_arguments(self) -> list[str]:
        return ["--target", "stm32mp25"]

    def _command(self, *, for_board: bool) -> str:
        return "generate"

    def _lacking(self, job: Job) -> str | None:
        return None if any(path.stat().st_size for path in job.folder.rglob("*.nb")) else ".nb file"


def _stm32mp2(target: Target, time_limit: float, options: Mapping[str, str]) -> Toolchain:
    """Acuity when the user names its environment. An option for `stedgeai` outranks the environment variable."""
    python = options.get("acuity") or os.environ.get("NPUFIT_ACUITY", "")
    if "acuity" in options or (python and not options):
        check_options(options, ("acuity",), "Acuity")
        return Acuity(time_limit, python, quantize=target.precision == "int8")
    return Stm32Mpu(target, time_limit, options)


def _vsinpu(target: Target, time_limit: float, options: Mapping[str, str]) -> Toolchain:
    raise ToolchainError("The VSINPU provider runs only on the board. Reach it with --runner; see docs/toolchains.md.")


TOOLCHAINS: dict[str, Callable[[Target, float, Mapping[str, str]], Toolchain]] = {
    "stm32n6": NeuralArt,
    "stm32mp2": _stm32mp2,
    "vsinpu": _vsinpu,
}


def _batch(arrays: list[Array]) -> Array:
    """ST's first axis counts the samples, in the place of a batch of 1."""
    return np.concatenate(arrays) if arrays[0].shape[:1] == (1,) else np.stack(arrays)


def _as_stated(graph: Graph, name: str, array: Array) -> Array:
    """Real numbers or integer values, whichever the model's output holds."""
    quant = stated_params(graph, name)
    if (graph.type(name).dtype or np.dtype(np.float32)).kind == "f":
        return in_real_numbers(array, quant)
    # The reader has applied the scale in ST's CSV header.
    return quant.quantize(array) if quant and array.dtype.kind == "f" else array
