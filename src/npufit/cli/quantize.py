from typing import Any

import click

from npufit.cli.options import FILE, model_options, prints_result, target_options


@click.command("quantize")
@model_options
@target_options
@click.option("-o", "--output", type=FILE, required=True, metavar="OUT.onnx", help="Where to write the model.")
@click.option("--inputs", multiple=True, metavar="DATA", help="Real samples, such as an .npz by input name.")
@click.option("--random-inputs", is_flag=True, help="Take the ranges from random data, only to try the placement.")
@click.option("--keep-float", multiple=True, metavar="NODE", help="Leave this node in float.")
@click.option("--fix/--no-fix", default=True, help="Rewrite what the target refuses. On by default.")
@prints_result()
def command(**options: Any) -> object:
    """Quantise a float model for the target, and make it fit.

    \b
    Examples:
      npufit quantize model.onnx -t stm32n6 --inputs samples.npz -o int8.onnx
      npufit quantize model.onnx -t sm8650 --precision int16 \\
          --inputs samples.npz -o int16.onnx
    """
    from npufit.api.quantizing import quantize

    return quantize(**options)
