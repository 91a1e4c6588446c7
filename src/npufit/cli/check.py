import sys

import click

from npufit.cli.options import ModelOptions, TargetOptions, json_option, model_options, target_options, verbose_option


@click.command("check")
@model_options
@target_options
@json_option
@verbose_option
def command(model: ModelOptions, target: TargetOptions, as_json: bool, verbose: bool) -> None:
    """Where each node will run, what will go wrong, and why.

    \b
    Examples:
      npufit check model.onnx -t tda4vh --sdk 9.2
      npufit check model.onnx -t stm32n6 --shape input=1x3x224x224 --json
    """
    chosen, graph = target.resolve(), model.load()
    from npufit.check.summary import check
    from npufit.report.check import print_check
    from npufit.report.terminal import print_json

    result = check(graph, chosen)
    if as_json:
        print_json(result)
    else:
        print_check(result, verbose=verbose)
    sys.exit(0 if result.ok else 1)
