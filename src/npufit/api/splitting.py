"""`npufit.split`."""

from dataclasses import replace
from pathlib import Path
from typing import Unpack

import onnx

from npufit.api.report import Report
from npufit.api.request import File, Names, OfflineOptions, Request, entry_point, listed
from npufit.graph import ModelSource, to_proto
from npufit.graph.checker import checked
from npufit.report.split import print_split
from npufit.split import workflow
from npufit.split.result import SplitResult
from npufit.split.writing import destinations, write


class Parted(Report, SplitResult, dict=True):
    command = "split"

    @property
    def models(self) -> tuple[onnx.ModelProto, onnx.ModelProto]:
        """The head and the tail."""
        head, tail = self._made()
        return to_proto(head), to_proto(tail)

    def show(self, *, verbose: bool = False) -> None:
        print_split(self, verbose=verbose)


@entry_point
def split(
    model: ModelSource,
    target: str | None = None,
    *,
    output: File | None = None,
    at: Names = (),
    **options: Unpack[OfflineOptions],
) -> Parted:
    """Cut a model into an NPU head and a CPU tail. The keywords are the options of `npufit split`."""
    request = Request(model, target, **options)
    request.refuse_toolchain("split")
    chosen, graph = request.resolve(required=False), request.graph
    request.claim(output=output)
    files = None if output is None else destinations(Path(output), request.files)
    parts = workflow.split(graph, chosen if target or request.profile else None, listed(at), request.samples)
    parts = replace(parts, head=checked(parts.head, graph), tail=checked(parts.tail, graph))
    if files:
        write(parts, files)
    return Parted.of(parts.result, request, parts.head, parts.tail)
