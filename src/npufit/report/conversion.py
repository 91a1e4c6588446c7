"""The lines that say that a model's format changed, and how that was verified."""

from __future__ import annotations

from typing import TYPE_CHECKING

from npufit.report.document import Section, Text
from npufit.report.words import count, some

if TYPE_CHECKING:
    from npufit.numerics.conversion import Conversion


def conversion_section(done: Conversion | None) -> Section:
    if done is None:
        return Section([])
    changed = f"Converted from {done.format} to ONNX, with the same inputs and outputs."
    if done.verified:
        data = count(done.samples, "random sample" if done.random_data else "sample")
        noisy = f", {len(done.within_noise):,} only within its own noise" if done.within_noise else ""
        how = f"Layer by layer it agrees with {done.reference} up to rounding"
        lines = [Text(f"{changed} {how} ({count(done.tensors, 'tensor')}{noisy}; {data}).", "good")]
    else:
        lines = [Text(f"{changed} That is not verified: {done.not_verified_because}.", "warn")]
    if done.opaque:
        names = some([f"#{one.index} {one.op}" for one in done.opaque])
        remedy = "`npufit split` puts such nodes into the tail, which your own code has to compute."
        lines.append(Text(f"ONNX cannot express {names}, so no runtime loads a model with that. {remedy}", "warn"))
    return Section([*lines, *(Text(note, "warn") for note in done.notes)])
