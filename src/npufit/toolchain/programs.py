"""The base for a toolchain whose one call is several programs in a row."""

import shutil
import time
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from npufit.errors import InputError, ToolchainError
from npufit.graph import Array, Graph
from npufit.numerics.data.inputs import read_inputs
from npufit.numerics.samples import random_inputs
from npufit.toolchain.build import Reading, ReadOutcome, UnusableLogError
from npufit.toolchain.interface import OneBuildToolchain, Outcome
from npufit.toolchain.process import Finished, run_process

Own = TypeVar("Own", bound=Reading)
Samples = Sequence[Mapping[str, Array]]


class ProgramFailedError(Exception):
    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


class Job:
    """Runs one call's programs in its folder. Each sample has a time limit, which the first shares with the build."""

    def __init__(self, folder: Path, time_limit: float) -> None:
        self.folder, self.time_limit = folder, time_limit
        self.log = ""
        self.reading: Reading | None = None  # of the build's reports; every outcome carries it
        self._deadline = time.monotonic() + time_limit

    def each(self, samples: Samples) -> Iterator[Mapping[str, Array]]:
        """The samples in turn, each with the log as the build left it."""
        built = self.log
        for feeds in samples:
            yield feeds
            self.log, self._deadline = built, time.monotonic() + self.time_limit

    def attempt(
        self, *arguments: str | Path, env: Mapping[str, str] | None = None, folder: Path | None = None
    ) -> Finished:
        """Run a program whose exit status the caller judges. Running out of time ends the call."""
        left = max(self._deadline - time.monotonic(), 0.001)
        finished = run_process(arguments, left, folder=folder or self.folder, env=env)
        self.log += finished.log + "\n"
        if finished.status is None:
            self.require(finished)
        return finished

    def run(self, *arguments: str | Path, env: Mapping[str, str] | None = None) -> Finished:
        return self.require(self.attempt(*arguments, env=env))

    def require(self, finished: Finished) -> Finished:
        if failure := finished.failure(self.time_limit):
            raise ProgramFailedError(failure)
        return finished


class ProgramToolchain(OneBuildToolchain):
    def _build_and_run(self, graph: Graph, samples: Samples, scratch: Path, dump_layers: bool) -> Iterator[Outcome]:
        job = Job(scratch, self.time_limit)

        def completed(outcome: Outcome) -> Outcome:
            # The same failure must read the same in the next call's folder.
            outcome = replace(outcome, message=outcome.message.replace(f"{scratch}/", ""), log=job.log)
            return ReadOutcome.of(graph, outcome, job.reading)

        try:
            yield from map(completed, self._run_programs(graph, samples, job, dump_layers))
        except ProgramFailedError as failed:
            yield completed(failed.outcome)

    @abstractmethod
    def _run_programs(self, graph: Graph, samples: Samples, job: Job, dump_layers: bool) -> Iterator[Outcome]:
        """Yield an "ok" outcome for each sample, or one for the build alone. A failure raises ProgramFailedError."""


def read_build(
    texts: Mapping[str, str], read_file: Callable[[str, str], Own | None], combine: Callable[[list[Own]], Own]
) -> Own | None:
    """The files of a build that we started, by name. If they make no sense, the fault is not the user's."""
    try:
        readings = [reading for name, text in texts.items() if (reading := read_file(name, text))]
        whole = combine(readings) if readings else None
    except UnusableLogError as error:
        raise ToolchainError(f"The toolchain's reports cannot be read. {error.cause}. Check its version.") from error
    if whole:
        whole.build.gap = None  # how it ended is known from its exit status and its files
    return whole


def texts_of(paths: Iterable[Path]) -> dict[str, str]:
    return {path.name: path.read_text("utf-8", errors="replace") for path in paths}


def calibration_samples(graph: Graph, samples: Samples, given: str | None) -> Samples:
    """The data that the user has `given` fits only the whole model; a part of it is calibrated on its own inputs."""
    if given and _has_own_inputs(graph):
        return list(read_inputs(graph, [given]))
    return samples or [random_inputs(graph)]


def _has_own_inputs(graph: Graph) -> bool:
    if graph.source.imported:
        return True
    stated = {value.name for value in graph.source.header.graph.input}
    return set(graph.inputs) == stated - set(graph.source.listed_weights)


def in_own_shape(graph: Graph, name: str, array: Array) -> Array:
    """Vendors add axes of size 1. Any other difference is left for the comparison to find."""
    shape = graph.type(name).shape
    is_same = shape is not None and array.squeeze().shape == tuple(size for size in shape if size != 1)
    return array.reshape(shape or ()) if is_same else array


def check_options(options: Mapping[str, str], known: Collection[str], tool: str) -> None:
    if unknown := sorted(set(options) - set(known)):
        raise InputError(f"{tool} has no --tool-option {unknown[0]!r}. It takes {', '.join(known)}.")


def find_program(candidates: Sequence[str | Path], missing: str) -> Path:
    """The first candidate that can be run, by a path that holds in any folder. Links stay, as a venv's python needs."""
    for candidate in candidates:
        if found := shutil.which(Path(candidate).expanduser()):
            return Path(found).absolute()
    raise ToolchainError(f"{missing} See docs/toolchains.md.")


def choice(options: Mapping[str, str], key: str, allowed: Sequence[str]) -> str:
    """The first of `allowed` is the default."""
    value = options.get(key, allowed[0]).lower()
    if value not in allowed:
        raise InputError(f"--tool-option {key}={value} is not known. Choose {' or '.join(allowed)}.")
    return value
