"""Fixes every model of a folder for a target, and prints the before and after table in Markdown.

Input shapes come from FOLDER/MANIFEST.tsv, as for `npufit accuracy`. Samples come from MODEL.npz beside a model, and
are random otherwise; errors and ratios of signal to noise then say little of real data. No model is written.
"""

import argparse
import sys
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from npufit.api.fixing import fix_graph
from npufit.api.quantizing import quantize_graph
from npufit.confirmation.accuracy import list_models
from npufit.errors import InputError, ToolchainError, first_line
from npufit.graph import Array, Graph, load
from npufit.graph.node import bodies
from npufit.graph.runtime import RunError
from npufit.numerics.data.inputs import read_inputs
from npufit.numerics.equivalence import difference
from npufit.numerics.noise import judge_outputs
from npufit.numerics.reference import Feeds
from npufit.numerics.samples import random_inputs
from npufit.prediction.check import check
from npufit.prediction.result import CheckResult
from npufit.rules.target import Target, resolve
from npufit.search.options import SearchOptions
from npufit.text import duration
from npufit.toolchain.interface import Toolchain
from npufit.toolchain.selection import open_toolchain

_REASONS_SHOWN = 3
_PREDICTED = ("Model", "Partitions", "CPU operators", "Estimated time", "Equivalence", "CPU seconds")
_CONFIRMED = ("Real partitions", "Real CPU nodes", "Real error")


@dataclass
class Row:
    cells: list[str]
    left: str
    is_static: bool = True  # no shape and no branch depends on the data
    is_refused: bool = False
    is_whole: bool = False
    is_confirmed: bool = False


@dataclass
class Run:
    cells: tuple[str, str, str]
    is_whole: bool = False


def change(before: object, after: object) -> str:
    return str(before) if before == after else f"{before} → {after}"


def cpu_operators(result: CheckResult) -> int:
    return sum(node.placement == "cpu" and not node.wrapper for node in result.nodes)


def is_static(graph: Graph) -> bool:
    shapes_known = all(tensor.type.shape is not None for op in graph.ops() for tensor in op.outputs if tensor.name)
    return shapes_known and not any(any(bodies(op.node.proto)) for op in graph.ops())


def what_is_left(result: CheckResult) -> str:
    """The operators that keep the model from being whole and right, by the rule that says so."""
    causes: dict[str, Counter[str]] = {one.rule: Counter() for one in result.findings if one.fails}
    for node in result.nodes:
        rules = [one.rule for one in node.findings if one.fails]
        if not rules and node.placement == "unknown":
            suspected = [one.rule for one in node.findings if one.kind == "fallback"]
            rules = [f"unknown: {next(iter(suspected + node.undecided), 'no rule')}"]
        if rules and not node.wrapper:
            causes.setdefault(rules[0], Counter())[node.op] += 1
    reasons = []
    for rule, ops in causes.items():
        names = f"{ops.total()} operators" if len(ops) > _REASONS_SHOWN else ", ".join(f"{ops[op]} {op}" for op in ops)
        reasons.append(f"{names or 'the model'} ({rule})")
    if len(reasons) > _REASONS_SHOWN:
        reasons[_REASONS_SHOWN:] = [f"and {len(reasons) - _REASONS_SHOWN} more"]
    return "; ".join(reasons) or (f"{result.partitions} partitions" if result.partitions > 1 else "")


def really_run(toolchain: Toolchain, subject: Graph, original: Graph, feeds: Feeds) -> Run:
    outcome = toolchain(subject, feeds)
    if outcome.status != "ok":
        return Run((outcome.status,) * 3)
    on_cpu = None if outcome.placement is None else Counter(outcome.placement.values())["cpu"]
    partitions, nodes = ("not told" if count is None else str(count) for count in (outcome.partitions, on_cpu))
    is_whole = outcome.partitions in (None, 1) and on_cpu == 0
    if not outcome.outputs:
        return Run((partitions, nodes, "not run"), is_whole)
    verdicts = judge_outputs(original, feeds, outcome.outputs, toolchain.float_precision).values()
    error = max(share_of_peak(one.expected, outcome.outputs[one.name]) for one in verdicts)
    mark = " (beyond noise)" if any(one.is_wrong for one in verdicts) else ""
    return Run((partitions, nodes, f"{error:.2%}{mark}"), is_whole)


def share_of_peak(expected: Array, actual: Array) -> float:
    """A peak counts as at least 1, since a detector's scores stay near zero on random input."""
    found = difference(expected, actual)
    return found.largest / max(found.peak, 1)


def measure(
    graph: Graph, target: Target, samples: Sequence[Feeds], how: argparse.Namespace, tool: Toolchain | None
) -> Row:
    start = time.process_time()
    if how.quantize:
        fixed, quantized = quantize_graph(graph, target, samples or None, whole=how.whole)
        before, after = check(graph, target), quantized.after
        ratios = [loss.snr_db for loss in quantized.loss if loss.snr_db is not None]
        equivalence = f"{min(ratios):.0f} dB" if ratios else "no error"
    else:
        fixed, result = fix_graph(graph, target, SearchOptions(whole=how.whole), samples)
        before, after, equivalence = result.before, result.after, result.equivalence.status
    cells = [
        change(before.partitions, after.partitions),
        change(cpu_operators(before), cpu_operators(after)),
        change(duration(before.estimate.ms), duration(after.estimate.ms)),
        equivalence,
        f"{time.process_time() - start:.1f}",
    ]
    row = Row(cells, what_is_left(after), is_static(fixed), is_whole=bool(after.whole and after.ok))
    if tool:
        feeds = samples[0] if samples else random_inputs(graph)
        first, second = (really_run(tool, one, graph, feeds) for one in (graph, fixed))
        row.cells += map(change, first.cells, second.cells)
        row.is_confirmed = second.is_whole
    return row


def print_row(cells: Sequence[str]) -> None:
    print("| " + " | ".join(" ".join(cell.replace("|", "\\|").split()) for cell in cells) + " |", flush=True)


def print_table(arguments: argparse.Namespace, target: Target, toolchain: Toolchain | None) -> None:
    models = list_models(arguments.folder, arguments.manifest)
    header = [*_PREDICTED, *(_CONFIRMED if toolchain else ()), "Left"]
    print_row(header)
    print_row(["---"] * len(header))
    rows = []
    for file, shapes in models.items():
        path = arguments.folder / file
        if arguments.only and path.stem not in arguments.only:
            continue
        try:
            graph, data = load(path, shapes), path.with_suffix(".npz")
            samples = read_inputs(graph, [str(data)]) if data.exists() else []
            row = measure(graph, target, samples, arguments, toolchain)
        except (InputError, RunError) as error:
            cause = first_line(error).replace(str(path), "it")
            row = Row([""] * (len(header) - 2), f"refused: {cause}", is_refused=True)
        rows.append(row)
        print_row([path.stem + ("" if row.is_static else " †"), *row.cells, row.left])
    static = [row for row in rows if row.is_static and not row.is_refused]
    print(f"\nPredicted whole: {sum(row.is_whole for row in static)} of {len(static)}.")
    if toolchain:
        witness = f"{toolchain.name} {toolchain.version}, {toolchain.platform}"
        print(f"Confirmed whole: {sum(row.is_confirmed for row in static)} of {len(static)} ({witness}).")
    if refused := sum(row.is_refused for row in rows):
        print(f"Refused, and not counted: {refused}.")
    if not all(row.is_static for row in rows):
        print("† Not counted: a shape or a branch depends on the data.")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("-t", "--target", required=True)
    parser.add_argument("--sdk")
    parser.add_argument("--run", action="store_true", help="also build and run both models on the real toolchain")
    parser.add_argument("--quantize", action="store_true", help="use quantize, which includes fix")
    parser.add_argument("--whole", action="store_true", help="also take cures that are slower than their fallbacks")
    parser.add_argument("--manifest", type=Path, help="a table of input shapes, in place of FOLDER/MANIFEST.tsv")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="these models only, without .onnx")
    arguments = parser.parse_args()
    try:
        target = resolve(arguments.target, arguments.sdk)
        with ExitStack() as stack:
            toolchain = stack.enter_context(closing(open_toolchain(target))) if arguments.run else None
            print_table(arguments, target, toolchain)
    except (InputError, ToolchainError) as error:
        print(error, file=sys.stderr)
        return 2 if isinstance(error, InputError) else 3
    return 0


if __name__ == "__main__":
    sys.exit(main())
