"""The documents of `check`: for one target the answer, findings and partitions, and for several a row each."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING

from npufit.prediction.result import all_findings
from npufit.report.document import (
    BRIEF,
    DETAIL,
    TERMINAL,
    Alarm,
    Content,
    Document,
    Field,
    GraphMap,
    NodeList,
    Section,
    Table,
    Text,
    notes,
    only_in,
)
from npufit.report.estimate import estimate_section
from npufit.report.findings import (
    PLACES,
    Group,
    finding_section,
    finding_sections,
    grouped_findings,
    harm,
    kind_in_words,
    prediction,
    right_answer,
    whole_answer,
)
from npufit.report.per_tensor import per_tensor_section
from npufit.report.ranking import ranking_section
from npufit.report.words import count, percent, size, some, tally
from npufit.rules.target import DEFAULT_FIRMWARE_NOTE, NEWEST_SDK_NOTE

if TYPE_CHECKING:
    from npufit.api.checking import Checked, CheckedSideBySide
    from npufit.prediction.result import CheckResult, Crossing

_MAX_PARTITION_ROWS = 10
_LONGEST_SPAN = 32
_MOST_COLUMNS = 10


def check_document(result: Checked) -> Document:
    nodes = [(placement_cell(node.placement), node.title, node.name) for node in result.nodes]
    sections = [
        *finding_sections(result),
        per_tensor_section(result, result.model_file),
        *_unexplained(result),
        Section(list(_totals(result))),
        estimate_section(result),
        Section([Table(("placement", "op", "node"), nodes)], shown_in=DETAIL),
        notes(result.notes),
    ]
    return Document(prediction(result), sections, [GraphMap("Placement", result)])


def placement_cell(placement: str) -> str:
    return Alarm(placement) if placement == "cpu" else placement


def _unexplained(result: CheckResult) -> Iterator[Section]:
    """Operators that are not plainly on the NPU and that no finding speaks of."""
    for placement, words in (("unknown", "Placement unknown"), ("hybrid", "Hybrid"), ("gpu", "On the GPU")):
        if nodes := [node for node in result.nodes if node.placement == placement and not node.findings]:
            title = f"{words}: {', '.join(tally(node.op for node in nodes))}"
            titles = [node.title for node in nodes if node.index is not None]
            yield Section([NodeList("at", [node.name for node in nodes], titles)], title, "warn", label_width=10)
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

    titles = {node.name: node.title for node in result.nodes if node.index is not None}

    def span(names: list[str]) -> str:
        names = [titles.get(name, name) for name in names]
        whole = names[0] if len(names) == 1 else f"{names[0]} .. {names[-1]}"
        return f"{names[0]} .." if is_brief and len(names) > 1 and not titles and len(whole) > _LONGEST_SPAN else whole

    header = ("partition", "nodes", "compute", "in", "out", "from .. to")
    rows = [
        (index, len(one.nodes), percent(one.compute_share), total(one.inputs), total(one.outputs), span(one.nodes))
        for index, one in enumerate(result.subgraphs)
    ]
    more = f"and {len(rows) - _MAX_PARTITION_ROWS} more; --verbose shows all"
    return Table(header, rows, _MAX_PARTITION_ROWS, more, shown_in=BRIEF if is_brief else DETAIL)


def side_by_side_document(result: CheckedSideBySide) -> Document:
    names = _labels(result)
    by_rule: dict[tuple[str, str], dict[int, Group]] = defaultdict(dict)
    for number, one in enumerate(result.checks, 1):
        for group in grouped_findings(one):
            by_rule[kind_in_words(group.first), group.first.rule][number] = group
    ranked = sorted(by_rule.items(), key=lambda item: min(map(harm, item[1].values())))
    explained = []
    for _, groups in ranked:
        largest = max(groups.values(), key=lambda group: len(group.nodes))
        explained.append(finding_section(largest, [Field("on", ", ".join(names[number - 1] for number in groups))]))
    sections = [
        ranking_section(result.ranking, names),
        Section(list(_matrix(ranked, len(names))) if ranked else []),
        *only_in(DETAIL, explained),
        *only_in(BRIEF, [notes(dict.fromkeys(_notes(result, names, is_brief=True)))]),
        *only_in(DETAIL, [notes(_notes(result, names, is_brief=False))]),
    ]
    maps = list(map(GraphMap, names, result.checks))
    return Document(Section(list(_overview(result, names))), sections, maps, maps_come_first=len(maps) <= 2)


def _labels(result: CheckedSideBySide) -> list[str]:
    """Short names that tell the checks apart."""
    short = [f"{one.target} {one.sdk}" for one in result.checks]
    return [
        name if short.count(name) == 1 else f"{name} {one.firmware or ''}".strip()
        for name, one in zip(short, result.checks)
    ]


def _overview(result: CheckedSideBySide, names: list[str]) -> Iterator[Content]:
    yield Text("Predicted. Right: no known defect applies. CPU, GPU, unknown: operators.", "faint")
    if fitting := [name for name, one in zip(names, result.checks) if _answers(one) == ("yes", "yes")]:
        yield Text(f"Whole and right on {len(fitting)} of {len(names)}: {some(fitting, 8)}.", "good")
    else:
        yield Text(f"Not known to be whole and right on any of the {len(names)}.", "warn" if result.ok else "bad")
    if curable := [name for name, one in zip(names, result.checks) if _has_cures(one)]:
        yield Text(f"`npufit fix` knows a rewrite for every failure on {some(curable, 8)}.", "faint")
    yield Text("", shown_in=TERMINAL)
    rows = [(number, name, *_target_row(one)) for number, (name, one) in enumerate(zip(names, result.checks), 1)]
    yield Table(
        ("#", "target", "whole", "right", "partitions", "CPU", "GPU", "unknown", "NPU work"), rows, is_flush=True
    )


def _answers(result: CheckResult) -> tuple[str, str]:
    """A "yes" is a headline without any doubt."""
    pairs = ((result.whole, whole_answer(result)[1]), (result.right, right_answer(result)[1]))
    whole, right = (Alarm("NO") if answer is False else "yes" if tone == "good" else "?" for answer, tone in pairs)
    return whole, right


def _has_cures(result: CheckResult) -> bool:
    failing = [finding for finding in all_findings(result) if finding.fails]
    return bool(failing) and all(finding.rewrites for finding in failing)


def _target_row(result: CheckResult) -> tuple[object, ...]:
    placed: list[str] = [node.placement for node in result.nodes if not node.wrapper]
    share = percent(result.compute_share.get("npu", 0))
    return *_answers(result), result.partitions, *map(placed.count, ("cpu", "gpu", "unknown")), share


def _matrix(ranked: list[tuple[tuple[str, str], dict[int, Group]]], total: int) -> Iterator[Content]:
    if total > _MOST_COLUMNS:
        rows = [(kind, f"{rule} on #{', #'.join(map(str, groups))}") for (kind, rule), groups in ranked]
        yield Table(("kind", "rule"), rows, is_flush=True)
    else:
        yield Text("Nodes that each finding stands on (* the model as a whole):")
        numbers = range(1, total + 1)
        cells = [
            (*((len(groups[one].nodes) or "*") if one in groups else "." for one in numbers), f"{rule} ({kind})")
            for (kind, rule), groups in ranked
        ]
        yield Table((*(f"#{number}" for number in numbers), "rule"), cells, is_flush=True)
    yield Text("--verbose explains each finding.", "faint", shown_in=BRIEF)


def _notes(result: CheckedSideBySide, names: list[str], *, is_brief: bool) -> Iterator[str]:
    """A note that holds for only some of the targets names them. Without -v, one stands for all default versions."""
    holders: dict[str, list[str]] = defaultdict(list)
    general = {}
    for name, one in zip(names, result.checks):
        general[NEWEST_SDK_NOTE.format(one.sdk)] = "Where no SDK was named, the newest known is assumed."
        general[DEFAULT_FIRMWARE_NOTE.format(one.firmware)] = (
            "Each SDK's default firmware is assumed; --firmware names others."
        )
        for note in one.notes:
            holders[note].append(name)
    for note, held in holders.items():
        if is_brief and note in general:
            yield general[note]
        else:
            yield note if len(held) == len(names) else f"{some(held, 3)}: {note}"
