from typing import Any

import click

from npufit.cli.options import FILE, inputs_option, prints_result, run_options, shape_option, target_options
from npufit.report.terminal import tell


@click.command("probe")
@click.argument("model", type=FILE, required=False, metavar="[MODEL]")
@click.option("-o", "--output", type=FILE, metavar="PROFILE.toml", help="The profile to write, or to add to.")
@run_options
@click.option("--export", type=FILE, metavar="DIR", help="Write the suite as files, to run by hand.")
@click.option("--import", "import_from", type=FILE, metavar="DIR", help="Read the outputs saved in such a folder.")
@target_options
@click.option("--op", "--ops", "op", multiple=True, metavar="Conv,Relu", help="Only these operators; repeatable.")
@click.option(
    "--form",
    multiple=True,
    type=click.Choice(("float", "int8", "uint8"), case_sensitive=False),
    help="Only float models, or QDQ ones with these integer types; repeatable.",
)
@click.option("--quick", is_flag=True, help="Vary one setting at a time, and hardly any size.")
@click.option("--pack", type=click.IntRange(1, 1024), default=64, show_default=True, help="Most cases in one build.")
@click.option("--seed", type=click.IntRange(0), default=0, help="Draw other combinations of settings.")
@click.option(
    "--on",
    type=click.Choice(("board", "emulator"), case_sensitive=False),
    help="What ran the models. Only a board lifts a defect that was seen on boards.",
)
@click.option("--label", default="", metavar="TEXT", help="The toolchain's name and version, for the profile.")
@shape_option
@inputs_option
@click.option("--restart", is_flag=True, help="Do not resume an interrupted run.")
@prints_result(html=True)
def command(**options: Any) -> object:
    """Measure what a toolchain really does, as rules.

    It runs thousands of small models, many in each build, or with MODEL just the operators of that model.
    After an interruption, the same command goes on where it stopped.

    \b
    Examples:
      npufit probe -t sm8650 --run -o htp.toml
      npufit probe model.onnx --runner './board.sh {model} {inputs} {outputs}' \\
          -o board.toml
      npufit check model.onnx --profile board.toml
    """
    from npufit.api.probing import probe
    from npufit.report.progress import probe_progress

    with probe_progress() as progress:
        return probe(**options, progress=progress, tell=tell)
