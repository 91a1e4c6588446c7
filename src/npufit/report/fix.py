"""The document of `fix`: before and after, what changed at what cost, and why anything was left."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from npufit.report.document import (
    DETAIL,
    PAGE,
    Content,
    Document,
    Field,
    NodeList,
    Section,
    Text,
    Verbatim,
    at_most,
    fields,
    notes,
    wrote,
)
from npufit.report.findings import (
    finding_facts,
    finding_section,
    grouped_findings,
    right_answer,
    target_label,
    whole_answer,
)
from npufit.report.loss import loss_parts
from npufit.report.maps import placement_map
from npufit.report.words import count, percent

if TYPE_CHECKING:
    from npufit.api.fixing import Fixed
    from npufit.report.maps import GraphMap
    from npufit.search.result import AppliedRewrite, LeftOver, TensorRange

_MAX_REASONS, _MAX_LIMITS = 4, 2


def fix_document(result: Fixed) -> Document:
    answer: list[Content] = [
        Text(f"Predicted for {target_label(result.after)}", "faint"),
        *fields("Before", [whole_answer(result.before)[0], right_answer(result.before)[0]]),
        Field("After", *whole_answer(result.after)),
        Field("", *right_answer(result.after)),
    ]
    sections = [
        *changes(result),
        *_remaining(result),
        advice(result),
        notes(result.after.notes),
        wrote(result.written),
        *cured_findings(result),
    ]
    return Document(Section(answer, label_width=8), sections, maps=before_and_after(result))


def before_and_after(result: Fixed) -> list[GraphMap]:
    return [placement_map("Before", result.before), placement_map("After", result.after, is_fixed=True)]


def changes(result: Fixed) -> list[Section]:
    """Each rewrite with its cost, and how the new model compares with the old."""
    alike: dict[tuple[str, ...], list[AppliedRewrite]] = defaultdict(list)
    for applied in result.rewrites:
        alike[*applied.chain, applied.grade].append(applied)
    first, *rest = *(_rewrite(group, result.operations_before) for group in alike.values()), _totals(result)
    return [first, *(replace(section, is_joined=True) for section in rest)]


def advice(result: Fixed) -> Section:
    lines = result.advice_lines
    return Section([Verbatim(line.text, indent=1) if line.is_to_paste else Text(line.text) for line in lines])


def cured_findings(result: Fixed) -> Iterator[Section]:
    """For the page, the predicted findings that are gone. What a toolchain showed has sections of its own."""
    left = {group.first.rule for group in grouped_findings(result.after)}
    for group in grouped_findings(result.before):
        if group.first.rule not in left and group.first.origin != "toolchain":
            title = f"Gone: {finding_section(group).title}"
            yield Section(list(finding_facts(group)), title, "good", "cured", shown_in=PAGE)


def _rewrite(group: list[AppliedRewrite], operations_before: int) -> Section:
    names, ops = zip(*dict.fromkeys((applied.node, applied.op) for applied in group))
    parts: list[Content] = [NodeList("at", names, ops)]
    if cured := dict.fromkeys(rule for applied in group for rule in applied.cured):
        parts.append(Field("cures", ", ".join(cured)))
    nodes = count(sum(len(applied.added) for applied in group), "new node")
    work = _growth(sum(applied.added_operations for applied in group), operations_before)
    parts.append(Field("cost", f"{nodes}, {work} compute"))
    worst = max(group, key=lambda applied: applied.largest_error)
    error = f"{worst.largest_error:.2g}" + (" quantisation steps" if worst.error_in_steps else "")
    parts.append(Field("error", f"{f'at most {error}' if worst.largest_error else 'none'} when run alone"))
    if limits := [limit for applied in group for limit in applied.limits]:
        parts.append(Field("holds", _only_while(limits, len(limits)), "warn", _only_while(limits, _MAX_LIMITS)))
    return Section(parts, f"{' + '.join(group[0].chain)} ({group[0].grade})", label_width=7)


def _totals(result: Fixed) -> Section:
    parts: list[Content] = [Field("Clean-ups", "; ".join(result.cleanups) + ".")] if result.cleanups else []
    if result.rewrites:
        growth = _growth(result.operations_after - result.operations_before, result.operations_before)
        nodes_before, nodes_after = len(result.before.nodes), len(result.after.nodes)
        parts.append(Field("In all", f"{count(nodes_after, 'node')} (before: {nodes_before:,}), {growth} compute."))
    else:
        parts.append(Text("No operator was rewritten."))
    is_sure = result.equivalence.status in ("identical", "rounding")
    parts.append(
        Field("Equivalent" if is_sure else "Checked", result.equivalence.detail, "plain" if is_sure else "warn")
    )
    return Section([*parts, *loss_parts(result.equivalence.loss)])


def _only_while(limits: list[TensorRange], most: int) -> str:
    def end(value: float | None, missing: str) -> str:
        return missing if value is None else f"{value:.3g}"

    ranges = [f"{one.tensor!r} is a number from {end(one.low, '-inf')} to {end(one.high, 'inf')}" for one in limits]
    if ranges[most:]:
        ranges[most:] = [f"likewise {count(len(ranges) - most, 'more tensor')}"]
    return f"only while {', and '.join(ranges)}. Every sample stays well inside that."


def _growth(added: int, total: int) -> str:
    share = percent(abs(added) / total) if total else f"{abs(added):,} operations"
    return f"{share} {'more' if added > 0 else 'less'}" if added else "the same"


def _remaining(result: Fixed) -> Iterator[Section]:
    left = {entry.node: entry for entry in result.left}
    for group in grouped_findings(result.after):
        reasons = _reasons([left[node.name] for node in group.nodes if node.name in left])
        section = finding_section(group, reasons, rewrites_tried=True)
        yield replace(section, shown_in=DETAIL) if group.first.kind == "slow" else section


def _reasons(entries: list[LeftOver]) -> list[Field]:
    reasons = dict.fromkeys(
        f"{rewrite}: {reason}" if rewrite else reason for entry in entries for rewrite, reason in entry.reasons.items()
    )
    more = Field("", f"and {len(reasons) - _MAX_REASONS} more reasons; --verbose shows all", "faint")
    return at_most(_MAX_REASONS, fields("left", list(reasons)), more)
