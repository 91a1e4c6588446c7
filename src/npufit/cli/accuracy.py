import sys
from pathlib import Path
from typing import Any

import click

from npufit.cli.options import FILE, json_option, print_result, run_options, shape_option, target_options
from npufit.report.terminal import tell


@click.command("accuracy")
@click.argument("folder", type=FILE)
@target_options
@run_options
@shape_option
@click.option("--manifest", type=FILE, help="A table of input shapes by file. Default: FOLDER/MANIFEST.tsv.")
@json_option
def command(
    folder: Path, shape: dict[str, tuple[int, ...]], manifest: Path | None, as_json: bool, **options: Any
) -> None:
    """How often the predictions agree with the real toolchain.

    Compiles every .onnx file under FOLDER. Exit status 1 means that some prediction was wrong.

    \b
    Examples:
      npufit accuracy models/ -t sm8650
      npufit accuracy models/ -t tda4vh \\
          --runner 'python board.py {model} {inputs} {outputs} {placement}'
    """
    from npufit.api.request import Request
    from npufit.confirmation.accuracy import measure
    from npufit.report.accuracy import accuracy_document

    request = Request(None, **options)
    chosen = request.resolve()
    with request.session(chosen) as session:
        result = measure(folder, chosen, session, shape, manifest, tell)
    print_result(result, accuracy_document(result), as_json)
    sys.exit(0 if result.ok else 1)
