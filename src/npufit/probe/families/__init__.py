"""The suite's small models, by operator family."""

from npufit.probe.families import (  # noqa: F401  (they register, the most common operators first)
    elementwise,
    layout,
    neighbours,
    products,
    statistics,
    windows,
)
from npufit.probe.families.registry import FAMILIES, Family, Sizes, with_shape

__all__ = ["FAMILIES", "Family", "Sizes", "with_shape"]
