import click

from npufit.cli.options import complete_target, json_option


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
    from npufit.report.targets import print_target, print_targets
    from npufit.report.terminal import print_json
    from npufit.rules.listing import list_targets

    result = list_targets(name)
    if as_json:
        print_json(result)
    elif name is None:
        print_targets(result)
    else:
        print_target(result.targets[0])
