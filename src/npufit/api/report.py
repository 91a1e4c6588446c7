"""What the functions' results can do besides holding the fields of the JSON."""

import html
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import onnx

from npufit.api.request import File, Request, entry_point
from npufit.errors import InputError
from npufit.files import check_destination, write_text
from npufit.graph import Graph, save, to_proto
from npufit.graph.saving import is_marked
from npufit.report import terminal
from npufit.report.document import Document
from npufit.report.html import is_page


class Report:
    __slots__ = ()  # the Struct that it is mixed into holds the state

    command: ClassVar[str]
    document: ClassVar[Callable[[Any], Document]]  # its builder in npufit.report
    written = ""  # the path of the model or folder that was written
    _graphs: Sequence[Graph] = ()  # the user's model, then those that were made of it
    _files: Sequence[Path] = ()

    def attach(self, request: Request, *made: Graph, written: File | None = None) -> Self:
        """Gives the result what its text and page need besides the JSON: the models, and the paths to hide."""
        graphs = () if request.model is None else (request.graph, *made)
        files = [*request.files, *request.claimed.values()]
        vars(self).update(_graphs=graphs, _files=files, written="" if written is None else str(written))
        return self

    @property
    def model_file(self) -> str:
        """The user's, as it was named. Empty for a model that was given in memory."""
        return next((str(file) for graph in self._graphs[:1] for file in graph.source.files), "")

    def show(self, *, verbose: bool = False) -> None:
        """Print what the command prints."""
        terminal.show(self.document(), verbose=verbose)

    def to_text(self, *, verbose: bool = False) -> str:
        return terminal.as_text(self.document(), verbose=verbose)

    def to_json(self) -> str:
        return terminal.as_json(self).decode()

    def to_html(self) -> str:
        """One self-contained page."""
        from npufit.report.html.page import render

        return render(self.command, self.document(), self._graphs, self._files)

    def with_page(self, file: File | None) -> Self:
        """Write the page, if there is a `file` for it."""
        if file is not None:
            check_destination(Path(file), is_ours=is_page)  # it may have appeared during the work
            write_text(Path(file), self.to_html())
        return self

    def _made(self) -> Sequence[Graph]:
        if not self._graphs:
            raise InputError("A pickled or copied result holds no models. Take them from the original result.")
        return self._graphs[1:]

    def _repr_html_(self) -> str:
        # A frame of its own keeps the page's styles and script apart from the notebook's.
        style, page = "width:100%;height:720px;border:0", html.escape(self.to_html())
        return f'<iframe sandbox="allow-scripts allow-popups" style="{style}" srcdoc="{page}"></iframe>'

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(self.to_text())


class WithModel(Report):
    __slots__ = ()

    @property
    def model(self) -> onnx.ModelProto:
        """The new model, as a fresh copy each time."""
        return to_proto(self._made()[-1])

    @entry_point
    def save(self, file: File) -> None:
        """Write the new model, with external data if it needs that. It replaces only a model that npufit wrote."""
        check_destination(Path(file), self._made()[-1].source.files, is_marked)
        save(self._made()[-1], Path(file))
