"""One plan of two widths, in which each operator has one and reads a tensor of the other through a conversion."""

from collections.abc import Collection, Mapping, Sequence

from npufit.graph import Node, Op, QuantParams
from npufit.quantization.parameters import QuantPlan, real_tensors


def mixed_plan(
    ops: Sequence[Op],
    narrow: QuantPlan,
    wide: QuantPlan,
    wide_nodes: Collection[Node],
    inputs: Mapping[str, QuantParams] | None = None,
) -> QuantPlan:
    """A model input that `inputs` does not settle is wide if any of its readers is."""
    plan = QuantPlan(dict(inputs or {}))
    for op in sorted(ops, key=lambda op: op.node not in wide_nodes):
        own = wide if op.node in wide_nodes else narrow
        for tensor in real_tensors(op):
            if tensor.name in op.node.outputs or tensor.name not in plan.activations:
                plan.activations[tensor.name] = own.activations[tensor.name]
    for op in ops:
        node, own = op.node, wide if op.node in wide_nodes else narrow
        plan.constants[node] = own.constants[node]
        for position, name in enumerate(node.inputs):
            if name in own.activations and not own.operand(node, position).same_as(plan.activations[name]):
                plan.conversions.setdefault(node, {})[position] = own.operand(node, position)
    return plan
