"""The precisions that devices compute in, by how much they round."""

from npufit.numerics.tolerances import CLEARLY_MORE, ROUNDING
from npufit.rules.schema import Precision

FINEST_FIRST: tuple[Precision, ...] = ("float32", "float16", "int16", "int8")


def coarsest(*precisions: Precision) -> Precision:
    return max(precisions, key=FINEST_FIRST.index)


def coarser_than(precision: Precision) -> tuple[Precision, ...]:
    return FINEST_FIRST[FINEST_FIRST.index(precision) + 1 :]


def likeliest(usual: Precision | None) -> Precision:
    """For float values that lie on no grid. With no target to ask, that is float16: 8 bits would have left one."""
    return usual or "float16"


def is_above(error: float, other: float, precision: Precision, times: float = CLEARLY_MORE) -> bool:
    """Whether one error is clearly larger than another, or with `times=FAR_MORE` of another order."""
    return error > times * other + ROUNDING[precision].negligible
