"""What every report says of a check: is it whole, is it right, and the findings by how much they hurt."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import get_args

from npufit.check.result import CheckResult, Finding, NodeResult
from npufit.report.terminal import Tone, count, say, say_nodes
from npufit.targets.schema import Kind

PLACES = {"npu": "NPU", "cpu": "CPU", "gpu": "GPU"}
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
    if result.whole is None:
        unknown = count(placed["unknown"], "operator")
        return f"Cannot tell if it runs whole: the placement of {unknown} is unknown.", "warn"
    if not result.whole:
        partitions = count(result.partitions, "NPU partition")
        return f"Not whole: {partitions}, {count(placed['cpu'], 'operator')} on the CPU.", "bad"
    helped = [
        f"{placed[place]:,} {words}" for place, words in (("gpu", "on the GPU"), ("hybrid", "hybrid")) if placed[place]
    ]
    return "Whole: nothing falls back to the CPU" + (f" (operators: {', '.join(helped)})." if helped else "."), "good"


def right_answer(result: CheckResult) -> tuple[str, Tone]:
    serious = [group for group in grouped_findings(result) if group.findings[0].kind in ("wrong-result", "crash")]
    known = Counter(group.findings[0].kind for group in serious for finding in group.findings if finding.fails)
    if known:
        words = {"wrong-result": "wrong result", "crash": "crash"}
        return f"Not right: {' and '.join(count(n, words[kind]) for kind, n in known.items())} predicted.", "bad"
    if result.right is None:
        return "Cannot tell if it runs right: some defect rules need shapes known only at run time.", "warn"
    if serious:
        return f"No known defect applies, but {len(serious)} {'are' if serious[1:] else 'is'} suspected.", "warn"
    if not result.target:
        return "No defect rule applies, but without -t only a profile's rules were checked.", "warn"
    if unknown := sum(node.placement == "unknown" for node in result.nodes if not node.wrapper):
        return f"No defect rule applies, but the rules do not cover {count(unknown, 'operator')}.", "warn"
    return "Right, as far as is known: no defect rule applies.", "good"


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
        say_nodes([(node.name, node.op) for node in group.nodes], "at:       ", verbose=verbose)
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
