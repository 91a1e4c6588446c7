"""Models as npufit sees them: load and save, shapes and constants, the operator view, cutting."""

from npufit.graph.cutting import cut
from npufit.graph.loading import ModelSource, load
from npufit.graph.node import Array, Node, Shape, TensorType, UnknownError, Weight
from npufit.graph.operators import Op, Tensor
from npufit.graph.quantization import QuantParams
from npufit.graph.saving import save, to_proto
from npufit.graph.structure import Graph, Patch

__all__ = [
    "Array",
    "Graph",
    "ModelSource",
    "Node",
    "Op",
    "Patch",
    "QuantParams",
    "Shape",
    "Tensor",
    "TensorType",
    "UnknownError",
    "Weight",
    "cut",
    "load",
    "save",
    "to_proto",
]
