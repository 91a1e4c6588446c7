from typing import Any

import click

from npufit.cli.options import (
    FILE,
    inputs_option,
    model_options,
    policy_options,
    prints_result,
    run_options,
    target_options,
)
from npufit.report.terminal import tell


@click.command("fix")
@model_options
@target_options
@click.option("-o", "--output", type=FILE, required=True, metavar="OUT.onnx", help="Where to write the model.")
@inputs_option
@click.option("--use", multiple=True, metavar="REWRITE[@NODE]", help="Prefer a rewrite, or apply it to one node.")
@click.option("--forbid", multiple=True, metavar="REWRITE", help="Never use this rewrite.")
@click.option("--keep", multiple=True, metavar="NODE", help="Leave this node as it is.")
@click.option("--max-added-compute", type=click.FloatRange(0), metavar="PERCENT", help="Cap the compute that is added.")
@click.option("--approximate", is_flag=True, help="Allow rewrites that change the results slightly.")
@click.option("--suspicions", is_flag=True, help="Also rewrite around defects that are only inferred.")
@run_options
@click.option("--max-calls", type=click.IntRange(1), metavar="N", help="Toolchain calls. Default: 30.")
@click.option("--learn", type=FILE, metavar="PROFILE.toml", help="Add the faults and their cures to a profile.")
@click.option("--reproducers", type=FILE, metavar="DIR", help="Where they go. Default: OUT.faults, beside OUT.")
@click.option("--restart", is_flag=True, help="Do not resume an interrupted run.")
@policy_options
@prints_result(html=True)
def command(**options: Any) -> object:
    """Write an equivalent model that fits the target.

    With --run or --runner the toolchain itself is asked, and faults that no rule knows are found and cured too.

    \b
    Examples:
      npufit fix model.onnx -t tda4vh --sdk 9.2 -o fixed.onnx
      npufit fix gru.onnx -t stm32n6 --use affine-to-depthwise -o fixed.onnx
      npufit fix model.onnx --runner './on_board.sh {model} {inputs} {outputs}' \\
          --learn board.toml -o fixed.onnx
    """
    from npufit.api.fixing import fix

    return fix(**options, tell=tell)
