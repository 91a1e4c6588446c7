from __future__ import annotations

import sys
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
    run_options,
    shape_option,
    target_options,
    verbose_option,
)
from npufit.errors import InputError

if TYPE_CHECKING:
    from npufit.check.result import CheckResult
    from npufit.confirm.result import LogResult


@click.command("check")
@click.argument("path", metavar="MODEL", type=FILE, required=False)
@shape_option
@target_options
@click.option(
    "--log",
    "logs",
    type=FILE,
    multiple=True,
    help="A vendor's log, report or output folder, or - for a paste; repeatable. MODEL and -t may be left out.",
)
@run_options
@inputs_option
@json_option
@verbose_option
def command(
    path: Path | None,
    shapes: tuple[str, ...],
    target: TargetOptions,
    logs: tuple[Path, ...],
    running: RunOptions,
    inputs: tuple[str, ...],
    as_json: bool,
    verbose: bool,
) -> None:
    """Where each node will run, what will go wrong, and why.

    With --log, --run or --runner the toolchain's own answer is set beside the prediction, and counts.

    \b
    Examples:
      npufit check model.onnx -t tda4vh --sdk 9.2
      npufit check model.onnx -t stm32n6 --shape input=1x3x224x224 --json
      npufit check model.onnx --log st_ai_output
      npufit check model.onnx -t sm8650 --run
    """
    model = None if path is None else ModelOptions(path, shapes)
    if logs and running.is_wanted:
        raise InputError("--log reads an earlier build, and --run makes a new one. Choose one of them.")
    if (inputs or running.settings) and not running.is_wanted:
        raise InputError(f"{'--inputs' if inputs else '--tool-option'} is for a real toolchain. Add --run or --runner.")
    result: CheckResult | LogResult
    if logs:
        result = _by_log(model, target, logs)
    elif model is None:
        raise click.UsageError("Missing argument 'MODEL'.", click.get_current_context())
    elif running.is_wanted:
        result = _by_run(model, target, running, inputs)
    else:
        chosen, graph = target.resolve(), model.load()
        from npufit.check.summary import check

        result = check(graph, chosen)
    _print(result, as_json, verbose)
    sys.exit(0 if result.ok else 1)


def _by_log(model: ModelOptions | None, target: TargetOptions, logs: tuple[Path, ...]) -> CheckResult | LogResult:
    from npufit.confirm.logged import confirm_by_log, read_alone, target_of
    from npufit.toolchains.logs import read_logs

    graph = model.load() if model else None
    reading = read_logs(logs, model.path if model else None, target.sdk)
    chosen = target_of(reading, target.name, target.sdk, target.firmware, target.precision, target.profiles)
    return read_alone(chosen, reading) if graph is None else confirm_by_log(graph, chosen, reading)


def _by_run(model: ModelOptions, target: TargetOptions, running: RunOptions, inputs: tuple[str, ...]) -> CheckResult:
    chosen, graph = target.resolve(required=False), model.load()
    from npufit.confirm.running import confirm_by_run
    from npufit.numerics.inputs import read_inputs
    from npufit.report.terminal import tell

    feeds = read_inputs(graph, inputs)[0] if inputs else None
    with running.toolchain(chosen) as toolchain:
        tell(f"Asking {'the runner' if running.runner else toolchain.name} ...")
        return confirm_by_run(graph, chosen, toolchain, feeds)


def _print(result: CheckResult | LogResult, as_json: bool, verbose: bool) -> None:
    from npufit.confirm.result import ConfirmedResult, LogResult
    from npufit.report.check import print_check
    from npufit.report.confirm import print_confirmed, print_log
    from npufit.report.terminal import print_json

    if as_json:
        print_json(result)
    elif isinstance(result, LogResult):
        print_log(result, verbose=verbose)
    elif isinstance(result, ConfirmedResult):
        print_confirmed(result, verbose=verbose)
    else:
        print_check(result, verbose=verbose)
