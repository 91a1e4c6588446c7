"""The result of `fix` as text: before and after, what changed at what cost, and why anything was left."""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING

from npufit.report.findings import (
    grouped_findings,
    print_group,
    print_notes,
    right_answer,
    say_each,
    target_label,
    whole_answer,
)
from npufit.report.loss import print_loss
from npufit.report.terminal import count, percent, say, say_nodes, say_written
from npufit.search.result import AppliedRewrite, LeftOver, Limit

if TYPE_CHECKING:
    from npufit.api.fixing import Fixed

_MAX_REASONS, _MAX_LIMITS = 4, 2


def print_fix(result: Fixed, written: str, *, verbose: bool = False) -> None:
    say(f"Predicted for {target_label(result.after)}", "faint")
    for label, checked in (("Before: ", result.before), ("After:  ", result.after)):
        (whole, whole_tone), (right, right_tone) = whole_answer(checked), right_answer(checked)
        is_after = checked is result.after
        say(whole, whole_tone if is_after else "plain", label=label)
        say(right, right_tone if is_after else "plain", len(label))
    say()
    print_changes(result, verbose)
    left = {entry.node: entry for entry in result.left}
    for group in grouped_findings(result.after):
        if verbose or group.findings[0].kind != "slow":
            say()
            print_group(group, verbose=verbose, rewrites_tried=True)
            _print_reasons([left[node.name] for node in group.nodes if node.name in left], verbose)
    print_advice(result)
    print_notes(result.after.notes)
    say_written(written)


def print_changes(result: Fixed, verbose: bool) -> None:
    """Each rewrite with its cost, and how the new model compares with the old."""
    alike: dict[tuple[str, ...], list[AppliedRewrite]] = defaultdict(list)
    for applied in result.rewrites:
        alike[*applied.chain, applied.grade].append(applied)
    for group in alike.values():
        say(f"{' + '.join(group[0].chain)} ({group[0].grade})", "strong")
        say_nodes(list(dict.fromkeys((applied.node, applied.op) for applied in group)), "at:    ", verbose=verbose)
        if cured := dict.fromkeys(rule for applied in group for rule in applied.cured):
            say(", ".join(cured), indent=2, label="cures: ")
        nodes = count(sum(len(applied.added) for applied in group), "new node")
        work = _growth(sum(applied.added_operations for applied in group), result.operations_before)
        worst = max(group, key=lambda applied: applied.largest_error)
        say(f"{nodes}, {work} compute", indent=2, label="cost:  ")
        error = f"{worst.largest_error:.2g}" + (" quantisation steps" if worst.error_in_steps else "")
        say(f"{f'at most {error}' if worst.largest_error else 'none'} when run alone", indent=2, label="error: ")
        _print_limits([limit for applied in group for limit in applied.limits], verbose)
    if result.cleanups:
        say("; ".join(result.cleanups) + ".", label="Clean-ups: ")
    if result.rewrites:
        growth = _growth(result.operations_after - result.operations_before, result.operations_before)
        nodes_before, nodes_after = len(result.before.nodes), len(result.after.nodes)
        say(f"{count(nodes_after, 'node')} (before: {nodes_before:,}), {growth} compute.", label="In all: ")
    else:
        say("No operator was rewritten.")
    is_sure = result.equivalence.status in ("identical", "rounding")
    say(result.equivalence.detail, "plain" if is_sure else "warn", label="Equivalent: " if is_sure else "Checked: ")
    print_loss(result.equivalence.loss)


def print_advice(result: Fixed) -> None:
    if result.advice:
        say()
    for line in result.advice:
        say(line, wrap=not line.startswith(" "))  # an indented one is to be pasted


def _print_limits(limits: list[Limit], verbose: bool) -> None:
    def end(value: float | None, missing: str) -> str:
        return missing if value is None else f"{value:.3g}"

    ranges = [f"{one.tensor!r} is a number from {end(one.low, '-inf')} to {end(one.high, 'inf')}" for one in limits]
    if not verbose and ranges[_MAX_LIMITS:]:
        ranges[_MAX_LIMITS:] = [f"likewise {count(len(ranges) - _MAX_LIMITS, 'more tensor')}"]
    if ranges:
        say(f"only while {', and '.join(ranges)}. Every sample stays well inside that.", "warn", 2, label="holds: ")


def _growth(added: int, total: int) -> str:
    share = percent(abs(added) / total) if total else f"{abs(added):,} operations"
    return f"{share} {'more' if added > 0 else 'less'}" if added else "the same"


def _print_reasons(entries: list[LeftOver], verbose: bool) -> None:
    reasons = dict.fromkeys(
        f"{rewrite}: {reason}" if rewrite else reason for entry in entries for rewrite, reason in entry.reasons.items()
    )
    # What the user can change with an option, or what nearly worked, says more than a guard that did not match.
    ranked = sorted(
        reasons, key=lambda reason: ("--" not in reason, "leads to" not in reason and "check" not in reason)
    )
    say_each(ranked[: None if verbose else _MAX_REASONS], "left:     ")
    if not verbose and len(ranked) > _MAX_REASONS:
        say(f"and {len(ranked) - _MAX_REASONS} more reasons; --verbose shows all", "faint", 12)
