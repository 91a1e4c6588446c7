from __future__ import annotations

from pathlib import Path

import click
from click.core import ParameterSource

from npufit.cli.options import (
    FILE,
    ModelOptions,
    RunOptions,
    TargetOptions,
    inputs_option,
    json_option,
    run_options,
    shape_option,
    target_options,
    verbose_option,
)
from npufit.errors import InputError


@click.command("probe")
@click.argument("model", type=FILE, required=False, metavar="[MODEL]")
@click.option("-o", "--output", type=FILE, metavar="PROFILE.toml", help="The profile to write, or to add to.")
@run_options
@click.option("--export", "export_to", type=FILE, metavar="DIR", help="Write the suite as files, to run by hand.")
@click.option("--import", "import_from", type=FILE, metavar="DIR", help="Read the outputs saved in such a folder.")
@target_options
@click.option("--op", "--ops", "ops", multiple=True, metavar="Conv,Relu", help="Only these operators; repeatable.")
@click.option(
    "--form",
    "forms",
    multiple=True,
    type=click.Choice(("float", "int8", "uint8"), case_sensitive=False),
    help="Only float models, or QDQ ones with these codes; repeatable.",
)
@click.option("--quick", is_flag=True, help="Vary one setting at a time, and hardly any size.")
@click.option("--pack", type=click.IntRange(1, 1024), default=64, show_default=True, help="Most cases in one build.")
@click.option("--seed", type=click.IntRange(0), default=0, help="Draw other combinations of settings.")
@click.option(
    "--on",
    "platform",
    type=click.Choice(("board", "emulator"), case_sensitive=False),
    help="What ran the models. Only a board lifts a defect that was seen on boards.",
)
@click.option("--label", default="", metavar="TEXT", help="The toolchain's name and version, for the profile.")
@shape_option
@inputs_option
@click.option("--restart", is_flag=True, help="Do not resume an interrupted run.")
@json_option
@verbose_option
def command(
    model: Path | None,
    output: Path | None,
    running: RunOptions,
    export_to: Path | None,
    import_from: Path | None,
    target: TargetOptions,
    ops: tuple[str, ...],
    forms: tuple[str, ...],
    quick: bool,
    pack: int,
    seed: int,
    platform: str | None,
    label: str,
    shapes: tuple[str, ...],
    inputs: tuple[str, ...],
    restart: bool,
    as_json: bool,
    verbose: bool,
) -> None:
    """Measure what a toolchain really does, and write it down as rules.

    It runs thousands of small models, many in each build, or with MODEL just the operators of that model.
    After an interruption, the same command goes on where it stopped.

    \b
    Examples:
      npufit probe -t sm8650 --run -o htp.toml
      npufit probe model.onnx --runner './board.sh {model} {inputs} {outputs}' -o board.toml
      npufit check model.onnx --profile board.toml
    """
    if running.is_wanted + (export_to is not None) + (import_from is not None) != 1:
        raise InputError(
            "Say in one way how to run the cases: --run, --runner 'CMD ...', --export DIR or --import DIR."
        )
    if model is None and (shapes or inputs):
        raise InputError("--shape and --inputs describe a model. Give MODEL, or leave them out.")
    if model and (forms or quick):
        raise InputError("--form and --quick choose from the built-in suite, which MODEL replaces. Leave them out.")
    if import_from and (model or ops or forms or quick):
        raise InputError("--import takes its cases from the folder. Choose them when you export it.")
    if export_to and output:
        raise InputError("--export writes no profile. Give -o later, with --import.")
    if platform and running.run and running.runner is None:
        raise InputError("--on goes with --runner or --import. A built-in toolchain knows where it runs.")
    chosen = target.resolve(required=False)
    from npufit.numerics.inputs import input_files, read_inputs
    from npufit.probe.folder import export_suite, import_suite
    from npufit.probe.suite import Selection
    from npufit.probe.workflow import Options, probe
    from npufit.report.probe import print_export, print_probe, progress_bar
    from npufit.report.terminal import print_json, tell
    from npufit.targets.profiles import existing_profile

    graph = ModelOptions(model, shapes).load() if model else None
    if output:
        existing_profile(output, [*graph.source.files, *input_files(graph, inputs)] if graph else [])
    options = Options(
        selection=Selection([op for text in ops for op in text.replace(",", " ").split()], forms, quick, seed),
        model=graph,
        feeds=read_inputs(graph, inputs)[0] if graph and inputs else None,
        pack_size=pack,
        platform=platform,
        label=label,
        command=repr((running.runner, running.settings)),
        adapts_time_limit=click.get_current_context().get_parameter_source("time_limit") is ParameterSource.DEFAULT,
        restart=restart,
    )
    with progress_bar() as progress:
        if export_to:
            exported = export_suite(export_to, chosen, options, progress)
        elif import_from:
            result = import_suite(import_from, chosen, output, options, progress)
        else:
            with running.toolchain(chosen) as toolchain:
                result = probe(toolchain, chosen, output, options, progress=progress, tell=tell)
    if as_json:
        print_json(exported if export_to else result)
    elif export_to:
        print_export(exported)
    else:
        print_probe(result, verbose=verbose)
