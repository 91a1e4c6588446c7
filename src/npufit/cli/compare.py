import sys
from pathlib import Path

import click

from npufit.cli.options import (
    FILE,
    ModelOptions,
    RunOptions,
    TargetOptions,
    inputs_option,
    json_option,
    model_options,
    run_options,
    target_options,
    verbose_option,
)
from npufit.errors import InputError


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
@inputs_option
@target_options
@click.option("-o", "--heatmaps", type=FILE, metavar="DIR", help="For the heat maps. Default: a new temporary folder.")
@json_option
@verbose_option
def command(
    model: ModelOptions,
    traces: Path | None,
    layer_info: tuple[Path, ...],
    outputs: tuple[str, ...],
    running: RunOptions,
    max_calls: int,
    inputs: tuple[str, ...],
    target: TargetOptions,
    heatmaps: Path | None,
    as_json: bool,
    verbose: bool,
) -> None:
    """The first layer that the device gets wrong, and what is wrong with it.

    \b
    Examples:
      npufit compare model.onnx --traces traces/ --inputs frame.npz
      npufit compare model.onnx --outputs network_val_io.npz -t stm32n6
      npufit compare model.onnx --run -t sm8650
      npufit compare model.onnx --runner './board.sh {model} {inputs} {outputs}'
    """
    if (traces is not None) + bool(outputs) + running.is_wanted != 1:
        raise InputError(
            "compare needs one source of device results. Give one of --traces, --outputs, --run, --runner."
        )
    chosen, graph = target.resolve(required=False), model.load()
    from npufit.compare import compare_outputs, compare_run, compare_traces
    from npufit.compare.pictures import check_folder, write_heat_maps
    from npufit.compare.recorded import open_traces
    from npufit.numerics.inputs import read_inputs
    from npufit.numerics.samples import random_inputs
    from npufit.report.compare import print_compare, progress_bar
    from npufit.report.terminal import print_json

    if heatmaps:
        check_folder(heatmaps)
    samples = read_inputs(graph, inputs) if inputs else []
    with progress_bar() as progress:
        if traces is not None:
            result = compare_traces(graph, samples, open_traces(graph, traces, layer_info), chosen, progress)
        elif outputs:
            result = compare_outputs(graph, samples, outputs, chosen, progress)
        else:
            with running.toolchain(chosen) as toolchain:
                feeds = samples[0] if samples else random_inputs(graph)
                result = compare_run(graph, feeds, toolchain, chosen, budget=max_calls, progress=progress)
            if len(samples) > 1:
                result.notes.append(f"The first of the {len(samples)} samples was run.")
    write_heat_maps(result.culprits, heatmaps)
    if as_json:
        for culprit in result.culprits:
            culprit.pictures = None  # the JSON names the files instead
        print_json(result)
    else:
        print_compare(result, verbose=verbose)
    sys.exit(0 if result.ok else 1)
