"""What a quantiser will make of a float model, so that rules and prices can see the model as it will finally be."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from npufit.graph.node import Node
from npufit.graph.op_types import RECURRENT


@dataclass(frozen=True)
class PlannedTypes:
    activations: np.dtype[Any]
    weights: np.dtype[Any]
    per_channel: bool  # of the weights
    in_float: frozenset[str]  # the origins of the nodes that stay in float

    def quantizes(self, node: Node) -> bool:
        return node.origin not in self.in_float and node.op not in RECURRENT
