"""The result of `check` as text: the answer, the findings by how much they hurt, then the partitions."""

from collections import Counter
from dataclasses import dataclass
from typing import get_args

from npufit.check.result import CheckResult, Crossing, Finding, NodeResult
from npufit.report.terminal import Tone, count, percent, say, size, some, table
from npufit.targets.schema import Kind

_MAX_PARTITION_ROWS = 20
_MAX_LIMIT_LENGTH = 240
_PLACES = {"npu": "NPU", "cpu": "CPU", "gpu": "GPU"}


@dataclass
class Group:
    """One rule's findings."""

    findings: list[Finding]
    nodes: list[NodeResult]


def grouped_findings(result: CheckResult) -> list[Group]:
    groups = {finding.rule: Group([finding], []) for finding in result.findings}
    for node in result.nodes:
        for finding in () if node.wrapper else node.findings:
            group = groups.setdefault(finding.rule, Group([], []))
            group.findings.append(finding)
            group.nodes.append(node)

    def harm(group: Group) -> tuple[bool, int, bool, int]:
        first = group.findings[0]
        return first.evidence == "inferred", get_args(Kind).index(first.kind), bool(group.nodes), -len(group.nodes)

    return sorted(groups.values(), key=harm)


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
        return f"No known defect applies, but there is {count(len(serious), 'unproven suspicion')}.".replace(
            "there is", "there are" if len(serious) > 1 else "there is"
        ), "warn"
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
    title = f"suspected {first.kind}" if first.evidence == "inferred" else first.kind.upper()
    say(f"{title}  {first.rule}", "bad" if first.fails else "warn")
    if group.nodes:
        names = [f"{node.name} ({node.op})" for node in group.nodes]
        say(some(names, len(names) if verbose else 4), indent=2, label="at:       ")
    say(first.message, indent=2, label="why:      ")
    seen = dict.fromkeys(", ".join(f"{key} {value}" for key, value in one.seen.items()) for one in group.findings)
    for values in filter(None, list(seen)[: None if verbose else 3]):
        say(values, indent=2, label="seen:     ")
    if first.limit:
        is_short = verbose or len(first.limit) <= _MAX_LIMIT_LENGTH
        shortened = f"{first.limit[:_MAX_LIMIT_LENGTH].rpartition(' ')[0]} ... (npufit explain {first.rule})"
        say(first.limit if is_short else shortened, indent=2, label="limit:    ")
    say(f"{first.evidence}; {first.source}", indent=2, label="evidence: ")
    upgrades = Counter(one.upgrade for one in group.findings if one.upgrade)
    ways = [f"npufit fix can try {', '.join(first.rewrites)}."] if first.rewrites and not rewrites_tried else []
    for upgrade, cured in upgrades.most_common(2):
        ways.append(
            f"Predicted to go away with {upgrade}" + ("." if cured == len(group.findings) else f" ({cured} of them).")
        )
    for way in filter(None, (*ways, first.advice)):
        say(way, indent=2, label="way out:  ")


def _print_leftovers(result: CheckResult, verbose: bool) -> None:
    """Operators that are not plainly on the NPU and that no finding speaks of."""
    for placement, words in (("unknown", "Placement unknown"), ("hybrid", "Hybrid"), ("gpu", "On the GPU")):
        nodes = [node for node in result.nodes if node.placement == placement and not node.findings]
        if nodes:
            say()
            kinds = ", ".join(f"{number} {op}" for op, number in Counter(node.op for node in nodes).most_common())
            say(f"{words}: {kinds}", "warn")
            say(some([node.name for node in nodes], len(nodes) if verbose else 4), indent=2, label="at:       ")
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
            _span(part.nodes),
        )
        for index, part in enumerate(result.subgraphs[: None if verbose else _MAX_PARTITION_ROWS])
    ]
    if rows:
        table(("partition", "nodes", "compute", "in", "out", "from .. to"), rows)
    if len(rows) < result.partitions:
        say(f"and {result.partitions - len(rows)} more; --verbose shows all", "faint", 2)


def _span(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} .. {names[-1]}"
