"""The result of `check` as text: the answer, the findings, then the partitions."""

from collections import Counter

from npufit.prediction.result import CheckResult, Crossing
from npufit.report.findings import PLACES, grouped_findings, print_groups, print_notes, print_prediction
from npufit.report.terminal import count, percent, say, say_nodes, size, table

_MAX_PARTITION_ROWS = 10
_LONGEST_SPAN = 32


def print_check(result: CheckResult, *, verbose: bool = False) -> None:
    print_prediction(result)
    print_groups(grouped_findings(result), verbose=verbose)
    _print_leftovers(result, verbose)
    say()
    shares = (f"{percent(share)} {PLACES.get(place, place)}" for place, share in result.compute_share.items())
    say(", ".join(shares) or "not known", label="Compute: ")
    _print_partitions(result, verbose)
    if result.units:
        uses = (f"{unit} {count(use.uses, 'use')} ({use.available} on chip)" for unit, use in result.units.items())
        say(", ".join(uses), label="Units: ")
    if verbose:
        say()
        table(("placement", "op", "node"), ((node.placement, node.op, node.name) for node in result.nodes))
    print_notes(result.notes)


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
