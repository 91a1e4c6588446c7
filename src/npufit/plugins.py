"""What a vendor gives npufit, and how the vendors are found. docs/vendors.md shows how to add one."""

from __future__ import annotations

import os
import pkgutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from npufit.errors import InputError, NpufitError, first_line

if TYPE_CHECKING:
    from npufit.graph import Array, Graph
    from npufit.numerics.data.arrays import LazyArrays
    from npufit.rules.target import Target
    from npufit.toolchain.build import Reading
    from npufit.toolchain.interface import Toolchain

GROUP = "npufit.vendors"  # of entry points, and the package of the built-in vendors
T = TypeVar("T")


@dataclass(frozen=True)
class SavedRun:
    """Arrays in the order of the model's inputs and outputs, with the samples along the first axis."""

    outputs: Sequence[Array]
    inputs: Sequence[Array] = ()
    host_outputs: Sequence[Array] = ()  # of the vendor's own run of the original model


class Vendor:
    """One vendor's folder, and the code that goes with it. Only `rules/` is required.

    Every command imports this object's module, so its methods import what they need themselves.
    """

    private_options: Sequence[str] = ()  # of --tool-option: paths and addresses, which stay out of a reproducer
    known_logs = ""  # what `read_log` knows, to follow "It reads"
    saved_run_file = ""  # what the user gives to `compare --outputs`
    input_file = ""  # the name under which a reproducer holds what `write_inputs` writes
    input_keys: Sequence[str] = ()  # in its .npz files; {} is the position from 1, and a key without it a sole input
    output_keys: Sequence[str] = ()
    text_suffixes: Sequence[str] = ()  # of files that hold a tensor as numbers in text
    compiled_formats: Sequence[tuple[str, bytes]] = ()  # the suffix and first bytes of a compiled network

    def __init__(self, module_file: str) -> None:
        self.folder = Path(module_file).parent

    def connect(self, target: Target, time_limit: float, options: Mapping[str, str]) -> Toolchain:
        """The toolchain behind --run. Raises ToolchainError when it is not installed."""
        raise InputError(f"npufit cannot start {target.family.title} itself. Give a command with --runner.")

    def installed_sdk(self) -> str | None:
        """The release that `connect` would start, where that is known without starting it."""
        return None

    def read_log(self, name: str, text: str) -> Reading | None:
        """What one file or paste says about a build. None when it is not this vendor's."""
        return None

    def logs_beside(self, path: Path) -> Sequence[Path]:
        """The files that must be read together with a file or folder that the user has named."""
        return ()

    def combine_logs(self, readings: Sequence[Any], model: Path | None, sdk: str | None) -> Reading:
        """Join the results of `read_log`. Raises InputError when they are not of one build of `model`."""
        whole: Reading = readings[0]
        for other in readings[1:]:
            whole.absorb(other)
        return whole

    def read_traces(self, graph: Graph, folder: Path, layer_info: Sequence[Path]) -> LazyArrays | None:
        """A folder of layer traces, by the graph's tensor names. None when it holds none of this vendor's."""
        return None

    def read_saved_run(self, files: Sequence[Path]) -> SavedRun | None:
        """The run that the vendor's tool has saved among `files`, if there is one."""
        return None

    def write_inputs(self, arrays: Sequence[Array], path: Path) -> None:
        """Write one sample of each input, in the format that the vendor's tools read."""


def vendors() -> Iterator[Vendor]:
    """The built-in vendors, then those of other packages.

    Scanning the entry points costs some 30 ms, so it is done only for a caller who reads on that far.
    """
    yield from _built_in()
    yield from _registered()


def answers(ask: Callable[[Vendor], T | None]) -> Iterator[tuple[Vendor, T]]:
    """Put a question to each vendor in turn, and yield those that have an answer."""
    for vendor in vendors():
        with skipped_if_broken(vendor.folder.name, passing=(NpufitError, MemoryError)):
            if (answer := ask(vendor)) is not None:
                yield vendor, answer


@contextmanager
def skipped_if_broken(name: str, passing: tuple[type[Exception], ...] = ()) -> Iterator[None]:
    """End the block with one line of warning on any error but `passing`, so that work on other chips goes on."""
    try:
        yield
    except Exception as error:
        if isinstance(error, passing) or os.environ.get("NPUFIT_DEBUG"):
            raise
        cause = "" if isinstance(error, NpufitError) else f"{type(error).__name__}: "
        _warn_once(f"Warning: the plug-in {name} is broken, and is skipped. {cause}{first_line(error)}.")


@cache
def _warn_once(line: str) -> None:
    import logging

    logging.getLogger("npufit").warning(line)


@cache
def _built_in() -> list[Vendor]:
    packages = pkgutil.iter_modules([str(Path(__file__).with_name("vendors"))])
    return _load([(package.name, f"{GROUP}.{package.name}:vendor") for package in packages])


@cache
def _registered() -> list[Vendor]:
    from importlib.metadata import entry_points

    return _load(sorted((entry.name, entry.value) for entry in entry_points(group=GROUP)))


def _load(references: Sequence[tuple[str, str]]) -> list[Vendor]:
    loaded = []
    for name, reference in references:
        with skipped_if_broken(name):
            vendor = pkgutil.resolve_name(reference)
            if not isinstance(vendor, Vendor):
                raise TypeError(f"{reference} is no instance of npufit.plugins.Vendor")
            loaded.append(vendor)
    return loaded
