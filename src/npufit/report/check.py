"""The result of `check` as text: the answer, the findings by how much they hurt, then the partitions."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import get_args

from npufit.check.result import CheckResult, Crossing, Finding, NodeResult
from npufit.report.terminal import Tone, count, percent, say, say_nodes, size, table
from npufit.targets.schema import Kind

_MAX_PARTITION_ROWS = 10
_LONGEST_SPAN = 32
_MAX_LIMIT_LENGTH = 240
_ADDRESS = re.compile(r"https?://(github\.com/[^/\s]+/[^/\s]+|[^/\s]+)\S*")
_PLACES = {"npu": "NPU", "cpu": "CPU", "gpu": "GPU"}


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
        return (
            f"Cannot tell if it runs whole: the placement of {count(placed['unknown'], 'operator')} is unknown.",
            "warn",
        )
    if not result.whole:
        return (
            f"Not whole: {count(result.partitions, 'NPU partition')}, {count(placed['cpu'], 'operator')} on the CPU.",
            "bad",
        )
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


def print_check(result: CheckResult, *, verbose: bool = False) -> None:
    say(f"Predicted for {target_label(result)}", "faint")
    say(*whole_answer(result))
    say(*right_answer(result))
    for group in grouped_findings(result):
        say()
        print_group(group, verbose=verbose)
    _print_leftovers(result, verbose)
    say()
    shares = (f"{percent(share)} {_PLACES.get(place, place)}" for place, share in result.compute_share.items())
    say(", ".join(shares) or "not known", label="Compute: ")
    _print_partitions(result, verbose)
    if result.units:
        uses = (f"{unit} {count(use.uses, 'use')} ({use.available} on chip)" for unit, use in result.units.items())
        say(", ".join(uses), label="Units: ")
    if verbose:
        say()
        table(("placement", "op", "node"), ((node.placement, node.op, node.name) for node in result.nodes))
    print_notes(result.notes)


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
        ways.append(
            f"Predicted to go away with {upgrade}" + ("." if cured == len(group.findings) else f" ({cured} of them).")
        )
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


def _print_leftovers(result: CheckResult, verbose: bool) -> None:
    """Operators that are not plainly on the NPU and that no finding speaks of."""
    for placement, words in (("unknown", "Placement unknown"), ("hybrid", "Hybrid"), ("gpu", "On the GPU")):
        nodes = [node for node in result.nodes if node.placement == placement and not node.findings]
        if nodes:
            say()
            kinds = ", ".join(f"{number} {op}" for op, number in Counter(node.op for node in nodes).most_common())
            say(f"{words}: {kinds}", "warn")
            say_nodes([(node.name, "") for node in nodes], "at:       ", verbose=verbose)
    if any(node.placement_once_cured for node in result.nodes):
        left = Counter(node.op for node in result.nodes if node.placement_once_cured == "cpu" and not node.wrapper)
        say()
        remaining = ", ".join(f"{number} {op}" for op, number in left.most_common()) or "nothing known"
        say(remaining, label="Still on the CPU once the model-wide fallback is cured: ")


def _print_partitions(result: CheckResult, verbose: bool) -> None:
    def total(crossings: list[Crossing]) -> str:
        sizes = [crossing.bytes for crossing in crossings]
        return size(None if None in sizes else sum(filter(None, sizes)))

    rows = [
        (
            index,
            len(part.nodes),
            percent(part.compute_share),
            total(part.inputs),
            total(part.outputs),
            _span(part.nodes, verbose),
        )
        for index, part in enumerate(result.subgraphs[: None if verbose else _MAX_PARTITION_ROWS])
    ]
    if rows:
        table(("partition", "nodes", "compute", "in", "out", "from .. to"), rows)
    if len(rows) < result.partitions:
        say(f"and {result.partitions - len(rows)} more; --verbose shows all", "faint", 2)


def _span(names: list[str], verbose: bool) -> str:
    whole = names[0] if len(names) == 1 else f"{names[0]} .. {names[-1]}"
    return whole if verbose or len(names) == 1 or len(whole) <= _LONGEST_SPAN else f"{names[0]} .."
