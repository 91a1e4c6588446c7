"""Options that several commands share. Each is named as the keyword of npufit.api that it is handed to."""

import functools
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from npufit.errors import InputError
from npufit.report import terminal
from npufit.report.document import Document

if TYPE_CHECKING:
    from npufit.api.report import Report

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
FILE = click.Path(path_type=Path)
PRECISIONS = ("float32", "float16", "int16", "int8")


def together(*options: Decorator) -> Decorator:
    return lambda command: functools.reduce(lambda inner, option: option(inner), reversed(options), command)


def print_result(result: object, document: Document, as_json: bool) -> None:
    """For what no function of the API returns."""
    if as_json:
        click.echo(terminal.as_json(result), nl=False)
    else:
        terminal.show(document)


def prints_result(*, html: bool = False, verbose: bool = True) -> Decorator:
    """Gives a command the options that choose its output, prints what it returns, and leaves with the exit status."""

    def decorate(function: Callable[..., "Report"]) -> Callable[..., None]:
        @functools.wraps(function)
        def command(as_json: bool, verbose: bool = False, **options: Any) -> None:
            result = function(**options, tell=terminal.tell)
            if as_json:
                click.echo(result.to_json().encode(), nl=False)
            else:
                result.show(verbose=verbose)
            if options.get("html"):
                terminal.tell(f"Wrote {options['html']}")
            sys.exit(0 if getattr(result, "ok", True) else 1)

        offered = ((_html_option, html), (json_option, True), (_verbose_option, verbose))
        return together(*(option for option, is_offered in offered if is_offered))(command)

    return decorate


def parse_shapes(texts: tuple[str, ...]) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for text in texts:
        # Other tools write NAME:1,3,224,224 and NAME[1,3,224,224].
        name, _, sizes = text.rpartition(next((sign for sign in "=[:" if sign in text), "="))
        name = name.strip().removesuffix(":" if "=" not in text else "").strip("'\"")
        parts = [part for part in re.split(r"[xX,*\u00d7\s]", sizes.strip(" []();'\"")) if part]
        if not name or not all(re.fullmatch(r"[0-9]{1,12}", part) and int(part) for part in parts):
            raise InputError(f"--shape {text!r} is not a name and sizes above 0. Write it like input=1x3x224x224.")
        shapes[name] = tuple(map(int, parts))
    return shapes


def _parse_tool_options(texts: tuple[str, ...]) -> dict[str, str]:
    if bad := [text for text in texts if "=" not in text]:
        raise InputError(f"--tool-option {bad[0]!r} has no value. Write it like KEY=VALUE.")
    return dict(text.split("=", 1) for text in texts)


def complete_target(ctx: click.Context, param: click.Parameter, typed: str) -> list[str]:
    from npufit.rules import catalog

    earlier, comma, start = typed.rpartition(",")
    devices = [device for family in catalog.families().values() for device in family.device]
    names = [device.name for device in devices if device.name.startswith(start.lower())]
    aliases = [alias for device in devices for alias in device.aliases if alias.startswith(start.lower())]
    return [earlier + comma + name for name in names or aliases]


def _one_or_several(ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> str | list[str] | None:
    values = [value.strip() for text in texts for value in text.split(",") if value.strip()]
    values = list(dict.fromkeys(values or texts))
    return values if len(values) > 1 or "all" in map(str.lower, values) else next(iter(values), None)


def targeting(*, several: bool) -> Decorator:
    more = " Several, or `all`, are set side by side." if several else ""
    option = functools.partial(click.option, multiple=several, callback=_one_or_several if several else None)
    return together(
        option(
            "-t",
            "--target",
            metavar="TARGET",
            shell_complete=complete_target,
            help=f"The chip; `npufit targets` lists them.{more}",
        ),
        option("--sdk", metavar="VERSION", help=f"As the vendor spells it. Default: the newest known.{more}"),
        option("--firmware", metavar="VERSION", help="As the vendor spells it. Default: the SDK's own."),
        click.option(
            "--precision",
            type=click.Choice(PRECISIONS, case_sensitive=False),
            help="What the device computes in. Default: inferred.",
        ),
        click.option("--profile", type=FILE, multiple=True, help="Extra rules, which outrank the built-in ones."),
    )


shape_option = click.option(
    "--shape",
    multiple=True,
    metavar="NAME=1x3x224x224",
    callback=lambda _context, _option, texts: parse_shapes(texts),
    help="Pin a dynamic input; repeatable.",
)
model_options = together(click.argument("model", type=FILE), shape_option)
target_options = targeting(several=False)
run_options = together(
    click.option("--run", is_flag=True, help="Ask the target's real toolchain."),
    click.option("--runner", metavar="'CMD {model} {inputs} {outputs}'", help="--run through any command."),
    click.option(
        "--timeout",
        type=click.FloatRange(0, min_open=True),
        metavar="SECONDS",
        help="Time limit of one toolchain call. Default: 600.",
    ),
    click.option(
        "--tool-option",
        multiple=True,
        metavar="KEY=VALUE",
        callback=lambda _context, _option, texts: _parse_tool_options(texts),
        help="See docs/toolchains.md.",
    ),
)
inputs_option = click.option(
    "--inputs",
    multiple=True,
    metavar="DATA",
    help="Sample data, such as an .npz by input name. Default: seeded random.",
)
max_calls_option = click.option(
    "--max-calls", type=click.IntRange(1), metavar="N", help="Toolchain calls. Default: 30, and more for each crash."
)
reproducers_option = click.option(
    "--reproducers", type=FILE, metavar="DIR", help="Where they go. Default: OUT.faults, beside OUT."
)
restart_option = click.option("--restart", is_flag=True, help="Do not resume an interrupted run.")
whole_option = click.option("--whole", is_flag=True, help="Keep the CPU free even where that is estimated slower.")
policy_options = together(
    click.option(
        "--fail-on",
        multiple=True,
        metavar="CAUSE,...",
        help="What gives exit status 1: wrong-result, crash, fallback (the default three), accuracy, slow, "
        "suspected, unknown or none.",
    ),
    click.option("--accept", multiple=True, metavar="RULE[@NODE]", help="Show this finding, but pass; repeatable."),
)
_html_option = click.option("--html", type=FILE, metavar="FILE", help="Also write one self-contained page.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
_verbose_option = click.option("-v", "--verbose", is_flag=True, help="Leave nothing out.")
