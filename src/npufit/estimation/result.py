"""The estimate for a whole model, which is also its JSON."""

from typing import Literal

from msgspec import Struct

from npufit.rules.performance import EstimateBasis

# Two times of a model are too close to call within this share of the lower one, or within this many milliseconds.
CLOSE_SHARE, _CLOSE_MS = 0.03, 0.1


def too_close_ms(ms: float) -> float:
    return max(CLOSE_SHARE * ms, _CLOSE_MS)


class Overhead(Struct):
    """Time that belongs to no node."""

    cause: Literal["boundary", "conversion", "partitions"]
    tensor: str | None
    ms: float


class Estimate(Struct, kw_only=True):
    ms: float | None  # None when shapes are not known
    ms_range: tuple[float, float] | None
    basis: EstimateBasis
    activation_bytes: int | None  # at the peak
    weight_bytes: int
    fits: bool | None  # None: cannot tell
    external_bytes: int = 0  # of the activations, what the chip's own RAM cannot hold
    excess_bytes: int = 0  # by how much it does not fit
    spill_ms: float = 0.0  # what the nodes' times include for activations in external RAM
    overheads: list[Overhead] = []
    board: str = ""  # whose memories are assumed
    notes: list[str] = []
