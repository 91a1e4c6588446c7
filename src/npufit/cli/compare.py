from typing import Any

import click

from npufit.cli.options import FILE, inputs_option, model_options, prints_result, run_options, target_options
from npufit.report.terminal import tell


@click.command("compare")
@model_options
@click.option(
    "--traces", type=FILE, metavar="DIR", help="TIDL's layer traces, or a folder or .npz of arrays by tensor."
)
@click.option(
    "--layer-info", type=FILE, multiple=True, help="TIDL's artifacts folder, if --traces has no layer_info.txt."
)
@click.option("--outputs", multiple=True, metavar="[NAME=]FILE", help="The device's final outputs; repeatable.")
@run_options
@click.option("--max-calls", type=click.IntRange(1), default=24, show_default=True, help="Limit on toolchain calls.")
@click.option("--restart", is_flag=True, help="Do not resume an interrupted run.")
@inputs_option
@target_options
@click.option("-o", "--heatmaps", type=FILE, metavar="DIR", help="For the heat maps. Default: a new temporary folder.")
@prints_result(html=True)
def command(**options: Any) -> object:
    """The first layer that the device gets wrong, and how.

    \b
    Examples:
      npufit compare model.onnx --traces traces/ --inputs frame.npz
      npufit compare model.onnx --outputs network_val_io.npz -t stm32n6
      npufit compare model.onnx --run -t sm8650
      npufit compare model.onnx --runner './board.sh {model} {inputs} {outputs}'
    """
    from npufit.api.comparing import compare
    from npufit.comparison.pictures import write_heat_maps
    from npufit.report.progress import compare_progress

    with compare_progress() as progress:
        result = compare(**options, progress=progress, tell=tell)
    if not options["heatmaps"]:
        write_heat_maps(result.culprits, None)
    return result
