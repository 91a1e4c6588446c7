"""The result of `split` as text."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from npufit.prediction.cut_options import VendorOption
from npufit.report.findings import (
    grouped_findings,
    print_groups,
    print_notes,
    print_prediction,
)
from npufit.report.terminal import count, percent, say, size, some, table

if TYPE_CHECKING:
    from npufit.api.splitting import BoundaryTensor, Parted


def print_split(result: Parted, *, verbose: bool = False) -> None:
    for label, part in (("Head: ", result.head), ("Tail: ", result.tail)):
        facts = (part.path, count(part.operators, "operator"), f"{percent(part.compute_share)} of the compute")
        say(", ".join(filter(None, facts)), label=label)
    if result.equivalent:
        samples = count(result.samples, "sample")
        say(f"Equivalent: together they equal the original on ONNX Runtime ({samples}).", "good")
    else:
        say("Not checked against the original; see the note below.", "warn")
    say()
    table(("type", "shape", "size", "output of the head"), map(_row, result.boundary))
    if result.obstacles:
        causes = [f"{one.node} ({one.op}: {one.reason})" for one in result.obstacles]
        say()
        say(some(causes, len(causes) if verbose else 4), label="The head ends before: ")
    if check := result.head_check:
        say()
        print_prediction(check, "The head, predicted")
        groups = grouped_findings(check)
        print_groups((group for group in groups if verbose or group.findings[0].fails), verbose=verbose)
    _print_options(result.options)
    print_notes([*result.notes, *(check.notes if check else ())])


def _print_options(options: Sequence[VendorOption]) -> None:
    for option in options:
        say()
        say(f"{option.purpose}:")
        if option.text:
            say(option.text, indent=2, wrap=False)
        if option.caveat:
            say(option.caveat, "faint" if option.text else "warn", 2)


def _row(tensor: BoundaryTensor) -> tuple[str, ...]:
    shape = "?" if tensor.shape is None else "x".join("?" if dim is None else str(dim) for dim in tensor.shape)
    return tensor.dtype, shape or "scalar", size(tensor.bytes), tensor.name
