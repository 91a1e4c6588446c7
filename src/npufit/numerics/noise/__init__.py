"""What error a precision explains, and whether a result lies beyond it."""

from npufit.numerics.noise.outputs import OutputVerdict, judge_outputs
from npufit.numerics.noise.precision import Precision, coarsest

__all__ = ["OutputVerdict", "Precision", "coarsest", "judge_outputs"]
