"""Names the layers that a device gets wrong: from its traces, from its outputs, or by running it."""

from npufit.comparison.outputs import compare_outputs
from npufit.comparison.result import CompareResult, Culprit
from npufit.comparison.running import compare_run
from npufit.comparison.traces import compare_traces, open_traces

__all__ = ["CompareResult", "Culprit", "compare_outputs", "compare_run", "compare_traces", "open_traces"]
