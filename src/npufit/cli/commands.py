"""The subcommands. Each imports its heavy parts only when it runs, as the functions of `npufit` do."""

import shlex
import sys
from pathlib import Path
from typing import Any

import click

import npufit
from npufit.cli.interaction import ask_person, progress_display
from npufit.cli.options import (
    FILE,
    complete_target,
    inputs_option,
    json_option,
    max_calls_option,
    model_options,
    policy_options,
    print_result,
    prints_result,
    reproducers_option,
    restart_option,
    run_options,
    shape_option,
    target_options,
    targeting,
    whole_option,
)
from npufit.report.document import Document, Section, Table, Text, Verbatim
from npufit.report.terminal import show, tell


@click.command()
@click.argument("model", type=FILE, required=False)
@shape_option
@targeting(several=True)
@click.option(
    "--log",
    type=FILE,
    multiple=True,
    help="A vendor's log, report or output folder, or - for a paste; repeatable. MODEL and -t may be left out.",
)
@click.option("--learn", type=FILE, metavar="PROFILE.toml", help="Save a board's times, so that estimates follow them.")
@run_options
@inputs_option
@policy_options
@click.option("--rank/--no-rank", default=True, help="Rank several targets by what they do after fix and quantize.")
@click.option("--netron", type=FILE, metavar="COPY.onnx", help="Write a copy whose nodes describe their placement.")
@click.option("--model-explorer", type=FILE, metavar="FILE.json", help="Write the placement as its node data.")
@prints_result(html=True)
def check(**options: Any) -> object:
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
    return npufit.check(**options)


@click.command()
@model_options
@target_options
@click.option("-o", "--output", type=FILE, required=True, metavar="OUT.onnx", help="Where to write the model.")
@inputs_option
@click.option("--use", multiple=True, metavar="REWRITE[@NODE]", help="Prefer a rewrite, or apply it to one node.")
@click.option("--forbid", multiple=True, metavar="REWRITE", help="Never use this rewrite.")
@click.option("--keep", multiple=True, metavar="NODE", help="Leave this node as it is.")
@click.option("--max-added-compute", type=click.FloatRange(0), metavar="PERCENT", help="Cap the compute that is added.")
@click.option("--approximate", is_flag=True, help="Allow rewrites that change the results slightly.")
@whole_option
@click.option("--balance/--no-balance", default=True, help="With --inputs, prepare for the toolchain's quantiser.")
@click.option("--suspicions", is_flag=True, help="Also rewrite around defects that are only inferred.")
@run_options
@max_calls_option
@click.option("--learn", type=FILE, metavar="PROFILE.toml", help="Add the faults and their cures to a profile.")
@reproducers_option
@restart_option
@policy_options
@prints_result(html=True)
def fix(**options: Any) -> object:
    """Write an equivalent model that fits the target.

    With --run or --runner the toolchain itself is asked, and faults that no rule knows are found and cured too.

    \b
    Examples:
      npufit fix model.onnx -t tda4vh --sdk 9.2 -o fixed.onnx
      npufit fix gru.onnx -t stm32n6 --use affine-to-depthwise -o fixed.onnx
      npufit fix model.onnx --runner './on_board.sh {model} {inputs} {outputs}' \\
          --learn board.toml -o fixed.onnx
    """
    return npufit.fix(**options)


@click.command()
@model_options
@click.option(
    "--traces", type=FILE, metavar="DIR", help="TIDL's layer traces, or a folder or .npz of arrays by tensor."
)
@click.option(
    "--layer-info", type=FILE, multiple=True, help="TIDL's artifacts folder, if --traces has no layer_info.txt."
)
@click.option("--outputs", multiple=True, metavar="[NAME=]FILE", help="The device's final outputs; repeatable.")
@run_options
@click.option("--max-calls", type=click.IntRange(1), default=24, show_default=True, help="Limit on toolchain calls.")
@restart_option
@inputs_option
@target_options
@click.option("-o", "--heatmaps", type=FILE, metavar="DIR", help="For the heat maps. Default: a new temporary folder.")
@prints_result(html=True)
def compare(**options: Any) -> object:
    """The first layer that the device gets wrong, and how.

    \b
    Examples:
      npufit compare model.onnx --traces traces/ --inputs frame.npz
      npufit compare model.onnx --outputs network_val_io.npz -t stm32n6
      npufit compare model.onnx --run -t sm8650
      npufit compare model.onnx --runner './board.sh {model} {inputs} {outputs}'
    """
    from npufit.comparison.pictures import write_heat_maps

    with progress_display(counts=False) as progress:
        result = npufit.compare(**options, progress=progress)
    if not options["heatmaps"]:
        write_heat_maps(result.culprits, None)
    return result


@click.command()
@model_options
@click.option("-o", "--output", type=FILE, required=True, metavar="DIR", help="Folder for the reproducer.")
@click.option(
    "--check",
    metavar="'CMD {model}'",
    help="A command that exits non-zero while the fault is there. It may also take {inputs} and {expected}.",
)
@run_options
@click.option("--interactive", is_flag=True, help="Ask about each candidate, for a board that is flashed by hand.")
@click.option(
    "--fault",
    type=click.Choice(("wrong-result", "crash", "hang", "fallback"), case_sensitive=False),
    help="With --run: the kind of fault. Default: the worst that the model shows.",
)
@click.option("--match", metavar="REGEX", help="A failure is this fault if a line of its output matches; '' takes any.")
@target_options
@inputs_option
@click.option("--no-shrink", is_flag=True, help="Leave tensor sizes and attributes alone.")
@click.option("--anonymize", is_flag=True, help="Rename every node and tensor.")
@click.option("--keep-values", is_flag=True, help="Write the reproducer even if the fault needs your weights or data.")
@click.option(
    "--repeat",
    type=click.IntRange(1),
    default=1,
    metavar="N",
    help="For a fault that comes and goes: tries before a candidate counts as healthy.",
)
@click.option(
    "--max-calls",
    type=click.IntRange(4),
    metavar="N",
    help="Stop searching and write the best so far. The 8 calls that prove it are never left out.",
)
@restart_option
@prints_result(verbose=False)
def reduce(interactive: bool, no_shrink: bool, **options: Any) -> object:
    """A minimal reproducer of a fault, ready to be posted.

    Weights and data are replaced with synthetic values. If the fault needs yours, nothing is written
    without --keep-values.
    After an interruption, the same command goes on where it stopped.

    \b
    Examples:
      npufit reduce model.onnx --check './build.sh {model}' -o repro
      npufit reduce model.onnx -t sm8650 --run -o repro
    """
    return npufit.reduce(**options, ask=ask_person if interactive else None, shrink=not no_shrink)


@click.command()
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
    type=click.Choice(("float", "int8", "uint8", "int16", "mixed"), case_sensitive=False),
    help="Only float models, or QDQ ones with these types or both widths; repeatable.",
)
@click.option("--quick", is_flag=True, help="Vary one setting at a time, and hardly any size.")
@click.option("--minutes", type=float, metavar="N", help="Stop after N minutes, with a profile of what was measured.")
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
@restart_option
@prints_result(html=True)
def probe(**options: Any) -> object:
    """Measure what a toolchain really does, as rules.

    It runs thousands of small models, many in each build, or with MODEL just the operators of that model.
    The most telling cases run first, and the profile is kept current. After an interruption or --minutes, the same
    command goes on where it stopped.

    \b
    Examples:
      npufit probe -t sm8650 --run -o htp.toml
      npufit probe model.onnx --runner './board.sh {model} {inputs} {outputs}' \\
          -o board.toml
      npufit check model.onnx --profile board.toml
    """
    with progress_display(counts=True) as progress:
        return npufit.probe(**options, progress=progress)


@click.command()
@model_options
@target_options
@click.option("-o", "--output", type=FILE, required=True, metavar="OUT.onnx", help="Where to write the model.")
@click.option("--inputs", multiple=True, metavar="DATA", help="Real samples, such as an .npz by input name.")
@click.option("--random-inputs", is_flag=True, help="Take the ranges from random data, only to try the placement.")
@click.option(
    "--min-snr", type=float, default=20.0, metavar="DB", help="What each output must keep of its signal. Default: 20."
)
@click.option("--keep-float", multiple=True, metavar="NODE", help="Leave this node in float.")
@whole_option
@click.option("--fix/--no-fix", default=True, help="Rewrite what the target refuses. On by default.")
@run_options
@max_calls_option
@reproducers_option
@restart_option
@prints_result(html=True)
def quantize(**options: Any) -> object:
    """Quantise a float model for the target, and make it fit.

    Where 8 bits miss --min-snr and the chip can mix widths, some layers get 16. --precision int8 forbids that.
    With --run or --runner the result is repaired on the toolchain, as by fix, and its accuracy is measured there.

    \b
    Examples:
      npufit quantize model.onnx -t stm32n6 --inputs samples.npz -o int8.onnx
      npufit quantize model.onnx -t sm8650 --precision int16 \\
          --inputs samples.npz -o int16.onnx
    """
    with progress_display(counts=True) as progress:
        return npufit.quantize(**options, progress=progress)


@click.command()
@model_options
@target_options
@click.option("--at", multiple=True, metavar="TENSOR", help="End the head at this tensor or node; repeatable.")
@click.option(
    "-o",
    "--output",
    type=FILE,
    required=True,
    metavar="DIR",
    help="Gets head.onnx and tail.onnx. NAME.onnx gives NAME_head.onnx and NAME_tail.onnx.",
)
@inputs_option
@prints_result()
def split(**options: Any) -> object:
    """Cut a model into an NPU head and a CPU tail.

    With a target, the head is the most that is predicted to run whole there. Without one, it ends before the first
    operators that depend on the data, such as NonMaxSuppression and TopK.

    \b
    Examples:
      npufit split detector.onnx -t tda4vm --sdk 9.2 -o parts
      npufit split detector.onnx --at boxes --at scores -o parts
    """
    return npufit.split(**options)


@click.command()
@click.argument("folder", type=FILE)
@target_options
@run_options
@shape_option
@click.option("--manifest", type=FILE, help="A table of input shapes by file. Default: FOLDER/MANIFEST.tsv.")
@json_option
def accuracy(folder: Path, manifest: Path | None, as_json: bool, **options: Any) -> None:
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

    request = Request(**options)
    chosen = request.resolve()
    with request.session(chosen) as session:
        result = measure(folder, chosen, session, options["shape"], manifest, tell)
    print_result(result, accuracy_document(result), as_json)
    sys.exit(0 if result.ok else 1)


@click.command()
@click.argument("name", required=False, shell_complete=complete_target)
@json_option
def targets(name: str | None, as_json: bool) -> None:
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


@click.command()
@click.argument("rule")
@click.option("--profile", "profiles", type=FILE, multiple=True, help="Look in this profile first.")
@json_option
def explain(rule: str, profiles: tuple[Path, ...], as_json: bool) -> None:
    """What a rule catches, its evidence, and the way out.

    \b
    Examples:
      npufit explain tidl-softmax-not-flat
      npufit explain my-rule --profile board.toml
    """
    from npufit.report.targets import explanation_document
    from npufit.rules.listing import explain

    messages = []
    if "log" in rule.lower():  # they take ONNX to load
        from npufit.toolchain.messages import as_rules

        messages = as_rules()
    result = explain(rule, profiles, messages)
    print_result(result, explanation_document(result), as_json)


@click.command()
@click.argument("name", required=False)
@click.option("-o", "--output", type=FILE, metavar="OUT.onnx", help="Where to write it. Default: NAME.onnx.")
def example(name: str | None, output: Path | None) -> None:
    """Write a small model of a real forum case. Without NAME, list them.

    \b
    Example:
      npufit example n6_neg
    """
    from npufit.examples import build, examples, find, is_example
    from npufit.files import atomic_write, check_destination

    if name is None:
        rows = [(key, f"{one.target} {one.sdk}", one.story) for key, one in examples().items()]
        show(Document(Section([Table(("name", "target", "what happens"), rows, is_flush=True)])))
        return
    name, example = find(name)
    path, content = output or Path(f"{name}.onnx"), build(example).SerializeToString()
    check_destination(path, is_ours=is_example)
    with atomic_write(path) as stream:
        stream.write(content)
    arguments = f"{shlex.quote(str(path))} -t {example.target} --sdk {example.sdk}"
    commands = (f"npufit check {arguments}", f"npufit fix {arguments} -o fixed.onnx")
    steps = [Verbatim(f"Wrote {path}. Try:"), *(Verbatim(one, indent=1) for one in commands)]
    show(Document(Section([Text(example.story), *steps])))


COMMANDS = [check, fix, compare, reduce, probe, quantize, split, accuracy, targets, explain, example]
