from typing import Any

import click

from npufit.cli.options import FILE, inputs_option, policy_options, prints_result, run_options, shape_option, targeting
from npufit.report.terminal import tell


@click.command("check")
@click.argument("model", type=FILE, required=False)
@shape_option
@targeting(several=True)
@click.option(
    "--log",
    type=FILE,
    multiple=True,
    help="A vendor's log, report or output folder, or - for a paste; repeatable. MODEL and -t may be left out.",
)
@run_options
@inputs_option
@policy_options
@click.option("--netron", type=FILE, metavar="COPY.onnx", help="Write a copy whose nodes describe their placement.")
@click.option("--model-explorer", type=FILE, metavar="FILE.json", help="Write the placement as its node data.")
@prints_result(html=True)
def command(**options: Any) -> object:
    """Where each node will run, what will go wrong, and why.

    With --log, --run or --runner the toolchain's own answer is set beside the prediction, and counts.

    \b
    Examples:
      npufit check model.onnx -t tda4vh --sdk 9.2
      npufit check model.onnx -t stm32n6 --shape input=1x3x224x224 --json
      npufit check model.onnx -t tda4vm,tda4vh --sdk 9.2,10.1 --html report.html
      npufit check model.onnx --log st_ai_output
      npufit check model.onnx -t sm8650 --run
    """
    if options["model"] is None and not options["log"]:
        raise click.UsageError("Missing argument 'MODEL'.", click.get_current_context())
    for key in ("target", "sdk", "firmware"):
        options[key] = _one_or_several(options[key])
    from npufit.api.checking import check

    return check(**options, tell=tell)


def _one_or_several(texts: tuple[str, ...]) -> str | list[str] | None:
    values = [value.strip() for text in texts for value in text.split(",") if value.strip()]
    values = list(dict.fromkeys(values or texts))
    return values if len(values) > 1 or "all" in map(str.lower, values) else next(iter(values), None)
