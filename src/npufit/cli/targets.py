import click

from npufit.cli.options import complete_target, json_option, print_result


@click.command("targets")
@click.argument("name", required=False, shell_complete=complete_target)
@json_option
def command(name: str | None, as_json: bool) -> None:
    """The chips that -t accepts, and their SDK releases.

    \b
    Examples:
      npufit targets
      npufit targets tda4vm
    """
    from npufit.report.targets import target_document, targets_document
    from npufit.rules.listing import list_targets

    result = list_targets(name)
    print_result(result, targets_document(result) if name is None else target_document(result.targets[0]), as_json)
