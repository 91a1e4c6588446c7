"""A model under names that are safe to paste into C source or a configuration file, as some vendors' tools do."""

from collections import defaultdict

import onnx

from npufit.graph import Graph, to_proto
from npufit.graph.node import bodies


def with_plain_names(graph: Graph) -> tuple[onnx.ModelProto, dict[str, str]]:
    """The model with tensors called t0, t1, ..., and each tensor's new name by its own."""
    model = to_proto(graph)
    plain: dict[str, str] = defaultdict(lambda: f"t{len(plain)}")
    pending = [model.graph]
    for number, body in enumerate(pending):
        body.name = f"g{number}"
        for value in (*body.input, *body.output, *body.value_info):
            value.name = plain[value.name]
        for tensor in body.initializer:
            tensor.name = plain[tensor.name]
        for index, node in enumerate(body.node):
            node.name = f"g{number}n{index}"
            node.input[:] = [name and plain[name] for name in node.input]
            node.output[:] = [name and plain[name] for name in node.output]
            pending.extend(bodies(node))
    return model, dict(plain)
