"""Two toolchains that only say whether a model fails: the user's --check command, and a person at a board."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Literal

from npufit.device.piece import Piece, plain_arrays
from npufit.errors import InputError
from npufit.graph import Array, Graph, save
from npufit.numerics.data.arrays import write_npz
from npufit.toolchain.interface import Outcome, Toolchain
from npufit.toolchain.process import CommandTemplate, run_process

Presence = Literal["shows", "gone", "other"]  # of the fault; "other" is a failure of another kind
_OUTCOMES_OF_PERSON = {"shows": Outcome("crash"), "gone": Outcome("ok"), "other": Outcome("refused")}


class UserCheck(Toolchain):
    """It gives no outputs. "crash" is a failure that may be the fault, and "refused" one that is known not to be."""

    platform = "runner"
    reads_inputs = True


class CheckCommand(UserCheck):
    """The user's command, which exits non-zero while the fault is there."""

    name = "check"
    other_formats = ("tflite",)

    def __init__(self, command: str, time_limit: float) -> None:
        super().__init__(time_limit)
        self._command = CommandTemplate(command, "--check", ("model",))
        self.reads_inputs = self._command.uses("inputs") or self._command.uses("expected")

    def _call(self, graph: Graph, feeds: Mapping[str, Array] | None, scratch: Path, dump_layers: bool) -> Outcome:
        files = write_piece(Piece(graph, dict(feeds or {})), scratch, with_data=self.reads_inputs)
        if graph.source.files:  # no candidate has any: this is the user's own file, which is passed on as it is
            files["model"] = graph.source.files[0].absolute()
        finished = run_process(self._command.filled(**files), self.time_limit)
        return finished.failure(self.time_limit) or Outcome("ok")


class Person(UserCheck):
    """Someone who flashes each candidate by hand. `ask` is given the folder that holds it."""

    name = "person"

    def __init__(self, ask: Callable[[Path], Presence]) -> None:
        super().__init__()
        self._ask = ask

    def _call(self, graph: Graph, feeds: Mapping[str, Array] | None, scratch: Path, dump_layers: bool) -> Outcome:
        write_piece(Piece(graph, dict(feeds or {})), scratch)
        if (answer := self._ask(scratch)) not in _OUTCOMES_OF_PERSON:
            raise InputError(f'`ask` returned {answer!r}. It must return "shows", "gone" or "other".')
        return _OUTCOMES_OF_PERSON[answer]


def write_piece(piece: Piece, folder: Path, *, with_data: bool = True) -> dict[str, Path]:
    """Writes the same three files for a check as for the bundle, so that what was checked is what is stored."""
    files = {"model": folder / "model.onnx", "inputs": folder / "inputs.npz", "expected": folder / "expected.npz"}
    save(piece.graph, files["model"])
    if with_data:
        write_npz(files["inputs"], plain_arrays(piece.feeds))
        write_npz(files["expected"], plain_arrays(piece.expected or {}))
    return files
