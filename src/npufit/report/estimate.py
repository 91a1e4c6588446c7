"""The time and the memory of a model, and what takes the time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING

from npufit.report.document import BRIEF, DETAIL, Content, Field, Note, Section, Table
from npufit.report.findings import PLACES
from npufit.report.words import count, cut_short, percent
from npufit.text import duration, size

if TYPE_CHECKING:
    from npufit.estimation import Estimate
    from npufit.prediction.result import CheckResult

_BASES = {"fitted": "fitted to times on boards", "datasheet": "from the datasheet"}
_OVERHEADS = {"boundary": "boundary", "conversion": "Q or DQ"}
_SHOWN, _LISTED = 3, 10
_LEAST_SHARE = 0.05  # of the time, for a row without -v


def estimate_section(result: CheckResult) -> Section:
    """Empty when neither a chip is named nor a time measured."""
    estimate = result.estimate
    if not result.target and estimate.basis == "datasheet" and not estimate.board:
        return Section([])
    parts: list[Content] = [Field("Time", time_in_words(estimate))]
    if estimate.ms:
        parts += _spent(result, estimate.ms)
    parts.append(Field("Memory", _memory(estimate), "bad" if estimate.fits is False else "plain"))
    if estimate.ms is not None:
        parts += [
            Note(text, shown_in=DETAIL) if estimate.basis == "measured" else Note(text) for text in estimate.notes
        ]
    return Section(parts)


def time_in_words(estimate: Estimate) -> str:
    if estimate.ms is None or estimate.ms_range is None:
        return f"no estimate. {estimate.notes[0]}"
    if estimate.basis == "measured":
        return f"{estimate.ms:g} ms, measured on a board"
    low, high = map(duration, estimate.ms_range)
    return f"about {duration(estimate.ms)} ({low.removesuffix(' ms')} to {high}), {_BASES[estimate.basis]}"


def _memory(estimate: Estimate) -> str:
    sizes = f"{size(estimate.activation_bytes)} of activations, {size(estimate.weight_bytes)} of weights"
    if estimate.fits is None:
        return sizes
    board = estimate.board or "the board"
    if not estimate.fits:
        return f"{sizes}: {size(estimate.excess_bytes)} too much for {board}"
    return f"{sizes}: fits {board}" + (", with external RAM" if estimate.external_bytes else "")


def _spent(result: CheckResult, total: float) -> Iterator[Content]:
    """The price of all that is off the NPU, and the nodes and boundaries that take longest."""
    items = [
        (node.ms, PLACES.get(node.placement, node.placement), f"{node.title} {node.name}")
        for node in result.nodes
        if isinstance(node.ms, float) and node.ms
    ]
    items += [
        (one.ms, _OVERHEADS[one.cause], one.tensor)
        if one.tensor is not None
        else (one.ms, "start", count(result.partitions, "partition"))
        for one in result.estimate.overheads
    ]
    by_place: dict[str, float] = defaultdict(float)
    for ms, place, _ in items:
        by_place[place] += ms
    places = sorted(by_place.items(), key=lambda item: -item[1])
    shares = [f"{place} {duration(ms)}" for place, ms in places if place == "CPU" or ms > total / 100]
    if len(shares) > 1 and result.estimate.basis != "measured":
        yield Field("Spent", ", ".join(shares))
    items.sort(key=lambda item: -item[0])
    rows = [(duration(ms), percent(ms / total), place, what) for ms, place, what in items[:_LISTED]]
    header = ("time", "share", "where", "slowest")
    if len(items) > 1 and (shown := sum(ms >= _LEAST_SHARE * total for ms, _, _ in items[:_SHOWN])):
        yield Table(header, [(*row[:-1], cut_short(row[-1])) for row in rows[:shown]], shown_in=BRIEF)
    yield Table(header, rows, shown_in=DETAIL)
