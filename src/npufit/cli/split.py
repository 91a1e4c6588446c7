from typing import Any

import click

from npufit.cli.options import FILE, inputs_option, model_options, prints_result, target_options


@click.command("split")
@model_options
@target_options
@click.option("--at", multiple=True, metavar="TENSOR", help="End the head at this tensor or node; repeatable.")
@click.option(
    "-o",
    "--output",
    type=FILE,
    required=True,
    metavar="DIR",
    help="Gets head.onnx and tail.onnx. NAME.onnx gives NAME_head.onnx and NAME_tail.onnx.",
)
@inputs_option
@prints_result()
def command(**options: Any) -> object:
    """Cut a model into an NPU head and a CPU tail.

    With a target, the head is the most that is predicted to run whole there. Without one, it ends before the first
    operators that depend on the data, such as NonMaxSuppression and TopK.

    \b
    Examples:
      npufit split detector.onnx -t tda4vm --sdk 9.2 -o parts
      npufit split detector.onnx --at boxes --at scores -o parts
    """
    from npufit.api.splitting import split

    return split(**options)
