from __future__ import annotations

from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

import click

from npufit.cli.options import (
    FILE,
    ModelOptions,
    RunOptions,
    TargetOptions,
    inputs_option,
    json_option,
    model_options,
    parse_pairs,
    run_options,
    target_options,
)
from npufit.errors import InputError

if TYPE_CHECKING:
    from npufit.reduce.faults import Fault
    from npufit.reduce.journal import FaultKind


@click.command("reduce")
@model_options
@click.option("-o", "--output", "folder", type=FILE, required=True, metavar="DIR", help="Folder for the reproducer.")
@click.option(
    "--check",
    metavar="'CMD {model}'",
    help="A command that exits non-zero while the fault is there. It may also take {inputs} and {expected}.",
)
@run_options
@click.option("--interactive", is_flag=True, help="Ask about each candidate, for a board that is flashed by hand.")
@click.option(
    "--fault",
    "kind",
    type=click.Choice(("wrong-result", "crash", "hang", "fallback"), case_sensitive=False),
    help="With --run: the kind of fault. Default: the worst that the model shows.",
)
@click.option("--match", metavar="REGEX", help="A failure is this fault if a line of its output matches; '' takes any.")
@target_options
@inputs_option
@click.option("--no-shrink", is_flag=True, help="Leave tensor sizes and attributes alone.")
@click.option("--anonymize", is_flag=True, help="Rename every node and tensor.")
@click.option(
    "--repeat",
    type=click.IntRange(1),
    default=1,
    metavar="N",
    help="For a fault that comes and goes: tries before a candidate counts as healthy.",
)
@click.option("--max-calls", type=click.IntRange(4), metavar="N", help="Stop searching and write the best so far.")
@click.option("--restart", is_flag=True, help="Do not resume an interrupted run.")
@json_option
def command(
    model: ModelOptions,
    folder: Path,
    check: str | None,
    running: RunOptions,
    interactive: bool,
    kind: FaultKind | None,
    match: str | None,
    target: TargetOptions,
    inputs: tuple[str, ...],
    no_shrink: bool,
    anonymize: bool,
    repeat: int,
    max_calls: int | None,
    restart: bool,
    as_json: bool,
) -> None:
    """A minimal reproducer of a fault, ready to be posted.

    Weights and data are replaced with synthetic values wherever the fault survives it.
    After an interruption, the same command goes on where it stopped.

    \b
    Examples:
      npufit reduce model.onnx --check './build.sh {model}' -o repro
      npufit reduce model.onnx -t sm8650 --run -o repro
    """
    if (check is not None) + running.is_wanted + interactive != 1:
        raise InputError(
            "Say in one way how to see the fault: --check 'CMD {model}', --run, --runner or --interactive."
        )
    if kind and not running.is_wanted:
        raise InputError("--fault goes with --run or --runner. With --check, tell faults apart with --match.")
    chosen, graph = target.resolve(required=False), model.load()
    from npufit.numerics.inputs import input_files, read_inputs
    from npufit.reduce.device import DeviceFault
    from npufit.reduce.faults import CheckCommand, Person
    from npufit.reduce.workflow import Options, reduce
    from npufit.report.reduce import ask_person, print_reduce
    from npufit.report.terminal import print_json, tell

    samples = read_inputs(graph, inputs) if inputs else []
    if len(samples) > 1:
        tell(f"Using the first of {len(samples)} samples.")
    feeds, protected = next(iter(samples), None), input_files(graph, inputs)
    options = Options(not no_shrink, anonymize, repeat, max_calls, restart, protected)
    with ExitStack() as stack:
        fault: Fault
        if check is not None:
            fault = CheckCommand(check, running.time_limit, match)
        elif interactive:
            fault = Person(ask_person)
        else:
            toolchain = stack.enter_context(running.toolchain(chosen))
            settings = parse_pairs(running.settings, "--tool-option")
            fault = DeviceFault(toolchain, chosen, kind, match, settings, running.runner)
        result = reduce(graph, fault, folder, feeds=feeds, target=chosen, options=options, tell=tell)
    if as_json:
        print_json(result)
    else:
        print_reduce(result, folder)
