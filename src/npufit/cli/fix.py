from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from npufit.cli.options import (
    FILE,
    ModelOptions,
    RunOptions,
    TargetOptions,
    bundle,
    inputs_option,
    json_option,
    model_options,
    run_options,
    target_options,
    verbose_option,
)
from npufit.errors import InputError

if TYPE_CHECKING:
    from npufit.fix.result import FixResult
    from npufit.heal.workflow import HealOptions
    from npufit.targets.target import Target

_DEFAULT_MAX_CALLS = 30


@dataclass(frozen=True)
class LoopOptions:
    max_calls: int | None
    learn: Path | None
    reproducers: Path | None
    restart: bool

    def refuse_without_a_toolchain(self, running: RunOptions) -> None:
        given = {"--max-calls": self.max_calls, "--learn": self.learn, "--reproducers": self.reproducers}
        for option, value in (given | {"--restart": self.restart, "--tool-option": running.settings}).items():
            if value:
                raise InputError(f"{option} is for a real toolchain. Add --run or --runner.")

    def resolve(self, output: Path, inputs: Sequence[Path], running: RunOptions, target: Target) -> HealOptions:
        """Refuses, before any call is made, a path that would fail or destroy something at the end."""
        from npufit.heal.workflow import HealOptions
        from npufit.targets.profiles import existing_profile

        # A device such as /dev/null has no folder of ours beside it.
        is_special = output.exists() and not output.is_file()
        reproducers = self.reproducers or (None if is_special else output.with_name(f"{output.stem}.faults"))
        state = None if is_special else output.with_name(f".{output.name}.npufit-state")
        if reproducers and not next(one for one in (reproducers, *reproducers.parents) if one.exists()).is_dir():
            raise InputError(f"{reproducers} is a file, or lies under one. Name a folder with --reproducers.")
        written = [path.resolve() for path in (output, self.learn, reproducers) if path]
        if len(set(written)) < len(written):
            raise InputError("-o, --learn and --reproducers need a path each. Choose different ones.")
        if self.learn:
            existing_profile(self.learn, inputs)
        identity = repr((running.runner, running.settings, Path.cwd(), target.name, target.tools, target.precision))
        return HealOptions(self.max_calls or _DEFAULT_MAX_CALLS, reproducers, self.learn, state, identity, self.restart)


loop_options = bundle(
    "loop",
    LoopOptions,
    click.option(
        "--max-calls", type=click.IntRange(1), metavar="N", help=f"Toolchain calls. Default: {_DEFAULT_MAX_CALLS}."
    ),
    click.option("--learn", type=FILE, metavar="PROFILE.toml", help="Add the faults and their cures to a profile."),
    click.option("--reproducers", type=FILE, metavar="DIR", help="Where they go. Default: OUT.faults, beside OUT."),
    click.option("--restart", is_flag=True, help="Do not resume an interrupted run."),
)


@click.command("fix")
@model_options
@target_options
@click.option("-o", "--output", type=FILE, required=True, metavar="OUT.onnx", help="Where to write the model.")
@inputs_option
@click.option("--use", multiple=True, metavar="REWRITE[@NODE]", help="Prefer a rewrite, or apply it to one node.")
@click.option("--forbid", multiple=True, metavar="REWRITE", help="Never use this rewrite.")
@click.option("--keep", multiple=True, metavar="NODE", help="Leave this node as it is.")
@click.option("--max-added-compute", type=click.FloatRange(0), metavar="PERCENT", help="Cap the compute that is added.")
@click.option("--approximate", is_flag=True, help="Allow rewrites that change the results slightly.")
@click.option("--suspicions", is_flag=True, help="Also rewrite around defects that are only inferred.")
@run_options
@loop_options
@json_option
@verbose_option
def command(
    model: ModelOptions,
    target: TargetOptions,
    output: Path,
    inputs: tuple[str, ...],
    use: tuple[str, ...],
    forbid: tuple[str, ...],
    keep: tuple[str, ...],
    max_added_compute: float | None,
    approximate: bool,
    suspicions: bool,
    running: RunOptions,
    loop: LoopOptions,
    as_json: bool,
    verbose: bool,
) -> None:
    """Write an equivalent model that fits the target.

    With --run or --runner the toolchain itself is asked, and faults that no rule knows are found and cured too.

    \b
    Examples:
      npufit fix model.onnx -t tda4vh --sdk 9.2 -o fixed.onnx
      npufit fix gru.onnx -t stm32n6 --use affine-to-depthwise -o fixed.onnx
      npufit fix model.onnx --runner './on_board.sh {model} {inputs} {outputs}' --learn board.toml -o fixed.onnx
    """
    if not running.is_wanted:
        loop.refuse_without_a_toolchain(running)
    chosen, graph = target.resolve(required=not running.is_wanted), model.load()
    from npufit.files import check_destination
    from npufit.fix.options import FixOptions
    from npufit.fix.workflow import fix
    from npufit.graph import save
    from npufit.numerics.inputs import read_inputs
    from npufit.report.fix import print_fix
    from npufit.report.terminal import print_json, tell

    check_destination(output, [*graph.source.files, *target.profiles, *map(Path, inputs)])
    options = FixOptions(use, forbid, keep, max_added_compute, approximate, suspicions)
    samples = read_inputs(graph, inputs) if inputs else ()
    result: FixResult
    if running.is_wanted:
        from npufit.heal.workflow import heal
        from npufit.report.heal import print_heal

        settings = loop.resolve(output, [*graph.source.files, *map(Path, inputs)], running, chosen)
        with running.toolchain(chosen) as toolchain:
            _, result = heal(
                graph, chosen, toolchain, settings, options, samples, write=lambda best: save(best, output), tell=tell
            )
        print_text = partial(print_heal, result)
    else:
        fixed, result = fix(graph, chosen, options, samples)
        save(fixed, output)
        print_text = partial(print_fix, result)
    if as_json:
        print_json(result)
    else:
        print_text(str(output), verbose=verbose)
    sys.exit(0 if result.ok else 1)
