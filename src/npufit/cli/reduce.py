from typing import Any

import click

from npufit.cli.options import FILE, inputs_option, model_options, prints_result, run_options, target_options
from npufit.report.terminal import tell


@click.command("reduce")
@model_options
@click.option("-o", "--output", type=FILE, required=True, metavar="DIR", help="Folder for the reproducer.")
@click.option(
    "--check",
    metavar="'CMD {model}'",
    help="A command that exits non-zero while the fault is there. It may also take {inputs} and {expected}.",
)
@run_options
@click.option("--interactive", is_flag=True, help="Ask about each candidate, for a board that is flashed by hand.")
@click.option(
    "--fault",
    type=click.Choice(("wrong-result", "crash", "hang", "fallback"), case_sensitive=False),
    help="With --run: the kind of fault. Default: the worst that the model shows.",
)
@click.option("--match", metavar="REGEX", help="A failure is this fault if a line of its output matches; '' takes any.")
@target_options
@inputs_option
@click.option("--no-shrink", is_flag=True, help="Leave tensor sizes and attributes alone.")
@click.option("--anonymize", is_flag=True, help="Rename every node and tensor.")
@click.option("--keep-values", is_flag=True, help="Write the reproducer even if the fault needs your weights or data.")
@click.option(
    "--repeat",
    type=click.IntRange(1),
    default=1,
    metavar="N",
    help="For a fault that comes and goes: tries before a candidate counts as healthy.",
)
@click.option(
    "--max-calls",
    type=click.IntRange(4),
    metavar="N",
    help="Stop searching and write the best so far. The 8 calls that prove it are never left out.",
)
@click.option("--restart", is_flag=True, help="Do not resume an interrupted run.")
@prints_result(verbose=False)
def command(interactive: bool, no_shrink: bool, **options: Any) -> object:
    """A minimal reproducer of a fault, ready to be posted.

    Weights and data are replaced with synthetic values. If the fault needs yours, nothing is written
    without --keep-values.
    After an interruption, the same command goes on where it stopped.

    \b
    Examples:
      npufit reduce model.onnx --check './build.sh {model}' -o repro
      npufit reduce model.onnx -t sm8650 --run -o repro
    """
    from npufit.api.reducing import reduce
    from npufit.report.reduce import ask_person

    return reduce(**options, ask=ask_person if interactive else None, shrink=not no_shrink, tell=tell)
