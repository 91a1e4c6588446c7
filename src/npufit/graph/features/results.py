"""Features of what becomes of a tensor, and of what a result is made of."""

from npufit.graph.features.ranges import origin_of
from npufit.graph.features.registry import op_feature, tensor_feature
from npufit.graph.op_types import MOVES
from npufit.graph.operators import Op, Tensor

_PASSES_ON = MOVES | {"Concat", "Cast"}
_RANKS = ("TopK", "NonMaxSuppression", "ArgMax")
_MOST_TENSORS = 64


@tensor_feature
def delivered(tensor: Tensor) -> bool:
    """Whether its values, only moved about, are an output of the model or are ranked, as by a TopK."""
    reached = [tensor]
    for one in reached:
        readers = one.consumers
        if one.is_graph_output or any(reader.type in _RANKS for reader in readers):
            return True
        if len(reached) < _MOST_TENSORS:
            reached += [result for reader in readers if reader.type in _PASSES_ON for result in reader.outputs]
    return False


@op_feature("Concat")
def joins_scores(op: Op) -> bool:
    """Whether one of its inputs is a probability."""
    sources = (origin_of(tensor).producer for tensor in op.variables)
    return any(source and source.type in ("Sigmoid", "Softmax") for source in sources)
