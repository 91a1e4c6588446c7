"""The document of `check`: the answer, the findings, then the partitions."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from npufit.report.document import BRIEF, DETAIL, Alarm, Content, Document, Field, NodeList, Section, Table, notes
from npufit.report.findings import PLACES, finding_sections, prediction
from npufit.report.maps import placement_map
from npufit.report.words import count, percent, size, tally

if TYPE_CHECKING:
    from npufit.prediction.result import CheckResult, Crossing

_MAX_PARTITION_ROWS = 10
_LONGEST_SPAN = 32


def check_document(result: CheckResult) -> Document:
    nodes = [(placement_cell(node.placement), node.op, node.name) for node in result.nodes]
    sections = [
        *finding_sections(result),
        *_unexplained(result),
        Section(list(_totals(result))),
        Section([Table(("placement", "op", "node"), nodes)], shown_in=DETAIL),
        notes(result.notes),
    ]
    return Document(prediction(result), sections, maps=[placement_map("Placement", result)])


def placement_cell(placement: str) -> str:
    return Alarm(placement) if placement == "cpu" else placement


def _unexplained(result: CheckResult) -> Iterator[Section]:
    """Operators that are not plainly on the NPU and that no finding speaks of."""
    for placement, words in (("unknown", "Placement unknown"), ("hybrid", "Hybrid"), ("gpu", "On the GPU")):
        if nodes := [node for node in result.nodes if node.placement == placement and not node.findings]:
            title = f"{words}: {', '.join(tally(node.op for node in nodes))}"
            yield Section([NodeList("at", [node.name for node in nodes])], title, "warn", label_width=10)
    if any(node.placement_once_cured for node in result.nodes):
        left = tally(node.op for node in result.nodes if node.placement_once_cured == "cpu" and not node.wrapper)
        label = "Still on the CPU once the model-wide fallback is cured"
        yield Section([Field(label, ", ".join(left) or "nothing known")])


def _totals(result: CheckResult) -> Iterator[Content]:
    shares = (f"{percent(share)} {PLACES.get(place, place)}" for place, share in result.compute_share.items())
    yield Field("Compute", ", ".join(shares) or "not known")
    yield _partitions(result, is_brief=True)
    yield _partitions(result, is_brief=False)
    if result.units:
        uses = (f"{unit} {count(use.uses, 'use')} ({use.available} on chip)" for unit, use in result.units.items())
        yield Field("Units", ", ".join(uses))


def _partitions(result: CheckResult, *, is_brief: bool) -> Table:
    def total(crossings: list[Crossing]) -> str:
        sizes = [crossing.bytes for crossing in crossings]
        return size(None if None in sizes else sum(filter(None, sizes)))

    def span(names: list[str]) -> str:
        whole = names[0] if len(names) == 1 else f"{names[0]} .. {names[-1]}"
        return f"{names[0]} .." if is_brief and len(names) > 1 and len(whole) > _LONGEST_SPAN else whole

    header = ("partition", "nodes", "compute", "in", "out", "from .. to")
    rows = [
        (index, len(one.nodes), percent(one.compute_share), total(one.inputs), total(one.outputs), span(one.nodes))
        for index, one in enumerate(result.subgraphs)
    ]
    more = f"and {len(rows) - _MAX_PARTITION_ROWS} more; --verbose shows all"
    return Table(header, rows, _MAX_PARTITION_ROWS, more, shown_in=BRIEF if is_brief else DETAIL)
