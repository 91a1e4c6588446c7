"""Exact rewrites of a float model after which it quantises better."""

from npufit.quantizer.balancing.steps import LOSES_MORE, Balanced, balance, balance_if_better

__all__ = ["LOSES_MORE", "Balanced", "balance", "balance_if_better"]
