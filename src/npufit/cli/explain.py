from pathlib import Path

import click

from npufit.cli.options import FILE, json_option


@click.command("explain")
@click.argument("rule")
@click.option("--profile", "profiles", type=FILE, multiple=True, help="Look in this profile first.")
@json_option
def command(rule: str, profiles: tuple[Path, ...], as_json: bool) -> None:
    """What a rule catches, its evidence, and the way out.

    \b
    Examples:
      npufit explain tidl-softmax-not-flat
      npufit explain my-rule --profile board.toml
    """
    from npufit.report.targets import print_explanation
    from npufit.report.terminal import print_json
    from npufit.rules.listing import explain

    result = explain(rule, profiles)
    if as_json:
        print_json(result)
    else:
        print_explanation(result)
