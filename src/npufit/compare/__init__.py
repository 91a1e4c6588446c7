"""Names the layers that a device gets wrong: from its traces, from its outputs, or by running it."""

from npufit.compare.recorded import compare_outputs, compare_traces
from npufit.compare.result import CompareResult, Culprit
from npufit.compare.running import compare_run

__all__ = ["CompareResult", "Culprit", "compare_outputs", "compare_run", "compare_traces"]
