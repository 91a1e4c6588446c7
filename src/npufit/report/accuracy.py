"""The result of `accuracy` as text."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

from npufit.report.terminal import Tone, count, percent, say, some, table

if TYPE_CHECKING:
    from npufit.confirmation.accuracy import AccuracyResult, ModelAccuracy


def print_accuracy(result: AccuracyResult) -> None:
    toolchain = " ".join(filter(None, (result.toolchain, result.version)))
    say(f"Rules for {result.target or 'the profile'} against {toolchain}", "strong")
    compared = [model for model in result.models if model.status == "compared"]
    if compared:
        table(("Model", "Partitions (ours/real)", "Nodes agreeing", "On the CPU"), map(_row, compared))
    for model in result.models:
        _print_details(model)
    say()
    if not compared:
        say("The toolchain compiled no model, so there is nothing to compare.", "bad")
        return
    same = "partition count and CPU operators"
    if all(model.actual_partitions is None for model in compared):
        same = "CPU operators (the toolchain gives no partition count)"
    tone: Tone = "good" if result.ok else "warn"
    say(f"Same {same}: {_share(result.models_agreeing, result.models_compared, 'model')}.", tone)
    say(f"Same placement: {_share(result.nodes_agreeing, result.nodes, 'node')}.", tone)


def _row(model: ModelAccuracy) -> tuple[str, ...]:
    actual = "?" if model.actual_partitions is None else model.actual_partitions
    on_cpu = some(model.actual_cpu_ops) or "nothing"
    if model.predicted_cpu_ops != model.actual_cpu_ops:
        on_cpu += f" (predicted: {some(model.predicted_cpu_ops) or 'nothing'})"
    return (
        model.file,
        f"{model.predicted_partitions}/{actual}",
        f"{model.nodes - len(model.misses)}/{model.nodes}",
        on_cpu,
    )


def _print_details(model: ModelAccuracy) -> None:
    if model.status == "unreadable":
        say(f"{model.file} was left out: {model.message}", "warn")
    elif model.status == "not-compiled":
        foreseen = "as predicted" if model.failure_predicted else "which no rule predicted"
        say(f"{model.file} did not compile, {foreseen}: {model.message}", "warn")
    elif model.misses:
        say(f"{model.file}:")
        kinds = Counter((miss.op, miss.predicted, miss.actual) for miss in model.misses)
        examples = {(miss.op, miss.predicted, miss.actual): miss for miss in reversed(model.misses)}
        for kind, number in kinds.most_common():
            miss = examples[kind]
            reason = f" ({miss.reason})" if miss.reason else ""
            nodes = count(number, f"{miss.op} node")
            say(f"{nodes}, such as {miss.node}: predicted {miss.predicted}, really {miss.actual}{reason}", indent=2)


def _share(part: int, whole: int, noun: str) -> str:
    return f"{part:,} of {count(whole, noun)}" + (f" ({percent(part / whole)})" if whole else "")
