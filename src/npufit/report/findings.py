"""What every report says of a check: is it whole, is it right, and the findings by how much they hurt."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, get_args

from msgspec import UNSET

from npufit.prediction.result import CheckResult, Finding, NodeResult
from npufit.prediction.verdict import NOT_JUDGED
from npufit.report.document import (
    DETAIL,
    TERMINAL,
    Content,
    Field,
    NodeList,
    Section,
    Text,
    Tone,
    at_most,
    fields,
    only_in,
)
from npufit.report.words import count, percent, some
from npufit.rules.schema import Kind

if TYPE_CHECKING:
    from npufit.search.result import LeftOver

PLACES = {"npu": "NPU", "cpu": "CPU", "gpu": "GPU"}
_FAULTS = {"wrong-result": "wrong result", "crash": "crash"}
_MAX_LIMIT_LENGTH, _MAX_REASONS = 240, 4
_MOST_SEEN, _MOST_SEEN_ON_PAGE = 3, 5  # a rule may have seen other values at each of a thousand nodes
_ADDRESS = re.compile(r"https?://(github\.com/[^/\s]+/[^/\s]+|[^/\s]+)\S*")


@dataclass
class Group:
    """One rule's findings."""

    findings: list[Finding]
    nodes: list[NodeResult] = field(default_factory=list)

    @property
    def first(self) -> Finding:
        return self.findings[0]


def grouped_findings(result: CheckResult) -> list[Group]:
    groups = {(finding.rule, finding.accepted): Group([finding]) for finding in result.findings}
    for node in result.nodes:
        for finding in () if node.wrapper else node.findings:
            group = groups.setdefault((finding.rule, finding.accepted), Group([]))
            group.findings.append(finding)
            group.nodes.append(node)
    return sorted(groups.values(), key=harm)


def harm(group: Group) -> tuple[int, ...]:
    """Sorts the worst first."""
    first = group.first
    doubt = first.accepted is True, first.evidence == "inferred"
    return *doubt, get_args(Kind).index(first.kind), bool(group.nodes), -len(group.nodes)


def kind_in_words(finding: Finding) -> str:
    kind = f"suspected {finding.kind}" if finding.evidence == "inferred" else finding.kind
    return f"accepted {kind}" if finding.accepted is True else kind


def target_label(result: CheckResult) -> str:
    parts = [result.target or "profile", result.sdk and f"SDK {result.sdk}"]
    return ", ".join(filter(None, [*parts, result.firmware and f"firmware {result.firmware}", result.precision]))


def whole_answer(result: CheckResult) -> tuple[str, Tone]:
    placed = Counter[str](node.placement for node in result.nodes if not node.wrapper)
    partitions = count(result.partitions, "NPU partition")
    match result.whole_because:
        case "fallback":
            return f"Not whole: {partitions}, {count(placed['cpu'], 'operator')} on the CPU.", "bad"
        case "split":
            return f"Not whole: {partitions}, though no operator is known to fall back.", "warn"
        case "on-gpu":
            share = percent(result.compute_share["gpu"])
            return f"Not whole: {share} of the compute is on the GPU, which is slower than the NPU.", "warn"
        case "unknown":
            unknown = count(placed["unknown"], "operator")
            return f"Cannot tell if it runs whole: the placement of {unknown} is unknown.", "warn"
        case "not-built":
            return "Cannot tell if it runs whole: the toolchain failed on it.", "warn"
        case "partial-log":
            return "Cannot tell if it runs whole: the log is partial.", "warn"
    helped = [
        f"{placed[place]:,} {words}" for place, words in (("gpu", "on the GPU"), ("hybrid", "hybrid")) if placed[place]
    ]
    return "Whole: nothing falls back to the CPU" + (f" (operators: {', '.join(helped)})." if helped else "."), "good"


def right_answer(result: CheckResult) -> tuple[str, Tone]:
    groups = grouped_findings(result)
    faults = [group for group in groups if group.first.kind in _FAULTS]
    doubts = faults or [group for group in groups if group.first.kind == "accuracy"]
    named = some([_with_count(group) for group in doubts], 3)
    doubt = f"{named} {'are' if doubts[1:] else 'is'} suspected" if faults else f"accuracy is at risk from {named}"
    aside = f" Besides, {doubt}." if doubts else ""
    match result.right_because:
        case "fault":
            return f"Not right: {_faults([group for group in faults if group.first.fails])} predicted.", "bad"
        case "suspected" | "accuracy":
            return f"No known defect applies, but {doubt}.", "warn"
        case "no-defect":
            return "Right, as far as is known: no defect rule applies.", "good"
        case "outputs-agree":
            return f"Right on the data that was run: the outputs agree with the reference.{aside}", "good"
        case "outputs-noisy":
            return f"Usable on the data that was run, but far from the reference.{aside}", "warn"
        case "undecided" if any(NOT_JUDGED.id in node.undecided for node in result.nodes):
            why = "a body of an If, Loop or Scan could not be judged"
        case "undecided":
            why = "some defect rules need shapes known only at run time"
        case "no-target":
            why = "without -t only a profile's rules were checked"
        case "not-covered":
            unknown = sum(node.placement == "unknown" for node in result.nodes if not node.wrapper)
            why = f"the rules do not cover {count(unknown, 'operator')}"
        case "not-run":
            why = "the toolchain has not shown that its outputs agree" + ", and no known defect applies" * bool(
                result.target
            )
        case "not-compared":
            why = "an output could not be compared"
    return f"Cannot tell if it runs right: {why}.{aside}", "warn"


def _faults(groups: list[Group]) -> str:
    """Each rule is one cause, however many nodes it stands on."""
    parts = []
    for kind, words in _FAULTS.items():
        if causes := [group for group in groups if group.first.kind == kind]:
            nodes = sum(len(group.nodes) for group in causes)
            parts.append(count(len(causes), words) + f" (at {nodes:,} nodes)" * (nodes > len(causes)))
    return " and ".join(parts)


def _with_count(group: Group) -> str:
    return group.first.rule + f" (at {len(group.nodes):,} nodes)" * (len(group.nodes) > 1)


def prediction(result: CheckResult, heading: str = "Predicted") -> Section:
    target = Text(f"{heading} for {target_label(result)}", "faint")
    return Section([target, Text(*whole_answer(result)), Text(*right_answer(result))])


def finding_sections(
    result: CheckResult,
    is_detail: Callable[[Finding], bool] = lambda _: False,
    *,
    left: Sequence[LeftOver] | None = None,
) -> Iterator[Section]:
    """A section for each rule, the worst first. `is_detail` picks those that show only with -v.

    `left` is for a model that `fix` made, and holds its reasons against each rewrite.
    """
    by_node = {entry.node: entry for entry in left or ()}
    for group in grouped_findings(result):
        reasons = _reasons([by_node[node.name] for node in group.nodes if node.name in by_node])
        section = finding_section(group, reasons, rewrites_tried=left is not None)
        yield replace(section, shown_in=DETAIL) if is_detail(group.first) else section


def finding_section(group: Group, more: Sequence[Content] = (), *, rewrites_tried: bool = False) -> Section:
    """What one rule found, the ways out, and then `more`."""
    first, words = group.first, kind_in_words(group.first)
    kind = "accepted" if first.accepted is True else "suspected" if first.evidence == "inferred" else first.kind
    return Section(
        [*finding_facts(group), *fields("way out", _ways_out(group, rewrites_tried)), *more],
        f"{words.upper() if kind == first.kind else words}  {first.rule}",
        "strong" if first.accepted is True else "bad" if first.fails else "warn",
        kind,
        label_width=10,
    )


def finding_facts(group: Group) -> Iterator[Content]:
    """Where the rule spoke, why, and on what evidence."""
    first = group.first
    if holders := {node.output: node for node in group.nodes}.values():
        yield NodeList("at", [node.name for node in holders], [node.title for node in holders])
    if len(inner := [one.inner for one in group.findings if one.inner is not UNSET]) > 1:
        yield Field("inside", ", ".join(inner), short=some(inner))
    yield Field("why", first.message)
    values = dict.fromkeys(", ".join(f"{key} {value}" for key, value in one.seen.items()) for one in group.findings)
    seen = at_most(_MOST_SEEN, fields("seen", filter(None, values)))
    yield from (*seen[:_MOST_SEEN_ON_PAGE], *only_in(TERMINAL, seen[_MOST_SEEN_ON_PAGE:]))
    if first.limit:
        shortened = f"{first.limit[:_MAX_LIMIT_LENGTH].rpartition(' ')[0]} ... (npufit explain {first.rule})"
        yield Field("limit", first.limit, short=shortened if len(first.limit) > _MAX_LIMIT_LENGTH else None)
    yield Field("evidence", f"{first.evidence}; {first.source}", short=f"{first.evidence}; {_short_source(first)}")


def _reasons(entries: list[LeftOver]) -> list[Field]:
    reasons = dict.fromkeys(
        f"{rewrite}: {reason}" if rewrite else reason for entry in entries for rewrite, reason in entry.reasons.items()
    )
    more = Field("", f"and {len(reasons) - _MAX_REASONS} more reasons; --verbose shows all", "faint")
    return at_most(_MAX_REASONS, fields("left", list(reasons)), more)


def _ways_out(group: Group, rewrites_tried: bool) -> Iterator[str]:
    """An update of the firmware comes before a rewrite, and a rewrite before another SDK."""
    first = group.first
    rewrites = [f"npufit fix can try {', '.join(first.rewrites)}."] if first.rewrites and not rewrites_tried else []
    yield from () if first.needs_only_firmware else rewrites
    for upgrade, cured in Counter(one.upgrade for one in group.findings if one.upgrade).most_common(2):
        share = "" if cured == len(group.findings) else f" ({cured} of them)"
        yield f"Predicted to go away with {upgrade}{share}."
    if first.advice:
        yield first.advice
    yield from rewrites if first.needs_only_firmware else ()


def _short_source(finding: Finding) -> str:
    """One source, in words if there is one. An address is too long for a line, so only its site is named."""
    sources = finding.source.split("; ")
    first = _ADDRESS.sub(r"\1", min(sources, key=lambda source: "://" in source))
    if len(sources) > 1:
        return f"{first} (-v lists all {len(sources)} sources)"
    return first if first == finding.source else f"{first} (-v gives the address)"
