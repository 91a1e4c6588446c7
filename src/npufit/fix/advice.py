"""What to do about the operators that no rewrite cures."""

from npufit.check.judge import Judge
from npufit.check.prediction import Prediction
from npufit.graph import Graph


def advise(graph: Graph, judge: Judge, prediction: Prediction) -> list[str]:
    """Lines for the user about the fixed graph."""
    if any(verdict.fails for verdict in prediction.verdicts.values()):
        return ["`npufit split` cuts the model into an NPU head and a CPU tail."]
    return []
