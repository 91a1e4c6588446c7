"""The document of `quantize`: the scheme, the loss, and what the target is predicted to do with the model."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING

from npufit.quantizer.noise import LOST_OUTPUT
from npufit.report.conversion import conversion_section
from npufit.report.document import Content, Document, Field, Section, Text, notes, wrote
from npufit.report.findings import finding_sections, grouped_findings, prediction
from npufit.report.fix import loss_parts
from npufit.report.words import count, some

if TYPE_CHECKING:
    from npufit.api.quantizing import Quantized

_NEXT_STEP = "On the new model, `npufit fix` tells why each of these is left, and `npufit split` cuts off a CPU tail."


def quantize_document(result: Quantized) -> Document:
    is_unfit = any(group.first.fails and group.first.rule != LOST_OUTPUT for group in grouped_findings(result.after))
    sections = [
        conversion_section(result.conversion),
        Section(list(_loss(result))),
        prediction(result.after),
        *finding_sections(result.after, is_detail=lambda finding: finding.kind == "slow"),
        Section([Text(_NEXT_STEP)] if is_unfit else []),
        notes(result.after.notes),
        Section([Text(note, "warn") for note in result.notes]),
        wrote(result.written),
    ]
    return Document(Section(list(_changes(result)), label_width=11), sections)


def _changes(result: Quantized) -> Iterator[Field]:
    activations = f"{'symmetric ' if result.symmetric_activations else ''}{result.activations} activations"
    weights = f"{result.weights} weights per {'channel' if result.per_channel else 'tensor'}"
    yield Field("Quantised", f"{count(result.operators, 'operator')}, with {activations} and {weights}.")
    if result.cleanups:
        yield Field("Clean-ups", "; ".join(result.cleanups) + ".")
    if result.rewrites:
        yield Field("Rewrites", ", ".join(f"{name} ({times})" for name, times in result.rewrites.items()) + ".")
    by_reason: dict[str, list[str]] = defaultdict(list)
    for entry in result.in_float:
        by_reason[entry.reason].append(f"{entry.node} ({entry.op})")
    for reason, names in by_reason.items():
        yield Field("In float", f"{', '.join(names)}: {reason}.", short=f"{some(names)}: {reason}.")


def _loss(result: Quantized) -> Iterator[Content]:
    data = count(result.samples, "random sample" if result.random_data else "sample")
    data = (
        f"{result.held_out:,} of {data}, set aside for this" if result.held_out else f"the {data} that gave the ranges"
    )
    yield Text(f"Loss against the original on ONNX Runtime, over {data}:")
    yield from loss_parts(result.loss)
    if result.noise_sources:
        places = [f"{one.node} ({one.op}, down to {one.snr_db_after:.0f} dB)" for one in result.noise_sources]
        remedy = "--keep-float NODE spares them, or --precision int16 on a chip that has it."
        yield Field("Most is lost at", f"{', '.join(places)}, on the first sample. {remedy}")
