"""--runner: any command that reads a model and an .npz of inputs, and writes an .npz of outputs."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar, cast, get_args

import msgspec

from npufit.errors import InputError, ToolchainError, first_line
from npufit.graph import Array, Graph
from npufit.numerics.data.arrays import LazyArrays, lasting_npz_readers, write_npz
from npufit.numerics.data.names import Names
from npufit.numerics.samples import random_inputs
from npufit.rules.schema import Placement
from npufit.toolchain.interface import Outcome, Toolchain
from npufit.toolchain.messages import require_sound_setup
from npufit.toolchain.process import CommandTemplate, run_process

T = TypeVar("T")  # an array, or what reads it
_NUMBERED = re.compile(r"(arr|out|output)?_?\d*")  # a key that says no more than a position


class Runner(Toolchain):
    name = "runner"
    platform = "runner"
    other_formats = ("tflite",)

    def __init__(self, command: str, time_limit: float) -> None:
        super().__init__(time_limit)
        self._command = CommandTemplate(command, "--runner", ("model", "outputs"))

    def _call(self, graph: Graph, feeds: Mapping[str, Array] | None, scratch: Path, dump_layers: bool) -> Outcome:
        model, inputs, outputs = self.write_model(graph, scratch), scratch / "inputs.npz", scratch / "outputs.npz"
        placement = scratch / "placement.json"
        feeds = random_inputs(graph) if feeds is None else feeds
        write_npz(inputs, {name: feeds[name] for name in graph.inputs})
        # It starts in the user's folder, since the command may name its script by a relative path.
        arguments = self._command.filled(model=model, inputs=inputs, outputs=outputs, placement=placement)
        finished = run_process(arguments, self.time_limit)
        if failure := finished.failure(self.time_limit):
            return failure
        try:
            readers = lasting_npz_readers(outputs)
        except InputError as error:
            require_sound_setup(finished.log, set(), has_failed=True)
            said = "".join(f" It said: {first_line(line)}." for line in finished.log.strip().splitlines()[-1:])
            message = f"The runner ended well but left no readable .npz at {{outputs}}.{said} Check it."
            raise ToolchainError(message) from error
        has_dropped = graph.source.exposed and len(readers) < len(graph.outputs)
        arrays = LazyArrays((of_fewer_outputs if has_dropped else match_outputs)(graph, readers))
        return Outcome("ok", outputs=arrays, placement=read_placement(placement), log=finished.log)


def match_outputs(graph: Graph, arrays: Mapping[str, T]) -> dict[str, T]:
    """By name, also where it was made safe for a file. By position only where no key says that it is something else."""
    names = Names(graph.outputs)
    keys = {name: key for key in sorted(arrays, key=lambda key: key in graph.outputs) if (name := names.find(key))}
    missing, used = [name for name in dict.fromkeys(graph.outputs) if name not in keys], set(keys.values())
    spare = [key for key in arrays if key not in used]
    if missing and len(spare) != len(missing):
        raise ToolchainError(
            f"The toolchain gave {len(arrays)} outputs for a model with {len(graph.outputs)}, and none is called "
            f"{missing[0]!r}. It must give them all."
        )
    if all(map(_NUMBERED.fullmatch, spare)):
        spare.sort(key=lambda key: (len(key), key))
    for name, key in zip(missing, spare):
        # Beside names, only a numbered key goes by position, and not where those names may be numbers off by one.
        is_number = _NUMBERED.fullmatch(key) and (key.startswith("arr_") or not any(map(_NUMBERED.fullmatch, used)))
        is_position = is_number or (not used and key not in graph.types)
        if not is_position:
            raise ToolchainError(
                f"The toolchain gave no output {name!r}, and {key!r} is the name of something else. "
                "Key every output by its name, or none."
            )
        keys[name] = key
    return {name: arrays[keys[name]] for name in graph.outputs}


def of_fewer_outputs(graph: Graph, readers: Mapping[str, Callable[[], Array]]) -> dict[str, Callable[[], Array]]:
    """The outputs that can be told for sure, where a compiler has dropped some of the exposed tensors.

    Arrays without names keep their order, so one is known if its size leaves it a single place among the outputs.
    """
    if all(map(_NUMBERED.fullmatch, readers)) and not readers.keys() <= graph.output_set:
        keys = sorted(readers, key=lambda key: (len(key), key))
        sizes = [readers[key]().size for key in keys]
        own = len(graph.outputs) - len(graph.source.exposed)  # they come first
        exposed, found = graph.outputs[own:], {name: readers[key] for name, key in zip(graph.outputs[:own], keys)}
        earliest, latest = _places(graph, exposed, sizes[own:]), _places(graph, exposed[::-1], sizes[own:][::-1])[::-1]
        if len(earliest) < len(keys) - own or len(_places(graph, graph.outputs[:own], sizes[:own])) < own:
            return match_outputs(graph, readers)
        found |= {name: readers[key] for key, name, other in zip(keys[own:], earliest, latest) if name == other}
    else:
        names = Names(graph.outputs)
        ordered = sorted(readers, key=lambda key: key in graph.outputs)
        found = {name: readers[key] for key in ordered if (name := names.find(key))}
    return found if found.keys() >= graph.output_set - graph.source.exposed else match_outputs(graph, readers)


def _places(graph: Graph, outputs: Sequence[str], sizes: Sequence[int]) -> list[str]:
    """The first outputs that arrays of those sizes can be, in turn."""
    places: list[str] = []
    for name in outputs:
        if len(places) < len(sizes) and graph.type(name).size in (None, sizes[len(places)]):
            places.append(name)
    return places


def read_placement(path: Path) -> dict[str, Placement] | None:
    if not path.exists():
        return None
    try:
        stated = msgspec.convert(json.loads(path.read_bytes()), dict[str, str])  # in any Unicode encoding
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        raise ToolchainError(f"The runner's {{placement}} file is not valid: {first_line(error)}. Check it.") from error
    places = {name: place.strip().lower() for name, place in stated.items()}
    if unknown := set(places.values()) - set(get_args(Placement)):
        raise ToolchainError(f"The runner's placement {min(unknown)!r} is none of {', '.join(get_args(Placement))}.")
    return cast("dict[str, Placement]", places)
