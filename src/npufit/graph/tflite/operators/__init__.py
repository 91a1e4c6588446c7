"""The table of built-in operators. Importing a family enters its functions."""

from npufit.graph.tflite.operators import (
    activations,
    arithmetic,
    indexing,
    products,
    reductions,
    reshaping,
    sequences,
    windows,
)

__all__ = ["activations", "arithmetic", "indexing", "products", "reductions", "reshaping", "sequences", "windows"]
