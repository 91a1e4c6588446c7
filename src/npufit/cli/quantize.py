from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from npufit.cli.options import (
    FILE,
    ModelOptions,
    TargetOptions,
    json_option,
    model_options,
    target_options,
    verbose_option,
)
from npufit.errors import InputError

if TYPE_CHECKING:
    from npufit.graph import Graph
    from npufit.numerics.reference import Feeds
    from npufit.targets.target import Target


@click.command("quantize")
@model_options
@target_options
@click.option("-o", "--output", type=FILE, required=True, metavar="OUT.onnx", help="Where to write the model.")
@click.option("--inputs", multiple=True, metavar="DATA", help="Real samples, such as an .npz by input name.")
@click.option("--random-inputs", is_flag=True, help="Take the ranges from random data, only to try the placement.")
@click.option("--keep-float", multiple=True, metavar="NODE", help="Leave this node in float.")
@click.option("--fix/--no-fix", "rewriting", default=True, help="Rewrite what the target refuses. On by default.")
@json_option
@verbose_option
def command(
    model: ModelOptions,
    target: TargetOptions,
    output: Path,
    inputs: tuple[str, ...],
    random_inputs: bool,
    keep_float: tuple[str, ...],
    rewriting: bool,
    as_json: bool,
    verbose: bool,
) -> None:
    """Quantise a float model in the target's scheme, make it fit, and report the loss.

    \b
    Examples:
      npufit quantize model.onnx -t stm32n6 --inputs samples.npz -o int8.onnx
      npufit quantize model.onnx -t sm8650 --precision int16 --inputs samples.npz -o int16.onnx
    """
    if bool(inputs) == random_inputs:
        raise InputError(
            "Give either --inputs or --random-inputs, not both."
            if inputs
            else "Ranges from random data would ruin the model's accuracy. "
            "Give real samples with --inputs DATA, or --random-inputs just to try the placement."
        )
    chosen, graph = target.resolve(), model.load()
    from npufit.files import check_destination
    from npufit.graph import save
    from npufit.numerics.inputs import input_files, read_inputs
    from npufit.quantize.preparation import refuse_unless_float
    from npufit.quantize.workflow import quantize
    from npufit.report.quantize import print_quantize
    from npufit.report.terminal import print_json

    refuse_unless_float(graph)
    check_destination(output, [*graph.source.files, *target.profiles, *input_files(graph, inputs)])
    samples = read_inputs(graph, inputs) if inputs else None
    quantized, result = quantize(graph, chosen, samples, keep_float, fit if rewriting else None)
    save(quantized, output)
    if as_json:
        print_json(result)
    else:
        print_quantize(result, str(output), verbose=verbose)
    sys.exit(0 if result.ok else 1)


def fit(graph: Graph, target: Target, samples: Sequence[Feeds], keep: Sequence[str]) -> tuple[Graph, list[str]]:
    from npufit.fix.options import FixOptions
    from npufit.fix.workflow import fix

    fixed, result = fix(graph, target, FixOptions(keep=keep), samples)
    return fixed, [applied.rewrite for applied in result.rewrites]
