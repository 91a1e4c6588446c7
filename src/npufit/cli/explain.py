from pathlib import Path

import click

from npufit.cli.options import FILE, json_option, print_result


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
    from npufit.report.targets import explanation_document
    from npufit.rules.listing import explain

    result = explain(rule, profiles)
    print_result(result, explanation_document(result), as_json)
