"""Names the layers that a device gets wrong: from its traces, from its outputs, or by running it."""

from npufit.compare.outputs import compare_outputs
from npufit.compare.result import CompareResult, Culprit
from npufit.compare.running import compare_run
from npufit.compare.traces import compare_traces, open_traces

__all__ = ["CompareResult", "Culprit", "compare_outputs", "compare_run", "compare_traces", "open_traces"]
