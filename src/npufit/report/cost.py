"""What a new model costs beside the user's: time, memory, file size and noise. `fix` and `quantize` share it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from npufit.report.document import Alarm, Section, Table
from npufit.text import duration, size

if TYPE_CHECKING:
    from npufit.api.fixing import Fixed
    from npufit.api.quantizing import Quantized
    from npufit.estimation import Estimate
    from npufit.numerics.loss import Loss

_HEADER = ("", "time, estimated", "activations", "weights", "file", "added noise")
_NOISE = {"identical": "none", "local-only": "not measured", "amplified": "amplified rounding"}


def before_and_after(result: Fixed | Quantized, losses: Sequence[Loss], status: str = "identical") -> Section:
    """`status` is that of the equivalence, and speaks where no loss was measured."""
    ratios = [loss.snr_db for loss in losses if loss.snr_db is not None]
    noise = f"{min(ratios):.1f} dB SNR" if ratios else _NOISE.get(status, status)
    rows = [
        ("before", *_estimated(result.before.estimate), size(result.file_bytes_before), "-"),
        ("after", *_estimated(result.after.estimate), size(result.file_bytes_after), noise),
    ]
    return Section([Table(_HEADER, rows, is_flush=True)])


def _estimated(estimate: Estimate) -> tuple[str, ...]:
    memory = size(estimate.activation_bytes), size(estimate.weight_bytes)
    return duration(estimate.ms), *(map(Alarm, memory) if estimate.fits is False else memory)
