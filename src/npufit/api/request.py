"""The options that every function shares, and the model, target, samples and toolchain that they stand for."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict, get_args

from npufit.errors import InputError
from npufit.files import check_destination
from npufit.graph import Array, Graph, ModelSource, load
from npufit.targets.schema import Precision
from npufit.targets.target import Target, resolve
from npufit.toolchains.seam import DEFAULT_TIME_LIMIT, Toolchain

if TYPE_CHECKING:
    from npufit.numerics.reference import Feeds

File = str | os.PathLike[str]
Files = File | Sequence[File]
Names = str | Sequence[str]
Data = Files | Mapping[str, Array]

_CHECKED_BY_THEIR_WRITERS = ("learn", "reproducers", "heatmaps")  # folders, and a profile that may be an input too


class ModelOptions(TypedDict, total=False):
    shape: Mapping[str, Sequence[int]]
    precision: Precision | None
    profile: Files
    inputs: Data


class Versions(TypedDict, total=False):
    sdk: str | None
    firmware: str | None


class RunOptions(TypedDict, total=False):
    run: bool
    runner: str | None
    timeout: float | None
    tool_option: Mapping[str, str]
    tell: Callable[[str], None]  # gets a line now and then about what is being done


class OfflineOptions(ModelOptions, Versions, total=False):
    pass


class Options(ModelOptions, Versions, RunOptions, total=False):
    pass


def silent(*_: object) -> None:
    pass


def listed(values: Files) -> list[str]:
    """One value may stand for a list of them."""
    return [os.fspath(one) for one in ([values] if isinstance(values, str | os.PathLike) else values)]


def separated(values: Names) -> list[str]:
    """For names without commas or spaces, which may then separate them."""
    return [name for text in listed(values) for name in text.replace(",", " ").split()]


def paths(values: Files) -> list[Path]:
    return [Path(one) for one in listed(values)]


def optional_path(file: File | None) -> Path | None:
    return None if file is None else Path(file)


@dataclass
class Request:
    model: ModelSource | None
    target: str | None
    sdk: str | None = None
    firmware: str | None = None
    precision: Precision | None = None
    profile: Files = ()
    shape: Mapping[str, Sequence[int]] | None = None
    inputs: Data = ()
    run: bool = False
    runner: str | None = None
    timeout: float | None = None
    tool_option: Mapping[str, str] | None = None
    tell: Callable[[str], None] = silent
    other_paths: list[Path] = field(default_factory=list, init=False)  # for a page to hide, like those in `files`

    def __post_init__(self) -> None:
        if self.precision not in (None, *get_args(Precision)):
            raise InputError(
                f"There is no precision {self.precision!r}. Choose among {', '.join(get_args(Precision))}."
            )
        if not all(isinstance(one, str | None) for one in (self.target, self.sdk, self.firmware)):
            raise InputError('target, sdk and firmware are one string each, as in sdk="9.2".')
        if not all(size > 0 for sizes in (self.shape or {}).values() for size in sizes):
            raise InputError("shape takes sizes above 0, as in shape={'input': (1, 3, 224, 224)}.")
        if self.target and "@" in self.target:
            self.target, _, self.sdk = self.target.partition("@")

    @property
    def is_run(self) -> bool:
        return self.run or self.runner is not None

    @property
    def time_limit(self) -> float:
        return self.timeout or DEFAULT_TIME_LIMIT

    def resolve(self, *, required: bool = True) -> Target:
        if required and self.target is None and not self.profile:
            raise InputError("No target given. Add -t TARGET (`npufit targets` lists them) or --profile FILE.")
        return resolve(self.target, self.sdk, self.firmware, self.precision, paths(self.profile))

    @cached_property
    def graph(self) -> Graph:
        import onnx

        if not isinstance(self.model, str | os.PathLike | onnx.ModelProto):
            raise InputError("No model given. Name an ONNX file, or in Python pass a path or an onnx.ModelProto.")
        return load(self.model, self.shape)

    @cached_property
    def samples(self) -> "list[Feeds]":
        if not self.inputs:
            return []
        from npufit.numerics.data.inputs import read_inputs

        return read_inputs(self.graph, self.inputs if isinstance(self.inputs, Mapping) else listed(self.inputs))

    @cached_property
    def data_files(self) -> list[Path]:
        """The files of the model and of its samples."""
        if self.model is None:
            return []
        files = list(self.graph.source.files)
        if self.inputs and not isinstance(self.inputs, Mapping):
            from npufit.numerics.data.inputs import input_files

            files += input_files(self.graph, listed(self.inputs))
        return files

    @property
    def files(self) -> list[Path]:
        """Everything that is read, and so never written."""
        return [*self.data_files, *paths(self.profile)]

    def refuse_without_toolchain(self, **given: object) -> None:
        for name, value in {**given, "tool_option": self.tool_option}.items():
            if value and not self.is_run:
                raise InputError(f"--{name.replace('_', '-')} is for a real toolchain. Add --run or --runner.")

    def check_outputs(self, **outputs: File | None) -> None:
        """Refuses, before the work, two outputs at one path and an output that would land on an input."""
        taken: dict[Path, str] = {}
        for name, file in outputs.items():
            if file is None or (Path(file).exists() and not Path(file).is_file() and not Path(file).is_dir()):
                continue
            option, path = "-o" if name == "output" else f"--{name.replace('_', '-')}", Path(file)
            if os.fspath(file).startswith("--") or os.fspath(file) == "-":
                raise InputError(f"{option} needs a file name, and got {os.fspath(file)}. Add one.")
            self.other_paths.append(path)
            if (other := taken.setdefault(Path(os.path.realpath(path)), option)) != option:
                raise InputError(f"{other} and {option} need a path each. Choose different ones.")
            if name not in _CHECKED_BY_THEIR_WRITERS:
                check_destination(path, self.files)
                if not os.access(path.resolve().parent, os.W_OK):
                    raise InputError(f"The folder of {path} cannot be written to. Choose another path for {option}.")

    @contextmanager
    def toolchain(self, target: Target) -> Iterator[Toolchain]:
        from npufit.toolchains.selection import open_toolchain

        with closing(open_toolchain(target, self.runner, self.time_limit, self.tool_option)) as toolchain:
            yield toolchain
