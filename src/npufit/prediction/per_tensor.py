"""A model with per-channel weights as it would be placed with one scale for each tensor."""

from npufit.graph import Graph, Node, Op, Weight
from npufit.graph.op_types import WEIGHTED
from npufit.graph.quantization import integer_form


def has_channel_scales(op: Op) -> bool:
    weights = op.input(1) if op.type in WEIGHTED else None
    return weights is not None and weights.quant is not None and weights.quant.axis is not None


def with_single_scales(graph: Graph) -> Graph:
    """Only for a prediction: each tensor keeps its first scale and zero point, so the values are wrong."""
    weights: dict[str, Weight] = {}
    renames: dict[str, str] = {}
    nodes = []
    for node in graph.nodes:
        names = [name for name in _scales_and_zero_points(node) if name in graph.constants]
        several = [name for name in names if graph.type(name).size not in (0, 1)]
        for name in (name for name in several if name not in renames):
            renames[name] = graph.fresh_name(name)
            weights[renames[name]] = Weight(graph.value(name).reshape(-1)[:1].reshape(()))
        nodes.append(node.reading({name: renames[name] for name in several}) if several else node)
    return graph.copy(nodes=nodes, weights=graph.weights | weights)


def _scales_and_zero_points(node: Node) -> list[str]:
    if node.op in ("QuantizeLinear", "DequantizeLinear"):
        return [] if node.attributes.get("block_size") else list(node.inputs[1:])
    form = integer_form(node)
    return [name for at in form.operands for name in node.inputs[at + 1 : at + 3]] if form else []
