"""Options that several commands share, each group handed to the command as one object."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from npufit.errors import InputError

if TYPE_CHECKING:
    from npufit.graph import Graph
    from npufit.targets.schema import Precision
    from npufit.targets.target import Target
    from npufit.toolchains.seam import Toolchain

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
FILE = click.Path(path_type=Path)
PRECISIONS = ("float32", "float16", "int16", "int8")


def bundle(keyword: str, holder: type[Any], *options: Decorator) -> Decorator:
    """Add `options` to a command, and pass their values as one `holder` named `keyword`."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def collect(**values: Any) -> Any:
            held = holder(**{field.name: values.pop(field.name) for field in fields(holder)})
            return function(**values, **{keyword: held})

        return functools.reduce(lambda command, option: option(command), reversed(options), collect)  # type: ignore[arg-type,return-value]

    return decorate


def parse_shapes(texts: tuple[str, ...]) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for text in texts:
        name, _, sizes = text.rpartition("=")
        parts = [part.strip() for part in re.split(r"[xX,*\u00d7]", sizes.strip(" []()")) if part.strip()]
        if not name or not all(re.fullmatch(r"[0-9]{1,12}", part) and int(part) for part in parts):
            raise InputError(f"--shape {text!r} is not a name and sizes above 0. Write it like input=1x3x224x224.")
        shapes[name] = tuple(map(int, parts))
    return shapes


def parse_pairs(texts: tuple[str, ...], option: str) -> dict[str, str]:
    if bad := [text for text in texts if "=" not in text]:
        raise InputError(f"{option} {bad[0]!r} has no value. Write it like KEY=VALUE.")
    return dict(text.split("=", 1) for text in texts)


@dataclass(frozen=True)
class ModelOptions:
    path: Path
    shapes: tuple[str, ...]

    def load(self) -> Graph:
        shapes = parse_shapes(self.shapes)
        from npufit.graph import load

        return load(self.path, shapes)


@dataclass(frozen=True)
class TargetOptions:
    name: str | None
    sdk: str | None
    firmware: str | None
    precision: Precision | None
    profiles: tuple[Path, ...]

    def resolve(self, *, required: bool = True) -> Target:
        from npufit.targets.target import resolve

        if required and self.name is None and not self.profiles:
            raise InputError("No target given. Add -t TARGET (`npufit targets` lists them) or --profile FILE.")
        return resolve(self.name, self.sdk, self.firmware, self.precision, self.profiles)


@dataclass(frozen=True)
class RunOptions:
    run: bool
    runner: str | None
    time_limit: float
    settings: tuple[str, ...]

    @property
    def is_wanted(self) -> bool:
        return self.run or self.runner is not None

    @contextmanager
    def toolchain(self, target: Target) -> Iterator[Toolchain]:
        from npufit.toolchains.selection import open_toolchain

        settings = parse_pairs(self.settings, "--tool-option")
        with closing(open_toolchain(target, self.runner, self.time_limit, settings)) as toolchain:
            yield toolchain


shape_option = click.option(
    "--shape", "shapes", multiple=True, metavar="NAME=1x3x224x224", help="Pin a dynamic input; repeatable."
)
model_options = bundle("model", ModelOptions, click.argument("path", metavar="MODEL", type=FILE), shape_option)
target_options = bundle(
    "target",
    TargetOptions,
    click.option("-t", "--target", "name", metavar="TARGET", help="The chip; `npufit targets` lists them."),
    click.option("--sdk", metavar="VERSION", help="As the vendor spells it. Default: the newest known."),
    click.option("--firmware", metavar="VERSION", help="As the vendor spells it. Default: the SDK's own."),
    click.option(
        "--precision",
        type=click.Choice(PRECISIONS, case_sensitive=False),
        help="What the device computes in. Default: inferred.",
    ),
    click.option(
        "--profile", "profiles", type=FILE, multiple=True, help="Extra rules, which outrank the built-in ones."
    ),
)
run_options = bundle(
    "running",
    RunOptions,
    click.option("--run", is_flag=True, help="Ask the target's real toolchain."),
    click.option("--runner", metavar="'CMD {model} {inputs} {outputs}'", help="--run through any command."),
    click.option(
        "--timeout",
        "time_limit",
        type=click.FloatRange(0, min_open=True),
        default=600,
        show_default=True,
        metavar="SECONDS",
        help="Time limit of one toolchain call.",
    ),
    click.option("--tool-option", "settings", multiple=True, metavar="KEY=VALUE", help="See docs/toolchains.md."),
)
inputs_option = click.option(
    "--inputs",
    multiple=True,
    metavar="DATA",
    help="Sample data, such as an .npz by input name. Default: seeded random.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
verbose_option = click.option("-v", "--verbose", is_flag=True, help="Leave nothing out.")
