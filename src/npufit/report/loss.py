"""The cost of quantisation as a table."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from npufit.numerics.loss import Loss
from npufit.report.document import Content, Table, Text
from npufit.report.words import count, percent


def loss_parts(losses: Sequence[Loss]) -> Iterator[Content]:
    yield Table(("SNR", "cosine", "largest error", "largest value", "same top 1", "output"), list(map(_row, losses)))
    for loss in losses:
        if loss.is_lost:
            lost = "is lost: it " if loss.usability.grade == "ruined" else ""
            yield Text(f"Output {loss.output!r} {lost}{loss.usability.remark}.", "bad")
        if loss.incomparable:
            samples = count(loss.incomparable, "sample")
            yield Text(f"In {samples}, {loss.output!r} has another shape, or is not finite where it was.", "warn")


def _row(loss: Loss) -> tuple[str, ...]:
    snr = "no error" if loss.snr_db is None else f"{loss.snr_db:.1f} dB"
    top1 = "-" if loss.top1_agreement is None else percent(loss.top1_agreement)
    return snr, f"{loss.cosine:.4f}", f"{loss.largest_error:.3g}", f"{loss.peak:.3g}", top1, loss.output
