"""The suite's small models, by operator family."""

from npufit.probing.families import (  # noqa: F401  (they register their families)
    elementwise,
    layout,
    neighbours,
    products,
    statistics,
    windows,
)
from npufit.probing.families.registry import FAMILIES, CaseFamily, Sizes, usual, with_shape

__all__ = ["FAMILIES", "CaseFamily", "Sizes", "usual", "with_shape"]
