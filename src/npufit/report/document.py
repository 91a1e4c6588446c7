"""What a result tells people, as a tree of values. `terminal.py` and `html/page.py` each draw it.

A builder returns a `Document` and prints nothing. Every string is plain text, and may hold a name from a stranger's
model or log: escaping it is the job of whoever draws it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING, Literal, TypeVar

if TYPE_CHECKING:
    from npufit.api.comparing import Compared
    from npufit.device.examination import Layer
    from npufit.numerics.diagnosis import HeatMaps
    from npufit.prediction.result import CheckResult

Tone = Literal["plain", "strong", "faint", "good", "warn", "bad"]
Medium = Literal["brief", "verbose", "page"]  # the terminal, the terminal with -v, and the page
BRIEF: frozenset[Medium] = frozenset({"brief"})
DETAIL: frozenset[Medium] = frozenset({"verbose", "page"})
TERMINAL: frozenset[Medium] = frozenset({"brief", "verbose"})
PAGE: frozenset[Medium] = frozenset({"page"})


@dataclass
class Element:
    _: KW_ONLY
    shown_in: frozenset[Medium] = TERMINAL | PAGE


@dataclass
class Text(Element):
    """A paragraph."""

    text: str
    tone: Tone = "plain"
    indent: int = 0  # in steps, beyond its section's own


@dataclass
class Field(Element):
    """A paragraph that hangs under a label. With an empty label, it goes on with the field before it."""

    label: str
    text: str
    tone: Tone = "plain"
    short: str | None = None  # what stands for the text without -v


@dataclass
class NodeList(Element):
    """A field that lists nodes. On a page, each leads to its place on the map."""

    label: str
    names: Sequence[str]
    ops: Sequence[str] = ()  # their operators, where those should show
    most: int = 4  # without -v


@dataclass
class Verbatim(Element):
    """A command, option or path to paste, which is never wrapped."""

    text: str
    tone: Tone = "plain"
    indent: int = 0
    label: str = ""


class Alarm(str):
    """A table cell that a page makes stand out."""


@dataclass
class Table(Element):
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    most: int | None = None  # rows without -v
    more: str = ""  # stands for the rows that are left out
    is_flush: bool = False  # not indented


@dataclass
class Pictures(Element):
    """The heat maps of one tensor. Only a page shows them."""

    maps: HeatMaps
    caption: str


@dataclass
class Note(Element):
    """An aside. A page gathers these at its foot."""

    text: str


Content = Text | Field | NodeList | Verbatim | Table | Pictures | Note


@dataclass
class Section(Element):
    """A block of the terminal's text, and a card on the page. One with nothing to show is left out."""

    parts: Sequence[Content]
    title: str = ""  # the parts are indented under it
    tone: Tone = "strong"
    kind: str = ""  # what a page's filter buttons go by, such as a finding's kind
    label_width: int = 0  # aligns its fields in the terminal
    is_joined: bool = False  # no empty line comes before it in the terminal


@dataclass
class GraphMap:
    """A drawing of the graph, with each node's placement or with its status in a comparison."""

    title: str
    result: CheckResult | Compared
    is_fixed: bool = False  # it shows the model that `fix` made, and not the user's


@dataclass(frozen=True)
class PlottedLayer:
    """Its errors as shares of the signal. One that is not known is NaN."""

    node: str
    local_error: float
    accumulated_error: float
    status: str = "ok"


@dataclass
class Document:
    answer: Section
    sections: Sequence[Section] = ()
    # Only a page draws these.
    maps: Sequence[GraphMap] = ()
    maps_come_first: bool = True  # before the sections
    plotted: Sequence[Layer | PlottedLayer] = ()  # their errors, along the network
    plot_legend: tuple[str, str] = ("own error, on the device's inputs", "accumulated")


E = TypeVar("E", bound=Element)


def only_in(media: frozenset[Medium], elements: Iterable[E]) -> list[E]:
    return [replace(one, shown_in=one.shown_in & media) for one in elements]


def at_most(most: int, elements: Sequence[E], more: E | None = None) -> list[E]:
    """Without -v, only the first `most` elements show, and `more` stands for the rest."""
    if len(elements) <= most:
        return list(elements)
    return [*elements[:most], *only_in(DETAIL, elements[most:]), *only_in(BRIEF, [more] if more else [])]


def fields(label: str, texts: Iterable[str]) -> list[Field]:
    """Several paragraphs under one label."""
    return [Field("" if index else label, text) for index, text in enumerate(texts)]


def notes(texts: Iterable[str]) -> Section:
    return Section([Note(text) for text in texts])


def wrote(path: str) -> Section:
    """Empty when the model was only returned, as from Python."""
    return Section([Verbatim(f"Wrote {path}", "strong")] if path else [])
