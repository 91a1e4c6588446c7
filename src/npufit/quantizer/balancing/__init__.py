"""Exact rewrites of a float model after which it quantises better."""

from npufit.quantizer.balancing.steps import Balanced, balance, balance_if_better

__all__ = ["Balanced", "balance", "balance_if_better"]
