"""The precisions that devices compute in, and how much each one rounds."""

from dataclasses import dataclass
from typing import Literal

Precision = Literal["float32", "float16", "int16", "int8"]


FINEST_FIRST: tuple[Precision, ...] = ("float32", "float16", "int16", "int8")


@dataclass(frozen=True)
class Rounding:
    relative: float  # of each value
    table: float  # the error of an approximated function, as a share of its largest result
    codes: int = 0  # from zero to the largest value, in fixed point
    weight_codes: int = 0


ROUNDING: dict[Precision, Rounding] = {
    "float32": Rounding(1e-5, 1e-4),
    "float16": Rounding(1e-3, 4e-3),
    # 16-bit kernels give up some bits of their weights, so that sums do not overflow.
    "int16": Rounding(1e-3, 5e-3, 2**14, 2**11),
    "int8": Rounding(1e-3, 1e-2, 127, 127),
}


def coarsest(*precisions: Precision) -> Precision:
    return max(precisions, key=FINEST_FIRST.index)


def coarser_than(precision: Precision) -> tuple[Precision, ...]:
    return FINEST_FIRST[FINEST_FIRST.index(precision) + 1 :]
