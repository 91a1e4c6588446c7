"""The options that every function shares, and the model, target, samples and toolchain that they stand for."""

import inspect
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property, partial, wraps
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, ParamSpec, TypeVar, get_args

import onnx

from npufit.errors import InputError, did_you_mean, system_errors_as_ours
from npufit.files import check_destination, require_writable
from npufit.graph import Array, Graph, ModelSource, load
from npufit.graph.saving import WRITER, is_marked, mark
from npufit.report.html import is_page
from npufit.report.viewers import is_netron_copy, is_node_data
from npufit.rules.schema import Precision
from npufit.rules.target import Target, resolve
from npufit.toolchain.interface import DEFAULT_TIME_LIMIT, Toolchain

if TYPE_CHECKING:
    from npufit.device.session import Session
    from npufit.numerics.reference import Feeds

File = str | os.PathLike[str]
Files = File | Sequence[File]
NameList = str | Sequence[str]
Data = Files | Mapping[str, Array]

_LONGEST_TIMEOUT = 1_000_000  # seconds; the system calls that wait take little more
# An output replaces only an earlier one of its kind: the path next to a model is easily that of another model.
_IS_EARLIER = {"output": is_marked, "html": is_page, "netron": is_netron_copy, "model_explorer": is_node_data}
P = ParamSpec("P")
R = TypeVar("R")
Q = TypeVar("Q", bound="Request")


def entry_point(function: Callable[P, R]) -> Callable[P, R]:
    """Gives a caller in Python the errors that the command line gives."""

    @wraps(function)
    def guarded(*arguments: P.args, **keywords: P.kwargs) -> R:
        for value in (*arguments, *keywords.values()):
            _refuse_nul(value)
        with system_errors_as_ours():
            return function(*arguments, **keywords)

    return guarded


def command(options: Callable[P, Q]) -> Callable[[Callable[[Q], R]], Callable[P, R]]:
    """Makes a public function of one that takes its options as one object: it gets that class's parameters."""

    def decorate(function: Callable[[Q], R]) -> Callable[P, R]:
        signature = inspect.signature(options).replace(return_annotation=inspect.signature(function).return_annotation)

        @entry_point
        @wraps(function)
        def public(*arguments: P.args, **keywords: P.kwargs) -> R:
            if unknown := [name for name in keywords if name not in signature.parameters]:
                hint = did_you_mean(unknown[0], signature.parameters)
                raise TypeError(f"{function.__name__}() has no keyword {unknown[0]!r}. {hint}See docs/api.md.")
            return function(options(*arguments, **keywords))

        vars(public)["__signature__"] = signature
        return public

    return decorate


def _refuse_nul(value: object) -> None:
    if isinstance(value, str | os.PathLike) and "\0" in (text := os.fsdecode(value)):
        raise InputError(f"{text!r} holds a NUL byte, which no path or command can. Take it out.")
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ():
        _refuse_nul(item)


def require_at_least(lowest: int, **numbers: float | None) -> None:
    for name, number in numbers.items():
        if number is not None and not number >= lowest:  # NaN too
            raise InputError(f"{_option(name)} is {number}. Give a number of at least {lowest}.")


def _option(keyword: str) -> str:
    return "-o" if keyword == "output" else f"--{keyword.replace('_', '-')}"


def silent(*_: object) -> None:
    pass


def listed(values: Files | None) -> list[str]:
    """One value may stand for a list of them, and None for an empty one."""
    items = [] if values is None else [values] if isinstance(values, str | os.PathLike) else list(values)
    if odd := [type(one).__name__ for one in items if not isinstance(one, str | os.PathLike)]:
        raise InputError(f"Expected a name or a path, and got {odd[0]}. Give arrays as a dictionary by tensor name.")
    return [os.fspath(one) for one in items]


def as_data(values: Data) -> Mapping[str, Array] | list[str]:
    return values if isinstance(values, Mapping) else listed(values)


def separated(values: NameList) -> list[str]:
    """For names without commas or spaces, which may then separate them."""
    return [name for text in listed(values) for name in text.replace(",", " ").split()]


def paths(values: Files) -> list[Path]:
    return [Path(one) for one in listed(values)]


def optional_path(file: File | None) -> Path | None:
    return None if file is None else Path(file)


@dataclass
class Request:
    model: ModelSource | None = None
    target: str | None = None
    _: KW_ONLY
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
    tell: Callable[[str], None] = silent  # gets a line now and then about what is being done
    only_predicts: bool = field(default=False, init=False)  # so that most weights need never be read
    also_read: list[Path] = field(default_factory=list, init=False)  # such as logs and traces
    claimed: dict[str, Path] = field(default_factory=dict, init=False)  # the outputs, by keyword

    def __post_init__(self) -> None:
        if self.precision not in (None, *get_args(Precision)):
            raise InputError(
                f"There is no precision {self.precision!r}. Choose among {', '.join(get_args(Precision))}."
            )
        if not all(isinstance(one, str | None) for one in (self.target, self.sdk, self.firmware)):
            raise InputError('target, sdk and firmware are one string each, as in sdk="9.2".')
        given: list[object] = [size for sizes in (self.shape or {}).values() for size in sizes]
        if not all(isinstance(size, Integral) and int(size) > 0 for size in given):
            raise InputError("shape takes sizes above 0, as in shape={'input': (1, 3, 224, 224)}.")
        self.shape = {name: tuple(map(int, sizes)) for name, sizes in (self.shape or {}).items()}
        self.inputs = as_data(self.inputs)
        if self.timeout is not None and not self.timeout > 0:
            raise InputError(f"--timeout is {self.timeout}. Give a number of seconds above 0.")
        if self.target and "@" in self.target:
            self.target, _, self.sdk = self.target.partition("@")

    @property
    def is_run(self) -> bool:
        return self.run or self.runner is not None

    @property
    def time_limit(self) -> float:
        return min(self.timeout or DEFAULT_TIME_LIMIT, _LONGEST_TIMEOUT)

    def resolve(self, *, required: bool = True) -> Target:
        if required and self.target is None and not self.profile:
            raise InputError("No target given. Add -t TARGET (`npufit targets` lists them) or --profile FILE.")
        named = partial(resolve, self.target, firmware=self.firmware, precision=self.precision)
        target = named(self.sdk, profiles=paths(self.profile))
        installed = target.vendor.installed_sdk() if self.run and not self.runner and target.vendor else None
        if installed is None:
            return target
        if not self.sdk:
            return named(installed, profiles=target.profiles)
        if installed != target.sdk:
            note = f"The toolchain that ran is {installed}, while the prediction is for {target.sdk}."
            return replace(target, notes=(note, *target.notes))
        return target

    @cached_property
    def graph(self) -> Graph:
        if not isinstance(self.model, str | os.PathLike | onnx.ModelProto):
            raise InputError(
                "No model given. Name an ONNX or TFLite file, or in Python pass a path or an onnx.ModelProto."
            )
        graph = load(self.model, self.shape, lazily=self.only_predicts)
        mark(graph.source.header, WRITER, "1")  # whatever is made of it inherits the header
        return graph

    @cached_property
    def samples(self) -> "list[Feeds]":
        if not self.inputs:
            return []
        from npufit.numerics.data.inputs import read_inputs

        return read_inputs(self.graph, as_data(self.inputs))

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
        return [*self.data_files, *paths(self.profile), *self.also_read]

    def refuse_without_toolchain(self, **given: object) -> None:
        for name, value in {**given, "tool_option": self.tool_option}.items():
            if value and not self.is_run:
                raise InputError(f"{_option(name)} is for a real toolchain. Add --run or --runner.")

    def refuse_toolchain(self, command: str) -> None:
        if self.is_run:
            raise InputError(f"{command} asks no toolchain. Run check with --run or --runner on its result.")

    def check_outputs(self, **outputs: File | None) -> None:
        """Claims these files before the work, and refuses one that is an input or no earlier output of its kind."""
        self.claim(**outputs)
        for keyword in filter(self.claimed.get, outputs):
            check_destination(self.claimed[keyword], self.files, _IS_EARLIER[keyword])

    def claim(self, **outputs: File | None) -> None:
        """Refuses a read-only path, and two outputs at one. Alone it suits a folder, or a profile to add to."""
        for keyword, file in outputs.items():
            if file is None:
                continue
            option, path = _option(keyword), Path(file)
            if path.exists() and not path.is_file() and not path.is_dir():
                continue  # a device such as /dev/null takes anything
            if os.fspath(file).startswith("--") or os.fspath(file) == "-":
                raise InputError(f"{option} needs a file name, and got {os.fspath(file)}. Add one.")
            for other, taken in self.claimed.items():
                if other != keyword and os.path.realpath(taken) == os.path.realpath(path):
                    raise InputError(f"{_option(other)} and {option} need a path each. Choose different ones.")
            require_writable(path)
            self.claimed[keyword] = path

    @contextmanager
    def session(
        self,
        target: Target,
        *,
        toolchain: Toolchain | None = None,
        limit: int | None = None,
        answers: Path | None = None,
        remembers: bool = False,
        caches: bool = False,
        restart: bool = False,
    ) -> "Iterator[Session]":
        """Opens the toolchain, unless one is given, for at most `limit` calls. Time limits adapt without --timeout.

        Its answers are kept in the folder `answers`, with `caches` in the user's cache, or with `remembers` alone in a
        temporary folder. They outlive only a run that was cut short, as by Ctrl-C or a board that dropped out, since a
        toolchain may change unseen.
        """
        from npufit.device.answers import AnswerFolder, CachedAnswers
        from npufit.device.session import Session
        from npufit.toolchain.selection import open_toolchain

        with ExitStack() as stack:
            if toolchain is None:
                toolchain = open_toolchain(target, self.runner, self.time_limit, self.tool_option)
                stack.callback(toolchain.close)
            # Saved answers are found by this very text, so a change in its spelling ends every interrupted run.
            setup = (self.runner, self.tool_option, Path.cwd(), target.name, target.tools, target.precision)
            known_as, firmware = repr((toolchain.name, toolchain.time_limit, repr(setup))), self.firmware or ""
            identity = known_as + firmware
            if remembers and answers is None:
                answers = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="npufit-")), "answers")
            folder = AnswerFolder(answers, known_as, firmware) if answers else None
            if caches:
                folder = CachedAnswers(self.graph, identity)
            if folder and restart:
                folder.delete()
            adapts = self.timeout is None
            yield Session(
                toolchain, identity=identity, limit=limit, answers=folder, adapts_time_limit=adapts, tell=self.tell
            )
            if folder:
                folder.delete()
