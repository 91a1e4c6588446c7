"""What every command sees of a toolchain: one counted call that builds a model and may run it."""

import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from npufit.graph import Array, Graph, save
from npufit.rules.schema import Placement, Precision

DEFAULT_TIME_LIMIT = 600.0
Status = Literal["ok", "refused", "crash", "timeout"]
# "runner" is a user's command: we cannot see whether a board or an emulator is behind it.
# A "simulator" runs the graph as the compiler's front end leaves it, and not the compiled model.
Platform = Literal["emulator", "simulator", "board", "compiler", "runner"]


@dataclass(frozen=True)
class Outcome:
    """A refusal, a crash and a hang are results. Only a missing or broken toolchain raises ToolchainError."""

    status: Status
    message: str = ""  # the line that tells one failure from another
    signal: int | None = None
    exit_status: int | None = None  # of the program that failed
    outputs: Mapping[str, Array] = field(default_factory=dict)  # by the graph's output names, as the device gave them
    placement: Mapping[str, Placement] | None = None  # by the graph's node names; None when it does not say
    partitions: int | None = None
    reasons: Mapping[str, str] = field(default_factory=dict)  # why a node was refused, in the vendor's words
    layers: Mapping[str, Array] | None = None  # inner tensors by name, from a toolchain that dumps them itself
    log: str = ""


class Toolchain(ABC):
    name: str
    platform: Platform
    version: str = ""  # may be known only after the first call
    float_precision: Precision | None = None  # what it computes a float model in, where that is known
    run_note = ""  # what a run on it does and does not show, where `platform` does not say enough
    dumps_layers = False
    other_formats: tuple[str, ...] = ()  # of the model files that it reads besides ONNX

    def __init__(self, time_limit: float = DEFAULT_TIME_LIMIT) -> None:
        self.time_limit = time_limit
        self.calls = 0
        self.implied_options: dict[str, str] = {}  # tool options that the target stands for, which a reproducer needs

    def __call__(self, graph: Graph, feeds: Mapping[str, Array] | None, *, dump_layers: bool = False) -> Outcome:
        """Build `graph`, and run it on `feeds` unless they are None. Results are never reused between calls."""
        self.calls += 1
        with tempfile.TemporaryDirectory(prefix="npufit-") as scratch:
            return self._call(graph, feeds, Path(scratch), dump_layers and self.dumps_layers)

    def takes_own_file(self, graph: Graph) -> bool:
        """Whether `graph` is an imported file that this toolchain reads as it is."""
        file = graph.source.imported
        return file is not None and file.format in self.other_formats and not graph.source.pinned_inputs

    def given(self, graph: Graph) -> Graph:
        """The model as this toolchain gets it: the user's own file if it reads that as it is, and otherwise ONNX."""
        return graph if self.takes_own_file(graph) else graph.as_onnx()

    def write_model(self, graph: Graph, folder: Path) -> Path:
        if self.takes_own_file(graph) and (file := graph.source.imported):
            return Path(shutil.copyfile(file.file, folder / f"model.{file.format}"))
        save(graph.as_onnx(), folder / "model.onnx")
        return folder / "model.onnx"

    def run_samples(
        self, graph: Graph, samples: Sequence[Mapping[str, Array]], *, dump_layers: bool = False
    ) -> Iterator[Outcome]:
        """An outcome for each sample in turn, up to the first that is not "ok". Here each sample costs a call."""
        for feeds in samples:
            yield (outcome := self(graph, feeds, dump_layers=dump_layers))
            if outcome.status != "ok":
                return

    @abstractmethod
    def _call(self, graph: Graph, feeds: Mapping[str, Array] | None, scratch: Path, dump_layers: bool) -> Outcome: ...

    def close(self) -> None:  # noqa: B027  (most adapters keep nothing between calls)
        """End any child process that is kept between calls."""


class OneBuildToolchain(Toolchain):
    """Runs any number of samples on one build, which counts as one call."""

    def run_samples(
        self, graph: Graph, samples: Sequence[Mapping[str, Array]], *, dump_layers: bool = False
    ) -> Iterator[Outcome]:
        self.calls += 1
        with tempfile.TemporaryDirectory(prefix="npufit-") as scratch:
            yield from self._build_and_run(graph, samples, Path(scratch), dump_layers and self.dumps_layers)

    def _call(self, graph: Graph, feeds: Mapping[str, Array] | None, scratch: Path, dump_layers: bool) -> Outcome:
        return next(self._build_and_run(graph, [] if feeds is None else [feeds], scratch, dump_layers))

    @abstractmethod
    def _build_and_run(
        self, graph: Graph, samples: Sequence[Mapping[str, Array]], scratch: Path, dump_layers: bool
    ) -> Iterator[Outcome]:
        """An outcome for each sample, up to the first failure. With no samples, the outcome of the build alone.

        Each states the placement and the log. Its arrays must outlast `scratch`.
        """
