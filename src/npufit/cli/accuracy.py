import sys
from pathlib import Path

import click

from npufit.cli.options import (
    FILE,
    RunOptions,
    TargetOptions,
    json_option,
    parse_shapes,
    run_options,
    shape_option,
    target_options,
)


@click.command("accuracy")
@click.argument("folder", type=FILE)
@target_options
@run_options
@shape_option
@click.option("--manifest", type=FILE, help="A table of input shapes by file. Default: FOLDER/MANIFEST.tsv.")
@json_option
def command(
    folder: Path,
    target: TargetOptions,
    running: RunOptions,
    shapes: tuple[str, ...],
    manifest: Path | None,
    as_json: bool,
) -> None:
    """How often the predictions agree with the real toolchain.

    Compiles every .onnx file under FOLDER. Exit status 1 means that some prediction was wrong.

    \b
    Examples:
      npufit accuracy models/ -t sm8650
      npufit accuracy models/ -t tda4vh --runner 'python board.py {model} {inputs} {outputs} {placement}'
    """
    chosen, pinned = target.resolve(), parse_shapes(shapes)
    from npufit.confirm.accuracy import measure
    from npufit.report.accuracy import print_accuracy
    from npufit.report.terminal import print_json, tell

    with running.toolchain(chosen) as toolchain:
        result = measure(folder, chosen, toolchain, pinned, manifest, tell)
    if as_json:
        print_json(result)
    else:
        print_accuracy(result)
    sys.exit(0 if result.ok else 1)
