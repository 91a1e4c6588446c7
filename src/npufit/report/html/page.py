"""Lays out a command's verbose text as cards under its answer, and adds the maps and pictures."""

import base64
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, TypeGuard, get_args

import jinja2

from npufit.comparison.result import CompareResult, Culprit
from npufit.graph import Graph
from npufit.prediction.result import CheckResult
from npufit.prediction.side_by_side import SideBySide
from npufit.report.findings import grouped_findings, print_group
from npufit.report.html.maps import Maps
from npufit.report.html.paths import path_hider
from npufit.report.html.plot import plot
from npufit.report.side_by_side import labels
from npufit.report.terminal import Line, Table, clean, record
from npufit.rules.schema import Kind

if TYPE_CHECKING:
    from npufit.api.fixing import Fixed

_HERE = Path(__file__).parent
_KINDS = ("accepted", "suspected", "cured", *get_args(Kind))
_MOST_SEEN = 5


@dataclass
class Card:
    parts: list[Line | Table] = field(default_factory=list)
    title: Line | None = None
    kind: str = ""  # what the filter buttons go by
    culprit: Culprit | None = None


def render(
    command: str, result: object, text: Sequence[Line | Table], graphs: Sequence[Graph], files: Sequence[Path]
) -> str:
    """`graphs` holds the user's model and what was made of it. `files` tells which folders must not show."""
    notes = [part for part in text if _is_note(part)]
    answer, *cards = _cards(part for part in text if not _is_note(part))
    answer.parts[:0] = [answer.title] if answer.title else []
    if isinstance(result, SideBySide):
        answer.parts += cards.pop(0).parts
    if _is_fixed(result):
        cards += _cured(result)
    if isinstance(result, CompareResult):
        _attach(cards, [one for one in result.culprits if not one.same_as])
        answer.parts += [Line(clean(f"{one.node} ({one.op}): {one.diagnosis}")) for one in result.culprits[:1]]
    maps, hide = _maps(result, graphs), path_hider(files, graphs)
    for view in maps.views:
        view["verdicts"] = [
            (*head, [(label, hide(fact)) for label, fact in facts], findings)
            for *head, facts, findings in view["verdicts"]
        ]
    findings = [[(line.label.strip(" :"), hide(line.text), line.tone) for line in lines] for lines in maps.findings]
    script = (_HERE / "map.js").read_text("utf-8") + (_HERE / "page.js").read_text("utf-8")
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_HERE), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"prose": hide, "clean": clean, "base64": _base64}
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.get_template("page.html").render(
        command=command,
        model=clean(graphs[0].source.files[0].name) if graphs and graphs[0].source.files else "",
        answer=answer,
        cards=cards,
        kinds=list(dict.fromkeys(card.kind for card in cards if card.kind)),
        notes=notes,
        plot=plot(result.layers) if isinstance(result, CompareResult) else None,
        views=maps.views,
        maps_come_first=len(maps.views) <= 2 and not isinstance(result, CompareResult),
        data={"views": maps.views, "graphs": maps.graphs, "findings": findings},
        script=script,
        script_hash=_base64(hashlib.sha256(script.encode()).digest()),
        version=version("npufit"),
    )


def _is_fixed(result: object) -> "TypeGuard[Fixed]":
    return getattr(result, "command", None) == "fix"


def _is_note(part: Line | Table) -> bool:
    return isinstance(part, Line) and part.label == "Note: "


def _maps(result: object, graphs: Sequence[Graph]) -> Maps:
    maps = Maps()
    if not graphs:
        return maps
    if isinstance(result, CheckResult):
        maps.add_check("Placement", graphs[0], result)
    elif isinstance(result, SideBySide):
        for title, one in zip(labels(result), result.checks):
            maps.add_check(title, graphs[0], one)
    elif _is_fixed(result):
        maps.add_check("Before", graphs[0], result.before)
        maps.add_check("After", graphs[-1], result.after, is_fixed=True)
    elif isinstance(result, CompareResult):
        maps.add_comparison(graphs[0], result)
    return maps


def _cards(parts: Iterable[Line | Table]) -> list[Card]:
    """A card ends at a blank line. A heading with indented lines under it makes a card of its own."""
    cards, rest = [Card()], list(_without_long_lists(parts))
    for part, following in zip(rest, [*rest[1:], Line()]):
        if part == Line():
            cards.append(Card())
            continue
        is_heading = isinstance(part, Line) and not part.indent and not part.label and part.tone != "plain"
        if isinstance(part, Line) and is_heading and following.indent and len(cards) > 1:
            start = part.text.lower().replace("remains: ", "").replace("wrong result", "wrong-result")
            cards.append(Card([], part, next((kind for kind in _KINDS if start.startswith(kind)), "")))
        elif cards[-1].title and not part.indent:
            cards.append(Card([part]))
        else:
            cards[-1].parts.append(part)
    return [card for card in cards if card.parts]


def _without_long_lists(parts: Iterable[Line | Table]) -> Iterator[Line | Table]:
    """A rule may have seen other values at each of a thousand nodes. A click on the node shows them."""
    shown = 0
    for part in parts:
        if isinstance(part, Line) and part.label.startswith("seen:"):
            shown = 1
        elif shown and isinstance(part, Line) and part.label.isspace():
            shown += 1
        else:
            shown = 0
        if shown <= _MOST_SEEN:
            yield part


def _cured(result: "Fixed") -> list[Card]:
    left = {group.findings[0].rule for group in grouped_findings(result.after)}
    cards = []
    for group in grouped_findings(result.before):
        finding = group.findings[0]
        if finding.rule not in left and finding.origin != "toolchain":  # the text already tells of those
            title, *parts = record(partial(print_group, group, verbose=True, rewrites_tried=True))
            assert isinstance(title, Line)
            kept = [part for part in parts if isinstance(part, Line)]
            ways = next((index for index, line in enumerate(kept) if line.label.startswith("way out")), len(kept))
            cards.append(Card([*kept[:ways]], Line(f"Gone: {title.text}", "good"), "cured"))
    return cards


def _attach(cards: list[Card], culprits: Sequence[Culprit]) -> None:
    """The text gives each cause a heading, in their order."""
    for card, culprit in zip((card for card in cards if card.title), culprits):
        assert card.title
        card.culprit, card.kind, card.title = culprit, "wrong-result", card.title._replace(tone="bad")
        card.parts.insert(0, Line(clean(culprit.node), indent=2, label="At:", nodes=[clean(culprit.node)]))
        if culprit.heat_maps:
            del card.parts[-1 - len(culprit.heat_maps) :]  # the page holds the pictures, not their paths


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()
