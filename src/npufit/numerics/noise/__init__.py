"""What error a precision explains, and whether a result lies beyond it."""

from npufit.numerics.noise.outputs import OutputJudge, OutputVerdict, judge_outputs, worst_of
from npufit.numerics.precision import coarsest, is_above

__all__ = ["OutputJudge", "OutputVerdict", "coarsest", "is_above", "judge_outputs", "worst_of"]
