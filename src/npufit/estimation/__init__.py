"""How long a model takes on a chip, and whether it fits."""

from npufit.estimation.costs import Costs
from npufit.estimation.model import estimate, itemize
from npufit.estimation.result import Estimate

__all__ = ["Costs", "Estimate", "estimate", "itemize"]
