"""What error a precision explains, and whether a result lies beyond it."""

from npufit.numerics.noise.outputs import OutputJudge, OutputVerdict, judge_outputs, worst_of

__all__ = ["OutputJudge", "OutputVerdict", "judge_outputs", "worst_of"]
