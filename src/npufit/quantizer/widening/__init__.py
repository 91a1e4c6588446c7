"""Gives 16 bits to the cheapest set of layers with which the outputs keep the signal that is asked for."""

from npufit.quantizer.widening.search import Widened, narrow_where_needed, widen

__all__ = ["Widened", "narrow_where_needed", "widen"]
