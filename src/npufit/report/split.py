"""The document of `split`: the two models, the tensors between them, and the prediction for the head."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from npufit.prediction.cut_time import CutTimes
from npufit.report.conversion import conversion_section
from npufit.report.document import Content, Document, Field, Section, Table, Text, Verbatim, notes
from npufit.report.findings import finding_sections, prediction
from npufit.report.words import count, percent, size, some
from npufit.text import duration

if TYPE_CHECKING:
    from npufit.api.splitting import BoundaryTensor, Parted
    from npufit.prediction.cut_options import VendorOption


def split_document(result: Parted) -> Document:
    sections = [Section([Table(("type", "shape", "size", "output of the head"), list(map(_row, result.boundary)))])]
    sections.insert(0, conversion_section(result.conversion))
    if causes := [f"{one.node} ({one.op}: {one.reason})" for one in result.obstacles]:
        sections.append(Section([Field("The head ends before", ", ".join(causes), short=some(causes))]))
    if check := result.head_check:
        sections.append(prediction(check, "The head, predicted"))
        sections += finding_sections(check, is_detail=lambda finding: not finding.fails)
    sections += map(_option, result.options)
    sections.append(notes([*result.notes, *(check.notes if check else ())]))
    return Document(Section(list(_answer(result))), sections)


def _answer(result: Parted) -> Iterator[Content]:
    for label, part in (("Head", result.head), ("Tail", result.tail)):
        facts = (part.path, count(part.operators, "operator"), f"{percent(part.compute_share)} of the compute")
        yield Field(label, ", ".join(filter(None, (*facts, None if part.ms is None else f"about {duration(part.ms)}"))))
    times = CutTimes(result.head.ms, result.tail.ms, result.uncut_ms)
    if result.head_check and times.together is not None and times.uncut is not None:
        is_slower = (times.added_ms or 0) > 0
        both = f"{duration(times.together)} together, {duration(times.uncut)} uncut"
        basis = f"Estimated ({result.head_check.estimate.basis})"
        yield Text(f"{basis}: {both}." + " This cut costs time." * is_slower, "warn" if is_slower else "plain")
    if result.equivalent:
        samples = count(result.samples, "sample")
        reach = ", up to the opaque nodes," if result.conversion and result.conversion.opaque else ""
        yield Text(f"Equivalent: together they equal the original{reach} on ONNX Runtime ({samples}).", "good")
    else:
        yield Text("Not checked against the original; see the note below.", "warn")


def _option(option: VendorOption) -> Section:
    parts: list[Content] = [Verbatim(option.text)] if option.text else []
    if option.caveat:
        parts.append(Text(option.caveat, "faint" if option.text else "warn"))
    return Section(parts, f"{option.purpose}:", "plain")


def _row(tensor: BoundaryTensor) -> tuple[str, ...]:
    shape = "?" if tensor.shape is None else "x".join("?" if dim is None else str(dim) for dim in tensor.shape)
    return tensor.dtype, shape or "scalar", size(tensor.bytes), tensor.name
