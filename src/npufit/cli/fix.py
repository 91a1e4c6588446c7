import sys
from pathlib import Path

import click

from npufit.cli.options import (
    FILE,
    ModelOptions,
    TargetOptions,
    inputs_option,
    json_option,
    model_options,
    target_options,
    verbose_option,
)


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
@json_option
@verbose_option
def command(
    model: ModelOptions,
    target: TargetOptions,
    output: Path,
    inputs: tuple[str, ...],
    use: tuple[str, ...],
    forbid: tuple[str, ...],
    keep: tuple[str, ...],
    max_added_compute: float | None,
    approximate: bool,
    suspicions: bool,
    as_json: bool,
    verbose: bool,
) -> None:
    """Write an equivalent model that fits the target.

    \b
    Examples:
      npufit fix model.onnx -t tda4vh --sdk 9.2 -o fixed.onnx
      npufit fix gru.onnx -t stm32n6 --use affine-to-depthwise -o fixed.onnx
    """
    chosen, graph = target.resolve(), model.load()
    from npufit.files import check_destination
    from npufit.fix.options import FixOptions
    from npufit.fix.workflow import fix
    from npufit.graph import save
    from npufit.numerics.inputs import read_inputs
    from npufit.report.fix import print_fix
    from npufit.report.terminal import print_json

    check_destination(output, [*graph.source.files, *target.profiles, *map(Path, inputs)])
    options = FixOptions(use, forbid, keep, max_added_compute, approximate, suspicions)
    fixed, result = fix(graph, chosen, options, read_inputs(graph, inputs) if inputs else ())
    save(fixed, output)
    if as_json:
        print_json(result)
    else:
        print_fix(result, str(output), verbose=verbose)
    sys.exit(0 if result.ok else 1)
