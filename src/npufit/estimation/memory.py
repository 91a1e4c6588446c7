"""The memory that a model's activations and weights need on the device."""

from collections.abc import Mapping, Sequence

from npufit.estimation.costs import Costs
from npufit.graph import Node, Op
from npufit.rules.schema import Placement


def live_bytes(ops: Sequence[Op], placements: Mapping[Node, Placement], costs: Costs) -> list[int]:
    """What is held while each operator runs. A tensor of unknown shape counts as nothing."""
    spans: dict[str, list[int]] = {}
    for index, op in enumerate(ops):
        for tensor in (*op.variables, *op.outputs):
            size = (tensor.type.size or 0) * costs.bytes_each(tensor, placements[op.node])
            span = spans.setdefault(tensor.root, [0 if tensor.is_graph_input else index, index, size])
            span[1] = max(span[1], len(ops) - 1 if tensor.is_graph_output else index)
    changes = [0] * (len(ops) + 1)
    for first, last, size in spans.values():
        changes[first] += size
        changes[last + 1] -= size
    for index in range(1, len(ops)):
        changes[index] += changes[index - 1]
    return changes[:-1]


def weight_bytes(ops: Sequence[Op], placements: Mapping[Node, Placement], costs: Costs) -> int:
    sizes = {
        tensor.root: (tensor.type.size or 0) * costs.bytes_each(tensor, placements[op.node])
        for op in ops
        for tensor in op.inputs
        if tensor.is_constant
    }
    return sum(sizes.values())
