"""What to do about the operators that no rewrite cures."""

from npufit.graph import Graph
from npufit.prediction.boundary import best_boundary
from npufit.prediction.cut_options import cut_options
from npufit.prediction.judge import Judge
from npufit.prediction.prediction import Prediction

_NAMES_SHOWN = 4
_SMALLEST_USEFUL_HEAD = 0.1


def advise(graph: Graph, judge: Judge, prediction: Prediction) -> list[str]:
    """Lines for the user about the fixed graph. One that starts with a space is to be pasted, and is not wrapped."""
    if not any(verdict.fails for verdict in prediction.verdicts.values()):
        return []
    boundary = best_boundary(graph, judge)
    if boundary is None or not boundary.tail or boundary.share < _SMALLEST_USEFUL_HEAD:
        return ["What is left comes so early that `npufit split` would leave the NPU little or nothing to do."]
    names = ", ".join(boundary.tensors[:_NAMES_SHOWN]) + (" and others" if boundary.tensors[_NAMES_SHOWN:] else "")
    share = "over 99%" if boundary.share > 0.99 else f"{boundary.share:.0%}"
    lines = [
        f"`npufit split` with the same target cuts the new model at {names}: "
        f"an NPU head with {share} of the compute, and a CPU tail."
    ]
    for option in cut_options(graph, boundary, judge.target):
        lines += filter(None, (f"{option.purpose}:", option.text and f"  {option.text}", option.caveat))
    return lines
