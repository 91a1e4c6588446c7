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
@json_option
@verbose_option
def command(
    model: ModelOptions,
    target: TargetOptions,
    at: tuple[str, ...],
    output: Path,
    inputs: tuple[str, ...],
    as_json: bool,
    verbose: bool,
) -> None:
    """Cut a model into an NPU head and a CPU tail.

    With a target, the head is the most that is predicted to run whole there. Without one, it ends before the first
    operators that depend on the data, such as NonMaxSuppression and TopK.

    \b
    Examples:
      npufit split detector.onnx -t tda4vm --sdk 9.2 -o parts
      npufit split detector.onnx --at boxes --at scores -o parts
    """
    chosen, graph = target.resolve(required=False), model.load()
    from npufit.numerics.inputs import input_files, read_inputs
    from npufit.report.split import print_split
    from npufit.report.terminal import print_json
    from npufit.split.workflow import split
    from npufit.split.writing import destinations, write

    paths = destinations(output, [*graph.source.files, *input_files(graph, inputs), *target.profiles])
    samples = read_inputs(graph, inputs) if inputs else []
    parts = split(graph, chosen if target.name or target.profiles else None, at, samples)
    write(parts, paths)
    if as_json:
        print_json(parts.result)
    else:
        print_split(parts.result, verbose=verbose)
    sys.exit(0 if parts.result.ok else 1)
