"""The suite's small models, by operator family."""

from npufit.probing.families import (  # noqa: F401  (they register, the most common operators first)
    elementwise,
    layout,
    neighbours,
    products,
    statistics,
    windows,
)
from npufit.probing.families.registry import FAMILIES, CaseFamily, Sizes, with_shape

__all__ = ["FAMILIES", "CaseFamily", "Sizes", "with_shape"]
