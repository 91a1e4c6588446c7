"""What every report says of a check: is it whole, is it right, and the findings by how much they hurt."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import get_args

from msgspec import UNSET

from npufit.prediction.bodies import NOT_JUDGED
from npufit.prediction.result import CheckResult, Finding, NodeResult
from npufit.report.terminal import Tone, count, percent, say, say_nodes, some
from npufit.rules.schema import Kind

PLACES = {"npu": "NPU", "cpu": "CPU", "gpu": "GPU"}
_FAULTS = {"wrong-result": "wrong result", "crash": "crash"}
_MAX_LIMIT_LENGTH = 240
_ADDRESS = re.compile(r"https?://(github\.com/[^/\s]+/[^/\s]+|[^/\s]+)\S*")


@dataclass
class Group:
    """One rule's findings."""

    findings: list[Finding]
    nodes: list[NodeResult]


def grouped_findings(result: CheckResult) -> list[Group]:
    groups = {(finding.rule, finding.accepted): Group([finding], []) for finding in result.findings}
    for node in result.nodes:
        for finding in () if node.wrapper else node.findings:
            group = groups.setdefault((finding.rule, finding.accepted), Group([], []))
            group.findings.append(finding)
            group.nodes.append(node)
    return sorted(groups.values(), key=harm)


def harm(group: Group) -> tuple[int, ...]:
    """Sorts the worst first."""
    first = group.findings[0]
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
    faults = [group for group in groups if group.findings[0].kind in _FAULTS]
    doubts = faults or [group for group in groups if group.findings[0].kind == "accuracy"]
    named = some([_with_count(group) for group in doubts], 3)
    doubt = f"{named} {'are' if doubts[1:] else 'is'} suspected" if faults else f"accuracy is at risk from {named}"
    aside = f" Besides, {doubt}." if doubts else ""
    match result.right_because:
        case "fault":
            return f"Not right: {_faults([group for group in faults if group.findings[0].fails])} predicted.", "bad"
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
        if causes := [group for group in groups if group.findings[0].kind == kind]:
            nodes = sum(len(group.nodes) for group in causes)
            parts.append(count(len(causes), words) + f" (at {nodes:,} nodes)" * (nodes > len(causes)))
    return " and ".join(parts)


def _with_count(group: Group) -> str:
    return group.findings[0].rule + f" (at {len(group.nodes):,} nodes)" * (len(group.nodes) > 1)


def print_prediction(result: CheckResult, heading: str = "Predicted") -> None:
    say(f"{heading} for {target_label(result)}", "faint")
    say(*whole_answer(result))
    say(*right_answer(result))


def print_groups(groups: Iterable[Group], *, verbose: bool) -> None:
    for group in groups:
        say()
        print_group(group, verbose=verbose)


def print_notes(notes: list[str]) -> None:
    if notes:
        say()
    for note in notes:
        say(note, "faint", label="Note: ")


def print_group(group: Group, *, verbose: bool = False, rewrites_tried: bool = False) -> None:
    first = group.findings[0]
    title = kind_in_words(first)
    tone: Tone = "strong" if first.accepted is True else "bad" if first.fails else "warn"
    say(f"{title.upper() if title == first.kind else title}  {first.rule}", tone)
    if group.nodes:
        holders = {node.output: (node.name, node.op) for node in group.nodes}
        say_nodes(list(holders.values()), "at:       ", verbose=verbose)
    if len(inner := [one.inner for one in group.findings if one.inner is not UNSET]) > 1:
        say(some(inner, len(inner) if verbose else 4), indent=2, label="inside:   ")
    say(first.message, indent=2, label="why:      ")
    seen = dict.fromkeys(", ".join(f"{key} {value}" for key, value in one.seen.items()) for one in group.findings)
    say_each([values for values in seen if values][: None if verbose else 3], "seen:     ")
    if first.limit:
        is_short = verbose or len(first.limit) <= _MAX_LIMIT_LENGTH
        shortened = f"{first.limit[:_MAX_LIMIT_LENGTH].rpartition(' ')[0]} ... (npufit explain {first.rule})"
        say(first.limit if is_short else shortened, indent=2, label="limit:    ")
    say(f"{first.evidence}; {first.source if verbose else _short_source(first)}", indent=2, label="evidence: ")
    upgrades = Counter(one.upgrade for one in group.findings if one.upgrade)
    ways = [f"npufit fix can try {', '.join(first.rewrites)}."] if first.rewrites and not rewrites_tried else []
    for upgrade, cured in upgrades.most_common(2):
        share = "" if cured == len(group.findings) else f" ({cured} of them)"
        ways.append(f"Predicted to go away with {upgrade}{share}.")
    say_each([way for way in (*ways, first.advice) if way], "way out:  ")


def say_each(texts: list[str], label: str) -> None:
    for index, text in enumerate(texts):
        say(text, indent=2, label=" " * len(label) if index else label)


def _short_source(finding: Finding) -> str:
    """One source, in words if there is one. An address is too long for a line, so only its site is named."""
    sources = finding.source.split("; ")
    first = _ADDRESS.sub(r"\1", min(sources, key=lambda source: "://" in source))
    if len(sources) > 1:
        return f"{first} (-v lists all {len(sources)} sources)"
    return first if first == finding.source else f"{first} (-v gives the address)"
