"""Whole-graph clean-ups that the vendors' importers need. Each returns a new graph and leaves its argument alone."""

from npufit.rewrites.cleanup.folding import drop_no_ops, make_static
from npufit.rewrites.cleanup.integer_types import with_integer_types
from npufit.rewrites.cleanup.opsets import convert_opset, toward_opset

__all__ = ["convert_opset", "drop_no_ops", "make_static", "toward_opset", "with_integer_types"]
