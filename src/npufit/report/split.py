"""The document of `split`: the two models, the tensors between them, and the prediction for the head."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from npufit.report.document import Content, Document, Field, Section, Table, Text, Verbatim, notes
from npufit.report.findings import finding_sections, prediction
from npufit.report.words import count, percent, size, some

if TYPE_CHECKING:
    from npufit.api.splitting import BoundaryTensor, Parted
    from npufit.prediction.cut_options import VendorOption


def split_document(result: Parted) -> Document:
    sections = [Section([Table(("type", "shape", "size", "output of the head"), list(map(_row, result.boundary)))])]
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
        yield Field(label, ", ".join(filter(None, facts)))
    if result.equivalent:
        samples = count(result.samples, "sample")
        yield Text(f"Equivalent: together they equal the original on ONNX Runtime ({samples}).", "good")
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
