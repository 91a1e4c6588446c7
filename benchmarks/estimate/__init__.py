"""The data behind `python -m benchmarks.fit_estimate`."""
