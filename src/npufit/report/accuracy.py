"""The document of `accuracy`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

from npufit.report.document import Content, Document, Section, Table, Text, Tone
from npufit.report.words import count, percent, some

if TYPE_CHECKING:
    from npufit.confirmation.accuracy import AccuracyResult, ModelAccuracy


def accuracy_document(result: AccuracyResult) -> Document:
    toolchain = " ".join(filter(None, (result.toolchain, result.version)))
    compared = [model for model in result.models if model.status == "compared"]
    models: list[Content] = [
        Text(f"Rules for {result.target or 'the profile'} against {toolchain}", "strong"),
        Table(("Model", "Partitions (ours/real)", "Nodes agreeing", "On the CPU"), list(map(_row, compared))),
        *(line for model in result.models for line in _details(model)),
    ]
    return Document(Section(models), [Section(list(_totals(result, compared)))])


def _totals(result: AccuracyResult, compared: list[ModelAccuracy]) -> Iterator[Text]:
    if not compared:
        yield Text("The toolchain compiled no model, so there is nothing to compare.", "bad")
        return
    same = "partition count and CPU operators"
    if all(model.actual_partitions is None for model in compared):
        same = "CPU operators (the toolchain gives no partition count)"
    tone: Tone = "good" if result.ok else "warn"
    yield Text(f"Same {same}: {_share(result.models_agreeing, result.models_compared, 'model')}.", tone)
    yield Text(f"Same placement: {_share(result.nodes_agreeing, result.nodes, 'node')}.", tone)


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


def _details(model: ModelAccuracy) -> Iterator[Text]:
    if model.status == "unreadable":
        yield Text(f"{model.file} was left out: {model.message}", "warn")
    elif model.status == "not-compiled":
        foreseen = "as predicted" if model.failure_predicted else "which no rule predicted"
        yield Text(f"{model.file} did not compile, {foreseen}: {model.message}", "warn")
    elif model.misses:
        yield Text(f"{model.file}:")
        kinds = Counter((miss.op, miss.predicted, miss.actual) for miss in model.misses)
        examples = {(miss.op, miss.predicted, miss.actual): miss for miss in reversed(model.misses)}
        for kind, number in kinds.most_common():
            miss = examples[kind]
            reason = f" ({miss.reason})" if miss.reason else ""
            nodes = count(number, f"{miss.op} node")
            yield Text(
                f"{nodes}, such as {miss.node}: predicted {miss.predicted}, really {miss.actual}{reason}", indent=1
            )


def _share(part: int, whole: int, noun: str) -> str:
    return f"{part:,} of {count(whole, noun)}" + (f" ({percent(part / whole)})" if whole else "")
