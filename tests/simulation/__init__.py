"""The one SYNTHETIC device of the tests and benchmarks. It is our own model of an NPU, and no evidence about a chip."""
