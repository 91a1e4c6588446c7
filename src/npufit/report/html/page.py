"""Draws a document as one self-contained page: the answer, the plots and maps, and a card for each section."""

import base64
import hashlib
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import jinja2

from npufit.graph import Graph
from npufit.report.document import Alarm, Content, Document, Note, Section, Table
from npufit.report.html.maps import MapData
from npufit.report.html.paths import path_hider
from npufit.report.html.plot import error_plot
from npufit.report.terminal import clean, node_names

_HERE = Path(__file__).parent


def render(command: str, document: Document, graphs: Sequence[Graph], files: Sequence[Path]) -> str:
    """`graphs` holds the user's model and what was made of it. `files` tells which folders must not show."""
    hide = path_hider(files, graphs)

    def prose(text: object) -> str:
        return hide(clean(str(text)))

    maps = MapData(prose)
    for view in document.maps if graphs else ():
        maps.add(view, graphs[-1 if view.is_fixed else 0])
    sections = [section for section in document.sections if "page" in section.shown_in]
    cards = [section for section in sections if section.title or _shown(section)]
    script = (_HERE / "map.js").read_text("utf-8") + (_HERE / "page.js").read_text("utf-8")
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_HERE), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"prose": prose, "clean": clean, "base64": _base64, "shown": _shown, "names": node_names}
    environment.filters["class_name"] = lambda part: type(part).__name__
    environment.tests["alarm"] = lambda cell: isinstance(cell, Alarm)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.get_template("page.html").render(
        command=command,
        model=clean(graphs[0].source.files[0].name) if graphs and graphs[0].source.files else "",
        document=document,
        cards=cards,
        kinds=list(dict.fromkeys(card.kind for card in cards if card.kind)),
        notes=[part for one in (document.answer, *sections) for part in one.parts if isinstance(part, Note)],
        plot=error_plot(document.plotted),
        views=maps.views,
        data={"views": maps.views, "graphs": maps.graphs, "findings": maps.findings},
        script=script,
        script_hash=_base64(hashlib.sha256(script.encode()).digest()),
        version=version("npufit"),
    )


def _shown(section: Section) -> list[Content]:
    """The parts that a card draws. Notes stand at the foot of the page."""
    parts = (part for part in section.parts if "page" in part.shown_in and not isinstance(part, Note))
    return [part for part in parts if not isinstance(part, Table) or part.rows]


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()
